"""The distributions that labels are smoothed toward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_calib.errors import InputError


def as_prior(weights: Tensor | Sequence[float], num_classes: int | None = None) -> Tensor:
    """Check non-negative weights, and scale them to sum to 1 in float64."""
    prior = torch.as_tensor(weights, dtype=torch.float64, device="cpu").detach()
    if prior.ndim != 1:
        raise InputError(f"The prior has shape {tuple(prior.shape)}. Give a vector with one weight for each class.")
    if num_classes is not None and len(prior) != num_classes:
        raise InputError(
            f"The prior has length {len(prior)}, but the model has {num_classes} classes. Give one weight for each "
            "row of the output layer, which can be larger than the tokenizer's vocabulary."
        )
    for fault, found in (("not finite", ~prior.isfinite()), ("negative", prior < 0)):
        if found.any():
            index = int(found.nonzero()[0])
            raise InputError(
                f"The prior is {fault} at class {index} ({float(prior[index])}). Give finite weights of 0 or more."
            )
    if prior.sum() == 0:
        raise InputError("The prior is zero everywhere. Give at least one class a positive weight.")
    return prior / prior.sum()


def unigram_prior(counts: Tensor, *, pseudo_count: float, exponent: float, excluded: Sequence[int] = ()) -> Tensor:
    """`(count + pseudo_count) ** exponent`, normalised, with no mass on the `excluded` classes."""
    weights = counts.cpu().double() + pseudo_count
    weights = torch.where(weights > 0, weights**exponent, 0.0)
    weights[list(excluded)] = 0
    return as_prior(weights)


def prior_like(prior: Tensor | None, num_classes: int, like: Tensor) -> Tensor:
    """The prior (uniform for None) on the device of `like`, in the type that reductions over `like` use."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if prior is None:
        return torch.full((num_classes,), 1 / num_classes, dtype=dtype, device=like.device)
    return prior.to(like.device, dtype)
