"""`hf-calib calibrate`. It finds the model's task, and runs that task's recipe without training."""

from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.formats import FileFormat
from hf_calib.io.tables import is_table, open_table
from hf_calib.run.fitting import with_earlier_guarantees
from hf_calib.run.inference import local_folder
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.task import Task
from hf_calib.tasks import task_of_model
from hf_calib.tasks.prompted.task import PromptedClasses
from hf_calib.trainer.flags import as_flags

_FILES_TO_TELL_BY = ["*config.json", "calibration.json", "calibration/*"]
_SUMMARY_NAMES = ("summary", "highlights", "abstract")


def calibrate(flags: Namespace) -> None:
    if not flags.validation_file and "--dataset_name" not in flags.rest:
        raise InputError("Give --validation_file: labelled rows that the model was not trained on.")
    folder = local_folder(flags.model, _FILES_TO_TELL_BY)
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"{flags.model} has no config.json, so it is no model. Give a run, an export or a Hub model.")
    record = Record.find(folder)
    task = task_of_model(ModelInfo.of_folder(folder), record.task if record else {})
    given = {word[2:].partition("=")[0].replace("-", "_") for word in flags.rest if word.startswith("--")}
    is_prompted = bool(given & {"labels", "prompt"}) or (isinstance(task, PromptedClasses) and not flags.task)
    recipe = "" if is_prompted else flags.task or (task.recipe if record else _by_the_data(task.recipe, flags, given))
    if not (recipe or is_prompted):
        raise InputError(
            f"The config of {flags.model} does not say what it does. Name a task with --task, or train it first."
        )

    stored = _promises(record)
    if recipe == task.recipe:
        stored |= task.recipe_flags() | _data_flags(task, flags, given)
    own = {
        "model_name_or_path": flags.model,
        "do_train": False,
        "validation_file": flags.validation_file,
        "test_file": flags.test_file,
    }
    settings = {
        name: value
        for name, value in (stored | own | {"output_dir": flags.output_dir}).items()
        if value is not None and name not in given
    }
    words = [*as_flags(settings), *flags.rest]
    if is_prompted:
        import_module("hf_calib.tools.prompted").calibrate_prompted(words)
    else:
        import_module(f"hf_calib.recipes.{recipe.replace('-', '_')}").main(words)


def _promises(record: Record | None) -> dict[str, Any]:
    """Those that the model has are set again, on the fresh rows."""
    request = with_earlier_guarantees(Request(), record.calibration) if record else Request()
    names = ("max_error", "confidence_level", "coverage", "set_score", "sets_by_class", "out_of_scope_share")
    flags = {name: getattr(request, name) for name in names if getattr(request, name) != getattr(Request, name)}
    if record and (rule := record.calibration.threshold_rule) and rule.guaranteed_at:
        flags |= {"min_recall": rule.min_recall, "min_precision": rule.min_precision}
    return flags


def _header_of(flags: Namespace, given: set[str]) -> list[str]:
    """Empty where the validation data is no table."""
    path = Path(flags.validation_file or "")
    if not path.is_file() or not is_table(path) or given & {"encoding", "column_names"}:
        return []
    return open_table(path, lambda names: sum(map(bool, names)) > 1, FileFormat()).header


def _data_flags(task: Task, flags: Namespace, given: set[str]) -> dict[str, Any]:
    """As in training. A table that lacks a column may have the usual one, but a class could then mean anything."""
    if not task.data_flags and not task.group_column:
        return {}
    header = _header_of(flags, given)

    def is_lacking(columns: str | list[str]) -> bool:
        names = [columns] if isinstance(columns, str) else columns
        # A number is a place in a file without a header, and a dot leads into a nested cell.
        return bool(header) and not all(
            name.isdecimal() or candidates(header, [name, name.partition(".")[0]]) for name in names
        )

    if task.group_column and "group_column" not in given and is_lacking(task.group_column):
        raise InputError(
            f"The model's rows were grouped by {task.group_column!r}, and the validation data has no such column. "
            "Add it, or if these rows are independent, give --group_column none."
        )
    kept = {
        flag: value
        for flag, value in (task.data_flags or {}).items()
        if flag == "label_column" or not (flag.endswith(("_column", "_columns")) and is_lacking(value))
    }
    if given & (either := {"label_column", "indicator_columns"}):
        kept = {flag: value for flag, value in kept.items() if flag not in either}
    return kept | {"group_column": task.group_column}


def _by_the_data(recipe: str, flags: Namespace, given: set[str]) -> str:
    """One kind of model translates or summarises, and another completes prompts or chooses answers."""
    header = _header_of(flags, given)
    if recipe == "translate" and ("summary_column" in given or candidates(header, _SUMMARY_NAMES)):
        return "summarize"
    has_choices = candidates(header, ["choices", "options", "endings", "A"]) or given & {"choices_column", "method"}
    return "multiple-choice" if recipe == "language-model" and has_choices else recipe
