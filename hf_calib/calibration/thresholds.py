"""Choose the probability at which a binary classifier says yes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import bdtr

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.repairs import has_enough_rows
from hf_calib.errors import InputError
from hf_calib.metrics.decisions import counts_by_score
from hf_calib.metrics.intervals import ratio
from hf_calib.types import Json


class OutOfReach(InputError):
    """No threshold gives the recall or the precision that was asked for."""


class Sweep:
    """Every distinct decision of the form `probability >= threshold`. The first never says yes."""

    def __init__(self, probability: np.ndarray, positive: np.ndarray) -> None:
        self.probability, self.positive = probability, positive
        levels, positives, negatives = counts_by_score(probability, positive)
        self.thresholds = np.append(np.nextafter(1.0, 2.0), levels)
        found, self.false_positives = np.append(0, positives.cumsum()), np.append(0, negatives.cumsum())
        self.false_negatives = found[-1] - found
        self.precision, self.recall = ratio(found, found + self.false_positives), ratio(found, found[-1])
        self.f1 = ratio(2 * found, 2 * found + self.false_positives + self.false_negatives)

    @property
    def best_f1_threshold(self) -> float:
        return float(self.thresholds[np.nanargmax(self.f1)])


@dataclass(frozen=True)
class ThresholdRule:
    """The best F1, unless one of the fields is set. `costs` are those of a false positive and of a false negative.

    With `guaranteed_at`, the recall or precision holds on new data with that probability.
    """

    min_recall: float | None = None
    min_precision: float | None = None
    costs: tuple[float, float] | None = None
    guaranteed_at: float | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.min_recall, self.min_precision, self.costs)) > 1:
            raise InputError("Choose the threshold by one rule: --min_recall, --min_precision or --costs.")
        for name in ("min_recall", "min_precision"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) <= 1:
                raise InputError(f"--{name} is {getattr(self, name)}, but must lie in (0, 1].")
        if self.costs is not None and (len(self.costs) != 2 or not all(0 < cost < math.inf for cost in self.costs)):
            raise InputError("--costs takes two positive numbers: for a false positive, then for a false negative.")
        if self.guaranteed_at and not (self.min_recall or self.min_precision):
            raise InputError("--guaranteed goes with --min_recall or --min_precision. Give one of them.")

    @classmethod
    def from_json(cls, content: Json) -> "ThresholdRule":
        costs: Any = content["costs"] and tuple(content["costs"])
        return cls(content["min_recall"], content["min_precision"], costs, content["guaranteed_at"])

    def __str__(self) -> str:
        if self.guaranteed_at:
            name, least = ("recall", self.min_recall) if self.min_recall else ("precision", self.min_precision)
            return f"a {name} of at least {least:g} on new data, with {100 * self.guaranteed_at:g}% confidence"
        if self.costs:
            return "the lowest cost, at {:g} for a false positive and {:g} for a false negative".format(*self.costs)
        if self.min_recall:
            return f"the best precision with a recall of at least {self.min_recall:g}"
        return (
            f"the best recall with a precision of at least {self.min_precision:g}"
            if self.min_precision
            else "the best F1"
        )

    def safest(self, thresholds: Sequence[Any]) -> Any:
        """Of several samples' thresholds, label by label: the lowest for a recall, and otherwise the highest."""
        return (np.min if self.min_recall else np.max)(thresholds, axis=0).tolist()

    def choose(self, sweep: Sweep) -> float:
        if self.guaranteed_at:
            return self._guaranteed(sweep, 1 - self.guaranteed_at)
        if self.costs:
            merit = -(self.costs[0] * sweep.false_positives + self.costs[1] * sweep.false_negatives)
        elif self.min_recall:
            merit = np.where(sweep.recall >= self.min_recall, sweep.precision, np.nan)
        elif self.min_precision:
            merit = np.where(sweep.precision >= self.min_precision, sweep.recall, np.nan)
        else:
            merit = sweep.f1
        if np.isnan(merit).all():
            raise OutOfReach(
                f"No threshold reaches a precision of {self.min_precision} on the validation data; "
                f"the best is {np.nanmax(sweep.precision):.3f}. Ask for less."
            )
        return float(sweep.thresholds[np.nanargmax(merit)])

    def _guaranteed(self, sweep: Sweep, risk: float) -> float:
        if self.min_precision == 1 or self.min_recall == 1:
            raise OutOfReach(
                "No amount of data can guarantee a recall or a precision of 1. Ask for less, or add --guaranteed false."
            )
        if self.min_precision:
            # Precision is the accuracy of the rows that are accepted as positive.
            abstention = Abstention.fit(sweep.probability, ~sweep.positive, 1 - self.min_precision, 1 - risk)
            if abstention.threshold is None:
                raise OutOfReach(
                    f"No threshold can guarantee {self}. {replace(abstention, lowest_error=None).remedy()}"
                )
            return abstention.threshold
        assert self.min_recall is not None
        scores = np.sort(sweep.probability[sweep.positive])
        # The score of rank k + 1 has too low a recall only if at most k positives fell into the lowest share.
        allowed = bdtr(np.arange(len(scores)), len(scores), 1 - self.min_recall) <= risk
        if not allowed.any():
            needed = math.ceil(math.log(risk) / math.log(self.min_recall))
            raise OutOfReach(
                f"No threshold can guarantee {self}: that takes {needed:,} positive validation rows, and there are "
                f"{len(scores):,}. Give more, or ask for less."
            )
        return float(scores[allowed][-1])


def label_thresholds(probs: np.ndarray, truth: np.ndarray, names: Sequence[str], rule: ThresholdRule) -> list[float]:
    """For `[rows, labels]`. A label with too few rows for a threshold of its own gets that of all labels together."""

    def chosen(probability: np.ndarray, positive: np.ndarray, name: str) -> float:
        try:
            sweep = Sweep(probability, positive)
            threshold = rule.choose(sweep) if positive.any() else 0.5
        except InputError as error:
            raise OutOfReach(f"For {name}: {error}") from None
        # Halfway to the next row, so that rounding cannot change what is said of the one that set it.
        below = probability[probability < threshold]
        return float((threshold + below.max()) / 2) if len(below) and positive.any() else threshold

    is_own = [has_enough_rows(column) for column in truth.T]
    pooled = 0.5 if all(is_own) else chosen(probs.ravel(), truth.ravel() == 1, "all labels together")
    return [
        chosen(probs[:, label], truth[:, label] == 1, f"the label {name!r}") if is_own[label] else pooled
        for label, name in enumerate(names)
    ]
