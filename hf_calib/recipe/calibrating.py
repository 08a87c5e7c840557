"""`calibrate`: measure a model that is trained already on fresh rows, and write a run for it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.flags import FileFormat
from hf_calib.io.tables import is_table, open_table
from hf_calib.recipe.flags import configured
from hf_calib.recipe.recipe import Recipe
from hf_calib.recipe.robustness import add_robustness
from hf_calib.runs.fitting import with_earlier_guarantees
from hf_calib.runs.run import local_folder
from hf_calib.tasks.classification import ImageClasses, ImageLabels, Labels, TextClasses, TextLabels
from hf_calib.tasks.continuations import Choices, PromptedClasses
from hf_calib.tasks.generation import Tokens
from hf_calib.tasks.language_model import ChatModel, LanguageModel, MaskedLanguageModel
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.registry import RECIPE_TASKS, ModelInfo, Unknown, task_of_model
from hf_calib.tasks.seq2seq import SUMMARY_NAMES, Summary
from hf_calib.tasks.task import Task
from hf_calib.tasks.translation import Translation
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.types import Json

_FILES_TO_TELL_BY = ["*config.json", "calibration.json", "calibration/*"]
# The tasks that another one's `load_model` gives, where the data or the model calls for them.
_LOADED_BY: dict[type[Task], type[Task]] = {
    TextLabels: TextClasses,
    ImageLabels: ImageClasses,
    ChatModel: LanguageModel,
    MaskedLanguageModel: LanguageModel,
}


def calibrate(
    model: str | Path,
    validation: str | Path | None = None,
    *,
    test: str | Path | None = None,
    output_dir: str | Path = "runs/calibrate",
    task: str | type[Task] | None = None,
    **flags: Any,
) -> Json:
    """Give a model a repair, a chance of being right and any promise. Promises that it has are set again.

    Args:
        model: A run, an export, or a model in a folder or on the Hub.
        validation: A file of labelled rows that it was not trained on. Or give `dataset_name`.
        test: More such rows, to report on.
        task: A recipe's name, such as "translate", or a task of your own. By default it follows from the model.
        flags: Those of that recipe, such as `max_error` or `text_column`.

    Returns:
        What `all_results.json` holds.

    Example:
        hf_calib.calibrate("models/tickets", "fresh.csv", output_dir="runs/again", max_error=0.05)
    """
    given = flags | {"validation_file": validation, "test_file": test, "output_dir": output_dir}
    given = {
        name: str(value) if isinstance(value, Path) else value for name, value in given.items() if value is not None
    }
    kind, stored = task_to_calibrate(model, validation, task, given.keys())
    settings = stored | {"model_name_or_path": str(model), "do_train": False} | given
    options, args = configured(kind.options, settings, lambda options: {})
    with Recipe(options, args) as recipe:
        data = recipe.arrange(kind.load_dataset(options))
        loaded = kind.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = CalibTrainer(
            loaded.model,
            args,
            encoded.collator,
            encoded.train,
            encoded.validation,
            loaded.processor,
            compute_metrics=encoded.compute_metrics,
            prior=encoded.prior,
        )
        recipe.train(trainer, loaded.task, encoded)
        if isinstance(options, ImageOptions):
            add_robustness(recipe, options)
        return recipe.save_report()


def task_to_calibrate(
    model: str | Path, validation: str | Path | None, asked: str | type[Task] | None, given: Collection[str]
) -> tuple[type[Task], Json]:
    """The model's task, and the flags that follow from its record. `given` names the user's own."""
    if validation is None and "dataset_name" not in given:
        raise InputError("Give --validation_file: labelled rows that the model was not trained on.")
    folder = local_folder(model, _FILES_TO_TELL_BY)
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"{model} has no config.json, so it is no model. Give a run, an export or a Hub model.")
    record = Record.find(folder)
    earlier = task_of_model(ModelInfo.of_folder(folder), record.task if record else {})
    kind = own = _LOADED_BY.get(type(earlier), type(earlier))
    if {"labels", "prompt"} & {*given}:
        kind = PromptedClasses
    elif isinstance(asked, str) and asked not in RECIPE_TASKS:
        raise InputError(f"There is no task {asked!r}. Choose from {', '.join(RECIPE_TASKS)}.")
    elif asked is not None:
        kind = RECIPE_TASKS[asked] if isinstance(asked, str) else asked
    elif record is None:
        kind = _by_the_data(own, _header_of(validation, given), given)
    if kind is Unknown and "For" in (architecture := ModelInfo.of_folder(folder).classes[0]):
        raise InputError(f"{model} is a {architecture}, which is not supported. These are: {', '.join(RECIPE_TASKS)}.")
    if kind in (Task, Unknown, Labels, Tokens):
        raise InputError(
            f"The config of {model} does not say what it does. Name a task with --task, or train it first."
        )
    flags = _promises(record)
    if kind is own:
        flags |= earlier.flags() | _data_flags(earlier, validation, given)
    return kind, {name: value for name, value in flags.items() if value is not None}


def _promises(record: Record | None) -> Json:
    """The flags that ask for the record's promises, so that those are set again on the fresh rows."""
    request = with_earlier_guarantees(Request(), record.calibration) if record else Request()
    names = ("max_error", "confidence_level", "coverage", "set_score", "sets_by_class", "out_of_scope_share")
    flags = {name: getattr(request, name) for name in names if getattr(request, name) != getattr(Request, name)}
    if record and (rule := record.calibration.threshold_rule) and rule.guaranteed_at:
        flags |= {"min_recall": rule.min_recall, "min_precision": rule.min_precision}
    return flags


def _header_of(validation: str | Path | None, given: Collection[str]) -> list[str]:
    """Empty where the validation data is no table."""
    path = Path(validation or "")
    if not path.is_file() or not is_table(path) or {*given} & {"encoding", "column_names"}:
        return []
    return open_table(path, lambda names: sum(map(bool, names)) > 1, FileFormat()).header


def _data_flags(task: Task, validation: str | Path | None, given: Collection[str]) -> Json:
    """As in training. A table that lacks a column may have the usual one, but a class could then mean anything."""
    if not task.data_flags and not task.group_column:
        return {}
    header = _header_of(validation, given)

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
    if {*given} & (either := {"label_column", "indicator_columns"}):
        kept = {flag: value for flag, value in kept.items() if flag not in either}
    return kept | {"group_column": task.group_column}


def _by_the_data(kind: type[Task], header: list[str], given: Collection[str]) -> type[Task]:
    """One kind of model translates or summarises, and another completes prompts or chooses answers."""
    if kind is Translation and ("summary_column" in given or candidates(header, SUMMARY_NAMES)):
        return Summary
    has_choices = candidates(header, ["choices", "options", "endings", "A"]) or {*given} & {"choices_column", "method"}
    return Choices if kind is LanguageModel and has_choices else kind
