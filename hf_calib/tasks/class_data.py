"""A classifier's data: its classes, its texts from tables or in fastText's form, and any prior for each class."""

from __future__ import annotations

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset
from sklearn.metrics import f1_score
from torch import Tensor

from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import PAIR_NAMES, TEXT_NAMES, candidates, joined, names_for, require_columns
from hf_calib.io.delimited import is_index_column, plain_name
from hf_calib.io.files import LINE, other_columns
from hf_calib.io.flags import FileFormat
from hf_calib.io.labels import (
    check_one_spelling,
    class_key,
    class_order,
    counted_classes,
    match_classes,
    natural_order,
    spelling,
    with_new_classes,
)
from hf_calib.io.opening import text_lines
from hf_calib.io.parquet import read_plain_parquet
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table
from hf_calib.losses import priors
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.metrics.decisions import confusion_matrix
from hf_calib.metrics.measures import MOST_CLASSES
from hf_calib.metrics.predictions import OTHER_CLASS
from hf_calib.tasks.label_sets import LabelNames, labels_in, with_any_label_sets
from hf_calib.tasks.options import ClassifierOptions
from hf_calib.tasks.runner import Data, Split
from hf_calib.tasks.splits import (
    SAMPLE_NAME,
    Splits,
    bundled_sample,
    check_not_empty,
    given_files,
    hub_splits,
    read_splits,
    tokenised,
)
from hf_calib.types import Examples

if TYPE_CHECKING:
    from transformers import EvalPrediction, PreTrainedTokenizerBase, TrainingArguments

logger = logging.getLogger(__name__)


def class_names(splits: Splits, declared: list[str] | None, options: ClassifierOptions) -> list[str]:
    """The classes of all splits together, so that their numbers agree even where a split lacks one."""
    names = with_new_classes([], declared or ())
    for split, rows in splits.items():
        labels = rows.unique("label") if len(rows) else []
        check_one_spelling(labels, f"The {split} data")
        merged = [
            (label, names[place])
            for label, place in match_classes(labels, names).items()
            if spelling(label) != names[place]
        ]
        if merged:
            examples = ", ".join(f"{label!r} as {name!r}" for label, name in merged[:3])
            logger.info(f"The {split} data spells {len(merged)} classes otherwise, and is read with {examples}.")
        names = with_new_classes(names, labels)
    if not declared:
        names.sort(key=natural_order)
    _check_classes(names, options)
    if options.positive_label is not None:
        positive = match_classes([options.positive_label], names)
        if not positive:
            raise InputError(f"--positive_label is {options.positive_label!r}, but the classes are {names}.")
        names.append(names.pop(positive[options.positive_label]))
    return names


def _check_classes(names: list[str], options: ClassifierOptions) -> None:
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"The data has {len(names):,} classes, such as {names[:3]}, and needs 2 to {MOST_CLASSES:,}. "
            "Check --label_column."
        )
    if alike := [name for name, count in Counter(map(class_key, names)).items() if count > 1]:
        spellings = [name for name in names if class_key(name) == alike[0]]
        logger.warning(
            f"{', '.join(map(repr, spellings))} are kept as {len(spellings)} classes. If they are one, spell them "
            "alike."
        )
    if len(names) != 2 and (options.threshold_rule or options.positive_label or options.repair == "platt"):
        raise InputError(
            f"A threshold, a positive label or Platt's repair needs two classes, and the data has {len(names)}."
        )


def encoded_labels(splits: Splits, names: list[str]) -> dict[str, np.ndarray]:
    """For `LabelNames`, a 0 or 1 for each row and label. A class that the model lacks gets -100."""
    labels, has_several = {}, isinstance(names, LabelNames)
    for split, rows in splits.items():
        sets = [*map(labels_in, rows["label"][:])] if has_several else []
        cells = [label for each in sets for label in each] if has_several else rows["label"][:]
        numbers = match_classes({*cells}, names) or counted_classes({*cells}, names)
        unknown, keys = {*cells} - numbers.keys(), {*map(class_key, names)}
        if unclear := [label for label in unknown if has_several or split == "train" or class_key(label) in keys]:
            raise InputError(
                f"The {split} data has the label {min(unclear)!r}, which could be none or several of the classes. "
                "Spell it as in training."
            )
        numbers |= dict.fromkeys(unknown, IGNORE_INDEX)
        labels[split] = np.array([numbers[cell] for cell in cells])
        if has_several:
            owners, chosen = np.repeat(np.arange(len(sets)), [*map(len, sets)]), labels[split].astype(int)
            labels[split] = np.zeros((len(sets), len(names)), np.float32)
            labels[split][owners, chosen] = 1
    seen = labels.get("train", np.arange(len(names)))
    seen = seen.nonzero()[1] if seen.ndim == 2 else seen
    unseen = [names[label] for label in np.setdiff1d(np.arange(len(names)), seen)]
    if unseen:
        logger.warning(
            f"{len(unseen)} of the {len(names)} classes have no training rows, such as {unseen[:3]}. "
            "If the file is sorted by class, its first rows are no sample of it."
        )
    return labels


def declared_classes(options: ClassifierOptions, label_columns: list[str]) -> list[str] | None:
    """The order that a Hub dataset or a Parquet file gives its classes, which says which of two is the positive one."""
    if options.dataset_name:
        rows = next(iter(hub_splits(options).values()))
    elif (path := next(iter(given_files(options).values()), Path())).suffix.lower() == ".parquet":
        rows = Dataset(read_plain_parquet(path))
    else:
        return None
    columns = candidates(rows.column_names, label_columns)
    return getattr(rows.features[columns[0]], "names", None) if columns else None


