"""Folds for cross-validation, in which no row is judged by a fit that saw a copy of it, or its group."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

FOLDS = 5
Rows = np.ndarray


def first_equals(keys: Iterable[Hashable | None]) -> np.ndarray:
    """For each row, the number of the first with the same key. None equals nothing."""
    firsts: dict[Hashable, int] = {}
    return np.array([row if key is None else firsts.setdefault(key, row) for row, key in enumerate(keys)], int)


@dataclass(frozen=True)
class Relations:
    """A number for each row: one that equal `inputs` share, and one that the rows of a group do."""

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
