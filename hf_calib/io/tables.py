"""The one reader of tables: CSV, TSV, JSON, Parquet and workbooks all become a header and streamed rows."""

import ast
import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hf_calib.errors import InputError
from hf_calib.io.delimited import Row, read_delimited
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.limits import MOST_IN_A_CELL, MOST_NESTING, NESTED_TOO_DEEPLY, check_cell
from hf_calib.io.opening import read_text, require_file, suffix_of, text_lines
from hf_calib.io.parquet import check_texts, opened_parquet
from hf_calib.io.workbooks import NoValue, find_header
from hf_calib.types import Cell, Cells

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = rf"{_QUOTED}|-?\d+(?:\.\d*)?|True|False"
_REMEDY = "Write one JSON object on each line, or one array of objects."
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet", *WORKBOOK_SUFFIXES)
ABSENT: Any = object()  # The cell of a JSON row that lacks the key.
_ARROW_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({date, datetime}): pa.timestamp("us"),
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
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

    decoder = json.JSONDecoder(strict=False, **parsing)

    def decode(text: str, where: str) -> Any:
        try:
            parsed = decoder.decode(text)
        except RecursionError:
            raise InputError(f"{where}: {NESTED_TOO_DEEPLY}") from None
        if len(text) > MOST_IN_A_CELL or text.count("[") + text.count("{") > MOST_NESTING:
            for number, item in enumerate(parsed if isinstance(parsed, list) else [parsed], 1):
                check_cell(item, f"{where}, item {number}" if isinstance(parsed, list) else where)
        return parsed

    if json_unit(path, encoding) == "item":
        try:
            items = decode(read_text(path, encoding), str(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. {_REMEDY}") from None
        yield from (row(number, item) for number, item in enumerate(items, 1))
        return
    for number, line in enumerate(text_lines(path, encoding), 1):
        try:
            yield row(number, decode(line, f"{path}, line {number}")) if line.strip() else JsonRow(number, None)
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
        parsed = json.loads(text, strict=False)
        is_label_studios = isinstance(parsed, dict) and parsed.keys() == {"choices"}
        return parsed["choices"] if is_label_studios and isinstance(parsed["choices"], list) else parsed
    if re.fullmatch(rf"\[\s*(?:(?:{_ITEM})(?:\s+|(?=\])))+\]", text):
        # NumPy leaves the commas out, and Python would join the items.
        text = f"[{', '.join(re.findall(_ITEM, text))}]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parsed if isinstance(parsed := ast.literal_eval(text), list | dict) else None
    return None


@dataclass(frozen=True)
class TableFile:
    """`rows()` starts from the top each time. A row's number counts the `unit`, such as lines, from 1.

    Attributes:
        title: The filled lines above the header.
        number_formats: Of a workbook: those of each row's cells.
    """

    path: Path
    schema: pa.Schema
    rows: Callable[[], Iterator[Row]]
    unit: str = "line"
    title: Sequence[list[str]] = ()
    number_formats: Callable[[], Iterator[list[str]]] | None = None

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

    With `verbatim` the rows are to be written back: blank and faulty ones come too, and cells keep their types.
    """
    require_file(path)
    if suffix_of(path) == ".parquet":
        return _parquet(path)
    if suffix_of(path) in JSON_SUFFIXES:
        return _json(path, form, verbatim)
    if suffix_of(path) in WORKBOOK_SUFFIXES:
        return _workbook(path, is_header, form, verbatim)
    if suffix_of(path) not in (".csv", ".tsv", ".txt") and not form.column_names:
        raise InputError(
            f"{path} is not of a known kind, and pickles are never loaded. Use one of {', '.join(TABLE_SUFFIXES)}."
        )
    header, rows, title = read_delimited(path, is_header, form)
    return TableFile(path, _of_text(header), partial(rows, verbatim), title=title)


def _workbook(path: Path, is_header: Callable[[list[str]], bool], form: FileFormat, verbatim: bool) -> TableFile:
    sheet, number, header, title = find_header(path, is_header, form)
    rows, names = partial(sheet.rows_below, number, len(header), verbatim), _of_text(header).names
    types: list[set[type]] = [set() for _ in header]
    for row in rows() if verbatim else ():
        for seen, cell in zip(types, row.cells, strict=True):
            seen.update([] if cell is None or isinstance(cell, NoValue) else [type(cell)])
    schema = pa.schema([(name, _arrow_type(seen)) for name, seen in zip(names, types, strict=True)])
    return TableFile(path, schema, rows, "row", title, partial(sheet.number_formats, number))


def _arrow_type(seen: set[type]) -> pa.DataType:
    """A column of mixed or nested values counts as text."""
    return _ARROW_TYPES.get(frozenset(seen), pa.string())


def _of_text(header: list[str]) -> pa.Schema:
    """Columns without a name are told apart as pandas does it."""
    is_shared = sum(not name.strip() for name in header) > 1
    names = (f"Unnamed: {place}" if is_shared and not name.strip() else name for place, name in enumerate(header))
    return pa.schema([(name, pa.string()) for name in names])


def _parquet(path: Path) -> TableFile:
    def rows() -> Iterator[Row]:
        with opened_parquet(path) as file:
            above = 0
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                check_texts(batch, path, above)
                cells = zip(*(column.to_pylist() for column in batch.columns), strict=True)
                yield from (Row(number, list(row)) for number, row in enumerate(cells, above + 1))
                above += len(batch)

    with opened_parquet(path) as file:
        return TableFile(path, file.schema_arrow.remove_metadata(), rows, "row")


def _json(path: Path, form: FileFormat, verbatim: bool) -> TableFile:
    """One pass finds the columns."""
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

    schema = pa.schema([(name, _arrow_type(seen)) for name, seen in types.items()])
    return TableFile(path, schema, rows, json_unit(path, form.encoding))
