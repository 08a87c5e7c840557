"""What the host does in a step: it neither waits for the device nor walks over the model."""

import cProfile
import pstats

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoTokenizer, TrainerCallback

from hf_calib.data.batching import TokenBudget, covering_shapes, positions_in
from hf_calib.errors import TrainingError
from hf_calib.tasks.from_scratch import build_from_scratch
from hf_calib.tasks.options import ScratchOptions
from hf_calib.trainer.graphs.training import MOST_SHAPES
from tests import tiny
from tests.pretend_cuda import LATENESS, pretend_cuda
from tests.pretend_device import pretend_device
from tests.trainer.graphs.runs import trainer_for

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.003, "logging_steps": 100}


class Between(TrainerCallback):
    """Calls `begin` after step 12 and `end` after step 20, by when every shape has its graph."""

    def __init__(self, begin, end):
        self.at = {12: begin, 20: end}

    def on_step_end(self, args, state, control, **kwargs):
        self.at.get(state.global_step, lambda: None)()


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("marian", {"smoothing_prior": "unigram", "smoothing_schedule": "linear", "gradient_accumulation_steps": 2}),
        ("vit", {"class_weights": "balanced", "head_temperature": "sqrt"}),
        ("bert/SeveralLabels", {"smoothing_prior": "class_frequency"}),
    ],
)
def test_it_never_waits_between_logs(tmp_path, family, settings, graphs):
    marks = []
    with pretend_device() as device, pretend_cuda("mps") as cuda:
        mark = Between(*[lambda: marks.append(len(device.reads))] * 2)
        settings = ADAM | settings | {"max_steps": 20, "use_cpu": False, "callbacks": [mark]}
        trainer_for(tmp_path, family, cuda_graphs=graphs, **settings).train()
    # Without graphs, Transformers looks at its masks, and the stock clipping takes this device for the CPU.
    assert [place for place in device.reads[slice(*marks)] if graphs or "/hf_calib/" in place] == []
    assert bool(cuda.counts) == graphs


def test_its_work_does_not_grow_with_the_model(tmp_path):
    calls = []
    for layers in (1, 6):
        with pretend_cuda() as cuda:
            profile = cProfile.Profile()
            settings = ADAM | {"max_steps": 20, "callbacks": [Between(profile.enable, profile.disable)]}
            deeper = lambda _, layers=layers: tiny.model("llama", num_hidden_layers=layers)  # noqa: E731
            trainer = trainer_for(
                tmp_path, "llama", deeper, cuda_graphs=True, per_device_train_batch_size=11, **settings
            )
            trainer.add_callback(Between(lambda: setattr(cuda, "computes", False), lambda: None))
            trainer.train()
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[0] == pytest.approx(calls[1], rel=0.005)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("save_steps", [4, 100])
def test_a_nan_reaches_neither_the_weights_nor_a_checkpoint(tmp_path, cuda, graphs, save_steps):
    class Spoil(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.final_logits_bias[0, 5] = torch.nan if state.global_step == 6 else 0.0
            if state.global_step == 6:
                self.weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    settings = ADAM | {"max_steps": 2000, "save_strategy": "steps", "save_steps": save_steps, "fused_loss": False}
    trainer = trainer_for(tmp_path, "marian", cuda_graphs=graphs, callbacks=[spoil := Spoil()], **settings)
    with pytest.raises(TrainingError, match="of step 7 is NaN"):
        trainer.train()
    torch.testing.assert_close(dict(trainer.model.named_parameters()), spoil.weights, rtol=0, atol=0)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"] * (save_steps == 4)
    for path in tmp_path.glob("checkpoint-*/model.safetensors"):
        assert all(values.isfinite().all() for values in load_file(path).values())
    if not torch.cuda.is_available():  # It stops as soon as the news arrives, or before the next checkpoint.
        assert trainer.state.global_step == (8 if save_steps == 4 else 6 + LATENESS)
    assert not hasattr(trainer.optimizer.optimizer, "found_inf")


@pytest.mark.parametrize("seed", range(4))
def test_every_batch_fits_one_of_the_shapes_and_none_is_longer_than_the_data(seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, [20, 700][seed % 2], size=(3000, 1 + seed // 2))
    budget = TokenBudget(lengths, 600, seed)
    covers = covering_shapes(budget.shapes(), 5)
    assert len(covers) <= 5 and (covers[:, 1:] <= lengths.max(0)).all()
    for rows in budget.batches(epoch=3):
        assert (covers >= [len(rows), *lengths[rows].max(0)]).all(1).any()


@pytest.mark.parametrize("tokenizer", ["google-t5/t5-small", "learned"])
def test_multi30k_needs_16_shapes_and_a_fifth_of_padding(real_data, tokenizer):
    en, de = ((real_data / "multi30k" / f"train.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    if tokenizer == "learned":
        tokenise = build_from_scratch(
            "seq2seq", Dataset.from_dict({"en": en, "de": de}), ScratchOptions(from_scratch=True)
        )[1]
    else:
        tokenise, en = AutoTokenizer.from_pretrained(tokenizer), [f"translate English to German: {each}" for each in en]
    lengths = np.array([[*map(len, tokenise(side).input_ids)] for side in (en, de)]).T
    for tokens in (2048, 8192):
        budget = TokenBudget(lengths, tokens, seed=0)
        covers = covering_shapes(budget.shapes(), MOST_SHAPES)
        shapes = ([len(rows), *lengths[rows].max(0)] for rows in budget.batches(epoch=0))
        positions = sum(positions_in(covers[(covers >= shape).all(1)]).min() for shape in shapes)
        print(f"{tokenizer}, {tokens} tokens: {len(covers)} shapes, {1 - lengths.sum() / positions:.1%} padding")
        assert len(covers) <= 16 and 1 - lengths.sum() / positions <= 0.2
