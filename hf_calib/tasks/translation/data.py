"""Pairs of a source and a target: reading and tokenising them."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff, read_tmx
from hf_calib.io.columns import names_for
from hf_calib.io.delimited import plain_name
from hf_calib.io.opening import suffix_of
from hf_calib.io.tables import is_table
from hf_calib.run.options import RecipeOptions
from hf_calib.run.splits import Splits, bundled_sample, in_three, read_splits, sample_file, tokenised
from hf_calib.run.task import Split
from hf_calib.tasks.translation import languages
from hf_calib.tasks.translation.task import Translation

MESSAGES_NAME = "the bundled sample of messages and their summaries (model-written)"


def source_columns(language: str, flag: str | None = None) -> list[str]:
    """The names that a column of sources in this language may have.

    Example:
        assert "en" in source_columns("en")
    """
    return names_for(flag, [*languages.spellings(language), "source", "src"])


def read_translations(
    options: RecipeOptions,
    source_lang: str,
    target_lang: str,
    source_column: str | None = None,
    target_column: str | None = None,
) -> Splits:
    """Each split's `source` and `target`, from tables, aligned files, TMX or XLIFF; or else the bundled sample.

    Example:
        pairs = read_translations(options, "en", "de")
    """
    if source_lang == target_lang:
        raise InputError(f"--source_lang and --target_lang are both {source_lang!r}. Give each side its own.")
    by_language = {"source": languages.spellings(source_lang), "target": languages.spellings(target_lang)}
    if not options.has_data:
        return bundled_sample([by_language])
    usual = [
        ([source_lang], [target_lang]),
        (by_language["source"], by_language["target"]),
        (["source", "src"], ["target", "tgt"]),
    ]
    layouts = [
        {"source": names_for(source_column, source), "target": names_for(target_column, target)}
        for source, target in usual
    ]

    def read(path: Path) -> Dataset:
        if suffix_of(path) in (".tmx", *XLIFF_SUFFIXES):
            return _read_bilingual(path, source_lang, target_lang)
        unpacked = path.with_name(path.name.removesuffix(".gz"))
        if unpacked.suffix[1:] in chain(*by_language.values()) and path.is_file():
            return files.read_aligned(unpacked.with_suffix(""), by_language, options)
        if is_table(path) or path.is_file():
            return files.read_table(path, layouts, options, keeps_others=True)
        return files.read_aligned(path, by_language, options)

    return read_splits(options, layouts, read)


def _read_bilingual(path: Path, source_lang: str, target_lang: str) -> Dataset:
    if suffix_of(path) == ".tmx":
        units = read_tmx(path)
    else:
        units = [
            {each.languages[0] or source_lang: each.source, each.languages[1] or target_lang: each.target}
            for each in Xliff(path).segments
        ]
    codes, columns = sorted({code for unit in units for code in unit}), {}
    for role, asked in (("source", source_lang), ("target", target_lang)):
        exact = [code for code in codes if plain_name(code) == plain_name(asked)]
        matches = exact or [code for code in codes if languages.iso_code(code) == languages.iso_code(asked)]
        if len({*map(plain_name, matches)}) != 1:
            raise InputError(f"{path} has the languages {', '.join(codes)}. Name one of them as --{role}_lang.")
        columns[role] = [next((unit[code] for code in matches if code in unit), "") for unit in units]
    return Dataset.from_dict(columns)


def read_summaries(
    options: RecipeOptions,
    text_columns: Sequence[str],
    summary_columns: Sequence[str],
    joined_columns: Sequence[str] = (),
) -> Splits:
    """Each split's `source` and `target`. Without any data, the bundled sample.

    Example:
        pairs = read_summaries(options, ["article"], ["highlights"])
    """
    layouts = [{"text": text_columns, "summary": summary_columns}]
    read = partial(files.read_table, layouts=layouts, form=options, keeps_others=True)
    tables = (
        read_splits(options, layouts, read, joined_columns=joined_columns)
        if options.has_data
        else in_three(read(sample_file("messages.tsv", MESSAGES_NAME)))
    )
    roles = {"text": "source", "summary": "target"}
    return {name: rows.rename_columns(roles) if len(rows) else rows for name, rows in tables.items()}


def forced_tokens(model: Any, tokenizer: Any, options: RecipeOptions) -> int:
    """How many tokens the model is forced to start with, as NLLB is with the language. Those are not learned.

    Example:
        task = Translation(forced_tokens=forced_tokens(model, tokenizer, options))
    """
    first = tokenizer(text_target="a").input_ids[0]
    return int(model.generation_config.forced_bos_token_id == first and not options.resumes_older_run)


def tokenise_pairs_for(task: Translation, pairs: Splits, model: Any, tokenizer: Any, max_target_length: int) -> Splits:
    """With the task's prefix, length and forced tokens.

    Example:
        rows = tokenise_pairs_for(task, pairs, model, tokenizer, 256)
    """
    start = model.generation_config.decoder_start_token_id
    start, forced = model.config.decoder_start_token_id if start is None else start, task.forced_tokens

    def tokenise(table: Dataset, name: str) -> Dataset:
        rows = text.tokenise_pairs(
            table, name, tokenizer, task.prefix or "", task.max_length or max_target_length, max_target_length
        )
        return rows.map(lambda row: text.after_forced_tokens(row["labels"], start, forced)) if forced else rows

    return tokenised(pairs, tokenise)


def pair_splits(rows: Mapping[str, Any], pairs: Splits, options: RecipeOptions) -> dict[str, Split]:
    """The splits to measure: what the model reads, beside `source` and `target` as people read them.

    Example:
        run.train_and_measure(trainer, task, pair_splits(rows, pairs, options))
    """
    splits = {}
    for name, table in pairs.items():
        # A split that was cut out of another has no lines of its own.
        is_whole_file = name == "test" or (options.validation_file and "reserved" not in pairs)
        lines = table[files.LINE][:] if files.LINE in table.column_names and is_whole_file else None
        if name != "train":
            texts = {"source": table["source"][:], "reference": table["target"][:]}
            splits[name] = Split(rows[name], texts, files.other_columns(table), lines)
    return splits
