"""Generate text from a batch: as the stock trainer does, or with the log-probability of each token."""

import inspect
import logging
import re
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.calibration.repairs import Repair
from hf_calib.data.models import (
    base_model,
    device_of,
    in_its_precision,
    is_seq2seq,
    is_sharded,
    position_limit,
    without_wrappers,
)
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.modeling.search import Generated, Search
from hf_calib.types import Batch, MutableBatch, Processor, Settings

logger = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 256
# Transformers' fallback. Its own trainer writes it into the configs that it saves, so it is no sign of a choice.
_STOCK_MAX_LENGTH = 20
# Whatever the model's config says: tokens alone come back, and none are guessed ahead, which works only for one row.
_PLAIN = {"use_cache": True, "return_dict_in_generate": False, "prompt_lookup_num_tokens": None}


def generate(model: PreTrainedModel, batch: Batch, options: Settings, pad: int) -> Tensor:
    """The answer, which a batch holds for measuring, is kept from the model."""
    model, inputs = without_wrappers(model), without_labels(batch)
    if not is_seq2seq(model) and "input_ids" in inputs:
        inputs = _prompts(inputs, batch.get("labels"), pad)
    elif (
        "labels" in batch and "decoder_input_ids" in batch and batch["labels"].shape == batch["decoder_input_ids"].shape
    ):
        inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    options = {name: value for name, value in options.items() if value is not None}
    if not _has_length(model, options):
        options["max_new_tokens"] = _default_new_tokens(model, inputs)
    if "force_unique_generate_call" in inspect.signature(base_model(model).generate).parameters:
        options["force_unique_generate_call"] = True  # Otherwise Whisper drops its first tokens and its last.
    with without_cudnn_attention():
        return model.generate(**inputs, **{"synced_gpus": is_sharded(model), **_PLAIN, **options})


def _has_length(model: PreTrainedModel, options: Settings) -> bool:
    """Whether the options or the model say how much to write."""
    config = options.get("generation_config") or without_wrappers(model).generation_config
    own = config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)
    return own or any(options.get(name) is not None for name in ("max_length", "max_new_tokens"))


def most_new_tokens(model: PreTrainedModel, options: Settings) -> int:
    """About as many as `generate` may write for a short input."""
    config = options.get("generation_config", model.generation_config)
    own = config.max_new_tokens or (None if config.max_length == _STOCK_MAX_LENGTH else config.max_length)
    return options.get("max_new_tokens") or options.get("max_length") or own or _LEAST_NEW_TOKENS


def _prompts(inputs: MutableBatch, labels: Tensor | None, pad: int) -> MutableBatch:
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


def _default_new_tokens(model: PreTrainedModel, inputs: Batch) -> int:
    width = inputs["input_ids"].shape[-1] if "input_ids" in inputs else 0
    wanted, limit = max(_LEAST_NEW_TOKENS, 2 * width), position_limit(model)
    # Whisper's decoder starts from up to four tokens.
    used = 4 if is_seq2seq(model) else width
    return wanted if limit is None else max(1, min(wanted, limit - used))


def at_stock_width(tokens: Tensor, model: PreTrainedModel, fill: int) -> Tensor:
    """Padded as the stock trainer pads what it generates, and the labels beside it."""
    config = without_wrappers(model).generation_config
    width = config.max_length or _STOCK_MAX_LENGTH
    if tokens.shape[-1] >= width and config.max_new_tokens is not None:
        width = config.max_new_tokens + 1
    return F.pad(tokens, (0, max(0, width - tokens.shape[-1])), value=fill)


def padding_token(processor: Processor, model: PreTrainedModel) -> int:
    owners = (getattr(processor, "tokenizer", processor), getattr(model, "generation_config", None))
    candidates = [getattr(owner, name, None) for owner in owners for name in ("pad_token_id", "eos_token_id")]
    return next((token for token in candidates if isinstance(token, int)), 0)


def decoded(tokenizer: PreTrainedTokenizerBase, generated: Any) -> list[str]:
    return [text.strip() for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def on_device_of(model: PreTrainedModel, batch: Batch) -> MutableBatch:
    """Without labels, and in the model's precision."""
    return in_its_precision(model, send_to_device(without_labels(batch), device_of(model)))


def generate_scored(
    model: PreTrainedModel, batch: Batch, options: Settings, pad: int, repair: Repair, forced: int = 0
) -> list[Generated]:
    """The first `forced` tokens after an encoder-decoder's start, such as that of the language, are left out."""
    search = Search(repair, in_step=is_sharded(model))
    generate(model, batch, {**options, "custom_generate": search}, pad)
    results = []
    for _, (tokens, log_probs, hit_limit) in sorted(search.results.items()):
        skipped = min(max(0, 1 + forced - search.start), len(tokens) - 1)
        results.append(Generated(tokens[skipped:], log_probs[skipped:], hit_limit))
    return results


def make_savable(model: PreTrainedModel) -> None:
    """Transformers saves no changed `generation_config` with an idle setting, such as `top_p` without sampling."""
    if (config := getattr(model, "generation_config", None)) is None:
        return
    try:
        config.validate(strict=True)
    except ValueError as error:
        if not (idle := re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)):
            reason = " ".join(str(error).split())
            raise InputError(f"The model could not be saved. Mend its generation_config: {reason}") from None
        logger.info(f"The generation_config drops what has no effect under its other settings: {', '.join(idle)}.")
        config.update(**dict.fromkeys(idle))
