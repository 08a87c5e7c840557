"""The fused loss in plain PyTorch, for any device. `linear.py` has the derivation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_calib.losses.head import TiledHead
from hf_calib.losses.products import add_product
from hf_calib.losses.smoothing import exp_without_underflow


class Sweep:
    """One pass over all tiles. Nothing in it reads a value back to the host.

    `smoothing` is a tensor in a step that is replayed. Such a step has a fixed number of rows, and those among them
    that have a negative label get no loss and no gradient.
    """

    def __init__(
        self, hidden: Tensor, head: TiledHead, smoothing: float | Tensor, prior: Tensor, wanted: list[bool]
    ) -> None:
        self.hidden, self.head, self.smoothing = hidden.detach(), head, smoothing
        self.prior = head.possible_prior(prior)
        self.wants_gradients, self.always_stores = any(wanted), False
        self.copies = 1 if head.cap is None else 2
        # The first tile writes the weight's gradient, which saves a pass over the largest tensor.
        new_weight = prior.new_empty if len(hidden) else prior.new_zeros
        makers = (
            partial(prior.new_zeros, hidden.shape),
            partial(new_weight, (self.weight_gradient_rows, head.weight.shape[1]), dtype=self.weight_gradient_dtype()),
            *[partial(prior.new_zeros, head.num_classes)] * 2,
        )
        self.gradients = [make() if want else None for make, want in zip(makers, wanted, strict=True)]

    @property
    def weight_gradient_rows(self) -> int:
        return self.head.num_classes

    def weight_gradient_dtype(self) -> torch.dtype:
        return self.prior.dtype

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
        blocks, is_replayed = self.head.blocks, isinstance(self.smoothing, Tensor)
        peaks, totals = self.prior.new_empty(2, len(blocks), len(rows))
        at_label, under_prior = self.prior.new_zeros(2, len(rows))
        for number, block in enumerate(blocks):
            stored, *slope = self.stored(buffer, rows, block) if self.wants_gradients else (None,)
            logits = self.head.block_logits(rows, block, *slope)
            columns, inside = locate(labels, block)
            at_label += torch.where(inside, logits.gather(1, columns), 0)[:, 0]
            if is_replayed or self.smoothing:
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
            if is_replayed:
                error.masked_fill_(labels[:, None] < 0, 0)
            self.backpropagate(error, slope, tile, rows, block, gradient_scale)
        # Subtracting from the peak first keeps the digits of a small loss under large logits.
        nll, toward_prior = (peak - at_label) + total.log(), (peak - under_prior) + total.log()
        losses = torch.stack([(1 - self.smoothing) * nll + self.smoothing * toward_prior, nll])
        return losses.masked_fill_(labels < 0, 0)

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
            add_product(of_weight[block], error.T, rows, is_first=tile.start == 0)


def locate(labels: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """A valid column in the block for every row, and whether it is the row's label."""
    columns = labels.clamp(block.start, block.stop - 1)
    return (columns - block.start)[:, None], (columns == labels)[:, None]
