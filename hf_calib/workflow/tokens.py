"""The single steps of measuring a token model, for scripts that take them one at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset

from hf_calib.data.files import LINE
from hf_calib.modeling.generation import decoded
from hf_calib.training.evaluation import ScoredRows
from hf_calib.training.tasks import Measured, Split, Task, desmoother
from hf_calib.workflow.run import Run

__all__ = ["decoded", "desmoother", "keep_predictions", "keep_translations", "source_lines"]


def keep_predictions(
    run: Run, trainer: Any, split: str, rows: Dataset, scored: ScoredRows, texts: Mapping[str, list[str]], **about: Any
) -> None:
    metrics, predictions = Task().from_scores(trainer, Split(rows, texts), scored)
    predictions = replace(predictions, about=predictions.about | about)
    run.keep_measured(trainer, Task(), split, Split(rows, texts), Measured(metrics, predictions))


def source_lines(run: Run, split: str, pairs: Dataset) -> list[int] | None:
    """The line of each row in its aligned files, unless the split was cut out of another."""
    is_whole_file = split == "test" or (run.options.validation_file and not run.options.wants_guarantee)
    return pairs[LINE][:] if LINE in pairs.column_names and is_whole_file else None


def keep_translations(run: Run, split: str, translations: list[str], pairs: Dataset) -> None:
    run.keep_translations(split, translations, source_lines(run, split, pairs))
