"""Open a user's image as a person sees it: upright, in RGB, on white, and in the range that its values use."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hf_calib.errors import InputError
from hf_calib.io.limits import MOST_PIXELS
from hf_calib.types import Cell, Cells

# Pillow recognises these, and needs another program to draw them.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
FULL_DEPTH = 16


@cache
def image_suffixes() -> tuple[str, ...]:
    formats = Image.registered_extensions().items()
    known = (suffix for suffix, name in formats if name in Image.OPEN and name not in _NOT_DECODED)
    return tuple(dict.fromkeys([".jpg", ".png", ".webp", ".tif", *known]))


@contextmanager
def _opened(stored: Cells | None, name: str) -> Iterator[Image.Image]:
    too_large = f"The image {name} has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down."
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Its limit is below ours.
    try:
        with Image.open(io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"]) as image:  # type: ignore[index]
            if image.width * image.height > MOST_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Exception as error:
        raise InputError(
            f"The image {name} is missing or broken ({type(error).__name__}). Replace or remove it."
        ) from None


def open_image(
    stored: Cells | None, name: str, depth: int | None = FULL_DEPTH, least_side: int | None = None
) -> Image.Image:
    """`stored` has its `bytes` or its `path`. A JPEG is decoded faster, down to `least_side`."""
    with _opened(stored, name) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image, name, depth)


def in_rgb(image: Image.Image, name: str, depth: int | None = FULL_DEPTH) -> Image.Image:
    """`depth` is how many of a 16-bit image's bits are in use. With None, its own brightest value decides."""
    upright = ImageOps.exif_transpose(image)
    upright.format = image.format
    return _in_rgb(upright, name, depth)


def _in_rgb(image: Image.Image, name: str, depth: int | None) -> Image.Image:
    image = _in_eight_bits(image, name, depth)
    # Converting alone would show whatever colour the transparent pixels have, which as a rule is black.
    if image.has_transparency_data:
        white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        white.paste(image, mask=image)
        return white
    return image.convert("RGB")


def _has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def depth_of(stored: Cells | None, name: str) -> int:
    """The bits that a 16-bit image's brightest value needs. 0 for any other image, which is not decoded."""
    with _opened(stored, name) as image:
        return _bits_in(np.asarray(image)) if _has_16_bits(image) else 0


def _bits_in(values: np.ndarray) -> int:
    return max(8, int(values.max()).bit_length())


def _in_eight_bits(image: Image.Image, name: str, depth: int | None) -> Image.Image:
    """Converting a deeper image would clip it to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if _has_16_bits(image):
        if (used := _bits_in(values)) > (depth or used):
            raise InputError(
                f"The image {name} has values of {used} bits, and the model learned from {depth}. Save it as the "
                "training images were saved."
            )
        return Image.fromarray((values >> ((depth or used) - 8)).astype(np.uint8))
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray((255 * values).round().astype(np.uint8))
    raise InputError(
        f"The image {name} has 32 bits a pixel, and nothing says which value is white. Save it with 8 or 16."
    )


def as_images(given: Any) -> Any:
    """With an image in place of each array or tensor: of one alone, of a batch, or among a list's rows and cells."""
    if isinstance(given, list | tuple):
        return [as_images(each) for each in given]
    if isinstance(given, dict):
        return {name: as_images(cell) if _is_pixels(cell) else cell for name, cell in given.items()}
    if not _is_pixels(given):
        return given
    values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4) and values.shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim > 3 or (values.ndim == 3 and values.shape[2] not in (1, 3, 4)):
        return [as_images(each) for each in values]
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype == np.uint16 and values.ndim == 2:
        return Image.fromarray(values)
    white = 255 if values.dtype.kind in "iu" else 1
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"An image's values run from {values.min():g} to {values.max():g}. Give whole numbers up to 255, or "
            "floats up to 1, before any normalising."
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _is_pixels(cell: Cell) -> bool:
    return getattr(cell, "ndim", 0) >= 2 and not hasattr(cell, "columns")
