"""Notice, without labels, that rows are unlike the validation data: in confidence, in their classes or in features."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.evidence import Relations, Repeats, effective_size
from hf_calib.metrics.duplicates import UNKNOWN, Fingerprint, first_equals

FEWEST_TO_JUDGE = 100
_LEVEL = 0.003  # Of each of the four tests. Together they raise a false alarm on at most 1.2% of unchanged files.
_ROUNDING = 1e-5  # By so much, a score may differ from one batch to another.
_MOST_ROUNDS, _SETTLED = 500, 1e-6
FEWEST_FAMILIAR_ROWS, _MOST_USUAL_DISTANCES = 50, 1000
_FAMILIAR_SHARE = 0.99


class Observation(NamedTuple):
    """What is kept of one new row.

    Attributes:
        scores: What a threshold is compared with, for each of its answers; −inf where none may accept it.
        distance: From the training data. NaN where that is unknown.
        group: Its cell of the column of groups.
    """

    scores: Sequence[float]
    distance: float = math.nan
    fingerprint: Fingerprint = UNKNOWN
    group: object = None


class _Shares(NamedTuple):
    """The shares of the validation answers and of the new ones that pass each of some marks, and how many each are."""

    old: np.ndarray
    new: np.ndarray
    old_count: float
    new_count: float

    def widest_gap(self) -> int | None:
        """The mark at which the new ones fall shortest, if the one-sided Kolmogorov–Smirnov test finds that clear."""
        gaps, size = self.old - self.new, self.old_count * self.new_count / (self.old_count + self.new_count)
        return int(gaps.argmax()) if gaps.max() > 0 and math.exp(-2 * size * gaps.max() ** 2) <= _LEVEL else None

    def falls_short_at(self, mark: int) -> bool:
        """By Fisher's exact test."""
        from scipy.stats import fisher_exact

        samples = ((self.new[mark], self.new_count), (self.old[mark], self.old_count))
        table = [[round(count * share), round(count * (1 - share))] for share, count in samples]
        return fisher_exact(table, alternative="less").pvalue <= _LEVEL


def drift_in(
    rows: Sequence[Observation],
    curve: RiskCurve | None,
    promise: Abstention | None = None,
    detector: "MahalanobisDetector | None" = None,
) -> list[str] | None:
    """What has clearly moved, in sentences. None where there are too few distinct rows to tell, or no `curve`.

    As many rows of no class as the promise withstands are no drift.
    """
    if len(rows) < FEWEST_TO_JUDGE or curve is None or not curve.thresholds:
        return None
    evidence = Repeats.among([row.fingerprint for row in rows], None).evidence([row.group for row in rows])
    distinct, units = [rows[number] for number in evidence.distinct], evidence.relations.units[evidence.distinct]
    scores = np.array([score for row in distinct for score in row.scores])
    if min(len(distinct), len(scores)) < FEWEST_TO_JUDGE:
        return None
    worth = curve.answers * curve.independent[-1] / curve.accepted[-1]
    new_worth = effective_size(np.repeat(units, [len(row.scores) for row in distinct]))
    moved = _in_scores(scores, curve, promise, worth, new_worth)
    distances = np.sort([row.distance for row in distinct if not math.isnan(row.distance)])
    if detector is None or (usual := detector.usual_distances) is None or len(distances) < FEWEST_TO_JUDGE:
        return moved
    old = (1 - ((promise and promise.out_of_scope_share) or 0)) * np.arange(1, len(usual) + 1) / len(usual)
    new = np.searchsorted(distances, (1 + _ROUNDING) * usual, "right") / len(distances)
    if (mark := _Shares(old, new, min(worth, len(usual)), min(new_worth, len(distances))).widest_gap()) is not None:
        moved.append(
            f"These inputs lie further from what the model knows: {1 - new[mark]:.0%} are beyond a distance that "
            f"{1 - old[mark]:.0%} were expected to pass."
        )
    return moved


def _in_scores(
    scores: np.ndarray, curve: RiskCurve, promise: Abstention | None, worth: float, new_worth: float
) -> list[str]:
    """Whether the model is less sure, accepts less, or refuses more."""
    # Where scores lie close together, the folds' fits shift them by more than they spread. So either fit will do.
    old = np.minimum(np.array(curve.accepted) / curve.answers, curve.shipped_shares or 1.0)
    old, of_what = np.append(old, 1 - curve.refused / curve.answers), "the validation answers"
    if promise is not None and promise.out_of_scope_share and curve.out_of_scope:
        foreign = np.array([*curve.out_of_scope, curve.out_of_scope[-1]]) / curve.out_of_scope_rows
        mixed = (1 - promise.out_of_scope_share) * old + promise.out_of_scope_share * foreign
        old, of_what = np.minimum(old, mixed), "the mix that the promise allows for"
    marks = np.append(np.array(curve.thresholds) - _ROUNDING, -np.inf)  # The last is passed by all that is not refused.
    new = 1 - np.searchsorted(np.sort(scores), marks, "right") / len(scores)
    shares, moved = _Shares(old, new, worth, new_worth), []
    if promise is not None and promise.threshold is not None:
        mark = int(np.abs(np.array(curve.thresholds) - promise.threshold).argmin())
        if shares.falls_short_at(mark):
            moved.append(
                f"{new[mark]:.0%} of these answers pass the threshold, where {old[mark]:.0%} of {of_what} did."
            )
    if not moved and (gap := _Shares(old[:-1], new[:-1], worth, new_worth).widest_gap()) is not None:
        moved.append(
            f"The model is less sure: {new[gap]:.0%} of these answers reach {curve.thresholds[gap]:.3g}, where "
            f"{old[gap]:.0%} of {of_what} did."
        )
    if shares.falls_short_at(-1):
        moved.append(
            f"{1 - new[-1]:.0%} of these answers can never be accepted, where {1 - old[-1]:.0%} of {of_what} could not."
        )
    return moved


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
    """How far an input's features are from those of the training data. No input is kept.

    Attributes:
        means: A row for each class, or one in all.
        limit: An input at a greater distance is unfamiliar.
        usual_distances: Those of the new, distinct validation rows, ascending. None before version 5.
    """

    means: np.ndarray
    covariance: np.ndarray
    limit: float = np.inf
    usual_distances: np.ndarray | None = None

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

    def with_usual_distances(self, distances: np.ndarray) -> "MahalanobisDetector":
        known = np.random.default_rng(0).permutation(distances[~np.isnan(distances)])[:_MOST_USUAL_DISTANCES]
        return replace(self, usual_distances=np.sort(known) if len(known) >= FEWEST_FAMILIAR_ROWS else None)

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

    def farthest_parts(self, features: Sequence[Sequence[np.ndarray | None]]) -> np.ndarray:
        """For each input, the largest distance among its parts, such as sentences. NaN if none has features."""
        distances = np.full(len(features), np.nan)
        if known := [(row, part) for row, parts in enumerate(features) for part in parts if part is not None]:
            rows, states = zip(*known, strict=True)
            np.fmax.at(distances, list(rows), self.distances(np.stack(states)))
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
