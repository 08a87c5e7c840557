"""Read recordings with their transcripts, and load Whisper for their language."""

import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers import AutoProcessor, PreTrainedModel

from hf_calib.data.text import after_forced_tokens
from hf_calib.errors import InputError, needs_extra
from hf_calib.io import files
from hf_calib.io.columns import AUDIO_NAMES, Layout, names_for, require_columns
from hf_calib.io.flags import FileFormat
from hf_calib.io.inputs import AUDIO_SUFFIXES, Inputs, Stored, media_files, stored_cell
from hf_calib.io.opening import read_text, require_file, suffix_of, text_lines
from hf_calib.io.parquet import read_plain_parquet
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table
from hf_calib.metrics.duplicates import SOUND_RATE, Fingerprint, sound_fingerprint
from hf_calib.metrics.texts import UNSPACED
from hf_calib.modeling.loading import load_model, loading
from hf_calib.modeling.ranks import made_once
from hf_calib.modeling.trials import observing
from hf_calib.tasks.languages import iso_code
from hf_calib.tasks.options import RecipeOptions
from hf_calib.tasks.splits import SPLIT_NAMES, Splits, given_files, hub_splits, in_three, sample_file
from hf_calib.types import Cell, Cells, Processor

logger = logging.getLogger(__name__)

TRANSCRIPT_NAMES = ("text", "sentence", "transcription", "transcript")
SPEECH_SAMPLE_NAME = "the bundled sample of model-written sentences, read by a speech synthesiser"
_STORED = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

_HEARD, _AGREEING = 12, 0.75
_LONGEST_TO_FINGERPRINT = 300  # Seconds.


@contextmanager
def _sound_file(stored: Stored, name: str, longest: float) -> Iterator[Any]:
    with needs_extra("transcribe", "Reading sound"):
        import soundfile
    try:
        with soundfile.SoundFile(io.BytesIO(stored["bytes"]) if stored["bytes"] else str(stored["path"])) as sound:
            if not 0 < (seconds := sound.frames / sound.samplerate) <= longest:
                remedy = f"and the model hears at most {longest:g}. Cut it into pieces" if seconds else "Remove it"
                raise InputError(f"The recording {name} lasts {seconds:.1f} seconds{',' if seconds else '.'} {remedy}.")
            yield sound
    except soundfile.SoundFileError:
        raise InputError(
            f"The recording {name} is missing or broken. Replace it with one of {', '.join(AUDIO_SUFFIXES)}, or "
            "remove it."
        ) from None


def open_sound(stored: Stored, name: str, extractor: Processor) -> np.ndarray:
    """One channel, at the sampling rate of the model's feature extractor."""
    return _resampled(stored, name, extractor.chunk_length, extractor.sampling_rate)


def recording_fingerprint(stored: Stored) -> Fingerprint:
    return sound_fingerprint(_resampled(stored, "", _LONGEST_TO_FINGERPRINT, SOUND_RATE))


def _resampled(stored: Stored, name: str, longest: float, rate: int) -> np.ndarray:
    with needs_extra("transcribe", "Reading sound"):
        import soxr
    with _sound_file(stored, name, longest) as sound:
        return soxr.resample(sound.read(dtype="float32", always_2d=True).mean(1), sound.samplerate, rate)


def sound_features(extractor: Processor, sounds: Sequence[np.ndarray]) -> Tensor:
    return extractor(list(sounds), sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]


def read_recordings(path: Path, layout: Layout, form: FileFormat) -> datasets.Dataset:
    """A table that holds or names the recordings; or a folder with such a table, or with a text file beside each."""
    if path.is_dir() and (path / "clips").is_dir() and (path / "train.tsv").is_file():
        raise InputError(f"{path} has several splits. Give one of them, such as {path / 'test.tsv'}.")
    if path.is_dir() and not (tables := [table for table in sorted(path.glob("metadata.*")) if is_table(table)]):
        return _read_folder(path, form)
    if path.is_dir() and len(tables) > 1:
        raise InputError(f"{path} has both {tables[0].name} and {tables[1].name}. Give the one to read.")
    path = tables[0] if path.is_dir() else path
    require_file(path)
    if suffix_of(path) == ".parquet":
        return select_recordings(datasets.Dataset(read_plain_parquet(path)), layout, path.name, path.parent)
    if (path.parent / "wavs").is_dir() and not form.column_names and _is_ljspeech(path, form):
        return select_recordings(_read_ljspeech(path, form), {role: [role] for role in layout}, path.name, path.parent)
    rows = files.without_blank_rows(files.read_table(path, [layout], form, keeps_others=True), path)
    # Common Voice names its recordings without their folder.
    in_clips = len(rows) and (path.parent / "clips" / rows[0]["audio"]).is_file()
    return select_recordings(
        rows, {role: [role] for role in layout}, path.name, path.parent / ("clips" if in_clips else "")
    )


