"""The report as one HTML file that needs nothing else."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_calib.io.atomic import is_our_page
from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.decisions import risk_coverage
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Sentences
from hf_calib.reporting import plots, tables
from hf_calib.reporting.analysis import Analysis, reliability_of
from hf_calib.reporting.suspects import Pictures, Suspect, suspects_table, thumbnails
from hf_calib.reporting.tables import Table

_RELIABILITY = (
    "Rows are grouped by what the model said, and each point shows what then happened. On the dashed diagonal, the "
    "model can be taken at its word. The band is the 95% interval, and the bars below count the rows."
)
# In pages that were stored before such sections were marked.
_ADDED_WITHOUT_A_MARK = ("Margin and sensitivity", "Under corruptions", "Between two images", "Teacher and student")
_RISK = "The error rate if the model answered only where it is most confident, and left the rest to a person."


class ShownText(NamedTuple):
    """A generated text: whether it is right, its words with each one's chance, and the texts that go beside it."""

    verdict: str
    words: list[tuple[str, float]]
    beside: dict[str, str]


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str = ""
    picture: bytes | None = None
    table: tables.Table | None = None
    is_prose_table: bool = False
    # Several, which sit side by side where there is room.
    pictures: Sequence[bytes] = ()
    # The table's last column is a sentence about each row, and goes under its name.
    explains_rows: bool = False
    # A small PNG for each row of the table, in a column before the others.
    thumbnails: Sequence[bytes] = ()
    # It shows rows of the user's data, which an export's page must not.
    quotes_rows: bool = False
    texts: Sequence[ShownText] = ()
    # For each row and cell of the table: how darkly to shade it, from 0 to 1.
    shades: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    command: str = ""


def diagram_of(analysis: Analysis) -> bytes:
    versions = {title: measured.reliability for title, measured in tables.versions(analysis).items()}
    return plots.reliability_diagram(versions, analysis.raw.measures.judges_positives)


def suspects_section(suspects: list[Suspect], pictures: Pictures | None) -> Section:
    return Section(
        "Labels worth a second look",
        "The model did not train on these rows, and finds another class far likelier. The most doubtful come first.",
        table=suspects_table(suspects),
        is_prose_table=True,
        thumbnails=thumbnails(suspects, pictures),
        quotes_rows=True,
    )


def sentence_section(sentences: Sentences) -> Section:
    explanation = "The mean quality of the sentences that are kept, as the least confident are dropped."
    return Section("Confidence of whole sentences", explanation, plots.kept_quality(sentences))


def mistakes_section(table: Table) -> Section:
    explanation = "Some may be wrong labels, or other right answers."
    return Section("Most confident mistakes", explanation, table=table, is_prose_table=True, quotes_rows=True)


def calibration_sections(analysis: Analysis, title_prefix: str = "") -> list[Section]:
    """The reliability of each version of the probabilities, and what is decided on them."""
    diagrams = [
        plots.reliability_diagram({name: figures.reliability}, figures.measures.judges_positives, first_colour=number)
        for number, (name, figures) in enumerate(tables.versions(analysis).items())
    ]
    sections = [Section(f"{title_prefix}Does it happen as often as it says?", _RELIABILITY, pictures=diagrams)]
    if analysis.slices:
        order = "accuracy" if analysis.sliced_by == "class" else "ECE"
        explanation = f"Worst first, by {order}. Noise inflates the ECE of a small slice, so go by its interval."
        for number, (title, table) in enumerate(tables.slice_tables(analysis).items()):
            sections.append(Section(title, "The same slices." if number else explanation, table=table))
    sections.append(_risk_section(analysis))
    if analysis.sets is not None:
        sections.append(Section("Sets of classes", table=tables.set_sizes_table(analysis.sets.sizes)))
    return sections


