"""Excel's workbooks, read with calamine. Their cells keep their types."""

import html
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime, time
from itertools import islice, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zlib import error as ZlibError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from hf_calib.errors import InputError
from hf_calib.io.delimited import LINES_ABOVE_HEADER, Row, plain_name
from hf_calib.io.flags import FileFormat
from hf_calib.io.limits import MOST_CELLS_IN_A_SHEET, check_cell, check_unpacked_size
from hf_calib.types import Cell

_FILLED = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)><(?!/)')
_UNCALCULATED = re.compile(rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*>([^<]*)</f>(?:<v ?/>|<v></v>)?</c>')


class NoValue(str):
    """A blank cell that shows an error such as #N/A, or has a formula that was never calculated."""

    shown: str

    @classmethod
    def of(cls, shown: str) -> "NoValue":
        cell = cls()
        cell.shown = shown
        return cell


def as_text(value: Cell) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"
    return value if isinstance(value, str) else "" if value is None else str(value)


@dataclass(frozen=True)
class Sheet:
    """`formulas` are those without a value, by their row and column from 1."""

    path: Path
    name: str
    content: Any
    formulas: dict[tuple[int, int], str]

    def lines(self) -> Iterator[Row]:
        """From row 1 and column A, each without the empty cells at its end."""
        if self.content.start is None:
            return
        margin = [None] * self.content.start[1]
        by_row: dict[int, dict[int, str]] = {}
        for (row, column), formula in self.formulas.items():
            by_row.setdefault(row, {})[column] = formula
        for number, values in enumerate(self.content.iter_rows(preserve_errors=True, empty_as_none=True), 1):
            cells = [*margin, *map(_typed, values)]
            for column, formula in by_row.get(number, {}).items():
                cells += [None] * (column - len(cells))
                cells[column - 1] = NoValue.of(f"={formula}")
            while cells and (cells[-1] is None or (type(cells[-1]) is str and not cells[-1])):
                cells.pop()
            yield Row(number, cells)

    def rows_below(self, header_row: int, width: int, verbatim: bool) -> Iterator[Row]:
        for number, cells, _ in islice(self.lines(), header_row, None):
            where = f"{self.path}, row {number}"
            if len(cells) > width:
                raise InputError(
                    f"{where}: {as_text(cells[-1])[:40]!r} stands in a column without a header. Give it one."
                )
            check_cell(cells, where)
            cells += [None] * (width - len(cells))
            if verbatim:
                yield Row(number, cells)
            elif any(as_text(cell).strip() or isinstance(cell, NoValue) for cell in cells):
                yield Row(number, [*map(as_text, cells)])

    def number_formats(self, header_row: int) -> Iterator[list[str]]:
        """Of each row's cells, such as the one that shows 42 as 00042. Calamine does not read them."""
        from openpyxl import load_workbook

        # The values matter more than their looks, so a stylesheet that openpyxl rejects is no fault.
        with suppress(Exception), closing(load_workbook(self.path, read_only=True)) as book:
            book[self.name].reset_dimensions()
            yield from ([cell.number_format for cell in row] for row in book[self.name].iter_rows(header_row + 1))
        yield from repeat([])


def _typed(value: Cell) -> Cell:
    if isinstance(value, CellError):
        return NoValue.of(value.value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 10**15 else value


def check_calculated(cells: list[Cell], where: str) -> None:
    if cell := next((cell.shown for cell in cells if isinstance(cell, NoValue) and cell.shown.startswith("=")), ""):
        raise InputError(
            f"{where} has formulas without values, such as {cell[:40]}. Open it in a spreadsheet, and save it."
        )


def _scanned(path: Path, title: str) -> dict[tuple[int, int], str]:
    """Refuse a sheet that calamine would fill all memory with, and find the formulas that it would take for blank."""
    formulas, rows, columns, rest = {}, 0, 0, b""
    with zipfile.ZipFile(path) as archive, archive.open(_part_of(archive, title)) as file:
        while block := file.read(1 << 22):
            text, mark, rest = (rest + block).rpartition(b"row>")
            filled = _FILLED.findall(text + mark)
            rows = max([rows, *map(int, {row for _, row in filled})])
            columns = max([columns, *map(_column_number, {column for column, _ in filled})])
            if rows * columns > MOST_CELLS_IN_A_SHEET:
                raise InputError(
                    f"{path}, row {rows:,}: the sheet {title!r} spans more than {MOST_CELLS_IN_A_SHEET:,} cells, which "
                    "is the limit. Delete any stray cell far from the table, or save it as .csv."
                )
            for column, row, formula in _UNCALCULATED.findall(text) if b"</f>" in text else ():
                formulas[int(row), _column_number(column)] = html.unescape(formula.decode(errors="replace"))
    return formulas


def _part_of(archive: zipfile.ZipFile, title: str) -> str:
    """The name of a sheet's file within the workbook."""
    book, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}")) for name in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    sheet = next(each for each in book.iterfind(".//{*}sheet") if each.get("name") == title)
    key = next(value for name, value in sheet.items() if name.endswith("}id"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == key)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _sheets(path: Path, asked: str | None) -> list[Sheet]:
    """The one that is asked for, or else all that are visible."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(part.file_size for part in archive.infolist()))
        with CalamineWorkbook.from_path(path) as book:
            known = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            titles = [each.name for each in known if each.visible == SheetVisibleEnum.Visible]
            if asked and not (titles := [each.name for each in known if plain_name(each.name) == plain_name(asked)]):
                raise InputError(f"{path} has no sheet {asked!r}. Found: {', '.join(book.sheet_names)}.")
            scans = {title: _scanned(path, title) for title in titles}
            return [
                Sheet(path, title, book.get_sheet_by_name(title, load_merged_cells=False), scans[title])
                for title in titles
            ]
    except (CalamineError, zipfile.BadZipFile, ZlibError, KeyError, OSError, SyntaxError, StopIteration) as error:
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, without a password."
        ) from None


def find_header(
    path: Path, is_header: Callable[[list[str]], bool], form: FileFormat
) -> tuple[Sheet, int, list[str], list[list[str]]]:
    """The sheet, the number of the header's row, the header, and the rows above it. Or else the first filled row."""
    tops = [
        (sheet, number, [*map(as_text, cells)])
        for sheet in _sheets(path, form.sheet)
        for number, cells, _ in islice(sheet.lines(), LINES_ABOVE_HEADER)
        if cells
    ]
    if not tops:
        raise InputError(f"{path} is empty.")
    fitting = [top for top in tops if form.column_names or is_header([plain_name(cell) for cell in top[2]])]
    if len(titles := list(dict.fromkeys(sheet.name for sheet, _, _ in fitting))) > 1:
        raise InputError(
            f"{path} has such a table on the sheets {', '.join(map(repr, titles))}. Name one with --sheet."
        )
    sheet, number, cells = (fitting or tops)[0]
    if form.column_names:
        unnamed = (f"column_{place + 1}" for place in range(len(form.column_names), len(cells)))
        return sheet, number - 1, [*form.column_names, *unnamed], []
    return sheet, number, cells, [above for own, row, above in tops if own is sheet and row < number]
