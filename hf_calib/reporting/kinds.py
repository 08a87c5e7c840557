"""Which report each kind of outputs gets, and those for entities and for text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import Temperature
from hf_calib.metrics.answers import ANSWERS
from hf_calib.metrics.entities import Entities, EntityMeasures
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.names import figure, in_words, metric_title
from hf_calib.metrics.predictions import Predictions, rejection_ratio
from hf_calib.outputs.base import Outputs
from hf_calib.outputs.classes import ClassOutputs, LabelOutputs
from hf_calib.outputs.tags import TagOutputs
from hf_calib.outputs.text import TableOfTexts, TextOutputs, TokenOutputs, Translations
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import answers_json, readable_bins
from hf_calib.reporting.answers import LEVELS_NOTE, answer_findings, answers_section, texts_section
from hf_calib.reporting.classes import MOST_LABELS_SHOWN, ClassReporter, LabelReporter
from hf_calib.reporting.findings import TEXT_SCORES, Learning, abstention_in_words, in_paragraphs, ranking_in_words
from hf_calib.reporting.page import Finding, Section, mistakes_section, render, sentence_section
from hf_calib.reporting.report import Reporter
from hf_calib.reporting.suspects import LISTED, Pictures
from hf_calib.reporting.tables import Table, per_label_table, text_table, versions
from hf_calib.types import Json


class TagReporter(Reporter):
    def add_details(self) -> None:
        if isinstance(measures := self.analysis.repaired.measures, EntityMeasures):
            entities = measures.entities
            types = sorted({span.type for _, span in entities.true + entities.said})
            self.analysis.per_label = {name: entities.scores(measures.bootstrap, name) for name in types}

    def learning(self) -> Learning:
        if "entity_f1" not in (metrics := self.analysis.repaired.metrics):
            return super().learning()
        has_learned = (metrics["entity_f1"].low or 0) > 0
        facts = (
            f"Entity F1 is {in_words(metrics['entity_f1'])}: it finds {in_words(metrics['entity_recall'], '.1%')} of "
            f"the entities, and {in_words(metrics['entity_precision'], '.1%')} of those that it names are right."
        )
        return Learning(has_learned, "Yes." if has_learned else "No, it did not learn.", facts, "entity_f1", ".3f")

    def sections(self) -> list[Section]:
        if not isinstance(shipped := self.analysis.repaired.measures, EntityMeasures):
            return super().sections()
        diagrams = []
        for number, (title, figures) in enumerate(versions(self.analysis).items()):
            if (entities := cast(EntityMeasures, figures.measures).entities).said:
                bins = entities.bins(shipped.bootstrap, readable_bins(len(entities.said), shipped.num_bins))
                diagrams.append(plots.reliability_diagram({title: bins.reliability()}, first_colour=number))
        by_type = per_label_table(self.analysis, "entity")
        return [
            Section("Confidence of entities", "Each is right only with its exact words and type.", pictures=diagrams),
            Section("By type of entity", "As the model would be shipped, with any repair.", table=by_type),
            mistakes_section(_mistakes_table(self.analysis.shipped, shipped.entities)),
        ]

    def terminal_tables(self) -> list[Table]:
        return (
            [per_label_table(self.analysis, "entity")] if 0 < len(self.analysis.per_label) <= MOST_LABELS_SHOWN else []
        )

    @classmethod
    def remarks(cls, calibration: Calibration, class_names: Mapping[int, str]) -> list[str]:
        return [
            "Each span has its own p_correct, and is accepted by itself. "
            "A row's p_correct is that none is wrong or missed."
        ]


def _mistakes_table(predictions: Predictions, entities: Entities) -> Table:
    rows = [["sentence", "words", "predicted", "true tags", "confidence"]]
    wrong = np.flatnonzero(~entities.correct)
    for place in wrong[np.argsort(-entities.confidence[wrong], kind="stable")[:LISTED]]:
        sentence, span = entities.said[place]
        words, tags = predictions.texts["input"][sentence].split(" "), predictions.labels[predictions.units == sentence]
        own = slice(span.first, span.last + 1)
        shown = " ".join([*words[: span.first][-8:], f"[{' '.join(words[own])}]", *words[span.last + 1 :][:8]])
        true = " ".join(map(predictions.name_of, tags[own]))
        rows.append([f"{sentence + 1:,}", shown, span.type, true, figure(entities.confidence[place])])
    return rows


class TokenReporter(Reporter):
    def learning(self) -> Learning:
        learning, before = super().learning(), self.analysis.results.before_training
        metrics = self.analysis.raw.metrics | self.analysis.repaired.metrics
        facts = [learning.facts]
        for name, form in (TEXT_SCORES | {"perplexity": ",.2f"}).items():
            if name in metrics and metrics[name].value is not None:
                start = f"went from {before[name]:{form}} before training to" if name in before else "is"
                facts.append(f"{metric_title(name)} {start} {metrics[name].value:{form}}.")
        return learning._replace(facts=" ".join(facts))

    def sections(self) -> list[Section]:
        caution = "Rare tokens are hard whatever the model believes, so even a calibrated model shows a gap there."
        pictures = plots.calibration_by_token(self.analysis.predictions)
        return [Section("By position and frequency", caution, pictures=pictures), *super().sections()]


class TextReporter(TokenReporter):
    def learning(self) -> Learning:
        """Right answers count, though the tokens differ from the reference's, as `One.` does from `one`."""
        learning, judged = super().learning(), self.analysis.judged.get(ANSWERS)
        if (
            learning.has_learned
            or judged is None
            or not (references := self.analysis.predictions.texts.get("reference"))
        ):
            return learning
        right, commonest = judged.metrics["accuracy"], max(Counter(references).values()) / len(references)
        if (right.low or 0) <= commonest:
            return learning
        facts = f"{right.value:.1%} of its answers are right. Always giving the commonest would get {commonest:.1%}."
        return learning._replace(has_learned=True, verdict="Yes.", facts=facts)

    def sections(self) -> list[Section]:
        predictions = self.analysis.predictions
        sections = [texts_section(predictions, self.analysis.judged), *super().sections()]
        if isinstance(self.outputs, Translations) and predictions.sentences is not None:
            sections.append(sentence_section(predictions.sentences))
        return sections

    @classmethod
    def card_notes(cls, calibration: Calibration) -> list[str]:
        notes = [f"An answer counts as right if {calibration.grader}."] if calibration.grader else []
        if calibration.folded and isinstance(repair := calibration.repair, Temperature):
            notes.append(
                f"The weights divide the logits by {repair.temperature:.4g}, which also acts on sampling. To sample as "
                f"before the repair, divide your `temperature` by {repair.temperature:.4g}."
            )
        return notes

    @classmethod
    def remarks(cls, calibration: Calibration, class_names: Mapping[int, str]) -> list[str]:
        if ANSWERS not in calibration.correctness:
            return [
                "There is no p_correct, since this model's answers were never graded. Its confidence only ranks them. "
                "To get one, run hf-calib calibrate with prompts and their right answers."
            ]
        return [f"An output is right if {calibration.grader}. p_correct is the chance of that; confidence only ranks."]


