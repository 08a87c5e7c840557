"""JSON Lines, and JSON files that hold one array of objects."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hf_calib.errors import InputError
from hf_calib.io.opening import read_text, text_lines

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = rf"{_QUOTED}|-?\d+(?:\.\d*)?|True|False"
_REMEDY = "Write one JSON object on each line, or one array of objects."


class _Number(str):
    """A number as it was written."""


class JsonRow(NamedTuple):
    """`record` is None for a blank line, and for a faulty one, whose `fault` says why."""

    number: int
    record: dict[str, Any] | None
    fault: str = ""


def json_unit(path: Path, encoding: str) -> str:
    """What a row's number counts: each "item" of an array, or each "line"."""
    first = next((line for line in text_lines(path, encoding) if line.strip()), "")
    return "item" if first.lstrip().startswith("[") else "line"


def every_json_row(path: Path, encoding: str, **parsing: Any) -> Iterator[JsonRow]:
    """An array is read whole, and lines one at a time."""

    def row(number: int, parsed: Any) -> JsonRow:
        return JsonRow(number, parsed) if isinstance(parsed, dict) else JsonRow(number, None, "it is not a JSON object")

    decode = json.JSONDecoder(strict=False, **parsing).decode
    if json_unit(path, encoding) == "item":
        try:
            items = decode(read_text(path, encoding))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. {_REMEDY}") from None
        yield from (row(number, item) for number, item in enumerate(items, 1))
        return
    for number, line in enumerate(text_lines(path, encoding), 1):
        try:
            yield row(number, decode(line)) if line.strip() else JsonRow(number, None)
        except json.JSONDecodeError as error:
            yield JsonRow(number, None, error.msg)


def json_records(path: Path, encoding: str) -> Iterator[JsonRow]:
    """The rows that are not blank. A number keeps its spelling, and a nested `translation` is flattened."""
    for number, record, fault in every_json_row(path, encoding, parse_int=_Number, parse_float=_Number):
        if fault:
            raise InputError(f"{path}, {json_unit(path, encoding)} {number}: {fault}. {_REMEDY}")
        if record is not None:
            yield JsonRow(number, flattened(record))


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(record.get("translation"), dict):
        return record
    others = {name: value for name, value in record.items() if name != "translation"}
    return {f"translation.{name}": value for name, value in record["translation"].items()} | others


def nested_text(value: Any) -> str:
    """A list or an object from a cell, as JSON again."""

    def restored(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: restored(inner) for name, inner in part.items()}
        if isinstance(part, list):
            return [restored(inner) for inner in part]
        return json.loads(part) if isinstance(part, _Number) else part

    return json.dumps(restored(value), ensure_ascii=False, default=str)


def nested_cell(cell: Any) -> Any:
    """A list or an object, also from a cell of text that holds one as JSON or as pandas saves it. Else None."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list | dict) else None
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if re.fullmatch(rf"\[\s*(?:(?:{_ITEM})(?:\s+|(?=\])))+\]", text):
        # NumPy leaves the commas out, and Python would join the items.
        text = f"[{', '.join(re.findall(_ITEM, text))}]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parsed if isinstance(parsed := ast.literal_eval(text), list | dict) else None
    return None
