"""The data and models of the image recipes."""

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    ResNetConfig,
    ViTConfig,
    ViTImageProcessorPil,
)

from hf_calib.data import images
from hf_calib.data.columns import IMAGE_NAMES, names_for
from hf_calib.data.files import numbered
from hf_calib.errors import InputError
from hf_calib.training import ranks
from hf_calib.training.arguments import option
from hf_calib.vision import corruptions
from hf_calib.vision.diagnostics import Classifier
from hf_calib.vision.pixels import PixelFormat
from hf_calib.workflow import classes, splits
from hf_calib.workflow.models import loading
from hf_calib.workflow.run import Run
from hf_calib.workflow.several_labels import with_any_label_sets
from hf_calib.workflow.sharing import made_once

logger = logging.getLogger(__name__)

DIGITS_NAME = "scikit-learn's digits (Alpaydin and Kaynak)"
_LARGEST_SMALL_IMAGE = 64
_RESNET_WIDTH = 128
_VIT_SIZES = {"patch_size", "hidden_size", "num_layers"}
_LONG_RUN = 10  # Epochs. In fewer, a model does not see an image often enough to learn it by heart.
_SELF_SUPERVISED = ("dino", "clip", "siglip", "ijepa", "aimv2")


@dataclass
class ImageOptions(classes.ClassifierOptions):
    main_flags = ("image_column", *classes.ClassifierOptions.main_flags, "crop", "flip", "corruptions")
    defaults_in_words: ClassVar[dict[str, str]] = {"learning_rate": "by the kind of model"}

    image_column: str | None = option(None, "The column of images in a table; by default image or img.")
    architecture: str | None = option(
        None, "The small new model: resnet, unless one of the ViT's sizes is given.", choices=["resnet", "vit"]
    )
    image_size: int | None = option(None, "A small model's input size; by default from the data, up to 64.")
    patch_size: int | None = option(None, "The small ViT's patch size; by default an eighth of the image.")
    hidden_size: int = option(
        96, "The small ViT's width, a multiple of 4. With --architecture resnet, that of its last block, else 128."
    )
    num_layers: int = option(4, "The small ViT's depth.")
    crop: bool | None = option(
        None, "Crop training images at random, out of an eighth of padding. By default a long run gets half of that."
    )
    flip: bool | None = option(None, "Flip training images at random, which turns a b into a d; off by default.")
    freeze_batch_norm: bool = option(True, "Keep a pretrained model's BatchNorm statistics as they are.")
    corruptions: bool = option(False, "Also measure under the 19 common corruptions.")
    corruptions_dir: str | None = option(None, "Take them from this unpacked CIFAR-10-C or CIFAR-100-C.")
    max_corruption_samples: int | None = option(
        None, "Images for each corruption and severity; 200, or all official ones."
    )
    max_diagnostic_samples: int = option(256, "Images for the margin, the sensitivity and the linearity.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture and self.model_name_or_path:
            raise InputError("--architecture is for a new model, and --model_name_or_path names another. Keep one.")
        if self.corruptions_dir:
            corruptions.official_files(Path(self.corruptions_dir))
        elif self.corruptions:
            corruptions.library()


def _digits() -> splits.Splits:
    logger.info(f"No data was given, so this run uses {DIGITS_NAME}.")
    digits, stored = load_digits(), []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        stored.append({"bytes": buffer.getvalue(), "path": None})
    rows = images.labelled_images(
        stored, list(map(str, digits.target)), [f"digit {number}" for number in range(len(stored))]
    )
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [-540, -360])
    return {name: rows.select(part) for name, part in zip(("train", "validation", "test"), parts, strict=True)}


def read_image_splits(options: ImageOptions) -> tuple[splits.Splits, list[str]]:
    """Each split's images, and the classes of all of them."""
    declared = None

    def read() -> splits.Splits:
        nonlocal declared
        labelled, declared = _labelled_splits(options)
        return labelled

    found, label_names = with_any_label_sets(made_once(read), options)
    if label_names is not None:
        return found, label_names
    splits.check_not_empty(found, options)
    checked = {name: splits.with_labels(rows, name) for name, rows in found.items()}
    found = {name: rows for name, rows in checked.items() if rows is not None}
    return found, classes.class_names(found, ranks.from_main(lambda: declared), options)


def _labelled_splits(options: ImageOptions) -> tuple[splits.Splits, list[str] | None]:
    """And the classes in order, if the first split declares them."""
    found: dict[str, tuple[Dataset, list[str] | None]]
    layouts = options.layouts({"image": names_for(options.image_column, IMAGE_NAMES)})
    if not options.has_data:
        found = {name: (rows, None) for name, rows in _digits().items()}
    elif options.dataset_name and not (folders := _split_folders(Path(options.dataset_name))):
        found = {name: images.select_images(rows, layouts, name) for name, rows in splits.hub_splits(options).items()}
    else:
        paths = folders if options.dataset_name else splits.given_files(options)
        for name, path in list(paths.items()):
            # A folder of splits, given as if it were one.
            inner = _split_folders(path)
            paths = inner | paths | {name: inner.get(name, path)} if inner.get("train", path) != path else paths
        found = {name: images.read_images(path, layouts, options) for name, path in paths.items()}
    return {name: numbered(rows) for name, (rows, _) in found.items()}, next(iter(found.values()))[1]


