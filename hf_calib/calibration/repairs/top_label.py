"""A map of the top confidence."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.special import expit, log_softmax, logit

from hf_calib.calibration.repairs.base import Repair, logistic_fit
from hf_calib.metrics.predictions import SMALLEST_PROBABILITY, Predictions

# On fewer rows it wins the choice by luck too often. Where only the top class is known, it has no rival.
_FEWEST_ROWS = 500


@dataclass(frozen=True)
class TopLabel(Repair):
    """A rising map of the winning class's confidence: straight lines between knots, in log-odds. It needs no logits.

    Where the other classes are known they keep their order. They shrink together to make room for a higher
    confidence, and share equally what a lower one gives up.
    """

    method = "top_label"
    complexity = 9
    is_for_labels = False
    knots: list[float]
    values: list[float]
    _LIMIT: ClassVar[float] = 17.0  # The log-odds at which float32 rounds to 1.
    _ROWS_PER_KNOT: ClassVar[int] = 250

    @classmethod
    def fit(cls, predictions: Predictions) -> "TopLabel":
        log_odds = cls._log_odds(predictions.confidence)
        inner = np.quantile(log_odds, np.linspace(0, 1, 2 + min(8, len(log_odds) // cls._ROWS_PER_KNOT))[1:-1])
        knots = np.unique([-cls._LIMIT, *inner.round(3), cls._LIMIT])

        def features(points: np.ndarray) -> np.ndarray:
            """How far each point lies along each stretch, counted from the median, and a constant."""
            along = np.clip(np.append(points, np.median(log_odds))[:, None], knots[:-1], knots[1:])
            return np.column_stack([along[:-1] - along[-1], np.ones(len(points))])

        identity = np.append(np.ones(len(knots) - 1), np.median(log_odds))
        least = [*[0.02] * (len(knots) - 1), None]
        weights = logistic_fit(features(log_odds), predictions.correct, identity, least, pull=1.0)
        return cls(knots.tolist(), (features(knots) @ weights).tolist())

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        if predictions.is_grouped:
            return False  # A model of tokens or of tags must stay foldable.
        # Of two classes it would treat both alike, which Platt's need not.
        return predictions.probs is None or (predictions.num_classes > 2 and rows >= _FEWEST_ROWS)

    @classmethod
    def _log_odds(cls, confidence: np.ndarray) -> np.ndarray:
        return logit(confidence).clip(-cls._LIMIT, cls._LIMIT)

    def mapped(self, confidence: np.ndarray) -> np.ndarray:
        return expit(np.interp(self._log_odds(confidence), self.knots, self.values))

    def affine(self) -> None:
        return None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        probs = np.exp(log_softmax(logits, axis=1))
        rows, top, uniform = np.arange(len(probs)), probs.argmax(1), 1 / (~np.isneginf(logits)).sum(1)
        confidence = probs[rows, top]
        wanted = self.mapped(confidence)
        shrinking = np.minimum(1, (1 - wanted) / np.maximum(1 - confidence, SMALLEST_PROBABILITY))
        probs *= shrinking[:, None]
        probs[rows, top] = np.maximum(confidence, wanted)
        # Never quite all the way, or the winner would be tied.
        mixing = np.clip((confidence - wanted) / np.maximum(confidence - uniform, 1e-12), 0, 0.98)[:, None]
        with np.errstate(divide="ignore"):
            return np.where(np.isneginf(logits), -np.inf, np.log((1 - mixing) * probs + mixing * uniform[:, None]))

    def repaired(self, predictions: Predictions) -> Predictions:
        if predictions.probs is not None:
            return super().repaired(predictions)
        return replace(predictions, confidence=self.mapped(predictions.confidence), nll=None, brier=None, entropy=None)

    def __str__(self) -> str:
        return "a map of the top confidence"