class TableReporter(Reporter):
    """Another system's texts have answers and words, and no tokens to measure."""

    @cached_property
    def _ranking(self) -> Estimate | None:
        """How well the confidence finds the texts of low quality, if the table has one."""
        sentences = self.analysis.predictions.sentences
        if sentences is None or sentences.quality is None:
            return None
        return rejection_ratio(sentences, self.analysis.raw.measures.bootstrap)

    def as_json(self) -> Json:
        analysis = self.analysis
        metrics = dict(analysis.judged[ANSWERS].metrics) if ANSWERS in analysis.judged else {}
        if self._ranking is not None:
            metrics["prr"] = self._ranking
        content = {
            "targets": analysis.predictions.num_examples,
            "metrics": {name: estimate.as_json() for name, estimate in metrics.items()},
        }
        return content | answers_json(analysis.judged, analysis.levels, analysis.calibration) | analysis.guarantees

    def findings(self) -> list[Finding]:
        analysis, calibration, sentences = self.analysis, self.analysis.calibration, self.analysis.predictions.sentences
        by_people = sentences is not None and sentences.word_ok is not None
        listed = answer_findings(analysis.judged, self.outputs.noun, calibration.grader, by_people)
        if self._ranking is not None:
            ranking = ranking_in_words(self._ranking) or "That cannot be said, since all have the same quality."
            listed.append(Finding("Does confidence find the bad sentences?", ranking))
        if analysis.abstention is not None:
            listed.append(Finding("Which answers need no review?", abstention_in_words(analysis.abstention)))
        if not calibration.correctness:
            advice = "Give --validation, with more such rows, to fit p_correct."
            if calibration.grader is None:
                advice = f"Say what is right with --min_quality. {advice}"
            listed.append(Finding("What next?", advice))
        return [finding for finding in listed if finding.answer]

    def sections(self) -> list[Section]:
        predictions, judged = self.analysis.predictions, self.analysis.judged
        sections = [self._levels(), answers_section(judged, self.outputs.noun), texts_section(predictions, judged)]
        if predictions.sentences is not None and self._ranking is not None:
            sections.append(sentence_section(predictions.sentences))
        return sections

    def page(
        self, title: str, added: Sequence[str] = (), pictures: Pictures | None = None, quotes_rows: bool = True
    ) -> str:
        return render(title, self.findings(), self.sections())

    def brief(self, saved: str = "") -> str:
        levels = [text_table(self._levels().table or []), LEVELS_NOTE] if self.analysis.levels else []
        return "\n\n".join([in_paragraphs(self.findings()), *levels])

    def text(self) -> str:
        shown = [text_table(section.table) for section in self.sections() if section.table and section.table[1:]]
        note = [LEVELS_NOTE] if self.analysis.levels else []
        return "\n\n".join([in_paragraphs(self.findings()), *shown, *note])


_REPORTERS: dict[type, type[Reporter]] = {
    Outputs: Reporter,
    ClassOutputs: ClassReporter,
    LabelOutputs: LabelReporter,
    TagOutputs: TagReporter,
    TokenOutputs: TokenReporter,
    TextOutputs: TextReporter,
    TableOfTexts: TableReporter,
}


def reporter_for(kind: type[Outputs]) -> type[Reporter]:
    """A kind of one's own gets that of its nearest base."""
    return next(_REPORTERS[base] for base in kind.__mro__ if base in _REPORTERS)
