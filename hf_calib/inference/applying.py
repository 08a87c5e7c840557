"""Apply what a run stored in `calibration.json` to a model that was loaded again."""

import inspect
import logging
import re
from collections.abc import MutableMapping
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.calibration.record import RECORD_FILES, Record
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.data.models import architecture_of, base_model, takes_several_labels
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling.folding import folded_repair
from hf_calib.runs.run import Run, local_folder
from hf_calib.types import Batch, ModelOutput

logger = logging.getLogger(__name__)

_COMPARED_ROWS = 16
# What PEFT adds to a weight's name in memory, or on disk.
_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|\.modules_to_save|\.default\b")


class _Applied:
    """The hooks that repair a model's logits."""

    def __init__(self, model: nn.Module, repair: Repair) -> None:
        self.repair = repair
        self._handles = [
            model.register_forward_hook(self._repaired, with_kwargs=True),
            model.register_state_dict_pre_hook(self._warn),
        ]

    def _repaired(self, model: nn.Module, args: tuple[object, ...], inputs: Batch, outputs: ModelOutput) -> ModelOutput:
        if not isinstance(outputs, MutableMapping | dict):
            raise InputError("A calibrated model must return its outputs by name. Leave return_dict on.")
        changed = {"logits": self.repair.apply_to_tensor(outputs["logits"])}
        if outputs.get("loss") is not None:
            given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | dict(inputs)
            before, after = (_label_loss(model, each["logits"], given) for each in (outputs, changed))
            changed["loss"] = after + (outputs["loss"] - before)  # Any other term of it stays.
        return type(outputs)(**dict(outputs) | changed)

    def _warn(self, *given: object) -> None:
        logger.warning(
            f"apply_calibration does not change the weights, so a saved copy of them lacks {self.repair}. "
            "For weights that hold it, run: hf-calib export RUN DEST"
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _label_loss(model: nn.Module, logits: Tensor, inputs: Batch) -> Tensor:
    """As stock models compute it."""
    labels, logits = inputs["labels"].to(logits.device), logits.float()
    if takes_several_labels(model):
        return F.binary_cross_entropy_with_logits(logits, labels.float())
    if architecture_of(model, has_mask_token=True) == "causal":
        logits, labels = logits[:, :-1], labels[:, 1:]
    total = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
    return total / (inputs.get("num_items_in_batch") or (labels != IGNORE_INDEX).sum())


def apply_calibration(
    model: nn.Module, name_or_path: str | Path | None = None, *, method: str = "auto"
) -> PreTrainedModel:
    """Make a loaded model return calibrated logits, in place, for `forward`, `generate` and pipelines alike.

    Weights that hold their repair already are left alone, and a second call replaces the first. Its loss is then
    that of the calibrated logits; do not train it. For two classes, `model.decision_threshold` is the stored threshold,
    converted so that it makes the same decisions on the probabilities that the model now gives.

    Args:
        model: As `from_pretrained` returned it.
        name_or_path: The run's folder or repository; by default where the model came from. Unless it is a folder that
            you name, it must hold the model's very weights.
        method: "auto" for the repair that was chosen, or else the fitted temperature; "temperature" for that in any
            case; or "desmooth", which undoes the smoothing that the model was trained with.

    Example:
        model = apply_calibration(AutoModelForSequenceClassification.from_pretrained("runs/tickets"))
    """
    if method not in ("auto", "temperature", "desmooth"):
        raise InputError(f"method is {method!r}. Choose 'auto', 'temperature' or 'desmooth'.")
    inner = base_model(model)
    name = str(name_or_path or inner.name_or_path)
    folder = _folder_of(model, name, is_named=name_or_path is not None)
    Run(folder).refuse_unfinished()
    record, held = Record.load(folder), folded_repair(model)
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


def _folder_of(model: nn.Module, name: str, is_named: bool) -> Path:
    """Where the record of these weights is. A loaded model does not say which revision of a repository it came from."""
    if Path(name).is_dir():
        if is_named or _holds_weights_of(Path(name), model):
            return Path(name)
    else:
        for commit in _cached_commits(name):
            if _holds_weights_of(commit, model):
                return local_folder(name, RECORD_FILES, commit.name)
        # It may have been loaded through another cache.
        if _holds_weights_of(latest := local_folder(name), model):
            return latest
    raise InputError(
        f"The weights in {name} are not this model's, so its repair may not suit. Load the model from there again. "
        "To use some revision's repair all the same, download that and give its folder as name_or_path."
    )


def _cached_commits(repository: str) -> list[Path]:
    """The folders of its downloaded revisions, the latest first."""
    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots")
    return sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime)


def _holds_weights_of(folder: Path, model: nn.Module) -> bool:
    """By the first rows of each tensor that both name alike, in the model's precision. Quantized ones are skipped."""
    own = {_ADAPTER_PARTS.sub("", name): weight for name, weight in model.named_parameters()}
    compared = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                weight, stored = own.get(_ADAPTER_PARTS.sub("", name)), saved.get_slice(name)
                is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
                if weight is None or not is_plain or not weight.ndim or list(weight.shape) != stored.get_shape():
                    continue
                if not torch.equal(stored[:_COMPARED_ROWS].to(weight.dtype), weight[:_COMPARED_ROWS].cpu()):
                    return False
                compared += 1
    return compared > 0
