"""Fit `p_correct`, and set the promises, on validation rows that are fit to support them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.choosing import refitter
from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.evidence import FEWEST_TO_FIT, Evidence, Relations, for_a_repair, relations_of
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import TRAINING_ROWS_UNKNOWN, Results, left_out_in_words
from hf_calib.calibration.sets import Sets
from hf_calib.errors import InputError
from hf_calib.metrics.answers import ANSWERS
from hf_calib.metrics.predictions import OTHER_CLASS, Predictions
from hf_calib.outputs.base import Outputs, refusals_in_words, repaired

LEVELS = (0.01, 0.02, 0.05, 0.1)
MEASURE_AGAIN = "Measure the model again with: hf-calib calibrate RUN --validation_file FILE --output_dir NEW"
NEEDS_OUT_OF_SCOPE_FILE = (
    "The promise is to withstand rows that belong to no class. Give some as --out_of_scope_file, or do without that "
    "with --out_of_scope_share 0."
)

# From a calibration to the scores of the rows that belong to no class.
OutOfScope = Callable[[Calibration], np.ndarray]
_Fold = tuple[np.ndarray, Predictions, Calibration]


class _Scored(NamedTuple):
    """For each answer: what a threshold is compared with, whether it is wrong, and the number of its row."""

    scores: np.ndarray
    wrong: np.ndarray
    example: np.ndarray

    @classmethod
    def of(cls, kind: type[Outputs], parts: list[_Fold]) -> "_Scored":
        scores, wrong, example = [np.zeros(0)], [np.zeros(0, bool)], [np.zeros(0, int)]
        for numbers, rows, fitted in parts:
            answers = kind(rows).graded_answers(fitted)
            assert answers is not None
            scores.append(fitted.scores(answers, answers.score_name))
            wrong.append(~answers.right)
            example.append(numbers[answers.example])
        return cls(*map(np.concatenate, (scores, wrong, example)))

    def select(self, places: np.ndarray) -> "_Scored":
        return _Scored(*(values[places] for values in self))

    def of_rows(self, rows: np.ndarray) -> "_Scored":
        return self.select(np.isin(self.example, rows))


def models_compared(results: Results) -> int:
    """How many models the validation rows chose among. A promise shares its risk among them all."""
    task = results.record.task if results.record else {}
    evaluations = sum("eval_loss" in entry for entry in results.history)
    return max(1, evaluations * bool(task.get("checkpoint_picked_on_validation"))) * task.get("models_compared", 1)


def with_correctness(
    kind: type[Outputs], calibration: Calibration, rows: Predictions, levels: tuple[str, ...]
) -> Calibration:
    fitted = {}
    for level in levels:
        answers = kind(rows).graded_answers(calibration, level)
        if answers is not None and len(answers.right) >= FEWEST_TO_FIT:
            fitted[level] = Correctness.fit(answers, kind.keeps_logits, may_bend=level == ANSWERS)
    return replace(calibration, correctness=fitted)


def _cross_fit(
    kind: type[Outputs], calibration: Calibration, validation: Predictions, evidence: Evidence, relations: Relations
) -> Iterator[_Fold]:
    """For each fold of the new rows: their numbers, themselves, and all as fitted without them."""
    repair = calibration.repair or calibration.remaining_repair
    chooses = _chose_decisions(kind, calibration, validation)
    # Without all the probabilities, a repair can only be a rising map, which changes no ranking and no error.
    refits = validation.probs is not None and any(
        # `trainer.calibrate` is given bare rows, and fits on them all.
        calibration.was_fitted_on(repaired(rows, calibration))
        for rows in (for_a_repair(validation), validation)
    )
    if refits and calibration.folded:
        validation = repair.undone(validation)
    refit = refitter(repair, for_a_repair(validation)) if refits else None
    for others, held in relations.folds(np.arange(validation.num_examples)):
        fitting, rows = validation.select(others), np.intersect1d(evidence.new, held)
        if not len(others) or not len(rows):
            continue
        fitted = calibration
        if refit is not None:
            fitted = replace(calibration, repair=refit(for_a_repair(fitting)), folded=False)
        if chooses:
            fitted = kind(fitting).fit_thresholds(fitted.without_decisions(), Request(), None)
        elif calibration.folded and refit is not None and calibration.threshold is not None:
            fitted = replace(fitted, threshold=repair.undone_threshold(calibration.threshold))
        distinct = np.intersect1d(evidence.distinct, others)
        if len(calibration.correctness.get(ANSWERS, Correctness()).weights) > 1 and len(distinct):
            fitted = with_correctness(kind, fitted, validation.select(distinct), (ANSWERS,))
        yield rows, validation.select(rows), fitted


def _chose_decisions(kind: type[Outputs], calibration: Calibration, validation: Predictions) -> bool:
    """Whether these rows lead to the thresholds that are shipped. Any others must be judged as they are."""
    rule, shipped = calibration.threshold_rule, kind(validation).decided_targets(calibration)
    if rule is None or rule.guaranteed_at or shipped is None:
        return False
    outputs = kind(validation)
    again = outputs.decided_targets(outputs.fit_thresholds(calibration.without_decisions(), Request(), None))
    # Folding rounds, and may tip the row that lies on a threshold.
    return again is not None and int((again != shipped).sum()) <= len(shipped) // validation.num_examples


def with_promises(
    kind: type[Outputs], results: Results, calibration: Calibration, request: Request, out_of_scope: OutOfScope | None
) -> Calibration:
    """With `p_correct`, the validation data's risk curve, and the promises that are asked for."""
    split = "reserved" if "reserved" in results.predictions else "validation"
    rows, evidence = results.predictions[split], results.evidence(split, request.group_column)
    if not calibration.correctness:
        validation, distinct = results.predictions["validation"], results.evidence().distinct
        usable = validation.select(distinct) if len(distinct) >= FEWEST_TO_FIT else validation
        calibration = with_correctness(kind, calibration, usable, kind.levels)
    as_shipped = parts = [(np.arange(rows.num_examples), rows, calibration)]
    if split != "reserved":
        parts = list(_cross_fit(kind, calibration, rows, evidence, relations_of(rows, request.group_column)))

    if request.coverage is not None:
        calibration = replace(calibration, sets=_sets(parts, evidence, request.coverage, request))
    if (sample := kind(rows.select(np.arange(min(2, rows.num_examples)))).graded_answers(calibration)) is None:
        if request.max_error is not None:
            raise InputError(
                f"These predictions hold no graded answers under this repair to promise anything of. {MEASURE_AGAIN}"
            )
        return calibration
    shipped = _Scored.of(kind, as_shipped)
    curve = _risk_curve(_Scored.of(kind, parts), shipped, evidence)
    if out_of_scope is not None:
        curve = curve.with_out_of_scope(out_of_scope(replace(calibration, abstention=None)))
    elif (stored := calibration.curve) is not None and stored.thresholds == curve.thresholds:
        curve = replace(curve, out_of_scope=stored.out_of_scope, out_of_scope_rows=stored.out_of_scope_rows)
    models = 1 if split == "reserved" else models_compared(results)
    calibration = _with_abstention(results, calibration, request, curve, sample.score_name, models)
    if request.max_error is None or (promise := calibration.abstention) is None:
        return calibration
    promise = replace(
        promise,
        unit=evidence.unit(shipped.example),
        assumes_new_rows=TRAINING_ROWS_UNKNOWN in results.figures,
        directions=rows.about.get("directions"),
    )
    if promise.threshold is None:
        promise = replace(promise, withdrawn=_fault_of_the_data(promise, results, rows, shipped, evidence))
    return replace(calibration, abstention=promise)


