import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import log_loss

from hf_calib.calibration import drift as class_shift
from hf_calib.calibration.choosing import StoredScores, choose
from hf_calib.calibration.repairs import Platt, Temperature, TopLabel, Vector
from hf_calib.calibration.request import Request
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from tests.oracles import binned_gaps, simulated
from tests.shortcuts import calibration_for


def sample(seed, rows=4000, classes=5, temperature=1.0, bias=0.0):
    logits, labels = simulated(np.random.default_rng(seed), rows, classes, temperature)
    return Predictions.from_logits(logits + bias, labels)


def ece(predictions):
    shares, gaps = binned_gaps(predictions.confidence, predictions.correct)
    return shares @ np.abs(gaps)


def test_platt_agrees_with_scikit_learn():
    predictions = sample(0, classes=2, temperature=2, bias=np.array([0, 3.0]))
    slope, intercept = _sigmoid_calibration(np.diff(predictions.logits)[:, 0], predictions.labels)
    fitted = Platt.fit(predictions)
    assert (fitted.slope, fitted.intercept) == pytest.approx((-slope, -intercept), rel=1e-3)
    expected = expit(-slope * np.diff(predictions.logits)[:, 0] - intercept)
    np.testing.assert_allclose(fitted.repaired(predictions).probs[:, 1], expected, atol=1e-4)


def test_vector_scaling_undoes_a_bias_for_each_class():
    bias = np.array([2.0, 0, 0, -1, 0])
    test, truth = sample(1, temperature=2, bias=bias), sample(1)
    mended = Vector.fit(sample(0, temperature=2, bias=bias)).repaired(test)
    assert log_loss(test.labels, mended.probs) == pytest.approx(log_loss(truth.labels, truth.probs), abs=0.005)


@pytest.mark.parametrize(
    ("distortion", "method"),
    [
        ({"temperature": 2.0}, "temperature"),
        ({"classes": 2, "bias": np.array([0, 1.5])}, "platt"),
        ({"bias": np.array([1.5, 0, 0, -1, 0])}, "vector"),
        ({"rows": 10, "temperature": 3.0}, "none"),
    ],
)
def test_the_simplest_repair_that_mends_it_is_chosen(distortion, method):
    assert choose(StoredScores(sample(0, **distortion))).repair.method == method


def test_a_calibrated_model_is_mostly_left_alone():
    methods = [choose(StoredScores(sample(seed, rows=500))).repair.method for seed in range(20)]
    assert methods.count("none") >= 17


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 6), st.floats(0.3, 4))
def test_a_top_label_map_keeps_the_order_of_classes_and_of_rows(seed, classes, temperature):
    predictions = sample(seed, 600, classes, temperature)
    mended = TopLabel.fit(predictions).repaired(predictions)
    assert np.array_equal(mended.predicted, predictions.predicted)
    if classes == 2:
        assert np.diff(mended.confidence[np.argsort(predictions.confidence)]).min() >= -1e-12
    by_rank = np.take_along_axis(mended.probs, np.argsort(predictions.probs, axis=1), axis=1)
    assert np.diff(by_rank, axis=1).min() >= -1e-12


@pytest.mark.parametrize("kind", [Temperature, Platt, Vector, TopLabel])
def test_a_converted_threshold_makes_the_same_decisions(kind):
    predictions = sample(0, 500, 2, 1.5, np.array([0, 1.0]))
    repair = kind.fit(predictions)
    for threshold in np.sort(predictions.probs[:, 1])[[20, 250, 480]]:
        after = repair.repaired(predictions).probs[:, 1] >= repair.convert_threshold(threshold)
        assert np.array_equal(after, predictions.probs[:, 1] >= threshold)


def test_new_class_frequencies_are_found_without_labels():
    generator, new = np.random.default_rng(0), np.array([0.7, 0.2, 0.1])
    labels = generator.choice(3, 20_000, p=new)
    # Unit Gaussians around 1.5 times each axis, for which these are the exact probabilities under equal frequencies.
    probs = softmax(1.5 * (1.5 * np.eye(3)[labels] + generator.normal(size=(20_000, 3))), axis=1)
    found = class_shift.estimate_frequencies(lambda: np.array_split(probs, 3), np.full(3, 1 / 3))
    assert found == pytest.approx(new, abs=0.015)


@pytest.mark.parametrize(
    "name",
    ["20news_probs.npz", "cifar10_vgg_probs.npz"]
    + [f"{name}_top1.csv" for name in ("cifar10_resnet110", "cifar100_densenet40", "imagenet_senet154")],
)
def test_on_real_predictions_the_choice_helps_on_other_rows(real_data, name):
    predictions = read_predictions(real_data / "logits" / name)
    validation, test = map(predictions.select, np.array_split(np.arange(len(predictions.labels)), 2))
    mended = repaired(test, calibration_for(Request(), validation))
    assert ece(mended) < min(0.03, ece(test))
    assert test.nll is None or mended.nll.mean() < test.nll.mean()


@pytest.mark.parametrize(("margin", "method"), [(9, "auto"), (5, "vector")])
def test_validation_rows_that_are_all_right_do_not_make_a_model_certain(margin, method):
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=180)
    validation = Predictions.from_logits(generator.normal(0, 0.5, (180, 10)) + margin * np.eye(10)[labels], labels)
    assert validation.correct.all()
    repair = choose(StoredScores(validation), method).repair
    assert (repair.method == "none") == (method == "auto")
    assert 0.99 < repair.repaired(validation).confidence.mean() < 0.999
