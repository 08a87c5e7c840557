"""A dataset with its collator, and what can be learned of its rows before training."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import IterableDataset, Subset

from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX, check_labels
from hf_calib.types import Cell, Collator, Example, Examples, MutableBatch
from hf_calib.vision.augmentation import finished

_SCAN_ROWS = 4096
_SUSPECTS_TO_CONFIRM = _FINGERPRINT_ROWS = 64


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed Python, NumPy and PyTorch's CPU generator from the keys, and put their states back afterwards."""
    seed = int(np.random.SeedSequence([key % (1 << 64) for key in keys]).generate_state(1)[0])
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@dataclass
class Source:
    dataset: Examples
    collate: Collator

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def rows(self, indices: Sequence[int]) -> list[Example]:
        indices = [int(index) for index in indices]
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    @cached_property
    def first_rows(self) -> list[Example]:
        with seeded(0):
            rows = list(islice(self.dataset, 8)) if self.is_stream else self.rows(range(min(8, len(self.dataset))))
        if not rows:
            raise InputError("The dataset is empty. Give it at least one row.")
        return rows

    @cached_property
    def columns(self) -> set[str]:
        return set(self.first_rows[0]) if isinstance(self.first_rows[0], Mapping) else set()

    @property
    def _is_media(self) -> bool:
        return any(name.endswith(("_values", "_features")) for name in self.columns)

    def first_batch(self) -> Any:
        rows = self.first_rows[: 2 if self._is_media else None]
        with seeded(0):
            return finished(self.collate([dict(row) if isinstance(row, Mapping) else row for row in rows]))

    @property
    def is_tokenised(self) -> bool:
        """Whether the rows are token ids alone, so that reading all of them is cheap."""
        return not self.is_stream and "input_ids" in self.columns and not self._is_media

    def subset(self, indices: Sequence[int]) -> "Source":
        """Of a stream, that many rows from its start."""
        if self.is_stream:
            with seeded(0):
                return Source(list(islice(self.dataset, len(indices))), self.collate)
        return Source(Subset(self.dataset, [int(index) for index in indices]), self.collate)

    def batches(self, size: int) -> Iterator[Example]:
        """In order, and alike each time."""
        with seeded(0):
            rows = iter(self.dataset) if self.is_stream else None
        for start in count(0, size):
            with seeded(0):
                taken = list(islice(rows, size)) if rows else self._rows_between(start, start + size)
                batch = (
                    self.collate([dict(row) if isinstance(row, Mapping) else row for row in taken]) if taken else None
                )
            if batch is None:
                return
            yield batch

    def _rows_between(self, start: int, end: int) -> list[Example]:
        return self.rows(range(start, min(end, len(self.dataset)))) if start < len(self.dataset) else []

    @property
    def is_flattened(self) -> bool:
        """Whether the collator joins a batch's rows into one."""
        return self.is_tokenised and len(self.first_rows) > 1 and len(self.first_batch().get("input_ids", "..")) == 1

    def fingerprint(self) -> MutableBatch:
        """The number of rows, and a digest of each column: of all stored tokens, and otherwise of a sample of rows."""
        size = None if self.is_stream else len(self.dataset)
        if self.is_tokenised and self._is_stored:
            names = sorted(self.columns & {"input_ids", "labels", "label", "completion_mask", "assistant_masks"})
            return {"rows": size, **{name: _digest(map(_numbers, self._column(name))) for name in names}}
        first, second = self._sample_digests(), self._sample_digests()
        # A transform with a random generator of its own never gives the same twice.
        return {"rows": size, **{name: digest for name, digest in first.items() if second[name] == digest}}

    def _sample_digests(self) -> dict[str, str]:
        if not self.columns:
            return {}
        rows, most = self.first_rows, _SCAN_ROWS if self.is_tokenised else _FINGERPRINT_ROWS
        if not self.is_stream:
            with seeded(0):
                rows = self.rows(np.unique(np.linspace(0, len(self.dataset) - 1, most).astype(int)).tolist())
        kinds = (int, float, list, np.ndarray, np.number, torch.Tensor)
        names = [name for name in sorted(self.columns) if isinstance(rows[0][name], kinds)]
        return {name: _digest(_rounded(row[name]) for row in rows) for name in names}

    @property
    def _is_stored(self) -> bool:
        return isinstance(self.dataset, datasets.Dataset) and self.dataset.format["type"] != "custom"

    def lengths(self, seq2seq: bool) -> np.ndarray:
        """Tokens in each row, as `[rows, sides]`: the input and, for a seq2seq model, the target."""
        if not self.is_tokenised:
            with seeded(0):
                batches = (self.collate(self.rows([index])) for index in range(len(self.dataset)))
                names = ("input_ids", "labels") if seq2seq else ("input_ids",)
                return np.array([[batch[name].shape[-1] for name in names if name in batch] for batch in batches])
        has_targets = seq2seq and np.ndim(self.first_rows[0].get("labels")) == 1
        names = ("input_ids", "labels") if has_targets else ("input_ids",)
        sides = [np.concatenate([pc.list_value_length(part) for part in self._column(name)]) for name in names]
        return np.stack(sides, axis=1).astype(np.int64)

    def check_labels(self, num_classes: int) -> None:
        """Refuse a stored label outside the vocabulary. Rows that are not tokenised are checked batch by batch."""
        if not self.is_tokenised:
            return
        name = next(name for name in ("labels", "label", "input_ids") if name in self.columns)
        for index in islice(self._rows_outside(name, num_classes), _SUSPECTS_TO_CONFIRM):
            try:
                # The collator has the last word: it may turn such a value into -100.
                with seeded(0):
                    batch = self.collate(self.rows([index]))
                if "labels" in batch:
                    check_labels(batch["labels"], num_classes)
            except InputError as error:
                raise InputError(f"Row {index}: {error}") from None

    def _rows_outside(self, name: str, num_classes: int) -> Iterator[int]:
        for number, part in enumerate(self._column(name)):
            nested = pa.types.is_nested(part.type)
            values = (pc.list_flatten(part) if nested else part).to_numpy(zero_copy_only=False)
            if values.dtype.kind in "iu":
                owners = np.asarray(pc.list_parent_indices(part)) if nested else np.arange(len(part))
                outside = (values != IGNORE_INDEX) & ((values < 0) | (values >= num_classes))
                yield from (number * _SCAN_ROWS + np.unique(owners[outside])).tolist()

    def _column(self, name: str) -> Iterator[pa.Array]:
        table = self.dataset.select_columns(name).with_format("arrow") if self._is_stored else None
        for start in range(0, len(self.dataset), _SCAN_ROWS):
            if table is not None:
                yield table[start : start + _SCAN_ROWS][name].combine_chunks()
            else:
                with seeded(0):
                    rows = self.rows(range(start, min(start + _SCAN_ROWS, len(self.dataset))))
                yield pa.array([np.asarray(row[name]).tolist() for row in rows])


def _numbers(column: pa.Array) -> np.ndarray:
    lengths = []
    while pa.types.is_nested(column.type):
        lengths.append(np.asarray(pc.list_value_length(column)))
        column = pc.list_flatten(column)
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf":  # Names, which the collator encodes.
        values = np.frombuffer(json.dumps(values.tolist(), default=str).encode(), np.uint8)
    return np.concatenate([*lengths, values]).astype(np.float64)


def _rounded(value: Cell) -> np.ndarray:
    """In half precision if it is a float, so that another machine's rounding hardly shows."""
    if isinstance(value, torch.Tensor):
        return (value.half() if value.is_floating_point() else value.long()).cpu().numpy()
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of unequal length.
        return np.array(len(value))
    return array.astype({"f": np.float16, "i": np.int64, "u": np.int64}.get(array.dtype.kind, bool))


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
