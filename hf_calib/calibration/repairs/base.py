"""What every repair is, and the arithmetic that several share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from hf_calib.errors import InputError
from hf_calib.metrics.predictions import SMALLEST_PROBABILITY, Predictions

REPAIRS: dict[str, type["Repair"]] = {}
LEAST_SCALE = 1e-3
_LOWEST_LOGIT = -1e4  # Stands in for -inf, which no mean or product survives.
# A converted threshold is lowered by this many log-odds, so that rounding cannot flip a row that lay right on it.
_THRESHOLD_SLACK = 2e-5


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
        """The same for a PyTorch tensor, with classes on its last axis."""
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
    def parameters(self) -> dict[str, Any]:
        return asdict(self)

    def as_json(self) -> dict[str, Any]:
        return {"method": self.method, "parameters": self.parameters}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Repair":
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
