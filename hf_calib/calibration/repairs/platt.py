"""Platt scaling: of two classes, and of each of several labels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hf_calib.calibration.repairs.base import LEAST_SCALE, Affine, Repair, centred, logistic_fit, needs_all_classes
from hf_calib.metrics.predictions import Predictions

FEWEST_OF_A_LABEL = 10


@dataclass(frozen=True)
class Platt(Repair):
    """For two classes, `sigmoid(slope·z + intercept)` of the log-odds. It mends a model that favours one class."""

    method = "platt"
    complexity = 2
    is_for_labels = False
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, predictions: Predictions) -> "Platt":
        log_odds, positive = np.diff(centred(predictions.log_probs()))[:, 0], predictions.labels == 1
        # Platt's own targets, a little short of 0 and 1, keep the slope finite where the classes do not overlap.
        targets = np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
        features = np.stack([log_odds, np.ones_like(log_odds)], axis=1)
        return cls(*logistic_fit(features, targets, np.array([1.0, 0.0]), [LEAST_SCALE, None]).tolist())

    @classmethod
    def why_unfit(cls, predictions: Predictions) -> str:
        count = predictions.num_classes
        return needs_all_classes(predictions) or ("" if count == 2 else f"is for two classes, and there are {count:,}")

    def affine(self) -> Affine:
        return Affine(np.full(2, self.slope), np.array([0.0, self.intercept]))

    def __str__(self) -> str:
        return f"Platt scaling (slope {self.slope:.3f}, intercept {self.intercept:.3f})"


@dataclass(frozen=True)
class ByLabel(Repair):
    """For several labels a row: Platt scaling of each label's log-odds, drawn toward the fit of all labels together.

    A label with few positive or few negative rows gets that shared fit as it is.
    """

    method = "by_label"
    complexity = 2
    is_for_labels = True
    slope: list[float]
    intercept: list[float]
    _PULL: ClassVar[float] = 2.0

    @classmethod
    def fit(cls, predictions: Predictions) -> "ByLabel":
        pooled, fits = Platt.fit(predictions), []
        shared = np.array([pooled.slope, pooled.intercept])
        for log_odds, truth in zip(predictions.log_odds().T, predictions.by_label(predictions.labels).T, strict=True):
            features = np.stack([log_odds, np.ones_like(log_odds)], axis=1)
            is_own = has_enough_rows(truth)
            fits.append(logistic_fit(features, truth, shared, [LEAST_SCALE, None], cls._PULL) if is_own else shared)
        return cls(*np.array(fits).T.tolist())

    def affine(self) -> Affine:
        return Affine(np.array(self.slope), np.array(self.intercept), is_centred=False)

    def repaired(self, predictions: Predictions) -> Predictions:
        log_odds = self.apply(predictions.log_odds()).ravel()
        return predictions.with_logits(np.column_stack([np.zeros_like(log_odds), log_odds]))

    def __str__(self) -> str:
        return "Platt scaling for each label"


def has_enough_rows(truth: np.ndarray) -> bool:
    """Whether a label can have a fit of its own."""
    return bool(FEWEST_OF_A_LABEL <= truth.sum() <= len(truth) - FEWEST_OF_A_LABEL)
