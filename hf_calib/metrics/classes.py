"""The metrics of one class for each row."""

from functools import cached_property

from scipy.special import entr

from hf_calib.metrics.calibration import classwise_ece
from hf_calib.metrics.decisions import ClassCounts, ranking_estimates
from hf_calib.metrics.intervals import Estimate, ratio
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.metric import HIGHER, LOWER, metric

# Class-wise ECE takes a pass over the rows and a bootstrap for each class.
_MOST_CLASSES_ONE_BY_ONE = 5000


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
