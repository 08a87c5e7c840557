"""The output layer and label-smoothed cross-entropy in one step, without the logits.

For a row with logits `z`, label `y` and prior `u`:

    loss = logsumexp(z) − (1−ε)·z_y − ε·(u·z)        dloss/dz = softmax(z) − (1−ε)·onehot(y) − ε·u

The gradient needs nothing from later in the graph but one scalar. So the forward pass computes it while each tile is
at hand, and the whole takes three matrix products: the logits, and the gradients of the input and of the weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_calib.errors import InputError
from hf_calib.losses.accelerated import KernelSweep, can_use_kernel
from hf_calib.losses.divergences import DivergenceSweep
from hf_calib.losses.head import LinearHead, Sweep, TiledHead, product_dtype
from hf_calib.losses.priors import as_prior, prior_like
from hf_calib.losses.smoothing import LossSums, check_smoothing, mean_over_targets, real_rows


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offset: Tensor | None,
        head: LinearHead,
        labels: Tensor,
        smoothing: float | Tensor,
        prior: Tensor,
        grad_enabled: bool,
        kind: Callable[..., Sweep],
    ) -> tuple[Tensor, Tensor]:
        ctx.dtype, ctx.smoothing, ctx.scale_and_cap = product_dtype(hidden, weight), smoothing, (head.scale, head.cap)
        ctx.save_for_backward(hidden, weight, bias, offset, labels, prior)
        ctx.input_dtypes = [getattr(tensor, "dtype", None) for tensor in (hidden, weight, bias, offset)]
        # float16 gradients stay in range only under the loss scale, which arrives with the backward pass.
        early = grad_enabled and ctx.dtype != torch.float16
        wanted = [early and needed for needed in ctx.needs_input_grad[:4]]
        sweep = kind(hidden, TiledHead(head, ctx.dtype), smoothing, prior, wanted)
        sums = sweep.run(labels)
        loss, parts = sums[0].clone(), sums[1:].clone()
        ctx.gradients, ctx.kind = sweep.gradients if early else None, kind
        ctx.mark_non_differentiable(parts)
        return loss, parts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_loss: Tensor, _of_parts: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not copied. A second backward pass therefore computes them again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None:
            gradients = [
                None if gradient is None else _scaled(gradient, of_loss, dtype)
                for gradient, dtype in zip(gradients, ctx.input_dtypes, strict=True)
            ]
        else:
            hidden, weight, bias, offset, labels, prior = ctx.saved_tensors
            head = TiledHead(LinearHead(weight, bias, offset, *ctx.scale_and_cap), ctx.dtype)
            sweep = ctx.kind(hidden, head, ctx.smoothing, prior, list(ctx.needs_input_grad[:4]))
            sweep.run(labels, gradient_scale=of_loss)
            gradients = sweep.gradients
        return (*gradients, *[None] * 6)


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * factor` as `dtype`, in place if that is its type. Autograd would take a second pass to narrow it."""
    return torch.mul(
        gradient, factor, out=gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    )


def swept_sums(
    hidden: Tensor,
    head: LinearHead,
    labels: Tensor,
    smoothing: float | Tensor,
    prior: Tensor | None,
    kind: Callable[..., Sweep] | None = None,
    count: int | None = None,
    rdrop_weight: float = 0.0,
) -> tuple[Tensor, ...]:
    """The fields of `LossSums`, summed over the real targets in a sweep: one pass over tiles of the logits.

    `prior` is None or comes from `as_prior`, `kind` is by default the fastest sweep, `count` is as in `real_rows`, and
    `smoothing` and `rdrop_weight` as in `Sweep`.
    """
    if prior is not None and prior.ndim != 1:
        raise InputError("The fused loss takes one prior for all classes. For a matrix, use smoothed_cross_entropy.")
    hidden, labels = real_rows(hidden, labels, len(head.weight), count)
    dtype = product_dtype(hidden, head.weight)
    prior = prior_like(prior, len(head.weight), hidden.new_empty(0, dtype=dtype))
    if kind is None and can_use_kernel(head, dtype, is_paired=bool(rdrop_weight)):
        kind = KernelSweep
    kind = partial(kind or (partial(DivergenceSweep, None) if rdrop_weight else Sweep), rdrop_weight=rdrop_weight)
    trainable = (hidden, head.weight, head.bias, head.offset)
    loss, parts = _FusedLoss.apply(*trainable, head, labels, smoothing, prior, torch.is_grad_enabled(), kind)
    return loss, *parts


def fused_loss_sums(
    hidden: Tensor, head: LinearHead, labels: Tensor, smoothing: float, prior: Tensor | None
) -> LossSums:
    return LossSums(*swept_sums(hidden, head, labels, smoothing, prior))


@torch.compiler.disable  # Its tiles depend on the labels, and a traced graph would be no faster.
def linear_smoothed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    smoothing: float,
    prior: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`smoothed_cross_entropy(F.linear(hidden, weight, bias), labels, ...)`, with its gradients, without the logits.

    Only rows with a real label are projected. Products run in the inputs' type, or in autocast's where it is on;
    sums run in float32 or wider.

    Example:
        loss = linear_smoothed_cross_entropy(hidden, head.weight, labels, smoothing=0.1)
    """
    check_smoothing(smoothing)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise InputError(
            f"A weight of shape {tuple(weight.shape)} does not fit hidden states of width {hidden.shape[-1]}. "
            "Give it as [classes, width], as nn.Linear stores it."
        )
    if bias is not None and bias.shape != (len(weight),):
        raise InputError(f"The bias has shape {tuple(bias.shape)}. Give one value for each of {len(weight)} classes.")
    prior = None if prior is None else as_prior(prior, len(weight))
    return mean_over_targets(fused_loss_sums(hidden, LinearHead(weight, bias), labels, smoothing, prior).loss, labels)
