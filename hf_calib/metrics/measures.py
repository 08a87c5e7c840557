"""The metrics that any predictions allow, each with its interval. A task's subclass adds its own."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hf_calib.metrics.calibration import NUM_BINS, Binned, equal_mass_bins, equal_width_bins
from hf_calib.metrics.decisions import risk_coverage_area
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.predictions import Predictions

HIGHER, LOWER, NEITHER = 1, -1, 0
Function = TypeVar("Function", bound=Callable[[Any], Estimate | None])
MOST_CLASSES = 25_000
_FIRST = ("accuracy", "majority_baseline", "baseline_accuracy")


class Metric(NamedTuple):
    """`better` is 1 where more is better, -1 where less is, and 0 where it only describes."""

    title: str
    better: int
    explanation: str
    function: Callable[[Any], Estimate | None] | None = None


# The trainer logs the loss, which predictions cannot give.
REGISTERED = {"loss": Metric("Loss", LOWER, "What training minimises. With smoothing it is not the NLL.")}


def metric(title: str, better: int, explanation: str) -> Callable[[Function], Function]:
    """Make a method of `Measures` a metric, under the method's name. It returns None where it does not apply."""

    def register(function: Function) -> Function:
        REGISTERED[function.__name__] = Metric(title, better, explanation, function)
        return function

    return register


def bootstrap_for(predictions: Predictions, seed: int = 0) -> Bootstrap:
    return Bootstrap(predictions.units, seed, predictions.num_examples)


def top_label_bins(predictions: Predictions, bootstrap: Bootstrap, num_bins: int = NUM_BINS) -> Binned:
    confidence = predictions.confidence
    return Binned(bootstrap, confidence, predictions.correct, equal_width_bins(confidence, num_bins), num_bins)


def positive_class_bins(predictions: Predictions, bootstrap: Bootstrap, num_bins: int = NUM_BINS) -> Binned:
    assert predictions.probs is not None
    probability = predictions.probs[:, 1]
    return Binned(bootstrap, probability, predictions.labels == 1, equal_width_bins(probability, num_bins), num_bins)


