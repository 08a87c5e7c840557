"""Does the promise still hold? With labels it is measured. Without them, drift is looked for."""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.drift import FEWEST_TO_JUDGE
from hf_calib.calibration.record import Calibration
from hf_calib.errors import InputError
from hf_calib.inference.answering import IS_REPEAT, REFUSAL, Answering
from hf_calib.io.columns import candidates, resolve_column
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.graders import Grader, as_verdicts
from hf_calib.metrics.intervals import Estimate, wilson_bounds
from hf_calib.metrics.predictions import INPUT_KEY
from hf_calib.outputs.base import Outputs, Reference
from hf_calib.reporting.names import in_words
from hf_calib.tasks.task import Task, is_blank, trained_reference_column
from hf_calib.types import Cell, Cells, Json

HOLDS, BROKEN, DRIFTED, CANNOT_TELL = "holds", "broken", "drifted", "cannot tell"
_FEWEST_ACCEPTED, _TO_LABEL, _BROKEN_LEVEL = 30, 50, 0.01


class Truths(NamedTuple):
    """A cell for each row. With `are_verdicts`, it says whether the prediction is right, and not what would be."""

    cells: Sequence[Cell]
    column: str | None = None
    are_verdicts: bool = False


def truths_in(task: Task, inputs: Inputs, column: str | None = None, are_verdicts: bool = False) -> Truths | None:
    """From `column`, or else from the one that the model was trained on. None if the column is "none"."""
    if column == "none":
        return None
    if inputs.truths is not None:
        return Truths(list(inputs.truths(column)), column, are_verdicts)
    if (name := _truth_column(task, inputs, column)) is None:
        return Truths([None] * inputs.size)
    cells = (cells.get(name) for cells, _ in inputs.rows())
    return Truths(["" if cell is None else cell for cell in cells], name, are_verdicts)


def _truth_column(task: Task, inputs: Inputs, asked: str | None) -> str | None:
    header, where = [name for name in inputs.table.header if name != inputs.column], inputs.table.path
    trained_on, usual = trained_reference_column(task), candidates(header, inputs.reference_names)
    if not (wanted := asked or trained_on):
        return resolve_column(where, "label", usual) if usual else None
    if matches := candidates(header, [wanted]):
        return resolve_column(where, "label", matches)
    if asked:
        raise InputError(f"{where} has no column {asked!r}. Found: {', '.join(header)}.")
    if usual:
        raise InputError(
            f"{where} lacks the column {trained_on!r} that the model was trained on, and has {usual[0]!r}. Give "
            f"--label_column {usual[0]} if that holds the right answers, and otherwise --label_column none."
        )
    return None


def _references(answering: Answering, truths: Truths) -> list[Reference | None]:
    """Before the model runs, so that labels of another kind are refused at once."""
    if not truths.are_verdicts:
        return answering.task.references(answering.saved, truths.cells, answering.inputs)
    verdicts = as_verdicts(["0" if is_blank(cell) else cell for cell in truths.cells], str(truths.column))
    return [None if is_blank(cell) else bool(each) for cell, each in zip(truths.cells, verdicts, strict=True)]


@dataclass
class _Tally:
    """`labelled` counts the answers that have a truth. The next three are of those, for each different input."""

    labelled: int = 0
    copies: Counter[Hashable] = field(default_factory=Counter)
    accepted: Counter[Hashable] = field(default_factory=Counter)
    errors: Counter[Hashable] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    predictions: Counter[str] = field(default_factory=Counter)
    worth_labelling: list[tuple[float, int, str]] = field(default_factory=list)


class _Error(NamedTuple):
    """A `rate` of wrong answers, and how many independent answers it is `worth`."""

    rate: float
    worth: float

    def estimate(self) -> Estimate:
        low, high = wilson_bounds(self.rate, self.worth)
        return Estimate(self.rate, float(low), float(high))

    def is_clearly_above(self, promised: float) -> bool:
        """The binomial test, for counts that need not be whole."""
        wrong = self.rate * self.worth
        return wrong > 0 and bool(betainc(wrong, self.worth - wrong + 1, promised) <= _BROKEN_LEVEL)