def _is_ljspeech(path: Path, form: FileFormat) -> bool:
    first = next((line for line in text_lines(path, form.encoding) if line.strip()), "")
    return (path.parent / "wavs" / f"{first.partition('|')[0].strip()}.wav").is_file()


def _read_ljspeech(path: Path, form: FileFormat) -> datasets.Dataset:
    """`name|text|text with the numbers spelled out`, with no header and no quoting. Whisper writes the first kind."""
    lines = [[*line.strip().split("|"), ""] for line in text_lines(path, form.encoding) if line.strip()]
    return datasets.Dataset.from_dict(
        {"audio": [f"wavs/{line[0]}.wav" for line in lines], "text": [line[1] for line in lines]}
    )


def _read_folder(folder: Path, form: FileFormat) -> datasets.Dataset:
    names = media_files(folder, AUDIO_SUFFIXES)
    if missing := [name for name in names if not (folder / name).with_suffix(".txt").is_file()]:
        raise InputError(
            f"{folder / missing[0]} has no transcript. Put it in {missing[0].with_suffix('.txt').name}, or give the "
            "folder a metadata.csv with the columns file_name and text."
        )
    texts = [read_text((folder / name).with_suffix(".txt"), form.encoding) for name in names]
    rows = datasets.Dataset.from_dict({"audio": [name.as_posix() for name in names], "text": texts})
    return select_recordings(rows, {"audio": ["audio"], "text": ["text"]}, folder.name, folder)


def select_recordings(rows: datasets.Dataset, layout: Layout, where: str, folder: Path) -> datasets.Dataset:
    """The columns `audio`, `target` and `source`, which names the recording; and the others."""
    # A dataset that holds its recordings often has their former paths too.
    holds_sound = "audio" in layout["audio"] and "audio" in rows.column_names
    chosen = require_columns(where, rows.column_names, [{**layout, **({"audio": ["audio"]} if holds_sound else {})}])
    sounds = rows.select_columns(chosen["audio"]).with_format("arrow")[:][chosen["audio"]]
    is_named = pa.types.is_string(sounds.type) or pa.types.is_large_string(sounds.type)
    chunks, names = [], []
    for start in range(0, len(rows), 256):
        cells = sounds[start : start + 256].to_pylist()
        stored = [stored_sound(cell, folder) for cell in cells]
        chunks.append(pa.array(stored, _STORED))
        names += [str(cell) if is_named else f"{where}, row {start + row}" for row, cell in enumerate(cells, 1)]
    columns = {"audio": pa.chunked_array(chunks, _STORED), "source": pa.array(names, pa.string())}
    columns["target"] = files.as_text(rows, chosen["text"], where)
    for name in (name for name in files.plain_columns(rows) if name not in chosen.values()):
        columns[OTHER_COLUMN + name.removeprefix(OTHER_COLUMN)] = files.as_text(rows, name, where)
    selected = datasets.Dataset(pa.table(columns))
    kept = [row for row, text in enumerate(selected["target"][:]) if text and text.strip()]
    if len(kept) < len(selected):
        logger.warning(f"{where}: skipped {len(selected) - len(kept):,} recordings with a blank transcript.")
    return selected if len(kept) == len(selected) else selected.select(kept)


def stored_sound(cell: Cell, folder: Path) -> Stored:
    """Samples with their rate become a WAV file, so that all recordings are read alike."""
    if not isinstance(cell, dict) or cell.get("array") is None or not cell.get("sampling_rate"):
        return stored_cell(cell, folder)
    with needs_extra("transcribe", "Reading sound"):
        import soundfile
    samples = np.array(cell["array"])
    if samples.dtype.kind != "f" or samples.ndim != 1:
        raise InputError("An array of samples must hold one channel, as fractions between -1 and 1.")
    soundfile.write(buffer := io.BytesIO(), samples, int(cell["sampling_rate"]), "FLOAT", format="WAV")
    return {"bytes": buffer.getvalue(), "path": None}


class SpokenRows(torch.utils.data.Dataset):
    """A recording is decoded when it is needed, since its features take a megabyte. All are checked at the start."""

    def __init__(self, rows: datasets.Dataset, processor: Processor, most_tokens: int) -> None:
        self._rows, self._extractor, tokenizer = rows, processor.feature_extractor, processor.tokenizer
        start, *forced = tokenizer.prefix_tokens
        self._targets = []
        for row in rows:
            with _sound_file(row["audio"], row["source"], self._extractor.chunk_length):
                # Whisper writes a space before its first word, in the scripts that have spaces.
                text = row["target"].strip()
                words = tokenizer(
                    text if UNSPACED.match(text) else f" {text}", add_special_tokens=False, verbose=False
                ).input_ids
            target = [*forced, *words, tokenizer.eos_token_id]
            if len(target) > most_tokens:
                raise InputError(
                    f"The transcript of {row['source']} has {len(target):,} tokens, and the model writes at most "
                    f"{most_tokens}. Check it, or cut the recording into pieces."
                )
            self._targets.append(after_forced_tokens(target, start, len(forced)))

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> Cells:
        row = self._rows[int(index)]
        sound = open_sound(row["audio"], row["source"], self._extractor)
        return {"input_features": sound_features(self._extractor, [sound])[0], **self._targets[index]}


