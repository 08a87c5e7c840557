"""A finished run's model, loaded as what it was saved as, and its predictions for a file's rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Desmoothing, Repair
from hf_calib.data.batching import within_budget
from hf_calib.data.models import base_model, device_of, is_seq2seq, is_speech_model
from hf_calib.errors import InputError, needs_extra
from hf_calib.io.atomic import read_json
from hf_calib.io.flags import FileFormat
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.duplicates import UNKNOWN, Fingerprint, exact_fingerprint, near_duplicates, text_fingerprint
from hf_calib.metrics.predictions import Predictions
from hf_calib.modeling import generation
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.features import SeenStates, input_in
from hf_calib.modeling.folding import with_fold_of
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.modeling.loading import class_settings, forget_old_classes, load_image_processor, missing_package
from hf_calib.modeling.memory import MOST_ROWS, Capacity, free_bytes, is_cuda, retry_on_oom
from hf_calib.modeling.resolution import at_size, note_in_timm_config
from hf_calib.tasks.rules import with_unfamiliar
from hf_calib.tasks.runner import Input, Preprocessed
from hf_calib.tasks.task import Task, is_blank, predict_rows
from hf_calib.types import Cell, Cells, Example, Examples, Json, Processor, Result, Settings

_SMALL_ROWS, _LARGE_ROWS, _TOKENS, _TOKENS_TO_GENERATE_FROM, _ON_AN_ACCELERATOR = 64, 16, 1024, 8192, 8
_BATCHES_AT_ONCE = 16  # Texts are sorted by length among so many, which saves padding.
_ADAPTER_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
}


@dataclass
class SavedModel:
    """A `Runner`. `processor` is None where none was saved. `collator` is its task's, and is set before it is run.

    Without a `batch_size`, a batch holds as many tokens as suit the device.
    """

    record: Record
    model: PreTrainedModel
    processor: Processor
    collator: Any = None
    batch_size: int | None = None

    @classmethod
    def load(
        cls, folder: Path, device: torch.device | str | None = None, dtype: torch.dtype | str | None = None
    ) -> "SavedModel":
        disable_progress_bar()
        record = Record.load(folder)
        is_adapter = (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists()
        try:
            model = _adapted(folder, record, dtype) if is_adapter else load_saved_weights(folder, dtype)
            processor = _processor(folder, model)
        except SafetensorError as error:
            weights = ", ".join(path.name for path in folder.glob("*.safetensors"))
            raise InputError(
                f"{folder}: {weights} is cut off or damaged ({error}). Copy it again from the run."
            ) from None
        except ImportError as error:
            raise missing_package(str(folder), error) from None
        except (OSError, ValueError, AttributeError, TypeError) as error:
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            raise InputError(f"Cannot load the model in {folder} with stock Transformers: {reason}") from None
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return cls(with_fold_of(model, record), model.to(device).eval(), processor)

    @cached_property
    def _capacity(self) -> Capacity | None:
        device = device_of(self.model)
        if self.batch_size or not is_cuda(device):
            return None
        limits = {
            "max_new_tokens": self.record.task.get("max_new_tokens"),
            "num_beams": self.record.task.get("num_beams"),
        }
        return Capacity.for_answering(self.model, free_bytes(device), limits)

    @cached_property
    def _device_factor(self) -> int:
        if self._capacity is not None:
            return self._capacity.growth
        return 1 if device_of(self.model).type == "cpu" else _ON_AN_ACCELERATOR

    @property
    def most_rows(self) -> int:
        """In a batch. Images, recordings and a decoder's logits are large."""
        if self._capacity is not None and self._capacity.tokens:
            return MOST_ROWS
        is_small = self.model.main_input_name == "input_ids" and (
            is_seq2seq(self.model) or not self.model.can_generate()
        )
        return self.batch_size or self._device_factor * (_SMALL_ROWS if is_small else _LARGE_ROWS)

    @property
    def _most_tokens(self) -> int:
        """Each step of generating has one token a row, so it needs many rows to be fast."""
        return self._device_factor * (_TOKENS_TO_GENERATE_FROM if self.model.can_generate() else _TOKENS)

    def batch(self, rows: Sequence[Example]) -> Json:
        return generation.on_device_of(self.model, self.collator(list(rows)))

    def map_batches(
        self, compute: Callable[[list[Example]], Iterable[Result]], rows: Sequence[Example], lengths: Sequence[int]
    ) -> list[Result]:
        if self._capacity is not None and self._capacity.tokens:
            batches = self._capacity.batches(np.array(lengths, np.int64)[:, None])
        else:
            batches = within_budget(lengths, self.most_rows, math.inf if self.batch_size else self._most_tokens)
        with torch.no_grad(), without_cudnn_attention(), fast_cpu_kernels(self.model):
            outputs = dict(retry_on_oom(lambda numbers: compute([rows[each] for each in numbers]), batches))
        return [outputs[number] for number in range(len(rows))]

    def predict_logits(self, rows: Examples) -> tuple[list[np.ndarray], list[Cell] | None]:
        def of_batch(batch: list[Example]) -> np.ndarray:
            return self.model(**self.batch(batch)).logits.cpu().double().numpy()

        logits = self.map_batches(of_batch, rows, [len(row.get("input_ids", ())) for row in rows])
        return logits, [row["labels"] for row in rows] if "labels" in rows[0] else None

    @property
    def generation_settings(self) -> Settings:
        return {}

    def desmoothing(self) -> Desmoothing:
        return self.record.desmoothing()

    def ready_for(self, task: Task) -> Task:
        """Take the task's collator, and return the task with any settings that it left to the model."""
        self.collator = task.collator(self)
        return task.adapted_to(self, {})


