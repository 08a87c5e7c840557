"""A promise on untidy rows: ties, copies, groups and rows that were trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from hf_calib.calibration.abstention import RiskCurve, most_errors
from hf_calib.calibration.drift import MahalanobisDetector, Observation, drift_in
from hf_calib.calibration.evidence import Evidence, Relations
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.calibration.results import Results
from hf_calib.calibration.thresholds import OutOfReach
from hf_calib.metrics.duplicates import text_fingerprint
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from hf_calib.runs.fitting import fit
from hf_calib.tasks.task import Task
from tests.metrics.test_duplicates import sentences
from tests.shortcuts import calibration_for


def rows_of(confidence, wrong, said=0, **details):
    """Of two classes."""
    probability = np.where(said, confidence, 1 - confidence)
    return Predictions.from_probs(probability, np.where(wrong, 1 - said, said).astype(int), **details)


@pytest.mark.parametrize("seed", range(20))
def test_evidence_is_new_and_has_one_answer_for_each_group_and_input(seed):
    generator = np.random.default_rng(seed)
    inputs, groups, is_used = (
        generator.integers(60, size=100),
        generator.integers(30, size=100),
        generator.random(100) < 0.1,
    )
    example = np.repeat(np.arange(100), generator.integers(3, size=100))
    evidence = Evidence(Relations(inputs, groups), is_used)
    assert {*inputs[evidence.new]} == {*inputs[evidence.distinct]} == {*inputs} - {*inputs[is_used]}
    rows = example[evidence.independent(example)]
    assert len({*inputs[rows]}) == len({*groups[rows]}) == len(rows)
    assert {*groups[rows]} == {*groups[np.intersect1d(example, evidence.distinct)]}


def test_a_tie_is_tested_as_the_shipped_fit_accepts_it():
    """Accepting both levels has an error of 5.5%. The folds' temperatures would part the lower one."""
    for seed in range(6):
        generator = np.random.default_rng(seed)
        is_low, said = generator.random(6000) < 0.5, generator.integers(2, size=6000)
        rows = rows_of(np.where(is_low, 0.95, 0.99), generator.random(6000) < np.where(is_low, 0.105, 0.005), said)
        calibration = calibration_for(Request("temperature", 0.05), rows)
        assert np.array_equal(calibration.abstention.accepts(repaired(rows, calibration).confidence), ~is_low)


def test_a_ticket_under_several_numbers_counts_once():
    texts = [f"{text} [#{10_000 + 7 * copy + row}]" for row, text in enumerate(sentences(40)) for copy in range(10)]
    rows = rows_of(np.repeat(np.linspace(0.9, 0.99, 40), 10), np.zeros(400, bool))
    assert calibration_for(Request("none", 0.05), rows).abstention.threshold is not None
    promise = calibration_for(Request("none", 0.05), replace(rows, texts={"input": texts})).abstention
    assert (promise.threshold, promise.rows, promise.unit) == (None, 40, "distinct input")


@pytest.mark.parametrize("used", ["", "training"])
def test_one_frequent_wrong_input_is_not_accepted(used):
    is_hot = np.arange(1000) % 10 < 3
    texts = np.where(is_hot, "where is my money", sentences(1000)).tolist()
    rows = rows_of(np.where(is_hot, 0.995, np.linspace(0.9, 0.99, 1000)), is_hot)
    rows = replace(rows, texts={"input": texts, "used": np.where(is_hot, used, "").tolist()})
    promise = calibration_for(Request("none", 0.05), rows).abstention
    assert promise.threshold is None
    assert "row 1 recurs, and is answered wrongly in 300 of the 1,000 rows" in promise.remedy()


def test_sets_and_a_recall_hold_for_a_frequent_input_too():
    is_hot = np.arange(1000) % 10 < 3
    rows = rows_of(
        np.where(is_hot, 0.9, np.linspace(0.9, 0.99, 1000)), is_hot, np.where(is_hot, 0, np.arange(1000) % 2)
    )
    rows = replace(rows, texts={"input": np.where(is_hot, "where is my money", sentences(1000)).tolist()})
    calibration = calibration_for(ThresholdRequest("none", coverage=0.9, min_recall=0.9), rows)
    assert calibration.sets.members(rows.probs)[np.arange(1000), rows.labels].mean() >= 0.9
    assert (rows.probs[rows.labels == 1, 1] >= calibration.threshold).mean() >= 0.9
    with pytest.raises(OutOfReach, match="used every validation row"):
        calibration_for(ThresholdRequest("none", min_recall=0.9), replace(rows, texts={"used": ["training"] * 1000}))


def test_a_promise_about_groups_holds_where_the_small_ones_fail():
    """By row the error is 1%, since large groups are right. With each group counted equally, it is just too high."""
    generator, broken = np.random.default_rng(0), 0
    for _ in range(300):
        is_large = generator.random(300) < 0.1
        owners = np.repeat(np.arange(300), np.where(is_large, 40, 1))
        wrong = (generator.random(300) < np.where(is_large, 0, 0.051 / 0.9))[owners]
        broken += RiskCurve.of(generator.random(len(owners)), wrong, owners).loosest(0.05, 0.05) is not None
    assert broken <= binom.ppf(0.99, 300, 0.05)
    rows = rows_of(np.full(len(owners), 0.9), wrong, columns={"customer": [*map(str, owners)]})
    promise = calibration_for(Request("none", 0.05, group_column="customer"), rows).abstention
    assert (promise.rows, promise.scope) == (300, "Each group counts equally in that, however many answers it has.")


@pytest.mark.parametrize(("trained_on", "left"), [(200, 0), (150, 50)])
def test_an_old_run_that_only_counted_its_trained_rows_does_without_as_many(trained_on, left):
    rows = rows_of(np.linspace(0.9, 0.99, 200), np.zeros(200, bool), about={"task": "text_classes"})
    results = Results(Path(), None, {"validation": rows}, {"validation_rows_also_in_train": trained_on})
    promise = fit(Task(), results, Request("none", 0.05)).abstention
    assert (promise.threshold, promise.rows) == (None, left)
    assert len(replace(results, predictions={"test": rows}).evidence("test").new) == 200


@pytest.mark.parametrize("rows", [90, 180, 300, 1000])
def test_the_errors_that_are_announced_before_training_do_pass(rows):
    errors = most_errors(rows, 0.05, 0.05)
    assert binom.cdf(errors, rows, 0.05) <= 0.05 / 4 < binom.cdf(errors + 1, rows, 0.05)
    assert RiskCurve.of(np.ones(rows), np.arange(rows) < errors).loosest(0.05, 0.05) == 0


def test_features_show_a_drift_that_the_confidence_hides_and_copies_raise_no_false_alarm():
    generator, alarms = np.random.default_rng(0), np.zeros(2)
    prints = [*map(text_fingerprint, sentences(500))]
    for _ in range(100):
        curve = RiskCurve.of(generator.random(300), np.zeros(300, bool))
        detector = MahalanobisDetector(np.zeros(1), np.ones(1)).with_usual_distances(generator.normal(10, 1, 300))
        new = [*map(Observation, generator.random((500, 1)), generator.normal(10, 1, 500), prints)]
        farther = [row._replace(distance=row.distance + 2 * (number < 150)) for number, row in enumerate(new)]
        alarms += [bool(drift_in(rows, curve, None, detector)) for rows in (new + new[:3] * 100, farther)]
    assert alarms[0] <= 3 and alarms[1] >= 90
