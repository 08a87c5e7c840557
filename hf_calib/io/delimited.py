"""CSV and TSV as people save them. Every cell stays the text it was: nothing becomes a number or a missing value."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hf_calib.errors import InputError
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.limits import LONG_CELL, MOST_IN_A_CELL, check_cell
from hf_calib.io.opening import suffix_of, text_lines
from hf_calib.types import Cell

_SEPARATORS = (",", "\t", ";", "|")
LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 2_000_000
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


class Row(NamedTuple):
    number: int
    cells: list[Cell]
    fault: str = ""


def is_index_column(plain: str) -> bool:
    """Row numbers, as pandas and R write them."""
    return bool(re.fullmatch(r"|unnamed:_\d+|_index_level_\d+_|index|#|row", plain))


def plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


class Delimited(NamedTuple):
    """`rows(True)` gives empty and faulty rows too. `title` has the filled lines above the header."""

    header: list[str]
    rows: Callable[[bool], Iterator[Row]]
    title: list[list[str]]


def read_delimited(path: Path, is_header: Callable[[list[str]], bool], form: FileFormat = UTF_8) -> Delimited:
    """The separator and the header's line are those under which `is_header` recognises the plain names.

    Failing that, the first filled line is the header, for the caller to report.
    """
    csv.field_size_limit(MOST_IN_A_CELL)
    above: list[dict[str, list[str]]] = []
    first: Delimited | None = None
    for number, line in enumerate(islice(text_lines(path, form.encoding), LINES_ABOVE_HEADER), 1):
        splits = {
            mark: next(csv.reader([line[:_LONGEST_HEADER].replace("\r", " ")], delimiter=mark, skipinitialspace=True))
            for mark in _SEPARATORS
        }
        if form.column_names and line.strip():
            return _under_given_names(path, form, number, line, splits)
        for mark in sorted(splits, key=lambda mark: -len(splits[mark])):
            header = splits[mark]
            # With a single column no separator shows, so the file's name decides.
            mark = "\t" if len(header) == 1 and suffix_of(path) == ".tsv" else mark
            rows = _Body(path, form, number, line, mark, len(header)).rows
            if is_header([plain_name(cell) for cell in header]):
                return Delimited(header, rows, [each[mark] for each in above if any(map(str.strip, each[mark]))])
            first = first or (Delimited(header, rows, []) if line.strip(" \n" + "".join(_SEPARATORS)) else None)
        above.append(splits)
    if first is None and not any(line.strip() for line in text_lines(path, form.encoding)):
        raise InputError(f"{path} is empty.")
    return first or Delimited([], lambda keeps_every_row: iter(()), [])


def _under_given_names(path: Path, form: FileFormat, number: int, line: str, splits: dict[str, list[str]]) -> Delimited:
    """A file without a header, whose first row is `line`."""
    names = form.column_names or ()
    has_tabs = suffix_of(path) == ".tsv" and "\t" in line
    mark = "\t" if has_tabs else max(splits, key=lambda mark: len(splits[mark]))
    width = line.count("\t") + 1 if mark == "\t" else len(splits[mark])
    header = [*names, *(f"column_{place + 1}" for place in range(len(names), width))]
    return Delimited(header, _Body(path, form, number - 1, "", mark, len(header)).rows, [])


@dataclass(frozen=True)
class _Body:
    """The lines below the header."""

    path: Path
    form: FileFormat
    lines_above: int
    header_line: str
    mark: str
    width: int

    def _lines(self) -> Iterator[str]:
        return islice(text_lines(self.path, self.form.encoding), self.lines_above, None)

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) == self.width or (len(cells) > self.width and not any(map(str.strip, cells[self.width :])))

    def rows(self, keeps_every_row: bool) -> Iterator[Row]:
        for number, cells in self._split(keeps_every_row):
            is_empty = not any(map(str.strip, cells))
            if not is_empty and self._fits(cells):
                yield Row(number, cells[: self.width])
            elif not is_empty and not keeps_every_row:
                raise self._malformed(number, f"it has {len(cells)} fields where the header has {self.width}")
            elif keeps_every_row:
                fault = "" if is_empty else f"it has {len(cells)} fields where the header has {self.width}"
                # Nothing of the row is lost: what is too much stays in its last cell.
                kept = [*cells[: self.width - 1], "" if is_empty else self.mark.join(cells[self.width - 1 :])]
                yield Row(number, kept + [""] * (self.width - len(kept)), fault)

    def _split(self, is_lenient: bool) -> Iterator[tuple[int, list[str]]]:
        """With `is_lenient`, the quotes of a line that is not quoted rightly are text."""
        number = self.lines_above + 1
        if self.mark == "\t" and '"' not in self.header_line and not self._is_quoted():
            for place, line in enumerate(self._lines(), number):
                cells = line.removesuffix("\n").split("\t")
                if len(line) > MOST_IN_A_CELL:
                    check_cell(cells, f"{self.path}, line {place}")
                yield place, cells
            return
        spaced = f"{self.mark} " in self.header_line
        recent: deque[str] = deque(maxlen=1)
        lines = (recent.append(line) or line for line in self._lines())  # type: ignore[func-returns-value]
        reader = csv.reader(lines, delimiter=self.mark, skipinitialspace=spaced, strict=True)
        while True:
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise InputError(f"{self.path}, line {number}: {LONG_CELL} Or a quote is not closed.") from None
                # A quote that runs over several lines has swallowed rows, and nothing says where they end.
                if not is_lenient or self.lines_above + reader.line_num > number:
                    raise self._malformed(number, str(error)) from None
                yield number, recent[0].removesuffix("\n").split(self.mark)
            number = self.lines_above + reader.line_num + 1

    def _is_quoted(self) -> bool:
        """Most TSV files have no quoting, and their quotes are text. Spreadsheets do quote."""
        only_whole_cells, has_doubled = True, False
        for line in (line for line in self._lines() if '"' in line):
            cells = line.removesuffix("\n").split("\t")
            with_quotes = [cell for cell in cells if '"' in cell]
            if not self._fits(cells):
                return True
            only_whole_cells &= all(map(_QUOTED_CELL.fullmatch, with_quotes))
            has_doubled |= any('""' in cell for cell in with_quotes)
        return only_whole_cells and has_doubled

    def _malformed(self, number: int, fault: str) -> InputError:
        return InputError(
            f"{self.path}, line {number}: {fault}. Give each row a field for each column. A field that holds "
            f"{self.mark!r}, a quote or a line break goes in double quotes, with its own quotes doubled."
        )
