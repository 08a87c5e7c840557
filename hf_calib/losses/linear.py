"""The output layer and label-smoothed cross-entropy in one step, without the logits.

For a row with logits `z`, label `y` and prior `u`:

    loss = logsumexp(z) − (1−ε)·z_y − ε·(u·z)        dloss/dz = softmax(z) − (1−ε)·onehot(y) − ε·u

The gradient needs nothing from later in the graph but one scalar. So the forward pass computes it while each tile is
at hand, and the whole takes three matrix products: the logits, and the gradients of the input and of the weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_calib.errors import InputError
from hf_calib.losses.checks import check_smoothing, real_rows
from hf_calib.losses.head import LinearHead, TiledHead, product_dtype
from hf_calib.losses.priors import as_prior, prior_like
from hf_calib.losses.products import add_product
from hf_calib.losses.smoothing import LossSums, exp_without_underflow, mean_over_targets


class Sweep:
    """One pass over all tiles. Nothing in it reads a value back to the host."""

    def __init__(self, hidden: Tensor, head: TiledHead, smoothing: float, prior: Tensor, wanted: list[bool]) -> None:
        self.hidden, self.head, self.smoothing = hidden.detach(), head, smoothing
        self.prior = head.possible_prior(prior)
        self.wants_gradients, self.always_stores = any(wanted), False
        self.copies = 1 if head.cap is None else 2
        shapes = (hidden.shape, head.weight.shape, (head.num_classes,), (head.num_classes,))
        self.gradients = [prior.new_zeros(shape) if want else None for shape, want in zip(shapes, wanted, strict=True)]

    def run(self, labels: Tensor, gradient_scale: Tensor | None = None) -> Tensor:
        """The sum of the loss, and then those of its parts."""
        tiles = self.head.tiles(len(labels), self.copies) or [slice(0, 0)]
        most_rows = tiles[0].stop if self.wants_gradients or self.always_stores else 0
        buffer = self.prior.new_empty(self.copies, most_rows * self.head.num_classes)
        with torch.autocast(self.hidden.device.type, enabled=False):
            losses = [
                self.run_tile(tile, self.hidden[tile].to(self.head.dtype), labels[tile], buffer, gradient_scale)
                for tile in tiles
            ]
        return torch.cat(losses, dim=1).sum(1)

    def stored(self, buffer: Tensor, rows: Tensor, block: slice) -> tuple[Tensor, ...]:
        """A block's contiguous place in each copy. Under a cap, the last one is for the slope."""
        places = buffer[:, len(rows) * block.start : len(rows) * block.stop]
        return places.unflatten(1, (len(rows), block.stop - block.start)).unbind()

    def run_tile(
        self, tile: slice, rows: Tensor, labels: Tensor, buffer: Tensor, gradient_scale: Tensor | None
    ) -> Tensor:
        """Each row's loss and NLL. The gradients are added up on the way."""
        blocks = self.head.blocks
        peaks, totals = self.prior.new_empty(2, len(blocks), len(rows))
        at_label, under_prior = self.prior.new_zeros(2, len(rows))
        for number, block in enumerate(blocks):
            stored, *slope = self.stored(buffer, rows, block) if self.wants_gradients else (None,)
            logits = self.head.block_logits(rows, block, *slope)
            columns, inside = locate(labels, block)
            at_label += torch.where(inside, logits.gather(1, columns), 0)[:, 0]
            if self.smoothing:
                under_prior.addmv_(logits, self.prior[block])
            logits -= torch.amax(logits, 1, out=peaks[number])[:, None]
            torch.sum(exp_without_underflow(logits, out=logits if stored is None else stored), 1, out=totals[number])
        # Each block was exponentiated against its own peak. These factors turn it into probabilities.
        peak = peaks.amax(0)
        shares = exp_without_underflow(peaks - peak)
        total = (shares * totals).sum(0)
        for block, share in zip(blocks, shares / total, strict=True) if self.wants_gradients else ():
            error, *slope = self.stored(buffer, rows, block)
            torch.addcmul(-self.smoothing * self.prior[block], error, share[:, None], out=error)
            self.subtract_labels(error, labels, block)
            self.backpropagate(error, slope, tile, rows, block, gradient_scale)
        # Subtracting from the peak first keeps the digits of a small loss under large logits.
        nll, toward_prior = (peak - at_label) + total.log(), (peak - under_prior) + total.log()
        return torch.stack([(1 - self.smoothing) * nll + self.smoothing * toward_prior, nll])

    def subtract_labels(self, error: Tensor, labels: Tensor, block: slice) -> None:
        columns, inside = locate(labels, block)
        error.scatter_add_(1, columns, inside.to(error.dtype) * (self.smoothing - 1))

    def backpropagate(
        self, error: Tensor, slope: list[Any], tile: slice, rows: Tensor, block: slice, gradient_scale: Tensor | None
    ) -> None:
        """From the gradient of a block's logits, back through the head."""
        of_hidden, of_weight, of_bias, of_offset = self.gradients
        if gradient_scale is not None:
            error *= gradient_scale
        if of_offset is not None:
            of_offset[block] += error.sum(0)
        if slope:
            error *= slope[0]
        if self.head.scale != 1:
            error *= self.head.scale
        if of_bias is not None:
            of_bias[block] += error.sum(0)
        error = error.to(self.head.dtype)
        if of_hidden is not None:
            add_product(of_hidden[tile], error, self.head.block_weight(block))
        if of_weight is not None:
            add_product(of_weight[block], error.T, rows)