class Measures:
    """`decided` takes the likeliest class's place in accuracy and its like. Calibration is always of the likeliest."""

    # Whether it is the probability of a yes that has to be right, more than that of the likeliest answer.
    judges_positives = False

    def __init__(
        self,
        predictions: Predictions,
        bootstrap: Bootstrap | None = None,
        num_bins: int = NUM_BINS,
        decided: np.ndarray | None = None,
    ) -> None:
        self.predictions, self.num_bins = predictions, num_bins
        self.bootstrap = bootstrap or bootstrap_for(predictions)
        self.decided = predictions.predicted if decided is None else decided

    def compute(self, names: Iterable[str] | None = None) -> dict[str, Estimate]:
        """The named metrics that apply; by default all, with the task's own near the top."""
        if names is None:
            names = [*_FIRST, *(name for owner in type(self).__mro__ for name in vars(owner) if name in REGISTERED)]
        estimates = {name: getattr(self, name)() for name in dict.fromkeys(names) if hasattr(self, name)}
        return {name: estimate for name, estimate in estimates.items() if estimate is not None}

    def rate(self, hits: np.ndarray) -> Estimate:
        return Estimate.of_rate(self.bootstrap.total(hits), self.bootstrap.total(), not self.predictions.is_grouped)

    def mean(self, values: np.ndarray | None) -> Estimate | None:
        return None if values is None else Estimate.from_draws(self.bootstrap.mean(values))

    def bins(self, count: int) -> Binned:
        """Of the probability that has to be right."""
        return (positive_class_bins if self.judges_positives else top_label_bins)(
            self.predictions, self.bootstrap, count
        )

    @cached_property
    def _by_width(self) -> Binned:
        return top_label_bins(self.predictions, self.bootstrap, self.num_bins)

    @cached_property
    def _by_mass(self) -> Binned:
        confidence, count = self.predictions.confidence, self.num_bins
        return Binned(self.bootstrap, confidence, self.predictions.correct, equal_mass_bins(confidence, count), count)

    def _from_nll(self, convert: Callable[[np.ndarray], np.ndarray]) -> Estimate | None:
        nll = self.predictions.nll
        with np.errstate(over="ignore"):
            return None if nll is None else Estimate.from_draws(convert(self.bootstrap.mean(nll)))

    @metric("Accuracy", HIGHER, "The share of answers that are right.")
    def accuracy(self) -> Estimate:
        return self.rate(self.decided == self.predictions.labels)

    @metric("Majority baseline", NEITHER, "The accuracy of always naming the commonest label.")
    def majority_baseline(self) -> Estimate:
        return self.rate(self.predictions.labels == np.bincount(self.predictions.labels).argmax())

    @metric("Cheap baseline", NEITHER, "The accuracy of logistic regression on the same data.")
    def baseline_accuracy(self) -> Estimate | None:
        baseline = self.predictions.baseline
        return None if baseline is None else self.rate(baseline == self.predictions.labels)

    @metric("NLL (nats)", LOWER, "How surprised the model is by the truth. It punishes confident errors.")
    def nll(self) -> Estimate | None:
        return self.mean(self.predictions.nll)

    @metric("NLL (bits)", LOWER, "The same surprise, in bits.")
    def nll_bits(self) -> Estimate | None:
        return self._from_nll(lambda nll: nll / math.log(2))

    @metric("Perplexity", LOWER, "The model is as unsure as a choice among this many equal options.")
    def perplexity(self) -> Estimate | None:
        return self._from_nll(np.exp)

    @metric("Label entropy (nats)", NEITHER, "The NLL of knowing only how common each label is.")
    def label_entropy(self) -> Estimate | None:
        # Among too many tokens to count in each draw, a draw keeps the data's frequencies.
        labels = self.predictions.labels
        return None if self.predictions.nll is None else self.mean(-np.log(np.bincount(labels)[labels] / len(labels)))

    @metric("Brier score", LOWER, "The squared distance of the probabilities from the truth, from 0 to 2.")
    def brier(self) -> Estimate | None:
        return self.mean(self.predictions.brier)

    @metric("Mean entropy (nats)", LOWER, "How spread out the probabilities are.")
    def entropy(self) -> Estimate | None:
        return self.mean(self.predictions.entropy)

    @metric("Mean confidence", NEITHER, "The probability of the top answer. It should equal accuracy.")
    def confidence(self) -> Estimate | None:
        return self.mean(self.predictions.confidence)

    @metric("Confidence − accuracy", NEITHER, "Above 0 it claims too much, and below too little.")
    def overconfidence(self) -> Estimate | None:
        return self.mean(self.predictions.confidence - self.predictions.correct)

    @metric("ECE", LOWER, "Calibration error: the average gap between confidence and being right.")
    def ece(self) -> Estimate:
        return self._by_width.ece()

    @metric("ECE, equal-mass bins", LOWER, "The same, with equally many rows in each range.")
    def ece_equal_mass(self) -> Estimate:
        return self._by_mass.ece()

    @metric("ECE, positive class", LOWER, "Calibration error of the probability of a yes.")
    def ece_positive(self) -> Estimate | None:
        return self.bins(self.num_bins).ece() if self.judges_positives else None

    @metric("MCE", LOWER, "The largest gap in any range of confidence.")
    def mce(self) -> Estimate:
        return self._by_width.mce()

    @metric("Debiased RMS error", LOWER, "The typical gap, less what chance alone would give.")
    def debiased_rms_error(self) -> Estimate:
        return self._by_mass.debiased_rms_error()

    @metric("Risk-coverage area", LOWER, "The error rate of the surest answers, averaged over how many.")
    def aurc(self) -> Estimate:
        return risk_coverage_area(self.bootstrap, self.predictions.confidence, self.predictions.correct)
