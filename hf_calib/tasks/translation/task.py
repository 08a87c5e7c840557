"""Encoder-decoder models whose output is scored against a reference: translations and summaries."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import regex

from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff
from hf_calib.io.delimited import Row
from hf_calib.io.formats import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.tables import TableFile
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.graders import SCORES
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.metrics.texts import (
    TEXT_METRICS,
    SummaryMeasures,
    Texts,
    TranslationMeasures,
    bleu_and_chrf,
)
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.page import Section, sentence_section
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.reasons import UNFAMILIAR, with_unfamiliar
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Input, Measurement, Split, Task, decoded_columns
from hf_calib.tasks import output_rules
from hf_calib.tasks.classes.task import text_flags
from hf_calib.tasks.generation import Generation, Written
from hf_calib.tasks.tokens import GENERATING_USAGE

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

_SENTENCE_END = regex.compile(
    r"\s*\n\s*|(?<=[。！？])"
    r"|(?<=(?:\p{L}{2}|\d|[)\]])[.!?…]+[\"'”’)»]?)"
    r"(?<!\b(?:Mr|Mrs|Ms|Dr|Prof|St|Nr|No|vs)\.)\s+(?=[^\p{Ll}])"
)


def _as_one(parts: list[Written]) -> Written:
    if len(parts) == 1:
        return parts[0]
    return Written(
        " ".join(each.text for each in parts),
        [token for each in parts for token in each.tokens],
        np.concatenate([each.log_probs for each in parts]),
        next((each.fault for each in parts if each.fault), ""),
    )


@dataclass
class Translation(Generation):
    """It generates for each split, and scores the result against the references as they were written.

    Attributes:
        generates_before_training: Off for a new model, whose translations are noise and never end.

    Example:
        task = Translation(target_language="de", prefix="translate English to German: ", max_length=256)
    """

    name = "translation"
    hub_task = "translation"
    usage = GENERATING_USAGE.format("Seq2SeqLM")
    text_kind: ClassVar[str] = "translation"
    outputs_name: ClassVar[str] = "translations"
    recipe = "translate"
    truth_flags = ("target_column",)
    rules = (
        output_rules.loops,
        output_rules.is_untranslated,
        output_rules.loses_markup,
        output_rules.loses_number,
        output_rules.loses_letters,
    )
    splits_long_texts: ClassVar[bool] = True
    text_measures: ClassVar[type[Measures]] = TranslationMeasures

    target_language: str = ""
    source_language: str = ""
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
        SCORES[self.usual_score][0](["a"], ["a"])  # So that a missing package shows now.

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
        metrics = super().measure_before_training(scorer, split)
        if not self.generates_before_training:
            return metrics
        written = replace(self, desmooth=False).outputs(scorer, self.inputs_of(scorer, split), Repair())
        return metrics | self.scores([each.text for each in written], split.texts["reference"], "before")

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        metrics, predictions = super().measure(scorer, split, prefix)
        if predictions.sentences is None:
            return Measurement(metrics, predictions)
        about = predictions.about | {"target_language": self.target_language, "text_kind": self.text_kind}
        scores = self.scores(predictions.texts["prediction"], split.texts["reference"], prefix)
        return Measurement(metrics | scores, replace(predictions, about=about))

    def inputs_of(self, scorer: Scorer, split: Split) -> Sequence[Input]:
        limit, inputs = self.length_limit(scorer), []
        for row, source in zip(split.rows, split.texts["source"], strict=True):
            tokens = np.asarray(row["input_ids"])[
                np.asarray(row.get("attention_mask", [1] * len(row["input_ids"]))) != 0
            ].tolist()
            may_be_cut = len(tokens) >= limit and self.max_length is not None
            inputs.append(self.tokenised(scorer, source) if may_be_cut else Input({"input_ids": tokens}, source))
        return inputs

    def tokenised(self, scorer: Scorer, text: str, second: str | None = None) -> Input:
        """A text that is too long has `sentences`, each of which is translated by itself."""
        whole = super().tokenised(scorer, text)
        if not (whole.was_cut and self.splits_long_texts):
            return whole
        sentences = [Task.tokenised(self, scorer, each) for each in _SENTENCE_END.split(text) if each.strip()]
        row = {"input_ids": [token for each in sentences for token in each.row["input_ids"]], "sentences": sentences}
        return Input(row, text, any(each.was_cut for each in sentences))

    def outputs(self, scorer: Scorer, inputs: Sequence[Input], repair: Repair) -> Sequence[Any]:
        if self.role != "text":
            return super().outputs(scorer, inputs, repair)
        groups = [given.row.get("sentences", [given]) for given in inputs]
        written = iter(super().outputs(scorer, [each for group in groups for each in group], repair))
        return [_as_one(list(islice(written, len(group)))) for group in groups]

    def input_fault(self, scorer: Scorer, given: Input) -> str:
        fault = super().input_fault(scorer, given)
        tokenizer = scorer.processing_class
        if (
            fault
            or not self.splits_long_texts
            or self.role != "text"
            or tokenizer.unk_token_id not in given.row["input_ids"]
        ):
            return fault
        names = regex.findall(r"\p{Lu}[\p{L}\p{M}]+", given.value)
        lost = (name for name in names if tokenizer.unk_token_id in tokenizer(name, add_special_tokens=False).input_ids)
        return next((f"the tokenizer lacks letters of {name[:40]!r}" for name in lost), "")

    def truth_columns(self) -> list[str]:
        from hf_calib.tasks.translation.languages import spellings

        own = spellings(self.target_language) if self.text_kind == "translation" and self.target_language else []
        return [
            *own,
            *super().truth_columns(),
            *["text", "transcript", "transcription", "sentence"] * (self.role == "audio"),
        ]

    def recipe_flags(self) -> dict[str, Any]:
        languages = {"source_lang": self.source_language or None, "target_lang": self.target_language or None}
        return languages | {"source_prefix": self.prefix, "max_source_length": self.max_length} | self.decoding_flags()

    def decoding_flags(self) -> dict[str, Any]:
        """A promise is for one way of writing."""
        return {"num_beams": self.num_beams, "generation_max_length": self.generation_max_length}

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

    def measures(self, predictions: Predictions) -> type[Measures]:
        return self.text_measures

    def sections(self, analysis: Analysis) -> list[Section]:
        sentences = analysis.predictions.sentences
        return [*super().sections(analysis), *([] if sentences is None else [sentence_section(sentences)])]

    def sample_batch(self, model: "SavedModel", texts: list[str]) -> dict[str, Any]:
        from hf_calib.data.models import with_decoder_inputs

        batch = super().sample_batch(model, texts)
        return batch | {
            "decoder_input_ids": with_decoder_inputs(model.model, {"labels": batch["input_ids"]})["decoder_input_ids"]
        }

    def for_guarantees(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        if (
            same := super().for_guarantees(model, predictions, repair)
        ) is not None or "source" not in predictions.texts:
            return same
        self.prepare(model, predictions)
        logger.info("Running these weights on the validation data, to set the promise again.")
        inputs = [self.tokenised(model, source) for source in predictions.texts["source"]]
        again, earlier = self.with_outputs(model, predictions, inputs, Repair()), predictions.texts.get(REASON, ())
        return with_unfamiliar(again, np.array([reason == UNFAMILIAR for reason in earlier]))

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
    outputs_name, usual_score, text_measures = "summaries", "rouge_l", SummaryMeasures
    recipe, hub_task = "summarize", "summarization"
    rules = (output_rules.loops, output_rules.is_whole_copy)  # type: ignore[assignment]
    splits_long_texts = False
    truth_flags = ("summary_column",)

    def recipe_flags(self) -> dict[str, Any]:
        return {
            "source_prefix": self.prefix,
            "max_source_length": self.max_length,
            "text_column": text_flags(self)["text_column"],
        } | self.decoding_flags()
