"""The fused loss and evaluation's scores on a GPU: for each tile, the matrix products and one kernel between them."""

import logging
import math
from functools import cache, cached_property
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_calib.losses.head import LinearHead, Sweep, TiledHead

logger = logging.getLogger(__name__)

KERNEL_DEVICES = ("cuda",)
# cuBLAS takes slow kernels for a vocabulary that is no multiple of this, even where the strides are.
_ALIGNMENT = 128
_MOST_ROUNDINGS = 4
# On an H100, this block was the fastest, and tiles of 1,024 rows took up to a third longer than these.
_LARGEST_BLOCK, _VALUES_PER_WARP = 2048, 256
_MOST_TILE_ROWS, _USUAL_TILE_BYTES = 4096, 512 << 20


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
        return self._swept(labels, gradient_scale)[0][: 4 if self.rdrop_weight else 2].sum(1)

    def row_figures(self, labels: Tensor) -> RowFigures:
        figures, predicted = self._swept(labels, None)
        return RowFigures(*figures, predicted)  # type: ignore[call-arg]

    def _swept(self, labels: Tensor, gradient_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        labels = labels.contiguous()
        figures, predicted = self.prior.new_empty(5, len(labels)), torch.empty_like(labels)
        factor = self.prior.new_ones(()) if gradient_scale is None else gradient_scale.float()
        with torch.autocast(self.hidden.device.type, enabled=False):
            hidden, weight = self.hidden.to(self.head.dtype), self._padded_weight()
            tiles = self.tiles()
            buffer = hidden.new_empty((tiles[0].stop if tiles else 0, self._width))
            for tile in tiles:
                products = torch.mm(hidden[tile], weight.T, out=buffer[: tile.stop - tile.start])
                self.launch(products, labels[tile], factor, figures[:, tile], predicted[tile])
                self._backpropagate(products, tile, hidden[tile], weight)
        if self.gradients[1] is not None:
            self.gradients[1] = self.gradients[1][: self.head.num_classes]
        return figures, predicted

    @property
    def weight_gradient_rows(self) -> int:
        return self._width

    @property
    def _width(self) -> int:
        return math.ceil(self.head.num_classes / _ALIGNMENT) * _ALIGNMENT

    def _padded_weight(self) -> Tensor:
        """Under autocast the weight is copied anyway, so the padding is free."""
        head = self.head
        if self._width == head.num_classes:
            return head.weight.to(head.dtype)
        padded = head.weight.new_empty((self._width, head.weight.shape[1]), dtype=head.dtype)
        padded[: head.num_classes].copy_(head.weight)
        padded[head.num_classes :].zero_()
        return padded

    @cached_property
    def _shared_arguments(self) -> dict[str, Tensor | None]:
        """What the kernel reads for every tile."""
        vectors = {"prior": self.prior, "bias": self.head.bias, "offset": self.head.offset}
        padding = (0, self._width - self.head.num_classes)
        padded = {name: None if values is None else F.pad(values, padding) for name, values in vectors.items()}
        if isinstance(self.smoothing, Tensor):
            return padded | {"smoothing": self.smoothing}
        return padded | {"smoothing": self.prior.new_full((), self.smoothing)}

    def tile_rows(self, num_rows: int) -> int:
        """Few tiles matter, since each rewrites the weight's gradient. So one may always be as large as the weight."""
        values = max(_USUAL_TILE_BYTES // self.head.dtype.itemsize, self._width * self.head.weight.shape[1])
        most = min(_MOST_TILE_ROWS, values // self._width)
        most = most - most % _ALIGNMENT or most
        even = math.ceil(num_rows / max(1, math.ceil(num_rows / most)))
        return max(1, min(most, num_rows, math.ceil(even / _ALIGNMENT) * _ALIGNMENT))

    def weight_gradient_dtype(self) -> torch.dtype:
        """A product sums in float32 within itself. So over few tiles, a bfloat16 total is rounded only a few times."""
        is_bfloat16 = self.head.weight.dtype == self.head.dtype == torch.bfloat16
        has_few_tiles = len(self.tiles()) <= _MOST_ROUNDINGS
        return torch.bfloat16 if is_bfloat16 and has_few_tiles else super().weight_gradient_dtype()

    def launch(self, products: Tensor, labels: Tensor, factor: Tensor, figures: Tensor, predicted: Tensor) -> None:
        from hf_calib.losses.kernel import pair_kernel, row_kernel

        head, kernel = self.head, pair_kernel if self.rdrop_weight else row_kernel
        own = {"rdrop_weight": float(self.rdrop_weight)} if self.rdrop_weight else {"predicted": predicted}
        # Triton launches on the current device, which under a device map need not be the head's.
        with torch.cuda.device_of(products):
            kernel[(len(labels) // self.passes,)](
                products=products,
                row_stride=products.stride(0),
                width=self._width,
                num_classes=head.num_classes,
                labels=labels,
                gradient_scale=factor,
                figures=figures,
                figure_stride=figures.stride(0),
                scale=float(head.scale),
                cap=None if head.cap is None else float(head.cap),
                GRADIENT=self.wants_gradients,
                **own,
                **self._shared_arguments,
                **launch_settings(head.num_classes),
            )

    def _backpropagate(self, error: Tensor, tile: slice, rows: Tensor, weight: Tensor) -> None:
        of_hidden, of_weight, of_bias, of_offset = self.gradients
        if of_hidden is not None:
            # A plain product, which is the form that an H100 is known to get right at 256,000 words.
            of_hidden[tile].copy_(error @ weight)
        if of_weight is not None:
            _add_product(of_weight, error.T, rows, is_first=tile.start == 0)
        if of_bias is not None or of_offset is not None:
            by_class = error.sum(0, dtype=torch.float32)[: self.head.num_classes]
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


class Variant(NamedTuple):
    """Triton compiles a kernel for each. `dtype` is that of the products."""

    device: torch.device
    dtype: torch.dtype
    num_classes: int
    has_bias: bool
    has_offset: bool
    has_cap: bool
    for_gradients: bool
    is_paired: bool


def can_use_kernel(head: LinearHead, dtype: torch.dtype, is_paired: bool = False) -> bool:
    """`dtype` is that of the products, and `is_paired` says that the rows are of two dropout passes."""
    if head.weight.device.type not in KERNEL_DEVICES or dtype == torch.float64:
        return False
    if head.cap is not None and head.offset is not None and head.offset.requires_grad and torch.is_grad_enabled():
        return False  # Its gradient is that before the cap's slope, which the tile no longer holds.
    variant = Variant(
        head.weight.device,
        dtype,
        len(head.weight),
        has_bias=head.bias is not None,
        has_offset=head.offset is not None,
        has_cap=head.cap is not None,
        for_gradients=torch.is_grad_enabled(),
        is_paired=is_paired,
    )
    return kernel_agrees(variant)


@cache
def kernel_agrees(variant: Variant) -> bool:
    """Try this very variant on a small made-up batch, beside the full logits."""
    if find_spec("triton") is None:
        logger.info("Triton is not installed, so the fused loss runs in plain PyTorch. `pip install triton` is faster.")
        return False
    try:
        fault = _first_difference(variant)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compiling can fail in many ways: an old device, an old driver, no C compiler.
        fault = f"{error!r:.300}"
    if fault:
        logger.warning(
            f"The Triton kernel failed its check on {variant.device} in {variant.dtype}: {fault}. The fused loss runs "
            "in plain PyTorch instead, which gives the right values more slowly."
        )
    return not fault


@torch.no_grad()
def _first_difference(variant: Variant) -> str:
    device, dtype, num_classes = variant[:3]
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    hidden, weight, prior = drawn(4, 16).to(dtype), drawn(num_classes, 16).to(dtype), drawn(num_classes).softmax(0)
    bias = drawn(num_classes) if variant.has_bias else None
    offset = drawn(num_classes) if variant.has_offset else None
    head = TiledHead(LinearHead(weight, bias, offset, 0.7, 9.0 if variant.has_cap else None), dtype)
    labels = torch.tensor([0, num_classes - 1, num_classes // 2, num_classes // 3], device=device)
    labels, rdrop_weight = (labels[[0, 0, 1, 1]], 0.5) if variant.is_paired else (labels, 0.0)
    sweep = KernelSweep(hidden, head, 0.1, prior, [variant.for_gradients] * 3 + [False], rdrop_weight)
    found = sweep.row_figures(labels)

    with torch.autocast(device.type, enabled=False):
        slope = prior.new_ones(len(labels), num_classes)
        log_probs = head.block_logits(hidden, slice(0, num_classes), slope).log_softmax(1)
        probs, one_hot = log_probs.exp(), F.one_hot(labels, num_classes)
        target = 0.9 * one_hot + 0.1 * prior
        other = log_probs[[1, 0, 3, 2]]
        log_ratio, shift = log_probs - other, probs - other.exp()
        pull = probs * (log_ratio - (probs * log_ratio).sum(1, keepdim=True)) + shift
        error = (probs - target + rdrop_weight * pull) * slope * head.scale
        pairs = {
            "the loss": ((rdrop_weight / 2 * shift * log_ratio - target * log_probs).sum(1), found.loss),
            "the NLL": (-(one_hot * log_probs).sum(1), found.nll),
        }
        if variant.for_gradients:
            expected = (error @ weight.float(), error.T @ hidden.float(), error.sum(0))
            for name, right, gradient in zip(("input", "weight", "bias"), expected, sweep.gradients, strict=False):
                assert gradient is not None
                pairs[f"the gradient of the {name}"] = (right, gradient)
        elif not variant.is_paired:
            pairs |= {
                "the confidence": (probs.amax(1), found.confidence),
                "the prediction": (probs.amax(1), probs.gather(1, found.predicted[:, None])[:, 0]),
                "the Brier score": ((probs - one_hot).square().sum(1), found.brier),
                "the entropy": (-(probs * log_probs).sum(1), found.entropy),
            }
    # Products of other shapes may round otherwise, and float32 may be multiplied as TF32.
    tolerance = 0.05 if dtype.itemsize < 4 else 0.005
    for name, (right, values) in pairs.items():
        difference = float((right - values).norm() / right.norm())
        if not difference <= tolerance:
            return f"{name} differs by {difference:.1%}"
    return ""
