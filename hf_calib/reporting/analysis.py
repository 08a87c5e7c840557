"""Everything that a report says, computed apart from how it is shown."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_calib.errors import InputError
from hf_calib.metrics.calibration import NUM_BINS, Reliability
from hf_calib.metrics.decisions import ClassCounts
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.predictions import SMALLEST_PROBABILITY, Predictions
from hf_calib.metrics.summary import bootstrap_for, summarise, top_label_bins
from hf_calib.metrics.temperature import fit_temperature
from hf_calib.metrics.thresholds import Sweep, ThresholdRule

_SWEEP_POINTS = 200


@dataclass
class Measured:
    metrics: dict[str, Estimate]
    reliability: Reliability


@dataclass
class Analysis:
    """`repaired` has the figures after "calibrated" (temperature scaling) and "desmoothed", where those were made."""

    predictions: Predictions
    decided: np.ndarray
    raw: Measured
    num_bins: int
    repaired: dict[str, Measured] = field(default_factory=dict)
    per_class: dict[int, dict[str, Estimate]] = field(default_factory=dict)
    temperature: float | None = None
    threshold: float | None = None
    rule: ThresholdRule | None = None
    sweep: Sweep | None = None
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        def plain(figures: dict[str, Estimate]) -> dict[str, Any]:
            return {name: estimate.as_json() for name, estimate in figures.items()}

        content = {"targets": len(self.decided), "metrics": plain(self.raw.metrics)}
        if self.temperature is not None:
            content |= {"temperature": self.temperature, "threshold": self.threshold}
        content |= {name: plain(measured.metrics) for name, measured in self.repaired.items()}
        if self.per_class:
            content["per_class"] = {
                self.predictions.name_of(label): plain(each) for label, each in self.per_class.items()
            }
        if self.sweep is not None:
            content["threshold_sweep"] = self.sweep_rows(_SWEEP_POINTS)
        return content | {"notes": self.notes}

    def sweep_rows(self, most: int) -> list[dict[str, float]]:
        """The validation data's sweep, thinned evenly by threshold. The chosen threshold is always in it."""
        sweep = self.sweep
        assert sweep is not None
        wanted = np.append(np.linspace(1, 0, most), self.threshold or 0)
        places = np.unique(np.searchsorted(-sweep.thresholds, -wanted, "right") - 1)
        columns = {"threshold": sweep.thresholds, "precision": sweep.precision, "recall": sweep.recall, "f1": sweep.f1}
        return [{name: float(values[place]) for name, values in columns.items()} for place in places if place > 0]


def analyse(
    test: Predictions,
    validation: Predictions | None = None,
    *,
    rule: ThresholdRule | None = None,
    threshold: float | None = None,
    desmooth: float | None = None,
    num_bins: int = NUM_BINS,
    seed: int = 0,
) -> Analysis:
    """The temperature, and a threshold that is not given, are chosen on `validation` alone."""
    notes, versions = [], {"raw": test}
    temperature, sweep = None, None
    if (threshold is not None or rule is not None) and not test.is_binary:
        raise InputError("A threshold needs the probabilities of exactly two classes.")
    if rule is not None and validation is None:
        raise InputError("A threshold is chosen on validation data. Give --validation, or a --threshold of your own.")
    if test.calibrated is not None:
        versions["calibrated"], temperature = test.calibrated, test.about["temperature"]
    elif validation is not None and (test.probs is None or validation.probs is None):
        notes.append("No temperature was fitted: that needs every class's probability, and only the top one is known.")
    elif validation is not None:
        validation = validation.in_class_order(test.classes)
        _check_same_classes(test, validation)
        temperature = fit_temperature(validation.log_probs(), validation.labels)
        versions["calibrated"] = test.with_logits(test.log_probs() / temperature)
        if np.array_equal(validation.confidence, test.confidence):
            notes.append("The validation data is the test data, so the repaired figures are too hopeful.")
        if test.is_binary and threshold is None:
            rule, sweep, threshold = _choose_threshold(validation, rule, notes)
    if desmooth is not None:
        versions["desmoothed"] = _desmoothed(test, desmooth)
    decided = (
        test.predicted if threshold is None or test.probs is None else (test.probs[:, 1] >= threshold).astype(np.int64)
    )
    bootstrap = bootstrap_for(test, seed)
    measured = {
        name: Measured(
            summarise(each, bootstrap, num_bins, decided), top_label_bins(each, bootstrap, num_bins).reliability()
        )
        for name, each in versions.items()
    }
    per_class = {}
    if not test.is_tokens:
        counts = ClassCounts(bootstrap, test.labels, decided, test.num_classes)
        per_class = {label: counts.of_class(label) for label in range(test.num_classes)}
    raw = measured.pop("raw")
    return Analysis(
        test, decided, raw, num_bins, measured, per_class, temperature, threshold, rule, sweep, notes + _caveats(test)
    )


def _choose_threshold(validation: Predictions, rule: ThresholdRule | None, notes: list[str]) -> tuple[Any, Any, Any]:
    assert validation.probs is not None
    if len(np.unique(validation.labels)) < 2:
        notes.append("No threshold was chosen, since the validation data has only one class. 0.5 is used.")
        return None, None, None
    rule, sweep = rule or ThresholdRule(), Sweep(validation.probs[:, 1], validation.labels == 1)
    return rule, sweep, rule.choose(sweep)


def _check_same_classes(test: Predictions, validation: Predictions) -> None:
    names = [[name.casefold() for name in each.classes] for each in (test, validation)]
    are_named = not any(all(map(str.isdigit, each)) for each in names)
    if test.num_classes != validation.num_classes or (are_named and names[0] != names[1]):
        raise InputError(
            f"The test data has {test.num_classes} classes ({', '.join(test.classes[:5])}) and the validation data "
            f"{validation.num_classes} ({', '.join(validation.classes[:5])}). Give predictions of the same model."
        )


def _desmoothed(test: Predictions, smoothing: float) -> Predictions:
    if test.probs is None:
        raise InputError(
            "Desmoothing needs every class's probability. For a translation model, use the recipe's --desmooth."
        )
    import torch

    from hf_calib.metrics.desmoothing import Desmoother

    return test.with_logits(Desmoother(smoothing).log_probs(torch.from_numpy(test.log_probs())).numpy())


def _caveats(test: Predictions) -> list[str]:
    notes = []
    if test.nll is None:
        notes.append("Only the top class's probability is known, so there is no NLL, Brier score or class-wise ECE.")
    elif impossible := int((test.nll == -np.log(SMALLEST_PROBABILITY)).sum()):
        notes.append(
            f"{impossible:,} true labels got a probability of 0, which makes the NLL infinite. As in scikit-learn, "
            f"{SMALLEST_PROBABILITY:.1e} stands in for it."
        )
    if test.is_binary and test.name_of(1) != "1":
        notes.append(f"Precision, recall and F1 are those of the class {test.name_of(1)!r}.")
    if len(np.unique(test.labels)) == 1:
        notes.append("Every label is of one class, which leaves some metrics undefined.")
    return notes