def read_speech(options: RecipeOptions, audio_column: str | None = None, text_column: str | None = None) -> Splits:
    """Each split's `audio`, `target` and `source`, which names the recording. Without any data, the bundled sample."""
    return made_once(lambda: _read_splits(options, audio_column, text_column))


def _read_splits(options: RecipeOptions, audio_column: str | None, text_column: str | None) -> Splits:
    layout = {
        "audio": names_for(audio_column, AUDIO_NAMES),
        "text": names_for(text_column, TRANSCRIPT_NAMES),
    }
    if not options.has_data:
        return in_three(read_recordings(sample_file("speech.parquet", SPEECH_SAMPLE_NAME), layout, options))
    # A Common Voice folder holds all its splits.
    folder = Path(options.dataset_name or options.train_file or "").expanduser()
    if (options.dataset_name or options.train_file) and (folder / "clips").is_dir():
        own = {name: folder / f"{stem}.tsv" for name, stem in zip(SPLIT_NAMES, ("train", "dev", "test"), strict=True)}
        paths = {name: path for name, path in own.items() if path.is_file()}
        if "train" in paths:
            paths |= {name: path for name, path in given_files(options).items() if name != "train"}
            return {name: read_recordings(path, layout, options) for name, path in paths.items()}
    if options.dataset_name:
        tables = hub_splits(options)
        return {name: select_recordings(rows, layout, name, Path()) for name, rows in tables.items()}
    return {name: read_recordings(path, layout, options) for name, path in given_files(options).items()}


def load_whisper(
    name: str, language: str | None, dtype: str, recordings: datasets.Dataset = None
) -> tuple[PreTrainedModel, Processor, str]:
    """The model, its processor, and the language that both are set to: by default the one heard in `recordings`."""
    with loading(name):
        model, processor = (
            load_model("speech", name, dtype=dtype),
            AutoProcessor.from_pretrained(name),
        )
    if not hasattr(processor.tokenizer, "set_prefix_tokens"):
        raise InputError(f"{name} is a {model.config.model_type} model, and this recipe is for Whisper.")
    config = model.generation_config
    language = language or getattr(config, "language", None) or _heard_language(model, processor, recordings)
    code = iso_code(language)
    known = [token.strip("<|>") for token in getattr(config, "lang_to_id", None) or ()]
    # Whisper has older codes for some languages.
    own = next((each for each in (language.casefold(), *known) if each in known and iso_code(each) == code), None)
    if own is None and (known or code != "en"):
        raise InputError(f"{name} does not know the language {language!r}. Use one of: {', '.join(known or ['en'])}.")
    if own is not None:
        processor.tokenizer.set_prefix_tokens(own, "transcribe", predict_timestamps=False)
        processor.tokenizer.init_kwargs |= {"language": own, "task": "transcribe"}
        config.language, config.task = own, "transcribe"
    config.forced_decoder_ids = None
    return model, processor, language


def _heard_language(model: PreTrainedModel, processor: Processor, recordings: datasets.Dataset) -> str:
    """The one that the model finds likeliest for most of a few recordings, if most agree."""
    if not getattr(model.generation_config, "lang_to_id", None):
        return "en"
    extractor, heard = processor.feature_extractor, Counter[str]()
    for row in recordings.select(np.random.default_rng(0).permutation(len(recordings))[:_HEARD]):
        features = sound_features(extractor, [open_sound(row["audio"], row["source"], extractor)])
        with observing(model):
            token = model.detect_language(features.to(model.device, model.dtype))
        heard[processor.tokenizer.decode(token).strip("<|>")] += 1
    language, count = heard.most_common(1)[0]
    if count < _AGREEING * heard.total():
        raise InputError(f"The model cannot tell the language: it hears {', '.join(heard)}. Name it with --language.")
    logger.info(f"The model hears {language!r} in {count} of {heard.total()} recordings. For another, give --language.")
    return language


def with_transcripts(
    inputs: Inputs, path: Path, audio_names: Sequence[str], trained_column: str | None, form: FileFormat
) -> Inputs:
    """Recordings to predict, with any transcripts that their folder holds."""

    def transcripts(column: str | None) -> list[str | None]:
        if not path.is_dir() or not (any(path.glob("metadata.*")) or any(path.rglob("*.txt"))):
            return [None] * inputs.size
        layout = {
            "audio": audio_names,
            "text": names_for(column or trained_column, TRANSCRIPT_NAMES),
        }
        rows = read_recordings(path, layout, form)
        known = {Path(row["audio"]["path"]): row["target"] for row in rows}
        return [known.get(path / inputs.cell_of(cells)) for cells, _ in inputs.rows()]

    return replace(inputs, truths=transcripts)
