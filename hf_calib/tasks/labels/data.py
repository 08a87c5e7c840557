"""Several labels a row: as a list in a cell, as a cell such as `billing, login`, or as a column of 0 and 1 for each."""

import json
import re
from collections.abc import Mapping, Sequence

from datasets import Dataset

from hf_calib.errors import InputError
from hf_calib.io.delimited import plain_name
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.labels import class_key, combination_among, spelling
from hf_calib.io.run_predictions import OTHER_COLUMN

YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")

Splits = Mapping[str, Dataset]


class LabelNames(list[str]):
    """The names of labels of which a row may have any number, in place of those of classes."""


def labels_in(cell: str) -> list[str]:
    """From a cell that `with_label_sets` wrote."""
    return json.loads(cell)


def indicator_columns(rows: Dataset, asked: Sequence[str] | None, where: str) -> list[str]:
    """Those that are asked for; or else all but an id, if there are several and each holds only 0 and 1."""
    others = [name for name in rows.column_names if name.startswith(OTHER_COLUMN)]
    if asked is None:
        answers = {name: {class_key(cell) for cell in rows.unique(name)} for name in others}
        found = [name for name in others if {""} != answers[name] <= {"0", "1", "true", "false", ""}]
        rest = [name for name in others if name not in found and not re.search(r"(\b|_)id$", name.casefold())]
        return found if len(found) > 1 and not rest else []
    by_name = {plain_name(name.removeprefix(OTHER_COLUMN)): name for name in others}
    if missing := [name for name in asked if plain_name(name) not in by_name]:
        raise InputError(f"The {where} data has no column {missing[0]!r}. Found: {', '.join(by_name)}.")
    return [by_name[plain_name(name)] for name in asked]


def from_indicators(rows: Dataset, columns: list[str], where: str) -> Dataset:
    sets: list[list[str]] = [[] for _ in range(len(rows))]
    for column in columns:
        name = column.removeprefix(OTHER_COLUMN)
        for number, cell in enumerate(rows[column][:]):
            if class_key(cell) in YES:
                sets[number].append(name)
            elif class_key(cell) not in _NO:
                raise InputError(f"The {where} data, row {number + 1:,}: {name} is {cell[:40]!r}, and must be 0 or 1.")
    return _with_sets(rows.remove_columns(columns), sets)


def sign_of_several(splits: Splits) -> str | None:
    """A cell which shows that the column of labels holds several a row."""
    return lists_labels([spelling(cell) for rows in splits.values() if len(rows) for cell in rows.unique("label")])


def lists_labels(cells: Sequence[str]) -> str | None:
    lists = [cell for cell in cells if isinstance(nested_cell(cell), list)]
    if lists and len(lists) == sum(map(bool, cells)):
        return max(lists, key=len)
    return combination_among([cell for cell in cells if cell])


def with_label_sets(splits: Splits, separator: str | None) -> dict[str, Dataset]:
    """Each cell of `label` becomes a JSON list of names. A blank one is a row without labels."""
    cells = {name: [spelling(cell) for cell in rows["label"][:]] if len(rows) else [] for name, rows in splits.items()}
    names = labels_by_cell([cell for each in cells.values() for cell in each], separator)
    return {
        name: _with_sets(rows, [names[cell] for cell in cells[name]]) if len(rows) else rows
        for name, rows in splits.items()
    }


def labels_by_cell(cells: Sequence[str], separator: str | None) -> dict[str, list[str]]:
    """How a cell lists its labels shows only in all of them together."""
    distinct = {cell: nested_cell(cell) for cell in cells}
    separator = separator or _separator([cell for cell, listed in distinct.items() if not isinstance(listed, list)])
    vectors = [listed for listed in distinct.values() if isinstance(listed, list)]
    # A list with a 0 or a 1 for each label. A list of the labels' numbers would not repeat one.
    are_indicators = (
        len({*map(len, vectors)}) == 1
        and all(class_key(value) in ("0", "1", "true", "false") for vector in vectors for value in vector)
        and any(len({*map(class_key, vector)}) < len(vector) for vector in vectors)
    )

    def names_in(cell: str) -> list[str]:
        listed = distinct[cell]
        if isinstance(listed, list) and are_indicators:
            return [str(place) for place, value in enumerate(listed) if class_key(value) in YES]
        names = map(spelling, listed if isinstance(listed, list) else cell.split(separator))
        return list(dict.fromkeys(filter(None, names)))

    return {cell: names_in(cell) for cell in distinct}


def _separator(cells: list[str]) -> str:
    marks = [mark for mark in ",;|" if any(mark in cell for cell in cells)]
    if len(marks) > 1:
        raise InputError(
            f"The labels hold both {marks[0]!r} and {marks[1]!r}. Say which stands between two with --label_separator."
        )
    return marks[0] if marks else ","


def _with_sets(rows: Dataset, sets: list[list[str]]) -> Dataset:
    rows = rows.remove_columns("label") if "label" in rows.column_names else rows
    return rows.add_column("label", [json.dumps(names) for names in sets])
