"""Temperature scaling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hf_calib.calibration.repairs.base import Affine, Repair, needs_all_classes
from hf_calib.calibration.temperature import fit_temperature, match_confidence
from hf_calib.metrics.predictions import Predictions

MATCHED = "temperature matched to accuracy"


@dataclass(frozen=True)
class Temperature(Repair):
    """`z / T`, fitted to the lowest NLL, or so that the mean confidence equals the accuracy."""

    method = "temperature"
    complexity = 1
    temperature: float = 1.0
    fitted_to: str = "nll"

    @classmethod
    def fit(cls, predictions: Predictions) -> "Temperature":
        return cls(fit_temperature(predictions.log_probs(), predictions.labels, quiet=True))

    @classmethod
    def smoothed(cls, predictions: Predictions) -> "Temperature":
        """With one row's worth of doubt shared by all, which steadies the fit where mistakes are few."""
        logits, labels = predictions.log_probs(), predictions.labels
        return cls(fit_temperature(logits, labels, quiet=True, smoothing=1 / (len(labels) + 1)), "smoothed nll")

    @classmethod
    def matched(cls, predictions: Predictions) -> "Temperature":
        logits = predictions.log_probs()
        below_peak = logits - logits.max(1, keepdims=True)
        accuracy = predictions.correct.mean()
        return cls(match_confidence(lambda beta: (1 / np.exp(beta * below_peak).sum(1)).mean(), accuracy), "confidence")

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {cls.method: cls.fit, MATCHED: cls.matched}

    why_unfit = staticmethod(needs_all_classes)

    def affine(self) -> Affine:
        return Affine(1 / self.temperature)

    def __str__(self) -> str:
        return f"a temperature of {self.temperature:.3f}"
