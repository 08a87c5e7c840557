"""The analytic temperature of Hasegawa and Sakai (arXiv 2504.15594), and the normalised head that it goes with."""

import logging
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from hf_calib.errors import InputError
from hf_calib.losses.head import widest_float

logger = logging.getLogger(__name__)

_LOWEST, _HIGHEST = 1.0, 512.0


def analytic_temperature(feature_dim: int, *, num_classes: int | None = None, csg: float | None = None) -> float:
    """The temperature to train with, for an output layer with `feature_dim` inputs behind BatchNorm.

    With the task's `csg` and `num_classes`: `0.3191·√M + 20.74 + 3.746·ln(csg) − 7.380·ln(K)`. Without:
    `0.7239·√M − 4.706`. The result is kept between 1 and 512; the natural logarithm and the floor are our choices.

    Example:
        analytic_temperature(768, num_classes=10, csg=3.5)  # 17.283
    """
    if feature_dim < 1 or (num_classes is not None and num_classes < 2):
        raise InputError(
            f"Need a feature_dim of at least 1 and at least 2 classes, not {feature_dim} and {num_classes}."
        )
    if csg is None:
        value = 0.7239 * math.sqrt(feature_dim) - 4.706
    elif num_classes is None or not 0 <= csg < math.inf:
        raise InputError(f"csg ({csg}) must be finite, not negative, and given together with num_classes.")
    else:
        difficulty = math.log(csg) if csg else -math.inf
        value = 0.3191 * math.sqrt(feature_dim) + 20.74 + 3.746 * difficulty - 7.380 * math.log(num_classes)
    if value < _LOWEST:
        logger.warning(f"The formula gives a temperature of {value:.3g}, so the floor of {_LOWEST:g} is used.")
    return min(max(value, _LOWEST), _HIGHEST)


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
    """BatchNorm over the rows of all ranks, also on the CPU. A batch of one row uses the running statistics."""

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
            is_batch, count = count > 1, count.clamp_min(2)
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
    def fold_into(self, layer: nn.Linear) -> None:
        weight, bias = self.weight.float(), None if self.bias is None else self.bias.float()
        if self.norm is not None:
            assert self.norm.running_mean is not None and self.norm.running_var is not None
            gain = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
            weight, bias = weight * gain, weight @ (self.norm.bias - gain * self.norm.running_mean) + bias
        layer.weight.copy_(weight / self.temperature)
        if bias is not None:
            layer.bias.copy_(bias / self.temperature)
