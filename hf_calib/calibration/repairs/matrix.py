"""Structured matrix scaling, after Berta, Holzmüller, Jordan and Bach. The penalties are this project's."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from hf_calib.calibration.repairs.base import Affine, Repair, centred, needs_all_classes
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.metrics.predictions import Predictions

_FEWEST_PER_CLASS, _MOST_TRIED_CLASSES, _MOST_CLASSES = 5, 100, 300


@dataclass(frozen=True)
class Matrix(Repair):
    """Each logit becomes a mix of all of them, shrunk toward a temperature. It may change the likeliest class."""

    method = "matrix"
    complexity = 4
    is_for_labels = False
    weight: list[list[float]]
    bias: list[float]

    @classmethod
    def fit(cls, predictions: Predictions) -> "Matrix":
        shared, labels, count = (
            1 / Temperature.smoothed(predictions).temperature,
            predictions.labels,
            predictions.num_classes,
        )
        logits, is_seen = shared * centred(predictions.log_probs()), np.bincount(labels, minlength=count) > 0
        # A class without rows would be pushed down without end, so it takes no part.
        is_possible = ~np.isneginf(predictions.log_probs()) & is_seen
        inputs, doubt = np.column_stack([logits, np.ones(len(labels))]), 1 / (len(labels) + 1)
        targets = (
            doubt * is_possible / np.maximum(1, is_possible.sum(1, keepdims=True)) + (1 - doubt) * np.eye(count)[labels]
        )
        # The deviations of Gaussian priors: ridge penalties of K on the diagonal and the bias, and K(K − 1) elsewhere.
        is_own = np.column_stack([np.eye(count, dtype=bool), np.ones(count, bool)])
        spreads = (2.0 * np.where(is_own, count, count * (count - 1))) ** -0.5

        def penalised_nll(standardised: np.ndarray) -> tuple[float, np.ndarray]:
            moved = logits + inputs @ (standardised.reshape(spreads.shape) * spreads).T
            log_probs = log_softmax(np.where(is_possible, moved, -1e4), axis=1)
            gradient = ((np.exp(log_probs) - targets).T @ inputs * spreads).ravel()
            return standardised @ standardised / 2 - (targets * log_probs).sum(), gradient + standardised

        best = minimize(
            penalised_nll, np.zeros(spreads.size), jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-7}
        )
        change = best.x.reshape(spreads.shape) * spreads
        return cls((shared * (np.eye(count) + change[:, :-1])).tolist(), change[:, -1].tolist())

    @classmethod
    def why_unfit(cls, predictions: Predictions) -> str:
        is_large = predictions.num_classes > _MOST_CLASSES
        return needs_all_classes(predictions) or (f"is for at most {_MOST_CLASSES} classes" if is_large else "")

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        return 2 < predictions.num_classes <= min(_MOST_TRIED_CLASSES, rows / _FEWEST_PER_CLASS)

    def affine(self) -> Affine:
        return Affine(np.array(self.weight), np.array(self.bias))

    def __str__(self) -> str:
        return "a matrix and a bias on the logits"
