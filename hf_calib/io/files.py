"""Text columns from files and Hub datasets."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, load_dataset

from hf_calib.errors import InputError
from hf_calib.io.columns import NO_HEADER, Layout, candidates, fitting_layouts, joined, require_columns
from hf_calib.io.delimited import is_index_column, plain_name
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.limits import LONG_CELL, MOST_IN_A_CELL
from hf_calib.io.opening import read_text, require_file, suffix_of, text_lines
from hf_calib.io.parquet import read_plain_parquet
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import ABSENT, JSON_SUFFIXES, TableFile, nested_text, open_table
from hf_calib.io.workbooks import check_calculated
from hf_calib.types import Cell

logger = logging.getLogger(__name__)

LINE = "line"
# Ends a row that is only a piece of a very long line. No text that was read can hold it.
CONTINUED = "\0"
_LONGEST_LINE, _PIECE = 100_000, 10_000
# The cells of these may be lists or objects, which are handed on as JSON.
_NESTED_ROLES = (
    "messages",
    "prompt",
    "completion",
    "question",
    "choices",
    "label",
    "tokens",
    "tags",
    "spans",
    OTHER_COLUMN + "tools",
    OTHER_COLUMN + "history",
)


def read_table(path: Path, layouts: Sequence[Layout], form: FileFormat = UTF_8, keeps_others: bool = False) -> Dataset:
    """A column of text for each role. With `keeps_others`, the file's other columns come too, as `column.NAME`."""
    require_file(path)
    if suffix_of(path) == ".parquet":
        return select_columns(Dataset(read_plain_parquet(path)), layouts, path, keeps_others)
    table = open_table(path, lambda names: bool(fitting_layouts(names, layouts)), form)
    if suffix_of(path) in JSON_SUFFIXES:
        return _rows_by_their_own_keys(table, layouts, keeps_others)
    cells = dict(zip(table.header, table.columns()[0], strict=True))
    chosen = _with_others(require_columns(path, table.header, layouts, cells.get), table.header, keeps_others)
    for name in (name for role, name in chosen.items() if table.number_formats and not role.startswith(OTHER_COLUMN)):
        check_calculated(cells[name], f"{path}: {name}")
    return Dataset.from_dict({role: cells[name] for role, name in chosen.items()})


def _with_others(chosen: dict[str, str], header: Sequence[str], keeps_others: bool) -> dict[str, str]:
    others = [
        name
        for name in header
        if keeps_others and name not in chosen.values() and not is_index_column(plain_name(name))
    ]
    return chosen | {OTHER_COLUMN + name.strip(): name for name in others}


def other_columns(rows: Dataset) -> dict[str, list[str]]:
    names = [name for name in rows.column_names if name.startswith(OTHER_COLUMN)]
    return {name.removeprefix(OTHER_COLUMN): [cell or "" for cell in rows[name][:]] for name in names}


def other_column(rows: Dataset, name: str, where: str | Path) -> str:
    """The column that the file calls `name`, among those that have no role."""
    others = [column.removeprefix(OTHER_COLUMN) for column in rows.column_names if column.startswith(OTHER_COLUMN)]
    if not (matches := candidates(others, [name])):
        raise InputError(f"{where} has no further column {name!r}. Found: {', '.join(others) or 'none'}.")
    return OTHER_COLUMN + matches[0]


def with_joined(rows: Dataset, role: str, more: Sequence[str], where: str | Path) -> Dataset:
    """With the text of `more` columns after that of the role's own."""
    if not more or not len(rows):
        return rows
    columns = [other_column(rows, name, where) for name in more]
    return rows.map(lambda row: {role: joined(row[name] for name in (role, *columns))}, remove_columns=columns)


