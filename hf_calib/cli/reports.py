"""The commands that work from stored predictions: `report` and `compare`."""

import json
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.calibration.results import Results
from hf_calib.cli.output import Gate, close_gates
from hf_calib.errors import InputError, show
from hf_calib.io.atomic import write_text
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.writing import check_output, check_page
from hf_calib.metrics import comparison
from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.measures import Measures, bootstrap_for
from hf_calib.metrics.names import METRICS, better
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from hf_calib.outputs.text import NO_CLASSES
from hf_calib.reporting import tables
from hf_calib.reporting.findings import verdicts
from hf_calib.reporting.page import comparison_page
from hf_calib.reporting.report import Reporter
from hf_calib.reporting.suspects import write_suspects
from hf_calib.runs.fitting import fit, sets_conditions
from hf_calib.runs.reports import read_results
from hf_calib.runs.run import Run, reporter_of
from hf_calib.tasks.registry import task_of_results
from hf_calib.tasks.task import Task
from hf_calib.types import Json

_MOST_BINS = 1000


def check_measuring_flags(flags: Namespace, *inputs: Path | None) -> None:
    if not 1 <= flags.bins <= _MOST_BINS or flags.seed < 0:
        raise InputError(f"--bins must lie between 1 and {_MOST_BINS}, and --seed must not be negative.")
    check_page(flags.html, inputs)


def report(flags: Namespace) -> None:
    path, form, request = flags.predictions, PredictionFormat.from_flags(flags), ThresholdRequest.from_flags(flags)
    check_measuring_flags(flags, path, flags.validation)
    required = [Gate.parse(rule) for rule in flags.require]
    if flags.threshold is not None and (request.threshold_rule or not 0 <= flags.threshold <= 1):
        raise InputError("--threshold must lie in [0, 1], and cannot go with a rule for choosing one.")
    if flags.suspects:
        inputs = [path, flags.validation, flags.labels, flags.validation_labels]
        check_output(flags.suspects, inputs, flags.overwrite, "--suspects")
    repeated = _repeated(flags, form, request)
    form.verdict_column = request.correct_column
    stores = Record.find(path) is not None and (flags.store or _is_decision(request)) and not flags.no_store
    with Run(path).locked() if stores else nullcontext():
        results = read_results(path, form, flags.validation, flags.validation_labels, allows_texts=True)
        task = _checked_task(results, flags, request)
        results = replace(results, calibration=fit(task, results, request, flags.threshold))
        options = {"desmooth": flags.desmooth, "by": flags.by, "num_bins": flags.bins, "seed": flags.seed}
        reporter = reporter_of(task, results, repeated, **options)
        if flags.suspects and reporter.analysis.suspects is None:
            raise InputError("--suspects needs one class a row, and the probability of every class. Leave it out.")
        checked = [gate.check(reporter.as_json()) for gate in required]
        if stores:
            passes = all(gate["passed"] for gate in checked)
            reporter.analysis.notes.append(_why_not_stored(results, flags, passes) or _store(task, results, flags))
        elif results.record is not None and _differs(results.record.calibration, results.calibration):
            reporter.analysis.notes.append(
                "The run itself keeps another repair or threshold, which export and predict use. To store this one, "
                "add --store."
            )
    _write_report(reporter, flags, checked)
    close_gates(checked)


def _checked_task(results: Results, flags: Namespace, request: ThresholdRequest) -> Task:
    task = task_of_results(results)
    if not task.outputs.has_targets and (flags.by or flags.suspects or flags.threshold or flags.desmooth):
        raise InputError(NO_CLASSES)
    task.outputs(results.shown).check_fit(request)
    if flags.threshold is not None and not results.shown.is_binary:
        raise InputError("A threshold needs the probabilities of exactly two classes.")
    return replace(task, group_column=request.group_column or task.group_column)


def _write_report(reporter: Reporter, flags: Namespace, checked: list[Json]) -> None:
    """The files that the flags ask for, and the report on standard output."""
    remark = ""
    if flags.suspects:
        write_suspects(flags.suspects, suspects := reporter.analysis.suspects or [])
        remark = f"\nWrote the {len(suspects):,} rows that are worth a second look to {flags.suspects}."
    if flags.html:
        write_text(flags.html, reporter.page(f"Calibration of {flags.predictions.absolute().name}"))
    if flags.json:
        show(json.dumps(reporter.as_json() | ({"gates": checked} if checked else {}), indent=2, allow_nan=False))
    else:
        show((reporter.text() if flags.verbose else reporter.brief()) + remark)


def _repeated(flags: Namespace, *settings: Any) -> list[str]:
    """The flags that a next command on the same file needs too."""
    given = {"validation": flags.validation, "validation_labels": flags.validation_labels, "threshold": flags.threshold}
    for each in settings:
        given |= {name: value for name, value in vars(each).items() if value != getattr(type(each), name)}
    words = []
    for name, value in given.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [] if value is None else [f"--{name}", *map(str, values)]
    return words


def _differs(stored: Calibration, now: Calibration) -> bool:
    decisions = ("threshold", "label_thresholds", "abstention", "sets")
    return stored.repair not in (None, now.repair) or any(
        getattr(stored, name) != getattr(now, name) for name in decisions
    )


