"""Compare two sets of predictions on the same examples, by the interval of their paired difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtr, stdtrit

from hf_calib.errors import InputError
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.names import better
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TEXT_METRICS

CANNOT_TELL = "cannot tell"
COMPARED = (
    *("accuracy", "precision", "recall", "f1", "macro_f1", "roc_auc", "average_precision"),
    *("entity_f1", "entity_ece"),
    *("nll", "perplexity", "brier", "ece", "aurc", *TEXT_METRICS, "prr"),
)
FREE_OF_THE_TOKENIZER = (*TEXT_METRICS, "length_ratio", "prr")
_IDENTIFYING_TEXTS = ("id", "source", "reference", "input")


@dataclass(frozen=True)
class Difference:
    """A minus B. The verdict is "A", "B" or "cannot tell"."""

    a: float | None
    b: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = CANNOT_TELL


@dataclass(frozen=True)
class Comparison:
    metrics: dict[str, Difference]
    disagreement: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def difference(a: Estimate, b: Estimate, direction: int) -> Difference:
    if a.value is None or b.value is None:
        return Difference(a.value, b.value)
    value = a.value - b.value
    paired = (
        Estimate(value)
        if a.draws is None or b.draws is None
        else Estimate.from_draws(np.append(value, a.draws - b.draws))
    )
    low, high = paired.low, paired.high
    if low is None or high is None:
        return Difference(a.value, b.value, value)
    if a.error_bounds is not None and b.error_bounds is not None and high > low:
        # Noise inflates the better calibrated side more, and which one that is may not show.
        low = min(low, value - float(np.quantile(a.error_bounds[0] - b.error_bounds[1], 0.975)))
        high = max(high, value - float(np.quantile(a.error_bounds[1] - b.error_bounds[0], 0.025)))
    return judged(Difference(a.value, b.value, value, low, high), direction)


def judged(found: Difference, direction: int) -> Difference:
    """With the verdict that its interval supports."""
    if found.a is None or found.b is None or found.low is None or found.high is None:
        return replace(found, verdict=CANNOT_TELL)
    # A difference in the last digits of float32 is no finding.
    margin = 1e-6 * max(abs(found.a), abs(found.b))
    sign = direction * ((found.low > margin) - (found.high < -margin))
    return replace(found, verdict={1: "A", -1: "B", 0: CANNOT_TELL}[sign])


def compare(a: Measures, b: Measures, also: Sequence[str] = ()) -> Comparison:
    """Of the same examples, under one bootstrap. `also` names more metrics to compare."""
    same_tokenizer, texts_a, texts_b = (
        share_tokenizer(a.predictions, b.predictions),
        a.predictions.texts,
        b.predictions.texts,
    )
    names, notes, disagreement = (*COMPARED, *also), [], {}
    if same_tokenizer:
        a_right, b_right = a.decided == a.predictions.labels, b.decided == b.predictions.labels
        cases = {"only_a_right": a_right & ~b_right, "only_b_right": b_right & ~a_right}
        cases |= {"both_right": a_right & b_right, "both_wrong": ~a_right & ~b_right}
        disagreement = {name: int(rows.sum()) for name, rows in cases.items()}
    else:
        names = tuple(name for name in names if name in FREE_OF_THE_TOKENIZER)
        notes.append(
            "The runs use different tokenizers, so perplexity and the other figures per token are not comparable."
        )
    if "prediction" in texts_a and "prediction" in texts_b:
        disagreement["different_translations"] = sum(map(str.__ne__, texts_a["prediction"], texts_b["prediction"]))
    first, second = a.compute(names), b.compute(names)
    metrics = {name: difference(first[name], second[name], better(name)) for name in first if name in second}
    if not metrics:
        raise InputError(f"{notes[0]} They have no translations to compare instead.")
    if not a.predictions.is_grouped and metrics["accuracy"].verdict != CANNOT_TELL:
        only_a, only_b = disagreement["only_a_right"], disagreement["only_b_right"]
        # A bootstrap of a handful of disagreements is too sure of itself, so McNemar's exact test has a veto.
        if 2 * bdtr(min(only_a, only_b), only_a + only_b, 0.5) >= 0.05:
            metrics["accuracy"] = replace(metrics["accuracy"], verdict=CANNOT_TELL)
            notes.append(f"The two disagree on only {only_a + only_b} examples, too few to call either more accurate.")
    return Comparison(metrics, disagreement, notes)


def share_tokenizer(a: Predictions, b: Predictions) -> bool:
    return a.about.get("tokenizer") == b.about.get("tokenizer") or not (a.about and b.about)


def check_same_examples(a: Predictions, b: Predictions) -> None:
    def refuse(detail: str) -> InputError:
        return InputError(
            f"The predictions were made on different examples: {detail}. "
            "A paired comparison needs the same examples in the same order."
        )

    if a.is_grouped != b.is_grouped:
        raise refuse("one holds tokens and the other does not")
    if a.target_names != b.target_names:
        raise refuse("their labels or tags differ")
    for name in (name for name in _IDENTIFYING_TEXTS if name in a.texts and name in b.texts):
        if len(a.texts[name]) != len(b.texts[name]):
            raise refuse(f"A has {len(a.texts[name]):,} and B has {len(b.texts[name]):,}")
        for row, (first, second) in enumerate(zip(a.texts[name], b.texts[name], strict=True), 1):
            if first != second:
                raise refuse(f"example {row:,} has the {name} {first[:60]!r} in A and {second[:60]!r} in B")
    if not share_tokenizer(a, b):
        return
    if len(a.labels) != len(b.labels):
        raise refuse(f"A has {len(a.labels):,} targets and B has {len(b.labels):,}")
    differs = a.labels != b.labels
    if not a.is_grouped:
        names = [np.array([each.name_of(label).casefold() for label in range(each.num_classes)]) for each in (a, b)]
        # Classes with names are matched by name. A file with bare numbers can only be matched by position.
        if np.char.isdigit(names[0]).all() == np.char.isdigit(names[1]).all():
            differs = names[0][a.labels] != names[1][b.labels]
    if differs.any():
        row = int(differs.argmax())
        raise refuse(f"target {row + 1:,} is {a.name_of(a.labels[row])!r} in A and {b.name_of(b.labels[row])!r} in B")


def mean_over_seeds(runs: Sequence[Estimate]) -> Estimate:
    """The runs' draws must come from one `Bootstrap`."""
    values = [run.value for run in runs if run.value is not None]
    if not runs or len(values) < len(runs):
        return Estimate()
    draws = [run.draws for run in runs if run.draws is not None]
    bounds = [run.error_bounds for run in runs if run.error_bounds is not None]
    return Estimate(
        float(np.mean(values)),
        draws=np.mean(draws, 0) if len(draws) == len(runs) else None,
        error_bounds=tuple(np.mean(bounds, 0)) if len(bounds) == len(runs) else None,
    )


def difference_over_seeds(a: Sequence[Estimate], b: Sequence[Estimate], direction: int) -> Difference:
    """`a` and `b` are in the same order of seeds. One seed shows nothing of the others, and gets no verdict."""
    found = difference(mean_over_seeds(a), mean_over_seeds(b), direction)
    if found.difference is None or len(a) == 1:
        return judged(found, 0)
    by_seed = np.array([run.value for run in a]) - np.array([run.value for run in b])
    seeds = float(stdtrit(len(a) - 1, 0.975) * by_seed.std(ddof=1)) / math.sqrt(len(a))
    below, above = (0 if end is None else end - found.difference for end in (found.low, found.high))
    low, high = found.difference - math.hypot(below, seeds), found.difference + math.hypot(above, seeds)
    return judged(replace(found, low=low, high=high), direction)
