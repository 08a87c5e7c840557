"""Entities from the tags of words, as seqeval reads them, and how well their confidence is calibrated."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hf_calib.errors import needs_extra
from hf_calib.metrics.answers import Answers, Signals, joined_signals, log_odds
from hf_calib.metrics.calibration import Binned, equal_width_bins
from hf_calib.metrics.intervals import Bootstrap, Estimate, ratio
from hf_calib.metrics.measures import HIGHER, LOWER, NEITHER, Measures, metric
from hf_calib.metrics.predictions import Predictions


class Span(NamedTuple):
    """From the word `first` to the word `last`, both included."""

    type: str
    first: int
    last: int


def has_entities(tags: Sequence[str]) -> bool:
    """Parts of speech, for one, have none."""
    return all(tag == "O" or tag[:2] in ("B-", "I-") for tag in tags)


def spans_of(tags: Sequence[str]) -> list[Span]:
    if not has_entities(tags):
        return [Span(tag, place, place) for place, tag in enumerate(tags)]
    with needs_extra("tag", "Finding entities"):
        from seqeval.metrics.sequence_labeling import get_entities
    return [Span(*entity) for entity in get_entities(list(tags))]


def span_confidence(span: Span, probs: np.ndarray, names: Sequence[str]) -> float:
    """That its words have these tags, and that the next word does not continue it. Words count as independent."""
    confidence = probs[span.first : span.last + 1].max(1).prod()
    if span.last + 1 < len(probs) and f"I-{span.type}" in names:
        confidence *= 1 - probs[span.last + 1, names.index(f"I-{span.type}")]
    return float(confidence)


def span_signals(spans: Sequence[Span], probs: np.ndarray, names: Sequence[str]) -> Signals:
    """For the entities of one sentence. A word beside one that may belong to it is a sign of a wrong boundary."""
    sure, outside = probs.max(1), probs[:, names.index("O")] if "O" in names else probs.max(1)
    beside = np.concatenate([[1.0], outside, [1.0]])
    columns = {
        "confidence": [span_confidence(span, probs, names) for span in spans],
        "least": [sure[span.first : span.last + 1].min() for span in spans],
        "inside": [1 - outside[span.first : span.last + 1].max() for span in spans],
        "before": [beside[span.first] for span in spans],
        "after": [beside[span.last + 2] for span in spans],
    }
    lengths = np.log([span.last + 1.0 - span.first for span in spans])
    return {name: log_odds(np.array(values), 1e-6) for name, values in columns.items()} | {"length": lengths}


def spans_by_sentence(predictions: Predictions, tags: np.ndarray) -> list[list[Span]]:
    """`tags` has one for each word of the predictions."""
    return [spans_of([*map(predictions.name_of, own)]) for own in predictions.by_example(tags)]


def entities_in(predictions: Predictions, tags: np.ndarray) -> Answers:
    """The entities that these tags make, with the confidence that the predictions give each."""
    assert predictions.probs is not None
    names = [predictions.name_of(tag) for tag in range(predictions.num_classes)]
    sentences = spans_by_sentence(predictions, tags)
    confidences, parts = [], []
    for spans, probs in zip(sentences, predictions.by_example(predictions.probs), strict=True):
        confidences += [span_confidence(span, probs, names) for span in spans]
        parts.append(span_signals(spans, probs, names))
    values = np.fromiter((span for spans in sentences for span in spans), object)
    example = np.repeat(np.arange(len(sentences)), [*map(len, sentences)])
    confidence = np.array(confidences)
    return Answers.of(values, confidence, joined_signals(parts), example, own_chance=confidence)


def are_among(entities: Answers, true: Sequence[Collection[Span]]) -> np.ndarray:
    """Whether each entity is one of its sentence's true ones."""
    pairs = zip(entities.values, entities.example, strict=True)
    return np.array([span in true[sentence] for span, sentence in pairs], bool)


class Entities:
    """The true and the predicted entities of each sentence. `decided` has a tag for each word."""

    def __init__(self, predictions: Predictions, decided: np.ndarray) -> None:
        self.answers = entities_in(predictions, decided)
        true = spans_by_sentence(predictions, predictions.labels)
        self.true = [(sentence, span) for sentence, spans in enumerate(true) for span in spans]
        self.said = list(zip(self.answers.example.tolist(), self.answers.values, strict=True))
        self.confidence, self.correct = self.answers.confidence, are_among(self.answers, true)

    def scores(self, bootstrap: Bootstrap, of_type: str | None = None) -> dict[str, Estimate]:
        def count(entities: list[tuple[int, Span]]) -> np.ndarray:
            sentences = [sentence for sentence, span in entities if of_type in (None, span.type)]
            return bootstrap.over(np.array(sentences, int)).total()

        right = [each for each, is_right in zip(self.said, self.correct, strict=True) if is_right]
        both, said, true = map(count, (right, self.said, self.true))
        return {
            "precision": Estimate.of_rate(both, said, independent=False),
            "recall": Estimate.of_rate(both, true, independent=False),
            "f1": Estimate.from_draws(ratio(2 * both, said + true)),
        }

    def drawn(self, bootstrap: Bootstrap) -> Bootstrap:
        return bootstrap.over(np.array([sentence for sentence, _ in self.said], int))

    def bins(self, bootstrap: Bootstrap, num_bins: int) -> Binned:
        places = equal_width_bins(self.confidence, num_bins)
        return Binned(self.drawn(bootstrap), self.confidence, self.correct, places, num_bins)


class EntityMeasures(Measures):
    """Of words, and of the entities that their tags make."""

    @cached_property
    def entities(self) -> Entities:
        return Entities(self.predictions, self.predictions.predicted)

    @metric("Entity precision", HIGHER, "Of the entities that it names, the share that are right.")
    def entity_precision(self) -> Estimate:
        return self.entities.scores(self.bootstrap)["precision"]

    @metric("Entity recall", HIGHER, "Of the true entities, the share that it finds exactly.")
    def entity_recall(self) -> Estimate:
        return self.entities.scores(self.bootstrap)["recall"]

    @metric("Entity F1", HIGHER, "The harmonic mean of entity precision and recall.")
    def entity_f1(self) -> Estimate:
        return self.entities.scores(self.bootstrap)["f1"]

    @metric("Cheap baseline's entity F1", NEITHER, "That of logistic regression on the words.")
    def baseline_entity_f1(self) -> Estimate | None:
        tags = self.predictions.baseline
        return None if tags is None else Entities(self.predictions, tags).scores(self.bootstrap)["f1"]

    @metric("Entity confidence", NEITHER, "Its mean for a named entity. It should equal precision.")
    def entity_confidence(self) -> Estimate:
        entities = self.entities
        return (
            Estimate.from_draws(entities.drawn(self.bootstrap).mean(entities.confidence))
            if entities.said
            else Estimate()
        )

    @metric("Entity ECE", LOWER, "The average gap between an entity's confidence and its being right.")
    def entity_ece(self) -> Estimate:
        return self.entities.bins(self.bootstrap, self.num_bins).ece() if self.entities.said else Estimate()
