"""What a recipe chooses on a GPU, which is only claimed here, and what happens when its memory runs out."""

import json
import sys

import numpy as np
import pytest
import torch

import hf_calib
from hf_calib.errors import TrainingError
from hf_calib.trainer import devices
from tests import tiny


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "uses_gpu", lambda given: not given.get("use_cpu"))
    monkeypatch.setattr(devices, "_has_bfloat16", lambda: True)
    monkeypatch.setattr(devices, "_memory_in_gib", lambda: 40)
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


@pytest.mark.parametrize(("tokens", "budget"), [(10**5, 2048), (5 * 10**6, 4096), (10**9, 8192)])
def test_the_budget_grows_with_the_data_up_to_the_memory(gpu, tmp_path, tokens, budget):
    args = hf_calib.CalibArguments(tmp_path, max_tokens_per_batch=2048, num_train_epochs=1, use_cpu=True)
    assert devices.token_budget(args, tokens) == budget


def test_a_recipe_prints_its_budget_and_resumes_with_it(tickets, tmp_path, say, monkeypatch, caplog):
    flags = f"--model_name_or_path {tickets}/base --train_file {tickets}/train.csv --output_dir {tmp_path} --use_cpu"
    flags += " --num_train_epochs 2 --do_eval false --disable_tqdm"
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr("hf_calib.trainer.run.uses_gpu", lambda _: True)
        on_a_gpu.setattr(devices, "_memory_in_gib", lambda: 16)
        on_a_gpu.setattr(devices, "_FEWEST_STEPS", 1)
        say("classify-text", *flags.split())
    say("classify-text", *flags.split(), "--resume_from_checkpoint", min(tmp_path.glob("checkpoint-*")))
    assert caplog.text.count("of up to 1,024 tokens") == caplog.text.count("no autocast, the optimiser adamw") == 2
    assert json.loads((tmp_path / "calibration.json").read_text())["task"]["settings"]["max_tokens_per_batch"] == 1024


def with_room_for(model, rows):
    def check(module, args, inputs):
        if len(inputs["input_ids"]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return model.register_forward_pre_hook(check, with_kwargs=True)


def test_an_evaluation_that_does_not_fit_goes_on_in_halves(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), None, tiny.rows("t5", 19), per_device_eval_batch_size=16)
    expected, temperature = trainer.evaluate(), trainer.fit_temperature()
    with_room_for(trainer.model, 5)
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
def test_training_that_does_not_fit_names_the_flag(tmp_path, settings, advice):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5", 16), **settings)
    with_room_for(trainer.model, 5)
    with pytest.raises(TrainingError, match=advice):
        trainer.train()


def test_predict_goes_on_in_halves(classify):
    predictor, texts = (
        hf_calib.load(classify("--max_steps 2")),
        [f"{'abc'[row % 3]}{' k' * (row % 7)}" for row in range(90)],
    )
    expected = predictor.predict(texts)
    with with_room_for(predictor.saved.model, 3):
        found = predictor.predict(texts)
    assert [answer["text"] for answer in found] == texts
    assert np.allclose(*([answer["confidence"] for answer in answers] for answers in (found, expected)))
    with with_room_for(predictor.saved.model, 0), pytest.raises(ValueError, match="even one row"):
        predictor.predict(texts)
