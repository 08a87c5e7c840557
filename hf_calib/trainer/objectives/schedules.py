"""How ε changes over a run: on a fixed path, or steered by validation data."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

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


def smoothing_at(args: Any, step: int, max_steps: int) -> float:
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
