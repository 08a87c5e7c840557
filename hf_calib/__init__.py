"""Train Hugging Face models whose probabilities can be trusted, and show whether they can."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_calib.calibration.desmoothing import Desmoother
    from hf_calib.data.collator import CalibCollator
    from hf_calib.losses.linear import linear_smoothed_cross_entropy
    from hf_calib.losses.smoothing import smoothed_cross_entropy
    from hf_calib.metrics.intervals import wilson_interval
    from hf_calib.metrics.meter import CalibrationMeter
    from hf_calib.modeling.inference import apply_calibration
    from hf_calib.training.arguments import CalibArguments
    from hf_calib.training.mixin import CalibMixin
    from hf_calib.training.trainer import CalibTrainer
    from hf_calib.vision.csg import cumulative_spectral_gradient
    from hf_calib.vision.head import analytic_temperature

__all__ = [
    "CalibArguments",
    "CalibCollator",
    "CalibMixin",
    "CalibTrainer",
    "CalibrationMeter",
    "Desmoother",
    "analytic_temperature",
    "apply_calibration",
    "cumulative_spectral_gradient",
    "linear_smoothed_cross_entropy",
    "smoothed_cross_entropy",
    "wilson_interval",
]

# Imported on first use: Transformers takes seconds to load, and neither the losses nor `--help` need it.
_MODULES = {
    "cumulative_spectral_gradient": "vision.csg",
    "analytic_temperature": "vision.head",
    "Desmoother": "calibration.desmoothing",
    "apply_calibration": "modeling.inference",
    "wilson_interval": "metrics.intervals",
    "CalibArguments": "training.arguments",
    "CalibCollator": "data.collator",
    "CalibMixin": "training.mixin",
    "CalibTrainer": "training.trainer",
    "CalibrationMeter": "metrics.meter",
    "linear_smoothed_cross_entropy": "losses.linear",
    "smoothed_cross_entropy": "losses.smoothing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
