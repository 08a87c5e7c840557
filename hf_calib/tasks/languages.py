"""Language codes, and how a model is told which languages to translate between."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import langcodes
from langcodes import Language
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from hf_calib.errors import InputError
from hf_calib.io.atomic import read_json

logger = logging.getLogger(__name__)

_LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3})__|([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})")
_TARGET_TAG = re.compile(r">>(\w+)<<|<2(\w+)>")  # Marian's and MADLAD's, which go before the source.
_T5, _T5_PAIRS = "google-t5/t5-small", {("en", "de"), ("en", "fr"), ("en", "ro")}
_OF_ONE_PAIR, _OF_MANY = "Helsinki-NLP/opus-mt-{}-{}", "facebook/m2m100_418M"

Pair = tuple[str, str]  # The codes of a source language and a target language.


@lru_cache(1000)
def language_of(code: str) -> Language | None:
    """From any code, or an English name. None for a word that is neither, such as `noisy`."""
    # The regions in mBART's codes are made up, as in fr_XX and ar_AR. Only that of Chinese says anything.
    code = re.sub(r"_(XX|AR)$", "", code)
    with suppress(ValueError):
        if (language := Language.get(langcodes.standardize_tag(code, macro=True))).is_valid():
            return language
    return Language.get(TO_LANGUAGE_CODE[code.casefold()]) if code.casefold() in TO_LANGUAGE_CODE else None


@lru_cache(1000)
def iso_code(code: str) -> str:
    """The two or three letters of a language, from any usual code."""
    language = language_of(code)
    return language.language if language and language.language else re.split("[_-]", code.casefold())[0]


def valid_codes(*codes: str) -> list[str]:
    """For a model card, which the Hub refuses with any other."""
    return list(dict.fromkeys(iso_code(code) for code in codes if language_of(code)))


def _english_name(code: str) -> str:
    """Whisper's list has a hundred languages. The names of all would be a package of 30 MB."""
    return LANGUAGES[iso_code(code)].title() if iso_code(code) in LANGUAGES else code


def spellings(code: str) -> list[str]:
    """What a column or a file's extension for this language may be called."""
    names = [code, iso_code(code), _english_name(code)]
    if language := language_of(code):
        with suppress(LookupError):
            names += [language.to_alpha3(), f"{language.to_alpha3()}_{language.maximize().script}"]
    return list(dict.fromkeys(names))


def source_prefix(config: PreTrainedConfig, source: str, target: str, given: str | None) -> str:
    """The given prefix, the one in the model's config, or T5's usual one. It is noted in the config for next time."""
    task = f"translation_{iso_code(source)}_to_{iso_code(target)}"
    tasks = getattr(config, "task_specific_params", None) or {}
    prefix = tasks.get(task, {}).get("prefix") if given is None else given
    if prefix is None and config.model_type == "t5":
        prefix = f"translate {_english_name(source)} to {_english_name(target)}: "
    if prefix is not None:
        config.task_specific_params = {**tasks, task: {**tasks.get(task, {}), "prefix": prefix}}
    return prefix or ""


def language_marks(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, pairs: Sequence[Pair], given_prefix: str | None
) -> list[tuple[str, list[str]]]:
    """For each pair, the text to put before a source, and both sides' codes where the tokenizer adds those itself.

    mBART, M2M100 and NLLB have codes, and Marian and MADLAD a tag for the target. Any other model is taught a tag.
    """
    tokens = [*getattr(tokenizer, "lang_code_to_token", {}).values(), *tokenizer.get_vocab()]
    if hasattr(tokenizer, "src_lang"):
        codes = {found[1] or found[2] for token in tokens if (found := _LANGUAGE_TOKEN.fullmatch(token))}
        return [
            (source_prefix(config, *pair, given_prefix), [_own_code(side, codes) for side in pair]) for pair in pairs
        ]
    tags = {found[1] or found[2]: token for token in tokens if (found := _TARGET_TAG.fullmatch(token))}
    has_several_targets = len({target for _, target in pairs}) > 1
    if has_several_targets and given_prefix is not None:
        raise InputError("One --source_prefix cannot tell the model which of several languages to write. Leave it out.")

    # Two scripts of one language share an entry in the config, and a name.
    shares_names = len({iso_code(target) for _, target in pairs}) < len({target for _, target in pairs})

    def prefix(source: str, target: str) -> str:
        if tags and given_prefix is None:
            return source_prefix(config, source, target, f"{tags[_own_code(target, tags)]} ")
        usual = source_prefix(config, source, target, given_prefix)
        return (
            source_prefix(config, source, target, f"<2{target}> ")
            if shares_names or (has_several_targets and not usual)
            else usual
        )

    return [(prefix(*pair), []) for pair in pairs]


def set_codes(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, codes: Sequence[str]) -> None:
    """From now on the tokenizer marks both sides with these, and the model writes the second."""
    if not codes:
        return
    tokenizer.src_lang, tokenizer.tgt_lang = codes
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
    codes, wanted = sorted(codes), language_of(asked)
    if exact := [code for code in codes if code.casefold() == asked.casefold().replace("-", "_")]:
        return exact[0]
    distances = {
        code: wanted.distance(known)
        for code in codes
        if wanted and (known := language_of(code)) and _is_same(wanted, known)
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


@lru_cache(1000)
def is_same_language(code: str, other: str) -> bool:
    one, two = language_of(code), language_of(other)
    return _is_same(one, two) if one and two else code.casefold() == other.casefold()


def suitable_model(pairs: Sequence[Pair], checkpoint: str | None) -> str:
    """The first that can be had: OPUS-MT's for this very pair, t5-small for one that it knows, or M2M100."""
    plain = {(iso_code(source), iso_code(target)) for source, target in pairs}
    names = {_OF_ONE_PAIR.format(*min(plain)): "marian"} if len(plain) == 1 else {}
    names |= ({_T5: "t5"} if plain <= _T5_PAIRS else {}) | {_OF_MANY: "m2m_100"}
    if checkpoint is not None:
        config, adapter = (read_json(Path(checkpoint, name)) for name in ("config.json", "adapter_config.json"))
        of_its_kind = (name for name, kind in names.items() if kind == config.get("model_type"))
        return adapter.get("base_model_name_or_path") or next(of_its_kind, _T5)
    for name in names:
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            logger.info(f"{name} would suit these languages, but does not exist or cannot be fetched.")
        else:
            logger.info(f"No model was named, so this run uses {name}.")
            return name
    raise InputError(
        f"No model for these languages could be fetched: {', '.join(names)}. Check your connection, name one with "
        "--model_name_or_path, or train one --from_scratch."
    )
