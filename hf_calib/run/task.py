"""A task holds all that is particular to one kind of model. This is its interface, with the usual behaviour.

Importing a task must not import torch, since `hf-calib report` runs no model. So a method that runs one imports what
it needs itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import NEEDS_MIN_QUALITY, Request
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES, candidates, cell_named, joined, names_for
from hf_calib.io.formats import FileFormat
from hf_calib.io.unlabelled import Inputs, open_inputs
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import Learning, learning_by_accuracy
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.tables import Table, mistakes_table
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer, TrainingData

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

TASKS: dict[str, type["Task"]] = {}
Answer = dict[str, Any]
_USUAL_LENGTH = 512


@dataclass(frozen=True)
class Split:
    """A split's rows as the model takes them, and beside each row what people read.

    Attributes:
        texts: `input` for a classifier; `source` and `reference` for translation; `text` for a language model.
        columns: The file's other columns, for `report --by`.
        lines: For aligned files, the line that each row came from.

    Example:
        Split(tokenised_rows, {"input": texts})
    """

    rows: Any
    texts: Mapping[str, list[str]] = field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] | None = None


class Measurement(NamedTuple):
    """What the model's pass over a split gave. `metrics` are those that its predictions cannot give again.

    Example:
        Measurement(metrics, Predictions.from_logits(logits, labels))
    """

    metrics: dict[str, Any]
    predictions: Predictions


class Input(NamedTuple):
    """One row to predict: as the collator takes it, and as the task read it.

    Example:
        Input({"input_ids": tokenizer(text).input_ids}, text)
    """

    row: Any
    value: Any = None
    was_cut: bool = False


class Baseline(NamedTuple):
    """What a cheap model says of each split but the training data, as `Predictions.baseline` holds it."""

    name: str
    outputs: dict[str, np.ndarray]


@dataclass
class Task:
    """A subclass with a `name` registers itself. Its fields are stored with a run, and `predict` gets them back.

    A new task gives `measure`, `outputs` and `answer`, and changes whatever else does not suit it.

    Attributes:
        input_columns: The names that the input's column may have.
        joined_columns: Further columns, whose text follows the input's.
        pair_column: The second text of a pair.
        group_column: Rows that agree in it, such as one customer's, are not independent.
        max_length: The most tokens of an input.
        prefix: Text that is put before each input.
        head_has_bias: Without one, weights can hold no repair but a temperature.

    Example:
        @dataclass
        class Stars(TextClasses):
            name = "stars"

            def answer(self, scorer, given, output, calibration):
                return super().answer(scorer, given, output, calibration) | {"prediction": "*" * (1 + output.argmax())}
    """

    name: ClassVar[str] = "other"
    kind: ClassVar[str] = "classes"  # How its predictions are stored; see docs/formats.md.
    keeps_logits: ClassVar[bool] = True  # So that a repair can be fitted and applied without the model.
    several_labels: ClassVar[bool] = False
    role: ClassVar[str] = "text"  # What the input's column holds.
    unit: ClassVar[str] = "examples"  # What its accuracy counts.
    headline: ClassVar[tuple[str, ...]] = ("accuracy", "confidence", "ece", "nll", "macro_f1")
    stored_metrics: ClassVar[tuple[str, ...]] = ()  # In `all_results.json`, beside those of every task.
    compared_metrics: ClassVar[tuple[str, ...]] = ()  # In `hf-calib compare`, likewise.
    study_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "nll", "ece")
    study_pick: ClassVar[str] = "nll"
    hub_task: ClassVar[str] = "other"
    usage: ClassVar[str] = """from transformers import $model_class, AutoProcessor

