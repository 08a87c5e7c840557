"""Mark a split's rows that are never accepted, being far from the training data, or that support no promise."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import Subset

from hf_calib.calibration.drift import FEWEST_FAMILIAR_ROWS, MahalanobisDetector
from hf_calib.calibration.evidence import STEERING, TRAINING, Repeats, inputs_in, rows_for_a_repair
from hf_calib.calibration.record import Record
from hf_calib.calibration.results import Results, recurring_uses, uses_of
from hf_calib.data.models import is_seq2seq
from hf_calib.data.source import Source
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.metrics.duplicates import UNKNOWN, Fingerprint, exact_fingerprint, first_equals, text_fingerprint
from hf_calib.metrics.predictions import INPUT_KEY, USED, Predictions
from hf_calib.modeling.features import SeenStates, input_in, mean_states
from hf_calib.runs.promises import models_compared
from hf_calib.tasks.generation import Generation, real_tokens
from hf_calib.tasks.overlap import training_fingerprints
from hf_calib.tasks.runner import Preprocessed, Split
from hf_calib.tasks.task import Task
from hf_calib.trainer.setup import TrainerRunner
from hf_calib.trainer.stepper import steering_order
from hf_calib.types import Batch, Cell, Examples

_MOST_TEXTS, _MOST_OTHER_ROWS, _WIDEST = 1000, 500, 4096

Features = list[list[np.ndarray]]  # For each input, those of each of its parts.


def input_features(runner: TrainerRunner, task: Task, given: Preprocessed, seen: SeenStates) -> Features:
    """The features of the inputs, as `predict` would read them."""
    if not isinstance(task, Generation):
        return [[state] for state in _states(runner, runner.setup.plain_source(given.rows), seen)[0]]
    states = iter(_states(runner, Source(given.rows, task.collator(runner)), seen)[0])
    return [list(islice(states, len(each.parts) or 1)) for each in given.inputs]


def fitted_detector(
    runner: TrainerRunner, validation: Features, seen: SeenStates, was_trained: bool
) -> tuple[MahalanobisDetector, np.ndarray] | None:
    """A detector, and the validation rows' held-out distances. None for too few rows, or too many features."""
    states = np.array([part for parts in validation for part in parts])
    if len(validation) < FEWEST_FAMILIAR_ROWS or states.shape[1] > _WIDEST:
        return None
    (train, classes), earlier = _training_states(runner, seen), runner.record.familiarity
    # Means for each class came from training rows, and say more than these rows could.
    if train is None and earlier is not None and len(earlier.means) > 1 and not was_trained:
        detector, of_parts = earlier.with_limit(states)
    else:
        detector, of_parts = MahalanobisDetector.fit(states, train, classes)
    return detector, np.maximum.reduceat(of_parts, np.cumsum([0, *map(len, validation[:-1])]))


def _training_states(runner: TrainerRunner, seen: SeenStates) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The features of some training rows, and the rows' classes if each class has enough of them."""
    setup = runner.setup
    if setup.train_dataset is None:
        return None, None
    source = setup.plain_source(setup.train_dataset)
    if source.is_stream or len(source.dataset) < FEWEST_FAMILIAR_ROWS or "seq_lengths" in source.columns:
        return None, None
    most = _MOST_TEXTS if "input_ids" in source.columns else _MOST_OTHER_ROWS
    sample = source.subset(np.random.default_rng(0).permutation(len(source.dataset))[:most].tolist())
    has_answers = setup.model.can_generate() and not is_seq2seq(setup.model)
    states, labels = _states(runner, sample, seen, has_answers)
    # A class without a mean would be unfamiliar.
    has_classes = labels[0] is not None and np.bincount(labels, minlength=setup.model.config.num_labels).min() >= 5
    return np.stack(states), np.array(labels) if has_classes else None


def _states(
    runner: TrainerRunner, source: Source, seen: SeenStates, has_answers: bool = False
) -> tuple[list[np.ndarray], list[Cell]]:
    """Each row's features, and its class or None. The model runs only on a batch that has not been seen.

    Args:
        has_answers: The rows' tokens go on with an answer, which is left out.
    """

    def of_batch(numbers: list[int]) -> Iterable[tuple[np.ndarray, int | None]]:
        batch = runner.setup.on_device(source.collate(source.rows(numbers)))
        counted, labels = _prompts(batch) if has_answers else batch.get("attention_mask"), batch.get("labels")
        states: Any = [None] if input_in(batch) is None else seen.of(input_in(batch), counted)
        if any(state is None for state in states):
            states = mean_states(runner.model, batch, counted)
        is_class = labels is not None and labels.ndim == 1 and not labels.is_floating_point() and labels.min() >= 0
        return zip(states, batch["labels"].tolist() if is_class else [None] * len(states), strict=True)

    lengths = source.lengths(False).sum(1) if source.is_tokenised else np.zeros(len(source.dataset), int)
    states, labels = zip(*runner.map_batches(of_batch, range(len(source.dataset)), lengths.tolist()), strict=True)
    return list(states), list(labels)


