"""Multiple choice: a language model's scores of the choices become a classifier's logits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.io.labels import class_key
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.checks import checked_logits
from hf_calib.metrics.classes import ClassMeasures
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import Analysis
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Answer, Input, Measurement, Split, Task, text_in
from hf_calib.tasks.classes.task import Classes
from hf_calib.tasks.tokens import GENERATING_USAGE


@dataclass
class Choices(Classes):
    """A split's `rows` are pairs of a `Question` and the number of its right choice.

    Attributes:
        choices: How a question is put, as the fields of `PromptFormat`.
        choices_columns: The names that a list of choices may have.

    Example:
        task = Choices(choices={"method": "letter", "width": 4})
    """

    name = "choices"
    headline = ("accuracy", "confidence", "ece", "nll")
    recipe = hub_task = "multiple-choice"
    truth_flags = ("answer_column",)
    usage = GENERATING_USAGE.format("CausalLM")

    choices: Any = None
    choices_columns: list[str] | None = None

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Choices and "choices" in settings

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return cls is Choices and "choices" in predictions.about

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        choices = settings["choices"]  # Predictions keep only the method.
        return super().from_settings(
            {**settings, "choices": {"method": choices} if isinstance(choices, str) else choices}
        )

    def _prompts(self, scorer: Scorer) -> Any:
        from hf_calib.data.models import without_wrappers
        from hf_calib.tasks.choices.scoring import ChoiceScorer, PromptFormat

        return ChoiceScorer(without_wrappers(scorer.model), scorer.processing_class, PromptFormat(**self.choices))

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        def shown(question: Any) -> str:
            return " ".join([question.text, *map("({}) {}".format, ascii_uppercase, question.choices)])

        return {
            name: Split(rows, {"input": [shown(question) for question, _ in rows]}) for name, rows in datasets.items()
        }

    def splits_from(self, scorer: Scorer, tables: Mapping[str, Any]) -> dict[str, Split]:
        """From what `read_questions` gives. A question that cannot be put is refused."""
        from hf_calib.io.files import other_columns
        from hf_calib.tasks.choices.data import Question

        prompts, splits = self._prompts(scorer), {}
        for name, rows in tables.items():
            questions = list(map(Question, rows["question"], rows["choices"]))
            for number, question in enumerate(questions, 1):
                try:
                    prompts.encoded(question)
                except InputError as error:
                    raise InputError(f"The {name} data, question {number:,}: {error}.") from None
            pairs = list(zip(questions, rows["label"], strict=True))
            splits[name] = replace(self.splits_of(scorer, {name: pairs})[name], columns=other_columns(rows))
        return splits

    def logits(self, scorer: Scorer, inputs: list[Input]) -> np.ndarray:
        questions = [given.value for given in inputs]
        lengths = [len(each.text) + max(map(len, each.choices)) for each in questions]
        logits = np.stack(scorer.map_batches(lambda batch: self._prompts(scorer).logits(batch), questions, lengths))
        # Choices with the same text are one answer, under the first one's letter.
        for row, question in zip(logits, questions, strict=True):
            for place, choice in enumerate(question.choices):
                if (first := question.choices.index(choice)) < place:
                    row[first] = (
                        np.logaddexp(row[first], row[place]) if self.choices["method"] == "letter" else row[first]
                    )
                    row[place] = -np.inf
        return logits

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        logits = self.logits(scorer, [Input(None, question) for question, _ in split.rows])
        predictions = Predictions.from_logits(
            checked_logits(logits, lambda row: f"Question {row + 1}"),
            np.array([question.choices.index(question.choices[label]) for question, label in split.rows]),
            class_names=dict(enumerate(ascii_uppercase[: self.choices["width"]])),
            texts=dict(split.texts),
            columns=dict(split.columns),
            about={"choices": self.choices["method"]},
        )
        return Measurement({}, predictions)

    def measures(self, predictions: Predictions) -> type[Measures]:
        return ClassMeasures  # Of two choices, neither is the positive one.

    def add_details(self, analysis: Analysis) -> None:
        super().add_details(analysis)
        analysis.suspects = None

    @property
    def can_fold(self) -> bool:
        """A repair of sums of log-probabilities is no change to any one token's logits."""
        return self.choices["method"] == "letter"

    def repairs_to_fold(self, calibration: Calibration) -> list[Repair]:
        return Task.repairs_to_fold(replace(self, head_has_bias=False), calibration)

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        return False

    def input_faults(self, scorer: Scorer, split: Split) -> list[str] | None:
        encoded = self._prompts(scorer).encoded
        return [self.input_fault(scorer, Input({"input_ids": encoded(question)[0]})) for question, _ in split.rows]

    def continues(self, earlier: Task) -> bool:
        return isinstance(earlier, Choices) and earlier.choices["method"] == self.choices["method"]

    def recipe_flags(self) -> dict[str, Any]:
        return {"method": self.choices["method"], "as_chat": self.choices.get("as_chat", False)}

    def truth_columns(self) -> list[str]:
        from hf_calib.tasks.choices.data import ANSWER_NAMES

        return list(ANSWER_NAMES)

    def understood_truths(self, scorer: Scorer, cells: Sequence[Any], inputs: Inputs) -> list[Any]:
        """The letters of each row's right choice, and of any with the same text."""
        from hf_calib.tasks.choices.data import right_choices

        questions = {}
        for number, (cell, (row, _)) in enumerate(zip(cells, inputs.rows(), strict=True)):
            if class_key(cell) not in ("", "-1"):
                with suppress(InputError):  # It gets no answer either, and `read` says why.
                    questions[number] = self._question(inputs.cell_of(row), row)
        answers, form = [str(cells[number]) for number in questions], (self.data_flags or {}).get("answer_format")
        labels: Any = right_choices(list(questions.values()), answers, str(inputs.table.path), form)
        letters = {
            number: [
                letter
                for letter, text in zip(ascii_uppercase, each.choices, strict=False)
                if text == each.choices[label]
            ]
            for (number, each), label in zip(questions.items(), labels, strict=True)
        }
        return [letters.get(number) for number in range(len(cells))]

    def verdicts(self, answers: Sequence[Answer], truths: Sequence[Any], calibration: Calibration) -> list[list[bool]]:
        return [[answer["prediction"] in truth] for answer, truth in zip(answers, truths, strict=True)]

    def usual_columns(self) -> list[str]:
        return [*(self.input_columns or ()), *TEXT_NAMES]

    def prepare(self, scorer: Scorer, validation: Predictions | None) -> None:
        self._encoded = self._prompts(scorer).encoded

    def _question(self, cell: Any, others: Mapping[str, Any]) -> Any:
        from hf_calib.tasks.choices.data import CHOICES_NAMES, question_of

        return question_of(
            cell if isinstance(cell, dict) else text_in(cell), others, self.choices_columns or CHOICES_NAMES
        )

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        question = self._question(cell, others)
        return Input({"input_ids": self._encoded(question)[0]}, question)

    def names(self, scorer: Scorer) -> Mapping[int, str]:
        return dict(enumerate(ascii_uppercase))

    def possible(self, probs: np.ndarray) -> np.ndarray:
        return probs > 0  # The question lacks the others.
