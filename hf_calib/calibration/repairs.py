"""Repairs: maps from a model's logits to better calibrated ones, such as temperature scaling."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_expit, log_softmax, logit, softmax

from hf_calib.errors import InputError
from hf_calib.metrics.predictions import SMALLEST_PROBABILITY, Predictions
from hf_calib.types import Json

logger = logging.getLogger(__name__)

REPAIRS: dict[str, type["Repair"]] = {}
LEAST_SCALE = 1e-3
_LOWEST_LOGIT = -1e4  # Stands in for -inf, which no mean or product survives.
# A converted threshold is lowered by this many log-odds, so that rounding cannot flip a row that lay right on it.
_THRESHOLD_SLACK = 2e-5
_LIMITS, _USUAL_GAPS = (0.01, 100.0), (0.02, 50.0)
_MOST_PASSES, _MOST_GROWTH = 30, 3.0
# Newton's method squares its error at each step, so one of this relative size leaves about a millionth.
_LAST_STEP = 1e-3
MATCHED = "temperature matched to accuracy"
FEWEST_OF_A_LABEL = 10
_FEWEST_PER_CLASS = 5
_MOST_TRIED_CLASSES, _MOST_CLASSES = 100, 300
# On fewer rows it wins the choice by luck too often. Where only the top class is known, it has no rival.
_FEWEST_ROWS = 500


class Affine(NamedTuple):
    """`scale·(z − mean z) + bias`, which a linear head can take up. `scale` is a number, a vector or a matrix."""

    scale: float | np.ndarray
    bias: np.ndarray | None = None
    is_centred: bool = True  # Not where each logit has a sigmoid of its own.

    def scaled(self, logits: np.ndarray) -> np.ndarray:
        return logits @ np.transpose(self.scale) if np.ndim(self.scale) == 2 else logits * self.scale


@dataclass(frozen=True)
class Repair:
    """No repair, and the base of all others. A subclass registers itself, under its `method`.

    It gives `fit`, and either `affine`, if a linear head can hold it, or else `apply`. Its fields are stored as JSON.
    """

    method: ClassVar[str] = "none"
    complexity: ClassVar[int] = 0  # Candidates are tried simplest first.
    # Whether it is for several labels a row, where each logit has a sigmoid of its own. None: for both.
    is_for_labels: ClassVar[bool | None] = None

    def __init_subclass__(cls) -> None:
        REPAIRS[cls.method] = cls

    @classmethod
    def fit(cls, predictions: Predictions) -> "Repair":
        return cls()

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], "Repair"]]:
        """The ways to fit it, by the names that the report shows."""
        return {cls.method: cls.fit}

    @classmethod
    def why_unfit(cls, predictions: Predictions) -> str:
        """Why it cannot be fitted to these, to complete "The repair ...". Empty if it can."""
        return ""

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        """Whether `auto` tries it on so many rows of these."""
        return True

    def affine(self) -> Affine | None:
        """None where the repair cannot be folded into weights."""
        return Affine(1.0)

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """`[rows, classes]` logits, repaired."""
        affine = self.affine()
        assert affine is not None
        if affine.bias is None:
            return logits * affine.scale
        if not affine.is_centred:
            return affine.scale * logits + affine.bias
        return np.where(np.isneginf(logits), -np.inf, affine.scaled(centred(logits)) + affine.bias)

    def apply_to_tensor(self, logits: Any) -> Any:
        """`apply` for a PyTorch tensor, with classes on its last axis."""
        affine = self.affine()
        if affine is not None and affine.bias is None:
            return logits * affine.scale
        repaired = self.apply(logits.detach().reshape(-1, logits.shape[-1]).cpu().double().numpy())
        return logits.new_tensor(repaired).reshape(logits.shape)

    def repaired(self, predictions: Predictions) -> Predictions:
        if self.method == "none":
            return predictions
        return predictions.with_logits(self.apply(predictions.log_probs()))

    def undone(self, predictions: Predictions) -> Predictions:
        """What weights that hold this repair would have said without it."""
        affine, logits = self.affine(), predictions.log_probs()
        assert affine is not None
        if affine.bias is None:
            return predictions.with_logits(logits / affine.scale)
        if not affine.is_centred:
            log_odds = ((predictions.log_odds() - affine.bias) / affine.scale).ravel()
            return predictions.with_logits(np.column_stack([np.zeros_like(log_odds), log_odds]))
        # Probabilities hide what was added to all of a row's logits, so both sides are centred.
        on_centred = centred(affine.scaled(centred(np.eye(len(affine.bias)))))
        return predictions.with_logits(centred(logits - affine.bias) @ np.linalg.pinv(on_centred, 1e-10))

    def undone_threshold(self, threshold: float) -> float:
        """The reverse of `convert_threshold`."""
        at_threshold = Predictions.from_probs(np.array([min(threshold, 1.0)]), np.zeros(1, int))
        return float(np.exp(self.undone(at_threshold).log_probs()[0, 1]))

    def convert_threshold(self, threshold: float | None) -> float | None:
        """The threshold that makes the same decisions on the repaired probability of class 1 of two."""
        if threshold is None or self.method == "none" or not 0 < threshold <= 1:
            return threshold
        log_odds = logit(min(threshold, 1 - SMALLEST_PROBABILITY)) - _THRESHOLD_SLACK
        negative, positive = self.apply(np.array([[0.0, log_odds]]))[0]
        return float(expit(positive - negative))

    @property
    def parameters(self) -> Json:
        return asdict(self)

    def as_json(self) -> Json:
        return {"method": self.method, "parameters": self.parameters}

    @staticmethod
    def from_json(content: Json) -> "Repair":
        if content["method"] not in REPAIRS:
            raise InputError(f"This release does not know the repair {content['method']!r}. Upgrade hf_calib.")
        return REPAIRS[content["method"]](**content["parameters"])

    def __str__(self) -> str:
        return "no repair"


REPAIRS[Repair.method] = Repair


def needs_all_classes(predictions: Predictions) -> str:
    return "needs the probability of every class" if predictions.probs is None else ""


def centred(logits: np.ndarray) -> np.ndarray:
    """A class that is ruled out, such as a choice that a question lacks, plays no part in the mean."""
    logits, is_possible = np.maximum(logits, _LOWEST_LOGIT), ~np.isneginf(logits)
    return np.where(is_possible, logits - logits.mean(1, keepdims=True, where=is_possible), 0)


def logistic_fit(
    features: np.ndarray, targets: np.ndarray, start: np.ndarray, least: list[float | None], pull: float = 0.0
) -> np.ndarray:
    """The weights of a logistic regression, none below its `least`, drawn toward `start` with the strength `pull`."""

    def penalised_nll(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds, moved = features @ weights, weights - start
        nll = ((1 - targets) * log_odds - log_expit(log_odds)).sum()
        return nll + pull * moved @ moved / 2, (expit(log_odds) - targets) @ features + pull * moved

    return minimize(penalised_nll, start, jac=True, bounds=[(bound, None) for bound in least]).x


def solve_temperature(derivatives: Callable[[float], tuple[float, float]], quiet: bool = False) -> float:
    """The temperature with the lowest NLL, in a few calls of `derivatives`, each of them one pass over the data.

    The NLL is convex in `β = 1/T`. `derivatives(β)` returns its slope `Σ(E[z] − z_y)` and its curvature `ΣVar[z]`,
    both under `softmax(β·z)`.
    """
    (low, high), beta = _LIMITS, 1.0
    for _ in range(_MOST_PASSES):
        slope, curvature = derivatives(beta)
        if not math.isfinite(slope + curvature):
            raise InputError("The logits hold NaN or rule out a true label, so no temperature can be fitted to them.")
        if slope == curvature == 0:
            break
        low, high = (low, beta) if slope > 0 else (beta, high)
        step = -slope / max(curvature, 1e-300)
        if abs(step) < _LAST_STEP * beta:
            return 1 / (beta + step)
        proposed = min(max(beta + step, beta / _MOST_GROWTH, _LIMITS[0]), beta * _MOST_GROWTH, _LIMITS[1])
        if proposed == beta:
            break
        beta = proposed if low <= proposed <= high else math.sqrt(low * high)
    if not quiet:
        logger.warning(
            "The validation data does not pin the temperature down, since the model "
            f"{'gets all of it right' if beta > 1 else 'does no better than chance'}. So the logits are not rescaled."
        )
    return 1.0


def usual_scale(logits: np.ndarray) -> float:
    """What brings logits of an unusual size, such as a margin of thousands, near 1. For any others it is 1."""
    runner_up, best = np.partition(logits, -2, axis=1)[:, -2:].T
    gaps = (best - runner_up)[(runner_up > -1e30) & (best > runner_up)]
    gap = float(np.median(gaps)) if len(gaps) else 1.0
    return 1.0 if _USUAL_GAPS[0] < gap < _USUAL_GAPS[1] else gap


def fit_temperature(logits: np.ndarray, labels: np.ndarray, quiet: bool = False, smoothing: float = 0.0) -> float:
    scale = max(1.0, usual_scale(logits))
    centred = np.maximum((logits - logits.max(1, keepdims=True)) / scale, -1e30)
    at_labels = (1 - smoothing) * centred[np.arange(len(labels)), labels].sum()
    at_labels += smoothing * centred.mean(1, where=centred > -1e30).sum() if smoothing else 0

    def derivatives(beta: float) -> tuple[float, float]:
        weighted = softmax(beta * centred, axis=1) * centred
        means = weighted.sum(1)
        return float(means.sum() - at_labels), float(np.einsum("ij,ij->", weighted, centred) - means @ means)

    temperature = solve_temperature(derivatives, quiet)
    return temperature if temperature == 1 else scale * temperature


def match_confidence(
    confidence_at: Callable[[float], float], accuracy: float, limits: tuple[float, float] = _LIMITS
) -> float:
    """The temperature at which the mean confidence equals the accuracy, or 1 if none within the limits of β does."""
    if not confidence_at(limits[0]) < accuracy < confidence_at(limits[1]):
        return 1.0
    return math.exp(-brentq(lambda log_beta: confidence_at(math.exp(log_beta)) - accuracy, *np.log(limits), xtol=1e-4))


@dataclass(frozen=True)
class Temperature(Repair):
    """`z / T`, fitted to the lowest NLL, or so that the mean confidence equals the accuracy."""

    method = "temperature"
    complexity = 1
    temperature: float = 1.0
    fitted_to: str = "nll"

    @classmethod
    def fit(cls, predictions: Predictions) -> "Temperature":
        return cls(fit_temperature(predictions.log_probs(), predictions.labels, quiet=True))

    @classmethod
    def smoothed(cls, predictions: Predictions) -> "Temperature":
        """With one row's worth of doubt shared by all, which steadies the fit where mistakes are few."""
        logits, labels = predictions.log_probs(), predictions.labels
        return cls(fit_temperature(logits, labels, quiet=True, smoothing=1 / (len(labels) + 1)), "smoothed nll")

    @classmethod
    def matched(cls, predictions: Predictions) -> "Temperature":
        logits = predictions.log_probs()
        below_peak = logits - logits.max(1, keepdims=True)
        accuracy = predictions.correct.mean()
        return cls(match_confidence(lambda beta: (1 / np.exp(beta * below_peak).sum(1)).mean(), accuracy), "confidence")

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {cls.method: cls.fit, MATCHED: cls.matched}

    why_unfit = staticmethod(needs_all_classes)

    def affine(self) -> Affine:
        return Affine(1 / self.temperature)

    def __str__(self) -> str:
        return f"a temperature of {self.temperature:.3f}"


