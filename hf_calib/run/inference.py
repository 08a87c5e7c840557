"""Apply what a run stored in `calibration.json` to a model that was loaded again."""

import logging
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from torch import nn

from hf_calib.calibration.record import FAMILIARITY_NAME, PRIOR_NAME, Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.data.models import base_model, commit_of
from hf_calib.errors import InputError
from hf_calib.io.folder import RECORD_NAME
from hf_calib.modeling.folding import folded_repair

logger = logging.getLogger(__name__)


class _Applied:
    """The hooks that repair a model's logits."""

    def __init__(self, model: nn.Module, repair: Repair) -> None:
        self.repair = repair
        self._handles = [model.register_forward_hook(self._repaired), model.register_state_dict_pre_hook(self._warn)]

    def _repaired(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if not isinstance(outputs, MutableMapping | dict):
            raise InputError("A calibrated model must return its outputs by name. Leave return_dict on.")
        # The model's own loss was computed from the logits as they were.
        kept = {name: value for name, value in outputs.items() if name != "loss"}
        return type(outputs)(**kept | {"logits": self.repair.apply_to_tensor(outputs["logits"])})

    def _warn(self, *given: Any) -> None:
        logger.warning(
            f"apply_calibration does not change the weights, so a saved copy of them lacks {self.repair}. "
            "For weights that hold it, run: hf-calib export RUN DEST"
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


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


def record_folder(name: str | Path, model: Any = None) -> Path:
    """If `model` came from that repository, at the commit that it was loaded from."""
    is_its_own = model is not None and str(name) == model.name_or_path
    return local_folder(
        name, [RECORD_NAME, PRIOR_NAME, FAMILIARITY_NAME], commit_of(model.config) if is_its_own else None
    )


def apply_calibration(model: nn.Module, name_or_path: str | Path | None = None, *, method: str = "auto") -> Any:
    """Make a loaded model return calibrated logits, in place, for `forward`, `generate` and pipelines alike.

    Weights that hold their repair already are left alone, and a second call replaces the first. The model then
    returns no loss, so do not train it. For two classes, `model.decision_threshold` is the stored threshold,
    converted so that it makes the same decisions on the probabilities that the model now gives.

    Args:
        model: As `from_pretrained` returned it.
        name_or_path: The run's folder or repository; by default where the model came from.
        method: "auto" for the repair that was chosen, or else the fitted temperature; "temperature" for that in any
            case; or "desmooth", which undoes the smoothing that the model was trained with.

    Example:
        model = apply_calibration(AutoModelForSequenceClassification.from_pretrained("runs/tickets"))
    """
    if method not in ("auto", "temperature", "desmooth"):
        raise InputError(f"method is {method!r}. Choose 'auto', 'temperature' or 'desmooth'.")
    inner = base_model(model)
    name = str(name_or_path or inner.name_or_path)
    record, held = Record.load(record_folder(name, inner)), folded_repair(model)
    if record.task.keys() & {"choices", "prompt"} and not record.calibration.folded:
        raise InputError(
            f"The repair of {name} is for the choices of questions or for labels, not for tokens. Use hf-calib predict."
        )
    if record.calibration.folded and held is None and record.calibration.repair != Repair():
        raise InputError(
            f"{name} describes weights that hold their repair, and this model's do not. Load it from there."
        )
    if held is not None and method == "desmooth":
        raise InputError(f"The weights hold {held}, and desmoothing on top of that would correct twice.")
    repair = Repair() if held or record.calibration.folded else _stored_repair(record, name, method)
    if hasattr(inner, "calibration_hook"):
        inner.calibration_hook.remove()
    if repair.method != "none":
        inner.calibration_hook = _Applied(inner, repair)
    converter = held if held and not record.calibration.folded else repair
    inner.decision_threshold = converter.convert_threshold(record.calibration.threshold)
    return model


def _stored_repair(record: Record, name: str, method: str) -> Repair:
    calibration = record.calibration
    if method == "desmooth":
        if record.smoothing is None:
            raise InputError(
                f"{name} was measured but not trained with hf_calib, so its smoothing is unknown. Use Desmoother."
            )
        return record.desmoothing()
    if method == "auto" and calibration.repair is not None:
        return calibration.repair
    if calibration.temperature is None:
        raise InputError(f"{name} has no fitted temperature. Call trainer.calibrate() before saving.")
    return Temperature(calibration.temperature)
