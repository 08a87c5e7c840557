"""Load Whisper, set to one language."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from transformers import AutoProcessor

from hf_calib.errors import InputError
from hf_calib.modeling.trials import observing
from hf_calib.run.models import load_model, loading
from hf_calib.tasks.speech.data import open_sound, sound_features
from hf_calib.tasks.translation.languages import iso_code

logger = logging.getLogger(__name__)


_HEARD, _AGREEING = 12, 0.75


def load_whisper(name: str, language: str | None, dtype: str, recordings: Any = None) -> tuple[Any, Any, str]:
    """The model, its processor, and the language that both are set to: by default the one heard in `recordings`.

    Example:
        model, processor, language = load_whisper("openai/whisper-tiny", "de", "float32")
    """
    with loading(name):
        model, processor = (
            load_model("speech", name, dtype=dtype),
            AutoProcessor.from_pretrained(name),
        )
    if not hasattr(processor.tokenizer, "set_prefix_tokens"):
        raise InputError(f"{name} is a {model.config.model_type} model, and this recipe is for Whisper.")
    config = model.generation_config
    language = language or getattr(config, "language", None) or _heard_language(model, processor, recordings)
    code = iso_code(language)
    known = [token.strip("<|>") for token in getattr(config, "lang_to_id", None) or ()]
    # Whisper has older codes for some languages.
    own = next((each for each in (language.casefold(), *known) if each in known and iso_code(each) == code), None)
    if own is None and (known or code != "en"):
        raise InputError(f"{name} does not know the language {language!r}. Use one of: {', '.join(known or ['en'])}.")
    if own is not None:
        processor.tokenizer.set_prefix_tokens(own, "transcribe", predict_timestamps=False)
        processor.tokenizer.init_kwargs |= {"language": own, "task": "transcribe"}
        config.language, config.task = own, "transcribe"
    config.forced_decoder_ids = None
    return model, processor, language


def _heard_language(model: Any, processor: Any, recordings: Any) -> str:
    """The one that the model finds likeliest for most of a few recordings, if most agree."""
    if not getattr(model.generation_config, "lang_to_id", None):
        return "en"
    extractor, heard = processor.feature_extractor, Counter[str]()
    for row in recordings.select(np.random.default_rng(0).permutation(len(recordings))[:_HEARD]):
        features = sound_features(extractor, [open_sound(row["audio"], row["source"], extractor)])
        with observing(model):
            token = model.detect_language(features.to(model.device, model.dtype))
        heard[processor.tokenizer.decode(token).strip("<|>")] += 1
    language, count = heard.most_common(1)[0]
    if count < _AGREEING * heard.total():
        raise InputError(f"The model cannot tell the language: it hears {', '.join(heard)}. Name it with --language.")
    logger.info(f"The model hears {language!r} in {count} of {heard.total()} recordings. For another, give --language.")
    return language
