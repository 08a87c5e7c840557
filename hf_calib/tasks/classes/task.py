"""One class for each row. Its logits are stored whole, so any repair can be applied to them later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
from scipy.special import softmax

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import OutOfReach, Sweep, ThresholdRule
from hf_calib.errors import InputError
from hf_calib.io.labels import class_key, counted_classes
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.classes import BinaryMeasures, ClassMeasures
from hf_calib.metrics.decisions import confusion_matrix, decide
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import OTHER_CLASS, Predictions
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.names import figure, in_words, interval
from hf_calib.reporting.page import Finding, Section
from hf_calib.reporting.suspects import LISTED, suspects_in
from hf_calib.reporting.tables import Table
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Described, Scorer, TrainingData
from hf_calib.run.task import Answer, Baseline, Input, Measurement, Split, Task
from hf_calib.run.views import repaired

_MOST_CLASSES_IN_MATRIX, _MOST_CLASSES_IN_PICTURE = 12, 1000
_WIDEST_HEADER = 60  # Letters of all the classes' names. Beyond that, the matrix numbers its columns.
PIPELINE_USAGE = """from transformers import pipeline

classify = pipeline("{}", model=$location)
print(classify($example))"""


def class_names_of(scorer: Scorer) -> dict[int, str]:
    from hf_calib.data.models import without_wrappers

    return dict(getattr(getattr(without_wrappers(scorer.model), "config", None), "id2label", None) or {})


@dataclass
class Classes(Task):
    """Any classifier with one label a row, such as a model of your own. `TextClasses` and `ImageClasses` predict.

    Example:
        run.train_and_measure(trainer, Classes(), splits)
    """

    name = "classes"
    pipeline_input: ClassVar[str] = ""  # In the card's code.
    stored_metrics: ClassVar[tuple[str, ...]] = ("macro_f1", "baseline_accuracy", "precision", "recall", "f1")

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Classes and model.targets == "row" and not model.several_labels

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return cls is Classes and not predictions.is_grouped

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        logits, labels, metrics = scorer.predict_logits(split.rows, prefix)
        labels = hard_labels(labels)
        if OTHER_CLASS in split.texts:
            # Their class has no logit, so they stand under the least likely one, and are wrong.
            labels, metrics = np.where(labels < 0, logits.argmin(1), labels), {}
        details = {"class_names": class_names_of(scorer), "texts": dict(split.texts), "columns": dict(split.columns)}
        predictions = Predictions.from_logits(logits, np.maximum(labels, 0), **details)
        return Measurement(
            metrics, predictions if labels.min() >= 0 else predictions.select(np.flatnonzero(labels >= 0))
        )

    def baseline(self, scorer: Scorer, data: TrainingData) -> Baseline | None:
        from hf_calib.tasks.classes.baselines import cheap_features

        if (features := cheap_features(data, num_classes := len(class_names_of(scorer)))) is None:
            return None
        return self.fit_baseline(*features, num_classes)[0]

    def fit_baseline(self, name: str, described: Described, num_classes: int) -> tuple[Baseline, Any]:
        """And the logistic regression itself. A soft label counts as its likeliest class."""
        from hf_calib.tasks.classes.baselines import logistic_logits

        hard = {split: (rows, hard_labels(labels)) for split, (rows, labels) in described.items()}
        model, logits = logistic_logits(
            {split: (rows[labels >= 0], labels[labels >= 0]) for split, (rows, labels) in hard.items()}, num_classes
        )
        return Baseline(name, {split: values.argmax(1) for split, values in logits.items()}), model

    def measures(self, predictions: Predictions) -> type[Measures]:
        return BinaryMeasures if predictions.is_binary else ClassMeasures

    def fit_decisions(
        self, calibration: Calibration, request: Request, validation: Predictions, unseen: Predictions | None
    ) -> Calibration:
        if validation.probs is None:
            return calibration
        frequencies = repaired(validation, calibration).probs.mean(0).tolist()  # type: ignore[union-attr]
        calibration, rule = replace(calibration, class_frequencies=frequencies), request.threshold_rule
        if not self.measures(validation).judges_positives or (
            rule is None and (calibration.threshold is not None or calibration.unmet)
        ):
            return calibration
        rule = rule or calibration.threshold_rule or ThresholdRule()
        rows = unseen if rule.guaranteed_at and unseen is not None else validation
        if len(np.unique(rows.labels)) < 2:
            if rule.guaranteed_at:
                raise OutOfReach(
                    "The validation data has only one class, so no threshold can be guaranteed. Give more."
                )
            note = "No threshold was chosen, since the validation data has only one class. 0.5 is used."
            return replace(calibration, notes=(*calibration.notes, note))
        return replace(calibration, threshold=rule.choose(_sweep(rows)), threshold_rule=rule, unmet=None)

    def decide(self, predictions: Predictions, calibration: Calibration) -> np.ndarray | None:
        return None if calibration.threshold is None else predictions.answers(calibration.threshold)[0]

    def add_details(self, analysis: Analysis) -> None:
        predictions, validation = analysis.predictions, analysis.results.predictions.get("validation")
        counts = cast(ClassMeasures, analysis.repaired.measures).counts
        analysis.per_class = {name: counts.of_class(label) for label, name in enumerate(predictions.classes)}
        analysis.suspects = None if OTHER_CLASS in predictions.texts else suspects_in(analysis.shipped)
        if others := Counter(filter(None, predictions.texts.get(OTHER_CLASS, ()))):
            analysis.notes.append(
                f"{others.total():,} rows have a class that the model lacks, such as {others.most_common(1)[0][0]!r}. "
                "They count as wrong. In the NLL and the tables by class, each stands under its least likely class."
            )
        if (
            analysis.calibration.threshold_rule is not None
            and analysis.threshold is not None
            and validation is not None
        ):
            analysis.sweep = _sweep(validation)
        if analysis.raw.measures.judges_positives and predictions.name_of(1) != "1":
            analysis.notes.append(f"The positive class, for precision, recall and F1, is {predictions.name_of(1)!r}.")

    def in_plain_words(self, predictions: Predictions, said: str, happened: str) -> str:
        if not self.measures(predictions).judges_positives:
            return super().in_plain_words(predictions, said, happened)
        name = predictions.name_of(1)
        return f"Where it says {said}, {happened} of the rows are {'positive' if name == '1' else repr(name)}."

    def findings(self, analysis: Analysis) -> list[Finding]:
        if analysis.calibration.unmet:
            return [
                Finding("When does it say yes?", f"At ½, since no threshold was stored. {analysis.calibration.unmet}")
            ]
        if analysis.threshold is None:
            return []
        rule, metrics = analysis.calibration.threshold_rule, analysis.raw.metrics
        origin = "as given or stored" if rule is None else f"chosen on validation data for {rule}"
        answer = (
            f"At a probability of {analysis.threshold:.4g} or more, {origin}. Every decision in this report uses that. "
            f"Precision is {in_words(metrics['precision'], '.1%')} and recall {in_words(metrics['recall'], '.1%')}."
        )
        if rule is not None and (rule.min_recall or rule.min_precision) and not rule.guaranteed_at:
            answer += (
                " A target that is only just met on validation data is missed on new data about half the time. Leave "
                "out --guaranteed false for a threshold that holds."
            )
        return [Finding("When does it say yes?", answer)]

    def sections(self, analysis: Analysis) -> list[Section]:
        predictions, sections, picture = analysis.predictions, [], None
        if analysis.sweep is not None and analysis.threshold is not None:
            sweep = plots.threshold_sweep(analysis.sweep, analysis.threshold)
            sections.append(
                Section("Threshold", "Every threshold on the validation data.", sweep, _sweep_table(analysis))
            )
        is_large = predictions.num_classes > _MOST_CLASSES_IN_MATRIX
        if is_large and predictions.num_classes <= _MOST_CLASSES_IN_PICTURE:
            picture = plots.confusion_picture(_confusion(analysis))
        threshold = "" if analysis.threshold is None else f"At the threshold of {analysis.threshold:.4g}."
        return [
            *sections,
            Section(
                "Commonest confusions" if is_large else "Confusion",
                threshold,
                picture,
                _confusion_table(analysis),
                is_large,
                shades=() if is_large else _shades(analysis),
            ),
            *super().sections(analysis),
            Section("By class", threshold, table=_class_table(analysis)),
        ]

    def terminal_tables(self, analysis: Analysis) -> list[Table]:
        shown = [] if analysis.sweep is None else [_sweep_table(analysis)]
        is_small = analysis.predictions.num_classes <= _MOST_CLASSES_IN_MATRIX
        return [*shown, _confusion_table(analysis), _class_table(analysis)] if is_small else shown

    def card_notes(self, calibration: Calibration) -> list[str]:
        if calibration.threshold is None:
            return []
        return [
            f"The threshold chosen on validation data is {calibration.threshold:.6g}: say class 1 where the "
            "probability that these weights give it is at least that."
        ]

    def accepting_code(self, calibration: Calibration) -> str:
        promise = calibration.abstention
        if promise is None or not self.pipeline_input or calibration.remaining_repair.method != "none":
            return ""
        lines, chosen = [f"scores = classify({self.pipeline_input}, top_k=None)"], "best = scores[0]"
        if calibration.threshold is not None:
            lines += ['no, yes = sorted(scores, key=lambda each: classify.model.config.label2id[each["label"]])']
            chosen = f'best = yes if yes["score"] >= {calibration.threshold!r} else no'
        return "\n".join(
            [*lines, chosen, f'prediction, accepted = best["label"], best["score"] >= {promise.threshold!r}']
        )

    def names(self, scorer: Scorer) -> Mapping[int, str]:
        return scorer.model.config.id2label

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        return list(softmax(repair.apply(self.logits(scorer, inputs)), axis=1))

    def logits(self, scorer: Scorer, inputs: list[Input]) -> np.ndarray:
        return np.stack(scorer.predict_logits([given.row for given in inputs]).logits)

    def answer(self, scorer: Scorer, given: Input, output: Any, calibration: Calibration) -> Answer:
        names, (decided, confidence) = self.names(scorer), decide(output[None], calibration.repaired_threshold)
        answer = {"prediction": names[int(decided[0])], "confidence": float(confidence[0])}
        if calibration.sets is not None:
            members = np.flatnonzero(calibration.sets.members(output[None])[0] & self.possible(output))
            answer["set"] = [names[int(label)] for label in members[np.argsort(-output[members], kind="stable")]]
        return answer

    def understood_truths(self, scorer: Scorer, cells: Sequence[Any], inputs: Inputs) -> list[Any]:
        """As the recipes read labels: they may count the classes, and −1 hides one."""
        names = [name for _, name in sorted(self.names(scorer).items())]
        keys = {*map(class_key, names)}
        hidden = {"", "-1"} - keys
        labels = [None if class_key(cell) in hidden else class_key(cell) for cell in cells]
        given = {label for label in labels if label is not None}
        if not given or given & keys:
            return labels
        if not (places := counted_classes(given, names)):
            raise InputError(no_known_label(given, names))
        return [None if label is None else names[places[label]] for label in labels]

    def possible(self, probs: np.ndarray) -> np.ndarray:
        return np.ones(len(probs), bool)

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        if (threshold := calibration.repaired_threshold) is None:
            return []
        return [f"A row is {self.names(scorer)[1]!r} where that has a probability of {threshold:.6g} or more."]


@dataclass
class TextClasses(Classes):
    """A classifier of texts.

    Example:
        task = TextClasses(input_columns=["text"], max_length=256)
    """

    name = "text_classes"
    recipe = "classify-text"
    pipeline_input = "$example"
    hub_task = "text-classification"
    usage = PIPELINE_USAGE.format(hub_task)

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is TextClasses and model.is_a("SequenceClassification") and not model.several_labels

    def recipe_flags(self) -> dict[str, Any]:
        return text_flags(self)


def no_known_label(given: set[str], names: Sequence[str]) -> str:
    return (
        f"The labels, such as {min(given)!r}, are none of the model's, such as {names[0]!r}. Name them as in "
        "training, or give their column as --label_column."
    )


def text_flags(task: Task) -> dict[str, Any]:
    columns = (
        [*task.input_columns, *(task.joined_columns or ())]
        if len(task.input_columns or ()) == 1 and task.input_columns
        else None
    )
    return {"text_column": columns, "text_pair_column": task.pair_column, "max_seq_length": task.max_length}


def hard_labels(labels: np.ndarray) -> np.ndarray:
    return labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()


def _sweep(predictions: Predictions) -> Sweep:
    assert predictions.probs is not None
    return Sweep(predictions.probs[:, 1], predictions.labels == 1)


def _confusion(analysis: Analysis) -> np.ndarray:
    predictions = analysis.predictions
    return confusion_matrix(predictions.labels, analysis.repaired.measures.decided, predictions.num_classes)


def _shades(analysis: Analysis) -> list[list[float]]:
    """By each cell's share of its true class. The root lets a rare confusion show."""
    return [[0.0, *np.sqrt(row / max(1, row.sum()))] for row in _confusion(analysis)]


