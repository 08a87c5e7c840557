"""Encoder-decoder models whose output is scored against a reference: translations, summaries and transcripts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from hf_calib.errors import InputError
from hf_calib.io.columns import AUDIO_NAMES, names_for
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.inputs import AUDIO_SUFFIXES, Inputs, media_inputs, name_in
from hf_calib.outputs.text import Summaries, Transcripts, Translations
from hf_calib.tasks import rules
from hf_calib.tasks.generation import GENERATING_USAGE, Generation, real_tokens
from hf_calib.tasks.options import (
    SUMMARY_LENGTH,
    SUMMARY_SOURCE_LENGTH,
    RecipeOptions,
    SummaryOptions,
    TranscriptOptions,
)
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.task import LoadedModel, decoded_columns, text_flags, trained_reference_column
from hf_calib.types import Cell, Cells, Collator, Example, Examples, Json

if TYPE_CHECKING:
    from transformers import EvalPrediction, Seq2SeqTrainingArguments

_SUMMARISED_NAMES = ("text", "document", "article", "dialogue", "source")
SUMMARY_NAMES = ("summary", "highlights", "abstract")


@dataclass(frozen=True)
class Seq2Seq(Generation):
    """It writes for each row of a split, and the result is scored against the references as they were written."""

    outputs: ClassVar[type[Translations]] = Translations
    usage = GENERATING_USAGE.format("Seq2SeqLM")

    target_language: str = ""
    source_language: str = ""
    generates_before_training: bool = True  # Not with a new model, whose texts are noise and never end.

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        texts = decoded_columns(loaded, rows, source="input_ids", reference="labels")
        if texts and self.prefix:
            texts["source"] = [source.removeprefix(self.prefix) for source in texts["source"]]
        return Split(rows, texts)

    def adapted_to(self, runner: Runner, splits: Mapping[str, Split]) -> Self:
        """Where no prefix is known, one from the model's config: that of the splits' sources, or of the language."""
        task = super().adapted_to(runner, splits)
        if self.prefix is not None:
            return task
        entries = getattr(runner.model.config, "task_specific_params", None) or {}
        known = {name: entry["prefix"] for name, entry in entries.items() if entry.get("prefix")}
        if splits:
            sources = [source for split in splits.values() for source in split.texts.get("source", ())]
            for name, prefix in known.items():
                if sources and all(source.startswith(prefix) for source in sources):
                    return replace(
                        task, prefix=prefix, target_language=self.target_language or name.partition("_to_")[2]
                    )
            return task
        ending = f"_to_{self.target_language}" if self.target_language else ""
        prefixes = sorted({prefix for name, prefix in known.items() if name.endswith(ending)})
        if len(prefixes) > 1:
            raise InputError(
                "The run does not say what to put before each text. Give --source_prefix: one of "
                f"{', '.join(map(repr, prefixes))}, or '' for none."
            )
        return replace(task, prefix=prefixes[0]) if prefixes else task

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        limit, inputs = self._length_limit(loaded), []
        for row, source in zip(split.rows, split.texts["source"], strict=True):
            tokens = real_tokens(row)
            if len(tokens) >= limit and self.max_length is not None:  # It may have been cut.
                inputs.append(self._tokenized(loaded, source))
            else:
                inputs.append(self._input(loaded, {"input_ids": tokens}, source, was_cut=False))
        return Preprocessed.of(inputs)

    def settings(self) -> Json:
        return super().settings() | {"text_kind": self.name, "forced_tokens": self.forced_tokens}

    def flags(self) -> Json:
        """A promise is for one way of writing."""
        return {"num_beams": self.num_beams, "generation_max_length": self.generation_max_length}

    def _input(self, loaded: Loaded, row: Example, value: Cell, was_cut: bool) -> Input:
        """The tokens alone, as in training."""
        return super()._input(loaded, {"input_ids": row["input_ids"]}, value, was_cut)

    def _encoded(
        self,
        loaded: Loaded,
        rows: Mapping[str, Examples],
        data: Data,
        options: RecipeOptions,
        args: Seq2SeqTrainingArguments,
    ) -> Encoded:
        """With metrics of the generated texts, for a trainer that generates in each evaluation."""
        from hf_calib.modeling.generation import decoded
        from hf_calib.tasks.pairs import pair_splits

        splits = pair_splits(rows, data.tables, options)

        def compute_metrics(output: EvalPrediction) -> Json:
            texts, references = decoded(loaded.processor, output.predictions), splits["validation"].texts["reference"]
            return self.outputs.corpus_scores(texts, references, self.target_language)

        generates = args.predict_with_generate and "validation" in splits
        return Encoded(rows.get("train"), splits, compute_metrics=compute_metrics if generates else None)


@dataclass(frozen=True)
class Summary(Seq2Seq):
    """A model that summarises. It needs the `summarize` extra.

    Example:
        data = recipe.arrange(Summary.load_dataset(options))
    """

    name = "summary"
    outputs = Summaries
    options = SummaryOptions
    reference_flags = ("summary_column",)
    reference_column = "summary"
    hub_task = "summarization"
    output_rules = (rules.loops, rules.is_whole_copy)

    @classmethod
    def load_dataset(cls, options: SummaryOptions) -> Data:
        from hf_calib.tasks.pairs import MESSAGES_NAME, read_summaries

        cls.outputs.check_request(options)
        first, *more = options.text_column or [""]
        text_columns = names_for(first, _SUMMARISED_NAMES)
        tables = read_summaries(
            options, text_columns, names_for(options.summary_column, [*SUMMARY_NAMES, "target"]), more
        )
        settings = {"input_columns": text_columns, "joined_columns": more or None}
        return Data(tables, "source", settings=settings, sample_name=None if options.has_data else MESSAGES_NAME)

    @classmethod
    def load_model(cls, options: SummaryOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.modeling.loading import length_limit, load_pretrained
        from hf_calib.tasks.models import trainable
        from hf_calib.tasks.pairs import forced_tokens

        model, tokenizer = load_pretrained(options.model_name, "seq2seq", options.dtype, args.do_train)
        usual_prefix = "summarize: " if model.config.model_type == "t5" else ""
        limit = partial(length_limit, model, tokenizer)
        task = cls(
            prefix=usual_prefix if options.source_prefix is None else options.source_prefix,
            max_length=limit("--max_source_length", options.max_source_length, SUMMARY_SOURCE_LENGTH),
            desmooth=options.desmooth,
            forced_tokens=forced_tokens(model, tokenizer, options),
            **data.settings,
        )
        longest = limit("--max_target_length", options.max_target_length, SUMMARY_LENGTH)
        model.generation_config.update(max_length=longest, num_beams=args.generation_num_beams)
        if args.do_train:  # A least length from other data would keep it from writing summaries as short as these.
            model.generation_config.update(min_length=0)
        return LoadedModel(task, trainable(model, "seq2seq", options), tokenizer)

    def encode(self, loaded: Loaded, data: Data, options: SummaryOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        from hf_calib.tasks.pairs import tokenise_pairs_for
        from hf_calib.tasks.splits import tokenised

        rows = tokenised(data.tables, lambda table, name: tokenise_pairs_for(self, table, name, loaded, options))
        return self._encoded(loaded, rows, data, options, args)

    def flags(self) -> Json:
        own = {"source_prefix": self.prefix, "max_source_length": self.max_length}
        return own | {"text_column": text_flags(self)["text_column"]} | super().flags()

    def card_facts(self) -> Json:
        example = f"{self.prefix}The meeting has moved to Friday, since the room is taken on Monday."
        return {"tasks": "summarization", "tags": ["summarization"], "example_input": example}


@dataclass(frozen=True)
class Transcript(Seq2Seq):
    """Whisper, which writes down what is said in a recording. It needs the `transcribe` extra.

    Example:
        data = recipe.arrange(Transcript.load_dataset(options))
    """

    name = "transcript"
    outputs = Transcripts
    options = TranscriptOptions
    role = "audio"
    reference_flags = ("text_column",)
    reference_column = "text"
    hub_task = "automatic-speech-recognition"
    usage = """import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

