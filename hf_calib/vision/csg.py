"""The cumulative spectral gradient (Branchaud-Charron et al., CVPR 2019): how much a task's classes overlap."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hf_calib.errors import InputError

_LEAST_VOLUME = 1e-4
_MOST_DIMENSIONS = 64
_ROWS_FOR_PROJECTION = 5000
_DISTANCES_AT_ONCE = 1 << 23


def cumulative_spectral_gradient(
    features: ArrayLike | Tensor, labels: ArrayLike | Tensor, *, samples_per_class: int = 250, k: int = 3, seed: int = 0
) -> float:
    """From 0, for classes that do not touch, up to the number of classes less 1.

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
