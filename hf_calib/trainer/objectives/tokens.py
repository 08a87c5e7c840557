"""The forward pass of a token model, as sums that the trainer normalises."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from hf_calib.data.models import with_decoder_inputs, with_documents_apart
from hf_calib.errors import InputError
from hf_calib.losses.divergences import DivergenceSweep, Teaching
from hf_calib.losses.head import LinearHead, product_dtype, widest_float
from hf_calib.losses.linear import swept_sums
from hf_calib.losses.smoothing import (
    IGNORE_INDEX,
    check_labels,
    consistency,
    distillation,
    outside_vocabulary,
    real_rows,
    smoothed_loss_sums,
)
from hf_calib.metrics.meter import Columns, HeadInput
from hf_calib.modeling.behaviour import (
    LABEL_NAMES,
    Behaviour,
    at_targets,
    has_labels,
    own_loss_and_logits,
    without_labels,
)
from hf_calib.modeling.capture import HeadCapture, depend_on
from hf_calib.trainer.teacher import Teacher
from hf_calib.types import Batch, ModelOutput, MutableBatch

logger = logging.getLogger(__name__)

_MOST_BYTES = 256 << 20


class Memo:
    """For as long as the weights stay as they are. It lives on the host, and takes nothing more once it is full."""

    def __init__(self) -> None:
        self._inputs: dict[bytes, HeadInput] = {}
        self._bytes = 0

    @staticmethod
    def key(batch: Batch) -> bytes | None:
        """None for a batch that holds more than tensors and numbers."""
        digest = hashlib.blake2b()
        for name, value in sorted(batch.items()):
            if isinstance(value, torch.Tensor):
                digest.update(f"{name} {value.shape} {value.dtype}".encode())
                digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            elif isinstance(value, int | float | None):
                digest.update(f"{name} {value}".encode())
            else:
                return None
        return digest.digest()

    def put(self, key: bytes | None, given: HeadInput) -> None:
        if key is not None and self._bytes + given.rows.nbytes <= _MOST_BYTES:
            self._inputs[key] = given._replace(rows=given.rows.to("cpu", copy=True))
            self._bytes += given.rows.nbytes

    def get(self, key: bytes | None) -> HeadInput | None:
        known = None if key is None else self._inputs.get(key)
        return None if known is None else known._replace(rows=known.rows.to(known.labels.device))


class Terms(NamedTuple):
    """Sums over a batch's real targets: the whole loss, and the parts that are logged by name."""

    loss: Tensor
    parts: dict[str, Tensor]
    targets: Tensor


class Step(NamedTuple):
    """What changes from batch to batch. Only a training step has a `seed`, for its mixing and noise.

    `targets` is the number of the batch's real targets, if they were counted and checked. Nothing is then read back
    from the device, and a failure shows as a loss of NaN, which `TokenObjective.explain_nan` can explain.

    A step that is replayed has its numbers in tensors on the device, and gives the number of all positions as its
    `targets`. The ignored ones then go through the loss too, and add nothing to it.
    """

    smoothing: float | Tensor
    seed: tuple[int, ...] = ()
    mean_weight: float | Tensor = 1.0
    targets: int | None = None


