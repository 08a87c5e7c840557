"""A report's tables as rows of text, and their form for the terminal."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np
from tabulate import tabulate

from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.names import METRICS, figure, interval, metric_title
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import Analysis, Metrics

Table = list[list[str]]
_LISTED, _CONTEXT_TOKENS, _BRIEF_SLICES = 15, 12, 6


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(printable(line), 110, initial_indent="- ", subsequent_indent="  ") for line in lines)


def printable(value: object) -> str:
    """One line without control characters, so that a name from a user's file cannot disturb the table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    header, *body = ([printable(cell) for cell in row] for row in rows)
    sides = ["left", *["right"] * (len(header) - 1)]
    return tabulate(body, header, disable_numparse=True, preserve_whitespace=True, colalign=sides if body else None)


def as_text(value: object) -> str:
    """Markdown that shows `value` as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", " ".join(str(value).split()))


def versions(analysis: Analysis) -> dict[str, Metrics]:
    """The probabilities as they came and as repaired, under the titles that people read."""
    views, first = analysis.views, "after training" if analysis.results.was_trained else "as predicted"
    if "unrepaired" in views:
        shown = {first: views["unrepaired"], "repaired, as saved": analysis.raw}
    elif "repaired" in views:
        exported = {"as exported": views["exported"]} if "exported" in views else {}
        shown = {first: analysis.raw, **exported, "repaired": views["repaired"]}
    else:
        shown = {"repaired, as saved" if analysis.calibration.folded else first: analysis.raw}
    if analysis.calibration.repair == Repair() and "unrepaired" in views:
        shown = {first: analysis.raw}
    return shown | ({"desmoothed": views["desmoothed"]} if "desmoothed" in views else {})


def side_by_side(analysis: Analysis, names: Sequence[str]) -> Table:
    """The main figures before training, after it and repaired. The last column explains each."""
    results = analysis.results
    columns = {"before training": results.before_training} if results.before_training else {}
    for title, figures in versions(analysis).items():
        columns[title] = {name: estimate.value for name, estimate in figures.metrics.items()}
    rows = [
        [f"On the {results.split} data" if results.path.is_dir() or results.record else "", *columns, "what it means"]
    ]
    for name in (name for name in names if name in analysis.raw.metrics):
        cells = [figure(column[name], name) if name in column else "-" for column in columns.values()]
        rows.append([metric_title(name), *cells, METRICS[name].explanation])
    return rows


def per_label_table(analysis: Analysis, title: str) -> Table:
    titles = {"f1": "F1", "average_precision": "average precision", "ece_positive": "ECE"}
    rows = [[title, *(titles.get(name, name) for name in next(iter(analysis.per_label.values()), ()))]]
    return rows + [
        [label, *(figure(each.value) for each in figures.values())] for label, figures in analysis.per_label.items()
    ]


def _with_interval(estimate: Estimate | None, name: str) -> tuple[str, str]:
    return (
        ("-", "") if estimate is None else (figure(estimate.value, name), interval(estimate.low, estimate.high, name))
    )


def metrics_table(analysis: Analysis) -> Table:
    shown = versions(analysis)
    if "calibrated" in analysis.views and analysis.calibration.repair != Temperature(analysis.temperature or 1):
        title = "with a temperature" if analysis.calibration.repair is None else "temperature (not chosen)"
        shown[title] = analysis.views["calibrated"]
    rows = [["", *(cell for title in shown for cell in (title, "95% interval"))]]
    for name in analysis.raw.metrics:
        cells = (cell for measured in shown.values() for cell in _with_interval(measured.metrics.get(name), name))
        rows.append([metric_title(name), *cells])
    return rows


def glossary(analysis: Analysis, explained: Sequence[str]) -> Table:
    return [
        ["measure", "what it means"],
        *([metric_title(name), METRICS[name].explanation] for name in analysis.raw.metrics if name not in explained),
    ]


def candidates_table(analysis: Analysis) -> Table:
    held_out = analysis.calibration.held_out
    titles = {"ece": "ECE", "nll": "NLL", "top_label_brier": "squared error of the confidence"}
    measures = [name for name in titles if name in held_out.get("none", ())]
    rows = [
        [name.replace("_", " "), *(figure(scores[measure]) for measure in measures)]
        for name, scores in held_out.items()
    ]
    return [["candidate", *(titles[measure] for measure in measures)], *rows]


def slice_tables(analysis: Analysis) -> dict[str, Table]:
    """By title: the model's own figures and, apart so that a table fits a screen, those after repair and guarantees."""
    first = next(iter(analysis.slices.values()))
    own = {
        name: metric_title(name)
        for name in first.metrics
        if name in ("accuracy", "overconfidence", "ece", "bleu", "chrf", "rouge_l", "wer")
    }
    outcomes = {name: name.replace("_", " ").replace("ece", "ECE") for name in first.outcomes}

    def table(titles: dict[str, str]) -> Table:
        rows = [[str(analysis.sliced_by), "examples", *titles.values()]]
        for value, part in analysis.slices.items():
            figures = part.metrics | part.outcomes
            cells = [" ".join(_with_interval(figures.get(name), name)).strip() for name in titles]
            rows.append([value[:40], f"{part.examples:,}" + (" (too few)" if part.is_too_small else ""), *cells])
        return rows

    title = f"By {analysis.sliced_by}"
    return {title: table(own)} | ({f"{title}, with the repair and guarantees": table(outcomes)} if outcomes else {})


