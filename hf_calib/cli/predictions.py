"""The predictions that `report` and `compare` work from: a run's, or those of bare files."""

from argparse import Namespace
from pathlib import Path

from hf_calib.errors import InputError
from hf_calib.io.outputs import check_page

_MOST_BINS = 1000


def check_measuring_flags(flags: Namespace, *inputs: Path | None) -> None:
    if not 1 <= flags.bins <= _MOST_BINS or flags.seed < 0:
        raise InputError(f"--bins must lie between 1 and {_MOST_BINS}, and --seed must not be negative.")
    check_page(flags.html, inputs)
