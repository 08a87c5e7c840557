"""Measures of a classifier's decisions and of its ranking."""

from dataclasses import dataclass

import numpy as np

from hf_calib.metrics.intervals import Bootstrap, Estimate, ratio

_MOST_LEVELS, _COARSE_LEVELS = 1000, 100


class ClassCounts:
    """For each class, in the data and in each draw: true cases, predicted cases, and those that are both."""

    def __init__(self, bootstrap: Bootstrap, labels: np.ndarray, decided: np.ndarray, num_classes: int) -> None:
        self.true, self.decided = bootstrap.sums(None, labels, num_classes), bootstrap.sums(None, decided, num_classes)
        self.both = bootstrap.sums(labels == decided, labels, num_classes)

    def of_class(self, label: int) -> dict[str, Estimate]:
        true, decided, both = self.true[:, label], self.decided[:, label], self.both[:, label]
        f1 = Estimate.from_draws(ratio(2 * both, true + decided))
        return {"precision": Estimate.of_rate(both, decided), "recall": Estimate.of_rate(both, true), "f1": f1}

    def macro_f1(self) -> Estimate:
        """Over the classes that occur as a label or a prediction."""
        return Estimate.from_draws(np.nanmean(ratio(2 * self.both, self.true + self.decided), axis=1))


def confusion_matrix(labels: np.ndarray, decided: np.ndarray, num_classes: int) -> np.ndarray:
    """True classes in rows."""
    return np.bincount(labels * num_classes + decided, minlength=num_classes**2).reshape(num_classes, num_classes)


def counts_by_score(scores: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct scores, highest first, with the number of hits and of misses at each."""
    levels, level = np.unique(-scores, return_inverse=True)
    return -levels, np.bincount(level, hits), np.bincount(level, ~hits)


def _ranking(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ROC AUC and average precision from counts by descending score, which lie along the last axis."""
    found, num_positives = positives.cumsum(-1), positives.sum(-1)
    auc = ratio((negatives * (found - positives / 2)).sum(-1), num_positives * negatives.sum(-1))
    precision = found / np.maximum(1, found + negatives.cumsum(-1))
    return auc, ratio((positives * precision).sum(-1), num_positives)


def ranking_estimates(bootstrap: Bootstrap, scores: np.ndarray, positive: np.ndarray) -> dict[str, Estimate]:
    exact = _ranking(*counts_by_score(scores, positive)[1:])
    # Draws need only the order of positives and negatives, so they use up to 1,000 of the positives' scores as levels.
    levels = np.unique(-scores[positive])
    levels = levels[np.unique(np.linspace(0, len(levels) - 1, min(len(levels), _MOST_LEVELS)).astype(int))]
    level = np.searchsorted(levels, -scores, "left") + np.searchsorted(levels, -scores, "right")
    drawn = _ranking(*(bootstrap.sums(side, level, 2 * len(levels) + 1) for side in (positive, ~positive)))
    return {
        name: Estimate.from_draws(np.append(value, np.clip(draws[1:] - draws[0] + value, 0, 1)))
        for name, value, draws in zip(("roc_auc", "average_precision"), exact, drawn, strict=True)
    }


@dataclass(frozen=True)
class RiskCoverage:
    """Answering only at a confidence of `thresholds` or more: the share answered, and the error rate among them."""

    thresholds: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray

    @property
    def area(self) -> float:
        return float(np.diff(self.coverage, prepend=0) @ self.risk)


def risk_coverage(confidence: np.ndarray, correct: np.ndarray) -> RiskCoverage:
    thresholds, right, wrong = counts_by_score(confidence, correct)
    answered = (right + wrong).cumsum()
    return RiskCoverage(thresholds, answered / len(correct), wrong.cumsum() / answered)


def risk_coverage_area(bootstrap: Bootstrap, confidence: np.ndarray, correct: np.ndarray) -> Estimate:
    """The error rate among the rows that are at least as confident as a row, averaged over the rows."""

    def area(right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
        rows = right + wrong
        return ratio((rows * wrong.cumsum(-1) / np.maximum(1, rows.cumsum(-1))).sum(-1), rows.sum(-1))

    exact = area(*counts_by_score(confidence, correct)[1:])
    edges = np.unique(np.quantile(-confidence, np.linspace(0, 1, _COARSE_LEVELS)))
    level = np.searchsorted(edges, -confidence)
    drawn = area(*(bootstrap.sums(side, level, len(edges)) for side in (correct, ~correct)))
    return Estimate.from_draws(np.append(exact, np.clip(drawn[1:] - drawn[0] + exact, 0, 1)))


def decide(probs: np.ndarray, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The class that each row is given, and its probability. Of two classes, a tie goes to the positive one."""
    if probs.shape[1] == 2:
        decided = (probs[:, 1] >= (0.5 if threshold is None else threshold)).astype(np.int64)
    else:
        decided = probs.argmax(1)
    return decided, probs[np.arange(len(probs)), decided]
