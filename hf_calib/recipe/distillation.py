"""A teacher for the recipe `distill`, and how it and its student behave between images."""

import logging
import tempfile

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel

from hf_calib.calibration.results import PREFIXES
from hf_calib.data.batching import in_batches
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text
from hf_calib.io.folder import REPORT_NAME, RESULTS_NAME
from hf_calib.io.labels import class_order
from hf_calib.metrics.classes import ClassMeasures
from hf_calib.metrics.predictions import Predictions
from hf_calib.modeling.loading import load_image_processor, load_model
from hf_calib.recipe import robustness
from hf_calib.recipe.progress import show_progress
from hf_calib.recipe.recipe import Recipe
from hf_calib.recipe.robustness import diagnostics_table, linearity_section, side_by_side_section
from hf_calib.reporting.page import render
from hf_calib.reporting.tables import text_table
from hf_calib.tasks.image_models import (
    as_classifier,
    image_batches,
    image_collator,
    process_images,
    small_vit,
)
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.runner import Data
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.types import Json, Processor
from hf_calib.vision.diagnostics import linearity

logger = logging.getLogger(__name__)


def load_teacher(recipe: Recipe, name: str | None, data: Data) -> tuple[PreTrainedModel | None, Processor]:
    """The classifier of this `name`, with its image processor if it has one.

    Without a name there is none, except on the bundled digits, where a small one is trained first.

    Example:
        teacher, teacher_processor = load_teacher(recipe, options.teacher_name_or_path, data)
    """
    options = recipe.options
    if not isinstance(options, ImageOptions):
        return load_model("text", name, trains=False, dtype=options.dtype) if name else None, None
    if name:
        teacher, processor = load_model("image", name, trains=False, dtype=options.dtype), load_image_processor(name)
    elif options.has_data or not recipe.args.do_train:
        raise InputError("Give --teacher_name_or_path. recipes/classify_images.py trains one.")
    else:
        teacher, processor = _trained_teacher(recipe, options, data.tables["train"], data.class_names)
    class_order(data.class_names, teacher.config.id2label, "teacher")  # Other classes are refused before any long work.
    return teacher, processor


def _trained_teacher(
    recipe: Recipe, options: ImageOptions, train: Dataset, names: list[str]
) -> tuple[PreTrainedModel, Processor]:
    """A small ViT of twice the student's width, trained on the spot, and its processor."""
    logger.info("No teacher was given, so one is trained first.")
    model, processor = small_vit(train, names, options, width=2 * options.hidden_size)
    settings: Json = {
        "head_temperature": 1.0,  # With BatchNorm before its head, it learns the digits in this short run.
        "learning_rate": 1e-3,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine",
        "num_train_epochs": 25,
        "per_device_train_batch_size": 64 // recipe.args.world_size or 1,
    }
    shared = {name: getattr(recipe.args, name) for name in ("use_cpu", "seed", "disable_tqdm", "max_steps")}
    rows = process_images({"train": train}, names, processor, recipe.args)["train"]
    # Ctrl-C leaves a checkpoint, which must not pass for the student's.
    with tempfile.TemporaryDirectory() as folder:
        args = CalibArguments(folder, save_strategy="no", logging_strategy="no", **settings, **shared)
        trainer = CalibTrainer(model, args, image_collator(processor, options), rows, processing_class=processor)
        show_progress(trainer)
        trainer.train()
    return model, processor


def examine_teacher(
    recipe: Recipe, options: ImageOptions, model: PreTrainedModel, processor: Processor, data: Data
) -> None:
    """Write a page on the teacher alone.

    Example:
        examine_teacher(recipe, options, teacher, teacher_processor, data)
    """
    names, split = list(model.config.id2label.values()), "validation" if "validation" in data.tables else "test"
    rows = process_images({split: data.tables[split]}, names, processor, recipe.args)[split]
    batches = image_batches(rows, options.max_diagnostic_samples, recipe.args)
    figures, curves = linearity({"teacher": as_classifier(model.to(recipe.args.device))}, batches)
    side = "outweighs" if figures["peak_dominance_ratio"] > 1 else "stays below"
    finding = f"Halfway between two images, the teacher's confusion {side} the ambiguity of the mixed label."
    recipe.write("result", REPORT_NAME, render("The teacher", [finding], [linearity_section(figures, curves)]))
    recipe.write("description", RESULTS_NAME, json_text(figures))
    if recipe.args.process_index == 0:
        print(text_table(diagnostics_table(figures)))
        print(f"{finding}\nSaved in {recipe.run.path}: {REPORT_NAME}, {RESULTS_NAME}")


def compare_with_teacher(recipe: Recipe, options: ImageOptions, teacher_processor: Processor) -> None:
    """After `train`: add the two models' figures, linearity and any corruptions to the run.

    Example:
        compare_with_teacher(recipe, options, teacher_processor)
    """
    split, trainer = recipe.draft.reported_split, recipe.trainer
    if not split or trainer.teacher is None:
        return
    logger.info("Comparing the student with its teacher.")
    teacher, student, images = trainer.teacher, trainer.model, recipe.draft.splits[split].rows
    order = class_order(list(student.config.id2label.values()), teacher.model.config.id2label, "teacher")
    # On its own, the teacher gets images through its own processor. Mixed ones it gets as it did in training.
    own = robustness.predictor(teacher.model, teacher_processor)
    predictors = {
        "teacher": lambda pictures: own(pictures)[:, order],
        "student": robustness.predictor(student, trainer.processing_class),
    }
    with torch.no_grad():
        parts = in_batches(np.arange(len(images)), recipe.args.eval_batch_size)
        logits = torch.cat([predictors["teacher"](images.opened(part)).cpu() for part in parts])
    classifiers = {
        "teacher": lambda pixels: teacher.logits({"pixel_values": pixels}),
        "student": as_classifier(student),
    }
    figures, curves = linearity(classifiers, image_batches(images, options.max_diagnostic_samples, recipe.args))
    names = ("nll", "perplexity", "accuracy", "confidence", "ece", "brier", "entropy", "macro_f1")
    measured = ClassMeasures(Predictions.from_logits(logits.numpy(), images.labels)).compute(names)
    recipe.figures |= figures | {f"teacher_{name}": estimate.value for name, estimate in measured.items()}
    recipe.figures["teacher_tokens"] = len(images)
    recipe.sections += [side_by_side_section(recipe.figures, PREFIXES[split]), linearity_section(figures, curves)]
    logger.info(f"\n{text_table(diagnostics_table(figures))}\nThe report plots these over λ.")
    robustness.add_corruptions(recipe, predictors, images, options)
