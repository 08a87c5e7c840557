"""A prior for each class, from a run's confusions or from a table."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hf_calib.data import files
from hf_calib.data.delimited import is_index_column, plain_name
from hf_calib.data.labels import class_key
from hf_calib.data.prediction_files import read_predictions, run_file
from hf_calib.errors import InputError
from hf_calib.losses import priors
from hf_calib.metrics.decisions import confusion_matrix
from hf_calib.training.teacher import class_order
from hf_calib.workflow.classes import ClassifierOptions


def prior_from_files(options: ClassifierOptions, args: Any, names: list[str]) -> Tensor | None:
    given = {
        kind: Path(path)
        for kind in ("confusion", "hierarchy", "similarity")
        if (path := getattr(options, f"{kind}_prior"))
    }
    if not given:
        return None
    if len(given) > 1 or args.smoothing_prior != "uniform" or not args.label_smoothing_factor:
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
    table = files.read_whole_table(path, ["class", "label"])
    column = files.require_columns(path, table.column_names, [{"class": ["class", "label"]}])["class"]
    order = class_order(names, dict(enumerate(map(str, table[column]))), f"file {path}")
    others = [name for name in table.column_names if name != column and not is_index_column(plain_name(name))]
    if not others:
        raise InputError(
            f"{path} has no column beside {column!r}. "
            f"Add each class's {'ancestors' if kind == 'hierarchy' else 'embedding'}."
        )
    rows = [["" if table[row][name] is None else class_key(str(table[row][name])) for name in others] for row in order]
    if kind == "hierarchy":
        return priors.hierarchy_prior([[cell for cell in row if cell] for row in rows])
    try:
        return priors.similarity_prior([[float(cell.replace(",", ".")) for cell in row] for row in rows])
    except ValueError as error:
        raise InputError(f"{path}: every column beside {column!r} must hold finite numbers ({error}).") from None
