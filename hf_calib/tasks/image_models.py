"""The models of the image recipes, and their batches."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForImageClassification,
    PreTrainedModel,
    ResNetConfig,
    TrainingArguments,
    ViTConfig,
    ViTImageProcessorPil,
)

from hf_calib.data.images import ImageCollator, ProcessedImages
from hf_calib.data.models import is_partitioned
from hf_calib.errors import InputError
from hf_calib.io.images import depth_of, open_image
from hf_calib.modeling import ranks
from hf_calib.modeling.loading import load_image_processor, loading
from hf_calib.modeling.resolution import at_size, note_in_timm_config, whole_image_processor
from hf_calib.tasks.class_data import encoded_labels
from hf_calib.tasks.models import label_settings, load_classifier
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.splits import Splits
from hf_calib.types import Json, Processor
from hf_calib.vision.augmentation import Augmentation
from hf_calib.vision.diagnostics import Classifier
from hf_calib.vision.initialisation import start_mimetic
from hf_calib.vision.invariance import harmless_changes
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)

_LARGEST_SMALL_IMAGE = 64
_RESNET_WIDTH = 128
_VIT_SIZES = {"patch_size", "hidden_size", "num_layers"}
_LONG_RUN = 10  # Epochs. In fewer, a model does not see an image often enough to learn it by heart.
_HEAD_ALONE_RATE, _LORA_RATE = 1e-3, 5e-4
_FAMILIES = "ViT, DeiT, DINOv2, CLIP, SigLIP, Swin, BEiT, ConvNeXt, ResNet, and timm's models with a linear head"
_MOST_PROBED_IMAGES = 4000
_SELF_SUPERVISED = ("dino", "clip", "siglip", "ijepa", "aimv2")


def load_image_classifier(
    name: str, names: list[str], options: ImageOptions, trains: bool
) -> tuple[PreTrainedModel, Processor]:
    """The model and its processor; see `load_classifier`."""
    _check_kind(name)
    processor = load_image_processor(name)
    model = load_classifier("image", name, names, options, trains)
    if not trains and options.image_size and (size := PixelFormat.of(processor).size) != (options.image_size,) * 2:
        raise InputError(f"{name} takes images of {size} px, and only training changes that. Leave --image_size out.")
    if trains and options.conventions.sees_whole_images:
        processor = whole_image_processor(processor, options.image_size)
        if options.image_size:
            processor.asked_size = options.image_size
            marks = {mark: value for mark, value in vars(model).items() if mark.startswith("hf_calib")}
            vars(model := at_size(model, options.image_size)).update(marks)
        note_in_timm_config(model, processor)
    if options.freeze_batch_norm:
        # A small batch's statistics would move the features away from those that the head was fitted to.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(_keep_statistics)
    return model, processor


def _check_kind(name: str) -> None:
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    vision = getattr(config, "vision_config", config)
    faults = {
        "has no image classifier in Transformers": type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "reads patches of any layout (NaFlex), and not images of one size": config.model_type == "siglip2",
        "reads other than three channels": getattr(vision, "num_channels", 3) != 3,
    }
    if fault := next((fault for fault, is_there in faults.items() if is_there), None):
        raise InputError(f"{name} {fault}. These work: {_FAMILIES}.")


def note_depth(processor: Processor, tables: Splits) -> None:
    """Cameras and scanners put 10 or 12 bits into files of 16, which would all look black."""

    def depths() -> int:
        batches = (batch for rows in tables.values() for batch in rows.select_columns(["image", "input"]).iter(256))
        return max(depth for batch in batches for depth in map(depth_of, batch["image"], batch["input"]))

    if depth := ranks.from_main(depths):
        processor.bit_depth = depth
        logger.info(f"The 16-bit images use {depth} bits, so {2**depth - 1:,} is taken for white.")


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
        return 7e-4 if options.is_full_recipe else 1e-3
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


def _resizing(side: int, std: float = 0.5) -> Processor:
    return ViTImageProcessorPil(size={"height": side, "width": side}, image_std=[std] * 3)


def small_vit(
    rows: Dataset, names: list[str], options: ImageOptions, width: int | None = None
) -> tuple[PreTrainedModel, Processor]:
    """A new ViT that suits these images, and its processor."""
    side = options.image_size or min(_LARGEST_SMALL_IMAGE, _usual_side(rows))
    patch, width = options.patch_size or max(2, round(side / 8)), _checked_width(width or options.hidden_size)
    side = -(-side // patch) * patch
    sizes = {"image_size": side, "patch_size": patch, "hidden_size": width, "intermediate_size": 2 * width}
    heads = 6 if options.is_full_recipe and width % 6 == 0 else 4
    config = ViTConfig(
        **sizes, num_hidden_layers=options.num_layers, num_attention_heads=heads, **label_settings(names)
    )
    logger.info(
        f"Building a ViT of {options.num_layers} layers and width {width}, for {side} px in patches of {patch}."
    )
    model = AutoModelForImageClassification.from_config(config)
    if options.is_full_recipe and not is_partitioned(model):
        start_mimetic(model.base_model)
    # At the usual deviation of photos, what a patch shows weighs as much as where it lies.
    return model, _resizing(side, std=0.25 if options.is_full_recipe else 0.5)


def vit_settings(rows: int) -> Json:
    """For a new ViT. Fewer images are read more often, and get a smaller model."""
    sizes = {"hidden_size": 192, "num_layers": 6, "per_device_train_batch_size": 128} if rows >= 3000 else {}
    epochs = round(np.clip(200 * (10_000 / rows) ** 0.5, 20, 200))
    # Under AdamW, BatchNorm before the head is what helps, and a higher temperature only slows it.
    return sizes | {"num_train_epochs": epochs, "weight_decay": 0.15, "head_temperature": 1.0}


def process_images(
    rows: Splits, names: list[str], processor: Processor, args: TrainingArguments
) -> dict[str, ProcessedImages]:
    """Each split as a dataset of pixel values and labels."""
    labels, quiet = encoded_labels(rows, names), args.disable_tqdm or args.process_index > 0
    return {name: ProcessedImages(each, labels[name], processor, name == "train", quiet) for name, each in rows.items()}


def image_collator(
    processor: Processor,
    options: ImageOptions,
    args: TrainingArguments | None = None,
    train: ProcessedImages | None = None,
) -> ImageCollator:
    """Only a long run of the whole model is augmented unasked: by a small shift, or for a new ViT by what is safe."""
    is_long = args is None or (args.max_steps <= 0 and args.num_train_epochs >= _LONG_RUN)
    shift = 1 / 16 if is_long and not options.freeze_backbone else 0
    changes = Augmentation(shift if options.crop is None else options.crop / 8, bool(options.flip))
    if options.is_full_recipe and is_long and train is not None and options.crop is not False:
        safe = ranks.from_main(lambda: _harmless_for(train))
        flip = "flip" in safe if options.flip is None else options.flip
        changes = Augmentation(1 / 8, flip, "warp" in safe, "colour" in safe, erase=0.25 * ("warp" in safe))
        logger.info(
            f"Of flip, colour and warp, these random changes seem to keep the images' labels, and are used: "
            f"{', '.join(sorted(safe)) or 'none'}. --flip and --crop false overrule it."
        )
    # A frozen backbone knows an image again by its exact values, which another device may round otherwise.
    return ImageCollator(PixelFormat.of(processor), changes, sends_bytes=not options.freeze_backbone)


def _harmless_for(train: ProcessedImages) -> set[str]:
    chosen = sample_of(train, _MOST_PROBED_IMAGES)
    parts = (train.__getitems__(part.tolist()) for part in np.array_split(chosen, 1 + len(chosen) // 256))
    images = [F.adaptive_avg_pool2d(torch.stack([row["pixel_values"] for row in part]).float(), 32) for part in parts]
    return harmless_changes(torch.cat(images), train.labels[chosen])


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
