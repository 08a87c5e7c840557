"""The outputs of models of tokens. Their logits are too large to keep, so a few scores stand for each target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import expit

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.labels import class_key
from hf_calib.metrics.answers import (
    ANSWERS,
    WORDS,
    Answers,
    GradedAnswers,
    Signals,
    joined_signals,
    text_signals,
    word_signals,
    words_kept,
)
from hf_calib.metrics.graders import COLUMN, QUALITY, SCORES, Grader, as_verdicts
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions, Sentences
from hf_calib.metrics.texts import (
    TEXT_METRICS,
    SummaryMeasures,
    Texts,
    TranscriptMeasures,
    TranslationMeasures,
    bleu_and_chrf,
    words_in,
)
from hf_calib.outputs.base import Outputs, Reference
from hf_calib.types import Cell, Cells, Json

NO_CLASSES = "A table of outputs has no classes. It takes --validation, a grader, --max_error and --require."
_WORD = pa.struct({"word": pa.string(), "p_correct": pa.float64()})


class TokenOutputs(Outputs):
    """The scores of a reference text's tokens. They hold no answers."""

    kind = "tokens"
    keeps_logits = False
    unit = "next tokens"
    headline = ("perplexity", "nll", "accuracy", "confidence", "ece", *TEXT_METRICS, "prr")
    stored_metrics = (*TEXT_METRICS, "prr")
    study_metrics = ("bleu", "rouge_l", "wer", "perplexity", "ece")

    def decide(self, calibration: Calibration, level: str) -> Answers | None:
        return None


class FilledMasks(TokenOutputs):
    """An answer is the words that fill a text's masks, and is right if it is the reference."""

    def decide(self, calibration: Calibration, level: str) -> Answers | None:
        sentences = self.predictions.sentences
        if sentences is None or sentences.log_probs is None:
            return None
        of_all_words = np.exp([each.sum() for each in sentences.log_probs])
        texts = np.array(self.predictions.texts["prediction"], object)
        return Answers.of(texts, sentences.confidence, own_chance=of_all_words)

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        pairs = zip(answers.values, references, strict=True)
        return np.array([class_key(words) == class_key(reference) for words, reference in pairs], bool)


