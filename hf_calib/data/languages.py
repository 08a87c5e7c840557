"""Tell a translation model which languages are meant."""

import re
from typing import Any

from hf_calib.errors import InputError

# ISO 639-1 code, English name (for T5's prefix) and NLLB code. For any other language, give the model's own code.
_TABLE = """
af Afrikaans afr_Latn; ar Arabic arb_Arab; bg Bulgarian bul_Cyrl; bn Bengali ben_Beng; ca Catalan cat_Latn;
cs Czech ces_Latn; da Danish dan_Latn; de German deu_Latn; el Greek ell_Grek; en English eng_Latn;
es Spanish spa_Latn; et Estonian est_Latn; fa Persian pes_Arab; fi Finnish fin_Latn; fr French fra_Latn;
he Hebrew heb_Hebr; hi Hindi hin_Deva; hr Croatian hrv_Latn; hu Hungarian hun_Latn; id Indonesian ind_Latn;
is Icelandic isl_Latn; it Italian ita_Latn; ja Japanese jpn_Jpan; ko Korean kor_Hang; lt Lithuanian lit_Latn;
lv Latvian lvs_Latn; nl Dutch nld_Latn; no Norwegian nob_Latn; pl Polish pol_Latn; pt Portuguese por_Latn;
ro Romanian ron_Latn; ru Russian rus_Cyrl; sk Slovak slk_Latn; sl Slovenian slv_Latn; sv Swedish swe_Latn;
sw Swahili swh_Latn; ta Tamil tam_Taml; th Thai tha_Thai; tr Turkish tur_Latn; uk Ukrainian ukr_Cyrl;
ur Urdu urd_Arab; vi Vietnamese vie_Latn; zh Chinese zho_Hans
"""
_LANGUAGES = [entry.split() for entry in _TABLE.split(";")]
_LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3})__|([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})")


def _entry(language: str) -> list[str] | None:
    spellings = {language.casefold(), re.split("[_-]", language)[0].casefold()}
    return next((entry for entry in _LANGUAGES if spellings & {each.casefold() for each in entry}), None)


def iso_code(language: str) -> str:
    return (_entry(language) or re.split("[_-]", language.casefold()))[0]


def spellings(language: str) -> list[str]:
    """What a column or a file's extension for this language may be called."""
    return list(dict.fromkeys([language, iso_code(language), *(_entry(language) or ())]))


def source_prefix(config: Any, source: str, target: str, given: str | None) -> str:
    """The given prefix, the one in the model's config, or T5's usual one. It is noted in the config for next time."""
    task, tasks = (
        f"translation_{iso_code(source)}_to_{iso_code(target)}",
        getattr(config, "task_specific_params", None) or {},
    )
    prefix = tasks.get(task, {}).get("prefix") if given is None else given
    if prefix is None and config.model_type == "t5":
        source_name, target_name = ((_entry(each) or [each, each])[1] for each in (source, target))
        prefix = f"translate {source_name} to {target_name}: "
    if prefix is not None:
        config.task_specific_params = {**tasks, task: {**tasks.get(task, {}), "prefix": prefix}}
    return prefix or ""


def set_languages(tokenizer: Any, model: Any, source: str, target: str) -> None:
    """For mBART, M2M100 and NLLB: mark both sides with their codes, and make generation start in the target's."""
    if not hasattr(tokenizer, "src_lang"):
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


def _own_code(language: str, codes: set[str]) -> str:
    exact = [code for spelling in spellings(language) for code in codes if code.casefold() == spelling.casefold()]
    alike = sorted(code for code in codes if code.split("_")[0] == iso_code(language))
    if exact or len(alike) == 1:
        return (exact or alike)[0]
    raise InputError(
        f"The model does not know the language {language!r}. Use one of: {', '.join(alike or sorted(codes))}."
    )
