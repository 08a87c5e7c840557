"""Put a report together from the parts that every task has, and the task's own: for the page and for the terminal."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hf_calib.io.checkpoints import all_checkpoints
from hf_calib.io.folder import REPORT_NAME, RESULTS_NAME, RunFolder
from hf_calib.metrics.table import metric_title
from hf_calib.reporting import findings, page, tables
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import LEVELS_NOTE, answer_findings, answers_section, faults_of, levels_table, status
from hf_calib.reporting.findings import in_paragraphs
from hf_calib.reporting.page import Finding, Section
from hf_calib.reporting.results import PREFIXES, Results
from hf_calib.reporting.suspects import Pictures
from hf_calib.run.task import Task


def _has_own_answers(analysis: Analysis) -> bool:
    """Whether its answers are other than its targets, as a sentence is, or have chances other than their confidence."""
    return any(
        analysis.predictions.is_grouped or not np.allclose(each.p_correct, each.answers.confidence, atol=1e-3)
        for each in analysis.judged.values()
    )


def status_of(task: Task, analysis: Analysis, flags: Sequence[str] = ()) -> Finding:
    learning = task.learning(analysis)
    faults = faults_of(analysis, learning)
    return status(analysis, faults, findings.next_step(analysis, learning, bool(faults), task.can_fold, flags))


def all_findings(task: Task, analysis: Analysis, flags: Sequence[str] = ()) -> list[Finding]:
    """`flags` are those that a next command on the same file needs too."""
    learning, phrase = task.learning(analysis), partial(task.in_plain_words, analysis.predictions)
    of_targets = f"its probabilities for single {task.unit}" if analysis.predictions.is_grouped else "its confidence"
    listed = [
        *(
            answer_findings(analysis.judged, task.noun, analysis.calibration.grader, False)
            if _has_own_answers(analysis)
            else ()
        ),
        Finding("Did it learn?", findings.learning_in_words(learning, analysis)),
        Finding(f"Can {of_targets} be trusted?", findings.trust(analysis, learning.has_learned, phrase)),
        Finding("What did the repair change?", findings.repair_in_words(analysis, phrase)),
        *task.findings(analysis),
        *findings.decisions(analysis, learning.has_learned),
        findings.next_step(analysis, learning, bool(faults_of(analysis, learning)), task.can_fold, flags),
    ]
    return [finding for finding in listed if finding.answer]


def _opening(task: Task, analysis: Analysis, flags: Sequence[str] = ()) -> list[str]:
    levels = (
        [f"{tables.text_table(levels_table(analysis.levels, analysis.abstention))}\n{LEVELS_NOTE}"]
        if analysis.levels
        else []
    )
    return [in_paragraphs([status_of(task, analysis, flags)]), *levels]


def report_page(
    title: str,
    task: Task,
    analysis: Analysis,
    added: Sequence[str] = (),
    pictures: Pictures | None = None,
    flags: Sequence[str] = (),
    quotes_rows: bool = True,
) -> str:
    """`added` has a recipe's own sections, as HTML. Without `quotes_rows`, the page holds none of the user's texts."""
    side_by_side, own = tables.side_by_side(analysis, task.headline), task.sections(analysis)
    sections = [
        answers_section(analysis.judged if _has_own_answers(analysis) else {}, task.noun),
        *(section for section in own if section.texts),
        Section("Side by side", analysis.results.training, table=side_by_side, explains_rows=True),
        *page.calibration_sections(analysis, f"{task.unit.capitalize()}: " * analysis.predictions.is_grouped),
        *(section for section in own if not section.texts),
        page.suspects_section(analysis.suspects or [], pictures),
        *page.closing_sections(analysis),
    ]
    shown = [section for section in sections if quotes_rows or not section.quotes_rows]
    levels = Section("How much needs no person?", LEVELS_NOTE, table=levels_table(analysis.levels, analysis.abstention))
    return page.render(
        title,
        all_findings(task, analysis, flags),
        shown,
        analysis.notes,
        added,
        status_of(task, analysis, flags),
        levels,
    )


def _side_by_side(task: Task, analysis: Analysis) -> str:
    table = tables.side_by_side(analysis, task.headline)
    lines = tables.text_table([row[:-1] for row in table]).splitlines()
    width = max(map(len, lines))
    explained = [f"{line.ljust(width)}  {row[-1]}" for line, row in zip(lines[2:], table[1:], strict=True)]
    return "\n".join([*lines[:2], *explained, analysis.results.training]).rstrip()


def report_text(task: Task, analysis: Analysis, flags: Sequence[str] = ()) -> str:
    slices = tables.slice_tables(analysis).values() if analysis.slices else ()
    shown = map(tables.text_table, [*slices, tables.metrics_table(analysis), *task.terminal_tables(analysis)])
    answers = in_paragraphs(all_findings(task, analysis, flags))
    return "\n\n".join(
        filter(
            None,
            [
                *_opening(task, analysis, flags),
                answers,
                tables.bullets(analysis.notes),
                _side_by_side(task, analysis),
                *shown,
            ],
        )
    )


def run_summary(task: Task, results: Results, analysis: Analysis | None) -> str:
    files = RunFolder(results.path).files("result", "description")
    outputs = [name for name in files if name in (REPORT_NAME, RESULTS_NAME) or name.startswith(f"{results.split}_")]
    saved = f"Saved in {results.path}: the model and its card, {', '.join(outputs)}"
    if all_checkpoints(results.path):
        saved += "\nIts checkpoint folders are large, and needed only to resume the training."
    if analysis is None:
        return saved
    signatures = [
        f"{metric_title(name)} signature: {results.figures[key]}"
        for name in task.headline
        if (key := f"{PREFIXES[results.split]}_{name}_signature") in results.figures
    ]
    table, answers = (
        "\n".join([_side_by_side(task, analysis), *signatures]),
        in_paragraphs(all_findings(task, analysis)),
    )
    return "\n" + "\n\n".join(
        filter(None, [*_opening(task, analysis), table, saved, tables.bullets(analysis.notes), answers])
    )