def check(answering: Answering, truths: Truths | None, grader: Grader | None = None) -> Json:
    """Without `truths` it looks only for drift. A `grader` takes the place of the calibration's own."""
    references = [None] * answering.inputs.size if truths is None else _references(answering, truths)
    truths, tally, generator, first = truths or Truths([]), _Tally(), np.random.default_rng(0), 0
    for chunk in answering.chunks():
        # By their number in the file, counted from 0: the rows that have a prediction.
        rows = {
            number: (cells, answering.accepted(answer))
            for number, (cells, answer) in enumerate(answering.answered(chunk), first)
            if "prediction" in answer
        }
        first += len(chunk.rows)
        for number, (cells, answer) in rows.items():
            if not answer[IS_REPEAT]:
                _count(tally, answering, answer)
                if references[number] is None:
                    _offer(tally, answering, answer, (generator.random(), number + 1), cells)
        labelled = {place: number for place, number in enumerate(rows) if references[number] is not None}
        if labelled and chunk.predictions is not None:
            outputs = answering.task.outputs(chunk.predictions.select(np.array([*labelled])))
            own = [references[number] for number in labelled.values()]
            right = _graded(outputs, answering.calibration, own, truths.are_verdicts, grader)
            _judge(tally, outputs, {number: rows[number][1] for number in labelled.values()}, right)
    return _outcome(tally, answering, truths, sum(reference is not None for reference in references))


def _graded(
    outputs: Outputs, calibration: Calibration, references: list[Reference], are_verdicts: bool, grader: Grader | None
) -> np.ndarray:
    """Whether each of the outputs' answers is right."""
    answers = outputs.answers(calibration)
    assert answers is not None
    if are_verdicts:
        return np.array(references)[answers.example]
    return outputs.grade(answers, references, grader or calibration.grader)


def _count(tally: _Tally, answering: Answering, answer: Cells) -> None:
    if refusal := answer[REFUSAL]:
        tally.reasons[refusal.partition("'")[0].strip()] += 1
    if answering.calibration.class_frequencies:
        tally.predictions[answer["prediction"]] += 1


def _offer(tally: _Tally, answering: Answering, answer: Cells, lot: tuple[float, int], cells: Cells) -> None:
    """Keep a random sample of the accepted rows. The least sure ones would make a sound promise look broken."""
    if any(part.get("accepted") for part in answering.task.outputs.parts(answer)):
        cell = answering.inputs.cell_of(cells)
        push = heapq.heappush if len(tally.worth_labelling) < _TO_LABEL else heapq.heappushpop
        push(tally.worth_labelling, (*lot, cell[:300] if isinstance(cell, str) else ""))


def _judge(tally: _Tally, outputs: Outputs, answers: Mapping[int, Cells], right: np.ndarray) -> None:
    """`answers` are by row, and `right` has an entry for each of their parts."""
    verdicts = iter(right)
    for number, answer in answers.items():
        key = answer[INPUT_KEY] or number
        tally.copies[key] += 1
        for part, is_right in zip(outputs.parts(answer), verdicts, strict=False):
            tally.labelled += 1
            if part.get("accepted"):
                tally.accepted[key] += 1
                tally.errors[key] += not is_right


def _errors(tally: _Tally) -> tuple[_Error, _Error]:
    """Of the answers as they come, by Kish's effective size; and with each input once, as a promise is set."""
    accepted = np.array(list(tally.accepted.values()), float)
    wrong = np.array([tally.errors[key] for key in tally.accepted])
    copies = np.array([tally.copies[key] for key in tally.accepted])
    return _weighed(accepted, wrong), _weighed(accepted / copies, wrong / copies)


def _weighed(accepted: np.ndarray, wrong: np.ndarray) -> _Error:
    return _Error(float(wrong.sum() / accepted.sum()), float(accepted.sum() ** 2 / (accepted**2).sum()))


