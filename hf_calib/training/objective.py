"""The forward pass of a token model, as sums that the trainer normalises."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_calib.data.models import with_decoder_inputs
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX, check_labels, real_rows
from hf_calib.losses.head import LinearHead, logit_tiles
from hf_calib.losses.linear import fused_loss_sums
from hf_calib.losses.smoothing import LossSums, smoothed_loss_sums
from hf_calib.metrics.scores import Scores, score
from hf_calib.training.behaviour import Behaviour, at_targets, has_labels, own_loss_and_logits, without_labels
from hf_calib.training.capture import HeadCapture, depend_on

logger = logging.getLogger(__name__)


class Terms(NamedTuple):
    """Sums over a batch's real targets. The auxiliary loss is a mean, so it enters once for each target."""

    label_loss: Tensor
    nll: Tensor
    aux_loss: Tensor
    count: Tensor  # type: ignore[assignment]


class TokenObjective:
    def __init__(self, model: nn.Module, behaviour: Behaviour, prior: Tensor | None = None) -> None:
        self.model, self.behaviour, self.prior = model, behaviour, prior
        self._capture = behaviour.head and HeadCapture(model, behaviour.head, behaviour.num_classes)

    @property
    def is_fused(self) -> bool:
        return self._capture is not None

    @property
    def has_auxiliary_loss(self) -> bool:
        return self.behaviour.needs_labels or bool(self.behaviour.auxiliary_weights)

    def targets(self, batch: Mapping[str, Any]) -> Tensor:
        return self.behaviour.alignment.targets(batch)

    def count_targets(self, batch: Mapping[str, Any]) -> int:
        """Also refuses a label outside the vocabulary, before an embedding or a kernel meets it."""
        if not has_labels(batch):
            raise InputError(f"A batch has no labels, only {sorted(batch)}. Add them in the dataset or the collator.")
        targets = self.targets(batch)
        check_labels(targets, self.behaviour.num_classes)
        return int((targets != IGNORE_INDEX).sum())

    def terms(
        self, model: nn.Module, batch: Mapping[str, Any], smoothing: float, keep_logits: bool = False
    ) -> tuple[Terms, Any]:
        """The terms and the model's outputs. `model` is `self.model`, perhaps wrapped for DDP or compiled."""
        targets = self.targets(batch)
        count = (targets != IGNORE_INDEX).sum()

        def fused(hidden: Tensor, head: LinearHead) -> LossSums:
            return fused_loss_sums(at_targets(hidden, targets), head, targets, smoothing, self.prior)

        outputs, sums = self._forward(model, batch, None if keep_logits else fused)
        own_loss, logits = own_loss_and_logits(outputs)
        assert logits is not None
        if sums is None:
            sums = smoothed_loss_sums(at_targets(logits, targets), targets, smoothing, self.prior)
        else:
            sums = sums._replace(loss=sums.loss + depend_on(logits))
        auxiliary = sums.nll.new_zeros(())
        for name, weight in self.behaviour.auxiliary_weights.items():
            auxiliary = auxiliary + weight * outputs[name].mean().to(auxiliary.device) * count.to(auxiliary.device)
        if self.behaviour.needs_labels and own_loss is not None:
            auxiliary = self._own_loss_beyond_cross_entropy(own_loss.mean(), logits, batch)
        return Terms(sums.loss, sums.nll, auxiliary, count), outputs

    def _own_loss_beyond_cross_entropy(self, own_loss: Tensor, logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
        own_targets = self.targets(self._inputs(batch))
        nll = smoothed_loss_sums(at_targets(logits, own_targets), own_targets, 0.0, None).loss
        return (own_loss - nll / (own_targets != IGNORE_INDEX).sum()) * (self.targets(batch) != IGNORE_INDEX).sum()

    @torch.no_grad()
    def scores(
        self, model: nn.Module, batch: Mapping[str, Any], smoothing: float, keep_logits: bool = False
    ) -> tuple[Scores, Any]:
        """One score for each real target, row by row, and the model's outputs."""
        targets, num_classes = self.targets(batch), self.behaviour.num_classes

        def fused(hidden: Tensor, head: LinearHead) -> Scores:
            rows, labels = real_rows(at_targets(hidden, targets), targets, num_classes)
            tiles = logit_tiles(rows, labels, head) if len(labels) else [(rows.new_empty(0, num_classes), labels)]
            return Scores.concatenate([score(*tile, smoothing, self.prior) for tile in tiles])

        outputs, scores = self._forward(model, batch, None if keep_logits else fused)
        if scores is None:
            logits = own_loss_and_logits(outputs)[1]
            assert logits is not None
            scores = score(*real_rows(at_targets(logits, targets), targets, num_classes), smoothing, self.prior)
        return scores, outputs

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = with_decoder_inputs(self.model, dict(batch))
        if not self.behaviour.needs_labels:
            return without_labels(inputs)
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
