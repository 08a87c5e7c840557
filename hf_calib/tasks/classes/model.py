"""A pretrained classifier, with its own head or a new one, and the splits that it is measured on."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset
from torch import nn
from transformers import AutoConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_calib.data.models import base_model, takes_several_labels
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import joined
from hf_calib.io.labels import (
    counted_classes,
    match_classes,
)
from hf_calib.metrics.predictions import OTHER_CLASS
from hf_calib.modeling import sharding
from hf_calib.modeling.head import head_parameters, last_linear_layer
from hf_calib.run.models import class_settings, forget_old_classes, load_model, loading
from hf_calib.run.options import RecipeOptions
from hf_calib.run.splits import Splits
from hf_calib.run.task import Split
from hf_calib.tasks.labels.data import LabelNames

logger = logging.getLogger(__name__)


def label_settings(names: list[str]) -> dict[str, Any]:
    """The settings of a model's config that name its classes.

    Example:
        config = ViTConfig(**label_settings(["cat", "dog"]))
    """
    problem_type = "multi_label_classification" if isinstance(names, LabelNames) else None
    return class_settings(names) | {"problem_type": problem_type}


_NEW_HEAD = "hf_calib_new_head"


def has_new_head(model: Any) -> bool:
    """Whether `load_classifier` made its head for this data."""
    return _NEW_HEAD in vars(base_model(model))


def load_classifier(
    kind: str, name: str, names: list[str], options: RecipeOptions, trains: bool
) -> tuple[Any, list[str]]:
    """The model and its classes. It keeps its head if that is for these classes, and otherwise gets a new one.

    Example:
        model, names = load_classifier("text", "bert-base-uncased", names, options, True)
    """
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    own = [config.id2label[label] for label in range(config.num_labels)]
    several = takes_several_labels(config)
    if several != isinstance(names, LabelNames) and not trains:
        raise InputError(
            f"{name} gives a row {'several labels' if several else 'one label'}, and the data does not. "
            f"Add {'--multi_label' if several else '--single_label'}, or train it first."
        )
    if several == isinstance(names, LabelNames) and _keeps_head(name, own, names, options, trains):
        return load_model(kind, name, trains=trains, dtype=options.dtype), type(names)(own)

    settings = label_settings(names)
    if is_deepspeed_zero3_enabled():  # Its way of loading refuses a head of another size.
        model = load_model(kind, name, has_new_head=True, dtype=options.dtype)
        _resize_head(model, settings)
    else:
        model = load_model(kind, name, has_new_head=True, dtype=options.dtype, ignore_mismatched_sizes=True, **settings)
    forget_old_classes(model)
    # A head for as many other classes loads without complaint. A small one spares the backbone in the first steps.
    head: Any = last_linear_layer(model)
    with sharding.changeable(head):
        for parameter in head.parameters():
            nn.init.zeros_(parameter) if parameter.ndim == 1 else nn.init.normal_(parameter, std=0.002)
    vars(model)[_NEW_HEAD] = True
    logger.info(f"{name} gets a new head for {len(names)} classes.")
    return model, names


def _resize_head(model: Any, settings: dict[str, Any]) -> None:
    old: Any = last_linear_layer(model)
    name = next(name for name, module in model.named_modules() if module is old)
    place = {"device": old.weight.device, "dtype": old.weight.dtype}
    model.set_submodule(name, nn.Linear(old.in_features, settings["num_labels"], old.bias is not None, **place))
    model.config.update(settings)
    model.num_labels = settings["num_labels"]


def _keeps_head(name: str, own: list[str], names: list[str], options: RecipeOptions, trains: bool) -> bool:
    places = match_classes(names, own)
    if not places and not trains and (places := counted_classes(names, own)):
        meanings = ", ".join(f"{label} is {own[place]!r}" for label, place in list(places.items())[:4])
        logger.info(f"The labels are read as the numbers of the model's classes: {meanings}.")
    # Rows of a class that the model lacks can be measured, as wrong. With two classes, "not the other" would be right.
    is_same_task = len(places) > min(len(names), len(own)) / 2  # New traffic may bring any number of rare classes.
    can_lack = not trains and len(own) > 2 and is_same_task and not isinstance(names, LabelNames)
    keeps = (
        len({*own}) == len(own) and (len(places) == len(names) or can_lack) and (len(names) == len(own) or not trains)
    )
    if keeps and getattr(options, "positive_label", None) and places[names[-1]] != len(own) - 1:
        raise InputError(f"{name} has {own[-1]!r} as its positive class. Leave --positive_label out.")
    if not keeps and not trains:
        lacking = [each for each in names if each not in places]
        raise InputError(
            f"{name} has no head for {lacking[:8]}, so it must be trained first. "
            "Rows that belong to none of its classes can be given as --out_of_scope_file."
        )
    return keeps


def freeze_backbone(model: Any) -> None:
    """Train only the head. The backbone also stays in evaluation mode.

    Example:
        freeze_backbone(model)
    """

    def keep_statistics(backbone: nn.Module, inputs: Any) -> None:
        backbone.eval()

    model.base_model.requires_grad_(False).register_forward_pre_hook(keep_statistics)
    for parameter in head_parameters(model):
        parameter.requires_grad_()


def labelled_splits(rows: Mapping[str, Any], read: Splits, input_column: str) -> dict[str, Split]:
    """The model's rows beside what was read: the text, or what names the image, and the file's other columns.

    Example:
        splits = labelled_splits(rows, tables, "text")
    """
    return {
        name: Split(
            rows[name],
            {"input": _shown(table, input_column), **_row_numbers(table), **_other_classes(rows[name], table)},
            files.other_columns(table),
        )
        for name, table in read.items()
        if name != "train"
    }


def _shown(table: Dataset, input_column: str) -> list[str]:
    columns = [table[name][:] for name in (input_column, "pair") if name in table.column_names]
    return [joined(cells) for cells in zip(*columns, strict=True)]


def _other_classes(rows: Any, table: Dataset) -> dict[str, list[str]]:
    """The label of each row whose class the model lacks, if there are any."""
    if "label" not in table.column_names or not (hasattr(rows, "labels") or isinstance(rows, Dataset)):
        return {}
    labels = np.array(rows["labels"][:] if isinstance(rows, Dataset) else rows.labels)
    if labels.ndim > 1 or labels.min() >= 0:
        return {}
    return {OTHER_CLASS: [name if label < 0 else "" for name, label in zip(table["label"][:], labels, strict=True)]}


def _row_numbers(table: Dataset) -> dict[str, list[str]]:
    """Where each row stood in its file, since blank ones are skipped and others are held out."""
    return {"row": [str(line + 1) for line in table[files.LINE][:]]} if files.LINE in table.column_names else {}
