"""Load a pretrained model and its tokenizer, with errors that say what to do, and add LoRA to one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import IMAGE_PROCESSOR_NAME

from hf_calib.data.models import position_limit
from hf_calib.errors import InputError, needs_extra
from hf_calib.modeling.head import backbone_of, head_within_backbone
from hf_calib.types import MutableBatch, Processor

logger = logging.getLogger(__name__)

AUTO_CLASSES = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "speech": "AutoModelForSpeechSeq2Seq",
    "text": "AutoModelForSequenceClassification",
    "tags": "AutoModelForTokenClassification",
    "image": "AutoModelForImageClassification",
}


def missing_package(name: str, error: ImportError) -> InputError:
    if "timm" in str(error).lower():
        return InputError(
            f"{name} is a timm model, and timm or torchvision cannot be imported. Install them with: "
            "pip install 'hf_calib[timm]'. torchvision must be the build that goes with your torch."
        )
    return InputError(f"{name} needs another package. {' '.join(str(error).split())[:300]}")


@contextmanager
def loading(name: str, flag: str = "--model_name_or_path") -> Iterator[None]:
    """Turn a failure to load `name` into an error that names the flag to check."""
    try:
        yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(f"A .safetensors file of {name} is cut off or damaged ({error}). Copy it again.") from None
    except ImportError as error:
        raise missing_package(name, error) from None
    except (OSError, ValueError) as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"Cannot load {name} for this recipe: {reason} Check {flag}.") from None


def load_model(
    kind: str, name: str, has_new_head: bool = False, trains: bool = True, **settings: Any
) -> PreTrainedModel:
    """`kind` is seq2seq, causal, masked, speech, or what a classifier reads: text, tags or image.

    It warns if any weight but a new head's was left random, or refuses where nothing `trains` them. The Hub's
    kernels stay off: they would be fetched while the model runs, which fails offline.
    """
    with loading(name):
        model, info = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained(
            name, output_loading_info=True, **{"use_kernels": False} | settings
        )
    random = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if has_new_head:
        new = tuple(f"{name}." for name in _outside_the_pretrained_part(model))
        random = [key for key in random if not key.startswith(new)]
    if random and not trains:
        raise InputError(
            f"{name} has no weights for {len(random):,} parts of a {type(model).__name__}, such as {random[0]}, so its "
            "answers would be random. Choose a model that was made for this task, or train it."
        )
    if random:
        logger.warning(
            f"{name} has no weights for {len(random):,} parts of a {type(model).__name__}, such as {random[0]}, so "
            "they start at random. Check that the model was made for this task."
        )
    return model


def class_settings(names: Sequence[str]) -> MutableBatch:
    """For a config. Without the number, a timm config would keep its old one."""
    numbers = {name: number for number, name in enumerate(names)}
    return {"num_labels": len(names), "id2label": dict(enumerate(names)), "label2id": numbers}


def forget_old_classes(model: PreTrainedModel) -> None:
    """A timm config keeps a second list of its old classes, and would save that in place of the new."""
    vars(model.config).pop("label_names", None)


def load_pretrained(
    name: str, kind: str, dtype: str = "float32", trains: bool = True, **settings: Any
) -> tuple[PreTrainedModel, Processor]:
    """A model and its tokenizer.

    Args:
        kind: seq2seq, causal or masked; or for a classifier, text or tags.
        trains: Without training, a model that lacks some of its weights is refused.
        settings: For `from_pretrained`; and `has_new_head`, if the checkpoint is expected to lack the head.

    Example:
        model, tokenizer = load_pretrained("bert-base-uncased", "text", has_new_head=True, num_labels=5)
    """
    return load_model(kind, name, trains=trains, dtype=dtype, **settings), load_tokenizer(name)


def length_limit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, flag: str, given: int | None, default: int
) -> int:
    """The given length or the default, within what the model has positions for."""
    limit = position_limit(model)
    if limit is not None:
        # RoBERTa's config counts two positions that it cannot use.
        limit = min(limit, tokenizer.model_max_length) if limit - tokenizer.model_max_length == 2 else limit
        if given and given > limit:
            raise InputError(f"{flag} is {given}, but the model has positions for only {limit} tokens.")
    return given or min(default, limit or default)


def with_lora(
    model: PreTrainedModel, kind: str, rank: int, target_modules: list[str] | None, tokens: list[int] | None = None
) -> PreTrainedModel:
    """The model with a LoRA adapter, which alone is trained. `kind` is as for `load_model`.

    A classifier's head is trained whole, and so are the embeddings of `tokens`.
    """
    with needs_extra("lora", "--use_lora"):
        from peft import LoraConfig, get_peft_model
    # GPT-2 stores its layers' weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = LoraConfig(
        task_type={"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(kind),
        modules_to_save=_outside_the_pretrained_part(model) if kind in ("text", "tags", "image") else None,
        trainable_token_indices=_rows_to_train(model, tokens) if tokens else None,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=target_modules or _usual_targets(model),
        fan_in_fan_out=transposed,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add LoRA: {error}") from None


def _outside_the_pretrained_part(model: PreTrainedModel) -> list[str]:
    """The head, and any pooler, which a checkpoint may lack."""
    backbone = backbone_of(model)
    parts = [*model.children(), getattr(backbone, "pooler", None), head_within_backbone(model)]
    return [
        name
        for name, module in model.named_modules()
        if module is not backbone and any(module is part for part in parts) and [*module.parameters()]
    ]


def _usual_targets(model: PreTrainedModel) -> str | list[str]:
    """The linear layers, or in a network that has none before its head, the convolutions."""
    if model.main_input_name != "pixel_values":
        return "all-linear"
    head = tuple(f"{name}." for name in _outside_the_pretrained_part(model))
    layers = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(head)}
    if any(isinstance(layer, nn.Linear) for layer in layers.values()):
        return "all-linear"
    return [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]


def _rows_to_train(model: PreTrainedModel, tokens: list[int]) -> dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: tokens for name, module in model.named_modules() if any(module is layer for layer in layers)}


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """With a clear error if there is none."""
    with loading(name):
        return AutoTokenizer.from_pretrained(name)


def load_image_processor(name: str) -> Processor:
    """With Pillow's resizing, as in training. Where torchvision is installed, its own would give other pixels."""
    # In a timm model's folder, Transformers would pass over the processor that a run saved.
    saved = {"image_processor_filename": IMAGE_PROCESSOR_NAME} if Path(name, IMAGE_PROCESSOR_NAME).is_file() else {}
    with loading(name):
        return transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **saved)
