"""Distil an image classifier, with or without mixup, and see how both models behave between images.

    python recipes/distill.py
    python recipes/distill.py --teacher_name_or_path runs/teacher --train_file train.parquet --test_file test.parquet

The four arms: as it stands (both), --mixup_alpha 0, --distill_weight 0, or both flags (neither).
With --do_train false and no student, it examines the teacher alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    ImageOptions,
    InputError,
    entry_point,
    option,
    parse,
)


@dataclass
class Options(ImageOptions):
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


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = steps.Run(options, args)
    tables, names = steps.read_image_splits(options, allows_several_labels=False)
    tables = run.arrange(tables)

    if options.teacher_name_or_path:
        teacher = steps.load_model("image", options.teacher_name_or_path, trains=False, dtype=options.dtype)
        teacher_processor = steps.load_image_processor(options.teacher_name_or_path)
    elif options.has_data or not args.do_train:
        raise InputError("Give --teacher_name_or_path. recipes/classify_images.py trains one.")
    else:
        teacher, teacher_processor = steps.trained_teacher(run, options, tables["train"], names)
    steps.class_order(names, teacher.config.id2label, "teacher")  # Other classes are refused now, before any long work.

    if options.model_name_or_path:
        model, processor, names = steps.load_image_classifier(options.model_name_or_path, names, options, args.do_train)
    elif args.do_train:
        build = steps.small_image_model if options.architecture else steps.small_vit
        model, processor = build(tables["train"], names, options)
    else:
        steps.examine_teacher(run, options, teacher, teacher_processor, tables)
        return
    if options.freeze_backbone:
        steps.freeze_backbone(model)
    elif options.model_name_or_path and "learning_rate" not in options.given:
        args.learning_rate = 5e-4 if options.use_lora else steps.usual_rate(model, is_pretrained=True)
    rows = steps.process_images(tables, names, processor, args)
    run.count_overlap(tables, "image", "an image")
    task = steps.task_for(model)
    if options.use_lora:
        model = steps.with_lora(model, "image", options.lora_r, options.lora_target_modules)

    trainer = steps.CalibTrainer(
        model,
        args,
        steps.image_collator(processor, options, args),
        rows.get("train"),
        rows.get("validation"),
        processor,
        compute_metrics=steps.macro_f1,
        prior=steps.prior_from_files(options, args, names),
        teacher=teacher,
        teacher_processing_class=teacher_processor,
    )
    splits = steps.labelled_splits(rows, tables, "input")
    with steps.prepared_head(run, trainer, task, splits):
        run.train_and_measure(trainer, task, splits)
    steps.compare_with_teacher(run, trainer, teacher_processor, rows, options)
    run.finish(dataset=None if options.has_data else steps.DIGITS_NAME)


if __name__ == "__main__":
    main(None)
