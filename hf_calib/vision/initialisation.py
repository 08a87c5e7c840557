"""A start for a new stock ViT that knows where its patches lie, and whose attention looks nearby.

It follows mimetic initialisation (Trockman and Kolter, 2023).
"""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def start_mimetic(vit: Any) -> None:
    """`vit` is a `ViTModel`."""
    config, embeddings = vit.config, vit.embeddings
    width, heads = config.hidden_size, config.num_attention_heads
    side = torch.arange(config.image_size // config.patch_size, dtype=torch.float32)
    frequencies = 100 ** -(torch.arange(width // 4) / (width // 4))
    angles = (torch.cartesian_prod(side, side)[:, :, None] * frequencies).flatten(1)
    embeddings.position_embeddings[0, 1:] = torch.cat([angles.sin(), angles.cos()], dim=1)
    embeddings.patch_embeddings.projection.reset_parameters()  # The stock start is too small beside the positions.
    for attention in (module for module in vit.modules() if hasattr(module, "q_proj")):
        queries, keys = zip(*(_factors(width, 0.7, 0.7, width // heads) for _ in range(heads)), strict=True)
        output, value = _factors(width, 0.4, -0.4, width)
        attention.q_proj.weight.copy_(torch.cat(queries))
        attention.k_proj.weight.copy_(torch.cat(keys))
        attention.v_proj.weight.copy_(value)
        attention.o_proj.weight.copy_(output.T)


def _factors(width: int, noise: float, identity: float, rank: int) -> tuple[Tensor, Tensor]:
    """Two matrices of `[rank, width]` whose product is near a multiple of the identity, plus noise."""
    left, sizes, right = torch.linalg.svd(noise * torch.randn(width, width) / width**0.5 + identity * torch.eye(width))
    roots = sizes[:rank, None].sqrt()
    return roots * left[:, :rank].T, roots * right[:rank]
