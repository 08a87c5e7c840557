import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.base import is_classifier
from sklearn.calibration import CalibrationDisplay
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import estimator_checks

import hf_calib
from hf_calib import Calibrator
from hf_calib.errors import InputError

DRAW = np.random.default_rng(0)
LOGITS = 2 * DRAW.normal(size=(1500, 3))
LABELS = (LOGITS / 2 + DRAW.gumbel(size=LOGITS.shape)).argmax(1)
PROBS, NAMES = softmax(LOGITS, 1), np.array(["fox", "cat", "dog"])


class OfAnyFeatures(Calibrator):
    """scikit-learn's checks bring features of any width, and a calibrator takes a score for each class."""

    def fit(self, X, y, sample_weight=None):
        self.count_ = len(np.unique(np.asarray(y)))
        return super().fit(self._probs(X), y, sample_weight)

    def _probs(self, features):
        features = np.asarray(features, float)
        return softmax(features @ np.random.default_rng(0).normal(size=(features.shape[1], self.count_)), 1)

    def _outputs(self, probs, logits):
        return super()._outputs(self._probs(probs) if hasattr(self, "count_") else probs, logits)


@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_mixin_order",
        "check_estimators_unfitted",
        "check_estimators_fit_returns_self",
        "check_estimators_overwrite_params",
        "check_estimators_pickle",
        "check_fit_idempotent",
        "check_fit_check_is_fitted",
        "check_pipeline_consistency",
        "check_methods_subset_invariance",
        "check_methods_sample_order_invariance",
        "check_sample_weights_list",
        "check_sample_weights_shape",
        "check_sample_weights_pandas_series",
        "check_sample_weights_not_overwritten",
        "check_classifier_data_not_an_array",
    ],
)
def test_scikit_learns_own_checks(check):
    getattr(estimator_checks, check)("Calibrator", OfAnyFeatures())


def test_it_works_where_a_classifier_does():
    assert is_classifier(Calibrator())
    assert cross_val_score(Calibrator("temperature"), PROBS, LABELS).mean() == pytest.approx(
        (PROBS.argmax(1) == LABELS).mean()
    )
    search = GridSearchCV(Calibrator(), {"repair": ["none", "temperature"]}, scoring="neg_log_loss").fit(PROBS, LABELS)
    assert search.best_params_ == {"repair": "temperature"}
    two = np.column_stack([1 - PROBS[:, 0], PROBS[:, 0]])
    curve = CalibrationDisplay.from_estimator(Calibrator().fit(two, LABELS == 0), two, LABELS == 0)
    assert curve.prob_true == pytest.approx(curve.prob_pred, abs=0.08)


@pytest.mark.parametrize("prefix", ["", "p_"])
def test_columns_go_by_their_names(tmp_path, prefix):
    frame = pd.DataFrame(PROBS, columns=[prefix + name for name in NAMES])
    Calibrator("temperature").fit(frame, NAMES[LABELS]).save(tmp_path / "a.json")
    loaded = Calibrator.load(tmp_path / "a.json")
    assert [*loaded.feature_names_in_] == [*frame.columns]
    assert (loaded.predict(frame.iloc[:, ::-1]) == NAMES[PROBS.argmax(1)]).all()
    with pytest.raises(InputError, match="those that were fitted on had"):
        loaded.predict(frame.rename(columns=str.upper))


def test_the_classes_are_never_guessed():
    kept = LABELS < 2
    with pytest.raises(InputError, match="classes="):
        Calibrator().fit(PROBS[kept], LABELS[kept] + 1)
    for probs, classes in ((PROBS, [1, 2, 3]), (pd.DataFrame(PROBS, columns=[1, 2, 3]), None)):
        fitted = Calibrator("none").fit(probs[kept], LABELS[kept] + 1, classes=classes)
        assert (fitted.predict(probs) == PROBS.argmax(1) + 1).all()


@pytest.mark.parametrize("repair", ["auto", "platt"])
@pytest.mark.parametrize("scale", [1e-4, 1, 300, 1e4, 1e7])
def test_the_scale_of_logits_does_not_matter(tmp_path, scale, repair):
    truth = np.random.default_rng(1).random(1500) < expit(LOGITS[:, 0])
    Calibrator(repair).fit(logits=scale * LOGITS[:, 0], labels=truth).save(tmp_path / "a.json")
    found = Calibrator.load(tmp_path / "a.json").predict_proba(logits=scale * LOGITS[:, 0])
    assert log_loss(truth, found) == pytest.approx(log_loss(truth, expit(LOGITS[:, 0])), abs=0.005)


@pytest.mark.parametrize("weight", [5, 4.5])
def test_weights_move_the_fit_as_in_a_weighted_nll(weight):
    weights = np.where(LOGITS.argmax(1) == LABELS, weight, 1)
    best = minimize_scalar(
        lambda each: -weights @ log_softmax(LOGITS / each, 1)[range(1500), LABELS], bounds=(0.1, 9)
    ).x
    fitted = Calibrator("temperature").fit(PROBS, LABELS, weights)
    assert fitted.calibration_.repair.temperature == pytest.approx(best, rel=1e-3 if weight == 5 else 0.05)
    with pytest.raises(InputError, match="take no sample_weight"):
        Calibrator(max_error=0.1).fit(PROBS, LABELS, weights)


def test_the_function_report_reads_what_the_command_does(run, tmp_path):
    frame = pd.DataFrame({"sureness": PROBS.max(1), "correct": PROBS.argmax(1) == LABELS})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert hf_calib.report(path, confidence_column="sureness").as_json() == run(
        "report", path, "--confidence_column", "sureness"
    )
