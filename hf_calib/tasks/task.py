"""A task is the input side of one kind of model: it reads rows, and runs the model on them.

    rows → Task.preprocess → Task.forward → Outputs → answers

A validation split, a test split and a file to predict all take that way. Importing a task must not import torch, since
`hf-calib report` runs no model, so a method that needs it imports its own helpers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, TEXT_NAMES, candidates, cell_named, joined, names_for
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.inputs import Inputs, inputs_in_memory, open_inputs
from hf_calib.io.labels import class_key, counted_classes, spelling
from hf_calib.metrics.predictions import OTHER_CLASS, REASON, Predictions
from hf_calib.outputs.base import Outputs, Reference
from hf_calib.outputs.classes import NO_CLASS, ClassOutputs
from hf_calib.tasks.options import RecipeOptions
from hf_calib.tasks.rules import rejection_reason
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.types import Cell, Cells, Collator, Example, Examples, Json, Processor

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Seq2SeqTrainingArguments

TASKS: dict[str, type[Task]] = {}
_USUAL_LENGTH = 512


class LoadedModel(NamedTuple):
    """What `Task.load_model` gives. `learning_rate` is one that suits the model, where the task knows of one.

    Example:
        LoadedModel(Stars(max_length=256), model, tokenizer)
    """

    task: Task
    model: PreTrainedModel
    processor: Processor
    learning_rate: float | None = None


@dataclass(frozen=True)
class Task:
    """As it stands, it reads a text and gives it a class. A subclass changes what does not suit it.

    A subclass with a `name` registers itself. Its fields are stored with a run, and `predict` gets them back.

    Attributes:
        input_columns: The names that the input's column may have.
        max_length: The most tokens of an input.
        prefix: Text that is put before each input.
        head_has_bias: Without one, weights can hold no repair but a temperature.
        joined_columns: Further columns, whose text follows the input's.
        pair_column: The second text of a pair.
        group_column: Rows that agree in it, such as one customer's, are not independent.
        data_flags: The recipe's flags that said how to read the rows, such as `label_column`.
        can_fold: False where the repair is not of the model's own logits, so that only `predict` can apply it.

    Example:
        @dataclass(frozen=True)
        class Stars(Task):
            name = "stars"

            def references(self, loaded, cells, inputs):
                return [cell.count("*") - 1 if cell else None for cell in cells]
    """

    name: ClassVar[str] = "classes"
    outputs: ClassVar[type[Outputs]] = ClassOutputs
    options: ClassVar[type[RecipeOptions]] = RecipeOptions
    role: ClassVar[str] = "text"  # What the input's column holds: text, image or audio.
    reference_flags: ClassVar[tuple[str, ...]] = ("label_column",)  # Those that name the column of right answers.
    reference_column: ClassVar[str] = "label"  # Its name otherwise, in a file that is written to be labelled.
    unlabelled: ClassVar[str | None] = None  # What its cells hold at first, where a blank one would be an answer.
    supports_ood_detection: ClassVar[bool] = True  # The model reads each row once, so its features show a stranger.
    # For the model card: the Hub's name for the task, code that runs the model, and what that gives a pipeline.
    hub_task: ClassVar[str] = "other"
    usage: ClassVar[str] = """from transformers import $model_class, AutoProcessor

