"""A classifier's metrics: of one class for each row, and of several labels, each a question of yes or no."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import entr

from hf_calib.metrics.calibration import Binned, classwise_ece, equal_width_bins, mean_ece
from hf_calib.metrics.decisions import ClassCounts, ranking_estimates
from hf_calib.metrics.intervals import Estimate, ratio
from hf_calib.metrics.measures import HIGHER, LOWER, NEITHER, Measures, metric

# Class-wise ECE takes a pass over the rows and a bootstrap for each class.
_MOST_CLASSES_ONE_BY_ONE = 5000
MOST_LABELS = 1000


class ClassMeasures(Measures):
    @cached_property
    def counts(self) -> ClassCounts:
        return ClassCounts(self.bootstrap, self.predictions.labels, self.decided, self.predictions.num_classes)

    @metric("Macro F1", HIGHER, "Each class's F1, averaged so that rare classes count as much.")
    def macro_f1(self) -> Estimate:
        return self.counts.macro_f1()

    @metric("Micro F1", HIGHER, "F1 over all rows and labels. With one label a row it is the accuracy.")
    def micro_f1(self) -> Estimate:
        return self.accuracy()

    @metric("ECE, class-wise", LOWER, "The calibration error of each class's own probability, averaged.")
    def ece_classwise(self) -> Estimate | None:
        predictions = self.predictions
        if predictions.probs is None or predictions.num_classes > _MOST_CLASSES_ONE_BY_ONE:
            return None
        return classwise_ece(self.bootstrap, predictions.probs, predictions.labels, self.num_bins)

    def label_entropy(self) -> Estimate | None:
        shares = ratio(self.counts.true, self.bootstrap.total()[:, None])
        return None if self.predictions.nll is None else Estimate.from_draws(entr(shares).sum(1))


class BinaryMeasures(ClassMeasures):
    """Of two classes, the second of which is the positive one."""

    judges_positives = True

    @cached_property
    def _ranking(self) -> dict[str, Estimate]:
        assert self.predictions.probs is not None
        return ranking_estimates(self.bootstrap, self.predictions.probs[:, 1], self.predictions.labels == 1)

    @metric("Precision", HIGHER, "Of the rows called positive, the share that are.")
    def precision(self) -> Estimate:
        return self.counts.of_class(1)["precision"]

    @metric("Recall", HIGHER, "Of the positive rows, the share that are found.")
    def recall(self) -> Estimate:
        return self.counts.of_class(1)["recall"]

    @metric("F1 (positive class)", HIGHER, "The harmonic mean of precision and recall.")
    def f1(self) -> Estimate:
        return self.counts.of_class(1)["f1"]

    @metric("ROC AUC", HIGHER, "How often a positive row scores above a negative one; 0.5 is chance.")
    def roc_auc(self) -> Estimate:
        return self._ranking["roc_auc"]

    @metric("Average precision", HIGHER, "Precision, averaged over every level of recall.")
    def average_precision(self) -> Estimate:
        return self._ranking["average_precision"]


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
