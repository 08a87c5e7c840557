"""Measure a run's predictions under its calibration: everything that a report says, apart from how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.evidence import TRAINING
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Desmoothing, Repair, Temperature
from hf_calib.calibration.results import PREFIXES, Results, left_out_in_words
from hf_calib.calibration.thresholds import Sweep
from hf_calib.errors import InputError
from hf_calib.metrics.answers import ANSWERS, GradedAnswers, JudgedAnswers
from hf_calib.metrics.calibration import NUM_BINS, Reliability
from hf_calib.metrics.comparison import FREE_OF_THE_TOKENIZER
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.measures import Measures, bootstrap_for
from hf_calib.metrics.predictions import DIRECTION, SMALLEST_PROBABILITY, USED, Predictions
from hf_calib.outputs.base import Outputs, refusals_in_words, repaired
from hf_calib.reporting.outcomes import (
    AbstentionOutcome,
    SetsOutcome,
    Slice,
    measure_slices,
    slice_rows,
    weak_spots_in_words,
    worst_first,
)
from hf_calib.reporting.suspects import LISTED, Suspect
from hf_calib.types import Json

_SWEEP_POINTS = 200
_OF_EVERY_TASK = ("nll", "perplexity", "accuracy", "confidence", "ece", "brier", "entropy")


def readable_bins(targets: int, most: int) -> int:
    """About the cube root of the targets, so that a bin of a small sample still holds enough to show something."""
    return min(most, max(4, round(targets ** (1 / 3))))


class Metrics:
    """The metrics of one version of the probabilities. `reliability` has fewer bins where there are few rows."""

    def __init__(self, measures: Measures) -> None:
        self.measures = measures

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return self.measures.compute()

    @cached_property
    def reliability(self) -> Reliability:
        return reliability_of(self.measures)

    @cached_property
    def ece_of_a_perfect_model(self) -> float:
        return self.measures.bins(self.measures.num_bins).ece_of_a_perfect_model()


def reliability_of(measures: Measures) -> Reliability:
    return measures.bins(readable_bins(len(measures.predictions.labels), measures.num_bins)).reliability()


@dataclass
class Analysis:
    """The split that is reported on, measured.

    Attributes:
        shipped: The predictions under the repair.
        views: The same data under other probabilities: "calibrated", "repaired", "unrepaired", "desmoothed", and
            "exported" where weights would get another repair, `exported_repair`.
        per_label: As the model would be shipped: for each of several labels, or for each type of entity.
        weak_spots: A sentence on the classes and slices for which the promise clearly fails, if there are any.
    """

    results: Results
    outputs: Outputs
    raw: Metrics
    shipped: Predictions
    views: dict[str, Metrics] = field(default_factory=dict)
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
    weak_spots: str = ""

    @property
    def predictions(self) -> Predictions:
        return self.results.shown

    @property
    def calibration(self) -> Calibration:
        return self.results.calibration

    @property
    def temperature(self) -> float | None:
        """The temperature of the lowest NLL. A record drops it when a repair is folded, and the predictions keep it."""
        was_measured = "calibrated" in self.predictions.views
        return self.predictions.about["temperature"] if was_measured else self.calibration.temperature

    @property
    def threshold(self) -> float | None:
        return self.calibration.threshold

    @property
    def repaired(self) -> Metrics:
        """As the model would be shipped."""
        return self.views.get("repaired", self.raw)

    @property
    def guarantees(self) -> Json:
        outcomes = {"abstention": self.abstention, "sets": self.sets}
        return {name: outcome.as_json() for name, outcome in outcomes.items() if outcome}

    def as_json(self) -> Json:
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

    def _details(self) -> Json:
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
            "weak_spots": self.weak_spots,
            "best_f1_threshold": self.sweep and self.sweep.best_f1_threshold,
            "label_thresholds": thresholds and dict(zip(self.per_label, thresholds, strict=True)),
            "threshold_sweep": self.sweep and self.sweep_rows(_SWEEP_POINTS),
        }
        return {name: value for name, value in details.items() if value}

    def sweep_rows(self, most: int) -> list[dict[str, float]]:
        """The validation data's sweep, thinned evenly by threshold. It keeps the chosen or the best one."""
        sweep = self.sweep
        assert sweep is not None
        wanted = np.append(
            np.linspace(1, 0, most), sweep.best_f1_threshold if self.threshold is None else self.threshold
        )
        places = np.unique(np.searchsorted(-sweep.thresholds, -wanted, "right") - 1)
        columns = {"threshold": sweep.thresholds, "precision": sweep.precision, "recall": sweep.recall, "f1": sweep.f1}
        return [{name: float(values[place]) for name, values in columns.items()} for place in places if place > 0]


def answers_json(
    judged: Mapping[str, JudgedAnswers], levels: Mapping[str, AbstentionOutcome], calibration: Calibration
) -> Json:
    content: Json = {level: each.as_json() for level, each in judged.items()}
    if "answers" in content and calibration.grader is not None:
        content["answers"]["grader"] = calibration.grader.as_json()
    shown = ("threshold", "accepted_share", "error")
    return content | (
        {"levels": {error: {name: each.as_json()[name] for name in shown} for error, each in levels.items()}}
        if levels
        else {}
    )


