"""A classifier's outputs: one class for each row, or any number of labels. Their logits are stored whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from hf_calib.calibration.evidence import Evidence
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import OutOfReach, Sweep, ThresholdRule, label_thresholds
from hf_calib.metrics.answers import ANSWERS, Answers, log_odds
from hf_calib.metrics.classes import BinaryMeasures, ClassMeasures, LabelMeasures
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import OTHER_CLASS, Predictions
from hf_calib.outputs.base import Outputs, Reference, repaired
from hf_calib.types import Cell, Cells

NO_CLASS = -1  # The reference of a row whose class the model lacks.


class ClassOutputs(Outputs):
    """An answer is a class, and a reference the number of one.

    Example:
        class StarOutputs(ClassOutputs):
            headline = ("accuracy", "nll")
    """

    kind = "classes"
    stored_metrics: ClassVar[tuple[str, ...]] = ("macro_f1", "baseline_accuracy", "precision", "recall", "f1")

    def decide(self, calibration: Calibration, level: str) -> Answers:
        classes, confidence = repaired(self.predictions, calibration).decisions(calibration.repaired_threshold)
        return Answers.of(classes, confidence, own_chance=confidence)

    def cells(self, answers: Answers, calibration: Calibration, inputs: Sequence[Cell]) -> list[Cells]:
        rows, name_of = super().cells(answers, calibration, inputs), self.predictions.name_of
        for row in rows:
            row["prediction"] = name_of(row["prediction"])
        if calibration.sets is not None:
            probs = repaired_probs(self.predictions, calibration)
            in_set = calibration.sets.members(probs) & self._possible(probs)
            for row, own, members in zip(rows, probs, in_set, strict=True):
                row["set"] = [name_of(label) for label in np.argsort(-own, kind="stable") if members[label]]
        return rows

    def _possible(self, probs: np.ndarray) -> np.ndarray:
        return np.ones(probs.shape, bool)

    @property
    def references(self) -> np.ndarray:
        if OTHER_CLASS not in self.predictions.texts:
            return self.predictions.labels
        return np.where(np.array(self.predictions.texts[OTHER_CLASS]) == "", self.predictions.labels, NO_CLASS)

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        return answers.values == np.asarray(references)

    def classes_of(self, answers: Answers, references: Sequence[Reference] | np.ndarray) -> dict[str, list[str]]:
        names = np.array([*self.predictions.classes, ""], object)  # The last is for NO_CLASS.
        return {
            "rows of the class": names[np.asarray(references)[answers.example]].tolist(),
            "the answer": names[answers.values].tolist(),
        }

    @property
    def measures(self) -> type[Measures]:
        return BinaryMeasures if self.predictions.is_binary else ClassMeasures

    def decided_targets(self, calibration: Calibration) -> np.ndarray | None:
        return None if calibration.threshold is None else self.predictions.decisions(calibration.threshold)[0]

    def fit_thresholds(self, calibration: Calibration, request: Request, evidence: Evidence | None) -> Calibration:
        """With each class's frequency and, for two classes, any threshold for saying yes that was asked for."""
        if self.predictions.probs is None:
            return calibration
        frequencies = repaired_probs(self.predictions, calibration).mean(0).tolist()
        calibration = replace(calibration, class_frequencies=frequencies)
        is_settled = request.threshold_rule is None and (calibration.threshold is not None or calibration.unmet)
        rule = request.threshold_rule or calibration.threshold_rule
        if rule is None or is_settled or not self.measures.judges_positives:
            return calibration
        samples = self.samples_for(rule, evidence)
        if len(np.unique(samples[0].labels)) >= 2:
            threshold = rule.safest([rule.choose(sweep_of(rows)) for rows in samples])
            return replace(calibration, threshold=threshold, threshold_rule=rule, unmet=None)
        if rule.guaranteed_at:
            raise OutOfReach("The validation data has only one class, so no threshold can be guaranteed. Give more.")
        note = "No threshold was chosen, since the validation data has only one class. 0.5 is used."
        return replace(calibration, notes=(*calibration.notes, note))


