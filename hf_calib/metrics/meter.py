"""What a predicted distribution says about each target's label, and calibration metrics from running sums of that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.accelerated import KernelSweep, can_use_kernel
from hf_calib.losses.head import LinearHead, TiledHead, logit_tiles, widest_float
from hf_calib.losses.priors import for_labels, prior_like
from hf_calib.losses.smoothing import exp_without_underflow, prior_mean, real_rows
from hf_calib.metrics.calibration import Reliability

# Logits are scored in chunks that stay in cache; an accelerator prefers few, large kernels.
_CPU_CHUNK_LOGITS = 1 << 19
_ACCELERATOR_CHUNK_LOGITS = 1 << 23
_MEANS = ("nll", "brier", "entropy")


class Scores(NamedTuple):
    label: Tensor
    predicted: Tensor
    confidence: Tensor
    nll: Tensor
    brier: Tensor
    entropy: Tensor
    loss: Tensor


Columns = TypeVar("Columns", bound=tuple[Tensor, ...])


def concatenated(parts: Sequence[Columns]) -> Columns:
    return type(parts[0])(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _in_chunks(measure: Callable[[Tensor, Tensor], Columns], logits: Tensor, labels: Tensor) -> Columns:
    chunk_logits = _CPU_CHUNK_LOGITS if logits.device.type == "cpu" else _ACCELERATOR_CHUNK_LOGITS
    rows = max(1, chunk_logits // logits.shape[-1])
    with torch.autocast(logits.device.type, enabled=False):
        return concatenated([measure(*chunk) for chunk in zip(logits.split(rows), labels.split(rows), strict=True)])


@torch.no_grad()
def score(logits: Tensor, labels: Tensor, smoothing: float = 0.0, prior: Tensor | None = None) -> Scores:
    """Score `[rows, classes]` logits against real labels. Only `loss` depends on the smoothing."""
    return _in_chunks(
        partial(_score_chunk, smoothing=smoothing, prior=prior_like(prior, logits.shape[-1], logits)), logits, labels
    )


def _score_chunk(logits: Tensor, labels: Tensor, smoothing: float, prior: Tensor) -> Scores:
    peak, predicted = logits.max(-1)
    below_peak = logits - peak[:, None].to(prior.dtype)
    at_label = below_peak.gather(1, labels[:, None])[:, 0]
    under_prior = prior_mean(below_peak, logits, for_labels(prior, labels)) if smoothing else None
    exponentials = exp_without_underflow(below_peak)
    total = exponentials.sum(-1)
    log_total = total.log()
    nll = log_total - at_label
    entropy = log_total - below_peak.mul_(exponentials).sum(-1) / total
    brier = exponentials.square_().sum(-1) / total.square() - 2 * (-nll).exp() + 1
    loss = nll if under_prior is None else (1 - smoothing) * nll + smoothing * (log_total - under_prior)
    return Scores(labels, predicted, 1 / total, nll, brier.clamp_min(0), entropy, loss)


@dataclass(frozen=True, eq=False)
class TargetScorer:
    """`score` with its settings. Unlike any other function of the logits, the kernel can compute it."""

    smoothing: float = 0.0
    prior: Tensor | None = None

    def __call__(self, logits: Tensor, labels: Tensor) -> Scores:
        return score(logits, labels, self.smoothing, self.prior)


class HeadInput(NamedTuple):
    """All that the logits of a batch's real targets follow from. `dtype` is that of the products."""

    rows: Tensor
    labels: Tensor
    head: LinearHead
    dtype: torch.dtype

    def measured(self, of_logits: Callable[[Tensor, Tensor], Columns]) -> Columns:
        """What `of_logits` says of each row, a tile at a time."""
        rows, labels, head, dtype = self
        if isinstance(of_logits, TargetScorer) and can_use_kernel(head, dtype):
            prior = prior_like(of_logits.prior, len(head.weight), rows.new_empty(0, dtype=dtype))
            sweep = KernelSweep(rows, TiledHead(head, dtype), of_logits.smoothing, prior, [False] * 4)
            return cast(Columns, Scores(label=labels, **sweep.row_figures(labels)._asdict()))
        return concatenated([of_logits(*tile) for tile in logit_tiles(rows, labels, head, dtype)])


class Derivatives(NamedTuple):
    """For each target, the slope and the curvature of its NLL with respect to the inverse temperature."""

    slope: Tensor
    curvature: Tensor


@torch.no_grad()
def nll_derivatives(logits: Tensor, labels: Tensor, beta: float) -> Derivatives:
    def of_chunk(logits: Tensor, labels: Tensor) -> Derivatives:
        below_peak = (
            logits - logits.amax(-1, keepdim=True).to(torch.promote_types(logits.dtype, torch.float32))
        ) * beta
        at_label = below_peak.gather(1, labels[:, None])[:, 0]
        weights = exp_without_underflow(below_peak)
        total = weights.sum(-1)
        mean = weights.mul_(below_peak).sum(-1) / total
        return Derivatives((mean - at_label) / beta, (weights.mul_(below_peak).sum(-1) / total - mean**2) / beta**2)

    return _in_chunks(of_chunk, logits, labels)


