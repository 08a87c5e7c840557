"""The whole objective of a classifier, over explicit target distributions: of one class a row, or of several labels.

L = (1−α)·labels(z, smoothed mixed labels) + α·τ²·KL(teacher ‖ z) − β·H(z) + λm·margin + λc·KL(p(x) ‖ p(x̃))

Under R-Drop, that is the mean of two dropout passes, and their consistency is added.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_calib.errors import InputError
from hf_calib.losses.priors import prior_like
from hf_calib.losses.smoothing import (
    IGNORE_INDEX,
    are_distributions,
    check_soft_labels,
    consistency,
    distillation,
    divergence,
    label_loss,
    margin_loss,
    negative_entropy,
    real_places,
    smoothed_targets,
)
from hf_calib.metrics.meter import Columns, Scores
from hf_calib.modeling.behaviour import Behaviour, at_targets, own_loss_and_logits
from hf_calib.modeling.trials import overridden
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.objectives.tokens import Memo, Step, Terms, TokenObjective, first_pass, stacked
from hf_calib.trainer.teacher import Teacher
from hf_calib.types import Batch, ModelOutput
from hf_calib.vision.head import SharedBatchNorm
from hf_calib.vision.pixels import PixelFormat, mixed, mixup_draw, perturbed


class ClassObjective(TokenObjective):
    def __init__(
        self,
        model: nn.Module,
        behaviour: Behaviour,
        prior: Tensor | None,
        teacher: Teacher | None,
        args: CalibArguments,
        pixel_format: PixelFormat,
        class_weights: Tensor | None,
    ) -> None:
        super().__init__(
            model, behaviour, prior, teacher, args.distill_weight, args.distill_temperature, args.rdrop_weight
        )
        self.args, self.pixel_format, self.class_weights = args, pixel_format, class_weights
        self._class_weights_on_device = class_weights

    def count_targets(self, batch: Batch) -> int:
        if batch.get("labels") is not None and batch["labels"].is_floating_point():
            check_soft_labels(batch["labels"], self.behaviour.num_classes)
        return super().count_targets(batch)

    def _distributions(self, batch: Batch, real: Tensor | slice) -> Tensor:
        """`[real targets, classes]`."""
        if batch.get("labels") is not None and batch["labels"].is_floating_point():
            return batch["labels"][real].float().clamp_min(0)
        targets = self.targets(batch).flatten()[real]
        return (targets[:, None] == torch.arange(self.behaviour.num_classes, device=targets.device)).float()

    def tally(self, batch: Batch) -> Tensor:
        count, weight, faults = super().tally(batch)
        labels, targets = batch.get("labels", batch.get("shift_labels")), self.targets(batch).long()
        if labels.is_floating_point():
            if labels.shape[1:] != (self.behaviour.num_classes,):
                check_soft_labels(labels, self.behaviour.num_classes)
            faults = faults + ~are_distributions(labels)
        if self.class_weights is not None:
            of_classes = self.class_weights.to(count.dtype).to(count.device)
            if labels.is_floating_point():
                weights = labels.to(count.dtype) @ of_classes
            else:
                weights = of_classes[targets.clamp(0, self.behaviour.num_classes - 1)]
            weight = weights.masked_fill(targets == IGNORE_INDEX, 0).sum()
        return torch.stack([count, weight, faults])

    def _class_weights_like(self, logits: Tensor, step: Step) -> Tensor | None:
        if self._class_weights_on_device is None:
            return None
        self._class_weights_on_device = self._class_weights_on_device.to(logits.dtype).to(logits.device)
        return self._class_weights_on_device / step.mean_weight

    def draws(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        args, generator, drawn = self.args, np.random.default_rng(step.seed), {}
        if args.mixup_alpha and step.seed:
            targets = self.targets(batch).flatten()
            is_whole = step.targets == len(targets)  # The labels then need not be read from a device.
            real = torch.arange(len(targets)) if is_whole else (targets != IGNORE_INDEX).nonzero().flatten().cpu()
            partners, shares = mixup_draw(len(real), args.mixup_alpha, generator)
            drawn["mixup_partners"] = torch.arange(len(targets)).index_copy(0, real, real[partners])
            drawn["mixup_shares"] = torch.ones(len(targets)).index_copy(0, real, shares)
        if args.macs and args.consistency_weight and step.seed:
            seeded = torch.Generator(args.device).manual_seed(int(generator.integers(1 << 62)))
            drawn["macs_noise"] = torch.randn(batch["pixel_values"].shape, generator=seeded, device=args.device)
        return drawn

    def _perturbed(self, batch: Batch, noise: Tensor) -> Batch:
        args, images = self.args, batch["pixel_values"]
        noisy = perturbed(images, self.pixel_format, args.macs_noise_std * noise.to(images), args.macs_blur_sigma)
        return {**batch, "pixel_values": noisy}

    def terms(self, model: nn.Module, batch: Batch, step: Step, keep_logits: bool = False) -> tuple[Terms, ModelOutput]:
        args, targets = self.args, self.targets(batch)
        real = real_places(targets, self.count_targets(batch) if step.targets is None else step.targets)
        # A replayed batch brings its draws. Without a seed this is no training step, and the input stays clean.
        seen = {**batch, **self.draws(batch, step)}
        partners, shares, noise = (seen.pop(name, None) for name in ("mixup_partners", "mixup_shares", "macs_noise"))
        labels = self._distributions(batch, real)
        if partners is not None and shares is not None:
            seen["pixel_values"] = mixed(batch["pixel_values"], partners, shares)
            labels = mixed(self._distributions(batch, slice(None)), partners, shares)[real]
        perturbs = noise is not None
        copies: list[Batch] = [seen] * self.passes + ([] if noise is None else [self._perturbed(seen, noise)])
        all_rows, passes = stacked(copies), self.passes
        with _batch_norm_fit_for(self.model, rows=len(targets) * len(copies), is_filler=not len(labels)):
            outputs = model(**self._inputs(all_rows))
        all_logits: Any = own_loss_and_logits(outputs)[1]
        of_copies = all_logits.chunk(len(copies))

        def at_real(values: Tensor) -> Tensor:
            return (
                at_targets(values, targets)
                .flatten(0, -2)[real.to(values.device)]
                .to(labels.device, torch.promote_types(values.dtype, torch.float32))
            )

        logits = torch.stack([at_real(each) for each in of_copies[:passes]])
        log_probs, labels = logits.log_softmax(-1), labels.to(logits.dtype)
        weights = self._class_weights_like(logits, step)
        prior = prior_like(self.prior, logits.shape[-1], logits)
        smoothed = smoothed_targets(labels, step.smoothing, prior, weights)
        weighted = {"label_loss": (1.0, label_loss(log_probs, smoothed, args.focal_gamma))}
        if self.teacher is not None and self.distill_weight:
            weighted["label_loss"] = (1 - self.distill_weight, weighted["label_loss"][1])
            weighted["distill_loss"] = (
                self.distill_weight,
                distillation(logits, at_real(self.teacher.logits(seen)), self.distill_temperature),
            )
        if args.confidence_penalty:
            weighted["negative_entropy"] = (args.confidence_penalty, negative_entropy(log_probs))
        if args.macs and args.margin_weight:
            weighted["margin_loss"] = (args.margin_weight, margin_loss(logits, labels, args.macs_margin))
        if perturbs:
            weighted["consistency_loss"] = (
                args.consistency_weight,
                divergence(log_probs, at_real(of_copies[-1]).log_softmax(-1)),
            )
        if passes == 2:
            weighted["rdrop_loss"] = (self.rdrop_weight, consistency(log_probs, log_probs.flip(0)))
        is_ignored = (targets.flatten()[real] == IGNORE_INDEX).to(logits.device)  # Only in a step that is replayed.
        sums = {name: values.masked_fill(is_ignored, 0).sum() / passes for name, (_, values) in weighted.items()}
        loss = torch.stack([weight * sums[name] for name, (weight, _) in weighted.items()]).sum()
        parts = {"nll": label_loss(log_probs.detach(), labels).sum() / passes}
        if len(weighted) > 1:
            parts |= sums
        terms = self._with_auxiliary_loss(Terms(loss, parts, (targets != IGNORE_INDEX).sum()), outputs, all_rows)
        return terms, first_pass(outputs, len(copies), len(targets))


@contextmanager
def _batch_norm_fit_for(model: nn.Module, rows: int, is_filler: bool) -> Iterator[None]:
    """One row has no batch statistics, and a filler must not add to them."""
    unusual = rows == 1 or is_filler
    with ExitStack() as stack:
        for layer in model.modules() if unusual else ():
            if isinstance(layer, SharedBatchNorm):
                stack.enter_context(overridden(layer, rows_count=not is_filler))
            elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.track_running_stats:
                stack.enter_context(overridden(layer, training=False))
        yield


class LabelsObjective(TokenObjective):
    """`frequencies` is `u`, the share of the rows that have each label. Without it, `u` is ½."""

    def __init__(
        self, model: nn.Module, behaviour: Behaviour, frequencies: Tensor | None, args: CalibArguments
    ) -> None:
        super().__init__(model, behaviour, rdrop_weight=args.rdrop_weight)
        self._frequencies, self._args = frequencies, args

    def _faults(self, labels: Tensor) -> Tensor:
        return ~((labels == IGNORE_INDEX) | ((labels >= 0) & (labels <= 1)))

    def count_targets(self, batch: Batch) -> int:
        if batch.get("labels") is not None and (faults := self._faults(batch["labels"])).any():
            raise InputError(
                f"With several labels a row, each must lie between 0 and 1, and one is {batch['labels'][faults][0]:g}."
            )
        return super().count_targets(batch)

    def tally(self, batch: Batch) -> Tensor:
        count, weight, faults = super().tally(batch)
        return torch.stack([count, weight, faults + self._faults(batch["labels"]).sum()])

    def _losses(self, logits: Tensor, labels: Tensor, smoothing: float | Tensor) -> Tensor:
        """0 where there is no label."""
        labels = labels.to(logits).expand_as(logits)
        if self._frequencies is not None:  # Kept on the device, since a copy to it makes the host wait.
            self._frequencies = self._frequencies.to(logits.dtype).to(logits.device)
        prior = 0.5 if self._frequencies is None else self._frequencies
        targets = (1 - smoothing) * labels.clamp_min(0) + smoothing * prior
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (labels != IGNORE_INDEX)

    def _logits(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ModelOutput]:
        outputs = model(**self._inputs(batch))
        logits: Any = own_loss_and_logits(outputs)[1]
        return logits.to(torch.promote_types(logits.dtype, torch.float32)), outputs

    def terms(self, model: nn.Module, batch: Batch, step: Step, keep_logits: bool = False) -> tuple[Terms, ModelOutput]:
        labels, passes = batch["labels"], self.passes
        logits, outputs = self._logits(model, stacked([batch] * passes))
        logits, is_real = logits.unflatten(0, (passes, -1)), labels != IGNORE_INDEX
        loss = self._losses(logits, labels, step.smoothing).sum() / passes
        parts = {"nll": self._losses(logits.detach(), labels, 0.0).sum() / passes}
        if passes == 2:  # Of a yes or no, both divergences add up to this product.
            both_ways = (logits[0].sigmoid() - logits[1].sigmoid()) * (logits[0] - logits[1])
            parts |= {"label_loss": loss, "rdrop_loss": (both_ways * is_real.to(logits.device)).sum() / 2}
            loss = loss + self.rdrop_weight * parts["rdrop_loss"]
        return Terms(loss, parts, is_real.sum()), first_pass(outputs, passes, len(labels))

    @torch.no_grad()
    def measure(
        self,
        model: nn.Module,
        batch: Batch,
        of_logits: Callable[[Tensor, Tensor], Columns],
        keep_logits: bool = False,
        memo: Memo | None = None,
    ) -> tuple[Columns, ModelOutput]:
        """`of_logits` meets each row and label as a target with two classes."""
        logits, outputs = self._logits(model, batch)
        targets = self.targets(batch).to(logits.device)
        real = targets != IGNORE_INDEX
        columns: Any = of_logits(torch.stack([torch.zeros_like(logits), logits], -1)[real], targets[real])
        if isinstance(columns, Scores):
            losses = self._losses(logits, batch["labels"], self._args.label_smoothing_factor)
            columns = columns._replace(loss=losses[real])
        return columns, outputs
