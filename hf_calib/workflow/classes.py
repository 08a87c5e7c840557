"""What the recipes for classifiers share: the classes, the model's head, and measuring."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sklearn.metrics import f1_score
from torch import nn
from transformers import AutoConfig, EvalPrediction

from hf_calib.data import files
from hf_calib.data.labels import check_one_spelling, class_key
from hf_calib.data.opening import read_parquet
from hf_calib.errors import InputError
from hf_calib.metrics.meter import CalibrationMeter
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.summary import MOST_CLASSES
from hf_calib.metrics.thresholds import ThresholdRule
from hf_calib.reporting.analysis import Analysis
from hf_calib.training.arguments import option
from hf_calib.workflow.models import loading
from hf_calib.workflow.options import RecipeOptions
from hf_calib.workflow.run import PREFIXES, Run
from hf_calib.workflow.splits import Splits, given_files, hub_splits

logger = logging.getLogger(__name__)


@dataclass
class ClassifierOptions(RecipeOptions):
    extra_metrics = ("macro_f1",)
    summary_metrics = ("accuracy", "macro_f1", "nll", "confidence", "ece")

    label_column: str | None = option(None, "The column of labels; by default label, category or class.")
    positive_label: str | None = option(
        None, "Of two classes, the one that a threshold refers to; by default the last."
    )
    min_recall: float | None = option(None, "Two classes: choose the threshold for this recall, not for the best F1.")
    min_precision: float | None = option(None, "Or for this precision.")
    costs: list[float] | None = option(None, "Or by the costs of a false positive and of a false negative.")
    freeze_backbone: bool = option(False, "Train only the head.")
    confusion_prior: str | None = option(None, "Smooth toward the confusions in this run's validation data, or file.")
    hierarchy_prior: str | None = option(
        None, "Smooth toward relatives: a table of `class` and its ancestors, broadest first."
    )
    similarity_prior: str | None = option(None, "Smooth toward like classes: a table of `class` and its embedding.")

    def check_against(self, args: Any) -> None:
        if self.threshold_rule and not (args.do_eval and (args.do_train or self.validation_file or self.dataset_name)):
            raise InputError("A threshold is chosen on validation data. Give some, and leave --do_eval on.")

    @property
    def label_columns(self) -> list[str]:
        return [self.label_column] if self.label_column else ["label", "labels", "fine_label", "category", "class"]

    @property
    def threshold_rule(self) -> ThresholdRule | None:
        rule = ThresholdRule(self.min_recall, self.min_precision, tuple(self.costs) if self.costs else None)  # type: ignore[arg-type]
        return None if rule == ThresholdRule() else rule


def class_names(splits: Splits, declared: list[str] | None, options: ClassifierOptions) -> list[str]:
    """The classes of all splits together, so that their numbers agree even where a split lacks one."""
    spellings: dict[str, str] = {}
    for split, rows in splits.items():
        check_one_spelling(rows.unique("label") if len(rows) else (), f"The {split} data")
    for label in [
        *(declared or ()),
        *(label for rows in splits.values() if len(rows) for label in rows.unique("label")),
    ]:
        spellings.setdefault(class_key(label), class_key(label) if class_key(label).isdigit() else label.strip())
    names = list(spellings.values())
    if not declared:
        names.sort(
            key=lambda name: [
                part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", class_key(name))
            ]
        )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"The data has {len(names):,} classes, such as {names[:3]}, and needs 2 to {MOST_CLASSES:,}. "
            "Check --label_column."
        )
    if (options.threshold_rule or options.positive_label) and len(names) != 2:
        raise InputError(f"A threshold or a positive label needs two classes, and the data has {len(names)}.")
    if options.positive_label is not None:
        if class_key(options.positive_label) not in spellings:
            raise InputError(f"--positive_label is {options.positive_label!r}, but the classes are {names}.")
        names.sort(key=lambda name: class_key(name) == class_key(options.positive_label or ""))
    return names


def encoded_labels(splits: Splits, names: list[str]) -> dict[str, np.ndarray]:
    numbers = {class_key(name): number for number, name in enumerate(names)}
    labels = {
        split: np.array([numbers[class_key(label)] for label in rows["label"][:]]) for split, rows in splits.items()
    }
    unseen = [names[label] for label in np.setdiff1d(np.arange(len(names)), labels.get("train", np.arange(len(names))))]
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
    column = files.find_columns(rows.column_names, [{"label": label_columns}])
    return getattr(rows.features[column["label"]], "names", None) if column else None


def label_settings(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}


def pretrained_classifier(
    auto_class: Any, name: str, names: list[str], options: ClassifierOptions, trains: bool
) -> tuple[Any, list[str]]:
    """The model and its classes. It keeps its head if that is for these classes, and otherwise gets a new one."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    own = [config.id2label[label] for label in range(config.num_labels)]
    wanted, known = {*map(class_key, names)}, {*map(class_key, own)}
    keeps_head = len(known) == len(own) and (wanted == known or (wanted < known and not trains))
    if keeps_head and options.positive_label and class_key(own[-1]) != class_key(options.positive_label):
        raise InputError(f"{name} has {own[-1]!r} as its positive class. Leave --positive_label out.")
    if not keeps_head and not trains:
        raise InputError(f"{name} has no head for {sorted(wanted - known)[:8]}, so it must be trained first.")
    with loading(name):
        if keeps_head:
            return auto_class.from_pretrained(name, dtype=options.dtype), own
        model = auto_class.from_pretrained(
            name, dtype=options.dtype, ignore_mismatched_sizes=True, problem_type=None, **label_settings(names)
        )
    # A head for as many other classes loads without complaint. A small one spares the backbone in the first steps.
    for parameter in [module for module in model.modules() if isinstance(module, nn.Linear)][-1].parameters():
        nn.init.zeros_(parameter) if parameter.ndim == 1 else nn.init.normal_(parameter, std=0.002)
    logger.info(f"{name} gets a new head for {len(names)} classes.")
    return model, names


