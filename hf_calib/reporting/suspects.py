"""Rows whose labels are probably wrong, by confident learning (Northcutt et al., 2021): found, listed and written."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from hf_calib.io.writing import write_rows
from hf_calib.metrics.names import figure
from hf_calib.metrics.predictions import Predictions
from hf_calib.types import Json

# Among many classes, some are always near neighbours, and a model's doubt between those is no sign of a wrong label.
_MOST_ODDS = 20
LISTED, WEAK_AGREEMENT = 15, 0.7
_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "input": pa.string(),
        "label": pa.string(),
        "likely_label": pa.string(),
        "label_probability": pa.float64(),
        "likely_probability": pa.float64(),
    }
)

Suspect = Json
Pictures = Callable[[list[int]], list[Image.Image]]


class Suspects(NamedTuple):
    """The rows' numbers, the most doubtful first, and the class that each more likely has."""

    rows: np.ndarray
    likely: np.ndarray


def suspect_labels(probs: np.ndarray, labels: np.ndarray) -> Suspects:
    """`probs` must come from a model that did not train on these rows.

    A class's threshold is its mean probability over the rows that have it as their label. A row is suspect if another
    class than its label is the likeliest of those that reach their threshold. Beyond the paper, that class must also be
    likelier than the label by a factor: the number of other classes, up to 20.
    """
    own, counts = probs[np.arange(len(labels)), labels], np.bincount(labels, minlength=probs.shape[1])
    # The mean of equal numbers may round to just above them.
    thresholds = np.where(counts > 0, np.bincount(labels, own, len(counts)) / np.maximum(counts, 1) - 1e-9, np.inf)
    reaching = np.where(probs >= thresholds, probs, 0)
    margins = reaching.max(1) - own
    rows = np.flatnonzero(reaching.max(1) > min(_MOST_ODDS, probs.shape[1] - 1) * own)
    rows = rows[np.argsort(-margins[rows], kind="stable")]
    return Suspects(rows, reaching.argmax(1)[rows])


def suspects_in(predictions: Predictions) -> list[Suspect] | None:
    """The most doubtful first; None without one class a row, and all probabilities.

    `row` counts the rows of the file from 1, and `example` those that were measured from 0.
    """
    probs, labels = predictions.probs, predictions.labels
    if probs is None or predictions.is_grouped:
        return None
    texts = next((predictions.texts[name] for name in ("input", "id") if name in predictions.texts), None)
    return [
        {
            "row": int(predictions.texts["row"][row] if "row" in predictions.texts else row + 1),
            "example": int(row),
            "input": "" if texts is None else texts[row],
            "label": predictions.name_of(labels[row]),
            "likely_label": predictions.name_of(likely),
            "label_probability": float(probs[row, labels[row]]),
            "likely_probability": float(probs[row, likely]),
        }
        for row, likely in zip(*suspect_labels(probs, labels), strict=True)
    ]


def suspects_in_words(count: int, correct: np.ndarray) -> str:
    """`correct` says for each row whether the model agrees with its label."""
    if not count:
        return "None stands out."
    caution = "The label may be wrong there, or the model may: only a person can tell."
    if correct.mean() < WEAK_AGREEMENT:
        caution = "But this model is wrong so often that most of them will be its own mistakes."
    look, their = ("looks", "its") if count == 1 else ("look", "their")
    rows = f"{count:,} of the {len(correct):,} rows"
    return f"{rows} {look} much more like another class than like {their} label. {caution}"


def suspects_table(suspects: list[Suspect], width: int = 300) -> list[list[str]]:
    rows = [["row", "input", "label", "more likely", "probability"]]
    for each in suspects[:LISTED]:
        probability = figure(each["likely_probability"])
        rows.append([f"{each['row']:,}", each["input"][:width], each["label"], each["likely_label"], probability])
    return rows


def thumbnails(suspects: list[Suspect], pictures: Pictures | None) -> list[bytes]:
    encoded = []
    for image in pictures([each["example"] for each in suspects[:LISTED]]) if pictures and suspects else ():
        image.thumbnail((128, 128))
        image.save(buffer := io.BytesIO(), "png")
        encoded.append(buffer.getvalue())
    return encoded


def write_suspects(path: Path, suspects: list[Suspect]) -> None:
    write_rows(path, _SCHEMA, [[{name: each[name] for name in _SCHEMA.names} for each in suspects]])