def _risk_section(analysis: Analysis) -> Section:
    """The risk-coverage curve: of whole answers where those were judged, with the refused ones last."""
    shipped, abstention, judged = analysis.shipped, analysis.abstention, analysis.judged.get("answers")
    marks = (abstention.promise.max_error, float(abstention.accepted.mean())) if abstention else None
    if judged is None:
        curve = risk_coverage(shipped.confidence, shipped.correct)
    else:
        curve = risk_coverage(np.where(judged.answers.refused, -1, judged.p_correct), judged.answers.right)
    area = "" if shipped.is_grouped else f" The area under it is {curve.area:.4f}; lower is better."
    return Section("Risk and coverage", _RISK + area, plots.risk_coverage_curves({"": curve}, marks))


def closing_sections(analysis: Analysis, explained: Sequence[str]) -> list[Section]:
    """`explained` are the measures whose meaning the page has given already."""
    is_grouped, num_bins = analysis.predictions.is_grouped, analysis.raw.measures.num_bins
    method = "a bootstrap over whole rows" if is_grouped else "Wilson's method for rates, and otherwise a bootstrap"
    return [
        Section(
            "How the repair was chosen",
            "Each candidate was scored on validation rows that it was not fitted on; lower is better. One further "
            "down is chosen only if it is clearly better.",
            table=tables.candidates_table(analysis),
        ),
        Section(
            "Training",
            "The loss includes smoothing and any other terms. NLL is against the true labels alone.",
            pictures=plots.training_curves(analysis.results.history),
        ),
        Section(
            "Every figure",
            f"Intervals come from {method}. Calibration errors use {num_bins} bins. Noise inflates them, and their "
            "intervals allow for that.",
            table=tables.metrics_table(analysis),
        ),
        Section("What the measures mean", table=tables.glossary(analysis, explained), is_prose_table=True),
    ]


def comparison_page(title: str, comparison: Comparison, sides: Mapping[str, Measures], verdicts: list[str]) -> str:
    bins = {name: reliability_of(each) for name, each in sides.items()}
    curves = {
        name: risk_coverage(each.predictions.confidence, each.predictions.correct) for name, each in sides.items()
    }
    sections = [
        Section(
            "Paired differences",
            "Both sides are resampled together, example by example.",
            table=tables.comparison_table(comparison),
        ),
        Section(
            "Reliability",
            _RELIABILITY,
            plots.reliability_diagram(bins, all(side.judges_positives for side in sides.values())),
        ),
        Section("Risk and coverage", _RISK, plots.risk_coverage_curves(curves)),
    ]
    return render(title, verdicts, sections)


def _template(name: str) -> Any:
    environment = Environment(
        loader=PackageLoader("hf_calib.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(name)


def sections_html(sections: Sequence[Section]) -> list[str]:
    """The HTML inside each section that has something to show."""
    filled = (
        section
        for section in sections
        if section.picture or section.pictures or section.texts or len(section.table or ()) > 1
    )
    template = _template("section.html")
    return [template.render(section=section) for section in filled]


def added_sections(page: Path) -> list[str]:
    """What a recipe added to the page that is there. Only the model could make those again."""
    text = page.read_text("utf-8") if page.is_file() and is_our_page(page) else ""
    return [
        content
        for mark, content in re.findall(r'<section( class="added")?>\n(.*?)</section>', text, re.DOTALL)
        if mark or any(f"<h2>{title}</h2>" in content for title in _ADDED_WITHOUT_A_MARK)
    ]


def render(
    title: str,
    findings: Sequence[str | Finding],
    sections: Sequence[Section],
    notes: Sequence[str] = (),
    added: Sequence[str] = (),
    status: Finding | None = None,
    leading: Sequence[Section] = (),
) -> str:
    """A whole page. `status` and the `leading` sections head it, and `added` has a recipe's sections as HTML."""
    listed = [Finding("", finding) if isinstance(finding, str) else finding for finding in findings]
    return _template("report.html").render(
        title=title,
        findings=listed,
        sections=sections_html(sections),
        notes=notes,
        added=added,
        status=status,
        leading=sections_html(leading),
    )