def brief_slices(analysis: Analysis) -> Table:
    """The worst few, under the repair and without intervals."""
    parts = {value: part.metrics | part.outcomes for value, part in list(analysis.slices.items())[:_BRIEF_SLICES]}
    first = next(iter(parts.values()))
    titles: dict[str, str] = {
        name: metric_title(name) for name in ("accuracy", "bleu", "chrf", "rouge_l", "wer") if name in first
    }
    titles |= {"repaired_ece" if "repaired_ece" in first else "ece": "ECE"}
    titles |= {name: name.replace("_", " ") for name in ("accepted_share", "accepted_error") if name in first}
    rows = [
        [value[:40], f"{analysis.slices[value].examples:,}", *(figure(own[name].value, name) for name in titles)]
        for value, own in parts.items()
    ]
    more = f", the worst {len(parts)} of {len(analysis.slices)}" if len(analysis.slices) > len(parts) else ""
    return [[f"{analysis.sliced_by}{more}", "examples", *titles.values()], *rows]


def set_sizes_table(sizes: np.ndarray) -> Table:
    counts = np.bincount(np.minimum(sizes, _LISTED))
    names = [*map(str, range(_LISTED)), f"{_LISTED} or more"]
    rows = [[names[size], f"{count:,}", f"{count / len(sizes):.1%}"] for size, count in enumerate(counts) if count]
    return [["classes in the set", "rows", "share"], *rows]


def mistakes_table(found: Predictions, threshold: float | None = None) -> Table:
    decided, confidence = found.decisions(threshold)
    wrong = np.flatnonzero(decided != found.labels)
    shown = [name for name in ("id", "source", "input") if name in found.texts]
    rows = [["example", *shown, *(["after"] if found.is_grouped else []), "true", "predicted", "confidence"]]
    for place in wrong[np.argsort(-confidence[wrong], kind="stable")[:_LISTED]]:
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
                found.name_of(decided[place]),
                figure(confidence[place]),
            ]
        )
    return rows


def comparison_table(comparison: Comparison) -> Table:
    rows = [["", "A", "B", "A − B", "95% interval", "better"]]
    for name, each in comparison.metrics.items():
        figures = (figure(value, name) for value in (each.a, each.b, each.difference))
        rows.append([metric_title(name), *figures, interval(each.low, each.high, name), each.verdict])
    return rows
