"""The fingerprints of a task's inputs: in its tables, and of the rows that a run was trained on."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.calibration.evidence import Repeats
from hf_calib.errors import InputError
from hf_calib.io.columns import joined
from hf_calib.io.folder import FINGERPRINTS_NAME, PREFIX
from hf_calib.io.images import open_image
from hf_calib.io.parquet import read_parquet
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.metrics.duplicates import (
    GRID,
    UNKNOWN,
    Fingerprint,
    exact_fingerprint,
    first_equals,
    image_fingerprint,
    linked,
    near_duplicates,
    row_key,
    text_fingerprint,
)
from hf_calib.metrics.predictions import DIRECTION
from hf_calib.tasks.options import Conventions
from hf_calib.tasks.runner import Data
from hf_calib.types import Cell, Examples

logger = logging.getLogger(__name__)

_FEWEST_WORDS = 5
_MOST_COPIES, _FREQUENT_SHARE = 10, 0.02


def fingerprint_of(cell: Cell, role: str) -> Fingerprint:
    """Of a text, or of a stored image or recording. One that cannot be opened is named later, if it is used."""
    try:
        if role == "image":
            return image_fingerprint(open_image(cell, "", depth=None, least_side=4 * GRID))
        if role == "audio":
            from hf_calib.tasks.recordings import recording_fingerprint

            return recording_fingerprint(cell)
    except InputError:
        return UNKNOWN
    return text_fingerprint(str(cell))


class InputColumn:
    """The inputs of a task's tables. Each is fingerprinted once, however its table is split."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._known: dict[bytes, Fingerprint] = {}

    def alike(self, table: Examples, conventions: Conventions) -> np.ndarray:
        """For each row, the first that it must stay with when rows are held out.

        A frequent input goes to both sides. The model has to learn it, and a promise to know if it is still wrong.
        """
        if not conventions.keeps_near_duplicates_together:
            return first_equals(row_key(_content(cell), *more) for cell, *more in self._cells(table))
        firsts = near_duplicates(self.fingerprints(table))
        if OTHER_COLUMN + DIRECTION in table.column_names:  # A pair's reverse would give it away.
            equals = first_equals([*table["source"][:], *table["target"][:]]) % len(table)
            rows = np.arange(len(table))
            firsts = linked(len(table), np.array([np.tile(rows, 3), np.concatenate([firsts, equals])]))
        is_frequent = np.bincount(firsts)[firsts] > max(_MOST_COPIES, _FREQUENT_SHARE * len(firsts))
        return np.where(is_frequent, np.arange(len(firsts)), firsts)

    def fingerprints(self, table: Examples) -> list[Fingerprint]:
        found = []
        for cell, *more in self._cells(table):
            key = (
                row_key(cell["bytes"] or str(cell["path"]).encode()) if isinstance(cell, dict) else row_key(cell, *more)
            )
            if key not in self._known:
                self._known[key] = self._fingerprint(cell if isinstance(cell, dict) else joined([cell, *more]))
            found.append(self._known[key])
        return found

    def _fingerprint(self, cell: Cell) -> Fingerprint:
        if not self._data.is_running_text:
            return fingerprint_of(cell, self._data.input_column if isinstance(cell, dict) else "text")
        # Running text supports no promise, so its copies are only counted. A heading may well recur.
        return exact_fingerprint(cell) if len(cell.split()) >= _FEWEST_WORDS else UNKNOWN

    def _cells(self, table: Examples) -> Iterator[tuple[Cell, ...]]:
        columns = [name for name in (self._data.input_column, "pair") if name in table.column_names]
        for batch in table.select_columns(columns).with_format("arrow").iter(1000):
            yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)

    def repeats(self, tables: Mapping[str, Examples], training: Sequence[Fingerprint] | None) -> dict[str, Repeats]:
        """For each measured split. It warns of the rows that are trained on, in data of the user's own."""
        found = {}
        for name in (name for name in tables if name != "train"):
            found[name] = Repeats.among(self.fingerprints(tables[name]), training)
            if len(repeated := np.flatnonzero(found[name].is_trained_on)) and not self._data.sample_name:
                effect = "Such rows flatter the figures." if name == "test" else "They support no promise."
                logger.warning(
                    f"Leakage: {len(repeated):,} of the {len(tables[name]):,} {name} rows have {self._data.input_name} "
                    f"that also occurs in training, or nearly so, the first of them row {repeated[0] + 1:,}. {effect}"
                )
        return found


def _content(cell: Cell) -> Cell:
    if not isinstance(cell, dict):
        return cell
    return cell["bytes"] or (Path(cell["path"]).read_bytes() if Path(cell["path"]).is_file() else cell["path"])


def training_fingerprints(folder: str | Path | None) -> list[Fingerprint] | None:
    """Of the rows that the run in `folder`, or the run of that checkpoint, was trained on. None if it keeps none."""
    if not folder:
        return None
    run = Path(folder).parent if Path(folder).name.startswith(PREFIX) else Path(folder)
    if not (run / FINGERPRINTS_NAME).is_file():
        return None
    column = read_parquet(run / FINGERPRINTS_NAME)["fingerprint"].combine_chunks()
    return np.split(column.flatten().to_numpy(), column.offsets.to_numpy()[1:-1])


def write_training_fingerprints(folder: Path, fingerprints: Sequence[Fingerprint]) -> None:
    """Into a folder that is being staged."""
    offsets = np.cumsum([0, *map(len, fingerprints)])
    column = pa.LargeListArray.from_arrays(offsets, np.concatenate(fingerprints))
    pq.write_table(pa.table({"fingerprint": column}), folder / FINGERPRINTS_NAME)