def _why_not_stored(results: Results, flags: Namespace, passes_gates: bool) -> str:
    assert results.record is not None
    before, now = results.record.calibration, results.calibration
    had_promise, has_promise = (
        each.abstention is not None and each.abstention.threshold is not None for each in (before, now)
    )
    if not passes_gates:
        return "Nothing was stored in the run, since a --require failed."
    if now.grader is not None and now.grader.is_function and results.shown.about.get("grader") != now.grader.as_json():
        return "Nothing was stored, since the run lacks this grader's verdicts. Give --grader to hf-calib calibrate."
    if flags.positive_label:
        return "Nothing was stored in the run, since --positive_label may have reordered its classes."
    if (had_promise and not has_promise) or (before.sets and not now.sets):
        return "Nothing was stored: the run keeps its earlier guarantee, which export and predict use."
    return ""


def _store(task: Task, results: Results, flags: Namespace) -> str:
    own = Results.load(results.path).predictions if flags.validation else results.predictions
    record = results.record
    assert record is not None
    if task.group_column and not flags.validation:  # Whatever sets the promise again must know the groups.
        record = replace(record, task=record.task | {"group_column": task.group_column})
    Run(results.path).finish(task, replace(results, predictions=own, record=record))
    return f"This is now stored in {results.path}, for export and predict. Its results, page and card say the same."


def _is_decision(request: ThresholdRequest) -> bool:
    promises_threshold = request.threshold_rule is not None and request.threshold_rule.guaranteed_at
    return bool(request.wants_guarantee or promises_threshold or sets_conditions(request) or request.repair != "auto")


def compare(flags: Namespace) -> None:
    check_measuring_flags(flags, flags.a, flags.b, *(flags.validation or ()))
    gated = _gated_metrics(flags.fail_if_worse)
    sides = zip((flags.a, flags.b), flags.validation or (None, None), strict=True)
    (task, a), (other_task, b) = (_side(path, validation, flags) for path, validation in sides)
    comparison.check_same_examples(a.shown, b.shown.in_class_order(a.shown.classes))
    measures = {"A": _measures(task, a, a.shown, flags), "B": _measures(other_task, b, a.shown, flags)}
    result = comparison.compare(measures["A"], measures["B"], also=[*task.outputs.compared_metrics, *gated])
    result.notes.extend(_notes({"A": a, "B": b}, flags, measures["A"].judges_positives))
    checked = [_gate(result, name) for name in gated]
    if flags.html:
        title = f"A: {flags.a.absolute().name}, against B: {flags.b.absolute().name}"
        write_text(flags.html, comparison_page(title, result, measures, verdicts(result)))
    if flags.json:
        show(json.dumps(asdict(result) | ({"gates": checked} if checked else {}), indent=2, allow_nan=False))
    else:
        table = tables.text_table(tables.comparison_table(result))
        show(f"A: {flags.a}\nB: {flags.b}\n\n{table}\n\n{tables.bullets(verdicts(result))}")
    close_gates(checked)


def _gated_metrics(asked: list[str]) -> list[str]:
    # The largest gap and the debiased error have no paired draws, so a gate on them could never fail.
    known = [name for name in METRICS if better(name) and name not in ("loss", "mce", "debiased_rms_error")]
    if unknown := [name for name in asked if name.casefold() not in known]:
        raise InputError(f"--fail_if_worse {unknown[0]}: choose from {', '.join(known)}.")
    return [name.casefold() for name in asked]


def _side(path: Path, validation: Path | None, flags: Namespace) -> tuple[Task, Results]:
    """With the calibration that it is compared under."""
    form = PredictionFormat.from_flags(flags)
    results = read_results(path, form, validation, flags.validation_labels)
    task = task_of_results(results)
    if not (flags.repaired or validation):
        return task, replace(results, calibration=Calibration())
    if results.record is None and "validation" not in results.predictions:
        raise InputError(f"{path} has no repair of its own. Give both sides' validation predictions: --validation A B.")
    return task, replace(results, calibration=fit(task, results, Request()))


def _measures(task: Task, side: Results, first: Predictions, flags: Namespace) -> Measures:
    """In the first side's order of classes, and under the same draws."""
    own, decided = side.shown, task.outputs(side.shown).decided_targets(side.calibration)
    shipped = repaired(own, side.calibration)
    shipped = replace(shipped, sentences=own.sentences).in_class_order(first.classes)
    if decided is not None and shipped.classes != own.classes:
        decided = np.array([shipped.classes.index(name) for name in own.classes])[decided]
    return task.outputs(shipped).measures(shipped, bootstrap_for(shipped, flags.seed), flags.bins, decided)


def _notes(sides: dict[str, Results], flags: Namespace, judges_positives: bool) -> list[str]:
    notes = [f"{name}: {note}" for name, side in sides.items() for note in side.shown.notes]
    if flags.repaired or flags.validation:
        for name, calibration in ((name, side.calibration) for name, side in sides.items()):
            at = (
                ""
                if calibration.threshold is None
                else f", and decides at its threshold of {calibration.threshold:.4g}"
            )
            notes.append(f"{name} is shown with {calibration.repair or calibration.remaining_repair}{at}.")
    elif judges_positives:
        notes.append(
            "Both sides decide at a probability of 0.5. For each one's own threshold and repair, add --repaired."
        )
    return notes


def _gate(result: Comparison, name: str) -> Json:
    if name not in result.metrics or result.metrics[name].low is None:
        raise InputError(
            f"--fail_if_worse {name}: these predictions do not have it. Choose from {', '.join(result.metrics)}."
        )
    rule = f"B is not clearly worse than A in {name}, by A minus B"
    return {"rule": rule, "value": result.metrics[name].difference, "passed": result.metrics[name].verdict != "A"}
