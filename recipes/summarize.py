"""Train a model to summarise, and measure it before and after. It needs the `summarize` extra.

python recipes/summarize.py
python recipes/summarize.py --train_file train.jsonl --test_file test.jsonl --output_dir runs/summaries
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import SummaryOptions, entry_point, parse, smoothing_of_tokens


@dataclass
class Options(SummaryOptions):
    """Train a model to summarise. With no arguments: t5-small, on a small bundled sample."""

    example = "summarize --train_file train.jsonl --test_file test.jsonl"


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/summarize",
        **smoothing_of_tokens(),
        "max_tokens_per_batch": 2048 if options.has_data else 512,
        "learning_rate": 1e-3 if options.use_lora else 3e-4,
        "num_train_epochs": 3,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.Summary.load_dataset(options))
        loaded = steps.Summary.load_model(options, args, data)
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
