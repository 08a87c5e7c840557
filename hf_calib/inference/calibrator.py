"""Calibrate any model's outputs, in scikit-learn's manner. Neither torch nor Transformers is imported."""

import logging
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text, write_text
from hf_calib.io.prediction_files import labelled_predictions, predictions_of
from hf_calib.metrics.answers import ANSWERS
from hf_calib.outputs.classes import ClassOutputs, repaired_probs
from hf_calib.runs.fitting import fit
from hf_calib.tasks.task import Task

logger = logging.getLogger(__name__)


class Calibrator(BaseEstimator):
    """Fit it on labelled rows that the model was not trained on. Every method takes `probs`, or `logits=` by keyword.

    Args:
        repair: "auto" tries each repair, and none, on rows that it was not fitted on. Or a repair's name.
        max_error: For `accepts`: at most this share of the accepted rows is wrong.
        coverage: For `predict_set`: this share of the sets holds the true class.
        confidence_level: How sure the promise of `max_error` is.

    Example:
        calibrator = Calibrator(max_error=0.05).fit(validation_probs, validation_labels)
        repaired, accepted = calibrator.predict_proba(new_probs), calibrator.accepts(new_probs)
    """

    def __init__(
        self,
        repair: str = "auto",
        max_error: float | None = None,
        coverage: float | None = None,
        confidence_level: float = 0.95,
    ) -> None:
        self.repair, self.max_error, self.coverage, self.confidence_level = (
            repair,
            max_error,
            coverage,
            confidence_level,
        )

    def fit(
        self,
        probs: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """`classes` names the columns, where the labels are neither their numbers nor in sorted order."""
        validation, self.classes_ = labelled_predictions(probs, logits, labels, classes)
        results = Results(Path(), predictions={"validation": validation})
        self.calibration_ = fit(Task(), results, Request(**self.get_params()))
        if (promise := self.calibration_.abstention) is not None and promise.threshold is None:
            logger.warning(
                f"No error of {promise.max_error:g} can be promised, so nothing is accepted. {promise.remedy()}"
            )
        return self

    def _outputs(self, probs: ArrayLike | None, logits: ArrayLike | None) -> ClassOutputs:
        check_is_fitted(self)
        rows = predictions_of(probs, logits)
        if rows.num_classes != len(self.classes_):
            raise InputError(
                f"These outputs have {rows.num_classes} classes, and those that were fitted on {len(self.classes_)}."
            )
        return ClassOutputs(rows)

    def predict_proba(self, probs: ArrayLike | None = None, *, logits: ArrayLike | None = None) -> np.ndarray:
        """`[rows, classes]`, repaired."""
        return repaired_probs(self._outputs(probs, logits).predictions, self.calibration_)

    def predict(self, probs: ArrayLike | None = None, *, logits: ArrayLike | None = None) -> np.ndarray:
        """The likeliest class after the repair."""
        answers = self._outputs(probs, logits).decide(self.calibration_, ANSWERS)
        return self.classes_[answers.values]

    def accepts(self, probs: ArrayLike | None = None, *, logits: ArrayLike | None = None) -> np.ndarray:
        """Whether each row's prediction needs no review."""
        answers = self._outputs(probs, logits).decide(self.calibration_, ANSWERS)
        if self.calibration_.abstention is None:
            raise InputError("accepts needs a promise. Set max_error, and fit again.")
        return self.calibration_.abstention.accepts(self.calibration_.scores(answers, "confidence"))

    def predict_set(self, probs: ArrayLike | None = None, *, logits: ArrayLike | None = None) -> np.ndarray:
        """`[rows, classes]`: whether each class is in each row's set."""
        repaired_probs = self.predict_proba(probs, logits=logits)
        if self.calibration_.sets is None:
            raise InputError("predict_set needs a coverage. Set that, and fit again.")
        return self.calibration_.sets.members(repaired_probs)

    def save(self, path: str | Path) -> None:
        """As JSON, in the form of a run's `calibration.json`. It replaces no file but an earlier `Calibrator`'s."""
        check_is_fitted(self)
        if Path(path).exists() and not (Path(path).is_file() and b'"calibrator"' in Path(path).read_bytes()):
            raise InputError(f"{path} exists, and is no saved Calibrator. Choose another name.")
        task = {"calibrator": self.get_params(), "classes": self.classes_.tolist()}
        write_text(Path(path), json_text(Record(calibration=self.calibration_, task=task).as_json()))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        record = Record.read(Path(path))
        if "calibrator" not in record.task:
            raise InputError(f"{path} is no saved Calibrator. For a run or an export, use hf_calib.load.")
        calibrator = cls(**record.task["calibrator"])
        calibrator.calibration_, calibrator.classes_ = record.calibration, np.array(record.task["classes"])
        return calibrator
