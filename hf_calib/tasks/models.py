"""A pretrained classifier with its own head or a new one, and which of a model's weights are trained."""

import logging
import re
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_calib.data.models import base_model, takes_several_labels
from hf_calib.errors import InputError
from hf_calib.io.labels import (
    counted_classes,
    match_classes,
)
from hf_calib.modeling import sharding
from hf_calib.modeling.head import backbone_of, head_parameters, head_within_backbone, last_linear_layer
from hf_calib.modeling.loading import class_settings, forget_old_classes, load_model, loading, with_lora
from hf_calib.tasks.label_sets import LabelNames
from hf_calib.tasks.options import RecipeOptions
from hf_calib.types import Batch, Json

logger = logging.getLogger(__name__)


def label_settings(names: list[str]) -> Json:
    """The settings of a model's config that name its classes."""
    problem_type = "multi_label_classification" if isinstance(names, LabelNames) else None
    return class_settings(names) | {"problem_type": problem_type}


_NEW_HEAD = "hf_calib_new_head"


def has_new_head(model: PreTrainedModel) -> bool:
    """Whether `load_classifier` made its head for this data."""
    return _NEW_HEAD in vars(base_model(model))


def load_classifier(kind: str, name: str, names: list[str], options: RecipeOptions, trains: bool) -> PreTrainedModel:
    """The model keeps its head if that is for these classes, and otherwise gets a new one."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    pairs = getattr(options, "label_map", None) or []
    own = _renamed([config.id2label[label] for label in range(config.num_labels)], pairs)
    several = takes_several_labels(config)
    if several != isinstance(names, LabelNames) and not trains:
        raise InputError(
            f"{name} gives a row {'several labels' if several else 'one label'}, and the data does not. "
            f"Add {'--multi_label' if several else '--single_label'}, or train it first."
        )
    # A distilled DeiT has two heads, and Transformers cannot train it as that.
    has_two_heads = trains and config.architectures == ["DeiTForImageClassificationWithTeacher"]
    if (
        several == isinstance(names, LabelNames)
        and not has_two_heads
        and _keeps_head(name, own, names, options, trains)
    ):
        return load_model(kind, name, trains=trains, dtype=options.dtype, **(class_settings(own) if pairs else {}))

    settings = label_settings(names)
    if has_two_heads:
        settings["architectures"] = ["DeiTForImageClassification"]
    if is_deepspeed_zero3_enabled():  # Its way of loading refuses a head of another size.
        model = load_model(kind, name, has_new_head=True, dtype=options.dtype)
        _resize_head(model, settings)
    else:
        model = load_model(kind, name, has_new_head=True, dtype=options.dtype, ignore_mismatched_sizes=True, **settings)
    forget_old_classes(model)
    if not isinstance(head_within_backbone(model), nn.Linear | None):
        raise InputError(f"The head of {name} is no linear layer, so it cannot be calibrated. Choose another model.")
    # A head for as many other classes loads without complaint. A small one spares the backbone in the first steps.
    head: Any = last_linear_layer(model)
    with sharding.gathered_parameters(head):
        for parameter in head.parameters():
            nn.init.zeros_(parameter) if parameter.ndim == 1 else nn.init.normal_(parameter, std=0.002)
    vars(model)[_NEW_HEAD] = True
    logger.info(f"{name} gets a new head for {len(names)} classes.")
    return model


def _renamed(names: list[str], pairs: list[str]) -> list[str]:
    """Each pair is such as `LOC=location`. A tag keeps its prefix, so that also renames `B-LOC`."""
    parts = [re.split(r"(?<=^[BIESLU]-)", name) for name in names]
    new_names = dict(pair.partition("=")[::2] for pair in pairs)
    known = [*dict.fromkeys(own[-1] for own in parts)]
    if faulty := [old for old, new in new_names.items() if old not in known or not new]:
        raise InputError(f"--label_map {faulty[0]}: write OLD=NEW, where OLD is one of {', '.join(known[:20])}.")
    return ["".join(prefix) + new_names.get(own, own) for *prefix, own in parts]


def _resize_head(model: PreTrainedModel, settings: Json) -> None:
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
            f"{name} has no head for {lacking[:8]}, so it must be trained first: give its recipe these rows too. "
            f"If it only names them otherwise, as in {own[:4]}, give --label_map OLD=NEW. "
            "Rows that belong to none of its classes can be given as --out_of_scope_file."
        )
    return keeps


def classes_of_model(model: nn.Module) -> list[str]:
    """In the order of its head."""
    config = base_model(model).config
    names = [config.id2label[label] for label in range(config.num_labels)]
    return LabelNames(names) if takes_several_labels(config) else names


def trainable(
    model: PreTrainedModel, kind: str, options: RecipeOptions, new_tokens: list[int] | None = None
) -> PreTrainedModel:
    """With its backbone frozen or adapted, if the flags say so. `kind` is as for `load_model`."""
    if getattr(options, "freeze_backbone", False):
        freeze_backbone(model)
    if options.use_lora:
        return with_lora(model, kind, options.lora_r, options.lora_target_modules, new_tokens)
    return model


def freeze_backbone(model: PreTrainedModel) -> None:
    """Train only the head. The backbone also stays in evaluation mode."""

    def keep_statistics(backbone: nn.Module, inputs: Batch) -> None:
        backbone.eval()

    backbone_of(model).requires_grad_(False).register_forward_pre_hook(keep_statistics)
    for parameter in head_parameters(model):
        parameter.requires_grad_()
