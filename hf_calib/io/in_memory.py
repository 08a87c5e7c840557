"""Rows that a program hands over, as a table like any other."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.delimited import Row
from hf_calib.io.tables import ABSENT, TableFile
from hf_calib.io.unlabelled import Inputs, input_column


def inputs_in_memory(rows: Any, names: Sequence[str], role: str) -> Inputs:
    """From texts, images, conversations, dicts, a DataFrame or a Dataset. One of them alone is one row."""
    records = [
        dict(row) if _is_record(row) else {names[0]: str(row) if isinstance(row, Path) else row}
        for row in _listed(rows)
    ]
    header = list(dict.fromkeys(str(name) for record in records for name in record)) or [names[0]]
    if len(header) > 1 and not candidates(header, names):
        raise InputError(f"The rows need the key {names[0]!r}. Found: {', '.join(header[:20])}.")
    numbered = [Row(number, [record.get(name, ABSENT) for name in header]) for number, record in enumerate(records, 1)]
    table = TableFile(
        Path("The rows"), pa.schema([(name, pa.string()) for name in header]), lambda: iter(numbered), "row"
    )
    return Inputs(
        table,
        len(records),
        header[0] if len(header) == 1 else input_column(table.path, header, names, False, role),
        Path(),
    )


def _listed(rows: Any) -> list[Any]:
    if hasattr(rows, "notna"):  # A DataFrame or a Series, whose blank cells are NaN.
        rows = rows.astype(object).where(rows.notna(), None)
        rows = rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
    is_one = isinstance(rows, str | bytes | Path | Mapping) or not hasattr(rows, "__iter__")
    listed = [rows] if is_one else list(rows)
    is_conversation = listed and all(isinstance(row, Mapping) and {"role", "content"} <= row.keys() for row in listed)
    return [listed] if is_conversation else listed


def _is_record(row: Any) -> bool:
    """Not an image or a recording as `datasets` keeps one."""
    return isinstance(row, Mapping) and not ("array" in row or row.keys() == {"bytes", "path"})
