"""A tag for each word, and the entities that the tags make."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.metrics.answers import ANSWERS, SENTENCES, Answers, GradedAnswers, log_odds
from hf_calib.metrics.entities import (
    Entities,
    EntityMeasures,
    Span,
    are_among,
    entities_in,
    has_entities,
    spans_by_sentence,
    spans_of,
)
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import Outputs, Reference, repaired
from hf_calib.types import Cell, Cells

_SPAN = pa.struct(
    {
        "text": pa.string(),
        "type": pa.string(),
        "start": pa.int64(),
        "end": pa.int64(),
        "confidence": pa.float64(),
        "p_correct": pa.float64(),
        "accepted": pa.bool_(),
    }
)


class TagOutputs(Outputs):
    """An answer is an entity, and a row's reference the `Span`s of its true ones. A sentence gets a `p_correct` too."""

    kind = "tags"
    levels = (ANSWERS, SENTENCES)
    unit, noun = "words", "entities"
    headline = ("entity_f1", "entity_precision", "entity_confidence", "entity_ece", "accuracy", "nll", "ece")
    stored_metrics = (*headline[:4], "entity_recall", "baseline_accuracy", "baseline_entity_f1")
    study_metrics = ("entity_f1", "entity_ece", "accuracy", "nll")
    study_pick = "entity_f1"

    def decide(self, calibration: Calibration, level: str) -> Answers:
        words = repaired(self.predictions, calibration)
        if level == ANSWERS:
            return entities_in(words, words.predicted)
        confidences = words.by_example(words.confidence)
        whole = np.array([own.prod() for own in confidences])
        least = np.array([own.min(initial=1) for own in confidences])
        signals = {
            "confidence": log_odds(whole, 1e-6),
            "least": log_odds(least, 1e-6),
            "length": np.log1p([*map(len, confidences)]),
        }
        entities = np.fromiter(map(frozenset, spans_by_sentence(words, words.predicted)), object)
        return Answers.of(entities, least, signals, own_chance=whole)

    def cells(self, answers: Answers, calibration: Calibration, inputs: Sequence[Cell]) -> list[Cells]:
        """`inputs` has each sentence's `text`, and the `places` of its words."""
        rows: list[Cells] = [{"prediction": []} for _ in inputs]
        for number, entity in zip(answers.example, super().cells(answers, calibration, inputs), strict=True):
            span, sentence = entity.pop("prediction"), inputs[number]
            start, end = sentence.places[span.first][0], sentence.places[span.last][1]
            place = {"text": sentence.text[start:end], "type": span.type, "start": start, "end": end}
            rows[number]["prediction"].append(place | entity)
        sentences = self.decide(calibration, SENTENCES)
        chances = calibration.p_correct(sentences, SENTENCES)
        assert chances is not None
        for row, confidence, chance in zip(rows, sentences.confidence.tolist(), chances.tolist(), strict=True):
            row |= {"confidence": confidence, "p_correct": chance}
        return rows

    @classmethod
    def columns(cls, class_names: Mapping[int, str]) -> dict[str, pa.DataType]:
        return {"prediction": pa.list_(_SPAN), "accepted": pa.null()}

    @staticmethod
    def parts(row: Cells) -> list[Cells]:
        return row["prediction"]

    @property
    def references(self) -> list[list[Span]]:
        return spans_by_sentence(self.predictions, self.predictions.labels)

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        return are_among(answers, list(references))

    def classes_of(self, answers: Answers, references: Sequence[Reference] | np.ndarray) -> dict[str, list[str]]:
        return {"entities of the type": [span.type for span in answers.values]}

    def graded_answers(self, calibration: Calibration, level: str = ANSWERS) -> GradedAnswers | None:
        """A sentence is right if none of its entities is wrong or missed."""
        if level == ANSWERS or (sentences := self.answers(calibration, level)) is None:
            return super().graded_answers(calibration, level)
        pairs = zip(sentences.values, self.references, strict=True)
        return sentences.graded(np.array([said == {*true} for said, true in pairs]))

    @property
    def measures(self) -> type[Measures]:
        return EntityMeasures if has_entities(self.predictions.about["tags"]) else Measures

    def is_harmed_by(self, repair: Repair) -> bool:
        """A repair is fitted to words, most of which are plainly no entity."""

        def squared_error(rows: Predictions) -> float:
            entities = Entities(rows, rows.predicted)
            return float(np.mean((entities.confidence - entities.correct) ** 2)) if entities.said else np.inf

        if self.predictions.target_names is None:
            return False
        return squared_error(repair.repaired(self.predictions)) > squared_error(self.predictions)

    @classmethod
    def check_request(cls, request: Request) -> None:
        request.check_one_answer_a_row("a tag for each word")
        if request.repair == "platt":
            raise InputError("--repair platt is for two classes. Use auto, temperature or vector.")
        spans_of(["O"])  # So that a missing package shows now.
        if request.out_of_scope_file:
            raise InputError(
                "--out_of_scope_file is for whole rows. Put sentences without entities in the validation data."
            )
