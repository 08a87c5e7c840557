"""The one reader of tables: CSV, TSV, JSON, Parquet and workbooks all become a header and streamed rows."""

import ast
import json
import re
import warnings
import zipfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.io.delimited import LINES_ABOVE_HEADER, Row, plain_name, read_delimited
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.opening import read_text, reading_parquet, require_file, suffix_of, text_lines
from hf_calib.types import Cell, Cells

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = rf"{_QUOTED}|-?\d+(?:\.\d*)?|True|False"
_REMEDY = "Write one JSON object on each line, or one array of objects."
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet", *WORKBOOK_SUFFIXES)
ABSENT: Any = object()  # The cell of a JSON row that lacks the key.
_JSON_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}
_ROWS_AT_ONCE = 256


class _Number(str):
    """A number as it was written."""


class JsonRow(NamedTuple):
    """`record` is None for a blank line, and for a faulty one, whose `fault` says why."""

    number: int
    record: Cells | None
    fault: str = ""


def json_unit(path: Path, encoding: str) -> str:
    """What a row's number counts: each "item" of an array, or each "line"."""
    first = next((line for line in text_lines(path, encoding) if line.strip()), "")
    return "item" if first.lstrip().startswith("[") else "line"


def every_json_row(path: Path, encoding: str, **parsing: Any) -> Iterator[JsonRow]:
    """An array is read whole, and lines one at a time."""

    def row(number: int, parsed: Any) -> JsonRow:
        return JsonRow(number, parsed) if isinstance(parsed, dict) else JsonRow(number, None, "it is not a JSON object")

    decode = json.JSONDecoder(strict=False, **parsing).decode
    if json_unit(path, encoding) == "item":
        try:
            items = decode(read_text(path, encoding))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. {_REMEDY}") from None
        yield from (row(number, item) for number, item in enumerate(items, 1))
        return
    for number, line in enumerate(text_lines(path, encoding), 1):
        try:
            yield row(number, decode(line)) if line.strip() else JsonRow(number, None)
        except json.JSONDecodeError as error:
            yield JsonRow(number, None, error.msg)


def json_records(path: Path, encoding: str) -> Iterator[JsonRow]:
    """The rows that are not blank. A number keeps its spelling, and a nested `translation` is flattened."""
    for number, record, fault in every_json_row(path, encoding, parse_int=_Number, parse_float=_Number):
        if fault:
            raise InputError(f"{path}, {json_unit(path, encoding)} {number}: {fault}. {_REMEDY}")
        if record is not None:
            yield JsonRow(number, flattened(record))


def flattened(record: Cells) -> Cells:
    if not isinstance(record.get("translation"), dict):
        return record
    others = {name: value for name, value in record.items() if name != "translation"}
    return {f"translation.{name}": value for name, value in record["translation"].items()} | others


def nested_text(value: object) -> str:
    """A list or an object from a cell, as JSON again."""

    def restored(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: restored(inner) for name, inner in part.items()}
        if isinstance(part, list):
            return [restored(inner) for inner in part]
        return json.loads(part) if isinstance(part, _Number) else part

    return json.dumps(restored(value), ensure_ascii=False, default=str)


def nested_cell(cell: Cell) -> Any:
    """A list or an object, also from a cell of text that holds one as JSON or as pandas saves it. Else None."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list | dict) else None
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if re.fullmatch(rf"\[\s*(?:(?:{_ITEM})(?:\s+|(?=\])))+\]", text):
        # NumPy leaves the commas out, and Python would join the items.
        text = f"[{', '.join(re.findall(_ITEM, text))}]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parsed if isinstance(parsed := ast.literal_eval(text), list | dict) else None
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Cell]:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Of styles and extensions that it would not write back.
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield book
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, without a password."
        ) from None


def _as_text(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)


def _cells(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the sheet short.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def find_header(path: Path, is_header: Callable[[list[str]], bool], form: FileFormat) -> tuple[str, int, list[str]]:
    """The sheet, the number of the header's row, and the header. Failing that, the first row that is not empty."""
    with _opened(path) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if form.sheet:
            sheets = [sheet for sheet in book.worksheets if plain_name(sheet.title) == plain_name(form.sheet)]
            if not sheets:
                raise InputError(f"{path} has no sheet {form.sheet!r}. Found: {', '.join(book.sheetnames)}.")
        tops = [
            (sheet.title, number, cells)
            for sheet in sheets
            for number, cells in islice(_cells(sheet), LINES_ABOVE_HEADER)
            if cells
        ]
    if not tops:
        raise InputError(f"{path} is empty.")
    fitting = [top for top in tops if form.column_names or is_header([plain_name(cell) for cell in top[2]])]
    if len(titles := list(dict.fromkeys(title for title, _, _ in fitting))) > 1:
        raise InputError(
            f"{path} has such a table on the sheets {', '.join(map(repr, titles))}. Name one with --sheet."
        )
    title, number, cells = (fitting or tops)[0]
    if form.column_names:
        unnamed = (f"column_{place + 1}" for place in range(len(form.column_names), len(cells)))
        return title, number - 1, [*form.column_names, *unnamed]
    return title, number, cells