processor = AutoProcessor.from_pretrained($location)
model = $model_class.from_pretrained($location)"""

    input_columns: list[str] | None = None
    max_length: int | None = None
    prefix: str | None = None
    head_has_bias: bool = True
    max_new_tokens: int | None = None
    joined_columns: list[str] | None = None
    pair_column: str | None = None
    group_column: str | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    # Which task a model or a file has, where no record names it.

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return False

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{each.name: settings[each.name] for each in fields(cls) if each.name in settings})

    def settings(self) -> dict[str, Any]:
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {"name": self.name} | {each.name: value for each, value in values if value != each.default}

    # Measuring a split with the model.

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        """For rows that are tokenised already: with their texts, decoded again."""
        return {name: Split(rows, decoded_columns(scorer, rows, input="input_ids")) for name, rows in datasets.items()}

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        raise InputError("A report needs a softmax over single labels, which this model does not have.")

    def measure_under(self, scorer: Scorer, split: Split, prefix: str, repair: Repair) -> Measurement:
        return Measurement({}, repair.repaired(self.measure(scorer, split, prefix).predictions))

    def measure_before_training(self, scorer: Scorer, split: Split) -> dict[str, Any]:
        return scorer.score_rows(split.rows, "before", repair=Repair()).metrics

    def baseline(self, scorer: Scorer, data: TrainingData) -> Baseline | None:
        return None

    def output_files(self, name: str, split: Split, predictions: Predictions) -> dict[str, str]:
        """Text files that a run keeps beside the split's predictions."""
        return {}

    # Fitting and deciding.

    def check_early(self, request: Request) -> None:
        """Refuse, before training, what no predictions of this task would allow."""

    def check(self, request: Request, predictions: Predictions) -> None:
        """Refuse what cannot be fitted to these."""
        self.check_early(request)
        if request.threshold_rule is not None and not self.measures(predictions).judges_positives:
            raise InputError("A threshold needs the probabilities of exactly two classes.")
        if request.coverage is not None and (predictions.probs is None or predictions.is_grouped):
            raise InputError("--coverage needs the probability of every class of a classifier. Here, use --max_error.")
        if request.max_error is not None and (predictions.sentences is None) != (request.min_quality is None):
            raise InputError(NEEDS_MIN_QUALITY)

    def repair_method(self, asked: str) -> str:
        return asked

    def fit_decisions(
        self, calibration: Calibration, request: Request, validation: Predictions, reserved: Predictions | None
    ) -> Calibration:
        """With the thresholds that the task's decisions need, under the calibration's repair."""
        return calibration

    def decide(self, predictions: Predictions, calibration: Calibration) -> np.ndarray | None:
        """The class that the thresholds give each target. None where the likeliest class is the answer."""
        return None

    def risks(
        self, repaired: Predictions, threshold: float | None, min_quality: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each example that could be accepted or not: its confidence, and whether it is wrong."""
        decided, confidence = repaired.answers(threshold)
        return confidence, decided != repaired.labels

    # The report.

    def measures(self, predictions: Predictions) -> type[Measures]:
        return Measures

    def add_details(self, analysis: Analysis) -> None:
        """Figures for each class or label, and notes."""

    def learning(self, analysis: Analysis) -> Learning:
        return learning_by_accuracy(analysis, self.unit)

    def in_plain_words(self, predictions: Predictions, said: str, happened: str) -> str:
        return f"When it says {said}, it is right {happened} of the time."

    def findings(self, analysis: Analysis) -> list[Finding]:
        """Its own questions, which follow that of the repair."""
        return []

    def sections(self, analysis: Analysis) -> list[Section]:
        """Its own part of the page."""
        return [mistakes_section(mistakes_table(analysis.shipped, analysis.calibration.repaired_threshold))]

    def terminal_tables(self, analysis: Analysis) -> list[Table]:
        return []

    def card_notes(self, calibration: Calibration) -> list[str]:
        """Paragraphs of Markdown on how to act on the model's outputs."""
        return []

    # Exporting.

    @property
    def can_fold(self) -> bool:
        """False where the repair is not of the model's own logits, so that only `predict` can apply it."""
        return True

    def repairs_to_fold(self, calibration: Calibration) -> list[Repair]:
        """Those that weights can hold, best first."""
        affines = ((repair, repair.affine()) for repair in (calibration.remaining_repair, *calibration.fallbacks))
        fit = [repair for repair, affine in affines if affine and (affine.bias is None or self.head_has_bias)]
        return fit or [Repair()]

    def sample_batch(self, model: "SavedModel", texts: list[str]) -> dict[str, Any]:
        """Real inputs to check a fold on. `texts` are some of the run's own, if it has any."""
        return model.batch([self.tokenised(model, text).row for text in texts])

    def exported(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        """The predictions as weights that hold `repair` would make them, if that is known."""
        return repair.repaired(predictions)

    def for_guarantees(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        """The same, for setting guarantees on, which is worth running the model again."""
        return self.exported(model, predictions, repair)

    # Predicting.

    def prepare(self, scorer: Scorer, validation: Predictions | None) -> None:
        """Before the first input is read."""

    def usual_columns(self) -> list[str]:
        return self.input_columns or list(TEXT_NAMES)

    def open_inputs(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        """`columns` are those that the user names, in place of the ones that the model was trained on."""
        first, *more = columns or ["", *(self.joined_columns or ())]
        inputs = open_inputs(path, names_for(first, self.usual_columns()), bool(first), self.role, form)
        for name in [*more, *filter(None, [self.pair_column])]:
            if not candidates(inputs.table.header, [name]):
                raise InputError(
                    f"{path} has no column {name!r}, which the model reads too. Add it, or name the columns with "
                    "--text_column and --text_pair_column."
                )
        return replace(inputs, joined=tuple(more))

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        """One input, from its cell and the rest of its row. If it cannot be used, the `InputError` says why."""
        if self.pair_column is None:
            return self.tokenised(scorer, text_in(cell))
        if not str(second := cell_named(others, self.pair_column) or "").strip():
            raise InputError(f"its {self.pair_column} is blank")
        return self.tokenised(scorer, text_in(cell), text_in(second))

    def length_limit(self, scorer: Scorer, reserved: int = 0) -> int:
        """The most tokens of an input, where so many of the model's positions are `reserved`."""
        from hf_calib.data.models import position_limit

        positions = min(position_limit(scorer.model) or 10**9, scorer.processing_class.model_max_length)
        return min(self.max_length or _USUAL_LENGTH, positions - reserved)

    def tokenised(self, scorer: Scorer, text: str, second: str | None = None) -> Input:
        from hf_calib.data.text import bare

        tokenizer, limit = scorer.processing_class, self.length_limit(scorer)
        texts = bare([f"{self.prefix or ''}{text}", *filter(None, [second])], tokenizer)
        encoded = tokenizer(*texts, verbose=False)
        if was_cut := len(encoded.input_ids) > limit:
            encoded = tokenizer(*texts, truncation=True, max_length=limit)
        # A pair needs its token types too.
        return Input(dict(encoded) if second else {"input_ids": encoded.input_ids}, joined([text, second]), was_cut)

    def collator(self, scorer: Scorer) -> Callable[[list[Any]], Any]:
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(scorer.processing_class)

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        """What the model says of each input of a batch, under the repair."""
        raise InputError(
            "predict runs classifiers, language models and models that translate or transcribe, and this is a "
            f"{type(scorer.model).__name__}."
        )

    def answer(self, scorer: Scorer, given: Input, output: Any, calibration: Calibration) -> Answer:
        """A row's new cells: its `prediction` and `confidence`, and any of the task's own; or else a `reason`."""
        return output

    def answer_columns(self, scorer: Scorer) -> dict[str, pa.DataType]:
        """The type of each cell of an answer that is not the usual one."""
        return {}

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        """What `predict` says of its columns."""
        return []


TASKS[Task.name] = Task


def text_in(cell: Any) -> str:
    if not isinstance(cell, str | int | float):
        raise InputError("it is not text")
    return str(cell).encode("utf-8", "replace").decode()  # JSON may hold half of a surrogate pair.


def decoded_columns(scorer: Scorer, rows: Any, **columns: str) -> dict[str, list[str]]:
    """Each named column of tokens as text. Empty without a tokenizer or such columns."""
    from hf_calib.modeling.generation import decoded

    tokenizer = scorer.processing_class
    if not hasattr(tokenizer, "batch_decode") or not {*columns.values()} <= next(iter(rows)).keys():
        return {}
    return {
        name: decoded(tokenizer, [[token for token in row[column] if token >= 0] for row in rows])
        for name, column in columns.items()
    }
