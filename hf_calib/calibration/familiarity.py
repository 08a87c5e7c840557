"""How far an input lies from the training data, by the Mahalanobis distance of the model's own features."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from hf_calib.calibration.folds import Relations, first_equals

FEWEST_FAMILIAR_ROWS = 50
_FAMILIAR_SHARE = 0.99


@dataclass(frozen=True, eq=False)
class Familiarity:
    """`means` has a row for each class, or one in all. A distance above `limit` is unfamiliar. No input is kept."""

    means: np.ndarray
    covariance: np.ndarray
    limit: float = np.inf

    @classmethod
    def fit(
        cls, validation: np.ndarray, train: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> tuple["Familiarity", np.ndarray]:
        """And the validation rows' distances. Without `train`, each is measured from the other validation rows."""
        fitted = cls._around(validation if train is None else train, classes)
        if train is not None:
            return fitted.with_limit(validation)
        distances, copies = np.zeros(len(validation)), Relations(first_equals(row.tobytes() for row in validation))
        for others, held in copies.folds(np.arange(len(validation))):
            if len(others) > 1:
                distances[held] = cls._around(validation[others], None).distances(validation[held])
        return replace(fitted, limit=_limit(distances)), distances

    def with_limit(self, validation: np.ndarray) -> tuple["Familiarity", np.ndarray]:
        """From rows that it was not fitted on, and their distances."""
        distances = self.distances(validation)
        return replace(self, limit=_limit(distances)), distances

    @classmethod
    def _around(cls, features: np.ndarray, classes: np.ndarray | None) -> "Familiarity":
        from sklearn.covariance import LedoitWolf

        features = _unit(features)
        owner = np.zeros(len(features), int) if classes is None else np.unique(classes, return_inverse=True)[1]
        means = np.stack([features[owner == each].mean(0) for each in range(owner.max() + 1)])
        covariance = LedoitWolf(store_precision=False, assume_centered=True).fit(features - means[owner]).covariance_
        covariance += (1e-4 * covariance.diagonal().mean() + 1e-9) * np.eye(len(covariance))
        return cls(means.astype(np.float32), covariance.astype(np.float32))

    @cached_property
    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        root = np.linalg.cholesky(self.covariance.astype(np.float64))
        whitening = solve_triangular(root, np.eye(len(root)), lower=True).T.astype(np.float32)
        return np.ascontiguousarray(whitening), (self.means @ whitening).astype(np.float64)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """To the nearest mean."""
        whitening, means = self._whitened
        # Not BLAS, whose threads would go on spinning beside those of the model.
        points = np.einsum("ij,jk->ik", _unit(features).astype(np.float32), whitening).astype(np.float64)
        squares = (points**2).sum(1)[:, None] - 2 * np.einsum("ij,kj->ik", points, means) + (means**2).sum(1)
        return np.sqrt(np.maximum(0, squares.min(1)))


def _limit(distances: np.ndarray) -> float:
    """Above a tie too, however a later batch rounds."""
    return 1.001 * float(np.quantile(distances, _FAMILIAR_SHARE, method="higher")) + 1e-3


def _unit(features: np.ndarray) -> np.ndarray:
    """Folding a temperature may scale the features, and must not move a distance."""
    return features.astype(np.float64) / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
