"""Accept only the answers that are sure enough, with a bound on their error.

The threshold comes from a fixed-sequence test (Learn then Test, arXiv 2110.01052). docs/promises.md has the argument.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr, betainc, betaincinv

from hf_calib.calibration.evidence import effective_size, one_of_each
from hf_calib.types import Json

USUAL_ERROR = 0.05  # Rows are held out, and drawn for labelling, so that this could be promised later.
_THRESHOLDS, _GRANTS = 100, 4
_MOST_ROWS_CONSIDERED, _FEWEST_TO_EXTRAPOLATE = 10_000_000, 10
_ERRORS_TO_OFFER = (*(np.arange(1, 10) / 1000), *(np.arange(1, 100) / 100))
_OUT_OF_SCOPE_GRANTS = (0.3, 0.5, 0.65, 0.8)  # Shares of the rows. Among fewer, the foreign ones always weigh too much.
_WRONG_IN_ENOUGH_ROWS = 15  # At the promised error. A model that is wrong half as often then passes as a rule.


def chance_of_so_few(errors: Any, answers: Any, error_rate: float) -> Any:
    """The p-value of the exact binomial test, also for counts that are not whole."""
    return np.where(errors < answers, betainc(np.maximum(answers - errors, 1e-9), errors + 1, 1 - error_rate), 1.0)


def chance_of_so_many(errors: Any, answers: Any, error_rate: float) -> Any:
    return chance_of_so_few(answers - errors, answers, 1 - error_rate)


def fewest_rows(max_error: float, risk: float) -> float:
    """How many independent rows a model that is never wrong needs for that promise."""
    return math.log(risk / _GRANTS) / math.log(1 - max_error)


def enough_rows(max_error: float) -> int:
    """How many to hold out or to label for that promise."""
    return math.ceil(round(_WRONG_IN_ENOUGH_ROWS / max_error, 6))


def most_errors(rows: int, max_error: float, risk: float) -> int:
    """How many of so many accepted answers may be wrong, for the test to pass in any case."""
    return int((bdtr(np.arange(rows), rows, max_error) <= risk / _GRANTS).sum()) - 1


class Counts(NamedTuple):
    """At each threshold: how many of the `answers` reach it, and how many of those are wrong."""

    answers: int
    accepted: np.ndarray
    errors: np.ndarray

    @classmethod
    def at(cls, thresholds: list[float], scores: np.ndarray, wrong: np.ndarray) -> "Counts":
        return cls(len(scores), _reaching(thresholds, scores), _reaching(thresholds, scores[wrong]))


def _reaching(thresholds: list[float], scores: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


@dataclass(frozen=True)
class RiskCurve:
    """At each threshold, strictest first: how many of the `answers` reach it, and how many of those are wrong.

    Attributes:
        independent: About how many independent answers the accepted ones are worth, for the test of drift.
        refused: How many answers may never be accepted.
        out_of_scope: How many of `out_of_scope_rows` rows that belong to no class reach it.
        out_of_scope_share: The share of such rows that a later promise is to withstand.
        shipped_shares: The share of the answers that reach it under the fit that is shipped, which has seen them.
        samples: A threshold must pass on each of these. The first is of independent answers. They are not stored.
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
    samples: tuple[Counts, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, scores: np.ndarray, wrong: np.ndarray, groups: np.ndarray | None = None) -> "RiskCurve":
        """An answer that may never be accepted has a score of −inf. The answers of a group are not independent."""
        groups = np.arange(len(scores)) if groups is None else groups
        drawn = one_of_each(groups)
        return cls.untested(scores, wrong, groups).tested_on(scores[drawn], wrong[drawn]).tested_on(scores, wrong)

    @classmethod
    def untested(cls, scores: np.ndarray, wrong: np.ndarray, groups: np.ndarray) -> "RiskCurve":
        """With the thresholds at the quantiles of the scores, and no samples yet."""
        descending = -np.sort(-scores[scores > -np.inf])
        places = np.ceil(np.linspace(0, len(descending), _THRESHOLDS + 1)[1:]).astype(int)
        thresholds = np.unique(descending[places[places > 0] - 1])[::-1].tolist()
        answers, accepted, errors = Counts.at(thresholds, scores, wrong)
        worth = accepted * effective_size(groups) / max(1, answers)
        return cls(thresholds, accepted.tolist(), errors.tolist(), worth.tolist(), answers, answers - len(descending))

    def tested_on(self, scores: np.ndarray, wrong: np.ndarray) -> "RiskCurve":
        return replace(self, samples=(*self.samples, Counts.at(self.thresholds, scores, wrong)))

    def with_out_of_scope(self, scores: np.ndarray) -> "RiskCurve":
        return replace(self, out_of_scope=_reaching(self.thresholds, scores).tolist(), out_of_scope_rows=len(scores))

    def with_shipped(self, scores: np.ndarray) -> "RiskCurve":
        return replace(self, shipped_shares=(_reaching(self.thresholds, scores) / max(1, len(scores))).tolist())

    def with_more_out_of_scope(self, growth: float) -> "RiskCurve":
        """As if so many times the rows of no class had been given."""
        reached = [round(growth * count) for count in self.out_of_scope or ()]
        return replace(self, out_of_scope=reached, out_of_scope_rows=round(growth * self.out_of_scope_rows))

    def as_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "samples"}

    def loosest(
        self, max_error: float, risk: float, out_of_scope_share: float | None = None, growth: float = 1.0
    ) -> int | None:
        """The place of the loosest threshold that passes. `growth` pretends to have so many times the answers."""
        if not self.thresholds:
            return None
        counts = np.min([sample.accepted for sample in self.samples], axis=0)
        fewest = fewest_rows(max_error, risk)
        # The later starts are for a model that is right often enough, but hardly knows when.
        starts = np.searchsorted(growth * counts, np.geomspace(fewest, max(fewest, growth * counts[-1] / 2), _GRANTS))
        if out_of_scope_share:
            starts = np.searchsorted(self.accepted, self.answers * np.array(_OUT_OF_SCOPE_GRANTS))
        of_samples = [
            chance_of_so_few(growth * each.errors, growth * each.accepted, max_error) for each in self.samples
        ]
        p_values = np.max(of_samples, axis=0)

        def passes(place: int, level: float) -> bool:
            if not out_of_scope_share:
                return p_values[place] <= level
            return self._mixed_error(place, level, out_of_scope_share, growth) <= max_error

        # Grown, a few lucky answers at the top would pass for many.
        first = 0 if growth == 1 else np.searchsorted(counts, min(_FEWEST_TO_EXTRAPOLATE, counts[-1]))
        level, loosest = 0.0, None
        for place, grants in enumerate(np.bincount(starts.clip(first, len(counts) - 1), minlength=len(counts))):
            level += risk / _GRANTS * grants
            if level and passes(place, level):
                loosest = place
            else:
                level = 0.0
        return loosest

    def _mixed_error(self, place: int, level: float, share: float, growth: float) -> float:
        """A bound on the error where `share` of the rows belong to no class. Its three parts share the `level`."""
        assert self.out_of_scope is not None
        at_place = [(each.answers, each.accepted[place], each.errors[place]) for each in self.samples]
        rows, accepted, errors = growth * np.array(at_place).T
        wrong = upper_bound(errors, rows, level / 4)
        right = 1 - upper_bound(rows - accepted + errors, rows, level / 4)
        foreign = upper_bound(self.out_of_scope[place], self.out_of_scope_rows, level / 2)
        bad = (1 - share) * wrong + share * foreign
        return float((bad / (bad + (1 - share) * right)).max())


