"""A grader says whether a generated text is right."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from importlib import import_module

import numpy as np
import regex

from hf_calib.errors import InputError
from hf_calib.metrics.texts import Texts, rouges, sentence_chrf, word_accuracy

# Each score runs from 0 to 100. Beside it: its name in a report, and the least that counts as right by default.
SCORES: dict[str, tuple[Callable[[Texts, Texts], np.ndarray], str, float]] = {
    "chrf": (sentence_chrf, "chrF", 50),
    "rouge_l": (lambda outputs, references: rouges(outputs, references)[:, 2], "ROUGE-L", 30),
    "word_accuracy": (word_accuracy, "word accuracy", 90),
}
QUALITY, COLUMN = "quality", "column."
_NUMBER = regex.compile(r"(?:(?<![\w)])[-−])?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+")
_YES, _NO = (
    ("1", "1.0", "true", "yes", "y", "ok", "right", "correct"),
    ("0", "0.0", "false", "no", "n", "bad", "wrong", "incorrect"),
)
_SHORT_ANSWER = 5  # Words.


def final_number(text: str) -> Decimal | None:
    """The first after `####`, as in GSM8K, or else the last."""
    _, mark, rest = text.rpartition("####")
    numbers = _NUMBER.findall(rest)
    return Decimal(numbers[0 if mark else -1].replace(",", "").replace("−", "-")) if numbers else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!。")


def as_verdicts(cells: Texts, column: str) -> np.ndarray:
    words = [str(cell).strip().casefold() for cell in cells]
    for row, word in enumerate(words):
        if word not in _YES + _NO:
            raise InputError(
                f"Row {row + 1:,}: {column} is {word[:40]!r}. Write 1 for right and 0 for wrong, in every row."
            )
    return np.isin(words, _YES)


@dataclass(frozen=True)
class Grader:
    """`name` is exact, number, one of `SCORES`, `module:function`, a table's own quality, or `column.NAME`.

    A function is imported only if the user has just named it. A record's word is never enough.
    """

    name: str
    min_quality: float | None = None
    may_import: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.name in SCORES and self.min_quality is None:
            object.__setattr__(self, "min_quality", SCORES[self.name][2])
        if self.name in ("exact", "number") and self.min_quality is not None:
            raise InputError(f"--grader {self.name} says right or wrong, so --min_quality cannot go with it.")
        if self.name not in ("exact", "number", QUALITY, *SCORES) and not (
            self.is_function or self.name.startswith(COLUMN)
        ):
            raise InputError(
                f"There is no grader {self.name!r}. Choose exact, number, {', '.join(SCORES)} or module:function."
            )

    @classmethod
    def suiting(cls, references: Texts) -> "Grader":
        """For a language model, by what its references look like."""
        if (
            np.mean(
                [bool(regex.fullmatch(rf"(?s)(.*####)?\s*\$?(?:{_NUMBER.pattern})\.?\s*", each)) for each in references]
            )
            >= 0.9
        ):
            return cls("number")
        return cls("exact" if np.median([len(each.split()) for each in references]) <= _SHORT_ANSWER else "chrf")

    @property
    def is_function(self) -> bool:
        return ":" in self.name and not self.name.startswith(COLUMN)

    @property
    def can_run(self) -> bool:
        return self.may_import or not self.is_function

    def function(self) -> Callable[[str, str], object]:
        module, _, name = self.name.partition(":")
        sys.path.append(os.getcwd())  # As under `python -m`. A console script leaves it out.
        try:
            return getattr(import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"--grader {self.name} cannot be loaded: {error}. Put {module}.py in this folder."
            ) from None
        finally:
            sys.path.pop()

    def verdicts(self, outputs: Texts, references: Texts) -> np.ndarray:
        pairs = list(zip(outputs, references, strict=True))
        if self.name == "exact":
            return np.array([_plain(output) == _plain(reference) for output, reference in pairs], bool)
        if self.name == "number":
            return np.array(
                [final_number(output) == final_number(reference) is not None for output, reference in pairs], bool
            )
        values = SCORES[self.name][0](outputs, references) if self.name in SCORES else self._called(pairs)
        return values >= self.min_quality if self.min_quality is not None else values.astype(bool)

    def _called(self, pairs: list[tuple[str, str]]) -> np.ndarray:
        function, values = self.function(), np.zeros(len(pairs))
        for row, pair in enumerate(pairs):
            try:
                values[row] = float(function(*pair))  # type: ignore[arg-type]
            except Exception as error:
                raise InputError(
                    f"--grader {self.name} failed on row {row + 1:,}: {error!r}. It gets an output and its reference, "
                    "and must return True, False or a number."
                ) from None
        if self.min_quality is None and not np.isin(values, (0, 1)).all():
            raise InputError(f"--grader {self.name} returns numbers. Give the least that is right as --min_quality.")
        return values

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, "min_quality": self.min_quality}

    def __str__(self) -> str:
        """To complete "An answer is right if ..."."""
        if self.name.startswith(COLUMN):
            return f"the column {self.name.removeprefix(COLUMN)!r} says so"
        if self.min_quality is not None:
            return f"its {SCORES[self.name][1] if self.name in SCORES else self.name} is {self.min_quality:g} or more"
        words = {"exact": "it equals the reference, letter case aside", "number": "its final number is the reference's"}
        return words.get(self.name, f"{self.name} says so")
