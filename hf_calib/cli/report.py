"""`hf-calib report`."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.cli import gates
from hf_calib.cli.predictions import check_measuring_flags, results_of
from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.prediction_files import read_predictions_or_sentences
from hf_calib.io.writing import check_output
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.sentences import Sentences, rejection_ratio
from hf_calib.reporting.findings import abstention_in_words, in_paragraphs, sentence_ranking
from hf_calib.reporting.outcomes import AbstentionOutcome
from hf_calib.reporting.page import Finding, render, sentence_section
from hf_calib.reporting.results import Results
from hf_calib.reporting.suspects import write_suspects
from hf_calib.run.analysis import analyse
from hf_calib.run.finish import finish
from hf_calib.run.fitting import fit
from hf_calib.run.report import report_page, report_text
from hf_calib.run.task import Task
from hf_calib.tasks import task_of_results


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
    test = read_predictions_or_sentences(path, form)
    if isinstance(test, Sentences):
        content, text = _of_sentences(test, flags, form, request)
    else:
        results = results_of(path, test, form, flags.validation, flags.validation_labels)
        content, text = _of_predictions(results, flags, request, _repeated(flags, form, request), required)
    checked = [gate.check(content) for gate in required]
    content |= {"gates": checked} if checked else {}
    print(json.dumps(content, indent=2, allow_nan=False) if flags.json else text)
    gates.close(checked)


def _of_predictions(
    results: Results, flags: Namespace, request: ThresholdRequest, repeated: list[str], required: list[gates.Gate]
) -> tuple[dict[str, Any], str]:
    task = task_of_results(results)
    task.check(request, results.shown)
    if flags.threshold is not None and not results.shown.is_binary:
        raise InputError("A threshold needs the probabilities of exactly two classes.")
    results = replace(results, calibration=fit(task, results, request, flags.threshold))
    analysis = analyse(task, results, desmooth=flags.desmooth, by=flags.by, num_bins=flags.bins, seed=flags.seed)
    if flags.suspects and analysis.suspects is None:
        raise InputError("--suspects needs one class a row, and the probability of every class. Leave it out.")

    is_decision = flags.store or request.wants_guarantee or request.guaranteed or request.repair != "auto"
    if results.record is not None and is_decision and not flags.no_store:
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
    if flags.positive_label:
        return "Nothing was stored in the run, since --positive_label may have reordered its classes."
    if (had_promise and not has_promise) or (before.sets and not now.sets):
        return "Nothing was stored: the run keeps its earlier guarantee, which export and predict use."
    return ""


def _store(task: Task, results: Results, flags: Namespace) -> str:
    own = Results.load(results.path).predictions if flags.validation else results.predictions
    finish(task, replace(results, predictions=own))
    return f"This is now stored in {results.path}, for export and predict. Its results, page and card say the same."


def _of_sentences(
    test: Sentences, flags: Namespace, form: PredictionFormat, request: Request
) -> tuple[dict[str, Any], str]:
    """A table of generated sentences' confidence and quality: the JSON and the text."""
    if (
        flags.by
        or flags.suspects
        or request.coverage
        or request.repair != "auto"
        or request.threshold_rule
        or flags.threshold is not None
    ):
        raise InputError(
            "A table of sentences has no probabilities. It takes --max_error, with --min_quality, and --require."
        )
    prr = rejection_ratio(test, Bootstrap(np.arange(len(test.quality)), flags.seed))
    content: dict[str, Any] = {"targets": len(test.quality), "metrics": {"prr": prr.as_json()}}
    answer = sentence_ranking(prr) or "That cannot be said, since all have the same quality."
    listed = [Finding("Does confidence find the bad sentences?", answer)]
    if request.max_error is not None:
        validation = flags.validation and read_predictions_or_sentences(flags.validation, form)
        if not isinstance(validation, Sentences) or request.min_quality is None:
            raise InputError("Here --max_error needs --min_quality, and another such table as --validation.")
        wanted = (request.max_error, request.confidence_level, request.min_quality)
        promise = Abstention.fit(validation.confidence, validation.quality < request.min_quality, *wanted)
        outcome = AbstentionOutcome(promise, test.confidence, test.quality < request.min_quality)
        content["abstention"] = outcome.as_json()
        listed.append(Finding("Which sentences need no review?", abstention_in_words(outcome)))
    if flags.html:
        write_text(flags.html, render(f"Confidence of {flags.predictions.name}", listed, [sentence_section(test)]))
    return content, in_paragraphs(listed)
