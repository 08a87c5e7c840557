"""Score the rows that belong to no class: with the run's model, or from a file of another model's outputs."""

from functools import partial
from pathlib import Path

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.formats import FileFormat
from hf_calib.io.prediction_files import read_unlabelled_outputs
from hf_calib.reporting.results import Results
from hf_calib.run.promises import NEEDS_OUT_OF_SCOPE_FILE, OutOfScope
from hf_calib.run.task import Task

_OUTPUT_SUFFIXES = (".npz", ".npy")


def _form_of(request: Request) -> FileFormat:
    return FileFormat(getattr(request, "encoding", "utf-8"))


def check_out_of_scope(task: Task, request: Request) -> None:
    """Before training, so that a missing or unreadable file does not cost the run its report."""
    if request.out_of_scope_file is None:
        if request.out_of_scope_share:
            raise InputError(NEEDS_OUT_OF_SCOPE_FILE)
    elif (path := Path(request.out_of_scope_file)).suffix.lower() not in _OUTPUT_SUFFIXES:
        task.open_inputs(path, None, _form_of(request))


def out_of_scope_scorer(task: Task, results: Results, request: Request) -> OutOfScope | None:
    if request.out_of_scope_file is None:
        return None
    path = Path(request.out_of_scope_file)
    if path.suffix.lower() in _OUTPUT_SUFFIXES:
        return partial(_of_outputs, task, results, path)
    if results.record is None:
        raise InputError(
            "Without a run there is no model to score --out_of_scope_file. Give its logits as .npz or .npy."
        )
    from hf_calib.run.answering import out_of_scope_scores

    return partial(out_of_scope_scores, task, results.path, path, _form_of(request))


def _of_outputs(task: Task, results: Results, path: Path, calibration: Calibration) -> np.ndarray:
    rows, validation = read_unlabelled_outputs(path), results.predictions["validation"]
    if validation.is_grouped or rows.num_classes != validation.num_classes:
        raise InputError(
            f"{path} has {rows.num_classes} classes, and the validation data others. Give the same model's outputs."
        )
    answers = task.answers(rows, calibration)
    assert answers is not None
    return answers.confidence
