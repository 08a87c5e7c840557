"""What a generated text's own log-probabilities say of it, and of each of its words."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
import regex

from hf_calib.metrics.answers import Signals, log_odds
from hf_calib.metrics.texts import words_in

_SURE = 1e-5  # Beyond this, rounding decides a token's probability.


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
