"""Train a translation model with label smoothing, and measure it before and after.

    python recipes/translate.py
    python recipes/translate.py --train_file data/train --validation_file data/val --test_file data/test \
        --source_lang en --target_lang de --smoothing_prior unigram --output_dir runs/en-de
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    ScratchOptions,
    entry_point,
    option,
    parse,
    smoothing_of_tokens,
)

DEFAULT_MODEL = "google-t5/t5-small"
DEFAULT_LENGTH = 256


@dataclass
class Options(ScratchOptions):
    """Train a translation model with label smoothing. With no arguments: t5-small, on a small bundled sample."""

    example = "translate --train_file train.csv --test_file test.csv --source_lang en --target_lang de"
    extra_metrics = ("bleu", "chrf")

    source_lang: str = option("en", "The source's language code, which also names its column or file extension.")
    target_lang: str = option("de", "The same for the target.")
    source_column: str | None = option(None, "The column of sources; by default named after the language, or source.")
    target_column: str | None = option(None, "The same for the targets.")
    source_prefix: str | None = option(None, "Text to put before each source. T5 gets its usual one by default.")
    max_source_length: int | None = option(None, f"Truncate sources to this many tokens; {DEFAULT_LENGTH} by default.")
    max_target_length: int | None = option(None, f"Truncate targets to this many tokens; {DEFAULT_LENGTH} by default.")
    desmooth: bool = option(False, "Undo the smoothing when generating with the trained model.")
    num_beams: int = option(4, "The beam size of generation.")


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/translate",
        **smoothing_of_tokens(options.from_scratch),
        "max_tokens_per_batch": 2048 if options.has_data else 512,
        "learning_rate": 1e-3 if options.from_scratch or options.use_lora else 3e-4,
        "num_train_epochs": 10 if options.from_scratch else 3,
        "generation_num_beams": options.num_beams,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = steps.Run(options, args)
    source, target = options.source_lang, options.target_lang
    pairs = run.arrange(steps.read_translations(options, source, target, options.source_column, options.target_column))
    run.count_overlap(pairs, "source", "a source sentence")

    if options.from_scratch:
        texts = chain(pairs["train"]["source"], pairs["train"]["target"])
        model, tokenizer = steps.build_from_scratch("seq2seq", texts, options, run.checkpoint)
    else:
        model, tokenizer = steps.load_pretrained(
            options.model_name_or_path or DEFAULT_MODEL, "seq2seq", options.dtype, args.do_train
        )
    steps.set_languages(tokenizer, model, source, target, options.source_prefix)
    max_source = steps.length_limit(model, tokenizer, "--max_source_length", options.max_source_length, DEFAULT_LENGTH)
    max_target = steps.length_limit(model, tokenizer, "--max_target_length", options.max_target_length, DEFAULT_LENGTH)
    task = steps.Translation(
        input_columns=steps.source_columns(source, options.source_column),
        max_length=max_source,
        prefix=steps.source_prefix(model.config, source, target, options.source_prefix),
        target_language=steps.iso_code(target),
        source_language=source,
        desmooth=options.desmooth,
        forced_tokens=steps.forced_tokens(model, tokenizer, options),
        generation_max_length=args.generation_max_length,
        generates_before_training=not options.from_scratch,
    )
    rows = steps.tokenise_pairs_for(task, pairs, model, tokenizer, max_target)
    # Saved with the model, so that `generate` does not stop at 20 tokens later either.
    room = steps.length_limit(model, tokenizer, "", None, max(max_target, DEFAULT_LENGTH))
    model.generation_config.update(max_length=room, num_beams=args.generation_num_beams)
    if options.use_lora:
        model = steps.with_lora(model, "seq2seq", options.lora_r, options.lora_target_modules)

    splits = steps.pair_splits(rows, pairs, options)
    metrics = task.compute_metrics(tokenizer, splits.get("validation")) if args.predict_with_generate else None
    trainer = steps.CalibTrainer(
        model, args, None, rows.get("train"), rows.get("validation"), tokenizer, compute_metrics=metrics
    )
    run.train_and_measure(trainer, task, splits)
    example = "A dog runs through the park." if steps.iso_code(source) == "en" else "Berlin"
    run.finish(
        tasks="translation",
        tags=["translation"],
        language=steps.valid_codes(source, target),
        dataset=None if options.has_data else steps.SAMPLE_NAME,
        example_input=f"{task.prefix}{example}",
    )


if __name__ == "__main__":
    main(None)