def rows_below(path: Path, title: str, header_row: int, width: int, keeps_every_row: bool) -> Iterator[Row]:
    with _opened(path) as book:
        for number, cells in islice(_cells(book[title]), header_row, None):
            if len(cells) > width:
                raise InputError(
                    f"{path}, row {number}: {cells[-1][:40]!r} stands in a column without a header. Give it one."
                )
            if keeps_every_row or any(map(str.strip, cells)):
                yield Row(number, cells + [""] * (width - len(cells)))


@dataclass(frozen=True)
class TableFile:
    """`rows()` starts from the top each time. A row's number counts the `unit`, such as lines, from 1."""

    path: Path
    schema: pa.Schema
    rows: Callable[[], Iterator[Row]]
    unit: str = "line"

    @property
    def header(self) -> list[str]:
        return self.schema.names

    def where(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def columns(self) -> tuple[list[list[Cell]], Sequence[int]]:
        """Each column's cells, and each row's number."""
        rows, numbers = self.rows(), array("q")
        columns: list[list[Cell]] = [[] for _ in self.header]
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            numbers.extend(row.number for row in batch)
            for column, cells in zip(columns, zip(*(row.cells for row in batch), strict=True), strict=True):
                column.extend(cells)
        return columns, numbers


def is_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES


def open_table(
    path: Path, is_header: Callable[[list[str]], bool], form: FileFormat = UTF_8, verbatim: bool = False
) -> TableFile:
    """`is_header` recognises the header's line by its plain names, in a file that may have a title above it.

    With `verbatim` the rows are to be written back: blank and faulty ones come too, and JSON keeps its types.
    """
    require_file(path)
    if suffix_of(path) == ".parquet":
        return _parquet(path)
    if suffix_of(path) in JSON_SUFFIXES:
        return _json(path, form, verbatim)
    if suffix_of(path) in WORKBOOK_SUFFIXES:
        sheet, number, header = find_header(path, is_header, form)
        return TableFile(path, _of_text(header), partial(rows_below, path, sheet, number, len(header), verbatim), "row")
    if suffix_of(path) not in (".csv", ".tsv", ".txt") and not form.column_names:
        raise InputError(
            f"{path} is not of a known kind, and pickles are never loaded. Use one of {', '.join(TABLE_SUFFIXES)}."
        )
    header = read_delimited(path, is_header, form)[0]
    return TableFile(path, _of_text(header), lambda: read_delimited(path, is_header, form, verbatim)[1])


def _of_text(header: list[str]) -> pa.Schema:
    """Columns without a name are told apart as pandas does it."""
    is_shared = sum(not name.strip() for name in header) > 1
    names = (f"Unnamed: {place}" if is_shared and not name.strip() else name for place, name in enumerate(header))
    return pa.schema([(name, pa.string()) for name in names])


def _parquet(path: Path) -> TableFile:
    def rows() -> Iterator[Row]:
        with reading_parquet(path), pq.ParquetFile(path) as file:
            batches = (batch.columns for batch in file.iter_batches(_ROWS_AT_ONCE))
            cells = (zip(*(column.to_pylist() for column in columns), strict=True) for columns in batches)
            yield from (Row(number, list(row)) for number, row in enumerate(chain.from_iterable(cells), 1))

    with reading_parquet(path):
        return TableFile(path, pq.read_schema(path).remove_metadata(), rows, "row")


def _json(path: Path, form: FileFormat, verbatim: bool) -> TableFile:
    """One pass finds the columns. One of mixed or nested values counts as text."""
    records = partial(every_json_row if verbatim else json_records, path, form.encoding)
    types: dict[str, set[type]] = {}
    for _, record, _ in records():
        for name, value in (record or {}).items():
            is_huge = type(value) is int and abs(value) >= 1 << 53
            types.setdefault(name, set()).update([] if value is None else [str if is_huge else type(value)])

    def rows() -> Iterator[Row]:
        for number, record, fault in records():
            cells = [(record or {}).get(name, ABSENT) for name in types]
            yield Row(number, cells, fault and f"it is not valid JSON: {fault}")

    schema = pa.schema([(name, _JSON_TYPES.get(frozenset(seen), pa.string())) for name, seen in types.items()])
    return TableFile(path, schema, rows, json_unit(path, form.encoding))
