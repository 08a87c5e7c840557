"""`fit` makes every calibration: for a recipe, `save_report`, `report`, `compare`, `export` and `predict`."""

from dataclasses import replace

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.choosing import StoredEvidence, choose, cross_fitted
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.calibration.request import Request
from hf_calib.calibration.sets import Sets
from hf_calib.calibration.temperature import fit_temperature
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import OTHER_CLASS, Predictions
from hf_calib.reporting.results import Results
from hf_calib.run.task import Task

ASK_THE_RECIPE = "give these flags to the recipe, which then keeps rows apart for them"


def halves(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The validation rows that fitting may use, and those kept for guarantees. They depend on the count alone."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[count // 2 :]), np.sort(order[: count // 2])


def fit(task: Task, results: Results, request: Request, threshold: float | None = None) -> Calibration:
    """What the validation predictions give. Whatever the run has stored stays, unless the request asks otherwise.

    A guarantee is set on the reserved rows or, where the run kept none, on half of the validation rows.

    Args:
        threshold: One of the user's own, in place of choosing.
    """
    before = stored = results.calibration
    validation, reserved = results.predictions.get("validation"), results.predictions.get("reserved")
    if threshold is not None:
        stored = replace(stored, threshold=threshold, threshold_rule=None, abstention=None)
    if validation is None:
        return _without_data(stored, request)
    task.check(request, validation)
    method = task.repair_method(request.repair)
    notes: list[str] = []
    keeps_repair = _keeps_repair(stored, method, validation)
    if not keeps_repair or request.threshold_rule is not None or threshold is not None:
        request = with_earlier_guarantees(request, before)  # They rest on what is about to change.

    fitting = validation
    if request.wants_guarantee and reserved is None:
        fitting, reserved, notes = _rows_for_guarantees(task, results, method, keeps_repair)
    calibration = stored if keeps_repair else fit_repair(task, fitting, method, stored, validation)
    calibration = task.fit_decisions(calibration, request, fitting, results.predictions.get("reserved"))
    if reserved is not None and request.wants_guarantee:
        is_seen = keeps_repair and "reserved" not in results.predictions
        rows = _as_if_unseen(fitting, calibration) if is_seen else repaired(reserved, calibration)
        calibration = with_guarantees(task, calibration, request, rows)
    return replace(calibration, notes=(*calibration.notes, *notes, *_caveats(results, request)))


def _keeps_repair(stored: Calibration, method: str, validation: Predictions) -> bool:
    is_same = method in ("auto", (stored.repair or stored.remaining_repair).method)
    if stored.folded and not is_same:
        raise InputError(f"The weights hold {stored.repair} already, so --repair {method} cannot apply.")
    needs_the_model = validation.probs is None and validation.is_grouped
    return stored.folded or (is_same and stored.repair is not None) or (needs_the_model and method == "auto")


def fit_repair(
    task: Task, predictions: Predictions, method: str, earlier: Calibration, all_rows: Predictions | None = None
) -> Calibration:
    """`earlier` with another repair. The NLL's temperature is only shown, so it may be fitted on `all_rows`."""
    if OTHER_CLASS in predictions.texts:  # Their stand-in labels would flatten every probability.
        predictions = all_rows = predictions.select(
            np.flatnonzero([not name for name in predictions.texts[OTHER_CLASS]])
        )
    temperature, everything = earlier.temperature, all_rows or predictions
    if everything.probs is not None:
        temperature = fit_temperature(everything.log_probs(), everything.labels)
    known = temperature if everything is predictions or everything.probs is None else None
    choice = choose(StoredEvidence(predictions, task.several_labels), task.repair_method(method), known)
    return earlier.with_choice(choice, temperature)


def _rows_for_guarantees(
    task: Task, results: Results, method: str, keeps_repair: bool
) -> tuple[Predictions, Predictions, list[str]]:
    """The validation rows that fitting may use, those to set guarantees on, and what to say of that."""
    validation, stored = results.predictions["validation"], results.calibration
    if method == "none" and not keeps_repair and not task.measures(validation).judges_positives:
        return validation, validation, []
    if validation.num_examples < 2:
        raise InputError("A guarantee needs more than one validation row.")
    fitting, reserved = map(validation.select, halves(validation.num_examples))
    note = f"The guarantees were set on {reserved.num_examples:,} validation rows"
    if not keeps_repair:
        return fitting, reserved, [f"{note}, and everything else on the other {fitting.num_examples:,}."]
    if (stored.repair or stored.remaining_repair).method == "none":
        note += "."
    elif stored.folded or validation.probs is None:
        note += f" that also helped to fit the repair, so they are not exact. For exact ones, {ASK_THE_RECIPE}."
    else:
        note += ", each scored as by the repair fitted without it. The repair itself is unchanged."
    return validation, reserved, [note]


def _as_if_unseen(validation: Predictions, calibration: Calibration) -> Predictions:
    """The second half of rows that the repair was fitted on, without the advantage that this gave them."""
    repair = calibration.remaining_repair
    if repair.method == "none" or validation.probs is None:
        return repaired(validation, calibration).select(halves(validation.num_examples)[1])
    return cross_fitted(repair, validation).select(halves(validation.num_examples)[1])


def _without_data(stored: Calibration, request: Request) -> Calibration:
    if request.threshold_rule is not None:
        raise InputError("A threshold is chosen on validation data. Give --validation, or a --threshold of your own.")
    if request.wants_guarantee or request.repair not in ("auto", "none"):
        raise InputError(
            "A repair or a guarantee is fitted on validation data, and there is none here. Give the folder that "
            "training wrote, or to `report`, --validation FILE."
        )
    if request.repair == "none" and not stored.folded:
        return Calibration(threshold=stored.threshold, threshold_rule=stored.threshold_rule)
    return stored


def _caveats(results: Results, request: Request) -> list[str]:
    promises = request.wants_guarantee or (request.threshold_rule and request.threshold_rule.guaranteed_at)
    was_picked = results.record is not None and results.record.task.get("checkpoint_picked_on_validation")
    if promises and was_picked and "reserved" not in results.predictions:
        return [
            "The validation rows also picked the checkpoint, so the guarantees are not exact. For exact ones, "
            f"{ASK_THE_RECIPE}."
        ]
    return []


def repaired(predictions: Predictions, calibration: Calibration) -> Predictions:
    """Under the repair that is still to be applied.

    Without logits, that has to have been measured with the model. Where it was not, the tokens stay as they are.
    """
    repair, views, about = calibration.remaining_repair, predictions.views, predictions.about
    if repair.method == "none" or predictions.probs is not None:
        return repair.repaired(predictions)
    if "repaired" in views and about.get("repair") == repair.as_json():
        view = views["repaired"]
    elif "calibrated" in views and repair == Temperature(about["temperature"]):
        view = views["calibrated"]
    elif not repair.why_unfit(predictions):
        view = repair.repaired(predictions)
    elif not views:
        return predictions
    else:
        raise InputError(
            f"These predictions hold no logits, so {repair} cannot be applied to them. Measure the model again: give "
            "the run to its recipe as --model_name_or_path, with --do_train false."
        )
    return replace(view, sentences=predictions.sentences)


def with_guarantees(task: Task, calibration: Calibration, request: Request, rows: Predictions) -> Calibration:
    """Set those that are asked for, on `rows`, which are under the repair."""
    if request.max_error is not None:
        if rows.sentences is not None and rows.about.get("confidence_under") != calibration.remaining_repair.as_json():
            raise InputError(
                "The sentences' confidence was measured under another repair, so no error can be promised for this "
                "one. Measure the model again: give the run to its recipe as --model_name_or_path, with --do_train "
                "false."
            )
        confidence, wrong = task.risks(rows, calibration.repaired_threshold, request.min_quality)
        abstention = Abstention.fit(confidence, wrong, request.max_error, request.confidence_level, request.min_quality)
        calibration = replace(calibration, abstention=abstention)
    if request.coverage is not None and rows.probs is not None:
        sets = Sets.fit(rows.probs, rows.labels, request.coverage, request.set_score, request.sets_by_class)
        calibration = replace(calibration, sets=sets)
    return calibration


def with_earlier_guarantees(request: Request, earlier: Calibration) -> Request:
    """The request, asking also for the guarantees that `earlier` holds and it does not mention."""
    abstention, sets = earlier.abstention, earlier.sets
    if abstention is not None and request.max_error is None:
        request = replace(
            request,
            max_error=abstention.max_error,
            min_quality=abstention.min_quality,
            confidence_level=abstention.confidence_level,
        )
    if sets is not None and request.coverage is None:
        by_class = isinstance(sets.threshold, list)
        request = replace(request, coverage=sets.requested_coverage, set_score=sets.score, sets_by_class=by_class)
    return request
