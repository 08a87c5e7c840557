from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.drift import Observation, drift_in
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.sets import Sets
from hf_calib.calibration.thresholds import Sweep, ThresholdRule
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from tests.oracles import simulated
from tests.shortcuts import calibration_for


def sample(seed, rows, classes=5, temperature=1.0):
    return Predictions.from_logits(*simulated(np.random.default_rng(seed), rows, classes, temperature))


def drift(scores, curve, promise):
    return drift_in([Observation([score]) for score in scores], curve, promise)


def test_the_error_stays_below_its_bound_as_often_as_promised():
    generator, failures, answers = np.random.default_rng(0), 0, 0
    for _ in range(400):
        confidence = generator.uniform(0.7, 1, 2000)
        threshold = Abstention.fit(confidence, generator.random(2000) > confidence, 0.08, 0.9).threshold
        # Above t, such a model's error is exactly (1 − t)/2.
        answers += threshold is not None
        failures += threshold is not None and (1 - threshold) / 2 > 0.08
    assert answers > 300
    assert failures <= 0.1 * 400


def test_too_few_rows_say_how_many_would_do():
    confidence, right = np.linspace(0.9, 1, 40), np.zeros(40, bool)
    refused = Abstention.fit(confidence, right, 0.02, 0.95)
    assert refused.threshold is None
    assert not refused.accepts(confidence).any()
    for rows, is_enough in ((refused.rows_needed + 2, True), (int(0.8 * refused.rows_needed), False)):
        threshold = Abstention.fit(np.linspace(0.9, 1, rows), np.zeros(rows, bool), 0.02, 0.95).threshold
        assert (threshold is not None) == is_enough
    assert Abstention.fit(confidence, ~right, 0.02, 0.95).rows_needed is None


@pytest.mark.parametrize(("rows", "advice"), [(25, "Give more validation data"), (500, "Train a better model")])
def test_a_model_is_blamed_only_on_enough_rows(rows, advice):
    refused = Abstention.fit(np.linspace(0.9, 1, rows), np.arange(rows) % 5 == 4, 0.05, 0.95)
    assert refused.threshold is refused.rows_needed is None
    assert advice in refused.remedy()


def test_tied_confidences_are_accepted_or_refused_together():
    wrong = np.arange(2000) < 200
    assert Abstention.fit(np.ones(2000), wrong, 0.05, 0.95).threshold is None


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_sets_agree_with_mapie(score):
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        def fit(self, probs, labels):
            self.classes_, self.n_features_in_ = np.arange(5), 5
            return self

        def predict_proba(self, probs):
            return probs

        def predict(self, probs):
            return probs.argmax(1)

    validation, test = sample(0, 3000), sample(1, 2000)
    oracle = SplitConformalClassifier(Given().fit(None, None), 0.9, score, prefit=True)
    oracle.conformalize(validation.probs, validation.labels)
    ours = Sets.fit(validation.probs, validation.labels, 0.9, score, by_class=False)
    if score == "aps":
        # MAPIE draws a random part of the true class's probability off each score, so it gets a lower threshold.
        oracle.predict_set(test.probs)
        ours = Sets(0.9, score, float(oracle._mapie_classifier.quantiles_[0]), 3000, counts_own=True)
    expected = oracle.predict_set(test.probs, {"include_last_label": False})[1][..., 0]
    assert (ours.members(test.probs) == expected).all(1).mean() > 0.995


@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
@pytest.mark.parametrize("by_class", [False, True])
def test_sets_cover_as_promised_even_for_a_miscalibrated_model(score, by_class):
    test, covered = sample(1000, 4000, temperature=2.5), []
    for seed in range(60):
        validation = sample(seed, 400, temperature=2.5)
        members = Sets.fit(validation.probs, validation.labels, 0.9, score, by_class).members(test.probs)
        covered.append(members[np.arange(4000), test.labels])
    by_true_class = np.bincount(test.labels, np.mean(covered, 0)) / np.bincount(test.labels)
    assert (by_true_class.min() if by_class else np.mean(covered)) > 0.885
    assert score != "lac" or np.mean(covered) < 0.925


def test_a_class_with_too_few_rows_is_in_every_set():
    validation = sample(0, 200)
    labels = np.where(validation.labels == 4, 0, validation.labels)
    assert Sets.fit(validation.probs, labels, 0.9, "lac", by_class=True).members(validation.probs)[:, 4].all()


def test_a_guaranteed_recall_is_the_highest_order_statistic_that_holds():
    scores = np.random.default_rng(0).random(200)
    threshold = ThresholdRule(min_recall=0.9, guaranteed_at=0.95).choose(Sweep(scores, np.ones(200, bool)))
    missed = int((scores < threshold).sum())
    assert binom.cdf(missed, 200, 0.1) <= 0.05 < binom.cdf(missed + 1, 200, 0.1)
    with pytest.raises(ValueError, match="takes 29 positive validation rows"):
        ThresholdRule(min_recall=0.9, guaranteed_at=0.95).choose(Sweep(scores[:28], np.ones(28, bool)))


