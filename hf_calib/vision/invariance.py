"""Which random changes leave the labels of some images alone. A linear model of small thumbnails is asked."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor

from hf_calib.vision.augmentation import Augmentation, augmented

_SIDE, _FOLDS = 12, 2
_MOST_LOSS, _MOST_LOSS_IN_A_CLASS, _DEVIATIONS = 0.05, 0.15, 3


def harmless_changes(images: Tensor, labels: np.ndarray) -> set[str]:
    """Of flip, colour and warp: those after which `images`, in bytes, still teach what the unchanged ones are.

    None is harmless where the linear model only guesses, since it then cannot tell.
    """
    pixels, chance = images / 255, np.bincount(labels).max() / len(labels)
    if len(labels) < 4 * _FOLDS * len(np.unique(labels)):
        return set()
    plain = _is_right(pixels, pixels, labels)
    if plain.mean() < chance + _DEVIATIONS * np.sqrt(chance * (1 - chance) / len(labels)):
        return set()
    changed = {"flip": pixels.flip(-1)}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name in ("colour", "warp"):
            changed[name] = augmented(pixels, **replace(Augmentation(), **{name: True}).draw(*pixels[:, 0].shape))
    return {name for name, taught in changed.items() if not _is_worse(_is_right(taught, pixels, labels), plain, labels)}


def _is_right(taught: Tensor, asked: Tensor, labels: np.ndarray) -> np.ndarray:
    """For each image that is `asked`, under a model that was `taught` the other half."""
    known, unknown = (F.adaptive_avg_pool2d(each, _SIDE).flatten(1).double().numpy() for each in (taught, asked))
    folds, is_right = labels.argsort(kind="stable").argsort() % _FOLDS, np.zeros(len(labels), bool)
    for own in (folds == fold for fold in range(_FOLDS)):
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(known[~own], labels[~own])
        is_right[own] = model.predict(unknown[own]) == labels[own]
    return is_right


def _is_worse(changed: np.ndarray, plain: np.ndarray, labels: np.ndarray) -> bool:
    """By more than a little and more than noise, over all images or in any class."""
    losses = plain.astype(int) - changed
    groups = [(losses, _MOST_LOSS), *((losses[labels == label], _MOST_LOSS_IN_A_CLASS) for label in np.unique(labels))]
    return any(own.mean() > most and own.sum() > _DEVIATIONS * np.sqrt(np.abs(own).sum()) for own, most in groups)
