"""Train a model to tag each word, as for named entities. It needs the `tag` extra.

python recipes/tag_tokens.py
python recipes/tag_tokens.py --train_file train.conll --validation_file dev.conll --test_file test.conll
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    RecipeOptions,
    entry_point,
    option,
    parse,
)

DEFAULT_MODEL = "distilbert/distilbert-base-uncased"
DEFAULT_LENGTH = 256


@dataclass
class Options(RecipeOptions):
    """Train a model to tag words. With no arguments: DistilBERT, on a small bundled sample."""

    example = "tag-tokens --train_file train.conll --test_file test.conll"

    tokens_column: str | None = option(None, "In a table, the column that lists the words; by default tokens.")
    tags_column: str | None = option(
        None, "And that of their tags. In a CoNLL file, its number; in CoNLL-U, upos or xpos."
    )
    tag_names: list[str] | None = option(None, "Where tags are numbers: what each stands for, from 0 up.")
    max_seq_length: int | None = option(None, f"Read longer sentences in windows; {DEFAULT_LENGTH} tokens by default.")
    baseline: bool = option(True, "Compare with logistic regression on the same data.")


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
    task = steps.Tags(input_columns=[options.tokens_column] if options.tokens_column else list(steps.TOKEN_NAMES))
    task.check_early(options)
    run = steps.Run(options, args)
    tables, tags = steps.read_sentences(options, options.tokens_column, options.tags_column, options.tag_names)
    tables = run.arrange(tables)
    run.count_overlap(tables, "text", "a sentence", least_words=5)

    name = options.model_name_or_path or DEFAULT_MODEL
    model, tags = steps.load_classifier("tags", name, tags, options, args.do_train)
    tokenizer = steps.load_tokenizer(name)
    task.max_length = steps.length_limit(model, tokenizer, "--max_seq_length", options.max_seq_length, DEFAULT_LENGTH)
    rows = steps.tokenise_sentences(tables, tags, tokenizer, task.max_length)
    if options.use_lora:
        model = steps.with_lora(model, "tags", options.lora_r, options.lora_target_modules)

    collator = steps.CalibCollator(tokenizer, padding_side="right")
    trainer = steps.CalibTrainer(model, args, collator, rows.get("train"), rows.get("validation"), tokenizer)
    steps.give_new_head_its_rate(run, trainer)
    run.train_and_measure(trainer, task, steps.labelled_splits(rows, tables, "text"))
    run.finish(dataset=None if options.has_data else steps.TAGGED_SAMPLE_NAME, example_input="Maria flew to Lisbon.")


if __name__ == "__main__":
    main(None)
