"""`fit` makes every calibration: for a recipe, `save_report`, `report`, `compare`, `export` and `predict`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hf_calib.calibration.choosing import StoredScores, choose
from hf_calib.calibration.evidence import for_a_repair, relations_of
from hf_calib.calibration.record import Calibration, size_and_nll
from hf_calib.calibration.repairs import Repair, fit_temperature
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.flags import FileFormat
from hf_calib.io.prediction_files import read_unlabelled_scores
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import Outputs
from hf_calib.runs.promises import NEEDS_OUT_OF_SCOPE_FILE, OutOfScope, with_promises
from hf_calib.tasks.task import Task

_OUTPUT_SUFFIXES = (".npz", ".npy")


def fit(task: Task, results: Results, request: Request, threshold: float | None = None) -> Calibration:
    """What the validation predictions give. Whatever the run has stored stays, unless the request asks otherwise.

    Args:
        threshold: One of the user's own, in place of choosing.
    """
    kind, out_of_scope = task.outputs, _out_of_scope_scorer(task, results, request)
    before = stored = results.calibration
    if threshold is not None:
        stored = replace(stored.without_promises(), threshold=threshold, threshold_rule=None, unmet=None)
    if "validation" not in results.predictions:
        grader = kind(results.shown).grader(request, stored) if results.split else stored.grader
        return replace(_without_data(stored, request), grader=grader)
    validation = kind(results.predictions["validation"])
    validation.check_fit(request)
    method, grader = kind.repair_method(request.repair), validation.grader(request, stored)
    graded = {split: kind(rows).with_verdicts(grader) for split, rows in results.predictions.items() if split != "test"}
    results = replace(results, predictions=graded)

    calibration, group_column = stored, request.group_column or task.group_column
    if not _keeps_repair(stored, method, validation.predictions):
        calibration = fit_repair(validation, method, stored, group_column)
    if out_of_scope is not None and results.record is not None and method == "auto":
        calibration = _as_an_export_would_be(task, calibration)
    calibration = validation.fit_thresholds(calibration, request, results.evidence(group_column=group_column))
    if _answers_differ(before, calibration, grader):
        calibration, request = calibration.without_promises(), with_earlier_guarantees(request, before)
    elif sets_conditions(request):
        request = with_earlier_guarantees(request, before)
    if calibration.correctness and not (request.wants_guarantee or sets_conditions(request) or out_of_scope):
        return calibration
    request = replace(_with_earlier_share(request, before), group_column=group_column)
    return with_promises(kind, results, replace(calibration, grader=grader), request, out_of_scope)


def repair_of_an_export(task: Task, calibration: Calibration) -> Repair | None:
    """The one that exported weights would get, where they cannot hold the calibration's own."""
    best = calibration.foldable_repairs(task.head_has_bias)[0]
    return best if task.can_fold and best != calibration.remaining_repair else None


def _with_earlier_share(request: Request, earlier: Calibration) -> Request:
    """Of rows of no class. It may have been given before any promise was asked for."""
    asked = earlier.abstention or earlier.curve
    if request.out_of_scope_share is not None or asked is None:
        return request
    return replace(request, out_of_scope_share=asked.out_of_scope_share)


def _as_an_export_would_be(task: Task, calibration: Calibration) -> Calibration:
    """A run keeps no row of no class, so `export` could not set such a promise again under another repair."""
    other = repair_of_an_export(task, calibration)
    if other is None or not task.outputs.keeps_logits or calibration.was_asked_for:
        return calibration
    return replace(calibration, repair=other, fallbacks=[], label_thresholds=None, fitted_on=None)


def sets_conditions(request: Request) -> bool:
    """Whether it says something that bears on a stored promise too."""
    given = (request.out_of_scope_file, request.out_of_scope_share, request.group_column)
    return any(each is not None for each in given) or request.confidence_level != Request.confidence_level


def _answers_differ(before: Calibration, now: Calibration, grader: Grader | None) -> bool:
    decides_otherwise = (before.threshold, before.label_thresholds) != (now.threshold, now.label_thresholds)
    is_new_repair = before.repair is not now.repair
    return decides_otherwise or is_new_repair or before.grader not in (None, grader)


