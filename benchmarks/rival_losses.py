"""The output layer and the loss, forward and backward, as each library does it. Only torch is required."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

import torch
import torch.nn.functional as F
from measuring import DEVICE
from torch import Tensor

from hf_calib.losses.linear import linear_smoothed_cross_entropy

SMOOTHING = 0.1
# Tokens, width, vocabulary, share of padding, type.
GPU_SHAPE = (8192, 2304, 256_000, 0.0, torch.bfloat16)
OURS, STOCK, BARE = "hf_calib, uniform", "stock smoother", "three bare products, real targets"
PADDED = "three bare products, padded to 128 words"
COMPILED, CUT = "F.cross_entropy, compiled, real targets", "Cut Cross-Entropy (no smoothing)"
LIGER = {"Liger": None, "Liger, summing in float32": torch.float32}


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, label_smoothing=SMOOTHING)


def contenders(
    tokens: int, width: int, classes: int, padding: float, dtype: torch.dtype, has_master_weight: bool = False
) -> dict[str, Callable]:
    """Those that are installed, and run on this device. A master weight is float32, and runs under autocast."""
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
    padded = torch.randn(-(-classes // 128) * 128, width, device=DEVICE, dtype=dtype) / width**0.5
    weight = padded[:classes].to(torch.float32 if has_master_weight else dtype, copy=True).requires_grad_()
    real = torch.randperm(tokens, device=DEVICE) >= padding * tokens
    labels = torch.randint(classes, (tokens,), device=DEVICE).masked_fill(~real, -100)
    unigram, compiled = 1 / torch.arange(1, classes + 1), torch.compile(plain_loss, dynamic=False)
    ours = partial(linear_smoothed_cross_entropy, hidden, weight, labels, smoothing=SMOOTHING)
    losses = {
        OURS: ours,
        "hf_calib, unigram": partial(ours, prior=unigram),
        "F.cross_entropy": lambda: plain_loss(hidden, weight, labels),
        COMPILED: lambda: compiled(hidden[real], weight, labels[real]),
    }
    with suppress(ImportError):
        from transformers.trainer_pt_utils import LabelSmoother

        losses[STOCK] = lambda: LabelSmoother(SMOOTHING)({"logits": F.linear(hidden, weight)}, labels)
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy (no smoothing)"] = partial(
            F.linear_cross_entropy, hidden, weight, labels, options=options
        )
    if DEVICE == "cuda":
        with suppress(ImportError):
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            for name, sums in LIGER.items():
                liger = LigerFusedLinearCrossEntropyLoss(label_smoothing=SMOOTHING, accum_dtype=sums)
                losses[name] = partial(liger, weight, hidden, labels)
        with suppress(ImportError):
            from cut_cross_entropy import linear_cross_entropy

            if dtype != torch.float32:
                losses[CUT] = partial(linear_cross_entropy, hidden, weight, labels)

    @torch.no_grad()
    def bare_products(weight: Tensor) -> object:
        rows = hidden[real] if padding else hidden
        logits = rows @ weight.T
        return logits @ weight, logits.T @ rows

    def forward_and_backward(loss: Callable[[], Tensor]) -> object:
        with torch.autocast(DEVICE, dtype) if has_master_weight else nullcontext():
            value = loss()
        return torch.autograd.grad(value, [hidden, weight])

    runs = {name: partial(forward_and_backward, loss) for name, loss in losses.items()}
    return runs | {BARE: partial(bare_products, padded[:classes]), PADDED: partial(bare_products, padded)}
