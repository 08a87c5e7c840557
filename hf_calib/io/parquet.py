"""Parquet files: with their own types to be written back, or with plain ones to be learned from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_calib.errors import InputError
from hf_calib.io.limits import LONG_CELL, MOST_IN_A_CELL, check_unpacked_size


@contextmanager
def opened_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(path, sum(group.total_byte_size for group in groups))
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def check_texts(rows: pa.Table | pa.RecordBatch, path: Path, rows_above: int = 0) -> None:
    for column in rows.columns:
        if column.type in (pa.string(), pa.large_string(), pa.string_view()):
            is_long = pc.greater(pc.utf8_length(column.cast(pa.large_string())), MOST_IN_A_CELL)
            if (row := pc.index(is_long, True).as_py()) >= 0:
                raise InputError(f"{path}, row {rows_above + row + 1}: {LONG_CELL}")


def read_parquet(path: Path) -> pa.Table:
    with opened_parquet(path) as file:
        return file.read()


def read_plain_parquet(path: Path) -> pa.Table:
    """In types that `datasets` holds. A NaN is a blank cell, as it is to pandas."""
    check_texts(table := read_parquet(path), path)
    return pa.table([*map(_plain, table.columns)], table.column_names, metadata=table.schema.metadata)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    kind = column.type
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(column), pa.scalar(None, kind), column)
    if pa.types.is_map(kind):
        cells = [cell and json.dumps(dict(cell), ensure_ascii=False, default=str) for cell in column.to_pylist()]
        return pa.array([cell or None for cell in cells], pa.large_string())
    if isinstance(kind, pa.JsonType | pa.UuidType) or pa.types.is_decimal(kind):
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())
    return column if _without_views(kind) == kind else column.cast(_without_views(kind))


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([part.with_type(_without_views(part.type)) for part in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        as_list = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return as_list(kind.value_field.with_type(_without_views(kind.value_type)))
    return pa.string() if pa.types.is_string_view(kind) else pa.binary() if pa.types.is_binary_view(kind) else kind
