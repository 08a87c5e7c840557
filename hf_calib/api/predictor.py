"""A loaded model that answers with its chance of being right."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.formats import FileFormat
from hf_calib.io.in_memory import inputs_in_memory
from hf_calib.io.unlabelled import Inputs
from hf_calib.reporting.results import Results
from hf_calib.run import checking
from hf_calib.run.answering import Answering, answer_columns
from hf_calib.run.fitting import fit
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.out_of_scope import out_of_scope_scorer
from hf_calib.run.saved import SavedModel, open_run
from hf_calib.run.task import Task
from hf_calib.run.truths import Truths, truths_in
from hf_calib.tasks import task_of_model

logger = logging.getLogger(__name__)


class Predictor:
    """Get one from `load`. Threads may share it: their calls take turns.

    Example:
        predictor = hf_calib.load("models/tickets")
        predictor.predict(["My card was charged twice."])
    """

    def __init__(self, task: Task, saved: SavedModel, run: Results) -> None:
        self.task, self.saved, self.run, self.calibration = task, saved, run, run.calibration
        self._turn = threading.Lock()

    @classmethod
    def of_run(
        cls,
        run: Results,
        request: Request,
        *,
        device: Any = None,
        dtype: Any = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> "Predictor":
        """`settings` replace the task's stored ones, unless they are None."""
        if batch_size is not None and batch_size < 1:
            raise InputError("--batch_size must be at least 1.")
        task, saved, run = loaded_run(run, request, device, dtype)
        if saved.processing_class is None:
            raise InputError(
                f"predict runs a model that was saved with its tokenizer or processor. {run.path} holds a "
                f"{type(saved.model).__name__} alone."
            )
        task = replace(task, **{name: value for name, value in settings.items() if value is not None})
        task.prepare(saved, run.predictions.get("validation"))
        saved.collator, saved.batch_size = task.collator(saved), batch_size
        return cls(task, saved, run)

    @property
    def columns(self) -> dict[str, Any]:
        """The names and Arrow types of what `predict` adds to a row."""
        return answer_columns(self.task, self.saved, self.calibration)

    def open(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        return self.task.open_inputs(path, columns, form)

    def answering(self, inputs: Inputs, shows_progress: bool = False) -> Answering:
        return Answering(self.task, self.saved, self.calibration, inputs, shows_progress)

    def _inputs(self, rows: Any) -> Inputs:
        inputs = inputs_in_memory(rows, self.task.usual_columns(), self.task.role)
        more = self.task.joined_columns if len(inputs.table.header) > 1 else None
        return self.task.with_further_columns(inputs, more or ())

    def predict(self, rows: Any, *, tighten: bool = True) -> list[dict[str, Any]]:
        """A dict for each row, with its own cells and the columns that `hf-calib predict` adds.

        Args:
            rows: Texts, images, conversations or dicts; a DataFrame; or a Dataset. One alone is one row.
            tighten: Where 100 rows or more have clearly drifted, accept fewer.
        """
        columns, answering = self.columns, self.answering(self._inputs(rows))
        with self._turn:
            answered = [pair for chunk in answering.decided(tightens=tighten) for pair in chunk]
        if answering.moved:
            logger.warning(answering.remarks("reason")[0])
        return [cells | {name: answer.get(name) for name in columns} for cells, answer in answered]

    def check(self, rows: Any, labels: Sequence[Any] | None = None) -> dict[str, Any]:
        """What `hf-calib check --json` prints, with its `verdict`: holds, broken, drifted or cannot tell.

        Args:
            labels: The right answer for each row, or None where it is unknown. By default the rows' own, if any.
        """
        inputs = self._inputs(rows)
        if labels is not None and len(labels) != inputs.size:
            raise InputError(f"There are {inputs.size:,} rows and {len(labels):,} labels. Give one for each.")
        answering = self.answering(inputs)
        truths = truths_in(answering) if labels is None else Truths([None if each != each else each for each in labels])
        with self._turn:
            return checking.check(answering, truths)


def loaded_run(
    run: Results, request: Request, device: Any = None, dtype: Any = None
) -> tuple[Task, SavedModel, Results]:
    """Its task, its model, and the run with what the request asks for on top of what is stored."""
    disable_progress_bar()
    saved = SavedModel.load(run.path, device, dtype)
    task = task_of_model(ModelInfo.of(saved.model), saved.record.task)
    run = replace(run, record=saved.record, calibration=saved.record.calibration)
    return (
        task,
        saved,
        replace(run, calibration=fit(task, run, request, out_of_scope=out_of_scope_scorer(task, run, request))),
    )


def load(path_or_repo: str | Path, *, revision: str | None = None, device: Any = None, dtype: Any = None) -> Predictor:
    """A run, an export or a repository on the Hub, ready to answer. By default it goes on any accelerator.

    Example:
        answer, = hf_calib.load("models/tickets").predict("My card was charged twice.")
        print(answer["prediction"], answer["p_correct"], answer["accepted"])
    """
    return Predictor.of_run(open_run(path_or_repo, revision), Request(), device=device, dtype=dtype)
