"""End training with the mean of the last checkpoints' weights."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.errors import InputError
from hf_calib.io.checkpoints import STATE_NAME, step_of

logger = logging.getLogger(__name__)


def check_enough_checkpoints(args: Any, epochs: int, max_steps: int) -> None:
    wanted = args.average_checkpoints
    if not wanted:
        return
    between = math.ceil(args.save_steps * max_steps) if args.save_steps < 1 else args.save_steps
    written = {"epoch": epochs, "steps": math.ceil(max_steps / between)}.get(args.save_strategy.value, 0)
    if written < wanted:
        raise InputError(
            f"average_checkpoints is {wanted}, and this run of {max_steps:,} steps saves {written}. Save more often, "
            "with save_strategy 'steps' and a lower save_steps."
        )
    if args.save_total_limit and args.save_total_limit < wanted:
        raise InputError(
            f"average_checkpoints is {wanted}, and save_total_limit keeps only {args.save_total_limit}. Raise that."
        )


@torch.no_grad()
def average(
    model: nn.Module, checkpoints: list[Path], last_step: int, count: int, load: Callable[[Path], None]
) -> None:
    """Of the `count` checkpoints up to `last_step`, which is the best one's where that is kept."""
    whole = [path for path in checkpoints if step_of(path) <= last_step and (path / STATE_NAME).exists()]
    chosen = sorted(whole, key=step_of)[-count:]
    sums: dict[str, Tensor] = {}
    for checkpoint in chosen:
        load(checkpoint)
        for name, values in _learned(model).items():
            sums[name] = values.to("cpu", torch.float32, copy=True) + sums.get(name, 0)
    for name, values in _learned(model).items() if chosen else ():
        values.copy_(sums[name] / len(chosen))
    names = ", ".join(checkpoint.name for checkpoint in chosen)
    if len(chosen) < count:
        logger.warning(f"Only {len(chosen)} checkpoints reach up to step {last_step}, so the mean is of: {names}.")
    else:
        logger.info(f"The weights are the mean of {names}.")


def _learned(model: nn.Module) -> dict[str, Tensor]:
    statistics = {name: values for name, values in model.named_buffers() if name.endswith(("_mean", "_var"))}
    return {name: values for name, values in model.named_parameters() if values.requires_grad} | statistics
