"""Does the promise still hold? With labels it is measured. Without them, drift is looked for."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
from scipy.special import bdtrc

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.drift import FEWEST_TO_JUDGE
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates, names_for, settle
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.graders import as_verdicts
from hf_calib.metrics.intervals import Estimate, wilson_interval
from hf_calib.reporting.names import in_words
from hf_calib.run.answering import Answering, Cells, scores_in
from hf_calib.run.task import Answer, Task

HOLDS, BROKEN, DRIFTED, CANNOT_TELL = "holds", "broken", "drifted", "cannot tell"
_FEWEST_ACCEPTED, _TO_LABEL, _BROKEN_LEVEL = 30, 20, 0.01


@dataclass
class _Tally:
    """`labelled` counts the answers that have a truth, and `accepted` and `errors` are among those."""

    labelled: int = 0
    accepted: int = 0
    errors: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    predictions: Counter[str] = field(default_factory=Counter)
    worth_labelling: list[tuple[float, int, str]] = field(default_factory=list)


def truths_in(task: Task, inputs: Inputs, column: str | None) -> Iterator[Any]:
    """Each row's right answer, or None."""
    header = [name for name in inputs.table.header if name != inputs.column]
    matches = candidates(header, names_for(column, task.truth_columns()))
    if column and not matches:
        raise InputError(f"{inputs.table.path} has no column {column!r}. Found: {', '.join(header)}.")
    if matches:
        name = settle(inputs.table.path, "label", matches)
        return (cells.get(name) for cells, _ in inputs.rows())
    if inputs.truths is not None:
        return iter(inputs.truths())
    return (task.truth_in(inputs.cell_of(cells)) for cells, _ in inputs.rows())


def check(answering: Answering, truths: Iterable[Any] | None, are_verdicts: bool = False) -> dict[str, Any]:
    """With `are_verdicts`, a truth says whether the prediction is right, and not what the right one is."""
    tally, known, number = _Tally(), repeat(None) if truths is None else iter(truths), 0
    firsts = Answering(answering.task, answering.saved, answering.calibration, answering.inputs)
    for chunk in answering.undecided():
        labelled = []
        for cells, answer in chunk:
            truth, number = next(known), number + 1
            if "prediction" not in answer or not firsts.is_new(cells):
                continue
            is_blank = truth is None or (
                isinstance(truth, str) and not truth.strip() and not answering.task.several_labels
            )
            _count(tally, answering, answer, number, cells if is_blank else None)
            labelled += [] if is_blank else [(answering.accepted(answer), truth)]
        _judge(tally, answering, labelled, are_verdicts)
    return _verdict(tally, answering)


def _count(tally: _Tally, answering: Answering, answer: Answer, number: int, unlabelled: Cells | None) -> None:
    tally.reasons.update([answer["reason"].partition("'")[0].strip()] if answer["reason"] else [])
    if answering.calibration.class_frequencies:
        tally.predictions[answer["prediction"]] += 1
    scores = scores_in(answering.task, answer, answering.calibration.score_name)
    # The least sure of the accepted rows are where a broken promise shows first.
    accepted = [score for score in scores if score >= (answering.threshold or 0)]
    if unlabelled is not None and accepted:
        cell = answering.inputs.cell_of(unlabelled)
        push = heapq.heappush if len(tally.worth_labelling) < _TO_LABEL else heapq.heappushpop
        push(tally.worth_labelling, (-min(accepted), number, cell[:300] if isinstance(cell, str) else ""))


def _judge(tally: _Tally, answering: Answering, labelled: list[tuple[Answer, Any]], are_verdicts: bool) -> None:
    if not labelled:
        return
    answers, truths = zip(*labelled, strict=True)
    if are_verdicts:
        verdicts = [
            [each] * len(answering.task.parts(answer))
            for each, answer in zip(as_verdicts(list(truths), "the verdict"), answers, strict=True)
        ]
    else:
        verdicts = answering.task.verdicts(answers, truths, answering.calibration)
    for answer, rights in zip(answers, verdicts, strict=True):
        for part, is_right in zip(answering.task.parts(answer), rights, strict=True):
            tally.labelled += 1
            tally.accepted += part.get("accepted", False)
            tally.errors += bool(part.get("accepted") and not is_right)


def _verdict(tally: _Tally, answering: Answering) -> dict[str, Any]:
    promise, drift = answering.calibration.abstention, answering.drift
    moved = drift.findings() if drift else []
    error = (
        Estimate(tally.errors / tally.accepted, *wilson_interval(tally.errors, tally.accepted))
        if tally.accepted
        else Estimate()
    )
    if promise is None or promise.threshold is None:
        verdict, why = DRIFTED if moved else CANNOT_TELL, "This model makes no promise. Ask for one with --max_error."
    elif tally.accepted:
        verdict, why = _by_labels(tally, error, promise, bool(moved))
    elif moved:
        verdict, why = (
            DRIFTED,
            "These rows are unlike the validation rows, so the promise may not hold. Label some to know.",
        )
    elif drift is None or drift.answers < FEWEST_TO_JUDGE:
        verdict, why = (
            CANNOT_TELL,
            f"Without labels, drift shows only among {FEWEST_TO_JUDGE} different rows or more, "
            "for a model that this release calibrated.",
        )
    else:
        verdict, why = HOLDS, "No drift shows. Only labels can show a change that leaves the model as sure as before."
    return {
        "verdict": verdict,
        "why": why,
        "rows": answering.inputs.size,
        "max_error": promise and promise.max_error,
        "labelled": tally.labelled,
        "accepted": tally.accepted,
        "error": error.as_json(),
        "moved": moved + (_what_else_moved(tally, answering) if moved or verdict == BROKEN else []),
        "worth_labelling": [
            {"row": row, "input": text} for _, row, text in sorted(tally.worth_labelling, reverse=True)
        ],
    }


def _by_labels(tally: _Tally, error: Estimate, promise: Abstention, has_drifted: bool) -> tuple[str, str]:
    facts = (
        f"{in_words(error, '.1%')} of the {tally.accepted:,} accepted answers with a label are wrong, "
        f"where at most {100 * promise.max_error:g}% were promised."
    )
    if tally.errors and bdtrc(tally.errors - 1, tally.accepted, promise.max_error) <= _BROKEN_LEVEL:
        return BROKEN, facts
    is_within = tally.errors <= promise.max_error * tally.accepted and tally.accepted >= _FEWEST_ACCEPTED
    if is_within and (not has_drifted or (error.high or 1) <= promise.max_error):
        return HOLDS, facts
    return DRIFTED if has_drifted else CANNOT_TELL, f"{facts} That is too close to tell: label more rows."


def _what_else_moved(tally: _Tally, answering: Answering) -> list[str]:
    lines = [f"{count:,} rows: {reason}." for reason, count in tally.reasons.most_common(3)]
    if (frequencies := answering.calibration.class_frequencies) and (total := tally.predictions.total()):
        names = answering.task.names(answering.saved)  # type: ignore[attr-defined]
        shares = np.array([tally.predictions[names[label]] / total for label in range(len(frequencies))])
        grown = int((shares - frequencies).argmax())
        lines.append(
            f"The class that grew most is {names[grown]!r}, from {frequencies[grown]:.1%} to {shares[grown]:.1%}."
        )
    return lines
