"""Pairs of a source and a target: reading and tokenising them."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.bilingual import FILLED_SUFFIXES, open_bilingual, read_tmx
from hf_calib.io.columns import candidates, names_for
from hf_calib.io.delimited import Row, plain_name
from hf_calib.io.inputs import Inputs
from hf_calib.io.opening import suffix_of
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import TableFile, is_table
from hf_calib.metrics.predictions import ARROW, DIRECTION
from hf_calib.modeling.loading import length_limit
from hf_calib.tasks.generation import Generation
from hf_calib.tasks.languages import Pair, is_same_language, iso_code, spellings
from hf_calib.tasks.options import SUMMARY_LENGTH, USUAL_LENGTH, RecipeOptions, SummaryOptions, TranslationOptions
from hf_calib.tasks.runner import Loaded, Split
from hf_calib.tasks.splits import Splits, bundled_sample, in_three, read_splits, sample_file
from hf_calib.types import Examples

logger = logging.getLogger(__name__)

# The columns that name a row's languages.
SOURCE_LANGUAGE = ("source_lang", "src_lang", "source_language")
TARGET_LANGUAGE = ("target_lang", "tgt_lang", "target_language")
_ALIGNED = {"source": ["src", "source"], "target": ["trg", "tgt", "target"]}
_IWSLT_NOTE = re.compile(
    r"\s*</?(url|keywords|speaker|talkid|title|description|reviewer|translator|doc)\b[^>]*>(.*</\1>)?\s*"
)
MESSAGES_NAME = "the bundled sample of messages and their summaries (model-written)"


def source_columns(language: str, flag: str | None = None) -> list[str]:
    """The names that a column of sources in this language may have."""
    return names_for(flag, [*spellings(language), "source", "src"])


def read_translations(
    options: RecipeOptions,
    source_lang: str,
    target_lang: str,
    source_column: str | None = None,
    target_column: str | None = None,
) -> Splits:
    """Each split's `source` and `target`, from tables, aligned files, TMX, XLIFF or PO; or else the bundled sample."""
    if source_lang == target_lang:
        raise InputError(f"--source_lang and --target_lang are both {source_lang!r}. Give each side its own.")
    by_language = {"source": spellings(source_lang), "target": spellings(target_lang)}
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
        if suffix_of(path) in (".tmx", *FILLED_SUFFIXES):
            return _read_bilingual(path, source_lang, target_lang)
        unpacked = path.with_name(path.name.removesuffix(".gz"))
        extensions = {side: [*by_language[side], *_ALIGNED[side]] for side in by_language}
        if unpacked.suffix[1:] in chain(*extensions.values()) and path.is_file():
            path = unpacked.with_suffix("")
        elif is_table(path) or path.is_file():
            return files.read_table(path, layouts, options, keeps_others=True)
        return _without_notes(files.read_aligned(path, extensions, options), path)

    return read_splits(options, layouts, read)


def _without_notes(rows: Dataset, path: Path) -> Dataset:
    """IWSLT's files have lines such as `<url>…</url>` between their sentences."""
    kept = [number for number, source in enumerate(rows["source"][:]) if not _IWSLT_NOTE.fullmatch(source)]
    if len(kept) == len(rows):
        return rows
    logger.info(f"{path}: skipped {len(rows) - len(kept):,} lines that describe a talk, such as its <url>.")
    return rows.select(kept)


def with_directions(tables: Splits, options: TranslationOptions) -> tuple[Splits, list[Pair]]:
    """The pairs of languages, commonest first. If there are several, each table gets a column that names its rows'.

    Where a row names its languages, a flag chooses among the rows. Where it does not, the flag names them.
    """
    spelled: dict[str, str] = {}

    def languages(rows: Dataset, names: Sequence[str], flag: str) -> list[str]:
        columns, asked = files.other_columns(rows), getattr(options, flag)
        cells = next((columns[name] for name in candidates(columns, names)), [""] * len(rows))
        for cell in dict.fromkeys(cells):
            code = cell.strip() or asked
            known = [asked, *spelled.values()]
            spelled[code] = next((each for each in known if is_same_language(each, code)), code)
        return [spelled[cell.strip() or asked] for cell in cells]

    def is_asked(pair: Pair) -> bool:
        flags = zip(("source_lang", "target_lang"), pair, strict=True)
        return all(flag not in options.given or code == getattr(options, flag) for flag, code in flags)

    counts, named = Counter[Pair](), {}
    for split, rows in tables.items():
        sides = languages(rows, SOURCE_LANGUAGE, "source_lang"), languages(rows, TARGET_LANGUAGE, "target_lang")
        asked = {number: pair for number, pair in enumerate(zip(*sides, strict=True)) if is_asked(pair)}
        if len(asked) < len(rows):
            logger.info(f"{split}: {len(rows) - len(asked):,} rows are in other languages than the flags name.")
            tables = tables | {split: rows.select(list(asked))}
        counts.update(asked.values())
        named[split] = [ARROW.join(pair) for pair in asked.values()]
    if len(counts) > 1:
        logger.info(", ".join(f"{ARROW.join(pair)}: {count:,} rows" for pair, count in counts.most_common()) + ".")
        tables = {split: _with_column(rows, OTHER_COLUMN + DIRECTION, named[split]) for split, rows in tables.items()}
    return tables, [pair for pair, _ in counts.most_common()] or [(options.source_lang, options.target_lang)]


