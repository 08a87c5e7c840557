"""Read a classifier's texts with their labels: from tables, as pairs, or in fastText's form."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_calib.io import files
from hf_calib.io.columns import PAIR_NAMES, TEXT_NAMES, candidates, names_for
from hf_calib.io.formats import FileFormat
from hf_calib.io.labels import class_key
from hf_calib.io.opening import text_lines
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table
from hf_calib.run.splits import Splits, bundled_sample, check_not_empty, read_splits
from hf_calib.tasks.classes.data import class_names, declared_classes
from hf_calib.tasks.classes.options import ClassifierOptions
from hf_calib.tasks.labels.detection import with_any_label_sets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledTexts:
    """`names` are the classes, or the labels of which a row may have several. `columns` are settings for the task."""

    tables: Splits
    names: list[str]
    columns: dict[str, Any]


def read_labelled_texts(
    options: ClassifierOptions, text_columns: Sequence[str] | None = None, pair_column: str | None = None
) -> LabelledTexts:
    """Each split's `text` and `label`, and any `pair`. Several `text_columns` are joined.

    Without any data it gives the bundled sample, labelled as questions or not.

    Example:
        data = read_labelled_texts(options, ["subject", "body"])
    """
    first, *more = text_columns or [""]
    input_columns = names_for(first, [*TEXT_NAMES, *(pair[0] for pair in PAIR_NAMES)])
    layouts = options.layouts({"text": input_columns})

    def read(path: Path) -> Dataset:
        if not is_table(path) and _is_fasttext(path, options):
            return files.numbered(_read_fasttext(path, options))
        return files.numbered(files.read_table(path, layouts, options, keeps_others=True))

    def labelled(row: dict[str, str]) -> dict[str, str]:
        # The last mark gives the label, and is then taken away.
        return {"text": row["text"][:-1], "label": "question" if row["text"].endswith("?") else "other"}

    if options.has_data:
        tables = read_splits(options, layouts, read, may_be_blank="label", joined_columns=more)
    else:
        tables = {name: rows.map(labelled) for name, rows in bundled_sample([{"text": ["en"]}]).items()}
    pair_column = _second_of_pair(tables, input_columns, pair_column)
    for name, rows in tables.items() if pair_column else ():
        tables[name] = rows.rename_column(files.other_column(rows, str(pair_column), f"The {name} data"), "pair")
    columns = {"input_columns": input_columns, "joined_columns": more or None, "pair_column": pair_column}
    return LabelledTexts(*_with_classes(tables, options), columns)


def _with_classes(tables: Splits, options: ClassifierOptions) -> tuple[Splits, list[str]]:
    tables, label_names = with_any_label_sets(without_hidden_labels(tables), options)
    if label_names is not None:
        return tables, label_names
    tables = {name: files.without_blank_rows(rows, f"The {name} data") for name, rows in tables.items()}
    # A Hub dataset's test split often has no labels.
    tables = {name: rows for name, rows in tables.items() if len(rows) or not options.dataset_name}
    check_not_empty(tables, options)
    return tables, class_names(tables, declared_classes(options, options.label_columns), options)


def _second_of_pair(tables: Splits, input_columns: Sequence[str], asked: str | None) -> str | None:
    """The one that is asked for, or else the usual partner of the text's column, if the data has it."""
    if asked is not None:
        return None if asked.casefold() == "none" else asked
    others = [name.removeprefix(OTHER_COLUMN) for rows in tables.values() for name in rows.column_names]
    for first, second in PAIR_NAMES:
        if candidates(input_columns, [first]) and candidates(others, [second]):
            logger.info(f"Each row is a pair, with {second!r} second. To read one text, add --text_pair_column none.")
            return second
    return None


def without_hidden_labels(tables: Splits) -> Splits:
    """Data sets hide a label as −1. It is a class only on a scale around 0, such as −1, 0 and 1, in the first split."""

    def keys(rows: Dataset) -> set[str]:
        return {*map(class_key, rows.unique("label"))} if "label" in rows.column_names and len(rows) else set()

    known = keys(tables.get("train", next(iter(tables.values()))))
    if "-1" in known and len(known) > 1 and ("-2" in known or known <= {"-1", "0", "1", ""}):
        return tables
    kept = {}
    for name, rows in tables.items():
        labelled = rows.filter(lambda row: class_key(row["label"]) != "-1") if "-1" in keys(rows) else rows
        if len(labelled) < len(rows):
            logger.info(
                f"{len(rows) - len(labelled):,} {name} rows have the label -1, which means none, and are left out."
            )
        if len(labelled) or not len(rows) or name == "train" or len(tables) == 1:
            kept[name] = labelled
    return kept


_FASTTEXT = "__label__"


def _is_fasttext(path: Path, form: FileFormat) -> bool:
    return path.is_file() and any(_FASTTEXT in line for line in islice(text_lines(path, form.encoding), 20))


def _read_fasttext(path: Path, form: FileFormat) -> Dataset:
    """On each line, the words that start with `__label__` are its labels, and the rest is its text."""
    lines = [line.split() for line in text_lines(path, form.encoding)]
    labels = [[word.removeprefix(_FASTTEXT) for word in words if word.startswith(_FASTTEXT)] for words in lines]
    has_several = any(len(each) > 1 for each in labels)
    return Dataset.from_dict(
        {
            "text": [" ".join(word for word in words if not word.startswith(_FASTTEXT)) for words in lines],
            "label": [json.dumps(each) if has_several and each else "".join(each) for each in labels],
        }
    )
