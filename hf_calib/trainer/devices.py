"""What suits the device: a recipe's defaults on a GPU, and what to do when its memory runs out."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import TrainerCallback

from hf_calib.data.batching import in_batches
from hf_calib.errors import TrainingError
from hf_calib.modeling import sharding
from hf_calib.modeling.memory import Capacity, free_bytes, is_cuda, raising_out_of_memory
from hf_calib.run import ranks
from hf_calib.trainer.arguments import UsualSize

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KEPT_ON_RESUMING = ("bf16", "max_tokens_per_batch")
_MOST_WORKERS, _SECONDS_BETWEEN_CHECKPOINTS = 4, 60


def _has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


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
            defaults["dataloader_persistent_workers"] = True
    return defaults


def settings_to_keep(args: Any) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _KEPT_ON_RESUMING}


class FewerCheckpoints(TrainerCallback):
    """On a GPU, an epoch can take less time than its checkpoint. So they come at most once a minute, and at the end."""

    def __init__(self) -> None:
        self._saved_at = time.monotonic()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_early = ranks.from_all(time.monotonic() - self._saved_at < _SECONDS_BETWEEN_CHECKPOINTS)[0]
        if is_early and state.global_step < state.max_steps and not control.should_training_stop:
            control.should_save = False

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self._saved_at = time.monotonic()


def memory_for_batches(trainer: Any) -> int | None:
    """The bytes that are free on every rank's GPU, or None where a batch has `per_device_eval_batch_size` rows."""
    args = trainer.args
    if not (is_cuda(args.device) and isinstance(args.per_device_eval_batch_size, UsualSize)):
        return None
    if sharding.is_split(trainer) or trainer.is_model_parallel or args.n_gpu > 1:
        return None
    return min(ranks.from_all(free_bytes(args.device)))  # The ranks deal out one list of batches.


def planned_batches(
    args: Any, rows: int, capacity: Capacity | None, order: np.ndarray, lengths: np.ndarray | None
) -> list[list[int]]:
    """Of so many `rows`, or by the `capacity`. Where there are `lengths`, `order` is that of `by_length`."""
    if capacity is not None and lengths is None:
        rows *= capacity.growth
    elif capacity is not None and lengths is not None and capacity.tokens:
        return capacity.batches(lengths, args.world_size)
    return in_batches(order, rows)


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
        with raising_out_of_memory():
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
        size = args.per_device_eval_batch_size
        filled_the_gpu = is_cuda(args.device) and isinstance(size, UsualSize)
        smaller = int(size) if filled_the_gpu else size // 2
        try:
            with raising_out_of_memory():
                return measure()
        except torch.OutOfMemoryError as error:
            # One rank cannot start again alone.
            if not smaller or args.world_size > 1:
                remedy = f"Give --per_device_eval_batch_size {smaller}." if smaller else "Shorten the inputs."
                raise DeviceFull(f"The device ran out of memory in measuring. {remedy}") from error
        args.per_device_eval_batch_size = smaller
        logger.info(f"The device ran out of memory, so measuring goes on with {smaller} rows at a time.")
