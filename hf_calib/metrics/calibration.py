"""Calibration errors, with intervals that allow for their bias.

Each error is a norm of the bins' gaps between accuracy and confidence. Noise can only lengthen a gap of zero, so the
figure is too high on average, and resampling adds the same bias again. The interval is therefore built from the
figure's own error. The lower end subtracts that error as it would be if the gaps that look like noise were zero. The
upper end needs only the error along the observed gaps, since a norm is convex.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from hf_calib.metrics.intervals import Z_95, Bootstrap, Estimate, ratio, wilson_bounds

NUM_BINS = 15
# A gap within this many standard errors of zero may be noise.
_NOISE_ERRORS = 2.5
_MANY_CLASSES, _DRAWS_FOR_MANY_CLASSES = 200, 200


@dataclass(frozen=True)
class Reliability:
    """For each bin: its count, mean confidence and accuracy (NaN if empty), and the accuracy's interval if known."""

    counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def equal_width_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Closed on the right."""
    return np.searchsorted(np.arange(1, num_bins) / num_bins, confidence)


def equal_mass_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Tied values share a bin, so that the order of the rows does not matter."""
    return np.searchsorted(np.quantile(confidence, np.arange(1, num_bins) / num_bins), confidence)


class Binned:
    """Sums by bin, for the data and for each draw."""

    def __init__(
        self, bootstrap: Bootstrap, confidence: np.ndarray, hits: np.ndarray, bins: np.ndarray, count: int
    ) -> None:
        self.counts, self.confidence, self.hits = (
            bootstrap.sums(each, bins, count) for each in (None, confidence, hits)
        )
        self.total = self.counts.sum(1, keepdims=True)

    def reliability(self, z: float = Z_95) -> Reliability:
        counts, accuracy = self.counts[0], ratio(self.hits[0], self.counts[0])
        # Tokens of one sentence are alike, so they count for fewer: as many as would give the bootstrap's variance.
        excess = np.square(self.hits - np.nan_to_num(accuracy) * self.counts).mean(0)
        design_effect = np.fmax(1, ratio(excess, counts * accuracy * (1 - accuracy)))
        bounds = wilson_bounds(accuracy, np.maximum(counts / design_effect, 1), z)
        return Reliability(counts, ratio(self.confidence[0], counts), accuracy, *bounds)

    def _gaps(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gaps in the data and in each draw, draws of their error, and the part of them that is not noise."""
        gaps = np.nan_to_num(ratio(self.hits - self.confidence, scale))
        errors, confidence = gaps - gaps[0], self.confidence[0]
        # A bin without a single miss shows no variation, yet a calibrated model would have some.
        calibrated = np.nan_to_num(ratio(confidence * (1 - ratio(confidence, self.counts[0])), scale[0] ** 2))
        missing = np.sqrt(np.maximum(0, calibrated - errors.var(0)))
        errors += missing * np.random.default_rng(0).standard_normal(errors.shape)
        # Pulled toward zero rather than cut off: a gap that only just stands out may still be small.
        return gaps, errors, np.sign(gaps[0]) * np.maximum(0, np.abs(gaps[0]) - _NOISE_ERRORS * errors.std(0))

    def l1_parts(self) -> np.ndarray:
        gaps, errors, firm = self._gaps(self.total)
        return np.stack(
            [np.abs(gaps).sum(1), np.abs(firm + errors).sum(1) - np.abs(firm).sum(), errors @ np.sign(gaps[0])]
        )

    def ece(self) -> Estimate:
        estimate, bins = _norm_estimate(self.l1_parts()), self.reliability()
        # Where a bin is all right or all wrong, no draw varies. Its accuracy is uncertain all the same.
        unanimous = (bins.accuracy == 0) | (bins.accuracy == 1)
        if estimate.value is None or estimate.draws is None or not unanimous.any():
            return estimate
        assert bins.low is not None and bins.high is not None
        farthest = np.maximum(np.abs(bins.low - bins.confidence), np.abs(bins.high - bins.confidence))
        growth = (farthest - np.abs(bins.accuracy - bins.confidence)) * bins.counts / bins.counts.sum()
        high = max(estimate.high or 0.0, estimate.value + float(growth[unanimous].max()))
        return replace(estimate, low=estimate.low or 0.0, high=min(1.0, high))

    def ece_of_a_perfect_model(self) -> float:
        """What chance alone gives on average, with these confidences and this many rows."""
        counts, generator = self.counts[0].astype(int), np.random.default_rng(0)
        confidence = np.nan_to_num(ratio(self.confidence[0], counts)).clip(0, 1)
        hits = generator.binomial(counts, confidence, (1000, len(counts)))
        return float(np.abs(hits - self.confidence[0]).sum(1).mean() / counts.sum())

    def mce(self) -> Estimate:
        """The largest gap. Its interval holds if those of all bins do, which are widened to make that 95% likely."""
        filled = self.counts[0] > 0
        bins = self.reliability(NormalDist().inv_cdf(1 - 0.025 / filled.sum()))
        below, above = (bins.confidence - bins.high)[filled], (bins.low - bins.confidence)[filled]
        value = np.abs(bins.accuracy - bins.confidence)[filled].max()
        return Estimate(float(value), float(max(0, below.max(), above.max())), float(max(-below.min(), -above.min())))

    def debiased_rms_error(self) -> Estimate:
        """The root mean square gap, less each bin's sampling variance (Kumar, Liang and Ma, 2019)."""
        counts, accuracy = self.counts[0], ratio(self.hits[0], self.counts[0])
        gaps, errors, firm = self._gaps(np.sqrt(self.counts * self.total))
        norms = np.linalg.norm(gaps, axis=1)
        inflation = np.linalg.norm(firm + errors, axis=1) - np.linalg.norm(firm)
        plain = _norm_estimate(np.stack([norms, inflation, errors @ gaps[0] / max(norms[0], 1e-300)]))
        variance = ratio(counts / counts.sum() * accuracy * (1 - accuracy), counts - 1)
        value = float(np.sqrt(max(0, np.nansum(gaps[0] ** 2 - variance))))
        return Estimate(value) if plain.low is None else Estimate(value, min(plain.low, value), plain.high)


def _norm_estimate(parts: np.ndarray) -> Estimate:
    value, (draws, inflation, along_gaps) = float(parts[0, 0]), parts[:, 1:]
    if not len(draws):
        return Estimate(value)
    low, high = value - max(0, np.quantile(inflation, 0.975)), value - min(0, np.quantile(along_gaps, 0.025))
    if high - low < 1e-12:
        # Every draw is alike, which says nothing of how far the figure may be off.
        return Estimate(value, draws=draws, error_bounds=(inflation, along_gaps))
    return Estimate(value, max(0.0, float(low)), min(1.0, float(high)), draws, (inflation, along_gaps))


def classwise_ece(bootstrap: Bootstrap, probs: np.ndarray, labels: np.ndarray, num_bins: int) -> Estimate:
    """The mean over classes of the ECE of that class's probability."""
    # A mean over many classes varies so evenly that fewer draws find its ends, and each costs a pass for each class.
    bootstrap = bootstrap.with_draws(_DRAWS_FOR_MANY_CLASSES) if probs.shape[1] > _MANY_CLASSES else bootstrap
    return mean_ece(
        Binned(bootstrap, column, labels == label, equal_width_bins(column, num_bins), num_bins)
        for label, column in enumerate(map(np.ascontiguousarray, probs.T))
    )


def mean_ece(each: Iterable[Binned]) -> Estimate:
    return _norm_estimate(np.mean([bins.l1_parts() for bins in each], axis=0))
