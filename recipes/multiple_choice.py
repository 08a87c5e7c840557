"""Measure a causal language model on questions with choices, and repair its confidence. Nothing is trained.

python recipes/multiple_choice.py
python recipes/multiple_choice.py --model_name_or_path runs/chat --validation_file dev.jsonl --test_file test.jsonl
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    InputError,
    RecipeOptions,
    entry_point,
    option,
    parse,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class Options(RecipeOptions):
    """Measure a language model on questions with choices. With no arguments: SmolLM2-135M, on a bundled sample."""

    example = "multiple-choice --model_name_or_path runs/chat --validation_file dev.csv --test_file test.csv"

    method: str = option(
        "likelihood",
        "Score each choice by the likelihood of its text, by that over its length, or list all and score the letters.",
        choices=["likelihood", "likelihood_per_letter", "letter"],
    )
    as_chat: bool = option(False, "Put each question through the model's chat template.")
    question_column: str | None = option(None, "The column of questions; by default question.")
    choices_column: str | None = option(None, "The column that lists the choices; by default choices, or A, B, C….")
    answer_column: str | None = option(None, "The column of right answers; by default answer or label.")
    answer_format: str | None = option(
        None,
        "How an answer names its choice, where the file leaves that open.",
        choices=["key", "letter", "from_0", "from_1", "text"],
    )

    def check_against(self, args: Any) -> None:
        if args.do_train or self.train_file or self.use_lora:
            raise InputError("This recipe trains nothing. Give its questions as --validation_file and --test_file.")
        if self.fold_calibration or self.min_quality is not None:
            raise InputError("--fold_calibration and --min_quality are not for this recipe. For weights, run export.")


def defaults(options: Options) -> dict[str, Any]:
    return {"output_dir": "runs/multiple_choice", "do_train": False, "per_device_eval_batch_size": 8}


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = steps.Run(options, args)
    question_columns = [options.question_column] if options.question_column else list(steps.QUESTION_NAMES)
    tables = steps.read_questions(
        options, options.question_column, options.choices_column, options.answer_column, options.answer_format
    )
    tables = run.arrange(tables)

    model, tokenizer = steps.load_pretrained(
        options.model_name_or_path or DEFAULT_MODEL, "causal", options.dtype, args.do_train
    )
    steps.forget_fold(model)  # A repair of its tokens is now part of the model, whose choices get one of their own.
    trainer = steps.CalibTrainer(model, args, processing_class=tokenizer)

    width = max(len(choices) for rows in tables.values() for choices in rows["choices"])
    task = steps.Choices(
        input_columns=question_columns,
        choices={"method": options.method, "width": width, "as_chat": options.as_chat},
        choices_columns=[options.choices_column] if options.choices_column else list(steps.CHOICES_NAMES),
    )
    run.train_and_measure(trainer, task, task.splits_from(trainer, tables))
    run.finish(tasks="multiple-choice", dataset=None if options.has_data else steps.QUESTIONS_NAME)


if __name__ == "__main__":
    main(None)
