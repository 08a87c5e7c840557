"""A run's predictions under its repair, and the halves of its validation rows."""

from dataclasses import replace

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions


def halves(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Steering takes its rows from the first. They depend on the count alone."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[count // 2 :]), np.sort(order[: count // 2])


def repaired(predictions: Predictions, calibration: Calibration) -> Predictions:
    """Under the repair that is still to be applied.

    Without logits, that has to have been measured with the model. Where it was not, the tokens stay as they are.
    """
    repair, views, about = calibration.remaining_repair, predictions.views, predictions.about
    if repair.method == "none" or predictions.probs is not None:
        return repair.repaired(predictions)
    if "repaired" in views and about.get("repair") == repair.as_json():
        view = views["repaired"]
    elif "calibrated" in views and repair == Temperature(about["temperature"]):
        view = views["calibrated"]
    elif not repair.why_unfit(predictions):
        view = repair.repaired(predictions)
    elif not views:
        return predictions
    else:
        raise InputError(
            f"These predictions hold no logits, so {repair} cannot be applied to them. Measure the model again, "
            "with hf-calib calibrate."
        )
    return replace(view, sentences=predictions.sentences)
