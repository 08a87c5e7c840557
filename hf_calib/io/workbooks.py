"""Excel workbooks, read a row at a time. A cell becomes the text that one would type to get it."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.delimited import LINES_ABOVE_HEADER, Row, plain_name
from hf_calib.io.formats import FileFormat

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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


def _as_text(value: Any) -> str:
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
