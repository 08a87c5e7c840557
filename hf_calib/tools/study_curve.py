"""A study's first measure, drawn against a number that its arms vary."""

import textwrap
from typing import Any

from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from hf_calib.reporting import plots
from hf_calib.reporting.tables import printable
from hf_calib.tools.study_page import ArmRow, StudyResults, measure_title

_MOST_PANELS_ACROSS = 3
_WIDE_RANGE = 8  # Of the largest number over the smallest, beyond which the axis is logarithmic.


def curve_picture(study: StudyResults) -> bytes | None:
    """A panel for each baseline, with the arms that are compared with it."""
    rows = {row.arm: row for row in study.rows if row.cells and row.cells[0].value is not None}
    groups: dict[str, list[ArmRow]] = {}
    for row in rows.values():
        if row.position is not None:
            groups.setdefault(row.versus or row.arm, []).append(row)
    if not groups:
        return None
    across = min(_MOST_PANELS_ACROSS, len(groups))
    down = -(-len(groups) // across)
    picture, grid = plots.panels(down, across, (3.8 * across + 0.8, 4.6 * down), squeeze=False)
    for axes, (baseline, arms) in zip(grid.flat, groups.items(), strict=False):
        _draw(axes, rows.get(baseline), arms)
        axes.set_xlabel(measure_title(str(study.against)), parse_math=False)
        axes.set_ylabel(measure_title(study.columns[0][0]), parse_math=False)
    for axes in grid.flat[len(groups) :]:
        axes.set_visible(False)
    return plots.png(picture)


def _draw(axes: Any, baseline: ArmRow | None, arms: list[ArmRow]) -> None:
    if baseline is not None and baseline.position is None:
        axes.axhline(baseline.cells[0].value, color="grey", linestyle="--", linewidth=1)
        axes.set_title(f"dashed: {_short(baseline.arm)}", fontsize="medium", parse_math=False)
    elif baseline is not None and baseline not in arms:
        arms = [baseline, *arms]
    positions = [row.position or 0.0 for row in arms]
    for place, (row, position) in enumerate(zip(arms, positions, strict=True)):
        value, change, colour = row.cells[0].value or 0.0, row.cells[0].difference, f"C{place}"
        axes.plot(position, value, "osD^v<>P"[place % 8], color=colour, markersize=5)
        if change is not None and change.difference is not None and change.low is not None and change.high is not None:
            start = value - change.difference
            axes.vlines(position, start + change.low, start + change.high, color=colour, linewidth=1)
    points = axes.lines[-len(arms) :]
    names = [_short(row.arm) for row in arms]
    legend = axes.legend(
        points, names, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.25), frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    if 0 < _WIDE_RANGE * min(positions) < max(positions):
        axes.set_xscale("log")
        axes.xaxis.set(
            major_locator=LogLocator(2), major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter()
        )


def _short(name: str) -> str:
    return textwrap.shorten(printable(name), 40, placeholder="…")
