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
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, TEXT_NAMES, candidates, cell_named, joined, names_for
from hf_calib.io.formats import FileFormat
from hf_calib.io.labels import class_key
from hf_calib.io.unlabelled import Inputs, open_inputs
from hf_calib.metrics.answers import Answers
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import OTHER_CLASS, REASON, Predictions
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import Learning, learning_by_accuracy
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.tables import Table, mistakes_table
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.reasons import UNFAMILIAR, input_fault
from hf_calib.run.scorer import Scorer, TrainingData
from hf_calib.run.views import repaired

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

TASKS: dict[str, type["Task"]] = {}
Answer = dict[str, Any]
ANSWERS = "answers"
_USUAL_LENGTH = 512


@dataclass(frozen=True)
class Split:
    """A split's rows as the model takes them, and beside each row what people read.

    Attributes:
        texts: `input` for a classifier; `source` and `reference` for translation; `text` for a language model.
        columns: The file's other columns, for `report --by`.
        lines: For aligned files, the line that each row came from.
        uncut: By row, the whole input of those that were cut to make room for their answer.

    Example:
        Split(tokenised_rows, {"input": texts})
    """

    rows: Any
    texts: Mapping[str, list[str]] = field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] | None = None
    uncut: Mapping[int, Any] = field(default_factory=dict)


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
        data_flags: The recipe's flags that said how to read the rows, such as `label_column`.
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
    noun: ClassVar[str] = "answers"  # What `p_correct` and a promise are of.
    levels: ClassVar[tuple[str, ...]] = (ANSWERS,)  # Those, and any parts or wholes that get a `p_correct` too.
    recipe: ClassVar[str] = ""  # The one that `hf-calib calibrate` runs.
    truth_flags: ClassVar[tuple[str, ...]] = ("label_column",)  # Those of its flags that name the right answers.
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
    data_flags: dict[str, Any] | None = None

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

    def check_splits(self, request: Request, splits: Mapping[str, Split]) -> None:
        """The same, once the data is known."""

    def check(self, request: Request, predictions: Predictions) -> None:
        """Refuse what cannot be fitted to these."""
        self.check_early(request)
        if request.threshold_rule is not None and not self.measures(predictions).judges_positives:
            raise InputError("A threshold needs the probabilities of exactly two classes.")
        if request.coverage is not None and (predictions.probs is None or predictions.is_grouped):
            raise InputError("--coverage needs the probability of every class of a classifier. Here, use --max_error.")
        if request.names_grader and predictions.sentences is None:
            raise InputError(
                "--grader, --min_quality and --correct_column are for generated text, and there is none here."
            )

    def is_harmed_by(self, repair: Repair, validation: Predictions) -> bool:
        """Whether a repair that suits its targets makes its answers worse."""
        return False

    def repair_method(self, asked: str) -> str:
        return asked

    def fit_decisions(
        self, calibration: Calibration, request: Request, validation: Predictions, unseen: Predictions | None
    ) -> Calibration:
        """With the thresholds that its decisions need. A promised one is set on the `unseen` rows."""
        return calibration

    def decide(self, predictions: Predictions, calibration: Calibration) -> np.ndarray | None:
        """The class that the thresholds give each target. None where the likeliest class is the answer."""
        return None

    def grader(self, request: Request, stored: Calibration, predictions: Predictions) -> Grader | None:
        """What counts as right, where that is open."""
        return None

    def graded(self, predictions: Predictions, grader: Grader | None) -> Predictions:
        return predictions

    def answers(self, predictions: Predictions, calibration: Calibration, level: str = ANSWERS) -> Answers | None:
        """What people would act on, under the calibration, and whether each is right. None where that is unknown."""
        if predictions.is_grouped:
            return None
        decided, confidence = repaired(predictions, calibration).answers(calibration.repaired_threshold)
        is_right = decided == predictions.labels
        if OTHER_CLASS in predictions.texts:
            is_right &= np.array(predictions.texts[OTHER_CLASS]) == ""
        return Answers.of(confidence, is_right)

    def judged_answers(
        self, predictions: Predictions, calibration: Calibration, level: str = ANSWERS
    ) -> Answers | None:
        """With the rows' reasons for refusal."""
        answers = self.answers(predictions, calibration, level)
        if answers is None or REASON not in predictions.texts:
            return answers
        reasons = np.array(predictions.texts[REASON], object)[answers.example]
        return replace(
            answers, refused=reasons != "", broken=(reasons != "") & (reasons != UNFAMILIAR) & (not self.keeps_logits)
        )

    def input_faults(self, scorer: Scorer, split: Split) -> list[str] | None:
        """For each row of a classifier's split, as `input_fault` would say when predicting."""
        texts, tokenizer = split.texts.get("input"), scorer.processing_class
        if (
            self.role != "text"
            or not texts
            or not hasattr(tokenizer, "all_special_ids")
            or not hasattr(split.rows, "__len__")
        ):
            return None
        if len(texts) != len(split.rows) or "input_ids" not in split.rows[0]:
            return None
        limit = self.length_limit(scorer)
        rows = (
            [token for token in np.asarray(row["input_ids"]).tolist() if token != tokenizer.pad_token_id]
            for row in split.rows
        )
        return [
            input_fault(tokenizer, tokens, text, len(tokens) >= limit and self.tokenised(scorer, text).was_cut)
            for tokens, text in zip(rows, texts, strict=True)
        ]

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        """Whether each row goes through the model once, so that its features can tell if it is unfamiliar."""
        return True

    def continues(self, earlier: "Task") -> bool:
        """Whether what was fitted for the model's `earlier` task holds for this one."""
        return earlier.kind == self.kind

    def recipe_flags(self) -> dict[str, Any]:
        """For `recipe` to read fresh rows as this task's were read."""
        return {}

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

    def accepting_code(self, calibration: Calibration) -> str:
        """Code that follows `usage`, and gives `accepted` with stock Transformers. Empty where that takes more."""
        return ""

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
        return self.with_further_columns(inputs, more)

    def with_further_columns(self, inputs: Inputs, more: Sequence[str]) -> Inputs:
        for name in [*more, *filter(None, [self.pair_column])]:
            if not candidates(inputs.table.header, [name]):
                raise InputError(
                    f"{inputs.table.path} has no column {name!r}, which the model reads too. Add it, "
                    "or name the columns with "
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
        """A row's new cells: its `prediction` and `confidence`, any of the task's own, and any `reason` to refuse it.

        Where `p_correct` rests on more than the confidence, it gives that too.
        """
        return output

    def input_fault(self, scorer: Scorer, given: Input) -> str:
        """Why no answer to this input may be accepted, if there is a reason."""
        if not isinstance(given.row, Mapping) or "input_ids" not in given.row:
            return ""
        return input_fault(scorer.processing_class, given.row["input_ids"], given.value, given.was_cut, self.prefix)

    def parts(self, answer: Answer) -> list[Answer]:
        """What is accepted or not, each by itself."""
        return [answer]

    def truth_columns(self) -> list[str]:
        """The names that the column of right answers may have."""
        return list(LABEL_NAMES)

    @property
    def trained_truth_column(self) -> str | None:
        """The one that the recipe was told."""
        given = self.data_flags or {}
        return next((given[flag] for flag in self.truth_flags if flag in given), None)

    def truth_in(self, scorer: Scorer, cell: Any, others: Mapping[str, Any]) -> Any:
        """A row's right answer, where that has no column of its own."""
        return None

    def understood_truths(self, scorer: Scorer, cells: Sequence[Any], inputs: Inputs) -> list[Any]:
        """A whole file's right answers as `verdicts` takes them, with None for a row that has none."""
        return [None if is_blank(cell) else cell for cell in cells]

    def verdicts(self, answers: Sequence[Answer], truths: Sequence[Any], calibration: Calibration) -> list[list[bool]]:
        """For `check`: whether each of each answer's `parts` is right."""
        return [
            [class_key(answer["prediction"]) == class_key(truth)] for answer, truth in zip(answers, truths, strict=True)
        ]

    def answer_columns(self, scorer: Scorer) -> dict[str, pa.DataType]:
        """The type of each cell of an answer that is not the usual one."""
        return {}

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        """What `predict` says of its columns."""
        return []


TASKS[Task.name] = Task


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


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
