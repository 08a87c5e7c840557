import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from hf_calib import apply_calibration
from tests import tiny
from tests.oracles import hard_label_metrics

RELEASED = Path(__file__).parents[1] / "fixtures" / "release_1"
SMALL = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --learning_rate 0.02 --max_steps 20"


def stored(folder, name="calibration.json"):
    return json.loads((folder / name).read_text())


def stock_logits(folder, texts, calibrated_by=None):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model = model if calibrated_by is None else apply_calibration(model, calibrated_by)
    return model(
        **AutoTokenizer.from_pretrained(folder)(list(texts), padding=True, return_tensors="pt")
    ).logits.detach()


@pytest.mark.parametrize("repair", ["temperature", "vector"])
def test_a_pipeline_gives_the_repaired_probabilities_and_the_card_their_figures(
    classify, tickets, tmp_path, say, hub, repair
):
    run, test, exported = classify(f"--repair {repair}"), pd.read_csv(tickets / "test.csv"), tmp_path / "exported"
    say("export", run, exported, "--push_to_hub", "--hub_model_id", "me/tickets")
    classes = ["billing", "login", "refund"]
    answers = pipeline("text-classification", str(exported), top_k=None)(list(test.text))
    probs = torch.tensor(
        [[next(each["score"] for each in row if each["label"] == name) for name in classes] for row in answers]
    )
    torch.testing.assert_close(probs, stock_logits(run, test.text, run).softmax(-1), atol=1e-5, rtol=1e-4)
    for record in (run, exported):
        torch.testing.assert_close(stock_logits(exported, test.text, record).softmax(-1), probs, atol=1e-5, rtol=1e-4)
    expected = hard_label_metrics(probs.log(), torch.tensor([classes.index(label) for label in test.label]))
    listed = {
        result.metric_type: result.metric_value
        for result in ModelCard(hub.files["README.md"].decode()).data.eval_results
    }
    for name in ("nll", "ece", "accuracy"):
        assert (
            listed[name]
            == pytest.approx(expected[name], abs=1e-5)
            == stored(run, "all_results.json")[f"test_repaired_{name}"]
        )
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())
    assert not any(name.endswith((".parquet", ".html")) for name in hub.files)
    say("export", exported, tmp_path / "again")
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (exported / "model.safetensors").read_bytes()


@pytest.mark.parametrize("repair", ["platt", "top_label"])
def test_decisions_stay_the_same(classify, tickets, tmp_path, say, repair):
    run = classify(f"--label_column urgent --class_weights 1,6 --costs 1 2 --repair {repair} --coverage 0.9")
    texts = pd.read_csv(tickets / "validation.csv").text
    expected = stock_logits(run, texts).softmax(-1)[:, 1] >= stored(run)["threshold"] - 1e-6
    assert 0.1 < expected.float().mean() < 0.9
    said = say("export", run, tmp_path / "exported")
    record = stored(tmp_path / "exported")
    assert torch.equal(stock_logits(tmp_path / "exported", texts).softmax(-1)[:, 1] >= record["threshold"], expected)
    model = apply_calibration(AutoModelForSequenceClassification.from_pretrained(run))
    assert torch.equal(stock_logits(run, texts, run).softmax(-1)[:, 1] >= model.decision_threshold, expected)
    assert (record["repair"]["method"], record["sets"]["requested_coverage"]) == ("platt", 0.9)
    assert ("set again" in said) == (repair == "top_label")


def test_a_recipe_folds_and_then_measures_the_saved_weights(classify, tickets, run):
    plain, folded = classify("--repair vector"), classify("--repair vector --fold_calibration", "folded")
    test, before, after = (
        pd.read_csv(tickets / "test.csv"),
        stored(plain, "all_results.json"),
        stored(folded, "all_results.json"),
    )
    expected = hard_label_metrics(stock_logits(folded, test.text), torch.tensor(pd.factorize(test.label, sort=True)[0]))
    assert after["test_nll"] == pytest.approx(expected["nll"], rel=1e-5) == before["test_repaired_nll"]
    for name, as_before in (("test_unrepaired_nll", "test_nll"), ("temperature",) * 2, ("test_calibrated_nll",) * 2):
        assert after[name] == pytest.approx(before[as_before], rel=1e-5)
    assert run("report", folded)["repair"]["metrics"]["nll"]["value"] == pytest.approx(expected["nll"], rel=1e-5)
    again = classify(f"--model_name_or_path {folded} --do_train false --fold_calibration", "again")
    assert stored(again, "all_results.json")["test_nll"] == pytest.approx(expected["nll"], rel=1e-5)
    assert not stored(classify(f"--model_name_or_path {folded} --max_steps 1", "tuned"))["repair"]["folded"]


