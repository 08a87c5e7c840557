"""Label-smoothed cross-entropy from logits, and undoing the smoothing at inference.

With the target `(1−ε)·onehot(y) + ε·u`, the loss is `(1−ε)·(−log p_y) + ε·(−u·log p)`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.priors import as_prior, for_labels, prior_like

# Models rule a class out with -inf or their type's lowest number. No real logit comes near this.
RULED_OUT = -1e30
IGNORE_INDEX = -100
# The default floor of desmoothing gives all classes together at most this share of the mass that smoothing spread.
_FLOOR_SHARE = 0.01


class LossSums(NamedTuple):
    """Sums over the real targets. Only `loss` carries a gradient."""

    loss: Tensor
    nll: Tensor


def ruled_out(logits: Tensor) -> Tensor:
    return logits <= max(RULED_OUT, torch.finfo(logits.dtype).min)


def exp_without_underflow(below_peak: Tensor, out: Tensor | None = None) -> Tensor:
    """`exp` of logits less their maximum, which it clamps in place.

    Results near the bottom of the type's range take the CPU many times as long, here and in every product that they
    enter. The floor is e⁻⁴³ in float32, so that even its square stays clear: too small to move a sum that holds a 1.
    """
    return torch.exp(below_peak.clamp_min_(math.log(torch.finfo(below_peak.dtype).tiny) / 2 + 0.6), out=out)


def prior_mean(values: Tensor, logits: Tensor, prior: Tensor, may_read: bool = True) -> Tensor:
    """Each row's mean of `values` under the prior, spread over the classes that `logits` leave possible."""
    # On an accelerator, waiting to hear that there are none would cost more than the masks do.
    if may_read and logits.device.type == "cpu" and not ruled_out(logits.detach().amin(-1)).any():
        return (values * prior).sum(-1)
    impossible = ruled_out(logits)
    weights = prior.masked_fill(impossible, 0)
    return (values.masked_fill(impossible, 0) * weights).sum(-1) / weights.sum(-1).clamp_min(1e-30)


def smoothed_loss_sums(
    logits: Tensor, labels: Tensor, smoothing: float | Tensor, prior: Tensor | None, count: int | None = None
) -> LossSums:
    """`prior` is None or comes from `as_prior`. `count` is as in `real_rows`, and `smoothing` as in `Sweep`."""
    num_classes, is_replayed = logits.shape[-1], isinstance(smoothing, Tensor)
    logits, labels = real_rows(logits, labels, num_classes, count)
    is_ignored, labels = labels < 0, labels.clamp_min(0)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    nll = -log_probs.gather(1, labels[:, None])[:, 0].masked_fill(is_ignored, 0).sum()
    if not is_replayed and smoothing == 0:
        return LossSums(nll, nll.detach())
    prior = for_labels(prior_like(prior, num_classes, log_probs), labels)
    toward_prior = -prior_mean(log_probs, logits, prior, may_read=not is_replayed).masked_fill(is_ignored, 0).sum()
    return LossSums((1 - smoothing) * nll + smoothing * toward_prior, nll.detach())


def mean_over_targets(total: Tensor, labels: Tensor) -> Tensor:
    return total / (labels.long() != IGNORE_INDEX).sum().clamp_min(1).to(total.device)


def smoothed_cross_entropy(logits: Tensor, labels: Tensor, *, smoothing: float, prior: Tensor | None = None) -> Tensor:
    """Cross-entropy against `(1 − smoothing)·onehot + smoothing·prior`, as a mean over labels other than -100.

    Classes lie on the last axis of `logits`, and labels are not shifted. `prior` holds a non-negative weight for each
    class, and is uniform by default. Classes with a logit of `-inf` get no share of it. Without any real label the
    result is zero.

    Example:
        loss = smoothed_cross_entropy(model(inputs), labels, smoothing=0.1)
    """
    check_smoothing(smoothing)
    prior = None if prior is None else as_prior(prior, logits.shape[-1])
    return mean_over_targets(smoothed_loss_sums(logits, labels, smoothing, prior).loss, labels)


def check_smoothing(smoothing: float, name: str = "smoothing") -> None:
    if not 0 <= smoothing <= 1:
        raise InputError(f"{name} is {smoothing}, but must lie in [0, 1]. The usual value is 0.1.")


def outside_vocabulary(labels: Tensor, num_classes: int) -> Tensor:
    if labels.is_floating_point():
        raise InputError(f"Labels must be whole class numbers, but they have the type {labels.dtype}.")
    labels = labels.long()
    return (labels != IGNORE_INDEX) & ((labels < 0) | (labels >= num_classes))


def check_labels(labels: Tensor, num_classes: int) -> None:
    outside = outside_vocabulary(labels, num_classes)
    if outside.any():
        raise InputError(
            f"Label {int(labels[outside][0])} is outside the model's vocabulary of {num_classes} classes "
            f"(0 to {num_classes - 1}). Mark ignored positions with {IGNORE_INDEX}; "
            "after adding tokens, call model.resize_token_embeddings."
        )


def real_places(labels: Tensor, count: int | None = None) -> Tensor:
    """Where the flattened labels count. With their `count` known, the host need not wait for the device."""
    if count == labels.numel():
        return torch.arange(count, device=labels.device)
    is_ignored = labels.flatten().long() == IGNORE_INDEX
    return (~is_ignored).nonzero()[:, 0] if count is None else is_ignored.int().argsort(stable=True)[:count]


