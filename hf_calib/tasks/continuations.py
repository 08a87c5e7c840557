"""A language model as a classifier: the log-probabilities of a prompt's continuations become the logits."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES, joined, names_for
from hf_calib.io.inputs import Inputs
from hf_calib.io.labels import class_key, counted_classes, match_classes
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import Reference
from hf_calib.outputs.classes import ChoiceOutputs
from hf_calib.tasks.generation import GENERATING_USAGE
from hf_calib.tasks.options import SLOT, ChoiceOptions, PromptOptions, RecipeOptions
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.task import LoadedModel, Task, class_predictions, text_flags, text_in
from hf_calib.types import Cell, Cells, Example, Examples, Json, Processor

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Seq2SeqTrainingArguments

    from hf_calib.tasks.questions import Question


@dataclass(frozen=True)
class Continuations(Task):
    """A row has a prompt's `input_ids`, the tokens of each of its `endings`, and any `labels`.

    Nothing is trained on them, so a split's `rows` are whole `Input`s.
    """

    supports_ood_detection = False
    usage = GENERATING_USAGE.format("CausalLM")

    @property
    def scoring(self) -> object:
        """What a calibration was fitted for. Under another, it does not hold."""
        raise NotImplementedError

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        return Split(rows, {"input": [str(given.value) for given in rows]})

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        return Preprocessed.of(split.rows)

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        from hf_calib.tasks.questions import ending_log_probs

        def of_batch(rows: list[Example]) -> list[np.ndarray]:
            return ending_log_probs(
                runner.model, runner.processor, [(row["input_ids"], row["endings"]) for row in rows]
            )

        lengths = [len(row["input_ids"]) + max(map(len, row["endings"])) for row in given.rows]
        totals = runner.map_batches(of_batch, given.rows, lengths)
        logits = np.stack([*map(self._logits, totals, given.inputs)])
        labels = np.array([row.get("labels", 0) for row in given.rows])
        return class_predictions(logits, labels, self.class_names(runner))

    def _logits(self, totals: np.ndarray, given: Input) -> np.ndarray:
        """From the log-probability of each of an input's endings."""
        raise NotImplementedError


def _load_causal(options: RecipeOptions) -> tuple[PreTrainedModel, Processor]:
    from hf_calib.modeling.folding import forget_fold
    from hf_calib.modeling.loading import load_pretrained

    model, tokenizer = load_pretrained(options.model_name, "causal", options.dtype, trains=False)
    forget_fold(model)  # A repair of its tokens is now part of the model, whose classes get one of their own.
    return model, tokenizer


def _labelled(inputs: Sequence[Input], labels: Sequence[int]) -> list[Input]:
    return [given._replace(row=given.row | {"labels": label}) for given, label in zip(inputs, labels, strict=True)]


