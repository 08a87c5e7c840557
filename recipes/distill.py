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
from hf_calib.flags import ImageOptions, entry_point, option, parse


@dataclass
class Options(ImageOptions):
    """Distil an image classifier under mixup. With no arguments it trains a teacher on the digits first."""

    example = "distill --teacher_name_or_path runs/teacher --train_file photos/train"
    default_architecture = "vit"
    allows_several_labels = False

    teacher_name_or_path: str | None = option(None, "The teacher: a classifier for the same classes.")
    hidden_size: int = option(48, "The width of the small ViT that is built when no student is given.")


def defaults(options: Options) -> dict[str, Any]:
    fine_tunes = options.model_name_or_path is not None
    return {
        "output_dir": "runs/distill",
        "mixup_alpha": 1.0,
        "distill_temperature": 1.0,  # A higher one lost on validation data.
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
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.ImageClasses.load_dataset(options))
        teacher, teacher_processor = steps.load_teacher(recipe, options.teacher_name_or_path, data)
        if not args.do_train and not options.model_name_or_path:
            steps.examine_teacher(recipe, options, teacher, teacher_processor, data)
            return
        loaded = steps.ImageClasses.load_model(options, args, data)
        if options.model_name_or_path and not options.freeze_backbone:
            recipe.suggest(learning_rate=loaded.learning_rate)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=encoded.collator,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
            compute_metrics=encoded.compute_metrics,
            prior=encoded.prior,
            teacher=teacher,
            teacher_processing_class=teacher_processor,
        )
        recipe.train(trainer, loaded.task, encoded)
        steps.compare_with_teacher(recipe, options, teacher_processor)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
