import json
import math

import evaluate
import numpy as np
import pytest
import sacrebleu
from scipy import optimize, special, stats
from sklearn import metrics as sk

from hf_calib import wilson_interval
from hf_calib.calibration.repairs import fit_temperature
from hf_calib.calibration.thresholds import Sweep, ThresholdRule
from hf_calib.metrics import calibration_module
from hf_calib.metrics.decisions import risk_coverage
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TranslationMeasures
from hf_calib.tasks.registry import task_of_predictions
from tests.oracles import binned_gaps, simulated
from tests.shortcuts import text_estimates


def figures(found):
    return task_of_predictions(found).outputs(found).measures(found).compute()


@pytest.mark.parametrize(("successes", "trials"), [(17, 20), (0, 5), (5, 5), (400, 1000)])
def test_wilson_agrees_with_scipy(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(("classes", "rows"), [(2, 300), (2, 5000), (6, 400)])
def test_values_agree_with_scikit_learn_and_scipy(classes, rows):
    logits, labels = simulated(np.random.default_rng(classes), rows, classes, temperature=1.5)
    probs = special.softmax(logits, axis=1)
    probs = (
        np.stack([1 - probs[:, 1].round(3).clip(0.001, 0.999), probs[:, 1].round(3).clip(0.001, 0.999)], 1)
        if classes == 2
        else probs
    )
    found = Predictions.from_probs(probs, labels)
    predicted, confidence = found.predicted, probs.max(1)
    shares, gaps = binned_gaps(confidence, predicted == labels)
    mass_shares, mass_gaps = binned_gaps(
        confidence, predicted == labels, np.quantile(confidence, np.linspace(0, 1, 16))[1:]
    )
    expected = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "majority_baseline": np.bincount(labels).max() / rows,
        "macro_f1": sk.f1_score(labels, predicted, average="macro"),
        "micro_f1": sk.f1_score(labels, predicted, average="micro"),
        "nll": sk.log_loss(labels, probs),
        "nll_bits": sk.log_loss(labels, probs) / math.log(2),
        "label_entropy": stats.entropy(np.bincount(labels)),
        "brier": sk.brier_score_loss(labels, probs, scale_by_half=False),
        "overconfidence": confidence.mean() - sk.accuracy_score(labels, predicted),
        "ece": shares @ np.abs(gaps),
        "ece_equal_mass": mass_shares @ np.abs(mass_gaps),
        "mce": np.abs(gaps).max(),
        "ece_classwise": np.mean(
            [np.abs(np.prod(binned_gaps(probs[:, k], labels == k), axis=0)).sum() for k in range(classes)]
        ),
    }
    if classes == 2:
        expected |= dict(
            zip(
                ("precision", "recall", "f1"),
                sk.precision_recall_fscore_support(labels, predicted, average="binary"),
                strict=False,
            )
        )
        expected |= {
            "roc_auc": sk.roc_auc_score(labels, probs[:, 1]),
            "average_precision": sk.average_precision_score(labels, probs[:, 1]),
        }
    result = figures(found)
    assert {name: result[name].value for name in expected} == pytest.approx(expected)
    assert all(each.low <= each.value <= each.high for each in result.values())
    assert result == figures(found)
    reference = stats.bootstrap((found.nll,), np.mean, method="percentile", n_resamples=2000, rng=0).confidence_interval
    assert (result["nll"].low, result["nll"].high) == pytest.approx(
        tuple(reference), abs=0.1 * (reference.high - reference.low)
    )


@pytest.mark.parametrize("temperature", [1.0, 1.6])
def test_intervals_cover_the_truth(temperature):
    from benchmarks.interval_coverage import coverage

    covered = coverage(rows=300, classes=2, temperature=temperature, trials=60)
    # With true coverage of 95%, fewer than 51 in 60 has a chance under 0.1%.
    assert min(covered.values()) >= 51 / 60, covered


def test_debiasing_removes_most_of_what_noise_adds():
    draws = [
        figures(Predictions.from_logits(*simulated(np.random.default_rng(seed), 300, 3, 1.0))) for seed in range(12)
    ]
    assert np.mean([each["debiased_rms_error"].value for each in draws]) < 0.5 * np.mean(
        [each["ece_equal_mass"].value for each in draws]
    )


def test_tokens_are_resampled_by_sentence():
    logits, labels = simulated(np.random.default_rng(0), 200, 4, 1.0)
    alone = figures(Predictions.from_logits(logits, labels))
    copies = figures(
        Predictions.from_logits(logits.repeat(10, 0), labels.repeat(10), example=np.arange(200).repeat(10))
    )
    for name in ("nll", "accuracy", "ece"):
        assert (copies[name].low, copies[name].high) == pytest.approx((alone[name].low, alone[name].high), abs=0.012)


