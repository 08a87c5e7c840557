"""Train a model to tag each word, as for named entities. It needs the `tag` extra.

python recipes/tag_tokens.py
python recipes/tag_tokens.py --train_file train.conll --validation_file dev.conll --test_file test.conll
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import TagOptions, entry_point, parse


@dataclass
class Options(TagOptions):
    """Train a model to tag words. With no arguments: DistilBERT, on a small bundled sample."""

    example = "tag-tokens --train_file train.conll --test_file test.conll"


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/tag_tokens",
        "max_tokens_per_batch": 512 if options.has_data else 128,
        "learning_rate": 5e-4 if options.use_lora else 5e-5 if options.has_data else 1e-4,
        "num_train_epochs": 3 if options.has_data else 8,
        "when_steered": {"smoothing_schedule": "auto"},
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.Tags.load_dataset(options))
        loaded = steps.Tags.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=encoded.collator,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
