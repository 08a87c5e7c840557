"""Each family of translators, from training to its export; and several directions in one run."""

import json
import shutil

import pandas as pd
import pytest
import sacrebleu
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_calib
from hf_calib.cli import main
from hf_calib.errors import InputError
from tests.shortcuts import slow_but_for
from tests.translators import FAMILIES, PAIRS, data_flags, saved

QUICK = "--use_cpu --disable_tqdm --eval_strategy no --num_beams 2 --generation_max_length 50 --learning_rate 0.01"


def train(tmp_path, flags, rows=PAIRS, name="run"):
    main(["translate", *data_flags(tmp_path, rows), *f"--output_dir {tmp_path / name} {QUICK} {flags}".split()])
    return json.loads((tmp_path / name / "all_results.json").read_text())


def stock_translation(folder, text):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prefix = (getattr(model.config, "task_specific_params", None) or {}).get("translation_en_to_de", {})
    tokens = model.generate(**tokenizer(prefix.get("prefix", "") + text, return_tensors="pt"), max_length=50)
    # M2M100's tokenizer does not count a language as a special token.
    start = 1 if model.generation_config.forced_bos_token_id is None else 2
    return tokenizer.decode(tokens[0, start:], skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", slow_but_for(FAMILIES, "marian", "t5gemma"))
def test_a_family_learns_resumes_and_exports(tmp_path, family):
    steps = 600 if family == "byt5" else 300  # It spells each word.
    flags = f"--model_name_or_path {saved(family, tmp_path)} --max_steps {steps} --save_steps {steps - 10}"
    flags += " --per_device_train_batch_size 16 --label_smoothing_factor 0"
    results = train(tmp_path, f"{flags} --repair none")
    written = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    # It has learned the words, Ä among them, and where to stop.
    assert results["test_chrf"] > 30
    assert all(text.endswith(".") for text in written.prediction)
    assert results["test_accuracy"] > 0.8
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    # M2M100 numbers its languages on from its pieces, so it can take no more of those.
    assert (tokenizer.unk_token_id in tokenizer(text_target="zwei Äpfel").input_ids) == (family == "m2m100")

    shutil.copytree(tmp_path / "run" / f"checkpoint-{steps - 10}", tmp_path / "moved")
    train(tmp_path, f"{flags} --repair none --resume_from_checkpoint {tmp_path / 'moved'}", name="again")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("run", "again")))

    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    assert [stock_translation(tmp_path / "export", text) for text in written.source] == written.prediction.tolist()


def test_madlad_gets_its_own_tag_and_no_english_prefix(tmp_path, capsys):
    train(tmp_path, f"--model_name_or_path {saved('madlad', tmp_path)} --max_steps 1 --show_examples 1")
    assert f"1. <2de> {PAIRS[0]['en']}" in capsys.readouterr().out


@pytest.mark.parametrize("code", ["gsw_Latn", "srp_Latn"])
def test_a_related_language_or_script_is_never_taken_instead(tmp_path, code):
    with pytest.raises(SystemExit, match=f"does not know the language '{code}'"):
        train(tmp_path, f"--model_name_or_path {saved('nllb', tmp_path)} --target_lang {code} --target_column de")


def test_an_adapter_learns_a_missing_letter_too(tmp_path):
    base = saved("mt5", tmp_path)
    train(tmp_path, f"--model_name_or_path {base} --use_lora --max_steps 5 --repair none")
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.decode(tokenizer("zwei Äpfel").input_ids, skip_special_tokens=True) == "zwei Äpfel"
    before, after = (AutoModelForSeq2SeqLM.from_pretrained(each).shared.weight for each in (base, tmp_path / "export"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [tokenizer.convert_tokens_to_ids("Ä")]


@pytest.mark.parametrize("family", slow_but_for(["nllb", "from scratch", "madlad"], "nllb"))
def test_one_run_learns_both_directions(tmp_path, run, family):
    rows = [
        {"source": pair[source], "target": pair[target], "source_lang": source, "target_lang": target}
        for pair in PAIRS
        for source, target in (("en", "de"), ("de", "en"))
    ]
    model = "--from_scratch --hidden_size 32 --num_layers 1 --dropout 0 --max_steps 1000 --max_tokens_per_batch 512"
    model = model if family == "from scratch" else f"--model_name_or_path {saved(family, tmp_path)} --max_steps 300"
    train(tmp_path, f"{model} --save_strategy no", rows)
    written = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    slices = run("report", tmp_path / "run")["slices"]
    for name, own in (("en → de", written[::2]), ("de → en", written[1::2])):
        bleu = sacrebleu.corpus_bleu([*own.prediction], [[*own.reference]]).score
        assert slices[name]["metrics"]["bleu"]["value"] == pytest.approx(bleu)
        assert bleu > 50
    predictor = hf_calib.load(tmp_path / "run")
    assert [row["prediction"] for row in predictor.predict(rows[-10:])] == written.prediction.tolist()
    with pytest.raises(InputError, match="Say which"):
        predictor.predict(["We buy."])


@pytest.mark.parametrize(
    ("flags", "dropout", "weight"),
    [("", 0.3, 2.5), ("--num_train_epochs 10", 0.1, 0), ("--dropout 0", 0, 0), ("--rdrop_weight 1", 0.3, 1)],
)
def test_a_new_translator_is_regularised_by_how_often_it_reads_its_data(tmp_path, flags, dropout, weight):
    train(tmp_path, f"--from_scratch --hidden_size 16 --num_layers 1 --save_strategy no {flags}", PAIRS[:24])
    assert json.loads((tmp_path / "run" / "config.json").read_text())["dropout"] == dropout
    assert json.loads((tmp_path / "run" / "calibration.json").read_text())["objective"].get("rdrop_weight", 0) == weight


def test_a_run_whose_bleu_fell_says_so(tmp_path, say):
    train(tmp_path, f"--model_name_or_path {saved('nllb', tmp_path)} --max_steps 120 --save_strategy no")
    figures = json.loads((path := tmp_path / "run" / "all_results.json").read_text())
    path.write_text(json.dumps(figures | {"before_bleu": 100.5}))
    assert "Training took its BLEU from 100.5 to" in say("report", tmp_path / "run")
    assert "Did it learn? Partly" in say("report", tmp_path / "run", "--verbose")
