"""`p_correct`: a logistic regression from an answer's own signals to whether it is right."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from hf_calib.calibration.repairs import LEAST_SCALE, logistic_fit
from hf_calib.metrics.answers import GradedAnswers, Signals

_FOLDS, _FEWEST_TO_CHOOSE, _MOST_TO_CHOOSE = 5, 60, 5000
_FEWEST_MISTAKES, _CLEARLY = 5, 2.0  # To overrule a repaired probability: in standard errors of the held-out NLL.


class _Form(NamedTuple):
    """`pull` draws each weight toward its start, for signals of unit deviation."""

    has_squares: bool = False
    pull: float = 1.0


# Simplest first. A square lets a signal have a best value, as a transcript's length does.
_FORMS = (_Form(), _Form(has_squares=True), _Form(has_squares=True, pull=0.1))


@dataclass(frozen=True)
class Correctness:
    """`sigmoid(bias + Σ weight · signal + Σ square · signal²)`. As it comes, it takes the confidence at its word.

    Attributes:
        ranges: What each signal spanned in the fit. Beyond that it is clipped, since nothing is known there.
        broken: The most that an answer with a fault gets: about the share of such answers that were right.
        rows: How many answers it was fitted on.
    """

    weights: dict[str, float] = field(default_factory=lambda: {"confidence": 1.0})
    bias: float = 0.0
    ranges: dict[str, list[float]] = field(default_factory=dict)
    broken: float = 1.0
    rows: int = 0
    squares: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, answers: GradedAnswers, is_probability: bool, may_bend: bool = True) -> "Correctness":
        """Where the confidence `is_probability` of being right already, it stays unless a fit is clearly better.

        With `may_bend`, it also gets the signals' squares if those do better on held-out answers.
        """
        sound = answers.select(~answers.broken)
        if is_probability and len(sound.signals) == 1 and not _fit_is_better(sound):
            return cls(rows=len(sound.right))
        broken = float(answers.right[answers.broken].sum() / (answers.broken.sum() + 1))
        sound = sound if len(sound.right) else answers
        return _fitted(sound, is_probability, _best_form(sound, is_probability) if may_bend else _FORMS[0], broken)

    def log_odds(self, signals: Signals) -> np.ndarray:
        values = {name: np.clip(signals[name], *self.ranges.get(name, (-np.inf, np.inf))) for name in self.weights}
        parts = [weight * values[name] for name, weight in self.weights.items()]
        parts += [weight * values[name] ** 2 for name, weight in self.squares.items()]
        return self.bias + np.sum(parts, axis=0)

    def chance(self, signals: Signals, is_broken: np.ndarray | bool = False) -> np.ndarray:
        return np.minimum(expit(self.log_odds(signals)), np.where(is_broken, self.broken, 1.0))


def _fitted(answers: GradedAnswers, is_probability: bool, form: _Form, broken: float = 1.0) -> Correctness:
    names, right = list(answers.signals), answers.right
    values = np.column_stack(list(answers.signals.values()))
    middle = values.mean(0)
    if form.has_squares:
        values = np.column_stack([values, (values - middle) ** 2])
    centre, scale = values.mean(0), np.where(values.std(0) > 1e-9, values.std(0), 1.0)
    slopes = np.zeros(len(centre))
    slopes[: len(names)] = [is_probability and name == "confidence" for name in names]
    # Platt's targets, a little short of 0 and 1: a few rows that are all right prove no certainty.
    targets = np.where(right, 1 - 1 / (right.sum() + 2), 1 / ((~right).sum() + 2))
    columns = np.column_stack([(values - centre) / scale, np.full(len(right), 10.0)])  # So the bias is all but free.
    least: list[float | None] = [LEAST_SCALE if len(names) == 1 else None] * len(centre)
    start = np.append(slopes * scale, slopes @ centre / 10)
    *fitted, bias = logistic_fit(columns, targets, start, [*least, None], form.pull)
    coefficients = np.array(fitted) / scale
    (weights, squares), bias = np.split(coefficients, [len(names)]), 10 * bias - coefficients @ centre
    if form.has_squares:  # Multiplied out, so that no centre need be stored.
        weights, bias = weights - 2 * squares * middle, bias + squares @ middle**2
    # A single signal must keep its order everywhere, since a promise may be set on it.
    ranges = {name: [float(own.min()), float(own.max())] for name, own in answers.signals.items() if len(names) > 1}
    linear, quadratic = (dict(zip(names, each.tolist(), strict=False)) for each in (weights, squares))
    return Correctness(linear, float(bias), ranges, broken, len(right), quadratic)


def _held_out(answers: GradedAnswers, is_probability: bool, form: _Form) -> np.ndarray:
    """Each answer's log-likelihood under a fit to the others."""
    sign, found = np.where(answers.right, 1, -1), np.zeros(len(answers.right))
    # Each fold gets its share of the right answers. On few rows, an uneven split would decide the comparison.
    order = np.lexsort((np.random.default_rng(0).permutation(len(sign)), sign))
    for held in (order[fold::_FOLDS] for fold in range(_FOLDS)):
        fitted = _fitted(answers.select(np.setdiff1d(order, held)), is_probability, form)
        found[held] = log_expit(sign[held] * fitted.log_odds(answers.select(held).signals))
    return found


def _has_both_kinds(answers: GradedAnswers) -> bool:
    return min(answers.right.sum(), (~answers.right).sum()) >= _FEWEST_MISTAKES


def _best_form(answers: GradedAnswers, is_probability: bool) -> _Form:
    if len(answers.signals) == 1 or len(answers.right) < _FEWEST_TO_CHOOSE or not _has_both_kinds(answers):
        return _FORMS[0]
    sample = answers.select(np.random.default_rng(0).permutation(len(answers.right))[:_MOST_TO_CHOOSE])
    return max(_FORMS, key=lambda form: _held_out(sample, is_probability, form).mean())


def _fit_is_better(answers: GradedAnswers) -> bool:
    if not _has_both_kinds(answers):
        return False
    as_it_comes = log_expit(np.where(answers.right, 1, -1) * answers.signals["confidence"])
    gains = _held_out(answers, True, _FORMS[0]) - as_it_comes
    return bool(gains.mean() > _CLEARLY * gains.std() / np.sqrt(len(gains)))
