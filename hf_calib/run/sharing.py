"""One copy of a recipe's data on each machine, however many ranks run there."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from hf_calib.run import ranks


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
                written[name] = str(folder / f"{name}.arrow")
                # `save_to_disk` would also copy in every image that a row names by its path.
                table = rows.with_format("arrow")[:]
                with pa.ipc.new_stream(written[name], table.schema) as stream:
                    stream.write_table(table)
    written = ranks.from_all(written)[int(os.environ["RANK"]) - local_rank]
    return {name: Dataset.from_file(path) for name, path in written.items()}
