"""The fused loss and evaluation's scores on a GPU: for each tile, the matrix products and one kernel between them."""

import logging
import math
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from hf_calib.losses.head import LinearHead, TiledHead
from hf_calib.losses.sweep import Sweep

logger = logging.getLogger(__name__)

KERNEL_DEVICES = ("cuda",)
# Tensor cores want rows that start on such a boundary, and as many rows as fill their tiles.
_ALIGNMENT = 128
_MOST_ROUNDINGS = 4
_LARGEST_BLOCK, _VALUES_PER_WARP = 8192, 512


class RowFigures(NamedTuple):
    """One value for each row. After a pass for gradients, only the first two are filled."""

    loss: Tensor
    nll: Tensor
    confidence: Tensor
    brier: Tensor
    entropy: Tensor
    predicted: Tensor


def launch_settings(num_classes: int) -> dict[str, int]:
    block = min(_LARGEST_BLOCK, max(_VALUES_PER_WARP, 1 << (num_classes - 1).bit_length()))
    return {"BLOCK": block, "num_warps": block // _VALUES_PER_WARP}


class KernelSweep(Sweep):
    """A tile spans all classes, in the products' own type. The kernel turns it into its gradient where it lies."""

    def run(self, labels: Tensor, gradient_scale: Tensor | None = None) -> Tensor:
        figures = self.row_figures(labels, gradient_scale)
        return torch.stack([figures.loss.sum(), figures.nll.sum()])

    def row_figures(self, labels: Tensor, gradient_scale: Tensor | None = None) -> RowFigures:
        head, labels = self.head, labels.contiguous()
        figures, predicted = self.prior.new_empty(5, len(labels)), torch.empty_like(labels)
        factor = self.prior.new_ones(()) if gradient_scale is None else gradient_scale.float()
        with torch.autocast(self.hidden.device.type, enabled=False):
            hidden, weight = self.hidden.to(head.dtype), head.weight.to(head.dtype)
            for tile, products in self._tiles(len(labels)):
                torch.mm(hidden[tile], weight.T, out=products)
                self.launch(products, labels[tile], factor, figures[:, tile], predicted[tile])
                self._backpropagate(products, tile, hidden[tile], weight)
        return RowFigures(*figures, predicted)  # type: ignore[call-arg]

    @property
    def _width(self) -> int:
        return math.ceil(self.head.num_classes / _ALIGNMENT) * _ALIGNMENT

    def _tile_rows(self) -> int:
        """A tile takes as much memory as the weight does. Few tiles matter: each rewrites the weight's gradient."""
        head, rows = self.head, len(self.hidden)
        most = max(1, head.kernel_tile_bytes // (self._width * head.dtype.itemsize))
        most = most - most % _ALIGNMENT or most
        even = math.ceil(rows / max(1, math.ceil(rows / most)))
        return max(1, min(most, rows, math.ceil(even / _ALIGNMENT) * _ALIGNMENT))

    def weight_gradient_dtype(self) -> torch.dtype:
        """A product sums in float32 within itself. So over few tiles, a bfloat16 total is rounded only a few times."""
        is_bfloat16 = self.head.weight.dtype == self.head.dtype == torch.bfloat16
        has_few_tiles = len(self.hidden) <= _MOST_ROUNDINGS * self._tile_rows()
        return torch.bfloat16 if is_bfloat16 and has_few_tiles else super().weight_gradient_dtype()

    def _tiles(self, num_rows: int) -> Iterator[tuple[slice, Tensor]]:
        """Each tile's rows, and its place in one buffer."""
        size = self._tile_rows()
        buffer = self.hidden.new_empty((size, self._width), dtype=self.head.dtype)
        for start in range(0, num_rows, size):
            rows = min(size, num_rows - start)
            yield slice(start, start + rows), buffer[:rows, : self.head.num_classes]

    def launch(self, products: Tensor, labels: Tensor, factor: Tensor, figures: Tensor, predicted: Tensor) -> None:
        from hf_calib.losses.kernel import row_kernel

        head = self.head
        shifts = head.bias is not None or head.offset is not None
        absent = torch.zeros_like(self.prior) if shifts else self.prior
        bias, offset = (absent if shift is None else shift for shift in (head.bias, head.offset))
        # Triton launches on the current device, which under a device map need not be the head's.
        with torch.cuda.device_of(products):
            row_kernel[(len(labels),)](
                products=products,
                row_stride=products.stride(0),
                num_classes=head.num_classes,
                labels=labels,
                prior=self.prior,
                bias=bias,
                offset=offset,
                gradient_scale=factor,
                figures=figures,
                figure_stride=figures.stride(0),
                predicted=predicted,
                smoothing=float(self.smoothing),
                scale=float(head.scale),
                cap=float(head.cap or 1),
                SHIFTS=shifts,
                CAPS=head.cap is not None,
                GRADIENT=self.wants_gradients,
                **launch_settings(head.num_classes),
            )

    def _backpropagate(self, error: Tensor, tile: slice, rows: Tensor, weight: Tensor) -> None:
        of_hidden, of_weight, of_bias, of_offset = self.gradients
        if of_hidden is not None:
            _add_product(of_hidden[tile], error, weight, is_first=True)
        if of_weight is not None:
            _add_product(of_weight, error.T, rows, is_first=tile.start == 0)
        if of_bias is not None or of_offset is not None:
            by_class = error.sum(0, dtype=torch.float32)
            if of_bias is not None:
                of_bias += by_class
            if of_offset is not None:
                of_offset.add_(by_class, alpha=1 / self.head.scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Inside the product: a `+=` afterwards would write and read the whole gradient once more for each tile."""
    beta = 0 if is_first else 1
    if left.dtype == total.dtype or total.device.type == "cpu":  # PyTorch has `out_dtype` only for accelerators.
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


def can_use_kernel(head: LinearHead, dtype: torch.dtype) -> bool:
    """`dtype` is that of the products."""
    if head.weight.device.type not in KERNEL_DEVICES or dtype == torch.float64:
        return False
    if head.cap is not None and head.offset is not None and head.offset.requires_grad and torch.is_grad_enabled():
        return False  # Its gradient is that before the cap's slope, which the tile no longer holds.
    shifts = head.bias is not None or head.offset is not None
    return kernel_agrees(head.weight.device, dtype, len(head.weight), shifts, head.cap is not None)


@cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, num_classes: int, shifts: bool, caps: bool) -> bool:
    """Try this very variant on a small made-up batch, beside the PyTorch path."""
    if find_spec("triton") is None:
        logger.info("Triton is not installed, so the fused loss runs in plain PyTorch. `pip install triton` is faster.")
        return False
    try:
        fault = _first_difference(device, dtype, num_classes, shifts, caps)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compiling can fail in many ways: an old device, an old driver, no C compiler.
        fault = f"{error!r:.300}"
    if fault:
        logger.warning(
            f"The Triton kernel failed its check on {device} in {dtype}: {fault}. The fused loss runs in plain PyTorch "
            "instead, which gives the right values more slowly."
        )
    return not fault


@torch.no_grad()
def _first_difference(device: torch.device, dtype: torch.dtype, num_classes: int, shifts: bool, caps: bool) -> str:
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    hidden, weight, prior = drawn(4, 16).to(dtype), drawn(num_classes, 16).to(dtype), drawn(num_classes).softmax(0)
    bias, offset = (drawn(num_classes), drawn(num_classes)) if shifts else (None, None)
    head = TiledHead(LinearHead(weight, bias, offset, 0.7, 9.0 if caps else None), dtype)
    labels = torch.tensor([0, num_classes - 1, num_classes // 2, num_classes // 3], device=device)
    wanted = [True, True, shifts, False]
    plain, kernel = (kind(hidden, head, 0.1, prior, wanted) for kind in (Sweep, KernelSweep))
    pairs = {"the loss": (plain.run(labels), kernel.run(labels))}
    for name, *pair in zip(("input", "weight", "bias"), plain.gradients, kernel.gradients, strict=False):
        pairs[f"the gradient of the {name}"] = pair  # type: ignore[assignment]

    scored = KernelSweep(hidden, head, 0.1, prior, [False] * 4).row_figures(labels)
    with torch.autocast(device.type, enabled=False):
        probs = head.block_logits(hidden, slice(0, num_classes)).softmax(1)
    at_label = probs.gather(1, labels[:, None])[:, 0]
    pairs |= {
        "the NLL": (-at_label.log(), scored.nll),
        "the confidence": (probs.amax(1), scored.confidence),
        "the prediction": (probs.amax(1), probs.gather(1, scored.predicted.clamp(0, num_classes - 1)[:, None])[:, 0]),
        "the Brier score": (probs.square().sum(1) - 2 * at_label + 1, scored.brier),
        "the entropy": (torch.special.entr(probs).sum(1), scored.entropy),
    }
    # Products of other shapes may round otherwise, and float32 may be multiplied as TF32.
    tolerance = 0.05 if dtype.itemsize < 4 else 0.005
    for name, (expected, found) in pairs.items():
        if expected is not None and not (expected - found.to(expected.dtype)).norm() <= tolerance * expected.norm():
            return f"{name} differs"
    return ""
