"""The predictions that a run stores, as Parquet. `docs/formats.md` describes the columns."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions, Sentences, Where, checked_labels, checked_logits, checked_probs
from hf_calib.types import Json

FORMAT_VERSION = 5
METADATA_KEY = b"hf_calib"
OTHER_COLUMN = "column."  # Before the name of each of the input's other columns.
_OUTPUT_COLUMNS = {"tokens": "output_tokens", "log_probs": "output_log_probs", "part_lengths": "output_part_lengths"}
_SCORES = ("confidence", "nll", "brier", "entropy")
_VIEWS = ("calibrated", "repaired", "unrepaired")


def write_run_predictions(path: Path, predictions: Predictions) -> None:
    """A row for each example. A token model's row has a list for each score; a classifier's has its logits."""
    texts = predictions.texts | {OTHER_COLUMN + name: values for name, values in predictions.columns.items()}
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    versions = {"": predictions} | {f"{name}_": view for name, view in predictions.views.items()}
    if predictions.example is None:
        columns |= {
            "label": predictions.labels,
            "predicted": predictions.predicted,
            "confidence": predictions.confidence,
        }
        columns |= {} if predictions.baseline is None else {"baseline_predicted": predictions.baseline}
        for prefix, version in versions.items():
            logits = version.log_probs().astype(np.float32)
            columns[f"{prefix}logits"] = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    elif predictions.probs is not None:
        columns |= _with_whole_logits(predictions, versions)
    else:
        lists = {
            "label": predictions.labels,
            "predicted": predictions.predicted,
            "count_in_training": predictions.count_in_training,
        }
        lists |= {prefix + name: getattr(version, name) for prefix, version in versions.items() for name in _SCORES}
        offsets = np.searchsorted(predictions.example, np.arange(predictions.num_examples + 1))
        columns |= {
            f"token_{name}": pa.LargeListArray.from_arrays(offsets, values)
            for name, values in lists.items()
            if values is not None
        }
    if predictions.sentences is not None:
        of_outputs = {_OUTPUT_COLUMNS.get(name, name): values for name, values in vars(predictions.sentences).items()}
        columns |= {name: values for name, values in of_outputs.items() if values is not None}
    metadata = (
        {"kind": "tokens" if predictions.is_grouped else "classes"}
        | predictions.about
        | {"class_names": predictions.class_names}
        | {"format_version": FORMAT_VERSION}
    )
    pq.write_table(pa.table(columns, metadata={METADATA_KEY: json.dumps(metadata)}), path)


def _with_whole_logits(predictions: Predictions, versions: dict[str, Predictions]) -> dict[str, pa.Array]:
    """For several labels a row, and for the tags of words: lists with an entry for each label or word."""
    lists: Json = {"label": predictions.labels, "baseline": predictions.baseline}
    for prefix, version in versions.items():
        logits = version.log_probs().astype(np.float32)
        lists[f"{prefix}logits"] = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    offsets = np.searchsorted(predictions.units, np.arange(predictions.num_examples + 1))
    return {
        f"target_{name}": pa.LargeListArray.from_arrays(offsets, values)
        for name, values in lists.items()
        if values is not None
    }


def from_run_table(table: pa.Table, path: Path) -> Predictions:
    """Later versions only added columns and kinds, so earlier ones are read by their absence."""
    about = json.loads(table.schema.metadata[METADATA_KEY])
    if about["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {about['format_version']}, which is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade hf_calib."
        )
    texts = {each.name: table[each.name].to_pylist() for each in table.schema if pa.types.is_string(each.type)}
    others = [name for name in texts if name.startswith(OTHER_COLUMN)]
    details: Json = {
        "class_names": {int(label): name for label, name in about.pop("class_names").items()},
        "columns": {name.removeprefix(OTHER_COLUMN): texts.pop(name) for name in others},
        "texts": texts,
        "about": about,
    }

    def flat(name: str) -> np.ndarray:
        return table[name].combine_chunks().flatten().to_numpy()

    def of_classes(prefix: str) -> Predictions:
        where = _rows_of(path, np.arange(len(table)))
        logits = checked_logits(flat(f"{prefix}logits").reshape(len(table), -1), where)
        return Predictions.from_logits(
            logits, checked_labels(table["label"].to_numpy(), logits.shape[1], where), **details
        )

    def of_tokens(prefix: str) -> Predictions:
        example = np.repeat(np.arange(len(table)), table["token_label"].combine_chunks().value_lengths())
        scores: Json = {name: flat(f"token_{prefix}{name}").astype(np.float64) for name in _SCORES}
        scores["confidence"] = checked_probs(scores["confidence"], _rows_of(path, example))
        return Predictions(flat("token_label"), flat("token_predicted"), example=example, **scores, **details)

    def of_targets(prefix: str) -> Predictions:
        example = np.repeat(np.arange(len(table)), table["target_label"].combine_chunks().value_lengths())
        values = table[f"target_{prefix}logits"].combine_chunks().flatten().flatten().to_numpy()
        logits = checked_logits(values.reshape(len(example), -1), _rows_of(path, example))
        return Predictions.from_logits(logits, flat("target_label"), example=example, **details)

    names = table.column_names
    read = of_tokens if "token_label" in names else of_targets if "target_label" in names else of_classes
    baseline = flat("target_baseline") if "target_baseline" in names else None
    views = [name for name in _VIEWS if {f"{name}_logits", f"token_{name}_nll", f"target_{name}_logits"} & {*names}]
    return replace(
        read(""),
        views={name: read(f"{name}_") for name in views},
        count_in_training=flat("token_count_in_training") if "token_count_in_training" in names else None,
        baseline=table["baseline_predicted"].to_numpy() if "baseline_predicted" in names else baseline,
        sentences=_sentences(table) if "quality" in names else None,
    )


def _sentences(table: pa.Table) -> Sentences:
    tokens, log_probs, part_lengths, correct = (
        table[name].to_pylist() if name in table.column_names else None
        for name in (*_OUTPUT_COLUMNS.values(), "correct")
    )
    return Sentences(
        table["confidence"].to_numpy(),
        table["quality"].to_numpy(),
        tokens,
        log_probs and [*map(np.array, log_probs)],
        None if correct is None else np.array(correct),
        part_lengths=part_lengths,
    )


def _rows_of(path: Path, rows: np.ndarray) -> Where:
    return lambda place: f"{path}, row {rows[place] + 1}"