def _split_folders(folder: Path) -> dict[str, Path]:
    """A local image folder's `train`, `validation` and `test` subfolders, or else itself as the training data."""
    if not folder.is_dir() or any(folder.rglob("*.parquet")) or any(folder.rglob("metadata.*")):
        return {}
    found = {
        ours: path
        for ours, names in splits.SPLIT_NAMES.items()
        for path in folder.iterdir()
        if path.is_dir() and path.name.lower() in names
    }
    return found or {"train": folder}


def pretrained(name: str, names: list[str], options: ImageOptions, trains: bool) -> tuple[Any, Any, list[str]]:
    with loading(name):
        processor = AutoImageProcessor.from_pretrained(name)
    model, names = classes.pretrained_classifier(AutoModelForImageClassification, name, names, options, trains)
    if options.freeze_batch_norm and not options.resumes_older_run:
        # A small batch's statistics would move the features away from those that the head was fitted to.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(_keep_statistics)
    return model, processor, names


def _keep_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.eval()


def usual_rate(model: Any, is_pretrained: bool) -> float:
    """Convolutional networks take the highest rate, and Transformers that learned without class labels the lowest."""
    if not any("attention" in type(layer).__name__.lower() for layer in model.modules()):
        return 1e-4 if is_pretrained else 3e-3
    if not is_pretrained:
        return 1e-3
    return 5e-6 if any(name in model.config.model_type for name in _SELF_SUPERVISED) else 2e-5


def small_model(rows: Dataset, names: list[str], options: ImageOptions) -> tuple[Any, Any]:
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
        **classes.label_settings(names),
    )
    logger.info(f"Building a ResNet of 3 blocks and width {width}, for {side} px.")
    return AutoModelForImageClassification.from_config(config), _resizing(side)


def _checked_width(width: int) -> int:
    if width % 4:
        raise InputError(f"--hidden_size is {width}, but must be a multiple of 4.")
    return width


def _usual_side(rows: Dataset) -> int:
    sample = rows.select(range(0, len(rows), max(1, len(rows) // 32)))
    return int(np.median([max(images.open_image(row["image"], row["input"]).size) for row in sample]))


def _resizing(side: int) -> Any:
    return ViTImageProcessorPil(size={"height": side, "width": side})


def small_vit(rows: Dataset, names: list[str], options: ImageOptions, width: int | None = None) -> tuple[Any, Any]:
    side = options.image_size or min(_LARGEST_SMALL_IMAGE, _usual_side(rows))
    patch, width = options.patch_size or max(2, round(side / 8)), _checked_width(width or options.hidden_size)
    side = -(-side // patch) * patch
    sizes = {"image_size": side, "patch_size": patch, "hidden_size": width, "intermediate_size": 2 * width}
    config = ViTConfig(
        **sizes, num_hidden_layers=options.num_layers, num_attention_heads=4, **classes.label_settings(names)
    )
    logger.info(
        f"Building a ViT of {options.num_layers} layers and width {width}, for {side} px in patches of {patch}."
    )
    return AutoModelForImageClassification.from_config(config), _resizing(side)


def processed_splits(
    run: Run, rows: splits.Splits, names: list[str], processor: Any
) -> dict[str, images.ProcessedImages]:
    labels, quiet = classes.encoded_labels(rows, names), run.args.disable_tqdm or run.args.process_index > 0
    return {
        name: images.ProcessedImages(each, labels[name], processor, name == "train", quiet)
        for name, each in rows.items()
    }


def collator(processor: Any, options: ImageOptions, args: Any = None) -> images.ImageCollator:
    """Unless asked, images are never flipped, and are shifted a little only in a long run of the whole model."""
    form = PixelFormat.of(processor)
    if options.resumes_older_run:
        return images.ImageCollator(
            form, options.crop is not False, options.has_data if options.flip is None else options.flip
        )
    if options.crop is not None:
        return images.ImageCollator(form, options.crop, bool(options.flip))
    is_long = args is None or (args.max_steps <= 0 and args.num_train_epochs >= _LONG_RUN)
    return images.ImageCollator(form, is_long and not options.freeze_backbone, bool(options.flip), padding=1 / 16)


def classifier(model: Any) -> Classifier:
    parameter = next(model.eval().parameters())
    return lambda pixels: model(pixel_values=pixels.to(parameter.device, parameter.dtype)).logits.float()


def sample_of(rows: images.ProcessedImages, most: int) -> np.ndarray:
    """Shuffled, since data is often sorted by class."""
    return np.random.default_rng(0).permutation(len(rows))[:most]


def batches(rows: images.ProcessedImages, most: int, args: Any) -> Iterator[tuple[Tensor, Tensor]]:
    chosen = sample_of(rows, most)
    for part in np.array_split(chosen, max(1, len(chosen) // max(2, args.per_device_eval_batch_size))):
        pixels = torch.stack([row["pixel_values"] for row in rows.__getitems__(part.tolist())])
        yield pixels.to(args.device), torch.from_numpy(rows.labels[part]).to(args.device)
