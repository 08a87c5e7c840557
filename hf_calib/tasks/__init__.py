"""The tasks, a folder for each, and how to find the one that a run, a model or a file of predictions has."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from hf_calib.errors import InputError

if TYPE_CHECKING:  # A recipe's flags are declared below this package, and `--help` must stay quick.
    from hf_calib.metrics.predictions import Predictions
    from hf_calib.reporting.results import Results
    from hf_calib.run.model_info import ModelInfo
    from hf_calib.run.task import Task


@cache
def _registry() -> dict[str, type[Task]]:
    from hf_calib.run.task import TASKS

    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}" + ".task" * module.ispkg)
    return TASKS


def _most_specific_first() -> list[type[Task]]:
    return sorted(_registry().values(), key=lambda task: -len(task.__mro__))


def _named(name: str) -> type[Task]:
    if name not in _registry():
        raise InputError(f"This run has the task {name!r}, which is unknown here. Import its class, or upgrade.")
    return _registry()[name]


def task_of_model(model: ModelInfo, settings: Mapping[str, Any]) -> Task:
    """`settings` is the `task` of its record, which names the task unless it is an older one."""
    fitting = (task for task in _most_specific_first() if task.runs(model, settings))
    return (_named(settings["name"]) if "name" in settings else next(fitting, _named("other"))).from_settings(settings)


def task_of_predictions(predictions: Predictions) -> Task:
    about = predictions.about
    fitting = (task for task in _most_specific_first() if task.made(predictions))
    return (_named(about["task"]) if "task" in about else next(fitting)).from_settings(about)


def task_of_results(results: Results) -> Task:
    from hf_calib.run.model_info import ModelInfo

    if results.record is not None:
        task = task_of_model(ModelInfo.of_folder(results.path), results.record.task)
        if "name" in results.record.task or (task.name != "other" and task.kind == results.shown.about.get("kind")):
            return task
    return task_of_predictions(results.shown)


def task_for(model: Any, **settings: Any) -> Any:
    """The task that suits a model, with these settings.

    Example:
        task = task_for(model, input_columns=["text"], max_length=256)
    """
    from hf_calib.run.model_info import ModelInfo

    return task_of_model(ModelInfo.of(model), settings)
