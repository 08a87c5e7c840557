"""Rows that occur in two splits, and columns that give the label away."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_calib.types import Cell

_MOST_ROWS, _LEAST_ROWS, _FOLDS = 50_000, 20, 5
# A column is suspect if it alone removes this share of the errors that guessing makes.
SUSPECT_SKILL = 0.9


class Repeats(NamedTuple):
    """Validation rows, by number.

    Attributes:
        in_training: Those whose input is also trained on.
        keys: Of those that have copies.
        steered: Those that steered an earlier run; None where no stored row says which did.
    """

    in_training: list[int]
    keys: dict[int, str]
    steered: list[int] | None = None


def row_key(*cells: Any) -> bytes:
    """Equal for rows that differ only in letter case or spacing."""
    digest = hashlib.blake2b(digest_size=12)
    for cell in cells:
        digest.update(
            cell if isinstance(cell, bytes) else " ".join(str(cell).casefold().split()).encode("utf-8", "replace")
        )
        digest.update(b"\0")
    return digest.digest()


def repeated_rows(earlier: Iterable[Hashable], later: Sequence[Hashable]) -> list[int]:
    """The places in `later` whose key also occurs in `earlier`, which is read once and not kept."""
    wanted = set(later)
    shared = {key for key in earlier if key in wanted}
    return [place for place, key in enumerate(later) if key in shared]


def column_skill(values: Sequence[Cell], labels: Sequence[Cell]) -> float | None:
    """How well one column predicts the label on held-out rows: balanced accuracy, scaled from 0 (chance) to 1.

    The best of three simple rules: look the value up, take the nearest number, or find the label's name in the text.
    None if there is too little to tell.
    """
    picked = np.random.default_rng(0).permutation(len(labels))[:_MOST_ROWS]
    texts = ["" if values[place] is None else str(values[place]).strip().casefold() for place in picked]
    names, classes, sizes = np.unique(
        [str(labels[place]).strip().casefold() for place in picked], return_inverse=True, return_counts=True
    )
    if len(picked) < _LEAST_ROWS or (sizes > 1).sum() < 2:
        return None
    codes: dict[str, int] = {}
    guesses = [_cross_validated(np.array([codes.setdefault(text, len(codes)) for text in texts]), classes, exact=True)]
    if (numbers := _as_numbers(texts)) is not None:
        guesses.append(_cross_validated(numbers, classes, exact=False))
    else:
        pattern = re.compile(
            r"(?<!\w)(" + "|".join(map(re.escape, sorted(map(str, names), key=len, reverse=True))) + r")(?!\w)"
        )
        guesses.append(
            np.array([np.searchsorted(names, found[1]) if (found := pattern.search(text)) else -1 for text in texts])
        )
    recall = max((np.bincount(classes, guess == classes) / sizes)[sizes > 1].mean() for guess in guesses)
    chance = 1 / (sizes > 1).sum()
    return max(0.0, float((recall - chance) / (1 - chance)))


def _as_numbers(texts: list[str]) -> np.ndarray | None:
    """Blanks get a value of their own, since a field that is filled in only for one class gives it away too."""
    try:
        return np.nan_to_num(
            [float(text.replace(",", ".")) if text else np.nan for text in texts],
            nan=-1e300,
            posinf=1e300,
            neginf=-1e300,
        )
    except ValueError:
        dates = [re.sub(r"\D", "", text).ljust(14, "0")[:14] for text in texts]
        is_dated = all(not text or re.match(r"\d{4}-\d\d-\d\d", text) for text in texts)
        return np.array(dates, dtype=float) if is_dated else None


def _cross_validated(values: np.ndarray, classes: np.ndarray, exact: bool) -> np.ndarray:
    """For each row, the commonest class among the other folds' rows of the same value, or else of the nearest."""
    guesses, folds, width = np.empty_like(classes), np.arange(len(classes)) % _FOLDS, classes.max() + 1
    for fold in range(_FOLDS):
        known, level = np.unique(values[folds != fold], return_inverse=True)
        pairs, votes = np.unique(level * width + classes[folds != fold], return_counts=True)
        by_level = np.lexsort((votes, pairs // width))
        winner = (pairs % width)[by_level][np.append(np.diff((pairs // width)[by_level]) > 0, True)]
        asked = values[folds == fold]
        nearest = np.searchsorted(known[:-1] / 2 + known[1:] / 2, asked)
        guesses[folds == fold] = np.where(exact & (known[nearest] != asked), -1, winner[nearest])
    return guesses