processor = AutoProcessor.from_pretrained($location)
model = $model_class.from_pretrained($location)"""
    pipeline_input: ClassVar[str] = ""

    input_columns: list[str] | None = None
    max_length: int | None = None
    prefix: str | None = None
    head_has_bias: bool = True
    max_new_tokens: int | None = None
    joined_columns: list[str] | None = None
    pair_column: str | None = None
    group_column: str | None = None
    data_flags: Json | None = None
    can_fold: bool = field(default=True, init=False)

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    # Training. `options` is of the class that the task names as its own.

    @classmethod
    def load_dataset(cls, options: Any) -> Data:
        """Each split that the flags name, as a table."""
        from hf_calib.tasks.splits import read_tables

        return Data(read_tables(options, text=TEXT_NAMES, label=LABEL_NAMES))

    @classmethod
    def load_model(cls, options: Any, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        """The model that the flags name or describe, and the task with the settings that suit it."""
        raise InputError(f"The task {cls.name!r} cannot load a model. Give it a method load_model.")

    def encode(self, loaded: Loaded, data: Data, options: Any, args: Seq2SeqTrainingArguments) -> Encoded:
        """The tables as rows with labels, to train on and to measure."""
        splits = {}
        for name, table in data.tables.items():
            texts = table["text"][:]
            labels = self.references(loaded, table["label"][:], self.open_inputs(texts))
            inputs = [self.preprocess(loaded, text, {}, Path()) for text in texts]
            rows = [{**given.row, "labels": label} for given, label in zip(inputs, labels, strict=True)]
            splits[name] = Split(rows, {"input": texts})
        return Encoded(splits.pop("train").rows if "train" in splits else None, splits)

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        """Rows that a script has encoded itself, with their texts read back from the tokens."""
        return Split(rows, decoded_columns(loaded, rows, input="input_ids"))

    # Predicting.

    def adapted_to(self, runner: Runner, splits: Mapping[str, Split]) -> Self:
        """With any settings that were left open, as the model and the splits to measure, if any, show them."""
        return self

    def open_inputs(self, rows: Path | Examples, columns: Sequence[str] = (), form: FileFormat = UTF_8) -> Inputs:
        """A file, or a program's rows. `columns` are those that the user names, in place of the trained ones."""
        first, *more = columns or ["", *(self.joined_columns or ())]
        if isinstance(rows, Path):
            inputs = open_inputs(rows, names_for(first, self._input_names()), bool(first), self.role, form)
        else:
            inputs = inputs_in_memory(rows, self._input_names(), self.role)
            more = more if len(inputs.table.header) > 1 else []
        for name in [*more, *filter(None, [self.pair_column])]:
            if not candidates(inputs.table.header, [name]):
                raise InputError(
                    f"{inputs.table.path} has no column {name!r}, which the model reads too. Add it, or name the "
                    "columns with --text_column and --text_pair_column."
                )
        return replace(inputs, joined=tuple(more), reference_names=self._reference_names())

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        """One input, from its cell and the rest of its row. If it cannot be used, an `InputError` says why."""
        if self.pair_column is None:
            return self._tokenized(loaded, text_in(cell))
        if is_blank(second := cell_named(others, self.pair_column)):
            raise InputError(f"its {self.pair_column} is blank")
        return self._tokenized(loaded, text_in(cell), text_in(second))

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        """`preprocess` for the rows of a split, which are encoded already."""
        rows, texts, tokenizer = split.rows, split.texts.get("input", []), loaded.processor
        has_texts = self.role == "text" and hasattr(rows, "__len__") and 0 < len(texts) == len(rows)
        if not has_texts or not hasattr(tokenizer, "all_special_ids") or "input_ids" not in rows[0]:
            return Preprocessed(rows, [])
        limit, inputs = self._length_limit(loaded), []
        for row, text in zip(rows, texts, strict=True):
            tokens = [token for token in np.asarray(row["input_ids"]).tolist() if token != tokenizer.pad_token_id]
            if len(tokens) >= limit:  # Only the text shows whether it was cut.
                inputs.append(self._tokenized(loaded, text))
            else:
                inputs.append(self._input(loaded, {"input_ids": tokens}, text, was_cut=False))
        return Preprocessed(rows, inputs)

    def collator(self, loaded: Loaded) -> Collator:
        """It makes a batch of the rows that `preprocess` gives."""
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(loaded.processor)

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        """What the model says of each input, beside any labels that the rows have.

        Logits are kept as they are. Where they are too large to keep, the scores are those under `repair`.
        """
        logits, labels = runner.predict_logits(given.rows)
        return class_predictions(np.stack(logits), labels, self.class_names(runner))

    def class_names(self, loaded: Loaded) -> dict[int, str]:
        from hf_calib.data.models import without_wrappers

        config = getattr(without_wrappers(loaded.model), "config", None)
        return dict(getattr(config, "id2label", None) or {})

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        """Each row's right answer as its `outputs` take one, or None where it has none.

        `cells` are those of the column of right answers, and all None if there is no such column. As in the recipes,
        labels may count the classes, and −1 hides one.
        """
        names = [name for _, name in sorted(self.class_names(loaded).items())]
        keys = {*map(class_key, names)}
        given = {*map(class_key, cells)} - ({"", "-1"} - keys)
        if given and not given & keys:
            if not (numbers := counted_classes(given, names)):
                raise InputError(no_known_label(given, names))
            return [numbers.get(class_key(cell)) for cell in cells]
        exact = {spelling(name): number for number, name in enumerate(names)}
        loose = {class_key(name): number for number, name in enumerate(names)}
        return [
            exact.get(spelling(cell), loose.get(class_key(cell), NO_CLASS)) if class_key(cell) in given else None
            for cell in cells
        ]

    # What a run stores.

    def settings(self) -> Json:
        """Its name, and each field that is not at its default."""
        values = ((each, getattr(self, each.name)) for each in fields(self) if each.init)
        return {"name": self.name} | {each.name: value for each, value in values if value != each.default}

    def flags(self) -> Json:
        """The flags with which `load_dataset` and `load_model` would make this task again, for fresh rows."""
        return {}

    def card_facts(self) -> Json:
        """Arguments of the stock `create_model_card`, and an `example_input`."""
        return {}

    def _input_names(self) -> list[str]:
        return self.input_columns or list(TEXT_NAMES)

    def _reference_names(self) -> list[str]:
        return list(LABEL_NAMES)

    def _length_limit(self, loaded: Loaded, reserved: int = 0) -> int:
        """The most tokens of an input, where so many of the model's positions are `reserved`."""
        return min(self.max_length or _USUAL_LENGTH, positions_of(loaded) - reserved)

    def _tokenized(self, loaded: Loaded, text: str, second: str | None = None) -> Input:
        from hf_calib.data.text import truncated

        texts = {"text": [f"{self.prefix or ''}{text}"]} | ({"text_pair": [second]} if second else {})
        columns, (was_cut,) = truncated(loaded.processor, self._length_limit(loaded), **texts)
        return self._input(loaded, {name: rows[0] for name, rows in columns.items()}, joined([text, second]), was_cut)

    def _input(self, loaded: Loaded, row: Example, value: Cell, was_cut: bool) -> Input:
        return Input(row, value, rejection_reason(loaded.processor, row["input_ids"], value, was_cut, self.prefix))