processor = AutoProcessor.from_pretrained($location)
model = AutoModelForSpeechSeq2Seq.from_pretrained($location)
sound = np.zeros(16_000)  # Or a recording's samples, at 16 kHz.
inputs = processor(sound, sampling_rate=16_000, return_tensors="pt")
print(processor.batch_decode(model.generate(**inputs, max_new_tokens=40), skip_special_tokens=True))"""

    @classmethod
    def load_dataset(cls, options: TranscriptOptions) -> Data:
        from hf_calib.tasks.recordings import SPEECH_SAMPLE_NAME, read_speech

        cls.outputs.check_request(options)
        tables = read_speech(options, options.audio_column, options.text_column)
        return Data(tables, "audio", "a recording", sample_name=None if options.has_data else SPEECH_SAMPLE_NAME)

    @classmethod
    def load_model(cls, options: TranscriptOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.tasks.languages import iso_code
        from hf_calib.tasks.models import trainable
        from hf_calib.tasks.recordings import load_whisper

        recordings = next(iter(data.tables.values()))
        model, processor, language = load_whisper(options.model_name, options.language, options.dtype, recordings)
        model.generation_config.update(num_beams=args.generation_num_beams)
        columns = [options.audio_column] if options.audio_column else None
        task = cls(input_columns=columns, target_language=iso_code(language))
        return LoadedModel(task, trainable(model, "speech", options), processor)

    def encode(self, loaded: Loaded, data: Data, options: TranscriptOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        from hf_calib.tasks.recordings import SpokenRows

        most_tokens = loaded.model.config.max_target_positions
        rows = {split: SpokenRows(table, loaded.processor, most_tokens) for split, table in data.tables.items()}
        return replace(self._encoded(loaded, rows, data, options, args), collator=self.collator(loaded))

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        if not (texts := decoded_columns(loaded, rows, reference="labels")):
            return Split(rows)
        return Split(rows, {"source": [f"row {row + 1}" for row in range(len(texts["reference"]))]} | texts)

    def adapted_to(self, runner: Runner, splits: Mapping[str, Split]) -> Self:
        """After the token that starts the decoder come those of the language, the task and "no timestamps"."""
        task = super().adapted_to(runner, splits)
        tokenizer = getattr(runner.processor, "tokenizer", None)
        return replace(task, forced_tokens=len(getattr(tokenizer, "prefix_tokens", [0])) - 1) if splits else task

    def open_inputs(self, rows: Path | Examples, columns: Sequence[str] = (), form: FileFormat = UTF_8) -> Inputs:
        from hf_calib.tasks.recordings import with_transcripts

        if isinstance(rows, Path) and (inputs := media_inputs(rows, self.role, AUDIO_SUFFIXES)):
            return with_transcripts(inputs, rows, self._input_names(), trained_reference_column(self), form)
        return super().open_inputs(rows, columns, form)

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        from hf_calib.tasks.recordings import open_sound, recording_fingerprint, sound_features, stored_sound

        extractor, stored = loaded.processor.feature_extractor, stored_sound(cell, folder)
        features = sound_features(extractor, [open_sound(stored, name_in(cell), extractor)])
        return Input({"input_features": features[0]}, fingerprint=recording_fingerprint(stored))

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        return Preprocessed(_Sounds(split.rows), [Input(None)] * len(split.rows))

    def collator(self, loaded: Loaded) -> Collator:
        from hf_calib.data.collator import PaddingCollator

        return PaddingCollator(loaded.processor.tokenizer.pad_token_id)

    def flags(self) -> Json:
        return {"language": self.target_language or None} | super().flags()

    def card_facts(self) -> Json:
        from hf_calib.tasks.languages import valid_codes

        return {"tags": ["automatic-speech-recognition"], "language": valid_codes(self.target_language)}

    def _input_names(self) -> list[str]:
        return self.input_columns or list(AUDIO_NAMES)

    def _reference_names(self) -> list[str]:
        return [*super()._reference_names(), "text", "transcript", "transcription", "sentence"]


@dataclass(frozen=True)
class _Sounds:
    """Rows without their transcripts. A recording's features take a megabyte, so each is made when it is needed."""

    rows: Examples

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Example:
        return {"input_features": self.rows[number]["input_features"]}
