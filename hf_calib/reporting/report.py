"""Put a report together, for the page and for the terminal, from the parts that every kind of outputs has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.results import PREFIXES
from hf_calib.metrics.answers import JudgedAnswers
from hf_calib.metrics.names import metric_title
from hf_calib.reporting import findings, page, tables
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import (
    LEVELS_NOTE,
    answer_findings,
    answers_section,
    faults_of,
    levels_in_words,
    levels_table,
    status,
)
from hf_calib.reporting.findings import Learning, in_paragraphs, learning_by_accuracy
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.suspects import Pictures
from hf_calib.reporting.tables import Table, mistakes_table
from hf_calib.types import Json

_MOST_LINES, _MOST_NOTES = 30, 3
_LEFT_TO_THE_PAGE = ("confidence", "entity_confidence", "prr", "rouge1", "rouge2", "cer", "ece_classwise")
_MORE = "For every figure, add --verbose, or --html for a page."


class Reporter:
    """Says what an analysis shows. `kinds.py` has a subclass for each kind of outputs.

    Args:
        can_fold: Whether weights can hold the repair.
        flags: Those that a next command on the same file needs too.
    """

    def __init__(self, analysis: Analysis, can_fold: bool = True, flags: Sequence[str] = ()) -> None:
        self.analysis, self.outputs = analysis, analysis.outputs
        self._can_fold, self._flags = can_fold, flags
        self.add_details()

    # What a kind of outputs may change.

    def add_details(self) -> None:
        """Add to the analysis any figures for each class or label, and notes."""

    def learning(self) -> Learning:
        return learning_by_accuracy(self.analysis, self.outputs.unit)

    def in_plain_words(self, said: str, happened: str) -> str:
        return f"When it says {said}, it is right {happened} of the time."

    def findings(self) -> list[Finding]:
        """The questions and answers that this kind adds, after that of the repair."""
        return []

    def sections(self) -> list[Section]:
        """The sections that this kind adds to the page."""
        return [mistakes_section(mistakes_table(self.analysis.shipped, self.analysis.calibration.repaired_threshold))]

    def terminal_tables(self) -> list[Table]:
        return []

    @classmethod
    def card_notes(cls, calibration: Calibration) -> list[str]:
        """Paragraphs of Markdown on how to act on the model's outputs."""
        return []

    @classmethod
    def accepting_code(cls, calibration: Calibration, pipeline_input: str) -> str:
        """Code for the card that gives `accepted` with stock Transformers. Empty where that takes more."""
        return ""

    @classmethod
    def remarks(cls, calibration: Calibration, class_names: Mapping[int, str]) -> list[str]:
        """What `predict` says of its columns."""
        return []

    # The report.

    def as_json(self) -> Json:
        return self.analysis.as_json()

    def status(self) -> Finding:
        learning = self.learning()
        return status(self.analysis, faults_of(self.analysis, learning), self._next_step(learning))

    def page(
        self, title: str, added: Sequence[str] = (), pictures: Pictures | None = None, quotes_rows: bool = True
    ) -> str:
        """`added` has a recipe's own sections, as HTML. Without `quotes_rows`, it holds none of the user's texts."""
        analysis, own = self.analysis, self.sections()
        side_by_side = tables.side_by_side(analysis, self.outputs.headline)
        of_targets = f"{self.outputs.unit.capitalize()}: " if analysis.predictions.is_grouped else ""
        reliability, *decisions = page.calibration_sections(analysis, of_targets)
        answers = answers_section(self._own_answers(), self.outputs.noun)
        first = answers if answers.pictures else reliability
        sections = [
            *(section for section in own if section.texts),
            Section("Side by side", analysis.results.training, table=side_by_side, explains_rows=True),
            *([] if first is reliability else [reliability]),
            *decisions,
            *(section for section in own if not section.texts),
            page.suspects_section(analysis.suspects or [], pictures),
            *page.closing_sections(analysis, self.outputs.headline),
        ]
        shown = [section for section in sections if quotes_rows or not section.quotes_rows]
        leading = [first, self._levels()]
        return page.render(title, self._all_findings(), shown, analysis.notes, added, self.status(), leading)

    def text(self) -> str:
        """What `hf-calib report --verbose` prints."""
        analysis = self.analysis
        slices = tables.slice_tables(analysis).values() if analysis.slices else ()
        shown = [*slices, tables.metrics_table(analysis), *self.terminal_tables()]
        return _joined(
            *self._opening(),
            in_paragraphs(self._all_findings()),
            tables.bullets(analysis.notes),
            self._side_by_side(),
            *map(tables.text_table, shown),
            in_paragraphs([self._next_step(self.learning())]),
        )

    def brief(self, saved: str = "") -> str:
        """What a command ends with: the status, the figures that decide it, and the next command.

        Args:
            saved: Says where a run and its page are.
        """
        analysis, step = self.analysis, self._next_step(self.learning())
        opening = in_paragraphs([replace(self.status(), command="")])
        closing = "\n".join([saved or _MORE, in_paragraphs([step])] if step.command else [saved or _MORE])
        room = _MOST_LINES - len(f"\n{opening}\n\n{closing}".splitlines())
        shown: list[str] = []
        asked = [each for each in self._all_findings() if self._is_shown_in_brief(each)]
        # The weightiest first, so that a screen that is full loses the least.
        wanted = [
            self._side_by_side(is_brief=True),
            *(in_paragraphs([each]) for each in asked),
            tables.text_table(tables.brief_slices(analysis)) if analysis.slices else "",
            tables.bullets(analysis.notes[::-1][:_MOST_NOTES][::-1]),
            levels_in_words(analysis.levels, analysis.abstention),
        ]
        for paragraph in filter(None, wanted):
            if (lines := len(paragraph.splitlines()) + 1) <= room:
                room, shown = room - lines, [*shown, paragraph]
        return _joined(opening, *shown, closing)

    def _is_shown_in_brief(self, finding: Finding) -> bool:
        """It answers a flag, or says that the probabilities mislead."""
        calibration = self.analysis.calibration
        if finding.question == "When does it say yes?":
            return calibration.threshold is not None or bool(calibration.unmet)
        return finding.question == "Which classes could it be?" or finding.answer.startswith(findings.MISLEADS)

    def _own_answers(self) -> dict[str, JudgedAnswers]:
        """Empty unless they are other than its targets, as sentences are, or `p_correct` is not their confidence."""
        judged = self.analysis.judged
        differs = any(not np.allclose(each.p_correct, each.answers.confidence, atol=1e-3) for each in judged.values())
        return judged if differs or self.analysis.predictions.is_grouped else {}

    def _next_step(self, learning: Learning) -> Finding:
        has_faults = bool(faults_of(self.analysis, learning))
        return findings.next_step(self.analysis, learning, has_faults, self._can_fold, self._flags)

    def _all_findings(self) -> list[Finding]:
        analysis, learning, phrase = self.analysis, self.learning(), self.in_plain_words
        subject = "its confidence"
        if analysis.predictions.is_grouped:
            subject = f"its probabilities for single {self.outputs.unit}"
        listed = [
            *answer_findings(self._own_answers(), self.outputs.noun, analysis.calibration.grader, False),
            Finding("Did it learn?", findings.learning_in_words(learning, analysis)),
            Finding(f"Can {subject} be trusted?", findings.trust_in_words(analysis, learning.has_learned, phrase)),
            Finding("What did the repair change?", findings.repair_in_words(analysis)),
            *self.findings(),
            *findings.decision_findings(analysis, learning.has_learned),
        ]
        return [finding for finding in listed if finding.answer]

    def _levels(self) -> Section:
        table = levels_table(self.analysis.levels, self.analysis.abstention)
        return Section("How much needs no person?", LEVELS_NOTE, table=table)

    def _opening(self) -> list[str]:
        paragraphs = [in_paragraphs([self.status()])]
        if self.analysis.levels:
            table = levels_table(self.analysis.levels, self.analysis.abstention)
            paragraphs.append(f"{tables.text_table(table)}\n{LEVELS_NOTE}")
        return paragraphs

    def _side_by_side(self, is_brief: bool = False) -> str:
        analysis = self.analysis
        names = [name for name in self.outputs.headline if not is_brief or name not in _LEFT_TO_THE_PAGE]
        table = tables.side_by_side(analysis, names)
        lines = tables.text_table([row[:-1] for row in table]).splitlines()
        if is_brief:
            return "\n".join([*lines, self._meaning_of_the_figures()])
        width = max(map(len, lines))
        explained = [f"{line.ljust(width)}  {row[-1]}" for line, row in zip(lines[2:], table[1:], strict=True)]
        signatures = [
            f"{metric_title(name)} signature: {signature}"
            for name in names
            if (signature := analysis.results.figures.get(f"{PREFIXES[analysis.results.split]}_{name}_signature"))
        ]
        return "\n".join([*lines[:2], *explained, *signatures, analysis.results.training]).rstrip()

    def _meaning_of_the_figures(self) -> str:
        analysis = self.analysis
        of_what = f"{len(analysis.predictions.labels):,} {self.outputs.unit}"
        noise = analysis.repaired.ece_of_a_perfect_model
        return f"ECE is the mean gap between confidence and accuracy. On {of_what}, a perfect model shows {noise:.3f}."


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
