"""Measure a token model on a recipe's splits, and keep its predictions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from hf_calib.data.files import LINE
from hf_calib.reporting.predictions import write_token_predictions
from hf_calib.training.evaluation import ScoredRows
from hf_calib.workflow.run import Run


def keep_predictions(
    run: Run, trainer: Any, split: str, scored: ScoredRows, texts: Mapping[str, Sequence[str]]
) -> None:
    run.results |= scored.metrics
    vocabulary = json.dumps(sorted(trainer.processing_class.get_vocab().items()))
    about = {"tokenizer": hashlib.sha256(vocabulary.encode()).hexdigest()}
    with run.writing("the predictions"):
        if trainer.is_world_process_zero():
            write_token_predictions(run.folder / f"{split}_predictions.parquet", scored.scores, texts, about)


def decoded(tokenizer: Any, generated: np.ndarray) -> list[str]:
    return [text.strip() for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def keep_translations(run: Run, trainer: Any, split: str, scored: ScoredRows, pairs: Dataset) -> None:
    """Also as plain text, a line for each row. For aligned files, each is on the line of its source."""
    translations = decoded(trainer.processing_class, scored.generated)  # type: ignore[arg-type]
    keep_predictions(
        run,
        trainer,
        split,
        scored,
        {"source": pairs["source"][:], "reference": pairs["target"][:], "prediction": translations},
    )
    was_held_out = split == "validation" and not run.options.validation_file
    places = pairs[LINE][:] if LINE in pairs.column_names and not was_held_out else range(len(pairs))
    lines = [""] * (places[-1] + 1)
    for place, translation in zip(places, translations, strict=True):
        lines[place] = " ".join(translation.splitlines())
    with run.writing("the translations"):
        if trainer.is_world_process_zero():
            (run.folder / f"{split}_translations.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
