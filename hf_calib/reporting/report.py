"""Put a report together, for the page and for the terminal, from the parts that every kind of outputs has."""

from collections.abc import Mapping, Sequence

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.results import PREFIXES
from hf_calib.metrics.answers import JudgedAnswers
from hf_calib.metrics.names import metric_title
from hf_calib.reporting import findings, page, tables
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import LEVELS_NOTE, answer_findings, answers_section, faults_of, levels_table, status
from hf_calib.reporting.findings import Learning, in_paragraphs, learning_by_accuracy
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.suspects import Pictures
from hf_calib.reporting.tables import Table, mistakes_table
from hf_calib.types import Json, Settings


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
        sections = [
            answers_section(self._own_answers(), self.outputs.noun),
            *(section for section in own if section.texts),
            Section("Side by side", analysis.results.training, table=side_by_side, explains_rows=True),
            *page.calibration_sections(analysis, of_targets),
            *(section for section in own if not section.texts),
            page.suspects_section(analysis.suspects or [], pictures),
            *page.closing_sections(analysis),
        ]
        shown = [section for section in sections if quotes_rows or not section.quotes_rows]
        return page.render(title, self._all_findings(), shown, analysis.notes, added, self.status(), self._levels())

    def text(self) -> str:
        """What `hf-calib report` prints."""
        analysis = self.analysis
        slices = tables.slice_tables(analysis).values() if analysis.slices else ()
        shown = [*slices, tables.metrics_table(analysis), *self.terminal_tables()]
        return _joined(
            *self._opening(),
            in_paragraphs(self._all_findings()),
            tables.bullets(analysis.notes),
            self._side_by_side(),
            *map(tables.text_table, shown),
        )

    def summary(self, figures: Settings, saved: str) -> str:
        """What a run ends with. `figures` is what it stored, and `saved` says where."""
        lines = [self._side_by_side()]
        if self.analysis.slices:
            lines += ["", *map(tables.text_table, tables.slice_tables(self.analysis).values())]
        for name in self.outputs.headline:
            if signature := figures.get(f"{PREFIXES[self.analysis.results.split]}_{name}_signature"):
                lines.append(f"{metric_title(name)} signature: {signature}")
        notes, answers = tables.bullets(self.analysis.notes), in_paragraphs(self._all_findings())
        return "\n" + _joined(*self._opening(), "\n".join(lines), saved, notes, answers)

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
            Finding("What did the repair change?", findings.repair_in_words(analysis, phrase)),
            *self.findings(),
            *findings.decision_findings(analysis, learning.has_learned),
            self._next_step(learning),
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

    def _side_by_side(self) -> str:
        table = tables.side_by_side(self.analysis, self.outputs.headline)
        lines = tables.text_table([row[:-1] for row in table]).splitlines()
        width = max(map(len, lines))
        explained = [f"{line.ljust(width)}  {row[-1]}" for line, row in zip(lines[2:], table[1:], strict=True)]
        return "\n".join([*lines[:2], *explained, self.analysis.results.training]).rstrip()


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