def _prompts(batch: Batch) -> torch.Tensor:
    """The tokens before a row's last answer."""
    is_target = batch["labels"] != IGNORE_INDEX
    starts = is_target & ~is_target.roll(1, 1)
    places = torch.arange(is_target.shape[1], device=is_target.device)
    return (places < (places * starts).amax(1, keepdim=True)) & (batch["attention_mask"] != 0)


def repeats_in(runner: TrainerRunner, task: Task, split: Split) -> tuple[Repeats | None, list[Fingerprint] | None]:
    """For rows that no recipe has compared, by their tokens: those that recur, and the training rows' fingerprints."""
    if not hasattr(split.rows, "__len__"):
        return None, None
    train, texts = runner.setup.train_dataset, inputs_in(split.texts) if task.role == "text" else ()
    has_tokens = hasattr(train, "__len__") and isinstance(train[0], Mapping) and "input_ids" in train[0]
    if texts:
        training = training_fingerprints(getattr(runner.model, "name_or_path", None))
        if has_tokens:
            training = [*(training or ()), *map(text_fingerprint, inputs_in(task.decode(runner, train).texts))]
        # The start of a text would not be known again in the whole of it.
        is_whole = training and not (has_tokens and _look_truncated(train))
        return Repeats.among([*map(text_fingerprint, texts)], training), training if is_whole else None
    if has_tokens and _has_a_row_for_each_input(split):
        return Repeats.among(_of_tokens(split.rows), _of_tokens(train)), None
    return Repeats.among([UNKNOWN] * max(map(len, split.texts.values()), default=len(split.rows)), None), None


def _look_truncated(rows: Examples) -> bool:
    """Whether more than a few rows are as long as the longest."""
    lengths = np.array([len(real_tokens(row)) for row in rows])
    return (lengths == lengths.max()).sum() > max(1, 0.02 * len(lengths))


def _of_tokens(rows: Examples) -> list[Fingerprint]:
    return [exact_fingerprint(np.asarray(row["input_ids"]).tobytes()) for row in rows]


def with_uses(record: Record, predictions: Predictions, split: Split, repeats: Repeats) -> Predictions:
    """Say of each validation row whether training saw it, and which others are its near-duplicates."""
    count, uses = predictions.num_examples, [""] * predictions.num_examples
    for row in _steered_by_place(record, predictions, split) if repeats.steered is None else repeats.steered:
        uses[row] = STEERING
    if len(repeats.inputs) != count:  # A collator has joined or parted the rows.
        return replace(predictions, texts=predictions.texts | {USED: uses})
    for row in np.flatnonzero(repeats.is_trained_on).tolist():
        uses[row] = TRAINING
    keys = [*map(str, first_equals(repeats.inputs.tolist()))]
    return replace(predictions, texts=predictions.texts | {USED: uses, INPUT_KEY: keys})


def with_earlier_uses(folder: Path, split: Split, repeats: Repeats | None) -> tuple[Repeats | None, int]:
    """People add to the validation file of the run in `folder`. Its rows count for no more than they did there.

    Also returns how many models those rows chose among.
    """
    run = Results.load(folder, splits=["validation"])
    if "validation" not in run.predictions or not inputs_in(run.predictions["validation"].texts):
        return repeats, 1
    uses, texts = recurring_uses(run, split.texts), inputs_in(split.texts)
    repeats = repeats or Repeats.among([*map(text_fingerprint, texts)], None)
    trained, steered = ([row for row in uses if uses[row] == use] for use in (TRAINING, STEERING))
    is_trained_on = repeats.is_trained_on | np.isin(np.arange(len(repeats.inputs)), trained)
    repeats = Repeats(repeats.inputs, is_trained_on, steered if STEERING in uses_of(run) else None)
    return repeats, models_compared(run) if uses else 1


def dataset_for_a_repair(split: Split, repeats: Repeats | None) -> Any:
    if repeats is None or not _has_a_row_for_each_input(split):
        return split.rows
    uses, count = [TRAINING if is_trained_on else "" for is_trained_on in repeats.is_trained_on], len(split.rows)
    kept = rows_for_a_repair({**split.texts, USED: uses}, count)
    if len(kept) == count:
        return split.rows
    return split.rows.select(kept) if isinstance(split.rows, Dataset) else Subset(split.rows, kept.tolist())


def _has_a_row_for_each_input(split: Split) -> bool:
    """A long sentence to tag has several."""
    return all(len(texts) == len(split.rows) for texts in split.texts.values())


def _steered_by_place(record: Record, predictions: Predictions, split: Split) -> list[int]:
    steered, of_rows = record.task.get("steered_rows", (0, 0))
    if not steered or of_rows != len(split.rows):  # Any other validation data is fresh.
        return []
    if len(split.rows) != predictions.num_examples and predictions.example is not None:
        # A long sentence is several rows to the model.
        ends = np.cumsum([sum(label != IGNORE_INDEX for label in row["labels"]) for row in split.rows])
        owners = predictions.example[np.maximum(ends - 1, 0).clip(max=len(predictions.example) - 1)]
    else:
        owners = np.arange(len(split.rows)).clip(max=predictions.num_examples - 1)
    return owners[steering_order(len(split.rows))[:steered]].tolist()