def _plain(figures: dict[str, Estimate]) -> Json:
    return {name: estimate.as_json() for name, estimate in figures.items()}


def analyse(
    kind: type[Outputs],
    results: Results,
    exported_repair: Repair | None = None,
    *,
    desmooth: float | None = None,
    by: str | None = None,
    num_bins: int = NUM_BINS,
    seed: int = 0,
) -> Analysis:
    """Nothing is fitted here.

    Args:
        exported_repair: The one that weights would get, if that is not the calibration's own.
        desmooth: An ε to show undone.
        by: A column to slice the rows by.
    """
    test, calibration = results.shown, results.calibration
    outputs, shipped, bootstrap = kind(test), repaired(test, calibration), bootstrap_for(test, seed)
    by = by or (DIRECTION if test.about.get("directions") else None)
    groups = slice_rows(test, by) if by else {}
    # A repair keeps the order of a class's probabilities, so thresholds decide alike under every version of them.
    decided = outputs.decided_targets(calibration)
    measures = partial(outputs.measures, bootstrap=bootstrap, num_bins=num_bins, decided=decided)
    analysis = Analysis(results, outputs, Metrics(measures(test)), shipped, {}, exported_repair, sliced_by=by)
    analysis.notes = [
        *calibration.notes,
        *test.notes,
        *_caveats(results, is_repaired=shipped is not test or calibration.folded),
    ]
    for name, view in _views(analysis, desmooth, kind.several_labels).items():
        # Generated texts do not change with a view.
        analysis.views[name] = Metrics(measures(replace(view, texts={}, sentences=None)))

    analysis.judged = _judged_levels(kind(outputs.with_verdicts(calibration.grader)), calibration, bootstrap, num_bins)
    if ANSWERS in analysis.judged:
        answers = _of_untrained_rows(analysis.judged[ANSWERS].answers, test)
        _add_promises(analysis, answers)
        analysis.weak_spots = _weak_spots(analysis, answers, groups)
    if calibration.sets is not None:
        analysis.sets = SetsOutcome.of(calibration.sets, shipped)
    if by:
        changed = None if shipped is test else replace(shipped, columns={})
        slices = measure_slices(groups, analysis.raw.measures, changed, analysis.abstention, analysis.sets, seed)
        analysis.slices = worst_first(slices, by_class=by == "class")
    return analysis


def _judged_levels(
    outputs: Outputs, calibration: Calibration, bootstrap: Bootstrap, num_bins: int
) -> dict[str, JudgedAnswers]:
    """Where there is no `p_correct`, the confidence is judged in its place."""
    judged = {}
    for level in outputs.levels:
        answers = outputs.graded_answers(calibration, level)
        if answers is None or not len(answers.right):
            continue
        if (chances := calibration.p_correct(answers, level)) is None:
            chances = answers.confidence
        if 0 <= chances.min() <= chances.max() <= 1:
            is_fitted = calibration.has_p_correct_for(answers, level)
            judged[level] = JudgedAnswers(answers, chances, is_fitted, bootstrap, num_bins)
    return judged


def _of_untrained_rows(answers: GradedAnswers, rows: Predictions) -> GradedAnswers:
    """Rows that were trained on would flatter the share that is accepted. They stay only if there are no others."""
    is_new = np.array(rows.texts.get(USED, [""] * rows.num_examples))[answers.example] != TRAINING
    return answers.select(is_new) if is_new.any() else answers


def _add_promises(analysis: Analysis, answers: GradedAnswers) -> None:
    """How the promise turns out, and how those of the usual levels would."""
    calibration = analysis.calibration

    def outcome(promise: Abstention) -> AbstentionOutcome:
        return AbstentionOutcome(promise, calibration.scores(answers, promise.on), ~answers.right, answers.example)

    if calibration.abstention is not None:
        analysis.abstention = outcome(calibration.abstention)
    for error, threshold in calibration.levels.items():
        analysis.levels[error] = outcome(Abstention(float(error), 0.95, threshold, 0, on=answers.score_name))


def _weak_spots(analysis: Analysis, answers: GradedAnswers, slices: Mapping[str, np.ndarray]) -> str:
    if (outcome := analysis.abstention) is None or not outcome.accepted.any():
        return ""
    outputs, results = analysis.outputs, analysis.results
    kinds = outputs.classes_of(answers, outputs.references) if outputs.keeps_logits else {}
    if slices and analysis.sliced_by != "class":
        names = np.full(results.shown.num_examples, "", object)
        for name, rows in slices.items():
            names[rows] = name
        kinds[f"the {analysis.sliced_by}"] = names[answers.example].tolist()
    if not kinds:
        return ""
    counted = outcome.accepted & np.isin(answers.example, results.evidence(results.split).distinct)
    return weak_spots_in_words(kinds, ~answers.right, counted, outcome.promise)


