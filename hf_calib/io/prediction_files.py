"""Read predictions from a run, an `.npz` file or a table. Nothing is ever unpickled."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, candidates, resolve_column
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.labels import class_key
from hf_calib.io.limits import check_unpacked_size
from hf_calib.io.opening import require_file, suffix_of
from hf_calib.io.parquet import opened_parquet, read_parquet
from hf_calib.io.prediction_tables import TWO_CLASSES, PredictionTable, is_header, number_in
from hf_calib.io.run_predictions import METADATA_KEY, from_run_table
from hf_calib.io.tables import ABSENT, JSON_SUFFIXES, nested_cell, open_table
from hf_calib.metrics.measures import MOST_CLASSES
from hf_calib.metrics.predictions import Predictions, Sentences, checked_labels, checked_logits, checked_probs
from hf_calib.types import Cell

_IGNORED_LABEL = -100
_LOG_PROBS = ("log_probs", "logprobs", "token_logprobs")


def run_file(folder: Path, *splits: str) -> Path | None:
    """The predictions of the first of the splits that the run has."""
    return next((path for split in splits if (path := folder / f"{split}_predictions.parquet").is_file()), None)


def is_judged_texts(predictions: Predictions) -> bool:
    return predictions.about.get("task") == "outputs"


def read_predictions(path: Path, form: PredictionFormat | None = None) -> Predictions:
    predictions = read_predictions_or_texts(path, form or PredictionFormat())
    if is_judged_texts(predictions):
        raise InputError(f"{path} holds a system's outputs and verdicts, and this needs labels and probabilities.")
    return predictions


def read_unlabelled_scores(path: Path) -> Predictions:
    """Logits or probabilities, from an `.npy` file or under those names in an `.npz` file. Every label is 0."""
    with _reading_arrays(path) as file:
        saved = np.load(file, allow_pickle=False)
        kind = (
            None
            if isinstance(saved, np.ndarray)
            else next((name for name in ("logits", "probs") if name in saved), None)
        )
        values = saved if kind is None else saved[kind]
    if not isinstance(values, np.ndarray) or values.ndim == 0:
        raise InputError(f"{path} needs an array named logits or probs.")
    return _from_arrays(path, kind or ("probs" if _are_probs(values) else "logits"), np.zeros(len(values), int), values)


def _are_probs(values: np.ndarray) -> bool:
    """Logits would hardly all lie between 0 and 1."""
    return values.dtype.kind in "iuf" and not ((values < -1e-3) | (values > 1 + 1e-3)).any()


def read_predictions_or_texts(path: Path, form: PredictionFormat) -> Predictions:
    """Read a file or a run's folder. Of a file's two classes the positive one is put second; a run keeps its order."""
    if path.is_dir():
        if (kept := run_file(path, "test", "validation")) is None:
            raise InputError(
                f"{path} has no test_predictions.parquet. Give a run's folder, or a file of predictions. An export "
                "keeps none of your rows: open its report.html, or run hf-calib check on it with a file."
            )
        path = kept
    require_file(path)
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    found, positive_label = _read(path, form), form.positive_label
    if is_judged_texts(found):
        return found
    if found.num_classes > MOST_CLASSES and not found.is_grouped:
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


def _read(path: Path, form: PredictionFormat) -> Predictions:
    suffix = suffix_of(path)
    if suffix in (".npz", ".npy"):
        return _read_npz(path) if suffix == ".npz" else _read_npy(path, form.labels)
    if suffix == ".parquet":
        with opened_parquet(path) as file:
            is_of_a_run = METADATA_KEY in (file.schema_arrow.metadata or {})
        if is_of_a_run:
            return from_run_table(read_parquet(path), path)
    table = open_table(path, lambda names: is_header(names, form) or holds_judged_texts(names, form), form)
    columns, numbers = table.columns()
    columns = [[None if cell is ABSENT else cell for cell in cells] if ABSENT in cells else cells for cells in columns]

    def where(row: int) -> str:
        is_shifted = table.unit == "line" and suffix not in JSON_SUFFIXES
        return table.where(numbers[row]) + (f" (data row {row + 1})" if is_shifted else "")

    if holds_judged_texts(table.header, form):
        return read_judged_texts(str(path), dict(zip(table.header, columns, strict=True)), where, form)
    return PredictionTable(str(path), table.header, columns, where, form).read()


@contextmanager
def _reading_arrays(path: Path) -> Iterator[BinaryIO]:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_unpacked_size(path, sum(part.file_size for part in archive.infolist()))
        with path.open("rb") as file:
            yield file
    except InputError:
        raise
    except (MemoryError, ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Save plain numbers with NumPy; pickles are never loaded."
        ) from None


def _read_npy(path: Path, labels_file: str | None) -> Predictions:
    if labels_file is None:
        raise InputError(f"{path} holds no labels. Give their .npy file with --labels (or --validation_labels).")
    arrays = []
    for each in (Path(labels_file), path):
        require_file(each)
        with _reading_arrays(each) as file:
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    are_probs = _are_probs(arrays[1])
    note = (
        f"{path.name} was read as {'probabilities, since all' if are_probs else 'logits, since not all'} lie between "
        "0 and 1."
    )
    return replace(_from_arrays(path, "probs" if are_probs else "logits", *arrays), notes=(note,))


def _read_npz(path: Path) -> Predictions:
    with _reading_arrays(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
        names = {name.casefold(): name for name in saved}
        kind = next((name for name in ("logits", "probs") if name in names), None)
        arrays = [saved[names[name]] for name in ("labels", kind)] if kind and "labels" in names else None
    if arrays is None or kind is None:
        raise InputError(
            f"{path} needs the arrays labels, and logits or probs. Found: {', '.join(names.values()) or 'none'}."
        )
    notes = (f"{path.name} has both logits and probs, and the logits were read.",) * (
        {"logits", "probs"} <= names.keys()
    )
    return replace(_from_arrays(path, kind, *arrays), notes=notes)


def _from_arrays(path: Path, kind: str, labels: np.ndarray, values: np.ndarray) -> Predictions:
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


def holds_judged_texts(header: Sequence[str], form: PredictionFormat) -> bool:
    """Whether a table holds generated texts that were judged, and not a classifier's probabilities."""

    def has(*names: str | None) -> bool:
        return bool(candidates(header, [name for name in names if name]))

    is_judged = has(form.quality_column or "quality", form.verdict_column or "correct") or (
        has("reference") and has("prediction", "tokens")
    )
    is_asked = bool(form.quality_column or form.verdict_column)
    is_of_classes = has(*LABEL_NAMES, "true_label", "y_true") and not is_asked and not has(*_LOG_PROBS)
    return is_judged and has(form.confidence_column or "confidence", *_LOG_PROBS) and not is_of_classes