def test_a_row_is_scored_as_if_the_repair_had_not_seen_it():
    """On logits of pure noise, a matrix learns its rows by heart. None of that may look like being right."""
    generator, classes = np.random.default_rng(0), 40
    noise = Predictions.from_logits(8 * generator.normal(size=(200, classes)), generator.integers(classes, size=200))
    calibration = calibration_for(Request("matrix", 0.9), noise)
    assert repaired(noise, calibration).correct.mean() > 0.08
    assert calibration.curve.errors[-1] > 0.95 * 200
    assert calibration.abstention.threshold is None


@pytest.mark.parametrize("known_by", ["input", "input_key", "outputs", "group"])
def test_nor_has_the_repair_seen_its_copies(known_by):
    generator, classes, owners = np.random.default_rng(0), 40, np.tile(np.arange(200), 5)
    logits, labels = 8 * generator.normal(size=(200, classes)), generator.integers(classes, size=200)
    blur = (0.01 if known_by == "group" else 1e-6) * generator.normal(size=(1000, classes))
    names, request = (
        [*map(str, owners)],
        Request("matrix", 0.9, group_column="customer" if known_by == "group" else None),
    )
    texts = {known_by: names} if known_by.startswith("input") else {}
    noise = Predictions.from_logits(logits[owners] + blur, labels[owners], texts=texts, columns={"customer": names})
    calibration = calibration_for(request, noise)
    assert repaired(noise, calibration).correct.mean() > 0.5
    assert calibration.curve.errors[-1] > 0.9 * calibration.curve.answers
    assert min(scores["nll"] for scores in calibration.held_out.values()) > 0.98 * np.log(classes)


