"""The head that goes with the analytic temperature: BatchNorm, a linear layer, and a division."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hf_calib.errors import InputError
from hf_calib.losses.head import widest_float

_LEAST_VOLUME = 1e-4
_MOST_DIMENSIONS = 64
_ROWS_FOR_PROJECTION = 5000
_DISTANCES_AT_ONCE = 1 << 23


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


class SharedBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the rows of all ranks, also on the CPU. A batch of too few rows uses the running statistics."""

    fewest_rows = 2
    rows_count = True  # False while this rank's batch is only a filler.

    def forward(self, features: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        mean, variance = self.running_mean, self.running_var
        if self.training:
            # Sums of squares lose too many digits in float32, but Apple's GPUs have nothing wider.
            rows = features.to(widest_float(features.device)) * self.rows_count
            sums = torch.stack(
                [torch.full_like(rows[0], len(rows) * self.rows_count), rows.sum(0), rows.square().sum(0)]
            )
            count, total, squares = _SumOverRanks.apply(sums) if dist.is_available() and dist.is_initialized() else sums
            # Chosen on the device, so that the host need not wait to learn the number of rows.
            is_batch, count = count >= self.fewest_rows, count.clamp_min(2)
            old_mean, old_variance = mean.to(rows.dtype, copy=True), variance.to(rows.dtype, copy=True)
            mean = torch.where(is_batch, total / count, old_mean)
            variance = torch.where(is_batch, (squares / count - mean.square()).clamp_min(0), old_variance)
            unbiased = torch.where(is_batch, variance * count / (count - 1), old_variance)
            self.running_mean.lerp_(mean.detach().to(self.running_mean.dtype), self.momentum)
            self.running_var.lerp_(unbiased.detach().to(self.running_var.dtype), self.momentum)
        return (features - mean.float()) * (variance.float() + self.eps).rsqrt() * self.weight + self.bias


class NormalisedHead(nn.Module):
    """`linear(norm(features)) / temperature`, which folds into one linear layer."""

    def __init__(self, layer: nn.Linear, temperature: float, batch_norm: bool) -> None:
        super().__init__()
        assert layer.bias is not None or not batch_norm
        self.weight = nn.Parameter(layer.weight.detach().clone())
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().clone())
        self.norm = SharedBatchNorm(layer.in_features, device=layer.weight.device) if batch_norm else None
        self.temperature = temperature

    def forward(self, features: Tensor) -> Tensor:
        features = features if self.norm is None else self.norm(features).to(features.dtype)
        return F.linear(features, self.weight, self.bias) / self.temperature

    @torch.no_grad()
    def start_from(self, features: Tensor, keeps_logits: bool) -> None:
        """Take BatchNorm's statistics from these rows. With `keeps_logits`, the logits stay those of the layer."""
        if self.norm is not None:
            assert self.norm.running_mean is not None and self.norm.running_var is not None and self.bias is not None
            mean = self.norm.running_mean.copy_(features.mean(0))
            variance = self.norm.running_var.copy_(features.var(0).nan_to_num(1.0))
            if keeps_logits:
                self.bias.add_(self.weight.float() @ mean)
                self.weight.mul_((variance + self.norm.eps).sqrt())
        for parameter in self.parameters(recurse=False) if keeps_logits else ():
            parameter.mul_(self.temperature)

    @torch.no_grad()
    def folded_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a whole `state_dict` of this head, that of a linear layer with the same logits."""
        parts = {name: state[name].float() for name in ("weight", "bias") if name in state}
        if self.norm is not None:
            gain, shift, mean, variance = (
                state[f"norm.{name}"].float() for name in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain * (variance + self.norm.eps).rsqrt()
            parts = {"weight": parts["weight"] * gain, "bias": parts["weight"] @ (shift - gain * mean) + parts["bias"]}
        return {name: (values / self.temperature).to(state["weight"].dtype) for name, values in parts.items()}


def cumulative_spectral_gradient(
    features: ArrayLike | Tensor, labels: ArrayLike | Tensor, *, samples_per_class: int = 250, k: int = 3, seed: int = 0
) -> float:
    """How much the classes overlap (Branchaud-Charron et al., CVPR 2019): from 0 up to their number less 1.

    Up to 64 dimensions this is the published measure. Beyond that, the volume around a point spans hundreds of orders
    of magnitude, and one sample would decide a whole class. Our choice there: find neighbours among the first 64
    principal components, and weigh all samples alike, as the published floor on the volume does for pixels in [0, 1].

    Example:
        csg = cumulative_spectral_gradient(features, labels)
    """
    points, classes = torch.as_tensor(features).cpu(), np.unique(np.asarray(labels), return_inverse=True)[1]
    if points.ndim < 2 or len(points) != len(classes):
        raise InputError(
            f"Features of shape {tuple(points.shape)} do not fit {len(classes)} labels. Give a row for each."
        )
    num_classes, points = int(classes.max(initial=0)) + 1, points.flatten(1)
    if num_classes < 2 or not 1 <= k < len(points) or samples_per_class < 1:
        raise InputError(f"CSG needs two classes, more than k={k} rows, and k and samples_per_class of at least 1.")
    if not all(part.isfinite().all() for part in points.split(_ROWS_FOR_PROJECTION)):
        raise InputError("The features hold NaN or infinite values.")
    is_wide = points.shape[1] > _MOST_DIMENSIONS
    points = _principal_components(points) if is_wide else points.double() - points.double().mean(0)
    generator, half_norms, owners = np.random.default_rng(seed), points.square().sum(1) / 2, torch.from_numpy(classes)
    similarity = torch.empty(num_classes, num_classes, dtype=torch.float64)
    for label in range(num_classes):
        samples = torch.from_numpy(generator.permutation(np.flatnonzero(classes == label))[:samples_per_class])
        parts = samples.split(max(1, _DISTANCES_AT_ONCE // len(points)))
        neighbours = torch.cat([_nearest_others(points, half_norms, part, k) for part in parts])
        log_volume = (
            (2 * (points[neighbours] - points[samples, None]).abs().amax(1))
            .log()
            .sum(1)
            .clamp_min(math.log(_LEAST_VOLUME))
        )
        weights = (torch.zeros_like(log_volume) if is_wide else -log_volume).double().softmax(0) / k
        similarity[label] = owners[neighbours].flatten().bincount(weights.repeat_interleave(k), minlength=num_classes)
    affinity = 1 - torch.cdist(similarity, similarity, p=1) / 2
    eigenvalues = torch.linalg.eigvalsh(torch.diag(affinity.sum(1)) - affinity)
    return max(0.0, float((eigenvalues.diff() / torch.arange(num_classes, 1, -1)).cummax(0).values.sum()))


def _nearest_others(points: Tensor, half_norms: Tensor, samples: Tensor, k: int) -> Tensor:
    nearness = torch.addmm(-half_norms, points[samples], points.T)
    nearness[torch.arange(len(samples)), samples] = -torch.inf
    return nearness.topk(k).indices


def _principal_components(points: Tensor) -> Tensor:
    sample = points[:: max(1, len(points) // _ROWS_FOR_PROJECTION)].float()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        directions = torch.pca_lowrank(sample, min(_MOST_DIMENSIONS, len(sample)), niter=4)[2]
    return torch.cat([(part.float() - sample.mean(0)) @ directions for part in points.split(_ROWS_FOR_PROJECTION)])
