"""What a task needs of a model: a trainer and a saved model both give it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs.base import Repair

if TYPE_CHECKING:
    from hf_calib.metrics.scores import Scores


class RowLogits(NamedTuple):
    """An entry for each row. `labels` is None for rows that have none."""

    logits: Any
    labels: Any
    metrics: dict[str, float]


class ScoredRows(NamedTuple):
    """Metrics, and in the dataset's order each row's generated tokens (or None) and the scores of its targets."""

    metrics: dict[str, float]
    generated: np.ndarray | None
    scores: list[Scores]


class Scorer(Protocol):
    """From rows, as the model's collator takes them, to its outputs in the same order.

    Example:
        logits = scorer.predict_logits(split.rows).logits
    """

    model: Any
    processing_class: Any
    train_dataset: Any

    @property
    def record(self) -> Record: ...

    def predict_logits(self, dataset: Any, metric_key_prefix: str = "test") -> RowLogits:
        """For a model with few classes, whose logits fit in memory."""

    def score_rows(
        self,
        dataset: Any,
        metric_key_prefix: str = "test",
        *,
        repair: Repair | None = None,
    ) -> ScoredRows:
        """For a model of tokens: a few scores for each target."""

    def map_batches(
        self, compute: Callable[[list[Any]], Iterable[Any]], rows: Sequence[Any], lengths: Sequence[int]
    ) -> list[Any]:
        """For a task that runs the model itself: what `compute` says of each row, in batches of like length."""


# For each split: something for each row, and the rows' labels.
Described = dict[str, tuple[Any, np.ndarray]]


class TrainingData(Protocol):
    """A trainer's splits, "train" among them, for a cheap model to be fitted to."""

    datasets: Mapping[str, Any]

    @property
    def first_batch(self) -> Mapping[str, Any] | None:
        """None where the rows cannot be read one by one, as those of a stream."""

    def describe(self, of_batch: Callable[[Any], Any], most_training_rows: int | None) -> Described: ...
