"""The forward and backward pass of training, replayed from one graph for each shape of batch."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.data.models import in_its_precision
from hf_calib.errors import TrainingError
from hf_calib.modeling import ranks
from hf_calib.modeling.trials import shadowed
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.graphs.capture import GraphPool, Snapshot, as_if_capturing, hook_in, on_capture_stream, reason_of
from hf_calib.trainer.graphs.padding import Padding
from hf_calib.trainer.objectives.tokens import Step, TokenObjective
from hf_calib.types import Batch, MutableBatch
from hf_calib.vision.augmentation import finished

logger = logging.getLogger(__name__)

_ALIGNMENT = 64  # Fused kernels are slower on tensors that start elsewhere.
_GRADIENT = attrgetter("grad")
_MOST_GRAPHS, _MOST_CHANGES_IN_A_ROW, _MOST_TERMS = 64, 8, 16
# Each pass that the host is ahead holds a batch in pinned memory. The GPU never runs dry for this limit.
_MOST_PASSES_AHEAD = 8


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
        ranks.all_reduce(self.buffer)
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
        self._settings: list[MutableBatch] = []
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


def _baked_in(group: MutableBatch) -> MutableBatch:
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


@dataclass
class _Slot:
    """A shape's inputs, at the addresses that its graph reads."""

    inputs: dict[str, Tensor]
    graph: torch.cuda.CUDAGraph | None = None


