"""Tell a translation model which languages are meant."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import langcodes
from langcodes import Language

from hf_calib.errors import InputError

_LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3})__|([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})")
_MARIAN_TAG = re.compile(r">>(\w+)<<")
# On the scale of `langcodes`: another region passes, and another script or language does not.
_FARTHEST = 9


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
    """The two or three letters of a language, from any usual code.

    Example:
        iso_code("deu_Latn")  # "de"
    """
    language = _language(code)
    return language.language if language and language.language else re.split("[_-]", code.casefold())[0]


def valid_codes(*codes: str) -> list[str]:
    """For a model card, which the Hub refuses with any other.

    Example:
        valid_codes("eng_Latn", "noisy")  # ["en"]
    """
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


def source_prefix(config: Any, source: str, target: str, given: str | None) -> str:
    """The given prefix, the one in the model's config, or T5's usual one. It is noted in the config for next time.

    Example:
        prefix = source_prefix(model.config, "en", "de", None)
    """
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


def set_languages(tokenizer: Any, model: Any, source: str, target: str, given_prefix: str | None = None) -> None:
    """Mark both sides with their codes for mBART, M2M100 and NLLB, or note the target's tag for a Marian model.

    Example:
        set_languages(tokenizer, model, source, target, options.source_prefix)
    """
    if not hasattr(tokenizer, "src_lang"):
        tags = {found[1] for token in tokenizer.get_vocab() if (found := _MARIAN_TAG.fullmatch(token))}
        if tags and given_prefix is None:
            source_prefix(model.config, source, target, f">>{_own_code(target, tags)}<< ")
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
    """The model's code for the same language in the same script."""
    codes, wanted = sorted(codes), _language(asked)
    if exact := [code for code in codes if code.casefold() == asked.casefold().replace("-", "_")]:
        return exact[0]
    distances = {code: wanted.distance(known) for code in codes if wanted and (known := _language(code))}
    nearest = [code for code in distances if distances[code] == min(distances.values()) <= _FARTHEST]
    if len(nearest) == 1:
        return nearest[0]
    alike = nearest or [code for code in codes if iso_code(code) == iso_code(asked)]
    raise InputError(f"The model does not know the language {asked!r}. Use one of: {', '.join(alike or codes)}.")
