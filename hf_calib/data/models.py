"""What a batch has to know about the model that will read it."""

import inspect
from collections.abc import MutableMapping
from typing import Literal

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.types import MutableBatch

Architecture = Literal["seq2seq", "causal", "masked", "other"]


def without_wrappers(model: nn.Module) -> PreTrainedModel:
    """The model inside DDP, DataParallel and `torch.compile`. PEFT stays, since it changes what the model computes."""
    if not hasattr(model, "module") and not hasattr(model, "_orig_mod"):
        return model  # Accelerate would import DeepSpeed to find that out, which takes seconds and prints.
    return extract_model_from_parallel(model, keep_torch_compile=False)


def device_of(model: nn.Module) -> torch.device:
    """Where its inputs go. Offloaded weights are on no device between calls, and Accelerate moves their inputs."""
    return next((parameter.device for parameter in model.parameters() if not parameter.is_meta), torch.device("cpu"))


def is_partitioned(model: nn.Module) -> bool:
    """By DeepSpeed's ZeRO-3."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    """By FSDP2 or ZeRO-3, so that a forward pass needs every rank."""
    if is_partitioned(model):
        return True
    if not torch.distributed.is_available():
        return False
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(module, FSDPModule) for module in model.modules())


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    model = without_wrappers(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def forward_arguments(model: nn.Module) -> set[str]:
    """Named arguments of `forward`, with those of parent classes that it reaches through `**kwargs`."""
    names: set[str] = set()
    for owner in type(base_model(model)).__mro__:
        if "forward" in vars(owner):
            parameters = inspect.signature(vars(owner)["forward"]).parameters.values()
            names |= {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
            if not any(each.kind == each.VAR_KEYWORD for each in parameters):
                break
    return names - {"self"}


def is_seq2seq(model: nn.Module) -> bool:
    return bool(getattr(getattr(base_model(model), "config", None), "is_encoder_decoder", False))


def is_speech_model(model: nn.Module) -> bool:
    """One that writes down what it hears, as Whisper does."""
    return is_seq2seq(model) and getattr(base_model(model), "main_input_name", None) == "input_features"


def takes_several_labels(model: PreTrainedModel) -> bool:
    """`model` may be its config."""
    return getattr(getattr(model, "config", model), "problem_type", None) == "multi_label_classification"


def architecture_of(model: PreTrainedModel, has_mask_token: bool) -> Architecture:
    model = base_model(model)
    if is_seq2seq(model):
        return "seq2seq"
    if hasattr(model, "can_generate") and model.can_generate():
        return "causal"
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        return "other"
    return "masked" if has_mask_token else "causal"


def needs_positions_when_left_padded(model: nn.Module) -> bool:
    # RoBERTa and its kin skip padding by themselves, and do not count from zero.
    counts_its_own = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
    return "position_ids" in forward_arguments(model) and not counts_its_own and not is_seq2seq(model)


def position_limit(model: nn.Module) -> int | None:
    config = base_model(model).config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def with_documents_apart(model: nn.Module, batch: MutableBatch) -> MutableBatch:
    """With a cache, Transformers would let the documents of a packed row see each other."""
    is_packed = "position_ids" in batch and "attention_mask" not in batch
    return batch | {"use_cache": False} if is_packed and "use_cache" in forward_arguments(model) else batch


def with_decoder_inputs(model: nn.Module, batch: MutableBatch) -> MutableBatch:
    """Add the decoder inputs that an encoder-decoder model would make from the labels, if they are missing."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point() or not is_seq2seq(model):
        return batch
    if batch.get("decoder_input_ids") is not None or batch.get("decoder_inputs_embeds") is not None:
        return batch
    return {**batch, "decoder_input_ids": _shifted_right(base_model(model), labels)}


def _shifted_right(model: PreTrainedModel, labels: Tensor) -> Tensor:
    pad = _decoder_setting(model.config, "pad_token_id")
    # mBART starts from a row's last real token, and fails on a row that has none.
    labels = labels.clone()
    labels[:, 0].masked_fill_((labels == IGNORE_INDEX).all(1), int(pad == 0))
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    start = _decoder_setting(model.config, "decoder_start_token_id")
    if start is None:
        raise InputError("The model has no decoder_start_token_id. Set it in the config, or give decoder_input_ids.")
    shifted = labels.roll(1, dims=1)
    shifted[:, 0] = start
    return shifted.masked_fill(shifted == IGNORE_INDEX, start if pad is None else pad)


def _decoder_setting(config: PreTrainedConfig, name: str) -> int | None:
    value = getattr(config, name, None)
    return getattr(config.get_text_config(decoder=True), name, None) if value is None else value


def in_its_precision(model: nn.Module, batch: MutableBatch) -> MutableBatch:
    """Pixels and sound, for a model in half precision. Few models convert them themselves."""
    for name in {"pixel_values", "input_features"} & batch.keys():
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)
        if (
            dtype in (torch.bfloat16, torch.float16)
            and isinstance(batch[name], Tensor)
            and batch[name].is_floating_point()
        ):
            batch[name] = batch[name].to(dtype)
    return batch


def prepare_model_inputs(model: nn.Module, batch: MutableBatch, pads_left: bool) -> MutableBatch:
    """Whichever collator made it: pixels and sound in the weights' precision, and positions that skip left padding.

    Only on the CPU is the mask looked at, since on a device that would mean waiting. There, `pads_left` decides.
    """
    if not isinstance(batch, MutableMapping):
        return batch
    batch = in_its_precision(model, batch)
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "position_ids" in batch or "input_ids" not in batch:
        return batch
    if ((mask[:, 0] == 0).any() if mask.is_cpu else pads_left) and needs_positions_when_left_padded(model):
        batch["position_ids"] = (mask.long().cumsum(1) - 1).clamp_min(0)
        labels = batch.get("labels")
        if isinstance(labels, Tensor) and labels.shape == mask.shape and architecture_of(model, True) == "causal":
            # A row's first token would be predicted from padding. Unpadded, it is not predicted at all.
            batch["labels"] = labels.masked_fill((batch["position_ids"] == 0) & (mask[:, :1] == 0), IGNORE_INDEX)
    return batch


def attention_of(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_attn_implementation", None)
