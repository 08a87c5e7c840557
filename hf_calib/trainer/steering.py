"""The slice of validation data that steers ε, and what measuring it costs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from accelerate.utils import find_batch_size

from hf_calib.data.source import Source
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.run.fitting import halves
from hf_calib.trainer.objectives.schedules import Steering, slice_budget
from hf_calib.trainer.objectives.tokens import TokenObjective

_SLICE_TARGETS = 3000


def tokens_in(batch: Mapping[str, Any]) -> int:
    """What a batch costs: its tokens without padding, on both sides. A row that is no text counts as one."""
    if "input_ids" not in batch:
        return find_batch_size(batch) or 0
    read = int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
    return read + (int((batch["labels"] != IGNORE_INDEX).sum()) if "decoder_input_ids" in batch else 0)


def slice_of(validation: Source, rows: int = _SLICE_TARGETS) -> Source:
    """From the half of the rows that a later guarantee leaves to fitting."""
    if validation.is_stream:
        return validation.subset(range(rows))
    return validation.subset(np.random.default_rng(0).permutation(halves(len(validation.dataset))[0])[:rows].tolist())


def plan_steering(
    validation: Source, objective: TokenObjective, start: float, tokens_per_step: int, max_steps: int
) -> Steering:
    rows = targets = tokens = 0
    training_tokens = tokens_per_step * max_steps
    for batch in slice_of(validation).batches(1):
        rows, targets, tokens = rows + 1, targets + objective.count_targets(batch), tokens + tokens_in(batch)
        if targets >= _SLICE_TARGETS or (targets and tokens >= slice_budget(training_tokens)):
            break
    return Steering.planned(start, rows, max(1, tokens), training_tokens, max_steps)
