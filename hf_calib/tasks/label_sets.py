"""Several labels a row: as a list in a cell, as a cell such as `billing, login`, or as a column of 0 and 1 for each."""

import json
import logging
import re
from collections.abc import Sequence

from datasets import Dataset

from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import candidates, cell_named
from hf_calib.io.delimited import plain_name
from hf_calib.io.labels import (
    check_one_spelling,
    class_key,
    combination_among,
    natural_order,
    spelling,
    with_new_classes,
)
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import nested_cell
from hf_calib.metrics.classes import MOST_LABELS
from hf_calib.tasks.options import ClassifierOptions
from hf_calib.tasks.splits import Splits
from hf_calib.types import Cells

logger = logging.getLogger(__name__)

YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


class LabelNames(list[str]):
    """The names of labels of which a row may have any number, in place of those of classes."""


def labels_in(cell: str) -> list[str]:
    """From a cell that `with_label_sets` wrote."""
    return json.loads(cell)


def indicator_columns(rows: Dataset, asked: Sequence[str] | None, where: str) -> list[str]:
    """The labels' columns as asked for; or else all but an id, if there are several and each holds only 0 and 1."""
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
    # Label Studio writes a single choice as it is, and several as an object.
    if lists and (len(lists) == sum(map(bool, cells)) or lists[0].startswith("{")):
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


def with_any_label_sets(splits: Splits, options: ClassifierOptions) -> tuple[Splits, LabelNames | None]:
    """If rows may have several labels: the splits with a list of them in each cell of `label`, and all their names."""
    filled = {name: rows for name, rows in splits.items() if len(rows)}
    declared: list[str] = []
    if any("label" not in rows.column_names for rows in filled.values()):
        splits, declared = _from_indicator_columns(splits, options)
    elif options.asks_for_several_labels:
        splits = with_label_sets(splits, options.label_separator)
    elif not options.single_label and (sign := sign_of_several(splits)):
        logger.warning(
            f"The label {sign[:80]!r} is a list, so the data is read as several labels a row, and a blank cell as "
            "none. If each cell is one class, add --single_label."
        )
        splits = with_label_sets(splits, None)
    else:
        _refuse_unclear_lists(splits, options)
        return splits, None
    for name, rows in filled.items():
        if name != "train" and "label" in rows.column_names and not any(map(spelling, rows.unique("label"))):
            logger.warning(f"The {name} split has no labels, so it is not measured.")
            splits = {other: kept for other, kept in splits.items() if other != name}
    return splits, _label_names(splits, declared, options)


def _refuse_unclear_lists(splits: Splits, options: ClassifierOptions) -> None:
    """Such as `billing login`, where each word is also a label alone."""
    names = {spelling(cell) for rows in splits.values() if len(rows) for cell in rows.unique("label")}
    for name in () if options.single_label else sorted(names):
        for mark in " /+&":
            if len(parts := {part.strip() for part in name.split(mark)}) > 1 and parts <= names:
                raise InputError(
                    f"The label {name!r} could be one class, or a list of labels that also occur alone. Add "
                    f"--single_label for the first, or --label_separator {mark!r} for the second."
                )


def _from_indicator_columns(splits: Splits, options: ClassifierOptions) -> tuple[Splits, list[str]]:
    declared: list[str] = []
    for name, rows in [(name, rows) for name, rows in splits.items() if len(rows)]:
        columns = indicator_columns(rows, declared or options.indicator_columns, name)
        if "label" in rows.column_names or not columns:
            found = ", ".join(
                repr(column.removeprefix(OTHER_COLUMN)) for column in rows.column_names[:20] if column != files.LINE
            )
            raise InputError(
                f"The {name} data needs the column {options.label_columns[0]!r} like every split, or a column of 0 "
                f"and 1 for each label. Found: {found}. Name them with --label_column or --indicator_columns."
            )
        declared = declared or [column.removeprefix(OTHER_COLUMN) for column in columns]
        splits = splits | {name: from_indicators(rows, columns, name)}
    logger.info(f"A row may have several labels: each of the columns {', '.join(declared[:20])} is one.")
    return splits, declared


def _label_names(splits: Splits, declared: list[str], options: ClassifierOptions) -> LabelNames:
    names = declared
    for split, rows in splits.items():
        labels = {label for cell in (rows.unique("label") if len(rows) else ()) for label in labels_in(cell)}
        check_one_spelling(labels, f"The {split} data")
        names = with_new_classes(names, sorted(labels))
    if not 2 <= len(names) <= MOST_LABELS:
        raise InputError(
            f"The data has {len(names):,} labels, such as {names[:3]}, and needs 2 to {MOST_LABELS:,}. "
            "Check --label_column and --label_separator."
        )
    options.check_one_answer_a_row("several labels")
    unfit = (
        "positive_label",
        "confusion_prior",
        "hierarchy_prior",
        "similarity_prior",
        "corruptions",
        "corruptions_dir",
    )
    if given := [flag for flag in unfit if getattr(options, flag, None)] + (
        ["repair top_label"] if options.repair == "top_label" else []
    ):
        raise InputError(f"--{given[0]} needs one label a row, and the data has several. Leave it out.")
    return LabelNames(names if declared else sorted(names, key=natural_order))


def marked_labels(row: Cells, names: Sequence[str]) -> list[str] | None:
    """A new row's labels, from a column of 0 and 1 for each. None where it has no such columns, or they are blank."""
    marks = {name: class_key(cell_named(row, name)) for name in names}
    if not any(marks.values()) or not all(candidates(row, [name]) for name in names):
        return None
    return [name for name, mark in marks.items() if mark in YES]
