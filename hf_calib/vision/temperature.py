"""The analytic temperature of Hasegawa and Sakai (arXiv 2504.15594): its formulas, and how to say what one gave."""

import logging
import math

from hf_calib.errors import InputError
from hf_calib.types import Settings

logger = logging.getLogger(__name__)

_LOWEST, _HIGHEST = 1.0, 512.0
FORMULAS = {
    "no_csg": "0.7239·√M − 4.706",
    "auto": "0.3191·√M + 20.74 + 3.746·ln(CSG) − 7.380·ln(K)",
    "sqrt": "√M",
}


def analytic_temperature(feature_dim: int, *, num_classes: int | None = None, csg: float | None = None) -> float:
    """The temperature to train with, for an output layer with `feature_dim` inputs behind BatchNorm.

    With the task's `csg` and `num_classes`: `0.3191·√M + 20.74 + 3.746·ln(csg) − 7.380·ln(K)`. Without:
    `0.7239·√M − 4.706`. The result is kept between 1 and 512; the natural logarithm and the floor are our choices.

    Example:
        analytic_temperature(768, num_classes=10, csg=3.5)  # 17.283
    """
    if feature_dim < 1 or (num_classes is not None and num_classes < 2):
        raise InputError(
            f"Need a feature_dim of at least 1 and at least 2 classes, not {feature_dim} and {num_classes}."
        )
    if csg is None:
        value = 0.7239 * math.sqrt(feature_dim) - 4.706
    elif num_classes is None or not 0 <= csg < math.inf:
        raise InputError(f"csg ({csg}) must be finite, not negative, and given together with num_classes.")
    else:
        difficulty = math.log(csg) if csg else -math.inf
        value = 0.3191 * math.sqrt(feature_dim) + 20.74 + 3.746 * difficulty - 7.380 * math.log(num_classes)
    if value < _LOWEST:
        logger.warning(f"The formula gives a temperature of {value:.3g}, so the floor of {_LOWEST:g} is used.")
    return min(max(value, _LOWEST), _HIGHEST)


def temperature_in_words(temperature: float, setting: str | float, origin: Settings) -> str:
    """`origin` has the `width`, the `classes` and any `csg` that it came from. Earlier versions stored none."""
    text = f"T = {temperature:.3g}, " + (f"from {FORMULAS[setting]}" if isinstance(setting, str) else "as given")
    if setting in FORMULAS and temperature in (_LOWEST, _HIGHEST):
        text += f" kept within {_LOWEST:g} and {_HIGHEST:g}"
    if origin:
        text += f", for M = {origin['width']:,} features and K = {origin['classes']:,} classes"
    if "csg" in origin:
        text += f", with a CSG of {origin['csg']:.3f} on {origin['csg_of']}"
    return text