def _rows_by_their_own_keys(table: TableFile, layouts: Sequence[Layout], keeps_others: bool) -> Dataset:
    """Rows of JSON may differ in their keys."""
    rows: list[dict[str, str | None]] = []
    chosen_for: dict[tuple[str, ...], dict[str, str]] = {}
    header = table.header
    for number, cells, _ in table.rows():
        where = table.where(number)
        record = {name: cell for name, cell in zip(header, cells, strict=True) if cell is not ABSENT}
        if tuple(record) not in chosen_for:
            chosen = require_columns(where, list(record), layouts)
            layouts = [layout for layout in layouts if layout.keys() == chosen.keys()]
            chosen_for[tuple(record)] = _with_others(chosen, list(record), keeps_others)
        rows.append({})
        for role, name in chosen_for[tuple(record)].items():
            value = json.dumps(record[name]) if isinstance(record[name], bool) else record[name]
            if isinstance(value, str | None):
                rows[-1][role] = value and str(value)
            elif role in _NESTED_ROLES:
                rows[-1][role] = nested_text(value)
            elif not role.startswith(OTHER_COLUMN):
                raise InputError(f"{where}: {name} must be text, but is {str(value)[:40]}.")
    return Dataset.from_dict(
        {role: [row.get(role) for row in rows] for role in dict.fromkeys(role for row in rows for role in row)}
    )


def select_columns(
    dataset: Dataset, layouts: Sequence[Layout], where: str | Path, keeps_others: bool = False
) -> Dataset:
    dataset = _flattened(dataset, layouts)
    chosen = require_columns(where, dataset.column_names, layouts, lambda name: dataset[name][:])
    roles = _with_others(chosen, plain_columns(dataset), keeps_others)
    return Dataset(pa.table({role: as_text(dataset, name, where) for role, name in roles.items()}))


def _flattened(dataset: Dataset, layouts: Sequence[Layout]) -> Dataset:
    """Nested columns that a role can take become JSON, and the others are split into their parts."""
    names = [name for layout in layouts for role in layout if role in _NESTED_ROLES for name in layout[role]]
    for name in candidates(dataset.column_names, [*names, "tools", "history"] if names else []):
        if pa.types.is_nested(dataset.data.schema.field(name).type):
            dataset = dataset.add_column(f"{name} as JSON", as_json_text(dataset, name)).remove_columns(name)
            dataset = dataset.rename_column(f"{name} as JSON", name)
    return dataset.flatten()


def as_json_text(dataset: Dataset, name: str) -> pa.Array:
    """The numbers in a list of classes become their names, where the dataset has those."""
    cells, names = dataset[name][:], getattr(getattr(dataset.features[name], "feature", None), "names", None)
    if names:
        cells = [cell and [names[label] if label >= 0 else None for label in cell] for cell in cells]
    return pa.array([None if cell is None else nested_text(_without_nulls(cell)) for cell in cells], pa.large_string())


