"""Open a user's file, or say why not."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hf_calib.errors import InputError


def require_file(path: Path) -> None:
    if path.is_file():
        return
    folder = path if path.is_dir() else path.parent
    names = sorted(each.name for each in folder.iterdir() if each.is_file()) if folder.is_dir() else None
    there = f"{folder} does not exist" if names is None else f"Found in {folder}: {', '.join(names[:20]) or 'no files'}"
    raise InputError(f"No such file: {path}. {there}.")


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it again as UTF-8.")
    # A lone carriage return inside a line is text: taking it for a line's end would shift aligned files.
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def read_parquet(path: Path) -> pa.Table:
    try:
        return pq.read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
