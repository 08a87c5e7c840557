"""The end of an update without a walk over the parameters: sharing, clipping and zeroing gradients, and the step."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.modeling.trials import shadowed
from hf_calib.run import ranks
from hf_calib.trainer.graphs.capture import GraphPool, reason_of

logger = logging.getLogger(__name__)

_ALIGNMENT = 64  # Fused kernels are slower on tensors that start elsewhere.
_GRADIENT = attrgetter("grad")


class FlatGradients:
    """The gradients of `weights` as parts of one buffer, whose address the graphs hold."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        sizes = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in weights]
        self.weights, self.buffer = weights, weights[0].new_zeros(sum(sizes))
        self._parts = [
            part.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
            for weight, part in zip(weights, self.buffer.split(sizes), strict=True)
        ]

    def attach(self) -> None:
        """An ordinary `zero_grad` takes the gradients away, and they then start from zero."""
        if not all(map(is_, map(_GRADIENT, self.weights), self._parts)):
            self.buffer.zero_()
            for weight, part in zip(self.weights, self._parts, strict=True):
                weight.grad = part

    def detach(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def share_and_clip(self, max_norm: float) -> Tensor:
        """Sum over the ranks, and clip as `clip_grad_norm_` does. Returns the norm before clipping."""
        ranks.summed(self.buffer)
        # In two stages, which keeps the rounding of one long sum out of it.
        norm = torch.linalg.vector_norm(torch.linalg.vector_norm(self.buffer.view(-1, _ALIGNMENT), dim=1))
        if max_norm > 0:
            self.buffer.mul_((max_norm / (norm + 1e-6)).clamp_max(1))
        return norm

    def zero_in_place_of(self, model: nn.Module) -> None:
        """For its next `zero_grad` alone, so that a copy of the model that is made between steps is an ordinary one."""

        def zero_grad(set_to_none: bool = True) -> None:
            del vars(model)["zero_grad"]
            self.buffer.zero_()

        vars(model)["zero_grad"] = zero_grad


class _OptimizerGraph:
    """The step of a fused Adam or AdamW. Its learning rates lie on the device, and its other settings are baked in."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self._eager_step = optimizer, device, optimizer.step
        self._graph: torch.cuda.CUDAGraph | None = None
        self._rates: list[Tensor] = []
        self._state: object = None
        self._settings: list[dict[str, Any]] = []
        self._has_failed = False

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        optimizer = self._optimizer
        settings = [_baked_in(group) for group in optimizer.param_groups]
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        # Loading a state replaces it. The first step is eager too, and makes the state that a graph needs.
        if closure or has_hooks or self._has_failed or optimizer.state is not self._state or settings != self._settings:
            self._graph, self._state, self._settings = None, optimizer.state, settings
            return self._eager_step(closure)
        if self._graph is None:
            try:
                self._graph = self._captured()
            except Exception as error:
                self._has_failed = True
                logger.info(f"The optimiser steps eagerly, since {reason_of(error)}.")
                return self._eager_step()
        for rate, group in zip(self._rates, optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        return self._graph.replay()

    def _captured(self) -> torch.cuda.CUDAGraph:
        """The groups are changed only meanwhile, so schedulers and checkpoints see ordinary ones."""
        groups = self._optimizer.param_groups
        self._rates = [torch.zeros((), dtype=torch.float32, device=self._device) for _ in groups]
        with ExitStack() as stack:
            for group, rate in zip(groups, self._rates, strict=True):
                stack.callback(group.update, lr=group["lr"], capturable=group["capturable"])
                group.update(lr=rate, capturable=True)
            return GraphPool(self._device).capture(self._eager_step)


def _baked_in(group: dict[str, Any]) -> dict[str, Any]:
    """A callback may replace a weight or a gradient. `map` keeps the look at each of them out of Python."""
    places = list(map(Tensor.data_ptr, group["params"])), list(map(id, map(_GRADIENT, group["params"])))
    return group | {"lr": None, "params": places}


@contextmanager
def replaying_steps(optimizer: torch.optim.Optimizer, device: torch.device) -> Iterator[None]:
    """Other optimisers than the default are left as they are."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    with ExitStack() as stack:
        if is_adam and all(group["fused"] for group in optimizer.param_groups):
            graph = _OptimizerGraph(optimizer, device)
            step = wraps(optimizer.step)(lambda closure=None: graph.step(closure))  # A scheduler has marked it.
            stack.enter_context(shadowed(optimizer, step=step))
        yield
