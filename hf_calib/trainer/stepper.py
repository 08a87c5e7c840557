"""The arithmetic of one training run: each update's targets, its ε, its loss, and the terms that are logged."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_calib.data.loading import FILLER
from hf_calib.data.source import Source
from hf_calib.losses.head import widest_float
from hf_calib.modeling.behaviour import LABEL_NAMES
from hf_calib.run import ranks
from hf_calib.trainer.objectives.schedules import Steering, smoothing_at
from hf_calib.trainer.objectives.tokens import Step, Terms, TokenObjective
from hf_calib.trainer.steering import plan_steering, slice_of, tokens_in
from hf_calib.trainer.upstream import version_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Counted:
    """A batch's number of targets, which holds until a subclass replaces its labels or changes them in place."""

    labels: list[Tensor]
    versions: list[object]
    count: int

    @classmethod
    def of(cls, batch: Mapping[str, Any], count: int) -> "_Counted":
        labels = [batch[name] for name in LABEL_NAMES if batch.get(name) is not None]
        return cls(labels, [version_of(tensor) for tensor in labels], count)

    def describes(self, batch: Mapping[str, Any]) -> bool:
        now = self.of(batch, self.count)
        return [*map(id, now.labels)] == [*map(id, self.labels)] and now.versions == self.versions


class Stepper:
    """Each `train()` has its own. `steering` is what a checkpoint kept of how ε was steered."""

    def __init__(self, args: Any, steering: dict[str, Any] | None = None) -> None:
        self._args, self._is_steered = args, args.smoothing_schedule == "auto"
        self.steering = Steering(**steering) if steering and self._is_steered else None
        self._tokens_in_update, self._mean_weight, self._batches_into_update = 0, 1.0, 0
        self._unlogged: dict[str, Tensor] = {}
        self._last_logged_step = 0
        self._counted: list[_Counted] = []

    def steers_at(self, step: int) -> bool:
        return self._is_steered and (self.steering is None or self.steering.is_due(step))

    def steer(
        self,
        validation: Mapping[str, Source],
        objective: TokenObjective,
        state: Any,
        measure: Callable[[Source], tuple[float, float, int]],
    ) -> None:
        """The first call plans the probes, and each later one makes one. Of several sets, the first steers."""
        name, source = next(iter(validation.items()))
        if self.steering is None:
            start = self._args.label_smoothing_factor
            self.steering = plan_steering(source, objective, start, self._tokens_in_update, state.max_steps)
            of_which = f" of {name}" if len(validation) > 1 else ""
            logger.info(
                f"ε starts at {start:g}, and is steered {len(self.steering.probe_steps)} times by "
                f"{self.steering.rows:,} of the validation rows{of_which}."
            )
            return
        confidence, accuracy, targets = measure(slice_of(source, self.steering.rows))
        if confidence > 0:  # Not without targets, and not NaN.
            self.steering = self.steering.corrected(state.global_step, confidence, accuracy, targets)

    def smoothing_at(self, step: int, max_steps: int) -> float:
        return self.steering.smoothing_at(step) if self.steering else smoothing_at(self._args, step, max_steps)

    def next_update(self, batches: Iterator, number: int, objective: TokenObjective) -> tuple[list[Any], Tensor]:
        """The batches of one update, and the number of real targets in them on all ranks.

        All that the update needs to know takes one collective and one read from the device.
        """
        device, needs_tokens = self._args.device, self._is_steered and self.steering is None
        # A line for each batch: its targets, their weight and its faults. The last is for this rank's own failure.
        tallies = torch.zeros(number + 1, 3, dtype=widest_float(device), device=device)
        taken, tokens, failure = [], 0, None
        try:
            taken = list(islice(batches, number))
            real = [batch for batch in taken if not batch.pop(FILLER, False)]
            tokens = sum(map(tokens_in, real)) if needs_tokens else 0
            for line, batch in enumerate(taken):
                tallies[line].copy_(objective.tally(batch))
        except Exception as error:
            failure = error
            tallies[-1, 2:].fill_(1)
        own = tallies.sum(0)
        shared = ranks.summed(torch.cat([own, own.new_full((1,), tokens)]))
        totals = shared if self._args.average_tokens_across_devices else own
        targets, weight, faults, tokens, *counts = torch.cat([totals[:2], shared[2:], tallies[:, 0]]).tolist()
        if faults:
            with ranks.failing_together():
                if failure is not None:
                    raise failure
                for batch in taken:
                    objective.count_targets(batch)
        self._tokens_in_update, self._batches_into_update = int(tokens), 0
        self._mean_weight = weight / targets if weight else 1.0
        self._counted = [_Counted.of(batch, int(count)) for batch, count in zip(taken, counts, strict=False)]
        return taken, totals[0].long()

    def step(self, objective: TokenObjective, batch: Any, state: Any, is_part_of_update: bool) -> Step:
        """Without the trainer's `state`, the batch is only measured."""
        args = self._args
        if state is not None and is_part_of_update:
            mean_weight = self._mean_weight
        else:
            targets, weight, _ = objective.tally(batch).tolist()
            mean_weight = weight / targets if weight else 1.0
        if state is None:
            return Step(args.label_smoothing_factor, mean_weight=mean_weight)
        # Numbered as one process would meet the batches, so that ranks mix differently and resuming mixes alike.
        number = self._batches_into_update * args.world_size + args.process_index
        self._batches_into_update += 1
        smoothing = self.smoothing_at(state.global_step, state.max_steps)
        count = next((counted.count for counted in self._counted if counted.describes(batch)), None)
        return Step(smoothing, (args.seed, state.global_step, number), mean_weight, count)

    def loss(self, terms: Terms, targets_in_update: Any, logged_share: float) -> Tensor:
        """The summed loss over the update's targets, or else over the batch's own."""
        count = terms.targets if targets_in_update is None else torch.as_tensor(targets_in_update).flatten()[0]
        # Gradients are averaged over ranks, while the count already covers all of them.
        is_shared = targets_in_update is not None and self._args.average_tokens_across_devices
        scale = (self._args.world_size if is_shared else 1) / count.to(terms.loss.device, terms.loss.dtype).clamp_min(1)
        for name, part in terms.parts.items() if logged_share else ():
            self._unlogged[name] = self._unlogged.get(name, 0) + part.detach() * scale * logged_share
        return (terms.loss * scale).to(self._args.device)

    def with_terms(self, logs: dict[str, float], state: Any, first_step: int) -> dict[str, float]:
        """A training log with the mean of each term since the last one."""
        if not self._unlogged:
            return logs
        steps = state.global_step - max(self._last_logged_step, first_step)
        totals = ranks.summed(torch.stack([total.to(self._args.device) for total in self._unlogged.values()]))
        means = [total / steps / self._args.world_size for total in totals.tolist()]
        terms = {"loss": logs["loss"]} | dict(zip(self._unlogged, means, strict=True))
        if self._args.smoothing_schedule != "constant":
            terms["smoothing"] = self.smoothing_at(state.global_step - 1, state.max_steps)
        self._unlogged, self._last_logged_step = {}, state.global_step
        return terms | logs