def locate(labels: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """A valid column in the block for every row, and whether it is the row's label."""
    columns = labels.clamp(block.start, block.stop - 1)
    return (columns - block.start)[:, None], (columns == labels)[:, None]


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
        smoothing: float,
        prior: Tensor,
        grad_enabled: bool,
        kind: Callable[..., Sweep],
    ) -> tuple[Tensor, Tensor]:
        ctx.dtype, ctx.smoothing, ctx.scale_and_cap = product_dtype(hidden, weight), smoothing, (head.scale, head.cap)
        ctx.save_for_backward(hidden, weight, bias, offset, labels, prior)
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
            gradients = [None if gradient is None else gradient.mul_(of_loss) for gradient in gradients]
        else:
            hidden, weight, bias, offset, labels, prior = ctx.saved_tensors
            head = TiledHead(LinearHead(weight, bias, offset, *ctx.scale_and_cap), ctx.dtype)
            sweep = ctx.kind(hidden, head, ctx.smoothing, prior, list(ctx.needs_input_grad[:4]))
            sweep.run(labels, gradient_scale=of_loss)
            gradients = sweep.gradients
        return (*gradients, *[None] * 6)


def swept_sums(
    hidden: Tensor, head: LinearHead, labels: Tensor, smoothing: float, prior: Tensor | None, kind: Callable[..., Sweep]
) -> tuple[Tensor, ...]:
    """The loss and then its parts, summed over the real targets. `prior` is None or comes from `as_prior`."""
    if prior is not None and prior.ndim != 1:
        raise InputError("The fused loss takes one prior for all classes. For a matrix, use smoothed_cross_entropy.")
    hidden, labels = real_rows(hidden, labels, len(head.weight))
    prior = prior_like(prior, len(head.weight), hidden.new_empty(0, dtype=product_dtype(hidden, head.weight)))
    trainable = (hidden, head.weight, head.bias, head.offset)
    loss, parts = _FusedLoss.apply(*trainable, head, labels, smoothing, prior, torch.is_grad_enabled(), kind)
    return loss, *parts


def fused_loss_sums(
    hidden: Tensor, head: LinearHead, labels: Tensor, smoothing: float, prior: Tensor | None
) -> LossSums:
    return LossSums(*swept_sums(hidden, head, labels, smoothing, prior, Sweep))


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
