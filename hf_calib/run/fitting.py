"""`fit` makes every calibration: for a recipe, `save_report`, `report`, `compare`, `export` and `predict`."""

from dataclasses import replace

from hf_calib.calibration.choosing import StoredEvidence, choose
from hf_calib.calibration.record import Calibration, fingerprint
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.calibration.temperature import fit_temperature
from hf_calib.errors import InputError
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.results import Results
from hf_calib.run.independence import for_a_repair, independent_rows, relations_of
from hf_calib.run.promises import OutOfScope, with_promises
from hf_calib.run.task import Task


def fit(
    task: Task,
    results: Results,
    request: Request,
    threshold: float | None = None,
    out_of_scope: OutOfScope | None = None,
) -> Calibration:
    """What the validation predictions give. Whatever the run has stored stays, unless the request asks otherwise.

    Args:
        threshold: One of the user's own, in place of choosing.
        out_of_scope: Scores the rows of the request's `out_of_scope_file`.
    """
    before = stored = results.calibration
    if threshold is not None:
        stored = replace(stored.without_promises(), threshold=threshold, threshold_rule=None, unmet=None)
    if (validation := results.predictions.get("validation")) is None:
        return replace(
            _without_data(stored, request),
            grader=task.grader(request, stored, results.shown) if results.split else stored.grader,
        )
    task.check(request, validation)
    method, grader = task.repair_method(request.repair), task.grader(request, stored, validation)
    graded = {split: task.graded(rows, grader) for split, rows in results.predictions.items() if split != "test"}
    results = replace(results, predictions=graded)

    calibration = stored
    if not _keeps_repair(stored, method, validation):
        calibration = fit_repair(task, validation, method, stored, request.group_column or task.group_column)
    if out_of_scope is not None and results.record is not None and method == "auto":
        calibration = _as_an_export_would_be(task, calibration)
    free = independent_rows(results)
    calibration = task.fit_decisions(calibration, request, validation, validation.select(free) if len(free) else None)
    if _answers_differ(before, calibration, grader):
        calibration, request = calibration.without_promises(), with_earlier_guarantees(request, before)
    elif sets_conditions(request):
        request = with_earlier_guarantees(request, before)
    if calibration.correctness and not (request.wants_guarantee or sets_conditions(request) or out_of_scope):
        return calibration
    request = _with_earlier_share(request, before)
    return with_promises(task, results, replace(calibration, grader=grader), request, out_of_scope)


def _with_earlier_share(request: Request, earlier: Calibration) -> Request:
    """Of rows of no class. It may have been given before any promise was asked for."""
    asked = earlier.abstention or earlier.curve
    if request.out_of_scope_share is not None or asked is None:
        return request
    return replace(request, out_of_scope_share=asked.out_of_scope_share)


def _as_an_export_would_be(task: Task, calibration: Calibration) -> Calibration:
    """A run keeps no row of no class, so `export` could not set such a promise again under another repair."""
    if not (task.can_fold and task.keeps_logits) or calibration.was_asked_for:
        return calibration
    if (to_fold := task.repairs_to_fold(calibration)[0]) == calibration.remaining_repair:
        return calibration
    return replace(calibration, repair=to_fold, fallbacks=[], label_thresholds=None, fitted_on=None)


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


def fit_repair(
    task: Task, predictions: Predictions, method: str, earlier: Calibration, group_column: str | None = None
) -> Calibration:
    """`earlier` with another repair, and the temperature of the lowest NLL."""
    rows, temperature = for_a_repair(predictions), earlier.temperature
    if rows.probs is not None:
        temperature = fit_temperature(rows.log_probs(), rows.labels)
    evidence, relations = StoredEvidence(rows, task.several_labels), relations_of(rows, group_column)
    choice = choose(evidence, task.repair_method(method), temperature, relations)
    if method == "auto" and task.is_harmed_by(choice.repair, rows):
        choice = replace(choice, repair=Repair(), fallbacks=[])
    calibration = earlier.with_choice(choice, temperature)
    return (
        calibration if rows.probs is None else replace(calibration, fitted_on=fingerprint(choice.repair.repaired(rows)))
    )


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
