import json
import os
import resource
import signal
import sys
from itertools import count

import datasets
import pytest
import torch
from safetensors.torch import load_file
from transformers import DataCollatorForLanguageModeling, EarlyStoppingCallback, Trainer, TrainerCallback

from hf_calib.io.folder import whole_checkpoints
from tests import tiny
from tests.launching import exit_code_of_fork

SETTINGS = {
    "max_steps": 7,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 3,
    "label_smoothing_factor": 0.2,
    "smoothing_prior": "unigram",
    "smoothing_schedule": "linear",
    "save_strategy": "steps",
    "save_steps": 2,
}


def seq2seq_run(folder, rows=None, **settings):
    return tiny.trainer(folder, tiny.model("t5", dropout_rate=0.1), rows or tiny.rows("t5", 10), **SETTINGS | settings)


def weights(trainer, resume=None):
    trainer.train(resume)
    assert trainer.state.global_step == trainer.args.max_steps
    return trainer.model.state_dict()


@pytest.mark.slow
def test_a_kill_at_any_file_operation_loses_only_the_steps_since_the_last_checkpoint(tmp_path):
    settings = {"max_tokens_per_batch": 50, "save_total_limit": 1, "max_steps": 5}
    expected = weights(seq2seq_run(tmp_path / "whole", **settings))

    def train_until_killed():
        operations = count()

        def kill_in_time(event, arguments):
            changes_disk = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
                event == "open" and "w" in str(arguments[1])
            )
            if changes_disk and next(operations) == operation:
                os.kill(os.getpid(), signal.SIGKILL)

        trainer = seq2seq_run(folder, **settings)
        sys.addaudithook(kill_in_time)
        trainer.train()

    resumed_from = []
    for operation in count(0, 4):
        folder = tmp_path / str(operation)
        code = exit_code_of_fork(train_until_killed)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        whole = whole_checkpoints(folder)
        resumed_from.append(int(whole[-1].name.split("-")[1]) if whole else 0)
        torch.testing.assert_close(weights(seq2seq_run(folder, **settings), bool(whole)), expected, rtol=0, atol=0)
    assert resumed_from == sorted(resumed_from)
    assert set(resumed_from) == {0, 2, 4, 5}


def masked_run(folder, **settings):
    rows = [{"input_ids": row["input_ids"]} for row in tiny.rows("gpt2", 10)]
    return tiny.trainer(folder, tiny.model("bert", hidden_dropout_prob=0.1), rows, **SETTINGS | settings)


def stream():
    return datasets.Dataset.from_list(tiny.rows("t5", 10)).to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: seq2seq_run(folder, gradient_accumulation_steps=3),
        lambda folder: seq2seq_run(folder, train_sampling_strategy="group_by_length"),
        lambda folder: seq2seq_run(folder, evaluate=tiny.rows("t5"), eval_strategy="epoch"),
        lambda folder: seq2seq_run(folder, dataloader_num_workers=1, max_tokens_per_batch=50),
        lambda folder: seq2seq_run(folder, stream()),
        lambda folder: seq2seq_run(folder, stream(), gradient_accumulation_steps=3),
        lambda folder: tiny.trainer(folder, tiny.model("mixtral"), tiny.rows("gpt2", 10), **SETTINGS),
        masked_run,
        lambda folder: masked_run(folder, data_collator=DataCollatorForLanguageModeling(tiny.tokenizer())),
    ],
    ids=[
        "accumulated",
        "grouped",
        "evaluated",
        "workers",
        "stream",
        "accumulated stream",
        "weights renamed on saving",
        "masked",
        "stock masking",
    ],
)
def test_resuming_ends_with_the_same_weights(tmp_path, build):
    expected = weights(build(tmp_path))
    for step in (2, 4, 6, 7):
        found = weights(build(tmp_path / f"from {step}"), tmp_path / f"checkpoint-{step}")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("most_bytes", [100, 8_000, 40_000])
