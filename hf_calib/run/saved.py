"""A finished run's model, loaded as what it was saved as. It is a `Scorer`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoImageProcessor, AutoProcessor, AutoTokenizer, GenerationConfig

from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.data.batching import within_budget
from hf_calib.data.models import base_model, device_of, is_seq2seq, is_speech_model
from hf_calib.errors import InputError, needs_extra
from hf_calib.io.atomic import read_json
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.scores import Scores, score
from hf_calib.modeling import generation
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.folding import with_fold_of
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.modeling.memory import MOST_ROWS, Capacity, free_bytes, in_halves_if_need_be, is_cuda
from hf_calib.reporting.results import Results
from hf_calib.run.inference import local_folder
from hf_calib.run.models import class_settings, forget_old_classes, missing_package
from hf_calib.run.scorer import RowLogits, ScoredRows

_SMALL_ROWS, _LARGE_ROWS, _TOKENS, _TOKENS_TO_GENERATE_FROM, _ON_AN_ACCELERATOR = 64, 16, 1024, 8192, 8
_ADAPTER_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
}


def open_run(name: str | Path, revision: str | None = None) -> Results:
    """The quick part: find the run, and read its record and results."""
    folder = local_folder(name, revision=revision)
    if Record.find(folder) is None:
        raise InputError(
            f"{name} has no calibration.json, so it is no finished run. To calibrate a model from elsewhere, run: "
            f"hf-calib calibrate {name} --validation_file FILE --output_dir FOLDER"
        )
    return Results.load(folder, splits=("validation", "reserved"))


@dataclass
class SavedModel:
    """`processing_class` is None where none was saved. `collator` is its task's, and is set before it is run.

    Without a `batch_size`, a batch holds as many tokens as suit the device.
    """

    record: Record
    model: Any
    processing_class: Any
    collator: Any = None
    batch_size: int | None = None
    train_dataset: Any = None

    @classmethod
    def load(cls, folder: Path, device: Any = None, dtype: Any = None) -> "SavedModel":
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

    def batch(self, rows: Sequence[Any]) -> dict[str, Any]:
        return generation.on_device_of(self.model, self.collator(list(rows)))

    def map_batches(
        self, compute: Callable[[list[Any]], Iterable[Any]], rows: Sequence[Any], lengths: Sequence[int]
    ) -> list[Any]:
        if self._capacity is not None and self._capacity.tokens:
            batches = self._capacity.batches(np.array(lengths, np.int64)[:, None])
        else:
            batches = within_budget(lengths, self.most_rows, math.inf if self.batch_size else self._most_tokens)
        with torch.no_grad(), without_cudnn_attention(), fast_cpu_kernels(self.model):
            outputs = dict(in_halves_if_need_be(lambda numbers: compute([rows[each] for each in numbers]), batches))
        return [outputs[number] for number in range(len(rows))]

    def predict_logits(self, dataset: Any, metric_key_prefix: str = "test") -> RowLogits:
        def logits(rows: list[Any]) -> np.ndarray:
            return self.model(**self.batch(rows)).logits.cpu().double().numpy()

        return RowLogits(
            self.map_batches(logits, dataset, [len(row.get("input_ids", ())) for row in dataset]), None, {}
        )

    def score_rows(self, dataset: Any, metric_key_prefix: str = "test", *, repair: Repair | None = None) -> ScoredRows:
        """A row at a time, so that only its logits are in memory."""

        def scores(rows: list[Any]) -> list[Scores]:
            return [self._scores(self.collator([row]), repair or Repair()) for row in rows]

        return ScoredRows({}, None, self.map_batches(scores, dataset, [0] * len(dataset)))

    def _scores(self, batch: Mapping[str, Any], repair: Repair) -> Scores:
        inputs = generation.on_device_of(self.model, batch)
        logits, labels = self.model(**inputs).logits[0], batch["labels"][0].to(self.model.device)
        if not is_seq2seq(self.model):
            logits, labels = logits[:-1], labels[1:]
        is_target = labels != IGNORE_INDEX
        return score(repair.apply_to_tensor(logits[is_target].float()), labels[is_target])


def load_saved_weights(folder: Path, dtype: Any = None) -> Any:
    architecture = (AutoConfig.from_pretrained(folder).architectures or ["AutoModel"])[0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype or "auto", use_kernels=False)


def _processor(folder: Path, model: Any) -> Any:
    if is_speech_model(model):
        return AutoProcessor.from_pretrained(folder)
    if (folder / "tokenizer_config.json").is_file():
        return AutoTokenizer.from_pretrained(folder)
    if model.config.model_type == "timm_wrapper":  # Its preprocessing is a part of its config.
        return transformers.TimmWrapperImageProcessor(model.config.pretrained_cfg, model.config.architecture)
    return AutoImageProcessor.from_pretrained(folder) if (folder / "preprocessor_config.json").is_file() else None


def _adapted(folder: Path, record: Record, dtype: Any) -> Any:
    with needs_extra("lora", f"The adapter in {folder}"):
        import peft
    settings = read_json(folder / "adapter_config.json")
    head: dict[str, Any] = {}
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
        model = loader.from_pretrained(str(folder), dtype=dtype or torch.float32, use_kernels=False, **head)
    if head:
        forget_old_classes(model)
    if "generation" in record.task:
        model.generation_config = GenerationConfig.from_dict(record.task["generation"])
        base_model(model).generation_config = model.generation_config
    return model
