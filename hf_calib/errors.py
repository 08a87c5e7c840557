"""Faults that the user can mend. A recipe prints their message without a traceback."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the remedy.

    Example:
        raise InputError("The file has no rows. Check --train_file.")
    """


class FlagError(InputError):
    """A flag that is unknown, or whose value cannot be read."""


class _BadFlags(SystemExit):
    """The message, with status 2, which a script can tell from the 1 of bad input."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 2


class StorageError(OSError):
    """The disk or the Hub refused a write. The message says what is still whole."""


class TrainingError(RuntimeError):
    """Training cannot go on, as when the loss is NaN. The message names the step and what is still whole."""


def show(text: str) -> None:
    """Print on any console, though it lack ε. A reader that leaves early, as `head` does, changes no exit status."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Python flushes once more on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def entry_point() -> Iterator[None]:
    """Around a program's `main`: a fault that the user can mend ends it with the message, and no traceback.

    Example:
        @entry_point()
        def main(argv): ...
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows console has no ε.
    try:
        yield
    except FlagError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise _BadFlags(str(error)) from None
    except (InputError, StorageError, TrainingError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nStopped. Whatever was saved is whole.", file=sys.stderr)
        sys.exit(130)


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. Install it with: pip install 'hf_calib[{extra}]'"
        ) from None
