import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM

from hf_calib import apply_calibration
from hf_calib.calibration.record import Record
from hf_calib.errors import InputError
from tests import tiny

STORED = Path(__file__).parents[1] / "fixtures" / "release_3"
KEPT = ["+ve", "-ve", "-", "+00 555 0100", "+00 (555) 0100", "@desk", "  indented", "-1e5", "- see above (twice)"]
FORMULAS = ["=1+1", " =A1", "+SUM(1)", "@SUM(1)", "-2+3+cmd|' /C calc'!A0", "+A1", "-Sheet1!$B$2"]
UNIGRAM = {"label_smoothing_factor": 0.1, "smoothing_prior": "unigram", "max_steps": 1, "hub_model_id": "me/model"}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "classes", tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_lora(model):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    "command",
    [
        "report {run} --suspects {run}/test_predictions.parquet --overwrite",
        "report {run}/test_predictions.parquet --suspects {run}/validation_predictions.parquet --overwrite",
        "report {run} --html {run}/report.html",
        "compare {run} {run} --html {run}/report.html",
        "audit {tickets}/train.csv --suspects {run}/test_predictions.parquet --overwrite",
        "predict {other} {tickets}/test.csv --output {run}/test_predictions.parquet --overwrite",
    ],
)
def test_no_command_writes_over_a_file_of_a_run(command, stored, tickets, say):
    before = contents(stored)
    with pytest.raises(SystemExit, match="would be written over"):
        say(*command.format(run=stored, tickets=tickets, other=STORED / "binary").split())
    assert contents(stored) == before


def test_a_guarantee_that_cannot_be_had_or_fails_a_gate_leaves_the_stored_one(stored, say):
    assert Record.load(stored).calibration.abstention.threshold is not None
    before = contents(stored)
    assert "keeps its earlier guarantee" in say("report", stored, "--max_error", 0.001)
    with pytest.raises(SystemExit, match="3"):
        say("report", stored, "--max_error", 0.5, "--require", "accuracy>=1.1")
    assert contents(stored) == before


@pytest.mark.parametrize("moves", range(1, 8))
def test_record_and_results_change_together_wherever_a_report_is_killed(moves, stored, say, monkeypatch):
    move, left = Path.replace, iter(range(moves - 1))

    def until_killed(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", until_killed)
        try:
            say("report", stored, "--max_error", 0.5)
        except SystemExit as stop:
            assert stop.code == 130
    promised = Record.load(stored).calibration.abstention.max_error
    assert promised == json.loads((stored / "all_results.json").read_text())["abstention"]["max_error"]
    assert promised == (0.45 if moves == 1 else 0.5)


def test_another_repair_keeps_every_key_of_the_results(stored, say):
    before = json.loads((stored / "all_results.json").read_text())
    say("report", stored, "--repair", "temperature")
    after = json.loads((stored / "all_results.json").read_text())
    assert (before.keys() - after.keys(), after["repair"]) == (set(), "temperature")
    for name in ("nll", "entropy", "accuracy"):
        assert after[f"test_repaired_{name}"] == pytest.approx(before[f"test_calibrated_{name}"], rel=1e-4)


def test_predict_gives_cells_back_as_they_came_unless_a_spreadsheet_would_run_them(tmp_path, say, caplog):
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "note"), *(("a b", cell) for cell in KEPT + FORMULAS)])
    for suffix in ("csv", "xlsx"):
        say("predict", STORED / "classes", tmp_path / "new.csv", "--output", tmp_path / f"out.{suffix}")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["note"] for row in csv.DictReader(file)] == KEPT + [f"'{cell}" for cell in FORMULAS]
    assert f"apostrophe: {len(FORMULAS)} in all" in caplog.text
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(cell, "s") for cell in KEPT + FORMULAS]


def test_predict_removes_what_a_killed_one_left_and_nothing_else(tmp_path, tickets, say):
    ended = subprocess.run([sys.executable, "-c", "import os; print(os.getpid())"], capture_output=True, text=True)
    for name in (f".out.csv.{ended.stdout.strip()}.partial", ".out.csv.1.partial", ".out.csv.mine.partial"):
        (tmp_path / name).touch()
    say("predict", STORED / "classes", tickets / "test.csv", "--output", tmp_path / "out.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"out.csv", ".out.csv.1.partial", ".out.csv.mine.partial"}


def test_an_adapter_is_not_merged_into_quantized_weights(tmp_path):
    model = with_lora(tiny.model("llama"))
    trainer = tiny.trainer(tmp_path, model, evaluate=tiny.rows("llama"))
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(InputError, match=r"quantized weights.*hf-calib export"):
        trainer.calibrate(fold=True)
    assert trainer.model is model


def test_an_adapter_on_half_precision_is_merged_in_full_precision(tmp_path):
    model = with_lora(tiny.model("llama").bfloat16())
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data *= 1e-4
    expected = layer.weight.double() + layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()
    trainer = tiny.trainer(tmp_path, model, evaluate=tiny.rows("llama"))
    trainer.calibrate(fold=True)
    merged = trainer.model.model.layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(merged.double(), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_private_push_to_a_public_repository_is_refused(tmp_path, hub, is_made_first):
    hub.is_private = False
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), hub_model_id="me/model", push_to_hub=is_made_first)
    with pytest.raises(InputError, match="exists and is public"):
        trainer.push_to_hub(private=True)
    assert not hub.commits
    hub.is_private = True
    trainer.push_to_hub(private=True)
    assert "model.safetensors" in hub.files


def test_the_prior_is_pushed_only_when_asked_for(tmp_path, hub):
    pushes = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "steps", "save_steps": 1}
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), **UNIGRAM, **pushes)
    trainer.train()
    trainer.push_to_hub()
    assert [name for commit in hub.commits for name in commit if "prior" in name] == []
    with pytest.raises(InputError, match="needs the prior"):
        apply_calibration(AutoModelForSeq2SeqLM.from_pretrained(tmp_path), "me/model", method="desmooth")
    trainer.push_to_hub(include_prior=True)
    assert json.loads(hub.files["calibration.json"])["prior_file"] in hub.files


def test_an_export_takes_the_place_of_an_adapter_on_the_hub(tmp_path, hub, say):
    hub.files |= dict.fromkeys(
        ["calibration.json", "adapter_config.json", "adapter_model.safetensors", "notes.md"], b"{}"
    )
    say("export", STORED / "translation", tmp_path / "model", "--push_to_hub")
    assert len(hub.commits) == 1
    assert hub.files.keys() == {*hub.commits[0], "notes.md"}
    assert not list((tmp_path / "model").rglob("prior*"))


def test_an_adapter_of_someone_else_on_the_hub_is_not_deleted(tmp_path, hub, say):
    hub.files["adapter_config.json"] = b"{}"
    with pytest.raises(SystemExit, match="did not write"):
        say("export", STORED / "classes", tmp_path / "model", "--push_to_hub")
    assert hub.files == {"adapter_config.json": b"{}"}
