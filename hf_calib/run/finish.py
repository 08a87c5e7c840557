"""Every run ends here: a recipe, `save_report`, `report` and `export`. So a folder's parts always agree."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hf_calib.io.atomic import json_text
from hf_calib.io.folder import CARD_NAME, REPORT_NAME, RESULTS_NAME, SECOND_CARD_NAME, SUSPECTS_NAME, RunFolder
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.card import DIAGRAM_NAME, Use, card_text
from hf_calib.reporting.page import Section, added_sections, diagram_of, rendered
from hf_calib.reporting.results import Results
from hf_calib.reporting.suspects import Pictures, write_suspects
from hf_calib.run.analysis import analyse, stored_figures
from hf_calib.run.report import report_page
from hf_calib.run.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extras:
    """What only some endings have.

    Attributes:
        sections: A recipe's own, for the page. None keeps those of the page that is there.
        pictures: The images of the reported split, to show beside doubtful labels.
        write_model: Writes weights into the same commit. The folder is then one to publish, and quotes no row.
        repository: Where the card says that the model is.
    """

    sections: Sequence[Section] | None = None
    pictures: Pictures | None = None
    write_model: Callable[[Path], None] | None = None
    repository: str | None = None


class Finished(NamedTuple):
    """Without a measured split there is no `analysis`, and no `diagram` for the card."""

    results: Results
    analysis: Analysis | None
    diagram: bytes | None


def finish(task: Task, results: Results, extras: Extras | None = None, folder: RunFolder | None = None) -> Finished:
    """Write the record, the results, the page and the card, all or none, into `folder` or else `results.path`."""
    assert results.record is not None
    extras, folder = extras or Extras(), folder or RunFolder(results.path)
    analysis = analyse(task, results) if results.split else None
    record = replace(results.record, calibration=results.calibration)
    results = replace(results, record=record, figures=stored_figures(task, results, analysis))
    is_export = extras.write_model is not None
    replaced = [
        DIAGRAM_NAME,
        SECOND_CARD_NAME,
        REPORT_NAME,
        SUSPECTS_NAME,
        *(folder.files("model") if is_export else ()),
    ]
    with folder.saving("model", "the export" if is_export else "the results", replaced) as staging:
        if extras.write_model is not None:
            extras.write_model(staging)
        record.write(staging)
        (staging / RESULTS_NAME).write_text(json_text(results.figures), encoding="utf-8")
        if analysis is not None:
            _write_page(staging, task, replace(analysis, suspects=None) if is_export else analysis, extras)
        diagram = diagram_of(analysis) if analysis else None
        write_card(staging, folder, task, results, diagram, extras.repository)
        for name in (RESULTS_NAME, REPORT_NAME, SUSPECTS_NAME):
            if folder.is_foreign(name):
                (staging / name).unlink(missing_ok=True)
    return Finished(results, analysis, diagram)


def _write_page(staging: Path, task: Task, analysis: Analysis, extras: Extras) -> None:
    results = analysis.results
    if analysis.suspects:
        write_suspects(staging / SUSPECTS_NAME, analysis.suspects)
    added = added_sections(results.path / REPORT_NAME) if extras.sections is None else rendered(extras.sections)
    title = f"{results.path.absolute().name}, on the {results.split} data"
    text = report_page(title, task, analysis, added, extras.pictures, quotes_rows=extras.write_model is None)
    (staging / REPORT_NAME).write_text(text, encoding="utf-8")


def write_card(
    staging: Path, folder: RunFolder, task: Task, results: Results, diagram: bytes | None, repository: str | None
) -> None:
    """A README or a picture of the user's own stays as it is."""
    name = CARD_NAME
    if folder.is_foreign(CARD_NAME):
        name = SECOND_CARD_NAME
        logger.warning(f"{folder.path / CARD_NAME} is not hf_calib's, or was edited. The card goes to {name}.")
    folder.refuse_foreign([name])
    if has_diagram := diagram is not None and not folder.is_foreign(DIAGRAM_NAME):
        (staging / DIAGRAM_NAME).write_bytes(diagram or b"")
    use = Use(
        task.hub_task,
        task.usage,
        task.can_fold,
        task.card_notes(results.calibration),
        task.accepting_code(results.calibration),
    )
    (staging / name).write_text(card_text(results, use, has_diagram, repository), encoding="utf-8")