def _views(analysis: Analysis, desmooth: float | None, several_labels: bool) -> dict[str, Predictions]:
    test, temperature = analysis.predictions, analysis.calibration.temperature
    views: dict[str, Predictions] = {
        name: test.views[name] for name in ("calibrated", "unrepaired") if name in test.views
    }
    if test.probs is not None and temperature is not None:
        views["calibrated"] = Temperature(temperature).repaired(test)
    if desmooth is not None:
        if test.probs is None or several_labels:
            raise InputError(
                "Desmoothing needs every class's probability. For a translation model, use the recipe's --desmooth."
            )
        views["desmoothed"] = Desmoothing(desmooth).repaired(test)
    if analysis.shipped is not test:
        views["repaired"] = analysis.shipped
        if analysis.exported_repair is not None and analysis.results.record is not None:
            views["exported"] = repaired(test, Calibration(repair=analysis.exported_repair))
    return views


def _caveats(results: Results, is_repaired: bool) -> list[str]:
    test, validation, notes = results.shown, results.predictions.get("validation"), []
    if is_repaired and validation is not None and np.array_equal(validation.confidence, test.confidence):
        notes.append("The repair is measured on the rows that it was fitted on, so its figures are too hopeful.")
    if test.nll is None:
        notes.append("Only the top class's probability is known, so there is no NLL, Brier score or temperature.")
    elif impossible := int((test.nll == -np.log(SMALLEST_PROBABILITY)).sum()):
        notes.append(
            f"{impossible:,} true labels got a probability of 0, which makes the NLL infinite. As in scikit-learn, "
            f"{SMALLEST_PROBABILITY:.1e} stands in for it."
        )
    if refusals := refusals_in_words(test, above_share=0.1):
        notes.append(refusals)
    if left_out := left_out_in_words(results, above_share=0.1):
        notes.append(left_out)
    if len(np.unique(test.labels)) == 1:
        notes.append("Every label is of one class, which leaves some metrics undefined.")
    return notes


def stored_figures(results: Results, analysis: Analysis | None) -> Json:
    """What `all_results.json` holds: the figures that only the model could give, and those of the analysis."""
    record, calibration = results.record or Record(), results.calibration
    figures = {
        name: value for name, value in results.figures.items() if name not in ("abstention", "sets", "threshold")
    }
    settings = {
        "temperature": calibration.temperature,
        "head_temperature": record.head_temperature,
        "smoothing": record.smoothing,
        "repair": calibration.repair and calibration.repair.method,
        "threshold": calibration.threshold,
    }
    figures |= {name: value for name, value in settings.items() if value is not None}
    if analysis is None:
        return figures
    for prefix, metrics in _versions(analysis).items():
        names = [name for name in (*_OF_EVERY_TASK, *analysis.outputs.stored_metrics) if name in metrics]
        figures |= {f"{prefix}_{name}": metrics[name].value for name in names}
        split = next((split for split, own in PREFIXES.items() if own == prefix), results.split)
        figures[f"{prefix}_tokens"] = len(results.predictions[split].labels)
    for level, judged in analysis.judged.items() if analysis.predictions.is_grouped else ():
        figures |= {f"{PREFIXES[results.split]}_{level}_{name}": each.value for name, each in judged.metrics.items()}
    return figures | _repaired_loss(figures, calibration) | analysis.guarantees


def _repaired_loss(figures: Json, calibration: Calibration) -> Json:
    """The smoothed loss needs the model, so under the repair it is known only where that was measured."""
    same = {Repair(): "test_loss", Temperature(calibration.temperature or 1): "test_calibrated_loss"}
    source = next((key for repair, key in same.items() if repair == calibration.remaining_repair), None)
    return {"test_repaired_loss": figures[source]} if source in figures and "test_repaired_nll" in figures else {}


def _versions(analysis: Analysis) -> dict[str, dict[str, Estimate]]:
    """The metrics under each prefix of `all_results.json`."""
    results, calibration = analysis.results, analysis.calibration
    versions = {PREFIXES[results.split]: analysis.raw.metrics}
    if results.split == "validation":
        return versions
    views = {name: view for name, view in analysis.views.items() if name in ("calibrated", "unrepaired")}
    if calibration.repair is not None:  # Whoever reads `test_calibrated_ece` means the model that is shipped.
        views |= dict.fromkeys(("repaired", *views.keys() & {"calibrated"}), analysis.repaired)
    for name, view in views.items():
        versions[f"test_{name}"] = {
            key: value
            for key, value in view.metrics.items()
            if not key.startswith(("baseline_", *FREE_OF_THE_TOKENIZER))
        }
    for split in ("validation", "reserved"):
        if analysis.outputs.keeps_logits and (rows := results.predictions.get(split)) is not None:
            outputs, no_draws = replace(analysis.outputs, predictions=rows), Bootstrap(rows.units, draws=0)
            measures = outputs.measures(rows, no_draws, decided=outputs.decided_targets(calibration))
            versions[PREFIXES[split]] = measures.compute([*_OF_EVERY_TASK, *outputs.stored_metrics])
    return dict(sorted(versions.items(), key=lambda version: version[0].startswith("test")))