def tokenise_labelled(tables: Splits, names: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> Splits:
    """Each split's tokens and numbered labels."""
    labels = encoded_labels(tables, names)

    def tokenise(table: Dataset, split: str) -> Dataset:
        return text.tokenise_texts(table, split, tokenizer, max_length).add_column("labels", labels[split].tolist())

    return tokenised(tables, tokenise)


def macro_f1(found: EvalPrediction) -> dict[str, float]:
    """A `compute_metrics` for the trainer. With several labels a row, each is given at a probability of ½."""
    logits = found.predictions[0] if isinstance(found.predictions, tuple) else found.predictions
    if found.label_ids.ndim == 2 and found.label_ids.shape[1] > 1:
        return {"macro_f1": float(f1_score(found.label_ids >= 0.5, logits >= 0, average="macro", zero_division=0))}
    return {"macro_f1": float(f1_score(found.label_ids, logits.argmax(-1), average="macro"))}


def read_labelled_texts(
    options: ClassifierOptions, text_columns: Sequence[str] | None = None, pair_column: str | None = None
) -> Data:
    """Each split's `text` and `label`, and any `pair`. Several `text_columns` are joined.

    Without any data it gives the bundled sample, labelled as questions or not.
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
    tables, names = _with_classes(tables, options)
    return Data(tables, class_names=names, settings=columns, sample_name=None if options.has_data else SAMPLE_NAME)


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


def labelled_splits(rows: Mapping[str, Examples], read: Splits, input_column: str) -> dict[str, Split]:
    """The model's rows beside what was read: the text, or what names the image, and the file's other columns."""
    return {
        name: Split(
            rows[name],
            {"input": _shown(table, input_column), **_row_numbers(table), **_other_classes(rows[name], table)},
            other_columns(table),
        )
        for name, table in read.items()
        if name != "train"
    }


def _shown(table: Dataset, input_column: str) -> list[str]:
    columns = [table[name][:] for name in (input_column, "pair") if name in table.column_names]
    return [joined(cells) for cells in zip(*columns, strict=True)]


def _other_classes(rows: Examples, table: Dataset) -> dict[str, list[str]]:
    """The label of each row whose class the model lacks, if there are any."""
    if "label" not in table.column_names or not (hasattr(rows, "labels") or isinstance(rows, Dataset)):
        return {}
    labels = np.array(rows["labels"][:] if isinstance(rows, Dataset) else rows.labels)
    if labels.ndim > 1 or labels.min() >= 0:
        return {}
    return {OTHER_CLASS: [name if label < 0 else "" for name, label in zip(table["label"][:], labels, strict=True)]}


def _row_numbers(table: Dataset) -> dict[str, list[str]]:
    """Where each row stood in its file, since blank ones are skipped and others are held out."""
    return {"row": [str(line + 1) for line in table[LINE][:]]} if LINE in table.column_names else {}


def prior_from_files(options: ClassifierOptions, args: TrainingArguments, names: list[str]) -> Tensor | None:
    """The matrix to smooth toward, if a flag names confusions, a hierarchy or embeddings."""
    given = {
        kind: Path(path)
        for kind in ("confusion", "hierarchy", "similarity")
        if (path := getattr(options, f"{kind}_prior"))
    }
    if not given:
        return None
    if (
        len(given) > 1
        or args.smoothing_prior != "uniform"
        or not (args.label_smoothing_factor or args.smoothing_start or args.smoothing_schedule == "auto")
    ):
        raise InputError("Give one prior, together with a --label_smoothing_factor above 0.")
    ((kind, path),) = given.items()
    if kind == "confusion":
        found = read_predictions(
            run_file(path, "validation") or path / "validation_predictions.parquet" if path.is_dir() else path
        )
        order = class_order(names, {label: found.name_of(label) for label in range(found.num_classes)}, f"file {path}")
        return priors.confusion_prior(
            confusion_matrix(found.labels, found.predicted, found.num_classes)[np.ix_(order, order)]
        )
    return _prior_from_table(kind, path, names, options.encoding)


def _prior_from_table(kind: str, path: Path, names: list[str], encoding: str) -> Tensor:
    table = files.read_whole_table(path, ["class", "label"], FileFormat(encoding))
    column = require_columns(path, table.column_names, [{"class": ["class", "label"]}])["class"]
    order = class_order(names, dict(enumerate(map(str, table[column]))), f"file {path}")
    others = [name for name in table.column_names if name != column and not is_index_column(plain_name(name))]
    if not others:
        raise InputError(
            f"{path} has no column beside {column!r}. "
            f"Add each class's {'ancestors' if kind == 'hierarchy' else 'embedding'}."
        )
    columns = {name: [class_key(cell) for cell in table.select(order)[name][:]] for name in others}
    if kind == "hierarchy":
        _check_broadest_first(path, columns)
        return priors.hierarchy_prior([[cell for cell in row if cell] for row in zip(*columns.values(), strict=True)])
    return priors.similarity_prior(
        [[_number(path, name, other, columns[other][row]) for other in others] for row, name in enumerate(names)]
    )


def _check_broadest_first(path: Path, columns: dict[str, list[str]]) -> None:
    for broad, narrow in pairwise(columns):
        pairs = [pair for pair in zip(columns[broad], columns[narrow], strict=True) if all(pair)]
        if len({group for group, _ in pairs}) > len({group for _, group in pairs}):
            raise InputError(
                f"{path}: {narrow!r} has fewer groups than {broad!r}, which comes before it. "
                "Keep only the ancestors' columns, broadest first, and give each group a name of its own."
            )


def _number(path: Path, class_name: str, column: str, cell: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    raise InputError(
        f"{path}: class {class_name!r} has {cell!r} under {column!r}. "
        "Keep only the embedding's columns, each with a finite number for every class."
    )
