"""A run's folder. Every recipe and command that changes one ends in `Run.finish`, so its parts always agree."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text
from hf_calib.io.folder import (
    CARD_NAME,
    REPORT_NAME,
    RESULTS_NAME,
    SECOND_CARD_NAME,
    STATE_NAME,
    SUSPECTS_NAME,
    UNFINISHED_NAME,
    RunFolder,
    all_checkpoints,
)
from hf_calib.reporting.analysis import analyse, stored_figures
from hf_calib.reporting.card import DIAGRAM_NAME, Use, card_text
from hf_calib.reporting.kinds import reporter_for
from hf_calib.reporting.page import Section, added_sections, diagram_of, sections_html
from hf_calib.reporting.report import Reporter
from hf_calib.reporting.suspects import Pictures, write_suspects
from hf_calib.runs.fitting import fit, repair_of_an_export
from hf_calib.tasks.generation import Generation
from hf_calib.tasks.registry import ModelInfo, task_of_model
from hf_calib.tasks.seq2seq import Seq2Seq
from hf_calib.tasks.task import Task

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    import torch

    from hf_calib.runs.saved import SavedModel

_OF_MEASURED_WEIGHTS = (RESULTS_NAME, CARD_NAME, SECOND_CARD_NAME, DIAGRAM_NAME, "robustness.json")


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
    """Without a measured split there is no `reporter`, and no `diagram` for the card."""

    results: Results
    reporter: Reporter | None
    diagram: bytes | None


class Run:
    """The folder of a run or an export: its lock, whether it is finished, and reading and writing it as a whole."""

    def __init__(self, path: str | Path) -> None:
        self.path, self.files = Path(path), RunFolder(path)

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> Run:
        """A finished one, in a folder or on the Hub."""
        run = cls(local_folder(name, revision=revision))
        if Record.find(run.path) is None:
            raise InputError(
                f"{name} has no calibration.json, so it is no finished run. To calibrate a model from elsewhere, run: "
                f"hf-calib calibrate {name} --validation_file FILE --output_dir FOLDER"
            )
        run.refuse_unfinished()
        return run

    def locked(self) -> AbstractContextManager[None]:
        """Whoever will write to it holds this from before reading it."""
        return self.files.locked()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading it. Readers take no lock, since several may read at once, or be unable to write there."""
        self.files.recover()
        before = self._stamp()
        yield
        if self._stamp() != before:
            raise InputError(f"Another run changed {self.path} while it was being read. Try again once that has ended.")

    def _stamp(self) -> list[tuple[str, int, int]]:
        states = {name: (self.path / name).stat() for name in self.files.files("model", "result")}
        return [(name, state.st_ino, state.st_mtime_ns) for name, state in states.items()]

    def begin(self) -> None:
        """Before its model or its record is replaced. It then counts as unfinished until `finish`."""
        self.files.write(
            "result", UNFINISHED_NAME, "This run has not finished. hf_calib removes this file when it has.\n"
        )

    def refuse_unfinished(self) -> None:
        self.files.recover()
        if (self.path / UNFINISHED_NAME).exists():
            raise InputError(
                f"{self.path} is not finished: its run was stopped, or is still going. Run that command again, with "
                "--resume_from_checkpoint or --overwrite_output_dir. To keep its model as it is, run this, with the "
                "flags for any promise: "
                f"hf-calib calibrate {shlex.quote(str(self.path))} --validation_file FILE --output_dir FOLDER"
            )

    def measured_files(self) -> list[str]:
        """The files that say how the saved weights did on some rows, and so must not outlive them."""
        results = [name for name in self.files.files("result") if name not in (STATE_NAME, UNFINISHED_NAME)]
        return [*results, *_OF_MEASURED_WEIGHTS] if results else []

    def load(
        self,
        request: Request,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        splits: Iterable[str] = ("validation", "reserved"),
    ) -> tuple[Task, SavedModel, Results]:
        """Its task, its model, and its results with what the request asks for on top of what is stored.

        Only an earlier release's record, which lacks `p_correct`, has anything fitted unasked.
        """
        from hf_calib.runs.saved import SavedModel

        with self.unchanged():
            self.refuse_unfinished()
            saved, results = SavedModel.load(self.path, device, dtype), Results.load(self.path, splits=splits)
        task = task_of_model(ModelInfo.of(saved.model), saved.record.task)
        results = replace(results, record=saved.record, calibration=saved.record.calibration)
        if request != Request() or not results.calibration.correctness:
            fitted_on = {split: rows for split, rows in results.predictions.items() if split != "test"}
            results = replace(results, calibration=fit(task, replace(results, predictions=fitted_on), request))
        if isinstance(task, Seq2Seq) and not task.target_language and results.split:
            task = replace(task, target_language=results.shown.about.get("target_language", ""))
        return task, saved, results

    def finish(self, task: Task, results: Results, extras: Extras | None = None) -> Finished:
        """Write the record, the results, the page and the card, all or none."""
        assert results.record is not None
        extras, files = extras or Extras(), self.files
        reporter = reporter_of(task, results) if results.split else None
        analysis = reporter.analysis if reporter else None
        record = replace(results.record, calibration=results.calibration)
        results = replace(results, record=record, figures=stored_figures(results, analysis))
        replaced, what = [DIAGRAM_NAME, SECOND_CARD_NAME, REPORT_NAME, SUSPECTS_NAME, UNFINISHED_NAME], "the results"
        if extras.write_model is not None:
            replaced, what = [*replaced, *files.files("model")], "the export"
        with files.saving("model", what, replaced) as staging:
            if extras.write_model is not None:
                extras.write_model(staging)
            record.write(staging)
            (staging / RESULTS_NAME).write_text(json_text(results.figures), encoding="utf-8")
            if reporter is not None:
                _write_page(staging, reporter, extras)
            diagram = diagram_of(analysis) if analysis else None
            self.write_card(staging, task, results, diagram, extras.repository)
            for name in (RESULTS_NAME, REPORT_NAME, SUSPECTS_NAME):
                if files.is_foreign(name):
                    (staging / name).unlink(missing_ok=True)
        return Finished(results, reporter, diagram)

    def write_card(
        self, staging: Path, task: Task, results: Results, diagram: bytes | None, repository: str | None
    ) -> None:
        """A README or a picture of the user's own stays as it is."""
        name = CARD_NAME
        if self.files.is_foreign(CARD_NAME):
            name = SECOND_CARD_NAME
            logger.warning(f"{self.path / CARD_NAME} is not hf_calib's, or was edited. The card goes to {name}.")
        self.files.refuse_foreign([name])
        if has_diagram := diagram is not None and not self.files.is_foreign(DIAGRAM_NAME):
            (staging / DIAGRAM_NAME).write_bytes(diagram or b"")
        reporter, calibration = reporter_for(task.outputs), results.calibration
        notes, accepting = reporter.card_notes(calibration), reporter.accepting_code(calibration, task.pipeline_input)
        if isinstance(task, Generation) and task.desmooth:
            notes.append(
                "Its texts were generated with the smoothing undone (`--desmooth`), which `generate` alone does not do."
            )
        use = Use(task.hub_task, task.usage, task.can_fold, notes, accepting)
        (staging / name).write_text(card_text(results, use, has_diagram, repository), encoding="utf-8")

    def summary(self, finished: Finished) -> str:
        """What a recipe ends with."""
        if finished.reporter is None:
            return f"Saved in {self.path}: the model and its card."
        saved = f"Saved in {self.path}: the model, its card, and every figure in {REPORT_NAME}."
        if all_checkpoints(self.path):
            saved += " Only resuming needs its checkpoints."
        return "\n" + finished.reporter.brief(saved)


