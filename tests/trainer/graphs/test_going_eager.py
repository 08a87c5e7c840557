"""Where a replay would not be exact or would not pay, training is eager, ends as it would have, and says why."""

import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from hf_calib import CalibCollator, CalibTrainer
from hf_calib.errors import InputError, TrainingError
from hf_calib.trainer.graphs import rehearsal
from tests import tiny
from tests.trainer.graphs.runs import assert_same, outcome, trainer_for

pytestmark = pytest.mark.gpu
only_pretended = pytest.mark.skipif(torch.cuda.is_available(), reason="It sets what the stand-in reports.")
LONG_ENOUGH = {"max_steps": 32, "logging_steps": 8, "learning_rate": 0.02}


@pytest.fixture(autouse=True)
def messages(caplog):
    caplog.set_level(logging.INFO, "hf_calib")


class Scaled(torch.nn.Module):
    """A layer whose output is multiplied by whatever `factor` says of it."""

    def __init__(self, layer, factor):
        super().__init__()
        self.layer, self.factor = layer, factor

    def forward(self, values):
        return self.layer(values) * self.factor(self, values)


def with_factor(factor):
    return lambda model: setattr(model.model, "norm", Scaled(model.model.norm, factor))


def with_layerdrop(model):
    model.model.encoder.layerdrop = 0.3


def with_hook(model):
    model.model.norm.register_forward_hook(lambda *_: None)


def with_dropout_after_a_wait(model):
    """The debug mode does not see this wait, so it spoils the capture."""

    def factor(_, values):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return torch.nn.functional.dropout(torch.ones_like(values), 0.1)

    with_factor(factor)(model)


