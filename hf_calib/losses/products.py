"""Matrix products, through the faster of PyTorch's two exact float32 libraries."""

from functools import cache

import torch
from torch import Tensor

# Below this many multiplications, setting up oneDNN costs more than it saves.
_SMALLEST_ONEDNN_PRODUCT = 1 << 24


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
