"""`p_correct`: a logistic regression from an answer's own signals to whether it is right."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, log_expit

from hf_calib.calibration.choosing import folds_of
from hf_calib.calibration.repairs.base import LEAST_SCALE, logistic_fit
from hf_calib.metrics.answers import Answers, Signals

_PULL = 1.0  # Of each weight toward its start, for signals of unit deviation.
_FEWEST_MISTAKES, _CLEARLY = 5, 2.0  # To overrule a repaired probability: in standard errors of the held-out NLL.


@dataclass(frozen=True)
class Correctness:
    """`sigmoid(bias + Σ weight · signal)`. As it comes, it takes the confidence at its word.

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

    @classmethod
    def fit(cls, answers: Answers, is_probability: bool) -> "Correctness":
        """Where the confidence `is_probability` of being right already, it stays unless a fit is clearly better."""
        sound = answers.select(~answers.broken)
        if is_probability and len(sound.signals) == 1 and not _fit_is_better(sound):
            return cls(rows=len(sound.right))
        broken = float(answers.right[answers.broken].sum() / (answers.broken.sum() + 1))
        return _fitted(sound if len(sound.right) else answers, is_probability, broken)

    def log_odds(self, signals: Signals) -> np.ndarray:
        parts = (
            weight * np.clip(signals[name], *self.ranges.get(name, (-np.inf, np.inf)))
            for name, weight in self.weights.items()
        )
        return self.bias + np.sum(list(parts), axis=0)

    def chance(self, signals: Signals, is_broken: np.ndarray | bool = False) -> np.ndarray:
        return np.minimum(expit(self.log_odds(signals)), np.where(is_broken, self.broken, 1.0))


def _fitted(answers: Answers, is_probability: bool, broken: float = 1.0) -> Correctness:
    names, right = list(answers.signals), answers.right
    values = np.column_stack(list(answers.signals.values()))
    centre, scale = values.mean(0), np.where(values.std(0) > 1e-9, values.std(0), 1.0)
    slopes = np.array([float(is_probability and name == "confidence") for name in names])
    # Platt's targets, a little short of 0 and 1: a few rows that are all right prove no certainty.
    targets = np.where(right, 1 - 1 / (right.sum() + 2), 1 / ((~right).sum() + 2))
    columns = np.column_stack([(values - centre) / scale, np.full(len(right), 10.0)])  # So the bias is all but free.
    least: list[float | None] = [LEAST_SCALE if len(names) == 1 else None] * len(names)
    *fitted, bias = logistic_fit(
        columns, targets, np.append(slopes * scale, slopes @ centre / 10), [*least, None], _PULL
    )
    weights = np.array(fitted) / scale
    # A single signal must keep its order everywhere, since a promise may be set on it.
    ranges = {name: [float(own.min()), float(own.max())] for name, own in answers.signals.items() if len(names) > 1}
    return Correctness(
        dict(zip(names, weights.tolist(), strict=True)), float(10 * bias - weights @ centre), ranges, broken, len(right)
    )


def _fit_is_better(answers: Answers) -> bool:
    if min(answers.right.sum(), (~answers.right).sum()) < _FEWEST_MISTAKES:
        return False
    sign, gains = np.where(answers.right, 1, -1), np.zeros(len(answers.right))
    for others, held in folds_of(np.arange(len(sign))):
        signals = answers.select(held).signals
        fitted = _fitted(answers.select(others), is_probability=True).log_odds(signals)
        gains[held] = log_expit(sign[held] * fitted) - log_expit(sign[held] * signals["confidence"])
    return bool(gains.mean() > _CLEARLY * gains.std() / np.sqrt(len(gains)))
