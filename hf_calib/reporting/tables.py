"""Tables for the terminal."""

from collections.abc import Sequence


def printable(value: object) -> str:
    """One line without control characters, so that a name from a user's file cannot disturb the table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)
