"""What a task is given and gives back: data, a loaded model, and something that runs the model on rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from hf_calib.calibration.repairs import Desmoothing
from hf_calib.types import Cell, Collator, Example, Examples, Json, Processor, Result, Settings

if TYPE_CHECKING:
    from datasets import Dataset
    from torch import Tensor
    from transformers import PreTrainedModel

    from hf_calib.metrics.meter import Scores


@dataclass(frozen=True)
class Data:
    """A task's data as it was read, before any model is known.

    Attributes:
        tables: By split: "train", "validation" and "test".
        input_column: The one in which a repeated input shows, if there is one.
        input_name: One of its cells in words, for a warning.
        is_running_text: The rows follow each other, so held-out ones are taken from the end.
        class_names: A classifier's classes, labels or tags.
        settings: The fields of the task that follow from the data.
        sample_name: For the card, where the data is a bundled sample.

    Example:
        Data(read_tables(options, text="review", label="stars"))
    """

    tables: dict[str, Dataset]
    input_column: str = "text"
    input_name: str = "a text"
    is_running_text: bool = False
    class_names: list[str] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    sample_name: str | None = None


@dataclass(frozen=True)
class Split:
    """A split's rows as the model takes them, and beside each row what people read.

    Attributes:
        texts: `input` for a classifier; `source` and `reference` for translation; `text` for a language model.
        columns: The file's other columns, for `report --by`.
        lines: For aligned files, the line that each row came from.
        whole_inputs: By row, the input of those that were cut to make room for their answer.

    Example:
        Split(tokenised_rows, {"input": texts})
    """

    rows: Examples
    texts: Mapping[str, list[str]] = field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] | None = None
    whole_inputs: Mapping[int, Cell] = field(default_factory=dict)


@dataclass(frozen=True)
class Encoded:
    """What a trainer is given of the data.

    Attributes:
        splits: Those to measure.
        collator: For training. None leaves it to the trainer.
        prior: What a flag says to smooth toward.

    Example:
        Encoded(training_rows, {"validation": Split(validation_rows)})
    """

    train: Examples
    splits: dict[str, Split]
    collator: Collator | None = None
    compute_metrics: Callable[..., Json] | None = None
    prior: Tensor | None = None

    @property
    def validation(self) -> Examples:
        return self.splits["validation"].rows if "validation" in self.splits else None


class Input(NamedTuple):
    """One row to predict.

    Attributes:
        row: As the collator takes it.
        value: As the task read it, such as a text.
        reason: Why no answer to it may be accepted, if there is a reason.
        parts: The model reads these in place of `row`, as a translator does sentences.
        fingerprint: What shows its near-duplicates, where the text of `value` does not.
        direction: For a translator of several, the number of its own.

    Example:
        Input({"input_ids": tokenizer(text).input_ids}, text)
    """

    row: Example
    value: Cell = None
    reason: str = ""
    parts: Sequence[Input] = ()
    fingerprint: np.ndarray | None = None
    direction: int = 0


class Preprocessed(NamedTuple):
    """Some inputs, and the `rows` that the model reads for them. A stream has rows alone."""

    rows: Examples
    inputs: Sequence[Input]

    @classmethod
    def of(cls, inputs: Sequence[Input]) -> Preprocessed:
        return cls([part.row for given in inputs for part in given.parts or [given]], inputs)


class ScoredRows(NamedTuple):
    """Metrics, and in the dataset's order each row's generated tokens (or None) and the scores of its targets."""

    metrics: dict[str, float]
    generated: np.ndarray | None
    scores: list[Scores]


class Loaded(Protocol):
    """A model with its tokenizer or processor."""

    @property
    def model(self) -> PreTrainedModel: ...

    @property
    def processor(self) -> Processor: ...


class Runner(Loaded, Protocol):
    """Runs the model on rows, and keeps their order. There is one for a saved model, and one for a trainer's."""

    @property
    def generation_settings(self) -> Settings:
        """The settings for `generate` among a trainer's arguments, which outrank the model's own."""

    def desmoothing(self) -> Desmoothing:
        """The repair that undoes the smoothing that the model was trained with."""

    def predict_logits(self, rows: Examples) -> tuple[Sequence[np.ndarray], Any]:
        """Each row's logits, and the rows' labels or None. It is for a model with few classes."""

    def map_batches(
        self, compute: Callable[[list[Example]], Iterable[Result]], rows: Sequence[Example], lengths: Sequence[int]
    ) -> list[Result]:
        """What `compute` says of each row, in batches of like length. It is for a task that calls the model itself."""
