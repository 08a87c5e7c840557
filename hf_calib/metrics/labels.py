"""The metrics of several labels for each row, where each label is a question of yes or no."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from hf_calib.metrics.calibration import Binned, equal_width_bins, mean_ece
from hf_calib.metrics.decisions import ranking_estimates
from hf_calib.metrics.intervals import Estimate, ratio
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.metric import HIGHER, NEITHER, metric

MOST_LABELS = 1000


class LabelMeasures(Measures):
    """A mean over labels leaves out those for which the figure is undefined."""

    judges_positives = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        by_label = self.predictions.by_label
        self._truth, self._said = by_label(self.predictions.labels) == 1, by_label(self.decided) == 1
        self._rows = self.bootstrap.over(np.arange(len(self._truth)))
        self._right, self._given, self._true = map(
            self._rows.unit_sums, (self._truth & self._said, self._said, self._truth)
        )

    @cached_property
    def _bins(self) -> list[Binned]:
        assert self.predictions.probs is not None
        return [
            Binned(self._rows, column, truth, equal_width_bins(column, self.num_bins), self.num_bins)
            for column, truth in zip(
                self.predictions.by_label(self.predictions.probs[:, 1]).T, self._truth.T, strict=True
            )
        ]

    @cached_property
    def _precisions(self) -> list[Estimate]:
        return self._average_precisions(self.predictions.log_odds())

    def _average_precisions(self, scores: np.ndarray) -> list[Estimate]:
        return [
            ranking_estimates(self._rows, column, truth)["average_precision"] if truth.any() else Estimate()
            for column, truth in zip(scores.T, self._truth.T, strict=True)
        ]

    @metric("Exact match", HIGHER, "The share of rows whose labels are all right.")
    def exact_match(self) -> Estimate:
        return Estimate.of_rate(self._rows.total((self._truth == self._said).all(1)), self._rows.total())

    def precision(self) -> Estimate:
        return Estimate.of_rate(self._right.sum(1), self._given.sum(1), independent=False)

    def recall(self) -> Estimate:
        return Estimate.of_rate(self._right.sum(1), self._true.sum(1), independent=False)

    def micro_f1(self) -> Estimate:
        return Estimate.from_draws(ratio(2 * self._right.sum(1), (self._given + self._true).sum(1)))

    def macro_f1(self) -> Estimate:
        return Estimate.from_draws(_mean(ratio(2 * self._right, self._given + self._true).T))

    def average_precision(self) -> Estimate:
        return _mean_of(self._precisions)

    @metric("Chance precision", NEITHER, "The average precision of guessing.")
    def chance_precision(self) -> Estimate:
        return Estimate.from_draws(_mean(np.where(self._true > 0, self._true, np.nan).T / self._rows.total()))

    @metric("Cheap baseline", NEITHER, "The average precision of logistic regression.")
    def baseline_average_precision(self) -> Estimate | None:
        log_odds = self.predictions.baseline
        return None if log_odds is None else _mean_of(self._average_precisions(self.predictions.by_label(log_odds)))

    def baseline_accuracy(self) -> None:
        return None

    def ece_classwise(self) -> Estimate:
        return mean_ece(self._bins)

    def of_label(self, label: int) -> dict[str, Estimate]:
        right, given, true = self._right[:, label], self._given[:, label], self._true[:, label]
        return {
            "precision": Estimate.of_rate(right, given),
            "recall": Estimate.of_rate(right, true),
            "f1": Estimate.from_draws(ratio(2 * right, given + true)),
            "average_precision": self._precisions[label],
            "ece_positive": self._bins[label].ece(),
        }


def _mean(by_label: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty slice")
        return np.nanmean(by_label, axis=0)


def _mean_of(estimates: list[Estimate]) -> Estimate:
    known = [each for each in estimates if each.value is not None]
    if not known or any(each.draws is None for each in known):
        return Estimate(float(np.mean([each.value for each in known])) if known else None)  # type: ignore[arg-type]
    return Estimate.from_draws(_mean(np.array([np.append(each.value, each.draws) for each in known])))  # type: ignore[arg-type]
