"""Follow a change in how common the classes are, without labels (Saerens, Latinne and Decaestecker, 2002)."""

from collections.abc import Callable, Iterable

import numpy as np

_MOST_ROUNDS, _SETTLED = 500, 1e-6


def reweighted(probs: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The probabilities of a model for which the classes were as common as `old`, where they are as `new`."""
    weighted = probs * (new / old)
    return weighted / weighted.sum(1, keepdims=True)


def estimate_frequencies(batches: Callable[[], Iterable[np.ndarray]], old: np.ndarray) -> np.ndarray:
    """The likeliest class frequencies, by expectation-maximisation. `batches()` yields calibrated probabilities."""
    frequencies = old
    for _ in range(_MOST_ROUNDS):
        expected = sum(reweighted(probs, old, frequencies).sum(0) for probs in batches())
        before, frequencies = frequencies, np.maximum(expected / np.sum(expected), 1e-12)
        if np.abs(frequencies - before).max() < _SETTLED:
            break
    return frequencies
