"""Calibrate any model's outputs, in scikit-learn's manner. Neither torch nor Transformers is imported."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Temperature, usual_scale
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.arrays import column_names, in_column_order, labelled_predictions, predictions_of
from hf_calib.io.atomic import json_text, write_text
from hf_calib.metrics.answers import ANSWERS
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.classes import ClassOutputs, repaired_probs
from hf_calib.runs.fitting import fit, fit_repair
from hf_calib.tasks.task import Task
from hf_calib.types import Json

logger = logging.getLogger(__name__)

_COPIES, _MOST_COPIES = 2, 20  # Of a row, on average.


class Calibrator(ClassifierMixin, BaseEstimator):
    """Fit it on labelled rows that the model was not trained on. Every method takes `probs`, or `logits=` by keyword.

    It is a scikit-learn classifier whose features are a model's outputs. A DataFrame's columns go by their names.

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
        self.repair = repair
        self.max_error = max_error
        self.coverage = coverage
        self.confidence_level = confidence_level

    def fit(
        self,
        probs: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """`classes` names the columns, where the labels leave any doubt. A row of weight 2 counts as two rows."""
        rows, classes = labelled_predictions(probs, logits, labels, classes)
        request = Request(**self.get_params())
        weights = _checked_weights(sample_weight, len(rows.labels))
        scale = 1.0 if self.repair == "none" or logits is None else usual_scale(rows.log_probs())
        rows = _divided(rows, scale)
        calibration = _fitted(rows.select(np.flatnonzero(weights)), request)
        if np.ptp(weights[weights > 0]):
            if request.wants_guarantee:
                raise InputError("A promise counts each row once, so max_error and coverage take no sample_weight.")
            # The repair was chosen on distinct rows, since copies would be on both sides of its folds.
            calibration = _fitted(
                rows.select(_by_weight(weights)), replace(request, repair=calibration.remaining_repair.method)
            )
        self._keep(calibration, classes, column_names(probs if logits is None else logits), scale)
        if (promise := calibration.abstention) is not None and promise.threshold is None:
            logger.warning(promise.failure())
        return self

    def _keep(self, calibration: Calibration, classes: np.ndarray, columns: list[Any] | None, scale: float) -> None:
        self.calibration_, self.classes_, self.columns_, self.scale_ = calibration, classes, columns, scale

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.columns_:
            raise AttributeError("It was fitted on outputs without names.")
        return np.array([*map(str, self.columns_)], object)

    @property
    def n_features_in_(self) -> int:
        return len(self.columns_ or self.classes_)

    def _outputs(self, probs: ArrayLike | None, logits: ArrayLike | None) -> ClassOutputs:
        check_is_fitted(self)
        rows = predictions_of(in_column_order(probs, self.columns_), in_column_order(logits, self.columns_))
        if rows.num_classes != len(self.classes_):
            raise InputError(
                f"These outputs have {rows.num_classes} classes, and those that were fitted on {len(self.classes_)}."
            )
        return ClassOutputs(_divided(rows, self.scale_))

    def score(
        self,
        probs: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
    ) -> float:
        """The accuracy after the repair."""
        return float(accuracy_score(labels, self.predict(probs, logits=logits), sample_weight=sample_weight))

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
        task: Json = {"calibrator": self.get_params(), "classes": self.classes_.tolist()}
        task |= {"columns": self.columns_, "scale": self.scale_}
        write_text(Path(path), json_text(Record(calibration=self.calibration_, task=task).as_json()))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        record = Record.read(Path(path))
        if "calibrator" not in record.task:
            raise InputError(f"{path} is no saved Calibrator. For a run or an export, use hf_calib.load.")
        calibrator = cls(**record.task["calibrator"])
        task = record.task
        calibrator._keep(record.calibration, np.array(task["classes"]), task.get("columns"), task.get("scale", 1.0))
        return calibrator


def _fitted(rows: Predictions, request: Request) -> Calibration:
    if not request.wants_guarantee:  # A run would also get `p_correct` and the usual levels, which take longer.
        ClassOutputs(rows).check_fit(request)
        return fit_repair(ClassOutputs(rows), request.repair, Calibration())
    return fit(Task(), Results(Path(), predictions={"validation": rows}), request)


def _divided(rows: Predictions, scale: float) -> Predictions:
    return rows if scale == 1 else Temperature(scale).repaired(rows)


def _checked_weights(given: ArrayLike | None, count: int) -> np.ndarray:
    weights = np.ones(count) if given is None else np.asarray(given, np.float64)
    if weights.shape != (count,) or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("sample_weight needs a number of 0 or more for each row, and not all of them zero.")
    return weights


def _by_weight(weights: np.ndarray) -> np.ndarray:
    """Each row's number, as often as its weight says. Fractions are rounded so that their errors do not add up."""
    if (weights % 1).any() or weights.sum() > _MOST_COPIES * len(weights):
        weights = weights * _COPIES * np.count_nonzero(weights) / weights.sum()
    return np.repeat(np.arange(len(weights)), np.diff(np.cumsum(weights).round(), prepend=0).astype(int))