@dataclass(frozen=True)
class Platt(Repair):
    """For two classes, `sigmoid(slope·z + intercept)` of the log-odds. It mends a model that favours one class."""

    method = "platt"
    complexity = 2
    is_for_labels = False
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, predictions: Predictions) -> "Platt":
        log_odds, positive = np.diff(centred(predictions.log_probs()))[:, 0], predictions.labels == 1
        # Platt's own targets, a little short of 0 and 1, keep the slope finite where the classes do not overlap.
        targets = np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
        features = np.stack([log_odds, np.ones_like(log_odds)], axis=1)
        return cls(*logistic_fit(features, targets, np.array([1.0, 0.0]), [LEAST_SCALE, None]).tolist())

    @classmethod
    def why_unfit(cls, predictions: Predictions) -> str:
        count = predictions.num_classes
        return needs_all_classes(predictions) or ("" if count == 2 else f"is for two classes, and there are {count:,}")

    def affine(self) -> Affine:
        return Affine(np.full(2, self.slope), np.array([0.0, self.intercept]))

    def __str__(self) -> str:
        return f"Platt scaling (slope {self.slope:.3f}, intercept {self.intercept:.3f})"


@dataclass(frozen=True)
class ByLabel(Repair):
    """For several labels a row: Platt scaling of each label's log-odds, drawn toward the fit of all labels together.

    A label with few positive or few negative rows gets that shared fit as it is.
    """

    method = "by_label"
    complexity = 2
    is_for_labels = True
    slope: list[float]
    intercept: list[float]
    _PULL: ClassVar[float] = 2.0

    @classmethod
    def fit(cls, predictions: Predictions) -> "ByLabel":
        pooled, fits = Platt.fit(predictions), []
        shared = np.array([pooled.slope, pooled.intercept])
        for log_odds, truth in zip(predictions.log_odds().T, predictions.by_label(predictions.labels).T, strict=True):
            features = np.stack([log_odds, np.ones_like(log_odds)], axis=1)
            is_own = has_enough_rows(truth)
            fits.append(logistic_fit(features, truth, shared, [LEAST_SCALE, None], cls._PULL) if is_own else shared)
        return cls(*np.array(fits).T.tolist())

    def affine(self) -> Affine:
        return Affine(np.array(self.slope), np.array(self.intercept), is_centred=False)

    def repaired(self, predictions: Predictions) -> Predictions:
        log_odds = self.apply(predictions.log_odds()).ravel()
        return predictions.with_logits(np.column_stack([np.zeros_like(log_odds), log_odds]))

    def __str__(self) -> str:
        return "Platt scaling for each label"