class Replay:
    """A shape runs eagerly the first time, and is captured the second. Either way it runs the same kernels.

    Whatever changes from step to step is a tensor on the device. The gradients add up in `gradients`.

    Attributes:
        padding: None where every batch keeps its own shape.
        most_values: A batch with more is never captured, since its graph would hold too much memory for good.
        obstacle: Why training should go on without graphs from the next update, or empty.
    """

    gradients: FlatGradients

    def __init__(
        self,
        model: nn.Module,
        objective: TokenObjective,
        args: CalibArguments,
        padding: Padding | None,
        columns: set[str],
    ) -> None:
        self.model, self._objective, self._args, self.padding = model, objective, args, padding
        self.most_values, self.obstacle = math.inf, ""
        self._columns = columns
        self._settings = torch.zeros(3, dtype=torch.float32, device=args.device)
        self._sums = torch.zeros(_MOST_TERMS, dtype=torch.float32, device=args.device)
        self._term_names: list[str] = []
        self._slots: dict[tuple[Any, ...], _Slot] = {}
        self._pool = GraphPool(args.device)
        self._snapshot: Snapshot | None = None
        self._trained = self._trained_weights()
        self._changes_in_a_row = 0
        self._running: deque[torch.cuda.Event] = deque()

    def adopt_gradients(self) -> None:
        """After a pass. A weight that got no gradient gets none later, so the optimiser leaves it alone."""
        self.gradients = FlatGradients([weight for weight in self.model.parameters() if weight.grad is not None])

    def inspect(self, batches: Sequence[Any]) -> None:
        """Other inputs might reach other weights."""
        if not all(holds_only_tensors(batch) and batch.keys() == self._columns for batch in batches):
            self.obstacle = "the batches differ in their columns"

    def follow_the_model(self) -> None:
        """Drop the graphs if it has changed since they were captured."""
        if self._snapshot is not None and self._snapshot.still_holds():
            return
        self.model.train()  # An evaluation leaves it in the other mode.
        if self._snapshot is not None and self._snapshot.still_holds():
            return
        self.drop_graphs()
        self._snapshot = Snapshot(self.model, self._args)
        self._changes_in_a_row += 1
        if self._trained_weights() != self._trained:
            self.obstacle = "other weights are trained now"
        elif self._changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
            self.obstacle = "the model's settings change at every step"
        self.obstacle = self.obstacle or hook_in(self.model)

    def _trained_weights(self) -> list[int]:
        return [id(weight) for weight in self.model.parameters() if weight.requires_grad]

    def drop_graphs(self) -> None:
        while self._running:
            self._running.popleft().synchronize()
        self._slots, self._pool = {}, GraphPool(self._args.device)

    def __call__(self, batch: Batch, step: Step, scale: float) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the summed loss. Returns that loss, and its terms under the same scale."""
        self.gradients.attach()
        if step.targets == 0:  # A filler, whose only use is to keep DDP's hooks in step.
            return dict.fromkeys(self._term_names, self._sums.new_zeros(()))
        batch = self.complete(batch, step)
        shape = tuple((name, values.shape, values.dtype) for name, values in batch.items())
        slot = self._slots.get(shape)
        if slot is None:
            slot = _Slot(self.new_inputs(batch))
            has_room = len(self._slots) < _MOST_GRAPHS and values_in(batch) <= self.most_values
            if has_room:
                self._slots[shape] = slot
        elif slot.graph is None and not self.obstacle:
            try:
                slot.graph = self.capture(slot.inputs)
            except Exception as error:
                self.obstacle = reason_of(error)
        self.load(slot.inputs, batch, step, scale)
        if slot.graph is None:
            self.run_eagerly(slot.inputs)
            self._check_every_gradient_is_held()
        else:
            slot.graph.replay()
            self._changes_in_a_row = 0
        self._limit_the_lead()
        return self.terms()

    def complete(self, batch: Batch, step: Step) -> Batch:
        """All that a pass reads: the padded batch, and the step's random numbers."""
        batch = batch if self.padding is None else self.padding(batch)
        return {**batch, **self._objective.draws(batch, step)}

    def new_inputs(self, batch: Batch) -> dict[str, Tensor]:
        device = self._args.device
        return {name: torch.empty(values.shape, dtype=values.dtype, device=device) for name, values in batch.items()}

    def load(self, inputs: Mapping[str, Tensor], batch: Batch, step: Step, scale: float) -> None:
        _send(torch.tensor([step.smoothing, step.mean_weight, scale], dtype=torch.float32), self._settings)
        for name, values in batch.items():
            _send(values, inputs[name])

    def run_eagerly(self, inputs: Batch) -> None:
        with on_capture_stream(self._args.device):
            self._forward_and_backward(inputs)

    def capture(self, inputs: Batch) -> torch.cuda.CUDAGraph:
        return self._pool.capture(lambda: self._forward_and_backward(inputs))

    def terms(self) -> dict[str, Tensor]:
        """Of the latest pass."""
        return dict(zip(self._term_names, self._sums[: len(self._term_names)].clone(), strict=True))

    def _forward_and_backward(self, inputs: Batch) -> None:
        inputs = in_its_precision(self.model, finished(dict(inputs)))
        smoothing, mean_weight, scale = self._settings
        step = Step(smoothing, mean_weight=mean_weight, targets=self._objective.targets(inputs).numel())
        with as_if_capturing():
            terms, _ = self._objective.terms(self.model, inputs, step)
            # The ranks' gradients are summed afterwards, where DDP would take their mean.
            (terms.loss * scale / self._args.world_size).backward()
        sums = torch.stack([term.detach().float() for term in (terms.loss, *terms.parts.values())])
        self._sums[: len(sums)].copy_(sums * scale)
        self._term_names = ["loss", *terms.parts]

    def _check_every_gradient_is_held(self) -> None:
        if sum(weight.grad is not None for weight in self.model.parameters()) > len(self.gradients.weights):
            raise TrainingError(
                "The model now uses weights that its first batch did not, which a replayed step cannot train. Set "
                "cuda_graphs to false, and resume from the last checkpoint."
            )

    def _limit_the_lead(self) -> None:
        self._running.append(torch.cuda.current_stream(self._args.device).record_event())
        if len(self._running) > _MOST_PASSES_AHEAD:
            self._running.popleft().synchronize()


def holds_only_tensors(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and all(isinstance(values, Tensor) for values in batch.values())


def values_in(batch: Batch) -> int:
    return sum(values.numel() for values in batch.values())


def _send(values: Tensor, place: Tensor) -> None:
    """Only from pinned memory does a copy leave the host free."""
    place.copy_(values.pin_memory() if values.is_cpu else values, non_blocking=True)
