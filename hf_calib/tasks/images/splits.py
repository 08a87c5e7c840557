"""Find and read the splits of images."""

import io
import logging
from pathlib import Path

import numpy as np
from datasets import Dataset
from PIL import Image
from sklearn.datasets import load_digits

from hf_calib.errors import InputError
from hf_calib.io.columns import IMAGE_NAMES, names_for
from hf_calib.io.files import numbered
from hf_calib.run import ranks
from hf_calib.run.sharing import made_once
from hf_calib.run.splits import SPLIT_NAMES, Splits, check_not_empty, given_files, hub_splits, with_labels
from hf_calib.tasks.classes.data import class_names
from hf_calib.tasks.classes.texts import without_hidden_labels
from hf_calib.tasks.images.data import labelled_images, read_images, select_images
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.tasks.labels.detection import with_any_label_sets

logger = logging.getLogger(__name__)

DIGITS_NAME = "scikit-learn's digits (Alpaydin and Kaynak)"


def _digits() -> Splits:
    logger.info(f"No data was given, so this run uses {DIGITS_NAME}.")
    digits, stored = load_digits(), []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        stored.append({"bytes": buffer.getvalue(), "path": None})
    rows = labelled_images(stored, list(map(str, digits.target)), [f"digit {number}" for number in range(len(stored))])
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [-540, -360])
    return {name: rows.select(part) for name, part in zip(("train", "validation", "test"), parts, strict=True)}


def read_image_splits(options: ImageOptions, allows_several_labels: bool = True) -> tuple[Splits, list[str]]:
    """Each split's images, and the classes of all of them. Without any data, the digits.

    Example:
        tables, names = read_image_splits(options)
    """
    declared = None

    def read() -> Splits:
        nonlocal declared
        labelled, declared = _labelled_splits(options)
        return labelled

    found, label_names = with_any_label_sets(without_hidden_labels(made_once(read)), options)
    if label_names is not None and not allows_several_labels:
        raise InputError("This recipe needs one label a row, and the data has several. Use classify-images.")
    if label_names is not None:
        return found, label_names
    check_not_empty(found, options)
    checked = {name: with_labels(rows, name) for name, rows in found.items()}
    found = {name: rows for name, rows in checked.items() if rows is not None}
    return found, class_names(found, ranks.from_main(lambda: declared), options)


def _labelled_splits(options: ImageOptions) -> tuple[Splits, list[str] | None]:
    """And the classes in order, if the first split declares them."""
    found: dict[str, tuple[Dataset, list[str] | None]]
    layouts = options.layouts({"image": names_for(options.image_column, IMAGE_NAMES)})
    if not options.has_data:
        found = {name: (rows, None) for name, rows in _digits().items()}
    elif options.dataset_name and not (folders := _split_folders(Path(options.dataset_name))):
        found = {name: select_images(rows, layouts, name) for name, rows in hub_splits(options).items()}
    else:
        paths = folders if options.dataset_name else given_files(options)
        for name, path in list(paths.items()):
            # A folder of splits, given as if it were one.
            inner = _split_folders(path)
            paths = inner | paths | {name: inner.get(name, path)} if inner.get("train", path) != path else paths
        found = {name: read_images(path, layouts, options) for name, path in paths.items()}
    return {name: numbered(rows) for name, (rows, _) in found.items()}, next(iter(found.values()))[1]


def _split_folders(folder: Path) -> dict[str, Path]:
    """A local image folder's `train`, `validation` and `test` subfolders, or else itself as the training data."""
    if not folder.is_dir() or any(folder.rglob("*.parquet")) or any(folder.rglob("metadata.*")):
        return {}
    found = {
        ours: path
        for ours, names in SPLIT_NAMES.items()
        for path in folder.iterdir()
        if path.is_dir() and path.name.lower() in names
    }
    return found or {"train": folder}
