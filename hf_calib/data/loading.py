"""Share batches among ranks so that every row is seen exactly once.

Ranks must take equally many steps. Where the batches run out unevenly, a rank gets a filler: one row whose labels are
all masked. Each batch is read and collated under its own seed, so it is the same on any rank and after resuming.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from hf_calib.data.source import Source, seeded
from hf_calib.losses.checks import IGNORE_INDEX

FILLER = "is_filler_batch"
_MOST_BYTES_IN_A_MESSAGE = 1 << 20


@dataclass(frozen=True)
class Shard:
    """This rank's share. With `one_seed`, all batches are collated under the same seed."""

    rank: int
    world_size: int
    seed: int
    one_seed: bool = False

    def keys(self, epoch: int, number: int) -> tuple[int, ...]:
        return (self.seed,) if self.one_seed else (self.seed, epoch, number)


class _Job(NamedTuple):
    indices: Sequence[int]
    keys: tuple[int, ...]
    is_filler: bool


def _as_filler(batch: Any) -> dict[str, Any]:
    masked = {name: torch.full_like(batch[name], IGNORE_INDEX) for name in ("labels", "shift_labels") if name in batch}
    return {**batch, **masked, FILLER: True}


class _InOneMessage:
    """A batch of small tensors on its way from a worker. Each tensor would otherwise take shared memory of its own."""

    def __init__(self, batch: dict[str, Tensor]) -> None:
        self._arrays = {name: values.detach().numpy() for name, values in batch.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_tensors, (self._arrays,)


def _as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _to_send(batch: Any) -> Any:
    """It arrives as the batch itself."""
    if get_worker_info() is None or type(batch) is not dict:
        return batch
    is_small = all(
        isinstance(values, Tensor)
        and values.dtype in (torch.int64, torch.float32)
        and values.nbytes <= _MOST_BYTES_IN_A_MESSAGE
        for values in batch.values()
    )
    return _InOneMessage(batch) if is_small else batch


class _Jobs:
    def __init__(self, plan: Callable[[int], Sequence[Sequence[int]]], num_batches: int, shard: Shard) -> None:
        self.plan, self.num_batches, self.shard, self.epoch = plan, num_batches, shard, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.num_batches // self.shard.world_size)

    def __iter__(self) -> Iterator[Any]:
        with seeded(self.shard.seed, self.epoch):
            batches = self.plan(self.epoch)
        for step in range(len(self)):
            number = step * self.shard.world_size + self.shard.rank
            is_filler = number >= len(batches)
            yield _Job(
                batches[-1][:1] if is_filler else batches[number], self.shard.keys(self.epoch, number), is_filler
            )


class _Rows(Dataset):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.source.dataset[index]

    def __getitems__(self, job: _Job) -> Any:
        with seeded(*job.keys):
            batch = self.source.collate(self.source.rows(job.indices))
        return _as_filler(batch) if job.is_filler else batch


class Stream(IterableDataset):
    """Every rank reads the whole stream, and collates only its own batches."""

    def __init__(self, source: Source, batch_size: int, shard: Shard, drop_last: bool, max_rows: int | None) -> None:
        self.source, self.batch_size, self.shard = source, batch_size, shard
        self.drop_last, self.max_rows = drop_last, max_rows
        self.epoch = self.epochs_before_resuming = 0

    def resume_in(self, epoch: int) -> None:
        self.epochs_before_resuming = epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch + self.epochs_before_resuming
        if hasattr(self.source.dataset, "set_epoch"):
            self.source.dataset.set_epoch(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        shard, size, worker = self.shard, self.batch_size, get_worker_info()
        worker_id = worker.id if worker else 0
        with seeded(shard.seed, self.epoch, worker_id):
            rows = islice(self.source.dataset, self.max_rows)
        for step in count():
            with seeded(shard.seed, self.epoch, worker_id, step):
                shared = list(islice(rows, size * shard.world_size))
            if not shared or (self.drop_last and len(shared) < size * shard.world_size):
                return
            own = shared[shard.rank * size : (shard.rank + 1) * size]
            with seeded(*shard.keys(self.epoch, step * shard.world_size + shard.rank)):
                batch = self.source.collate(own or shared[:1])
            yield batch if own else _as_filler(batch)


class _SizedStream(Stream):
    def __len__(self) -> int:
        steps, rest = divmod(len(self.source.dataset), self.batch_size * self.shard.world_size)
        return steps + bool(rest and not self.drop_last)


def start_worker(number: int, then: Callable[[int], None] | None = None) -> None:
    """A worker outlives a signal to the whole job, so that training can finish its step and write a checkpoint."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):  # A scheduler may also signal every process by itself.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_when_the_loader_says, daemon=True).start()
    if then is not None:
        then(number)


def _end_when_the_loader_says() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)


def planned_loader(
    source: Source, plan: Callable[[int], Sequence[Sequence[int]]], num_batches: int, shard: Shard, **options: Any
) -> DataLoader:
    """`plan(epoch)` lists the row numbers of each batch, for all ranks together."""
    return DataLoader(_Rows(source), batch_sampler=_Jobs(plan, num_batches, shard), collate_fn=_to_send, **options)


def stream_loader(
    source: Source, batch_size: int, shard: Shard, drop_last: bool = False, max_rows: int | None = None, **options: Any
) -> DataLoader:
    kind = _SizedStream if hasattr(source.dataset, "__len__") and max_rows is None else Stream
    stream = kind(source, batch_size, shard, drop_last, max_rows)
    return DataLoader(stream, batch_size=None, collate_fn=_to_send, **options)
