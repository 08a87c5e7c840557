"""Load a recipe's model, or build a small one."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from hf_calib.data.chat_tokens import ChatTokenizer
from hf_calib.data.languages import iso_code
from hf_calib.data.models import position_limit
from hf_calib.data.opening import read_text, require_file
from hf_calib.errors import InputError
from hf_calib.training import ranks
from hf_calib.workflow.options import ScratchOptions

logger = logging.getLogger(__name__)

AUTO_CLASSES = {"seq2seq": AutoModelForSeq2SeqLM, "causal": AutoModelForCausalLM, "masked": AutoModelForMaskedLM}
_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
_SCRATCH_POSITIONS = 1024


@contextmanager
def loading(name: str, flag: str = "--model_name_or_path") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"Cannot load {name} for this recipe: {reason} Check {flag}.") from None


def loaded(auto_class: Any, name: str, has_new_head: bool = False, **settings: Any) -> Any:
    """With a warning if any weight was left random, other than those of a new head."""
    with loading(name):
        model, info = auto_class.from_pretrained(name, output_loading_info=True, **settings)
    random = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if has_new_head:
        random = [key for key in random if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]
    if random:
        logger.warning(
            f"{name} has no weights for {len(random):,} parts of a {type(model).__name__}, such as {random[0]}, so "
            "they start at random. Check that the model was made for this task."
        )
    return model


def pretrained(name: str, kind: str, dtype: str) -> tuple[Any, Any]:
    with loading(name):
        return loaded(AUTO_CLASSES[kind], name, dtype=dtype), AutoTokenizer.from_pretrained(name)


def pretrained_whisper(name: str, language: str, dtype: str) -> tuple[Any, Any]:
    """The model and its processor, both set to write down what is said in this language."""
    with loading(name):
        model, processor = (
            loaded(AutoModelForSpeechSeq2Seq, name, dtype=dtype),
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


def set_up_for_chat(model: Any, tokenizer: Any, template: str | None) -> ChatTokenizer:
    """`template` is a Jinja file, or another model to take it from. The model will stop at the end of its turn."""
    if template is not None and (Path(template).is_file() or template.endswith((".jinja", ".j2"))):
        require_file(Path(template))
        tokenizer.chat_template = read_text(Path(template), "utf-8")
    elif template is not None:
        with loading(template, "--chat_template"):
            tokenizer.chat_template = AutoTokenizer.from_pretrained(template).chat_template
    chats, ends = ChatTokenizer(tokenizer), model.generation_config.eos_token_id
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if chats.end_token is None:
        logger.warning("This chat template ends a turn with no token of the model's own, so it may not learn to stop.")
    elif chats.end_token not in ends:
        model.generation_config.eos_token_id = [*ends, chats.end_token]
    return chats


def language_model_kind(name: str) -> str:
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Use the translate recipe for it.")
    return "masked" if any(each.endswith("MaskedLM") for each in config.architectures or ()) else "causal"


def length_limit(model: Any, tokenizer: Any, flag: str, given: int | None, default: int) -> int:
    """The given length or the default, within what the model has positions for."""
    limit = position_limit(model)
    if limit is not None:
        # RoBERTa's config counts two positions that it cannot use.
        limit = min(limit, tokenizer.model_max_length) if limit - tokenizer.model_max_length == 2 else limit
        if given and given > limit:
            raise InputError(f"{flag} is {given}, but the model has positions for only {limit} tokens.")
    return given or min(default, limit or default)


def from_scratch(
    kind: str, texts: Iterable[str], options: ScratchOptions, checkpoint: Path | None = None
) -> tuple[Any, Any]:
    """A small Transformer with tied embeddings, and a byte-level BPE tokenizer learned from `texts`.

    A `checkpoint` brings its own tokenizer, since one that is learned again may number the tokens otherwise.
    """

    def as_json() -> str:
        if checkpoint is None:
            return _learn_tokenizer(texts, options.vocab_size, kind)
        return read_text(checkpoint / "tokenizer.json")

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(ranks.from_main(as_json)),
        model_max_length=_SCRATCH_POSITIONS,
        **_SPECIAL_TOKENS,
    )
    width, layers, heads, dropout = options.hidden_size, options.num_layers, 4, options.dropout
    shapes: dict[str, dict[str, Any]] = {
        "seq2seq": {
            "model_type": "m2m_100",
            "d_model": width,
            "dropout": dropout,
            "attention_dropout": 0.0,
            **{f"{side}_layers": layers for side in ("encoder", "decoder")},
            **{f"{side}_attention_heads": heads for side in ("encoder", "decoder")},
            **{f"{side}_ffn_dim": 4 * width for side in ("encoder", "decoder")},
            **{f"{side}_layerdrop": 0.0 for side in ("encoder", "decoder")},
            "decoder_start_token_id": tokenizer.eos_token_id,
        },
        "causal": {
            "model_type": "gpt2",
            "n_embd": width,
            "n_layer": layers,
            "n_head": heads,
            "resid_pdrop": dropout,
            "embd_pdrop": dropout,
            "attn_pdrop": 0.0,
        },
        "masked": {
            "model_type": "distilbert",
            "dim": width,
            "hidden_dim": 4 * width,
            "n_layers": layers,
            "n_heads": heads,
            "dropout": dropout,
            "attention_dropout": 0.0,
        },
    }
    config = AutoConfig.for_model(
        **shapes[kind],
        vocab_size=len(tokenizer),
        max_position_embeddings=_SCRATCH_POSITIONS,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    return AUTO_CLASSES[kind].from_config(config), tokenizer


def _learn_tokenizer(texts: Iterable[str], vocab_size: int, kind: str) -> str:
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(_SPECIAL_TOKENS.values())
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings: dict[str, Any] = {
        "vocab_size": vocab_size,
        "min_frequency": 2,
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=special, **settings))
    if kind != "causal":
        end = _SPECIAL_TOKENS["eos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            f"$A {end}", special_tokens=[(end, special.index(end))]
        )
    return tokenizer.to_str()


def with_lora(model: Any, kind: str, rank: int, target_modules: list[str] | None) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError("--use_lora needs the peft package. Install it with: pip install peft") from None
    # GPT-2 stores its layers' weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = LoraConfig(
        task_type={"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(kind),
        r=rank,
        lora_alpha=2 * rank,
        target_modules=target_modules or "all-linear",
        fan_in_fan_out=transposed,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add LoRA: {error}") from None
