"""What the probe found out about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.types import Batch, ModelOutput, MutableBatch

LABEL_NAMES = ("labels", "shift_labels")


@dataclass(frozen=True)
class Alignment:
    """Which position predicts which label.

    Targets line up with the last positions of the logits, since virtual tokens and image patches come first. Where
    they do, the last of them may predict the first label. With `several_labels`, each of a row's is a target.
    """

    shifts: bool = False
    predicts_first_label: bool = False
    several_labels: bool = False

    def targets(self, batch: Batch) -> Tensor:
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]
        labels = batch["labels"]
        if self.several_labels:
            return labels.float().round().long()
        if labels.is_floating_point():  # Soft labels are measured by their likeliest class.
            return labels.argmax(-1).masked_fill(labels[..., 0] == IGNORE_INDEX, IGNORE_INDEX)
        if not self.shifts:
            return labels
        return F.pad(labels if self.predicts_first_label else labels[..., 1:], (0, 1), value=IGNORE_INDEX)


def at_targets(values: Tensor, targets: Tensor) -> Tensor:
    """The positions of logits or hidden states that predict the targets."""
    if values.ndim == 2 and targets.numel() == len(values):
        return values.reshape(*targets.shape, -1)
    if values.shape[:-2] != targets.shape[:-1] or values.shape[-2] < targets.shape[-1]:
        raise InputError(f"Labels of shape {tuple(targets.shape)} do not fit outputs of shape {tuple(values.shape)}.")
    return values[..., values.shape[-2] - targets.shape[-1] :, :]


@dataclass(frozen=True)
class HeadSpec:
    """Where the output layer is, and what the model does to its output: `cap·tanh(scale·z/cap) + offset`.

    With `needs_every_row`, the model cannot go on with made-up logits for only one row of the batch.
    """

    name: str
    scale: float = 1.0
    cap: float | None = None
    fixed_offset: Tensor | None = None
    trained_offset_name: str | None = None
    needs_every_row: bool = False


@dataclass(frozen=True)
class Behaviour:
    """How a model turns a batch into its loss.

    Attributes:
        auxiliary_weights: The model's outputs that its loss adds to the cross-entropy, with their weights.
        needs_labels: The model reads the labels, or adds a term that it does not return. It is then given them, and
            the auxiliary loss is its own loss less the cross-entropy.
        head: None where the loss cannot be fused, for the reason in `why_unfused`.
    """

    num_classes: int
    alignment: Alignment
    auxiliary_weights: Mapping[str, float] = field(default_factory=dict)
    needs_labels: bool = False
    head: HeadSpec | None = None
    why_unfused: str = ""
    one_label_per_row: bool = False


def own_loss_and_logits(outputs: ModelOutput) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(outputs, Mapping):
        return outputs.get("loss"), outputs.get("logits")
    if isinstance(outputs, Tensor):
        outputs = (outputs,)
    if not isinstance(outputs, tuple | list):
        return getattr(outputs, "loss", None), getattr(outputs, "logits", None)
    if outputs[0] is None or outputs[0].ndim <= 1:
        return outputs[0], outputs[1] if len(outputs) > 1 else None
    return None, outputs[0]


def has_labels(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and any(batch.get(name) is not None for name in LABEL_NAMES)


def without_labels(batch: Batch) -> MutableBatch:
    return {name: value for name, value in batch.items() if name not in LABEL_NAMES}


def predicts_tokens(model: PreTrainedModel, behaviour: Behaviour) -> bool:
    """False for a classifier, be it of rows or of tokens."""
    labels = getattr(getattr(model, "config", None), "num_labels", None)
    return not behaviour.one_label_per_row and behaviour.num_classes != labels
