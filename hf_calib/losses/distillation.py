"""Label loss and distillation from two output layers, a tile at a time, so that neither model's logits exist in full.

With the teacher's `q = softmax(t/τ)`, the gradient of `τ²·KL(q ‖ softmax(z/τ))` is `τ·(softmax(z/τ) − q)`. It joins the
label loss's gradient inside the tile, so the student still needs only its three matrix products.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_calib.losses.head import LinearHead, Sweep, TiledHead, locate, product_dtype
from hf_calib.losses.smoothing import exp_without_underflow


class Teaching(NamedTuple):
    """The teacher's hidden states for the real targets, its head, the divergence's weight α, and τ."""

    hidden: Tensor
    head: LinearHead
    weight: float
    temperature: float


class DistillingSweep(Sweep):
    def __init__(self, teaching: Teaching, *student: Any) -> None:
        super().__init__(*student)
        self.teaching = teaching
        self.teacher = TiledHead(
            teaching.head,
            self.head.dtype if self.head.dtype.itemsize < 4 else product_dtype(teaching.hidden, teaching.head.weight),
        )
        self.copies += 1
        self.always_stores = True

    def run_tile(
        self, tile: slice, rows: Tensor, labels: Tensor, buffer: Tensor, gradient_scale: Tensor | None
    ) -> Tensor:
        alpha, tau, blocks = self.teaching.weight, self.teaching.temperature, self.head.blocks
        teacher_rows = self.teaching.hidden[tile].to(self.teacher.dtype)
        at_label, under_prior, kl = self.prior.new_zeros(3, len(rows))
        normalisers = self.prior.new_empty(3, len(blocks), len(rows))
        for number, block in enumerate(blocks):
            student, teacher, *slope = self.stored(buffer, rows, block)
            student.copy_(self.head.block_logits(rows, block, *slope))
            torch.div(self.teacher.block_logits(teacher_rows, block), tau, out=teacher)
            columns, inside = locate(labels, block)
            at_label += torch.where(inside, student.gather(1, columns), 0)[:, 0]
            under_prior.addmv_(student, self.prior[block])
            normalisers[:, number] = torch.stack([_log_sum_exp(each) for each in (student, student / tau, teacher)])
        plain, softened, of_teacher = normalisers.logsumexp(1)[..., None]
        for block in blocks:
            student, teacher, *slope = self.stored(buffer, rows, block)
            log_softened, log_teacher = (student / tau).sub_(softened), teacher.sub_(of_teacher)
            # A class that is ruled out has a probability of nearly 0 here, so its gap must not be 1e30.
            gap = (log_teacher - log_softened).masked_fill_(log_teacher < -1e4, 0)
            q = exp_without_underflow(log_teacher, out=teacher)
            kl += gap.mul_(q).sum(1)
            if self.wants_gradients:
                error = exp_without_underflow(student.sub_(plain), out=student).sub_(
                    self.prior[block], alpha=float(self.smoothing)
                )
                self.subtract_labels(error, labels, block)
                error.mul_(1 - alpha).add_(exp_without_underflow(log_softened).sub_(q), alpha=alpha * tau)
                self.backpropagate(error, slope, tile, rows, block, gradient_scale)
        nll, distilled = plain[:, 0] - at_label, tau**2 * kl
        label_loss = (1 - self.smoothing) * nll + self.smoothing * (plain[:, 0] - under_prior)
        return torch.stack([(1 - alpha) * label_loss + alpha * distilled, nll, label_loss, distilled])


def _log_sum_exp(values: Tensor) -> Tensor:
    peak = values.amax(1)
    below_peak = values - peak[:, None]
    return exp_without_underflow(below_peak, out=below_peak).sum(1).log_().add_(peak)
