"""Train a text classifier whose probabilities can be trusted.

    python recipes/classify_text.py
    python recipes/classify_text.py --train_file train.csv --test_file test.csv --label_smoothing_factor 0.1 \
        --smoothing_prior class_frequency
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import TextClassifierOptions, entry_point, option, parse


@dataclass
class Options(TextClassifierOptions):
    """Train a text classifier. With no arguments: DistilBERT, on spotting questions in a small sample."""

    example = "classify-text --train_file train.csv --test_file test.csv --max_error 0.05"

    teacher_name_or_path: str | None = option(None, "Distil this classifier, which must have the same tokenizer.")


def defaults(options: Options) -> dict[str, Any]:
    whole_model_rate = 5e-5 if options.has_data else 1e-4
    return {
        "output_dir": "runs/classify_text",
        "max_tokens_per_batch": 512 if options.has_data else 128,
        "learning_rate": 1e-3 if options.freeze_backbone else 5e-4 if options.use_lora else whole_model_rate,
        "num_train_epochs": 3 if options.has_data else 4,
        # Smoothing would dilute a teacher.
        "when_steered": {} if options.teacher_name_or_path else {"smoothing_schedule": "auto"},
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.TextClasses.load_dataset(options))
        loaded = steps.TextClasses.load_model(options, args, data)
        teacher, _ = steps.load_teacher(recipe, options.teacher_name_or_path, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        recipe.suit_small_data(encoded)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
            compute_metrics=encoded.compute_metrics,
            prior=encoded.prior,
            teacher=teacher,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
