"""Fit a pretrained image model, and its processor, to the whole image at a given size."""

import copy
import math

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ViTImageProcessorPil

from hf_calib.errors import InputError
from hf_calib.modeling.trials import observing
from hf_calib.types import Processor
from hf_calib.vision.pixels import PixelFormat

_USUAL_SIDE = 224


def whole_image_processor(processor: Processor, side: int | None) -> Processor:
    """A stock one that resizes and never crops, and otherwise gives the same values."""
    form = PixelFormat.of(processor)
    height, width = (side, side) if side else form.size or (_USUAL_SIDE, _USUAL_SIDE)
    size = {"height": height, "width": width}
    resample = getattr(processor, "resample", None) or Image.Resampling.BICUBIC
    mean, std = ([round(value, 6) for value in values] for values in (form.mean, form.std))
    plain = ViTImageProcessorPil(size=size, resample=resample, image_mean=mean, image_std=std)
    red = Image.new("RGB", (width, height), "red")
    own, ours = (each(red, return_tensors="pt")["pixel_values"].mean((2, 3)) for each in (processor, plain))
    if torch.allclose(own, ours, atol=0.01):
        return plain
    # It orders the channels otherwise, as MobileViT's does.
    return type(processor).from_dict(processor.to_dict() | {"size": size, "do_center_crop": False})


def note_in_timm_config(model: PreTrainedModel, processor: Processor) -> None:
    """Stock Transformers takes a timm model's preprocessing from its config, so that must say the same."""
    if model.config.model_type == "timm_wrapper":
        size = [3, processor.size["height"], processor.size["width"]]
        whole_image = {"input_size": size, "crop_pct": 1.0, "crop_mode": "squash"}
        model.config.pretrained_cfg |= whole_image | {
            "interpolation": Image.Resampling(processor.resample).name.lower()
        }


def takes_size(model: PreTrainedModel, side: int) -> bool:
    try:
        with observing(model):
            model(pixel_values=torch.zeros(1, 3, side, side, dtype=model.dtype, device=model.device))
    except (ValueError, RuntimeError, AssertionError):
        return False
    return True


def at_size(model: PreTrainedModel, side: int) -> PreTrainedModel:
    """The model itself if it takes any size, and otherwise one with interpolated positions."""
    config = copy.deepcopy(model.config)
    vision = getattr(config, "vision_config", config)
    if isinstance(patch := getattr(vision, "patch_size", None), int) and side % patch:
        raise InputError(f"--image_size is {side}, and must be a multiple of the model's patches of {patch} px.")
    if takes_size(model, side):
        return model
    if config.model_type == "timm_wrapper":
        config.model_args = (config.model_args or {}) | {"img_size": side}
    else:
        vision.image_size = side
    try:
        resized = type(model)._from_config(config).to(model.dtype).train(model.training)
        shapes = {name: values.shape for name, values in resized.state_dict().items()}
        resized.load_state_dict({name: _on_grid(name, own, shapes[name]) for name, own in model.state_dict().items()})
    except (TypeError, ValueError, RuntimeError):
        resized = model
    if not takes_size(resized, side):
        raise InputError(f"This {type(model).__name__} cannot be fitted to {side} px. Leave --image_size out.")
    return resized


def _on_grid(name: str, table: Tensor, shape: torch.Size) -> Tensor:
    """A row for each place of a square. Those of other tokens come first, or last among BEiT's relative positions."""
    if table.shape == shape:
        return table
    rows = table.flatten(0, -2)
    old, new = math.isqrt(len(rows)), math.isqrt(shape[-2])
    others_follow = "relative" in name
    grid, others = rows.split(old**2) if others_follow else rows.tensor_split([len(rows) - old**2])[::-1]
    square = grid.T.reshape(1, -1, old, old).float()
    grid = F.interpolate(square, (new, new), mode="bicubic").flatten(2)[0].T.to(table.dtype)
    return torch.cat([grid, others] if others_follow else [others, grid]).reshape(shape)
