"""The part of `hf-calib audit` that looks for wrong labels, with probabilities from cross-validation."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_calib.calibration.temperature import fit_temperature
from hf_calib.errors import InputError
from hf_calib.io.columns import IMAGE_NAMES, TEXT_NAMES, candidates, names_for, settle
from hf_calib.io.labels import class_key
from hf_calib.metrics import held_out
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.suspects import WEAK_AGREEMENT, Pictures, Suspect, suspects_in, suspects_in_words
from hf_calib.tasks.images.data import pixel_values
from hf_calib.tasks.labels.data import lists_labels

_MOST_ROWS, _MOST_CLASSES, _SIDE, _IMAGES_AT_ONCE = 100_000, 1000, 16, 32
FILE_NAME = "image_file"  # The column that names each image of a folder.


@dataclass(frozen=True)
class WrongLabels:
    """Where they could not be looked for, `suspects` is None and `finding` says why."""

    finding: str
    suspects: list[Suspect] | None = None
    pictures: Pictures | None = None


def wrong_labels(
    columns: dict[str, list[Any]], label: str | None, where: str, folder: Path, flags: Namespace
) -> WrongLabels:
    """`folder` is what the paths of images are relative to."""
    matches = candidates(columns, names_for(flags.input_column, (*TEXT_NAMES, *IMAGE_NAMES, "image.path")))
    if flags.input_column and not matches:
        raise InputError(f"There is no column {flags.input_column!r}. Found: {', '.join(columns)}.")
    if label is None or len(matches) != 1:
        return _not_checked("that takes one column of texts or images, and one of labels. See --text_column")
    column, cells = settle(where, "text", matches), columns[matches[0]]
    rows = [row for row, pair in enumerate(zip(cells, columns[label], strict=True)) if all(map(_is_filled, pair))]
    spelled = _spellings([columns[label][row] for row in rows])
    keys, labels = np.unique([class_key(columns[label][row]) for row in rows], return_inverse=True)
    if reason := _why_not(list(spelled.values()), labels):
        return _not_checked(reason)

    is_images = isinstance(cells[rows[0]], bytes) or column in (*IMAGE_NAMES, "image.path")
    pictures, model_name = _opener(cells, folder) if is_images else None, flags.model_name_or_path
    if pictures is None and model_name:
        raise InputError("--model_name_or_path is for images. Texts are judged by their words and letters.")
    describe = _backbone(model_name) if model_name else _pixels
    try:
        features = _features(cells, rows, pictures, describe)
    except InputError as error:
        return WrongLabels(f"Wrong labels were not looked for. {error}")
    basis = f"features under {model_name}" if model_name else "pixels" if is_images else "words and letters"
    scores = held_out.held_out_scores(features, labels, len(keys))
    shown = columns.get(FILE_NAME, cells)
    predictions = Predictions.from_logits(
        scores / fit_temperature(scores, labels, quiet=True),
        labels,
        class_names={number: spelled[key] for number, key in enumerate(keys)},
        texts={"input": [_as_shown(shown[row]) for row in rows]},
    )
    return _judged(predictions, rows, f"Each row of {where}", basis, pictures)


def _features(cells: list[Any], rows: list[int], pictures: Pictures | None, describe: Any) -> Any:
    if pictures is None:
        return held_out.text_features([str(cells[row]) for row in rows])
    return _image_features(pictures, rows, describe)


def _as_shown(cell: Any) -> str:
    return "" if isinstance(cell, bytes) else str(cell)


def _spellings(labels: list[Any]) -> dict[str, str]:
    """Each class as it is first spelled."""
    return {class_key(label): str(label).strip() for label in reversed(labels)}


def _why_not(names: list[str], labels: np.ndarray) -> str:
    if lists_labels(names):
        return "the rows have several labels each"
    if len(labels) > _MOST_ROWS or len(names) > _MOST_CLASSES:
        return f"the limits are {_MOST_ROWS:,} rows and {_MOST_CLASSES:,} classes"
    if (np.bincount(labels) >= held_out.FOLDS).sum() < 2 or len(labels) < held_out.FOLDS * len(names):
        return f"that takes two classes or more, with {held_out.FOLDS} rows each"
    return ""


def _judged(
    predictions: Predictions, rows: list[int], subject: str, basis: str, pictures: Pictures | None
) -> WrongLabels:
    suspects = [
        each | {"row": rows[each["example"]] + 1, "example": rows[each["example"]]}
        for each in suspects_in(predictions) or ()
    ]
    judge = (
        f"{subject} was judged by a linear model of the other rows' {basis}, which agrees with "
        f"{predictions.correct.mean():.0%} of the labels."
    )
    finding = f"{judge} {suspects_in_words(len(suspects), predictions.correct)}"
    if basis == "pixels" and predictions.correct.mean() < WEAK_AGREEMENT:
        finding += " A pretrained model judges better: give --model_name_or_path."
    return WrongLabels(finding, suspects, pictures)


def _not_checked(reason: str) -> WrongLabels:
    return WrongLabels(f"Wrong labels were not looked for: {reason}.")


def _is_filled(cell: Any) -> bool:
    return isinstance(cell, bytes) or (cell is not None and bool(str(cell).strip()))


def _opener(cells: Sequence[Any], folder: Path) -> Pictures:
    from hf_calib.io.media import stored_cell
    from hf_calib.tasks.images.data import open_image

    return lambda rows: [open_image(stored_cell(cells[row], folder), f"of row {row + 1}") for row in rows]


def _pixels(images: list[Any]) -> np.ndarray:
    return np.stack([np.asarray(image.resize((_SIDE, _SIDE)), np.float32).ravel() for image in images])


def _image_features(pictures: Pictures, rows: list[int], describe: Callable[[list[Any]], np.ndarray]) -> np.ndarray:
    starts = tqdm(range(0, len(rows), _IMAGES_AT_ONCE), "Reading the images", disable=None, leave=False)
    values = np.concatenate([describe(pictures(rows[start : start + _IMAGES_AT_ONCE])) for start in starts])
    return held_out.dense_features(values)


def _backbone(name: str) -> Any:
    import torch
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    from hf_calib.modeling.features import Features
    from hf_calib.run.models import loading

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with loading(name):
        model = AutoModelForImageClassification.from_pretrained(name, dtype="float32", use_kernels=False).to(device)
        processor = AutoImageProcessor.from_pretrained(name)

    def describe(images: list[Any]) -> np.ndarray:
        inputs = {"pixel_values": pixel_values(processor, images).to(device)}
        features = Features(model, inputs)
        if features.layer is None:
            raise InputError(f"{name} has no single linear head to take features from. Choose another model.")
        return features.of(inputs).numpy()

    return describe