def rounded_up(count: float) -> int:
    """To two digits."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return math.ceil(count / step) * step


def upper_bound(errors: Any, rows: Any, risk: float) -> Any:
    """Clopper and Pearson's upper bound on a rate."""
    return np.where(errors < rows, betaincinv(errors + 1, np.maximum(rows - errors, 1e-9), 1 - risk), 1.0)


@dataclass(frozen=True)
class Abstention:
    """With probability `confidence_level`, new answers at or above `threshold` have an error of at most `max_error`.

    Attributes:
        threshold: None where no threshold can promise that.
        rows: How many independent answers it was set on.
        rows_needed: Without a threshold, about how many validation rows would give one; None if more would not.
        min_quality: For generated text, the quality below which it counts as wrong.
        on: The column that the threshold is for. Where that is `confidence`, `p_correct` rises with it.
        lowest_error: Without a threshold, the least that these rows can promise.
        out_of_scope_share: It holds with up to this share of rows that belong to no class.
        out_of_scope_rows_needed: Without a threshold, about how many examples of those it takes, if they are too few.
        withdrawn: Why there is no threshold, where the numbers of rows and errors alone would not say.
        unit: What counts once in it: a "row", a "distinct input", a "sentence" or a "group". None before version 5.
        assumes_new_rows: The model no longer knew its training rows, so none could be left out.
        directions: For a translator of several, those that the validation rows had.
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
    unit: str | None = None
    assumes_new_rows: bool = False
    directions: list[str] | None = None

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
        made = cls(max_error, confidence_level, None, curve.samples[0].answers, out_of_scope_share=share)
        if (place := curve.loosest(max_error, risk, share)) is not None:
            return replace(made, threshold=curve.thresholds[place])
        errors = (error for error in _ERRORS_TO_OFFER if error > max_error)
        lowest = next((float(error) for error in errors if curve.loosest(error, risk, share) is not None), None)
        made, rows, growth = replace(made, lowest_error=lowest), max(1, given_rows or curve.answers), 1.0
        while (growth := 1.1 * growth) * rows < _MOST_ROWS_CONSIDERED:
            both = curve.with_more_out_of_scope(growth)
            if both.loosest(max_error, risk, share, growth) is None:
                continue
            needed, examples = rounded_up(growth * rows), rounded_up(both.out_of_scope_rows)
            if curve.loosest(max_error, risk, share, growth) is not None:
                return replace(made, rows_needed=needed)
            if both.loosest(max_error, risk, share) is not None:
                return replace(made, out_of_scope_rows_needed=examples)
            return replace(made, rows_needed=needed, out_of_scope_rows_needed=examples)
        return made

    def accepts(self, score: Any) -> Any:
        return score >= (math.inf if self.threshold is None else self.threshold)

    @property
    def scope(self) -> str:
        """What the promise is about, and what it takes on trust. Empty for new, independent rows."""
        sentences = []
        if self.unit == "distinct input":
            sentences.append("That holds by row, and also with near-duplicates counted once.")
        if self.unit in ("sentence", "group"):
            sentences.append(f"Each {self.unit} counts equally in that, however many answers it has.")
        if self.directions:
            sentences.append(f"It covers {', '.join(self.directions)} together, mixed as in the validation data.")
        if self.assumes_new_rows:
            sentences.append(
                "It holds only if the model was not trained on the validation rows, which could not be checked."
            )
        return " ".join(sentences)

    def failure(self) -> str:
        return f"An error of at most {100 * self.max_error:g}% is out of reach, so nothing is accepted. {self.remedy()}"

    def remedy(self) -> str:
        if self.withdrawn:
            return self.withdrawn
        needed = {
            "validation rows like these": self.rows_needed,
            "rows in --out_of_scope_file": self.out_of_scope_rows_needed,
        }
        if wanted := " and ".join(f"{count:,} {what}" for what, count in needed.items() if count):
            remedy = f"It was tried on {self.rows:,} answers. About {wanted} would do."
        elif self.rows < fewest_rows(self.max_error, 1 - self.confidence_level):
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
