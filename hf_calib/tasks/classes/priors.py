"""A prior for each class, from a run's confusions or from a table."""

import math
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import require_columns
from hf_calib.io.delimited import is_index_column, plain_name
from hf_calib.io.formats import FileFormat
from hf_calib.io.labels import class_key, class_order
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.losses import priors
from hf_calib.metrics.decisions import confusion_matrix
from hf_calib.tasks.classes.options import ClassifierOptions


def prior_from_files(options: ClassifierOptions, args: Any, names: list[str]) -> Tensor | None:
    """The matrix to smooth toward, if a flag names confusions, a hierarchy or embeddings.

    Example:
        prior=prior_from_files(options, args, names),
    """
    given = {
        kind: Path(path)
        for kind in ("confusion", "hierarchy", "similarity")
        if (path := getattr(options, f"{kind}_prior"))
    }
    if not given:
        return None
    if (
        len(given) > 1
        or args.smoothing_prior != "uniform"
        or not (args.label_smoothing_factor or args.smoothing_start or args.smoothing_schedule == "auto")
    ):
        raise InputError("Give one prior, together with a --label_smoothing_factor above 0.")
    ((kind, path),) = given.items()
    if kind == "confusion":
        found = read_predictions(
            run_file(path, "validation") or path / "validation_predictions.parquet" if path.is_dir() else path
        )
        order = class_order(names, {label: found.name_of(label) for label in range(found.num_classes)}, f"file {path}")
        return priors.confusion_prior(
            confusion_matrix(found.labels, found.predicted, found.num_classes)[np.ix_(order, order)]
        )
    return _prior_from_table(kind, path, names, options.encoding)


def _prior_from_table(kind: str, path: Path, names: list[str], encoding: str) -> Tensor:
    table = files.read_whole_table(path, ["class", "label"], FileFormat(encoding))
    column = require_columns(path, table.column_names, [{"class": ["class", "label"]}])["class"]
    order = class_order(names, dict(enumerate(map(str, table[column]))), f"file {path}")
    others = [name for name in table.column_names if name != column and not is_index_column(plain_name(name))]
    if not others:
        raise InputError(
            f"{path} has no column beside {column!r}. "
            f"Add each class's {'ancestors' if kind == 'hierarchy' else 'embedding'}."
        )
    columns = {name: [class_key(cell) for cell in table.select(order)[name][:]] for name in others}
    if kind == "hierarchy":
        _check_broadest_first(path, columns)
        return priors.hierarchy_prior([[cell for cell in row if cell] for row in zip(*columns.values(), strict=True)])
    return priors.similarity_prior(
        [[_number(path, name, other, columns[other][row]) for other in others] for row, name in enumerate(names)]
    )


def _check_broadest_first(path: Path, columns: dict[str, list[str]]) -> None:
    for broad, narrow in pairwise(columns):
        pairs = [pair for pair in zip(columns[broad], columns[narrow], strict=True) if all(pair)]
        if len({group for group, _ in pairs}) > len({group for _, group in pairs}):
            raise InputError(
                f"{path}: {narrow!r} has fewer groups than {broad!r}, which comes before it. "
                "Keep only the ancestors' columns, broadest first, and give each group a name of its own."
            )


def _number(path: Path, class_name: str, column: str, cell: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    raise InputError(
        f"{path}: class {class_name!r} has {cell!r} under {column!r}. "
        "Keep only the embedding's columns, each with a finite number for every class."
    )
