"""The predictions that a run stores, as Parquet. `docs/formats.md` describes the columns."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.metrics.checks import Where, checked_labels, checked_logits, checked_probs
from hf_calib.metrics.predictions import Predictions

FORMAT_VERSION = 1
METADATA_KEY = b"hf_calib"
_SCORES = ("confidence", "nll", "brier", "entropy")


def write_run_predictions(path: Path, found: Predictions) -> None:
    """A row for each example. A token model's row has a list for each score; a classifier's has its logits."""
    columns = {name: pa.array(values, pa.string()) for name, values in found.texts.items()}
    if found.example is None:
        logits = found.log_probs().astype(np.float32)
        columns |= {"label": found.labels, "predicted": found.predicted, "confidence": found.confidence}
        columns["logits"] = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    else:
        lists = {"label": found.labels, "predicted": found.predicted, "count_in_training": found.count_in_training}
        lists |= {name: getattr(found, name) for name in _SCORES}
        lists |= {f"calibrated_{name}": getattr(found.calibrated, name, None) for name in _SCORES}
        offsets = np.searchsorted(found.example, np.arange(max(map(len, found.texts.values())) + 1))
        columns |= {
            f"token_{name}": pa.LargeListArray.from_arrays(offsets, each)
            for name, each in lists.items()
            if each is not None
        }
    metadata = {
        "format_version": FORMAT_VERSION,
        "kind": "tokens" if found.is_tokens else "classes",
        "class_names": found.class_names,
        **found.about,
    }
    pq.write_table(pa.table(columns, metadata={METADATA_KEY: json.dumps(metadata)}), path)


def from_run_table(table: pa.Table, path: Path) -> Predictions:
    about = json.loads(table.schema.metadata[METADATA_KEY])
    if about["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {about['format_version']}, which is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade hf_calib."
        )
    details = {
        "class_names": {int(label): name for label, name in about.pop("class_names").items()},
        "texts": {each.name: table[each.name].to_pylist() for each in table.schema if pa.types.is_string(each.type)},
        "about": about,
    }

    def flat(name: str) -> np.ndarray:
        return table[name].combine_chunks().flatten().to_numpy()

    if about["kind"] == "classes":
        where = _rows_of(path, np.arange(len(table)))
        logits = checked_logits(flat("logits").reshape(len(table), -1), where)
        return Predictions.from_logits(
            logits, checked_labels(table["label"].to_numpy(), logits.shape[1], where), **details
        )
    example = np.repeat(np.arange(len(table)), table["token_label"].combine_chunks().value_lengths())
    lists = {name.removeprefix("token_"): flat(name) for name in table.column_names if name.startswith("token_")}

    def scored(prefix: str, **more: object) -> Predictions:
        scores = {name: lists[prefix + name].astype(np.float64) for name in _SCORES}
        scores["confidence"] = checked_probs(scores["confidence"], _rows_of(path, example))
        return Predictions(lists["label"], lists["predicted"], example=example, **scores, **details, **more)  # type: ignore[arg-type]

    calibrated = scored("calibrated_") if "calibrated_nll" in lists else None
    return scored("", count_in_training=lists.get("count_in_training"), calibrated=calibrated)


def _rows_of(path: Path, rows: np.ndarray) -> Where:
    return lambda place: f"{path}, row {rows[place] + 1}"
