"""The calibration metrics as an `evaluate` module that needs no network.

evaluate.combine([Calibration("ece"), Calibration("brier")])
evaluate.load(hf_calib.metrics.calibration_module.__file__, "ece")
"""

from typing import Any

import datasets
import numpy as np

from hf_calib.errors import InputError, needs_extra
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions, checked_labels, checked_probs

with needs_extra("evaluate", "This metric"):
    import evaluate

NAMES = (
    "nll",
    "perplexity",
    "brier",
    "ece",
    "ece_equal_mass",
    "ece_classwise",
    "mce",
    "debiased_rms_error",
    "overconfidence",
)


class Calibration(evaluate.Metric):
    """Computes the metric that its configuration names, or by default all of `NAMES`."""

    def _info(self) -> evaluate.MetricInfo:
        if self.config_name not in ("default", *NAMES):
            raise InputError(f"There is no calibration metric {self.config_name!r}. Choose from {', '.join(NAMES)}.")
        number, label = datasets.Value("float64"), datasets.Value("int64")
        return evaluate.MetricInfo(
            description="How far predicted probabilities can be trusted.",
            citation="",
            inputs_description="predictions: each class's probability, or that of class 1 of two. references: labels.",
            features=[
                datasets.Features({"predictions": each, "references": label})
                for each in (datasets.List(number), number)
            ],
        )

    def _compute(self, predictions: list[Any], references: list[int], num_bins: int = 15) -> dict[str, float | None]:
        def where(row: int) -> str:
            return f"Row {row}"

        probs = checked_probs(np.array(predictions), where)
        labels = checked_labels(np.array(references), 2 if probs.ndim == 1 else probs.shape[1], where)
        found = Predictions.from_probs(probs, labels)
        figures = Measures(found, num_bins=num_bins).compute(NAMES)
        return {name: figures[name].value for name in NAMES if self.config_name in ("default", name)}
