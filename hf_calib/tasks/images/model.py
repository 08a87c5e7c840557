"""The models of the image recipes, and their batches."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    ResNetConfig,
    ViTConfig,
    ViTImageProcessorPil,
)

from hf_calib.errors import InputError
from hf_calib.run.models import loading, with_lora
from hf_calib.run.splits import Splits
from hf_calib.tasks.classes.data import encoded_labels
from hf_calib.tasks.classes.model import freeze_backbone, label_settings, load_classifier
from hf_calib.tasks.images.data import ImageCollator, ProcessedImages, open_image
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.vision.diagnostics import Classifier
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)

_LARGEST_SMALL_IMAGE = 64
_RESNET_WIDTH = 128
_VIT_SIZES = {"patch_size", "hidden_size", "num_layers"}
_LONG_RUN = 10  # Epochs. In fewer, a model does not see an image often enough to learn it by heart.
_HEAD_ALONE_RATE, _LORA_RATE = 1e-3, 5e-4
_SELF_SUPERVISED = ("dino", "clip", "siglip", "ijepa", "aimv2")


def load_image_processor(name: str) -> Any:
    """What turns images into this model's pixel values.

    Example:
        teacher_processor = load_image_processor(options.teacher_name_or_path)
    """
    with loading(name):
        return AutoImageProcessor.from_pretrained(name)


def load_image_classifier(
    name: str, names: list[str], options: ImageOptions, trains: bool
) -> tuple[Any, Any, list[str]]:
    """The model, its processor and its classes; see `load_classifier`.

    Example:
        model, processor, names = load_image_classifier(options.model_name_or_path, names, options, args.do_train)
    """
    processor = load_image_processor(name)
    model, names = load_classifier("image", name, names, options, trains)
    if options.freeze_batch_norm and not options.resumes_older_run:
        # A small batch's statistics would move the features away from those that the head was fitted to.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(_keep_statistics)
    return model, processor, names


def _keep_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.eval()


def usual_rate(model: Any, is_pretrained: bool) -> float:
    """Convolutional networks take the highest rate, and Transformers that learned without class labels the lowest.

    Example:
        args.learning_rate = usual_rate(model, is_pretrained=True)
    """
    if not any("attention" in type(layer).__name__.lower() for layer in model.modules()):
        return 1e-4 if is_pretrained else 3e-3
    if not is_pretrained:
        return 1e-3
    family = f"{model.config.model_type} {getattr(model.config, 'architecture', '')}"  # The second is timm's.
    return 5e-6 if any(name in family for name in _SELF_SUPERVISED) else 2e-5


def ready_to_train(model: Any, options: ImageOptions, args: Any) -> Any:
    """With its backbone frozen or adapted if the options say so. Unless one was given, `args` gets a rate to suit.

    Example:
        model = ready_to_train(model, options, args)
    """
    rate = usual_rate(model, is_pretrained=bool(options.model_name_or_path))
    if options.freeze_backbone:
        freeze_backbone(model)
        rate = _HEAD_ALONE_RATE
    elif options.use_lora:
        model, rate = with_lora(model, "image", options.lora_r, options.lora_target_modules), _LORA_RATE
    if "learning_rate" not in options.given:
        args.learning_rate = rate
    return model


def small_image_model(rows: Dataset, names: list[str], options: ImageOptions) -> tuple[Any, Any]:
    """A new ResNet or ViT that suits these images, and its processor.

    Example:
        model, processor = small_image_model(tables["train"], names, options)
    """
    sizes = sorted(options.given & _VIT_SIZES)
    if options.architecture == "vit" or (not options.architecture and (sizes or options.resumes_older_run)):
        return small_vit(rows, names, options)
    if unfit := [size for size in sizes if size != "hidden_size"]:
        raise InputError(f"--{unfit[0]} is a size of the small ViT. Leave it out, or give --architecture vit.")
    width = _checked_width(options.hidden_size if sizes else _RESNET_WIDTH)
    # Its first two layers shrink an image to a quarter, so small images are enlarged.
    side = options.image_size or int(np.clip(2 * _usual_side(rows), 32, _LARGEST_SMALL_IMAGE))
    config = ResNetConfig(
        embedding_size=width // 4,
        hidden_sizes=[width // 4, width // 2, width],
        depths=[1, 1, 1],
        layer_type="basic",
        **label_settings(names),
    )
    logger.info(f"Building a ResNet of 3 blocks and width {width}, for {side} px.")
    return AutoModelForImageClassification.from_config(config), _resizing(side)


def _checked_width(width: int) -> int:
    if width % 4:
        raise InputError(f"--hidden_size is {width}, but must be a multiple of 4.")
    return width


def _usual_side(rows: Dataset) -> int:
    sample = rows.select(range(0, len(rows), max(1, len(rows) // 32)))
    return int(np.median([max(open_image(row["image"], row["input"]).size) for row in sample]))


def _resizing(side: int) -> Any:
    return ViTImageProcessorPil(size={"height": side, "width": side})


def small_vit(rows: Dataset, names: list[str], options: ImageOptions, width: int | None = None) -> tuple[Any, Any]:
    """A new ViT that suits these images, and its processor.

    Example:
        model, processor = small_vit(tables["train"], names, options)
    """
    side = options.image_size or min(_LARGEST_SMALL_IMAGE, _usual_side(rows))
    patch, width = options.patch_size or max(2, round(side / 8)), _checked_width(width or options.hidden_size)
    side = -(-side // patch) * patch
    sizes = {"image_size": side, "patch_size": patch, "hidden_size": width, "intermediate_size": 2 * width}
    config = ViTConfig(**sizes, num_hidden_layers=options.num_layers, num_attention_heads=4, **label_settings(names))
    logger.info(
        f"Building a ViT of {options.num_layers} layers and width {width}, for {side} px in patches of {patch}."
    )
    return AutoModelForImageClassification.from_config(config), _resizing(side)


def process_images(rows: Splits, names: list[str], processor: Any, args: Any) -> dict[str, ProcessedImages]:
    """Each split as a dataset of pixel values and labels.

    Example:
        rows = process_images(tables, names, processor, args)
    """
    labels, quiet = encoded_labels(rows, names), args.disable_tqdm or args.process_index > 0
    return {name: ProcessedImages(each, labels[name], processor, name == "train", quiet) for name, each in rows.items()}


def image_collator(processor: Any, options: ImageOptions, args: Any = None) -> ImageCollator:
    """Unless asked, images are never flipped, and are shifted a little only in a long run of the whole model.

    Example:
        collator = image_collator(processor, options, args)
    """
    form = PixelFormat.of(processor)
    if options.resumes_older_run:
        return ImageCollator(
            form, options.crop is not False, options.has_data if options.flip is None else options.flip
        )
    if options.crop is not None:
        return ImageCollator(form, options.crop, bool(options.flip))
    is_long = args is None or (args.max_steps <= 0 and args.num_train_epochs >= _LONG_RUN)
    return ImageCollator(form, is_long and not options.freeze_backbone, bool(options.flip), padding=1 / 16)


def as_classifier(model: Any) -> Classifier:
    parameter = next(model.eval().parameters())
    return lambda pixels: model(pixel_values=pixels.to(parameter.device, parameter.dtype)).logits.float()


def sample_of(rows: ProcessedImages, most: int) -> np.ndarray:
    """Shuffled, since data is often sorted by class."""
    return np.random.default_rng(0).permutation(len(rows))[:most]


def image_batches(rows: ProcessedImages, most: int, args: Any) -> Iterator[tuple[Tensor, Tensor]]:
    chosen = sample_of(rows, most)
    for part in np.array_split(chosen, max(1, len(chosen) // max(2, args.per_device_eval_batch_size))):
        pixels = torch.stack([row["pixel_values"] for row in rows.__getitems__(part.tolist())])
        yield pixels.to(args.device), torch.from_numpy(rows.labels[part]).to(args.device)
