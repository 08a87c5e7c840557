"""What the recipes for classifiers share: the classes, the model's head, and measuring."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from datasets import Dataset
from torch import nn
from transformers import AutoConfig

from hf_calib.calibration.request import ThresholdRequest, option
from hf_calib.data import files
from hf_calib.data.columns import LABEL_NAMES, LastResort, Layout, candidates, names_for
from hf_calib.data.label_sets import LabelNames, labels_in
from hf_calib.data.labels import (
    check_one_spelling,
    class_key,
    combination_among,
    counted_classes,
    match_classes,
    natural_order,
    spelling,
    with_new_classes,
)
from hf_calib.data.models import takes_several_labels
from hf_calib.data.opening import read_parquet
from hf_calib.errors import InputError
from hf_calib.metrics.summary import MOST_CLASSES
from hf_calib.training import sharding
from hf_calib.training.labels import SeveralLabels
from hf_calib.training.tasks import Classification, Split, hard_label_metrics, logits_of, macro_f1
from hf_calib.workflow import heads
from hf_calib.workflow.models import loaded, loading
from hf_calib.workflow.options import RecipeOptions
from hf_calib.workflow.run import Run
from hf_calib.workflow.splits import Splits, given_files, hub_splits

__all__ = ["hard_label_metrics", "logits_of", "macro_f1"]

logger = logging.getLogger(__name__)


@dataclass
class ClassifierOptions(RecipeOptions, ThresholdRequest):
    extra_metrics = ("macro_f1",)
    main_flags: ClassVar[tuple[str, ...]] = ("label_column", "multi_label", "freeze_backbone", "coverage")

    label_column: str | None = option(None, "The column of labels; by default label, category or class.")
    positive_label: str | None = option(
        None, "Of two classes, the one that a threshold refers to; by default the last."
    )
    single_label: bool = option(False, "Take a label such as `billing, login` for one class, though it looks like two.")
    multi_label: bool = option(False, "A row may have any number of labels, though the data does not show it.")
    label_separator: str | None = option(None, "What stands between a cell's labels; by default , or ; or |.")
    indicator_columns: list[str] | None = option(None, "Columns of 0 and 1, one for each label that a row may have.")
    freeze_backbone: bool = option(False, "Train only the head.")
    linear_probe: bool = option(True, "Start a new head from logistic regression on the pretrained model's features.")
    baseline: bool = option(True, "Compare with logistic regression on the same data.")
    confusion_prior: str | None = option(None, "Smooth toward the confusions in this run's validation data, or file.")
    hierarchy_prior: str | None = option(
        None, "Smooth toward relatives: a table of `class` and its ancestors, broadest first."
    )
    similarity_prior: str | None = option(None, "Smooth toward like classes: a table of `class` and its embedding.")

    def check_against(self, args: Any) -> None:
        if self.threshold_rule and not self.has_validation(args):
            raise InputError("A threshold is chosen on validation data. Give some, and leave --do_eval on.")
        if self.single_label and self.asks_for_several_labels:
            raise InputError("--single_label contradicts the flags for several labels a row. Keep one or the other.")
        if self.label_column and self.indicator_columns:
            raise InputError("Both --label_column and --indicator_columns are given. Keep one of the two.")
        if self.min_quality is not None:
            raise InputError("--min_quality is for generated text. A classifier's answer is right or wrong.")

    @property
    def label_columns(self) -> list[str]:
        return names_for(self.label_column, LABEL_NAMES)

    @property
    def asks_for_several_labels(self) -> bool:
        return bool(self.multi_label or self.label_separator or self.indicator_columns)

    def layouts(self, inputs: Layout) -> list[Layout]:
        """With a column of labels; or else with none, where each label may have a column of its own."""
        if self.indicator_columns:
            return [inputs]
        labelled = {**inputs, "label": self.label_columns}
        return [labelled] if self.label_column else [labelled, LastResort(inputs)]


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
    if not options.single_label and (combination := combination_among(names)):
        raise InputError(
            f"The label {combination!r} is a list of other labels, so the data has several labels a row (multi-label). "
            "This script takes one. Give each row one, or add --single_label if each combination is a class."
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
    """For `LabelNames`, a 0 or 1 for each row and label."""
    labels, has_several = {}, isinstance(names, LabelNames)
    for split, rows in splits.items():
        sets = [*map(labels_in, rows["label"][:])] if has_several else []
        cells = [label for each in sets for label in each] if has_several else rows["label"][:]
        numbers = match_classes({*cells}, names) or counted_classes({*cells}, names)
        if unknown := {*cells} - numbers.keys():
            raise InputError(
                f"The {split} data has the label {min(unknown)!r}, which could be none or several of the classes. "
                "Spell it as in training."
            )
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


def label_settings(names: list[str]) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "multi_label_classification" if isinstance(names, LabelNames) else None,
    }


def pretrained_classifier(
    auto_class: Any, name: str, names: list[str], options: RecipeOptions, trains: bool
) -> tuple[Any, list[str]]:
    """The model and its classes. It keeps its head if that is for these classes, and otherwise gets a new one."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    own = [config.id2label[label] for label in range(config.num_labels)]
    places = match_classes(names, own)
    if not places and not trains and (places := counted_classes(names, own)):
        meanings = ", ".join(f"{label} is {own[place]!r}" for label, place in list(places.items())[:4])
        logger.info(f"The labels are read as the numbers of the model's classes: {meanings}.")
    keeps_head = len({*own}) == len(own) and len(places) == len(names) and (len(names) == len(own) or not trains)
    if takes_several_labels(config) != isinstance(names, LabelNames):
        if not trains:
            several = takes_several_labels(config)
            raise InputError(
                f"{name} gives a row {'several labels' if several else 'one label'}, and the data does not. "
                f"Add {'--multi_label' if several else '--single_label'}, or train it first."
            )
        keeps_head = False
    if keeps_head and getattr(options, "positive_label", None) and places[names[-1]] != len(own) - 1:
        raise InputError(f"{name} has {own[-1]!r} as its positive class. Leave --positive_label out.")
    if not keeps_head and not trains:
        raise InputError(
            f"{name} has no head for {[each for each in names if each not in places][:8]}, so it must be trained first."
        )
    if keeps_head:
        return loaded(auto_class, name, dtype=options.dtype), type(names)(own)
    settings = {"dtype": options.dtype, "ignore_mismatched_sizes": True, **label_settings(names)}
    model = loaded(auto_class, name, has_new_head=True, **settings)
    # A head for as many other classes loads without complaint. A small one spares the backbone in the first steps.
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    with sharding.changeable(head):
        for parameter in head.parameters():
            nn.init.zeros_(parameter) if parameter.ndim == 1 else nn.init.normal_(parameter, std=0.002)
    vars(model)[heads.NEW_HEAD] = True
    logger.info(f"{name} gets a new head for {len(names)} classes.")
    return model, names


