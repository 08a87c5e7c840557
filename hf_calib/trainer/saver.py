"""The record of a model, and writing both, with their card, into a folder."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINING_ARGS_NAME

from hf_calib.calibration.record import FAMILIARITY_NAME, PRIOR_NAME, Record
from hf_calib.io.folder import CARD_NAME, RunFolder
from hf_calib.modeling.folding import forget_fold, with_fold_of

# On a model that was trained since it was loaded, whose folder no longer describes it.
_TRAINED = "hf_calib_training"


def record_of(model: Any) -> Record:
    """What is known of a model that this trainer has not trained: as a rule, the record in its folder."""
    record = vars(model).get(_TRAINED)
    if record is None and not getattr(model, "peft_config", None):
        record = Record.find(getattr(model, "name_or_path", None))
    return with_fold_of(model, record or Record())


def mark_as_trained(model: Any, record: Record) -> None:
    forget_fold(model)
    vars(model)[_TRAINED] = record


class Saver:
    """Keeps the record of the weights in memory, and keeps it current wherever those same weights were saved."""

    def __init__(self, record: Record, is_writer: bool) -> None:
        self.record, self._is_writer = record, is_writer
        self._saved_in: set[Path] = set()

    def update(self, record: Record, weights_changed: bool = False) -> None:
        self.record = record
        if weights_changed:
            self._saved_in = set()
        for folder in self._saved_in if self._is_writer else ():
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
        self, path: Path, write_as_stock: Callable[[Path], None], model: Any, has_processor: bool, is_final: bool
    ) -> None:
        """All of it or, if that fails, nothing. No rank waits for another, so one may call it alone."""
        folder = RunFolder(path)
        stale = self._stale(folder, model, has_processor)
        with folder.saving("model", "the model", stale) if self._is_writer else nullcontext():
            self.write(folder.staging, write_as_stock)
        if is_final:
            self._saved_in.add(path)

    @staticmethod
    def _stale(folder: RunFolder, model: Any, has_processor: bool) -> list[str]:
        """An earlier model's files would be loaded together with this one's, or in their place."""
        if hasattr(model, "peft_config"):
            return [PRIOR_NAME, FAMILIARITY_NAME]  # A whole model here may be the adapter's base.
        of_weights = ("model", "adapter_", "config.json", "generation_config.json", "calibration/")
        return [name for name in folder.files("model") if has_processor or name.startswith(of_weights)]
