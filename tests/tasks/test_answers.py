"""`p_correct`, graders, and the outputs that are never accepted."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import hf_calib
from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.metrics.answers import Answers, word_signals
from hf_calib.metrics.graders import Grader
from hf_calib.modeling.generation import generate_scored
from hf_calib.tasks import rules as output_rules
from hf_calib.tasks.translation import Translation
from tests import tiny

QUICK = "--use_cpu --disable_tqdm"


@pytest.mark.parametrize("family", ["t5", "mbart", "gpt2"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("temperature", [None, 1.7])
def test_scores_are_those_of_a_pass_over_what_was_written(family, beams, temperature):
    model = tiny.model(family, **({"initializer_range": 0.5} if family == "gpt2" else {})).eval()
    prompts = [row["input_ids"][:-1] for row in tiny.rows("gpt2", 12)]
    batch = tiny.tokenizer(padding_side="left" if family == "gpt2" else "right").pad(
        {"input_ids": prompts}, return_tensors="pt"
    )
    options = {"num_beams": beams, "max_new_tokens": 6, "repetition_penalty": 1.5, "sequence_bias": [[[tiny.EOS], 1.0]]}
    written = generate_scored(model, batch, options, tiny.PAD, Temperature(temperature) if temperature else Repair())
    stock = model.generate(**batch, **options)[:, batch.input_ids.shape[1] if family == "gpt2" else 1 :]
    for prompt, each, expected in zip(prompts, written, stock.tolist(), strict=True):
        tokens = each.tokens.tolist()
        assert (tokens, each.hit_limit) == (expected[: len(tokens)], tiny.EOS not in expected[: len(tokens)])
        if family == "gpt2":
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        else:
            start = model.generation_config.decoder_start_token_id
            logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[start, *tokens[:-1]]])).logits[0]
        log_probs = (logits.double() / (temperature or 1)).log_softmax(-1)[range(len(tokens)), tokens]
        assert each.log_probs == pytest.approx(log_probs.tolist(), abs=1e-4)


def test_the_fit_is_logistic_regression_and_a_calibrated_confidence_stays():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(5000, 2))
    truth = expit(values @ [1.5, -0.5] + 0.3)
    right = generator.random(5000) < truth
    signals = {"a": values[:, 0], "b": values[:, 1]}
    expected = LogisticRegression().fit(values, right).predict_proba(values)[:, 1]
    assert Correctness.fit(Answers.of(right, truth, signals).graded(right), False).chance(signals) == pytest.approx(
        expected, abs=2e-3
    )
    for confidence, allowed in ((truth, 1e-9), (truth**0.5, 0.03)):
        answers = Answers.of(right, confidence).graded(right)
        assert np.abs(Correctness.fit(answers, True).chance(answers.signals) - truth).mean() < allowed


def test_a_word_gets_the_probability_of_its_own_tokens():
    log_probs = np.log([0.5, 0.8, 0.9, 0.4, 0.3, 0.7])
    signals = word_signals("Ein Hund 公园", [" Ein", " ", "Hu", "nd", " 公园", ""], log_probs)
    assert expit(signals["own"]) == pytest.approx([0.5, 0.8 * 0.9 * 0.4, 0.3, 0.3])


@pytest.mark.parametrize(
    ("grader", "output", "reference", "is_right"),
    [
        ("number", "So it costs $1,250.00.", "5 * 250 = 1250\n#### 1250", True),
        ("number", "3-4 is -1", "#### 1", False),
        ("number", "It is 10-4", "4", True),
        ("number", "no idea", "none", False),
        ("exact", " Paris. ", "paris", True),
        ("exact", "not Paris", "Paris", False),
    ],
)
def test_graders(grader, output, reference, is_right):
    assert Grader(grader).verdicts([output], [reference]).tolist() == [is_right]


@pytest.mark.parametrize(
    ("source", "output", "reason"),
    [
        ("asdf", "asdf", "copies"),
        ("Press <b>Save</b>.", "Drücke b>Sichern/b>.", "<b>"),
        ("Keep {count} files", "Behalte count Dateien", "{count}"),
        ("Hello %s", "Hallo", "%s"),
        ("Order 4711 left", "Bestellung 471 ist weg", "4711"),
        ("Łukasz waits", "ukasz wartet", "Łukasz"),
        ("Go on", "und so und so und so und so weiter", "repeats"),
        ("Pay 1,250.50 at 9", "Zahle um 9 Uhr 1.250,50", ""),
        ("Männer grüßen <b>Jürgen</b>", "Men greet <b>Juergen</b>", ""),
        ("100% sure", "100 % sicher", ""),
    ],
)
def test_a_translations_faults(source, output, reason):
    found = next(filter(None, (rule(source, output) for rule in Translation.output_rules)), "")
    assert reason in found
    assert bool(found) == bool(reason)
    assert output_rules.loops("stop stop stop stop stop", "nein nein nein nein nein") == ""


def test_peoples_verdicts_on_real_translations(real_data, run):
    validation, test = (real_data / "mlqe_pe" / f"ro_en_{split}.jsonl" for split in ("validation", "test"))
    report = run("report", test, "--validation", validation, "--min_quality", 70)

    def features(path):
        rows = pd.read_json(path, lines=True)
        odds = lambda value: value - np.log1p(-np.exp(value))  # noqa: E731
        return [
            [odds(np.mean(each)), odds(min(each)), np.std(each), np.log(len(each))] for each in rows.log_probs
        ], rows.quality >= 70

    values, right = features(test)
    expected = LogisticRegression().fit(*features(validation)).predict_proba(values)[:, 1]
    assert report["answers"]["metrics"]["brier"]["value"] == pytest.approx(brier_score_loss(right, expected), abs=2e-3)
    assert report["answers"]["metrics"]["roc_auc"]["value"] == pytest.approx(roc_auc_score(right, expected), abs=5e-3)
    assert report["words"]["metrics"]["roc_auc"]["value"] > 0.8


def test_a_table_of_confidence_and_correct(tmp_path, run):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"Confidence": generator.random(300), "correct": generator.choice(["yes", "no"], 300)})
    table.to_csv(tmp_path / "a.csv", index=False, sep=";")
    metrics = run("report", tmp_path / "a.csv")["answers"]["metrics"]
    assert metrics["brier"]["value"] == pytest.approx(brier_score_loss(table.correct == "yes", table.Confidence))


def test_a_grader_of_ones_own_is_never_imported_by_a_record(corpus, saved_model, say, monkeypatch):
    monkeypatch.chdir(corpus)
    (corpus / "my_grader.py").write_text("def starts_well(output, reference):\n    return reference[0] < 'e'\n")
    flags = f"--validation_file train --test_file test --source_prefix= --generation_max_length 6 --num_beams 1 {QUICK}"
    say("calibrate", saved_model("t5"), *flags.split(), "--output_dir", "run", "--grader", "my_grader:starts_well")
    del sys.modules["my_grader"]
    share = np.mean([line < "e" for line in (corpus / "test.de").read_text().splitlines()])
    assert json.loads((corpus / "run" / "all_results.json").read_text())["test_answers_accuracy"] == pytest.approx(
        share
    )
    say("report", "run", "--max_error", 0.5)
    say("export", "run", "model")
    long_text = "a b. \n" * 200
    unknown, long = hf_calib.load("model").predict(["今天 天气", long_text])
    assert "my_grader" not in sys.modules
    assert ("does not know" in unknown["reason"], unknown["accepted"]) == (True, False)
    alone = hf_calib.load("model").predict("a b.")[0]["prediction"]
    assert long["prediction"] == f"{alone} \n" * 200


@pytest.mark.parametrize("are_right", [True, False])
def test_right_answers_count_as_learning_though_the_tokens_differ(corpus, saved_model, say, monkeypatch, are_right):
    monkeypatch.chdir(corpus)
    (corpus / f"always_{are_right}.py").write_text(f"def verdict(output, reference):\n    return {are_right}\n")
    flags = f"--validation_file val --test_file train --source_prefix= --generation_max_length 3 --num_beams 1 {QUICK}"
    said = say("calibrate", saved_model("t5"), *flags.split(), "--grader", f"always_{are_right}:verdict")
    assert ("It beats guessing" in say("report", "runs/calibrate", "--verbose")) == are_right
    assert ("Train it on such data" in said) != are_right


def test_a_language_model_answers_in_labels_that_share_their_first_token(tickets, tmp_path, say, saved_model):
    labels, base = {"billing": "x", "login": "x y", "refund": "z"}, saved_model("gpt2")
    rows = pd.read_csv(tickets / "test.csv").replace({"label": labels})[:60]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--validation_file {tmp_path}/rows.csv --output_dir {tmp_path}/run --repair temperature {QUICK}".split()
    say("calibrate", base, "--labels", *labels.values(), "--prompt", "t {text} l", *flags)
    model, ids = tiny.model("gpt2").eval(), tiny.WORDS.index

    def probability(text, label):
        prompt, ending = ([*map(ids, each.split())] for each in (f"t {text} l", label))
        log_probs = model(torch.tensor([prompt + ending])).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
        return log_probs[range(len(ending)), ending].sum().exp().item()

    expected = np.array([[probability(text, label) for label in labels.values()] for text in rows.text])
    expected[:, 0] -= expected[:, 1]
    temperature = json.loads((tmp_path / "run" / "all_results.json").read_text())["temperature"]
    expected = softmax(np.log(expected) / temperature, axis=1)
    say("export", tmp_path / "run", tmp_path / "model")
    answers = pd.DataFrame(hf_calib.load(tmp_path / "model").predict(rows.text))
    assert answers.prediction.tolist() == [[*labels.values()][place] for place in expected.argmax(1)]
    assert answers.confidence.tolist() == pytest.approx(expected.max(1), abs=1e-4)
