import numpy as np
import pytest
from scipy.spatial.distance import cdist

from hf_calib.calibration.drift import MahalanobisDetector


def features(generator, count, centres):
    classes = generator.integers(len(centres), size=count)
    return centres[classes] + generator.normal(size=(count, 12)) * np.linspace(0.2, 1, 12), classes


@pytest.mark.parametrize("has_training_rows", [True, False])
def test_the_distance_is_mahalanobis_and_flags_one_row_in_a_hundred(has_training_rows):
    generator = np.random.default_rng(0)
    centres = 6 * np.eye(12)[-4:]
    (train, classes), (validation, _), (new, _) = (features(generator, 2000, centres) for _ in range(3))
    known, _ = MahalanobisDetector.fit(validation, *((train, classes) if has_training_rows else ()))

    directions = new / np.linalg.norm(new, axis=1, keepdims=True)
    expected = cdist(directions, known.means, "mahalanobis", VI=np.linalg.inv(known.covariance.astype(float))).min(1)
    assert known.distances(new) == pytest.approx(expected, rel=1e-3)
    assert known.distances(3 * new) == pytest.approx(expected, rel=1e-3)
    assert 0.002 < (expected > known.limit).mean() < 0.02
    assert (known.distances(features(generator, 200, 6 * np.eye(12)[:2])[0]) > known.limit).all()
