"""One copy of a recipe's data on each machine, however many ranks run there."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from datasets import Dataset, load_from_disk

from hf_calib.training import ranks


def made_once(make: Callable[[], dict[str, Dataset]]) -> dict[str, Dataset]:
    """The machine's first rank makes the splits and writes them to a temporary folder, which every rank maps."""
    if not ranks.is_distributed():
        return make()
    local_rank, written = int(os.environ.get("LOCAL_RANK", "0")), {}
    with ranks.failing_together():
        if local_rank == 0:
            folder = Path(tempfile.mkdtemp(prefix="hf_calib-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            for name, rows in make().items():
                # The format has no way to store a split without rows.
                written[name] = str(folder / name) if len(rows) else rows
                if len(rows):
                    rows.save_to_disk(written[name])
    written = ranks.from_all(written)[int(os.environ["RANK"]) - local_rank]
    return {name: load_from_disk(rows) if isinstance(rows, str) else rows for name, rows in written.items()}