class TextOutputs(TokenOutputs):
    """An answer is a generated text, which a grader judges by its reference. Each word gets a `p_correct` too.

    The confidence is the geometric mean of the text's repaired token probabilities.

    Example:
        class Titles(TextOutputs):
            usual_score = "rouge_l"
    """

    levels = (ANSWERS, WORDS)
    usual_score: ClassVar[str] = "chrf"
    file_name: ClassVar[str] = ""  # Of the file in which a run keeps a split's texts, if it does.

    def decide(self, calibration: Calibration, level: str) -> Answers | None:
        sentences, under = self.predictions.sentences, calibration.remaining_repair.as_json()
        if sentences is None or self.predictions.about.get("confidence_under", under) != under:
            return None
        if level == WORDS:
            return self._words(sentences)
        texts = np.array(self.predictions.texts.get("prediction", [""] * len(sentences.confidence)), object)
        answers = Answers.of(texts, sentences.confidence, _signals(sentences, calibration))
        return replace(answers, sentences=_parts_of(sentences, calibration))

    def _words(self, sentences: Sentences) -> Answers | None:
        texts = self.predictions.texts.get("prediction")
        if texts is None or sentences.tokens is None or sentences.log_probs is None:
            return None
        words = [*map(words_in, texts)]
        signals = joined_signals([*map(word_signals, texts, sentences.tokens, sentences.log_probs)])
        example = np.repeat(np.arange(len(texts)), [*map(len, words)])
        return Answers.of(np.fromiter(chain(*words), object), expit(signals["own"]), signals, example)

    def cells(self, answers: Answers, calibration: Calibration, inputs: Sequence[Cell]) -> list[Cells]:
        rows = super().cells(answers, calibration, inputs)
        words = self.answers(calibration, WORDS) if WORDS in calibration.correctness else None
        if words is None or (chances := calibration.p_correct(words, WORDS)) is None:
            return rows
        for row in rows:
            row[WORDS] = []
        for number, word, chance in zip(words.example, words.values, chances.tolist(), strict=True):
            rows[number][WORDS].append({"word": word, "p_correct": chance})
        return rows

    @classmethod
    def columns(cls, class_names: Mapping[int, str]) -> dict[str, pa.DataType]:
        return {WORDS: pa.list_(_WORD)}

    @classmethod
    def beside_scores(cls, scored: Predictions, written: Predictions) -> Predictions:
        """The scores of a split's references, with the texts that were written for the same rows and their quality."""
        assert written.sentences is not None
        quality = SCORES[cls.usual_score][0](written.texts["prediction"], scored.texts["reference"])
        about = {name: value for name, value in scored.about.items() if name != "grader"}
        sentences = replace(written.sentences, quality=quality)
        return replace(scored, texts=scored.texts | written.texts, about=about | written.about, sentences=sentences)

    @property
    def references(self) -> list[str]:
        return self.predictions.texts.get("reference", [])

    @classmethod
    def grade(cls, answers: Answers, references: Sequence[Reference] | np.ndarray, grader: Grader | None) -> np.ndarray:
        grader = grader or Grader(cls.usual_score)
        if grader.name.startswith(COLUMN) or not grader.can_run:
            raise InputError(f"An answer is right if {grader}. To judge these, give --correct_column or --grader.")
        return grader.verdicts(list(answers.values), [*map(str, references)])

    def graded_answers(self, calibration: Calibration, level: str = ANSWERS) -> GradedAnswers | None:
        if (answers := self.answers(calibration, level)) is None:
            return None
        if level == WORDS:
            return self._graded_words(answers)
        sentences = self.with_verdicts(calibration.grader or self._usual_grader()).sentences
        if sentences is None or sentences.correct is None:
            return None
        return answers.graded(sentences.correct)

    def _graded_words(self, words: Answers) -> GradedAnswers | None:
        """By people's word labels where there are any, and else by the reference."""
        sentences, texts = self.predictions.sentences, self.predictions.texts["prediction"]
        assert sentences is not None
        labels = sentences.word_ok or [*map(words_kept, texts, self.references)]
        counts = np.bincount(words.example, minlength=len(texts))
        rows = [row for row, own in enumerate(labels) if own is not None and 0 < len(own) == counts[row]]
        if not rows:
            return None
        return words.select(np.isin(words.example, rows)).graded(np.concatenate([labels[row] for row in rows]))

    def grader(self, request: Request, stored: Calibration) -> Grader | None:
        if self.predictions.sentences is None:
            return None
        if request.correct_column is not None:
            return Grader(COLUMN + request.correct_column)
        if request.grader is not None:
            return Grader(request.grader, request.min_quality, may_import=True)
        earlier = stored.grader or self._usual_grader()
        if request.min_quality is None:
            return earlier
        if earlier is not None and earlier.min_quality is not None:
            return replace(earlier, min_quality=request.min_quality)
        return Grader(self.usual_score, request.min_quality)

    def _usual_grader(self) -> Grader | None:
        return Grader(self.usual_score)

    def with_verdicts(self, grader: Grader | None) -> Predictions:
        predictions, sentences = self.predictions, self.predictions.sentences
        if sentences is None or grader is None or predictions.about.get("grader") == grader.as_json():
            return predictions
        graded = replace(sentences, correct=self._verdicts(sentences, grader))
        return replace(predictions, sentences=graded, about=predictions.about | {"grader": grader.as_json()})

    def _verdicts(self, sentences: Sentences, grader: Grader) -> np.ndarray | None:
        """From a column, from a quality that is stored already, or by grading. None if the grader may not run."""
        texts, columns = self.predictions.texts, self.predictions.columns
        if grader.name.startswith(COLUMN):
            name = grader.name.removeprefix(COLUMN)
            if not (matches := candidates(columns, [name])):
                raise InputError(f"--correct_column: there is no column {name!r}. Found: {', '.join(columns)}.")
            return as_verdicts(list(columns[matches[0]]), name)
        if grader.name in (self.usual_score, QUALITY) and sentences.quality is not None:
            return sentences.quality >= grader.min_quality
        if "reference" not in texts or "prediction" not in texts:
            raise InputError(f"--grader {grader.name} needs the columns prediction and reference.")
        if not grader.can_run:
            return None
        return self.grade(
            Answers.of(np.array(texts["prediction"], object), sentences.confidence), self.references, grader
        )


