"""Files that are whole or absent, and never take the place of someone else's."""

import glob
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from hf_calib.errors import InputError, StorageError
from hf_calib.types import Json

logger = logging.getLogger(__name__)

# In every page that any release wrote.
_PAGE_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


def flush(path: Path) -> None:
    """A folder's files also become as readable as it is, by the umask: safetensors writes for its owner alone."""
    for file_path in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        if path.is_dir():
            with suppress(PermissionError):  # Some network disks have no modes.
                file_path.chmod(path.stat().st_mode & 0o666)
        with file_path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` in one step if all goes well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        yield partial
        flush(partial)
        partial.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise StorageError(f"Could not write {path}: {reason}. Make room, or choose another place.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(path: Path) -> None:
    """What a process that was killed had written of this file."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        writer = partial.name.removeprefix(f".{path.name}.").removesuffix(".partial")
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_text(content: object) -> str:
    return json.dumps(content, indent=2) + "\n"


def is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _PAGE_MARK in file.read(1000)


def set_aside(path: Path) -> None:
    """Rename something that is in the way and is not ours to delete."""
    names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
    free = next(name for name in names if not name.exists())
    path.rename(free)
    logger.warning(f"{path} was in the way, and hf_calib did not write all of it. It is now {free.name}.")


def read_json(path: Path) -> Json:
    """One of a run's own files; empty where it has none of that name."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy, or run the recipe again.") from None
