"""Several labels a row. Each is a question of yes or no, with the target `(1−ε)·y + ε·u`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.scores import Columns, Scores
from hf_calib.modeling.behaviour import Behaviour, own_loss_and_logits
from hf_calib.trainer.objectives.memo import Memo
from hf_calib.trainer.objectives.tokens import Step, Terms, TokenObjective


class LabelsObjective(TokenObjective):
    """`frequencies` is `u`, the share of the rows that have each label. Without it, `u` is ½."""

    def __init__(self, model: nn.Module, behaviour: Behaviour, frequencies: Tensor | None, args: Any) -> None:
        super().__init__(model, behaviour)
        self._frequencies, self._args = frequencies, args

    def _faults(self, labels: Tensor) -> Tensor:
        return ~((labels == IGNORE_INDEX) | ((labels >= 0) & (labels <= 1)))

    def count_targets(self, batch: Mapping[str, Any]) -> int:
        if batch.get("labels") is not None and (faults := self._faults(batch["labels"])).any():
            raise InputError(
                f"With several labels a row, each must lie between 0 and 1, and one is {batch['labels'][faults][0]:g}."
            )
        return super().count_targets(batch)

    def tally(self, batch: Mapping[str, Any]) -> Tensor:
        count, weight, faults = super().tally(batch)
        return torch.stack([count, weight, faults + self._faults(batch["labels"]).sum()])

    def _losses(self, logits: Tensor, labels: Tensor, smoothing: float | Tensor) -> Tensor:
        """0 where there is no label."""
        labels = labels.to(logits)
        if self._frequencies is not None:  # Kept on the device, since a copy to it makes the host wait.
            self._frequencies = self._frequencies.to(logits.dtype).to(logits.device)
        prior = 0.5 if self._frequencies is None else self._frequencies
        targets = (1 - smoothing) * labels.clamp_min(0) + smoothing * prior
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (labels != IGNORE_INDEX)

    def _logits(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[Tensor, Any]:
        outputs = model(**self._inputs(batch))
        logits: Any = own_loss_and_logits(outputs)[1]
        return logits.to(torch.promote_types(logits.dtype, torch.float32)), outputs

    def terms(
        self, model: nn.Module, batch: Mapping[str, Any], step: Step, keep_logits: bool = False
    ) -> tuple[Terms, Any]:
        (logits, outputs), labels = self._logits(model, batch), batch["labels"]
        parts = {"nll": self._losses(logits.detach(), labels, 0.0).sum()}
        return Terms(self._losses(logits, labels, step.smoothing).sum(), parts, (labels != IGNORE_INDEX).sum()), outputs

    @torch.no_grad()
    def measure(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        of_logits: Callable[[Tensor, Tensor], Columns],
        keep_logits: bool = False,
        memo: Memo | None = None,
    ) -> tuple[Columns, Any]:
        """`of_logits` meets each row and label as a target with two classes."""
        logits, outputs = self._logits(model, batch)
        targets = self.targets(batch).to(logits.device)
        real = targets != IGNORE_INDEX
        columns: Any = of_logits(torch.stack([torch.zeros_like(logits), logits], -1)[real], targets[real])
        if isinstance(columns, Scores):
            losses = self._losses(logits, batch["labels"], self._args.label_smoothing_factor)
            columns = columns._replace(loss=losses[real])
        return columns, outputs