def load_saved_weights(folder: Path, dtype: torch.dtype | str | None = None) -> PreTrainedModel:
    architecture = (AutoConfig.from_pretrained(folder).architectures or ["AutoModel"])[0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype or "auto", use_kernels=False)


def _processor(folder: Path, model: PreTrainedModel) -> Processor:
    if is_speech_model(model):
        return AutoProcessor.from_pretrained(folder)
    if (folder / "tokenizer_config.json").is_file():
        return AutoTokenizer.from_pretrained(folder)
    if (folder / "preprocessor_config.json").is_file():
        processor = load_image_processor(str(folder))
        note_in_timm_config(model, processor)  # An adapter comes with its base model's config.
        return processor
    if model.config.model_type == "timm_wrapper":  # Its own preprocessing is a part of its config.
        return transformers.TimmWrapperImageProcessor(model.config.pretrained_cfg, model.config.architecture)
    return None


def _adapted(folder: Path, record: Record, dtype: torch.dtype | str | None) -> PreTrainedModel:
    with needs_extra("lora", f"The adapter in {folder}"):
        import peft
    settings = read_json(folder / "adapter_config.json")
    head: Json = {}
    if not settings.get("base_model_name_or_path"):
        raise InputError(
            f"{folder} holds an adapter, and does not say for which model. Name it as base_model_name_or_path in "
            "adapter_config.json."
        )
    if names := record.task.get("classes"):
        head = class_settings(names) | {"ignore_mismatched_sizes": True} | record.task.get("config", {})
    loader = getattr(peft, _ADAPTER_CLASSES.get(settings.get("task_type", ""), "AutoPeftModel"))
    with ExitStack() as stack:
        if head:  # Transformers would report the base model's head as missing, though the adapter brings one.
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        head |= {"dtype": dtype or torch.float32, "use_kernels": False}
        if side := read_json(folder / "preprocessor_config.json").get("asked_size"):  # An adapter holds no positions.
            kind = getattr(transformers, settings["auto_mapping"]["base_model_class"])
            base = kind.from_pretrained(settings["base_model_name_or_path"], **head)
            model = peft.PeftModel.from_pretrained(at_size(base, side), str(folder))
        else:
            model = loader.from_pretrained(str(folder), **head)
    if names:
        forget_old_classes(model)
    if "generation" in record.task:
        model.generation_config = GenerationConfig.from_dict(record.task["generation"])
        base_model(model).generation_config = model.generation_config
    return model


