"""The cheap model that a classifier is compared with: logistic regression on the same data's pixels or words."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from tqdm.auto import tqdm

from hf_calib.data.batching import by_length, in_batches
from hf_calib.data.source import Source, seeded
from hf_calib.metrics.logistic import Logistic, fit_logistic
from hf_calib.modeling import ranks
from hf_calib.modeling.memory import Capacity, retry_on_oom
from hf_calib.outputs.base import Outputs
from hf_calib.outputs.tags import TagOutputs
from hf_calib.tasks.task import hard_labels
from hf_calib.trainer.setup import Setup
from hf_calib.types import Batch, Examples

logger = logging.getLogger(__name__)

MOST_BASELINE_CLASSES, MOST_ROWS = 1000, 20_000
_SIDE, _MOST_TERMS, _MOST_WEIGHTS = 16, 20_000, 1_000_000
_MOST_WORDS = 100_000

# For each split: something for each row, and the rows' labels.
Described = dict[str, tuple[Any, np.ndarray]]


class Baseline(NamedTuple):
    """What a cheap model says of each split but the training data, as `Predictions.baseline` holds it."""

    name: str
    outputs: dict[str, np.ndarray]


class TrainerData:
    """A trainer's splits, "train" among them, as batches without augmentation."""

    def __init__(self, setup: Setup, datasets: Mapping[str, Examples], shows_progress: bool = False) -> None:
        self._setup, self._shows_progress = setup, shows_progress
        self.datasets: Mapping[str, Examples] = {"train": setup.train_dataset, **datasets}

    @cached_property
    def sources(self) -> dict[str, Source]:
        return {name: self._setup.plain_source(rows) for name, rows in self.datasets.items()}

    @property
    def first_batch(self) -> Batch | None:
        """None where the rows cannot be read one by one, as those of a stream."""
        if any(source.is_stream or source.is_flattened for source in self.sources.values()):
            return None
        return self.sources["train"].first_batch()

    def describe(self, of_batch: Callable[[Any], Any], most_training_rows: int | None) -> Described:
        """The ranks share the work."""
        args, described = self._setup.args, {}
        free = self._setup.memory_for_batches()
        growth = 1 if free is None else Capacity.of(self._setup.model, free, holds_logits=False).growth
        is_quiet = not self._shows_progress or args.disable_tqdm or args.process_index > 0

        def labelled(source: Source, numbers: list[int]) -> Iterable[Any]:
            batch = source.collate(source.rows(numbers))
            return zip(of_batch(batch), batch["labels"].numpy(), strict=True)

        for name, source in self.sources.items():
            order = by_length(source.lengths(False)) if source.is_tokenised else np.arange(len(source.dataset))
            if name == "train":
                order = order[np.random.default_rng(0).permutation(len(order)) < (most_training_rows or len(order))]
            own = in_batches(order, args.eval_batch_size * growth)[args.process_index :: args.world_size]
            with ranks.failing_together(), seeded(0):
                done, title = retry_on_oom(partial(labelled, source), own), f"Reading the {name} data"
                rows = dict(tqdm(done, title, sum(map(len, own)), disable=is_quiet, leave=False))
            values, labels = zip(*ranks.merged_in_order(rows), strict=True)
            described[name] = (values if isinstance(values[0], str) else np.stack(values)), np.stack(labels)
        return described


def cheap_baseline(kind: type[Outputs], data: TrainerData, num_classes: int) -> Baseline | None:
    """None for a model of tokens, and where the rows are neither tokens nor images."""
    if not kind.keeps_logits or data.first_batch is None:
        return None
    if issubclass(kind, TagOutputs):
        return _tag_baseline(data, num_classes)
    features = _cheap_features(data, num_classes)
    return None if features is None else fit_baseline(*features, num_classes, kind.several_labels)[0]


