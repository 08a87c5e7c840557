"""Sets of classes that hold the true one with a stated probability (split conformal prediction)."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hf_calib.errors import InputError

# RAPS charges this much for each class beyond the first. Both numbers are this project's choice.
RANK_PENALTY, FREE_RANKS = 0.01, 1


@dataclass(frozen=True)
class Sets:
    """A class is in a row's set if its score is at most the threshold.

    Attributes:
        threshold: One number; or one for each class, None where it had too few rows and is in every set.
        counts_own: The stored threshold is for cumulative scores that include the class's own probability.
    """

    requested_coverage: float
    score: str
    threshold: float | list[float | None]
    rows: int
    counts_own: bool = False

    @classmethod
    def fit(cls, probs: np.ndarray, labels: np.ndarray, coverage: float, score: str, by_class: bool) -> "Sets":
        check_enough_rows(len(labels), coverage)
        of_truth = class_scores(probs, score)[np.arange(len(labels)), labels]
        if by_class:
            thresholds = [_quantile(of_truth[labels == label], coverage) for label in range(probs.shape[1])]
            return cls(coverage, score, thresholds, len(labels))
        threshold = _quantile(of_truth, coverage)
        assert threshold is not None
        return cls(coverage, score, threshold, len(labels))

    def widened_by(self, other: "Sets") -> "Sets":
        """With the looser threshold of the two, so that the sets cover what either does."""
        looser = np.maximum(np.array(self.threshold, float), np.array(other.threshold, float))
        if looser.ndim == 0:
            return replace(self, threshold=float(looser))
        return replace(self, threshold=[None if math.isnan(each) else each for each in looser.tolist()])

    def members(self, probs: np.ndarray) -> np.ndarray:
        """`[rows, classes]`: whether each class is in each row's set."""
        thresholds = np.nan_to_num(np.array(self.threshold, dtype=float), nan=np.inf)
        members = class_scores(probs, self.score) + probs * (self.counts_own and self.score != "lac") <= thresholds
        if self.score != "lac":
            # Under a cumulative score, the surest rows would otherwise get no class at all.
            members[np.arange(len(probs)), probs.argmax(1)] = True
        return members


def class_scores(probs: np.ndarray, score: str) -> np.ndarray:
    """LAC's is `1 − p`. APS sums the probabilities of the likelier classes, and RAPS adds a penalty by rank.

    With a class's own probability in that sum, a sure model's scores all lie near 1, and every set holds every class.
    """
    if score == "lac":
        return 1 - probs
    order = np.argsort(-probs, axis=1, kind="stable")
    descending = np.take_along_axis(probs, order, axis=1)
    by_rank = descending.cumsum(1) - descending
    if score == "raps":
        by_rank += RANK_PENALTY * np.maximum(0, np.arange(1, probs.shape[1] + 1) - FREE_RANKS)
    scores = np.empty_like(probs)
    np.put_along_axis(scores, order, by_rank, axis=1)
    return scores


def check_enough_rows(rows: int, coverage: float) -> None:
    if _rank(rows, coverage) > rows:
        needed = math.ceil(round(coverage / (1 - coverage), 6))
        raise InputError(
            f"A coverage of {coverage:g} takes at least {needed:,} validation rows, "
            f"and there are {rows:,} that training "
            "has not used. Give more, or ask for less."
        )


def _rank(rows: int, coverage: float) -> int:
    return math.ceil(round((rows + 1) * coverage, 9))


def _quantile(scores: np.ndarray, coverage: float) -> float | None:
    rank = _rank(len(scores), coverage)
    return None if rank > len(scores) else float(np.partition(scores, rank - 1)[rank - 1])
