"""Generation during evaluation."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hf_calib.data.models import is_seq2seq, position_limit, without_wrappers
from hf_calib.training.behaviour import without_labels
from hf_calib.training.ranks import is_sharded

_LEAST_NEW_TOKENS = 256
# Transformers' fallback. Its own trainer writes it into the configs that it saves, so it is no sign of a choice.
_STOCK_MAX_LENGTH = 20


def generate(model: Any, batch: Mapping[str, Any], options: Mapping[str, Any]) -> Tensor:
    model, inputs = without_wrappers(model), without_labels(batch)
    if "labels" in batch and "decoder_input_ids" in batch and batch["labels"].shape == batch["decoder_input_ids"].shape:
        # These hold the answer.
        inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    options = {name: value for name, value in options.items() if value is not None}
    config = options.get("generation_config", model.generation_config)
    has_length = config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)
    if not has_length and not {"max_length", "max_new_tokens"} & options.keys():
        options["max_new_tokens"] = _room_to_finish(model, inputs)
    return model.generate(**inputs, **{"synced_gpus": is_sharded(model), "use_cache": True, **options})


def _room_to_finish(model: Any, inputs: Mapping[str, Any]) -> int:
    width = inputs["input_ids"].shape[-1] if "input_ids" in inputs else 0
    wanted, limit = max(_LEAST_NEW_TOKENS, 2 * width), position_limit(model)
    # Whisper's decoder starts from up to four tokens.
    used = 4 if is_seq2seq(model) else width
    return wanted if limit is None else max(1, min(wanted, limit - used))


def padding_token(trainer: Any) -> int:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    owners = (tokenizer, getattr(trainer.model, "generation_config", None))
    candidates = [getattr(owner, name, None) for owner in owners for name in ("pad_token_id", "eos_token_id")]
    return next((token for token in candidates if isinstance(token, int)), 0)
