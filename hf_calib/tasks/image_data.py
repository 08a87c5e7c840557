"""Find and read the splits of labelled images, and feed them to the trainer."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from datasets import Dataset
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm.auto import tqdm

from hf_calib.errors import InputError
from hf_calib.io.columns import IMAGE_NAMES, Layout, names_for, require_columns
from hf_calib.io.files import as_json_text, as_text, numbered, plain_columns, read_table, without_blank_rows
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.inputs import IMAGE_SUFFIXES, Stored, media_files, stored_cell
from hf_calib.io.opening import read_parquet, require_file, suffix_of
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table
from hf_calib.modeling import ranks
from hf_calib.modeling.ranks import made_once
from hf_calib.tasks.class_data import class_names, without_hidden_labels
from hf_calib.tasks.label_sets import with_any_label_sets
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.splits import SPLIT_NAMES, Splits, check_not_empty, given_files, hub_splits, with_labels
from hf_calib.types import Cells, Processor
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)

_MOST_CACHED_BYTES = 2 << 30
_IMAGES_AT_ONCE = 256
DIGITS_NAME = "scikit-learn's digits (Alpaydin and Kaynak)"


def open_image(stored: Stored | None, name: str, least_side: int | None = None) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. A JPEG is decoded faster, down to `least_side`."""
    try:
        with Image.open(io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"]) as image:  # type: ignore[index]
            if least_side:
                image.draft(None, (least_side, least_side))
            return in_rgb(image, name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The image {name} is missing or broken ({type(error).__name__}). Replace or remove it."
        ) from None


def in_rgb(image: Image.Image, name: str) -> Image.Image:
    image = _in_eight_bits(ImageOps.exif_transpose(image), image.format, name)
    # Converting alone would show whatever colour the transparent pixels have, which as a rule is black.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(image: Image.Image, file_format: str | None, name: str) -> Image.Image:
    """Converting a deeper image would clip it to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray((255 * values).round().astype(np.uint8))
    raise InputError(
        f"The image {name} has 32 bits a pixel, and nothing says which value is white. Save it with 8 or 16."
    )


def labelled_images(images: Sequence[Stored], labels: Sequence[str], names: Sequence[str]) -> datasets.Dataset:
    features = {
        "image": datasets.Image(decode=False),
        "label": datasets.Value("string"),
        "input": datasets.Value("string"),
    }
    return datasets.Dataset.from_dict({"image": images, "label": labels, "input": names}, datasets.Features(features))


def read_images(
    path: Path, layouts: Sequence[Layout], form: FileFormat = UTF_8
) -> tuple[datasets.Dataset, list[str] | None]:
    """A folder with a subfolder for each class, or a table; and the classes in order, if it declares them."""
    found = [each for each in media_files(path, IMAGE_SUFFIXES) if len(each.parts) > 1] if path.is_dir() else []
    if path.is_dir() and not found:
        raise InputError(
            f"{path} has no images in subfolders. Put each class's images in a folder with its name, or give a table "
            "with the columns image and label."
        )
    if path.is_dir():
        stored = [{"bytes": None, "path": str(path / each)} for each in found]
        names = [f"{path.name}/{each.as_posix()}" for each in found]
        return labelled_images(stored, [each.parts[0] for each in found], names), None
    require_file(path)
    if is_table(path) and suffix_of(path) != ".parquet":
        rows = without_blank_rows(
            numbered(read_table(path, layouts, form, keeps_others=True)), path, may_be_blank="label"
        )
        return _named_images(rows, path.parent), None
    return select_images(datasets.Dataset(read_parquet(path)), layouts, path.name)


def _named_images(rows: datasets.Dataset, folder: Path) -> datasets.Dataset:
    if not len(rows):
        return labelled_images([], [], [])
    names = rows["image"][:]
    rows = rows.rename_column("image", "input").add_column("image", [stored_cell(name, folder) for name in names])
    return rows.cast_column("image", datasets.Image(decode=False))


def select_images(
    rows: datasets.Dataset, layouts: Sequence[Layout], where: str
) -> tuple[datasets.Dataset, list[str] | None]:
    chosen = require_columns(where, rows.column_names, layouts, lambda name: rows.data[name])
    selected = rows.select_columns(chosen["image"]).cast_column(chosen["image"], datasets.Image(decode=False))
    selected = selected if chosen["image"] == "image" else selected.rename_column(chosen["image"], "image")
    if label := chosen.get("label"):
        is_list = pa.types.is_nested(rows.data.schema.field(label).type)
        selected = selected.add_column("label", as_json_text(rows, label) if is_list else as_text(rows, label, where))
    for name in (name for name in plain_columns(rows) if name not in chosen.values()):
        selected = selected.add_column(OTHER_COLUMN + name, as_text(rows, name, where))
    names = [f"{where}, row {number}" for number in range(1, len(rows) + 1)]
    return selected.add_column("input", names), getattr(rows.features.get(label), "names", None)


class ProcessedImages(torch.utils.data.Dataset):
    """Images through the processor, decoded once where they fit in memory. Every one is opened at the start.

    Training images are kept as bytes, for `ImageCollator` to augment and normalise a batch at a time.
    """

    def __init__(
        self, rows: datasets.Dataset, labels: np.ndarray, processor: Processor, training: bool, quiet: bool = True
    ) -> None:
        self.rows, self.labels, self.processor, self.training = rows, labels, processor, training
        self._form = PixelFormat.of(processor)
        first = self._process([0])
        fits = first.nbytes * len(rows) <= _MOST_CACHED_BYTES
        self._cache = first.new_empty(len(rows), *first.shape[1:]) if fits else None
        for start in tqdm(range(0, len(rows), _IMAGES_AT_ONCE), "Reading images", disable=quiet, leave=False):
            indices = range(start, min(start + _IMAGES_AT_ONCE, len(rows)))
            if self._cache is None:
                self.opened(indices)
            else:
                self._cache[start : indices.stop] = self._process(indices)

    def opened(self, indices: Sequence[int]) -> list[Image.Image]:
        batch = self.rows[list(indices)]
        return list(map(open_image, batch["image"], batch["input"]))

    def _process(self, indices: Sequence[int]) -> Tensor:
        values = pixel_values(self.processor, self.opened(indices))
        return (255 * self._form.pixels(values)).round().clamp(0, 255).to(torch.uint8) if self.training else values

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: Sequence[int]) -> list[Cells]:
        images = self._process(indices) if self._cache is None else self._cache[list(indices)]
        return [
            {"pixel_values": image, "labels": self.labels[index].tolist()}
            for image, index in zip(images, indices, strict=True)
        ]

    def __getitem__(self, index: int) -> Cells:
        return self.__getitems__([index])[0]


def pixel_values(processor: Processor, images: list[Image.Image]) -> Tensor:
    """The images as one batch for the model."""
    return processor(images, return_tensors="pt")["pixel_values"]


@dataclass
class ImageCollator:
    """Training images get a random crop out of `padding`, which is a share of their side, and a random flip."""

    form: PixelFormat
    crop: bool = True
    flip: bool = True
    padding: float = 1 / 8

    def __call__(self, rows: list[Cells]) -> dict[str, Tensor]:
        images = torch.stack([row["pixel_values"] for row in rows])
        if images.dtype == torch.uint8:
            images = self.form.normalised(self._augmented(images) / 255)
        return {"pixel_values": images, "labels": torch.tensor([row["labels"] for row in rows])}

    def without_augmentation(self) -> "ImageCollator":
        return replace(self, crop=False, flip=False)

    def _augmented(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        if self.crop:
            margin = int(min(height, width) * self.padding)
            padded, corners = (
                F.pad(images, [margin] * 4, mode="reflect"),
                torch.randint(2 * margin + 1, (count, 2)).tolist(),
            )
            images = torch.stack(
                [
                    image[:, top : top + height, left : left + width]
                    for image, (top, left) in zip(padded, corners, strict=True)
                ]
            )
        if self.flip:
            chosen = torch.rand(count) < 0.5
            images[chosen] = images[chosen].flip(-1)
        return images


def _digits() -> Splits:
    logger.info(f"No data was given, so this run uses {DIGITS_NAME}.")
    digits, stored = load_digits(), []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        stored.append({"bytes": buffer.getvalue(), "path": None})
    rows = labelled_images(stored, list(map(str, digits.target)), [f"digit {number}" for number in range(len(stored))])
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [-540, -360])
    return {name: rows.select(part) for name, part in zip(("train", "validation", "test"), parts, strict=True)}


def read_image_splits(options: ImageOptions) -> tuple[Splits, list[str]]:
    """Each split's images, and the classes of all of them. Without any data, the digits."""
    declared = None

    def read() -> Splits:
        nonlocal declared
        labelled, declared = _labelled_splits(options)
        return labelled

    found, label_names = with_any_label_sets(without_hidden_labels(made_once(read)), options)
    if label_names is not None and not options.allows_several_labels:
        raise InputError("This recipe needs one label a row, and the data has several. Use classify-images.")
    if label_names is not None:
        return found, label_names
    check_not_empty(found, options)
    checked = {name: with_labels(rows, name) for name, rows in found.items()}
    found = {name: rows for name, rows in checked.items() if rows is not None}
    return found, class_names(found, ranks.from_main(lambda: declared), options)


def _labelled_splits(options: ImageOptions) -> tuple[Splits, list[str] | None]:
    """Each split's images with their labels, and the classes in order if the first split declares them."""
    found: dict[str, tuple[Dataset, list[str] | None]]
    layouts = options.layouts({"image": names_for(options.image_column, IMAGE_NAMES)})
    if not options.has_data:
        found = {name: (rows, None) for name, rows in _digits().items()}
    elif options.dataset_name and not (folders := _split_folders(Path(options.dataset_name))):
        found = {name: select_images(rows, layouts, name) for name, rows in hub_splits(options).items()}
    else:
        paths = folders if options.dataset_name else given_files(options)
        for name, path in list(paths.items()):
            # A folder of splits, given as if it were one.
            inner = _split_folders(path)
            paths = inner | paths | {name: inner.get(name, path)} if inner.get("train", path) != path else paths
        found = {name: read_images(path, layouts, options) for name, path in paths.items()}
    return {name: numbered(rows) for name, (rows, _) in found.items()}, next(iter(found.values()))[1]


def _split_folders(folder: Path) -> dict[str, Path]:
    """A local image folder's `train`, `validation` and `test` subfolders, or else itself as the training data."""
    if not folder.is_dir() or any(folder.rglob("*.parquet")) or any(folder.rglob("metadata.*")):
        return {}
    found = {
        ours: path
        for ours, names in SPLIT_NAMES.items()
        for path in folder.iterdir()
        if path.is_dir() and path.name.lower() in names
    }
    return found or {"train": folder}
