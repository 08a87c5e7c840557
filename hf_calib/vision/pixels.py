"""Batches of images on the device: their scale, mixup, and the perturbation of MaCS."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hf_calib.types import Processor

_UNUSUAL_SIDE = 37


@dataclass(frozen=True)
class PixelFormat:
    """What a model expects: `(pixels − mean) / std` for pixels in [0, 1], at `size` if it has a fixed one."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    size: tuple[int, int] | None = None

    @classmethod
    def of(cls, processor: Processor) -> "PixelFormat":
        """Measured on a black and a white image, since processors combine their settings each in its own way."""
        processor = getattr(processor, "image_processor", processor)
        if not (hasattr(processor, "rescale_factor") or hasattr(processor, "data_config")):  # The second is timm's.
            return cls()
        sheets = [Image.new("RGB", (_UNUSUAL_SIDE, _UNUSUAL_SIDE), colour) for colour in ("black", "white")]
        values = processor(sheets, return_tensors="pt")["pixel_values"].double()
        height, width = values.shape[-2:]
        black, white = values[..., height // 2, width // 2]
        size = None if height == width == _UNUSUAL_SIDE else (height, width)
        return cls(tuple((black / (black - white)).tolist()), tuple((1 / (white - black)).tolist()), size)

    def _per_channel(self, values: tuple[float, ...], like: Tensor) -> Tensor:
        """Filled in on the device, since a CUDA graph can copy nothing from the host."""
        return torch.stack([like.new_full((1, 1), value) for value in values])

    def in_model_units(self, change: Tensor) -> Tensor:
        return change / self._per_channel(self.std, change)

    def normalised(self, pixels: Tensor) -> Tensor:
        return self.in_model_units(pixels - self._per_channel(self.mean, pixels))

    def pixels(self, values: Tensor) -> Tensor:
        return values * self._per_channel(self.std, values) + self._per_channel(self.mean, values)

    def converted(self, values: Tensor, other: "PixelFormat") -> Tensor:
        """The same images as `other` expects them."""
        if (self.mean, self.std) != (other.mean, other.std):
            values = other.normalised(self.pixels(values))
        if other.size is None or other.size == values.shape[-2:]:
            return values
        return F.interpolate(values, other.size, mode="bilinear", antialias=True)


def mixup_draw(rows: int, alpha: float, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Each row's partner in the batch, and its own share λ ~ Beta(α, α)."""
    return torch.from_numpy(generator.permutation(rows)), torch.from_numpy(generator.beta(alpha, alpha, rows)).float()


def mixed(values: Tensor, partners: Tensor, shares: Tensor) -> Tensor:
    shares = shares.to(values.device, values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    return torch.lerp(values[partners.to(values.device)], values, shares)


def perturbed(values: Tensor, form: PixelFormat, noise: Tensor, blur: float) -> Tensor:
    """Gaussian blur with a deviation of `blur` pixels, then `noise`, in shares of the full pixel range."""
    if blur:
        radius = min(math.ceil(3 * blur), min(values.shape[-2:]) - 1)
        kernel = (
            (-0.5 * (torch.arange(-radius, radius + 1, device=values.device) / blur) ** 2).softmax(0).to(values.dtype)
        )
        channels, values = values.shape[1], F.pad(values, [radius] * 4, mode="reflect")
        for shape in ((-1, 1), (1, -1)):
            values = F.conv2d(values, kernel.reshape(shape).expand(channels, 1, -1, -1), groups=channels)
    return values + form.in_model_units(noise)
