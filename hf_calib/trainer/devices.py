"""What suits the device: a recipe's defaults on a GPU, and what to do when its memory runs out."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from hf_calib.errors import TrainingError

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KEPT_ON_RESUMING = ("bf16", "max_tokens_per_batch")
_MOST_WORKERS = 4
_GIB_FOR_THE_USUAL_BATCH, _MOST_GROWTH, _FEWEST_STEPS = 8, 8, 1000


def _has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _memory_in_gib() -> float:
    return torch.cuda.get_device_properties().total_memory / (1 << 30)


def uses_gpu(given: Mapping[str, Any]) -> bool:
    return not given.get("use_cpu") and torch.cuda.is_available()


def device_defaults(given: Mapping[str, Any], earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """For the flags that are not `given`. `earlier` has the settings of the run that is resumed, if one is."""
    defaults = dict(earlier or {})
    if "per_device_train_batch_size" in given or given.get("auto_find_batch_size"):
        defaults.pop("max_tokens_per_batch", None)
    # A launcher's or DeepSpeed's configuration has a precision of its own.
    is_chosen = given.keys() & {"bf16", "fp16", "deepspeed"} or "ACCELERATE_MIXED_PRECISION" in os.environ
    if defaults.pop("bf16", earlier is None) and not is_chosen and uses_gpu(given) and _has_bfloat16():
        defaults["bf16"] = True
    # Without fork, each worker would import the recipe and be sent the data again.
    if uses_gpu(given) and sys.platform == "linux" and not any(name.startswith("dataloader_") for name in given):
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if workers := min(_MOST_WORKERS, max(0, cores - 1)):
            defaults |= {"dataloader_num_workers": workers, "dataloader_multiprocessing_context": "fork"}
    return defaults


def settings_to_keep(args: Any) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _KEPT_ON_RESUMING}


def token_budget(args: Any, tokens_in_an_epoch: int) -> int:
    """The recipe's own, doubled while the GPU has the memory and the run keeps enough steps to learn in."""
    budget, most = args.max_tokens_per_batch, min(_MOST_GROWTH, _memory_in_gib() / _GIB_FOR_THE_USUAL_BATCH)
    tokens = tokens_in_an_epoch * args.num_train_epochs / args.gradient_accumulation_steps / args.world_size
    while 2 * budget <= most * args.max_tokens_per_batch and tokens / (2 * budget) >= _FEWEST_STEPS:
        budget *= 2
    return budget


def device_in_words(args: Any) -> str:
    precision = "bfloat16 autocast" if args.bf16 else "float16 autocast" if args.fp16 else "no autocast"
    parts = [args.device.type, *[f"{args.world_size} processes"] * (args.world_size > 1), precision]
    if args.dataloader_num_workers:
        parts.append(f"{args.dataloader_num_workers} loader workers")
    return ", ".join([*parts, f"the optimiser {getattr(args.optim, 'value', args.optim)}"])


@contextmanager
def explaining_memory(args: Any) -> Iterator[None]:
    """Around training."""
    try:
        yield
    except DeviceFull:
        raise
    except torch.OutOfMemoryError as error:
        flag = "max_tokens_per_batch" if args.max_tokens_per_batch else "per_device_train_batch_size"
        remedies = "Try --gradient_checkpointing, or in a recipe --use_lora."
        if (size := getattr(args, flag)) > 1:
            remedies = (
                f"Give --{flag} {size // 2} --gradient_accumulation_steps {2 * args.gradient_accumulation_steps}, "
                f"which learns from as much at each step. Or t{remedies[1:]}"
            )
        raise DeviceFull(f"The device ran out of memory in training. {remedies}") from error


class DeviceFull(TrainingError, torch.OutOfMemoryError):
    """A script that catches PyTorch's error still does."""


def with_smaller_batches(args: Any, measure: Callable[[], T]) -> T:
    """Measure, and while the device runs out of memory, start again with half as many rows at a time."""
    while True:
        try:
            return measure()
        except torch.OutOfMemoryError as error:
            size = args.per_device_eval_batch_size
            # One rank cannot start again alone.
            if size == 1 or args.world_size > 1:
                remedy = f"Give --per_device_eval_batch_size {size // 2}." if size > 1 else "Shorten the inputs."
                raise DeviceFull(f"The device ran out of memory in measuring. {remedy}") from error
        args.per_device_eval_batch_size = size // 2
        logger.info(f"The device ran out of memory, so measuring goes on with {size // 2} rows at a time.")
