"""Desmoothing as a repair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_calib.calibration.repairs.base import Repair
from hf_calib.metrics.predictions import Predictions


@dataclass(frozen=True)
class Desmoothing(Repair):
    """Undo label smoothing. It is known from training, so it is asked for by name and never fitted or chosen."""

    method = "desmooth"
    smoothing: float = 0.0
    prior: Any = None

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {}

    def affine(self) -> None:
        return None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        import torch

        return self.apply_to_tensor(torch.from_numpy(logits)).numpy()

    def apply_to_tensor(self, logits: Any) -> Any:
        from hf_calib.calibration.desmoothing import Desmoother

        return Desmoother(self.smoothing, self.prior).log_probs(logits)

    def __str__(self) -> str:
        return "desmoothing"