def real_rows(values: Tensor, labels: Tensor, num_classes: int, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows of `values` (`[..., width]`) whose label counts, and those labels, both flattened.

    Whoever gives `count`, the number of those labels, has also checked them. A step that is replayed gives the number
    of all labels, and gets every row.
    """
    if values.shape[:-1] != labels.shape:
        raise InputError(
            f"Labels of shape {tuple(labels.shape)} do not fit a tensor of shape {tuple(values.shape)}. "
            "Give one label for each position, and put classes or features on the last axis."
        )
    if count is None:
        check_labels(labels, num_classes)
    labels = labels.to(values.device).long().flatten()
    values = values.reshape(-1, values.shape[-1])
    kept = real_places(labels, count)
    if len(kept) == len(labels):
        return values, labels
    return values.index_select(0, kept), labels[kept]


def check_soft_labels(labels: Tensor, num_classes: int) -> None:
    """Each row is a distribution over the classes, or all -100."""
    if labels.ndim != 2 or labels.shape[1] != num_classes or not are_distributions(labels):
        raise InputError(
            f"Float labels must be rows of {num_classes} probabilities that sum to 1. For several labels at once, set "
            "problem_type='multi_label_classification' in the model's config."
        )


def are_distributions(labels: Tensor) -> Tensor:
    is_ignored, rows = (labels == IGNORE_INDEX).all(-1), labels.float()
    return (is_ignored | ((rows >= 0).all(-1) & ((rows.sum(-1) - 1).abs() < 0.01))).all()


def smoothed_targets(
    labels: Tensor, smoothing: float | Tensor, prior: Tensor, class_weights: Tensor | None = None
) -> Tensor:
    """`prior` is a vector, or a matrix whose row `y` is the prior of class `y`.

    Class weights scale a row by its true class. PyTorch scales each class's term instead, and the smoothed share of a
    heavy class then pulls every row toward it.
    """
    if class_weights is not None:
        labels = labels * class_weights
        prior = prior if prior.ndim == 2 else prior.expand(len(prior), -1)
    return (1 - smoothing) * labels + smoothing * (labels @ prior if prior.ndim == 2 else prior)


def label_loss(log_probs: Tensor, targets: Tensor, focal_gamma: float = 0.0) -> Tensor:
    """`−Σ_c t_c·(1 − p_c)^γ·log p_c`: the cross-entropy, with the focal factor of Lin et al."""
    terms = -targets * log_probs
    if focal_gamma:
        # The floor keeps the gradient finite at p = 1 when γ < 1.
        terms = terms * (-log_probs.expm1()).clamp_min(1e-12) ** focal_gamma
    return terms.sum(-1)


def negative_entropy(log_probs: Tensor) -> Tensor:
    return (log_probs.exp() * log_probs).sum(-1)


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """`KL(p ‖ q)`. A class that `p` rules out adds nothing."""
    log_p, log_q = log_p.clamp_min(-1e30), log_q.clamp_min(-1e30)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def consistency(log_p: Tensor, log_q: Tensor) -> Tensor:
    """R-Drop's term for two dropout passes: the mean of the divergences in both directions."""
    return (divergence(log_p, log_q) + divergence(log_q, log_p)) / 2


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """`τ²·KL(teacher ‖ student)`, both at temperature τ. The factor keeps the gradient's size as τ changes."""
    return temperature**2 * divergence(
        *((each.float() / temperature).log_softmax(-1) for each in (teacher_logits, logits))
    )


def margins(logits: Tensor) -> Tensor:
    """For every class, its logit less the largest of the others."""
    top, places = logits.topk(2, dim=-1)
    is_top = torch.arange(logits.shape[-1], device=logits.device) == places[..., :1]
    return logits - torch.where(is_top, top[..., 1:], top[..., :1])


def margin_loss(logits: Tensor, labels: Tensor, margin: float) -> Tensor:
    """The squared hinge of each label's margin, weighted by the label's share."""
    return (labels * (margin - margins(logits)).relu().square()).sum(-1)


class Desmoother:
    """Turns the logits of a model that was trained with smoothing into desmoothed log-probabilities.

    That is `p ∝ max(q − ε·u, floor)`, for its probabilities `q` and the prior `u`.

    Args:
        smoothing: The ε that the model was trained with.
        prior: The weights that it was smoothed toward; uniform by default.
        floor: The least probability of any class before renormalising; `0.01·ε/K` by default.

    Example:
        model.generate(**inputs, logits_processor=[Desmoother(0.1)])
    """

    def __init__(self, smoothing: float, prior: Tensor | None = None, floor: float | None = None) -> None:
        if not 0 <= smoothing < 1:
            raise InputError(f"smoothing is {smoothing}, but only one in [0, 1) can be undone.")
        if floor is not None and not 0 < floor < 1:
            raise InputError(f"floor is {floor}, but must lie in (0, 1).")
        self.smoothing, self.floor = smoothing, floor
        self.prior = None if prior is None else as_prior(prior)
        if self.prior is not None and self.prior.ndim != 1:
            raise InputError("Smoothing toward a prior for each class cannot be undone. Use a temperature.")

    def log_probs(self, logits: Tensor) -> Tensor:
        num_classes = logits.shape[-1]
        if self.prior is not None and len(self.prior) != num_classes:
            raise InputError(f"The prior has length {len(self.prior)}, but the logits have {num_classes} classes.")
        prior = prior_like(self.prior, num_classes, logits)
        if self.smoothing == 0:
            return logits.log_softmax(-1, dtype=prior.dtype)
        floor = self.floor or _FLOOR_SHARE * self.smoothing / num_classes
        kept = (logits.softmax(-1, dtype=prior.dtype) - self.smoothing * prior).clamp_min(floor)
        # What generation has ruled out, such as an early EOS, stays ruled out.
        return kept.log().masked_fill(ruled_out(logits), -torch.inf).log_softmax(-1)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.log_probs(scores)
