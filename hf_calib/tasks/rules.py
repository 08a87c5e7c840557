"""Why an answer is never accepted, whatever its confidence. Each rule gives a reason, or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import regex

from hf_calib.calibration.drift import MahalanobisDetector
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.metrics.texts import words_in
from hf_calib.outputs.base import LACKS, LOST, NOT_VALIDATED, UNFAMILIAR, WAS_CUT, WROTE_UNKNOWN
from hf_calib.tasks.documents import MARKUP, lost_markup
from hf_calib.types import Cell, Processor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

UNKNOWN = "the tokenizer does not know much of its input"
_MOST_UNKNOWN = 0.3
EMPTY, TOO_LONG = "the output is empty", "the output ran into the length limit"
# One to three letters eight times over, or a longer stretch four times.
_LOOP = regex.compile(r"(\p{L}[^\n]{0,2}?)\1{7}|(\p{L}[^\n]{3,200}?)\2{3}")
_NUMBER = regex.compile(r"\d+(?:[.,'’\u00a0\u202f ]\d{3})*")
_AFTERNOON = regex.compile(r"\d ?p\.?m\b", regex.IGNORECASE)
_INNER_STOP = regex.compile(r"[.!?]\s+\p{Lu}|[。！？]\s*\p{L}")
_FEWEST_TO_COPY, _COPIED_SHARE, _SHORT = 3, 0.9, 0.8
_LOOPS, _COPIES = "the output repeats itself", "the output copies its source"
# By how a reason starts. Programs rely on these words, so they never change.
_CODES = {
    WAS_CUT: "input_too_long",
    UNFAMILIAR: "unfamiliar_input",
    NOT_VALIDATED: "unfamiliar_input",
    UNKNOWN: "unknown_tokens",
    LACKS: "unknown_tokens",
    WROTE_UNKNOWN: "unknown_tokens",
    EMPTY: "empty_output",
    TOO_LONG: "output_too_long",
    _LOOPS: "repetition",
    _COPIES: "copied_input",
    LOST: "lost_content",
}


def reason_code(reason: str) -> str:
    """A short word for a rule's reason. That of a task's own rule is "refused"."""
    return next((code for start, code in _CODES.items() if reason.startswith(start)), "refused")


def unknown_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """None where it has none of its own. GPT-2's is also its end token."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    return None if unknown is None or unknown in (tokenizer.eos_token_id, tokenizer.pad_token_id) else unknown


def rejection_reason(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], text: Cell, was_cut: bool, prefix: str | None = None
) -> str:
    if was_cut:
        return WAS_CUT
    if (unknown := unknown_token(tokenizer)) is None or unknown not in tokens:
        return ""
    special = {*tokenizer.all_special_ids} - {unknown}
    of_prefix = len(tokenizer(prefix, add_special_tokens=False).input_ids) if prefix else 0
    share = list(tokens).count(unknown) / max(1, sum(token not in special for token in tokens) - of_prefix)
    # One unknown token may stand for a whole sentence.
    kept = sum(map(str.isalnum, tokenizer.decode(tokens, skip_special_tokens=True))) - sum(
        map(str.isalnum, prefix or "")
    )
    letters = sum(map(str.isalnum, text)) if isinstance(text, str) else 0
    return UNKNOWN if max(share, 1 - kept / letters if letters else 0) > _MOST_UNKNOWN else ""


def _plain_words(text: str) -> list[str]:
    return words_in(regex.sub(r"[^\p{L}\p{M}\s]", " ", MARKUP.sub(" ", text)).casefold())


def loops(source: str, output: str) -> str:
    def has_loop(text: str) -> bool:
        return bool(_LOOP.search(" ".join(text.split()) + " "))

    return _LOOPS if has_loop(output) and not has_loop(source) else ""


def is_whole_copy(source: str, output: str) -> str:
    words = _plain_words(output)
    return _COPIES if words and words == _plain_words(source) else ""


def is_untranslated(source: str, output: str) -> str:
    words, known = _plain_words(output), {*_plain_words(source)}
    is_copied = len(words) >= _FEWEST_TO_COPY and sum(word in known for word in words) >= _COPIED_SHARE * len(words)
    return _COPIES if is_copied else is_whole_copy(source, output)


def loses_markup(source: str, output: str) -> str:
    lost = lost_markup(source, output)
    return f"{LOST} {lost[:40]!r}" if lost else ""


def loses_sentence(source: str, output: str) -> str:
    """Where a full stop was taken for an abbreviation's, as in `a work of art. Two…`, a model may drop what follows."""
    has_fewer = len(_INNER_STOP.findall(output)) < len(_INNER_STOP.findall(source))
    return f"{LOST} a sentence" if has_fewer and len(output.encode()) < _SHORT * len(source.encode()) else ""


def loses_number(source: str, output: str) -> str:
    def numbers(text: str, pattern: regex.Pattern) -> list[str]:
        return [
            "".join(str(int(digit)) for digit in found if digit.isdecimal()).lstrip("0") or "0"
            for found in pattern.findall(text)
        ]

    # Each language has its own mark between the thousands, and a space may also part two numbers.
    def readings(text: str) -> list[list[str]]:
        return [numbers(MARKUP.sub(" ", text), pattern) for pattern in (_NUMBER, regex.compile(r"\d+"))]

    kept = {number for reading in readings(output) for number in reading}
    if _AFTERNOON.search(source):  # 5 p.m. may become 17:00.
        kept |= {str(int(hour) - 12) for hour in kept if len(hour) == 2}
    lost = min(([number for number in reading if number not in kept] for reading in readings(source)), key=len)
    return f"{LOST} the number {lost[0][:40]}" if lost else ""


def loses_letters(source: str, output: str) -> str:
    """A name such as Łukasz that comes out as `ukasz`, or as `Se or` for Señor."""
    for name in regex.findall(r"\p{Lu}[\p{L}\p{M}]+", source):
        parts = regex.split(r"[^\x00-\x7f]+", name)
        if len(parts) > 1 and len("".join(parts)) > 2 and name not in output:
            mangled = r"[ ?\ufffd]?".join(filter(None, parts))
            if regex.search(rf"(?<!\p{{L}}){mangled}(?!\p{{L}})", output):
                return f"{LOST} letters of {name[:40]!r}"
    return ""


def with_unfamiliar(
    predictions: Predictions, distances: np.ndarray, detector: MahalanobisDetector | None
) -> Predictions:
    """With a `REASON` for every row, which is empty as a rule. A distance that is NaN is unknown."""
    limit = np.inf if detector is None else detector.limit
    reasons = list(predictions.texts.get(REASON, [""] * len(distances)))
    for row in np.flatnonzero(distances > limit):
        reasons[row] = reasons[row] or UNFAMILIAR
    return replace(predictions, texts=predictions.texts | {REASON: reasons})


def unknown_name(tokenizer: Processor, text: str) -> str:
    """A translator cannot copy a name whose letters it cannot read."""
    for name in regex.findall(r"\p{Lu}[\p{L}\p{M}]+", text):
        if tokenizer.unk_token_id in tokenizer(name, add_special_tokens=False).input_ids:
            return f"{LACKS} of {name[:40]!r}"
    return ""
