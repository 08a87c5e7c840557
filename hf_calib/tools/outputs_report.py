"""The report on another system's outputs. It has answers and words, and no tokens to measure."""

from dataclasses import dataclass
from typing import Any

from hf_calib.calibration.request import Request
from hf_calib.metrics.calibration import NUM_BINS
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.sentences import rejection_ratio
from hf_calib.reporting import tables
from hf_calib.reporting.analysis import answers_json
from hf_calib.reporting.answers import LEVELS_NOTE, answer_findings, answers_section, levels_table, texts_section
from hf_calib.reporting.findings import abstention_in_words, in_paragraphs, sentence_ranking
from hf_calib.reporting.page import Finding, Section, sentence_section
from hf_calib.reporting.results import Results
from hf_calib.run.analysis import judged_levels, promise_outcomes
from hf_calib.run.fitting import fit
from hf_calib.run.task import ANSWERS
from hf_calib.tasks.outputs import Outputs


@dataclass(frozen=True)
class OutputsReport:
    content: dict[str, Any]
    text: str
    findings: list[Finding]
    sections: list[Section]


def report_on_outputs(results: Results, request: Request, num_bins: int = NUM_BINS, seed: int = 0) -> OutputsReport:
    task, test = Outputs(), results.shown
    calibration = fit(task, results, request)
    assert test.sentences is not None
    bootstrap = Bootstrap(test.units, seed)
    judged = judged_levels(task, test, calibration, bootstrap, num_bins)
    outcome, levels = promise_outcomes(judged, calibration)
    metrics = dict(judged[ANSWERS].metrics) if ANSWERS in judged else {}
    findings = answer_findings(judged, task.noun, calibration.grader, by_people=test.sentences.word_ok is not None)
    sections = [answers_section(judged, task.noun), texts_section(test, judged)]
    if test.sentences.quality is not None:
        metrics["prr"] = rejection_ratio(test.sentences, bootstrap)
        ranking = sentence_ranking(metrics["prr"]) or "That cannot be said, since all have the same quality."
        findings.append(Finding("Does confidence find the bad sentences?", ranking))
        sections.append(sentence_section(test.sentences))
    content = {"targets": test.num_examples, "metrics": {name: each.as_json() for name, each in metrics.items()}}
    content |= answers_json(judged, levels, calibration)
    if outcome is not None:
        content["abstention"] = outcome.as_json()
        findings.append(Finding("Which answers need no review?", abstention_in_words(outcome)))
    if not calibration.correctness:
        advice = "Give --validation, with more such rows, to fit p_correct."
        findings.append(
            Finding("What next?", advice if calibration.grader else f"Say what is right with --min_quality. {advice}")
        )
    findings = [finding for finding in findings if finding.answer]
    sections.insert(0, Section("How much needs no person?", LEVELS_NOTE, table=levels_table(levels, outcome)))
    shown = [tables.text_table(section.table) for section in sections if section.table and section.table[1:]]
    return OutputsReport(
        content, "\n\n".join([in_paragraphs(findings), *shown, *[LEVELS_NOTE] * bool(levels)]), findings, sections
    )
