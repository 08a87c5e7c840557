"""The texts that another system generated, known only from a table."""

from dataclasses import dataclass, replace

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.metrics.graders import COLUMN, QUALITY, SCORES, Grader
from hf_calib.metrics.predictions import Predictions
from hf_calib.tasks.generation import Generation


@dataclass
class Outputs(Generation):
    name = "outputs"

    def grader(self, request: Request, stored: Calibration, predictions: Predictions) -> Grader | None:
        assert predictions.sentences is not None
        if request.correct_column or request.grader:
            return super().grader(request, stored, predictions)
        if request.min_quality is not None and predictions.sentences.quality is not None:
            return Grader(QUALITY, request.min_quality)
        if request.min_quality is None and candidates(predictions.columns, ["correct"]):
            return Grader(f"{COLUMN}correct")
        if predictions.sentences.quality is None and "reference" in predictions.texts:
            return (
                Grader("chrf", request.min_quality)
                if request.min_quality is not None
                else Grader.suiting(predictions.texts["reference"])
            )
        if request.max_error is not None or request.min_quality is not None:
            raise InputError("Say what counts as right: a column quality with --min_quality, or a column correct.")
        return None

    def usual_grader(self, predictions: Predictions) -> Grader | None:
        return None

    def graded(self, predictions: Predictions, grader: Grader | None) -> Predictions:
        if grader is not None and grader.name in SCORES and predictions.sentences is not None:
            # The table's own quality is on another scale.
            own = predictions.sentences.quality
            graded = super().graded(
                replace(predictions, sentences=replace(predictions.sentences, quality=None)), grader
            )
            return replace(graded, sentences=replace(graded.sentences, quality=own))  # type: ignore[type-var]
        return super().graded(predictions, grader)
