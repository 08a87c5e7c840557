"""Pad batches of tokens to a few shapes, since a graph serves only one. Which rows share a batch stays as it is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_calib.data.batching import positions_in
from hf_calib.data.models import base_model, is_seq2seq
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling.behaviour import LABEL_NAMES, Behaviour
from hf_calib.types import Batch

# A batch's rows, its inputs' length and, for a seq2seq model, its targets' length.
Shape = tuple[int, ...]
_SMALLEST_STEP = 8


def can_be_padded(model: nn.Module, behaviour: Behaviour, batch: Batch) -> bool:
    """Added rows would count in BatchNorm's statistics, and in an auxiliary loss."""
    has_batch_norm = any(hasattr(module, "running_mean") for module in model.modules())
    if has_batch_norm or behaviour.auxiliary_weights or behaviour.needs_labels:
        return False
    if not {"input_ids", "attention_mask", "labels"} <= batch.keys():
        return False
    return all(values.ndim in (1, 2) and len(values) == len(batch["input_ids"]) for values in batch.values())


class Padding:
    """New positions are masked. New rows are copies of the first, with labels that are ignored.

    Args:
        planned: Shapes, of which a batch takes the smallest that holds it. Without one, its lengths are rounded up.
        rows: The least number of rows then.
    """

    def __init__(self, model: nn.Module, behaviour: Behaviour, planned: np.ndarray | None, rows: int) -> None:
        self._has_label_for_each_token = not behaviour.one_label_per_row
        self._has_target_side = is_seq2seq(model) and self._has_label_for_each_token
        self._planned: list[Shape] = [] if planned is None else [tuple(shape) for shape in planned.tolist()]
        self._planned.sort(key=lambda shape: int(positions_in(np.array(shape))))
        self._rows, self._longest = rows, [0, 0]
        pad = _pad_token(model)
        self._fills = {"input_ids": pad, "decoder_input_ids": pad} | dict.fromkeys(LABEL_NAMES, IGNORE_INDEX)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return self.padded(batch, self.shape_for(self.shape_of(batch)))

    def shape_of(self, batch: Batch) -> Shape:
        shape = tuple(batch["input_ids"].shape)
        return (*shape, batch["labels"].shape[1]) if self._has_target_side else shape

    def shape_for(self, shape: Shape) -> Shape:
        for planned in self._planned:
            if len(planned) == len(shape) and all(size <= room for size, room in zip(shape, planned, strict=True)):
                return planned
        rows, *lengths = shape
        # Never beyond a length that the model has met, since it may have no more positions.
        self._longest = list(map(max, self._longest, lengths))
        return max(rows, self._rows), *map(min, map(_rounded_up, lengths), self._longest)

    def padded(self, batch: Batch, shape: Shape) -> dict[str, Tensor]:
        padded = {}
        for name, values in batch.items():
            sizes = self._sizes(batch, name, shape)
            padded[name] = values.new_full(sizes, self._fills.get(name, 0))
            padded[name][tuple(map(slice, values.shape))] = values
            if name not in LABEL_NAMES:
                padded[name][len(values) :] = padded[name][0]
        return padded

    def trial_pair(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A part of the batch with a label at every real position, and that part with much padding."""
        rows, *lengths = self.shape_of(batch)
        shape = (min(rows, 2), *(length - length // 2 for length in lengths))
        part = {name: values[tuple(map(slice, self._sizes(batch, name, shape)))] for name, values in batch.items()}
        if self._has_label_for_each_token and not self._has_target_side:
            is_real = part["attention_mask"] != 0
            part["labels"] = torch.where(is_real, part["labels"].clamp_min(0), IGNORE_INDEX)
        return part, self.padded(part, (shape[0] + 1, *lengths))

    def _sizes(self, batch: Batch, name: str, shape: Shape) -> Shape:
        """The sizes of one tensor, in a batch of that shape."""
        values = batch[name]
        if values.ndim == 1 or (name in LABEL_NAMES and not self._has_label_for_each_token):
            return shape[0], *values.shape[1:]
        if self._has_target_side and name.startswith((*LABEL_NAMES, "decoder_")):
            return shape[0], shape[2]
        return shape[0], shape[1] if values.shape == batch["input_ids"].shape else values.shape[1]


def _rounded_up(length: int) -> int:
    """To a multiple of 8, or for a long row to one of four lengths between two powers of two."""
    step = max(_SMALLEST_STEP, 1 << max(0, length.bit_length() - 3))
    return -(-length // step) * step


def _pad_token(model: nn.Module) -> int:
    """A decoder that classifies finds the end of a row by it."""
    config: Any = getattr(base_model(model), "config", None)
    pad = getattr(config, "pad_token_id", None)
    return pad if isinstance(pad, int) and 0 <= pad < getattr(config, "vocab_size", 0) else 0
