"""Label-smoothed cross-entropy from logits.

With the target `(1−ε)·onehot(y) + ε·u`, the loss is `(1−ε)·(−log p_y) + ε·(−u·log p)`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hf_calib.losses.checks import IGNORE_INDEX, check_smoothing, real_rows
from hf_calib.losses.priors import as_prior, for_labels, prior_like

# Models rule a class out with -inf or their type's lowest number. No real logit comes near this.
RULED_OUT = -1e30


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
