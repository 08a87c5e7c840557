"""A report's tables as rows of text, and their form for the terminal."""

import textwrap
from collections.abc import Sequence

import numpy as np

from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.decisions import confusion_matrix
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.names import METRIC_NAMES, figure, interval

Table = list[list[str]]
REPAIR_NAMES = {"calibrated": "after scaling", "desmoothed": "desmoothed"}
MOST_CLASSES_IN_MATRIX = 12
_LISTED, _CONTEXT_TOKENS = 15, 12


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(printable(line), 110, initial_indent="- ", subsequent_indent="  ") for line in lines)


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


def metrics_table(analysis: Analysis) -> Table:
    versions = {"value": analysis.raw} | {REPAIR_NAMES[name]: each for name, each in analysis.repaired.items()}
    rows = [["", *(cell for title in versions for cell in (title, "95% interval"))]]
    for name in analysis.raw.metrics:
        found = [each.metrics[name] for each in versions.values()]
        rows.append(
            [
                METRIC_NAMES[name],
                *(cell for each in found for cell in (figure(each.value, name), interval(each.low, each.high, name))),
            ]
        )
    return rows


def class_table(analysis: Analysis) -> Table:
    support = np.bincount(analysis.predictions.labels, minlength=len(analysis.per_class))
    rows = [["class", "examples", "precision", "recall", "F1"]]
    for label, figures in analysis.per_class.items():
        cells = (f"{figure(each.value)} {interval(each.low, each.high)}".strip() for each in figures.values())
        rows.append([analysis.predictions.name_of(label), f"{support[label]:,}", *cells])
    return rows


def confusion_table(analysis: Analysis) -> Table:
    """The matrix, or with many classes its largest cells off the diagonal."""
    found = analysis.predictions
    matrix = confusion_matrix(found.labels, analysis.decided, found.num_classes)
    names = [found.name_of(label) for label in range(found.num_classes)]
    if len(names) <= MOST_CLASSES_IN_MATRIX:
        return [
            ["true \\ predicted", *names],
            *([name, *(f"{count:,}" for count in row)] for name, row in zip(names, matrix, strict=True)),
        ]
    np.fill_diagonal(matrix, 0)
    true, said = matrix.nonzero()
    largest = np.argsort(-matrix[true, said], kind="stable")[:_LISTED]
    return [
        ["true", "predicted", "count"],
        *([names[true[at]], names[said[at]], f"{matrix[true[at], said[at]]:,}"] for at in largest),
    ]


def sweep_table(analysis: Analysis) -> Table:
    rows = [["threshold, on validation data", "precision", "recall", "F1"]]
    for row in analysis.sweep_rows(11):
        threshold, *rest = row.values()
        rows.append([figure(threshold) + " (chosen)" * (threshold == analysis.threshold), *map(figure, rest)])
    return rows


def mistakes_table(found: Predictions) -> Table:
    wrong = np.flatnonzero(~found.correct)
    shown = [name for name in ("id", "source", "input") if name in found.texts]
    rows = [["example", *shown, *["after"] * found.is_tokens, "true", "predicted", "confidence"]]
    for place in wrong[np.argsort(-found.confidence[wrong], kind="stable")[:_LISTED]]:
        example = found.units[place]
        context = [found.texts[name][example][:300] for name in shown]
        if found.example is not None:
            start = max(np.searchsorted(found.example, example), place - _CONTEXT_TOKENS)
            context.append(("" if found.class_names else " ").join(map(found.name_of, found.labels[start:place])))
        rows.append(
            [
                f"{example + 1:,}",
                *context,
                found.name_of(found.labels[place]),
                found.name_of(found.predicted[place]),
                figure(found.confidence[place]),
            ]
        )
    return rows


def comparison_table(comparison: Comparison) -> Table:
    rows = [["", "A", "B", "A − B", "95% interval", "better"]]
    for name, each in comparison.metrics.items():
        figures = (figure(value, name) for value in (each.a, each.b, each.difference))
        rows.append([METRIC_NAMES[name], *figures, interval(each.low, each.high, name), each.verdict])
    return rows
