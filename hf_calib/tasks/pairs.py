"""Pairs of a source and a target: reading and tokenising them, and telling a model which languages they are in."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import langcodes
import pyarrow as pa
from datasets import Dataset
from langcodes import Language
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff, read_tmx
from hf_calib.io.columns import names_for
from hf_calib.io.delimited import Row, plain_name
from hf_calib.io.inputs import Inputs
from hf_calib.io.opening import suffix_of
from hf_calib.io.tables import TableFile, is_table
from hf_calib.modeling.loading import length_limit
from hf_calib.tasks.generation import Generation
from hf_calib.tasks.options import RecipeOptions
from hf_calib.tasks.runner import Loaded, Split
from hf_calib.tasks.splits import Splits, bundled_sample, in_three, read_splits, sample_file, tokenised
from hf_calib.types import Examples

_LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3})__|([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})")
_TARGET_TAG = re.compile(r">>(\w+)<<|<2(\w+)>")  # Marian's and MADLAD's, which go before the source.
MESSAGES_NAME = "the bundled sample of messages and their summaries (model-written)"


def _language(code: str) -> Language | None:
    """From any code, or an English name. None for a word that is neither, such as `noisy`."""
    # The regions in mBART's codes are made up, as in fr_XX and ar_AR. Only that of Chinese says anything.
    code = re.sub(r"_(XX|AR)$", "", code)
    with suppress(ValueError):
        if (language := Language.get(langcodes.standardize_tag(code, macro=True))).is_valid():
            return language
    with suppress(LookupError):
        if (language := langcodes.find(code, "en")).language_name().casefold() == code.casefold():
            return language
    return None


def iso_code(code: str) -> str:
    """The two or three letters of a language, from any usual code."""
    language = _language(code)
    return language.language if language and language.language else re.split("[_-]", code.casefold())[0]


def valid_codes(*codes: str) -> list[str]:
    """For a model card, which the Hub refuses with any other."""
    return list(dict.fromkeys(iso_code(code) for code in codes if _language(code)))


def _english_name(code: str) -> str:
    return Language.get(iso_code(code)).language_name() if _language(code) else code


def spellings(code: str) -> list[str]:
    """What a column or a file's extension for this language may be called."""
    names = [code, iso_code(code), _english_name(code)]
    if language := _language(code):
        with suppress(LookupError):
            names += [language.to_alpha3(), f"{language.to_alpha3()}_{language.maximize().script}"]
    return list(dict.fromkeys(names))


def source_prefix(config: PreTrainedConfig, source: str, target: str, given: str | None) -> str:
    """The given prefix, the one in the model's config, or T5's usual one. It is noted in the config for next time."""
    task, tasks = (
        f"translation_{iso_code(source)}_to_{iso_code(target)}",
        getattr(config, "task_specific_params", None) or {},
    )
    prefix = tasks.get(task, {}).get("prefix") if given is None else given
    if prefix is None and config.model_type == "t5":
        prefix = f"translate {_english_name(source)} to {_english_name(target)}: "
    if prefix is not None:
        config.task_specific_params = {**tasks, task: {**tasks.get(task, {}), "prefix": prefix}}
    return prefix or ""


def set_languages(
    tokenizer: PreTrainedTokenizerBase,
    model: PreTrainedModel,
    source: str,
    target: str,
    given_prefix: str | None = None,
) -> None:
    """Mark both sides with their codes for mBART, M2M100 and NLLB, or note the target's tag for Marian and MADLAD."""
    if not hasattr(tokenizer, "src_lang"):
        tags = {
            found[1] or found[2]: token for token in tokenizer.get_vocab() if (found := _TARGET_TAG.fullmatch(token))
        }
        if tags and given_prefix is None:
            source_prefix(model.config, source, target, f"{tags[_own_code(target, tags)]} ")
        return
    tokens = [*getattr(tokenizer, "lang_code_to_token", {}).values(), *tokenizer.get_vocab()]
    codes = {found[1] or found[2] for token in tokens if (found := _LANGUAGE_TOKEN.fullmatch(token))}
    tokenizer.src_lang, tokenizer.tgt_lang = _own_code(source, codes), _own_code(target, codes)
    # Saving writes the arguments that the tokenizer was built with.
    tokenizer.init_kwargs |= {"src_lang": tokenizer.src_lang, "tgt_lang": tokenizer.tgt_lang}
    first, *_, last = tokenizer(text_target="").input_ids
    if last == tokenizer.eos_token_id:
        model.generation_config.forced_bos_token_id = first
    else:
        # The first mBART ends a target with its code, and starts the decoder from it.
        model.generation_config.decoder_start_token_id = model.config.decoder_start_token_id = last


def _own_code(asked: str, codes: Iterable[str]) -> str:
    """The model's code for the same language in the same script. Only the region may differ."""
    codes, wanted = sorted(codes), _language(asked)
    if exact := [code for code in codes if code.casefold() == asked.casefold().replace("-", "_")]:
        return exact[0]
    distances = {
        code: wanted.distance(known)
        for code in codes
        if wanted and (known := _language(code)) and _is_same(wanted, known)
    }
    nearest = [code for code in distances if distances[code] == min(distances.values())]
    with_script = [code for code in nearest if re.search(r"_[A-Z][a-z]{3}$", code)]  # Of cmn and cmn_Hans, the latter.
    if len(with_script or nearest) == 1:
        return (with_script or nearest)[0]
    alike = nearest or [code for code in codes if iso_code(code) == iso_code(asked)]
    raise InputError(f"The model does not know the language {asked!r}. Use one of: {', '.join(alike or codes)}.")


def _is_same(one: Language, other: Language) -> bool:
    """`langcodes` takes a language that most of another's speakers understand for a close match."""
    is_norwegian = {one.language, other.language} == {"no", "nb"}
    return (one.language == other.language or is_norwegian) and one.maximize().script == other.maximize().script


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
    """Each split's `source` and `target`, from tables, aligned files, TMX or XLIFF; or else the bundled sample."""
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
    task: Generation, pairs: Splits, loaded: Loaded, asked_length: int | None, usual_length: int
) -> Splits:
    """With the task's prefix, length and forced tokens. The two lengths are of the targets."""
    model, tokenizer = loaded.model, loaded.processor
    max_target_length = length_limit(model, tokenizer, "--max_target_length", asked_length, usual_length)
    start = model.generation_config.decoder_start_token_id
    start = getattr(model.config, "decoder_start_token_id", tokenizer.bos_token_id) if start is None else start
    forced = task.forced_tokens

    def tokenise(table: Dataset, name: str) -> Dataset:
        rows = text.tokenise_pairs(
            table, name, tokenizer, task.prefix or "", task.max_length or max_target_length, max_target_length
        )
        text.check_embedded(rows, tokenizer, model, name)
        return rows.map(lambda row: text.after_forced_tokens(row["labels"], start, forced)) if forced else rows

    return tokenised(pairs, tokenise)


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


def xliff_inputs(path: Path, target_language: str) -> Inputs:
    """An XLIFF file's segments, for a model that writes this language."""
    segments = Xliff(path).segments
    wanted = {iso_code(each.languages[1]) for each in segments if each.languages[1]}
    if target_language and wanted - {target_language}:
        raise InputError(f"{path} asks for {', '.join(sorted(wanted))}, and this model writes {target_language}.")
    rows = [Row(number, [each.id, each.source, each.target]) for number, each in enumerate(segments, 1)]
    schema = pa.schema([(name, pa.string()) for name in ("id", "source", "target")])
    return Inputs(TableFile(path, schema, lambda: iter(rows), "unit"), len(rows), "source", path.parent)
