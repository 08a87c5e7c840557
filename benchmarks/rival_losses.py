"""The output layer and the loss, forward and backward, as each library does it. Only torch is required."""

from collections.abc import Callable
from contextlib import suppress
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
COMPILED, CUT = "F.cross_entropy, compiled, real targets", "Cut Cross-Entropy (no smoothing)"
LIGER = {"Liger": None, "Liger, summing in float32": torch.float32}


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, label_smoothing=SMOOTHING)


def contenders(tokens: int, width: int, classes: int, padding: float, dtype: torch.dtype) -> dict[str, Callable]:
    """Those that are installed, and run on this device."""
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
    weight = (torch.randn(classes, width, device=DEVICE, dtype=dtype) / width**0.5).requires_grad_()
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
    def bare_products() -> object:
        rows = hidden[real]
        logits = rows @ weight.T
        return logits @ weight, logits.T @ rows

    runs = {name: lambda loss=loss: torch.autograd.grad(loss(), [hidden, weight]) for name, loss in losses.items()}
    return runs | {BARE: bare_products}