class Curves(NamedTuple):
    """For each target: whether it is predicted right, and its log-confidence and NLL at each inverse temperature."""

    correct: Tensor
    log_confidence: Tensor
    nll: Tensor


@torch.no_grad()
def temperature_curves(logits: Tensor, labels: Tensor, betas: Sequence[float]) -> Curves:
    def of_chunk(logits: Tensor, labels: Tensor) -> Curves:
        peak, predicted = logits.max(-1, keepdim=True)
        below_peak = logits - peak.to(torch.promote_types(logits.dtype, torch.float32))
        log_totals = torch.stack([exp_without_underflow(below_peak * beta).sum(-1).log() for beta in betas], dim=1)
        at_label = below_peak.gather(1, labels[:, None]) * below_peak.new_tensor(betas)
        return Curves(predicted[:, 0] == labels, -log_totals, log_totals - at_label)

    return _in_chunks(of_chunk, logits, labels)


class CalibrationMeter:
    """Hard-label metrics over any number of batches, in constant memory.

    Each is a mean over targets, so batching does not change it. ECE is top-label, over `num_bins` bins of equal width
    that are closed on the right. Sums are float64 and counts int64.

    Example:
        meter = CalibrationMeter()
        for inputs, labels in batches:
            meter.update(model(inputs), labels)
        meter.compute()["ece"]
    """

    def __init__(self, num_bins: int = 15) -> None:
        if num_bins < 1:
            raise InputError(f"num_bins is {num_bins}, but must be at least 1.")
        self.num_bins = num_bins
        self._counts = torch.zeros(num_bins, dtype=torch.int64)
        self._hits = torch.zeros(num_bins, dtype=torch.int64)
        self._confidence = torch.zeros(num_bins, dtype=torch.float64)
        self._sums = torch.zeros(len(_MEANS), dtype=torch.float64)

    def update(
        self, logits: Tensor | None = None, labels: Tensor | None = None, *, probs: Tensor | None = None
    ) -> None:
        """Add logits or `probs`, with classes on the last axis. Labels of -100 are skipped, and none are shifted."""
        if labels is None or (logits is None) == (probs is None):
            raise InputError("Give update(logits, labels), or update(probs=probs, labels=labels).")
        values = torch.as_tensor(probs if logits is None else logits).detach()
        values, labels = real_rows(values, torch.as_tensor(labels), values.shape[-1])
        are_probs = bool((values >= 0).all() and ((values.sum(-1, dtype=torch.float32) - 1).abs() < 0.02).all())
        if probs is not None and not are_probs:
            raise InputError("probs must not be negative, and each row must add up to 1. Give logits as logits.")
        if probs is None and are_probs and len(values):
            raise InputError(
                "Each row of these logits adds up to 1, so they look like probabilities. Give those as probs=. If they "
                "are logits, give their log_softmax."
            )
        self.add_scores(score(values if probs is None else values.to(widest_float(values.device)).log(), labels))

    def add_scores(self, scores: Scores) -> None:
        confidence = scores.confidence.cpu()
        # Edges are rounded as the confidences were, so that one that lies on an edge falls in the bin below it.
        edges = (torch.arange(1, self.num_bins, dtype=torch.float64) / self.num_bins).to(confidence.dtype)
        bins = torch.bucketize(confidence, edges)
        self._counts += bins.bincount(minlength=self.num_bins)
        self._hits += bins[(scores.predicted == scores.label).cpu()].bincount(minlength=self.num_bins)
        self._confidence += bins.bincount(confidence.double(), minlength=self.num_bins)
        self._sums += torch.stack([getattr(scores, name).cpu().sum(dtype=torch.float64) for name in _MEANS])

    def merge(self, other: "CalibrationMeter") -> Self:
        """Add everything that `other` has seen to this meter."""
        if other.num_bins != self.num_bins:
            raise InputError(f"Cannot merge meters of {self.num_bins} and {other.num_bins} bins. Use the same number.")
        self._counts += other._counts
        self._hits += other._hits
        self._confidence += other._confidence
        self._sums += other._sums
        return self

    def compute(self) -> dict[str, float]:
        """The metrics so far. All but `tokens` are NaN before the first target, and after a NaN logit."""
        count = self._counts.sum()
        nll, brier, entropy = self._sums / count
        confidence = float(self._confidence.sum() / count)
        return {
            "nll": float(nll),
            "perplexity": float(nll.exp()),
            "accuracy": math.nan if math.isnan(confidence) else int(self._hits.sum()) / int(count),
            "confidence": confidence,
            "ece": float((self._hits - self._confidence).abs().sum() / count),
            "brier": float(brier),
            "entropy": float(entropy),
            "tokens": int(count),
        }

    def reliability(self) -> Reliability:
        return Reliability(
            self._counts.numpy().copy(), (self._confidence / self._counts).numpy(), (self._hits / self._counts).numpy()
        )
