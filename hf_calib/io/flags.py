"""The one parser of flags, and the flags that say how a file is read. It imports nothing heavy."""

import argparse
import codecs
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, NoReturn, Self, cast, get_args, get_origin, get_type_hints

from hf_calib.errors import FlagError, InputError
from hf_calib.types import Json

_TRUE, _FALSE = ("true", "yes", "1", "t", "y"), ("false", "no", "0", "f", "n")


def option(default: Any, description: str, **parser_settings: Any) -> Any:
    """A field of a dataclass that is also a flag.

    Example:
        max_length: int = option(256, "Cut texts to this many tokens.")
    """
    return field(default=default, metadata={"help": description, **parser_settings})


class Flags:
    """A dataclass whose fields are flags."""

    @classmethod
    def from_flags(cls, flags: Any) -> Self:
        given = {setting.name: getattr(flags, setting.name, None) for setting in fields(cls)}  # type: ignore[arg-type]
        return cls(**{name: value for name, value in given.items() if value is not None})


def boolean(word: str) -> bool:
    if word.lower() not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in _TRUE


def suggestion(word: str, known: Iterable[str]) -> str:
    alike = difflib.get_close_matches(word, list(known), 1)
    return f"Did you mean {alike[0]}?" if alike else "See --help."


class Parser(argparse.ArgumentParser):
    """`--max-error` is `--max_error`. A switch stands alone, or takes true or false."""

    passes_on_the_rest = False  # Unknown flags then come back as `rest`.

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise FlagError(f"{message}. See --help.")

    def add_switch(self, flag: str, description: str) -> None:
        self.add_argument(flag, type=boolean, nargs="?", const=True, metavar="BOOL", help=description)

    def add_fields(self, title: str, settings: type) -> None:
        """A flag for each field of a dataclass. One that is not given is None."""
        group, hints = self.add_argument_group(title), get_type_hints(settings)
        for setting in fields(settings):
            kind: Any = (get_args(hints[setting.name]) or [hints[setting.name]])[0]
            form: Json = {"type": kind}
            if kind is bool:
                form = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
            elif get_origin(kind) is list:
                form = {"type": get_args(kind)[0], "nargs": "+"}
            group.add_argument(f"--{setting.name}", **form | dict(setting.metadata))
            if setting.default is True:  # As among the stock trainer's flags.
                group.add_argument(
                    f"--no_{setting.name}", dest=setting.name, action="store_const", const=False, help=argparse.SUPPRESS
                )

    def parse(self, words: Sequence[str], namespace: argparse.Namespace | None = None) -> argparse.Namespace:
        actions = {flag: action for action in self._actions for flag in action.option_strings}
        switches = {flag for flag, action in actions.items() if action.type is boolean}
        spelled = []
        for word, following in pairwise([*words, ""]):
            flag, sign, value = word.partition("=")
            if word.startswith("--") and " " not in flag:
                word = "--" + flag[2:].replace("-", "_") + sign + value
            # Or a switch would take the file that follows it for its value.
            stands_alone = word in switches and following.lower() not in _TRUE + _FALSE
            spelled.append(f"{word}=true" if stands_alone else word)
        flags, unknown = self.parse_known_args(spelled, namespace)
        if self.passes_on_the_rest:
            flags.rest = unknown
        elif unknown:
            flag = unknown[0].partition("=")[0]
            raise FlagError(
                f"Unknown flag {flag}. {suggestion(flag, (each for each in actions if '-' not in each[2:]))}"
            )
        return flags


@dataclass
class FileFormat(Flags):
    encoding: str = option("utf-8", "The encoding of text files, such as latin-1, cp1252 or utf-16.")
    column_names: list[str] | None = option(
        None, "For a CSV or TSV file without a header: its columns' names, in order."
    )
    sheet: str | None = option(None, "In a workbook: the sheet to read, where several could be meant.")

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding is {self.encoding!r}, which is unknown. Try utf-8, latin-1 or utf-16."
            ) from None
        if self.column_names and len(self.column_names) == 1:
            self.column_names = self.column_names[0].split(",")


@dataclass
class PredictionFormat(FileFormat):
    positive_label: str | None = option(None, "The label that a single column of probabilities refers to.")
    label_column: str | None = option(None, "The column of true labels.")
    prediction_column: str | None = option(None, "The column of predicted labels.")
    confidence_column: str | None = option(None, "The column with the probability of the predicted label.")
    probability_column: str | None = option(None, "The column with the probability of the positive one of two classes.")
    class_columns: list[str] | None = option(None, "The columns with each class's probability, in the labels' order.")
    quality_column: str | None = option(None, "For generated sentences: the column that says how good each is.")
    labels: str | None = option(None, "For an .npy file of logits or probabilities: the .npy file of its labels.")
    # `report` sets it, from --correct_column.
    verdict_column = cast(str | None, None)


UTF_8 = FileFormat()
