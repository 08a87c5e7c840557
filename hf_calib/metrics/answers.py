"""What people act on: a class, a set of labels, an entity, a text or a word. Each is right or wrong."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from hf_calib.metrics.calibration import NUM_BINS, Binned, equal_width_bins
from hf_calib.metrics.decisions import ranking_estimates
from hf_calib.metrics.intervals import Bootstrap, Estimate

Signals = dict[str, np.ndarray]  # What a chance of being right is worked out from, by name.
_NEARLY_CERTAIN = 1e-12
ANSWER_TITLES = {
    "accuracy": "Share right",
    "p_correct": "Mean p_correct",
    "ece": "ECE of p_correct",
    "brier": "Brier score",
    "constant_brier": "Brier score of a constant",
    "roc_auc": "ROC AUC",
}


def log_odds(probability: np.ndarray, margin: float = _NEARLY_CERTAIN) -> np.ndarray:
    return logit(np.clip(probability, margin, 1 - margin))


@dataclass(frozen=True)
class Answers:
    """An entry for each answer in every array.

    Attributes:
        example: The row that it belongs to. A sentence may have several entities, or none.
        refused: It may never be accepted.
        broken: It is refused for a fault of its own, so its signals say little.
    """

    signals: Signals
    confidence: np.ndarray
    right: np.ndarray
    example: np.ndarray
    refused: np.ndarray
    broken: np.ndarray

    @classmethod
    def of(
        cls,
        confidence: np.ndarray,
        right: np.ndarray,
        signals: Signals | None = None,
        example: np.ndarray | None = None,
    ) -> "Answers":
        never, example = np.zeros(len(right), bool), np.arange(len(right)) if example is None else example
        return cls(
            signals or {"confidence": log_odds(confidence)}, confidence, right.astype(bool), example, never, never
        )

    def select(self, chosen: np.ndarray) -> "Answers":
        arrays = {name: values[chosen] for name, values in vars(self).items() if name != "signals"}
        return replace(self, signals={name: values[chosen] for name, values in self.signals.items()}, **arrays)


class JudgedAnswers:
    """How well `p_correct` tells the right answers from the wrong. Intervals resample whole rows."""

    def __init__(
        self, answers: Answers, p_correct: np.ndarray, is_fitted: bool, rows: Bootstrap, num_bins: int = NUM_BINS
    ) -> None:
        self.answers, self.p_correct, self.is_fitted = answers, p_correct, is_fitted
        self._bootstrap = bootstrap = rows.over(answers.example)
        right, bins = answers.right, self.bins(num_bins)
        share, is_one_a_row = bootstrap.mean(right), len(np.unique(answers.example)) == len(right)
        self.ece_of_a_perfect_model = bins.ece_of_a_perfect_model()
        self.metrics = {
            "accuracy": Estimate.of_rate(bootstrap.total(right), bootstrap.total(), is_one_a_row),
            "p_correct": Estimate.from_draws(bootstrap.mean(p_correct)),
            "ece": bins.ece(),
            "brier": Estimate.from_draws(bootstrap.mean((p_correct - right) ** 2)),
            "constant_brier": Estimate.from_draws(share * (1 - share)),
            "roc_auc": ranking_estimates(bootstrap, p_correct, right)["roc_auc"] if 0 < share[0] < 1 else Estimate(),
        }
        gap = Estimate.from_draws(bootstrap.mean(p_correct - right))
        # On few rows, a gap in the mean shows before the ECE's own interval leaves 0.
        self.least_error = max(self.metrics["ece"].low or 0, gap.low or 0, -(gap.high or 0))

    def bins(self, count: int) -> Binned:
        return Binned(
            self._bootstrap, self.p_correct, self.answers.right, equal_width_bins(self.p_correct, count), count
        )

    def as_json(self) -> dict[str, object]:
        return {
            "count": len(self.p_correct),
            "is_fitted": self.is_fitted,
            "metrics": {name: estimate.as_json() for name, estimate in self.metrics.items()},
            "ece_of_a_perfect_model": self.ece_of_a_perfect_model,
        }
