"""Fit `p_correct`, and set the promises, on validation rows that were fit to support them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.choosing import folds_of, refitter
from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.sets import Sets
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.labels import class_key
from hf_calib.metrics.answers import Answers
from hf_calib.metrics.leakage import row_key
from hf_calib.metrics.predictions import OTHER_CLASS, USED, Predictions
from hf_calib.reporting.results import Results
from hf_calib.run.task import ANSWERS, Task
from hf_calib.run.views import halves, repaired

LEVELS = (0.01, 0.02, 0.05, 0.1)
_FEWEST_TO_FIT = 10
MEASURE_AGAIN = "Measure the model again with: hf-calib calibrate RUN --validation_file FILE --output_dir NEW"

# From a calibration to the scores of the rows that belong to no class.
OutOfScope = Callable[[Calibration], np.ndarray]


def independent_rows(results: Results, split: str = "validation") -> np.ndarray:
    """The rows that training never saw, with each input once."""
    rows, record = results.predictions[split], results.record
    is_free = np.array([not use for use in rows.texts.get(USED, [""] * rows.num_examples)])
    was_steered = record is not None and record.objective.get("smoothing_schedule") == "auto"
    if was_steered and USED not in rows.texts and split == "validation":  # Then any of this half may have steered.
        is_free[halves(rows.num_examples)[0]] = False
    if (inputs := rows.texts.get("input") or rows.texts.get("source")) is not None and any(inputs):
        firsts = np.unique([row_key(text).hex() for text in inputs], return_index=True)[1]
        is_free &= np.isin(np.arange(len(inputs)), firsts)
    return np.flatnonzero(is_free)


def _groups(rows: Predictions, column: str | None) -> np.ndarray:
    if column is None:
        return np.arange(rows.num_examples)
    if not (matches := candidates(rows.columns, [column])):
        raise InputError(
            f"--group_column: the validation data has no column {column!r}. Found: {', '.join(rows.columns)}."
        )
    keys = [class_key(cell) or f" {row}" for row, cell in enumerate(rows.columns[matches[0]])]
    return np.unique(keys, return_inverse=True)[1]


def models_compared(results: Results) -> int:
    """How many models the validation rows chose among. A promise shares its risk among them all."""
    task = results.record.task if results.record else {}
    evaluations = sum("eval_loss" in entry for entry in results.history)
    return max(1, evaluations * bool(task.get("checkpoint_picked_on_validation"))) * task.get("models_compared", 1)


def with_correctness(task: Task, calibration: Calibration, rows: Predictions, levels: tuple[str, ...]) -> Calibration:
    fitted = {}
    for level in levels:
        answers = task.judged_answers(rows, calibration, level)
        if answers is not None and len(answers.right) >= _FEWEST_TO_FIT:
            fitted[level] = Correctness.fit(answers, task.keeps_logits, may_bend=level == ANSWERS)
    return replace(calibration, correctness=fitted)


def score_name(answers: Answers) -> str:
    """With one signal, `p_correct` only rises with the confidence. A threshold on that needs nothing fitted."""
    return "confidence" if len(answers.signals) == 1 else "p_correct"


def scores_of(answers: Answers, calibration: Calibration, on: str | None = None) -> np.ndarray:
    """What a threshold is compared with: −inf for an answer that may never be accepted."""
    if (on or score_name(answers)) == "confidence":
        scores = answers.confidence
    elif ANSWERS in calibration.correctness:
        scores = calibration.correctness[ANSWERS].chance(answers.signals)
    else:
        scores = np.full(len(answers.right), -np.inf)
    return np.where(answers.refused, -np.inf, scores)


def _as_if_unseen(
    task: Task, calibration: Calibration, validation: Predictions, free: np.ndarray, groups: np.ndarray
) -> Iterator[tuple[np.ndarray, Predictions, Calibration]]:
    """Cross-fitting. For each fold of the `free` rows: their numbers, themselves, and all as fitted without them."""
    repair, rule = calibration.repair or calibration.remaining_repair, calibration.threshold_rule
    # Without all the probabilities, a repair can only be a rising map, which changes no ranking and no error.
    refits = validation.probs is not None and calibration.was_fitted_on(repaired(validation, calibration))
    if refits and calibration.folded:
        validation = repair.undone(validation)
    refit = refitter(repair, validation) if refits else None
    for others, held in folds_of(np.unique(groups)):
        is_held = np.isin(groups, held)
        fitting, rows = validation.select(np.flatnonzero(~is_held)), free[is_held[free]]
        if not len(others) or not len(rows):
            continue
        fitted = (
            calibration
            if refit is None
            else replace(calibration, repair=refit(of_known_classes(fitting)), folded=False)
        )
        if rule is not None and not rule.guaranteed_at:
            fitted = task.fit_decisions(
                replace(fitted, threshold=None, label_thresholds=None), Request(), fitting, None
            )
        elif calibration.folded and refit is not None and calibration.threshold is not None:
            fitted = replace(fitted, threshold=repair.undone_threshold(calibration.threshold))
        if len(calibration.correctness.get(ANSWERS, Correctness()).weights) > 1 and len(own := free[~is_held[free]]):
            fitted = with_correctness(task, fitted, validation.select(own), (ANSWERS,))
        yield rows, validation.select(rows), fitted


def of_known_classes(rows: Predictions) -> Predictions:
    """Without those whose class the model lacks. Their stand-in labels would flatten every probability."""
    if OTHER_CLASS not in rows.texts:
        return rows
    return rows.select(np.flatnonzero([not name for name in rows.texts[OTHER_CLASS]]))


def with_promises(
    task: Task, results: Results, calibration: Calibration, request: Request, out_of_scope: OutOfScope | None
) -> Calibration:
    """With `p_correct`, the validation data's risk curve, and the promises that are asked for."""
    split = "reserved" if "reserved" in results.predictions else "validation"
    rows, free = results.predictions[split], independent_rows(results, split)
    groups = _groups(rows, request.group_column or task.group_column)
    if not calibration.correctness:
        validation = results.predictions["validation"]
        own = free if split == "validation" else independent_rows(results)
        usable = validation.select(own) if len(own) >= _FEWEST_TO_FIT else validation
        calibration = with_correctness(task, calibration, usable, task.levels)
    if split == "reserved":
        parts = [(free, rows.select(free), calibration)] if len(free) else []
    else:
        parts = list(_as_if_unseen(task, calibration, rows, free, groups))

    if request.coverage is not None:
        probs: list[Any] = [repaired(part, fitted).probs for _, part, fitted in parts] or [np.zeros((0, 1))]
        labels = np.concatenate([part.labels for _, part, _ in parts] or [np.zeros(0, int)])
        sets = Sets.fit(np.concatenate(probs), labels, request.coverage, request.set_score, request.sets_by_class)
        calibration = replace(calibration, sets=sets)
    if (sample := task.judged_answers(rows.select(np.arange(min(2, rows.num_examples))), calibration)) is None:
        if request.max_error is not None:
            raise InputError(
                f"These predictions hold no graded answers under this repair to promise anything of. {MEASURE_AGAIN}"
            )
        return calibration
    curve = _risk_curve(task, parts, groups)
    if out_of_scope is not None:
        curve = curve.with_out_of_scope(out_of_scope(replace(calibration, abstention=None)))
    elif (
        calibration.curve is not None
        and calibration.curve.out_of_scope
        and calibration.curve.thresholds == curve.thresholds
    ):
        curve = calibration.curve
    return _with_abstention(
        results, calibration, request, curve, score_name(sample), 1 if split == "reserved" else models_compared(results)
    )


