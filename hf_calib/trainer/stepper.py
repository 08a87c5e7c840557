"""The arithmetic of one training run: each update's targets, its ε and how that is steered, its loss and its log."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from accelerate.utils import find_batch_size, send_to_device
from torch import Tensor
from transformers import TrainerState

from hf_calib.calibration.results import halves
from hf_calib.data.batching import FILLER
from hf_calib.data.source import Source
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling import ranks
from hf_calib.modeling.behaviour import LABEL_NAMES
from hf_calib.modeling.memory import is_cuda
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.objectives.tokens import Step, Terms, TokenObjective
from hf_calib.types import Batch, Json, MutableBatch

logger = logging.getLogger(__name__)

_MOST_SMOOTHING = 0.3
_FEWEST_PROBES, _MOST_PROBES = 4, 100
# The tokens that probes may read, for each token of training. A probe costs up to 60% as much for each token.
_PROBING_SHARE = 0.075
# On a GPU, a probe costs as much as several replayed steps however few its tokens. Every device steers alike.
_FEWEST_STEPS_PER_PROBE = 40
# A slice of this many targets has its correction halved, since its gap is mostly noise.
_NOISY_TARGETS = 200
# A model that is still learning is underconfident whatever it will end as, and loses perplexity if ε falls for that.
_SHARE_OF_PROBES_WITH_A_FLOOR = 0.75
_SLICE_TARGETS = 3000
_FEW_ROWS = 80  # Beyond these, steering takes at most a quarter of the validation rows from a promise.


def smoothing_at(args: CalibArguments, step: int, max_steps: int) -> float:
    """ε for the update that follows `step` finished ones. A whole-run schedule arrives at the last update."""
    ramp = max_steps - 1 if args.smoothing_ramp_steps is None else args.smoothing_ramp_steps
    ramp = ramp * max_steps if ramp < 1 else ramp
    if args.smoothing_schedule in ("constant", "auto") or step >= ramp:
        return args.label_smoothing_factor
    progress = step / ramp if args.smoothing_schedule == "linear" else (1 - math.cos(math.pi * step / ramp)) / 2
    return args.smoothing_start + progress * (args.label_smoothing_factor - args.smoothing_start)


def slice_budget(training_tokens: float) -> float:
    """The most tokens that one probe may read."""
    return _PROBING_SHARE * training_tokens / _FEWEST_PROBES


@dataclass(frozen=True)
class Steering:
    """Raises ε while the model is overconfident on a slice of the validation data, and lowers it while it is under.

    A smoothed model's confidence is about `1 − ε` times the unsmoothed one's, which gives the size of a correction.
    Only late in the run may ε fall below its start. The method is this project's own.

    Attributes:
        rows: How many validation rows the slice has.
        probe_steps: The numbers of finished updates after which the slice is measured.
        history: `[step, ε from then on]`, beginning with step 0.
    """

    rows: int
    probe_steps: list[int]
    history: list[list[float]] = field(default_factory=list)

    @classmethod
    def planned(
        cls, start: float, rows: int, slice_tokens: float, training_tokens: float, max_steps: int
    ) -> "Steering":
        affordable = min(int(_PROBING_SHARE * training_tokens / slice_tokens), max_steps // _FEWEST_STEPS_PER_PROBE)
        probes = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)
        steps = {round(number * max_steps / (probes + 1)) for number in range(1, probes + 1)}
        return cls(rows, sorted(steps - {0, max_steps}), [[0, start]])

    def smoothing_at(self, step: int) -> float:
        return next(smoothing for since, smoothing in reversed(self.history) if since <= max(step, 0))

    def is_due(self, step: int) -> bool:
        return step in self.probe_steps and step > self.history[-1][0]

    def corrected(self, step: int, confidence: float, accuracy: float, targets: int) -> "Steering":
        # With few probes, the model has time to answer each correction, and each has to go further.
        gain = min(max(4 / len(self.probe_steps), 0.25), 0.8) * targets / (targets + _NOISY_TARGETS)
        smoothing = self.history[-1][1]
        smoothing += gain * (1 - smoothing) * (confidence - accuracy) / confidence
        is_early = self.probe_steps.index(step) + 1 <= _SHARE_OF_PROBES_WITH_A_FLOOR * len(self.probe_steps)
        floor = self.history[0][1] if is_early else 0.0
        # Rounded, so that the order in which ranks add their sums cannot show.
        return replace(self, history=[*self.history, [step, round(min(max(smoothing, floor), _MOST_SMOOTHING), 4)]])


def tokens_in(batch: Batch) -> int:
    """What a batch costs: its tokens without padding, on both sides. A row that is no text counts as one."""
    if "input_ids" not in batch:
        return find_batch_size(batch) or 0
    read = int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
    return read + (int((batch["labels"] != IGNORE_INDEX).sum()) if "decoder_input_ids" in batch else 0)


def slice_of(validation: Source, rows: int = _SLICE_TARGETS) -> Source:
    if validation.is_stream:
        return validation.subset(range(rows))
    return validation.subset(steering_order(len(validation.dataset))[:rows].tolist())


def steering_order(count: int) -> np.ndarray:
    """The validation rows that may steer, in the order in which they are taken. Those that did support no promise."""
    return np.random.default_rng(0).permutation(halves(count)[0])


def plan_steering(
    validation: Source, objective: TokenObjective, start: float, tokens_per_step: int, max_steps: int
) -> Steering:
    rows = targets = tokens = 0
    training_tokens = tokens_per_step * max_steps
    most_rows = _SLICE_TARGETS if validation.is_stream else max(_FEW_ROWS, len(validation.dataset) // 4)
    for batch in slice_of(validation).batches(1):
        rows, targets, tokens = rows + 1, targets + objective.count_targets(batch), tokens + tokens_in(batch)
        if targets >= _SLICE_TARGETS or (targets and (rows >= most_rows or tokens >= slice_budget(training_tokens))):
            break
    return Steering.planned(start, rows, max(1, tokens), training_tokens, max_steps)


@dataclass(frozen=True)
class _Counted:
    """A batch's number of targets, which holds until a subclass replaces its labels or changes them in place."""

    labels: list[Tensor]
    versions: list[object]
    count: int

    @classmethod
    def of(cls, batch: Batch, count: int) -> "_Counted":
        labels = [batch[name] for name in LABEL_NAMES if batch.get(name) is not None]
        return cls(labels, [version_of(tensor) for tensor in labels], count)

    def describes(self, batch: Batch) -> bool:
        now = self.of(batch, self.count)
        return [*map(id, now.labels)] == [*map(id, self.labels)] and now.versions == self.versions