def _class_table(analysis: Analysis) -> Table:
    support = np.bincount(analysis.predictions.labels, minlength=len(analysis.per_class))
    rows = [["class", "examples", "precision", "recall", "F1"]]
    for (name, figures), count in zip(analysis.per_class.items(), support, strict=False):
        cells = (f"{figure(each.value)} {interval(each.low, each.high)}".strip() for each in figures.values())
        rows.append([name, f"{count:,}", *cells])
    return rows


def _confusion_table(analysis: Analysis) -> Table:
    """The matrix, or with many classes its largest cells off the diagonal."""
    predictions, decided = analysis.predictions, analysis.repaired.measures.decided
    names, count = predictions.classes, predictions.num_classes
    if count <= _MOST_CLASSES_IN_MATRIX:
        header = list(names)
        if sum(map(len, names)) > _WIDEST_HEADER:
            header = [str(number) for number in range(1, count + 1)]
            names = [f"{number}. {name}" for number, name in zip(header, names, strict=True)]
        rows = ([name, *(f"{cell:,}" for cell in row)] for name, row in zip(names, _confusion(analysis), strict=True))
        return [["true \\ predicted", *header], *rows]
    wrong = predictions.labels != decided
    pairs, counts = np.unique(predictions.labels[wrong] * count + decided[wrong], return_counts=True)
    largest = np.argsort(-counts, kind="stable")[:LISTED]
    rows = ([*map(predictions.name_of, divmod(pairs[at], count)), f"{counts[at]:,}"] for at in largest)
    return [["true", "predicted", "count"], *rows]


def _sweep_table(analysis: Analysis) -> Table:
    rows = [["threshold, on validation data", "precision", "recall", "F1"]]
    for row in analysis.sweep_rows(11):
        threshold, *rest = row.values()
        rows.append([figure(threshold) + " (chosen)" * (threshold == analysis.threshold), *map(figure, rest)])
    return rows