def _without_nulls(cell: Cell) -> Any:
    """Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(cell, dict):
        return {name: _without_nulls(value) for name, value in cell.items() if value is not None}
    return [_without_nulls(item) for item in cell] if isinstance(cell, list) else cell


def plain_columns(dataset: Dataset) -> list[str]:
    """The columns whose cells can be written as text."""
    kinds = (pa.types.is_primitive, pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary)
    return [column.name for column in dataset.data.schema if any(is_kind(column.type) for is_kind in kinds)]


def as_text(dataset: Dataset, name: str, where: str | Path) -> pa.Array:
    """Class numbers become their names, where the dataset has those."""
    column = dataset.select_columns(name).with_format("arrow")[:][name]
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: {name} must hold text, but holds {column.type}.")
    if names := getattr(dataset.features[name], "names", None):
        column = pa.array([None if label is None or label < 0 else names[label] for label in column.to_pylist()])
    return column.cast(pa.large_string())


def read_aligned(stem: Path, extensions: Layout, form: FileFormat = UTF_8) -> Dataset:
    """One file for each column, named `stem.extension`, with a row on each line. `line` numbers the rows from 0."""
    paths = {}
    for wanted, options in extensions.items():
        candidates = [stem.with_name(f"{stem.name}.{name}{packed}") for name in options for packed in ("", ".gz")]
        paths[wanted] = next((path for path in candidates if path.is_file()), candidates[0])
        require_file(paths[wanted])
    if len({*paths.values()}) < len(paths):
        raise InputError(f"{paths[wanted]} would be both sides. Give each language the code that its file ends in.")
    # Not `splitlines`, which also breaks at U+2028 and its like.
    columns = {wanted: read_text(path, form.encoding).split("\n") for wanted, path in paths.items()}
    for wanted, lines in columns.items():
        if len(longest := max(lines, key=len)) > MOST_IN_A_CELL:
            raise InputError(f"{paths[wanted]}, line {lines.index(longest) + 1}: {LONG_CELL}")
        if not lines[-1]:
            lines.pop()
    shortest = min(map(len, columns.values()))
    if any(line.strip() for lines in columns.values() for line in lines[shortest:]):
        sizes = " but ".join(f"{paths[wanted]} has {len(lines):,} lines" for wanted, lines in columns.items())
        raise InputError(f"{sizes}. Aligned files need the same number, with blank lines in the same places.")
    return Dataset.from_dict({wanted: lines[:shortest] for wanted, lines in columns.items()} | {LINE: range(shortest)})


def read_lines(path: Path, form: FileFormat = UTF_8) -> Dataset:
    """Running text, a row for each line. Blank lines stay with the line above, so that the rows add up to the file."""
    require_file(path)
    rows: list[str] = []
    for line in text_lines(path, form.encoding):
        line = line.removesuffix("\n") + "\n"
        if line.strip():
            *starts, end = pieces(line)
            rows += [*(start + CONTINUED for start in starts), end]
        elif rows:
            rows[-1] += line
    return Dataset.from_dict({"text": rows})


def pieces(text: str) -> Iterator[str]:
    """A tokenizer takes over a hundred bytes for each letter, so a very long text is cut, at spaces if it can."""
    start = 0
    while len(text) > _LONGEST_LINE and len(text) - start > 2 * _PIECE:
        space = text.find(" ", start + _PIECE, start + 2 * _PIECE - 100)
        end = space if space > 0 else start + _PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def numbered(dataset: Dataset) -> Dataset:
    """With `line`, which counts the rows from 0."""
    return (
        dataset.add_column(LINE, list(range(len(dataset))))
        if len(dataset) and LINE not in dataset.features
        else dataset
    )


def without_blank_rows(dataset: Dataset, where: str | Path, may_be_blank: str = "") -> Dataset:
    names = [
        name for name in dataset.column_names if name not in (LINE, may_be_blank) and not name.startswith(OTHER_COLUMN)
    ]
    kept, partly_blank, start = [], [], 0
    for batch in dataset.select_columns(names).iter(10_000) if names else ():
        for number, cells in enumerate(zip(*batch.values(), strict=True), start):
            filled = [bool(cell and cell.strip()) for cell in cells]
            if all(filled):
                kept.append(number)
            elif any(filled):
                partly_blank.append(number + 1)
        start += 10_000
    if partly_blank:
        logger.warning(
            f"{where}: skipped {len(partly_blank):,} rows with a blank {' or '.join(names)}, "
            f"the first of them row {partly_blank[0]:,}."
        )
    return dataset if len(kept) == len(dataset) else dataset.select(kept)


def read_whole_table(path: Path, likely_columns: Sequence[str], form: FileFormat = UTF_8) -> Dataset:
    """Every column. The header is the first line with one of the likely columns, or else with several cells."""
    require_file(path)
    if suffix_of(path) == ".parquet":
        return Dataset(read_plain_parquet(path))
    likely = set(map(plain_name, likely_columns))
    for is_header in (lambda names: bool(likely & {*names}), lambda names: sum(map(bool, names)) > 1, any):
        table = open_table(path, is_header, form)
        names = [plain_name(name) for name in table.header]
        if is_header(names):
            break
    if not (form.column_names or likely & {*names} or suffix_of(path) in JSON_SUFFIXES):
        shown = ", ".join(name[:30] for name in table.header[:6])
        logger.warning(f"{path}: the row {shown!r} is taken as the header. {NO_HEADER}")
    columns = ([None if cell in (None, ABSENT) else str(cell) for cell in cells] for cells in table.columns()[0])
    return Dataset.from_dict(dict(zip(table.header, columns, strict=True)))


def load_hub_dataset(name: str, config_name: str | None) -> dict[str, Dataset]:
    try:
        return dict(load_dataset(name, config_name))
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load the dataset {name}: {reason} Check its name and your connection.") from None