class ChoiceOutputs(ClassOutputs):
    """The classes are the places of a question's choices."""

    headline = ("accuracy", "confidence", "ece", "nll")

    def _possible(self, probs: np.ndarray) -> np.ndarray:
        return probs > 0  # The question lacks the others.

    def classes_of(self, answers: Answers, references: Sequence[Reference] | np.ndarray) -> dict[str, list[str]]:
        return {}

    @property
    def measures(self) -> type[Measures]:
        return ClassMeasures  # Of two choices, neither is the positive one.


class LabelOutputs(Outputs):
    """Each label is a question of yes or no, with a threshold of its own. An answer and a reference have all of them.

    The confidence is that of the least sure label.
    """

    kind = "labels"
    several_labels = True
    unit, noun = "labels", "sets of labels"
    headline = ("micro_f1", "macro_f1", "average_precision", "nll", "ece_positive", "ece_classwise")
    stored_metrics = ("micro_f1", "macro_f1", "average_precision", "ece_positive", "baseline_average_precision")
    compared_metrics = ("micro_f1", "ece_positive")
    study_metrics = ("micro_f1", "average_precision", "ece_positive")
    study_pick = "average_precision"

    def _probs(self, calibration: Calibration) -> np.ndarray:
        """`[rows, labels]`, repaired."""
        return self.predictions.by_label(repaired_probs(self.predictions, calibration)[:, 1])

    def decide(self, calibration: Calibration, level: str) -> Answers:
        probs = self._probs(calibration)
        is_given = probs >= (calibration.label_thresholds or 0.5)
        sure = np.where(is_given, probs, 1 - probs)
        signals = {
            "confidence": log_odds(sure.prod(1), 1e-6),
            "least": log_odds(sure.min(1), 1e-6),
            "is_empty": np.where(is_given.any(1), 0.0, 1.0),
        }
        return Answers.of(is_given, sure.min(1), signals, own_chance=sure.prod(1))

    def cells(self, answers: Answers, calibration: Calibration, inputs: Sequence[Cell]) -> list[Cells]:
        rows, names = super().cells(answers, calibration, inputs), self.predictions.about["labels"]
        for row, probs, is_given in zip(rows, self._probs(calibration), answers.values, strict=True):
            row["prediction"] = [names[label] for label in np.argsort(-probs, kind="stable") if is_given[label]]
            row |= {f"probability_{name}": value for name, value in zip(names, probs.tolist(), strict=True)}
        return rows

    @classmethod
    def columns(cls, class_names: Mapping[int, str]) -> dict[str, pa.DataType]:
        probabilities = {f"probability_{name}": pa.float64() for name in class_names.values()}
        return {"prediction": pa.list_(pa.string())} | probabilities

    @property
    def references(self) -> np.ndarray:
        return self.predictions.by_label(self.predictions.labels)

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        """A row is right if it gets exactly its labels."""
        return np.all(answers.values == np.asarray(references), axis=1)

    @property
    def measures(self) -> type[Measures]:
        return LabelMeasures

    def decided_targets(self, calibration: Calibration) -> np.ndarray | None:
        if calibration.label_thresholds is None:
            return None
        return self.decide(calibration, ANSWERS).values.ravel().astype(np.int64)

    def fit_thresholds(self, calibration: Calibration, request: Request, evidence: Evidence | None) -> Calibration:
        if request.threshold_rule is None and (calibration.label_thresholds is not None or calibration.unmet):
            return calibration
        rule = request.threshold_rule or calibration.threshold_rule or ThresholdRule()
        samples, names = map(LabelOutputs, self.samples_for(rule, evidence)), self.predictions.about["labels"]
        thresholds = rule.safest(
            [label_thresholds(rows._probs(calibration), rows.references, names, rule) for rows in samples]
        )
        return replace(calibration, label_thresholds=thresholds, threshold_rule=rule, unmet=None)

    @classmethod
    def repair_method(cls, asked: str) -> str:
        """Platt's repair and the vector one are the same here: a scale and a shift for each label."""
        return "by_label" if asked in ("platt", "vector") else asked

    @classmethod
    def check_request(cls, request: Request) -> None:
        request.check_one_answer_a_row("several labels")


def repaired_probs(predictions: Predictions, calibration: Calibration) -> np.ndarray:
    probs = repaired(predictions, calibration).probs
    assert probs is not None
    return probs


def sweep_of(predictions: Predictions) -> Sweep:
    assert predictions.probs is not None
    return Sweep(predictions.probs[:, 1], predictions.labels == 1)