@pytest.mark.parametrize("folds", [False, True])
def test_lora_is_merged(tmp_path, corpus, saved_model, say, folds):
    from peft import AutoPeftModelForCausalLM

    flags = (
        f"{SMALL} --model_name_or_path {saved_model('llama')} --train_file {corpus}/train.en --block_size 16 "
        "--use_lora --repair temperature"
    )
    say("language-model", *flags.split(), "--output_dir", tmp_path / "run")
    if folds:
        say("language-model", *flags.split(), "--output_dir", tmp_path / "exported", "--fold_calibration")
    else:
        say("export", tmp_path / "run", tmp_path / "exported")
    tokens = torch.tensor([[4, 5, 6]])
    expected = (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")(tokens).logits
        / stored(tmp_path / "run")["temperatures"]["temperature"]
    )
    assert not list((tmp_path / "exported").glob("adapter*"))
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "exported")(tokens).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_a_run_of_the_first_release_exports_and_stays_as_it_was(tmp_path, say):
    run = shutil.copytree(RELEASED / "translation", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    say("export", run, tmp_path / "exported")
    tokens = torch.tensor([[4, 5, 1]])
    plain, folded = (
        AutoModelForSeq2SeqLM.from_pretrained(each)(tokens, decoder_input_ids=tokens).logits
        for each in (run, tmp_path / "exported")
    )
    torch.testing.assert_close(folded, plain / stored(run)["temperatures"]["temperature"])
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_report_on_an_export_says_where_its_figures_are(tmp_path, say):
    say("export", RELEASED / "translation", tmp_path / "export")
    with pytest.raises(SystemExit, match="An export keeps none of your rows: open its report"):
        say("report", tmp_path / "export")


def test_nothing_is_written_over(tmp_path, say):
    run = shutil.copytree(RELEASED / "classifier", tmp_path / "run")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    say("export", run, tmp_path / "exported")
    for destination, message in ((run, "the run itself"), (tmp_path / "mine", "no earlier export")):
        with pytest.raises(SystemExit, match=message):
            say("export", run, destination, "--overwrite")
    with pytest.raises(SystemExit, match="--overwrite"):
        say("export", run, tmp_path / "exported")
    assert "temperature" in say("export", run, tmp_path / "exported", "--overwrite", "--repair", "temperature")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "mine", "run"]


@pytest.mark.slow
def test_onnx_runtime_gives_the_repaired_probabilities(classify, tmp_path, say):
    import onnxruntime

    run, texts = classify("--repair vector"), ["a k l", "e m n"]
    say("export", run, tmp_path / "exported")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    tokens = tiny.tokenizer()(texts, return_tensors="pt").input_ids
    torch.onnx.export(model, (tokens,), tmp_path / "model.onnx", input_names=["input_ids"])
    logits = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input_ids": tokens.numpy()})[0]
    torch.testing.assert_close(
        torch.tensor(logits).softmax(-1), stock_logits(run, texts, run).softmax(-1), atol=1e-5, rtol=1e-4
    )


@pytest.mark.slow
def test_ctranslate2_gives_the_repaired_probabilities(tmp_path, corpus, say):
    import ctranslate2

    for part in (tiny.model("gpt2", vocab_size=len(tiny.WORDS)), tiny.tokenizer(bos_token="</s>")):
        part.save_pretrained(tmp_path / "base")
    flags = (
        f"{SMALL} --model_name_or_path {tmp_path}/base --train_file {corpus}/train.en --block_size 16 --repair "
        "temperature"
    )
    say("language-model", *flags.split(), "--output_dir", tmp_path / "run", "--label_smoothing_factor", 0.4)
    say("export", tmp_path / "run", tmp_path / "exported")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "exported")).convert(str(tmp_path / "converted"))
    scored = ctranslate2.Generator(str(tmp_path / "converted")).score_batch([["a", "b", "c", "d"]])[0]
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "run")(torch.tensor([[4, 5, 6]])).logits[0].detach()
    temperature = stored(tmp_path / "run")["temperatures"]["temperature"]
    assert abs(temperature - 1) > 0.1
    np.testing.assert_allclose(
        scored.log_probs[-3:], (logits / temperature).log_softmax(-1)[range(3), [5, 6, 7]], atol=1e-3
    )
