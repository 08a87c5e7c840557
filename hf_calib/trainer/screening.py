"""Mark a split's rows that may never be accepted, and those that may not support a promise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hf_calib.calibration.familiarity import FEWEST_FAMILIAR_ROWS, Familiarity
from hf_calib.data.models import is_seq2seq
from hf_calib.data.source import Source
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.leakage import repeated_rows
from hf_calib.metrics.predictions import USED, Predictions
from hf_calib.modeling.sharding import is_split
from hf_calib.modeling.states import SeenStates, input_in, mean_states, reader_of
from hf_calib.run import ranks
from hf_calib.run.task import Split, Task
from hf_calib.trainer.steering import steering_order
from hf_calib.trainer.training_data import TrainerData

if TYPE_CHECKING:
    from hf_calib.trainer.calibrator import CalibratingTrainer

_MOST_TEXTS, _MOST_OTHER_ROWS, _WIDEST = 1000, 500, 4096


def watches_inputs(trainer: CalibratingTrainer, task: Task, splits: Mapping[str, Split]) -> bool:
    # The reader may be called alone, which a sharded model does not allow.
    return not is_split(trainer) and task.watches_inputs(splits) and reader_of(trainer.model) is not None


def unfamiliar_rows(
    trainer: CalibratingTrainer, splits: Mapping[str, Split], seen: SeenStates
) -> dict[str, np.ndarray]:
    """Fit the record's `familiarity` anew if there are rows enough, and say which rows of each split it flags."""
    for of_rank in ranks.from_all(seen.known):
        seen.known |= of_rank
    sources = TrainerData(trainer, {name: split.rows for name, split in splits.items()})
    fits = (
        "validation" in splits
        and hasattr(splits["validation"].rows, "__len__")
        and len(splits["validation"].rows) >= FEWEST_FAMILIAR_ROWS
    )
    if (not fits and trainer.record.familiarity is None) or any(sources.source(name).is_stream for name in splits):
        return {}
    states = {name: _states(trainer, sources.source(name), seen)[0] for name in splits}
    distances = {}
    if fits and states["validation"].shape[1] <= _WIDEST:
        train = _training_states(trainer, sources, seen)
        familiarity, distances["validation"] = Familiarity.fit(states["validation"], *train)
        trainer.update_record(familiarity=familiarity)
    if (known := trainer.record.familiarity) is None:
        return {}
    distances |= {name: known.distances(values) for name, values in states.items() if name not in distances}
    return {name: values > known.limit for name, values in distances.items()}


def _training_states(
    trainer: CalibratingTrainer, data: TrainerData, seen: SeenStates
) -> tuple[np.ndarray | None, np.ndarray | None]:
    if trainer.train_dataset is None:
        return None, None
    source = data.source("train")
    if source.is_stream or len(source.dataset) < FEWEST_FAMILIAR_ROWS or "seq_lengths" in source.columns:
        return None, None
    most = _MOST_TEXTS if "input_ids" in source.columns else _MOST_OTHER_ROWS
    states, labels = _states(
        trainer, source.subset(np.random.default_rng(0).permutation(len(source.dataset))[:most].tolist()), seen
    )
    # A mean for each class takes some rows of each, and a class without a mean would be unfamiliar.
    has_classes = labels[0] is not None and np.bincount(labels, minlength=trainer.model.config.num_labels).min() >= 5
    return states, np.array(labels) if has_classes else None


def _states(trainer: CalibratingTrainer, source: Source, seen: SeenStates) -> tuple[np.ndarray, list[Any]]:
    """And each row's class, or None. The model runs only on a batch that has not been seen."""

    def of_batch(numbers: list[int]) -> list[Any]:
        batch = trainer._on_device(source.collate(source.rows(numbers)))
        labels, is_causal = batch.get("labels"), trainer.model.can_generate() and not is_seq2seq(trainer.model)
        counted, given = _prompts(batch) if is_causal else batch.get("attention_mask"), input_in(batch)
        states: Any = [None] if given is None else seen.of(given, counted)
        if any(state is None for state in states):
            states = mean_states(trainer.model, batch, counted)
        is_class = labels is not None and labels.ndim == 1 and not labels.is_floating_point() and labels.min() >= 0
        return list(zip(states, batch["labels"].tolist() if is_class else [None] * len(states), strict=True))

    lengths = source.lengths(False).sum(1) if source.is_tokenised else np.zeros(len(source.dataset), int)
    states, labels = zip(*trainer.map_batches(of_batch, range(len(source.dataset)), [*map(int, lengths)]), strict=True)
    return np.stack(states), list(labels)


def _prompts(batch: Mapping[str, Any]) -> torch.Tensor:
    """The tokens before a row's last answer."""
    is_target = batch["labels"] != IGNORE_INDEX
    starts = is_target & ~is_target.roll(1, 1)
    places = torch.arange(is_target.shape[1], device=is_target.device)
    return (places < (places * starts).amax(1, keepdim=True)) & (batch["attention_mask"] != 0)


def with_uses(
    trainer: CalibratingTrainer, predictions: Predictions, split: Split, repeats: Mapping[int, str] | None
) -> Predictions:
    """Say of each validation row whether training saw it. `repeats` is what a recipe found in its tables."""
    count, uses = predictions.num_examples, [""] * predictions.num_examples
    if not hasattr(split.rows, "__len__"):
        return predictions
    steered, of_rows = trainer.record.task.get("steered_rows", (0, 0))
    steered = steered if of_rows == len(split.rows) else 0  # Any other validation data is fresh.
    if steered and len(split.rows) != count and predictions.example is not None:
        # A long sentence is several rows to the model.
        ends = np.cumsum([sum(label != IGNORE_INDEX for label in row["labels"]) for row in split.rows])
        owners = predictions.example[np.maximum(ends - 1, 0).clip(max=len(predictions.example) - 1)]
    else:
        owners = np.arange(len(split.rows)).clip(max=count - 1)
    for row in owners[steering_order(len(split.rows))[:steered]]:
        uses[row] = "steering"
    if repeats is None and len(split.rows) == count:
        repeats = dict.fromkeys(_also_in_training(trainer, split), "training")
    for row, use in (repeats or {}).items():
        if row < count:
            uses[row] = use
    return replace(predictions, texts=predictions.texts | {USED: uses})


def _also_in_training(trainer: CalibratingTrainer, split: Split) -> list[int]:
    train = trainer.train_dataset
    if not hasattr(train, "__len__") or "input_ids" not in split.rows[0]:
        return []
    train_keys, keys = ((np.asarray(row["input_ids"]).tobytes() for row in rows) for rows in (train, split.rows))
    return repeated_rows(train_keys, list(keys))
