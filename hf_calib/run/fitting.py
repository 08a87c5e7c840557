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
from hf_calib.run.promises import OutOfScope, independent_rows, of_known_classes, with_promises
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

    calibration = stored if _keeps_repair(stored, method, validation) else fit_repair(task, validation, method, stored)
    free = independent_rows(results)
    calibration = task.fit_decisions(calibration, request, validation, validation.select(free) if len(free) else None)
    if _answers_differ(before, calibration, grader):
        calibration, request = calibration.without_promises(), with_earlier_guarantees(request, before)
    elif out_of_scope is not None:
        request = with_earlier_guarantees(request, before)
    if calibration.correctness and not request.wants_guarantee and out_of_scope is None:
        return calibration
    return with_promises(task, results, replace(calibration, grader=grader), request, out_of_scope)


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


def fit_repair(task: Task, predictions: Predictions, method: str, earlier: Calibration) -> Calibration:
    """`earlier` with another repair, and the temperature of the lowest NLL."""
    rows, temperature = of_known_classes(predictions), earlier.temperature
    if rows.probs is not None:
        temperature = fit_temperature(rows.log_probs(), rows.labels)
    choice = choose(StoredEvidence(rows, task.several_labels), task.repair_method(method), temperature)
    if method == "auto" and task.is_harmed_by(choice.repair, rows):
        choice = replace(choice, repair=Repair(), fallbacks=[])
    calibration = earlier.with_choice(choice, temperature)
    return (
        calibration
        if rows.probs is None
        else replace(calibration, fitted_on=fingerprint(choice.repair.repaired(predictions)))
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
        request = replace(
            request,
            max_error=abstention.max_error,
            out_of_scope_share=request.out_of_scope_share or abstention.out_of_scope_share,
            confidence_level=abstention.confidence_level,
        )
    if sets is not None and request.coverage is None:
        by_class = isinstance(sets.threshold, list)
        request = replace(request, coverage=sets.requested_coverage, set_score=sets.score, sets_by_class=by_class)
    return request
