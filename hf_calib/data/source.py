"""A dataset with its collator, and what can be learned of its rows before training."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import IterableDataset

from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX, check_labels

_SCAN_ROWS = 4096
_SUSPECTS_TO_CONFIRM = 64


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
    dataset: Any
    collate: Callable[[list[Any]], Any]

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def rows(self, indices: Sequence[int]) -> list[Any]:
        indices = [int(index) for index in indices]
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    @cached_property
    def first_rows(self) -> list[Any]:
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
            return self.collate([dict(row) if isinstance(row, Mapping) else row for row in rows])

    @property
    def is_tokenised(self) -> bool:
        """Whether the rows are token ids alone, so that reading all of them is cheap."""
        return not self.is_stream and "input_ids" in self.columns and not self._is_media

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
        stored = isinstance(self.dataset, datasets.Dataset) and self.dataset.format["type"] != "custom"
        table = self.dataset.select_columns(name).with_format("arrow") if stored else None
        for start in range(0, len(self.dataset), _SCAN_ROWS):
            if table is not None:
                yield table[start : start + _SCAN_ROWS][name].combine_chunks()
            else:
                with seeded(0):
                    rows = self.rows(range(start, min(start + _SCAN_ROWS, len(self.dataset))))
                yield pa.array([np.asarray(row[name]).tolist() for row in rows])
