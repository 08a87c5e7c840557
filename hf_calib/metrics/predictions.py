"""A model's predictions on labelled data, in as much detail as was kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, log_softmax

from hf_calib.metrics.decisions import decide
from hf_calib.metrics.sentences import Sentences

# A probability of 0 for the true label has an infinite NLL. It is raised to this, as in scikit-learn.
SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)

# Among the texts: a row's label, where the model has no such class; why its answer is never accepted; how training has
# used it, which keeps it from supporting a promise; and a hash that it shares with its copies, such as equal images.
OTHER_CLASS, REASON, USED, INPUT_KEY = "other_class", "reason", "used", "input_key"


@dataclass(frozen=True)
class Predictions:
    """One value for each target in every array: an example of a classifier, or a token.

    Attributes:
        probs, logits: `[targets, classes]`, if the whole distribution is known.
        example: For tokens, the number of each one's sentence, ascending. `texts` has an entry for each sentence.
        class_names: By class. For tokens, only those that occur.
        columns: The input's other columns, with an entry for each example.
        sentences: The confidence and quality of each generated sentence.
        views: The same predictions with other probabilities, where those cannot be worked out from these: under the
            NLL's temperature ("calibrated"), under the chosen repair ("repaired"), or before it was folded in
            ("unrepaired").
        baseline: The class that a cheap model gives each target or, with several labels a row, its log-odds.
        notes: What had to be decided in reading them.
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
    columns: dict[str, Sequence[str]] = field(default_factory=dict)
    sentences: Sentences | None = None
    views: dict[str, "Predictions"] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    baseline: np.ndarray | None = None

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

    @classmethod
    def from_label_logits(
        cls, logits: np.ndarray, truth: np.ndarray, names: Sequence[str], **details: Any
    ) -> "Predictions":
        """Several labels a row, from `[rows, labels]` log-odds. Each row and label is a target with two classes."""
        pairs = np.column_stack([np.zeros(logits.size), logits.ravel()])
        details["about"] = details.get("about", {}) | {"labels": list(names)}
        example = np.repeat(np.arange(len(logits)), len(names))
        return cls.from_logits(pairs, truth.ravel().round().astype(np.int64), example=example, **details)

    def by_label(self, values: np.ndarray) -> np.ndarray:
        """For several labels a row: one value for each target, as `[rows, labels]`."""
        return values.reshape(-1, len(self.labels) // self.num_examples)

    def log_odds(self) -> np.ndarray:
        return self.by_label(np.diff(self.log_probs()))

    def with_logits(self, logits: np.ndarray) -> "Predictions":
        return Predictions.from_logits(logits, self.labels, **self._details())

    def _details(self) -> dict[str, Any]:
        names = ("example", "class_names", "texts", "about", "columns", "notes", "baseline")
        return {name: getattr(self, name) for name in names}

    def select(self, examples: np.ndarray) -> "Predictions":
        """The examples with these numbers, which must ascend, and all their targets."""
        targets, example = examples, None
        if self.example is not None:
            targets = np.flatnonzero(np.isin(self.example, examples))
            example = np.searchsorted(examples, self.example[targets])
        arrays: dict[str, Any] = {
            name: values[targets] for name, values in vars(self).items() if isinstance(values, np.ndarray)
        }
        arrays["example"] = example
        return replace(
            self,
            **arrays,
            texts={name: [values[row] for row in examples] for name, values in self.texts.items()},
            columns={name: [values[row] for row in examples] for name, values in self.columns.items()},
            sentences=self.sentences and self.sentences.select(examples),
            views={name: view.select(examples) for name, view in self.views.items()},
        )

    @property
    def num_examples(self) -> int:
        """A sentence without targets counts too."""
        return max(map(len, self.texts.values()), default=int(self.units[-1]) + 1)

    def log_probs(self) -> np.ndarray:
        assert self.probs is not None
        return np.log(np.maximum(self.probs, SMALLEST_PROBABILITY)) if self.logits is None else self.logits

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def is_grouped(self) -> bool:
        """Whether an example has several targets: its tokens, its words or its labels."""
        return self.example is not None

    @property
    def is_binary(self) -> bool:
        """With one target a row, and the probabilities of its two classes."""
        return not self.is_grouped and self.probs is not None and self.probs.shape[1] == 2

    @property
    def num_classes(self) -> int:
        return int(max(self.labels.max(), self.predicted.max())) + 1 if self.probs is None else self.probs.shape[1]

    @property
    def units(self) -> np.ndarray:
        """The independent unit that each target belongs to."""
        return np.arange(len(self.labels)) if self.example is None else self.example

    @property
    def target_names(self) -> list[str] | None:
        """The names of the labels or the tags, where each example has several of those."""
        return self.about.get("labels") or self.about.get("tags")

    def answers(self, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
        """The class that each target is given, and the confidence in it."""
        return (
            (self.predicted, self.confidence)
            if threshold is None or self.probs is None
            else decide(self.probs, threshold)
        )

    def name_of(self, label: Any) -> str:
        return self.class_names.get(int(label), str(label))

    def in_class_order(self, names: list[str]) -> "Predictions":
        """The same predictions with the classes in the order of `names`. Unchanged unless those are its classes."""
        own = [name.casefold() for name in self.classes]
        wanted = [name.casefold() for name in names]
        if self.probs is None or own == wanted or sorted(own) != sorted(wanted):
            return self
        order = [own.index(name) for name in wanted]
        details = self._details() | {"class_names": dict(enumerate(map(self.name_of, order)))}
        details["baseline"] = None if self.baseline is None else np.argsort(order)[self.baseline]
        make, values = (
            (Predictions.from_probs, self.probs) if self.logits is None else (Predictions.from_logits, self.logits)
        )
        views = {name: view.in_class_order(names) for name, view in self.views.items()}
        return make(values[:, order], np.argsort(order)[self.labels], views=views, **details)

    @property
    def classes(self) -> list[str]:
        return [] if self.is_grouped else [self.name_of(label) for label in range(self.num_classes)]
