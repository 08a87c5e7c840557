"""Train a text classifier whose probabilities can be trusted. For two classes it also chooses a threshold.

    python recipes/classify_text.py
    python recipes/classify_text.py --train_file train.csv --test_file test.csv --label_smoothing_factor 0.1 \
        --smoothing_prior class_frequency
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    ClassifierOptions,
    entry_point,
    option,
    parse,
)

DEFAULT_MODEL = "distilbert/distilbert-base-uncased"
DEFAULT_LENGTH = 256


@dataclass
class Options(ClassifierOptions):
    """Train a text classifier. With no arguments: DistilBERT, on spotting questions in a small sample."""

    example = "classify-text --train_file train.csv --test_file test.csv --max_error 0.05"

    text_column: list[str] | None = option(None, "The column of text, or several to join; by default text or sentence.")
    text_pair_column: str | None = option(None, "The second text of a pair, such as hypothesis.")
    max_seq_length: int | None = option(None, f"Truncate texts to this many tokens; {DEFAULT_LENGTH} by default.")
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
    run = steps.Run(options, args)
    data = steps.read_labelled_texts(options, options.text_column, options.text_pair_column)
    tables = run.arrange(data.tables)
    run.count_overlap(tables, "text", "a text")

    name = options.model_name_or_path or DEFAULT_MODEL
    model, names = steps.load_classifier("text", name, data.names, options, args.do_train)
    tokenizer = steps.load_tokenizer(name)
    # A decoder classifies from its last token, which it finds by the padding.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    if options.freeze_backbone:
        steps.freeze_backbone(model)
    teacher = None
    if options.teacher_name_or_path:
        teacher = steps.load_model("text", options.teacher_name_or_path, trains=False, dtype=options.dtype)
    limit = steps.length_limit(model, tokenizer, "--max_seq_length", options.max_seq_length, DEFAULT_LENGTH)
    rows = steps.tokenise_labelled(tables, names, tokenizer, limit)
    task = steps.task_for(model, max_length=limit, **data.columns)
    if options.use_lora:
        model = steps.with_lora(model, "text", options.lora_r, options.lora_target_modules)

    steps.suit_small_data(run, rows)
    trainer = steps.CalibTrainer(
        model,
        args,
        train_dataset=rows.get("train"),
        eval_dataset=rows.get("validation"),
        processing_class=tokenizer,
        compute_metrics=steps.macro_f1,
        prior=steps.prior_from_files(options, args, names),
        teacher=teacher,
    )
    splits = steps.labelled_splits(rows, tables, "text")
    with steps.prepared_head(run, trainer, task, splits):
        run.train_and_measure(trainer, task, splits)
    run.finish(dataset=None if options.has_data else steps.SAMPLE_NAME)


if __name__ == "__main__":
    main(None)
