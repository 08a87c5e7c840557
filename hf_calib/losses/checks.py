"""Checks on the labels and the smoothing factor."""

import torch
from torch import Tensor

from hf_calib.errors import InputError

IGNORE_INDEX = -100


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
