"""Which rows are evidence: those that are new to the model, and independent of each other.

Every promise, and every verdict of `check`, takes its rows from here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.labels import class_key
from hf_calib.metrics.duplicates import (
    UNKNOWN,
    Fingerprint,
    exact_fingerprint,
    first_equals,
    near_duplicates,
    near_duplicates_after,
    text_fingerprint,
)
from hf_calib.metrics.predictions import INPUT_KEY, OTHER_CLASS, SMALLEST_PROBABILITY, USED, Predictions

FOLDS, FEWEST_TO_FIT = 5, 10
TRAINING, STEERING = "training", "steering"  # What a run may have used a validation row for.
TASKS_WITH_NAMES_FOR_INPUTS = ("image_classes", "image_labels", "transcript")

Rows = np.ndarray  # Their numbers.


@dataclass(frozen=True)
class Relations:
    """A number for each row: one that near-duplicate `inputs` share, and one that the rows of a group do."""

    inputs: np.ndarray
    groups: np.ndarray | None = None

    @property
    def units(self) -> np.ndarray:
        """What is drawn independently."""
        return self.inputs if self.groups is None else self.groups

    def folds(self, rows: Rows) -> list[tuple[Rows, Rows]]:
        """For each fold of `rows`: those to fit on, and those that are held out."""
        units, unit_of = np.unique(self.units[rows], return_inverse=True)
        fold_of = (np.random.default_rng(0).permutation(len(units)) % FOLDS)[unit_of]
        inputs = self.inputs[rows]
        return [
            (rows[~np.isin(inputs, inputs[fold_of == fold])], rows[fold_of == fold])
            for fold in range(min(FOLDS, len(units)))
        ]


@dataclass(frozen=True)
class Evidence:
    """Some rows' relations, and whether training has used each. A near-duplicate of a used row counts as used."""

    relations: Relations
    is_used: np.ndarray

    @classmethod
    def of(cls, rows: Predictions, group_column: str | None = None, uses: Sequence[str] | None = None) -> "Evidence":
        inputs = _similar_inputs(rows)
        relations = Relations(np.arange(rows.num_examples) if inputs is None else inputs, _groups(rows, group_column))
        return cls(relations, np.array([*map(bool, uses or [""] * rows.num_examples)], bool))

    @cached_property
    def new(self) -> Rows:
        """All the rows that are new to the model."""
        inputs = self.relations.inputs
        return np.flatnonzero(~np.isin(inputs, inputs[self.is_used]))

    @cached_property
    def distinct(self) -> Rows:
        """One of each set of near-duplicates among those."""
        return self.new[_drawn(self.relations.inputs[self.new], self._lots[self.new])]

    def independent(self, example: np.ndarray | None = None) -> np.ndarray:
        """The places of one answer for each group or, without groups, for each distinct input.

        Args:
            example: The row of each answer. By default every row has one.
        """
        example = np.arange(len(self.is_used)) if example is None else example
        places = np.flatnonzero(np.isin(example, self.distinct))
        lots = self._lots[example[places]] + np.random.default_rng(1).random(len(places))
        return places[_drawn(self.relations.units[example[places]], lots)]

    def unit(self, example: np.ndarray) -> str:
        """What counts once in a promise about answers to these rows: a group, a sentence, a distinct input or a row."""
        if self.relations.groups is not None:
            return "group"
        if len(np.unique(example)) < len(example):
            return "sentence"
        return "distinct input" if len(self.distinct) < len(self.new) else "row"

    @cached_property
    def _lots(self) -> np.ndarray:
        """At random, since copies may disagree in their label, and a sorted file puts one label first."""
        return np.argsort(np.random.default_rng(0).permutation(len(self.is_used)))


