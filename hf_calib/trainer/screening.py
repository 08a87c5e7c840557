"""Mark a split's rows that are far from the training data, and so are never accepted."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hf_calib.calibration.familiarity import FEWEST_FAMILIAR_ROWS, Familiarity
from hf_calib.data.models import is_seq2seq
from hf_calib.data.source import Source
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.modeling.sharding import is_split
from hf_calib.modeling.states import SeenStates, input_in, mean_states, reader_of
from hf_calib.run import ranks
from hf_calib.run.task import Split, Task
from hf_calib.trainer.training_data import TrainerData

if TYPE_CHECKING:
    from hf_calib.trainer.calibrator import CalibratingTrainer

_MOST_TEXTS, _MOST_OTHER_ROWS, _WIDEST = 1000, 500, 4096


def watches_inputs(trainer: CalibratingTrainer, task: Task, splits: Mapping[str, Split]) -> bool:
    # The reader may be called alone, which a sharded model does not allow.
    return not is_split(trainer) and task.watches_inputs(splits) and reader_of(trainer.model) is not None


def unfamiliar_rows(
    trainer: CalibratingTrainer, task: Task, splits: Mapping[str, Split], seen: SeenStates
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
    states = {name: _input_states(trainer, task, sources.source(name), splits[name], seen) for name in splits}
    distances = {}
    if fits and states["validation"].shape[1] <= _WIDEST:
        (train, classes), earlier = _training_states(trainer, sources, seen), trainer.record.familiarity
        # Means for each class came from training rows, and say more than these rows could.
        if train is None and earlier is not None and len(earlier.means) > 1 and not trainer.state.global_step:
            familiarity, distances["validation"] = earlier.with_limit(states["validation"])
        else:
            familiarity, distances["validation"] = Familiarity.fit(states["validation"], train, classes)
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


def _input_states(
    trainer: CalibratingTrainer, task: Task, source: Source, split: Split, seen: SeenStates
) -> np.ndarray:
    """As `predict` will find them, which cuts no input to make room for its answer."""
    states = _states(trainer, source, seen)[0]
    for number, cell in split.uncut.items():
        tokens = task.read(trainer, cell, {}, Path()).row["input_ids"]
        batch = trainer._on_device({"input_ids": torch.tensor([tokens])})
        (state,) = seen.of(batch["input_ids"])
        states[number] = mean_states(trainer.model, batch, None)[0] if state is None else state
    return states


def _prompts(batch: Mapping[str, Any]) -> torch.Tensor:
    """The tokens before a row's last answer."""
    is_target = batch["labels"] != IGNORE_INDEX
    starts = is_target & ~is_target.roll(1, 1)
    places = torch.arange(is_target.shape[1], device=is_target.device)
    return (places < (places * starts).amax(1, keepdim=True)) & (batch["attention_mask"] != 0)
