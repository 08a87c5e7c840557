"""What a recipe chooses on a GPU, which is only claimed here, and what happens when its memory runs out."""

import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import T5Config, T5ForConditionalGeneration

import hf_calib
from hf_calib.errors import TrainingError
from hf_calib.io.folder import step_of
from hf_calib.modeling.memory import Capacity
from hf_calib.trainer import devices
from hf_calib.trainer.stepper import Steering
from tests import tiny
from tests.pretend_cuda import pretend_cuda


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "uses_gpu", lambda given: not given.get("use_cpu"))
    monkeypatch.setattr(devices, "_has_bfloat16", lambda: True)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)


def test_defaults_suit_a_gpu_and_yield_to_every_choice(gpu, monkeypatch):
    chosen = devices.device_defaults({}, None)
    assert chosen["bf16"] and chosen.get("dataloader_num_workers") == (4 if sys.platform == "linux" else None)
    assert devices.device_defaults({"use_cpu": True}, None) == {}
    for flag in ("fp16", "bf16", "deepspeed"):
        assert "bf16" not in devices.device_defaults({flag: False}, None)
    assert "dataloader_num_workers" not in devices.device_defaults({"dataloader_num_workers": 0}, None)
    monkeypatch.setattr(devices, "_has_bfloat16", lambda: False)
    assert "bf16" not in devices.device_defaults({}, None)


def test_a_launchers_precision_stands(gpu, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert "bf16" not in devices.device_defaults({}, None)


@pytest.mark.parametrize("earlier", [{}, {"bf16": False}, {"bf16": True, "max_tokens_per_batch": 8192}])
def test_a_resumed_run_keeps_its_precision_and_its_budget(gpu, earlier):
    chosen = devices.device_defaults({}, earlier)
    assert chosen.get("bf16", False) == earlier.get("bf16", False)
    assert chosen.get("max_tokens_per_batch") == earlier.get("max_tokens_per_batch")


def test_a_gpu_changes_neither_the_steps_nor_what_is_learned_and_saves_less_often(classify, caplog):
    flags = "--max_steps -1 --num_train_epochs 9 --save_total_limit 20 --optim sgd --fast_cpu_kernels false"
    runs = {}
    for name, device in (("cpu", nullcontext), ("gpu", pretend_cuda)):
        with device():
            runs[name] = classify(flags, name, without="--save_strategy no")
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in runs.values()), rtol=1e-4, atol=1e-5)
    assert "passes     replayed from CUDA graphs" in caplog.text
    saved = {name: sorted(map(step_of, run.glob("checkpoint-*"))) for name, run in runs.items()}
    assert len(saved["cpu"]) == 9 and saved["gpu"] == saved["cpu"][-1:]


def test_graphs_that_are_insisted_on_are_refused_on_the_cpu(tmp_path):
    with pytest.raises(ValueError, match=r"cuda_graphs is true.*the device is cpu"):
        tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), cuda_graphs="True").train()


def test_steering_costs_at_most_one_probe_in_40_steps():
    plan = Steering.planned(0.1, rows=200, slice_tokens=6000, training_tokens=1180 * 8192, max_steps=1180)
    assert len(plan.probe_steps) == 29


def batch_sizes(model, run):
    """The rows of each pass through the model's first embedding."""
    sizes = []
    embedding = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    with embedding.register_forward_hook(lambda module, given, outputs: sizes.append(len(outputs[0]))):
        return sizes, run()


@pytest.mark.parametrize("generates", [False, True])
def test_measuring_fills_a_gpu_as_far_as_its_memory_allows(tmp_path, generates):
    rows, found = tiny.rows("t5", 90), {}
    settings = {"predict_with_generate": generates, "generation_max_length": 6, "generation_num_beams": 2}
    for name, free, given in (
        ("large", 1 << 30, {}),
        ("small", 1 << 21, {}),
        ("chosen", 1 << 30, {"per_device_eval_batch_size": 8}),
    ):
        with pretend_cuda() as cuda:
            cuda.free = free
            trainer = tiny.trainer(tmp_path, tiny.model("t5"), **settings, **given)
            trainer.evaluate(rows[:2])
            found[name] = batch_sizes(trainer.model, partial(trainer.score_rows, rows))
    assert max(found["large"][0]) == 90 > max(found["small"][0]) > 8 == max(found["chosen"][0])
    expected = found["chosen"][1]
    for _, scored in found.values():
        np.testing.assert_array_equal(scored.generated, expected.generated)
        torch.testing.assert_close([row.nll for row in scored.scores], [row.nll for row in expected.scores])


