"""Temperature scaling."""

import logging
import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from hf_calib.errors import InputError

logger = logging.getLogger(__name__)

_LIMITS = (0.01, 100.0)
_MOST_PASSES, _MOST_GROWTH = 30, 3.0
# Newton's method squares its error at each step, so one of this relative size leaves about a millionth.
_LAST_STEP = 1e-3


def solve_temperature(derivatives: Callable[[float], tuple[float, float]], quiet: bool = False) -> float:
    """The temperature with the lowest NLL, in a few calls of `derivatives`, each of them one pass over the data.

    The NLL is convex in `β = 1/T`. `derivatives(β)` returns its slope `Σ(E[z] − z_y)` and its curvature `ΣVar[z]`,
    both under `softmax(β·z)`.
    """
    (low, high), beta = _LIMITS, 1.0
    for _ in range(_MOST_PASSES):
        slope, curvature = derivatives(beta)
        if not math.isfinite(slope + curvature):
            raise InputError("The logits hold NaN or rule out a true label, so no temperature can be fitted to them.")
        if slope == curvature == 0:
            break
        low, high = (low, beta) if slope > 0 else (beta, high)
        step = -slope / max(curvature, 1e-300)
        if abs(step) < _LAST_STEP * beta:
            return 1 / (beta + step)
        proposed = min(max(beta + step, beta / _MOST_GROWTH, _LIMITS[0]), beta * _MOST_GROWTH, _LIMITS[1])
        if proposed == beta:
            break
        beta = proposed if low <= proposed <= high else math.sqrt(low * high)
    if not quiet:
        logger.warning(
            "The validation data does not pin the temperature down: the model gets all of it right, or does no "
            f"better than chance. The temperature stays 1 rather than {1 / beta:.3g}."
        )
    return 1.0


def fit_temperature(logits: np.ndarray, labels: np.ndarray, quiet: bool = False, smoothing: float = 0.0) -> float:
    centred = np.maximum(logits - logits.max(1, keepdims=True), -1e30)
    at_labels = (1 - smoothing) * centred[np.arange(len(labels)), labels].sum()
    at_labels += smoothing * centred.mean(1, where=centred > -1e30).sum() if smoothing else 0

    def derivatives(beta: float) -> tuple[float, float]:
        weighted = softmax(beta * centred, axis=1) * centred
        means = weighted.sum(1)
        return float(means.sum() - at_labels), float(np.einsum("ij,ij->", weighted, centred) - means @ means)

    return solve_temperature(derivatives, quiet)


def match_confidence(
    confidence_at: Callable[[float], float], accuracy: float, limits: tuple[float, float] = _LIMITS
) -> float:
    """The temperature at which the mean confidence equals the accuracy, or 1 if none within the limits of β does."""
    if not confidence_at(limits[0]) < accuracy < confidence_at(limits[1]):
        return 1.0
    return math.exp(-brentq(lambda log_beta: confidence_at(math.exp(log_beta)) - accuracy, *np.log(limits), xtol=1e-4))