def read_judged_texts(
    name: str, columns: Mapping[str, Sequence[Cell]], where: Callable[[int], str], form: PredictionFormat
) -> Predictions:
    """Another system's texts, with their confidence and quality. Other columns, such as verdicts, stay as text."""

    def cells(*names: str) -> Any:
        matches = candidates(columns, names)
        return columns[resolve_column(name, names[0], matches, columns.get)] if matches else None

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
    sentences = Sentences(confidence, quality, tokens if log_probs else None, log_probs, word_ok=word_ok)
    return Predictions.from_texts(sentences, texts=texts, columns=_plain_columns(columns), about={"task": "outputs"})


def _joined(tokens: Sequence[Cell]) -> str:
    return "".join(map(str, tokens)).strip()


def _plain_columns(columns: Mapping[str, Sequence[Cell]]) -> dict[str, Sequence[str]]:
    return {
        column.strip(): ["" if cell is None else str(cell) for cell in own]
        for column, own in columns.items()
        if not candidates([column], ("tokens", "word_ok", *_LOG_PROBS))
    }


def _numbers(cells: Sequence[Cell], name: str, where: Callable[[int], str]) -> np.ndarray:
    numbers = np.array([number_in(cell) for cell in cells], float)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"{where(int(np.isfinite(numbers).argmin()))}: {name} is missing or not finite. Remove the row."
        )
    return numbers


def _log_probs(cell: Cell, where: str, tokens: Any) -> np.ndarray:
    listed = nested_cell(cell)
    values = np.array([number_in(each) for each in listed] if isinstance(listed, list) else [], float)
    if not len(values) or not (np.isfinite(values) & (values <= 1e-4)).all():
        raise InputError(f"{where}: log_probs must be a list of numbers of 0 or less, one for each token.")
    if tokens is not None and len(tokens) != len(values):
        raise InputError(f"{where} has {len(tokens)} tokens and {len(values)} log_probs. Give one for each token.")
    return np.minimum(values, 0)
