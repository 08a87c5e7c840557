"""Run a script under the stand-in for a GPU: `with_pretend_cuda.py SCRIPT [FLAGS]`."""

import runpy
import sys

from tests.pretend_cuda import pretend_cuda

if __name__ == "__main__":
    del sys.argv[0]
    with pretend_cuda() as cuda:
        cuda.free = 4 << 30
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"{cuda.counts['replays']} replays of {cuda.counts['captures']} graphs")
