"""A model's outputs and their labels, as a program holds them: in arrays, tensors or DataFrames."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hf_calib.errors import InputError
from hf_calib.io.labels import match_classes
from hf_calib.metrics.predictions import Predictions, checked_logits, checked_probs

_PREFIX = re.compile(r"^(p|probs?|proba|logits?)_")


def column_names(outputs: Any) -> list[Any] | None:
    """Of a DataFrame, unless its columns are only counted."""
    names = list(getattr(outputs, "columns", ()))
    return None if names == list(range(len(names))) else names


def in_column_order(outputs: Any, names: list[Any] | None) -> Any:
    """A DataFrame goes by its names, where the outputs that were fitted on had any."""
    if names is None or (own := column_names(outputs)) is None or own == names:
        return outputs
    if sorted(map(str, own)) != sorted(map(str, names)):
        raise InputError(f"The outputs have the columns {own[:12]}, and those that were fitted on had {names[:12]}.")
    return outputs[names]


def predictions_of(probs: ArrayLike | None, logits: ArrayLike | None, labels: np.ndarray | None = None) -> Predictions:
    """Checked predictions from arrays. Absent `labels` are 0. A vector is for the second of two classes."""
    if (probs is None) == (logits is None):
        raise InputError("Give either probabilities, or logits by keyword: logits=.")
    given: Any = probs if logits is None else logits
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


def _classes_for(labels: np.ndarray, count: int, columns: list[Any] | None) -> np.ndarray:
    """By the columns' names if those have every label; or the columns' numbers; or the labels in sorted order."""
    distinct = np.unique(labels)
    for names in (columns, [_PREFIX.sub("", str(name)) for name in columns]) if columns else ():
        if len(places := match_classes(distinct.tolist(), names)) == len(distinct) and len(names) == count:
            by_place = {place: label for label, place in places.items()}
            return np.array([by_place.get(place, _like(name, distinct)) for place, name in enumerate(names)])
    # Without a 0 among them, the labels might as well count from 1.
    are_numbers = labels.dtype.kind in "iuf" and np.isin(distinct, np.arange(count)).all() and 0 in distinct
    return np.arange(count) if are_numbers else distinct


def _like(name: Any, labels: np.ndarray) -> Any:
    return int(name) if labels.dtype.kind in "iuf" and str(name).isdecimal() else name


def numbered_labels(
    labels: Any, count: int, classes: ArrayLike | None = None, columns: list[Any] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's column, and the classes."""
    labels = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if any(label is None or label != label for label in labels.ravel().tolist()):
        raise InputError("A label is missing (None or NaN). Leave its row out.")
    classes = _classes_for(labels, count, columns) if classes is None else classes
    places = {name: place for place, name in enumerate(np.asarray(classes).tolist())}
    if labels.ndim != 1 or len(places) != count or not {*labels.tolist()} <= places.keys():
        raise InputError(
            f"The outputs have {count} columns, and the labels do not say which is which. "
            "Give one label a row, and name every column's class with classes=."
        )
    return np.array([places[label] for label in labels.tolist()], int), np.asarray(classes)


def labelled_predictions(
    probs: ArrayLike | None, logits: ArrayLike | None, labels: ArrayLike | None, classes: ArrayLike | None = None
) -> tuple[Predictions, np.ndarray]:
    if labels is None:
        raise InputError("Give the true labels too.")
    count, columns = predictions_of(probs, logits).num_classes, column_names(probs if logits is None else logits)
    numbers, classes = numbered_labels(labels, count, classes, columns)
    return replace(predictions_of(probs, logits, numbers), class_names=dict(enumerate(map(str, classes)))), classes
