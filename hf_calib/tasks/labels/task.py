"""Any number of labels for each row. Each label is a question of yes or no, with a threshold of its own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
from scipy.special import expit

from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.platt import FEWEST_OF_A_LABEL
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import ThresholdRule, label_thresholds
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates, cell_named
from hf_calib.io.labels import class_key, spelling
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.answers import Answers, Signals, log_odds
from hf_calib.metrics.comparison import difference
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.labels import LabelMeasures
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import Learning
from hf_calib.reporting.names import SMALL_ERROR, figure, in_words
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.suspects import LISTED
from hf_calib.reporting.tables import Table, per_label_table
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Described, Scorer, TrainingData
from hf_calib.run.task import ANSWERS, Answer, Baseline, Input, Measurement, Split, Task, is_blank
from hf_calib.run.views import repaired
from hf_calib.tasks.classes.task import TextClasses, class_names_of, no_known_label, text_flags

_MOST_LABELS_SHOWN = 30


@dataclass
class Labels(Task):
    """Any classifier that gives a row several labels. `TextLabels` and `ImageLabels` predict.

    Example:
        task = Labels(input_columns=["text"], max_length=256)
    """

    name = "labels"
    kind = "labels"
    several_labels = True
    unit, noun = "labels", "sets of labels"
    headline = ("micro_f1", "macro_f1", "average_precision", "nll", "ece_positive", "ece_classwise")
    stored_metrics = ("micro_f1", "macro_f1", "average_precision", "ece_positive", "baseline_average_precision")
    compared_metrics = ("micro_f1", "ece_positive")
    study_metrics = ("micro_f1", "average_precision", "ece_positive")
    study_pick = "average_precision"

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Labels and model.several_labels

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return cls is Labels and "labels" in predictions.about

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        logits, labels, metrics = scorer.predict_logits(split.rows, prefix)
        names = [class_names_of(scorer).get(label, str(label)) for label in range(logits.shape[1])]
        details = {"texts": dict(split.texts), "columns": dict(split.columns)}
        return Measurement(metrics, Predictions.from_label_logits(logits, labels, names, **details))

    def baseline(self, scorer: Scorer, data: TrainingData) -> Baseline | None:
        from hf_calib.tasks.classes.baselines import cheap_features

        if (features := cheap_features(data, num_labels := len(class_names_of(scorer)))) is None:
            return None
        return self.fit_baseline(*features, num_labels)[0]

    def fit_baseline(self, name: str, described: Described, num_labels: int) -> tuple[Baseline, Any]:
        from hf_calib.tasks.classes.baselines import logistic_logits

        truth = {split: (rows, labels >= 0.5) for split, (rows, labels) in described.items()}
        model, logits = logistic_logits(truth, num_labels)
        return Baseline(name, {split: values.ravel() for split, values in logits.items()}), model

    def check_early(self, request: Request) -> None:
        request.check_one_answer_a_row("several labels")

    def repair_method(self, asked: str) -> str:
        """Platt's repair and the vector one are the same here: a scale and a shift for each label."""
        return "by_label" if asked in ("platt", "vector") else asked

    def fit_decisions(
        self, calibration: Calibration, request: Request, validation: Predictions, unseen: Predictions | None
    ) -> Calibration:
        if request.threshold_rule is None and (calibration.label_thresholds is not None or calibration.unmet):
            return calibration
        rule = request.threshold_rule or calibration.threshold_rule or ThresholdRule()
        validation = unseen if rule.guaranteed_at and unseen is not None else validation
        thresholds = label_thresholds(
            _probs(validation, calibration), validation.by_label(validation.labels), validation.about["labels"], rule
        )
        return replace(calibration, label_thresholds=thresholds, threshold_rule=rule, unmet=None)

    def decide(self, predictions: Predictions, calibration: Calibration) -> np.ndarray | None:
        thresholds = calibration.label_thresholds
        return None if thresholds is None else (_probs(predictions, calibration) >= thresholds).ravel().astype(np.int64)

    def answers(self, predictions: Predictions, calibration: Calibration, level: str = ANSWERS) -> Answers:
        """A row is right if it gets exactly its labels."""
        probs = _probs(predictions, calibration)
        is_given = probs >= (calibration.label_thresholds or 0.5)
        is_right = (is_given == predictions.by_label(predictions.labels)).all(1)
        return Answers.of(np.where(is_given, probs, 1 - probs).min(1), is_right, _signals(probs, is_given))

    def truth_in(self, scorer: Scorer, cell: Any, others: Mapping[str, Any]) -> Any:
        """From a column of 0 and 1 for each label."""
        from hf_calib.tasks.labels.data import YES

        marks = {name: class_key(cell_named(others, name)) for name in class_names_of(scorer).values()}
        if not any(marks.values()) or not all(candidates(others, [name]) for name in marks):
            return None
        return [name for name, mark in marks.items() if mark in YES]

    def understood_truths(self, scorer: Scorer, cells: Sequence[Any], inputs: Inputs) -> list[Any]:
        """As in training, a blank cell is a row with none of the labels, unless the whole column is blank."""
        from hf_calib.tasks.labels.data import labels_by_cell

        if all(map(is_blank, cells)):
            return [None] * len(cells)
        texts = [json.dumps(cell, default=str) if isinstance(cell, list) else spelling(cell) for cell in cells]
        listed = labels_by_cell(texts, (self.data_flags or {}).get("label_separator"))
        sets, names = [{*map(class_key, listed[text])} for text in texts], list(class_names_of(scorer).values())
        if (given := set().union(*sets)) and not given & {*map(class_key, names)}:
            raise InputError(no_known_label(given, names))
        return [None if cell is None else each for cell, each in zip(cells, sets, strict=True)]

    def verdicts(self, answers: Sequence[Answer], truths: Sequence[Any], calibration: Calibration) -> list[list[bool]]:
        pairs = zip(answers, truths, strict=True)
        return [[{*map(class_key, answer["prediction"])} == truth] for answer, truth in pairs]

    def measures(self, predictions: Predictions) -> type[Measures]:
        return LabelMeasures

    def add_details(self, analysis: Analysis) -> None:
        measures, names = cast(LabelMeasures, analysis.repaired.measures), analysis.predictions.about["labels"]
        analysis.per_label = {name: measures.of_label(label) for label, name in enumerate(names)}
        analysis.notes.append(
            "Accuracy, NLL, confidence and ECE are of each label's yes or no, most of which are easy. So go by F1, "
            "and by the ECE of the positive class."
        )

    def learning(self, analysis: Analysis) -> Learning:
        metrics = analysis.raw.metrics
        precision, chance = metrics["average_precision"], metrics["chance_precision"]
        # Even guessing gets a little more than a label's share of the rows, where few have it.
        has_learned = (difference(precision, chance, 1).low or 0) > SMALL_ERROR
        facts = (
            f"On {analysis.predictions.num_examples:,} rows, micro F1 is {in_words(metrics['micro_f1'])} and macro F1 "
            f"{in_words(metrics['macro_f1'])}. Average precision, which needs no threshold, is {in_words(precision)}, "
            f"where guessing would get {in_words(Estimate(chance.value))}."
        )
        return Learning(has_learned, "Yes." if has_learned else "Not clearly.", facts, "average_precision", ".3f")

    def in_plain_words(self, predictions: Predictions, said: str, happened: str) -> str:
        return f"Where it gives a label {said}, {happened} of the rows have that label."

    def findings(self, analysis: Analysis) -> list[Finding]:
        answer = (
            f"Each label has its own threshold, chosen on validation data for {analysis.calibration.threshold_rule}. "
            f"Labels with fewer than {FEWEST_OF_A_LABEL} positive or negative rows there share one."
        )
        return [] if analysis.calibration.label_thresholds is None else [Finding("When does it say yes?", answer)]

    def sections(self, analysis: Analysis) -> list[Section]:
        return [
            Section("By label", "As the model would be shipped, with any repair.", table=_label_table(analysis)),
            mistakes_section(_mistakes_table(analysis.shipped, analysis.repaired.measures.decided)),
        ]

    def terminal_tables(self, analysis: Analysis) -> list[Table]:
        return [_label_table(analysis)] if len(analysis.per_label) <= _MOST_LABELS_SHOWN else []

    def card_notes(self, calibration: Calibration) -> list[str]:
        note = (
            "A row may have several labels. Give each where its repaired probability reaches its threshold, which "
            "`calibration.json` lists as `label_thresholds`, in the order of the config's labels. In a pipeline, "
            "`top_k=None` returns them all. Text Embeddings Inference applies a softmax, which is wrong for these "
            "labels: ask it for `raw_scores`, and take the sigmoid of each."
        )
        return [note] if calibration.label_thresholds else []

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        return list(expit(repair.apply(np.stack(scorer.predict_logits([given.row for given in inputs]).logits))))

    def answer(self, scorer: Scorer, given: Input, output: Any, calibration: Calibration) -> Answer:
        names, is_given = scorer.model.config.id2label, output >= (calibration.label_thresholds or 0.5)
        correctness = calibration.correctness.get(ANSWERS, Correctness())
        return {
            "p_correct": float(correctness.chance(_signals(output[None], is_given[None]))[0]),
            "prediction": [names[int(label)] for label in np.argsort(-output, kind="stable") if is_given[label]],
            "confidence": float(np.where(is_given, output, 1 - output).min()),
            **{f"probability_{name}": float(output[label]) for label, name in names.items()},
        }

    def answer_columns(self, scorer: Scorer) -> dict[str, pa.DataType]:
        probabilities = {f"probability_{name}": pa.float64() for name in class_names_of(scorer).values()}
        return {"prediction": pa.list_(pa.string())} | probabilities

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        return [
            "A label is given where its probability reaches its entry of label_thresholds in calibration.json, or ½ "
            "if it has none.",
            "A row's p_correct is the chance that it has exactly these labels. "
            "Its confidence is of its least sure one.",
        ]


