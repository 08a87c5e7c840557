"""Launches and memory traffic of the head and the loss on an accelerator, counted on tensors that hold no values.

An operation counts as one launch, which reads each input and writes each output once. That leaves out caches, the
rereading inside a matrix product, and operations that take several launches.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.trainer_pt_utils import LabelSmoother

from hf_calib.losses.accelerated import KernelSweep
from hf_calib.losses.head import LinearHead, Sweep
from hf_calib.losses.linear import swept_sums
from hf_calib.reporting.tables import text_table


def tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def stored_bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # An expanded tensor stores less than it shows.


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.moved = self.held = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
        if operation.is_view or name == "_unsafe_view":
            return result
        if not operation._schema.is_mutable:
            for tensor in tensors_in(result):
                self._hold(size := tensor.untyped_storage().nbytes())
                weakref.finalize(tensor.untyped_storage(), self._hold, -size)
        if "empty" not in name:
            outputs = tensors_in(result)
            inputs = [] if name.startswith("new_") or name.endswith("_like") else tensors_in(args)
            if name in ("gather", "nll_loss_forward", "nll_loss_backward"):  # They read one value of each row.
                inputs = [tensor for tensor in inputs if tensor.ndim < 2]
            if (kwargs or {}).get("beta") == 0:  # The total is written, and not read.
                inputs = inputs[1:]
            self.add_launch(sum(map(stored_bytes, inputs + outputs)))
        return result

    def add_launch(self, moved: int) -> None:
        self.launches, self.moved = self.launches + 1, self.moved + moved

    def _hold(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def counted(run: Callable[[], object]) -> Counter:
    counter = Counter()

    def kernel(sweep: KernelSweep, products: Tensor, *_: Any) -> None:
        counter.add_launch(3 * products.nbytes + sweep.prior.nbytes)  # Two walks read the tile, and one writes it.

    # Autocast does not know the meta device, and is off here anyway.
    with (
        patch.object(KernelSweep, "launch", kernel),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        patch("torch.is_autocast_enabled", lambda *_: False),
        counter,
    ):
        run()
    return counter


def counts_table(tokens: int, width: int, classes: int, dtype: torch.dtype, smoothing: float) -> str:
    hidden = torch.empty(tokens, width, dtype=dtype, device="meta", requires_grad=True)
    weight = torch.empty(classes, width, dtype=dtype, device="meta", requires_grad=True)
    labels = torch.empty(tokens, dtype=torch.long, device="meta")

    def ours(kind: type[Sweep], head: Tensor = weight) -> Tensor:
        return swept_sums(hidden, LinearHead(head), labels, smoothing, None, kind, tokens)[0] / tokens

    @torch.no_grad()
    def bare_products() -> object:
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    losses = {
        "hf_calib, with the kernel": partial(ours, KernelSweep),
        "hf_calib, plain PyTorch": partial(ours, Sweep),
        "stock smoother": lambda: LabelSmoother(smoothing)({"logits": F.linear(hidden, weight)}, labels),
    }
    runs = {name: lambda loss=loss: torch.autograd.grad(loss(), [hidden, weight]) for name, loss in losses.items()}
    runs["hf_calib, with the kernel, frozen head"] = lambda: torch.autograd.grad(
        ours(KernelSweep, weight.detach()), hidden
    )
    counters = {name: counted(run) for name, run in (runs | {"three bare products": bare_products}).items()}
    rows = [
        [name, f"{each.launches:,}", f"{each.moved / 1e9:.0f}", f"{each.peak / 1e9:.1f}"]
        for name, each in counters.items()
    ]
    return text_table([["", "launches", "GB moved", "peak extra GB"], *rows])