def _fault_of_the_data(
    promise: Abstention, results: Results, rows: Predictions, shipped: _Scored, evidence: Evidence
) -> str | None:
    """Why nothing could be promised, where neither more rows nor more training would help."""
    if not promise.rows_needed and (refusals := refusals_in_words(rows, above_share=0.5)):
        return f"In the validation data, {refusals}"
    others = sum(map(bool, rows.texts.get(OTHER_CLASS, ())))
    if others > promise.max_error * rows.num_examples or (others and not promise.rows_needed):
        return f"{others:,} of the {rows.num_examples:,} validation rows have a class that the model lacks."
    if left_out := left_out_in_words(results, above_share=0.5):
        return f"{left_out} {promise.remedy() if promise.rows else 'Calibrate it on rows that it has not seen.'}"
    inputs, wrong = np.unique(evidence.relations.inputs[shipped.example[shipped.wrong]], return_counts=True)
    if evidence.unit(shipped.example) != "sentence" and wrong.max(initial=0) > max(
        2, promise.max_error * len(shipped.wrong)
    ):
        return (
            f"The input of validation row {inputs[wrong.argmax()] + 1:,} recurs, and is answered wrongly in "
            f"{wrong.max():,} of the {rows.num_examples:,} rows. Check its label, and train on it."
        )
    return None


def _sets(parts: list[_Fold], evidence: Evidence, coverage: float, request: Request) -> Sets:
    """They cover the independent rows, and all new rows too."""
    of_parts: list[Any] = [repaired(part, fitted).probs for _, part, fitted in parts] or [np.zeros((0, 1))]
    probs, none = np.concatenate(of_parts), [np.zeros(0, int)]
    labels = np.concatenate([part.labels for _, part, _ in parts] or none)
    example = np.concatenate([numbers for numbers, _, _ in parts] or none)
    independent, by_row = (
        Sets.fit(probs[places], labels[places], coverage, request.set_score, request.sets_by_class)
        for places in (evidence.independent(example), np.isin(example, evidence.new))
    )
    return independent.widened_by(by_row)


def _risk_curve(held_out: _Scored, shipped: _Scored, evidence: Evidence) -> RiskCurve:
    """A threshold must pass on the independent answers and by row: under the folds' fits, and under the shipped one.

    The folds' fits have not seen their rows, but they part a tie that the shipped fit accepts whole.
    """
    distinct = held_out.of_rows(evidence.distinct)
    curve = RiskCurve.untested(distinct.scores, distinct.wrong, evidence.relations.units[distinct.example])
    for scored in (held_out, shipped):
        for sample in (scored.select(evidence.independent(scored.example)), scored.of_rows(evidence.new)):
            curve = curve.tested_on(sample.scores, sample.wrong)
    # Rows that were trained on support nothing, but a frequent one that is still wrong counts against the promise.
    return curve.tested_on(shipped.scores, shipped.wrong).with_shipped(shipped.of_rows(evidence.distinct).scores)


def _with_abstention(
    results: Results, calibration: Calibration, request: Request, curve: RiskCurve, on: str, models: int
) -> Calibration:
    if request.out_of_scope_share == 0:
        curve = replace(curve, out_of_scope=None, out_of_scope_rows=0)
    share = request.share_out_of_scope if curve.out_of_scope_rows else None
    if request.max_error is not None and request.out_of_scope_share and not share:
        raise InputError(NEEDS_OUT_OF_SCOPE_FILE)
    risk = (1 - request.confidence_level) / models
    places = {f"{error:g}": curve.loosest(error, risk, share) for error in LEVELS}
    levels = {error: None if place is None else curve.thresholds[place] for error, place in places.items()}
    calibration = replace(calibration, curve=replace(curve, out_of_scope_share=share), levels=levels)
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
