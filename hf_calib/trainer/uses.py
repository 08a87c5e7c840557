"""Find the validation rows that training saw or was steered by. They support no promise."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset
from torch.utils.data import Subset

from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.leakage import Repeats, repeated_rows
from hf_calib.metrics.predictions import INPUT_KEY, USED, Predictions
from hf_calib.reporting.results import Results
from hf_calib.run.independence import STEERING, TRAINING, inputs_in, recurring_uses, rows_for_a_repair, uses_of
from hf_calib.run.promises import models_compared
from hf_calib.run.task import Split
from hf_calib.trainer.steering import steering_order

if TYPE_CHECKING:
    from hf_calib.trainer.calibrator import CalibratingTrainer


def repeats_in(trainer: CalibratingTrainer, split: Split, in_tables: Repeats | None) -> Repeats | None:
    """Those that a recipe found `in_tables`, or else those that the tokens show. None for a stream."""
    if not hasattr(split.rows, "__len__"):
        return None
    # Blocks of running text are not the rows that a recipe compared.
    if in_tables is not None and ("text" not in split.texts or inputs_in(split.texts)):
        return in_tables
    return Repeats(_also_in_training(trainer, split) if _has_a_row_for_each_input(split) else [], {})


def with_uses(trainer: CalibratingTrainer, predictions: Predictions, split: Split, repeats: Repeats) -> Predictions:
    """Say of each validation row whether training saw it."""
    count, uses = predictions.num_examples, [""] * predictions.num_examples
    for row in _steered_by_place(trainer, predictions, split) if repeats.steered is None else repeats.steered:
        uses[row] = STEERING
    for row in repeats.in_training:
        if row < count:
            uses[row] = TRAINING
    keys = {INPUT_KEY: [repeats.keys.get(row, "") for row in range(count)]} if repeats.keys else {}
    return replace(predictions, texts=predictions.texts | {USED: uses} | keys)


def with_earlier_uses(folder: Path, split: Split, repeats: Repeats | None) -> tuple[Repeats | None, int]:
    """People add to the validation file of the run in `folder`. Its rows count for no more than they did there.

    Also returns how many models those rows chose among.
    """
    run = Results.load(folder, splits=["validation"])
    if "validation" not in run.predictions or not inputs_in(run.predictions["validation"].texts):
        return repeats, 1
    uses, repeats = recurring_uses(run, split.texts), repeats or Repeats([], {})
    trained, steered = ([row for row in uses if uses[row] == use] for use in (TRAINING, STEERING))
    repeats = Repeats([*repeats.in_training, *trained], repeats.keys, steered if STEERING in uses_of(run) else None)
    return repeats, models_compared(run) if uses else 1


def dataset_for_a_repair(split: Split, repeats: Repeats | None) -> Any:
    if repeats is None or not _has_a_row_for_each_input(split):
        return split.rows
    trained, count = {*repeats.in_training}, len(split.rows)
    kept = rows_for_a_repair({**split.texts, USED: [TRAINING * (row in trained) for row in range(count)]}, count)
    if len(kept) == count:
        return split.rows
    return split.rows.select(kept) if isinstance(split.rows, Dataset) else Subset(split.rows, kept.tolist())


def _has_a_row_for_each_input(split: Split) -> bool:
    """A long sentence to tag has several."""
    return all(len(texts) == len(split.rows) for texts in split.texts.values())


def _steered_by_place(trainer: CalibratingTrainer, predictions: Predictions, split: Split) -> list[int]:
    steered, of_rows = trainer.record.task.get("steered_rows", (0, 0))
    if not steered or of_rows != len(split.rows):  # Any other validation data is fresh.
        return []
    if len(split.rows) != predictions.num_examples and predictions.example is not None:
        # A long sentence is several rows to the model.
        ends = np.cumsum([sum(label != IGNORE_INDEX for label in row["labels"]) for row in split.rows])
        owners = predictions.example[np.maximum(ends - 1, 0).clip(max=len(predictions.example) - 1)]
    else:
        owners = np.arange(len(split.rows)).clip(max=predictions.num_examples - 1)
    return owners[steering_order(len(split.rows))[:steered]].tolist()


def _also_in_training(trainer: CalibratingTrainer, split: Split) -> list[int]:
    train = trainer.train_dataset
    if not hasattr(train, "__len__") or "input_ids" not in split.rows[0]:
        return []
    train_keys, keys = ((np.asarray(row["input_ids"]).tobytes() for row in rows) for rows in (train, split.rows))
    return repeated_rows(train_keys, list(keys))
