"""Files that released versions wrote. They must open whole in every later release, so the fixtures never change."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from hf_calib.calibration.record import Record
from hf_calib.io.prediction_files import read_predictions
from tests import tiny

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
RELEASE_2, DATA = FORMAT_1.parent / "release_2", FORMAT_1.parent / "release_1" / "data"
SETTINGS = {"label_smoothing_factor": 0.1, "smoothing_prior": "unigram", "max_steps": 4, "learning_rate": 0.01}


def test_record():
    record = Record.load(FORMAT_1 / "run")
    expected = json.loads((FORMAT_1 / "run" / "all_results.json").read_text())
    assert (record.objective["label_smoothing_factor"], record.objective["smoothing_prior"]) == (0.1, "unigram")
    assert record.calibration.temperature == expected["temperature"]
    assert (len(record.prior), record.prior.sum().item(), record.prior[tiny.PAD]) == (tiny.CLASSES, pytest.approx(1), 0)


def test_token_predictions():
    found = read_predictions(FORMAT_1 / "run")
    expected = json.loads((FORMAT_1 / "run" / "all_results.json").read_text())
    assert (len(found.labels), found.nll.mean(), found.views["calibrated"].nll.mean()) == pytest.approx(
        (expected["test_tokens"], expected["test_nll"], expected["test_calibrated_nll"])
    )
    assert found.texts["source"] == ["a b c", "d e", "f a b d"]


def test_checkpoint_resumes(tmp_path, caplog):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), **SETTINGS)
    trainer.train(FORMAT_1 / "checkpoint-2")
    whole = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), **SETTINGS)
    whole.train()
    assert "different objective" not in caplog.text
    assert trainer.evaluate(tiny.rows("t5"))["eval_nll"] == pytest.approx(
        whole.evaluate(tiny.rows("t5"))["eval_nll"], rel=1e-3
    )
    assert trainer.prior.tolist() == Record.load(FORMAT_1 / "checkpoint-2").prior.tolist()


def test_a_newer_record_is_refused(tmp_path):
    checkpoint = shutil.copytree(FORMAT_1 / "checkpoint-2", tmp_path / "checkpoint-2")
    (checkpoint / "calibration.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match=r"format_version 99, which is newer.*Upgrade"):
        tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), **SETTINGS).train(True)


def test_class_predictions():
    found = read_predictions(FORMAT_1 / "classes.parquet")
    assert found.probs.flatten().tolist() == pytest.approx([0.7, 0.2, 0.1, 0.25, 0.25, 0.5])
    assert ([found.name_of(label) for label in found.labels], found.texts) == (
        ["cat", "dog"],
        {"input": ["one", "two"]},
    )


def test_a_run_in_version_2_predicts_and_reports_as_it_did(tmp_path, say, run):
    say("predict", RELEASE_2, DATA / "texts_test.csv", "--output", tmp_path / "new.csv")
    released = pd.read_csv(RELEASE_2 / "predicted.csv").drop(columns="reason")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "new.csv")[released.columns], released, atol=1e-5)
    stored, report = json.loads((RELEASE_2 / "all_results.json").read_text()), run("report", RELEASE_2)
    assert report["repair"]["metrics"]["nll"]["value"] == pytest.approx(stored["test_repaired_nll"], rel=1e-5)
    assert report["sets"].items() >= stored["sets"].items()


def test_a_checkpoint_in_version_2_resumes_to_the_same_weights(tmp_path, say):
    for part in (tiny.model("bert", "SequenceClassification"), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    shutil.copytree(RELEASE_2 / "checkpoint-6", tmp_path / "run" / "checkpoint-6")
    files = " ".join(f"--{split}_file {DATA}/texts_{split}.csv" for split in ("train", "validation", "test"))
    say(
        *f"classify-text {files} --model_name_or_path {tmp_path}/base --use_cpu --learning_rate 0.02 --coverage 0.8 "
        f"--max_tokens_per_batch 100 --max_steps 12 --output_dir {tmp_path}/run --resume_from_checkpoint".split()
    )
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path / "run", RELEASE_2)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
