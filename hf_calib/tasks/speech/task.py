"""Write down what is said in a recording."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_calib.calibration.repairs.base import Repair
from hf_calib.io.columns import names_for
from hf_calib.io.formats import FileFormat
from hf_calib.io.media import media_inputs, name_in
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TranscriptMeasures
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Input, Split, decoded_columns
from hf_calib.tasks import output_rules
from hf_calib.tasks.generation import Generation, LazyRows
from hf_calib.tasks.translation.task import Translation

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

AUDIO_NAMES = ("audio", "file_name", "path", "file")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")


@dataclass
class Transcript(Translation):
    """Scored by its word error rate, which needs the `transcribe` extra.

    Example:
        task = Transcript(target_language="de", forced_tokens=3)
    """

    name = text_kind = "transcript"
    outputs_name, usual_score, text_measures = "transcripts", "word_accuracy", TranscriptMeasures
    recipe = "transcribe"
    rules = (output_rules.loops,)  # type: ignore[assignment]
    role = "audio"
    truth_flags = ("text_column",)
    hub_task = "automatic-speech-recognition"
    usage = """import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

processor = AutoProcessor.from_pretrained($location)
model = AutoModelForSpeechSeq2Seq.from_pretrained($location)
sound = np.zeros(16_000)  # Or a recording's samples, at 16 kHz.
inputs = processor(sound, sampling_rate=16_000, return_tensors="pt")
print(processor.batch_decode(model.generate(**inputs, max_new_tokens=40), skip_special_tokens=True))"""

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Transcript and model.is_seq2seq and model.input_name == "input_features"

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        self.forced_tokens = len(getattr(getattr(scorer.processing_class, "tokenizer", None), "prefix_tokens", [0])) - 1
        splits = {}
        for name, rows in datasets.items():
            texts = decoded_columns(scorer, rows, reference="labels")
            names = {"source": [f"row {row + 1}" for row in range(len(texts["reference"]))]} if texts else {}
            splits[name] = Split(rows, names | texts)
        return splits

    def sample_batch(self, model: "SavedModel", texts: list[str]) -> dict[str, Any]:
        rate = model.processing_class.feature_extractor.sampling_rate
        tone = 0.1 * np.sin(2 * np.pi * 440 * (np.arange(rate) / rate) ** 2)
        words = model.processing_class.tokenizer(" A dog runs through the park.").input_ids
        return model.batch([_row(model, tone) | {"decoder_input_ids": words}])

    def inputs_of(self, scorer: Scorer, split: Split) -> Sequence[Input]:
        return LazyRows(len(split.rows), lambda row: Input({"input_features": split.rows[row]["input_features"]}))

    def for_guarantees(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        return Generation.for_guarantees(self, model, predictions, repair)  # The recordings are not kept.

    def recipe_flags(self) -> dict[str, Any]:
        return {"language": self.target_language or None} | self.decoding_flags()

    def usual_columns(self) -> list[str]:
        return self.input_columns or list(AUDIO_NAMES)

    def open_inputs(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        if (inputs := media_inputs(path, self.role, AUDIO_SUFFIXES)) is None:
            return super().open_inputs(path, columns, form)

        def transcripts(column: str | None) -> list[str | None]:
            from hf_calib.tasks.speech.data import TRANSCRIPT_NAMES, read_recordings

            if not path.is_dir() or not (any(path.glob("metadata.*")) or any(path.rglob("*.txt"))):
                return [None] * inputs.size
            layout = {
                "audio": self.usual_columns(),
                "text": names_for(column or self.trained_truth_column, TRANSCRIPT_NAMES),
            }
            rows = read_recordings(path, layout, form)
            known = {Path(row["audio"]["path"]): row["target"] for row in rows}
            return [known.get(path / inputs.cell_of(cells)) for cells, _ in inputs.rows()]

        return replace(inputs, truths=transcripts)

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        from hf_calib.tasks.speech.data import open_sound, stored_sound

        sound = open_sound(stored_sound(cell, folder), name_in(cell), scorer.processing_class.feature_extractor)
        return Input(_row(scorer, sound))

    def collator(self, scorer: Scorer) -> Callable[[list[Any]], Any]:
        from hf_calib.data.collator import PaddingCollator

        return PaddingCollator(scorer.processing_class.tokenizer.pad_token_id)


def _row(scorer: Scorer, sound: np.ndarray) -> dict[str, Any]:
    from hf_calib.tasks.speech.data import sound_features

    return {"input_features": sound_features(scorer.processing_class.feature_extractor, [sound])[0]}