def _keeps_repair(stored: Calibration, method: str, validation: Predictions) -> bool:
    is_same = method in ("auto", (stored.repair or stored.remaining_repair).method)
    if stored.folded and not is_same:
        raise InputError(f"The weights hold {stored.repair} already, so --repair {method} cannot apply.")
    needs_the_model = validation.probs is None and validation.is_grouped
    return stored.folded or (is_same and stored.repair is not None) or (needs_the_model and method == "auto")


def fit_repair(outputs: Outputs, method: str, earlier: Calibration, group_column: str | None = None) -> Calibration:
    """`earlier` with another repair, and the temperature of the lowest NLL."""
    rows, temperature = for_a_repair(outputs.predictions), earlier.temperature
    if rows.probs is not None:
        temperature = fit_temperature(rows.log_probs(), rows.labels)
    scores, relations = StoredScores(rows, outputs.several_labels), relations_of(rows, group_column)
    choice = choose(scores, outputs.repair_method(method), temperature, relations)
    if method == "auto" and replace(outputs, predictions=rows).is_harmed_by(choice.repair):
        choice = replace(choice, repair=Repair(), fallbacks=[])
    calibration = earlier.with_choice(choice, temperature)
    if rows.probs is None:
        return calibration
    return replace(calibration, fitted_on=size_and_nll(choice.repair.repaired(rows)))


def _without_data(stored: Calibration, request: Request) -> Calibration:
    if request.threshold_rule is not None:
        raise InputError("A threshold is chosen on validation data. Give --validation, or a --threshold of your own.")
    if request.wants_guarantee or request.repair not in ("auto", "none"):
        raise InputError(
            "A repair or a guarantee is fitted on validation data, and there is none here. Give the folder that "
            "training wrote, or to `report`, --validation FILE. For an export, run hf-calib calibrate."
        )
    if request.repair == "none" and not stored.folded:
        return Calibration(threshold=stored.threshold, threshold_rule=stored.threshold_rule)
    return stored


def with_earlier_guarantees(request: Request, earlier: Calibration) -> Request:
    """The request, asking also for the guarantees that `earlier` holds and it does not mention."""
    abstention, sets = earlier.abstention, earlier.sets
    if abstention is not None and request.max_error is None:
        share, level = request.out_of_scope_share, request.confidence_level
        request = replace(
            request,
            max_error=abstention.max_error,
            out_of_scope_share=abstention.out_of_scope_share if share is None else share,
            confidence_level=abstention.confidence_level if level == Request.confidence_level else level,
        )
    if sets is not None and request.coverage is None:
        by_class = isinstance(sets.threshold, list)
        request = replace(request, coverage=sets.requested_coverage, set_score=sets.score, sets_by_class=by_class)
    return request


def _form_of(request: Request) -> FileFormat:
    return FileFormat(getattr(request, "encoding", "utf-8"))


def check_out_of_scope(task: Task, request: Request) -> None:
    """Before training, so that a missing or unreadable file does not cost the run its report."""
    if request.out_of_scope_file is None:
        if request.out_of_scope_share:
            raise InputError(NEEDS_OUT_OF_SCOPE_FILE)
    elif (path := Path(request.out_of_scope_file)).suffix.lower() not in _OUTPUT_SUFFIXES:
        task.open_inputs(path, (), _form_of(request))


def _out_of_scope_scorer(task: Task, results: Results, request: Request) -> OutOfScope | None:
    if request.out_of_scope_file is None:
        return None
    path = Path(request.out_of_scope_file)
    if path.suffix.lower() in _OUTPUT_SUFFIXES:
        return partial(_of_outputs, task, results, path)
    if results.record is None:
        raise InputError(
            "Without a run there is no model to score --out_of_scope_file. Give its logits as .npz or .npy."
        )
    from hf_calib.runs.saved import out_of_scope_scores

    return partial(out_of_scope_scores, task, results.path, path, _form_of(request))


def _of_outputs(task: Task, results: Results, path: Path, calibration: Calibration) -> np.ndarray:
    rows, validation = read_unlabelled_scores(path), results.predictions["validation"]
    if validation.is_grouped or rows.num_classes != validation.num_classes:
        raise InputError(
            f"{path} has {rows.num_classes} classes, and the validation data others. Give the same model's outputs."
        )
    answers = task.outputs(rows).answers(calibration)
    assert answers is not None
    return answers.confidence
