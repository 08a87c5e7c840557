"""A run's per-example predictions, as Parquet. `docs/formats.md` describes the columns."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.metrics.scores import Scores

FORMAT_VERSION = 1
METADATA_KEY = b"hf_calib"
_TOKEN_COLUMNS = ("label", "predicted", "confidence", "nll", "brier", "entropy")


def write_token_predictions(
    path: Path, scores: Sequence[Scores], texts: Mapping[str, Sequence[str]], about: Mapping[str, Any]
) -> None:
    """A row for each example: its `texts`, and for each score a list with a value for each target."""
    offsets = pa.array(np.cumsum([0, *(len(row.label) for row in scores)]))
    joined = Scores.concatenate(list(scores))
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    for name in _TOKEN_COLUMNS:
        columns[f"token_{name}"] = pa.LargeListArray.from_arrays(offsets, getattr(joined, name).numpy())
    metadata = {"format_version": FORMAT_VERSION, "kind": "tokens", **about}
    pq.write_table(pa.table(columns, metadata={METADATA_KEY: json.dumps(metadata)}), path)