class Stepper:
    """Each `train()` has its own. `steering` is what a checkpoint kept of how ε was steered."""

    def __init__(self, args: CalibArguments, steering: Json | None = None) -> None:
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
        state: TrainerState,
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
                f"{self.steering.rows:,} of the validation rows{of_which}: up if the model is too sure, and else down."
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
    ) -> tuple[list[MutableBatch], Tensor]:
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
        *shared, faults, all_tokens = ranks.all_reduce_on_host([*own, tokens], args)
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

    def has_one_shape(self, batch: Batch) -> bool:
        """Whether the rows of all batches so far, and of this one, were of one size."""
        if len(self._shapes) < 2:
            self._shapes.add(tuple(values.shape[1:] for values in batch.values() if isinstance(values, Tensor)))
        return len(self._shapes) == 1

    def step(self, objective: TokenObjective, batch: Batch, state: TrainerState, is_part_of_update: bool) -> Step:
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

    def loss(self, terms: Terms, targets_in_update: Tensor | None, logged_share: float) -> Tensor:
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

    def with_terms(self, logs: dict[str, float], state: TrainerState, first_step: int) -> dict[str, float]:
        """A training log with the mean of each term since the last one."""
        if not self._unlogged:
            return logs
        steps = state.global_step - max(self._last_logged_step, first_step)
        totals = ranks.all_reduce(torch.stack([total.to(self._args.device) for total in self._unlogged.values()]))
        means = [total / steps / self._args.world_size for total in totals.tolist()]
        terms = {"loss": logs["loss"]} | dict(zip(self._unlogged, means, strict=True))
        if self._args.smoothing_schedule != "constant":
            terms["smoothing"] = self.smoothing_at(state.global_step - 1, state.max_steps)
        self._unlogged, self._last_logged_step = {}, state.global_step
        return terms | logs


def version_of(tensor: Tensor) -> object:
    """It changes whenever the tensor is changed in place. Where PyTorch keeps no count, it is never the same."""
    return object() if tensor.is_inference() else tensor._version
