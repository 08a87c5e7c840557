"""The report as one HTML file that needs nothing else."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.decisions import confusion_matrix, risk_coverage
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.summary import bootstrap_for, top_label_bins
from hf_calib.reporting import plots, tables
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import findings, verdicts

_RELIABILITY = (
    "Each point is a bin of confidence, with the 95% interval of its accuracy. "
    "On the diagonal, confidence can be taken at its word."
)
_RISK = "The error rate if the model answered only where it is most confident."


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str = ""
    picture: bytes | None = None
    table: tables.Table | None = None
    is_prose_table: bool = False


def diagram_of(analysis: Analysis) -> bytes:
    repaired = {tables.REPAIR_NAMES[name]: each.reliability for name, each in analysis.repaired.items()}
    return plots.reliability_diagram({"as predicted": analysis.raw.reliability, **repaired})


def report_page(
    title: str, analysis: Analysis, history: Sequence[Mapping[str, Any]] = (), more: Sequence[Section] = ()
) -> str:
    found = analysis.predictions
    how = (
        "a seeded bootstrap over sentences"
        if found.is_tokens
        else "Wilson's method for rates, and otherwise a seeded bootstrap"
    )
    sections = [
        Section("Reliability", _RELIABILITY, diagram_of(analysis)),
        Section(
            "Figures",
            f"Intervals come from {how}. Calibration errors use {analysis.num_bins} bins. "
            "Noise inflates them, and their intervals allow for that.",
            table=tables.metrics_table(analysis),
        ),
        Section(
            "Training",
            "The loss includes smoothing and any other terms. NLL is against the hard labels.",
            plots.training_curves(history),
        ),
        *more,
    ]
    if found.is_tokens:
        caution = (
            "Rare tokens are hard whatever the model believes, so expect a gap at the rare end even from a "
            "calibrated model."
        )
        sections.append(Section("By position and frequency", caution, plots.calibration_by_token(found)))
    if analysis.sweep is not None and analysis.threshold is not None:
        picture: bytes | None = plots.threshold_sweep(analysis.sweep, analysis.threshold)
        sections.append(
            Section("Threshold", "Every threshold on the validation data.", picture, tables.sweep_table(analysis))
        )
    sections.append(
        Section(
            "Risk and coverage", _RISK, plots.risk_coverage_curves({"": risk_coverage(found.confidence, found.correct)})
        )
    )
    if not found.is_tokens:
        is_large = found.num_classes > tables.MOST_CLASSES_IN_MATRIX
        picture = (
            plots.confusion_picture(confusion_matrix(found.labels, analysis.decided, found.num_classes))
            if is_large
            else None
        )
        sections.append(Section("Confusion", "", picture, tables.confusion_table(analysis), is_large))
    sections.append(
        Section(
            "Most confident mistakes",
            "Some may be wrong labels, or other right answers.",
            table=tables.mistakes_table(found),
            is_prose_table=True,
        )
    )
    if analysis.per_class:
        sections.append(Section("By class", table=tables.class_table(analysis)))
    return render(title, findings(analysis), sections)


def comparison_page(title: str, comparison: Comparison, sides: Mapping[str, Predictions], num_bins: int) -> str:
    bins = {name: top_label_bins(each, bootstrap_for(each), num_bins).reliability() for name, each in sides.items()}
    curves = {name: risk_coverage(each.confidence, each.correct) for name, each in sides.items()}
    sections = [
        Section(
            "Paired differences",
            "Both sides are resampled together, example by example.",
            table=tables.comparison_table(comparison),
        ),
        Section("Reliability", _RELIABILITY, plots.reliability_diagram(bins)),
        Section("Risk and coverage", _RISK, plots.risk_coverage_curves(curves)),
    ]
    return render(title, verdicts(comparison), sections)


def render(title: str, findings: Sequence[str], sections: Sequence[Section]) -> str:
    environment = Environment(
        loader=PackageLoader("hf_calib.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    filled = [section for section in sections if section.picture or len(section.table or ()) > 1]
    return environment.get_template("report.html").render(title=title, findings=findings, sections=filled)
