"""A run's folder tells one story, whatever happens to it and whenever."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import hf_calib
from hf_calib.calibration.record import Record
from hf_calib.cli import reports
from hf_calib.errors import InputError
from hf_calib.runs.saved import SavedModel
from hf_calib.trainer import trainer as trainer_module
from tests import tiny

STORED = Path(__file__).parents[1] / "fixtures" / "release_4"
TAKE_THE_LOCK = """
import sys
from hf_calib.io.folder import RunFolder
with RunFolder(sys.argv[1]).locked():
    pass
"""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "classes", tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_locked(folder):
    done = subprocess.run([sys.executable, "-c", TAKE_THE_LOCK, folder], capture_output=True, text=True)
    return "Another run is using" in done.stderr


@pytest.mark.parametrize(("flags", "stores"), [("--max_error 0.7", True), ("--max_error 0.7 --no_store", False)])
def test_a_report_that_stores_reads_under_the_lock(stored, say, monkeypatch, flags, stores):
    read, locked = reports.read_results, []
    monkeypatch.setattr(reports, "read_results", lambda *a, **k: locked.append(is_locked(stored)) or read(*a, **k))
    say("report", stored, *flags.split())
    assert locked == [stores]
    assert (Record.load(stored).calibration.abstention.max_error == 0.7) == stores


@pytest.mark.parametrize("command", ["export {run} {tmp}/model", "predict {run} {rows} --output {tmp}/model.csv"])
def test_a_run_that_changes_while_it_is_read_is_refused(stored, tickets, tmp_path, say, monkeypatch, command):
    load = SavedModel.load

    def retrained_meanwhile(*given):
        loaded = load(*given)
        Record().save(stored)
        return loaded

    monkeypatch.setattr(SavedModel, "load", retrained_meanwhile)
    with pytest.raises(SystemExit, match="while it was being read"):
        say(*command.format(run=stored, tmp=tmp_path, rows=tickets / "test.csv").split())
    assert not list(tmp_path.glob("model*"))


def test_an_export_does_not_replace_a_run_that_took_its_place_meanwhile(stored, tmp_path, say, monkeypatch):
    say("export", stored, tmp_path / "model")
    load = SavedModel.load

    def trained_meanwhile(*given):
        shutil.rmtree(tmp_path / "model")
        shutil.copytree(STORED / "binary", tmp_path / "model")
        return load(*given)

    monkeypatch.setattr(SavedModel, "load", trained_meanwhile)
    with pytest.raises(SystemExit, match="no earlier export"):
        say("export", stored, tmp_path / "model", "--overwrite")
    assert contents(tmp_path / "model") == contents(STORED / "binary")


@pytest.mark.parametrize("stopped_in", ["measure_splits", "write_report"])
def test_a_folder_that_was_not_finished_is_refused_until_it_is(
    classify, tickets, tmp_path, say, monkeypatch, stopped_in
):
    source, again, rows = classify("--max_error 0.5"), tmp_path / "again", tickets / "test.csv"

    def stop(*given, **named):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(trainer_module, stopped_in, stop)
        say("calibrate", source, "--validation_file", rows, "--output_dir", again)
    assert (again / "model.safetensors").exists()
    for command in (f"predict {again} {rows} --output {tmp_path}/out.csv", f"export {again} {tmp_path}/model"):
        with pytest.raises(SystemExit, match="is not finished"):
            say(*command.split())
    with pytest.raises(InputError, match="is not finished"):
        hf_calib.report(again)
    with pytest.raises(InputError, match="is not finished"):
        hf_calib.apply_calibration(AutoModelForSequenceClassification.from_pretrained(again))

    say(
        "calibrate",
        again,
        "--validation_file",
        rows,
        "--output_dir",
        again,
        "--overwrite_output_dir",
        "--max_error=0.5",
    )
    assert "accepted" in hf_calib.load(again).predict("a k")[0]


def test_a_new_vocabulary_has_no_token_of_one_row_and_no_long_number(tmp_path, say):
    pairs = [(f"the dog {number % 7} runs in 2019", f"der Hund {number % 7} rennt 2019") for number in range(60)]
    private = [("Zbigniew pays with 4929173650284417", "Zbigniew zahlt mit 4929173650284417")] * 3
    pd.DataFrame(pairs + private, columns=["en", "de"]).to_csv(tmp_path / "pairs.csv", index=False)
    files = f"--train_file {tmp_path}/pairs.csv --do_eval false --output_dir {tmp_path}/run"
    say(*f"translate --from_scratch --hidden_size 16 --num_layers 1 --max_steps 1 --use_cpu {files}".split())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    words = {tokenizer.decode([number]).strip() for number in range(len(tokenizer))}
    assert {"dog", "Hund", "rennt"} <= words
    assert [word for word in words if len(word) > 2 and word in "Zbigniew 4929173650284417 zahlt"] == []
    assert "2019" not in words
    assert tokenizer.decode(tokenizer(private[0][0]).input_ids, skip_special_tokens=True) == private[0][0]
    assert "reveals words and names" in (tmp_path / "run" / "README.md").read_text()


def marian(tmp_path):
    """Loaded again, its positions can be trained, and still are not saved."""
    tiny.model("marian").save_pretrained(tmp_path / "base")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    return model.requires_grad_()


def test_the_saved_marian_is_the_trained_one(tmp_path):
    trainer = tiny.trainer(tmp_path / "run", marian(tmp_path), tiny.rows("marian"), max_steps=5, learning_rate=0.1)
    trainer.train()
    trainer.save_model()
    saved = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict())


def test_a_checkpoint_that_trained_marians_positions_still_resumes(tmp_path, monkeypatch):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    with monkeypatch.context() as patch:
        patch.setattr(trainer_module, "freeze_unsaved_weights", lambda model: [])
        tiny.trainer(tmp_path / "run", marian(tmp_path), tiny.rows("marian"), **settings).train()
    trainer = tiny.trainer(tmp_path / "run", marian(tmp_path), tiny.rows("marian"), **settings)
    assert trainer.train(str(tmp_path / "run" / "checkpoint-2")).global_step == 4


def test_a_weight_that_an_adapter_would_not_save_is_refused(tmp_path):
    model = get_peft_model(tiny.model("llama"), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    model.get_base_model().model.norm.weight.requires_grad_()
    with pytest.raises(InputError, match=r"norm\.weight would be trained, but an adapter is saved without it"):
        tiny.trainer(tmp_path, model, tiny.rows("llama"), max_steps=1).train()


def classifier_trainer(folder, **settings):
    model = tiny.model("bert", "SequenceClassification", num_labels=3, initializer_range=1.0)
    tokenizer = tiny.tokenizer()
    texts = [f"{first} {second}" for first in "abcdef" for second in "klmnop"]
    said = model.eval()(**tokenizer(texts, return_tensors="pt")).logits.argmax(1).tolist()
    # It is wrong on every fourth row, however sure.
    rows = [{**tokenizer(text), "labels": (said[row] + (row % 4 == 0)) % 3} for row, text in enumerate(texts)]
    return tiny.trainer(folder, model, rows, rows, **settings)


def logits_of(model):
    return model.eval()(torch.tensor([[4, 9, 5]])).logits


@pytest.mark.parametrize("save", ["save_model", "save_report"])
def test_folding_after_saving_folds_the_saved_weights_too(tmp_path, save):
    trainer = classifier_trainer(tmp_path)
    getattr(trainer, save)()
    unrepaired = logits_of(trainer.model)
    repair = trainer.calibrate(method="temperature", fold=True)
    assert repair.temperature > 1.2
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(saved), unrepaired / repair.temperature)
    assert Record.load(tmp_path).calibration.folded
    assert not [*tmp_path.glob("*.parquet"), *tmp_path.glob("*.html")]


def test_results_go_with_the_weights_that_they_describe_and_not_before(tmp_path):
    trainer = classifier_trainer(tmp_path, max_steps=2)
    trainer.save_report()
    (tmp_path / "notes.txt").write_text("mine")
    trainer.save_model()
    tiny.trainer(tmp_path, AutoModelForSequenceClassification.from_pretrained(tmp_path)).save_model()
    results = [tmp_path / name for name in ("validation_predictions.parquet", "all_results.json", "report.html")]
    assert all(path.exists() for path in results)
    trainer.train()
    trainer.save_model()
    assert not any(path.exists() for path in results)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def with_temperature(source, folder, temperature, shift):
    """A copy of a run with other weights in its head, and a temperature as its repair."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    weights["classifier.bias"] += shift
    save_file(weights, folder / "other.safetensors", {"format": "pt"})
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    record = json.loads((folder / "calibration.json").read_text())
    record["repair"] |= {"method": "temperature", "parameters": {"temperature": temperature}}
    (folder / "calibration.json").write_text(json.dumps(record))


def test_a_revision_gets_its_own_repair(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, commits = tmp_path / "cache" / "models--me--model", {"1" * 40: 2.0, "2" * 40: 4.0}
    for commit, temperature in commits.items():
        with_temperature(stored, cached / "snapshots" / commit, temperature, shift=temperature)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("2" * 40)
    for commit, temperature in commits.items():
        model = AutoModelForSequenceClassification.from_pretrained("me/model", revision=commit)
        expected = logits_of(model) / temperature
        torch.testing.assert_close(logits_of(hf_calib.apply_calibration(model)), expected)


def test_a_folder_that_was_trained_again_since_loading_is_refused_unless_it_is_named(stored):
    model = AutoModelForSequenceClassification.from_pretrained(stored)
    expected = logits_of(model) / 4
    with_temperature(STORED / "classes", stored.with_name("new"), 4.0, shift=1.0)
    for path in stored.with_name("new").glob("*.*"):
        path.replace(stored / path.name)
    with pytest.raises(InputError, match="are not this model's"):
        hf_calib.apply_calibration(model)
    torch.testing.assert_close(logits_of(hf_calib.apply_calibration(model, stored)), expected)