def freeze_backbone(model: Any) -> None:
    def keep_statistics(backbone: nn.Module, inputs: Any) -> None:
        backbone.eval()

    model.base_model.requires_grad_(False).register_forward_pre_hook(keep_statistics)


def splits_of(rows: Mapping[str, Any], read: Splits, input_column: str) -> dict[str, Split]:
    """The model's rows beside what was read: the text, or what names the image, and the file's other columns."""
    return {
        name: Split(rows[name], {"input": table[input_column][:], **_row_numbers(table)}, files.other_columns(table))
        for name, table in read.items()
        if name != "train"
    }


def _row_numbers(table: Dataset) -> dict[str, list[str]]:
    """Where each row stood in its file, since blank ones are skipped and others are held out."""
    return {"row": [str(line + 1) for line in table[files.LINE][:]]} if files.LINE in table.column_names else {}


def train_and_measure(
    run: Run, trainer: Any, rows: Mapping[str, Any], read: Splits, input_column: str, **how_to_run: Any
) -> None:
    """`Run.train_and_measure` for a classifier, whose new head is given a good start."""
    measured = splits_of(rows, read, input_column)
    task = SeveralLabels() if takes_several_labels(trainer.model) else Classification()
    with trainer._reusing_counts(), heads.well_started(run, trainer, measured):
        run.train_and_measure(trainer, task, measured, **how_to_run)
