"""Vector scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from hf_calib.calibration.repairs.base import LEAST_SCALE, Affine, Repair, centred, needs_all_classes
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.metrics.predictions import Predictions

_FEWEST_PER_CLASS = 5


@dataclass(frozen=True)
class Vector(Repair):
    """A scale and a bias for each class, shrunk toward the temperature's. It may change the likeliest class."""

    method = "vector"
    complexity = 3
    is_for_labels = False
    scale: list[float]
    bias: list[float]
    # The deviations of the Gaussian priors on a scale's relative change, and on a bias.
    _SPREADS: ClassVar[tuple[float, float]] = (0.1, 0.5)

    @classmethod
    def fit(cls, predictions: Predictions) -> "Vector":
        shared = 1 / Temperature.fit(predictions).temperature
        logits, labels = shared * centred(predictions.log_probs()), predictions.labels
        rows, num_classes = np.arange(len(labels)), logits.shape[1]
        spreads = np.repeat(cls._SPREADS, num_classes)
        # One row's worth of doubt, shared by all. Without it, rows that are all right would ask for endless certainty.
        doubt = 1 / (len(labels) + 1)
        # A class without rows would be pushed down without end, so it takes no part.
        is_possible = ~np.isneginf(predictions.log_probs()) & (np.bincount(labels, minlength=num_classes) > 0)
        targets = doubt * is_possible / np.maximum(1, is_possible.sum(1, keepdims=True))
        targets[rows, labels] += 1 - doubt

        def penalised_nll(standardised: np.ndarray) -> tuple[float, np.ndarray]:
            change, bias = (standardised * spreads).reshape(2, -1)
            log_probs = log_softmax(np.where(is_possible, (1 + change) * logits + bias, -1e4), axis=1)
            residuals = np.exp(log_probs) - targets
            gradient = np.append(np.einsum("ij,ij->j", residuals, logits), residuals.sum(0)) * spreads
            # What all scales share is a temperature, and is free.
            penalised = standardised - np.repeat([standardised[:num_classes].mean(), 0], num_classes)
            return penalised @ penalised / 2 - np.einsum("ij,ij->", targets, log_probs), gradient + penalised

        bounds = [((LEAST_SCALE - 1) / spreads[0], None)] * num_classes + [(None, None)] * num_classes
        options = {"maxiter": 100, "ftol": 1e-7}
        best = minimize(penalised_nll, np.zeros(2 * num_classes), jac=True, bounds=bounds, options=options).x
        change, bias = (best * spreads).reshape(2, -1)
        return cls((shared * (1 + change)).tolist(), bias.tolist())

    @classmethod
    def matched(cls, predictions: Predictions) -> "Vector":
        """A few classes that were never learned keep the NLL's fit far too unsure of all the others."""
        vector = cls.fit(predictions)
        temperature = Temperature.matched(vector.repaired(predictions)).temperature
        return cls(*([value / temperature for value in values] for values in (vector.scale, vector.bias)))

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {cls.method: cls.fit, "vector matched to accuracy": cls.matched}

    why_unfit = staticmethod(needs_all_classes)

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        return 2 < predictions.num_classes <= rows / _FEWEST_PER_CLASS

    def affine(self) -> Affine:
        return Affine(np.array(self.scale), np.array(self.bias))

    def __str__(self) -> str:
        return "a scale and a bias for each class"
