import numpy as np
import pytest
from scipy.stats import binom

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.request import Request
from hf_calib.calibration.sets import Sets
from hf_calib.calibration.thresholds import Sweep, ThresholdRule
from hf_calib.metrics.predictions import Predictions
from hf_calib.run.fitting import halves
from tests.oracles import simulated
from tests.shortcuts import calibration_for


def sample(seed, rows, classes=5, temperature=1.0):
    return Predictions.from_logits(*simulated(np.random.default_rng(seed), rows, classes, temperature))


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


@pytest.mark.parametrize(("rows", "advice"), [(25, "Give more validation data"), (500, "Allow more error")])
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
        ours = Sets(0.9, score, float(oracle._mapie_classifier.quantiles_[0]), 3000)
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


def test_the_rows_of_a_guarantee_do_not_fit_the_repair():
    validation, (fitting, reserved) = sample(0, 1000, temperature=2), halves(1000)
    request = Request("temperature", coverage=0.9)

    def with_labels_spoiled(rows):
        labels = validation.labels.copy()
        labels[rows[::4]] = 0
        return calibration_for(request, Predictions.from_logits(validation.logits, labels))

    plain = calibration_for(request, validation)
    assert with_labels_spoiled(reserved).repair == plain.repair != with_labels_spoiled(fitting).repair
    assert with_labels_spoiled(reserved).sets != plain.sets


def test_all_rows_are_accepted_where_only_all_together_are_enough():
    assert Abstention.fit(np.linspace(0.9, 1, 400), np.zeros(400, bool), 0.02, 0.95).threshold == 0.9
