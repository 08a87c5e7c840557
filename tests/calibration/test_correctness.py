import numpy as np
import pytest
from scipy.special import expit

from hf_calib.calibration.correctness import Correctness
from hf_calib.metrics.answers import Answers


@pytest.mark.parametrize("bend", [0.0, -1.5])
def test_the_true_chance_is_found_whether_or_not_a_signal_has_a_best_value(bend):
    generator = np.random.default_rng(0)
    signals = {"mean": generator.normal(1, 2, 4000), "length": generator.normal(3, 1, 4000)}
    truth = expit(0.8 * signals["mean"] + bend * (signals["length"] - 3.5) ** 2)
    right = generator.random(4000) < truth
    fitted = Correctness.fit(Answers.of(right, truth, signals).graded(right), is_probability=False)
    assert np.abs(fitted.chance(signals) - truth).mean() < 0.015
    assert fitted.squares.get("length", 0) == pytest.approx(bend, abs=0.15)