def test_copies_that_disagree_count_alike_however_the_file_is_sorted():
    """Each input is right in 4 of its 5 copies, and the right ones come first."""
    rows = sample(0, 1000).select(np.repeat(np.arange(1000), 5))
    labels = np.where(np.arange(5000) % 5 < 4, rows.predicted, (rows.predicted + 1) % 5)
    named = Predictions.from_logits(rows.logits, labels, texts={"input": [str(row // 5) for row in range(5000)]})
    curve = calibration_for(Request("none"), named).curve
    assert (curve.answers, curve.errors[-1]) == (1000, pytest.approx(200, abs=40))


def test_an_input_supports_no_promise_if_any_copy_of_it_steered():
    texts = {
        "input": [str(row // 2) for row in range(200)],
        "used": ["steering" * (row % 4 == 0) for row in range(200)],
    }
    assert calibration_for(Request("none"), replace(sample(0, 200), texts=texts)).curve.answers == 50


def test_a_threshold_from_other_rows_is_judged_as_it_is_shipped():
    rows, stored = sample(0, 2000, classes=2), Calibration(threshold=0.95, threshold_rule=ThresholdRule())
    calibration = calibration_for(Request("none", 0.1), rows, stored)
    assert calibration.threshold == 0.95
    assert calibration.curve.errors[-1] == ((rows.probs[:, 1] >= 0.95) != rows.labels).sum()


def test_scores_that_lie_close_together_are_no_drift():
    """The folds' temperatures differ by more than these rows do."""
    generator = np.random.default_rng(0)

    def rows(count):
        logits = np.array([6.0, 0, 0]) + 1e-3 * generator.normal(size=(count, 3))
        return Predictions.from_logits(logits, (generator.random(count) < 0.1).astype(int))

    calibration = calibration_for(Request("temperature", 0.2), rows(500))
    scores = repaired(rows(1000), calibration).confidence
    assert [len(drift(each, calibration.curve, calibration.abstention)) for each in (scores, scores - 0.05)] == [0, 1]


def test_the_lowest_error_may_be_below_one_percent():
    refused = Abstention.fit(np.linspace(0.9, 1, 2000), np.zeros(2000, bool), 0.001, 0.95)
    assert binom.cdf(0, 2000, refused.lowest_error) <= 0.05 < binom.cdf(0, 2000, refused.lowest_error - 0.001) * 4
    assert f"is {100 * refused.lowest_error:g}%" in refused.remedy()


def test_too_few_rows_of_no_class_are_named_as_what_is_short():
    curve = RiskCurve.of(np.linspace(0.9, 1, 100_000), np.zeros(100_000, bool))

    def promise(examples):
        return Abstention.on_curve(curve.with_out_of_scope(np.zeros(examples)), 0.02, 0.95, out_of_scope_share=0.2)

    refused = promise(10)
    assert refused.threshold is refused.rows_needed is None
    assert f"About {refused.out_of_scope_rows_needed} rows in --out_of_scope_file" in refused.remedy()
    assert promise(refused.out_of_scope_rows_needed).threshold is not None
    assert promise(int(0.8 * refused.out_of_scope_rows_needed)).threshold is None


def test_all_rows_are_accepted_where_only_all_together_are_enough():
    assert Abstention.fit(np.linspace(0.9, 1, 400), np.zeros(400, bool), 0.02, 0.95).threshold == 0.9


@pytest.mark.parametrize(("error", "least", "most"), [(0.22, 170, 200), (0.301, 0, 10)])
def test_a_model_that_does_not_know_when_it_errs_is_judged_on_many_rows(error, least, most):
    generator = np.random.default_rng(0)
    draws = (Abstention.fit(generator.random(600), generator.random(600) < error, 0.3, 0.95) for _ in range(200))
    assert least <= sum(promise.threshold is not None for promise in draws) <= most


def test_the_fixed_sequence_is_a_plain_loop_over_binomial_tests():
    generator = np.random.default_rng(1)
    scores = np.sort(generator.uniform(0.75, 1, 1000))[::-1]
    wrong, level, expected = generator.random(1000) > scores, 0, None
    fewest = np.log(0.05 / 4) / np.log(0.92)
    grants = [10 * np.ceil(fewest * (500 / fewest) ** (step / 3) / 10 - 1e-9) for step in range(4)]
    for count in range(10, 1001, 10):
        level += 0.05 / 4 * grants.count(count)
        passes = level and binom.cdf(wrong[:count].sum(), count, 0.08) <= level
        level, expected = (level, scores[count - 1]) if passes else (0, expected)
    assert Abstention.fit(scores, wrong, 0.08, 0.95).threshold == expected is not None


@pytest.mark.parametrize("kind", ["repeated", "grouped", "trained on"])
def test_copies_of_a_row_are_no_further_evidence(kind):
    rows = sample(0, 2000)
    surest = np.sort(np.argsort(-rows.confidence * rows.correct)[:30])
    copies, names = rows.select(np.repeat(surest, 20)), [*map(str, np.repeat(surest, 20))]
    assert calibration_for(Request("none", 0.05), copies).abstention.threshold is not None
    marked = {
        "repeated": replace(copies, texts={"input": names}),
        "grouped": replace(copies, columns={"customer": names}),
        "trained on": replace(copies, texts={"used": ["training" * bool(row % 20) for row in range(600)]}),
    }[kind]
    promise = calibration_for(
        Request("none", 0.05, group_column="customer" if kind == "grouped" else None), marked
    ).abstention
    assert promise.threshold is None
    # What it asks for counts the rows as the user has them.
    assert 20 * 59 <= promise.rows_needed <= 20 * 100
    assert binom.cdf(0, 30, promise.lowest_error) <= 0.05


def test_cumulative_sets_of_a_sure_model_stay_small():
    validation, test = (
        Predictions.from_logits(3 * rows.logits, rows.labels) for rows in (sample(0, 1000, 10), sample(1, 4000, 10))
    )
    members = Sets.fit(validation.probs, validation.labels, 0.8, "aps", False).members(test.probs)
    assert members[np.arange(4000), test.labels].mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("method", ["vector", "matrix"])
def test_a_class_that_the_validation_rows_lack_is_left_alone(method):
    validation, test = sample(0, 3000), sample(1, 3000)
    mended = repaired(test, calibration_for(Request(method), validation.select(np.flatnonzero(validation.labels != 4))))
    assert mended.correct[test.labels == 4].mean() > test.correct[test.labels == 4].mean() - 0.05


@pytest.mark.parametrize("method", ["temperature", "vector", "matrix"])
def test_a_fold_can_be_undone(method):
    rows = sample(0, 500, temperature=2)
    repair = calibration_for(Request(method), rows).repair
    assert repair.undone(repair.repaired(rows)).probs == pytest.approx(rows.probs, abs=1e-8)


def test_a_promise_withstands_its_share_of_foreign_rows_and_a_plain_one_notices_them():
    generator = np.random.default_rng(0)

    def rows(count):
        scores = 1 - generator.beta(0.4, 8, count)
        return scores, generator.random(count) > scores

    (scores, wrong), foreign = rows(2000), generator.uniform(0.4, 0.99, 20_300)
    curve, (new, new_wrong) = RiskCurve.of(scores, wrong), rows(80_000)
    plain = Abstention.on_curve(curve, 0.05, 0.95)
    wary = Abstention.on_curve(curve.with_out_of_scope(foreign[:300]), 0.05, 0.95, out_of_scope_share=0.2)
    mixed, mixed_wrong = np.append(new, foreign[300:]), np.append(new_wrong, np.ones(20_000))
    assert (drift(new[:1000], curve, plain), len(drift(generator.choice(mixed, 2000), curve, plain))) == ([], 1)
    errors = [mixed_wrong[mixed >= each.threshold].mean() for each in (plain, wary)]
    assert errors[0] > 0.1 > 0.05 >= errors[1]

    for share, has_drifted in ((0.15, False), (0.5, True)):
        scores = np.append(new[: round(2000 * (1 - share))], foreign[-round(2000 * share) :])
        assert bool(drift(scores, curve.with_out_of_scope(foreign[:300]), wary)) == has_drifted
