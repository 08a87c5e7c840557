"""Rows to run a model on: from a file, a folder of images or recordings, or a program. Every row and column comes."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from hf_calib.errors import InputError
from hf_calib.io.columns import NO_HEADER, candidates, cell_named, joined, resolve_column
from hf_calib.io.delimited import Row, is_index_column, plain_name
from hf_calib.io.flags import FileFormat
from hf_calib.io.limits import LONG_CELL, MOST_IN_A_CELL
from hf_calib.io.opening import require_file, suffix_of, text_lines
from hf_calib.io.tables import ABSENT, TableFile, flattened, is_table, open_table
from hf_calib.types import Cell, Cells, Examples

logger = logging.getLogger(__name__)


_MARKUP_SUFFIXES = (
    ".xml",
    ".html",
    ".htm",
    ".tmx",
    ".po",
    ".pot",
    ".srt",
    ".vtt",
    ".yaml",
    ".yml",
    ".resx",
    ".strings",
)
Stored = Cells  # `bytes`, `path` or both, as `datasets` keeps an image or a recording.


AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")


@dataclass(frozen=True)
class Inputs:
    """`folder` is what the paths of files in the table are relative to."""

    table: TableFile
    size: int
    column: str
    folder: Path
    joined: tuple[str, ...] = ()
    reference_names: Sequence[str] = ()  # Those that a column of right answers may have.
    # Right answers that a file which is no table has. It is told any column that the user named.
    truths: Callable[[str | None], Iterable[Cell]] | None = None

    def cell_of(self, cells: Cells) -> Any:
        """The row's input, with the text of any `joined` columns after it."""
        cell = flattened(cells).get(self.column)
        return joined([cell, *(cell_named(cells, name) for name in self.joined)]) if self.joined else cell

    def rows(self) -> Iterator[tuple[Cells, str]]:
        """Each row's cells by column, and what is wrong with it, if anything."""
        header = self.table.header
        for row in self.table.rows():
            yield {name: cell for name, cell in zip(header, row.cells, strict=True) if cell is not ABSENT}, row.fault


def open_inputs(path: Path, names: Sequence[str], is_asked: bool, role: str, form: FileFormat) -> Inputs:
    """`role` says what the input's column holds, such as "text", and `names` are those that it may have."""
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, and this model reads text. Give a table, or a file with a text on each line."
        )
    require_file(path)
    if not is_table(path) and not form.column_names:
        _refuse_markup(path, form)
        return one_column(path, role, partial(_lines_as_cells, path, form))
    table = open_table(path, lambda header: bool(candidates(header, names)), form, verbatim=True)
    _check_header(table, is_asked)
    size, header = 0, dict.fromkeys(table.header)
    for cells, _ in Inputs(table, 0, "", path.parent).rows():  # This pass checks the encoding too.
        size, header = size + 1, header | dict.fromkeys(flattened(cells))
    if not size:
        raise InputError(f"{path} has no rows.")
    return Inputs(table, size, input_column(path, list(header), names, is_asked, role), path.parent)


def _lines_as_cells(path: Path, form: FileFormat) -> Iterator[str]:
    for number, line in enumerate(text_lines(path, form.encoding), 1):
        if len(line) > MOST_IN_A_CELL + 1:
            raise InputError(f"{path}, line {number}: {LONG_CELL}")
        yield line.removesuffix("\n")


def _refuse_markup(path: Path, form: FileFormat) -> None:
    """Refuse XML, HTML and the like. Their lines are no rows, and a model would answer each all the same."""
    first = next((line for line in text_lines(path, form.encoding) if line.strip()), "")
    if suffix_of(path) in _MARKUP_SUFFIXES or first.lstrip().casefold().startswith(("<?xml", "<!doctype", "<html")):
        raise InputError(
            f"{path} is a document with markup, and not a text on each line. Give a table, or to a translator, "
            "XLIFF or PO."
        )


def one_column(path: Path, name: str, cells: Callable[[], Iterable[Cell]], kind: pa.DataType | None = None) -> Inputs:
    table = TableFile(
        path,
        pa.schema([(name, kind or pa.string())]),
        lambda: (Row(number, [cell]) for number, cell in enumerate(cells(), 1)),
    )
    if not (size := sum(1 for _ in cells())):
        raise InputError(f"{path} has no rows.")
    return Inputs(table, size, name, path if path.is_dir() else path.parent)


def input_column(path: Path, header: list[str], names: Sequence[str], is_asked: bool, role: str) -> str:
    matches, plain = candidates(header, names), [name for name in header if not is_index_column(plain_name(name))]
    if role in matches and role != "text":
        return role  # The others are then the paths that the files once had.
    if not matches and len(plain) == 1 and not is_asked:
        logger.warning(f"{path}: running on its only column, under the header {plain[0][:60]!r}. {NO_HEADER}")
        return plain[0]
    if not matches:
        listed = ", ".join(repr(name[:40]) for name in header[:20])
        raise InputError(
            f"{path} needs the column {names[0]!r}. Found: {listed}. Name one with --{role}_column. {NO_HEADER}"
        )
    return resolve_column(path, role, matches)


