"""A classifier's loss terms, one value for each row. `labels` are distributions: one-hot, mixed or soft."""

import torch
from torch import Tensor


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
