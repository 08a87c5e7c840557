"""Find and read the splits of labelled images."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from PIL import Image
from sklearn.datasets import load_digits

from hf_calib.errors import InputError
from hf_calib.io.columns import IMAGE_FILE_NAMES, IMAGE_NAMES, Layout, names_for, require_columns
from hf_calib.io.files import as_json_text, as_text, numbered, plain_columns, read_table, without_blank_rows
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.images import image_suffixes
from hf_calib.io.inputs import Stored, media_files, media_folder, stored_cell
from hf_calib.io.opening import require_file, suffix_of
from hf_calib.io.parquet import read_plain_parquet
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table
from hf_calib.modeling import ranks
from hf_calib.modeling.ranks import made_once
from hf_calib.tasks.class_data import class_names, without_hidden_labels
from hf_calib.tasks.label_sets import with_any_label_sets
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.splits import SPLIT_NAMES, Splits, check_not_empty, given_files, hub_splits, with_labels

logger = logging.getLogger(__name__)

DIGITS_NAME = "scikit-learn's digits (Alpaydin and Kaynak)"


def labelled_images(images: Sequence[Stored], labels: Sequence[str], names: Sequence[str]) -> datasets.Dataset:
    features = {
        "image": datasets.Image(decode=False),
        "label": datasets.Value("string"),
        "input": datasets.Value("string"),
    }
    return datasets.Dataset.from_dict({"image": images, "label": labels, "input": names}, datasets.Features(features))


def read_images(
    path: Path, layouts: Sequence[Layout], form: FileFormat = UTF_8
) -> tuple[datasets.Dataset, list[str] | None]:
    """A folder with a subfolder for each class, or a table; and the classes in order, if it declares them."""
    if path.is_dir() and (tables := sorted(filter(is_table, path.rglob("metadata.*")))):
        logger.info(f"{path}: the labels are those of {tables[0].name}, and not the names of its folders.")
        return datasets.concatenate_datasets([read_images(table, layouts, form)[0] for table in tables]), None
    found = [each for each in media_files(path, image_suffixes()) if len(each.parts) > 1] if path.is_dir() else []
    if path.is_dir() and not found:
        raise InputError(
            f"{path} has no images in subfolders. Put each class's images in a folder with its name, or give a table "
            "with the columns image and label."
        )
    if path.is_dir():
        stored = [{"bytes": None, "path": str(path / each)} for each in found]
        names = [f"{path.name}/{each.as_posix()}" for each in found]
        return labelled_images(stored, [each.parts[0] for each in found], names), None
    require_file(path)
    if is_table(path) and (suffix_of(path) != ".parquet" or path.stem == "metadata"):
        rows = without_blank_rows(
            numbered(read_table(path, layouts, form, keeps_others=True)), path, may_be_blank="label"
        )
        return _named_images(rows, path), None
    return select_images(datasets.Dataset(read_plain_parquet(path)), layouts, path.name)


def _named_images(rows: datasets.Dataset, table: Path) -> datasets.Dataset:
    if not len(rows):
        return labelled_images([], [], [])
    names = rows["image"][:]
    folder = media_folder(table, names)
    rows = rows.rename_column("image", "input").add_column("image", [stored_cell(name, folder) for name in names])
    return rows.cast_column("image", datasets.Image(decode=False))


def select_images(
    rows: datasets.Dataset, layouts: Sequence[Layout], where: str
) -> tuple[datasets.Dataset, list[str] | None]:
    chosen = require_columns(where, rows.column_names, layouts, lambda name: rows.data[name])
    selected = rows.select_columns(chosen["image"]).cast_column(chosen["image"], datasets.Image(decode=False))
    selected = selected if chosen["image"] == "image" else selected.rename_column(chosen["image"], "image")
    if label := chosen.get("label"):
        is_list = pa.types.is_nested(rows.data.schema.field(label).type)
        selected = selected.add_column("label", as_json_text(rows, label) if is_list else as_text(rows, label, where))
    for name in (name for name in plain_columns(rows) if name not in chosen.values()):
        selected = selected.add_column(OTHER_COLUMN + name, as_text(rows, name, where))
    names = [f"{where}, row {number}" for number in range(1, len(rows) + 1)]
    return selected.add_column("input", names), getattr(rows.features.get(label), "names", None)


def _digits() -> Splits:
    logger.info(f"No data was given, so this run uses {DIGITS_NAME}.")
    digits, stored = load_digits(), []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        stored.append({"bytes": buffer.getvalue(), "path": None})
    rows = labelled_images(stored, list(map(str, digits.target)), [f"digit {number}" for number in range(len(stored))])
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [-540, -360])
    return {name: rows.select(part) for name, part in zip(("train", "validation", "test"), parts, strict=True)}


def read_image_splits(options: ImageOptions) -> tuple[Splits, list[str]]:
    """Each split's images, and the classes of all of them. Without any data, the digits."""
    declared = None

    def read() -> Splits:
        nonlocal declared
        labelled, declared = _labelled_splits(options)
        return labelled

    found, label_names = with_any_label_sets(without_hidden_labels(made_once(read)), options)
    if label_names is not None and not options.allows_several_labels:
        raise InputError("This recipe needs one label a row, and the data has several. Use classify-images.")
    if label_names is not None:
        return found, label_names
    check_not_empty(found, options)
    checked = {name: with_labels(rows, name) for name, rows in found.items()}
    found = {name: rows for name, rows in checked.items() if rows is not None}
    return found, class_names(found, ranks.from_main(lambda: declared), options)


def _labelled_splits(options: ImageOptions) -> tuple[Splits, list[str] | None]:
    """Each split's images with their labels, and the classes in order if the first split declares them."""
    found: dict[str, tuple[Dataset, list[str] | None]]
    usual = (IMAGE_NAMES, IMAGE_FILE_NAMES)
    layouts = [each for names in usual for each in options.layouts({"image": names_for(options.image_column, names)})]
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
    if not folder.is_dir() or any(path.stem != "metadata" for path in folder.rglob("*.parquet")):
        return {}
    found = {
        ours: path
        for ours, names in SPLIT_NAMES.items()
        for path in folder.iterdir()
        if path.is_dir() and path.name.lower() in names
    }
    return found if found and not any(folder.glob("metadata.*")) else {"train": folder}
