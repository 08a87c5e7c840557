"""Train a translation model with label smoothing, and measure it before and after.

    python recipes/translate.py
    python recipes/translate.py --train_file data/train --validation_file data/val --test_file data/test \
        --source_lang en --target_lang de --smoothing_prior unigram --output_dir runs/en-de
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_calib import steps
from hf_calib.flags import TranslationOptions, entry_point, parse, smoothing_of_tokens


@dataclass
class Options(TranslationOptions):
    """Train a translation model with label smoothing. With no arguments: t5-small, on a small bundled sample."""

    example = "translate --train_file train.csv --test_file test.csv --source_lang en --target_lang de"
    defaults_in_words: ClassVar[dict[str, str]] = {
        "model_name_or_path": "one for the languages",
        "num_train_epochs": "3, or from scratch by the size of the data",
    }


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/translate",
        **smoothing_of_tokens(options.from_scratch),
        "max_tokens_per_batch": 2048 if options.has_data else 512,
        "learning_rate": 1e-3 if options.from_scratch or options.use_lora else 3e-4,
        "num_train_epochs": 10 if options.from_scratch else 3,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.Translation.load_dataset(options))
        recipe.suit_new_model(data)
        loaded = steps.Translation.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
            compute_metrics=encoded.compute_metrics,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