def _outcome(tally: _Tally, answering: Answering, truths: Truths, labelled_rows: int) -> Json:
    promise, drift, rows = answering.calibration.abstention, answering.drift, answering.inputs.size
    moved = drift.findings() if drift else []
    errors = _errors(tally) if tally.accepted else None
    if promise is None:
        verdict = DRIFTED if moved else CANNOT_TELL
        why = "This model makes no promise. For one, give --max_error to hf-calib calibrate."
    elif promise.threshold is None:
        verdict = DRIFTED if moved else CANNOT_TELL
        why = f"No error of {promise.max_error:g} could be promised, so this model accepts nothing. {promise.remedy()}"
    elif errors:
        verdict, why = _by_labels(tally, errors, promise, bool(moved))
    else:
        verdict, why = _by_drift(answering, bool(moved))
    return {
        "verdict": verdict,
        "why": why,
        "rows": rows,
        "max_error": promise and promise.max_error,
        "label_column": truths.column,
        "labelled": tally.labelled,
        "accepted": tally.accepted.total(),
        "error": (errors[0].estimate() if errors else Estimate()).as_json(),
        "moved": moved + (_what_else_moved(tally, answering) if moved or verdict == BROKEN else []),
        "notes": _on_the_labels(tally, answering, truths, labelled_rows),
        "worth_labelling": [
            {"row": row, "input": text} for _, row, text in sorted(tally.worth_labelling, key=lambda each: each[1])
        ],
    }


def _by_labels(tally: _Tally, errors: tuple[_Error, _Error], promise: Abstention, has_drifted: bool) -> tuple[str, str]:
    as_they_come, once_each = errors
    facts = (
        f"{in_words(as_they_come.estimate(), '.1%')} of the {tally.accepted.total():,} accepted answers with a label "
        f"are wrong, where at most {100 * promise.max_error:g}% were promised."
    )
    if f"{as_they_come.rate:.1%}" != f"{once_each.rate:.1%}":
        facts += f" Some inputs recur. With each counted once, it is {in_words(once_each.estimate(), '.1%')}."
    if any(error.is_clearly_above(promise.max_error) for error in errors):
        return BROKEN, facts
    if once_each.rate <= promise.max_error < as_they_come.rate:
        return DRIFTED if has_drifted else CANNOT_TELL, f"{facts} Review the inputs that recur most."
    is_within = once_each.rate <= promise.max_error and len(tally.accepted) >= _FEWEST_ACCEPTED
    if is_within and (not has_drifted or (once_each.estimate().high or 1) <= promise.max_error):
        return HOLDS, facts
    return DRIFTED if has_drifted else CANNOT_TELL, f"{facts} That is too close to tell: label more rows."


def _by_drift(answering: Answering, has_drifted: bool) -> tuple[str, str]:
    if has_drifted:
        return DRIFTED, "These rows are unlike the validation rows, so the promise may not hold."
    if answering.drift is None or answering.drift.answers < FEWEST_TO_JUDGE:
        return CANNOT_TELL, (
            f"Without labels, drift shows only among {FEWEST_TO_JUDGE} different rows or more, "
            "for a model that this release calibrated."
        )
    return HOLDS, "No drift shows. Only labels can show a change that leaves the model as sure as before."


def _on_the_labels(tally: _Tally, answering: Answering, truths: Truths, labelled_rows: int) -> list[str]:
    if not labelled_rows:
        if truths.column:
            return [f"The column {truths.column!r} holds no labels."]
        return ["No labels were read. If the rows have some, name their column with --label_column."]
    notes = [f"The labels are from the column {truths.column!r}."] if truths.column else []
    if answering.threshold is not None and not tally.accepted:
        notes.append("No labelled answer is accepted, so the labels say nothing of the promise.")
    elif labelled_rows < answering.inputs.size:
        notes.append(
            f"{labelled_rows:,} of the {answering.inputs.size:,} rows have a label. The verdict needs those to be a "
            "random sample, and not the ones that looked wrong."
        )
    if answering.task.outputs.several_labels and (
        blank := sum(cell is not None and is_blank(cell) for cell in truths.cells)
    ):
        notes.append(f"{blank:,} blank cells count as rows with none of the labels. Leave out any unlabelled rows.")
    return notes


def _what_else_moved(tally: _Tally, answering: Answering) -> list[str]:
    lines = [f"{count:,} rows: {reason}." for reason, count in tally.reasons.most_common(3)]
    if (frequencies := answering.calibration.class_frequencies) and (total := tally.predictions.total()):
        names = answering.task.class_names(answering.saved)
        shares = np.array([tally.predictions[names[label]] / total for label in range(len(frequencies))])
        grown = int((shares - frequencies).argmax())
        lines.append(
            f"The class that grew most is {names[grown]!r}, from {frequencies[grown]:.1%} to {shares[grown]:.1%}."
        )
    return lines
