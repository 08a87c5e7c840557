"""The 19 common corruptions of Hendrycks and Dietterich (2019), at 5 severities."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hf_calib.errors import InputError

FAMILIES = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    "weather": ("snow", "frost", "fog", "brightness", "spatter"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression", "saturate"),
}
CORRUPTIONS = [name for names in FAMILIES.values() for name in names]
SEVERITIES = range(1, 6)
_SMALLEST_SIDE, _LARGEST_SIDE = 32, 256
_SEEDED = ("impulse_noise", "glass_blur")

# The corruption, its severity, the images and their labels.
Corrupted = tuple[str, int, list[Image.Image], np.ndarray]


def library() -> Any:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise InputError(
            f"Corruptions need the `corruptions` extra: pip install imagecorruptions-imaug ({error})."
        ) from None
    return corrupt


def _workable(image: Image.Image) -> np.ndarray:
    """The library refuses small images, and its strengths are made for about 224 pixels."""
    scale = min(max(min(image.size), _SMALLEST_SIDE), _LARGEST_SIDE) / min(image.size)
    return np.array(image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR))


def generated(images: Sequence[Image.Image], labels: np.ndarray) -> Iterator[Corrupted]:
    """Each corruption of the images, alike on every call. It seeds NumPy's global generator, which the library uses."""
    corrupt, arrays = library(), [_workable(image) for image in images]
    for name in CORRUPTIONS:
        for severity in SEVERITIES:
            np.random.seed(severity)
            changed = [
                corrupt(array, corruption_name=name, severity=severity, **{"seed": number} if name in _SEEDED else {})
                for number, array in enumerate(arrays)
            ]
            yield name, severity, [Image.fromarray(array) for array in changed], labels


def official_files(folder: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """CIFAR-10-C or CIFAR-100-C: `labels.npy`, and for each corruption an array with the five severities in turn."""
    try:
        labels = np.load(folder / "labels.npy")
        arrays = {
            name: np.load(folder / f"{name}.npy", mmap_mode="r")
            for name in CORRUPTIONS
            if (folder / f"{name}.npy").exists()
        }
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not an unpacked CIFAR-10-C or CIFAR-100-C: {error}") from None
    if not arrays:
        raise InputError(f"{folder} has no corruption's file, such as fog.npy.")
    for name, images in arrays.items():
        if images.dtype != np.uint8 or images.ndim != 4 or len(images) != len(labels) or len(labels) % len(SEVERITIES):
            raise InputError(
                f"{folder / name}.npy must hold a uint8 image for each of the {len(labels):,} labels, in five "
                "equal runs."
            )
    return arrays, labels.astype(np.int64)


def official(folder: Path, most_rows: int | None) -> Iterator[Corrupted]:
    arrays, labels = official_files(folder)
    run = len(labels) // len(SEVERITIES)
    for name, images in arrays.items():
        for severity in SEVERITIES:
            rows = slice((severity - 1) * run, (severity - 1) * run + min(run, most_rows or run))
            yield name, severity, [Image.fromarray(array) for array in images[rows]], labels[rows]