class Chunk(NamedTuple):
    """Some rows of a file, and what the model said of them.

    Attributes:
        skipped: By place among the `rows`: why one has no prediction.
        inputs, predictions: Of the other rows, in order. Their texts have a `REASON`.
        distances: How far each of those is from the training data; NaN where that is unknown.
    """

    rows: list[Cells]
    skipped: dict[int, str]
    inputs: list[Input]
    predictions: Predictions | None
    distances: Sequence[float] = ()

    @property
    def answered_rows(self) -> list[Cells]:
        return [cells for place, cells in enumerate(self.rows) if place not in self.skipped]


def row_chunks(task: Task, saved: SavedModel, inputs: Inputs) -> Iterator[list[tuple[Cells, str]]]:
    """As many rows at a time as are predicted together, each with any fault that it has in the file."""
    rows, batches = inputs.rows(), _BATCHES_AT_ONCE if task.role == "text" else 1
    while chunk := list(islice(rows, batches * saved.most_rows)):
        yield chunk


def predicted_chunks(task: Task, saved: SavedModel, inputs: Inputs, repair: Repair) -> Iterator[Chunk]:
    for rows in row_chunks(task, saved, inputs):
        usable, skipped = {}, {}
        for place, (cells, fault) in enumerate(rows):
            try:
                usable[place] = _preprocessed(task, saved, inputs, cells, fault)
            except InputError as error:
                skipped[place] = str(error)
        predictions, distances = _predicted(task, saved, [*usable.values()], repair) if usable else (None, np.zeros(0))
        if predictions is not None and (spoiled := predictions.units[np.isnan(predictions.confidence)]).size:
            skipped |= {[*usable][number]: "the model gave NaN" for number in spoiled}
            kept = np.setdiff1d(np.arange(len(usable)), spoiled)
            predictions, distances = predictions.select(kept) if len(kept) else None, distances[kept]
        given = [each for place, each in usable.items() if place not in skipped]
        yield Chunk([cells for cells, _ in rows], skipped, given, predictions, distances.tolist())


def _preprocessed(task: Task, saved: SavedModel, inputs: Inputs, cells: Cells, fault: str) -> Input:
    cell = inputs.cell_of(cells)
    if fault or is_blank(cell):
        raise InputError(fault or "it is blank")
    others = {name: value for name, value in cells.items() if name != inputs.column}
    return task.preprocess(saved, cell, others, inputs.folder)


def _predicted(task: Task, saved: SavedModel, inputs: list[Input], repair: Repair) -> tuple[Predictions, np.ndarray]:
    detector, seen = saved.record.familiarity, SeenStates()
    with seen.watching(saved.model) if detector else nullcontext():
        predictions = predict_rows(task, saved, Preprocessed.of(inputs), repair)
    distances = np.full(len(inputs), np.nan)
    if detector is not None:
        rows = ([part.row for part in given.parts or [given]] for given in inputs)
        distances = detector.farthest_parts(
            [[seen.of(np.asarray(input_in(row))[None])[0] for row in own] for own in rows]
        )
    return with_unfamiliar(predictions, distances, detector), distances


def input_fingerprint(given: Input) -> Fingerprint:
    """The task's own, or that of the text that it read, or else that of exactly what the model gets."""
    if given.fingerprint is not None:
        return given.fingerprint
    if given.value is not None:
        return text_fingerprint(str(given.value))
    values = input_in(given.row) if isinstance(given.row, Mapping) else None
    return UNKNOWN if values is None else exact_fingerprint(np.asarray(values).tobytes())


def out_of_scope_scores(task: Task, folder: Path, path: Path, form: FileFormat, calibration: Calibration) -> np.ndarray:
    """How sure the model in `folder` is of each distinct row of the file."""
    saved = SavedModel.load(folder)
    task = saved.ready_for(task)
    scores: list[float] = []
    fingerprints: list[Fingerprint] = []
    for chunk in predicted_chunks(task, saved, task.open_inputs(path, (), form), calibration.remaining_repair):
        if chunk.predictions is not None and (answers := task.outputs(chunk.predictions).answers(calibration)):
            scores += calibration.scores(answers, calibration.score_name).tolist()
            fingerprints += map(input_fingerprint, chunk.inputs)
    return np.array(scores)[np.unique(near_duplicates(fingerprints))]
