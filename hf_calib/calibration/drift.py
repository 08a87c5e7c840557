"""Notice, without labels, that rows are unlike the validation data: in confidence, in their classes or in features."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular
from scipy.stats import fisher_exact

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.choosing import Relations, first_equals

FEWEST_TO_JUDGE = 100
# Together these raise a false alarm on at most 1.5% of unchanged files.
_SURENESS_LEVEL, _REFUSAL_LEVEL = 0.01, 0.005
_ROUNDING = 1e-5  # By so much, a score may differ from one batch to another.
_MOST_ROUNDS, _SETTLED = 500, 1e-6
FEWEST_FAMILIAR_ROWS = 50
_FAMILIAR_SHARE = 0.99


@dataclass
class Drift:
    """Counts new answers at the thresholds of the validation data's `curve`, so its memory is constant.

    As many rows of no class as a promise withstands, its `out_of_scope_share`, are no drift.
    """

    curve: RiskCurve
    out_of_scope_share: float | None = None
    answers: int = 0
    refused: int = 0
    _first_reached: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self._descending = -np.array(self.curve.thresholds)
        self._first_reached = np.zeros(len(self._descending) + 1, int)

    def add(self, score: float) -> None:
        """An answer that may never be accepted has a score of −inf."""
        self._first_reached[np.searchsorted(self._descending, -score - _ROUNDING)] += 1
        self.answers, self.refused = self.answers + 1, self.refused + (score == -np.inf)

    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """That reach each threshold: of the validation answers, and of the new ones."""
        # Where scores lie close together, the folds' fits shift them by more than they spread. So either fit will do.
        old = np.minimum(np.array(self.curve.accepted) / self.curve.answers, self.curve.shipped_shares or 1.0)
        return old, self._first_reached.cumsum()[:-1] / self.answers

    def findings(self) -> list[str]:
        """What has clearly moved."""
        if not self.answers or not self.curve.thresholds:
            return []
        (old, new), curve, moved = self._shares(), self.curve, []
        refused, of_what = curve.refused, "the validation answers"
        if (share := self.out_of_scope_share) and curve.out_of_scope:
            foreign = np.array(curve.out_of_scope) / curve.out_of_scope_rows
            old = np.minimum(old, (1 - share) * old + share * foreign)
            refused, of_what = round(curve.answers * (1 - old[-1])), "the mix that the promise allows for"
        # The one-sided Kolmogorov–Smirnov test. The validation answers count for what they are worth.
        place, worth = int((old - new).argmax()), curve.answers * curve.independent[-1] / curve.accepted[-1]
        size = worth * self.answers / (worth + self.answers)
        if old[place] > new[place] and math.exp(-2 * size * (old - new)[place] ** 2) <= _SURENESS_LEVEL:
            moved.append(
                f"The model is less sure: {new[place]:.0%} of these answers reach {curve.thresholds[place]:.3g}, where "
                f"{old[place]:.0%} of {of_what} did."
            )
        table = [[self.refused, self.answers - self.refused], [refused, curve.answers - refused]]
        if fisher_exact(table, alternative="greater").pvalue <= _REFUSAL_LEVEL:
            moved.append(
                f"{self.refused / self.answers:.0%} of these answers can never be accepted, where "
                f"{refused / curve.answers:.0%} of {of_what} could not."
            )
        return moved

    def tightened(self, promise: Abstention) -> float | None:
        """The loosest threshold at which the error is estimated to be as promised. This is no guarantee.

        Rows of a new kind are seldom among the surer half. So that half tells how many rows are of the old kind, and
        whatever is accepted beyond their share counts as wrong.
        """
        assert promise.threshold is not None
        (old, new), thresholds = self._shares(), np.array(self.curve.thresholds)
        middle = min(int(np.searchsorted(old, 0.5)), len(old) - 1)
        familiar = np.minimum(new, min(1.0, new[middle] / max(old[middle], 1e-12)) * old)
        wrong = new - familiar + familiar * self.curve.error_bounds(1 - promise.confidence_level)
        fits = (thresholds >= promise.threshold) & (new > 0) & (wrong <= promise.max_error * new)
        return float(thresholds[fits].min()) if fits.any() else None


def reweighted(probs: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The probabilities of a model for which the classes were as common as `old`, where they are as `new`."""
    weighted = probs * (new / old)
    return weighted / weighted.sum(1, keepdims=True)


def estimate_frequencies(batches: Callable[[], Iterable[np.ndarray]], old: np.ndarray) -> np.ndarray:
    """The likeliest class frequencies, by expectation-maximisation. `batches()` yields calibrated probabilities."""
    frequencies = old
    for _ in range(_MOST_ROUNDS):
        expected = sum(reweighted(probs, old, frequencies).sum(0) for probs in batches())
        before, frequencies = frequencies, np.maximum(expected / np.sum(expected), 1e-12)
        if np.abs(frequencies - before).max() < _SETTLED:
            break
    return frequencies


@dataclass(frozen=True, eq=False)
class MahalanobisDetector:
    """`means` has a row for each class, or one in all. A distance above `limit` is unfamiliar. No input is kept."""

    means: np.ndarray
    covariance: np.ndarray
    limit: float = np.inf

    @classmethod
    def fit(
        cls, validation: np.ndarray, train: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> tuple["MahalanobisDetector", np.ndarray]:
        """A detector and the validation rows' distances. Without `train`, each is measured from the other rows."""
        fitted = cls._around(validation if train is None else train, classes)
        if train is not None:
            return fitted.with_limit(validation)
        distances, copies = np.zeros(len(validation)), Relations(first_equals(row.tobytes() for row in validation))
        for others, held in copies.folds(np.arange(len(validation))):
            if len(others) > 1:
                distances[held] = cls._around(validation[others], None).distances(validation[held])
        return replace(fitted, limit=_limit(distances)), distances

    def with_limit(self, validation: np.ndarray) -> tuple["MahalanobisDetector", np.ndarray]:
        """From rows that it was not fitted on, and their distances."""
        distances = self.distances(validation)
        return replace(self, limit=_limit(distances)), distances

    @classmethod
    def _around(cls, features: np.ndarray, classes: np.ndarray | None) -> "MahalanobisDetector":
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

    def distances_where_known(self, features: Sequence[np.ndarray | None]) -> np.ndarray:
        """NaN for a row that has no features, such as a long text that was read in parts."""
        distances = np.full(len(features), np.nan)
        if known := {row: each for row, each in enumerate(features) if each is not None}:
            distances[list(known)] = self.distances(np.stack(list(known.values())))
        return distances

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
