"""Questions with choices: reading them, and how likely a causal language model finds each choice."""

import re
import string
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import device_of, forward_arguments, is_sharded, position_limit, without_wrappers
from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import LastResort, Layout, names_for
from hf_calib.io.delimited import plain_name
from hf_calib.io.labels import class_key
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import nested_cell
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.trials import observing
from hf_calib.tasks.chats import Chat, ChatTokenizer
from hf_calib.tasks.options import RecipeOptions
from hf_calib.tasks.splits import Splits, read_splits, sample_file
from hf_calib.types import Cell, Cells

LETTERS = string.ascii_uppercase
QUESTION_NAMES, CHOICES_NAMES = ("question", "query", "prompt"), ("choices", "options", "endings")
ANSWER_NAMES = ("answer", "answerKey", "answer_index", "label", "gold")
QUESTIONS_NAME = "the bundled sample of everyday questions (model-written)"
_ONE_CHOICE = re.compile(r"([a-z])|(?:choice|option)[ _]?([a-z]|\d+)")
_ROWS_AT_ONCE = 64


class Question(NamedTuple):
    """`keys` are the names that the file gives its choices, if any."""

    text: str
    choices: list[str]
    keys: Sequence[str] = ()

    def __str__(self) -> str:
        return " ".join([self.text, *map("({}) {}".format, LETTERS, self.choices)])

    def first_alike(self, place: int) -> int:
        """The place of the first choice that has the same text as this one."""
        return self.choices.index(self.choices[place])


def choice_columns(names: Sequence[str]) -> list[str]:
    """The columns named A, B, C… or choice_1, choice_2…, in order. A stray letter, such as `x`, is none of them."""
    places = {}
    for name in names:
        if found := _ONE_CHOICE.fullmatch(plain_name(name)):
            mark = found[1] or found[2]
            places[int(mark) if mark.isdigit() else LETTERS.index(mark.upper())] = name
    first = 0 if 0 in places else 1
    count = next(count for count in range(len(places) + 1) if first + count not in places)
    return [places[first + place] for place in range(count)]


def _keys_and_choices(listed: Cell) -> tuple[Sequence[Cell], Sequence[Cell]]:
    if isinstance(listed, dict):  # As in ARC, or with a key for each.
        is_arc = isinstance(listed.get("text"), list)
        return (listed.get("label", ()), listed["text"]) if is_arc else (list(listed), list(listed.values()))
    if not isinstance(listed, list):
        raise InputError('its choices are no list, such as ["yes", "no"]')
    if all(isinstance(choice, dict) and "text" in choice for choice in listed):
        return [choice["label"] for choice in listed if "label" in choice], [choice["text"] for choice in listed]
    return (), listed


def question_of(text: Cell, cells: Cells, list_names: Sequence[str] = CHOICES_NAMES) -> Question:
    """`cells` has a list of the choices, or a column for each."""
    wanted = {*map(plain_name, list_names)}
    keys: Any = ()
    if isinstance(nested := nested_cell(text), dict) and {"stem", "choices"} <= nested.keys():  # As AI2 publishes them.
        text, cells = nested["stem"], {list_names[0]: nested["choices"]}
    if lists := [cell for name, cell in cells.items() if plain_name(name) in wanted]:
        keys, choices = _keys_and_choices(nested_cell(lists[0]))
    else:
        choices = [cells[name] for name in choice_columns(list(cells))]
    if any(isinstance(choice, list | dict) for choice in choices):
        raise InputError("a choice is not text")
    texts = ["" if choice is None else str(choice).strip() for choice in choices]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        raise InputError(
            f"it has {len(texts)} choices, and needs 2 to {len(LETTERS)}: a list under {list_names[0]!r}, or the "
            "columns A, B, C and so on"
        )
    if not all(texts):
        raise InputError(f"its choice {LETTERS[texts.index('')]} is blank")
    return Question(str(text).strip(), texts, [str(key) for key in keys])


def _place(names: Sequence[str], answer: str) -> int | None:
    places = [place for place, name in enumerate(names) if class_key(name) == class_key(answer)]
    return places[0] if places else None


ANSWER_FORMATS: dict[str, Callable[[Question, str], int | None]] = {
    "key": lambda question, answer: _place(question.keys[: len(question.choices)], answer),
    "letter": lambda question, answer: _place(LETTERS[: len(question.choices)], answer.strip("(). ")),
    "from_0": lambda question, answer: _place([*map(str, range(len(question.choices)))], answer),
    "from_1": lambda question, answer: _place([*map(str, range(1, len(question.choices) + 1))], answer),
    "text": lambda question, answer: _place(question.choices, answer),
}


def as_questions(rows: Dataset, where: str, answer_format: str | None) -> Dataset:
    """With the columns `question`, `choices` and `label`, which counts from 0. Each format is tried on all rows."""
    others = [name for name in rows.column_names if name.startswith(OTHER_COLUMN)]
    plain = {name.removeprefix(OTHER_COLUMN): name for name in others}
    read = (
        {"choices": "choices"}
        if "choices" in rows.column_names
        else {name: plain[name] for name in choice_columns(list(plain))}
    )
    questions = []
    for number, row in enumerate(rows, 1):
        try:
            questions.append(question_of(row["question"], {name: row[column] for name, column in read.items()}))
        except InputError as error:
            raise InputError(f"{where}, question {number:,}: {error}. Mend it, or remove it.") from None
    labels = right_choices(questions, rows["answer"][:], where, answer_format)
    kept = {name: rows[name][:] for name in others if name not in read.values()}
    columns = {"question": [each.text for each in questions], "choices": [each.choices for each in questions]}
    return Dataset.from_dict(columns | {"label": labels} | kept)


