"""What every kind of outputs does. A report, a promise, `predict` and `check` all get their answers from here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from hf_calib.calibration.evidence import Evidence
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import OutOfReach, ThresholdRule
from hf_calib.errors import InputError
from hf_calib.metrics.answers import ANSWERS, Answers, GradedAnswers
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.types import Cell, Cells

WAS_CUT = "its input was too long, and was cut"
UNFAMILIAR = "its input is unlike the data that the model was calibrated on"
NOT_VALIDATED = "the validation data had no rows in its languages"
LOST, LACKS = "the output lost", "the tokenizer lacks letters"
WROTE_UNKNOWN = "the output lacks something that the tokenizer cannot write"
# An answer that is refused for one of these is otherwise ordinary, so its signals still give its chance of being right.
_OF_SOUND_ANSWERS = (UNFAMILIAR, NOT_VALIDATED, LOST, LACKS, WROTE_UNKNOWN)

Reference = Any  # A row's right answer. Each kind of outputs says in which form.


@dataclass(frozen=True)
class Outputs:
    """A model's predictions on some rows, read as answers. A kind gives `decide`, `references` and `grade`."""

    kind: ClassVar[str]  # How its predictions are stored; see docs/formats.md.
    keeps_logits: ClassVar[bool] = True  # So that a repair can be fitted and applied without the model.
    has_targets: ClassVar[bool] = True  # A table of another system's texts has answers alone.
    several_labels: ClassVar[bool] = False
    levels: ClassVar[tuple[str, ...]] = (ANSWERS,)  # Also any parts or wholes of answers that get a `p_correct`.
    noun: ClassVar[str] = "answers"  # What a promise is about.
    unit: ClassVar[str] = "examples"  # What its accuracy counts.
    headline: ClassVar[tuple[str, ...]] = ("accuracy", "confidence", "ece", "nll", "macro_f1")
    stored_metrics: ClassVar[tuple[str, ...]] = ()  # In `all_results.json`, beside those of every kind.
    compared_metrics: ClassVar[tuple[str, ...]] = ()  # In `hf-calib compare`, likewise.
    study_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "nll", "ece")
    study_pick: ClassVar[str] = "nll"

    predictions: Predictions

    # Answering.

    def decide(self, calibration: Calibration, level: str) -> Answers | None:
        """The answers under the calibration's repair and thresholds. None where the predictions do not show them."""
        raise NotImplementedError

    def answers(self, calibration: Calibration, level: str = ANSWERS) -> Answers | None:
        """What `decide` gives, with those marked whose row has a reason for refusal."""
        answers = self.decide(calibration, level)
        if answers is None or REASON not in self.predictions.texts:
            return answers
        reasons = np.array(self.predictions.texts[REASON], object)[answers.example]
        refused = reasons != ""
        if self.keeps_logits:
            return replace(answers, refused=refused)
        is_sound = np.array([reason.startswith(_OF_SOUND_ANSWERS) for reason in reasons], bool)
        return replace(answers, refused=refused, broken=refused & ~is_sound)

    def cells(self, answers: Answers, calibration: Calibration, inputs: Sequence[Cell]) -> list[Cells]:
        """For each row, what `predict` writes of its `answers`. `inputs` has each row as the task read it."""
        rows = [
            {"prediction": value, "confidence": confidence}
            for value, confidence in zip(answers.values, answers.confidence.tolist(), strict=True)
        ]
        if (chances := calibration.p_correct(answers)) is not None:
            for row, chance in zip(rows, chances.tolist(), strict=True):
                row["p_correct"] = chance
        return rows

    @classmethod
    def columns(cls, class_names: Mapping[int, str]) -> dict[str, pa.DataType]:
        """The type of each of those cells that is not the usual one."""
        return {}

    @staticmethod
    def parts(row: Cells) -> list[Cells]:
        """Within a row's cells, those of each of its answers."""
        return [row]

    # Grading.

    @property
    def references(self) -> Sequence[Reference] | np.ndarray:
        """Each row's right answer, as the predictions of a measured split hold it."""
        raise NotImplementedError

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        """Whether each answer is right. `references` has an entry for each row."""
        raise NotImplementedError

    def graded_answers(self, calibration: Calibration, level: str = ANSWERS) -> GradedAnswers | None:
        """The answers of a measured split, each marked right or wrong."""
        answers = self.answers(calibration, level)
        if answers is None:
            return None
        return answers.graded(self.grade(answers, self.references, calibration.grader))

    def classes_of(self, answers: Answers, references: Sequence[Reference] | np.ndarray) -> dict[str, list[str]]:
        """Ways to sort the answers into classes: a phrase for each, and every answer's class or ""."""
        return {}

    def grader(self, request: Request, stored: Calibration) -> Grader | None:
        """What counts as right, where that is open."""
        return None

    def with_verdicts(self, grader: Grader | None) -> Predictions:
        """With what the grader says of each row, which may be slow to find again."""
        return self.predictions

    # Measuring and fitting.

    @property
    def measures(self) -> type[Measures]:
        return Measures

    def decided_targets(self, calibration: Calibration) -> np.ndarray | None:
        """The class that the thresholds give each target. None where that is the likeliest."""
        return None

    def fit_thresholds(self, calibration: Calibration, request: Request, evidence: Evidence | None) -> Calibration:
        """With the thresholds that its decisions need. A promised one is set on the rows that are `evidence`."""
        return calibration

    def samples_for(self, rule: ThresholdRule, evidence: Evidence | None) -> list[Predictions]:
        """The rows to choose a threshold on. A promised one must hold on the independent rows, and by row."""
        if not rule.guaranteed_at or evidence is None:
            return [self.predictions]
        if not len(evidence.new):
            raise OutOfReach("Training used every validation row, so no threshold can be guaranteed. Give new ones.")
        return [self.predictions.select(rows) for rows in (evidence.independent(), evidence.new)]

    def is_harmed_by(self, repair: Repair) -> bool:
        """Whether a repair that suits its targets makes its answers worse."""
        return False

    @classmethod
    def repair_method(cls, asked: str) -> str:
        return asked

    @classmethod
    def check_request(cls, request: Request) -> None:
        """Refuse, before training, what no predictions of this kind would allow."""

    def check_fit(self, request: Request) -> None:
        """Refuse what cannot be fitted to these."""
        self.check_request(request)
        if request.threshold_rule is not None and not self.measures.judges_positives:
            raise InputError("A threshold needs the probabilities of exactly two classes.")
        if request.coverage is not None and (self.predictions.probs is None or self.predictions.is_grouped):
            raise InputError("--coverage needs the probability of every class of a classifier. Here, use --max_error.")
        if request.names_grader and self.predictions.sentences is None:
            raise InputError(
                "--grader, --min_quality and --correct_column are for generated text, and there is none here."
            )


