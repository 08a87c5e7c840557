"""Predictions from a program's arrays. Probabilities and logits are told apart by how they are given, and checked."""

from dataclasses import replace
from typing import Any

import numpy as np

from hf_calib.errors import InputError
from hf_calib.metrics.checks import checked_logits, checked_probs
from hf_calib.metrics.predictions import Predictions


def predictions_of(probs: Any, logits: Any, labels: np.ndarray | None = None) -> Predictions:
    """`labels` count from 0. A vector is the probability, or the log-odds, of the second of two classes."""
    if (probs is None) == (logits is None):
        raise InputError("Give either probabilities, or logits by keyword: logits=.")
    given = probs if logits is None else logits
    try:
        values = np.asarray(given.detach().cpu().float() if hasattr(given, "detach") else given, np.float64)
    except (TypeError, ValueError):
        raise InputError("The model's outputs must be numbers, with a row for each example.") from None
    values = values[:, 0] if values.shape[1:] == (1,) else values
    labels = np.zeros(values.shape[:1], int) if labels is None else labels
    if values.ndim not in (1, 2) or not len(values) or labels.shape != values.shape[:1]:
        raise InputError(
            f"The outputs have the shape {values.shape}, and the labels {labels.shape}. Give [rows, "
            "classes] and [rows]."
        )

    def where(row: int) -> str:
        return f"Row {row} (counting from 0)"

    if logits is None:
        try:
            return Predictions.from_probs(checked_probs(values, where), labels)
        except InputError as error:
            raise InputError(f"{error} If these are logits, give them as logits=.") from None
    if (
        values.min() >= 0
        and values.max() <= 1
        and (len(values) > 20 if values.ndim == 1 else np.allclose(values.sum(1), 1, atol=0.02))
    ):
        raise InputError(
            "These logits look like probabilities. Give those as the first argument; for logits, "
            "give their log_softmax."
        )
    return Predictions.from_logits(checked_logits(values, where), labels)


def numbered_labels(labels: Any, count: int, classes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Each label's column, and the classes. Names stand for the columns in sorted order, as in scikit-learn."""
    labels = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if classes is None:
        are_columns = labels.dtype.kind in "iuf" and np.isin(labels, np.arange(count)).all()
        classes = np.arange(count) if are_columns else np.unique(labels)
    places = {name: place for place, name in enumerate(np.asarray(classes).tolist())}
    if labels.ndim != 1 or len(places) != count or not {*labels.tolist()} <= places.keys():
        raise InputError(
            f"The outputs have {count} columns, and the labels do not say which is which. Give one label a row, as its "
            "column's number from 0, or name the columns with classes=."
        )
    return np.array([places[label] for label in labels.tolist()], int), np.asarray(classes)


def labelled_predictions(probs: Any, logits: Any, labels: Any, classes: Any = None) -> tuple[Predictions, np.ndarray]:
    if labels is None:
        raise InputError("Give the true labels too.")
    numbers, classes = numbered_labels(labels, predictions_of(probs, logits).num_classes, classes)
    return replace(predictions_of(probs, logits, numbers), class_names=dict(enumerate(map(str, classes)))), classes