def freeze_backbone(model: Any) -> None:
    def keep_statistics(backbone: nn.Module, inputs: Any) -> None:
        backbone.eval()

    model.base_model.requires_grad_(False).register_forward_pre_hook(keep_statistics)


def logits_of(predictions: Any) -> np.ndarray:
    return predictions[0] if isinstance(predictions, tuple) else predictions


def macro_f1(found: EvalPrediction) -> dict[str, float]:
    return {"macro_f1": float(f1_score(found.label_ids, logits_of(found.predictions).argmax(-1), average="macro"))}


def hard_label_metrics(logits: Any, labels: Any, prefix: str) -> dict[str, float]:
    meter = CalibrationMeter()
    meter.update(torch.as_tensor(logits), torch.as_tensor(labels))
    metrics = meter.compute() | macro_f1(EvalPrediction(np.asarray(logits), np.asarray(labels)))
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def measure(
    run: Run, trainer: Any, rows: Mapping[str, Any], inputs: Mapping[str, list[str]], options: ClassifierOptions
) -> Analysis | None:
    """Keep the predictions of each split, and choose a threshold on the validation data where there are two classes."""
    names = dict(trainer.model.config.id2label)
    for split in (split for split in PREFIXES if split in rows):
        run.announce(f"Measuring on the {split} data")
        output = trainer.predict(rows[split], metric_key_prefix=PREFIXES[split])
        logits, labels = logits_of(output.predictions), output.label_ids
        run.results |= output.metrics
        if split == "test" and trainer.temperature is not None:
            run.results |= hard_label_metrics(logits / trainer.temperature, labels, "test_calibrated")
        run.keep(split, Predictions.from_logits(logits, labels, class_names=names, texts={"input": inputs[split]}))
    try:
        analysis = run.analysis(options.threshold_rule)
    except InputError as error:
        # The model is trained by now, and must not lose its report to a threshold.
        logger.warning(f"{error} The threshold with the best F1 is used.")
        analysis = run.analysis()
    if analysis is not None and analysis.threshold is not None:
        trainer.set_threshold(analysis.threshold)
        prefix = "test" if "test" in rows else "eval"
        run.results |= {"threshold": analysis.threshold} | {
            f"{prefix}_{name}": analysis.raw.metrics[name].value for name in ("precision", "recall", "f1")
        }
    return analysis