def _parts_of(texts: Sentences, calibration: Calibration) -> Answers | None:
    """The sentences of the texts that have several, as answers of their own."""
    lengths = {row: own for row, own in enumerate(texts.part_lengths or ()) if len(own) > 1}
    if not lengths or texts.log_probs is None:
        return None
    log_probs = [part for row, own in lengths.items() for part in np.split(texts.log_probs[row], np.cumsum(own[:-1]))]
    parts = Sentences(np.exp([each.mean() for each in log_probs]), None, log_probs=log_probs)
    example = np.repeat([*lengths], [*map(len, lengths.values())])
    return Answers.of(example, parts.confidence, _signals(parts, calibration), example)


def _signals(sentences: Sentences, calibration: Calibration) -> Signals | None:
    """None leaves the confidence as the only one, which is all that an earlier release stored to fit on."""
    fitted = calibration.correctness.get(ANSWERS)
    was_fitted_alone = fitted is not None and fitted.weights.keys() == {"confidence"}
    if was_fitted_alone or sentences.log_probs is None:
        is_share = 0 <= sentences.confidence.min() <= sentences.confidence.max() <= 1
        return None if is_share else {"score": sentences.confidence}
    signals = text_signals(sentences.log_probs)
    if calibration.grader is not None and calibration.grader.min_quality is not None:
        del signals["total"]  # The chance of these very tokens matters where an answer is all or nothing.
    return signals


class Completions(TextOutputs):
    """A language model's answers, which may be numbers, short answers or free text."""

    def _usual_grader(self) -> Grader | None:
        return Grader.suiting(self.references)


class Translations(TextOutputs):
    """Scored by BLEU and chrF."""

    file_name = "translations"
    text_measures: ClassVar[type[Measures]] = TranslationMeasures

    @property
    def measures(self) -> type[Measures]:
        return self.text_measures

    @classmethod
    def check_request(cls, request: Request) -> None:
        SCORES[cls.usual_score][0](["a"], ["a"])  # So that a missing package shows now.

    @classmethod
    def corpus_scores(cls, outputs: Texts, references: Texts, language: str) -> Json:
        """Over all outputs together, with sacreBLEU's signatures."""
        rows = np.zeros(len(outputs), int)
        texts = {"prediction": list(outputs), "reference": list(references)}
        predictions = Predictions(rows, rows, rows, texts=texts, about={"target_language": language})
        estimates = cls.text_measures(predictions, Bootstrap(np.arange(len(outputs)), draws=0)).compute(TEXT_METRICS)
        scores: Json = {name: estimate.value for name, estimate in estimates.items()}
        if cls.text_measures is TranslationMeasures:
            for name, scorer in bleu_and_chrf(language, references).items():
                scorer.num_refs = 1  # Which it otherwise learns by scoring.
                scores[f"{name}_signature"] = str(scorer.get_signature())
        return scores


class Summaries(Translations):
    """Scored by ROUGE, which needs the `summarize` extra."""

    file_name = "summaries"
    usual_score = "rouge_l"
    text_measures = SummaryMeasures


class Transcripts(Translations):
    """Scored by the word error rate, which needs the `transcribe` extra."""

    file_name = "transcripts"
    usual_score = "word_accuracy"
    text_measures = TranscriptMeasures


class TableOfTexts(TextOutputs):
    """The texts that another system generated, known only from a table."""

    has_targets = False
    usual_score = QUALITY  # The table's own, which is on a scale of its own.

    def grader(self, request: Request, stored: Calibration) -> Grader | None:
        assert self.predictions.sentences is not None
        has_quality, least = self.predictions.sentences.quality is not None, request.min_quality
        if request.correct_column or request.grader:
            return super().grader(request, stored)
        if least is not None and has_quality:
            return Grader(QUALITY, least)
        if least is None and candidates(self.predictions.columns, ["correct"]):
            return Grader(f"{COLUMN}correct")
        if not has_quality and self.references:
            return Grader.suiting(self.references) if least is None else Grader("chrf", least)
        if request.max_error is not None or least is not None:
            raise InputError("Say what counts as right: a column quality with --min_quality, or a column correct.")
        return None

    def _usual_grader(self) -> Grader | None:
        return None

    def check_fit(self, request: Request) -> None:
        if request.coverage or request.threshold_rule or request.out_of_scope_file or request.repair != "auto":
            raise InputError(NO_CLASSES)
