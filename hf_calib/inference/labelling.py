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
from hf_calib.io.columns import candidates, resolve_column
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
    """Write `sample_to_label` for `check` and `calibrate` to read. Returns its size, and the column to fill."""
    column = column or trained_reference_column(task) or next(iter(inputs.reference_names), "label")
    rows: list[Cells] = [cells | {column: None} for _, cells in sample_to_label(inputs, promise)]
    types = {each.name: each.type for each in inputs.table.schema if each.name != column}
    for cells in rows if task.role != "text" else ():
        if isinstance(cells[inputs.column], str):  # A table names its files from where it lies.
            cells[inputs.column] = os.path.relpath(inputs.folder / cells[inputs.column], path.parent)
        elif path.suffix.lower() != ".parquet":
            raise InputError(
                f"{inputs.table.path} holds the {task.role} files themselves, so --to_label must end in .parquet."
            )
    if len(types) == 1 and inputs.column in types and task.input_columns and not candidates(types, task.input_columns):
        rows = [{task.input_columns[0]: cells[inputs.column]} for cells in rows]
        types = {task.input_columns[0]: types[inputs.column]}
    write_rows(path, pa.schema(types | {column: pa.string()}), [rows])
    return len(rows), column