def test_the_estimate_covers_a_beam_search_of_t5_small():
    with torch.device("meta"):
        model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0))
    options, lengths = {"num_beams": 4, "max_length": 256}, np.full((5000, 1), 25)
    for gib, fewest_rows in ((79, 1000), (15, 100)):
        rows = len(Capacity.of(model, gib << 30, False, options).batches(lengths)[0])
        cache = rows * 4 * (256 + 25) * 6 * 2 * 512 * 4  # Beams, positions, layers, keys and values, width, bytes.
        assert rows >= fewest_rows and 2 * cache < gib << 30


def test_predict_fills_a_gpu_and_answers_as_on_the_cpu(classify):
    run, texts = classify("--max_steps 2"), [f"{'abc'[row % 3]}{' k' * (row % 7)}" for row in range(700)]
    expected = hf_calib.load(run).predict(texts)
    with pretend_cuda():
        predictor = hf_calib.load(run)
        sizes, found = batch_sizes(predictor.saved.model, partial(predictor.predict, texts))
    assert sizes == [700]
    assert np.allclose(*([answer["confidence"] for answer in answers] for answers in (found, expected)))


def test_a_full_gpu_goes_back_to_the_usual_batches(tmp_path):
    with pretend_cuda():
        trainer = tiny.trainer(tmp_path, tiny.model("t5"), None, tiny.rows("t5", 40))
        expected = trainer.evaluate()["eval_nll"]
        with_room_for(trainer.model, 9)
        assert trainer.evaluate()["eval_nll"] == pytest.approx(expected, rel=1e-5)
    assert trainer.args.per_device_eval_batch_size == 8


@pytest.fixture(params=[torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory (MPS")])
def full(request):
    return request.param


def with_room_for(model, rows, error=None):
    def check(module, args, inputs):
        if len(inputs["input_ids"]) > rows:
            raise error or torch.OutOfMemoryError("CUDA out of memory.")

    return model.register_forward_pre_hook(check, with_kwargs=True)


def test_an_evaluation_that_does_not_fit_goes_on_in_halves(tmp_path, full):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), None, tiny.rows("t5", 19), per_device_eval_batch_size=16)
    expected, temperature = trainer.evaluate(), trainer.fit_temperature()
    with_room_for(trainer.model, 5, full)
    found = trainer.evaluate()
    assert trainer.args.per_device_eval_batch_size == 4
    for name in ("eval_nll", "eval_tokens", "eval_ece"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)
    trainer.args.per_device_eval_batch_size = 16
    assert trainer.fit_temperature() == pytest.approx(temperature, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"), ({"max_tokens_per_batch": 400}, "200")],
)
def test_training_that_does_not_fit_names_the_flag(tmp_path, settings, advice, full):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5", 16), **settings)
    with_room_for(trainer.model, 5, full)
    with pytest.raises(TrainingError, match=advice):
        trainer.train()


def test_predict_goes_on_in_halves(classify, full):
    predictor, texts = (
        hf_calib.load(classify("--max_steps 2")),
        [f"{'abc'[row % 3]}{' k' * (row % 7)}" for row in range(90)],
    )
    expected = predictor.predict(texts)
    with with_room_for(predictor.saved.model, 3, full):
        found = predictor.predict(texts)
    assert [answer["text"] for answer in found] == texts
    assert np.allclose(*([answer["confidence"] for answer in answers] for answers in (found, expected)))
    with with_room_for(predictor.saved.model, 0), pytest.raises(ValueError, match="even one row"):
        predictor.predict(texts)
