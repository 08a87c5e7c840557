"""Images on their way to the model. Training images travel as bytes, and are finished on the model's device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import datasets
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import ViTImageProcessorPil

from hf_calib.io.images import FULL_DEPTH, open_image
from hf_calib.types import Cells, Processor
from hf_calib.vision.augmentation import Augmentation, finished, unfinished
from hf_calib.vision.pixels import PixelFormat

_MOST_CACHED_BYTES = 512 << 20
_IMAGES_AT_ONCE, _FEWEST_PIXELS_FOR_THREADS = 128, 128 * 128


def depth_for(processor: Processor) -> int:
    """How many bits of a 16-bit image were in use in training. It is saved with the processor."""
    return getattr(processor, "bit_depth", FULL_DEPTH)


def pixel_values(processor: Processor, images: list[Image.Image]) -> Tensor:
    """The images as one batch for the model."""
    return processor(images, return_tensors="pt")["pixel_values"]


class ProcessedImages(torch.utils.data.Dataset):
    """Every image is opened at the start. They are kept if they fit in memory, and otherwise read for each batch.

    Training rows hold bytes, for `ImageCollator`. Others hold what the model takes.
    """

    def __init__(
        self, rows: datasets.Dataset, labels: np.ndarray, processor: Processor, training: bool, quiet: bool = True
    ) -> None:
        self.rows, self.labels, self.processor, self.training = rows, labels, processor, training
        self._form = PixelFormat.of(processor)
        self._only_resizes = type(processor) is ViTImageProcessorPil and self._form.size is not None
        self._only_resizes &= not getattr(processor, "do_center_crop", False)
        self._cache: Tensor | None = None
        first = self._read([0])
        cache = first.new_empty(len(rows), *first.shape[1:]) if first.nbytes * len(rows) <= _MOST_CACHED_BYTES else None
        for start in tqdm(range(0, len(rows), _IMAGES_AT_ONCE), "Reading images", disable=quiet, leave=False):
            images = self._read(range(start, min(start + _IMAGES_AT_ONCE, len(rows))))
            if cache is not None:
                cache[start : start + len(images)] = images
        self._cache = cache

    def opened(self, indices: Sequence[int]) -> list[Image.Image]:
        batch = self.rows[list(indices)]
        return list(map(partial(open_image, depth=depth_for(self.processor)), batch["image"], batch["input"]))

    def _read(self, indices: Sequence[int]) -> Tensor:
        batch = self.rows[list(indices)]
        # Pillow lets other threads run while it decodes and resizes. A loader's worker has only one.
        if torch.get_num_threads() == 1 or np.prod(self._form.size or 0) < _FEWEST_PIXELS_FOR_THREADS:
            return torch.stack([*map(self._read_one, batch["image"], batch["input"])])
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
            return torch.stack([*threads.map(self._read_one, batch["image"], batch["input"])])

    def _read_one(self, stored: Cells, name: str) -> Tensor:
        image = open_image(stored, name, depth_for(self.processor))
        if self._only_resizes and self._form.size:
            resized = image.resize(self._form.size[::-1], self.processor.resample)
            return torch.from_numpy(np.array(resized).transpose(2, 0, 1).copy())
        values = pixel_values(self.processor, [image])[0]
        return (255 * self._form.pixels(values)).round().clamp(0, 255).to(torch.uint8) if self.training else values

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: Sequence[int]) -> list[Cells]:
        images = self._read(indices) if self._cache is None else self._cache[list(indices)]
        if not self.training and images.dtype == torch.uint8:
            images = self._form.normalised(images / 255)
        return [
            {"pixel_values": image, "labels": self.labels[index].tolist()}
            for image, index in zip(images, indices, strict=True)
        ]

    def __getitem__(self, index: int) -> Cells:
        return self.__getitems__([index])[0]


@dataclass(frozen=True)
class ImageCollator:
    """With `sends_bytes`, a training batch holds bytes and what is to be done to them, which the trainer does."""

    form: PixelFormat
    augmentation: Augmentation = field(default_factory=Augmentation)
    sends_bytes: bool = True

    def __call__(self, rows: list[Cells]) -> dict[str, Tensor]:
        images = torch.stack([row["pixel_values"] for row in rows])
        batch = {"pixel_values": images, "labels": torch.tensor([row["labels"] for row in rows])}
        if images.dtype != torch.uint8:
            return batch
        batch |= unfinished(images, self.form, self.augmentation)
        return batch if self.sends_bytes else finished(batch)

    def without_augmentation(self) -> "ImageCollator":
        return replace(self, augmentation=Augmentation(), sends_bytes=False)