def _with_column(rows: Dataset, name: str, cells: list[str]) -> Dataset:
    rows = rows.remove_columns(name) if name in rows.column_names else rows
    return rows.add_column(name, cells) if cells else rows


def _read_bilingual(path: Path, source_lang: str, target_lang: str) -> Dataset:
    if suffix_of(path) == ".tmx":
        units = read_tmx(path)
    else:
        units = [
            {each.languages[0] or source_lang: each.source, each.languages[1] or target_lang: each.checked_target}
            for each in open_bilingual(path).segments
        ]
    codes, columns = sorted({code for unit in units for code in unit}), {}
    for role, asked in (("source", source_lang), ("target", target_lang)):
        exact = [code for code in codes if plain_name(code) == plain_name(asked)]
        matches = exact or [code for code in codes if iso_code(code) == iso_code(asked)]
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
    """Each split's `source` and `target`. Without any data, the bundled sample."""
    layouts = [{"text": text_columns, "summary": summary_columns}]
    read = partial(files.read_table, layouts=layouts, form=options, keeps_others=True)
    tables = (
        read_splits(options, layouts, read, joined_columns=joined_columns)
        if options.has_data
        else in_three(read(sample_file("messages.tsv", MESSAGES_NAME)))
    )
    roles = {"text": "source", "summary": "target"}
    return {name: rows.rename_columns(roles) if len(rows) else rows for name, rows in tables.items()}


def forced_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, options: RecipeOptions) -> int:
    """How many tokens the model is forced to start with, as NLLB is with the language. Those are not learned."""
    first = tokenizer(text_target="a").input_ids[0]
    return int(model.generation_config.forced_bos_token_id == first and not options.conventions.learns_forced_tokens)


def tokenise_pairs_for(
    task: Generation, table: Dataset, name: str, loaded: Loaded, options: TranslationOptions | SummaryOptions
) -> Dataset:
    """With the task's prefix, length and forced tokens."""
    model, tokenizer = loaded.model, loaded.processor
    usual_length = SUMMARY_LENGTH if isinstance(options, SummaryOptions) else USUAL_LENGTH
    longest = length_limit(model, tokenizer, "--max_target_length", options.max_target_length, usual_length)
    start = model.generation_config.decoder_start_token_id
    start = getattr(model.config, "decoder_start_token_id", tokenizer.bos_token_id) if start is None else start
    rows = text.tokenise_pairs(table, name, tokenizer, task.prefix or "", task.max_length or longest, longest)
    text.check_embedded(rows, tokenizer, model, name)
    forced = task.forced_tokens
    # The first mBART's targets end in the code that its decoder starts from, which it never writes.
    if (
        tokenizer(text_target="").input_ids[-2:] == [tokenizer.eos_token_id, start]
        and options.conventions.mends_targets
    ):
        return rows.map(lambda row: text.after_forced_tokens(row["labels"][:-1], start, 0))
    return rows.map(lambda row: text.after_forced_tokens(row["labels"], start, forced)) if forced else rows


def pair_splits(rows: Mapping[str, Examples], pairs: Splits, options: RecipeOptions) -> dict[str, Split]:
    """The splits to measure: what the model reads, beside `source` and `target` as people read them."""
    splits = {}
    for name, table in pairs.items():
        # A split that was cut out of another has no lines of its own.
        is_whole_file = name == "test" or (options.validation_file and "reserved" not in pairs)
        lines = table[files.LINE][:] if files.LINE in table.column_names and is_whole_file else None
        if name != "train":
            texts = {"source": table["source"][:], "reference": table["target"][:]}
            splits[name] = Split(rows[name], texts, files.other_columns(table), lines)
    return splits


def bilingual_inputs(path: Path, target_languages: Sequence[str]) -> Inputs:
    """The segments of an XLIFF or PO file, for a model that writes these languages, if they are known."""
    segments = open_bilingual(path).segments
    wanted = sorted({each.languages[1] for each in segments} - {""})
    if lacking := [
        code for code in wanted if target_languages and iso_code(code) not in map(iso_code, target_languages)
    ]:
        raise InputError(f"{path} asks for {', '.join(lacking)}, and this model writes {', '.join(target_languages)}.")
    names = ["id", "source", "target", *[SOURCE_LANGUAGE[0], TARGET_LANGUAGE[0]] * (len(target_languages) > 1)]
    rows = [
        Row(number, [each.id, each.source, each.checked_target, *each.languages][: len(names)])
        for number, each in enumerate(segments, 1)
    ]
    schema = pa.schema([(name, pa.string()) for name in names])
    return Inputs(TableFile(path, schema, lambda: iter(rows), "unit"), len(rows), "source", path.parent)
