"""Checks on predictions from outside. `where` names a row as its owner would find it."""

from collections.abc import Callable

import numpy as np

from hf_calib.errors import InputError

Where = Callable[[int], str]
# Room for probabilities that were rounded to two decimals.
_SUM_TOLERANCE = 0.0201
_ROUNDING = 1e-6
# A probability that was summed from rounded parts may lie a little outside [0, 1].
_RANGE_TOLERANCE = 1e-3


def _refuse_first(faulty: np.ndarray, values: np.ndarray, where: Where, message: str) -> None:
    if faulty.any():
        place = np.unravel_index(faulty.argmax(), faulty.shape)
        raise InputError(f"{where(int(place[0]))}: {message.format(values[place])}")


def checked_probs(probs: np.ndarray, where: Where) -> np.ndarray:
    """In float64, with rows scaled to sum to exactly 1."""
    probs = probs.astype(np.float64)
    _refuse_first(np.isnan(probs), probs, where, "a probability is missing or NaN. Fill it in, or remove the row.")
    outside = (probs < -_RANGE_TOLERANCE) | (probs > 1 + _RANGE_TOLERANCE)
    _refuse_first(
        outside, probs, where, "the probability {:g} is outside [0, 1]. Give fractions, not percentages or logits."
    )
    probs = probs.clip(0, 1, out=probs)
    if probs.ndim == 1:
        return probs
    sums = probs.sum(1)
    _refuse_first(
        np.abs(sums - 1) > _SUM_TOLERANCE,
        sums,
        where,
        "the probabilities sum to {:.4g}, not 1. Give one for every class.",
    )
    # Rows that are off only by float32's rounding stay as they are, so that a confidence on a bin's edge does not move.
    return np.divide(probs, np.where(np.abs(sums - 1) > _ROUNDING, sums, 1)[:, None], out=probs)


def checked_logits(logits: np.ndarray, where: Where) -> np.ndarray:
    """A vector holds the log-odds of class 1 of two."""
    logits = np.stack([np.zeros_like(logits), logits], axis=1) if logits.ndim == 1 else logits
    peaks = logits.max(1)
    _refuse_first(
        ~np.isfinite(peaks), peaks, where, "a logit is {} (NaN or infinite). Mend the model, or remove the row."
    )
    return logits


def checked_labels(labels: np.ndarray, num_classes: int, where: Where) -> np.ndarray:
    unknown = ~np.isin(labels, np.arange(num_classes))
    _refuse_first(
        unknown, labels, where, f"the label {{}} is unknown. Labels are class numbers from 0 to {num_classes - 1}."
    )
    return labels.astype(np.int64)
