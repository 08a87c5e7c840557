"""Open a user's file, or say why not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import yaml

from hf_calib.errors import InputError
from hf_calib.io.limits import MOST_IN_A_LINE, check_unpacked_size

_OFFICE_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".doc", ".docx", ".odt", ".pdf")
_UNDECODED = re.compile("[\udc80-\udcff]")


def require_file(path: Path) -> None:
    if path.is_file():
        return
    folder = path if path.is_dir() else path.parent
    names = sorted(each.name for each in folder.iterdir() if each.is_file()) if folder.is_dir() else None
    there = f"{folder} does not exist" if names is None else f"Found in {folder}: {', '.join(names[:20]) or 'no files'}"
    raise InputError(f"No such file: {path}. {there}.")


def suffix_of(path: Path) -> str:
    """In lower case, and of the file inside if it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@lru_cache(16)
def _check_gzip(path: Path, changed_at: int) -> None:
    """Its header does not say how much it holds. A file is opened several times, and counted once."""
    with gzip.open(path) as file:
        while file.read(1 << 20):
            check_unpacked_size(path, file.tell())


@contextmanager
def _opened(path: Path, mode: str, **settings: str) -> Iterator[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if opener is gzip.open:
            _check_gzip(path, path.stat().st_mtime_ns)
        with opener(path, mode, **settings) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_bytes(path: Path) -> bytes:
    require_file(path)
    with _opened(path, "rb") as file:
        return file.read()


def text_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """One at a time, each ending in a plain line feed unless it is the last."""
    if suffix_of(path) in _OFFICE_SUFFIXES:
        raise InputError(f"{path} is of a kind that is not read. Save it as .xlsx, .csv or .txt.")
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    name = "UTF-8" if codec == "utf-8-sig" else encoding
    remedy = "Save it again as UTF-8, or name its encoding with --encoding, such as latin-1 or utf-16."
    try:
        with _opened(path, "rt", encoding=codec, errors="surrogateescape", newline="\n") as file:
            for number, line in enumerate(iter(partial(file.readline, MOST_IN_A_LINE + 1), ""), 1):
                if len(line) > MOST_IN_A_LINE:
                    raise InputError(
                        f"{path}, line {number} has more than {MOST_IN_A_LINE:,} characters, which is the limit. "
                        "Break it into several lines."
                    )
                if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                    what = "holds NUL bytes, so it is" if "\0" in line else "is"
                    raise InputError(f"{path} {what} not {name} text (line {number}). {remedy}")
                if number == 1 and not line.endswith("\n"):
                    yield from io.StringIO(line, newline=None)  # Its lines, if any, end in carriage returns alone.
                else:
                    # A lone carriage return inside a line is text: taking it for an end would shift aligned files.
                    yield line[:-2] + "\n" if line.endswith("\r\n") else line
    except UnicodeError:
        raise InputError(f"{path} is not {name} text. {remedy}") from None


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return "".join(text_lines(path, encoding))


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
