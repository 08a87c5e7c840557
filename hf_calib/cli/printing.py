"""A command's result, on standard output."""

import os
import sys


def show(text: str) -> None:
    """A reader that leaves early, as `head` does, must not cost the command its status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # Python flushes once more on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
