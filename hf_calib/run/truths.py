"""Find the right answers in a file of new rows, and read them as training did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_calib.errors import InputError
from hf_calib.io.columns import candidates, settle
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.graders import as_verdicts
from hf_calib.run.answering import Answering
from hf_calib.run.task import Task, is_blank


class Truths(NamedTuple):
    """A cell for each row. With `are_verdicts`, it says whether the prediction is right, and not what would be."""

    cells: Sequence[Any]
    column: str | None = None
    are_verdicts: bool = False


def truths_in(answering: Answering, column: str | None = None, are_verdicts: bool = False) -> Truths:
    """From `column`, which may be "none", or else from the one that the model was trained on."""
    task, inputs = answering.task, answering.inputs
    if column == "none":
        return Truths([None] * inputs.size)
    if inputs.truths is not None:
        return Truths(list(inputs.truths(column)), column, are_verdicts)
    if (name := _truth_column(task, inputs, column)) is not None:
        cells = (cells.get(name) for cells, _ in inputs.rows())
        return Truths(["" if cell is None else cell for cell in cells], name, are_verdicts)
    return Truths([task.truth_in(answering.saved, inputs.cell_of(cells), cells) for cells, _ in inputs.rows()])


def _truth_column(task: Task, inputs: Inputs, asked: str | None) -> str | None:
    header, where = [name for name in inputs.table.header if name != inputs.column], inputs.table.path
    trained_on, usual = task.trained_truth_column, candidates(header, task.truth_columns())
    if not (wanted := asked or trained_on):
        return settle(where, "label", usual) if usual else None
    if matches := candidates(header, [wanted]):
        return settle(where, "label", matches)
    if asked:
        raise InputError(f"{where} has no column {asked!r}. Found: {', '.join(header)}.")
    if usual:
        raise InputError(
            f"{where} lacks the column {trained_on!r} that the model was trained on, and has {usual[0]!r}. Give "
            f"--label_column {usual[0]} if that holds the right answers, and otherwise --label_column none."
        )
    return None


def understood(answering: Answering, truths: Truths) -> list[Any]:
    """Before the model runs, so that labels of another kind are refused at once."""
    if not truths.are_verdicts:
        return answering.task.understood_truths(answering.saved, truths.cells, answering.inputs)
    verdicts = as_verdicts(["0" if is_blank(cell) else cell for cell in truths.cells], str(truths.column))
    return [None if is_blank(cell) else bool(each) for cell, each in zip(truths.cells, verdicts, strict=True)]
