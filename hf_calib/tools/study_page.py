"""A study's table, findings and page."""

import textwrap
from dataclasses import dataclass
from typing import Any

from hf_calib.metrics.comparison import Difference
from hf_calib.metrics.table import better, metric_title
from hf_calib.reporting import plots
from hf_calib.reporting.names import figure
from hf_calib.reporting.page import Section, render
from hf_calib.reporting.tables import Table, as_text, printable

REPAIRED = "repaired_"  # Before a measure, for the model as it would be shipped.
_VERDICTS = {"A": "better", "B": "worse"}
_NAMES = {
    "corruption_accuracy": "Corrupted accuracy",
    "corruption_nll": "Corrupted NLL",
    "corruption_ece": "Corrupted ECE",
    "linearity_gain": "Linearity gain",
    "peak_dominance_ratio": "Peak dominance ratio",
    "temperature": "Fitted temperature",
    "head_temperature": "Head temperature",
    "smoothing": "Last ε",
    "train_loss": "Training loss",
}
_FIGURES_HEADER = ["on the test data", "mean", "difference", "95% interval", ""]
_SEEDS_ONLY = "† is stored as one number a run, so its intervals cover the seeds alone."


@dataclass
class Cell:
    """An arm's mean over its seeds, and its difference from the arm that it is compared with."""

    value: float | None
    covers_examples: bool
    difference: Difference | None = None
    why_not_compared: str | None = None


@dataclass
class ArmRow:
    """`position` is the arm's mean of the number that the study draws a curve against."""

    arm: str
    versus: str | None
    seeds: list[int]
    setting: dict[str, Any]
    cells: list[Cell]
    position: float | None = None


@dataclass
class StudyResults:
    """A column is a measure, and whether it is after temperature scaling. `validation` has each arm's `pick`."""

    title: str
    pick: str
    validation: dict[str, float]
    columns: list[tuple[str, bool]]
    rows: list[ArmRow]
    notes: list[str]
    against: str | None = None


def measure_title(name: str, repaired_mark: str = ", repaired") -> str:
    plain = name.removeprefix(REPAIRED)
    return _NAMES.get(plain, metric_title(plain)) + repaired_mark * (plain != name)


def _heading(study: StudyResults, column: int, in_a_sentence: bool = False) -> str:
    name, scaled = study.columns[column]
    seeds_only = not any(row.cells[column].covers_examples for row in study.rows)
    scaled_mark, repaired_mark = (
        (" after scaling", " after the repair") if in_a_sentence else (", scaled", ", repaired")
    )
    return measure_title(name, repaired_mark) + scaled_mark * scaled + " †" * seeds_only


def _label(study: StudyResults, row: ArmRow) -> str:
    return row.arm if row.versus in (None, study.rows[0].arm) else f"{row.arm} (against {row.versus})"


def _change(cell: Cell, name: str) -> tuple[str, str, str]:
    """The difference, its interval and the verdict."""
    change, form = cell.difference, "+.2f" if name in ("perplexity", "bleu", "chrf") else "+.3f"
    if change is None or change.difference is None:
        return "", "", ""
    bounds = "" if change.low is None else f"[{change.low:{form}}, {change.high:{form}}]"
    return f"{change.difference:{form}}", bounds, _VERDICTS.get(change.verdict, "")


def _figures(study: StudyResults, column: int) -> Table:
    name = study.columns[column][0].removeprefix(REPAIRED)
    cells = [(_label(study, row), row.cells[column]) for row in study.rows]
    return [[label, figure(cell.value, name), *_change(cell, name)] for label, cell in cells]


def long_table(study: StudyResults) -> Table:
    table = [_FIGURES_HEADER]
    for column in range(len(study.columns)):
        table.append([_heading(study, column), *[""] * 4])
        table += [[f"  {label}", *cells] for label, *cells in _figures(study, column)]
    return table


def markdown(study: StudyResults) -> str:
    def shown(cell: Cell, name: str) -> str:
        change, bounds, verdict = _change(cell, name)
        value = f"**{figure(cell.value, name)}** {verdict}" if verdict else figure(cell.value, name)
        return f"{value}<br>{change} {bounds}".strip() if change else value

    table = [["", *(as_text(_heading(study, column)) for column in range(len(study.columns)))]]
    table.append(["---"] * len(table[0]))
    names = [name.removeprefix(REPAIRED) for name, _ in study.columns]
    for row in study.rows:
        cells = map(shown, row.cells, names)
        table.append([as_text(_label(study, row)), *cells])
    lines = [f"| {' | '.join(line)} |" for line in table]
    return (
        "\n".join([f"# {as_text(study.title)}", "", *lines, "", *(f"- {as_text(x)}" for x in findings(study))]) + "\n"
    )


