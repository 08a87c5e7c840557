"""Where a command may write: never over an input, a run's file, or something that it did not write itself."""

from collections.abc import Iterable
from pathlib import Path

from hf_calib.errors import InputError
from hf_calib.io.atomic import is_our_page
from hf_calib.io.folder import LIST_NAME, RECORD_NAME, RunFolder


def check_is_no_input(output: Path, inputs: Iterable[str | Path | None]) -> None:
    for given in inputs:
        if given and output.exists() and Path(given).exists() and output.samefile(given):
            raise InputError(f"{output} is an input, and would be written over. Choose another place for the output.")
    place = output.resolve()
    is_in_run = any((place.parent / name).is_file() for name in (LIST_NAME, RECORD_NAME))
    if is_in_run and place.name in RunFolder(place.parent).files("model", "description", "result"):
        raise InputError(f"{output} is part of a run, and would be written over. Choose another place for the output.")


def check_page(path: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """A page may replace an earlier page, and nothing else."""
    if path is None:
        return
    check_is_no_input(path, inputs)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html names the page to write, so {path} should end in .html.")
    if path.exists() and not (path.is_file() and is_our_page(path)):
        raise InputError(f"{path} exists, and hf_calib did not write it. Move it, or give --html another name.")
