"""Faults that the user can mend. A recipe prints their message without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the remedy."""


class StorageError(OSError):
    """The disk or the Hub refused a write. The message says what is still whole."""


@contextmanager
def messages_only() -> Iterator[None]:
    """End the program with the message alone. It also serves as a decorator."""
    try:
        yield
    except (InputError, StorageError) as error:
        sys.exit(f"Error: {error}")
