"""Consoles, users, datasets and models that are not like the ones at hand."""

import io
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset

import hf_calib
from hf_calib.cli import main
from hf_calib.errors import InputError
from hf_calib.tasks import splits
from hf_calib.tasks.options import RecipeOptions
from tests import tiny


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_calibrated_model_has_the_loss_of_its_logits(tmp_path, family):
    trainer = tiny.trainer(tmp_path, model := tiny.model(family).eval(), evaluate=(rows := tiny.rows(family)))
    trainer.temperature = 2.0
    trainer.save_model()
    batch = {name: torch.tensor([values]) for name, values in rows[0].items()}
    logits, labels = model(**batch).logits[0] / 2, batch["labels"][0]
    expected = F.cross_entropy(logits[:-1], labels[1:]) if family == "gpt2" else F.cross_entropy(logits, labels)
    torch.testing.assert_close(hf_calib.apply_calibration(model, tmp_path)(**batch).loss, expected)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_report_on_a_windows_console_and_weights_for_another_user(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    rows, before = tiny.rows("t5"), os.umask(0o022)
    try:
        trainer = tiny.trainer(
            tmp_path / "run",
            tiny.model("t5"),
            rows,
            rows,
            label_smoothing_factor=0.1,
            max_steps=1,
            generation_max_length=4,
        )
        trainer.train()
        trainer.save_report()
        hf_calib.export(tmp_path / "run", tmp_path / "export")
    finally:
        os.umask(before)
    assert b"ready" in console.buffer.getvalue().lower()
    assert {(tmp_path / name / "model.safetensors").stat().st_mode & 0o777 for name in ("run", "export")} == {0o644}


def test_a_flag_names_a_datasets_split(monkeypatch, caplog):
    names = ("train_sft", "validation_matched", "validation_mismatched", "test_sft")
    monkeypatch.setattr(
        splits, "load_hub_dataset", lambda *_: {name: Dataset.from_dict({"x": [name]}) for name in names}
    )

    def chosen(**flags):
        return [rows[0]["x"] for rows in splits.hub_splits(RecipeOptions(dataset_name="set", **flags)).values()]

    assert (
        chosen() == ["train_sft", "test_sft"] and "validation_matched, validation_mismatched go unused" in caplog.text
    )
    assert chosen(validation_split="validation_matched") == ["train_sft", "validation_matched", "test_sft"]
    with pytest.raises(InputError, match="no split 'dev'"):
        chosen(test_split="dev")


def test_a_taggers_classes_are_renamed_to_the_files(tmp_path):
    names = dict(enumerate(["O", "B-LOC", "I-LOC"]))
    for part in (tiny.model("bert", "TokenClassification", id2label=names), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "a.conll").write_text("".join(f"{word} O\nb B-location\nc I-location\n\n" for word in "defgh"))
    command = f"calibrate {tmp_path}/base --validation_file {tmp_path}/a.conll --output_dir {tmp_path}/run".split()
    with pytest.raises(SystemExit, match="--label_map"):
        main(command)
    main([*command, "--label_map", "LOC=location"])
    assert hf_calib.load(tmp_path / "run").saved.model.config.id2label == {0: "O", 1: "B-location", 2: "I-location"}


def test_a_model_of_another_task_is_said_to_be_unsupported(tmp_path):
    tiny.model("bert", "QuestionAnswering").save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="BertForQuestionAnswering, which is not supported"):
        main(["calibrate", str(tmp_path), "--validation_file", "a.csv", "--output_dir", str(tmp_path / "run")])
