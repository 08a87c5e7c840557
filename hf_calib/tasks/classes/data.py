"""A classifier's classes, and its rows as the model takes them."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import EvalPrediction

from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.labels import (
    check_one_spelling,
    class_key,
    counted_classes,
    match_classes,
    natural_order,
    spelling,
    with_new_classes,
)
from hf_calib.io.opening import read_parquet
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.measures import MOST_CLASSES
from hf_calib.run.splits import Splits, given_files, hub_splits, tokenised
from hf_calib.tasks.classes.options import ClassifierOptions
from hf_calib.tasks.labels.data import LabelNames, labels_in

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
    """For `LabelNames`, a 0 or 1 for each row and label. A class that the model lacks gets -100.

    Example:
        labels = encoded_labels(tables, names)
    """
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
        rows = Dataset(read_parquet(path))
    else:
        return None
    columns = candidates(rows.column_names, label_columns)
    return getattr(rows.features[columns[0]], "names", None) if columns else None


def tokenise_labelled(tables: Splits, names: list[str], tokenizer: Any, max_length: int) -> Splits:
    """Each split's tokens and numbered labels.

    Example:
        rows = tokenise_labelled(tables, names, tokenizer, 256)
    """
    labels = encoded_labels(tables, names)

    def tokenise(table: Dataset, split: str) -> Dataset:
        return text.tokenise_texts(table, split, tokenizer, max_length).add_column("labels", labels[split].tolist())

    return tokenised(tables, tokenise)


def macro_f1(found: EvalPrediction) -> dict[str, float]:
    """A `compute_metrics` for the trainer. With several labels a row, each is given at a probability of ½.

    Example:
        trainer = CalibTrainer(model, args, compute_metrics=macro_f1)
    """
    logits = found.predictions[0] if isinstance(found.predictions, tuple) else found.predictions
    if found.label_ids.ndim == 2 and found.label_ids.shape[1] > 1:
        return {"macro_f1": float(f1_score(found.label_ids >= 0.5, logits >= 0, average="macro", zero_division=0))}
    return {"macro_f1": float(f1_score(found.label_ids, logits.argmax(-1), average="macro"))}
