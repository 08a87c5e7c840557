"""The distributions that labels are smoothed toward."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hf_calib.errors import InputError


def as_prior(weights: ArrayLike | Tensor, num_classes: int | None = None) -> Tensor:
    """Check non-negative weights, and scale them to sum to 1 in float64. A square matrix has a prior in each row."""
    prior = torch.as_tensor(weights.cpu() if isinstance(weights, Tensor) else weights, dtype=torch.float64).detach()
    if (prior.ndim != 1 and prior.shape != prior.shape[:1] * 2) or not prior.ndim:
        raise InputError(
            f"The prior has shape {tuple(prior.shape)}. Give one weight for each class, or a square matrix."
        )
    if num_classes is not None and len(prior) != num_classes:
        raise InputError(
            f"The prior has length {len(prior)}, but the model has {num_classes} classes. Give one weight for each "
            "row of the output layer, which can be larger than the tokenizer's vocabulary."
        )
    for fault, found in (("not finite", ~prior.isfinite()), ("negative", prior < 0)):
        if found.any():
            raise InputError(
                f"The prior is {fault} at class {int(found.nonzero()[0, 0])} ({float(prior[found][0])}). "
                "Give finite weights of 0 or more."
            )
    if (prior.sum(-1) == 0).any():
        raise InputError("The prior, or a row of it, is zero everywhere. Give at least one class a positive weight.")
    return prior / prior.sum(-1, keepdim=True)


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
    return prior.to(dtype).to(like.device)  # In this order, since Apple's devices take no float64.


def _over_other_classes(weights: Tensor) -> Tensor:
    return as_prior(weights.cpu().double().fill_diagonal_(0))


def confusion_prior(confusion: ArrayLike | Tensor, pseudo_count: float = 0.1) -> Tensor:
    """Smooth each class toward those that it is mistaken for. `confusion` has counts, with true classes in rows."""
    return _over_other_classes(torch.as_tensor(confusion) + pseudo_count)


def hierarchy_prior(ancestors: Sequence[Sequence[str]], decay: float = 0.5) -> Tensor:
    """Smooth toward relatives. Each class has its ancestors, broadest first; each one not shared costs a `decay`."""
    depth = max(map(len, ancestors))
    shared = torch.zeros(len(ancestors), len(ancestors))
    for level in range(1, depth + 1):
        groups: dict[Any, int] = {}
        group = torch.tensor(
            [
                groups.setdefault(tuple(path[:level]) if len(path) >= level else row, len(groups))
                for row, path in enumerate(ancestors)
            ]
        )
        shared += group[:, None] == group
    return _over_other_classes(decay ** (depth - shared))


def similarity_prior(embeddings: ArrayLike | Tensor, temperature: float = 0.1) -> Tensor:
    """Smooth toward like classes: a softmax over the cosines of their embeddings, which are in rows."""
    directions = torch.nn.functional.normalize(torch.as_tensor(embeddings).detach().cpu().double(), dim=1)
    return as_prior((directions @ directions.T / temperature).fill_diagonal_(-torch.inf).softmax(1))


def for_labels(prior: Tensor, labels: Tensor) -> Tensor:
    return prior[labels] if prior.ndim == 2 else prior
