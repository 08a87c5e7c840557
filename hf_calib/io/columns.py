"""Which column plays which role. Every recipe and command asks here.

A role has the names that its column may have. A flag replaces them with one. If two columns answer, the order of the
names settles nothing: the evidence does, and the output says so, or the command stops and names the flag.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.delimited import plain_name
from hf_calib.types import Cell, Cells

logger = logging.getLogger(__name__)

# Each role, with the names that its column may have. A reader takes the first layout that it finds.
Layout = Mapping[str, Sequence[str]]
TEXT_NAMES = ("text", "sentence")
# Columns that public data sets give the two texts of a pair.
PAIR_NAMES = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
)
AUDIO_NAMES = ("audio", "file_name", "path", "file")
TOKEN_NAMES, TAG_NAMES = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner")
IMAGE_NAMES = ("image", "img")
IMAGE_FILE_NAMES = ("file_name", "filename", "image_id", "path", "file")
LABEL_NAMES = ("label", "labels", "fine_label", "category", "class")
NO_HEADER = "If the file has no header row, name its columns in order with --column_names."


class LastResort(dict[str, Sequence[str]]):
    """A layout that is read only if no other fits."""


def names_for(flag: str | None, usual: Sequence[str]) -> list[str]:
    return [flag] if flag else list(usual)


def candidates(header: Iterable[str], names: Sequence[str]) -> list[str]:
    """`translation.en` answers to `en`."""
    header, wanted = list(header), {*map(plain_name, names)}
    return [
        column for column in header if wanted & {plain_name(column), plain_name(column).removeprefix("translation.")}
    ]


def resolve_column(
    where: str | Path, role: str, columns: Sequence[str], cells_of: Callable[[str], Any] | None = None
) -> str:
    """The one column for a role. Of several, any will do only if they hold the same."""
    if len({*map(plain_name, columns)}) < len(columns):
        raise InputError(
            f"More than one column of {where} is named {columns[0]!r}: {list(columns)}. Rename or remove one."
        )
    if len(columns) > 1 and (cells_of is None or any(cells_of(other) != cells_of(columns[0]) for other in columns[1:])):
        raise InputError(
            f"{where}: {' and '.join(map(repr, columns))} could each be the {role}. Say which with --{role}_column."
        )
    return columns[0]


def fitting_layouts(header: Iterable[str], layouts: Sequence[Layout]) -> list[dict[str, list[str]]]:
    """For each layout whose roles can all be filled, the candidates for each."""
    header = list(header)
    matched = [{role: candidates(header, names) for role, names in layout.items()} for layout in layouts]
    return [
        roles
        for roles in matched
        if all(roles.values()) and len({name for each in roles.values() for name in each}) >= len(roles)
    ]


def require_columns(
    where: str | Path, header: Sequence[str], layouts: Sequence[Layout], cells_of: Callable[[str], Any] | None = None
) -> dict[str, str]:
    """Each role's column."""
    first, *others = _fitting_or_refused(where, header, layouts)
    for other in others:
        if other.keys() != first.keys():
            ways = f"{_as_flags(first)}, or with {_as_flags(other)}"
            raise InputError(f"{where} can be read in two ways. Choose one with {ways}.")
    chosen = {role: resolve_column(where, role, columns, cells_of) for role, columns in first.items()}
    had_rivals = any(len(columns) > 1 for columns in first.values())
    if had_rivals or any(chosen[role] not in columns for other in others for role, columns in other.items()):
        logger.info(f"{where}: using {' and '.join(f'{column!r} as the {role}' for role, column in chosen.items())}.")
    return chosen


def _fitting_or_refused(
    where: str | Path, header: Sequence[str], layouts: Sequence[Layout]
) -> list[dict[str, list[str]]]:
    first_choices = fitting_layouts(header, [layout for layout in layouts if not isinstance(layout, LastResort)])
    last_resorts = fitting_layouts(header, [layout for layout in layouts if isinstance(layout, LastResort)])
    if not first_choices and not last_resorts:
        raise _missing_columns(where, header, layouts)
    return first_choices or last_resorts


def _missing_columns(where: str | Path, header: Sequence[str], layouts: Sequence[Layout]) -> InputError:
    # A layout that is only part of another, and has the rest in columns of any name, would read as a riddle.
    whole = [layout for layout in layouts if not any(layout.keys() < other.keys() for other in layouts)]
    wanted = dict.fromkeys(" and ".join(repr(names[0]) for names in layout.values()) for layout in whole)
    flags = ", ".join(dict.fromkeys(f"--{role}_column" for layout in layouts for role in layout))
    listed = ", ".join(repr(name[:40]) for name in header[:20])
    return InputError(
        f"{where} needs the columns {', or '.join(wanted)}. Found: {listed}. Say which is which with {flags}. "
        f"{NO_HEADER}"
    )


def _as_flags(roles: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(f"--{role}_column {columns[0]}" for role, columns in roles.items())


def cell_named(cells: Cells, name: str) -> Any:
    return next((cells[column] for column in candidates(cells, [name])), None)


def joined(cells: Iterable[Cell]) -> str:
    """Several texts of a row as one, each on a line of its own."""
    return "\n".join(str(cell) for cell in cells if cell is not None and str(cell).strip())
