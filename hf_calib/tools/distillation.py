"""A teacher for the recipe `distill`, and how it and its student behave between images."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_calib.data.batching import in_batches
from hf_calib.io.atomic import json_text
from hf_calib.io.folder import REPORT_NAME, RESULTS_NAME
from hf_calib.io.labels import class_order
from hf_calib.metrics.classes import ClassMeasures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.page import render
from hf_calib.reporting.tables import text_table
from hf_calib.run.splits import Splits
from hf_calib.tasks.images.data import ProcessedImages
from hf_calib.tasks.images.model import as_classifier, image_batches, image_collator, process_images, small_vit
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.tasks.images.sections import diagnostics_table, linearity_section, side_by_side_section
from hf_calib.tools import robustness
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.progress import show_progress
from hf_calib.trainer.run import Run
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.vision.diagnostics import linearity


def trained_teacher(run: Run, options: ImageOptions, train: Dataset, names: list[str]) -> tuple[Any, Any]:
    """A small ViT of twice the student's width, trained on the spot, and its processor.

    Example:
        teacher, teacher_processor = trained_teacher(run, options, tables["train"], names)
    """
    run.announce("No teacher was given, so one is trained first")
    model, processor = small_vit(train, names, options, width=2 * options.hidden_size)
    settings: dict[str, Any] = {
        "head_temperature": 1.0,  # With BatchNorm before its head, it learns the digits in this short run.
        "learning_rate": 1e-3,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine",
        "num_train_epochs": 25,
        "per_device_train_batch_size": 64 // run.args.world_size or 1,
    }
    shared = {name: getattr(run.args, name) for name in ("use_cpu", "seed", "disable_tqdm", "max_steps")}
    rows = process_images({"train": train}, names, processor, run.args)["train"]
    # Ctrl-C leaves a checkpoint, which must not pass for the student's.
    with tempfile.TemporaryDirectory() as folder:
        args = CalibArguments(folder, save_strategy="no", logging_strategy="no", **settings, **shared)
        trainer = CalibTrainer(model, args, image_collator(processor, options), rows, processing_class=processor)
        show_progress(trainer)
        trainer.train()
    return model, processor


def examine_teacher(run: Run, options: ImageOptions, model: Any, processor: Any, tables: Splits) -> None:
    """Write a page on the teacher alone.

    Example:
        examine_teacher(run, options, teacher, teacher_processor, tables)
    """
    names, split = list(model.config.id2label.values()), "validation" if "validation" in tables else "test"
    rows = process_images({split: tables[split]}, names, processor, run.args)[split]
    batches = image_batches(rows, options.max_diagnostic_samples, run.args)
    figures, curves = linearity({"teacher": as_classifier(model.to(run.args.device))}, batches)
    side = "outweighs" if figures["peak_dominance_ratio"] > 1 else "stays below"
    finding = f"Halfway between two images, the teacher's confusion {side} the ambiguity of the mixed label."
    run.write("result", REPORT_NAME, render("The teacher", [finding], [linearity_section(figures, curves)]))
    run.write("description", RESULTS_NAME, json_text(figures))
    if run.args.process_index == 0:
        print(
            f"{text_table(diagnostics_table(figures))}\n{finding}\nSaved in {run.folder}: {REPORT_NAME}, {RESULTS_NAME}"
        )


def compare_with_teacher(
    run: Run, trainer: CalibTrainer, teacher_processor: Any, rows: Mapping[str, ProcessedImages], options: ImageOptions
) -> None:
    """Add the two models' figures, linearity and any corruptions to the run.

    Example:
        compare_with_teacher(run, trainer, teacher_processor, rows, options)
    """
    split, prefix = run.reported_split
    if not split or trainer.teacher is None:
        return
    run.announce("Comparing the student with its teacher")
    teacher, student, images = trainer.teacher, trainer.model, rows[split]
    order = class_order(list(student.config.id2label.values()), teacher.model.config.id2label, "teacher")
    # On its own, the teacher gets images through its own processor. Mixed ones it gets as it did in training.
    own = robustness.predictor(teacher.model, teacher_processor)
    predictors = {
        "teacher": lambda pictures: own(pictures)[:, order],
        "student": robustness.predictor(student, trainer.processing_class),
    }
    with torch.no_grad():
        parts = in_batches(np.arange(len(images)), run.args.eval_batch_size)
        logits = torch.cat([predictors["teacher"](images.opened(part)).cpu() for part in parts])
    classifiers = {
        "teacher": lambda pixels: teacher.logits({"pixel_values": pixels}),
        "student": as_classifier(student),
    }
    figures, curves = linearity(classifiers, image_batches(images, options.max_diagnostic_samples, run.args))
    names = ("nll", "perplexity", "accuracy", "confidence", "ece", "brier", "entropy", "macro_f1")
    measured = ClassMeasures(Predictions.from_logits(logits.numpy(), images.labels)).compute(names)
    run.figures |= figures | {f"teacher_{name}": estimate.value for name, estimate in measured.items()}
    run.figures["teacher_tokens"] = len(images)
    run.sections += [side_by_side_section(run.figures, prefix), linearity_section(figures, curves)]
    run.announce(f"\n{text_table(diagnostics_table(figures))}\nThe report plots these over λ")
    robustness.add_corruptions(run, trainer, predictors, images, options)