def reporter_of(task: Task, results: Results, flags: Sequence[str] = (), **options: Any) -> Reporter:
    """`flags` are those that a next command needs too, and `options` those of `analyse`."""
    analysis = analyse(task.outputs, results, repair_of_an_export(task, results.calibration), **options)
    return reporter_for(task.outputs)(analysis, task.can_fold, flags)


def _write_page(staging: Path, reporter: Reporter, extras: Extras) -> None:
    results, quotes_rows = reporter.analysis.results, extras.write_model is None
    if not quotes_rows:
        reporter.analysis.suspects = None
    if reporter.analysis.suspects:
        write_suspects(staging / SUSPECTS_NAME, reporter.analysis.suspects)
    added = added_sections(results.path / REPORT_NAME) if extras.sections is None else sections_html(extras.sections)
    title = f"{results.path.absolute().name}, on the {results.split} data"
    (staging / REPORT_NAME).write_text(reporter.page(title, added, extras.pictures, quotes_rows), encoding="utf-8")


def local_folder(name: str | Path, only: list[str] | None = None, revision: str | None = None) -> Path:
    """`name` if it is a folder, and otherwise a download of that repository's files, or of `only` some."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(str(name), revision=revision, allow_patterns=only, ignore_patterns=["*checkpoint*/*"])
        )
    except Exception as error:
        raise InputError(
            f"{str(name)!r} is no folder, and could not be fetched from the Hub. Give the run's folder."
        ) from error
