"""The label loss together with divergences, a tile at a time: from a teacher, and between two dropout passes.

With the teacher's `q = softmax(t/τ)`, the gradient of `τ²·KL(q ‖ softmax(z/τ))` is `τ·(softmax(z/τ) − q)`.

For two passes with the gap `δ = z_a − z_b`, `KL(p_a ‖ p_b) + KL(p_b ‖ p_a)` is `E_a[δ] − E_b[δ]`. Its gradient at `z_a`
is `p_a·(δ − E_a[δ]) + p_a − p_b`, and likewise at `z_b`. Each of the two rows is charged half of that sum.

Both gradients join the label loss's inside the tile, so the head still needs only its three matrix products.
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


class DivergenceSweep(Sweep):
    """Its parts are the NLL, the label loss, the distillation loss and the consistency loss, of those that it has."""

    def __init__(self, teaching: Teaching | None, *student: Any, **settings: Any) -> None:
        super().__init__(*student, **settings)
        self.teaching, self.always_stores = teaching, True
        if teaching is not None:
            is_narrow = self.head.dtype.itemsize < 4
            dtype = self.head.dtype if is_narrow else product_dtype(teaching.hidden, teaching.head.weight)
            self.teacher = TiledHead(teaching.head, dtype)
            self.copies += 1

    def run_tile(
        self, tile: slice, rows: Tensor, labels: Tensor, buffer: Tensor, gradient_scale: Tensor | None
    ) -> Tensor:
        teaching, blocks, is_replayed = self.teaching, self.head.blocks, isinstance(self.smoothing, Tensor)
        alpha, tau = (0.0, 1.0) if teaching is None else (teaching.weight, teaching.temperature)
        at_label, under_prior, kl = self.prior.new_zeros(3, len(rows))
        # Of the student, of the softened student and of the teacher; and each block's own mean of the gap.
        normalisers = self.prior.new_zeros(3, len(blocks), len(rows))
        block_gaps = self.prior.new_zeros(len(blocks), len(rows))
        for number, block in enumerate(blocks):
            student, teacher, slope = self._places(buffer, rows, block)
            student.copy_(self.head.block_logits(rows, block, *slope))
            columns, inside = locate(labels, block)
            at_label += torch.where(inside, student.gather(1, columns), 0)[:, 0]
            under_prior.addmv_(student, self.prior[block])
            normalisers[0, number], exponentials = _log_sum_exp(student)
            if self.rdrop_weight:
                weighted = torch.linalg.vecdot(_in_pairs(exponentials), _gap(student)).flatten()
                block_gaps[number] = weighted / exponentials.sum(1)
            if teaching is not None:
                teacher_rows = teaching.hidden[tile].to(self.teacher.dtype)
                torch.div(self.teacher.block_logits(teacher_rows, block), tau, out=teacher)
                normalisers[1:, number] = torch.stack([_log_sum_exp(each)[0] for each in (student / tau, teacher)])
        plain, softened, of_teacher = normalisers.logsumexp(1)[..., None]
        mean_gaps = (normalisers[0].softmax(0) * block_gaps).sum(0)
        for block in blocks:
            student, teacher, slope = self._places(buffer, rows, block)
            if teaching is not None:
                log_softened, log_teacher = (student / tau).sub_(softened), teacher.sub_(of_teacher)
                # A class that is ruled out has a probability of nearly 0 here, so its ratio must not be 1e30.
                log_ratio = (log_teacher - log_softened).masked_fill_(log_teacher < -1e4, 0)
                q = exp_without_underflow(log_teacher, out=teacher)
                kl += log_ratio.mul_(q).sum(1)
            if self.wants_gradients:
                error = self._error(student, plain, mean_gaps, labels, block, 1 - alpha)
                if teaching is not None:
                    error.add_(exp_without_underflow(log_softened).sub_(q), alpha=alpha * tau)
                if is_replayed:
                    error.masked_fill_(labels[:, None] < 0, 0)
                self.backpropagate(error, slope, tile, rows, block, gradient_scale)
        nll = plain[:, 0] - at_label
        label_loss = (1 - self.smoothing) * nll + self.smoothing * (plain[:, 0] - under_prior)
        loss, parts = (1 - alpha) * label_loss + alpha * tau**2 * kl, [nll, label_loss]
        if teaching is not None:
            parts.append(tau**2 * kl)
        if self.rdrop_weight:
            parts.append(_gap(mean_gaps).flatten().repeat_interleave(2) / 2)
            loss += self.rdrop_weight * parts[-1]
        return torch.stack([loss, *parts]).masked_fill_(labels < 0, 0)

    def _places(self, buffer: Tensor, rows: Tensor, block: slice) -> tuple[Tensor, Tensor, list[Tensor]]:
        """For the student's logits, for the teacher's if there is one, and under a cap for the slope."""
        places = self.stored(buffer, rows, block)
        return places[0], places[self.teaching is not None], [] if self.head.cap is None else [places[-1]]

    def _error(
        self, logits: Tensor, normaliser: Tensor, mean_gaps: Tensor, labels: Tensor, block: slice, label_weight: float
    ) -> Tensor:
        """The gradient of the label loss and the consistency term, in the place of the logits."""
        gap = _gap(logits) if self.rdrop_weight else None
        probs = exp_without_underflow(logits.sub_(normaliser), out=logits)
        if gap is not None:
            pairs = _in_pairs(probs)
            pull = (gap - mean_gaps.view(-1, 2, 1)).mul_(pairs).add_(_gap(probs))
        probs -= self.smoothing * self.prior[block]
        self.subtract_labels(probs, labels, block)
        if label_weight != 1:
            probs *= label_weight
        if gap is not None:
            pairs[:, 0].add_(pull[:, 0], alpha=self.rdrop_weight)
            pairs[:, 1].sub_(pull[:, 1], alpha=self.rdrop_weight)
        return probs


def _in_pairs(values: Tensor) -> Tensor:
    return values.unflatten(0, (len(values) // 2, 2))


def _gap(values: Tensor) -> Tensor:
    """The first pass less the second, as `[pairs, 1, ...]`."""
    pairs = _in_pairs(values)
    return pairs[:, :1] - pairs[:, 1:]


def _log_sum_exp(values: Tensor) -> tuple[Tensor, Tensor]:
    """With the exponentials, measured from each row's peak."""
    peak = values.amax(1)
    below_peak = values - peak[:, None]
    exponentials = exp_without_underflow(below_peak, out=below_peak)
    return exponentials.sum(1).log_().add_(peak), exponentials
