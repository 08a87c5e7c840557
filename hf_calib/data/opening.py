"""Open a user's file, or say why not."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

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


class _TextLoader(yaml.BaseLoader):
    """Values stay text, like flags: YAML would read `no` as false and `1e-4` as a word."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        # PyYAML would keep the last, and an arm that was copied but not renamed would vanish.
        if twice := [key for place, (key, _) in enumerate(node.value) if key.value in names[:place]]:
            raise yaml.YAMLError(f"{twice[0].value!r} is given again on line {twice[0].start_mark.line + 1}.")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
