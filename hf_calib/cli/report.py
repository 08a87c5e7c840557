"""`hf-calib report`."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

from hf_calib.api.reports import results_of
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.cli import gates
from hf_calib.cli.predictions import check_measuring_flags
from hf_calib.cli.printing import show
from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.prediction_files import is_outputs, read_predictions_or_outputs
from hf_calib.io.writing import check_output
from hf_calib.reporting.page import render
from hf_calib.reporting.results import Results
from hf_calib.reporting.suspects import write_suspects
from hf_calib.run.analysis import analyse
from hf_calib.run.finish import finish
from hf_calib.run.fitting import fit, sets_conditions
from hf_calib.run.out_of_scope import out_of_scope_scorer
from hf_calib.run.report import report_page, report_text
from hf_calib.run.task import Task
from hf_calib.tasks import task_of_results
from hf_calib.tools.outputs_report import report_on_outputs


def report(flags: Namespace) -> None:
    path, form, request = flags.predictions, PredictionFormat.from_flags(flags), ThresholdRequest.from_flags(flags)
    check_measuring_flags(flags, path, flags.validation)
    required = [gates.Gate.parse(rule) for rule in flags.require]
    if flags.threshold is not None and (request.threshold_rule or not 0 <= flags.threshold <= 1):
        raise InputError("--threshold must lie in [0, 1], and cannot go with a rule for choosing one.")
    if flags.suspects:
        inputs = [path, flags.validation, flags.labels, flags.validation_labels]
        check_output(flags.suspects, inputs, flags.overwrite, "--suspects")
    Record.find(path)  # A run from a newer release is refused whole.
    repeated = _repeated(flags, form, request)
    form.verdict_column = request.correct_column
    results = results_of(path, read_predictions_or_outputs(path, form), form, flags.validation, flags.validation_labels)
    if is_outputs(results.shown):
        content, text = _of_outputs(results, flags, request)
    else:
        content, text = _of_predictions(results, flags, request, repeated, required)
    checked = [gate.check(content) for gate in required]
    content |= {"gates": checked} if checked else {}
    show(json.dumps(content, indent=2, allow_nan=False) if flags.json else text)
    gates.close(checked)


def _of_predictions(
    results: Results, flags: Namespace, request: ThresholdRequest, repeated: list[str], required: list[gates.Gate]
) -> tuple[dict[str, Any], str]:
    task = task_of_results(results)
    task.check(request, results.shown)
    task.group_column = request.group_column or task.group_column
    if flags.threshold is not None and not results.shown.is_binary:
        raise InputError("A threshold needs the probabilities of exactly two classes.")
    results = replace(
        results, calibration=fit(task, results, request, flags.threshold, out_of_scope_scorer(task, results, request))
    )
    analysis = analyse(task, results, desmooth=flags.desmooth, by=flags.by, num_bins=flags.bins, seed=flags.seed)
    if flags.suspects and analysis.suspects is None:
        raise InputError("--suspects needs one class a row, and the probability of every class. Leave it out.")

    if results.record is not None and (flags.store or _is_decision(request)) and not flags.no_store:
        passes = all(gate.check(analysis.as_json())["passed"] for gate in required)
        analysis.notes.append(_why_not_stored(results, flags, passes) or _store(task, results, flags))
    elif results.record is not None and _differs(results.record.calibration, results.calibration):
        analysis.notes.append(
            "The run itself keeps another repair or threshold, which export and predict use. To store this one, "
            "add --store."
        )
    text = report_text(task, analysis, repeated)
    if flags.suspects:
        write_suspects(flags.suspects, suspects := analysis.suspects or [])
        text += f"\n\nWrote the {len(suspects):,} rows that are worth a second look to {flags.suspects}."
    if flags.html:
        write_text(
            flags.html, report_page(f"Calibration of {results.path.absolute().name}", task, analysis, flags=repeated)
        )
    return analysis.as_json(), text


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
    finish(task, replace(results, predictions=own, record=record))
    return f"This is now stored in {results.path}, for export and predict. Its results, page and card say the same."


def _is_decision(request: ThresholdRequest) -> bool:
    promises_threshold = request.threshold_rule is not None and request.threshold_rule.guaranteed_at
    return bool(request.wants_guarantee or promises_threshold or sets_conditions(request) or request.repair != "auto")


def _of_outputs(results: Results, flags: Namespace, request: Request) -> tuple[dict[str, Any], str]:
    unfit = (
        flags.by,
        flags.suspects,
        request.coverage,
        request.threshold_rule,
        flags.threshold,
        request.out_of_scope_file,
    )
    if any(unfit) or request.repair != "auto":
        raise InputError(
            "A table of outputs has no classes. It takes --validation, a grader, --max_error and --require."
        )
    made = report_on_outputs(results, request, flags.bins, flags.seed)
    if flags.html:
        write_text(flags.html, render(f"Outputs in {flags.predictions.name}", made.findings, made.sections))
    return made.content, made.text