@dataclass
class TextLabels(Labels):
    name = "text_labels"
    recipe, hub_task = TextClasses.recipe, TextClasses.hub_task
    usage = TextClasses.usage

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is TextLabels and model.is_a("SequenceClassification") and model.several_labels

    def recipe_flags(self) -> dict[str, Any]:
        return text_flags(self) | {"multi_label": True}


def _signals(probs: np.ndarray, is_given: np.ndarray) -> Signals:
    sure = np.where(is_given, probs, 1 - probs)
    return {
        "confidence": log_odds(sure.prod(1), 1e-6),
        "least": log_odds(sure.min(1), 1e-6),
        "is_empty": np.where(is_given.any(1), 0.0, 1.0),
    }


def _probs(predictions: Predictions, calibration: Calibration) -> np.ndarray:
    """`[rows, labels]`, repaired."""
    return predictions.by_label(repaired(predictions, calibration).probs[:, 1])  # type: ignore[index]


def _label_table(analysis: Analysis) -> Table:
    predictions, thresholds = analysis.predictions, analysis.calibration.label_thresholds
    counts = ["rows", *(f"{count:,}" for count in predictions.by_label(predictions.labels).sum(0))]
    shown = ["threshold", *map(figure, thresholds or [0.5] * len(analysis.per_label))]
    rows = zip(per_label_table(analysis, "label"), counts, shown, strict=True)
    return [[row[0], count, *row[1:], threshold] for row, count, threshold in rows]


def _mistakes_table(predictions: Predictions, decided: np.ndarray) -> Table:
    assert predictions.probs is not None
    wrong, names = np.flatnonzero(decided != predictions.labels), predictions.about["labels"]
    rows = [["example", "input", "label", "the row has it", "probability"]]
    for place in wrong[np.argsort(predictions.probs[wrong, predictions.labels[wrong]], kind="stable")[:LISTED]]:
        example, label = divmod(int(place), len(names))
        text = predictions.texts["input"][example][:300] if "input" in predictions.texts else ""
        rows.append(
            [
                f"{example + 1:,}",
                text,
                names[label],
                "yes" if predictions.labels[place] else "no",
                figure(predictions.probs[place, 1]),
            ]
        )
    return rows
