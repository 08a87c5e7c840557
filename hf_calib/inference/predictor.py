"""A loaded model that answers with its chance of being right."""

import logging
import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_calib.calibration.drift import FEWEST_TO_JUDGE, Observation, drift_in
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.inference import checking
from hf_calib.inference.answering import Answering, answer_columns
from hf_calib.inference.labelling import Truths, truths_in
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.graders import Grader
from hf_calib.runs.run import Run
from hf_calib.runs.saved import SavedModel
from hf_calib.tasks.overlap import training_fingerprints
from hf_calib.tasks.task import Task
from hf_calib.types import Cell, Examples, Json

logger = logging.getLogger(__name__)

_RECENT_ROWS = 500


class Predictor:
    """Get one from `load`. Threads may share it: their calls take turns.

    Example:
        predictor = hf_calib.load("models/tickets")
        predictor.predict(["My card was charged twice."])
    """

    def __init__(self, task: Task, saved: SavedModel, calibration: Calibration, folder: Path) -> None:
        self.task, self.saved, self.calibration, self._folder = task, saved, calibration, folder
        self._turn = threading.Lock()
        self._recent: deque[Observation] = deque(maxlen=_RECENT_ROWS)
        self._rows_since_look, self._has_drifted = 0, False

    @classmethod
    def of_run(
        cls,
        run: Run,
        request: Request,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> "Predictor":
        """`settings` replace the task's stored ones, unless they are None."""
        if batch_size is not None and batch_size < 1:
            raise InputError("--batch_size must be at least 1.")
        task, saved, results = run.load(request, device, dtype)
        if saved.processor is None:
            raise InputError(
                f"predict runs a model that was saved with its tokenizer or processor. {run.path} holds a "
                f"{type(saved.model).__name__} alone."
            )
        task = replace(task, **{name: value for name, value in settings.items() if value is not None})
        saved.batch_size = batch_size
        return cls(saved.ready_for(task), saved, results.calibration, run.path)

    @property
    def columns(self) -> Json:
        """The names and Arrow types of what `predict` adds to a row."""
        return answer_columns(self.task, self.saved, self.calibration)

    def answering(self, inputs: Inputs, shows_progress: bool = False) -> Answering:
        return Answering(self.task, self.saved, self.calibration, inputs, shows_progress)

    def _inputs(self, rows: Examples) -> Inputs:
        """A path alone is one row, such as an image, and no file of rows."""
        return self.task.open_inputs([rows] if isinstance(rows, Path) else rows)

    def predict(self, rows: Examples, *, tighten: bool = True) -> list[Json]:
        """A dict for each row, with its own cells and the columns that `hf-calib predict` adds.

        Args:
            rows: Texts, images, conversations or dicts; a DataFrame; or a Dataset. One alone is one row.
            tighten: Accept nothing where these rows are 100 or more, and have clearly drifted.
        """
        columns, answering = self.columns, self.answering(self._inputs(rows))
        with self._turn:
            answered = [pair for chunk in answering.decided(withholds_on_drift=tighten) for pair in chunk]
            if len(answered) < FEWEST_TO_JUDGE:
                self._remember(answering.observations)
        if answering.moved:
            logger.warning(answering.remarks("reason")[0])
        return [cells | {name: answer.get(name) for name in columns} for cells, answer in answered]

    def drift(self) -> Json:
        """Whether the latest 500 rows of the calls to `predict` with fewer than 100 rows have drifted.

        Returns:
            The `verdict` of `check` without labels, with its `why`, what has `moved`, and the number of `rows`.
        """
        with self._turn:
            recent = list(self._recent)
        moved = self._drift_in(recent)
        verdict, why = checking.by_drift(moved)
        return {"verdict": verdict, "why": why, "moved": moved or [], "rows": len(recent)}

    def _drift_in(self, rows: Sequence[Observation]) -> list[str] | None:
        return drift_in(rows, self.calibration.curve, self.calibration.abstention, self.saved.record.familiarity)

    def _remember(self, rows: Sequence[Observation]) -> None:
        """Every 100 rows it looks for drift, and warns when that begins."""
        self._recent += rows
        self._rows_since_look += len(rows)
        if self._rows_since_look >= FEWEST_TO_JUDGE:
            if (moved := self._drift_in(list(self._recent))) and not self._has_drifted:
                logger.warning(f"The recent requests have drifted, so no promise covers them. {' '.join(moved)}")
            self._rows_since_look, self._has_drifted = 0, bool(moved)

    def check(self, rows: Examples, labels: Sequence[Cell] | None = None) -> Json:
        """What `hf-calib check --json` prints, with its `verdict`: holds, broken, drifted, no drift seen, cannot tell.

        Args:
            labels: The right answer for each row, or None where it is unknown. By default the rows' own, if any.
        """
        inputs = self._inputs(rows)
        if labels is not None and len(labels) != inputs.size:
            raise InputError(f"There are {inputs.size:,} rows and {len(labels):,} labels. Give one for each.")
        truths = truths_in(self.task, inputs) if labels is None else Truths([*map(_none_for_nan, labels)])
        return self.check_inputs(inputs, truths)

    def check_inputs(
        self, inputs: Inputs, truths: Truths | None, grader: Grader | None = None, shows_progress: bool = False
    ) -> Json:
        training = partial(training_fingerprints, self._folder)
        with self._turn:
            return checking.check(self.answering(inputs, shows_progress), truths, training, grader)


def load(
    path_or_repo: str | Path,
    *,
    revision: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> Predictor:
    """A run, an export or a repository on the Hub, ready to answer. By default it goes on any accelerator.

    Example:
        answer, = hf_calib.load("models/tickets").predict("My card was charged twice.")
        print(answer["prediction"], answer["p_correct"], answer["accepted"])
    """
    return Predictor.of_run(Run.open(path_or_repo, revision), Request(), device=device, dtype=dtype)


def _none_for_nan(label: Cell) -> Cell:
    """A DataFrame has NaN in its blank cells."""
    return None if isinstance(label, float) and math.isnan(label) else label
