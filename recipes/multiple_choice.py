"""Measure a causal language model on questions with choices, and repair its confidence. Nothing is trained.

python recipes/multiple_choice.py
python recipes/multiple_choice.py --model_name_or_path runs/chat --validation_file dev.jsonl --test_file test.jsonl
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import ChoiceOptions, entry_point, parse


@dataclass
class Options(ChoiceOptions):
    """Measure a language model on questions with choices. With no arguments: SmolLM2-135M, on a bundled sample."""

    example = "multiple-choice --model_name_or_path runs/chat --validation_file dev.csv --test_file test.csv"


def defaults(options: Options) -> dict[str, Any]:
    return {"output_dir": "runs/multiple_choice", "do_train": False}


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.Choices.load_dataset(options))
        loaded = steps.Choices.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            processing_class=loaded.processor,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
