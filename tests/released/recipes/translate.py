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
from transformers import EvalPrediction

from hf_calib import CalibTrainer
from hf_calib.data import files, languages, text
from hf_calib.errors import InputError, messages_only
from hf_calib.metrics.translation import translation_scores
from hf_calib.training.arguments import option
from hf_calib.training.evaluation import ScoredRows
from hf_calib.workflow import models, splits, tokens
from hf_calib.workflow.options import ScratchOptions, parse
from hf_calib.workflow.run import PREFIXES, Run

DEFAULT_MODEL = "google-t5/t5-small"
DEFAULT_LENGTH = 256


@dataclass
class Options(ScratchOptions):
    """Train a translation model with label smoothing. With no arguments: t5-small, on a small bundled sample."""

    extra_metrics = ("bleu", "chrf")

    source_lang: str = option("en", "The source's language code, which also names its column or file extension.")
    target_lang: str = option("de", "The same for the target.")
    source_prefix: str | None = option(None, "Text to put before each source. T5 gets its usual one by default.")
    max_source_length: int | None = option(None, f"Truncate sources to this many tokens; {DEFAULT_LENGTH} by default.")
    max_target_length: int | None = option(None, f"Truncate targets to this many tokens; {DEFAULT_LENGTH} by default.")
    desmooth: bool = option(False, "Undo the smoothing when generating with the trained model.")
    num_beams: int = option(4, "The beam size of generation.")


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/translate",
        "label_smoothing_factor": 0.1,
        "smoothing_prior": "unigram" if options.from_scratch else "uniform",  # The validation pick in docs/results.md.
        "max_tokens_per_batch": 2048 if options.has_data else 512,
        "learning_rate": 1e-3 if options.from_scratch else 3e-4,
        "num_train_epochs": 10 if options.from_scratch else 3,
        "generation_num_beams": options.num_beams,
    }


def read_pairs(options: Options) -> splits.Splits:
    by_language = {
        "source": languages.spellings(options.source_lang),
        "target": languages.spellings(options.target_lang),
    }
    if options.source_lang == options.target_lang:
        raise InputError(f"--source_lang and --target_lang are both {options.source_lang!r}. Give each side its own.")
    if not options.has_data:
        return splits.bundled_sample([by_language])
    layouts = [by_language, {"source": ["source", "src"], "target": ["target", "tgt"]}]

    def read(path: Path) -> Dataset:
        if path.suffix[1:] in chain(*by_language.values()) and path.is_file():
            return files.read_aligned(path.with_suffix(""), by_language)
        is_table = path.suffix.lower() in files.TABLE_SUFFIXES or path.is_file()
        return files.read_table(path, layouts) if is_table else files.read_aligned(path, by_language)

    return splits.read_splits(options, layouts, read)


@messages_only()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = Run(options, args)
    pairs = splits.arrange(read_pairs(options), options, args)
    run.results |= splits.warn_of_overlap(pairs, "source", "a source sentence")
    source, target = languages.iso_code(options.source_lang), languages.iso_code(options.target_lang)

    if options.from_scratch:
        model, tokenizer = models.from_scratch(
            "seq2seq", chain(pairs["train"]["source"], pairs["train"]["target"]), options
        )
    else:
        model, tokenizer = models.pretrained(options.model_name_or_path or DEFAULT_MODEL, "seq2seq", options.dtype)
    languages.set_languages(tokenizer, model, options.source_lang, options.target_lang)
    prefix = languages.source_prefix(model.config, options.source_lang, options.target_lang, options.source_prefix)
    max_source = models.length_limit(model, tokenizer, "--max_source_length", options.max_source_length, DEFAULT_LENGTH)
    max_target = models.length_limit(model, tokenizer, "--max_target_length", options.max_target_length, DEFAULT_LENGTH)
    rows = {
        name: text.tokenise_pairs(each, name, tokenizer, prefix, max_source, max_target) for name, each in pairs.items()
    }
    # Saved with the model, so that `generate` does not stop at 20 tokens later either.
    room = models.length_limit(model, tokenizer, "", None, max(max_target, DEFAULT_LENGTH))
    model.generation_config.update(max_length=room, num_beams=args.generation_num_beams)

    trainer = CalibTrainer(
        model, args, train_dataset=rows.get("train"), eval_dataset=rows.get("validation"), processing_class=tokenizer
    )
    best_by_translating = str(args.metric_for_best_model).endswith(("bleu", "chrf"))
    translate_while_training = args.predict_with_generate or best_by_translating

    def score_translations_of(split: str, translate: bool = True) -> None:
        def scores(found: EvalPrediction) -> dict[str, Any]:
            # Against the references as they were written, not as they were tokenised and truncated.
            translations = tokens.decoded(tokenizer, found.predictions)
            return translation_scores(translations, pairs[split]["target"][:], target)

        args.predict_with_generate, trainer.compute_metrics = translate, scores if translate else None

    def measure(split: str, prefix: str, translate: bool = True) -> ScoredRows:
        run.announce(f"Measuring on the {split} data" + (", before training" if prefix == "before" else ""))
        score_translations_of(split, translate)
        processors = [tokens.desmoother(trainer)] if options.desmooth and prefix != "before" else None
        return trainer.score_rows(rows[split], prefix, logits_processor=processors)

    measured = [split for split in PREFIXES if split in rows]
    # A new model's translations are noise, and slow to generate since they never end.
    before = measure(measured[-1], "before", not options.from_scratch).metrics if measured and args.do_train else {}
    score_translations_of("validation", translate_while_training)
    run.train(trainer)
    for split in measured:
        scored = measure(split, PREFIXES[split])
        translations = tokens.decoded(tokenizer, scored.generated)
        texts = {
            "source": pairs[split]["source"][:],
            "reference": pairs[split]["target"][:],
            "prediction": translations,
        }
        tokens.keep_predictions(run, trainer, split, rows[split], scored, texts, target_language=target)
        tokens.keep_translations(run, split, translations, pairs[split])
    run.finish(
        trainer,
        before,
        tasks="translation",
        tags=["translation"],
        language=[source, target],
        dataset=None if options.has_data else splits.SAMPLE_NAME,
        example_input=prefix + ("A dog runs through the park." if source == "en" else "Berlin"),
    )


if __name__ == "__main__":
    main(None)
