"""Measure a token model on a recipe's splits, and keep its predictions."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Dataset

from hf_calib.data.files import LINE
from hf_calib.metrics.desmoothing import Desmoother
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.scores import Scores, concatenated
from hf_calib.training.evaluation import ScoredRows
from hf_calib.workflow.run import PREFIXES, Run

logger = logging.getLogger(__name__)


def _as_predictions(rows: list[Scores]) -> Predictions:
    columns = {name: column.numpy() for name, column in concatenated(rows)._asdict().items() if name != "loss"}
    example = np.repeat(np.arange(len(rows)), [len(row.label) for row in rows])
    return Predictions(columns.pop("label"), example=example, **columns)


def _counts_in(rows: Dataset | None, tokens: np.ndarray) -> np.ndarray | None:
    if rows is None:
        return None
    counts, column = np.zeros(tokens.max() + 1, np.int64), "labels" if "labels" in rows.column_names else "input_ids"
    for batch in rows.select_columns(column).with_format("arrow").iter(10_000):
        seen = batch[column].combine_chunks().flatten().to_numpy()
        counts += np.bincount(seen[(seen >= 0) & (seen < len(counts))], minlength=len(counts))
    return counts[tokens]


def _spellings(tokenizer: Any, tokens: np.ndarray) -> dict[int, str]:
    """Each token as it reads inside a text. Alone, many would lose their leading space."""
    lead = tokenizer("a", add_special_tokens=False).input_ids
    skip, known = len(tokenizer.decode(lead)), [int(token) for token in np.unique(tokens) if token < len(tokenizer)]
    return dict(
        zip(known, (text[skip:] for text in tokenizer.batch_decode([[*lead, token] for token in known])), strict=True)
    )


def keep_predictions(
    run: Run, trainer: Any, split: str, rows: Dataset, scored: ScoredRows, texts: Mapping[str, list[str]], **about: Any
) -> None:
    """With a fitted temperature, the test rows are scored once more under it."""
    run.results |= scored.metrics
    found, tokenizer = _as_predictions(scored.scores), trainer.processing_class
    about["tokenizer"] = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
    calibrated = None
    if split == "test" and trainer.temperature is not None:
        rescored = trainer.score_rows(rows, f"{PREFIXES[split]}_calibrated", calibrated=True)
        run.results |= rescored.metrics
        calibrated, about["temperature"] = _as_predictions(rescored.scores), trainer.temperature
    details = {
        "count_in_training": _counts_in(trainer.train_dataset, found.labels),
        "class_names": _spellings(tokenizer, np.append(found.labels, found.predicted)),
    }
    run.keep(split, replace(found, texts=dict(texts), about=about, calibrated=calibrated, **details))  # type: ignore[arg-type]


def decoded(tokenizer: Any, generated: Any) -> list[str]:
    return [text.strip() for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def keep_translations(run: Run, split: str, translations: list[str], pairs: Dataset) -> None:
    """A line for each row. For aligned files, each translation is on the line of its source."""
    was_held_out = split == "validation" and not run.options.validation_file
    places = pairs[LINE][:] if LINE in pairs.column_names and not was_held_out else range(len(pairs))
    lines = [""] * (places[-1] + 1)
    for place, translation in zip(places, translations, strict=True):
        lines[place] = " ".join(translation.splitlines())
    with run.writing("the translations") as is_writer:
        if is_writer:
            (run.folder / f"{split}_translations.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


def desmoother(trainer: Any) -> Desmoother:
    """For the smoothing that the model was trained with, which is this run's unless an earlier one recorded its own."""
    earlier = trainer.earlier_record
    smoothing, prior = (
        (earlier.objective["label_smoothing_factor"], earlier.prior)
        if earlier and earlier.objective
        else (trainer.args.label_smoothing_factor, trainer.prior)
    )
    if not smoothing:
        logger.warning(
            "--desmooth does nothing: the model's smoothing is 0, or unknown. Give --label_smoothing_factor."
        )
    return Desmoother(smoothing, prior)
