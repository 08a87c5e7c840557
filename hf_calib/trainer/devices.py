"""What suits the devices: defaults on a GPU, the weights' precision, shared disks, and running out of memory."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState

from hf_calib.data.batching import in_batches
from hf_calib.data.models import is_sharded
from hf_calib.errors import InputError, TrainingError
from hf_calib.modeling import ranks
from hf_calib.modeling.memory import Capacity, is_cuda, raising_out_of_memory
from hf_calib.trainer.arguments import CalibArguments, UsualSize
from hf_calib.types import Json, Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KEPT_ON_RESUMING = ("bf16", "max_tokens_per_batch")
_MOST_WORKERS, _SECONDS_BETWEEN_CHECKPOINTS = 4, 60
_HALF = (torch.bfloat16, torch.float16)


def _has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def uses_gpu(given: Settings) -> bool:
    return not given.get("use_cpu") and torch.cuda.is_available()


def device_defaults(given: Settings, earlier: Settings | None) -> Json:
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


def settings_to_keep(args: CalibArguments) -> Json:
    return {name: getattr(args, name) for name in _KEPT_ON_RESUMING}


class FewerCheckpoints(TrainerCallback):
    """On a GPU, an epoch can take less time than its checkpoint. So they come at most once a minute, and at the end."""

    def __init__(self) -> None:
        self._saved_at = time.monotonic()

    def on_epoch_end(
        self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        is_early = ranks.all_gather_object(time.monotonic() - self._saved_at < _SECONDS_BETWEEN_CHECKPOINTS)[0]
        if is_early and state.global_step < state.max_steps and not control.should_training_stop:
            control.should_save = False

    def on_save(self, *args: object, **kwargs: object) -> None:
        self._saved_at = time.monotonic()


def planned_batches(
    args: CalibArguments, rows: int, capacity: Capacity | None, order: np.ndarray, lengths: np.ndarray | None
) -> list[list[int]]:
    """Of so many `rows`, or by the `capacity`. Where there are `lengths`, `order` is that of `by_length`."""
    if capacity is not None and lengths is None:
        rows *= capacity.growth
    elif capacity is not None and lengths is not None and capacity.tokens:
        return capacity.batches(lengths, args.world_size)
    return in_batches(order, rows)


def device_in_words(args: CalibArguments) -> str:
    precision = "bfloat16 autocast" if args.bf16 else "float16 autocast" if args.fp16 else "no autocast"
    parts = [args.device.type, *([f"{args.world_size} processes"] if args.world_size > 1 else []), precision]
    if args.dataloader_num_workers:
        parts.append(f"{args.dataloader_num_workers} loader workers")
    return ", ".join([*parts, f"the optimiser {getattr(args.optim, 'value', args.optim)}"])


@contextmanager
def explaining_memory(args: CalibArguments) -> Iterator[None]:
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


def with_smaller_batches(args: CalibArguments, measure: Callable[[], T]) -> T:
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


def keep_master_weights(model: PreTrainedModel, args: CalibArguments) -> bool:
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


def choose_writers(args: CalibArguments) -> None:
    """Set `save_on_each_node` so that every disk has one writer."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", str(args.world_size))) >= args.world_size:
        return
    is_split = args.distributed_state.distributed_type in ("FSDP", "DEEPSPEED") or bool(args.fsdp or args.deepspeed)
    sees_marker = _sees_the_first_ranks_folder(args)
    machines = sum(ranks.all_gather_object(args.local_process_index == 0))
    sharing = sum(ranks.all_gather_object(args.local_process_index == 0 and sees_marker))
    if sharing < machines and (sharing > 1 or (is_split and args.save_strategy != "no")):
        reason = "only some of them" if sharing > 1 else "none of the others, as checkpoints of a sharded model need"
        raise InputError(
            f"The first machine shares {args.output_dir} with {reason}. Choose a folder that all machines share."
        )
    on_each = sharing < machines and not is_split
    if on_each != args.save_on_each_node:
        who = "each of them keeps its own checkpoints" if on_each else "only the first one saves"
        logger.info(f"The machines {('do not ' if sharing < machines else '')}share {args.output_dir}, so {who}.")
        args.save_on_each_node = on_each


def _sees_the_first_ranks_folder(args: CalibArguments) -> bool:
    with ExitStack() as stack:

        def marker() -> str:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=args.output_dir)).name).name

        name = ranks.from_main(marker)
        with ranks.failing_together():
            return Path(args.output_dir, name).exists()


def use_one_gpu(args: CalibArguments) -> None:
    """In place of `DataParallel`."""
    args._n_gpu = 1
