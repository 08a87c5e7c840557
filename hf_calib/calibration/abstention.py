"""Accept only the answers that are sure enough, with a bound on their error.

The threshold comes from a fixed-sequence test (Learn then Test, arXiv 2110.01052). docs/promises.md has the argument.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import betainc, betaincinv

_THRESHOLDS, _GRANTS = 100, 4
_MOST_ROWS_CONSIDERED, _FEWEST_TO_EXTRAPOLATE = 10_000_000, 10
_ERRORS_TO_OFFER = (*(np.arange(1, 10) / 1000), *(np.arange(1, 100) / 100))
_OUT_OF_SCOPE_GRANTS = (0.3, 0.5, 0.65, 0.8)  # Shares of the rows. Among fewer, the foreign ones always weigh too much.


@dataclass(frozen=True)
class RiskCurve:
    """At each threshold, strictest first: how many of the `answers` reach it, and how many of those are wrong.

    Attributes:
        independent: How many independent answers the accepted ones are worth. Those of one group count as one.
        refused: How many answers may never be accepted.
        out_of_scope: How many of `out_of_scope_rows` rows that belong to no class reach it.
        out_of_scope_share: The share of such rows that a later promise is to withstand.
        shipped_shares: The share of the answers that reach it under the fit that is shipped, which has seen them.
    """

    thresholds: list[float]
    accepted: list[int]
    errors: list[int]
    independent: list[float]
    answers: int
    refused: int = 0
    out_of_scope: list[int] | None = None
    out_of_scope_rows: int = 0
    out_of_scope_share: float | None = None
    shipped_shares: list[float] | None = None

    @classmethod
    def of(cls, scores: np.ndarray, wrong: np.ndarray, groups: np.ndarray | None = None) -> "RiskCurve":
        """An answer that may never be accepted has a score of −inf."""
        order = np.argsort(-scores, kind="stable")[: int((scores > -np.inf).sum())]
        descending = scores[order]
        places = np.unique(np.ceil(np.linspace(0, len(order), _THRESHOLDS + 1)[1:]).astype(int))
        counts = np.unique(
            np.searchsorted(-descending, -descending[places[places > 0] - 1], "right")
        )  # With their ties.
        # Kish's effective sample size, m² / Σ size². A group's answer of rank r adds 2r + 1 to that sum.
        squares = (2 * _ranks_within(order if groups is None else groups[order]) + 1).cumsum()
        return cls(
            descending[counts - 1].tolist(),
            counts.tolist(),
            wrong[order].cumsum()[counts - 1].tolist(),
            (counts**2 / squares[counts - 1]).tolist(),
            len(scores),
            len(scores) - len(order),
        )

    def with_out_of_scope(self, scores: np.ndarray) -> "RiskCurve":
        return replace(self, out_of_scope=self._reached_by(scores).tolist(), out_of_scope_rows=len(scores))

    def with_shipped(self, scores: np.ndarray) -> "RiskCurve":
        return replace(self, shipped_shares=(self._reached_by(scores) / max(1, len(scores))).tolist())

    def _reached_by(self, scores: np.ndarray) -> np.ndarray:
        return len(scores) - np.searchsorted(np.sort(scores), self.thresholds)

    def with_more_out_of_scope(self, growth: float) -> "RiskCurve":
        """As if so many times the rows of no class had been given."""
        reached = [round(growth * count) for count in self.out_of_scope or ()]
        return replace(self, out_of_scope=reached, out_of_scope_rows=round(growth * self.out_of_scope_rows))

    def error_bounds(self, risk: float) -> np.ndarray:
        """Clopper and Pearson's upper bound at each threshold."""
        rows = np.array(self.independent)
        return _upper(rows * np.divide(self.errors, self.accepted), rows, risk)

    def loosest(
        self, max_error: float, risk: float, out_of_scope_share: float | None = None, growth: float = 1.0
    ) -> int | None:
        """The place of the loosest threshold that passes. `growth` pretends to have so many times the answers."""
        if not self.thresholds:
            return None
        rows = growth * np.array(self.independent)
        errors = rows * np.divide(self.errors, self.accepted)
        fewest = math.log(risk / _GRANTS) / math.log(1 - max_error)
        # The later starts are for a model that is right often enough, but hardly knows when.
        sizes = np.geomspace(fewest, max(fewest, rows.max() / 2), _GRANTS)
        starts = np.searchsorted(np.maximum.accumulate(rows), sizes)
        p_values = np.where(errors < rows, betainc(np.maximum(rows - errors, 1e-9), errors + 1, 1 - max_error), 1.0)
        passes: Callable[[int, float], Any] = lambda place, level: p_values[place] <= level  # noqa: E731
        if out_of_scope_share:
            starts = np.searchsorted(self.accepted, self.answers * np.array(_OUT_OF_SCOPE_GRANTS))
            passes = lambda place, level: self._mixed_error(place, level, out_of_scope_share, growth) <= max_error  # noqa: E731
        # Grown, a few lucky answers at the top would pass for many.
        first = 0 if growth == 1 else np.searchsorted(self.accepted, min(_FEWEST_TO_EXTRAPOLATE, self.accepted[-1]))
        level, loosest = 0.0, None
        for place, grants in enumerate(np.bincount(starts.clip(first, len(rows) - 1), minlength=len(rows))):
            level += risk / _GRANTS * grants
            if level and passes(place, level):
                loosest = place
            else:
                level = 0.0
        return loosest

    def _mixed_error(self, place: int, level: float, share: float, growth: float) -> float:
        """A bound on the error where `share` of the rows belong to no class. Its three parts share the `level`."""
        assert self.out_of_scope is not None
        worth = growth * self.independent[place] / self.accepted[place]
        rows, errors = worth * self.answers, worth * self.errors[place]
        wrong = _upper(errors, rows, level / 4)
        right = 1 - _upper(rows - worth * self.accepted[place] + errors, rows, level / 4)
        foreign = _upper(self.out_of_scope[place], self.out_of_scope_rows, level / 2)
        bad = (1 - share) * wrong + share * foreign
        return float(bad / (bad + (1 - share) * right))


