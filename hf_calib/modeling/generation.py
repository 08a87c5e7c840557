"""Generating text from a batch, and finding the generated tokens again."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor

from hf_calib.data.models import (
    base_model,
    device_of,
    in_its_precision,
    is_seq2seq,
    is_sharded,
    position_limit,
    without_wrappers,
)
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.gpu_kernels import without_cudnn_attention

_LEAST_NEW_TOKENS = 256
# Transformers' fallback. Its own trainer writes it into the configs that it saves, so it is no sign of a choice.
_STOCK_MAX_LENGTH = 20


def generate(model: Any, batch: Mapping[str, Any], options: Mapping[str, Any], pad: int) -> Tensor:
    """The answer, which a batch holds for measuring, is kept from the model."""
    model, inputs = without_wrappers(model), without_labels(batch)
    if not is_seq2seq(model) and "input_ids" in inputs:
        inputs = _prompts(inputs, batch.get("labels"), pad)
    elif (
        "labels" in batch and "decoder_input_ids" in batch and batch["labels"].shape == batch["decoder_input_ids"].shape
    ):
        inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    options = {name: value for name, value in options.items() if value is not None}
    config = options.get("generation_config", model.generation_config)
    has_length = config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)
    if not has_length and not {"max_length", "max_new_tokens"} & options.keys():
        options["max_new_tokens"] = _default_new_tokens(model, inputs)
    if "force_unique_generate_call" in inspect.signature(base_model(model).generate).parameters:
        options["force_unique_generate_call"] = True  # Otherwise Whisper drops its first tokens and its last.
    with without_cudnn_attention():
        return model.generate(**inputs, **{"synced_gpus": is_sharded(model), "use_cache": True, **options})


def most_new_tokens(model: Any, options: Mapping[str, Any]) -> int:
    """About as many as `generate` may write for a short input."""
    config = options.get("generation_config", model.generation_config)
    own = config.max_new_tokens or (None if config.max_length == _STOCK_MAX_LENGTH else config.max_length)
    return options.get("max_new_tokens") or options.get("max_length") or own or _LEAST_NEW_TOKENS


def _prompts(inputs: dict[str, Any], labels: Tensor | None, pad: int) -> dict[str, Any]:
    """Each row up to its first label, padded on the left. A row that is all labels is continued from its end."""
    tokens = inputs["input_ids"]
    attended = inputs.get("attention_mask", torch.ones_like(tokens)) != 0
    kept = attended
    if labels is not None and labels.shape == tokens.shape:
        prompt = attended & ((attended & (labels != IGNORE_INDEX)).cumsum(1) == 0)
        # Under left padding, even running text has no label for its first token.
        has_prompt = prompt.sum(1) > (~attended[:, 0]).long()
        kept = torch.where(has_prompt[:, None], prompt, attended)
    order = kept.long().argsort(dim=1, stable=True)[:, tokens.shape[1] - int(kept.sum(1).max()) :]
    mask = kept.gather(1, order)
    prompts = {name: value for name, value in inputs.items() if name != "position_ids"}
    for name, value in prompts.items():
        if isinstance(value, Tensor) and value.shape == tokens.shape:
            prompts[name] = value.gather(1, order).masked_fill(~mask, pad if name == "input_ids" else 0)
    return prompts | {"attention_mask": mask.long()}


def _default_new_tokens(model: Any, inputs: Mapping[str, Any]) -> int:
    width = inputs["input_ids"].shape[-1] if "input_ids" in inputs else 0
    wanted, limit = max(_LEAST_NEW_TOKENS, 2 * width), position_limit(model)
    # Whisper's decoder starts from up to four tokens.
    used = 4 if is_seq2seq(model) else width
    return wanted if limit is None else max(1, min(wanted, limit - used))


def at_stock_width(tokens: Tensor, model: Any, fill: int) -> Tensor:
    """Padded as the stock trainer pads what it generates, and the labels beside it."""
    config = without_wrappers(model).generation_config
    width = config.max_length or _STOCK_MAX_LENGTH
    if tokens.shape[-1] >= width and config.max_new_tokens is not None:
        width = config.max_new_tokens + 1
    return F.pad(tokens, (0, max(0, width - tokens.shape[-1])), value=fill)


def padding_token(processor: Any, model: Any) -> int:
    owners = (getattr(processor, "tokenizer", processor), getattr(model, "generation_config", None))
    candidates = [getattr(owner, name, None) for owner in owners for name in ("pad_token_id", "eos_token_id")]
    return next((token for token in candidates if isinstance(token, int)), 0)


def generated_length(tokens: np.ndarray, model: Any) -> int:
    """How many of a row's new tokens come before its padding: up to and including the first end of sentence."""
    end_tokens = without_wrappers(model).generation_config.eos_token_id
    ends = np.flatnonzero(np.isin(tokens, [] if end_tokens is None else end_tokens))
    return int(ends[0]) + 1 if len(ends) else len(tokens)


def decoded(tokenizer: Any, generated: Any) -> list[str]:
    return [text.strip() for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def on_device_of(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Without labels, and in the model's precision."""
    return in_its_precision(model, send_to_device(without_labels(batch), device_of(model)))
