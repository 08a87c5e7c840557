"""Images and recordings, as files in a folder or as cells of a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.opening import suffix_of
from hf_calib.io.unlabelled import Inputs, one_column

Stored = dict[str, Any]  # `bytes`, `path` or both, as `datasets` keeps an image or a recording.


def stored_cell(cell: Any, folder: Path) -> Stored:
    """From a table's cell, which holds a file or names one in `folder`."""
    stored = cell
    if not isinstance(cell, dict):
        stored = {"bytes" if isinstance(cell, bytes) else "path": cell}
    name = str(stored.get("path") or "").strip()
    return {"bytes": stored.get("bytes"), "path": name and str(folder / name)}


def media_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Relative to the folder and sorted, without hidden ones."""
    paths = (
        path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file()
    )
    return sorted(path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts))


def name_in(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name if isinstance(name, str) else ""


def media_inputs(path: Path, role: str, suffixes: Sequence[str]) -> Inputs | None:
    """A row for each file of a folder, or for the one file. None for anything else, such as a table."""
    if not path.is_dir() and suffix_of(path) not in suffixes:
        return None
    names = media_files(path, suffixes) if path.is_dir() else [Path(path.name)]
    if not names or not path.exists():
        raise InputError(f"{path} holds no {role} files. They end in {', '.join(suffixes)}.")

    def folder_names(column: str | None) -> list[str | None]:
        if column:
            raise InputError(f"{path} has no columns: an image's label is the name of its folder.")
        return [name.parts[0] if len(name.parts) > 1 else None for name in names]

    inputs = one_column(path, role, lambda: (name.as_posix() for name in names))
    return replace(inputs, truths=folder_names) if role == "image" else inputs
