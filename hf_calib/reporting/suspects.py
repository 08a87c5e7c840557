"""The rows whose labels are worth a second look: as a sentence, a table and a file."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from hf_calib.io.writing import write_rows
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.suspects import suspect_labels
from hf_calib.reporting.names import figure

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

Suspect = dict[str, Any]
Pictures = Callable[[list[int]], list[Image.Image]]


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