def _check_header(table: TableFile, is_asked: bool) -> None:
    """One name is little evidence: the line that has it may be a row with that word, under a header of other names."""
    width = sum(not is_index_column(plain_name(name)) for name in table.header)
    full = [line for line in table.title if sum(map(bool, map(str.strip, line))) >= max(2, width)]
    if full and not is_asked:
        raise InputError(
            f"{table.path}: both {', '.join(full[0])[:60]!r} and {', '.join(table.header)[:60]!r} could be the header. "
            "Name the column to read with --text_column."
        )
    if twice := [name for name, count in Counter(table.header).items() if count > 1]:
        raise InputError(
            f"{table.path} has more than one column named {twice[0]!r}. Rename one, so that both can be kept."
        )
    if table.title:
        logger.info(f"{table.path}: the lines above the header, from {table.title[0][0][:40]!r} on, are a title.")


def inputs_in_memory(rows: Examples, names: Sequence[str], role: str) -> Inputs:
    """From texts, images, conversations, dicts, a DataFrame or a Dataset. One of them alone is one row."""
    records = [
        dict(row) if _is_record(row) else {names[0]: str(row) if isinstance(row, Path) else row}
        for row in _listed(rows)
    ]
    header = list(dict.fromkeys(str(name) for record in records for name in record)) or [names[0]]
    if len(header) > 1 and not candidates(header, names):
        raise InputError(f"The rows need the key {names[0]!r}. Found: {', '.join(header[:20])}.")
    numbered = [Row(number, [record.get(name, ABSENT) for name in header]) for number, record in enumerate(records, 1)]
    table = TableFile(
        Path("The rows"), pa.schema([(name, pa.string()) for name in header]), lambda: iter(numbered), "row"
    )
    return Inputs(
        table,
        len(records),
        header[0] if len(header) == 1 else input_column(table.path, header, names, False, role),
        Path(),
    )


def _listed(rows: Examples) -> list[Cell]:
    if hasattr(rows, "notna"):  # A DataFrame or a Series, whose blank cells are NaN.
        rows = rows.astype(object).where(rows.notna(), None)
        rows = rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
    is_one = isinstance(rows, str | bytes | Path | Mapping) or not hasattr(rows, "__iter__")
    listed = [rows] if is_one else list(rows)
    is_conversation = listed and all(isinstance(row, Mapping) and {"role", "content"} <= row.keys() for row in listed)
    return [listed] if is_conversation else listed


def _is_record(row: Any) -> bool:
    """Whether it is a row of named cells, and not an image or a recording as `datasets` keeps one."""
    return isinstance(row, Mapping) and not ("array" in row or row.keys() == {"bytes", "path"})


def stored_cell(cell: Cell, folder: Path) -> Stored:
    """From a table's cell, which holds a file or names one in `folder`."""
    stored = cell
    if not isinstance(cell, dict):
        stored = {"bytes" if isinstance(cell, bytes) else "path": cell}
    name = str(stored.get("path") or "").strip()
    return {"bytes": stored.get("bytes"), "path": name and str(_with_suffix(folder / name))}


def _with_suffix(path: Path) -> Path:
    """Kaggle's tables name an image without its suffix."""
    suffixes = () if path.suffix else (".jpg", ".png", ".jpeg", ".tif")
    return next((named for suffix in suffixes if os.path.isfile(named := Path(f"{path}{suffix}"))), path)


def media_folder(table: Path, cells: Iterable[Cell]) -> Path:
    """Where the files lie that a table names: beside it, or for `train.csv` in `train_images`, `train` or `images`."""
    stem, names = table.name.partition(".")[0], [name for name in map(name_in, islice(cells, 20)) if name.strip()]
    folders = [table.parent / name for name in ("", f"{stem}_images", stem, "images")]
    has_them = (own for own in folders if any(os.path.isfile(stored_cell(name, own)["path"]) for name in names))
    return next(has_them, table.parent)


def media_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Relative to the folder and sorted, without hidden ones. It says how many other files there are."""
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    paths = [path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    others = [path for path in paths if path.suffix.lower() not in suffixes]
    if 0 < len(others) < len(paths):
        kinds = ", ".join(kind for kind, _ in Counter(path.suffix or path.name for path in others).most_common(5))
        logger.warning(f"{folder}: skipped {len(others):,} files of a kind that is not read ({kinds}).")
    return [path for path in paths if path.suffix.lower() in suffixes]


def name_in(cell: Cell) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name if isinstance(name, str) else ""


def media_inputs(path: Path, role: str, suffixes: Sequence[str]) -> Inputs | None:
    """A row for each file of a folder, or for the one file. None for anything else, such as a table."""
    if not path.is_dir() and suffix_of(path) not in suffixes:
        return None
    names = media_files(path, suffixes) if path.is_dir() else [Path(path.name)]
    if not names or not path.exists():
        raise InputError(f"{path} holds no {role} files. Their names end in {', '.join(suffixes[:8])} or the like.")

    def folder_names(column: str | None) -> list[str | None]:
        if column:
            raise InputError(f"{path} has no columns: an image's label is the name of its folder.")
        return [name.parts[0] if len(name.parts) > 1 else None for name in names]

    inputs = one_column(path, role, lambda: (name.as_posix() for name in names))
    return replace(inputs, truths=folder_names) if role == "image" else inputs