def test_one_class_leaves_metrics_undefined():
    result = figures(Predictions.from_probs(np.array([0.1, 0.2, 0.4]), np.zeros(3, int)))
    assert [result[name].value for name in ("precision", "recall", "f1", "roc_auc", "average_precision")] == [None] * 5
    assert result["accuracy"].value == 1
    json.dumps({name: each.as_json() for name, each in result.items()}, allow_nan=False)


def test_risk_and_coverage_keep_ties_together():
    curve = risk_coverage(np.array([0.9, 0.6, 0.9, 0.7]), np.array([True, False, False, True]))
    assert (curve.coverage.tolist(), curve.risk.tolist()) == ([0.5, 0.75, 1], pytest.approx([1 / 2, 1 / 3, 1 / 2]))


def test_bleu_and_its_interval_agree_with_sacrebleu():
    generator = np.random.default_rng(0)
    words = generator.integers(30, size=(80, 12))
    references, translations = (
        [" ".join(f"w{word}" for word in row) for row in each]
        for each in (words, np.where(generator.random(words.shape) < 0.2, 99, words))
    )
    found = text_estimates(TranslationMeasures, translations, references, "de")
    for name, scorer in (("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())):
        expected = scorer.corpus_score(translations, [references], n_bootstrap=1000)
        assert found[name].value == pytest.approx(expected.score)
        assert (found[name].high - found[name].low) / 2 == pytest.approx(expected._ci, rel=0.15)


@pytest.mark.parametrize("temperature", [0.05, 0.6, 1.0, 2.5, 30])
def test_temperature_agrees_with_scipy(temperature):
    logits, labels = simulated(np.random.default_rng(1), 500, 5, temperature)

    def nll(log_temperature):
        return -special.log_softmax(logits / np.exp(log_temperature), axis=1)[np.arange(500), labels].mean()

    assert fit_temperature(logits, labels) == pytest.approx(np.exp(optimize.minimize_scalar(nll, (-1, 1)).x), rel=1e-4)


@pytest.mark.parametrize("labels", [[0, 1], [1, 0]])
def test_a_temperature_without_a_minimum_stays_one(labels, caplog):
    assert fit_temperature(np.array([[9.0, 0.0], [0.0, 9.0]]), np.array(labels)) == 1
    assert "does not pin the temperature down" in caplog.text
    assert ("gets all of it right" if labels == [0, 1] else "does no better than chance") in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_agree_with_trying_each(seed):
    logits, labels = simulated(np.random.default_rng(seed), 120, 2, 1.0)
    probability = special.softmax(logits, axis=1)[:, 1].round(2)
    tried = {
        each: sk.precision_recall_fscore_support(labels, probability >= each, average="binary")[:3]
        for each in np.unique(probability)
    }
    sweep = Sweep(probability, labels == 1)
    assert tried[ThresholdRule().choose(sweep)][2] == max(f1 for _, _, f1 in tried.values())
    precision, recall, _ = tried[ThresholdRule(min_recall=0.9).choose(sweep)]
    assert recall >= 0.9
    assert precision == max(each[0] for each in tried.values() if each[1] >= 0.9)
    precision, recall, _ = tried[ThresholdRule(min_precision=0.85).choose(sweep)]
    assert precision >= 0.85
    assert recall == max(each[1] for each in tried.values() if each[0] >= 0.85)

    def cost(threshold):
        return (sk.confusion_matrix(labels, probability >= threshold) * [[0, 1], [5, 0]]).sum()

    assert cost(ThresholdRule(costs=(1, 5)).choose(sweep)) == min(map(cost, tried))


def test_evaluate_modules_load_offline_and_combine():
    logits, labels = simulated(np.random.default_rng(0), 100, 3, 2.0)
    probs = special.softmax(logits, axis=1)
    combined = evaluate.combine(
        [evaluate.load(calibration_module.__file__, "nll"), calibration_module.Calibration("ece")]
    )
    expected = {
        "nll": sk.log_loss(labels, probs),
        "ece": np.abs(np.prod(binned_gaps(probs.max(1), probs.argmax(1) == labels), axis=0)).sum(),
    }
    assert combined.compute(predictions=probs, references=labels) == pytest.approx(expected)
    assert calibration_module.Calibration("brier").compute(predictions=[0.8, 0.4], references=[1, 0]) == pytest.approx(
        {"brier": 0.2}
    )
