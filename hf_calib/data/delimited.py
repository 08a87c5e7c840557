"""CSV and TSV as people save them. Every cell stays the text it was: nothing becomes a number or a missing value."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from hf_calib.data.opening import read_text
from hf_calib.errors import InputError

_SEPARATORS = (",", "\t", ";", "|")
_LINES_ABOVE_HEADER = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

Line = tuple[int, list[str]]


def is_index_column(plain: str) -> bool:
    """Row numbers, as pandas and R write them."""
    return bool(re.fullmatch(r"|unnamed:_\d+|_index_level_\d+_|index|#|row", plain))


def plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def read_delimited(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[list[str], Iterator[Line]]:
    """The header, and each row that is not empty with its line number.

    The separator and the header's line are those under which `is_header` recognises the plain names. Failing that,
    the first line is returned as the header, for the caller to report.
    """
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    start, first = 0, None
    for number, line in enumerate(islice(io.StringIO(text), _LINES_ABOVE_HEADER), 1):
        start += len(line)
        splits = {
            mark: next(csv.reader([line[:100_000].replace("\r", " ")], delimiter=mark, skipinitialspace=True))
            for mark in _SEPARATORS
        }
        for mark in sorted(splits, key=lambda mark: -len(splits[mark])):
            header = splits[mark]
            if is_header([plain_name(cell) for cell in header]):
                # With a single column no separator shows, so the file's name decides.
                mark = "\t" if len(header) == 1 and path.suffix.lower() == ".tsv" else mark
                return header, _rows(path, text[start:], line, number, mark, len(header))
            first = first or (header if line.strip() else None)
    return first or [], iter(())


def _rows(path: Path, body: str, header_line: str, header_number: int, mark: str, width: int) -> Iterator[Line]:
    unquoted = _unquoted_rows(body, width) if mark == "\t" and '"' not in header_line else None
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    reader = csv.reader(io.StringIO(body), delimiter=mark, skipinitialspace=f"{mark} " in header_line, strict=True)
    number = header_number + 1
    try:
        for cells in unquoted or reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                    raise csv.Error(f"it has {len(cells)} fields where the header has {width}")
                yield number, cells[:width]
            number = number + 1 if unquoted else header_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Give each row a field for each column. A field that holds {mark!r}, a "
            "quote or a line break goes in double quotes, with its own quotes doubled."
        ) from None


def _unquoted_rows(body: str, width: int) -> list[list[str]] | None:
    """Most TSV files have no quoting, and their quotes are text. None if this one was quoted, as spreadsheets do."""
    rows = [line.split("\t") for line in body.split("\n")]
    filled = [cells for cells in rows if any(cell.strip() for cell in cells)]
    if any(len(cells) < width or any(cell.strip() for cell in cells[width:]) for cells in filled):
        return None
    with_quotes = [cell for cells in filled for cell in cells if '"' in cell]
    was_quoted = all(map(_QUOTED_CELL.fullmatch, with_quotes)) and any('""' in cell for cell in with_quotes)
    return None if was_quoted else rows
