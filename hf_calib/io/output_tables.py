"""Another system's outputs: a confidence or log-probabilities for each, and a verdict, a quality or a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, candidates, settle
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.prediction_tables import number_in
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.sentences import Sentences

_LOG_PROBS = ("log_probs", "logprobs", "token_logprobs")


def holds_outputs(header: Sequence[str], form: PredictionFormat) -> bool:
    def has(*names: str | None) -> bool:
        return bool(candidates(header, [name for name in names if name]))

    is_judged = has(form.quality_column or "quality", form.verdict_column or "correct") or (
        has("reference") and has("prediction", "tokens")
    )
    is_asked = bool(form.quality_column or form.verdict_column)
    is_of_classes = has(*LABEL_NAMES, "true_label", "y_true") and not is_asked and not has(*_LOG_PROBS)
    return is_judged and has(form.confidence_column or "confidence", *_LOG_PROBS) and not is_of_classes


def read_outputs(
    name: str, columns: Mapping[str, Sequence[Any]], where: Callable[[int], str], form: PredictionFormat
) -> Predictions:
    """Its `sentences` hold the outputs. It has no targets to measure."""

    def cells(*names: str) -> Any:
        matches = candidates(columns, names)
        return columns[settle(name, names[0], matches, columns.get)] if matches else None

    count = len(next(iter(columns.values())))
    if not count:
        raise InputError(f"{name} is empty: it has a header and no rows.")
    tokens, word_ok = ([*map(nested_cell, each)] if each else None for each in (cells("tokens"), cells("word_ok")))
    listed = None if form.confidence_column else cells(*_LOG_PROBS)  # A column that the user names is the one to use.
    log_probs = listed and [_log_probs(cell, where(row), tokens and tokens[row]) for row, cell in enumerate(listed)]
    confidence = (
        np.exp([each.mean() for each in log_probs])
        if log_probs
        else _numbers(cells(form.confidence_column or "confidence"), "confidence", where)
    )
    quality = (scores := cells(form.quality_column or "quality")) and _numbers(scores, "quality", where)
    texts = {
        role: [str(cell or "") for cell in found]
        for role in ("source", "prediction", "reference")
        if (found := cells(role))
    }
    if tokens and log_probs:
        texts.setdefault("prediction", [*map(_joined, tokens)])
    rows = np.arange(count)
    sentences = Sentences(confidence, quality, tokens if log_probs else None, log_probs, word_ok=word_ok)
    return Predictions(
        rows * 0,
        rows * 0,
        confidence,
        example=rows,
        texts=texts,
        columns=_plain_columns(columns),
        about={"task": "outputs"},
        sentences=sentences,
    )


def _joined(tokens: Sequence[Any]) -> str:
    return "".join(map(str, tokens)).strip()


def _plain_columns(columns: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[str]]:
    return {
        column.strip(): ["" if cell is None else str(cell) for cell in own]
        for column, own in columns.items()
        if not candidates([column], ("tokens", "word_ok", *_LOG_PROBS))
    }


def _numbers(cells: Sequence[Any], name: str, where: Callable[[int], str]) -> np.ndarray:
    numbers = np.array([number_in(cell) for cell in cells], float)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"{where(int(np.isfinite(numbers).argmin()))}: {name} is missing or not finite. Remove the row."
        )
    return numbers


def _log_probs(cell: Any, where: str, tokens: Any) -> np.ndarray:
    listed = nested_cell(cell)
    values = np.array([number_in(each) for each in listed] if isinstance(listed, list) else [], float)
    if not len(values) or not (np.isfinite(values) & (values <= 1e-4)).all():
        raise InputError(f"{where}: log_probs must be a list of numbers of 0 or less, one for each token.")
    if tokens is not None and len(tokens) != len(values):
        raise InputError(f"{where} has {len(tokens)} tokens and {len(values)} log_probs. Give one for each token.")
    return np.minimum(values, 0)
