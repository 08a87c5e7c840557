"""A model's predictions on labelled data, in as much detail as was kept."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, log_softmax

# A probability of 0 for the true label has an infinite NLL. It is raised to this, as in scikit-learn.
SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Predictions:
    """One value for each target in every array: an example of a classifier, or a token.

    Attributes:
        probs, logits: `[targets, classes]`, if the whole distribution is known.
        example: For tokens, the number of each one's sentence, ascending. `texts` has an entry for each sentence.
        class_names: By class. For tokens, only those that occur.
        calibrated: The same predictions after temperature scaling, where that cannot be worked out from these.
    """

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray | None = None
    brier: np.ndarray | None = None
    entropy: np.ndarray | None = None
    probs: np.ndarray | None = None
    logits: np.ndarray | None = None
    example: np.ndarray | None = None
    count_in_training: np.ndarray | None = None
    class_names: dict[int, str] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)
    calibrated: "Predictions | None" = None

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray, **details: Any) -> "Predictions":
        log_probs = log_softmax(logits.astype(np.float64), axis=1)
        nll = -log_probs[np.arange(len(labels)), labels]
        made = cls.from_probs(np.exp(log_probs), labels, **details)
        return replace(made, logits=log_probs, nll=np.where(np.isfinite(nll), nll, -np.log(SMALLEST_PROBABILITY)))

    @classmethod
    def from_probs(cls, probs: np.ndarray, labels: np.ndarray, **details: Any) -> "Predictions":
        """A vector is the probability of class 1 of two."""
        probs = probs.astype(np.float64, copy=False)
        probs = np.stack([1 - probs, probs], axis=1) if probs.ndim == 1 else probs
        at_label = probs[np.arange(len(labels)), labels]
        return cls(
            labels,
            predicted=(probs[:, 1] >= probs[:, 0]).astype(np.int64) if probs.shape[1] == 2 else probs.argmax(1),
            confidence=probs.max(1),
            nll=-np.log(np.maximum(at_label, SMALLEST_PROBABILITY)),
            brier=np.einsum("ij,ij->i", probs, probs) - 2 * at_label + 1,
            entropy=entr(probs).sum(1),
            probs=probs,
            **details,
        )

    def with_logits(self, logits: np.ndarray) -> "Predictions":
        details = {name: getattr(self, name) for name in ("example", "class_names", "texts", "about")}
        return Predictions.from_logits(logits, self.labels, **details)

    def log_probs(self) -> np.ndarray:
        assert self.probs is not None
        return np.log(np.maximum(self.probs, SMALLEST_PROBABILITY)) if self.logits is None else self.logits

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def is_tokens(self) -> bool:
        return self.example is not None

    @property
    def is_binary(self) -> bool:
        return self.probs is not None and self.probs.shape[1] == 2 and not self.is_tokens

    @property
    def num_classes(self) -> int:
        return int(max(self.labels.max(), self.predicted.max())) + 1 if self.probs is None else self.probs.shape[1]

    @property
    def units(self) -> np.ndarray:
        """The independent unit that each target belongs to."""
        return np.arange(len(self.labels)) if self.example is None else self.example

    def name_of(self, label: Any) -> str:
        return self.class_names.get(int(label), str(label))

    def in_class_order(self, names: list[str]) -> "Predictions":
        """The same predictions with the classes in the order of `names`. Unchanged unless those are its classes."""
        own = [name.casefold() for name in self.classes]
        wanted = [name.casefold() for name in names]
        if self.probs is None or own == wanted or sorted(own) != sorted(wanted):
            return self
        order = [own.index(name) for name in wanted]
        details: dict[str, Any] = {
            "class_names": dict(enumerate(map(self.name_of, order))),
            "texts": self.texts,
            "about": self.about,
        }
        make, values = (
            (Predictions.from_probs, self.probs) if self.logits is None else (Predictions.from_logits, self.logits)
        )
        return make(values[:, order], np.argsort(order)[self.labels], **details)

    @property
    def classes(self) -> list[str]:
        return [] if self.is_tokens else [self.name_of(label) for label in range(self.num_classes)]