def _risk_curve(task: Task, parts: list[tuple[np.ndarray, Predictions, Calibration]], groups: np.ndarray) -> RiskCurve:
    scores, wrong, owners = [np.zeros(0)], [np.zeros(0, bool)], [np.zeros(0, int)]
    for numbers, rows, fitted in parts:
        answers = task.judged_answers(rows, fitted)
        assert answers is not None
        scores.append(scores_of(answers, fitted))
        wrong.append(~answers.right)
        owners.append(groups[numbers][answers.example])
    return RiskCurve.of(*map(np.concatenate, (scores, wrong, owners)))


def _with_abstention(
    results: Results, calibration: Calibration, request: Request, curve: RiskCurve, on: str, models: int
) -> Calibration:
    earlier = calibration.abstention and calibration.abstention.out_of_scope_share
    share = (request.out_of_scope_share or earlier or request.share_out_of_scope) if curve.out_of_scope else None
    if request.max_error is not None and request.out_of_scope_share and not share:
        raise InputError("The promise is to withstand rows that belong to no class. Give them as --out_of_scope_file.")
    risk = (1 - request.confidence_level) / models
    places = {f"{error:g}": curve.loosest(error, risk, share) for error in LEVELS}
    levels = {error: None if place is None else curve.thresholds[place] for error, place in places.items()}
    calibration = replace(calibration, curve=curve, levels=levels)
    if request.max_error is None:
        return calibration
    given = sum(
        results.predictions[split].num_examples for split in ("validation", "reserved") if split in results.predictions
    )
    promise = Abstention.on_curve(
        curve, request.max_error, request.confidence_level, models=models, given_rows=given, out_of_scope_share=share
    )
    return replace(
        calibration,
        abstention=replace(promise, on=on, min_quality=calibration.grader.min_quality if calibration.grader else None),
    )
