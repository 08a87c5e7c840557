"""Which rows share a batch, and which rank gets it, so that every row is seen exactly once.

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
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.types import Batch, MutableBatch

_MOST_SHAPES_TO_MERGE = 256
FILLER = "is_filler_batch"
_MOST_BYTES_IN_A_MESSAGE = 1 << 20


def in_batches(order: np.ndarray, batch_size: int) -> list[list[int]]:
    return [order[start : start + batch_size].tolist() for start in range(0, len(order), batch_size)]


def within_budget(lengths: Sequence[int], most_rows: int, most_tokens: float) -> list[list[int]]:
    """Batches of rows of like length, shortest first. Padding counts, and a row beyond the budget stands alone."""
    batches: list[list[int]] = []
    for number in np.argsort(lengths, kind="stable").tolist():
        if not batches or len(batches[-1]) == most_rows or (len(batches[-1]) + 1) * lengths[number] > most_tokens:
            batches.append([])
        batches[-1].append(number)
    return batches


def by_length(lengths: np.ndarray, tie_breaks: np.ndarray | None = None) -> np.ndarray:
    """Row numbers, longest first, so that running out of memory happens at once.

    With two sides, the target length runs down and up in turn within each source length. Neighbours then stay alike
    on both sides where the source length changes.
    """
    source, target = lengths[:, 0], lengths[:, -1]
    turn = np.unique(source, return_inverse=True)[1] % 2
    ties = np.arange(len(lengths)) if tie_breaks is None else tie_breaks
    return np.lexsort((ties, np.where(turn, target, -target), -source))


class TokenBudget:
    """Batches of rows of like length. Each holds at most `max_tokens`, counting both sides and their padding.

    A row that is longer than the budget gets a batch of its own. The cuts depend on the lengths alone, so every epoch
    has the same number of batches, which the learning-rate schedule and resuming rely on.
    """

    def __init__(self, lengths: np.ndarray, max_tokens: int, seed: int, multiple: int = 1) -> None:
        self.lengths, self.seed = -(-lengths // multiple) * multiple, seed
        self.oversized_rows = int((self.lengths.sum(1) > max_tokens).sum())
        self._cuts: list[int] = []
        start, widths = 0, [0] * lengths.shape[1]
        for position, row in enumerate(self.lengths[by_length(self.lengths)].tolist()):
            widths = list(map(max, widths, row))
            if position > start and sum(widths) * (position - start + 1) > max_tokens:
                self._cuts.append(position)
                start, widths = position, row

    def __len__(self) -> int:
        return len(self._cuts) + 1

    def batches(self, epoch: int) -> list[list[int]]:
        generator = np.random.default_rng([self.seed, epoch])
        batches = np.split(by_length(self.lengths, generator.permutation(len(self.lengths))), self._cuts)
        return [batches[number].tolist() for number in generator.permutation(len(batches))]

    def in_order(self) -> list[list[int]]:
        """The batches unshuffled, with the longest rows first."""
        return [batch.tolist() for batch in np.split(by_length(self.lengths), self._cuts)]

    def shapes(self) -> np.ndarray:
        """For each batch of any epoch: its number of rows, and its length on each side."""
        starts = np.array([0, *self._cuts])
        widths = np.maximum.reduceat(self.lengths[by_length(self.lengths)], starts)
        return np.column_stack([np.diff(starts, append=len(self.lengths)), widths])


def positions_in(shapes: np.ndarray) -> np.ndarray:
    """On all sides, padding included. The last axis holds a batch's rows, and then its length on each side."""
    return shapes[..., 0] * shapes[..., 1:].sum(-1)


def covering_shapes(shapes: np.ndarray, most: int) -> np.ndarray:
    """At most so many shapes, such that each of the batches fits into one with little padding.

    It merges the two shapes that cost the least padding to merge, again and again.
    """
    rounded, step = shapes.copy(), 1
    while len(np.unique(rounded, axis=0)) > _MOST_SHAPES_TO_MERGE:  # Merging takes cubic time.
        step *= 2
        rounded[:, 1:] = np.minimum(-(-shapes[:, 1:] // step) * step, shapes[:, 1:].max(0))
        # Batches of the same lengths now share the larger number of rows.
        kinds = np.unique(rounded[:, 1:], axis=0, return_inverse=True)[1].ravel()
        rows = np.zeros(kinds.max() + 1, shapes.dtype)
        np.maximum.at(rows, kinds, shapes[:, 0])
        rounded[:, 0] = rows[kinds]
    covers, counts = np.unique(rounded, axis=0, return_counts=True)
    while len(covers) > most:
        merged, own = np.maximum(covers[:, None], covers), positions_in(covers) * counts
        costs = (positions_in(merged) * (counts[:, None] + counts) - own[:, None] - own).astype(float)
        np.fill_diagonal(costs, np.inf)
        kept, dropped = np.unravel_index(costs.argmin(), costs.shape)
        covers[kept], counts[kept] = merged[kept, dropped], counts[kept] + counts[dropped]
        covers, counts = np.delete(covers, dropped, axis=0), np.delete(counts, dropped)
    return covers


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


def _as_filler(batch: Batch) -> MutableBatch:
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