def has_enough_rows(truth: np.ndarray) -> bool:
    """Whether a label can have a fit of its own."""
    return bool(FEWEST_OF_A_LABEL <= truth.sum() <= len(truth) - FEWEST_OF_A_LABEL)


@dataclass(frozen=True)
class Vector(Repair):
    """A scale and a bias for each class, shrunk toward the temperature's. It may change the likeliest class."""

    method = "vector"
    complexity = 3
    is_for_labels = False
    scale: list[float]
    bias: list[float]
    # The deviations of the Gaussian priors on a scale's relative change, and on a bias.
    _SPREADS: ClassVar[tuple[float, float]] = (0.1, 0.5)

    @classmethod
    def fit(cls, predictions: Predictions) -> "Vector":
        shared = 1 / Temperature.fit(predictions).temperature
        logits, labels = shared * centred(predictions.log_probs()), predictions.labels
        rows, num_classes = np.arange(len(labels)), logits.shape[1]
        spreads = np.repeat(cls._SPREADS, num_classes)
        # One row's worth of doubt, shared by all. Without it, rows that are all right would ask for endless certainty.
        doubt = 1 / (len(labels) + 1)
        # A class without rows would be pushed down without end, so it takes no part.
        is_possible = ~np.isneginf(predictions.log_probs()) & (np.bincount(labels, minlength=num_classes) > 0)
        targets = doubt * is_possible / np.maximum(1, is_possible.sum(1, keepdims=True))
        targets[rows, labels] += 1 - doubt

        def penalised_nll(standardised: np.ndarray) -> tuple[float, np.ndarray]:
            change, bias = (standardised * spreads).reshape(2, -1)
            log_probs = log_softmax(np.where(is_possible, (1 + change) * logits + bias, -1e4), axis=1)
            residuals = np.exp(log_probs) - targets
            gradient = np.append(np.einsum("ij,ij->j", residuals, logits), residuals.sum(0)) * spreads
            # What all scales share is a temperature, and is free.
            penalised = standardised - np.repeat([standardised[:num_classes].mean(), 0], num_classes)
            return penalised @ penalised / 2 - np.einsum("ij,ij->", targets, log_probs), gradient + penalised

        bounds = [((LEAST_SCALE - 1) / spreads[0], None)] * num_classes + [(None, None)] * num_classes
        options = {"maxiter": 100, "ftol": 1e-7}
        best = minimize(penalised_nll, np.zeros(2 * num_classes), jac=True, bounds=bounds, options=options).x
        change, bias = (best * spreads).reshape(2, -1)
        return cls((shared * (1 + change)).tolist(), bias.tolist())

    @classmethod
    def matched(cls, predictions: Predictions) -> "Vector":
        """A few classes that were never learned keep the NLL's fit far too unsure of all the others."""
        vector = cls.fit(predictions)
        temperature = Temperature.matched(vector.repaired(predictions)).temperature
        return cls(*([value / temperature for value in values] for values in (vector.scale, vector.bias)))

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {cls.method: cls.fit, "vector matched to accuracy": cls.matched}

    why_unfit = staticmethod(needs_all_classes)

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        return 2 < predictions.num_classes <= rows / _FEWEST_PER_CLASS

    def affine(self) -> Affine:
        return Affine(np.array(self.scale), np.array(self.bias))

    def __str__(self) -> str:
        return "a scale and a bias for each class"


