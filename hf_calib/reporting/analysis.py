"""Everything that a report says, apart from how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.thresholds import Sweep
from hf_calib.metrics.answers import JudgedAnswers
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.outcomes import AbstentionOutcome, SetsOutcome, Slice
from hf_calib.reporting.results import Results
from hf_calib.reporting.suspects import LISTED, Suspect

_SWEEP_POINTS = 200


def readable_bins(targets: int, most: int) -> int:
    """About the cube root of the targets, so that a bin of a small sample still holds enough to show something."""
    return min(most, max(4, round(targets ** (1 / 3))))


class Figures:
    """The metrics of one version of the probabilities. `reliability` has fewer bins where there are few rows."""

    def __init__(self, measures: Measures) -> None:
        self.measures, self.metrics = measures, measures.compute()
        self.reliability = reliability_of(measures)
        self.ece_of_a_perfect_model = measures.bins(measures.num_bins).ece_of_a_perfect_model()


def reliability_of(measures: Measures) -> Reliability:
    return measures.bins(readable_bins(len(measures.predictions.labels), measures.num_bins)).reliability()


@dataclass
class Analysis:
    """
    Attributes:
        shipped: The predictions under the repair.
        views: The same data under other probabilities: "calibrated", "repaired", "unrepaired", "desmoothed", and
            "exported" where weights would get another repair, `exported_repair`.
        per_label: As the model would be shipped: for each of several labels, or for each type of entity.
    """

    results: Results
    raw: Figures
    shipped: Predictions
    views: dict[str, Figures] = field(default_factory=dict)
    exported_repair: Repair | None = None
    per_class: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    per_label: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    sweep: Sweep | None = None
    abstention: AbstentionOutcome | None = None
    judged: dict[str, JudgedAnswers] = field(default_factory=dict)
    levels: dict[str, AbstentionOutcome] = field(default_factory=dict)
    sets: SetsOutcome | None = None
    sliced_by: str | None = None
    slices: dict[str, Slice] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    suspects: list[Suspect] | None = None

    @property
    def predictions(self) -> Predictions:
        return self.results.shown

    @property
    def calibration(self) -> Calibration:
        return self.results.calibration

    @property
    def temperature(self) -> float | None:
        """That of the lowest NLL. A record drops it when a repair is folded, and the predictions keep it."""
        was_measured = "calibrated" in self.predictions.views
        return self.predictions.about["temperature"] if was_measured else self.calibration.temperature

    @property
    def threshold(self) -> float | None:
        return self.calibration.threshold

    @property
    def repaired(self) -> Figures:
        """As the model would be shipped."""
        return self.views.get("repaired", self.raw)

    @property
    def guarantees(self) -> dict[str, Any]:
        outcomes = {"abstention": self.abstention, "sets": self.sets}
        return {name: outcome.as_json() for name, outcome in outcomes.items() if outcome}

    def as_json(self) -> dict[str, Any]:
        content = {"targets": len(self.predictions.labels), "metrics": _plain(self.raw.metrics)}
        content["ece_of_a_perfect_model"] = self.raw.ece_of_a_perfect_model
        if self.temperature is not None or self.threshold is not None:
            content |= {"temperature": self.temperature, "threshold": self.threshold}
            content["repaired_threshold"] = self.calibration.repaired_threshold
        content |= {name: _plain(view.metrics) for name, view in self.views.items() if name != "repaired"}
        if (repair := self.calibration.repair) is not None:
            more = {"folded": self.calibration.folded, "held_out": self.calibration.held_out}
            more["ece_of_a_perfect_model"] = self.repaired.ece_of_a_perfect_model
            content["repair"] = repair.as_json() | {"metrics": _plain(self.repaired.metrics)} | more
        content |= answers_json(self.judged, self.levels, self.calibration)
        return content | self.guarantees | self._details() | {"notes": self.notes}

    def _details(self) -> dict[str, Any]:
        thresholds = self.calibration.label_thresholds
        details = {
            "slices": {
                name: {"examples": part.examples, "too_small": part.is_too_small, "metrics": _plain(part.metrics)}
                | _plain(part.outcomes)
                for name, part in self.slices.items()
            },
            "per_class": {name: _plain(figures) for name, figures in self.per_class.items()},
            "suspect_labels": self.suspects is not None
            and {"rows": len(self.suspects), "most_doubtful": self.suspects[:LISTED]},
            "per_label": {name: _plain(figures) for name, figures in self.per_label.items()},
            "label_thresholds": thresholds and dict(zip(self.per_label, thresholds, strict=True)),
            "threshold_sweep": self.sweep and self.sweep_rows(_SWEEP_POINTS),
        }
        return {name: value for name, value in details.items() if value}

    def sweep_rows(self, most: int) -> list[dict[str, float]]:
        """The validation data's sweep, thinned evenly by threshold. The chosen threshold is always in it."""
        sweep = self.sweep
        assert sweep is not None
        wanted = np.append(np.linspace(1, 0, most), self.threshold or 0)
        places = np.unique(np.searchsorted(-sweep.thresholds, -wanted, "right") - 1)
        columns = {"threshold": sweep.thresholds, "precision": sweep.precision, "recall": sweep.recall, "f1": sweep.f1}
        return [{name: float(values[place]) for name, values in columns.items()} for place in places if place > 0]


def answers_json(
    judged: Mapping[str, JudgedAnswers], levels: Mapping[str, AbstentionOutcome], calibration: Calibration
) -> dict[str, Any]:
    content: dict[str, Any] = {level: each.as_json() for level, each in judged.items()}
    if "answers" in content and calibration.grader is not None:
        content["answers"]["grader"] = calibration.grader.as_json()
    shown = ("threshold", "accepted_share", "error")
    return content | (
        {"levels": {error: {name: each.as_json()[name] for name in shown} for error, each in levels.items()}}
        if levels
        else {}
    )


def _plain(figures: dict[str, Estimate]) -> dict[str, Any]:
    return {name: estimate.as_json() for name, estimate in figures.items()}