def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, most_bytes):
    class FillDisk(TrainerCallback):
        def on_save(self, *args, **kwargs):
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

    def fail():
        with pytest.raises(
            OSError, match=r"Could not write checkpoint-4.*disk may be full.*checkpoint-2 is still whole"
        ):
            seq2seq_run(tmp_path / "run", callbacks=[FillDisk()], save_total_limit=1).train()

    assert exit_code_of_fork(fail) == 0
    assert os.listdir(tmp_path / "run") == ["checkpoint-2"]
    torch.testing.assert_close(weights(seq2seq_run(tmp_path / "run"), True), weights(seq2seq_run(tmp_path / "whole")))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"label_smoothing_factor": 0.1}, "label_smoothing_factor was 0.2 and is now 0.1"),
        ({}, {"smoothing_prior": "uniform"}, "smoothing_prior was unigram and is now uniform"),
        ({}, {"prior_exponent": 0.5}, "prior_exponent was 1.0 and is now 0.5"),
        (
            *({"smoothing_prior": "uniform", "prior": torch.arange(tiny.CLASSES) + add} for add in (0, 1)),
            "other values",
        ),
    ],
)
def test_resuming_under_another_objective_says_so(tmp_path, caplog, first, second, message):
    seq2seq_run(tmp_path, **first).train()
    seq2seq_run(tmp_path, **first).train(tmp_path / "checkpoint-6")
    assert "different objective" not in caplog.text
    seq2seq_run(tmp_path, **second).train(tmp_path / "checkpoint-6")
    assert message in caplog.text


def test_the_prior_is_carried_over_rather_than_counted_again(tmp_path):
    first, second = seq2seq_run(tmp_path), seq2seq_run(tmp_path, tiny.rows("t5", 10, seed=1), ignore_data_skip=True)
    first.train()
    second.train(True)
    assert torch.equal(second.prior, first.prior)
    assert torch.equal(tiny.stored_prior(tmp_path / "checkpoint-7"), first.prior)


def test_checkpoints_of_the_stock_trainer_resume_and_broken_ones_are_passed_over(tmp_path, caplog):
    rows = [{"input_ids": [4, 5, 6], "labels": [7, 8]}] * 9
    seq2seq_run(tmp_path, rows, kind=Trainer, label_smoothing_factor=0, max_steps=4).train()
    (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()
    with pytest.raises(ValueError, match=r"not a whole checkpoint. The last whole one is .*checkpoint-2"):
        seq2seq_run(tmp_path, rows).train(tmp_path / "checkpoint-4")
    weights(seq2seq_run(tmp_path, rows), True)
    assert "checkpoint-2 has no calibration.json" in caplog.text


@pytest.mark.parametrize("metric", ["nll", "ece"])
def test_the_best_model_and_early_stopping(tmp_path, metric):
    def build(folder):
        settings = {
            "evaluate": tiny.rows("t5", 10, seed=1),
            "eval_strategy": "steps",
            "eval_steps": 2,
            "max_steps": 200,
        }
        best = {
            "load_best_model_at_end": True,
            "metric_for_best_model": metric,
            "callbacks": [EarlyStoppingCallback(3)],
        }
        return seq2seq_run(folder, learning_rate=0.03, **settings, **best)

    trainer = build(tmp_path)
    trainer.train()
    values = [log[f"eval_{metric}"] for log in trainer.state.log_history if "eval_nll" in log]
    assert values.index(min(values)) == len(values) - 4
    assert trainer.evaluate()[f"eval_{metric}"] == pytest.approx(min(values))
    resumed = build(tmp_path)
    resumed.train(tmp_path / f"checkpoint-{trainer.state.global_step - 2}")
    assert resumed.state.global_step == trainer.state.global_step
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def test_a_saved_model_has_the_record_and_no_pickle(tmp_path):
    trainer = seq2seq_run(tmp_path, save_strategy="no")
    trainer.train()
    trainer.save_model()
    record = json.loads((tmp_path / "calibration.json").read_text())
    assert record["objective"]["label_smoothing_factor"] == 0.2
    assert torch.equal(load_file(tmp_path / record["prior_file"])["prior"], trainer.prior)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}