class TokenObjective:
    def __init__(
        self,
        model: nn.Module,
        behaviour: Behaviour,
        prior: Tensor | None = None,
        teacher: Teacher | None = None,
        distill_weight: float = 0.0,
        distill_temperature: float = 1.0,
        rdrop_weight: float = 0.0,
    ) -> None:
        self.model, self.behaviour, self.prior, self.rdrop_weight = model, behaviour, prior, rdrop_weight
        self.teacher, self.distill_weight, self.distill_temperature = teacher, distill_weight, distill_temperature
        self._capture = HeadCapture(model, behaviour.head, behaviour.num_classes) if behaviour.head else None

    @property
    def is_fused(self) -> bool:
        return self._capture is not None

    @property
    def passes(self) -> int:
        """R-Drop runs a batch twice, as one batch of twice the rows. Without dropout, both passes would be alike."""
        return 2 if self.rdrop_weight and self.model.training else 1

    def targets(self, batch: Batch) -> Tensor:
        return self.behaviour.alignment.targets(batch)

    def count_targets(self, batch: Batch) -> int:
        """Count a batch's targets, and refuse a label outside the vocabulary before a kernel meets it."""
        targets = self.targets(_labelled(batch))
        check_labels(targets, self.behaviour.num_classes)
        return int((targets != IGNORE_INDEX).sum())

    def tally(self, batch: Batch) -> Tensor:
        """On the batch's device: its real targets, their total weight, and the faults that `count_targets` names."""
        targets = self.targets(_labelled(batch))
        count, faults = (targets != IGNORE_INDEX).sum(), outside_vocabulary(targets, self.behaviour.num_classes).sum()
        return torch.stack([count, count, faults]).to(widest_float(targets.device))

    def draws(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The step's random numbers, but for dropout's. A graph takes them as inputs, or it would bake them in."""
        return {}

    def terms(self, model: nn.Module, batch: Batch, step: Step, keep_logits: bool = False) -> tuple[Terms, ModelOutput]:
        """The terms and the model's outputs. `model` is `self.model`, perhaps wrapped for DDP or compiled."""
        passes, teacher, kind = self.passes, self.teacher if self.distill_weight else None, None
        seen, targets, count = stacked([batch] * passes), self.targets(batch), step.targets and passes * step.targets
        labels = targets[..., None].expand(*targets.shape, passes)

        def side_by_side(values: Tensor) -> Tensor:
            """A target's rows of all passes follow each other."""
            return at_targets(values, self.targets(seen)).unflatten(0, (passes, -1)).movedim(0, -2)

        def of_teacher(values: Tensor) -> Tensor:
            rows = real_rows(at_targets(values, targets), targets, self.behaviour.num_classes, step.targets)[0]
            return rows[:, None].expand(-1, passes, -1).flatten(0, 1)

        if teacher is not None and self._capture and not keep_logits:
            hidden, head = teacher.hidden_and_head(batch, targets, checks_later=count is not None)
            kind = partial(
                DivergenceSweep, Teaching(of_teacher(hidden), head, self.distill_weight, self.distill_temperature)
            )

        def fused(hidden: Tensor, head: LinearHead) -> tuple[Tensor, ...]:
            weight = self.rdrop_weight if passes == 2 else 0.0
            return swept_sums(side_by_side(hidden), head, labels, step.smoothing, self.prior, kind, count, weight)

        outputs, sums = self._forward(model, seen, None if keep_logits else fused, checks_later=count is not None)
        logits: Any = own_loss_and_logits(outputs)[1]
        if sums is not None:
            loss = sums[0] + depend_on(logits).to(sums[0].device)
            for capture in self._captures:
                loss = loss + torch.where(capture.is_faithful, 0.0, torch.nan).to(loss.device)
            sums = (loss, *sums[1:])
        else:
            logits, labels = real_rows(side_by_side(logits), labels, self.behaviour.num_classes, count)
            taught = None if teacher is None else of_teacher(teacher.logits(batch)).to(logits.device)
            sums = self._unfused_sums(logits, labels, taught, step)
        names = ["nll", "label_loss", *["distill_loss"] * (teacher is not None), "rdrop_loss"]
        loss, *parts = sums if passes == 1 else (each / passes for each in sums)
        terms = Terms(loss, dict(zip(names, parts, strict=False)), (targets != IGNORE_INDEX).sum())
        return self._with_auxiliary_loss(terms, outputs, seen), first_pass(outputs, passes, len(targets))

    def _unfused_sums(self, logits: Tensor, labels: Tensor, taught: Tensor | None, step: Step) -> tuple[Tensor, ...]:
        """As `DivergenceSweep` gives them. `taught` are the teacher's logits."""
        label_loss, nll = smoothed_loss_sums(logits, labels, step.smoothing, self.prior, len(labels))
        loss, divergences = label_loss, []
        if taught is not None:
            divergences.append(distillation(logits, taught, self.distill_temperature).sum().to(loss.dtype))
            loss = torch.lerp(label_loss, divergences[0], self.distill_weight)
        if self.passes == 2:
            log_probs = logits.log_softmax(-1, dtype=loss.dtype)
            divergences.append(2 * consistency(log_probs[::2], log_probs[1::2]).masked_fill(labels[::2] < 0, 0).sum())
            loss = loss + self.rdrop_weight * divergences[-1]
        return (loss, nll, label_loss, *divergences) if divergences else (loss, nll)

    @property
    def _captures(self) -> list[HeadCapture]:
        return [capture for capture in (self._capture, self.teacher and self.teacher.capture) if capture]

    def explain_nan(self) -> None:
        """Raises if the cause lies with the fused loss."""
        for capture in self._captures:
            capture.check()

    def _with_auxiliary_loss(self, terms: Terms, outputs: ModelOutput, batch: Batch) -> Terms:
        """The model's own extra loss is a mean, so it enters the sum once for each target."""
        own_loss, logits = own_loss_and_logits(outputs)
        if self.behaviour.needs_labels and own_loss is not None and logits is not None:
            own_targets = self.targets(self._inputs(batch))
            own_logits = at_targets(logits, own_targets).flatten(0, -2)
            nll = F.cross_entropy(own_logits.to(terms.loss.dtype), own_targets.flatten().long().to(logits.device))
            mean = own_loss.mean() - nll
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
        batch: Batch,
        of_logits: Callable[[Tensor, Tensor], Columns],
        keep_logits: bool = False,
        memo: Memo | None = None,
    ) -> tuple[Columns, ModelOutput]:
        """What `of_logits` says of each real target's logits and label, row by row, and the model's outputs.

        The model does not run, and the outputs are None, if `memo` has met this batch.
        """
        targets, num_classes = self.targets(batch), self.behaviour.num_classes
        key = memo.key(batch) if memo is not None and self.is_fused and not keep_logits else None
        if memo is not None and (known := memo.get(key)) is not None:
            with torch.autocast(known.rows.device.type, enabled=False):
                return known.measured(of_logits), None

        def fused(hidden: Tensor, head: LinearHead) -> Columns:
            rows, labels = real_rows(at_targets(hidden, targets), targets, num_classes)
            given = HeadInput(rows, labels, head, product_dtype(rows, head.weight))
            if memo is not None:
                memo.put(key, given)
            return given.measured(of_logits)

        outputs, found = self._forward(model, batch, None if keep_logits else fused)
        if found is None:
            logits = own_loss_and_logits(outputs)[1]
            assert logits is not None
            found = of_logits(*real_rows(at_targets(logits, targets), targets, num_classes))
        return found, outputs

    def _inputs(self, batch: Batch) -> MutableBatch:
        inputs = with_documents_apart(self.model, with_decoder_inputs(self.model, dict(batch)))
        if not self.behaviour.needs_labels:
            return without_labels(inputs)
        if "labels" in inputs and inputs["labels"].is_floating_point():
            inputs["labels"] = self.targets(batch)
        # The model's own mean over no targets is NaN. Any labels will do then, since the result is weighted by zero.
        is_empty = (self.targets(batch) == IGNORE_INDEX).all()
        return inputs | {
            name: inputs[name].masked_fill(is_empty, 0) for name in LABEL_NAMES if inputs.get(name) is not None
        }

    def _forward(self, model: nn.Module, batch: Batch, fused: Any, checks_later: bool = False) -> tuple[Any, Any]:
        if not self._capture or fused is None:
            return model(**self._inputs(batch)), None
        outputs, result = self._capture.run(model, self._inputs(batch), fused, checks_later)
        if result is None:
            logger.warning("Using the unfused loss from here on: the model went past its output layer's forward.")
            self._capture = None
        return outputs, result


def stacked(batches: list[Batch]) -> Batch:
    """One batch with the rows of all. One pass over it is what DDP expects, and is the faster way."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if "cu_seq_lens_q" in first:
        raise InputError("rdrop_weight cannot double a batch that is flattened into one row. Pad the batches instead.")
    rows = len(next(first[name] for name in LABEL_NAMES if first.get(name) is not None))

    def has_rows(value: object) -> bool:
        """Positions may be given once for all rows."""
        return isinstance(value, Tensor) and value.ndim > 0 and (len(value) > 1 or rows == 1)

    return {
        name: torch.cat([batch[name] for batch in batches]) if has_rows(value) else value
        for name, value in first.items()
    }


def first_pass(outputs: ModelOutput, passes: int, rows: int) -> ModelOutput:
    """The outputs of a stacked batch, as a caller expects them who gave so many rows."""
    if passes == 1:
        return outputs
    return recursively_apply(lambda each: each[:rows] if each.shape[:1] == (passes * rows,) else each, outputs)


def _labelled(batch: Batch) -> Mapping[str, Any]:
    if not has_labels(batch):
        raise InputError(f"A batch has no labels, only {sorted(batch)}. Add them in the dataset or the collator.")
    return batch