def fit_baseline(name: str, described: Described, num_classes: int, several_labels: bool) -> tuple[Baseline, Logistic]:
    """Logistic regression on the training rows' features, and what it says of each other split."""
    labelled: Described = {}
    for split, (rows, labels) in described.items():
        if several_labels:
            labelled[split] = rows, labels >= 0.5
        else:
            classes = hard_labels(labels)
            labelled[split] = rows[classes >= 0], classes[classes >= 0]
    model = ranks.from_main(lambda: fit_logistic(*labelled["train"], num_classes, labelled.get("validation")))
    logits = {split: model.logits(rows) for split, (rows, _) in labelled.items() if split != "train"}
    return Baseline(name, {split: as_stored(values, several_labels) for split, values in logits.items()}), model


def as_stored(logits: np.ndarray, several_labels: bool) -> np.ndarray:
    """As `Predictions.baseline` holds them."""
    return logits.ravel() if several_labels else logits.argmax(1)


def _tag_baseline(data: TrainerData, num_tags: int) -> Baseline:
    """From the first token of each word, and those of the words on either side."""
    logger.info("Fitting a baseline to compare with.")
    train = data.datasets["train"]
    shuffled = (train[int(row)] for row in np.random.default_rng(0).permutation(len(train)))
    described = {name: _neighbourhoods(rows) for name, rows in data.datasets.items() if name != "train"}
    described["train"] = _neighbourhoods(shuffled, _MOST_WORDS)
    terms = _weighted_terms(described, num_tags, longest_run=1)
    return fit_baseline("each word and its neighbours", terms, num_tags, several_labels=False)[0]


def _neighbourhoods(rows: Iterable[Any], most: int | None = None) -> tuple[list[str], np.ndarray]:
    texts, tags = [], []
    for row in rows:
        places = np.flatnonzero(np.array(row["labels"]) >= 0)
        tokens = [0, *np.array(row["input_ids"])[places], 0]
        # The first digit says whose token it is.
        texts += [f"1{tokens[at]} 2{tokens[at + 1]} 3{tokens[at + 2]}" for at in range(len(places))]
        tags += [row["labels"][place] for place in places]
        if most and len(tags) >= most:
            break
    return texts, np.array(tags)


def _cheap_features(data: TrainerData, num_classes: int) -> tuple[str, Described] | None:
    """The features' name and values. None unless the rows are tokens or images, and for very many classes."""
    batch = data.first_batch
    if batch is None or not isinstance(batch.get("labels"), Tensor) or not 0 < num_classes <= MOST_BASELINE_CLASSES:
        return None
    reads_images = "pixel_values" in batch and batch["pixel_values"].ndim == 4
    reads_text = "input_ids" in batch and batch["input_ids"].ndim == 2
    if reads_images == reads_text:
        return None
    logger.info("Fitting a baseline to compare with.")
    if reads_images:
        return "the pixels", data.describe(_pixels, MOST_ROWS)
    return "the words (TF-IDF)", _weighted_terms(data.describe(_tokens, MOST_ROWS), num_classes)


def _pixels(batch: Batch) -> np.ndarray:
    return F.adaptive_avg_pool2d(batch["pixel_values"].float(), _SIDE).flatten(1).numpy()


def _tokens(batch: Batch) -> list[str]:
    masks = batch.get("attention_mask", batch["input_ids"] >= 0)
    rows = zip(batch["input_ids"], masks, strict=True)
    return [" ".join(map(str, tokens[mask != 0].tolist())) for tokens, mask in rows]


def _weighted_terms(described: Described, num_classes: int, longest_run: int = 2) -> Described:
    most = min(_MOST_TERMS, _MOST_WEIGHTS // num_classes)
    terms = TfidfVectorizer(token_pattern=r"\d+", ngram_range=(1, longest_run), sublinear_tf=True, max_features=most)
    terms.fit(described["train"][0])
    return {name: (terms.transform(texts), labels) for name, (texts, labels) in described.items()}
