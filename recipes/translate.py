"""Train a translation model with label smoothing, and measure it before and after.

    python recipes/translate.py
    python recipes/translate.py --train_file data/train --validation_file data/val --test_file data/test \
        --source_lang en --target_lang de --smoothing_prior unigram --output_dir runs/en-de
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_calib.data import files, languages
from hf_calib.data.columns import names_for
from hf_calib.errors import InputError, messages_only
from hf_calib.training.arguments import option
from hf_calib.training.tasks import Translation
from hf_calib.workflow import generating, models, splits
from hf_calib.workflow.options import ScratchOptions, parse, smoothing_of_tokens
from hf_calib.workflow.run import Run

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


def read_pairs(options: Options) -> splits.Splits:
    if options.source_lang == options.target_lang:
        raise InputError(f"--source_lang and --target_lang are both {options.source_lang!r}. Give each side its own.")
    by_language = {
        "source": languages.spellings(options.source_lang),
        "target": languages.spellings(options.target_lang),
    }
    if not options.has_data:
        return splits.bundled_sample([by_language])
    usual = [
        ([options.source_lang], [options.target_lang]),
        (by_language["source"], by_language["target"]),
        (["source", "src"], ["target", "tgt"]),
    ]
    layouts = [
        {"source": names_for(options.source_column, source), "target": names_for(options.target_column, target)}
        for source, target in usual
    ]

    def read(path: Path) -> Dataset:
        unpacked = path.with_name(path.name.removesuffix(".gz"))
        if unpacked.suffix[1:] in chain(*by_language.values()) and path.is_file():
            return files.read_aligned(unpacked.with_suffix(""), by_language, options)
        if files.is_table(path) or path.is_file():
            return files.read_table(path, layouts, options, keeps_others=True)
        return files.read_aligned(path, by_language, options)

    return splits.read_splits(options, layouts, read, keeps_others=True)


@messages_only()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = Run(options, args)
    pairs = splits.arrange(read_pairs(options), options, args)
    run.results |= splits.warn_of_overlap(pairs, "source", "a source sentence")
    source, target = languages.iso_code(options.source_lang), languages.iso_code(options.target_lang)

    if options.from_scratch:
        model, tokenizer = models.from_scratch(
            "seq2seq", chain(pairs["train"]["source"], pairs["train"]["target"]), options, run.checkpoint
        )
    else:
        model, tokenizer = models.pretrained(options.model_name_or_path or DEFAULT_MODEL, "seq2seq", options.dtype)
    languages.set_languages(tokenizer, model, options.source_lang, options.target_lang, options.source_prefix)
    prefix = languages.source_prefix(model.config, options.source_lang, options.target_lang, options.source_prefix)
    max_source = models.length_limit(model, tokenizer, "--max_source_length", options.max_source_length, DEFAULT_LENGTH)
    max_target = models.length_limit(model, tokenizer, "--max_target_length", options.max_target_length, DEFAULT_LENGTH)
    rows, forced = generating.tokenised_pairs(run, pairs, model, tokenizer, prefix, (max_source, max_target))
    # Saved with the model, so that `generate` does not stop at 20 tokens later either.
    room = models.length_limit(model, tokenizer, "", None, max(max_target, DEFAULT_LENGTH))
    model.generation_config.update(max_length=room, num_beams=args.generation_num_beams)

    # A new model's translations are noise, and slow to generate since they never end.
    task = Translation(target, not options.from_scratch, options.desmooth, forced_tokens=forced)
    columns = names_for(options.source_column, [*languages.spellings(options.source_lang), "source", "src"])
    trainer = generating.train_and_measure(
        run, model, tokenizer, task, pairs, rows, input_columns=columns, prefix=prefix, max_length=max_source
    )
    run.finish(
        trainer,
        tasks="translation",
        tags=["translation"],
        language=languages.valid_codes(options.source_lang, options.target_lang),
        dataset=None if options.has_data else splits.SAMPLE_NAME,
        example_input=prefix + ("A dog runs through the park." if source == "en" else "Berlin"),
    )


if __name__ == "__main__":
    main(None)
