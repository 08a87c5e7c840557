"""The arithmetic of one training run: each update's targets, its ε, its loss, and the terms that are logged."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_calib.data.loading import FILLER
from hf_calib.data.source import Source
from hf_calib.modeling.behaviour import LABEL_NAMES
from hf_calib.modeling.memory import is_cuda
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
        self._slice: Source | None = None
        self._shapes: set[tuple[torch.Size, ...]] = set()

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
        self._slice = self._slice or slice_of(source, self.steering.rows)
        confidence, accuracy, targets = measure(self._slice)
        if confidence > 0:  # Not without targets, and not NaN.
            self.steering = self.steering.corrected(state.global_step, confidence, accuracy, targets)

    def smoothing_at(self, step: int, max_steps: int) -> float:
        return self.steering.smoothing_at(step) if self.steering else smoothing_at(self._args, step, max_steps)

    def next_update(
        self, batches: Iterator, number: int, objective: TokenObjective, device: torch.device | None
    ) -> tuple[list[Any], Tensor]:
        """The batches of one update, and the number of real targets in them on all ranks.

        They are counted while they are still on the host, so nothing is read from the `device` that they then go to.
        """
        args, needs_tokens = self._args, self._is_steered and self.steering is None
        taken, tallies, tokens, failure = [], [], 0, None
        try:
            taken = list(islice(batches, number))
            real = [batch for batch in taken if not batch.pop(FILLER, False)]
            tokens = sum(map(tokens_in, real)) if needs_tokens else 0
            tallies = [objective.tally(batch).tolist() for batch in taken]
        except Exception as error:
            failure, tallies = error, [[0, 0, 1]]
        own = [sum(tally[column] for tally in tallies) for column in range(3)]
        *shared, faults, all_tokens = ranks.summed_on_host([*own, tokens], args)
        targets, weight = shared if args.average_tokens_across_devices else own[:2]
        if faults:
            with ranks.failing_together():
                if failure is not None:
                    raise failure
                for batch in taken:
                    objective.count_targets(batch)
        if device is not None:
            taken = send_to_device(taken, device, non_blocking=is_cuda(device))
        self._tokens_in_update, self._batches_into_update = int(all_tokens), 0
        self._mean_weight = weight / targets if weight else 1.0
        self._counted = [_Counted.of(batch, int(tally[0])) for batch, tally in zip(taken, tallies, strict=True)]
        return taken, torch.full((), int(targets), device=device)

    @property
    def starts_update(self) -> bool:
        """Whether the next batch is the first of its update."""
        return self._batches_into_update == 0

    def has_one_shape(self, batch: Mapping[str, Any]) -> bool:
        """Whether the rows of all batches so far, and of this one, were of one size."""
        if len(self._shapes) < 2:
            self._shapes.add(tuple(values.shape[1:] for values in batch.values() if isinstance(values, Tensor)))
        return len(self._shapes) == 1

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
        factor = 1 if targets_in_update is None else self._ranks_in_count
        scale = factor / count.to(terms.loss.device, terms.loss.dtype).clamp_min(1)
        if logged_share:
            self.note_terms({name: part.detach() * scale * logged_share for name, part in terms.parts.items()})
        return (terms.loss * scale).to(self._args.device)

    def scale(self, targets_in_update: Tensor) -> float:
        """What `loss` multiplies by, for a count that lies on the host."""
        return self._ranks_in_count / max(1, int(targets_in_update))

    @property
    def _ranks_in_count(self) -> int:
        """Gradients are averaged over ranks, while the count may cover all of them already."""
        return self._args.world_size if self._args.average_tokens_across_devices else 1

    def note_terms(self, terms: Mapping[str, Tensor]) -> None:
        for name, term in terms.items():
            self._unlogged[name] = self._unlogged.get(name, 0) + term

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
