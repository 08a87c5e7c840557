"""A command's output files: where they may go, and writing rows as CSV, TSV, JSON Lines, Parquet or a workbook."""

import base64
import csv
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, repeat, zip_longest
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.io.atomic import is_our_page, written_whole
from hf_calib.io.folder import LIST_NAME, RECORD_NAME, RunFolder
from hf_calib.io.workbooks import NoValue
from hf_calib.types import Cell, Cells

logger = logging.getLogger(__name__)

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# After a sign, a spreadsheet runs only a call, a bar (which starts a program) or a reference to a cell.
_FORMULA = re.compile(r"\s*(=|[+\-@].*?([^\W\d][\w.]*\(|\||(?<![\w.])\$?[A-Za-z]{1,3}\$?\d+\b))", re.DOTALL)
_WORKBOOK_ROWS, _WORKBOOK_LETTERS = 1_048_575, 32_767

Batches = Iterable[list[Cells]]


def check_is_no_input(output: Path, inputs: Iterable[str | Path | None]) -> None:
    for given in inputs:
        if given and output.exists() and Path(given).exists() and output.samefile(given):
            raise InputError(f"{output} is an input, and would be written over. Choose another place for the output.")
    place = output.resolve()
    is_in_run = any((place.parent / name).is_file() for name in (LIST_NAME, RECORD_NAME))
    if is_in_run and place.name in RunFolder(place.parent).files("model", "description", "result"):
        raise InputError(f"{output} is part of a run, and would be written over. Choose another place for the output.")


def check_page(path: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """A page may replace an earlier page, and nothing else."""
    if path is None:
        return
    check_is_no_input(path, inputs)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html names the page to write, so {path} should end in .html.")
    if path.exists() and not (path.is_file() and is_our_page(path)):
        raise InputError(f"{path} exists, and hf_calib did not write it. Move it, or give --html another name.")


def check_output(
    path: Path,
    inputs: Iterable[str | Path | None],
    may_replace: bool,
    flag: str = "--output",
    other_suffixes: Sequence[str] = (),
) -> None:
    if path.suffix.lower() not in (*_SUFFIXES, *other_suffixes):
        raise InputError(f"{flag} {path} must end in one of {', '.join(_SUFFIXES)}.")
    check_is_no_input(path, inputs)
    if path.is_dir() or (path.exists() and not may_replace):
        raise InputError(f"{path} exists. Choose another {flag}, or add --overwrite to replace it.")


def write_rows(path: Path, schema: pa.Schema, batches: Batches, number_formats: Iterable[list[str]] = ()) -> None:
    """`number_formats` are for a workbook: those of each row's first cells."""
    suffix = path.suffix.lower()
    with written_whole(path) as partial:
        if suffix == ".parquet":
            _write_parquet(partial, schema, batches)
        elif suffix == ".xlsx":
            _write_workbook(partial, schema, batches, number_formats)
        else:
            # JSON may hold half of a surrogate pair, which no encoding takes.
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if suffix in (".csv", ".tsv"):
                    _write_delimited(file, "," if suffix == ".csv" else "\t", schema, batches)
                else:
                    file.writelines(_as_json(_as_shown(row)) + "\n" for batch in batches for row in batch)


def _with_header(schema: pa.Schema, batches: Batches) -> Iterator[list[Cell]]:
    yield schema.names
    for batch in batches:
        yield from ([row.get(name) for name in schema.names] for row in map(_as_shown, batch))


def _as_shown(row: Cells) -> Cells:
    return {name: cell.shown if isinstance(cell, NoValue) else cell for name, cell in row.items()}


def _write_parquet(path: Path, schema: pa.Schema, batches: Batches) -> None:
    with pq.ParquetWriter(path, schema) as parquet:
        for batch in batches:
            columns = [_column([row.get(each.name) for row in batch], each.type) for each in schema]
            parquet.write_table(pa.table(columns, schema=schema))


def _column(cells: list[Cell], kind: pa.DataType) -> pa.Array:
    def fitting(cell: Cell) -> Cell:
        if kind == pa.string():
            return _as_text(cell.shown if isinstance(cell, NoValue) else cell)
        if pa.types.is_timestamp(kind) and type(cell) is date:  # A workbook gives midnight as a date.
            return datetime.combine(cell, time())
        return None if isinstance(cell, NoValue) else cell

    return pa.array([None if cell is None else fitting(cell) for cell in cells], kind)


def _write_delimited(file: TextIO, separator: str, schema: pa.Schema, batches: Batches) -> None:
    table, guarded = csv.writer(file, delimiter=separator), 0
    for row in _with_header(schema, batches):
        cells = ["" if value is None else _as_text(value) for value in row]
        formulas = [bool(_FORMULA.match(cell)) for cell in cells]
        table.writerow(f"'{cell}" if is_formula else cell for cell, is_formula in zip(cells, formulas, strict=True))
        guarded += sum(formulas)
    if guarded:
        logger.warning(
            f"Cells that a spreadsheet would run as formulas got a leading apostrophe: {guarded:,} in all. To keep "
            "them as they are, write .xlsx, .jsonl or .parquet."
        )


def _write_workbook(path: Path, schema: pa.Schema, batches: Batches, number_formats: Iterable[list[str]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_of(value: Cell, row: int, number_format: str | None) -> Any:
        if not _needs_text(value):
            cell = WriteOnlyCell(sheet, value)
            cell.number_format = cell.number_format if number_format in (None, "General") else number_format
            return cell
        text = _as_text(value)
        if row > _WORKBOOK_ROWS or len(text) > _WORKBOOK_LETTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise InputError(
                f"Row {row:,} does not fit a workbook, which holds {_WORKBOOK_ROWS:,} rows, {_WORKBOOK_LETTERS:,} "
                "letters a cell, and no control characters. Write .csv or .parquet."
            )
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # Or a leading `=` would make it a formula.
        return cell

    try:
        formats = chain([[]], number_formats, repeat([]))
        for number, (row, own) in enumerate(zip(_with_header(schema, batches), formats, strict=False)):
            sheet.append([cell_of(value, number, form) for value, form in zip_longest(row, own[: len(row)])])
    finally:
        book.save(path)  # It also removes the sheet's temporary file.


def _needs_text(value: Cell) -> bool:
    """A workbook's numbers have 15 digits and are finite, and its times have no zone and begin in 1900."""
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) > 15
    if isinstance(value, date | time):
        return getattr(value, "tzinfo", None) is not None or getattr(value, "year", 1901) <= 1900
    return not (value is None or isinstance(value, timedelta) or (isinstance(value, float) and math.isfinite(value)))


def _as_json(value: object) -> str:
    def plain(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _as_text(value: object) -> str:
    text = _as_json(value) if isinstance(value, bool | list | dict) else str(value)
    return text.encode("utf-8", "backslashreplace").decode()
