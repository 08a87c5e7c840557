"""Calibration metrics from running sums."""

import math
from typing import Self

import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.checks import real_rows
from hf_calib.losses.head import widest_float
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.scores import Scores, score

_MEANS = ("nll", "brier", "entropy")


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
