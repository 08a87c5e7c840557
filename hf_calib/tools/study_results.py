"""Measure a study's finished runs from their stored predictions, and write its table, findings, curve and page."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.metrics.comparison import (
    FREE_OF_THE_TOKENIZER,
    Difference,
    check_same_examples,
    difference_over_seeds,
    mean_over_seeds,
    share_tokenizer,
)
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.measures import bootstrap_for
from hf_calib.metrics.names import better, figure, metric_title
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from hf_calib.reporting import plots
from hf_calib.reporting.page import Section, render
from hf_calib.reporting.tables import Table, as_text, bullets, printable, text_table
from hf_calib.tasks.registry import task_of_results
from hf_calib.tools.study_plan import Arm, Job, Study, StudyPlan
from hf_calib.types import Json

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
_MOST_PANELS_ACROSS = 3
_WIDE_RANGE = 8  # Of the largest number over the smallest, beyond which the axis is logarithmic.
_CHANGED_BY_TEMPERATURE = ("nll", "perplexity", "brier", "entropy", "confidence", "ece", "mce", "debiased", "overconf")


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
    setting: Json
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
    return measure_title(name, repaired_mark) + (scaled_mark if scaled else "") + (" †" if seeds_only else "")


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


@dataclass
class _Measured:
    """One run's figures on the test data, by measure and by whether they are after temperature scaling."""

    figures: dict[tuple[str, bool], Estimate]
    test: Predictions
    validation: Predictions
    score: float | None
    usual_metrics: tuple[str, ...]


def _measured(plan: StudyPlan, job: Job) -> _Measured:
    run = Results.load(job.folder, splits=("validation", "test"))
    task, test, temperature = task_of_results(run), run.shown, run.figures.get("temperature")
    numbers = {
        name: value for name, value in run.figures.items() if isinstance(value, int | float) and math.isfinite(value)
    }
    outputs = task.outputs(test)
    measures = partial(
        outputs.measures, bootstrap=bootstrap_for(test), decided=outputs.decided_targets(run.calibration)
    )
    figures = {(name, False): Estimate(float(value)) for name, value in numbers.items()}
    figures |= {(name, False): each for name, each in measures(test).compute().items()}
    # Repaired figures take the place of scaled ones, since the repair is often that same temperature.
    if any(name.startswith(REPAIRED) for name in plan.study.measures):
        # The texts were generated without the repair, and say nothing of it.
        shipped = measures(replace(repaired(test, run.calibration), texts={}, sentences=None)).compute()
        figures |= {(REPAIRED + name, False): each for name, each in shipped.items()}
    elif temperature is not None:
        view = test.views.get("calibrated") or test.with_logits(test.log_probs() / temperature)
        scaled = measures(replace(view, texts={})).compute()
        figures |= {(name, True): each for name, each in scaled.items() if name.startswith(_CHANGED_BY_TEMPERATURE)}
    validation = _examples_of(run.predictions["validation"])
    return _Measured(figures, _examples_of(test), validation, plan.validation_score(job), outputs.study_metrics)


def _examples_of(found: Predictions) -> Predictions:
    """Without the probabilities, which would fill the memory over many runs."""
    names: Json = {"class_names": found.class_names, "texts": found.texts, "about": found.about}
    return Predictions(found.labels, found.predicted, found.confidence, example=found.example, **names)


def _why_unlike(runs: list[Predictions], measure: str) -> str | None:
    """Why `measure` cannot be compared among these runs, if so."""
    for other in runs[1:]:
        try:
            check_same_examples(runs[0], other)
        except InputError:
            return "they were measured on different examples"
        if not share_tokenizer(runs[0], other) and measure not in FREE_OF_THE_TOKENIZER:
            return "figures per token need one tokenizer"
    return None


def _cell(own: dict[int, _Measured], other: dict[int, _Measured], key: tuple[str, bool]) -> Cell:
    def figures(runs: dict[int, _Measured], seeds: list[int]) -> list[Estimate]:
        return [runs[seed].figures.get(key, Estimate()) for seed in seeds]

    mean, shared = mean_over_seeds(figures(own, list(own))), [seed for seed in own if seed in other]
    cell = Cell(mean.value, covers_examples=mean.draws is not None)
    if shared and not (unlike := _why_unlike([runs[seed].test for runs in (own, other) for seed in shared], key[0])):
        cell.difference = difference_over_seeds(figures(own, shared), figures(other, shared), better(key[0]))
    elif shared:
        cell.why_not_compared = unlike
    return cell


def _pick(plan: StudyPlan, runs: dict[str, dict[int, _Measured]], notes: list[str]) -> dict[str, float]:
    """Each arm's mean on validation data, over the seeds that all have finished."""
    pick, first = plan.pick, next(iter(next(iter(runs.values())).values()))
    rivals = {}
    for name, each in runs.items():
        if why := _why_unlike([first.validation, *(run.validation for run in each.values())], pick):
            notes.append(f"{name} is left out of the pick: {why}.")
        else:
            rivals[name] = {seed: run.score for seed, run in each.items() if run.score is not None}
    rivals = {name: scores for name, scores in rivals.items() if scores}
    shared = [seed for seed in plan.study.seeds if all(seed in scores for scores in rivals.values())]
    return {name: sum(scores[seed] for seed in shared) / len(shared) for name, scores in rivals.items() if shared}


def _row(plan: StudyPlan, arm: Arm, runs: dict[str, dict[int, _Measured]], columns: list[tuple[str, bool]]) -> ArmRow:
    cells = [_cell(runs[arm.name], runs.get(arm.versus or "", {}), key) for key in columns]
    position = _cell(runs[arm.name], {}, (plan.study.against, False)).value if plan.study.against else None
    return ArmRow(arm.name, arm.versus, list(runs[arm.name]), plan.setting_of(arm) or {}, cells, position)


def _columns(study: Study, runs: list[_Measured], notes: list[str]) -> list[tuple[str, bool]]:
    known, names = {key for run in runs for key in run.figures}, study.measures or runs[0].usual_metrics
    named = filter(None, [*study.measures, study.against])
    notes += [f"No run has the measure {name!r}." for name in named if (name, False) not in known]
    return [(name, scaled) for scaled in (False, True) for name in names if (name, scaled) in known]


def write_results(plan: StudyPlan) -> bool:
    """Returns whether every run has finished."""
    study = plan.study
    notes = [f"Unfinished: {job.name}; {job.why_unfinished()}" for job in plan.jobs() if job.results() is None]
    is_whole = not notes
    runs = {
        arm.name: {seed: _measured(plan, job) for seed, job in plan.seed_jobs(arm).items() if job.results() is not None}
        for arm in study.arms
    }
    if not (runs := {name: each for name, each in runs.items() if each}):
        raise InputError(f"No run of this study has finished in {plan.folder}. {notes[0] if notes else ''}")
    columns = _columns(study, [run for each in runs.values() for run in each.values()], notes)
    rows = [_row(plan, arm, runs, columns) for arm in study.arms if arm.name in runs]
    found = StudyResults(study.title, plan.pick, _pick(plan, runs, notes), columns, rows, notes, study.against)
    files = {
        "results.html": study_page(found, curve_picture(found)),
        "results.md": markdown(found),
        "results.json": json.dumps(asdict(found), indent=2, ensure_ascii=False) + "\n",
    }
    for name, content in files.items():
        write_text(plan.folder / name, content)
    print(f"\n{text_table(long_table(found))}\n\n{bullets(findings(found))}")
    print(f"\nSaved in {plan.folder}: {', '.join(files)}")
    return is_whole
