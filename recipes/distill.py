"""Distil an image classifier, with or without mixup, and see how both models behave between images.

    python recipes/distill.py
    python recipes/distill.py --teacher_name_or_path runs/teacher --train_file train.parquet --test_file test.parquet

The four arms: as it stands (both), --mixup_alpha 0, --distill_weight 0, or both flags (neither).
With --do_train false and no student, it examines the teacher alone.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification

from hf_calib import CalibArguments, CalibTrainer
from hf_calib.data.label_sets import LabelNames
from hf_calib.errors import InputError, messages_only
from hf_calib.objectives.teacher import class_order
from hf_calib.reporting.classifiers import diagnostics_table, linearity_section, side_by_side_section
from hf_calib.reporting.page import render
from hf_calib.reporting.tables import text_table
from hf_calib.storage.folder import RESULTS_NAME
from hf_calib.training.arguments import option
from hf_calib.vision.diagnostics import linearity
from hf_calib.workflow import classes, images, models, robustness, splits
from hf_calib.workflow.class_priors import prior_from_files
from hf_calib.workflow.options import parse
from hf_calib.workflow.progress import show_progress
from hf_calib.workflow.run import Run


@dataclass
class Options(images.ImageOptions):
    """Distil an image classifier under mixup. With no arguments it trains a teacher on the digits first."""

    example = "distill --teacher_name_or_path runs/teacher --train_file photos/train"

    teacher_name_or_path: str | None = option(None, "The teacher: a classifier for the same classes.")
    hidden_size: int = option(48, "The width of the small ViT that is built when no student is given.")


def defaults(options: Options) -> dict[str, Any]:
    fine_tunes = options.model_name_or_path is not None
    return {
        "output_dir": "runs/distill",
        "mixup_alpha": 1.0,
        "distill_temperature": 1.0,  # The validation pick in docs/results.md.
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 64,
        "learning_rate": 2e-3,  # A pretrained student gets that of its family, below.
        "num_train_epochs": 5 if fine_tunes else 30,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.05,
    }


def load_teacher(run: Run, options: Options, tables: splits.Splits, names: list[str]) -> tuple[Any, Any]:
    if options.teacher_name_or_path:
        with models.loading(options.teacher_name_or_path):
            model = models.loaded(AutoModelForImageClassification, options.teacher_name_or_path, dtype=options.dtype)
            return model, AutoImageProcessor.from_pretrained(options.teacher_name_or_path)
    if options.has_data or not run.args.do_train:
        raise InputError("Give --teacher_name_or_path. recipes/classify_images.py trains one.")
    run.announce("No teacher was given, so one is trained first")
    model, processor = images.small_vit(tables["train"], names, options, width=2 * options.hidden_size)
    settings: dict[str, Any] = {
        "head_temperature": 1.0,  # With BatchNorm before its head, it learns the digits in this short run.
        "learning_rate": 1e-3,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine",
        "num_train_epochs": 25,
        "per_device_train_batch_size": 64 // run.args.world_size or 1,
    }
    shared = {name: getattr(run.args, name) for name in ("use_cpu", "seed", "disable_tqdm", "max_steps")}
    rows = images.processed_splits(run, {"train": tables["train"]}, names, processor)["train"]
    # Ctrl-C leaves a checkpoint, which must not pass for the student's.
    with tempfile.TemporaryDirectory() as folder:
        args = CalibArguments(folder, save_strategy="no", logging_strategy="no", **settings, **shared)
        trainer = CalibTrainer(model, args, images.collator(processor, options), rows, processing_class=processor)
        show_progress(trainer)
        trainer.train()
    return model, processor


def examine_teacher_alone(run: Run, options: Options, model: Any, processor: Any, tables: splits.Splits) -> None:
    names, split = list(model.config.id2label.values()), "validation" if "validation" in tables else "test"
    rows = images.processed_splits(run, {split: tables[split]}, names, processor)[split]
    batches = images.batches(rows, options.max_diagnostic_samples, run.args)
    figures, curves = linearity({"teacher": images.classifier(model.to(run.args.device))}, batches)
    side = "outweighs" if figures["peak_dominance_ratio"] > 1 else "stays below"
    finding = f"Halfway between two images, the teacher's confusion {side} the ambiguity of the mixed label."
    run.write("result", "report.html", render("The teacher", [finding], [linearity_section(figures, curves)]))
    run.write("description", RESULTS_NAME, json.dumps(figures, indent=2) + "\n")
    if run.args.process_index == 0:
        print(
            f"{text_table(diagnostics_table(figures))}\n{finding}\nSaved in {run.folder}: report.html, {RESULTS_NAME}"
        )


@messages_only()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = Run(options, args)
    tables, names = images.read_image_splits(options)
    if isinstance(names, LabelNames):
        raise InputError("Distillation needs one label a row, and the data has several. Use classify-images.")
    tables = splits.arrange(tables, options, args)
    teacher_model, teacher_processor = load_teacher(run, options, tables, names)
    class_order(names, teacher_model.config.id2label, "teacher")
    if options.model_name_or_path:
        model, processor, names = images.pretrained(options.model_name_or_path, names, options, args.do_train)
    elif args.do_train:
        build = images.small_model if options.architecture else images.small_vit
        model, processor = build(tables["train"], names, options)
    else:
        return examine_teacher_alone(run, options, teacher_model, teacher_processor, tables)
    if options.freeze_backbone:
        classes.freeze_backbone(model)
    elif options.model_name_or_path and "learning_rate" not in options.given:
        args.learning_rate = images.usual_rate(model, is_pretrained=True)
    rows = images.processed_splits(run, tables, names, processor)
    run.results |= splits.warn_of_overlap(tables, "image", "an image")

    trainer = CalibTrainer(
        model,
        args,
        images.collator(processor, options, args),
        rows.get("train"),
        rows.get("validation"),
        processor,
        compute_metrics=classes.macro_f1,
        prior=prior_from_files(options, args, names),
        teacher=teacher_model,
        teacher_processing_class=teacher_processor,
    )
    classes.train_and_measure(run, trainer, rows, tables, "input")

    split, prefix = run.reported_split
    if split:
        run.announce("Comparing the student with its teacher")
        # On its own, the teacher gets images through its own processor. Mixed ones it gets as it did in training.
        order, own = (
            class_order(names, teacher_model.config.id2label, "teacher"),
            robustness.predictor(teacher_model, teacher_processor),
        )
        predictors = {
            "teacher": lambda pictures: own(pictures)[:, order],
            "student": robustness.predictor(model, processor),
        }
        with torch.no_grad():
            logits = [
                predictors["teacher"](rows[split].opened(part.tolist())).cpu()
                for part in torch.arange(len(rows[split])).split(args.eval_batch_size)
            ]
        teacher: Any = trainer.teacher
        classifiers = {
            "teacher": lambda pixels: teacher.logits({"pixel_values": pixels}),
            "student": images.classifier(model),
        }
        figures, curves = linearity(classifiers, images.batches(rows[split], options.max_diagnostic_samples, args))
        run.results |= figures | classes.hard_label_metrics(torch.cat(logits), rows[split].labels, "teacher")
        run.sections += [side_by_side_section(run.results, prefix), linearity_section(figures, curves)]
        run.announce(f"\n{text_table(diagnostics_table(figures))}\nThe report plots these over λ")
        robustness.add_to_run(run, trainer, predictors, rows[split], options)
    return run.finish(trainer, dataset=None if options.has_data else images.DIGITS_NAME)


if __name__ == "__main__":
    main(None)
