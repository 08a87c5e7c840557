"""A linear output layer, evaluated a tile at a time so that the full logits never exist."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_calib.losses.products import project
from hf_calib.losses.smoothing import RULED_OUT, ruled_out

_SMALLEST_BUDGET_BYTES = 128 << 20
# The rest of the budget is for the temporaries of one block.
_TILE_SHARE_OF_BUDGET = 0.5
_MOST_ROWS = 1024
_CPU_BLOCK_CLASSES = 2048
_ACCELERATOR_BLOCKS = 8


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
        self.blocks = [slice(at, min(at + width, self.num_classes)) for at in range(0, self.num_classes, width)]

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

    def tiles(self, num_rows: int, copies: int = 1) -> list[slice]:
        """Runs of rows of equal size, such that `copies` of their logits stay within the memory budget."""
        row_bytes = copies * self.num_classes * self.sum_dtype.itemsize
        most = max(1, self.tile_bytes // row_bytes)
        if self.weight.device.type == "cpu":
            most = min(most, _MOST_ROWS)
        size = max(1, math.ceil(num_rows / max(1, math.ceil(num_rows / most))))
        return [slice(at, min(at + size, num_rows)) for at in range(0, num_rows, size)]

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
    tiles = tiled.tiles(len(hidden)) or [slice(0, 0)]
    buffer = hidden.new_empty((tiles[0].stop, tiled.num_classes), dtype=tiled.sum_dtype)
    for tile in tiles:
        rows = hidden[tile].detach().to(tiled.dtype)
        for block in tiled.blocks:
            buffer[: len(rows), block] = tiled.block_logits(rows, block)
        yield buffer[: len(rows)], labels[tile]
