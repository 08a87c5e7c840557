"""`hf-calib audit`: overlap between a dataset's splits, columns that give the label away, and wrong labels."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from tqdm.auto import tqdm

from hf_calib.calibration.repairs import fit_temperature
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import (
    IMAGE_NAMES,
    LABEL_NAMES,
    TEXT_NAMES,
    candidates,
    joined,
    names_for,
    resolve_column,
)
from hf_calib.io.delimited import is_index_column, plain_name
from hf_calib.io.flags import FileFormat
from hf_calib.io.images import image_suffixes, open_image
from hf_calib.io.inputs import stored_cell
from hf_calib.io.labels import class_key
from hf_calib.io.tables import is_table
from hf_calib.metrics.duplicates import Fingerprint, exact_fingerprint, near_duplicates, near_duplicates_after
from hf_calib.metrics.logistic import FOLDS, dense_features, held_out_scores, text_features
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.suspects import WEAK_AGREEMENT, Pictures, Suspect, suspects_in, suspects_in_words
from hf_calib.tasks.label_sets import lists_labels
from hf_calib.tasks.overlap import fingerprint_of
from hf_calib.types import Cell, Json

_MOST_ROWS, _MOST_CLASSES, _SIDE, _IMAGES_AT_ONCE = 100_000, 1000, 16, 32
FILE_NAME = "image_file"  # The column that names each image of a folder.
_LABEL_NAMES = (*LABEL_NAMES, "target", "y")
_GROUP_NAME = re.compile(r"_id$|^(customer|user|account|author|speaker|patient|document|doc|thread|group)$")
_SPLIT_ORDER = ("train", "val", "dev", "test")
# In a column whose values are nearly all different, such as a text or an id, a repeat across splits means something.
_DISTINCT_SHARE = 0.9
# A column is suspect if it alone removes this share of the errors that guessing makes.
SUSPECT_SKILL = 0.9
_MOST_FOR_SKILL, _LEAST_FOR_SKILL = 50_000, 20

Columns = dict[str, list[Cell]]


@dataclass(frozen=True)
class WrongLabels:
    """Where they could not be looked for, `suspects` is None and `finding` says why."""

    finding: str
    suspects: list[Suspect] | None = None
    pictures: Pictures | None = None


def wrong_labels(
    columns: dict[str, list[Cell]], label: str | None, where: str, folder: Path, flags: Namespace
) -> WrongLabels:
    """`folder` is what the paths of images are relative to."""
    matches = candidates(columns, names_for(flags.input_column, (*TEXT_NAMES, *IMAGE_NAMES, "image.path")))
    if flags.input_column and not matches:
        raise InputError(f"There is no column {flags.input_column!r}. Found: {', '.join(columns)}.")
    if label is None or len(matches) != 1:
        return _not_checked("that takes one column of texts or images, and one of labels. See --text_column")
    column, cells = resolve_column(where, "text", matches), columns[matches[0]]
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
    scores = held_out_scores(features, labels, len(keys))
    shown = columns.get(FILE_NAME, cells)
    predictions = Predictions.from_logits(
        scores / fit_temperature(scores, labels, quiet=True),
        labels,
        class_names={number: spelled[key] for number, key in enumerate(keys)},
        texts={"input": [_as_shown(shown[row]) for row in rows]},
    )
    return _judged(predictions, rows, f"Each row of {where}", basis, pictures)


def _features(cells: list[Cell], rows: list[int], pictures: Pictures | None, describe: Any) -> Any:
    if pictures is None:
        return text_features([str(cells[row]) for row in rows])
    return _image_features(pictures, rows, describe)


def _as_shown(cell: Cell) -> str:
    return "" if isinstance(cell, bytes) else str(cell)


def _spellings(labels: list[Cell]) -> dict[str, str]:
    """Each class as it is first spelled."""
    return {class_key(label): str(label).strip() for label in reversed(labels)}


def _why_not(names: list[str], labels: np.ndarray) -> str:
    if lists_labels(names):
        return "the rows have several labels each"
    if len(labels) > _MOST_ROWS or len(names) > _MOST_CLASSES:
        return f"the limits are {_MOST_ROWS:,} rows and {_MOST_CLASSES:,} classes"
    if (np.bincount(labels) >= FOLDS).sum() < 2 or len(labels) < FOLDS * len(names):
        return f"that takes two classes or more, with {FOLDS} rows each"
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


def _is_filled(cell: Cell) -> bool:
    return isinstance(cell, bytes) or (cell is not None and bool(str(cell).strip()))


def _opener(cells: Sequence[Cell], folder: Path) -> Pictures:

    return lambda rows: [open_image(stored_cell(cells[row], folder), f"of row {row + 1}") for row in rows]


def _pixels(images: list[Cell]) -> np.ndarray:
    return np.stack([np.asarray(image.resize((_SIDE, _SIDE)), np.float32).ravel() for image in images])


def _image_features(pictures: Pictures, rows: list[int], describe: Callable[[list[Cell]], np.ndarray]) -> np.ndarray:
    starts = tqdm(range(0, len(rows), _IMAGES_AT_ONCE), "Reading the images", disable=None, leave=False)
    values = np.concatenate([describe(pictures(rows[start : start + _IMAGES_AT_ONCE])) for start in starts])
    return dense_features(values)


def _backbone(name: str) -> Any:
    import torch
    from transformers import AutoModelForImageClassification

    from hf_calib.modeling.features import Features
    from hf_calib.modeling.loading import load_image_processor, loading

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with loading(name):
        model = AutoModelForImageClassification.from_pretrained(name, dtype="float32", use_kernels=False).to(device)
        processor = load_image_processor(name)

    def describe(images: list[Cell]) -> np.ndarray:
        inputs = {"pixel_values": processor(images, return_tensors="pt")["pixel_values"].to(device)}
        features = Features(model, inputs)
        if features.layer is None:
            raise InputError(f"{name} has no single linear head to take features from. Choose another model.")
        return features.of(inputs).numpy()

    return describe


@dataclass(frozen=True)
class Leakage:
    overlaps: list[Json]
    label_column: str | None
    column_skill: dict[str, float | None]
    suspect_columns: list[str]
    shared_groups: list[Json]
    near_duplicates: list[Json]

    def findings(self) -> list[str]:
        label = self.label_column
        lines = [
            f"{each['rows']:,} of the {each['of']:,} rows of {each['split']} also occur in {each['also_in']}, or "
            f"nearly so, going by {', '.join(each['columns'])}. The first: row {each['first_row']:,}."
            for each in self.overlaps
            if each["rows"]
        ] or [
            "No row occurs in two splits." if self.overlaps else "There is only one split, so overlap was not checked."
        ]
        lines += [
            f"The {each['of']:,} rows of {each['split']} hold {each['distinct']:,} distinct inputs. "
            "Near-duplicates count once in a promise, and stay on one side when rows are held out."
            for each in self.near_duplicates
            if each["distinct"] < each["of"]
        ]
        lines += [
            f"{each['rows']:,} of the {each['of']:,} rows of {each['split']} have a {each['column']} that is also in "
            f"{each['also_in']}. To keep such rows in one split, train with --group_column {each['column']}."
            for each in self.shared_groups
        ]
        lines += [
            f"The column {name!r} alone predicts {label!r} suspiciously well. Will it exist at prediction time?"
            for name in self.suspect_columns
        ]
        if label is None:
            lines.append(
                "No label column was found, so none was checked for giving it away. Name it with --label_column."
            )
        elif not self.suspect_columns and any(skill is not None for skill in self.column_skill.values()):
            lines.append(f"No column alone gives {label!r} away.")
        return lines


def find_leakage(
    splits: dict[str, Columns], label_column: str | None, group_column: str | None, input_column: str | None
) -> Leakage:
    where, first = next(iter(splits.items()))
    label = _label_column(first, label_column, where)
    inputs = candidates(first, names_for(input_column, (*TEXT_NAMES, *IMAGE_NAMES, "audio")))
    overlaps = [row for pair in combinations(splits, 2) for row in _overlaps(*pair, splits, label, inputs or [*first])]
    skills = {
        name: column_skill(values, first[label])
        for name, values in first.items()
        if label and name not in (label, FILE_NAME) and not isinstance(values[0], bytes)
    }
    suspects = [name for name, skill in skills.items() if skill is not None and skill >= SUSPECT_SKILL]
    groups = _group_columns(first, label, group_column, where)
    shared = [row for pair in combinations(splits, 2) for name in groups for row in _shared_groups(*pair, splits, name)]
    within = [
        _distinct_inputs(name, columns, inputs)
        for name, columns in splits.items()
        if len(inputs) == 1 and inputs[0] in columns
    ]
    return Leakage(overlaps, label, skills, suspects, shared, within)


def _distinct_inputs(split: str, columns: Columns, inputs: list[str]) -> Json:
    firsts = near_duplicates(_fingerprints(columns, inputs, inputs))
    return {"split": split, "distinct": len(np.unique(firsts)), "of": len(firsts)}


def _group_columns(columns: Columns, label: str | None, asked: str | None, where: str) -> list[str]:
    """The one that is asked for, or else those named like a person or a document whose values repeat."""
    if asked and plain_name(asked) not in columns:
        raise InputError(f"{where} has no column {asked!r}. Found: {', '.join(columns)}.")
    if asked:
        return [plain_name(asked)]
    named = [name for name in columns if name != label and _GROUP_NAME.search(name)]
    return [name for name in named if 1 < len({*map(str, columns[name])}) < len(columns[name])]


def _shared_groups(earlier: str, later: str, splits: dict[str, Columns], name: str) -> list[Json]:
    known, cells = {*map(class_key, splits[earlier].get(name, ()))} - {""}, splits[later].get(name, ())
    rows = sum(class_key(cell) in known for cell in cells)
    return [{"split": later, "also_in": earlier, "column": name, "rows": rows, "of": len(cells)}] if rows else []


def with_one_input(columns: Columns, names: Sequence[str], where: str) -> Columns:
    """With the text of the named columns joined in the first, as a model reads it."""
    if missing := [name for name in names if plain_name(name) not in columns]:
        raise InputError(f"{where} has no column {missing[0]!r}. Found: {', '.join(columns)}.")
    first, *more = map(plain_name, names)
    texts = [joined(cells) for cells in zip(*(columns[name] for name in (first, *more)), strict=True)]
    return {name: cells for name, cells in columns.items() if name not in more} | {first: texts}


def split_paths(flags: Namespace) -> dict[str, Path]:
    named = {"train": flags.train_file, "validation": flags.validation_file, "test": flags.test_file}
    given = {str(path): path for path in flags.splits} | {name: path for name, path in named.items() if path}
    if len(given) == 1 and (folder := next(iter(given.values()))).is_dir():
        found = [
            path
            for word in _SPLIT_ORDER
            for path in sorted(folder.iterdir())
            if path.name.lower().startswith(word) and is_table(path)
        ]
        of_splits = [path for word in _SPLIT_ORDER for path in sorted(folder.glob(f"{word}*/")) if any(path.glob("*/"))]
        given = {path.name: path for path in found or of_splits or [folder]}
    return given


def read_columns(given: dict[str, Path], flags: Namespace) -> dict[str, Columns]:
    if flags.dataset_name:
        tables = files.load_hub_dataset(flags.dataset_name, flags.dataset_config_name)
    else:
        tables = {name: _read_file(path, flags) for name, path in given.items()}
    if not tables:
        raise InputError(
            "There is nothing to audit. "
            "Give the splits' files with the training one first, a folder of tables, or --dataset_name."
        )
    for name, table in tables.items():
        if not len(table):
            raise InputError(f"{name} is empty: it has no rows.")
    return {name: _columns(table) for name, table in tables.items()}


def _read_file(path: Path, flags: Namespace) -> datasets.Dataset:
    form = FileFormat.from_flags(flags)
    if path.is_dir():
        from hf_calib.io.inputs import media_files

        names = [name for name in media_files(path, image_suffixes()) if len(name.parts) > 1]
        if not names:
            raise InputError(f"There is nothing to audit in {path}: no table named train, and no folders of images.")
        cells = [{"bytes": (path / name).read_bytes()} for name in names]
        return datasets.Dataset.from_dict(
            {"image": cells, "label": [name.parts[0] for name in names], FILE_NAME: [*map(str, names)]}
        )
    if is_table(path) or path.is_file():
        return files.read_whole_table(path, [flags.label_column] if flags.label_column else _LABEL_NAMES, form)
    return files.read_aligned(
        path, {side: [side] for side in (flags.source_lang, flags.target_lang)}, form
    ).remove_columns(files.LINE)


def _columns(table: datasets.Dataset) -> Columns:
    arrow = table.with_format("arrow")[:].flatten()
    # A stored image is its bytes; its file name is no input.
    is_file_name = (
        {
            name
            for name in arrow.column_names
            if name.endswith(".path") and arrow[name.removesuffix("path") + "bytes"].null_count == 0
        }
        if any(name.endswith(".bytes") for name in arrow.column_names)
        else set()
    )
    kept = [
        name
        for name in arrow.column_names
        if name not in is_file_name and not is_index_column(plain_name(name)) and arrow[name].null_count < len(arrow)
    ]
    return {plain_name(name).removesuffix(".bytes"): arrow[name].to_pylist() for name in kept}


def _label_column(columns: Columns, asked: str | None, where: str) -> str | None:
    if asked and plain_name(asked) not in columns:
        raise InputError(f"There is no column {asked!r}. Found: {', '.join(columns)}.")
    matches = candidates(columns, names_for(asked, _LABEL_NAMES))
    return resolve_column(where, "label", matches, columns.get) if matches else None


def _overlaps(
    earlier: str, later: str, splits: dict[str, Columns], label: str | None, may_be_near: list[str]
) -> list[Json]:
    first, second = splits[earlier], splits[later]
    shared = [name for name in first if name in second and name not in (label, FILE_NAME)]
    inputs = [name for name in shared if name != "id" and not name.endswith("_id")] or shared
    if not inputs:
        raise InputError(
            f"{earlier} and {later} share no input column. Found: {', '.join(first)}; and {', '.join(second)}."
        )
    telling = [
        name
        for name in shared
        if [name] != inputs and _is_text(first[name]) and len(set(first[name])) >= _DISTINCT_SHARE * len(first[name])
    ]
    rows: list[Json] = []
    for names in (inputs, *([name] for name in telling)):
        prints = [_fingerprints(split, names, may_be_near) for split in (first, second)]
        repeated = np.flatnonzero(near_duplicates_after(*prints) < 0).tolist()
        if not rows or len(repeated) > rows[0]["rows"]:
            found = {"rows": len(repeated), "of": len(prints[1]), "first_row": repeated[0] + 1 if repeated else None}
            rows.append({"split": later, "also_in": earlier, "columns": names, **found})
    return rows


def _fingerprints(columns: Columns, names: list[str], may_be_near: list[str]) -> list[Fingerprint]:
    """An input that is a text, an image or a recording may be nearly the same. Anything else must be equal."""
    name, *others = names
    role = "image" if name in IMAGE_NAMES else "audio" if name == "audio" else "text"
    if others or name not in may_be_near or not _is_text(columns[name]):
        return [*map(exact_fingerprint, *(columns[name] for name in names))]
    stored = (cell if role == "text" else stored_cell(cell, Path()) for cell in columns[name])
    found = (fingerprint_of(cell, role) for cell in stored)
    return [each if len(each) else exact_fingerprint(cell) for each, cell in zip(found, columns[name], strict=True)]


def _is_text(values: list[Cell]) -> bool:
    """Measurements repeat by chance, and row numbers start afresh in each file."""
    return isinstance(values[0], bytes) or (
        all(isinstance(each, str | None) for each in values) and any(letter.isalpha() for letter in values[0] or "")
    )


def column_skill(values: Sequence[Cell], labels: Sequence[Cell]) -> float | None:
    """How well one column predicts the label on held-out rows: balanced accuracy, scaled from 0 (chance) to 1.

    The best of three simple rules: look the value up, take the nearest number, or find the label's name in the text.
    None if there is too little to tell.
    """
    picked = np.random.default_rng(0).permutation(len(labels))[:_MOST_FOR_SKILL]
    texts = ["" if values[place] is None else str(values[place]).strip().casefold() for place in picked]
    names, classes, sizes = np.unique(
        [str(labels[place]).strip().casefold() for place in picked], return_inverse=True, return_counts=True
    )
    if len(picked) < _LEAST_FOR_SKILL or (sizes > 1).sum() < 2:
        return None
    codes: dict[str, int] = {}
    guesses = [_cross_validated(np.array([codes.setdefault(text, len(codes)) for text in texts]), classes, exact=True)]
    if (numbers := _as_numbers(texts)) is not None:
        guesses.append(_cross_validated(numbers, classes, exact=False))
    else:
        pattern = re.compile(
            r"(?<!\w)(" + "|".join(map(re.escape, sorted(map(str, names), key=len, reverse=True))) + r")(?!\w)"
        )
        guesses.append(
            np.array([np.searchsorted(names, found[1]) if (found := pattern.search(text)) else -1 for text in texts])
        )
    recall = max((np.bincount(classes, guess == classes) / sizes)[sizes > 1].mean() for guess in guesses)
    chance = 1 / (sizes > 1).sum()
    return max(0.0, float((recall - chance) / (1 - chance)))


def _as_numbers(texts: list[str]) -> np.ndarray | None:
    """Blanks get a value of their own, since a field that is filled in only for one class gives it away too."""
    try:
        return np.nan_to_num(
            [float(text.replace(",", ".")) if text else np.nan for text in texts],
            nan=-1e300,
            posinf=1e300,
            neginf=-1e300,
        )
    except ValueError:
        dates = [re.sub(r"\D", "", text).ljust(14, "0")[:14] for text in texts]
        is_dated = all(not text or re.match(r"\d{4}-\d\d-\d\d", text) for text in texts)
        return np.array(dates, dtype=float) if is_dated else None


def _cross_validated(values: np.ndarray, classes: np.ndarray, exact: bool) -> np.ndarray:
    """For each row, the commonest class among the other folds' rows of the same value, or else of the nearest."""
    guesses, folds, width = np.empty_like(classes), np.arange(len(classes)) % FOLDS, classes.max() + 1
    for fold in range(FOLDS):
        known, level = np.unique(values[folds != fold], return_inverse=True)
        pairs, votes = np.unique(level * width + classes[folds != fold], return_counts=True)
        by_level = np.lexsort((votes, pairs // width))
        winner = (pairs % width)[by_level][np.append(np.diff((pairs // width)[by_level]) > 0, True)]
        asked = values[folds == fold]
        nearest = np.searchsorted(known[:-1] / 2 + known[1:] / 2, asked)
        guesses[folds == fold] = np.where(exact & (known[nearest] != asked), -1, winner[nearest])
    return guesses
