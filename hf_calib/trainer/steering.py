"""The slice of validation data that steers ε, and what measuring it costs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from accelerate.utils import find_batch_size

from hf_calib.data.source import Source
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.run.views import halves
from hf_calib.trainer.objectives.schedules import Steering, slice_budget
from hf_calib.trainer.objectives.tokens import TokenObjective

_SLICE_TARGETS = 3000
_FEW_ROWS = 80  # Beyond these, steering takes at most a quarter of the validation rows from a promise.


def tokens_in(batch: Mapping[str, Any]) -> int:
    """What a batch costs: its tokens without padding, on both sides. A row that is no text counts as one."""
    if "input_ids" not in batch:
        return find_batch_size(batch) or 0
    read = int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
    return read + (int((batch["labels"] != IGNORE_INDEX).sum()) if "decoder_input_ids" in batch else 0)


def slice_of(validation: Source, rows: int = _SLICE_TARGETS) -> Source:
    if validation.is_stream:
        return validation.subset(range(rows))
    return validation.subset(steering_order(len(validation.dataset))[:rows].tolist())


def steering_order(count: int) -> np.ndarray:
    """The validation rows that may steer, in the order in which they are taken. Those that did support no promise."""
    return np.random.default_rng(0).permutation(halves(count)[0])


def plan_steering(
    validation: Source, objective: TokenObjective, start: float, tokens_per_step: int, max_steps: int
) -> Steering:
    rows = targets = tokens = 0
    training_tokens = tokens_per_step * max_steps
    most_rows = _SLICE_TARGETS if validation.is_stream else max(_FEW_ROWS, len(validation.dataset) // 4)
    for batch in slice_of(validation).batches(1):
        rows, targets, tokens = rows + 1, targets + objective.count_targets(batch), tokens + tokens_in(batch)
        if targets >= _SLICE_TARGETS or (targets and (rows >= most_rows or tokens >= slice_budget(training_tokens))):
            break
    return Steering.planned(start, rows, max(1, tokens), training_tokens, max_steps)
