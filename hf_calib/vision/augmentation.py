"""Random changes to training images. They are drawn on the host, and made on whatever device the images are on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_calib.vision.pixels import PixelFormat

_MOST_ZOOM, _MOST_STRETCH, _MOST_TURN = 1.3, 1.15, math.radians(15)
_MOST_COLOUR_CHANGE, _ERASED_SIDES = 0.4, (0.2, 0.6)
_PREFIX = "to_finish_"


@dataclass(frozen=True)
class Augmentation:
    """Nothing is changed by default.

    Attributes:
        shift: The most that an image moves, as a share of its side. Its mirror image fills the gap.
        warp: Zoom, stretch and turn it a little.
        colour: Change its brightness, contrast and saturation, but never its hue.
        erase: The share of the images in which a box is painted grey.
    """

    shift: float = 0.0
    flip: bool = False
    warp: bool = False
    colour: bool = False
    erase: float = 0.0

    def draw(self, count: int, height: int, width: int) -> dict[str, Tensor]:
        """The arguments of `augmented` for one batch."""
        drawn = {}
        if self.shift or self.flip or self.warp:
            drawn["affine"] = self._affine(count, height, width)
        if self.colour:
            drawn["colour"] = 1 + _MOST_COLOUR_CHANGE * _around_zero(count, 3)
        if self.erase:
            sides = torch.empty(count, 2).uniform_(*_ERASED_SIDES) * (torch.rand(count, 1) < self.erase)
            corners = torch.rand(count, 2) * (1 - sides)
            drawn["box"] = torch.stack([corners, corners + sides], dim=2)
        return drawn

    def _affine(self, count: int, height: int, width: int) -> Tensor:
        """As `affine_grid` takes it. Without a warp, pixels move by whole steps and stay sharp."""
        affine = torch.eye(2, 3).repeat(count, 1, 1)
        if self.shift:
            margin = int(min(height, width) * self.shift)
            pixels = torch.randint(2 * margin + 1, (count, 2)).flip(1) - margin
            affine[:, :, 2] = 2 * pixels / torch.tensor([width - 1, height - 1]).clamp_min(1)
        if self.warp:
            zoom, stretch, turn = _around_zero(3, count)
            scales = _MOST_ZOOM ** zoom[:, None] * _MOST_STRETCH ** torch.stack([stretch, -stretch], dim=1)
            cos, sin = (_MOST_TURN * turn).cos(), (_MOST_TURN * turn).sin()
            rotation = torch.stack([cos, -sin * height / width, sin * width / height, cos], dim=1)
            affine[:, :, :2] = rotation.view(count, 2, 2) * scales[:, None]
        if self.flip:
            affine[torch.rand(count) < 0.5, :, 0] *= -1
        return affine


def _around_zero(*shape: int) -> Tensor:
    return 2 * torch.rand(shape) - 1


def augmented(
    pixels: Tensor, affine: Tensor | None = None, colour: Tensor | None = None, box: Tensor | None = None
) -> Tensor:
    """`pixels` are `[rows, channels, height, width]` in [0, 1]. It draws and reads nothing, so it can be replayed."""
    if affine is not None:
        grid = F.affine_grid(affine, [*pixels.shape], align_corners=True)
        pixels = F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=True)
    if colour is not None:
        brightness, contrast, saturation = colour.T[..., None, None, None]
        pixels = torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation)
        pixels = (brightness * torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)).clamp(0, 1)
    if box is not None:
        places = (torch.linspace(0, 1, side, device=pixels.device) for side in pixels.shape[2:])
        rows, columns = ((own > box[:, axis, :1]) & (own < box[:, axis, 1:]) for axis, own in enumerate(places))
        pixels = pixels.masked_fill(rows[:, None, :, None] & columns[:, None, None], 0.5)
    return pixels


def unfinished(images: Tensor, form: PixelFormat, augmentation: Augmentation) -> dict[str, Tensor]:
    """What `finished` needs beside a batch of bytes. Each part has a row for each image."""
    count, _, height, width = images.shape
    scale = {"mean": torch.tensor(form.mean).repeat(count, 1), "std": torch.tensor(form.std).repeat(count, 1)}
    return {_PREFIX + name: values for name, values in (scale | augmentation.draw(count, height, width)).items()}


def finished(batch: Any) -> Any:
    """With its bytes augmented and normalised, wherever they lie. Any other batch stays as it is."""
    if not isinstance(batch, Mapping) or _PREFIX + "mean" not in batch:
        return batch
    parts = {name.removeprefix(_PREFIX): values for name, values in batch.items() if name.startswith(_PREFIX)}
    mean, std = (parts.pop(name).float()[..., None, None] for name in ("mean", "std"))
    pixels = augmented(batch["pixel_values"].float().div_(255), **{name: each.float() for name, each in parts.items()})
    others = {name: values for name, values in batch.items() if not name.startswith(_PREFIX)}
    return others | {"pixel_values": pixels.sub_(mean).div_(std)}
