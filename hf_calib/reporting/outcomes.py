"""How the guarantees turn out on test data, and the figures of each slice of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_calib.calibration.abstention import Abstention, chance_of_so_many
from hf_calib.calibration.sets import Sets
from hf_calib.errors import InputError
from hf_calib.io.labels import spelling
from hf_calib.metrics.intervals import Estimate, wilson_interval
from hf_calib.metrics.measures import Measures, bootstrap_for, top_label_bins
from hf_calib.metrics.predictions import Predictions
from hf_calib.types import Json

MOST_SLICES, FEWEST_IN_SLICE = 200, 30
_MOST_DISTINCT_NUMBERS, _RANGES = 20, 5
_WEAK_LEVEL, _MOST_NAMED = 0.05, 10


def rate(hits: np.ndarray) -> Estimate:
    return Estimate(float(hits.mean()), *wilson_interval(int(hits.sum()), len(hits))) if len(hits) else Estimate()


@dataclass(frozen=True)
class AbstentionOutcome:
    """The arrays have an entry for each test answer. `confidence` is what the threshold is compared with."""

    promise: Abstention
    confidence: np.ndarray
    wrong: np.ndarray
    example: np.ndarray

    @property
    def accepted(self) -> np.ndarray:
        return self.promise.accepts(self.confidence)

    @property
    def error(self) -> Estimate:
        return rate(self.wrong[self.accepted])

    def as_json(self) -> Json:
        measured = {"accepted_share": float(self.accepted.mean()), "error": self.error.value}
        return vars(self.promise) | measured | {"error_low": self.error.low, "error_high": self.error.high}


def weak_spots_in_words(
    kinds: Mapping[str, Sequence[str]], wrong: np.ndarray, counted: np.ndarray, promise: Abstention
) -> str:
    """Name the classes or groups whose accepted answers are clearly worse than the promise. Empty if there are none.

    Args:
        kinds: For each way to sort the answers, a phrase and every answer's class or group, or "".
        counted: Marks the answers that are accepted, and of distinct inputs.
    """
    answers: Counter[tuple[str, str]] = Counter()
    errors: Counter[tuple[str, str]] = Counter()
    for phrase, names in kinds.items():
        answers.update((phrase, names[place]) for place in np.flatnonzero(counted).tolist() if names[place])
        errors.update((phrase, names[place]) for place in np.flatnonzero(counted & wrong).tolist() if names[place])
    # The level is shared out, since among many classes one would look bad by chance.
    chances = {key: float(chance_of_so_many(errors[key], answers[key], promise.max_error)) for key in errors}
    weak = sorted((key for key in errors if chances[key] * len(answers) <= _WEAK_LEVEL), key=chances.__getitem__)
    if not weak:
        return ""
    listed = [f"{key[0]} {key[1]!r} ({errors[key]:,} wrong of {answers[key]:,} accepted)" for key in weak[:_MOST_NAMED]]
    rest = f"; and for {len(weak) - _MOST_NAMED:,} more" if len(weak) > _MOST_NAMED else ""
    return f"The error is clearly higher than promised for {'; for '.join(listed)}{rest}."


@dataclass(frozen=True)
class SetsOutcome:
    """`covered` and `sizes` have an entry for each test example."""

    promise: Sets
    covered: np.ndarray
    sizes: np.ndarray
    worst_class: str
    worst_coverage: Estimate

    @classmethod
    def of(cls, promise: Sets, repaired: Predictions) -> "SetsOutcome":
        assert repaired.probs is not None
        members, labels = promise.members(repaired.probs), repaired.labels
        covered, counts = members[np.arange(len(labels)), labels], np.bincount(labels)
        worst = np.where(counts > 0, np.bincount(labels, covered) / np.maximum(counts, 1), np.inf).argmin()
        return cls(promise, covered, members.sum(1), repaired.name_of(worst), rate(covered[labels == worst]))

    def as_json(self) -> Json:
        return vars(self.promise) | {
            "coverage": float(self.covered.mean()),
            "mean_size": float(self.sizes.mean()),
            "sizes": {str(size): int(count) for size, count in enumerate(np.bincount(self.sizes)) if count},
            "worst_class": self.worst_class,
            "worst_class_coverage": self.worst_coverage.value,
        }


@dataclass(frozen=True)
class Slice:
    """`outcomes` has the ECE after the repair, and how the guarantees fare here."""

    examples: int
    metrics: dict[str, Estimate]
    outcomes: dict[str, Estimate]

    @property
    def is_too_small(self) -> bool:
        return self.examples < FEWEST_IN_SLICE


def slice_rows(predictions: Predictions, column: str) -> dict[str, np.ndarray]:
    """The examples with each value of a column, or of the built-in `class` or `length`."""
    values = _values(predictions, column)
    numbers = _as_numbers(values) if column.casefold() != "class" else None
    if numbers is not None and len(np.unique(numbers)) > (_RANGES if column == "length" else _MOST_DISTINCT_NUMBERS):
        return _ranges(numbers)
    codes: dict[str, int] = {}
    code_of = {value: codes.setdefault(spelling(value) or "(blank)", len(codes)) for value in dict.fromkeys(values)}
    group = np.fromiter(map(code_of.__getitem__, values), np.int64, len(values))
    if len(codes) > MOST_SLICES:
        raise InputError(
            f"--by {column} has {len(codes):,} values, and the limit is {MOST_SLICES}. Choose a coarser column."
        )
    return dict(zip(codes, np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1]), strict=True))


def _values(predictions: Predictions, column: str) -> Any:
    own = {**predictions.texts, **predictions.columns}
    for name in own:
        if name.strip().casefold() == column.strip().casefold():
            return own[name]
    built_in = (["length"] if predictions.is_grouped or "input" in own else []) + (
        ["class"] if not predictions.is_grouped else []
    )
    if column not in built_in:
        raise InputError(
            f"--by {column}: there is no such column. Choose from {', '.join([*built_in, *predictions.columns])}."
        )
    if column == "class":
        return np.array(predictions.classes, dtype=object)[predictions.labels]
    if predictions.is_grouped and "labels" not in predictions.about:
        return np.bincount(predictions.units, minlength=predictions.num_examples)
    return [len(text.split()) for text in own["input"]]


def _as_numbers(values: Any) -> np.ndarray | None:
    try:
        numbers = np.array(values, dtype=np.float64)
    except (ValueError, TypeError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def _ranges(numbers: np.ndarray) -> dict[str, np.ndarray]:
    part = np.searchsorted(np.quantile(numbers, np.arange(1, _RANGES) / _RANGES), numbers)
    groups = [np.flatnonzero(part == number) for number in np.unique(part)]
    return {f"{numbers[rows].min():.10g} to {numbers[rows].max():.10g}": rows for rows in groups}


def measure_slices(
    groups: dict[str, np.ndarray],
    whole: Measures,
    repaired: Predictions | None,
    abstention: AbstentionOutcome | None,
    sets: SetsOutcome | None,
    seed: int,
) -> dict[str, Slice]:
    predictions, decided, num_bins, slices = (
        replace(whole.predictions, columns={}, views={}),
        whole.decided,
        whole.num_bins,
        {},
    )
    for name, rows in groups.items():
        part = predictions.select(rows)
        if not len(part.labels):
            continue
        bootstrap, outcomes = bootstrap_for(part, seed), {}
        if repaired is not None:
            outcomes["repaired_ece"] = top_label_bins(repaired.select(rows), bootstrap, num_bins).ece()
        if abstention is not None:
            own = np.isin(abstention.example, rows)
            accepted = abstention.accepted[own]
            outcomes |= {"accepted_share": rate(accepted), "accepted_error": rate(abstention.wrong[own][accepted])}
        if sets is not None:
            outcomes["set_coverage"] = rate(sets.covered[rows])
        own = decided[np.isin(predictions.units, rows)] if part.is_grouped else decided[rows]
        slices[name] = Slice(len(rows), type(whole)(part, bootstrap, num_bins, own).compute(), outcomes)
    return slices


def worst_first(slices: dict[str, Slice], by_class: bool) -> dict[str, Slice]:
    """By ECE. No model is calibrated within one true class, so those go by accuracy. Small ones come last."""

    def rank(name: str) -> tuple[bool, float]:
        metrics = slices[name].metrics
        return slices[name].is_too_small, (metrics["accuracy"].value or 0) if by_class else -(metrics["ece"].value or 0)

    return {name: slices[name] for name in sorted(slices, key=rank)}
