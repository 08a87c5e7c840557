"""The forward pass of a token model, as sums that the trainer normalises."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_calib.data.models import with_decoder_inputs
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX, check_labels, real_rows
from hf_calib.losses.classes import distillation
from hf_calib.losses.distillation import DistillingSweep, Teaching
from hf_calib.losses.head import LinearHead, logit_tiles
from hf_calib.losses.linear import Sweep, swept_sums
from hf_calib.losses.smoothing import smoothed_loss_sums
from hf_calib.metrics.scores import Columns, concatenated
from hf_calib.modeling.behaviour import Behaviour, at_targets, has_labels, own_loss_and_logits, without_labels
from hf_calib.modeling.capture import HeadCapture, depend_on
from hf_calib.objectives.teacher import Teacher

logger = logging.getLogger(__name__)


class Terms(NamedTuple):
    """Sums over a batch's real targets: the whole loss, and the parts that are logged by name."""

    loss: Tensor
    parts: dict[str, Tensor]
    targets: Tensor


class Step(NamedTuple):
    """What changes from batch to batch. Only a training step has a `seed`, for its mixing and noise."""

    smoothing: float
    seed: tuple[int, ...] = ()
    mean_weight: float = 1.0


class TokenObjective:
    def __init__(
        self,
        model: nn.Module,
        behaviour: Behaviour,
        prior: Tensor | None = None,
        teacher: Teacher | None = None,
        distill_weight: float = 0.0,
        distill_temperature: float = 1.0,
    ) -> None:
        self.model, self.behaviour, self.prior = model, behaviour, prior
        self.teacher, self.distill_weight, self.distill_temperature = teacher, distill_weight, distill_temperature
        self._capture = HeadCapture(model, behaviour.head, behaviour.num_classes) if behaviour.head else None

    @property
    def is_fused(self) -> bool:
        return self._capture is not None

    def targets(self, batch: Mapping[str, Any]) -> Tensor:
        return self.behaviour.alignment.targets(batch)

    def count_targets(self, batch: Mapping[str, Any]) -> int:
        """Also refuses a label outside the vocabulary, before an embedding or a kernel meets it."""
        if not has_labels(batch):
            raise InputError(f"A batch has no labels, only {sorted(batch)}. Add them in the dataset or the collator.")
        targets = self.targets(batch)
        check_labels(targets, self.behaviour.num_classes)
        return int((targets != IGNORE_INDEX).sum())

    def total_weight(self, batch: Mapping[str, Any]) -> float:
        """What the label loss is divided by."""
        return float((self.targets(batch) != IGNORE_INDEX).sum())

    def terms(
        self, model: nn.Module, batch: Mapping[str, Any], step: Step, keep_logits: bool = False
    ) -> tuple[Terms, Any]:
        """The terms and the model's outputs. `model` is `self.model`, perhaps wrapped for DDP or compiled."""
        targets, num_classes = self.targets(batch), self.behaviour.num_classes
        teacher, kind = self.teacher if self.distill_weight else None, Sweep
        if teacher is not None and self._capture and not keep_logits:
            hidden, head = teacher.hidden_and_head(batch, targets)
            teaching = Teaching(
                real_rows(hidden, targets, num_classes)[0], head, self.distill_weight, self.distill_temperature
            )
            kind = partial(DistillingSweep, teaching)  # type: ignore[assignment]

        def fused(hidden: Tensor, head: LinearHead) -> tuple[Tensor, ...]:
            return swept_sums(at_targets(hidden, targets), head, targets, step.smoothing, self.prior, kind)

        outputs, sums = self._forward(model, batch, None if keep_logits else fused)
        logits: Any = own_loss_and_logits(outputs)[1]
        if sums is not None:
            sums = (sums[0] + depend_on(logits), *sums[1:])
        else:
            sums = smoothed_loss_sums(at_targets(logits, targets), targets, step.smoothing, self.prior)
            if teacher is not None:
                pair = (
                    real_rows(at_targets(each, targets), targets, num_classes)[0]
                    for each in (logits, teacher.logits(batch))
                )
                distilled = distillation(next(pair), next(pair).to(logits.device), self.distill_temperature).sum()
                sums = (torch.lerp(sums.loss, distilled, self.distill_weight), sums.nll, sums.loss, distilled)
        parts = dict(zip(("nll", "label_loss", "distill_loss"), sums[1:], strict=False))
        return self._with_auxiliary_loss(
            Terms(sums[0], parts, (targets != IGNORE_INDEX).sum()), outputs, batch
        ), outputs

    def _with_auxiliary_loss(self, terms: Terms, outputs: Any, batch: Mapping[str, Any]) -> Terms:
        """The model's own extra loss is a mean, so it enters the sum once for each target."""
        own_loss, logits = own_loss_and_logits(outputs)
        if self.behaviour.needs_labels and own_loss is not None and logits is not None:
            own_targets = self.targets(self._inputs(batch))
            nll = smoothed_loss_sums(at_targets(logits, own_targets), own_targets, 0.0, None).loss
            mean = own_loss.mean() - nll / (own_targets != IGNORE_INDEX).sum()
        elif self.behaviour.auxiliary_weights:
            mean = torch.stack(
                [weight * outputs[name].mean() for name, weight in self.behaviour.auxiliary_weights.items()]
            ).sum()
        else:
            return terms
        auxiliary = (mean * terms.targets.to(mean.device)).to(terms.loss.device)
        return Terms(terms.loss + auxiliary, terms.parts | {"aux_loss": auxiliary}, terms.targets)

    @torch.no_grad()
    def measure(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        of_logits: Callable[[Tensor, Tensor], Columns],
        keep_logits: bool = False,
    ) -> tuple[Columns, Any]:
        """What `of_logits` says of each real target's logits and label, row by row, and the model's outputs."""
        targets, num_classes = self.targets(batch), self.behaviour.num_classes

        def fused(hidden: Tensor, head: LinearHead) -> Columns:
            rows, labels = real_rows(at_targets(hidden, targets), targets, num_classes)
            tiles = logit_tiles(rows, labels, head) if len(labels) else [(rows.new_empty(0, num_classes), labels)]
            return concatenated([of_logits(*tile) for tile in tiles])

        outputs, found = self._forward(model, batch, None if keep_logits else fused)
        if found is None:
            logits = own_loss_and_logits(outputs)[1]
            assert logits is not None
            found = of_logits(*real_rows(at_targets(logits, targets), targets, num_classes))
        return found, outputs

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = with_decoder_inputs(self.model, dict(batch))
        if not self.behaviour.needs_labels:
            return without_labels(inputs)
        if "labels" in inputs and inputs["labels"].is_floating_point():
            inputs["labels"] = self.targets(batch)
        if (self.targets(batch) == IGNORE_INDEX).all():
            # The model's own mean over no targets is NaN. Any labels will do, since the result is weighted by zero.
            return {**without_labels(inputs), "labels": torch.zeros_like(inputs["labels"])}
        return inputs

    def _forward(self, model: nn.Module, batch: Mapping[str, Any], fused: Any) -> tuple[Any, Any]:
        if not self._capture or fused is None:
            return model(**self._inputs(batch)), None
        outputs, result = self._capture.run(model, self._inputs(batch), fused)
        if result is None:
            logger.warning("Using the unfused loss from here on: the model went past its output layer's forward.")
            self._capture = None
        return outputs, result
