"""The models of the image recipes, and their batches."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    PreTrainedModel,
    ResNetConfig,
    TrainingArguments,
    ViTConfig,
    ViTImageProcessorPil,
)

from hf_calib.errors import InputError
from hf_calib.modeling.loading import loading
from hf_calib.tasks.class_data import encoded_labels
from hf_calib.tasks.image_data import ImageCollator, ProcessedImages, open_image
from hf_calib.tasks.models import label_settings, load_classifier
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.splits import Splits
from hf_calib.types import Processor
from hf_calib.vision.diagnostics import Classifier
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)

_LARGEST_SMALL_IMAGE = 64
_RESNET_WIDTH = 128
_VIT_SIZES = {"patch_size", "hidden_size", "num_layers"}
_LONG_RUN = 10  # Epochs. In fewer, a model does not see an image often enough to learn it by heart.
_HEAD_ALONE_RATE, _LORA_RATE = 1e-3, 5e-4
_SELF_SUPERVISED = ("dino", "clip", "siglip", "ijepa", "aimv2")


def load_image_processor(name: str) -> Processor:
    """What turns images into this model's pixel values."""
    with loading(name):
        return AutoImageProcessor.from_pretrained(name)


def load_image_classifier(
    name: str, names: list[str], options: ImageOptions, trains: bool
) -> tuple[PreTrainedModel, Processor]:
    """The model and its processor; see `load_classifier`."""
    processor = load_image_processor(name)
    model = load_classifier("image", name, names, options, trains)
    if options.freeze_batch_norm:
        # A small batch's statistics would move the features away from those that the head was fitted to.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(_keep_statistics)
    return model, processor


def _keep_statistics(layer: nn.Module, inputs: object) -> None:
    layer.eval()


def usual_rate(model: PreTrainedModel, options: ImageOptions) -> float:
    """Convolutional networks take the highest rate, and Transformers that learned without class labels the lowest."""
    is_pretrained = bool(options.model_name_or_path)
    if options.freeze_backbone:
        return _HEAD_ALONE_RATE
    if options.use_lora:
        return _LORA_RATE
    if not any("attention" in type(layer).__name__.lower() for layer in model.modules()):
        return 1e-4 if is_pretrained else 3e-3
    if not is_pretrained:
        return 1e-3
    family = f"{model.config.model_type} {getattr(model.config, 'architecture', '')}"  # The second is timm's.
    return 5e-6 if any(name in family for name in _SELF_SUPERVISED) else 2e-5


def small_image_model(rows: Dataset, names: list[str], options: ImageOptions) -> tuple[PreTrainedModel, Processor]:
    """A new ResNet or ViT that suits these images, and its processor."""
    sizes = sorted(options.given & _VIT_SIZES)
    architecture = options.architecture or options.default_architecture
    if architecture == "vit" or (architecture is None and sizes):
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


def _resizing(side: int) -> Processor:
    return ViTImageProcessorPil(size={"height": side, "width": side})


def small_vit(
    rows: Dataset, names: list[str], options: ImageOptions, width: int | None = None
) -> tuple[PreTrainedModel, Processor]:
    """A new ViT that suits these images, and its processor."""
    side = options.image_size or min(_LARGEST_SMALL_IMAGE, _usual_side(rows))
    patch, width = options.patch_size or max(2, round(side / 8)), _checked_width(width or options.hidden_size)
    side = -(-side // patch) * patch
    sizes = {"image_size": side, "patch_size": patch, "hidden_size": width, "intermediate_size": 2 * width}
    config = ViTConfig(**sizes, num_hidden_layers=options.num_layers, num_attention_heads=4, **label_settings(names))
    logger.info(
        f"Building a ViT of {options.num_layers} layers and width {width}, for {side} px in patches of {patch}."
    )
    return AutoModelForImageClassification.from_config(config), _resizing(side)


def process_images(
    rows: Splits, names: list[str], processor: Processor, args: TrainingArguments
) -> dict[str, ProcessedImages]:
    """Each split as a dataset of pixel values and labels."""
    labels, quiet = encoded_labels(rows, names), args.disable_tqdm or args.process_index > 0
    return {name: ProcessedImages(each, labels[name], processor, name == "train", quiet) for name, each in rows.items()}


def image_collator(processor: Processor, options: ImageOptions, args: TrainingArguments | None = None) -> ImageCollator:
    """Unless asked, images are never flipped, and are shifted a little only in a long run of the whole model."""
    form = PixelFormat.of(processor)
    if options.crop is not None:
        return ImageCollator(form, options.crop, bool(options.flip))
    is_long = args is None or (args.max_steps <= 0 and args.num_train_epochs >= _LONG_RUN)
    return ImageCollator(form, is_long and not options.freeze_backbone, bool(options.flip), padding=1 / 16)


def as_classifier(model: PreTrainedModel) -> Classifier:
    parameter = next(model.eval().parameters())
    return lambda pixels: model(pixel_values=pixels.to(parameter.device, parameter.dtype)).logits.float()


def sample_of(rows: ProcessedImages, most: int) -> np.ndarray:
    """Shuffled, since data is often sorted by class."""
    return np.random.default_rng(0).permutation(len(rows))[:most]


def image_batches(rows: ProcessedImages, most: int, args: TrainingArguments) -> Iterator[tuple[Tensor, Tensor]]:
    chosen = sample_of(rows, most)
    for part in np.array_split(chosen, max(1, len(chosen) // max(2, args.per_device_eval_batch_size))):
        pixels = torch.stack([row["pixel_values"] for row in rows.__getitems__(part.tolist())])
        yield pixels.to(args.device), torch.from_numpy(rows.labels[part]).to(args.device)
