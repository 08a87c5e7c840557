"""Calibrate any model's outputs, in scikit-learn's manner. Neither torch nor Transformers is imported."""

import logging
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from hf_calib.api.arrays import labelled_predictions, predictions_of
from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text, write_text
from hf_calib.metrics.decisions import decide
from hf_calib.reporting.results import Results
from hf_calib.run.fitting import fit
from hf_calib.run.task import Task
from hf_calib.run.views import repaired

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

    def fit(self, probs: Any = None, labels: Any = None, *, logits: Any = None, classes: Any = None) -> Self:
        """`classes` names the columns, where the labels are neither their numbers nor in sorted order."""
        validation, self.classes_ = labelled_predictions(probs, logits, labels, classes)
        results = Results(Path(), predictions={"validation": validation})
        self.calibration_ = fit(_Likeliest(), results, Request(**self.get_params()))
        if (promise := self.calibration_.abstention) is not None and promise.threshold is None:
            logger.warning(
                f"No error of {promise.max_error:g} can be promised, so nothing is accepted. {promise.remedy()}"
            )
        return self

    def predict_proba(self, probs: Any = None, *, logits: Any = None) -> np.ndarray:
        """`[rows, classes]`, repaired."""
        check_is_fitted(self)
        rows = predictions_of(probs, logits)
        if rows.num_classes != len(self.classes_):
            raise InputError(
                f"These outputs have {rows.num_classes} classes, and those that were fitted on {len(self.classes_)}."
            )
        return np.asarray(repaired(rows, self.calibration_).probs)

    def predict(self, probs: Any = None, *, logits: Any = None) -> np.ndarray:
        """The likeliest class after the repair."""
        likeliest = decide(self.predict_proba(probs, logits=logits), None)[0]
        return self.classes_[likeliest]

    def accepts(self, probs: Any = None, *, logits: Any = None) -> np.ndarray:
        """Whether each row's prediction needs no review."""
        confidence = self.predict_proba(probs, logits=logits).max(1)
        if self.calibration_.abstention is None:
            raise InputError("accepts needs a promise. Set max_error, and fit again.")
        return self.calibration_.abstention.accepts(confidence)

    def predict_set(self, probs: Any = None, *, logits: Any = None) -> np.ndarray:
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


class _Likeliest(Task):
    """Of two classes too, the answer is the likelier: no threshold is chosen."""
