"""Load a finished run for `export` and `predict`."""

from dataclasses import replace

from transformers.utils.logging import disable_progress_bar

from hf_calib.calibration.request import Request
from hf_calib.reporting.results import Results
from hf_calib.run.fitting import fit
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.saved import SavedModel
from hf_calib.run.task import Task
from hf_calib.tasks import task_of_model


def loaded_run(run: Results, request: Request) -> tuple[Task, SavedModel, Results]:
    """Its task, its model, and the run with what the request asks for on top of what is stored."""
    disable_progress_bar()
    saved = SavedModel.load(run.path)
    task = task_of_model(ModelInfo.of(saved.model), saved.record.task)
    run = replace(run, record=saved.record, calibration=saved.record.calibration)
    return task, saved, replace(run, calibration=fit(task, run, request))
