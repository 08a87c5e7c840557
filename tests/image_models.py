"""Tiny image models with random weights, laid out like the public checkpoints, and made-up pictures."""

import numpy as np
import torch
import transformers as t
from PIL import Image

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
VIT = LAYERS | {"image_size": 32, "patch_size": 8}
TEXT = LAYERS | {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2}
SIDE, LARGER = {"height": 32, "width": 32}, {"height": 36, "width": 36}
SWIN = {"image_size": 32, "patch_size": 4, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4}
DECODER = {f"decoder_{name}": size for name, size in LAYERS.items()}

FAMILIES = {
    "vit": lambda: (t.ViTForImageClassification(t.ViTConfig(**VIT)), t.ViTImageProcessorPil(size=SIDE)),
    "deit": lambda: (
        t.DeiTForImageClassificationWithTeacher(t.DeiTConfig(**VIT)),
        t.DeiTImageProcessorPil(size=LARGER, crop_size=SIDE),
    ),
    "dinov2": lambda: (
        t.Dinov2Model(t.Dinov2Config(**VIT)),
        t.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=SIDE),
    ),
    "clip": lambda: (
        t.CLIPModel(t.CLIPConfig(vision_config=VIT, text_config=TEXT)),
        t.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SIDE),
    ),
    "siglip": lambda: (
        t.SiglipModel(t.SiglipConfig(vision_config=VIT, text_config=TEXT)),
        t.SiglipImageProcessorPil(size=SIDE),
    ),
    "swin": lambda: (t.SwinForImageClassification(t.SwinConfig(**SWIN)), t.ViTImageProcessorPil(size=SIDE)),
    "beit": lambda: (
        t.BeitForImageClassification(t.BeitConfig(**VIT, use_relative_position_bias=True, drop_path_rate=0.0)),
        t.BeitImageProcessorPil(size=SIDE, do_center_crop=False),
    ),
    "convnext": lambda: (
        t.ConvNextForImageClassification(t.ConvNextConfig(hidden_sizes=[16, 32], depths=[1, 1], num_stages=2)),
        t.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
    ),
}
UNSUPPORTED = {
    "NaFlex": lambda: (
        t.Siglip2Model(t.Siglip2Config(vision_config=LAYERS | {"patch_size": 8, "num_patches": 16}, text_config=TEXT)),
        t.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16),
    ),
    "three channels": lambda: (
        t.ViTForImageClassification(t.ViTConfig(**VIT, num_channels=1)),
        t.ViTImageProcessorPil(size=SIDE, image_mean=[0.5], image_std=[0.5]),
    ),
    "no image classifier": lambda: (
        t.ViTMAEForPreTraining(t.ViTMAEConfig(**VIT, **DECODER)),
        t.ViTImageProcessorPil(size=SIDE),
    ),
}


def saved(family, folder):
    torch.manual_seed(0)
    for part in (FAMILIES | UNSUPPORTED)[family]():
        part.save_pretrained(folder / "base")
    return folder / "base"


def wide_picture(label, number):
    """Its class shows only at its left edge, which a centre crop cuts off."""
    generator = np.random.default_rng([number, *COLOURS[label]])
    pixels = generator.integers(100, 156, (36, 96, 3))
    pixels[:, :24] = generator.normal(COLOURS[label], 40, (36, 24, 3)).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8))


def write_pictures(folder, numbers, suffixes=("png",)):
    for label in COLOURS:
        (folder / label).mkdir(parents=True)
        for number in numbers:
            wide_picture(label, number).save(folder / label / f"{number}.{suffixes[number % len(suffixes)]}")
    return folder
