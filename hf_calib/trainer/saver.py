"""The record of a model, and writing both, with their card, into a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel
from transformers.trainer import TRAINING_ARGS_NAME

from hf_calib.calibration.record import FAMILIARITY_NAME, PRIOR_NAME, Record
from hf_calib.data.models import base_model, is_sharded
from hf_calib.errors import InputError
from hf_calib.io.folder import CARD_NAME, RunFolder
from hf_calib.modeling.folding import forget_fold, with_fold_of
from hf_calib.runs.run import Run
from hf_calib.tasks.task import Task
from hf_calib.types import Json

# On a model that was trained since it was loaded, whose folder no longer describes it.
_TRAINED = "hf_calib_training"


def record_of(model: PreTrainedModel) -> Record:
    """What is known of a model that this trainer has not trained: as a rule, the record in its folder."""
    record = vars(model).get(_TRAINED)
    if record is None and not getattr(model, "peft_config", None):
        record = Record.find(getattr(model, "name_or_path", None))
    return with_fold_of(model, record or Record())


def mark_as_trained(model: PreTrainedModel, record: Record) -> None:
    forget_fold(model)
    vars(model)[_TRAINED] = record


class Saver:
    """Keeps the record of the weights in memory, and keeps it current wherever those same weights were saved."""

    def __init__(self, record: Record, is_writer: bool) -> None:
        self.record, self._is_writer = record, is_writer
        self.saved_in: set[Path] = set()
        self._has_new_weights = False

    def update(self, record: Record, weights_changed: bool = False) -> None:
        self.record = record
        if weights_changed:
            self.saved_in, self._has_new_weights = set(), True
        for folder in self.saved_in if self._is_writer else ():
            if folder.is_dir():
                record.save(folder)

    def write(self, folder: Path, write_as_stock: Callable[[Path], None]) -> None:
        """Straight into a folder that is being staged."""
        write_as_stock(folder)
        if self._is_writer:
            folder.mkdir(parents=True, exist_ok=True)
            # The first is a pickle with the Hub token in it. The second is PEFT's card, which would replace ours.
            for name in (TRAINING_ARGS_NAME, CARD_NAME):
                (folder / name).unlink(missing_ok=True)
            self.record.write(folder)

    def save(
        self,
        path: Path,
        write_as_stock: Callable[[Path], None],
        model: PreTrainedModel,
        has_processor: bool,
        is_final: bool,
    ) -> None:
        """All of it or, if that fails, nothing. No rank waits for another, so one may call it alone."""
        folder = RunFolder(path)
        stale = self._stale(folder, model, has_processor)
        if self._has_new_weights and path not in self.saved_in:
            stale += Run(path).measured_files()
        with folder.saving("model", "the model", stale) if self._is_writer else nullcontext():
            self.write(folder.staging, write_as_stock)
        if is_final:
            self.saved_in.add(path)

    @staticmethod
    def _stale(folder: RunFolder, model: PreTrainedModel, has_processor: bool) -> list[str]:
        """An earlier model's files would be loaded together with this one's, or in their place."""
        if hasattr(model, "peft_config"):
            return [PRIOR_NAME, FAMILIARITY_NAME]  # A whole model here may be the adapter's base.
        of_weights = ("model", "adapter_", "config.json", "generation_config.json", "calibration/")
        return [name for name in folder.files("model") if has_processor or name.startswith(of_weights)]


def task_settings(record: Record, task: Task, model: PreTrainedModel) -> Json:
    """The record's `task`, with this one's settings in place of an earlier one's."""
    replaced = {*(setting.name for setting in fields(task)), "chat", "exported"}
    settings = {name: value for name, value in record.task.items() if name not in replaced} | task.settings()
    # An adapter is saved without these, and they may hold the language to write or the token to stop at.
    if hasattr(model, "peft_config") and model.can_generate():
        settings["generation"] = model.generation_config.to_diff_dict()
    elif hasattr(model, "peft_config"):
        config = vars(model.config)
        settings["config"] = {name: config[name] for name in ("problem_type", "pad_token_id") if name in config}
    return settings


def freeze_unsaved_weights(model: nn.Module) -> list[str]:
    """Train only what is saved. Returns the names of the weights that this froze, such as Marian's positions."""
    inner = base_model(model)
    weights = dict(inner.named_parameters(remove_duplicate=False))
    skipped = [name for name in getattr(inner, "_keys_to_ignore_on_save", None) or () if name in weights]
    also_saved = {id(weight) for name, weight in weights.items() if name not in skipped}  # Under a tied name.
    frozen = [name for name in skipped if weights[name].requires_grad and id(weights[name]) not in also_saved]
    for name in frozen:
        weights[name].requires_grad_(False)
    return frozen


def refuse_weights_beside_an_adapter(model: PreTrainedModel) -> None:
    """Someone has unfrozen these on purpose, so they are not frozen again."""
    if model is base_model(model) or is_sharded(model) or model.active_peft_config.is_prompt_learning:
        return
    from peft import get_peft_model_state_dict

    saved = {
        values.data_ptr()
        for adapter in model.peft_config
        for values in get_peft_model_state_dict(model, adapter_name=adapter).values()
    }
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight.data_ptr() not in saved:
            raise InputError(
                f"{name} would be trained, but an adapter is saved without it. Name its layer in the adapter's "
                "modules_to_save, or freeze it."
            )


@contextmanager
def unfrozen(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    weights = [base_model(model).get_parameter(name) for name in names]
    for weight in weights:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(False)
