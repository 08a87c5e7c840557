"""A tag for each word, and the entities that the tags make."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.io.formats import FileFormat
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.opening import suffix_of
from hf_calib.io.unlabelled import Inputs, one_column
from hf_calib.metrics.answers import Answers, Signals, log_odds
from hf_calib.metrics.entities import Entities, EntityMeasures, has_entities, span_confidence, span_signals, spans_of
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import Analysis, readable_bins
from hf_calib.reporting.findings import Learning
from hf_calib.reporting.names import figure, in_words
from hf_calib.reporting.page import Section, mistakes_section
from hf_calib.reporting.suspects import LISTED
from hf_calib.reporting.tables import Table, per_label_table, versions
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.reasons import input_fault
from hf_calib.run.scorer import Scorer, TrainingData
from hf_calib.run.task import ANSWERS, Answer, Baseline, Input, Measurement, Split, Task, is_blank, text_in
from hf_calib.run.views import repaired
from hf_calib.tasks.classes.task import PIPELINE_USAGE, class_names_of

logger = logging.getLogger(__name__)

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
TOKEN_NAMES, TAG_NAMES = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner")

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

_MOST_LABELS_SHOWN, _MOST_BASELINE_WORDS = 30, 100_000


@dataclass
class Tags(Task):
    """A split's `rows` are windows, in order, and its `input` has each sentence's words with one space between.

    Example:
        task = Tags(input_columns=["tokens"], max_length=256)
    """

    name = "tags"
    kind = "tags"
    unit, noun = "words", "entities"
    levels = (ANSWERS, "sentences")
    recipe = "tag-tokens"
    truth_flags = ("tags_column",)
    headline = ("entity_f1", "entity_precision", "entity_confidence", "entity_ece", "accuracy", "nll", "ece")
    stored_metrics = (*headline[:4], "entity_recall", "baseline_accuracy", "baseline_entity_f1")
    study_metrics = ("entity_f1", "entity_ece", "accuracy", "nll")
    study_pick = "entity_f1"
    hub_task = "token-classification"
    usage = PIPELINE_USAGE.format(hub_task)

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Tags and (model.is_a("TokenClassification") or model.targets == "classes")

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return cls is Tags and "tags" in predictions.about

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        """A word runs from one tagged token to the next."""

        def sentence(row: Mapping[str, Any]) -> str:
            starts = np.flatnonzero(np.array(row["labels"]) >= 0)
            words = np.split(np.array(row["input_ids"]), starts)[1:]
            if not hasattr(tokenizer := scorer.processing_class, "decode"):
                return " ".join(str(word[0]) for word in words)
            return " ".join("".join(tokenizer.decode(word, skip_special_tokens=True).split()) or "_" for word in words)

        return {name: Split(rows, {"input": [*map(sentence, rows)]}) for name, rows in datasets.items()}

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        logits, labels, metrics = scorer.predict_logits(split.rows, prefix)
        names, is_word = class_names_of(scorer) or dict(enumerate(map(str, range(logits.shape[-1])))), labels >= 0
        lengths = [len(sentence.split()) for sentence in split.texts["input"]]
        predictions = Predictions.from_logits(
            logits[is_word],
            labels[is_word],
            example=np.repeat(np.arange(len(lengths)), lengths),
            class_names=names,
            texts=dict(split.texts),
            columns=dict(split.columns),
            about={"tags": [names[tag] for tag in sorted(names)]},
        )
        return Measurement(metrics, predictions)

    def baseline(self, scorer: Scorer, data: TrainingData) -> Baseline | None:
        """From the first token of each word, and those of the words on either side."""
        from hf_calib.tasks.classes.baselines import logistic_logits, weighted_terms

        if data.first_batch is None:
            return None
        logger.info("Fitting a baseline to compare with.")
        num_tags, train = len(class_names_of(scorer)), data.datasets["train"]
        shuffled = (train[int(row)] for row in np.random.default_rng(0).permutation(len(train)))
        described = {name: _neighbourhoods(rows) for name, rows in data.datasets.items() if name != "train"}
        described["train"] = _neighbourhoods(shuffled, _MOST_BASELINE_WORDS)
        logits = logistic_logits(weighted_terms(described, num_tags, longest_run=1), num_tags)[1]
        return Baseline("each word and its neighbours", {split: values.argmax(1) for split, values in logits.items()})

    def check_early(self, request: Request) -> None:
        request.check_one_answer_a_row("a tag for each word")
        if request.repair == "platt":
            raise InputError("--repair platt is for two classes. Use auto, temperature or vector.")
        spans_of(["O"])  # So that a missing package shows now.
        if request.out_of_scope_file:
            raise InputError(
                "--out_of_scope_file is for whole rows. Put sentences without entities in the validation data."
            )

    def is_harmed_by(self, repair: Repair, validation: Predictions) -> bool:
        """It is fitted to words, most of which are plainly no entity."""

        def squared_error(rows: Predictions) -> float:
            entities = Entities(rows, rows.predicted)
            return float(np.mean((entities.confidence - entities.correct) ** 2)) if entities.said else np.inf

        return validation.target_names is not None and squared_error(repair.repaired(validation)) > squared_error(
            validation
        )

    def answers(self, predictions: Predictions, calibration: Calibration, level: str = ANSWERS) -> Answers:
        rows = repaired(predictions, calibration)
        entities = Entities(rows, rows.predicted)
        if level == ANSWERS:
            sentences = np.array([sentence for sentence, _ in entities.said], int)
            return Answers.of(entities.confidence, entities.correct, entities.signals, sentences)
        words = np.split(rows.confidence, np.searchsorted(rows.units, np.arange(1, rows.num_examples)))
        is_right = np.ones(len(words), bool)
        is_right[[sentence for sentence, _ in {*entities.true} ^ {*entities.said}]] = False
        return Answers.of(np.array([each.min(initial=1) for each in words]), is_right, _sentence_signals(words))

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        return False

    def input_faults(self, scorer: Scorer, split: Split) -> list[str] | None:
        if not hasattr(scorer.processing_class, "all_special_ids"):
            return None
        return [_unknown(scorer, text) for text in split.texts["input"]]

    def input_fault(self, scorer: Scorer, given: Input) -> str:
        return _unknown(scorer, given.value.text)

    def parts(self, answer: Answer) -> list[Answer]:
        return answer["prediction"]

    def truth_columns(self) -> list[str]:
        return list(TAG_NAMES)

    def understood_truths(self, scorer: Scorer, cells: Sequence[Any], inputs: Inputs) -> list[Any]:
        """Each row's entities, as `(start, end, type)`."""
        from hf_calib.tasks.tags.data import check_a_tag_for_each_word, tags_as_in_training, words_of
        from hf_calib.tasks.tags.formats import are_spans, character_spans

        where, given = str(inputs.table.path), ["" if is_blank(cell) else cell for cell in cells]
        if are_spans(given):
            return [
                None if cell == "" else {*character_spans(cell, f"{where}, row {number:,}")}
                for number, cell in enumerate(given, 1)
            ]

        def entities(number: int, tags: list[str], cell: Any) -> set[tuple[int, int, str]]:
            places = words_of(cell).places
            check_a_tag_for_each_word(places, tags, f"{where}, sentence {number:,}")
            return {(places[span.first][0], places[span.last][1], span.type) for span in spans_of(tags)}

        sentences = tags_as_in_training(given, where, (self.data_flags or {}).get("tag_names"))
        return [
            entities(number, tags, inputs.cell_of(row)) if tags else None
            for number, (tags, (row, _)) in enumerate(zip(sentences, inputs.rows(), strict=True), 1)
        ]

    def verdicts(self, answers: Sequence[Answer], truths: Sequence[Any], calibration: Calibration) -> list[list[bool]]:
        return [
            [(span["start"], span["end"], span["type"]) in truth for span in answer["prediction"]]
            for answer, truth in zip(answers, truths, strict=True)
        ]

    def recipe_flags(self) -> dict[str, Any]:
        return {"max_seq_length": self.max_length}

    def measures(self, predictions: Predictions) -> type[Measures]:
        return EntityMeasures if has_entities(predictions.about["tags"]) else Measures

    def add_details(self, analysis: Analysis) -> None:
        if isinstance(measures := analysis.repaired.measures, EntityMeasures):
            entities = measures.entities
            types = sorted({span.type for _, span in entities.true + entities.said})
            analysis.per_label = {name: entities.scores(measures.bootstrap, name) for name in types}

    def learning(self, analysis: Analysis) -> Learning:
        if "entity_f1" not in (metrics := analysis.raw.metrics):
            return super().learning(analysis)
        has_learned = (metrics["entity_f1"].low or 0) > 0
        facts = (
            f"Entity F1 is {in_words(metrics['entity_f1'])}: it finds {in_words(metrics['entity_recall'], '.1%')} of "
            f"the entities, and {in_words(metrics['entity_precision'], '.1%')} of those that it names are right."
        )
        return Learning(has_learned, "Yes." if has_learned else "No, it did not learn.", facts, "entity_f1", ".3f")

    def sections(self, analysis: Analysis) -> list[Section]:
        if not isinstance(shipped := analysis.repaired.measures, EntityMeasures):
            return super().sections(analysis)
        diagrams = []
        for number, (title, figures) in enumerate(versions(analysis).items()):
            if (entities := cast(EntityMeasures, figures.measures).entities).said:
                bins = entities.bins(shipped.bootstrap, readable_bins(len(entities.said), shipped.num_bins))
                diagrams.append(plots.reliability_diagram({title: bins.reliability()}, first_colour=number))
        by_type = per_label_table(analysis, "entity")
        return [
            Section("Confidence of entities", "Each is right only with its exact words and type.", pictures=diagrams),
            Section("By type of entity", "As the model would be shipped, with any repair.", table=by_type),
            mistakes_section(_mistakes_table(analysis.shipped, shipped.entities)),
        ]

    def terminal_tables(self, analysis: Analysis) -> list[Table]:
        return [per_label_table(analysis, "entity")] if 0 < len(analysis.per_label) <= _MOST_LABELS_SHOWN else []

    def usual_columns(self) -> list[str]:
        return [*(self.input_columns or TOKEN_NAMES), *TEXT_NAMES]

    def open_inputs(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        from hf_calib.tasks.tags.formats import (
            CONLLU_TAG_FIELDS,
            conll_sentences,
            conllu_sentences,
            read_conll,
            read_conllu,
        )

        is_universal = suffix_of(path) == ".conllu"

        def words() -> Iterator[list[str]]:
            if is_universal:
                return ([word["form"] for word in sentence] for sentence in conllu_sentences(path, form))
            return ([fields[0] for _, fields in lines] for lines in conll_sentences(path, form))

        def tags(column: str | None) -> list[Any]:
            if not is_universal and all(
                len(fields) < 2 for lines in conll_sentences(path, form) for _, fields in lines
            ):
                return [None for _ in words()]
            stored = self.trained_truth_column or ""
            fits = stored.casefold() in CONLLU_TAG_FIELDS if is_universal else stored.isdecimal()
            column = column or (stored if fits else None)
            cells = (read_conllu if is_universal else read_conll)(path, form, column)["tags"][:]
            return [None if is_universal and {*nested_cell(cell)} <= {"", "_"} else cell for cell in cells]

        if suffix_of(path) in CONLL_SUFFIXES:
            return replace(one_column(path, "tokens", words, pa.list_(pa.string())), truths=tags)
        inputs = super().open_inputs(path, columns, form)
        cells = [cells.get(inputs.column) for cells, _ in islice(inputs.rows(), 50)]
        ends = [cell.split()[-1] for cell in cells if isinstance(cell, str) and len(cell.split()) > 1]
        if ends and has_entities(ends):  # Each of its lines would be taken for a sentence.
            raise InputError(f"{path} has a word and its tag on each line. To read it so, give it the ending .conll.")
        return inputs

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        from hf_calib.tasks.tags.data import words_of

        return Input(None, words_of(cell if isinstance(cell, list) else text_in(cell)))

    def collator(self, scorer: Scorer) -> Callable[[list[Any]], Any]:
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(scorer.processing_class, padding_side="right")

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        """For each sentence, `[words, tags]`."""
        from hf_calib.tasks.tags.data import WordWindows

        cutter = WordWindows(scorer.processing_class, self.length_limit(scorer))
        windows = [window for given in inputs for window in cutter.of(given.value.words)]
        logits = scorer.predict_logits([{"input_ids": window.input_ids} for window in windows]).logits
        of_words = np.concatenate([row[window.starts] for row, window in zip(logits, windows, strict=True)])
        ends = np.cumsum([len(given.value.words) for given in inputs])
        return np.split(softmax(repair.apply(of_words), axis=1), ends[:-1])

    def answer(self, scorer: Scorer, given: Input, output: Any, calibration: Calibration) -> Answer:
        names, sentence, listed = [scorer.model.config.id2label[tag] for tag in range(output.shape[1])], given.value, []
        of_spans, of_sentences = (calibration.correctness.get(level, Correctness()) for level in self.levels)
        spans = spans_of([names[tag] for tag in output.argmax(1)])
        for span, chance in zip(spans, of_spans.chance(span_signals(spans, output, names)), strict=True):
            start, end = sentence.places[span.first][0], sentence.places[span.last][1]
            cells = (
                sentence.text[start:end],
                span.type,
                start,
                end,
                span_confidence(span, output, names),
                float(chance),
            )
            listed.append(dict(zip(_SPAN.names, cells, strict=False)))
        return {
            "prediction": listed,
            "confidence": float(output.max(1).min()),
            "p_correct": float(of_sentences.chance(_sentence_signals([output.max(1)]))[0]),
        }

    def answer_columns(self, scorer: Scorer) -> dict[str, pa.DataType]:
        return {"prediction": pa.list_(_SPAN), "accepted": pa.null()}

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        return [
            "Each span has its own p_correct, and is accepted by itself. "
            "A row's p_correct is that none is wrong or missed."
        ]


def _sentence_signals(words: Sequence[np.ndarray]) -> Signals:
    """From the confidence of each word of each sentence."""
    whole, least = (np.array([each(own, initial=1) for own in words]) for each in (np.prod, np.min))
    return {"confidence": log_odds(whole, 1e-6), "least": log_odds(least, 1e-6), "length": np.log1p([*map(len, words)])}


def _unknown(scorer: Scorer, text: str) -> str:
    return input_fault(scorer.processing_class, scorer.processing_class(text, verbose=False).input_ids, text, False)


def _neighbourhoods(rows: Iterable[Any], most: int | None = None) -> tuple[list[str], np.ndarray]:
    texts, tags = [], []
    for row in rows:
        places = np.flatnonzero(np.array(row["labels"]) >= 0)
        tokens = [0, *np.array(row["input_ids"])[places], 0]
        # The first digit says whose token it is.
        texts += [f"1{tokens[at]} 2{tokens[at + 1]} 3{tokens[at + 2]}" for at in range(len(places))]
        tags += [row["labels"][place] for place in places]
        if most and len(tags) >= most:
            break
    return texts, np.array(tags)


def _mistakes_table(predictions: Predictions, entities: Entities) -> Table:
    rows = [["sentence", "words", "predicted", "true tags", "confidence"]]
    wrong = np.flatnonzero(~entities.correct)
    for place in wrong[np.argsort(-entities.confidence[wrong], kind="stable")[:LISTED]]:
        sentence, span = entities.said[place]
        words, tags = predictions.texts["input"][sentence].split(" "), predictions.labels[predictions.units == sentence]
        own = slice(span.first, span.last + 1)
        shown = " ".join([*words[: span.first][-8:], f"[{' '.join(words[own])}]", *words[span.last + 1 :][:8]])
        true = " ".join(map(predictions.name_of, tags[own]))
        rows.append([f"{sentence + 1:,}", shown, span.type, true, figure(entities.confidence[place])])
    return rows