class OwnLoss(CalibTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


OBSTACLES = {
    "waits for the GPU in the middle of a pass, in test_going_eager.py": (
        "llama",
        {"prepare": with_factor(lambda _, values: 1 / max(1.0, values.abs().max().item()))},
    ),
    "random numbers on the CPU": ("llama", {"prepare": with_factor(lambda *_: np.random.uniform(0.9, 1.1))}),
    "on the CPU|waits for the GPU": ("m2m_100", {"prepare": with_layerdrop}),
    "a capture failed": ("llama", {"prepare": with_dropout_after_a_wait}),
    "model.norm has a hook": ("llama", {"prepare": with_hook}),
    "OwnLoss has its own compute_loss": ("llama", {"kind": OwnLoss}),
    "teacher": ("llama", {"teacher": tiny.model("gemma2")}),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_named_and_training_is_as_without_graphs(tmp_path, cuda, caplog, reason):
    family, settings = OBSTACLES[reason]
    expected = outcome(trainer_for(tmp_path, family, cuda_graphs=False, **LONG_ENOUGH | settings))
    trainer = trainer_for(tmp_path, family, **LONG_ENOUGH | settings)
    assert_same(outcome(trainer), expected)
    assert not trainer.uses_cuda_graphs and any(words in caplog.text for words in reason.split("|"))
    strict = trainer_for(tmp_path, family, cuda_graphs="true", **settings)
    with pytest.raises(InputError, match=f"cuda_graphs is true.*({reason})"):
        strict.train()
    assert strict.state.global_step == 0


def test_a_replay_that_differs_from_an_eager_pass_is_not_used(tmp_path, cuda):
    draw = random.Random(0)  # A generator of the model's own, which nothing watches.

    def factor(*_):
        return draw.uniform(0.5, 2) if cuda_is_asked else 1

    cuda_is_asked = False
    trainer = trainer_for(tmp_path, "llama", with_factor(factor), cuda_graphs=True)
    trainer.evaluate()
    cuda_is_asked = True
    with pytest.raises(InputError, match="a replay gave another"):
        trainer.train()


def test_an_output_that_is_still_held_is_named_and_the_next_training_replays(tmp_path, cuda, caplog):
    trainer = trainer_for(tmp_path, "llama", **LONG_ENOUGH)
    output = trainer.model(torch.tensor([[4, 5]], device=trainer.args.device))
    trainer.train()
    assert "the output of an earlier pass" in caplog.text and not trainer.uses_cuda_graphs
    del output
    for _ in range(2):
        trainer.train()
        assert trainer.uses_cuda_graphs


def test_auto_replays_a_run_that_is_long_enough(tmp_path, cuda, caplog):
    short, long = trainer_for(tmp_path, "t5"), trainer_for(tmp_path, "t5", **LONG_ENOUGH)
    short.train(), long.train()
    assert "too short" in caplog.text and not short.uses_cuda_graphs
    assert "replayed from CUDA graphs" in caplog.text and long.uses_cuda_graphs


@only_pretended
@pytest.mark.parametrize("reason", ["the GPU is busy", "too much of the GPU's memory"])
def test_auto_leaves_out_what_would_not_pay(tmp_path, cuda, caplog, monkeypatch, reason):
    if "busy" in reason:
        clock = iter([0.0, 1.9, 2.0])  # The host has launched the pass a while before the device is done.
        monkeypatch.setattr(rehearsal, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    else:
        reserved = iter([0, 30 << 30])
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: next(reserved, 0))
    trainer = trainer_for(tmp_path, "t5", **LONG_ENOUGH)
    trainer.train()
    assert reason in caplog.text and not trainer.uses_cuda_graphs and not cuda.counts


def test_a_model_that_sees_its_padding_keeps_each_batchs_own_shape(tmp_path, cuda):
    pooling = with_factor(lambda _, values: 1 + 20 * values.mean(1, keepdim=True))
    eager, replayed = (
        trainer_for(tmp_path, "llama", pooling, cuda_graphs=flag, **LONG_ENOUGH) for flag in (False, True)
    )
    assert_same(outcome(replayed), outcome(eager))
    assert cuda.counts["replays"] > 3


@pytest.mark.parametrize("leak", [0.0, 3.0])
def test_under_bfloat16_a_small_leak_from_the_padding_is_told_from_rounding(tmp_path, cuda, caplog, leak):
    pooling = with_factor(lambda _, values: 1 + leak * values.mean(1, keepdim=True))
    trainer_for(tmp_path, "llama", pooling, cuda_graphs=True, bf16=True).train()
    assert ("depend on its padding" in caplog.text) == bool(leak)


def at_step_6(change):
    class Meddle(TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
            if state.global_step == 6:
                change(model, optimizer)

    return [Meddle()]


def with_new_weights(model, optimizer):
    model.lm_head.weight.data = 0.5 * model.lm_head.weight.data


def with_new_state(model, optimizer):
    state = optimizer.state_dict()
    state["state"] = {
        number: {name: 0.5 * each for name, each in own.items()} for number, own in state["state"].items()
    }
    optimizer.load_state_dict(state)


CHANGES = {
    "a module's setting": (lambda model, _: setattr(model.model.norm, "variance_epsilon", 1.0), True),
    "a weight's address": (with_new_weights, True),
    "zero_grad": (lambda _, optimizer: optimizer.optimizer.zero_grad(), True),
    "the optimiser's setting": (lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=5.0), True),
    "the optimiser's state": (with_new_state, True),
    "a frozen weight": (lambda model, _: model.lm_head.requires_grad_(False), False),
    "a new hook": (lambda model, _: model.model.norm.register_forward_hook(lambda *given: 2 * given[2]), False),
    "a hook on a gradient": (lambda model, _: model.lm_head.weight.register_hook(torch.neg), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_takes_effect(tmp_path, cuda, caplog, change):
    meddle, goes_on = CHANGES[change]
    settings = {"optim": "adamw_torch_fused", "adam_epsilon": 1e-4, "learning_rate": 0.01, "max_steps": 16}
    eager, replayed = (
        trainer_for(tmp_path, "llama", cuda_graphs=flag, callbacks=at_step_6(meddle), **settings | {"max_steps": 32})
        for flag in (False, "auto")
    )
    assert_same(outcome(replayed), outcome(eager), tolerance=5e-5)
    assert replayed.uses_cuda_graphs == goes_on == ("Training goes on with no CUDA graphs" not in caplog.text)
    assert cuda.counts["replays"] > 3


def test_a_model_that_counts_its_passes_is_never_replayed_with_an_old_count(tmp_path, cuda, caplog):
    def factor(module, _):
        module.passes = getattr(module, "passes", 0) + 1
        return 1 + (module.passes > 25)

    trainer = trainer_for(tmp_path, "llama", with_factor(factor), **LONG_ENOUGH)
    trainer.train()
    assert "change at every step" in caplog.text and cuda.counts["replays"] == 1  # That of the rehearsal.


@pytest.mark.parametrize("flag", ["auto", True])
def test_a_later_capture_that_fails_leaves_eager_training_working(tmp_path, cuda, caplog, flag):
    reads_short_batches = with_factor(lambda _, values: 1 + 0 * values.sum().item() if len(values) == 2 else 1)
    settings = LONG_ENOUGH | {"prepare": reads_short_batches, "gradient_accumulation_steps": 2}
    rows = [
        {name: values[:3] for name, values in row.items() if name != "attention_mask"} for row in tiny.rows("llama", 11)
    ]
    settings |= {"rows": rows, "data_collator": tiny.transformers.default_data_collator}
    trainer = trainer_for(tmp_path, "llama", cuda_graphs=flag, **settings)
    if flag is True:
        with pytest.raises(TrainingError, match="can no longer be replayed"):
            trainer.train()
    else:
        assert_same(outcome(trainer), outcome(trainer_for(tmp_path, "llama", cuda_graphs=False, **settings)))
        assert "Training goes on with no CUDA graphs, since the model waits" in caplog.text


def test_batches_with_other_columns_end_the_replay(tmp_path, cuda, caplog):
    def collate(rows):
        batch = CalibCollator(tiny.tokenizer())(rows)
        return batch | {"token_type_ids": batch["attention_mask"]} if len(rows) == 2 else batch

    eager, replayed = (
        trainer_for(tmp_path, "bert", cuda_graphs=flag, data_collator=collate, **LONG_ENOUGH)
        for flag in (False, "auto")
    )
    assert_same(outcome(replayed), outcome(eager))
    assert "differ in their columns" in caplog.text
