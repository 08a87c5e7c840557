"""Encoder-decoder models whose output is scored against a reference: translations and summaries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff
from hf_calib.io.delimited import Row
from hf_calib.io.formats import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.tables import TableFile
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.sentences import Sentences
from hf_calib.metrics.texts import (
    TEXT_METRICS,
    SummaryMeasures,
    Texts,
    TranslationMeasures,
    bleu_and_chrf,
    rouges,
    sentence_chrf,
)
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import sentence_ranking
from hf_calib.reporting.page import Finding, Section, sentence_section
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Measurement, Split, decoded_columns
from hf_calib.tasks.tokens import GENERATING_USAGE, Generation

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

_ROWS_AT_ONCE = 16


@dataclass
class Translation(Generation):
    """It generates for each split, and scores the result against the references as they were written.

    Attributes:
        generates_before_training: Off for a new model, whose translations are noise and never end.

    Example:
        task = Translation(target_language="de", prefix="translate English to German: ", max_length=256)
    """

    name = "translation"
    hub_task = "text2text-generation"
    usage = GENERATING_USAGE.format("Seq2SeqLM")
    text_kind: ClassVar[str] = "translation"
    outputs_name: ClassVar[str] = "translations"
    quality_name: ClassVar[str] = "chrF"
    text_measures: ClassVar[type[Measures]] = TranslationMeasures

    target_language: str = ""
    generates_before_training: bool = True

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        is_own = cls.name == cls.text_kind == settings.get("text_kind", "translation")
        return is_own and model.is_seq2seq and model.generates and model.input_name == "input_ids"

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        is_own = cls.name == cls.text_kind == predictions.about.get("text_kind", "translation")
        return is_own and "reference" in predictions.texts

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"text_kind": self.text_kind, "forced_tokens": self.forced_tokens}

    def check_early(self, request: Request) -> None:
        self.quality(["a"], ["a"])  # So that a missing package shows now.

    def quality(self, outputs: Texts, references: Texts) -> np.ndarray:
        """Of each output, from 0 to 100."""
        return sentence_chrf(outputs, references)

    def scores(self, outputs: Texts, references: Texts, prefix: str = "") -> dict[str, Any]:
        """Over all outputs together."""
        rows = np.zeros(len(outputs), int)
        texts = Predictions(rows, rows, rows, texts={"prediction": outputs, "reference": references})
        texts.about["target_language"] = self.target_language
        estimates = self.text_measures(texts, Bootstrap(np.arange(len(outputs)), draws=0)).compute(TEXT_METRICS)
        scores = {name: estimate.value for name, estimate in estimates.items()} | self._signatures(references)
        return {f"{prefix}_{name}".removeprefix("_"): value for name, value in scores.items()}

    def _signatures(self, references: Texts) -> dict[str, Any]:
        scorers = bleu_and_chrf(self.target_language, references) if self.text_measures is TranslationMeasures else {}
        for scorer in scorers.values():
            scorer.num_refs = 1  # Which it otherwise learns by scoring.
        return {f"{name}_signature": str(scorer.get_signature()) for name, scorer in scorers.items()}

    def compute_metrics(self, processor: Any, validation: Split | None) -> Callable[[Any], dict[str, Any]] | None:
        """For a trainer that generates in each evaluation."""
        from hf_calib.modeling.generation import decoded

        if validation is None:
            return None
        return lambda output: self.scores(decoded(processor, output.predictions), validation.texts["reference"])

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        texts = {
            name: decoded_columns(scorer, rows, source="input_ids", reference="labels")
            for name, rows in datasets.items()
        }
        sources = [source for each in texts.values() for source in each.get("source", ())]
        for task, prefix in _config_prefixes(scorer).items() if sources else ():
            if all(source.startswith(prefix) for source in sources):
                self.prefix, self.target_language = prefix, self.target_language or task.partition("_to_")[2]
                for each in texts.values():
                    each["source"] = [source.removeprefix(prefix) for source in each["source"]]
        return {name: Split(rows, texts[name]) for name, rows in datasets.items()}

    def measure_before_training(self, scorer: Scorer, split: Split) -> dict[str, Any]:
        from hf_calib.modeling.generation import decoded

        if not self.generates_before_training:
            return super().measure_before_training(scorer, split)
        scored = scorer.score_rows(split.rows, "before", generate=True)
        return scored.metrics | self.scores(
            decoded(scorer.processing_class, scored.generated), split.texts["reference"], "before"
        )

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        if "reference" not in split.texts:
            return super().measure(scorer, split, prefix)
        scored = scorer.score_rows(split.rows, prefix, generate=True, logits_processor=self.processors(scorer))
        assert scored.generated is not None
        (metrics, predictions), repair = (
            self.from_scores(scorer, split, scored),
            scorer.record.calibration.remaining_repair,
        )
        outputs, confidence = self.texts_and_confidence(scorer, split.rows, scored.generated, repair)
        predictions = self._with_outputs(predictions, outputs, confidence, repair)
        return Measurement(metrics | self.scores(outputs, split.texts["reference"], prefix), predictions)

    def _with_outputs(
        self, predictions: Predictions, outputs: Texts, confidence: np.ndarray, repair: Repair
    ) -> Predictions:
        about = {
            "target_language": self.target_language,
            "text_kind": self.text_kind,
            "confidence_under": repair.as_json(),
        }
        return replace(
            predictions,
            texts=predictions.texts | {"prediction": outputs},
            about=predictions.about | about,
            sentences=Sentences(confidence, self.quality(outputs, predictions.texts["reference"])),
        )

    def new_tokens(self, scorer: Scorer, rows: Any, generated: np.ndarray) -> list[np.ndarray]:
        from hf_calib.modeling.generation import generated_length

        return [tokens[1 : 1 + generated_length(tokens[1:], scorer.model)] for tokens in generated]

    def with_own_output(self, row: Mapping[str, Any], start: int, tokens: np.ndarray) -> dict[str, Any]:
        from hf_calib.data.text import after_forced_tokens

        given = {name: row[name] for name in ("input_ids", "attention_mask", "input_features") if name in row}
        usual = {"attention_mask": [1] * len(row["input_ids"])} if "input_ids" in row else {}
        return usual | given | after_forced_tokens(tokens.tolist(), start, min(self.forced_tokens, len(tokens) - 1))

    def output_files(self, name: str, split: Split, predictions: Predictions) -> dict[str, str]:
        """A line for each row or, for aligned files, each on the line of its source."""
        if "prediction" not in predictions.texts:
            return {}
        outputs = predictions.texts["prediction"]
        places = range(len(outputs)) if split.lines is None else split.lines
        lines = [""] * (places[-1] + 1)
        for place, output in zip(places, outputs, strict=True):
            lines[place] = " ".join(output.splitlines())
        return {f"{name}_{self.outputs_name}.txt": "\n".join(lines) + "\n"}

    def risks(
        self, repaired: Predictions, threshold: float | None, min_quality: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if repaired.sentences is None or min_quality is None:
            return np.zeros(0), np.zeros(0, bool)
        return repaired.sentences.confidence, repaired.sentences.quality < min_quality

    def measures(self, predictions: Predictions) -> type[Measures]:
        return self.text_measures

    def add_details(self, analysis: Analysis) -> None:
        if analysis.predictions.sentences is None:
            analysis.abstention = None

    def findings(self, analysis: Analysis) -> list[Finding]:
        return [Finding("Does confidence find the bad sentences?", sentence_ranking(analysis.raw.metrics.get("prr")))]

    def sections(self, analysis: Analysis) -> list[Section]:
        sentences = analysis.predictions.sentences
        return [*([] if sentences is None else [sentence_section(sentences)]), *super().sections(analysis)]

    def card_notes(self, calibration: Calibration) -> list[str]:
        promise = calibration.abstention
        wrong = (
            []
            if promise is None
            else [f"An answer counts as wrong below a {self.quality_name} of {promise.min_quality:g}."]
        )
        return wrong + super().card_notes(calibration)

    def sample_batch(self, model: "SavedModel", texts: list[str]) -> dict[str, Any]:
        from hf_calib.data.models import with_decoder_inputs

        batch = super().sample_batch(model, texts)
        return batch | {
            "decoder_input_ids": with_decoder_inputs(model.model, {"labels": batch["input_ids"]})["decoder_input_ids"]
        }

    def exported(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        """A temperature keeps what greedy decoding gives, and changes what a beam finds."""
        config, view = model.model.generation_config, super().exported(model, predictions, repair)
        searches = ((config.num_beams or 1) > 1 or bool(config.do_sample)) and repair.method != "none"
        if view is None or not (searches or model.record.task.get("desmooth")):
            return view
        note = (
            "BLEU and its like are left off the card, since these weights may write a little differently. To measure "
            "them, give the weights to the recipe with --do_train false."
        )
        texts = {name: values for name, values in view.texts.items() if name != "prediction"}
        return replace(view, texts=texts, sentences=None, notes=(note,))

    def for_guarantees(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        self.prepare(model, predictions)
        inputs = [self.tokenised(model, source) for source in predictions.texts["source"]]
        starts = tqdm(
            range(0, len(inputs), _ROWS_AT_ONCE), "Running these weights on the validation data", disable=None
        )
        answers = [each for at in starts for each in self.outputs(model, inputs[at : at + _ROWS_AT_ONCE], Repair())]
        confidence = np.array([answer["confidence"] for answer in answers])
        return self._with_outputs(predictions, [answer["prediction"] for answer in answers], confidence, Repair())

    def open_inputs(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        if suffix_of(path) not in XLIFF_SUFFIXES:
            return super().open_inputs(path, columns, form)
        from hf_calib.tasks.translation.languages import iso_code

        segments = Xliff(path).segments
        wanted = {iso_code(each.languages[1]) for each in segments if each.languages[1]}
        if self.target_language and wanted - {self.target_language}:
            raise InputError(
                f"{path} asks for {', '.join(sorted(wanted))}, and this model writes {self.target_language}."
            )
        rows = [Row(number, [each.id, each.source, each.target]) for number, each in enumerate(segments, 1)]
        schema = pa.schema([(name, pa.string()) for name in ("id", "source", "target")])
        return Inputs(TableFile(path, schema, lambda: iter(rows), "unit"), len(rows), "source", path.parent)

    def prepare(self, scorer: Scorer, validation: Predictions | None) -> None:
        """Where the record has no prefix, the model's config may."""
        language = validation.about.get("target_language") if validation else None
        known = _config_prefixes(scorer) if self.prefix is None else {}
        prefixes = {prefix for task, prefix in known.items() if task.endswith(f"_to_{language}" if language else "")}
        if len(prefixes) > 1:
            raise InputError(
                "The run does not say what to put before each text. Give --source_prefix: one of "
                f"{', '.join(map(repr, sorted(prefixes)))}, or '' for none."
            )
        self.prefix = prefixes.pop() if prefixes else self.prefix


def _config_prefixes(scorer: Scorer) -> dict[str, str]:
    tasks = getattr(scorer.model.config, "task_specific_params", None) or {}
    return {name: task["prefix"] for name, task in tasks.items() if task.get("prefix")}


@dataclass
class Summary(Translation):
    """Scored by ROUGE, which needs the `summarize` extra.

    Example:
        task = Summary(prefix="summarize: ", max_length=512)
    """

    name = text_kind = "summary"
    outputs_name, quality_name, text_measures = "summaries", "ROUGE-L", SummaryMeasures

    def quality(self, outputs: Texts, references: Texts) -> np.ndarray:
        return rouges(outputs, references)[:, 2]
