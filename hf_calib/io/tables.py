"""The one reader of tables: CSV, TSV, JSON, Parquet and workbooks all become a header and streamed rows."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.io.delimited import Row, read_delimited
from hf_calib.io.formats import UTF_8, FileFormat
from hf_calib.io.json_rows import JSON_SUFFIXES, every_json_row, json_records, json_unit
from hf_calib.io.opening import reading_parquet, require_file, suffix_of
from hf_calib.io.workbooks import WORKBOOK_SUFFIXES, find_header, rows_below

TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet", *WORKBOOK_SUFFIXES)
ABSENT: Any = object()  # The cell of a JSON row that lacks the key.
_JSON_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}
_ROWS_AT_ONCE = 256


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

    def columns(self) -> tuple[list[list[Any]], Sequence[int]]:
        """Each column's cells, and each row's number."""
        rows, numbers = self.rows(), array("q")
        columns: list[list[Any]] = [[] for _ in self.header]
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
