"""Text columns from files and Hub datasets."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, load_dataset

from hf_calib.data.delimited import plain_name, read_delimited
from hf_calib.data.opening import read_parquet, read_text, require_file
from hf_calib.errors import InputError

logger = logging.getLogger(__name__)

# Each wanted column, with the names that it may have in a file. A reader takes the first layout that it finds.
Layout = Mapping[str, Sequence[str]]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, ".parquet")
LINE = "line"


def find_columns(found: Iterable[str], layouts: Sequence[Layout]) -> dict[str, str] | None:
    """Each wanted column's name among those found. `translation.en` answers to `en`."""
    found = list(found)
    for layout in layouts:
        chosen = {}
        for wanted, names in layout.items():
            for name in map(plain_name, names):
                matches = [
                    each for each in found if name in (plain_name(each), plain_name(each).removeprefix("translation."))
                ]
                if len(matches) > 1:
                    raise InputError(f"More than one column is named {name!r}: {matches}. Rename or remove one.")
                if matches:
                    chosen[wanted] = matches[0]
                    break
        if len(set(chosen.values())) == len(layout):
            return chosen
    return None


def require_columns(where: Any, found: Sequence[str], layouts: Sequence[Layout]) -> dict[str, str]:
    chosen = find_columns(found, layouts)
    if chosen is None:
        wanted = ", or ".join(" and ".join(repr(names[0]) for names in layout.values()) for layout in layouts)
        listed = ", ".join(repr(name[:40]) for name in found[:20])
        raise InputError(f"{where} needs the columns {wanted}. Found: {listed}. Rename them, or add a header row.")
    return chosen


def read_table(path: Path, layouts: Sequence[Layout]) -> Dataset:
    require_file(path)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return select_columns(Dataset(read_parquet(path)), layouts, path)
    if suffix in _JSON_SUFFIXES:
        return _read_json(path, layouts)
    if suffix not in (".csv", ".tsv", ".txt"):
        raise InputError(f"{path} is not of a known kind. Use one of {', '.join(TABLE_SUFFIXES)}.")
    header, lines = read_delimited(path, lambda names: find_columns(names, layouts) is not None)
    places = {wanted: header.index(name) for wanted, name in require_columns(path, header, layouts).items()}
    rows = [cells for _, cells in lines]
    return Dataset.from_dict({wanted: [cells[place] for cells in rows] for wanted, place in places.items()})


def _json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place in the file. A nested `translation` is flattened."""
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    records: list[tuple[str, Any]] = []
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            # A sentence that was written as a bare number keeps its spelling.
            parsed = json.loads(line, parse_int=str, parse_float=str, strict=False) if line.strip() else None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno if is_array else number}: {error.msg}. "
                "Write one JSON object on each line, or one array of objects."
            ) from None
        if is_array:
            records += [(f"{path}, item {place}", record) for place, record in enumerate(parsed or (), 1)]
        elif parsed is not None:
            records.append((f"{path}, line {number}", parsed))
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{where} is not a JSON object. Write each row as {{"column": "text", ...}}.')
        if isinstance(record.get("translation"), dict):
            record = {f"translation.{name}": value for name, value in record.pop("translation").items()} | record
        yield where, record


def _read_json(path: Path, layouts: Sequence[Layout]) -> Dataset:
    columns: dict[str, list[str | None]] = {}
    chosen_for: dict[tuple[str, ...], dict[str, str]] = {}
    for where, record in _json_records(path):
        if tuple(record) not in chosen_for:
            chosen_for[tuple(record)] = chosen = require_columns(where, list(record), layouts)
            layouts = [layout for layout in layouts if layout.keys() == chosen.keys()]
        for wanted, name in chosen_for[tuple(record)].items():
            if isinstance(record[name], bool):
                record[name] = json.dumps(record[name])
            if not isinstance(record[name], str | None):
                raise InputError(f"{where}: {name} must be text, but is {str(record[name])[:40]}.")
            columns.setdefault(wanted, []).append(record[name])
    return Dataset.from_dict(columns)


def select_columns(dataset: Dataset, layouts: Sequence[Layout], where: Any) -> Dataset:
    dataset = dataset.flatten()
    chosen = require_columns(where, dataset.column_names, layouts)
    return Dataset(pa.table({wanted: as_text(dataset, name, where) for wanted, name in chosen.items()}))


def as_text(dataset: Dataset, name: str, where: Any) -> pa.Array:
    """Class numbers become their names, where the dataset has those."""
    column = dataset.select_columns(name).with_format("arrow")[:][name]
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: {name} must hold text, but holds {column.type}.")
    if names := getattr(dataset.features[name], "names", None):
        column = pa.array([None if label is None or label < 0 else names[label] for label in column.to_pylist()])
    return column.cast(pa.large_string())


def read_aligned(stem: Path, extensions: Layout) -> Dataset:
    """One file for each column, named `stem.extension`, with a row on each line. `line` numbers the rows from 0."""
    paths = {}
    for wanted, options in extensions.items():
        candidates = [stem.with_name(f"{stem.name}.{extension}") for extension in options]
        paths[wanted] = next((path for path in candidates if path.is_file()), candidates[0])
        require_file(paths[wanted])
    # Not `splitlines`, which also breaks at U+2028 and its like.
    columns = {wanted: read_text(path).split("\n") for wanted, path in paths.items()}
    for lines in columns.values():
        if not lines[-1]:
            lines.pop()
    shortest = min(map(len, columns.values()))
    if any(line.strip() for lines in columns.values() for line in lines[shortest:]):
        sizes = " but ".join(f"{paths[wanted]} has {len(lines):,} lines" for wanted, lines in columns.items())
        raise InputError(f"{sizes}. Aligned files need the same number, with blank lines in the same places.")
    return Dataset.from_dict({wanted: lines[:shortest] for wanted, lines in columns.items()} | {LINE: range(shortest)})


def read_lines(path: Path) -> Dataset:
    """Running text, a row for each line. Blank lines stay with the line above, so that the rows add up to the file."""
    require_file(path)
    rows: list[str] = []
    for line in read_text(path).removesuffix("\n").split("\n"):
        if line.strip():
            rows.append(line + "\n")
        elif rows:
            rows[-1] += line + "\n"
    return Dataset.from_dict({"text": rows})


def without_blank_rows(dataset: Dataset, where: Any) -> Dataset:
    names = [name for name in dataset.column_names if name != LINE]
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


def read_whole_table(path: Path, likely_columns: Sequence[str]) -> Dataset:
    """Every column. The header is the first line with one of the likely columns, or else with several cells."""
    require_file(path)
    if path.suffix.lower() == ".parquet":
        return Dataset(read_parquet(path))
    if path.suffix.lower() in _JSON_SUFFIXES:
        records = [record for _, record in _json_records(path)]
        names = dict.fromkeys(name for record in records for name in record)
        return Dataset.from_dict(
            {name: [None if each.get(name) is None else str(each[name]) for each in records] for name in names}
        )
    likely = set(map(plain_name, likely_columns))
    for is_header in (lambda names: bool(likely & {*names}), lambda names: sum(map(bool, names)) > 1, any):
        header, lines = read_delimited(path, is_header)
        if is_header([plain_name(name) for name in header]):
            break
    rows = [cells for _, cells in lines]
    return Dataset.from_dict({name: [cells[place] for cells in rows] for place, name in enumerate(header)})


def load_hub_dataset(name: str, config_name: str | None) -> dict[str, Dataset]:
    try:
        return dict(load_dataset(name, config_name))
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load the dataset {name}: {reason} Check its name and your connection.") from None
