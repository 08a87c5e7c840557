"""95% intervals."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import sparse

from hf_calib.errors import InputError

Z_95 = NormalDist().inv_cdf(0.975)
_DRAWS, _MOST_BLOCKS = 1000, 2000
_SPARSE = 8  # Times as many cells as are filled, for a sparse product to be faster.


def wilson_bounds(rate: Any, trials: Any, z: float = Z_95) -> tuple[Any, Any]:
    centre, shrink = rate + z * z / (2 * trials), 1 + z * z / trials
    spread = z * np.sqrt(rate * (1 - rate) / trials + z * z / (4 * trials * trials))
    # Rounding must not push the rate out of its own interval.
    return np.clip((centre - spread) / shrink, 0, rate), np.clip((centre + spread) / shrink, rate, 1)


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a rate.

    Example:
        low, high = wilson_interval(17, 20)  # 0.64, 0.95
    """
    if not 0 <= successes <= trials or trials <= 0:
        raise InputError(f"{successes} successes in {trials} trials: need at least one trial, and no more successes.")
    low, high = wilson_bounds(successes / trials, trials)
    return float(low), float(high)


@dataclass(frozen=True)
class Estimate:
    """A figure and its interval; None where undefined. `draws` pair up with those of the same `Bootstrap`."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    draws: np.ndarray | None = field(default=None, repr=False, compare=False)
    # For a figure that noise inflates: draws of the most and of the least that its error may be.
    error_bounds: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_draws(cls, values: np.ndarray) -> "Estimate":
        """The percentile interval. `values` has the figure first, then its draws."""
        value, draws = float(values[0]), values[1:]
        if not np.isfinite(value):
            return cls()
        if not np.isfinite(draws).any():
            return cls(value)
        low, high = np.quantile(draws[np.isfinite(draws)], [0.025, 0.975])
        return cls(value, min(float(low), value), max(float(high), value), draws)

    @classmethod
    def of_rate(cls, successes: np.ndarray, trials: np.ndarray, independent: bool = True) -> "Estimate":
        found = cls.from_draws(ratio(successes, trials))
        if found.value is None or (not independent and found.low != found.high):
            return found
        return cls(found.value, *wilson_interval(round(successes[0]), round(trials[0])), found.draws)

    def as_json(self) -> dict[str, float | None]:
        return {"value": self.value, "low": self.low, "high": self.high}


def ratio(top: Any, bottom: Any) -> np.ndarray:
    """NaN where the bottom is zero."""
    return top / np.where(bottom > 0, bottom, np.nan)


class Bootstrap:
    """Resamples units with replacement, for any figure that is a function of sums.

    Beyond 2,000 units, they are first dealt at random into 2,000 blocks. Blocks are as independent as the units, and
    the cost of a draw no longer grows with the data.
    """

    def __init__(self, units: np.ndarray, seed: int = 0, num_units: int | None = None, draws: int = _DRAWS) -> None:
        generator, num_units = np.random.default_rng(seed), num_units or int(units.max()) + 1
        self._size = min(num_units, _MOST_BLOCKS)
        self._block_of_unit = generator.permutation(num_units) % self._size
        self._blocks = self._block_of_unit[units]
        # One unit says nothing about its own variation.
        picks = generator.integers(self._size, size=(draws * (num_units > 1), self._size))
        self._weights = np.array([np.ones(self._size), *(np.bincount(row, minlength=self._size) for row in picks)])

    def over(self, units: np.ndarray) -> "Bootstrap":
        """A bootstrap with the same draws, for other targets of the same units."""
        other = copy.copy(self)
        other._blocks = self._block_of_unit[units]
        return other

    def with_draws(self, draws: int) -> "Bootstrap":
        """Only the first of these."""
        other = copy.copy(self)
        other._weights, other._weights_by_block = self._weights[: 1 + draws], self._weights[: 1 + draws].T.copy()
        return other

    def unit_repeats(self, draws: int) -> Iterator[np.ndarray]:
        """How often each unit occurs in the data, and in each of the first draws."""
        return (weights.astype(int)[self._block_of_unit] for weights in self._weights[: 1 + draws])

    def sums(self, values: np.ndarray | None, categories: np.ndarray, count: int) -> np.ndarray:
        """`[1 + draws, count]`: the sum of `values`, or the targets, in each category. Row 0 is the data's."""
        cells = np.bincount(self._blocks * count + categories, values, self._size * count)
        cells = cells.reshape(self._size, count)
        # Of one class among a thousand, nearly every cell is empty.
        if np.count_nonzero(cells) * _SPARSE < cells.size:
            return (sparse.csr_array(cells.T) @ self._weights_by_block).T
        return self._weights @ cells

    @cached_property
    def _weights_by_block(self) -> np.ndarray:
        return np.ascontiguousarray(self._weights.T)

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        return self._weights @ np.bincount(self._blocks, values, self._size)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return ratio(self.total(values), self.total())

    def unit_sums(self, rows: np.ndarray) -> np.ndarray:
        """Like `sums`, for a matrix with a row for each unit."""
        return self._weights @ np.stack([np.bincount(self._block_of_unit, each, self._size) for each in rows.T], axis=1)