def right_choices(questions: list[Question], answers: list[str], where: str, answer_format: str | None) -> list[int]:
    formats = [answer_format] if answer_format else list(ANSWER_FORMATS)
    readings = {name: list(map(ANSWER_FORMATS[name], questions, answers)) for name in formats}
    whole = {name: labels for name, labels in readings.items() if None not in labels}
    if not whole:
        name = min(readings, key=lambda name: readings[name].count(None))
        row = readings[name].index(None)
        raise InputError(
            f"{where}, question {row + 1:,}: the answer {answers[row][:40]!r} names none of its "
            f"{len(questions[row].choices)} choices. Give every answer alike: as a letter, a number, or the "
            "choice's text."
        )
    first, *rest = whole
    if first != "key" and (rivals := [name for name in rest if whole[name] != whole[first]]):
        raise InputError(
            f"The answers of {where} can be read in two ways. Give --answer_format {first} or --answer_format "
            f"{rivals[0]}."
        )
    return cast(list[int], whole[first])


def read_questions(
    options: RecipeOptions,
    question_column: str | None = None,
    choices_column: str | None = None,
    answer_column: str | None = None,
    answer_format: str | None = None,
) -> Splits:
    """Each split's `question`, `choices` and `label`. Without any data, the bundled sample."""
    shared = {
        "question": names_for(question_column, QUESTION_NAMES),
        "answer": names_for(answer_column, ANSWER_NAMES),
    }
    listed = shared | {"choices": names_for(choices_column, CHOICES_NAMES)}
    layouts: list[Layout] = [listed] if choices_column else [listed, LastResort(shared)]
    read = partial(files.read_table, layouts=layouts, form=options, keeps_others=True)
    if not options.has_data:
        rows = as_questions(read(sample_file("questions.tsv", QUESTIONS_NAME)), "The sample", None)
        return {"validation": rows.shard(2, 0, contiguous=False), "test": rows.shard(2, 1, contiguous=False)}
    tables = read_splits(options, layouts, read)
    return {
        name: as_questions(rows, f"the {name} data", answer_format) if len(rows) else rows
        for name, rows in tables.items()
        if name != "train" and (len(rows) or not options.dataset_name)
    }


@dataclass(frozen=True)
class PromptFormat:
    """How a question is put. A run's record keeps it, for `predict`. `width` is the most choices that one has."""

    method: str
    width: int
    as_chat: bool = False


class QuestionPrompts:
    """Turns questions into tokens."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt_format: PromptFormat) -> None:
        self._tokenizer, self._prompt_format = tokenizer, prompt_format
        self._chats = ChatTokenizer(tokenizer) if prompt_format.as_chat else None
        self._start, self._limit = special_tokens_around(tokenizer)[0], position_limit(model)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def of(self, question: Question) -> tuple[list[int], list[list[int]]]:
        """The prompt's tokens, and those that follow it for each choice."""
        lines, answers = [f"Question: {question.text}"], question.choices
        if self._prompt_format.method == "letter":
            answers = list(LETTERS[: len(answers)])
            lines += [f"{letter}. {choice}" for letter, choice in zip(answers, question.choices, strict=True)]
        text = "\n".join([*lines, "Answer:"])
        if self._chats is not None:
            prompt = self._chats.tokens(Chat([{"role": "user", "content": text}]), asks_for_answer=True)
            endings = list(map(self._tokens, answers))
        else:
            # With the prompt, since a word's tokens may depend on what stands before it.
            own = self._tokens(text)
            prompt, endings = self._start + own, [self._tokens(f"{text} {answer}")[len(own) :] for answer in answers]
        if len(answers) > self._prompt_format.width:
            raise InputError(
                f"it has {len(answers)} choices, and the run was calibrated on at most {self._prompt_format.width}"
            )
        if not all(endings):
            raise InputError("the tokenizer gives one of its choices no tokens")
        if self._prompt_format.method == "letter" and len({*map(tuple, endings)}) < len(endings):
            raise InputError("the tokenizer cannot tell its letters apart")
        if self._limit and (length := len(prompt) + max(map(len, endings))) > self._limit:
            raise InputError(f"it has {length:,} tokens, and the model has positions for {self._limit:,}")
        return prompt, endings


def ending_log_probs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[tuple[list[int], list[list[int]]]]
) -> list[np.ndarray]:
    """For each prompt with its endings: the log-probability of each ending."""
    # Endings that differ only in their last token, as letters do, share a row.
    asked: dict[tuple[int, ...], list[tuple[int, int, list[int]]]] = defaultdict(list)
    for number, (prompt, endings) in enumerate(prompts):
        for choice, ending in enumerate(endings):
            asked[(*prompt, *ending[:-1])].append((number, choice, ending))
    model, rows, totals = without_wrappers(model), list(asked), [np.zeros(len(endings)) for _, endings in prompts]
    longest = max(len(ending) for each in asked.values() for *_, ending in each)
    savings = {
        name: value
        for name, value in {"logits_to_keep": longest, "use_cache": False}.items()
        if name in forward_arguments(model)
    }
    # A sharded model needs every rank to make equally many passes.
    at_once = len(rows) if is_sharded(model) else _ROWS_AT_ONCE
    for part in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
        batch = without_labels(
            CalibCollator(tokenizer, model, padding_side="left")([{"input_ids": tokens} for tokens in part])
        )
        with observing(model):
            all_logits = model(**send_to_device(batch, device_of(model)), **savings).logits
        for logits, tokens in zip(all_logits, part, strict=True):
            for number, choice, ending in asked[tokens]:
                log_probs = logits[-len(ending) :].float().log_softmax(-1)
                totals[number][choice] = float(log_probs[torch.arange(len(ending)), ending].sum())
    return totals
