"""Load Whisper, set to one language."""

from typing import Any

from transformers import AutoProcessor

from hf_calib.errors import InputError
from hf_calib.run.models import load_model, loading
from hf_calib.tasks.translation.languages import iso_code


def load_whisper(name: str, language: str, dtype: str) -> tuple[Any, Any]:
    """The model and its processor, both set to write down what is said in this language.

    Example:
        model, processor = load_whisper("openai/whisper-tiny", "de", "float32")
    """
    with loading(name):
        model, processor = (
            load_model("speech", name, dtype=dtype),
            AutoProcessor.from_pretrained(name),
        )
    if not hasattr(processor.tokenizer, "set_prefix_tokens"):
        raise InputError(f"{name} is a {model.config.model_type} model, and this recipe is for Whisper.")
    config, code = model.generation_config, iso_code(language)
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
    return model, processor
