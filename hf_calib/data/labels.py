"""When two spellings name the same class."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from hf_calib.errors import InputError


def class_key(value: Any) -> str:
    """`3`, `3.0` and `3,0` are one class, and so are `Cat` and `cat`, and `é` as typed and as macOS stores it."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return str(int(whole[1])) if (whole := re.fullmatch(r"([+-]?\d+)(?:[.,]0*)?", text)) else text.casefold()


def check_one_spelling(labels: Iterable[Any], where: str) -> None:
    """Between files, letter case is a matter of habit. Within one, `A` and `a` may be two classes."""
    seen: dict[str, str] = {}
    for label in (str(label).strip() for label in labels):
        if seen.setdefault(label.casefold(), label) != label:
            raise InputError(
                f"{where} has both {seen[label.casefold()]!r} and {label!r}. If they are one class, spell them alike. "
                "If they are two, give them names that differ in more than letter case."
            )
