"""Programs that follow the manual of a release. What they gave then is in `fixtures/`, and never changes."""

import json
import runpy
import shutil
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_calib import CalibArguments, apply_calibration, cli
from hf_calib.cli.commands import RECIPES
from tests import tiny

HERE = Path(__file__).parent
STORED = HERE.parent / "fixtures" / "release_1"
FLAGS = json.loads((HERE / "flags.json").read_text())
OUTPUTS = json.loads((HERE / "outputs.json").read_text())
QUICK = "--use_cpu --disable_tqdm --learning_rate 0.02 --max_tokens_per_batch 200"
TRANSLATION = f"{QUICK} --max_steps 12 --save_steps 6 --num_beams 1 --generation_max_length 8 --smoothing_prior unigram"


def data(kind):
    return " ".join(f"--{split}_file {STORED}/data/{kind}_{split}.csv" for split in ("train", "validation", "test"))


def run_recipe(recipe, flags, folder):
    cli.main([recipe, *flags.split(), "--output_dir", str(folder)])
    return json.loads((folder / "all_results.json").read_text())


def assert_holds(now, released, where=""):
    """Everything that was there still is, with the same value. Intervals and wording may improve."""
    if isinstance(released, dict):
        for key in released.keys() - {"low", "high", "notes"}:
            assert key in now, f"{where}/{key} is gone"
            assert_holds(now[key], released[key], f"{where}/{key}")
    elif isinstance(released, list):
        for item, released_item in zip(now, released, strict=True):
            assert_holds(item, released_item, where)
    elif isinstance(released, float):
        assert now == pytest.approx(released, rel=2e-3, abs=1e-6), where
    else:
        assert now == released, where


def stored_results(run):
    results = json.loads((STORED / run / "all_results.json").read_text())
    # The test_calibrated figures were those of a temperature, and are now those of the chosen repair.
    changed = ("runtime", "second", "time", "signature")
    return {key: value for key, value in results.items() if not key.endswith(changed) and "_calibrated_" not in key}


def test_the_translation_recipe_gives_the_released_weights_and_figures(tmp_path, saved_model):
    results = run_recipe(
        "translate",
        f"{TRANSLATION} {data('pairs')} --model_name_or_path {saved_model('t5')} --label_smoothing_factor 0.1",
        tmp_path,
    )
    assert_holds(results, stored_results("translation"))
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path, STORED / "translation")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)


def test_the_text_classifier_recipe(tmp_path):
    files = data("texts").split(" ", 2)[2]  # Without the training file, whose rows would now be left out of the fit.
    flags = f"{QUICK} {files} --do_train false --repair temperature --model_name_or_path {STORED / 'classifier'}"
    released = {
        key: value for key, value in stored_results("classifier").items() if key.startswith(("test", "threshold"))
    }
    released.pop("test_rows_also_in_train")
    # Those were at a probability of ½, and are now of the decisions at the threshold.
    released = {key: value for key, value in released.items() if not key.endswith(("accuracy", "macro_f1"))}
    assert_holds(run_recipe("classify_text", flags, tmp_path), released)


@pytest.mark.parametrize("page", sorted((HERE / "docs").glob("*.py")), ids=lambda page: page.stem)
def test_documented_examples_run(page, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    given = {
        "model": tiny.model("t5"),
        "tokenizer": tiny.tokenizer(),
        "train": tiny.rows("t5"),
        "valid": tiny.rows("t5"),
    }
    runpy.run_path(str(page), given)
    assert ("calibration.json" in hub.files) == page.stem.endswith("readme")


@pytest.mark.parametrize("owner", FLAGS)
def test_every_flag_is_still_there(owner, capsys):
    if owner == "arguments":
        assert {*FLAGS[owner]} <= {setting.name for setting in fields(CalibArguments)}
        return
    with pytest.raises(SystemExit):
        cli.main([owner, "--help_all" if owner.replace("_", "-") in RECIPES.keys() - {"study"} else "--help"])
    listed = capsys.readouterr().out.replace(",", " ").split()
    assert [flag for flag in FLAGS[owner] if f"--{flag}" not in listed] == []


@pytest.mark.parametrize("command", OUTPUTS)
def test_a_stored_run_gives_the_released_json(command, monkeypatch, capsys):
    monkeypatch.chdir(STORED)
    cli.main([*command.split(), "--json"])
    released = OUTPUTS[command]
    # These were copied from before scaling, and never measured.
    for name in ("bleu", "chrf", "length_ratio"):
        released.get("calibrated", {}).pop(name, None)
    assert_holds(json.loads(capsys.readouterr().out), released)


def test_a_stored_run_loads_with_its_temperature():
    model, tokens = AutoModelForSeq2SeqLM.from_pretrained(STORED / "translation"), torch.tensor([[4, 5, 1]])
    expected = model(tokens, decoder_input_ids=tokens).logits / stored_results("translation")["temperature"]
    torch.testing.assert_close(apply_calibration(model)(tokens, decoder_input_ids=tokens).logits, expected)


def test_a_stored_checkpoint_resumes_to_the_released_weights(tmp_path, saved_model):
    shutil.copytree(STORED / "translation" / "checkpoint-6", tmp_path / "out" / "checkpoint-6")
    flags = f"{TRANSLATION} {data('pairs')} --model_name_or_path {saved_model('t5')} --output_dir {tmp_path}/out"
    import_module("hf_calib.recipes.translate").main([*flags.split(), "--resume_from_checkpoint"])
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path / "out", STORED / "translation")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)


def test_a_checkpoint_of_a_new_model_resumes_with_its_own_tokenizer(tmp_path):
    shutil.copytree(STORED / "from_scratch", tmp_path / "out")
    learned = json.loads((tmp_path / "out" / "checkpoint-2" / "tokenizer.json").read_text())["model"]["vocab"]
    small = "--from_scratch --hidden_size 16 --num_layers 1 --vocab_size 400 --num_beams 1 --generation_max_length 4"
    limits = "--max_eval_samples 4 --max_predict_samples 4 --max_steps 3"
    run_recipe("translate", f"{QUICK} {small} {limits} --resume_from_checkpoint", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "tokenizer.json").read_text())["model"]["vocab"] == learned


def test_a_stored_classifier_cuts_texts_where_its_training_did(tmp_path, say):
    words = ["a"] * 200 + ["b", "c"] * 150
    (tmp_path / "long.txt").write_text(" ".join(words) + "\n")
    say("predict", STORED / "classifier", tmp_path / "long.txt", "--output", tmp_path / "out.jsonl", "--repair", "none")
    tokens = AutoTokenizer.from_pretrained(STORED / "classifier")(" ".join(words), truncation=True, max_length=256)
    model = AutoModelForSequenceClassification.from_pretrained(STORED / "classifier")
    probs, row = (
        model(torch.tensor([tokens.input_ids])).logits.softmax(-1)[0],
        json.loads((tmp_path / "out.jsonl").read_text()),
    )
    assert row["confidence"] == pytest.approx(probs[model.config.label2id[row["prediction"]]].item(), abs=1e-6)


def test_the_export_of_a_stored_translator_keeps_its_prefix_and_tags(tmp_path, say):
    say("export", STORED / "translation", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.language, card.data.tags[0]) == (["en", "de"], "translation")
    assert "'translate English to German: A dog runs" in card.text
    task = json.loads((tmp_path / "out" / "calibration.json").read_text())["task"]
    assert (task["prefix"], task["max_length"]) == ("translate English to German: ", 256)
