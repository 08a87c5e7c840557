"""How well the confidence of generated sentences finds the bad ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_calib.metrics.intervals import Bootstrap, Estimate, ratio

_MOST_REJECTED = 0.5
_DRAWS, _MOST_DRAWN_VALUES = 1000, 50_000_000


@dataclass(frozen=True)
class Sentences:
    """An entry for each generated text in every field.

    Attributes:
        quality: On any scale where more is better.
        tokens, log_probs: The text of each token that was written, and its log-probability.
        correct: What the grader said.
        word_ok: Whether people kept each word. None for a text that they did not label.
    """

    confidence: np.ndarray
    quality: Any
    tokens: list[list[str]] | None = None
    log_probs: list[np.ndarray] | None = None
    correct: np.ndarray | None = None
    word_ok: list[Any] | None = None

    def select(self, rows: np.ndarray) -> "Sentences":
        def chosen(values: Any) -> Any:
            return (
                [values[row] for row in rows] if isinstance(values, list) else None if values is None else values[rows]
            )

        return Sentences(*map(chosen, vars(self).values()))

    def kept_quality(self) -> np.ndarray:
        """The mean quality of the most confident one, two, three… sentences. Tied ones share their mean."""
        level = np.unique(-self.confidence, return_inverse=True)[1]
        sizes = np.bincount(level)
        return _running_mean(np.repeat(np.bincount(level, self.quality) / sizes, sizes))


def rejection_ratio(sentences: Sentences, bootstrap: Bootstrap) -> Estimate:
    """PRR: the gain from rejecting up to half of them by confidence, over that from rejecting the truly worst."""
    quality = sentences.quality
    level = np.unique(-sentences.confidence, return_inverse=True)[1]
    best_first = np.argsort(-quality)

    def of_sample(repeats: np.ndarray) -> float:
        sizes = np.bincount(level, repeats).astype(int)
        by_confidence = np.repeat(np.bincount(level, repeats * quality) / np.maximum(sizes, 1), sizes)
        by_quality = np.repeat(quality[best_first], repeats[best_first])
        rejected = max(1, int(_MOST_REJECTED * len(by_quality)))
        gain, best_gain = (
            _running_mean(ordered)[-rejected:].mean() - ordered.mean() for ordered in (by_confidence, by_quality)
        )
        return float(ratio(gain, best_gain)) if best_gain > 1e-9 else np.nan

    draws = min(_DRAWS, max(100, _MOST_DRAWN_VALUES // len(quality)))
    return Estimate.from_draws(np.array([of_sample(repeats) for repeats in bootstrap.unit_repeats(draws)]))


def _running_mean(values: np.ndarray) -> np.ndarray:
    return values.cumsum() / np.arange(1, len(values) + 1)
