"""Working as one of several processes. With one process, everything here is a plain call."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import torch
import torch.distributed as dist
from accelerate.utils import extract_model_from_parallel
from datasets import Dataset
from torch import Tensor, nn

from hf_calib.errors import InputError, StorageError, TrainingError

if TYPE_CHECKING:
    from transformers import TrainingArguments

T = TypeVar("T")
_LONGEST_WAIT = timedelta(hours=24)
_patient_groups: dict[Any, Any] = {}  # By the world that each belongs to.
_host_groups: dict[Any, Any] = {}


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _patient_group() -> Any:
    """The others wait in here while the first rank fits a baseline or writes a report. Training keeps its own limit."""
    if dist.group.WORLD not in _patient_groups:
        _patient_groups[dist.group.WORLD] = dist.new_group(timeout=_LONGEST_WAIT)
    return _patient_groups[dist.group.WORLD]


@atexit.register
def _close_groups() -> None:
    """A Gloo thread that frees its last tensors while Python shuts down aborts the process, so end them first."""
    if is_distributed() and dist.group.WORLD in _patient_groups and dist.get_backend() == "gloo":
        dist.destroy_process_group(_patient_groups[dist.group.WORLD])
    if is_distributed() and dist.group.WORLD in _host_groups:
        dist.destroy_process_group(_host_groups[dist.group.WORLD])
    _patient_groups.clear()  # Only dropping the last reference joins them.
    _host_groups.clear()


def all_gather_object(value: T) -> list[T]:
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _patient_group())
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Wait for all ranks, and raise on each if any failed, so that none is left waiting. No collectives inside."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in (InputError, StorageError, TrainingError) if isinstance(error, kind)), None)
        all_gather_object((kind, str(error)) if kind else (RuntimeError, repr(error)))
        raise
    for rank, failure in enumerate(all_gather_object(None)):
        if failure:
            raise failure[0](f"{failure[1]} (On rank {rank}.)")


def from_main(compute: Callable[[], T]) -> T:
    """Compute on the first rank alone, and give every rank the result or the error."""
    result: Any = None
    with failing_together():
        if not is_distributed() or dist.get_rank() == 0:
            result = compute()
    return all_gather_object(result)[0]


def all_reduce(values: Tensor) -> Tensor:
    """Over all ranks, in place."""
    if is_distributed():
        dist.all_reduce(values)
    return values


def all_reduce_on_host(numbers: Sequence[float], args: TrainingArguments) -> list[float]:
    """Over all ranks. On one machine they meet through Gloo, so that no host waits for its device.

    Between machines Gloo may lack a route that NCCL has, so there the numbers go through the device.
    """
    if not is_distributed():
        return list(numbers)
    group, values = None, torch.tensor(numbers, dtype=torch.float64)
    if dist.get_backend() != "gloo":
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) < dist.get_world_size():
            values = values.to(args.device)
        else:
            if dist.group.WORLD not in _host_groups:
                _host_groups[dist.group.WORLD] = dist.new_group(
                    backend="gloo", timeout=timedelta(seconds=args.ddp_timeout)
                )
            group = _host_groups[dist.group.WORLD]
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, values, group)
    return torch.stack(parts).sum(0).tolist()


def check_launch(args: TrainingArguments) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > 1 and args.world_size == 1:
        raise InputError(
            f"{launched} processes were launched, but they did not connect: each would train a separate copy and "
            f"overwrite the others in {args.output_dir}. Without GPUs, add --use_cpu (use_cpu=True in the arguments)."
        )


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


def merged_in_order(rows: dict[int, T]) -> list[T]:
    """Every rank's rows, by their numbers."""
    merged = {number: row for part in all_gather_object(rows) for number, row in part.items()}
    return [merged[number] for number in sorted(merged)]


def made_once(make: Callable[[], dict[str, Dataset]]) -> dict[str, Dataset]:
    """The machine's first rank makes the splits and writes them to a temporary folder, which every rank maps."""
    if not is_distributed():
        return make()
    local_rank, written = int(os.environ.get("LOCAL_RANK", "0")), {}
    with failing_together():
        if local_rank == 0:
            folder = Path(tempfile.mkdtemp(prefix="hf_calib-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            for name, rows in make().items():
                written[name] = str(folder / f"{name}.arrow")
                # `save_to_disk` would also copy in every image that a row names by its path.
                table = rows.with_format("arrow")[:]
                with pa.ipc.new_stream(written[name], table.schema) as stream:
                    stream.write_table(table)
    written = all_gather_object(written)[int(os.environ["RANK"]) - local_rank]
    return {name: Dataset.from_file(path) for name, path in written.items()}
