"""Weights that are trained need float32. In half precision, most updates are too small to change them."""

import logging
from typing import Any

import torch

from hf_calib.data.models import is_sharded

logger = logging.getLogger(__name__)

_HALF = (torch.bfloat16, torch.float16)


def keep_master_weights(model: Any, args: Any) -> bool:
    """Raise them in place, and say whether any were. Under autocast, frozen weights can stay as they are.

    DeepSpeed keeps a float32 copy of its own, and a sharded weight cannot be changed here.
    """
    trained = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in _HALF]
    if not trained or args.deepspeed or getattr(args, "deepspeed_plugin", None) or is_sharded(model):
        return False
    has_autocast = args.bf16 or args.fp16
    for tensor in trained if has_autocast else (*model.parameters(), *model.buffers()):
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()
    advice = "" if has_autocast or args.device.type == "cpu" else " To compute in bfloat16 all the same, set bf16."
    logger.info(f"The weights are trained in float32, since half precision would round most updates away.{advice}")
    return True
