"""Undo label smoothing at inference: `p ∝ max(q − ε·u, floor)`."""

import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.priors import as_prior, prior_like
from hf_calib.losses.smoothing import ruled_out

# The default floor gives all classes together at most this share of the mass that smoothing spread.
_FLOOR_SHARE = 0.01


class Desmoother:
    """Turns the logits of a model that was trained with smoothing into desmoothed log-probabilities.

    Args:
        smoothing: The ε that the model was trained with.
        prior: The weights that it was smoothed toward; uniform by default.
        floor: The least probability of any class before renormalising; `0.01·ε/K` by default.

    Example:
        model.generate(**inputs, logits_processor=[Desmoother(0.1)])
    """

    def __init__(self, smoothing: float, prior: Tensor | None = None, floor: float | None = None) -> None:
        if not 0 <= smoothing < 1:
            raise InputError(f"smoothing is {smoothing}, but only one in [0, 1) can be undone.")
        if floor is not None and not 0 < floor < 1:
            raise InputError(f"floor is {floor}, but must lie in (0, 1).")
        self.smoothing, self.floor = smoothing, floor
        self.prior = None if prior is None else as_prior(prior)
        if self.prior is not None and self.prior.ndim != 1:
            raise InputError("Smoothing toward a prior for each class cannot be undone. Use a temperature.")

    def log_probs(self, logits: Tensor) -> Tensor:
        num_classes = logits.shape[-1]
        if self.prior is not None and len(self.prior) != num_classes:
            raise InputError(f"The prior has length {len(self.prior)}, but the logits have {num_classes} classes.")
        prior = prior_like(self.prior, num_classes, logits)
        if self.smoothing == 0:
            return logits.log_softmax(-1, dtype=prior.dtype)
        floor = self.floor or _FLOOR_SHARE * self.smoothing / num_classes
        kept = (logits.softmax(-1, dtype=prior.dtype) - self.smoothing * prior).clamp_min(floor)
        # What generation has ruled out, such as an early EOS, stays ruled out.
        return kept.log().masked_fill(ruled_out(logits), -torch.inf).log_softmax(-1)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.log_probs(scores)
