"""The forward and backward pass of training, replayed from one graph for each shape of batch."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.errors import TrainingError
from hf_calib.trainer.graphs.capture import GraphPool, as_if_capturing, on_capture_stream, reason_of
from hf_calib.trainer.graphs.obstacles import Snapshot, hook_in
from hf_calib.trainer.graphs.padding import Batch, Padding
from hf_calib.trainer.graphs.update import FlatGradients
from hf_calib.trainer.objectives.tokens import Step, TokenObjective

_MOST_GRAPHS, _MOST_CHANGES_IN_A_ROW, _MOST_TERMS = 64, 8, 16
# Each pass that the host is ahead holds a batch in pinned memory. The GPU never runs dry for this limit.
_MOST_PASSES_AHEAD = 8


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
        self, model: nn.Module, objective: TokenObjective, args: Any, padding: Padding | None, columns: set[str]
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
        batch = self.padded(batch)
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

    def padded(self, batch: Batch) -> Batch:
        return batch if self.padding is None else self.padding(batch)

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


def holds_only_tensors(batch: Any) -> bool:
    return isinstance(batch, Mapping) and all(isinstance(values, Tensor) for values in batch.values())


def values_in(batch: Batch) -> int:
    return sum(values.numel() for values in batch.values())


def _send(values: Tensor, place: Tensor) -> None:
    """Only from pinned memory does a copy leave the host free."""
    place.copy_(values.pin_memory() if values.is_cpu else values, non_blocking=True)
