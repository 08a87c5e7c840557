"""Apply what a run stored in `calibration.json` to a model that was loaded again."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hf_calib.data.models import base_model
from hf_calib.errors import InputError
from hf_calib.metrics.desmoothing import Desmoother
from hf_calib.reporting.record import PRIOR_NAME, RECORD_NAME, Record


@dataclass(frozen=True)
class _Repair:
    temperature: float | None
    desmoother: Desmoother | None

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if not isinstance(outputs, MutableMapping | dict):
            raise InputError("A calibrated model must return its outputs by name. Leave return_dict on.")
        logits: Tensor = outputs["logits"]
        logits = logits / self.temperature if self.desmoother is None else self.desmoother.log_probs(logits)  # type: ignore[operator]
        # The model's own loss was computed from the logits as they were.
        return type(outputs)(**{name: value for name, value in outputs.items() if name != "loss"} | {"logits": logits})


def _read_record(name: str) -> Record:
    if not Path(name).is_dir():
        from huggingface_hub import snapshot_download

        try:
            name = snapshot_download(name, allow_patterns=[RECORD_NAME, PRIOR_NAME])
        except Exception as error:
            raise InputError(
                f"{name!r} is no folder, and could not be fetched from the Hub. Give the run's folder."
            ) from error
    return Record.load(name)


def apply_calibration(model: nn.Module, name_or_path: str | Path | None = None, *, method: str = "temperature") -> Any:
    """Make a loaded model return calibrated logits, in place, for `forward`, `generate` and pipelines alike.

    `method` is "temperature", the one that `CalibTrainer.fit_temperature` saved, or "desmooth", which undoes the
    smoothing that the model was trained with. `name_or_path` is the run's folder or repository, by default where the
    model came from. A second call replaces the first. The model then returns no loss, so do not train it.
    """
    if method not in ("temperature", "desmooth"):
        raise InputError(f"method is {method!r}. Choose 'temperature' or 'desmooth'.")
    inner = base_model(model)
    name = str(name_or_path or inner.name_or_path)
    record = _read_record(name)
    if method == "desmooth" and not record.objective:
        raise InputError(
            f"{name} was measured but not trained with hf_calib, so its smoothing is unknown. Use Desmoother."
        )
    if method == "desmooth":
        repair = _Repair(None, Desmoother(record.objective["label_smoothing_factor"], record.prior))
    elif record.temperatures["temperature"] is None:
        raise InputError(f"{name} has no fitted temperature. Call trainer.fit_temperature() before saving.")
    else:
        repair = _Repair(record.temperatures["temperature"], None)
    if hasattr(inner, "calibration_hook"):
        inner.calibration_hook.remove()
    inner.calibration_hook = inner.register_forward_hook(repair)
    return model
