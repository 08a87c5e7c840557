"""What people act on: a class, a set of labels, an entity, a text or a word. Each is right or wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Self

import numpy as np
import regex
from scipy.special import logit

from hf_calib.metrics.calibration import NUM_BINS, Binned, equal_width_bins
from hf_calib.metrics.decisions import ranking_estimates
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.texts import words_in
from hf_calib.types import Settings

ANSWERS, WORDS, SENTENCES = "answers", "words", "sentences"  # The levels at which something gets a `p_correct`.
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
_SURE = 1e-5  # Beyond this, rounding decides a token's probability.


def log_odds(probability: np.ndarray, margin: float = _NEARLY_CERTAIN) -> np.ndarray:
    return logit(np.clip(probability, margin, 1 - margin))


def joined_signals(parts: Sequence[Signals]) -> Signals:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Answers:
    """A model's answers, with an entry for each in every array.

    Attributes:
        values: The answers themselves: a class, a row of yes and no, a span, a text or a word.
        example: The row that it belongs to. A sentence may have several entities, or none.
        refused: It may never be accepted.
        broken: It is refused for a fault of its own, so its signals say little.
        own_chance: The model's own probability of being right. Generated text has none.
        sentences: Those of the texts that have several. A text is accepted only if each of its own would be.
    """

    values: np.ndarray
    confidence: np.ndarray
    signals: Signals
    example: np.ndarray
    refused: np.ndarray
    broken: np.ndarray
    own_chance: np.ndarray | None
    sentences: "Answers | None" = field(default=None, kw_only=True)

    @staticmethod
    def of(
        values: np.ndarray,
        confidence: np.ndarray,
        signals: Signals | None = None,
        example: np.ndarray | None = None,
        own_chance: np.ndarray | None = None,
    ) -> "Answers":
        """By default there is one for each row, and the confidence is its only signal."""
        never = np.zeros(len(confidence), bool)
        if example is None:
            example = np.arange(len(confidence))
        signals = signals or {"confidence": log_odds(confidence)}
        return Answers(values, confidence, signals, example, never, never, own_chance)

    @property
    def score_name(self) -> str:
        """With one signal, `p_correct` only rises with the confidence. A threshold on that needs nothing fitted."""
        return "confidence" if len(self.signals) == 1 else "p_correct"

    def graded(self, right: np.ndarray) -> "GradedAnswers":
        return GradedAnswers(**vars(self), right=right.astype(bool))

    def select(self, chosen: np.ndarray) -> Self:
        selected: Settings = {
            name: values[chosen] for name, values in vars(self).items() if isinstance(values, np.ndarray)
        }
        return replace(self, signals={name: values[chosen] for name, values in self.signals.items()}, **selected)


@dataclass(frozen=True)
class GradedAnswers(Answers):
    """Answers to rows that have labels."""

    right: np.ndarray


class JudgedAnswers:
    """How well `p_correct` tells the right answers from the wrong. Intervals resample whole rows."""

    def __init__(
        self, answers: GradedAnswers, p_correct: np.ndarray, is_fitted: bool, rows: Bootstrap, num_bins: int = NUM_BINS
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
        by_resampling = max(self.metrics["ece"].low or 0, gap.low or 0, -(gap.high or 0))
        # Resampling shows no spread where a few answers are all right, so the error must also be beyond chance.
        accuracy, claimed = self.metrics["accuracy"], self.metrics["p_correct"].value or 0
        beyond_noise = (self.metrics["ece"].value or 0) - self.ece_of_a_perfect_model
        by_chance = max(0, beyond_noise, (accuracy.low or 0) - claimed, claimed - (accuracy.high or 1))
        self.least_error = min(by_resampling, by_chance)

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


def _odds(log_probs: np.ndarray | Sequence[float]) -> np.ndarray:
    return log_odds(np.exp(log_probs), _SURE)


def text_signals(log_probs: Sequence[np.ndarray]) -> Signals:
    """An entry for each text."""
    return {
        "mean": _odds([each.mean() for each in log_probs]),
        "least": _odds([each.min() for each in log_probs]),
        "total": _odds([each.sum() for each in log_probs]),
        "deviation": np.array([each.std() for each in log_probs]),
        "length": np.log([len(each) for each in log_probs]),
    }


def word_signals(text: str, tokens: Sequence[str], log_probs: np.ndarray) -> Signals:
    """An entry for each of `words_in(text)`. Tokens are matched to words by counting letters."""
    words = words_in(text)
    lengths = np.array([len(word) for word in words], float)
    sizes = np.array([len("".join(token.split())) for token in tokens], float)
    # A token that is part of one letter reads as a whole one, so the two counts may differ.
    ends = (sizes.cumsum() * lengths.sum() / max(1, sizes.sum())).round(6)
    starts, word_ends = np.append(0, ends[:-1]), lengths.cumsum()
    first = np.minimum(
        np.searchsorted(starts, word_ends - lengths), np.searchsorted(ends, word_ends - lengths, "right")
    )
    last = np.maximum(np.searchsorted(starts, word_ends), np.minimum(first + 1, len(tokens)))
    sums = np.append(0, log_probs.cumsum())
    own = sums[last] - sums[first]
    neighbours = _odds(np.concatenate([[log_probs.mean()], own, [log_probs[-1]]]))
    return {
        "own": neighbours[1:-1],
        "previous": neighbours[:-2],
        "next": neighbours[2:],
        "mean": np.full(len(words), _odds([log_probs.mean()])[0]),
        "tokens": np.log(np.maximum(1, last - first)),
        "letters": np.log(lengths),
    }


def words_kept(text: str, reference: str) -> np.ndarray:
    """Which words line up with the reference's, whatever their letter case and punctuation."""

    def plain(whole: str) -> list[str]:
        return [regex.sub(r"\p{P}", "", word.casefold()) or word for word in words_in(whole)]

    words = plain(text)
    kept = np.zeros(len(words), bool)
    for start, _, size in SequenceMatcher(None, words, plain(reference), autojunk=False).get_matching_blocks():
        kept[start : start + size] = True
    return kept
