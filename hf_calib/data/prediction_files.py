"""Read predictions from a run, an `.npz` file or a table. Nothing is ever unpickled."""

import zipfile
from array import array
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_calib.data.delimited import read_delimited
from hf_calib.data.labels import class_key
from hf_calib.data.opening import read_parquet, require_file
from hf_calib.data.prediction_tables import EXPECTED, TWO_CLASSES, PredictionTable, is_header
from hf_calib.data.run_predictions import METADATA_KEY, from_run_table
from hf_calib.errors import InputError
from hf_calib.metrics.checks import checked_labels, checked_logits, checked_probs
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.summary import MOST_CLASSES

_IGNORED_LABEL = -100


def run_file(folder: Path, *splits: str) -> Path | None:
    """The predictions of the first of the splits that the run has."""
    return next((path for split in splits if (path := folder / f"{split}_predictions.parquet").is_file()), None)


def read_predictions(path: Path, positive_label: str | None = None) -> Predictions:
    if path.is_dir():
        path = run_file(path, "test", "validation") or path / "test_predictions.parquet"
    require_file(path)
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    found = _read(path, positive_label)
    if found.num_classes > MOST_CLASSES and not found.is_tokens:
        raise InputError(
            f"{path} has {found.num_classes:,} classes, and the limit is {MOST_CLASSES:,}. "
            "Is the right column the label?"
        )
    if positive_label is not None:
        names = sorted(found.classes, key=lambda name: class_key(name) == class_key(positive_label))
        if not found.is_binary or class_key(names[1]) != class_key(positive_label):
            raise InputError(
                f"--positive_label needs the probabilities of two classes, one of them {positive_label!r}. "
                f"{path} has {names[:8]}."
            )
        return found.in_class_order(names)
    usual = next(
        (pair for pair in TWO_CLASSES if found.is_binary and {*pair} == {*map(str.casefold, found.classes)}), None
    )
    return found if usual is None or found.about else found.in_class_order(list(usual))


def _read(path: Path, positive_label: str | None) -> Predictions:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _read_arrays(path)
    if suffix == ".parquet":
        table = read_parquet(path)
        if METADATA_KEY in (table.schema.metadata or {}):
            return from_run_table(table, path)
        flat = [each.name for each in table.schema if not pa.types.is_nested(each.type)]
        columns = [table[name].to_pylist() for name in flat]
        return PredictionTable(
            str(path), flat, columns, lambda row: f"{path}, row {row + 1}", positive_label
        ).predictions()
    if suffix not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"{path} is not of a known kind, and pickles are never loaded. Give a run's folder, an .npz file, or a "
            f"CSV, TSV or Parquet table with {EXPECTED}."
        )
    header, lines = read_delimited(path, is_header)
    numbers, columns = array("q"), [[] for _ in header]
    for number, cells in lines:
        numbers.append(number)
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)

    def where(row: int) -> str:
        return f"{path}, line {numbers[row]} (data row {row + 1})"

    return PredictionTable(str(path), header, columns, where, positive_label).predictions()


def _read_arrays(path: Path) -> Predictions:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            names = {name.casefold(): name for name in saved}
            kind = next((name for name in ("logits", "probs") if name in names), None)
            arrays = [saved[names[name]] for name in ("labels", kind)] if kind and "labels" in names else None
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Save plain numbers with numpy.savez; pickles are never loaded."
        ) from None
    if arrays is None:
        raise InputError(
            f"{path} needs the arrays labels, and logits or probs. Found: {', '.join(names.values()) or 'none'}."
        )
    labels, values = arrays
    if labels.dtype.kind not in "biuf" or values.dtype.kind not in "iuf":
        raise InputError(
            f"{path}: labels and {kind} must be numbers, but their types are {labels.dtype} and {values.dtype}."
        )
    if not labels.size:
        raise InputError(f"{path} is empty: it has no rows.")
    shapes, example = f"labels of shape {labels.shape} and {kind} of shape {values.shape}", None
    if labels.ndim == 2 and values.ndim == 3 and labels.shape == values.shape[:2] and (labels != _IGNORED_LABEL).any():
        real = labels != _IGNORED_LABEL
        labels, values, example = labels[real], values[real], real.nonzero()[0]
    labels, values = (each[:, 0] if each.shape[1:] == (1,) else each for each in (labels, values))
    if labels.ndim != 1 or values.ndim not in (1, 2) or len(labels) != len(values):
        raise InputError(
            f"{path} has {shapes}. "
            "Give [rows] with [rows, classes], or [rows, positions] with [rows, positions, classes]."
        )

    def where(place: int) -> str:
        return f"{path}, row {place if example is None else example[place]} (counting from 0)"

    labels = checked_labels(labels, 2 if values.ndim == 1 else values.shape[1], where)
    if kind == "logits":
        return Predictions.from_logits(checked_logits(values, where), labels, example=example)
    return Predictions.from_probs(checked_probs(values, where), labels, example=example)
