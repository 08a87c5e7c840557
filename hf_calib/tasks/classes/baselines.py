"""What logistic regression makes of the same data: of its pixels, or of its words."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from hf_calib.metrics.logistic import Logistic, fit_logistic
from hf_calib.run import ranks
from hf_calib.run.scorer import Described, TrainingData

logger = logging.getLogger(__name__)

MOST_BASELINE_CLASSES, MOST_ROWS = 1000, 20_000
_SIDE, _MOST_TERMS, _MOST_WEIGHTS = 16, 20_000, 1_000_000


def cheap_features(data: TrainingData, num_classes: int) -> tuple[str, Described] | None:
    """Their name, and the features. None unless the rows are tokens or images, and for very many classes."""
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
    return "the words (TF-IDF)", weighted_terms(data.describe(_tokens, MOST_ROWS), num_classes)


def _pixels(batch: Mapping[str, Any]) -> np.ndarray:
    return F.adaptive_avg_pool2d(batch["pixel_values"].float(), _SIDE).flatten(1).numpy()


def _tokens(batch: Mapping[str, Any]) -> list[str]:
    masks = batch.get("attention_mask", batch["input_ids"] >= 0)
    rows = zip(batch["input_ids"], masks, strict=True)
    return [" ".join(map(str, tokens[mask != 0].tolist())) for tokens, mask in rows]


def weighted_terms(described: Described, num_classes: int, longest_run: int = 2) -> Described:
    most = min(_MOST_TERMS, _MOST_WEIGHTS // num_classes)
    terms = TfidfVectorizer(token_pattern=r"\d+", ngram_range=(1, longest_run), sublinear_tf=True, max_features=most)
    terms.fit(described["train"][0])
    return {name: (terms.transform(texts), labels) for name, (texts, labels) in described.items()}


def logistic_logits(described: Described, num_classes: int) -> tuple[Logistic, dict[str, np.ndarray]]:
    """Fitted to the training rows on the first rank, and its logits for each other split."""
    model = ranks.from_main(lambda: fit_logistic(*described["train"], num_classes, described.get("validation")))
    return model, {split: model.logits(rows) for split, (rows, _) in described.items() if split != "train"}
