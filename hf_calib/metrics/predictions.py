"""A model's predictions, in as much detail as was kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, log_softmax

from hf_calib.errors import InputError
from hf_calib.metrics.decisions import decide
from hf_calib.metrics.intervals import Bootstrap, Estimate, ratio
from hf_calib.types import Json

_MOST_REJECTED = 0.5
_DRAWS, _MOST_DRAWN_VALUES = 1000, 50_000_000
# A probability of 0 for the true label has an infinite NLL. It is raised to this, as in scikit-learn.
SMALLEST_PROBABILITY = float(np.finfo(np.float64).eps)

# Among the texts: a row's label, where the model has no such class; why its answer is never accepted; how training has
# used it, which keeps it from supporting a promise; and a key that it shares with its near-duplicates.
OTHER_CLASS, REASON, USED, INPUT_KEY = "other_class", "reason", "used", "input_key"
DIRECTION, ARROW = "direction", " → "  # Among the columns of a translator of several, such as "en → de".
Where = Callable[[int], str]
# Room for probabilities that were rounded to two decimals.
_SUM_TOLERANCE = 0.0201
_ROUNDING = 1e-6
# A probability that was summed from rounded parts may lie a little outside [0, 1].
_RANGE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Sentences:
    """An entry for each generated text in every field.

    Attributes:
        quality: On any scale where more is better.
        tokens, log_probs: The text of each token that was written, and its log-probability.
        correct: What the grader said.
        part_lengths: For a text that was written sentence by sentence, how many of its tokens each has.
        word_ok: Whether people kept each word. None for a text that they did not label.
    """

    confidence: np.ndarray
    quality: Any
    tokens: list[list[str]] | None = None
    log_probs: list[np.ndarray] | None = None
    correct: np.ndarray | None = None
    word_ok: list[Any] | None = None
    part_lengths: list[list[int]] | None = None

    def select(self, rows: np.ndarray) -> "Sentences":
        def chosen(values: Any) -> Any:
            return (
                [values[row] for row in rows] if isinstance(values, list) else None if values is None else values[rows]
            )

        return Sentences(*map(chosen, vars(self).values()))

    def kept_quality(self) -> np.ndarray:
        """The mean quality of the most confident one, two, three… sentences. Tied ones share their mean."""
        level = np.unique(-self.confidence, return_inverse=True)[1]
        sizes = np.bincount(level)
        return _running_mean(np.repeat(np.bincount(level, self.quality) / sizes, sizes))


def rejection_ratio(sentences: Sentences, bootstrap: Bootstrap) -> Estimate:
    """PRR: the gain from rejecting up to half of them by confidence, over that from rejecting the truly worst."""
    quality = sentences.quality
    level = np.unique(-sentences.confidence, return_inverse=True)[1]
    best_first = np.argsort(-quality)

    def of_sample(repeats: np.ndarray) -> float:
        sizes = np.bincount(level, repeats).astype(int)
        by_confidence = np.repeat(np.bincount(level, repeats * quality) / np.maximum(sizes, 1), sizes)
        by_quality = np.repeat(quality[best_first], repeats[best_first])
        rejected = max(1, int(_MOST_REJECTED * len(by_quality)))
        gain, best_gain = (
            _running_mean(ordered)[-rejected:].mean() - ordered.mean() for ordered in (by_confidence, by_quality)
        )
        return float(ratio(gain, best_gain)) if best_gain > 1e-9 else np.nan

    draws = min(_DRAWS, max(100, _MOST_DRAWN_VALUES // len(quality)))
    return Estimate.from_draws(np.array([of_sample(repeats) for repeats in bootstrap.unit_repeats(draws)]))


def _running_mean(values: np.ndarray) -> np.ndarray:
    return values.cumsum() / np.arange(1, len(values) + 1)


@dataclass(frozen=True)
class Predictions:
    """One value for each target in every array: an example of a classifier, or a token.

    Attributes:
        labels: Zeros for new rows, which have none.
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

    Example:
        Predictions.from_logits(logits, labels, class_names={0: "no", 1: "yes"})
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
    about: Json = field(default_factory=dict)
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

    @classmethod
    def from_texts(cls, sentences: Sentences, **details: Any) -> "Predictions":
        """Generated texts without the scores of any reference's tokens."""
        rows = np.arange(len(sentences.confidence))
        none = np.zeros_like(rows)
        return cls(none, none, sentences.confidence, example=rows, sentences=sentences, **details)

    def by_example(self, values: np.ndarray) -> list[np.ndarray]:
        """One value for each target, as an array for each example."""
        return np.split(values, np.searchsorted(self.units, np.arange(1, self.num_examples)))

    def by_label(self, values: np.ndarray) -> np.ndarray:
        """For several labels a row: one value for each target, as `[rows, labels]`."""
        return values.reshape(-1, len(self.labels) // self.num_examples)

    def log_odds(self) -> np.ndarray:
        return self.by_label(np.diff(self.log_probs()))

    def with_logits(self, logits: np.ndarray) -> "Predictions":
        return Predictions.from_logits(logits, self.labels, **self._details())

    def _details(self) -> Json:
        names = ("example", "class_names", "texts", "about", "columns", "notes", "baseline")
        return {name: getattr(self, name) for name in names}

    def select(self, examples: np.ndarray) -> "Predictions":
        """The examples with these numbers, which must ascend, and all their targets."""
        targets, example = examples, None
        if self.example is not None:
            targets = np.flatnonzero(np.isin(self.example, examples))
            example = np.searchsorted(examples, self.example[targets])
        arrays: Json = {name: values[targets] for name, values in vars(self).items() if isinstance(values, np.ndarray)}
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

    def decisions(self, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
        """The class that each target is given, and the confidence in it."""
        if threshold is None or self.probs is None:
            return self.predicted, self.confidence
        return decide(self.probs, threshold)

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


def _refuse_first(faulty: np.ndarray, values: np.ndarray, where: Where, message: str) -> None:
    if faulty.any():
        place = np.unravel_index(faulty.argmax(), faulty.shape)
        raise InputError(f"{where(int(place[0]))}: {message.format(values[place])}")


def checked_probs(probs: np.ndarray, where: Where) -> np.ndarray:
    """In float64, with rows scaled to sum to exactly 1."""
    probs = probs.astype(np.float64)
    _refuse_first(np.isnan(probs), probs, where, "a probability is missing or NaN. Fill it in, or remove the row.")
    outside = (probs < -_RANGE_TOLERANCE) | (probs > 1 + _RANGE_TOLERANCE)
    _refuse_first(
        outside, probs, where, "the probability {:g} is outside [0, 1]. Give fractions, not percentages or logits."
    )
    probs = probs.clip(0, 1, out=probs)
    if probs.ndim == 1:
        return probs
    sums = probs.sum(1)
    _refuse_first(
        np.abs(sums - 1) > _SUM_TOLERANCE,
        sums,
        where,
        "the probabilities sum to {:.4g}, not 1. Give one for every class.",
    )
    # Rows that are off only by float32's rounding stay as they are, so that a confidence on a bin's edge does not move.
    return np.divide(probs, np.where(np.abs(sums - 1) > _ROUNDING, sums, 1)[:, None], out=probs)


def checked_logits(logits: np.ndarray, where: Where) -> np.ndarray:
    """A vector holds the log-odds of class 1 of two."""
    logits = np.stack([np.zeros_like(logits), logits], axis=1) if logits.ndim == 1 else logits
    peaks = logits.max(1)
    _refuse_first(
        ~np.isfinite(peaks), peaks, where, "a logit is {} (NaN or infinite). Mend the model, or remove the row."
    )
    return logits


def checked_labels(labels: np.ndarray, num_classes: int, where: Where) -> np.ndarray:
    unknown = ~np.isin(labels, np.arange(num_classes))
    _refuse_first(
        unknown, labels, where, f"the label {{}} is unknown. Labels are class numbers from 0 to {num_classes - 1}."
    )
    return labels.astype(np.int64)