def repaired(predictions: Predictions, calibration: Calibration) -> Predictions:
    """The predictions under the repair that is still to be applied.

    Without logits, that has to have been measured with the model. Where it was not, the tokens stay as they are.
    """
    repair, views, about = calibration.remaining_repair, predictions.views, predictions.about
    if repair.method == "none" or predictions.probs is not None:
        return repair.repaired(predictions)
    if "repaired" in views and about.get("repair") == repair.as_json():
        view = views["repaired"]
    elif "calibrated" in views and repair == Temperature(about["temperature"]):
        view = views["calibrated"]
    elif not repair.why_unfit(predictions):
        view = repair.repaired(predictions)
    elif not views:
        return predictions
    else:
        raise InputError(
            f"These predictions hold no logits, so {repair} cannot be applied to them. Measure the model again, "
            "with hf-calib calibrate."
        )
    return replace(view, sentences=predictions.sentences)


def refusals_in_words(predictions: Predictions, above_share: float) -> str:
    """Empty unless more than that share of the rows have a reason."""
    reasons = predictions.texts.get(REASON, ())
    counts = Counter(filter(None, reasons))
    if counts.total() <= above_share * len(reasons):
        return ""
    ((reason, count),) = counts.most_common(1)
    which = "For each" if len(counts) == 1 else f"For {count:,} of them"
    remedy = " Raise the recipe's limit on the length." if reason == WAS_CUT else ""
    return f"{counts.total():,} of the {len(reasons):,} rows can never be accepted. {which}, {reason}.{remedy}"