TASKS[Task.name] = Task


def predict_rows(task: Task, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
    """The one way from inputs to predictions. An input's own reason for refusal comes before that of its output."""
    predictions = task.forward(runner, given, repair)
    reasons = [each.reason for each in given.inputs]
    if not any(reasons):
        return predictions
    of_outputs = predictions.texts.get(REASON, [""] * len(reasons))
    merged = [reason or of_output for reason, of_output in zip(reasons, of_outputs, strict=True)]
    return replace(predictions, texts=predictions.texts | {REASON: merged})


def class_predictions(logits: np.ndarray, labels: np.ndarray | None, names: dict[int, str]) -> Predictions:
    """A row whose label is negative has no class of the model's. It is marked, and stands under the least likely."""
    labels = np.zeros(len(logits), int) if labels is None else hard_labels(labels)
    texts = {OTHER_CLASS: ["none" if label < 0 else "" for label in labels]} if labels.min() < 0 else {}
    return Predictions.from_logits(
        logits, np.where(labels < 0, logits.argmin(1), labels), class_names=names, texts=texts
    )


def hard_labels(labels: np.ndarray) -> np.ndarray:
    """A soft label counts as its likeliest class."""
    return labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()


def no_known_label(given: set[str], names: Sequence[str]) -> str:
    return (
        f"The labels, such as {min(given)!r}, are none of the model's, such as {names[0]!r}. Name them as in "
        "training, or give their column as --label_column."
    )


def positions_of(loaded: Loaded) -> int:
    """The most tokens that the model can read at once."""
    from hf_calib.data.models import position_limit

    return min(position_limit(loaded.model) or 10**9, loaded.processor.model_max_length)


def trained_reference_column(task: Task) -> str | None:
    """The column of right answers that the recipe was told, if it was told one."""
    given = task.data_flags or {}
    return next((given[flag] for flag in task.reference_flags if flag in given), None)


def text_flags(task: Task) -> Json:
    """The flags that name the columns and the length of a task's texts."""
    columns = None
    if task.input_columns and len(task.input_columns) == 1:
        columns = [*task.input_columns, *(task.joined_columns or ())]
    return {"text_column": columns, "text_pair_column": task.pair_column, "max_seq_length": task.max_length}


def is_blank(cell: Cell) -> bool:
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )


def text_in(cell: Cell) -> str:
    if not isinstance(cell, str | int | float | date | time | Decimal):
        raise InputError("it is not text")
    return str(cell).encode("utf-8", "replace").decode()  # JSON may hold half of a surrogate pair.


def decoded_columns(loaded: Loaded, rows: Examples, **columns: str) -> dict[str, list[str]]:
    """Each named column of tokens as text. Empty without a tokenizer or such columns."""
    from hf_calib.modeling.generation import decoded

    tokenizer = loaded.processor
    if not hasattr(tokenizer, "batch_decode") or not {*columns.values()} <= next(iter(rows)).keys():
        return {}
    return {
        name: decoded(tokenizer, [[token for token in row[column] if token >= 0] for row in rows])
        for name, column in columns.items()
    }