@dataclass(frozen=True)
class Choices(Continuations):
    """Questions with choices.

    Attributes:
        choices: How a question is put, as the fields of `PromptFormat`.
        choices_columns: The names that a list of choices may have.

    Example:
        data = recipe.arrange(Choices.load_dataset(options))
    """

    name = "choices"
    outputs = ChoiceOutputs
    options = ChoiceOptions
    reference_flags = ("answer_column",)
    reference_column = "answer"
    hub_task = "multiple-choice"

    choices: Json = field(default_factory=dict)
    choices_columns: list[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.choices, str):  # Stored predictions keep only the method.
            object.__setattr__(self, "choices", {"method": self.choices})
        # A repair of sums of log-probabilities is no change to any one token's logits, and no bias is a choice's own.
        object.__setattr__(self, "can_fold", self.choices["method"] == "letter")
        object.__setattr__(self, "head_has_bias", False)

    @property
    def scoring(self) -> object:
        return self.choices["method"]

    @classmethod
    def load_dataset(cls, options: ChoiceOptions) -> Data:
        from hf_calib.tasks.questions import QUESTIONS_NAME, read_questions

        columns = (options.question_column, options.choices_column, options.answer_column)
        tables = read_questions(options, *columns, options.answer_format)
        return Data(tables, input_column="", sample_name=None if options.has_data else QUESTIONS_NAME)

    @classmethod
    def load_model(cls, options: ChoiceOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.tasks.questions import CHOICES_NAMES, QUESTION_NAMES

        width = max(len(choices) for rows in data.tables.values() for choices in rows["choices"])
        task = cls(
            input_columns=names_for(options.question_column, QUESTION_NAMES),
            choices={"method": options.method, "width": width, "as_chat": options.as_chat},
            choices_columns=names_for(options.choices_column, CHOICES_NAMES),
        )
        return LoadedModel(task, *_load_causal(options))

    def encode(self, loaded: Loaded, data: Data, options: ChoiceOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        """A question that cannot be put is refused."""
        from hf_calib.io.files import other_columns
        from hf_calib.tasks.questions import Question

        splits = {}
        for name, table in data.tables.items():
            questions, inputs = list(map(Question, table["question"], table["choices"])), []
            for number, question in enumerate(questions, 1):
                try:
                    inputs.append(self._put(loaded, question))
                except InputError as error:
                    raise InputError(f"The {name} data, question {number:,}: {error}.") from None
            labels = [question.first_alike(label) for question, label in zip(questions, table["label"], strict=True)]
            splits[name] = replace(self.decode(loaded, _labelled(inputs, labels)), columns=other_columns(table))
        return Encoded(None, splits)

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        return self._put(loaded, self._question(cell, others))

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        return replace(super().forward(runner, given, repair), about={"choices": self.choices["method"]})

    def class_names(self, loaded: Loaded) -> dict[int, str]:
        return dict(enumerate(ascii_uppercase[: self.choices["width"]]))

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        from hf_calib.tasks.questions import right_choices

        questions = {}
        for number, (cell, (row, _)) in enumerate(zip(cells, inputs.rows(), strict=True)):
            if class_key(cell) not in ("", "-1"):
                with suppress(InputError):  # It gets no answer either.
                    questions[number] = self._question(inputs.cell_of(row), row)
        answers, form = [str(cells[number]) for number in questions], (self.data_flags or {}).get("answer_format")
        labels = dict(
            zip(questions, right_choices([*questions.values()], answers, str(inputs.table.path), form), strict=True)
        )
        return [
            questions[number].first_alike(labels[number]) if number in labels else None for number in range(len(cells))
        ]

    def flags(self) -> Json:
        return {"method": self.choices["method"], "as_chat": self.choices.get("as_chat", False)}

    def card_facts(self) -> Json:
        return {"tasks": "multiple-choice"}

    def _input_names(self) -> list[str]:
        return [*(self.input_columns or ()), *TEXT_NAMES]

    def _reference_names(self) -> list[str]:
        from hf_calib.tasks.questions import ANSWER_NAMES

        return list(ANSWER_NAMES)

    def _question(self, cell: Cell, others: Cells) -> Question:
        from hf_calib.tasks.questions import CHOICES_NAMES, question_of

        text = cell if isinstance(cell, dict) else text_in(cell)
        return question_of(text, others, self.choices_columns or CHOICES_NAMES)

    def _put(self, loaded: Loaded, question: Question) -> Input:
        from hf_calib.tasks.questions import PromptFormat, QuestionPrompts

        prompt, endings = QuestionPrompts(loaded.model, loaded.processor, PromptFormat(**self.choices)).of(question)
        return self._input(loaded, {"input_ids": prompt, "endings": endings}, question, was_cut=False)

    def _logits(self, totals: np.ndarray, given: Input) -> np.ndarray:
        """−inf for a choice that the question lacks. Choices with the same text are one, under the first's letter."""
        question, method = given.value, self.choices["method"]
        logits = np.full(self.choices["width"], -np.inf)
        for place, total in enumerate(totals):
            first = question.first_alike(place)
            if method == "letter":
                logits[first] = np.logaddexp(logits[first], total)
            elif first == place:
                logits[place] = total / len(question.choices[place]) if method == "likelihood_per_letter" else total
        return logits


@dataclass(frozen=True)
class PromptedClasses(Continuations):
    """Each label's logit is the log-probability of its name after a prompt.

    Attributes:
        prompt: With `{text}` where the input goes.
    """

    name = "prompted_classes"
    options = PromptOptions
    hub_task = "text-generation"

    labels: list[str] = field(default_factory=list)
    prompt: str = SLOT
    can_fold: bool = field(default=False, init=False)

    @property
    def scoring(self) -> object:
        return self.labels, self.prompt

    @classmethod
    def load_dataset(cls, options: PromptOptions) -> Data:
        from hf_calib.tasks.class_data import read_labelled_texts

        data = read_labelled_texts(replace(options, single_label=True), options.text_column, options.text_pair_column)
        given = options.labels or data.class_names
        labels = [name.strip() for name in given[0].split(",")] if len(given) == 1 else list(given)
        if unknown := [name for name in data.class_names if name not in _numbers(data.class_names, labels)]:
            raise InputError(
                f"The data has the label {unknown[0]!r}, which is not among the --labels. Add it, or spell it alike."
            )
        return replace(data, settings={**data.settings, "labels": labels})

    @classmethod
    def load_model(cls, options: PromptOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.tasks.corpus import language_model_kind

        if language_model_kind(options.model_name) != "causal":
            raise InputError(f"--labels and --prompt need a causal language model, and {options.model_name} is none.")
        prompt = options.prompt.replace("\\n", "\n")  # A shell leaves it as it was typed.
        return LoadedModel(
            cls(prompt=prompt, max_length=options.max_seq_length, **data.settings), *_load_causal(options)
        )

    def encode(self, loaded: Loaded, data: Data, options: PromptOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        from hf_calib.tasks.class_data import encoded_labels, labelled_splits

        in_data, numbers = encoded_labels(data.tables, data.class_names), _numbers(data.class_names, self.labels)
        splits = labelled_splits(dict.fromkeys(data.tables), data.tables, "text")
        for name, split in splits.items():
            inputs = [self._tokenized(loaded, text) for text in split.texts["input"]]
            labels = [numbers[data.class_names[label]] for label in in_data[name]]
            splits[name] = replace(split, rows=_labelled(inputs, labels))
        return Encoded(None, splits)

    def class_names(self, loaded: Loaded) -> dict[int, str]:
        return dict(enumerate(self.labels))

    def flags(self) -> Json:
        return text_flags(self) | {"labels": self.labels, "prompt": self.prompt}

    def _tokenized(self, loaded: Loaded, text: str, second: str | None = None) -> Input:
        """A long text loses its end, and the prompt around it stays whole."""
        from hf_calib.data.text import special_tokens_around

        def encoded(own: str) -> list[int]:
            filled = self.prompt.rstrip(" ").replace(SLOT, own)
            return start + tokenizer(filled, add_special_tokens=False, verbose=False).input_ids

        tokenizer, text, limit = loaded.processor, joined([text, second]), self._length_limit(loaded, reserved=16)
        start, kept = special_tokens_around(tokenizer)[0], text
        while len(tokens := encoded(kept)) > limit:
            if not kept:
                raise InputError(
                    f"The prompt alone is longer than {limit} tokens. Shorten it, or raise --max_seq_length."
                )
            kept = kept[: int(0.9 * len(kept) * limit / len(tokens))]
        row = {"input_ids": tokens, "endings": _label_endings(tokenizer, self.prompt, tuple(self.labels))}
        return self._input(loaded, row, text, kept != text)

    def _logits(self, totals: np.ndarray, given: Input) -> np.ndarray:
        """The probability of `card` includes that of `card lost`, which is taken out: the longest names first."""
        endings, logits = given.row["endings"], totals.copy()
        for label in np.argsort([-len(ending) for ending in endings]):
            own = endings[label]
            longer = [other for other, ending in enumerate(endings) if other != label and ending[: len(own)] == own]
            logits[label] += np.log1p(-min(np.exp(logits[longer] - logits[label]).sum(), 1 - 1e-6))
        return logits


def _numbers(in_data: list[str], labels: list[str]) -> dict[str, int]:
    """The place of each of the data's labels among the prompt's."""
    return match_classes(in_data, labels) or counted_classes(in_data, labels)


@lru_cache(maxsize=1)
def _label_endings(tokenizer: Processor, prompt: str, labels: tuple[str, ...]) -> list[list[int]]:
    """Each label's tokens, as they follow the prompt."""
    lead = prompt.replace(SLOT, "a").rstrip(" ")
    start = len(tokenizer(lead, add_special_tokens=False).input_ids)
    space = "" if lead.endswith("\n") else " "
    rows = tokenizer([f"{lead}{space}{label}" for label in labels], add_special_tokens=False).input_ids
    endings = [tokens[start:] for tokens in rows]
    if not all(endings) or len({*map(tuple, endings)}) < len(endings):
        raise InputError("The model's tokenizer cannot tell the --labels apart. Give them other names.")
    return endings
