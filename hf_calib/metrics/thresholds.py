"""Choose the probability at which a binary classifier says yes."""

import math
from dataclasses import dataclass

import numpy as np

from hf_calib.errors import InputError
from hf_calib.metrics.decisions import counts_by_score
from hf_calib.metrics.intervals import ratio


class Sweep:
    """Every distinct decision of the form `probability >= threshold`. The first never says yes."""

    def __init__(self, probability: np.ndarray, positive: np.ndarray) -> None:
        levels, positives, negatives = counts_by_score(probability, positive)
        self.thresholds = np.append(np.nextafter(1.0, 2.0), levels)
        found, self.false_positives = np.append(0, positives.cumsum()), np.append(0, negatives.cumsum())
        self.false_negatives = found[-1] - found
        self.precision, self.recall = ratio(found, found + self.false_positives), ratio(found, found[-1])
        self.f1 = ratio(2 * found, 2 * found + self.false_positives + self.false_negatives)


@dataclass(frozen=True)
class ThresholdRule:
    """The best F1, unless one of the fields is set. `costs` are those of a false positive and of a false negative."""

    min_recall: float | None = None
    min_precision: float | None = None
    costs: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.min_recall, self.min_precision, self.costs)) > 1:
            raise InputError("Choose the threshold by one rule: --min_recall, --min_precision or --costs.")
        for name in ("min_recall", "min_precision"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) <= 1:
                raise InputError(f"--{name} is {getattr(self, name)}, but must lie in (0, 1].")
        if self.costs is not None and (len(self.costs) != 2 or not all(0 < cost < math.inf for cost in self.costs)):
            raise InputError("--costs takes two positive numbers: for a false positive, then for a false negative.")

    def __str__(self) -> str:
        if self.costs:
            return "the lowest cost, at {:g} for a false positive and {:g} for a false negative".format(*self.costs)
        if self.min_recall:
            return f"the best precision with a recall of at least {self.min_recall:g}"
        return (
            f"the best recall with a precision of at least {self.min_precision:g}"
            if self.min_precision
            else "the best F1"
        )

    def choose(self, sweep: Sweep) -> float:
        if self.costs:
            merit = -(self.costs[0] * sweep.false_positives + self.costs[1] * sweep.false_negatives)
        elif self.min_recall:
            merit = np.where(sweep.recall >= self.min_recall, sweep.precision, np.nan)
        elif self.min_precision:
            merit = np.where(sweep.precision >= self.min_precision, sweep.recall, np.nan)
        else:
            merit = sweep.f1
        if np.isnan(merit).all():
            raise InputError(
                f"No threshold reaches a precision of {self.min_precision} on the validation data; "
                f"the best is {np.nanmax(sweep.precision):.3f}. Ask for less."
            )
        return float(sweep.thresholds[np.nanargmax(merit)])
