"""Faults that the user can mend. A recipe prints their message without a traceback."""


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the remedy."""


class StorageError(OSError):
    """The disk or the Hub refused a write. The message says what is still whole."""
