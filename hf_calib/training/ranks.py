"""Working as one of several processes. With one process, everything here is a plain call."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import extract_model_from_parallel
from torch import nn

from hf_calib.errors import InputError, StorageError, TrainingError

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_all(value: T) -> list[T]:
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Wait for all ranks, and raise on each if any failed, so that none is left waiting. No collectives inside."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in (InputError, StorageError, TrainingError) if isinstance(error, kind)), None)
        from_all((kind, str(error)) if kind else (RuntimeError, repr(error)))
        raise
    for rank, failure in enumerate(from_all(None)):
        if failure:
            raise failure[0](f"{failure[1]} (On rank {rank}.)")


def from_main(compute: Callable[[], T]) -> T:
    """Compute on the first rank alone, and give every rank the result or the error."""
    result: Any = None
    with failing_together():
        if not is_distributed() or dist.get_rank() == 0:
            result = compute()
    return from_all(result)[0]


def any_rank(*flags: bool, device: torch.device) -> list[bool]:
    """For each flag, whether any rank has it set."""
    if not is_distributed():
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    dist.all_reduce(counts)
    return counts.bool().tolist()


def check_launch(args: Any) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > 1 and args.world_size == 1:
        raise InputError(
            f"{launched} processes were launched, but they did not connect: each would train a separate copy and "
            f"overwrite the others in {args.output_dir}. Without GPUs, add --use_cpu (use_cpu=True in the arguments)."
        )


def check_arrangement(trainer: Any) -> str:
    """Refuse arrangements that split a batch or a layer over devices. Return why fusing is off, if it is."""
    state = trainer.accelerator.state
    deepspeed, fsdp = getattr(state, "deepspeed_plugin", None), getattr(state, "fsdp_plugin", None)
    split = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    refused = {
        "Tensor parallelism": trainer.get_tp_size() > 1,
        "Context parallelism": trainer.get_cp_size() > 1,
        "Sequence parallelism": trainer.get_sp_size() > 1,
        "Pipeline parallelism": (getattr(split, "pp_size", None) or 1) > 1,
        "Expert parallelism": (getattr(split, "ep_size", None) or 1) > 1,
        "DeepSpeed ZeRO-3": deepspeed is not None and deepspeed.zero_stage == 3,
    }
    for name, in_use in refused.items():
        if in_use:
            raise InputError(f"{name} is not supported by CalibTrainer. Use DDP or FSDP2.")
    untested = {
        "DeepSpeed": deepspeed is not None,
        "FSDP1": fsdp is not None and fsdp.fsdp_version != 2,
        "DataParallel": trainer.args.n_gpu > 1,
    }
    return next((f"fusing is untested under {name}" for name, in_use in untested.items() if in_use), "")


def share_batch_statistics(model: nn.Module) -> None:
    """Give every rank the first one's BatchNorm statistics, which are the ones that get saved."""
    if is_distributed():
        for module in model.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    dist.broadcast(buffer, 0)


def shares_gradients(model: nn.Module) -> bool:
    """Whether a wrapper around the model, other than that of `torch.compile`, keeps the ranks in step."""
    return extract_model_from_parallel(model, keep_torch_compile=False) is not getattr(model, "_orig_mod", model)
