"""Measure a run's predictions under its calibration. Nothing is fitted here."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.desmoothing import Desmoothing
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.errors import InputError
from hf_calib.metrics.answers import JudgedAnswers
from hf_calib.metrics.calibration import NUM_BINS
from hf_calib.metrics.comparison import FREE_OF_THE_TOKENIZER
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.measures import Measures, bootstrap_for
from hf_calib.metrics.predictions import SMALLEST_PROBABILITY, Predictions
from hf_calib.reporting.analysis import Analysis, Figures
from hf_calib.reporting.outcomes import AbstentionOutcome, SetsOutcome, measure_slices, slice_rows, worst_first
from hf_calib.reporting.results import PREFIXES, Results
from hf_calib.run.independence import left_out_in_words
from hf_calib.run.promises import score_name, scores_of
from hf_calib.run.reasons import refusals_in_words
from hf_calib.run.task import ANSWERS, Task
from hf_calib.run.views import repaired

_OF_EVERY_TASK = ("nll", "perplexity", "accuracy", "confidence", "ece", "brier", "entropy")


def measures_of(
    task: Task,
    predictions: Predictions,
    calibration: Calibration,
    bootstrap: Bootstrap | None = None,
    num_bins: int = NUM_BINS,
) -> Measures:
    """As the model would be shipped: under the repair, and with its thresholds' decisions."""
    decided = task.decide(predictions, calibration)
    return task.measures(predictions)(repaired(predictions, calibration), bootstrap, num_bins, decided)


def analyse(
    task: Task,
    results: Results,
    *,
    desmooth: float | None = None,
    by: str | None = None,
    num_bins: int = NUM_BINS,
    seed: int = 0,
) -> Analysis:
    test, calibration = results.shown, results.calibration
    groups = slice_rows(test, by) if by else {}
    # A repair keeps the order of a class's probabilities, so thresholds decide alike under every version of them.
    bootstrap, decided, shipped = bootstrap_for(test, seed), task.decide(test, calibration), repaired(test, calibration)
    measures = partial(task.measures(test), bootstrap=bootstrap, num_bins=num_bins, decided=decided)
    analysis = Analysis(results, Figures(measures(test)), shipped, sliced_by=by)
    analysis.notes = [*calibration.notes, *test.notes, *_caveats(results)]
    if task.can_fold and (to_fold := task.repairs_to_fold(calibration)[0]) != calibration.remaining_repair:
        analysis.exported_repair = to_fold
    for name, view in _views(analysis, desmooth, task.several_labels).items():
        # Generated texts do not change with a view.
        analysis.views[name] = Figures(measures(replace(view, texts={}, sentences=None)))

    analysis.judged = judged_levels(task, test, calibration, bootstrap, num_bins)
    analysis.abstention, analysis.levels = promise_outcomes(analysis.judged, calibration)
    if calibration.sets is not None:
        analysis.sets = SetsOutcome.of(calibration.sets, shipped)
    task.add_details(analysis)
    if by:
        changed = None if shipped is test else replace(shipped, columns={})
        slices = measure_slices(groups, analysis.raw.measures, changed, analysis.abstention, analysis.sets, seed)
        analysis.slices = worst_first(slices, by_class=by == "class")
    return analysis


def judged_levels(
    task: Task, test: Predictions, calibration: Calibration, bootstrap: Bootstrap, num_bins: int
) -> dict[str, JudgedAnswers]:
    """Where no `p_correct` was fitted, the confidence is judged in its place."""
    judged, test = {}, task.graded(test, calibration.grader)
    for level in task.levels:
        answers, fitted = task.judged_answers(test, calibration, level), calibration.correctness.get(level)
        if answers is None or not len(answers.right):
            continue
        if fitted is not None and fitted.weights.keys() <= answers.signals.keys():
            judged[level] = JudgedAnswers(
                answers, fitted.chance(answers.signals, answers.broken), True, bootstrap, num_bins
            )
        elif 0 <= answers.confidence.min() <= answers.confidence.max() <= 1:
            judged[level] = JudgedAnswers(answers, answers.confidence, False, bootstrap, num_bins)
    return judged


def promise_outcomes(
    judged: dict[str, JudgedAnswers], calibration: Calibration
) -> tuple[AbstentionOutcome | None, dict[str, AbstentionOutcome]]:
    """How the promise turns out, and how those of the usual levels would."""
    if ANSWERS not in judged:
        return None, {}
    answers = judged[ANSWERS].answers

    def outcome(promise: Abstention) -> AbstentionOutcome:
        return AbstentionOutcome(promise, scores_of(answers, calibration, promise.on), ~answers.right, answers.example)

    usual = {
        error: Abstention(float(error), 0.95, threshold, 0, on=score_name(answers))
        for error, threshold in calibration.levels.items()
    }
    return outcome(calibration.abstention) if calibration.abstention else None, {
        error: outcome(each) for error, each in usual.items()
    }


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


def _caveats(results: Results) -> list[str]:
    test, validation, notes = results.shown, results.predictions.get("validation"), []
    if validation is not None and np.array_equal(validation.confidence, test.confidence):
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


def stored_figures(task: Task, results: Results, analysis: Analysis | None) -> dict[str, Any]:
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
    for prefix, metrics in _versions(task, analysis).items():
        names = [name for name in (*_OF_EVERY_TASK, *task.stored_metrics) if name in metrics]
        figures |= {f"{prefix}_{name}": metrics[name].value for name in names}
        split = next((split for split, own in PREFIXES.items() if own == prefix), results.split)
        figures[f"{prefix}_tokens"] = len(results.predictions[split].labels)
    for level, judged in analysis.judged.items() if analysis.predictions.is_grouped else ():
        figures |= {f"{PREFIXES[results.split]}_{level}_{name}": each.value for name, each in judged.metrics.items()}
    return figures | _repaired_loss(figures, calibration) | analysis.guarantees


def _repaired_loss(figures: dict[str, Any], calibration: Calibration) -> dict[str, Any]:
    """The smoothed loss needs the model, so under the repair it is known only where that was measured."""
    same = {Repair(): "test_loss", Temperature(calibration.temperature or 1): "test_calibrated_loss"}
    source = next((key for repair, key in same.items() if repair == calibration.remaining_repair), None)
    return {"test_repaired_loss": figures[source]} if source in figures and "test_repaired_nll" in figures else {}


def _versions(task: Task, analysis: Analysis) -> dict[str, dict[str, Estimate]]:
    """The metrics under each prefix of `all_results.json`."""
    results, calibration = analysis.results, analysis.calibration
    versions = {PREFIXES[results.split]: analysis.raw.metrics}
    if results.split == "validation":
        return versions
    views = {name: view for name, view in analysis.views.items() if name in ("calibrated", "unrepaired")}
    if calibration.repair is not None:
        views["repaired"] = analysis.repaired
    for name, view in views.items():
        versions[f"test_{name}"] = {
            key: value
            for key, value in view.metrics.items()
            if not key.startswith(("baseline_", *FREE_OF_THE_TOKENIZER))
        }
    for split in ("validation", "reserved"):
        if task.keeps_logits and (rows := results.predictions.get(split)) is not None:
            measures = task.measures(rows)(rows, Bootstrap(rows.units, draws=0), decided=task.decide(rows, calibration))
            versions[PREFIXES[split]] = measures.compute([*_OF_EVERY_TASK, *task.stored_metrics])
    return dict(sorted(versions.items(), key=lambda version: version[0].startswith("test")))