def _ranks_within(groups: np.ndarray) -> np.ndarray:
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _rounded_up(count: float) -> int:
    """To two digits."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return math.ceil(count / step) * step


def _upper(errors: Any, rows: Any, risk: float) -> Any:
    return np.where(errors < rows, betaincinv(errors + 1, np.maximum(rows - errors, 1e-9), 1 - risk), 1.0)


@dataclass(frozen=True)
class Abstention:
    """With probability `confidence_level`, new answers at or above `threshold` have an error of at most `max_error`.

    Attributes:
        threshold: None where no threshold can promise that.
        rows: How many answers it was set on.
        rows_needed: Without a threshold, about how many validation rows would give one; None if more would not.
        min_quality: For generated text, the quality below which it counts as wrong.
        on: The column that the threshold is for. Where that is `confidence`, `p_correct` rises with it.
        lowest_error: Without a threshold, the least that these rows can promise.
        out_of_scope_share: It holds with up to this share of rows that belong to no class.
        out_of_scope_rows_needed: Without a threshold, about how many examples of those it takes, if they are too few.
        withdrawn: Why there is no threshold, where the numbers of rows and errors alone would not say.
    """

    max_error: float
    confidence_level: float
    threshold: float | None
    rows: int
    rows_needed: int | None = None
    min_quality: float | None = None
    on: str = "confidence"
    lowest_error: float | None = None
    out_of_scope_share: float | None = None
    out_of_scope_rows_needed: int | None = None
    withdrawn: str | None = None

    @classmethod
    def fit(cls, scores: np.ndarray, wrong: np.ndarray, max_error: float, confidence_level: float) -> "Abstention":
        return cls.on_curve(RiskCurve.of(scores, wrong), max_error, confidence_level)

    @classmethod
    def on_curve(
        cls,
        curve: RiskCurve,
        max_error: float,
        confidence_level: float,
        *,
        models: int = 1,
        given_rows: int | None = None,
        out_of_scope_share: float | None = None,
    ) -> "Abstention":
        """The risk is shared among the `models` that the same rows chose from. The user gave `given_rows` in all."""
        risk, share = (1 - confidence_level) / models, out_of_scope_share
        made = cls(max_error, confidence_level, None, curve.answers, out_of_scope_share=share)
        if (place := curve.loosest(max_error, risk, share)) is not None:
            return replace(made, threshold=curve.thresholds[place])
        errors = (error for error in _ERRORS_TO_OFFER if error > max_error)
        lowest = next((float(error) for error in errors if curve.loosest(error, risk, share) is not None), None)
        made, rows, growth = replace(made, lowest_error=lowest), max(1, given_rows or curve.answers), 1.0
        while (growth := 1.1 * growth) * rows < _MOST_ROWS_CONSIDERED:
            both = curve.with_more_out_of_scope(growth)
            if both.loosest(max_error, risk, share, growth) is None:
                continue
            needed, examples = _rounded_up(growth * rows), _rounded_up(both.out_of_scope_rows)
            if curve.loosest(max_error, risk, share, growth) is not None:
                return replace(made, rows_needed=needed)
            if both.loosest(max_error, risk, share) is not None:
                return replace(made, out_of_scope_rows_needed=examples)
            return replace(made, rows_needed=needed, out_of_scope_rows_needed=examples)
        return made

    def accepts(self, score: Any) -> Any:
        return score >= (np.inf if self.threshold is None else self.threshold)

    def remedy(self) -> str:
        if self.withdrawn:
            return self.withdrawn
        needed = {
            "validation rows like these": self.rows_needed,
            "rows in --out_of_scope_file": self.out_of_scope_rows_needed,
        }
        if wanted := " and ".join(f"{count:,} {what}" for what, count in needed.items() if count):
            remedy = f"It was tried on {self.rows:,} answers. About {wanted} would do."
        elif self.rows < math.log((1 - self.confidence_level) / _GRANTS) / math.log(1 - self.max_error):
            remedy = (
                f"It was tried on {self.rows:,} answers, too few even for a model that is never wrong. "
                "Give more validation data."
            )
        else:
            remedy = (
                f"Among the {self.rows:,} answers that it was tried on, even the surest are wrong too often. "
                "Train a better model."
            )
        if self.lowest_error is None:
            return remedy
        return (
            f"{remedy} The lowest error that these rows can promise is {100 * self.lowest_error:g}%: "
            f"--max_error {self.lowest_error:g}."
        )