def _drawn(units: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """The place of each unit's lowest lot, in ascending order."""
    order = np.argsort(lots)
    return np.sort(order[np.unique(units[order], return_index=True)[1]])


def one_of_each(units: np.ndarray) -> np.ndarray:
    """The place of one entry of each unit, drawn at random."""
    return _drawn(units, np.random.default_rng(0).random(len(units)))


def effective_size(units: np.ndarray) -> float:
    """Kish's: about how many independent entries these are worth. It serves the test for drift, and no promise."""
    return len(units) ** 2 / max(1, (np.unique(units, return_counts=True)[1] ** 2).sum())


class Repeats(NamedTuple):
    """What the fingerprints of a split's inputs show, with an entry for each row in both arrays.

    Attributes:
        inputs: A number that near-duplicates share.
        is_trained_on: The row is nearly the same as a training row.
        steered: The rows that steered an earlier run; None where no stored row says which did.
    """

    inputs: np.ndarray
    is_trained_on: np.ndarray
    steered: list[int] | None = None

    @classmethod
    def among(cls, rows: Sequence[Fingerprint], training: Sequence[Fingerprint] | None) -> "Repeats":
        firsts = near_duplicates_after(training or (), rows)
        return cls(firsts, firsts < 0)

    def evidence(self, groups: Sequence[object] | None = None) -> Evidence:
        """`groups` has each row's cell of the column of groups, if there is one."""
        return Evidence(Relations(self.inputs, None if groups is None else group_numbers(groups)), self.is_trained_on)


def group_numbers(cells: Sequence[object]) -> np.ndarray:
    """A row whose cell is blank is a group of its own."""
    return first_equals(class_key(cell) or None for cell in cells)


def rows_for_a_repair(texts: Mapping[str, Sequence[str]], count: int) -> Rows:
    """A row that was trained on can sharpen every probability, and a class that the model lacks flatten it."""
    is_known = np.array([not name for name in texts.get(OTHER_CLASS, [""] * count)], bool)
    is_new = is_known & np.array([use != TRAINING for use in texts.get(USED, [""] * count)], bool)
    return np.flatnonzero(is_new if is_new.sum() >= FEWEST_TO_FIT else is_known)


def for_a_repair(rows: Predictions) -> Predictions:
    if OTHER_CLASS not in rows.texts and USED not in rows.texts:
        return rows
    kept = rows_for_a_repair(rows.texts, rows.num_examples)
    return rows if len(kept) == rows.num_examples else rows.select(kept)


def relations_of(rows: Predictions, group_column: str | None = None) -> Relations:
    """For cross-validation."""
    inputs = _similar_inputs(rows)
    return Relations(_equal_outputs(rows) if inputs is None else inputs, _groups(rows, group_column))


def inputs_in(texts: Mapping[str, Sequence[str]]) -> Sequence[str]:
    return texts.get("input") or texts.get("source") or ()


def stored_fingerprints(texts: Sequence[str], task_name: str | None) -> list[Fingerprint]:
    """Of the inputs as predictions hold them. For an image or a recording, that is only its name."""
    fingerprint = exact_fingerprint if task_name in TASKS_WITH_NAMES_FOR_INPUTS else text_fingerprint
    return [fingerprint(text) if text else UNKNOWN for text in texts]


def _similar_inputs(rows: Predictions) -> np.ndarray | None:
    """None where the inputs are unknown. Before version 5, only rows with exact copies had a key."""
    texts, keys = inputs_in(rows.texts), rows.texts.get(INPUT_KEY, ())
    if keys and all(keys):
        return first_equals(keys)
    if not any(texts):
        return first_equals(key or None for key in keys) if keys else None
    task_name = rows.about.get("task")
    if keys and task_name in TASKS_WITH_NAMES_FOR_INPUTS:
        texts = [key or name for key, name in zip(keys, texts, strict=True)]
    return _similar_texts(tuple(texts), task_name)


@lru_cache(maxsize=2)  # One report asks several times.
def _similar_texts(texts: tuple[str, ...], task_name: str | None) -> np.ndarray:
    return near_duplicates(stored_fingerprints(texts, task_name))


def _equal_outputs(rows: Predictions) -> np.ndarray:
    """Without the inputs, a copy shows in its three highest probabilities, whatever batch it was in.

    That is too weak a sign to drop a row, but enough to keep it from the fit that judges its twin.
    """
    if rows.probs is None or rows.is_grouped or rows.num_classes < 3:
        return np.arange(rows.num_examples)
    highest = np.sort(np.partition(rows.log_probs(), -3, axis=1)[:, -3:], axis=1)
    _, firsts, kinds, sizes = np.unique(
        highest.round(3), axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    # Many rows are alike where the scores are saturated, or have few levels.
    is_no_sign = (highest[:, 0] <= np.log(SMALLEST_PROBABILITY)) | (sizes[kinds.ravel()] > len(highest) / FOLDS / 2)
    return np.where(is_no_sign, np.arange(len(highest)), firsts[kinds.ravel()])


def _groups(rows: Predictions, column: str | None) -> np.ndarray | None:
    if column is None:
        return None
    if not (matches := candidates(rows.columns, [column])):
        raise InputError(
            f"--group_column: the validation data has no column {column!r}. Found: {', '.join(rows.columns)}."
        )
    return group_numbers(rows.columns[matches[0]])
