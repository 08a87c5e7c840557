"""The labels of new rows: where a file has them, and a sample to write them in."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_calib.calibration.abstention import (
    USUAL_ERROR,
    Abstention,
    enough_rows,
)
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES, candidates, resolve_column
from hf_calib.io.inputs import Inputs
from hf_calib.io.writing import write_rows
from hf_calib.tasks.task import Task, is_blank, trained_reference_column
from hf_calib.types import Cell, Cells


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
    return Truths(["" if is_blank(cell) else cell for cell in cells], name, are_verdicts)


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


def sample_to_label(inputs: Inputs, promise: Abstention | None) -> list[tuple[int, Cells]]:
    """Enough rows to check the promise, or to set it again, each with its number from 0.

    They are drawn from all rows, whatever the model says. They come in random order, so the first are a sample too.
    """
    size = max(enough_rows(USUAL_ERROR), enough_rows(promise.max_error) if promise else 0)
    chosen = np.random.default_rng(0).choice(inputs.size, min(size, inputs.size), replace=False).tolist()
    wanted = {*chosen}
    rows = {
        number: cells
        for number, (cells, fault) in enumerate(inputs.rows())
        if number in wanted and not fault and not is_blank(inputs.cell_of(cells))
    }
    return [(number, rows[number]) for number in chosen if number in rows]


def write_sample(
    path: Path, task: Task, inputs: Inputs, promise: Abstention | None, column: str | None
) -> tuple[int, str]:
    """Write `sample_to_label` for `check` and `calibrate` to read. Returns its size, and how to fill it in."""
    trained_on = trained_reference_column(task)
    column = column or (trained_on if trained_on and not trained_on.isdecimal() else task.reference_column)
    rows: list[Cells] = [cells | {column: task.unlabelled} for _, cells in sample_to_label(inputs, promise)]
    types = {each.name: each.type for each in inputs.table.schema if each.name != column}
    for cells in rows if task.role != "text" else ():
        cells[inputs.column] = _as_seen_from(path, cells[inputs.column], inputs)
    if (name := _input_name(task, inputs.column, [*types])) != inputs.column:
        rows = [cells | {name: cells[inputs.column]} for cells in rows]
        types = {name if own == inputs.column else own: kind for own, kind in types.items()}
    advice = f"Fill in its column {column!r}{', in place of each -1' if task.unlabelled else ''}, from the top."
    if task.group_column and not candidates(types, [task.group_column]):
        types[task.group_column] = pa.string()
        advice += f" Fill in {task.group_column!r} too, unless the rows are independent."
    write_rows(path, pa.schema(types | {column: pa.string()}), [rows])
    return len(rows), advice


def _as_seen_from(table: Path, cell: Cell, inputs: Inputs) -> Cell:
    """The cell of an image or a recording, for another table. A table names its files from where it lies."""
    if isinstance(cell, str):
        return os.path.relpath(inputs.folder / cell, table.parent)
    if table.suffix.lower() != ".parquet":
        raise InputError(f"{inputs.table.path} holds the files themselves, so --to_label must end in .parquet.")
    return cell


def _input_name(task: Task, column: str, header: list[str]) -> str:
    """The name under which the model finds its input without a flag."""
    is_usual = len(header) > 1 and candidates([column], TEXT_NAMES)
    if is_usual or column not in header or not task.input_columns or candidates(header, task.input_columns):
        return column
    return task.input_columns[0]
