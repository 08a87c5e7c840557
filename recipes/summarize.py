"""Train a model to summarise, and measure it before and after. It needs the `summarize` extra.

python recipes/summarize.py
python recipes/summarize.py --train_file train.jsonl --test_file test.jsonl --output_dir runs/summaries
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    TokenOptions,
    entry_point,
    option,
    parse,
    smoothing_of_tokens,
)

DEFAULT_MODEL = "google-t5/t5-small"
SOURCE_LENGTH, TARGET_LENGTH = 512, 128
TEXT_NAMES = ["text", "document", "article", "dialogue", "source"]
SUMMARY_NAMES = ["summary", "highlights", "abstract", "target"]


@dataclass
class Options(TokenOptions):
    """Train a model to summarise. With no arguments: t5-small, on a small bundled sample."""

    example = "summarize --train_file train.jsonl --test_file test.jsonl"
    extra_metrics = ("rouge1", "rouge2", "rouge_l")

    text_column: list[str] | None = option(None, "The column to summarise, or several; by default text or article.")
    summary_column: str | None = option(None, "The column of summaries; by default summary, highlights or abstract.")
    source_prefix: str | None = option(None, "Text to put before each input. T5 gets `summarize: ` by default.")
    max_source_length: int | None = option(None, f"Truncate inputs to this many tokens; {SOURCE_LENGTH} by default.")
    max_target_length: int | None = option(None, f"The most tokens of a summary; {TARGET_LENGTH} by default.")
    desmooth: bool = option(False, "Undo the smoothing when generating with the trained model.")
    num_beams: int = option(4, "The beam size of generation.")


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/summarize",
        **smoothing_of_tokens(),
        "max_tokens_per_batch": 2048 if options.has_data else 512,
        "per_device_eval_batch_size": 16,
        "learning_rate": 1e-3 if options.use_lora else 3e-4,
        "num_train_epochs": 3,
        "generation_num_beams": options.num_beams,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    task = steps.Summary(desmooth=options.desmooth, generation_max_length=args.generation_max_length)
    task.check_early(options)
    run = steps.Run(options, args)
    first, *more = options.text_column or [""]
    task.input_columns, task.joined_columns = [first] if first else TEXT_NAMES, more or None
    summary_columns = [options.summary_column] if options.summary_column else SUMMARY_NAMES
    pairs = run.arrange(steps.read_summaries(options, task.input_columns, summary_columns, more))
    run.count_overlap(pairs, "source", "a text")

    model, tokenizer = steps.load_pretrained(
        options.model_name_or_path or DEFAULT_MODEL, "seq2seq", options.dtype, args.do_train
    )
    usual_prefix = "summarize: " if model.config.model_type == "t5" else ""
    task.prefix = usual_prefix if options.source_prefix is None else options.source_prefix
    task.max_length = steps.length_limit(
        model, tokenizer, "--max_source_length", options.max_source_length, SOURCE_LENGTH
    )
    max_target = steps.length_limit(model, tokenizer, "--max_target_length", options.max_target_length, TARGET_LENGTH)
    task.forced_tokens = steps.forced_tokens(model, tokenizer, options)
    rows = steps.tokenise_pairs_for(task, pairs, model, tokenizer, max_target)
    # A least length that the model brings from other data would keep it from writing summaries as short as these.
    shortest = {"min_length": 0} if args.do_train else {}
    model.generation_config.update(max_length=max_target, num_beams=args.generation_num_beams, **shortest)
    if options.use_lora:
        model = steps.with_lora(model, "seq2seq", options.lora_r, options.lora_target_modules)

    splits = steps.pair_splits(rows, pairs, options)
    metrics = task.compute_metrics(tokenizer, splits.get("validation")) if args.predict_with_generate else None
    trainer = steps.CalibTrainer(
        model, args, None, rows.get("train"), rows.get("validation"), tokenizer, compute_metrics=metrics
    )
    run.train_and_measure(trainer, task, splits)
    run.finish(
        tasks="summarization",
        tags=["summarization"],
        dataset=None if options.has_data else steps.MESSAGES_NAME,
        example_input=f"{task.prefix}The meeting has moved to Friday, since the room is taken on Monday.",
    )


if __name__ == "__main__":
    main(None)