@dataclass(frozen=True)
class Matrix(Repair):
    """Each logit becomes a mix of all of them, shrunk toward a temperature. It may change the likeliest class."""

    method = "matrix"
    complexity = 4
    is_for_labels = False
    weight: list[list[float]]
    bias: list[float]

    @classmethod
    def fit(cls, predictions: Predictions) -> "Matrix":
        shared, labels, count = (
            1 / Temperature.smoothed(predictions).temperature,
            predictions.labels,
            predictions.num_classes,
        )
        logits, is_seen = shared * centred(predictions.log_probs()), np.bincount(labels, minlength=count) > 0
        # A class without rows would be pushed down without end, so it takes no part.
        is_possible = ~np.isneginf(predictions.log_probs()) & is_seen
        inputs, doubt = np.column_stack([logits, np.ones(len(labels))]), 1 / (len(labels) + 1)
        targets = (
            doubt * is_possible / np.maximum(1, is_possible.sum(1, keepdims=True)) + (1 - doubt) * np.eye(count)[labels]
        )
        # The deviations of Gaussian priors: ridge penalties of K on the diagonal and the bias, and K(K − 1) elsewhere.
        is_own = np.column_stack([np.eye(count, dtype=bool), np.ones(count, bool)])
        spreads = (2.0 * np.where(is_own, count, count * (count - 1))) ** -0.5

        def penalised_nll(standardised: np.ndarray) -> tuple[float, np.ndarray]:
            moved = logits + inputs @ (standardised.reshape(spreads.shape) * spreads).T
            log_probs = log_softmax(np.where(is_possible, moved, -1e4), axis=1)
            gradient = ((np.exp(log_probs) - targets).T @ inputs * spreads).ravel()
            return standardised @ standardised / 2 - (targets * log_probs).sum(), gradient + standardised

        best = minimize(
            penalised_nll, np.zeros(spreads.size), jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-7}
        )
        change = best.x.reshape(spreads.shape) * spreads
        return cls((shared * (np.eye(count) + change[:, :-1])).tolist(), change[:, -1].tolist())

    @classmethod
    def why_unfit(cls, predictions: Predictions) -> str:
        is_large = predictions.num_classes > _MOST_CLASSES
        return needs_all_classes(predictions) or (f"is for at most {_MOST_CLASSES} classes" if is_large else "")

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        return 2 < predictions.num_classes <= min(_MOST_TRIED_CLASSES, rows / _FEWEST_PER_CLASS)

    def affine(self) -> Affine:
        return Affine(np.array(self.weight), np.array(self.bias))

    def __str__(self) -> str:
        return "a matrix and a bias on the logits"