def _verdicts(study: StudyResults, row: ArmRow) -> list[str]:
    lines = []
    sides = {
        word: [
            _heading(study, at, in_a_sentence=True) for at, cell in enumerate(row.cells) if _change(cell, "")[2] == word
        ]
        for word in _VERDICTS.values()
    }
    said = "; ".join(f"{word} in {', '.join(names)}" for word, names in sides.items() if names)
    reasons = {cell.why_not_compared for cell in row.cells} - {None}
    if said or not reasons:
        compared = any(cell.difference for cell in row.cells)
        otherwise = "cannot tell them apart" if compared else "no seed has finished for both"
        lines.append(f"{row.arm}, against {row.versus}: {said or otherwise}.")
    lines += [f"{row.arm} is not compared with {row.versus} in full: {reason}." for reason in reasons]
    return lines


def findings(study: StudyResults) -> list[str]:
    lines = []
    if study.validation:
        best = max(study.validation, key=lambda arm: better(study.pick) * study.validation[arm])
        lines.append(f"By {metric_title(study.pick)} on the validation data, the pick is: {best}.")
    for row in (row for row in study.rows if row.versus):
        lines += _verdicts(study, row)
    if any(len(row.seeds) == 1 for row in study.rows):
        lines.append("With one seed, an interval covers the examples alone, and gives no verdict on the method.")
    if any(_heading(study, column).endswith("†") for column in range(len(study.columns))):
        lines.append(f"A measure with {_SEEDS_ONLY}")
    return lines + study.notes


def _differences_picture(study: StudyResults) -> bytes | None:
    rows, across = [row for row in study.rows if row.versus], min(3, len(study.columns))
    if not rows or not across:
        return None
    down = -(-len(study.columns) // across)
    size = (2.3 * across + 1.8, down * (0.9 + 0.25 * len(rows)))
    picture, grid = plots.panels(down, across, size, sharey=True, squeeze=False)
    colours = {"A": plots.COLOURS[0], "B": plots.COLOURS[1]}
    for column, axes in enumerate(grid.flat):
        if column >= len(study.columns):
            axes.set_visible(False)
            continue
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(_heading(study, column), fontsize="medium", parse_math=False)
        axes.xaxis.get_major_locator().set_params(nbins=4)
        for place, each in enumerate(row.cells[column].difference for row in rows):
            if each is not None and each.difference is not None:
                colour = colours.get(each.verdict, "grey")
                axes.plot(each.difference, place, "o", color=colour, markersize=4)
                if each.low is not None:
                    axes.plot([each.low, each.high], [place, place], color=colour)
    labels = [textwrap.shorten(printable(row.arm), 32, placeholder="…") for row in rows]
    grid[0, 0].set_yticks(range(len(rows)), labels)
    grid[0, 0].set_ylim(len(rows) - 0.5, -0.5)
    for label in (label for axes in grid[:, 0] for label in axes.get_yticklabels()):
        label.set_parse_math(False)
    return plots.png(picture)


def study_page(study: StudyResults, curve: bytes | None = None) -> str:
    choices = [["arm", "seeds", "setting chosen", f"validation {metric_title(study.pick)}"]]
    for row in study.rows:
        setting = ", ".join(f"{flag} {value}" for flag, value in row.setting.items()) or "not tuned"
        choices.append(
            [row.arm, ", ".join(map(str, row.seeds)), setting, figure(study.validation.get(row.arm), study.pick)]
        )
    sections = [
        Section(
            "Paired differences",
            "Each arm minus the one that it is compared with, as means over seeds. Blue is better and orange worse; "
            "grey is undecided, or a measure with no better side. “Scaled” is after temperature scaling, fitted for "
            "each run on its validation data. Each interval stands on its own: among many, one in twenty may mislead.",
            _differences_picture(study),
        ),
        *(
            Section(_heading(study, column), table=[_FIGURES_HEADER, *_figures(study, column)])
            for column in range(len(study.columns))
        ),
        Section("Choices", "Made on validation data alone.", table=choices),
    ]
    if curve is not None:
        about = (
            "Each point is an arm's mean, with the interval of its difference from the arm that it is compared with. "
            "An arm that has no such number is a dashed line."
        )
        sections.insert(0, Section(f"{_heading(study, 0)} against {measure_title(str(study.against))}", about, curve))
    return render(study.title, findings(study), sections)
