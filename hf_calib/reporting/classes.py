"""What a report says of a classifier: of its classes, or of each of its several labels."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import cast

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import FEWEST_OF_A_LABEL
from hf_calib.calibration.thresholds import Sweep
from hf_calib.metrics.classes import ClassMeasures, LabelMeasures
from hf_calib.metrics.comparison import difference
from hf_calib.metrics.decisions import confusion_matrix
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.names import SMALL_ERROR, figure, in_words, interval
from hf_calib.metrics.predictions import OTHER_CLASS, Predictions
from hf_calib.outputs.classes import ChoiceOutputs, sweep_of
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import Learning
from hf_calib.reporting.page import Finding, Section, mistakes_section
from hf_calib.reporting.report import Reporter
from hf_calib.reporting.suspects import LISTED, suspects_in
from hf_calib.reporting.tables import Table, per_label_table

_MOST_CLASSES_IN_MATRIX, _MOST_CLASSES_IN_PICTURE = 12, 1000
_WIDEST_HEADER = 60  # Letters of all the classes' names. Beyond that, the matrix numbers its columns.
MOST_LABELS_SHOWN = 30


class ClassReporter(Reporter):
    def add_details(self) -> None:
        predictions, validation = self.analysis.predictions, self.analysis.results.predictions.get("validation")
        counts = cast(ClassMeasures, self.analysis.repaired.measures).counts
        self.analysis.per_class = {name: counts.of_class(label) for label, name in enumerate(predictions.classes)}
        if OTHER_CLASS not in predictions.texts and not isinstance(self.outputs, ChoiceOutputs):
            self.analysis.suspects = suspects_in(self.analysis.shipped)
        if others := Counter(filter(None, predictions.texts.get(OTHER_CLASS, ()))):
            self.analysis.notes.append(
                f"{others.total():,} rows have a class that the model lacks, such as {others.most_common(1)[0][0]!r}. "
                "They count as wrong. In the NLL and the tables by class, each stands under its least likely class."
            )
        is_given = self.analysis.threshold is not None and self.analysis.calibration.threshold_rule is None
        has_both = validation is not None and validation.is_binary and len(np.unique(validation.labels)) == 2
        if validation is not None and has_both and self.outputs.measures.judges_positives and not is_given:
            self.analysis.sweep = sweep_of(validation)
        if self.analysis.raw.measures.judges_positives and predictions.name_of(1) != "1":
            self.analysis.notes.append(
                f"The positive class, for precision, recall and F1, is {predictions.name_of(1)!r}."
            )

    def in_plain_words(self, said: str, happened: str) -> str:
        if not self.outputs.measures.judges_positives:
            return super().in_plain_words(said, happened)
        name = self.analysis.predictions.name_of(1)
        return f"Where it says {said}, {happened} of the rows are {'positive' if name == '1' else repr(name)}."

    def findings(self) -> list[Finding]:
        if self.analysis.calibration.unmet:
            return [
                Finding(
                    "When does it say yes?", f"At ½, since no threshold was stored. {self.analysis.calibration.unmet}"
                )
            ]
        if self.analysis.threshold is None:
            return self._best_threshold()
        rule, metrics = self.analysis.calibration.threshold_rule, self.analysis.raw.metrics
        origin = "as given or stored" if rule is None else f"chosen on validation data for {rule}"
        answer = (
            f"At a probability of {self.analysis.threshold:.4g} or more, {origin}. Every decision in this report uses "
            f"that. Precision is {in_words(metrics['precision'], '.1%')} and recall "
            f"{in_words(metrics['recall'], '.1%')}."
        )
        if rule is not None and (rule.min_recall or rule.min_precision) and not rule.guaranteed_at:
            answer += (
                " A target that is only just met on validation data is missed on new data about half the time. Leave "
                "out --guaranteed false for a threshold that holds."
            )
        return [Finding("When does it say yes?", answer)]

    def _best_threshold(self) -> list[Finding]:
        """It is only shown, since a threshold would set `predict` apart from a stock pipeline."""
        if (sweep := self.analysis.sweep) is None:
            return []
        results, best = self.analysis.results, sweep.best_f1_threshold
        answer = (
            f"Where that is the likelier class, as a stock pipeline does. On the validation data the best F1, "
            f"{np.nanmax(sweep.f1):.3f}, is at a probability of {best:.4g} or more, before the repair."
        )
        if results.record is None or results.record.task.get("exported"):
            return [Finding("When does it say yes?", answer)]
        command = shlex.join(["hf-calib", "report", str(results.path), "--threshold", repr(best), "--store"])
        return [Finding("When does it say yes?", f"{answer} To decide there:", command)]

    def sections(self) -> list[Section]:
        predictions, sections, picture = self.analysis.predictions, [], None
        if self.analysis.sweep is not None:
            sweep = plots.threshold_sweep(self.analysis.sweep, *_marked_threshold(self.analysis, self.analysis.sweep))
            sections.append(
                Section("Threshold", "Every threshold on the validation data.", sweep, _sweep_table(self.analysis))
            )
        is_large = predictions.num_classes > _MOST_CLASSES_IN_MATRIX
        if is_large and predictions.num_classes <= _MOST_CLASSES_IN_PICTURE:
            picture = plots.confusion_picture(_confusion(self.analysis))
        threshold = "" if self.analysis.threshold is None else f"At the threshold of {self.analysis.threshold:.4g}."
        return [
            *sections,
            Section(
                "Commonest confusions" if is_large else "Confusion",
                threshold,
                picture,
                _confusion_table(self.analysis),
                is_large,
                shades=() if is_large else _shades(self.analysis),
            ),
            *super().sections(),
            Section("By class", threshold, table=_class_table(self.analysis)),
        ]

    def terminal_tables(self) -> list[Table]:
        shown = [] if self.analysis.sweep is None else [_sweep_table(self.analysis)]
        is_small = self.analysis.predictions.num_classes <= _MOST_CLASSES_IN_MATRIX
        return [*shown, _confusion_table(self.analysis), _class_table(self.analysis)] if is_small else shown

    @classmethod
    def card_notes(cls, calibration: Calibration) -> list[str]:
        if calibration.threshold is None:
            return []
        return [
            f"The threshold chosen on validation data is {calibration.threshold:.6g}: say class 1 where the "
            "probability that these weights give it is at least that."
        ]

    @classmethod
    def accepting_code(cls, calibration: Calibration, pipeline_input: str) -> str:
        promise = calibration.abstention
        if promise is None or not pipeline_input or calibration.remaining_repair.method != "none":
            return ""
        lines, chosen = [f"scores = classify({pipeline_input}, top_k=None)"], "best = scores[0]"
        if calibration.threshold is not None:
            lines += ['no, yes = sorted(scores, key=lambda each: classify.model.config.label2id[each["label"]])']
            chosen = f'best = yes if yes["score"] >= {calibration.threshold!r} else no'
        return "\n".join(
            [*lines, chosen, f'prediction, accepted = best["label"], best["score"] >= {promise.threshold!r}']
        )

    @classmethod
    def remarks(cls, calibration: Calibration, class_names: Mapping[int, str]) -> list[str]:
        if (threshold := calibration.repaired_threshold) is None:
            return []
        return [f"A row is {class_names[1]!r} where that has a probability of {threshold:.6g} or more."]


class LabelReporter(Reporter):
    def add_details(self) -> None:
        measures, names = (
            cast(LabelMeasures, self.analysis.repaired.measures),
            self.analysis.predictions.about["labels"],
        )
        self.analysis.per_label = {name: measures.of_label(label) for label, name in enumerate(names)}
        self.analysis.notes.append(
            "Accuracy, NLL, confidence and ECE are of each label's yes or no, most of which are easy. So go by F1, "
            "and by the ECE of the positive class."
        )

    def learning(self) -> Learning:
        metrics = self.analysis.repaired.metrics
        precision, chance = metrics["average_precision"], metrics["chance_precision"]
        # Even guessing gets a little more than a label's share of the rows, where few have it.
        has_learned = (difference(precision, chance, 1).low or 0) > SMALL_ERROR
        facts = (
            f"On {self.analysis.predictions.num_examples:,} rows, micro F1 is {in_words(metrics['micro_f1'])} and "
            f"macro F1 {in_words(metrics['macro_f1'])}. Average precision, which needs no threshold, is "
            f"{in_words(precision)}, where guessing would get {in_words(Estimate(chance.value))}."
        )
        return Learning(has_learned, "Yes." if has_learned else "Not clearly.", facts, "average_precision", ".3f")

    def in_plain_words(self, said: str, happened: str) -> str:
        return f"Where it gives a label {said}, {happened} of the rows have that label."

    def findings(self) -> list[Finding]:
        calibration = self.analysis.calibration
        answer = (
            f"Each label has its own threshold, chosen on validation data for {calibration.threshold_rule}. "
            f"Labels with fewer than {FEWEST_OF_A_LABEL} positive or negative rows there share one."
        )
        return [] if calibration.label_thresholds is None else [Finding("When does it say yes?", answer)]

    def sections(self) -> list[Section]:
        return [
            Section("By label", "As the model would be shipped, with any repair.", table=_label_table(self.analysis)),
            mistakes_section(_mistakes_table(self.analysis.shipped, self.analysis.repaired.measures.decided)),
        ]

    def terminal_tables(self) -> list[Table]:
        return [_label_table(self.analysis)] if len(self.analysis.per_label) <= MOST_LABELS_SHOWN else []

    @classmethod
    def card_notes(cls, calibration: Calibration) -> list[str]:
        note = (
            "A row may have several labels. Give each where its repaired probability reaches its threshold, which "
            "`calibration.json` lists as `label_thresholds`, in the order of the config's labels. In a pipeline, "
            "`top_k=None` returns them all. Text Embeddings Inference applies a softmax, which is wrong for these "
            "labels: ask it for `raw_scores`, and take the sigmoid of each."
        )
        return [note] if calibration.label_thresholds else []

    @classmethod
    def remarks(cls, calibration: Calibration, class_names: Mapping[int, str]) -> list[str]:
        return [
            "A label is given where its probability reaches its entry of label_thresholds in calibration.json, or ½ "
            "if it has none.",
            "A row's p_correct is the chance that it has exactly these labels. "
            "Its confidence is of its least sure one.",
        ]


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


def _marked_threshold(analysis: Analysis, sweep: Sweep) -> tuple[float, str]:
    return (sweep.best_f1_threshold, "best F1") if analysis.threshold is None else (analysis.threshold, "chosen")


def _sweep_table(analysis: Analysis) -> Table:
    assert analysis.sweep is not None
    rows, (marked, word) = (
        [["threshold, on validation data", "precision", "recall", "F1"]],
        _marked_threshold(analysis, analysis.sweep),
    )
    for row in analysis.sweep_rows(11):
        threshold, *rest = row.values()
        mark = f" ({word})" if threshold == marked else ""
        rows.append([figure(threshold) + mark, *map(figure, rest)])
    return rows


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