@dataclass(frozen=True)
class TopLabel(Repair):
    """A rising map of the winning class's confidence: straight lines between knots, in log-odds. It needs no logits.

    Where the other classes are known they keep their order. They shrink together to make room for a higher
    confidence, and share equally what a lower one gives up.
    """

    method = "top_label"
    complexity = 9
    is_for_labels = False
    knots: list[float]
    values: list[float]
    _LIMIT: ClassVar[float] = 17.0  # The log-odds at which float32 rounds to 1.
    _ROWS_PER_KNOT: ClassVar[int] = 250

    @classmethod
    def fit(cls, predictions: Predictions) -> "TopLabel":
        log_odds = cls._log_odds(predictions.confidence)
        inner = np.quantile(log_odds, np.linspace(0, 1, 2 + min(8, len(log_odds) // cls._ROWS_PER_KNOT))[1:-1])
        knots = np.unique([-cls._LIMIT, *inner.round(3), cls._LIMIT])

        def features(points: np.ndarray) -> np.ndarray:
            """How far each point lies along each stretch, counted from the median, and a constant."""
            along = np.clip(np.append(points, np.median(log_odds))[:, None], knots[:-1], knots[1:])
            return np.column_stack([along[:-1] - along[-1], np.ones(len(points))])

        identity = np.append(np.ones(len(knots) - 1), np.median(log_odds))
        least = [*[0.02] * (len(knots) - 1), None]
        weights = logistic_fit(features(log_odds), predictions.correct, identity, least, pull=1.0)
        return cls(knots.tolist(), (features(knots) @ weights).tolist())

    @classmethod
    def competes(cls, predictions: Predictions, rows: int) -> bool:
        if predictions.is_grouped:
            return False  # A model of tokens or of tags must stay foldable.
        # Of two classes it would treat both alike, which Platt's need not.
        return predictions.probs is None or (predictions.num_classes > 2 and rows >= _FEWEST_ROWS)

    @classmethod
    def _log_odds(cls, confidence: np.ndarray) -> np.ndarray:
        return logit(confidence).clip(-cls._LIMIT, cls._LIMIT)

    def mapped(self, confidence: np.ndarray) -> np.ndarray:
        return expit(np.interp(self._log_odds(confidence), self.knots, self.values))

    def affine(self) -> None:
        return None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        probs = np.exp(log_softmax(logits, axis=1))
        rows, top, uniform = np.arange(len(probs)), probs.argmax(1), 1 / (~np.isneginf(logits)).sum(1)
        confidence = probs[rows, top]
        wanted = self.mapped(confidence)
        shrinking = np.minimum(1, (1 - wanted) / np.maximum(1 - confidence, SMALLEST_PROBABILITY))
        probs *= shrinking[:, None]
        probs[rows, top] = np.maximum(confidence, wanted)
        # Never quite all the way, or the winner would be tied.
        mixing = np.clip((confidence - wanted) / np.maximum(confidence - uniform, 1e-12), 0, 0.98)[:, None]
        with np.errstate(divide="ignore"):
            return np.where(np.isneginf(logits), -np.inf, np.log((1 - mixing) * probs + mixing * uniform[:, None]))

    def repaired(self, predictions: Predictions) -> Predictions:
        if predictions.probs is not None:
            return super().repaired(predictions)
        return replace(predictions, confidence=self.mapped(predictions.confidence), nll=None, brier=None, entropy=None)

    def __str__(self) -> str:
        return "a map of the top confidence"


@dataclass(frozen=True)
class Desmoothing(Repair):
    """Undo label smoothing. It is known from training, so it is asked for by name and never fitted or chosen."""

    method = "desmooth"
    smoothing: float = 0.0
    prior: Any = None

    @classmethod
    def variants(cls) -> dict[str, Callable[[Predictions], Repair]]:
        return {}

    def affine(self) -> None:
        return None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        import torch

        return self.apply_to_tensor(torch.from_numpy(logits)).numpy()

    def apply_to_tensor(self, logits: Any) -> Any:
        from hf_calib.losses.smoothing import Desmoother

        return Desmoother(self.smoothing, self.prior).log_probs(logits)

    def __str__(self) -> str:
        return "desmoothing"
