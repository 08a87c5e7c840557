"""A linear output layer and the fused loss over it, a tile at a time in plain PyTorch, so the full logits never exist.

`linear.py` has the derivation.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_calib.losses.smoothing import RULED_OUT, exp_without_underflow, ruled_out

# Below this many multiplications, setting up oneDNN costs more than it saves.
_SMALLEST_ONEDNN_PRODUCT = 1 << 24
_SMALLEST_BUDGET_BYTES = 128 << 20
# The rest of the budget is for the temporaries of one block.
_TILE_SHARE_OF_BUDGET = 0.5
_MOST_ROWS = 1024
_CPU_BLOCK_CLASSES = 2048
_ACCELERATOR_BLOCKS = 8


@cache
def _onednn_is_faster() -> bool:
    # MKL, the default on x86, leaves AMD's AVX-512 unused. A fixed rule keeps runs repeatable; timing would not.
    vendor = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    is_held_back = "AMD" in vendor and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_held_back and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def prefers_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        rows.device.type == "cpu"
        and rows.dtype == weight.dtype == torch.float32
        and rows.numel() * len(weight) >= _SMALLEST_ONEDNN_PRODUCT
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_is_faster()
    )


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`."""
    needs_graph = torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad)
    if prefers_onednn(rows, weight) and not needs_graph and (weight.is_contiguous() or weight.T.is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return rows @ weight.T


def add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool = False) -> None:
    """`total += left @ right`, where `total` may have the wider type. The first one writes over whatever it holds."""
    if total.dtype == left.dtype and not (left.is_contiguous() and prefers_onednn(left, right.T)):
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif is_first:
        total.copy_(project(left, right.T))
    else:
        total += project(left, right.T)


class LinearHead(NamedTuple):
    """`logits = cap·tanh(scale·(hidden @ weight.T + bias)/cap) + offset`, with no tanh where `cap` is None."""

    weight: Tensor
    bias: Tensor | None = None
    offset: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


def product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The type in which `nn.Linear` would multiply here: autocast's, where it is on."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def runs_of(size: int, count: int) -> list[slice]:
    return [slice(at, min(at + size, count)) for at in range(0, count, size)]


class TiledHead:
    """Cuts the logits into tiles of rows, and each tile into blocks of classes that fit the processor's cache."""

    def __init__(self, head: LinearHead, dtype: torch.dtype) -> None:
        self.weight, self.scale, self.cap = head.weight.detach(), head.scale, head.cap
        self.dtype = dtype
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.num_classes = len(head.weight)
        self.bias, self.offset = self._finite(head.bias), self._finite(head.offset)
        budget = max(_SMALLEST_BUDGET_BYTES, self.weight.numel() * self.weight.element_size())
        self.tile_bytes = int(_TILE_SHARE_OF_BUDGET * budget)
        on_cpu = head.weight.device.type == "cpu"
        width = _CPU_BLOCK_CLASSES if on_cpu else math.ceil(self.num_classes / _ACCELERATOR_BLOCKS / 128) * 128
        self.blocks = runs_of(width, self.num_classes)

    def _finite(self, shift: Tensor | None) -> Tensor | None:
        # A finite stand-in for -inf has the same softmax, and gives 0 rather than NaN when multiplied by 0.
        if shift is None:
            return None
        shift = shift.detach().to(self.weight.device)
        return shift.to(self.sum_dtype).masked_fill(ruled_out(shift), RULED_OUT)

    def possible_prior(self, prior: Tensor) -> Tensor:
        """The prior, spread over the classes that the head leaves possible."""
        for shift in (self.offset, self.bias if self.cap is None else None):
            if shift is not None:
                prior = prior.masked_fill(ruled_out(shift), 0)
        return prior / prior.sum().clamp_min(1e-30)

    def tile_rows(self, num_rows: int, copies: int = 1) -> int:
        """For tiles of equal size, such that `copies` of their logits stay within the memory budget."""
        row_bytes = copies * self.num_classes * self.sum_dtype.itemsize
        most = max(1, self.tile_bytes // row_bytes)
        if self.weight.device.type == "cpu":
            most = min(most, _MOST_ROWS)
        return max(1, math.ceil(num_rows / max(1, math.ceil(num_rows / most))))

    def block_weight(self, block: slice) -> Tensor:
        return self.weight[block].to(self.dtype)

    def block_logits(self, rows: Tensor, block: slice, slope: Tensor | None = None) -> Tensor:
        """The logits of one block. Under a cap, `slope` receives the derivative of the tanh."""
        logits = project(rows, self.block_weight(block)).to(self.sum_dtype)
        if self.bias is not None:
            logits += self.bias[block]
        if self.cap is not None:
            logits.mul_(self.scale / self.cap).tanh_()
            if slope is not None:
                torch.addcmul(logits.new_ones(()), logits, logits, value=-1, out=slope)
            logits *= self.cap
        elif self.scale != 1:
            logits *= self.scale
        if self.offset is not None:
            logits += self.offset[block]
        return logits


def logit_tiles(
    hidden: Tensor, labels: Tensor, head: LinearHead, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and labels for runs of rows, without gradients. Each tile overwrites the one before."""
    tiled = TiledHead(head, dtype)
    tiles = runs_of(tiled.tile_rows(len(hidden)), len(hidden)) or [slice(0, 0)]
    buffer = hidden.new_empty((tiles[0].stop, tiled.num_classes), dtype=tiled.sum_dtype)
    for tile in tiles:
        rows = hidden[tile].detach().to(tiled.dtype)
        for block in tiled.blocks:
            buffer[: len(rows), block] = tiled.block_logits(rows, block)
        yield buffer[: len(rows)], labels[tile]


class Sweep:
    """One pass over all tiles. Nothing in it reads a value back to the host.

    `smoothing` is a tensor in a step that is replayed. Such a step has a fixed number of rows, and those among them
    that have a negative label get no loss and no gradient.

    The subclasses also take an `rdrop_weight`. Rows `2i` and `2i + 1` are then one target in the two dropout passes.
    """

    def __init__(
        self,
        hidden: Tensor,
        head: TiledHead,
        smoothing: float | Tensor,
        prior: Tensor,
        wanted: list[bool],
        rdrop_weight: float = 0.0,
    ) -> None:
        self.hidden, self.head, self.smoothing = hidden.detach(), head, smoothing
        self.rdrop_weight, self.passes = rdrop_weight, 2 if rdrop_weight else 1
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

    def tile_rows(self, num_rows: int) -> int:
        return self.head.tile_rows(num_rows, self.copies)

    def tiles(self) -> list[slice]:
        """A second pass makes more tiles, and no larger ones. No pair is parted."""
        size = self.tile_rows(len(self.hidden) // self.passes)
        return runs_of(size + -size % self.passes, len(self.hidden))

    def run(self, labels: Tensor, gradient_scale: Tensor | None = None) -> Tensor:
        """The sum of the loss, and then those of its parts."""
        tiles = self.tiles() or [slice(0, 0)]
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
