"""The largest inputs that are read. `docs/data.md` has them as a table."""

from pathlib import Path

from hf_calib.errors import InputError
from hf_calib.types import Cell

MOST_IN_A_CELL, MOST_IN_A_LINE = 10_000_000, 128_000_000  # Characters.
MOST_NESTING = 100
MOST_PIXELS = 120_000_000
MOST_CELLS_IN_A_SHEET = 30_000_000
_MOST_GROWTH, _ALWAYS_UNPACKED = 200, 200_000_000
NESTED_TOO_DEEPLY = f"it is nested more than {MOST_NESTING} levels deep, which is the limit. Flatten or remove it."
LONG_CELL = f"a cell has more than {MOST_IN_A_CELL:,} characters, which is the limit. Split it into several rows."


def check_unpacked_size(path: Path, size: int) -> None:
    if size > max(_ALWAYS_UNPACKED, _MOST_GROWTH * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to over {_ALWAYS_UNPACKED // 10**6} MB and over {_MOST_GROWTH} times its size, which is "
            "the limit. If it is real data, save it without compression."
        )


def check_cell(cell: Cell, where: str) -> None:
    """Of a text, or of all that a list or an object holds."""
    level = [cell]
    for _ in range(MOST_NESTING + 1):
        if any(isinstance(part, str) and len(part) > MOST_IN_A_CELL for part in level):
            raise InputError(f"{where}: {LONG_CELL}")
        inner = (part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list))
        if not (level := [each for parts in inner for each in parts]):
            return
    raise InputError(f"{where}: {NESTED_TOO_DEEPLY}")
