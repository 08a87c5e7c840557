"""A frozen teacher, which sees the student's batches in its own format."""

import logging
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.data.models import device_of, forward_arguments, is_partitioned, with_decoder_inputs, without_wrappers
from hf_calib.errors import InputError
from hf_calib.io.labels import class_order
from hf_calib.losses.head import LinearHead
from hf_calib.modeling.behaviour import Behaviour, at_targets, own_loss_and_logits, without_labels
from hf_calib.modeling.capture import HeadCapture
from hf_calib.modeling.gpu_kernels import drop_hub_kernels_that_fail
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.types import Batch, MutableBatch, Processor
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)


class Teacher:
    """It is no submodule of the student, so it stays out of the optimiser, the checkpoints and the Hub."""

    def __init__(
        self, model: nn.Module, processor: Processor, student_processor: Processor, args: CalibArguments
    ) -> None:
        if is_partitioned(model):
            raise InputError(
                "ZeRO-3 partitioned the teacher as it was loaded, so it cannot run. Use ZeRO stage 2 or FSDP2, or load "
                "the teacher before creating the training arguments."
            )
        self.model = without_wrappers(model).requires_grad_(False)
        if getattr(model, "hf_device_map", None) is None:
            self.model.to(args.device)
        drop_hub_kernels_that_fail(self.model)
        self.model.eval()
        self._device = device_of(self.model)
        self._precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
        self._arguments = forward_arguments(self.model)
        self._processor, self._student_processor = processor or self._own_processor(), student_processor
        self._formats = self._pixel_formats() if "pixel_values" in self._arguments else None
        self._class_order: Tensor | None = None
        self.capture: HeadCapture | None = None

    def _own_processor(self) -> Any:
        from transformers import AutoImageProcessor, AutoTokenizer

        name = getattr(self.model, "name_or_path", None)
        with suppress(OSError, ValueError):
            if name:
                found = (AutoImageProcessor if "pixel_values" in self._arguments else AutoTokenizer).from_pretrained(
                    name
                )
                # A folder without a tokenizer yields one that has nothing but its special tokens.
                return None if hasattr(found, "all_special_ids") and len(found) <= len(found.all_special_ids) else found
        return None

    def _pixel_formats(self) -> tuple[PixelFormat, PixelFormat]:
        student = PixelFormat.of(self._student_processor)
        if self._processor is None:
            logger.warning(
                "The teacher has no image processor, so it gets the student's normalisation. "
                "Give teacher_processing_class if it needs another."
            )
            size = getattr(getattr(self.model, "config", None), "image_size", None)
            return student, PixelFormat(
                student.mean, student.std, (size, size) if isinstance(size, int) else size and tuple(size)
            )
        if self._student_processor is None:
            raise InputError(
                "Give the student's image processor as processing_class, so that images can be converted for "
                "the teacher."
            )
        return student, PixelFormat.of(self._processor)

    def match(self, student: PreTrainedModel, num_classes: int, predicts_tokens: bool) -> None:
        """Refuse a teacher of other classes or tokens, and find the student's classes among its own."""
        ours, theirs = self._student_processor, self._processor
        if hasattr(ours, "get_vocab") and hasattr(theirs, "get_vocab") and ours.get_vocab() != theirs.get_vocab():
            raise InputError(
                "The teacher's tokenizer has another vocabulary than the student's. Choose models that share one."
            )
        if not hasattr(student, "config") or not hasattr(self.model, "config"):
            return
        sizes = [
            getattr(each.config.get_text_config(decoder=True), "vocab_size", None) for each in (student, self.model)
        ]
        if (predicts_tokens or theirs is None) and sizes[0] != sizes[1]:
            raise InputError(
                f"The student's vocabulary has {sizes[0]} tokens and the teacher's {sizes[1]}. "
                "Choose models that share one."
            )
        if not predicts_tokens:
            names = [student.config.id2label[label] for label in range(num_classes)]
            order = class_order(names, self.model.config.id2label, "teacher")
            self._class_order = torch.tensor(order, device=self._device)

    def follow(self, behaviour: Behaviour, student: Behaviour) -> bool:
        """Take in what the probe found of a teacher that predicts tokens. Returns whether its head can be tiled."""
        if (behaviour.num_classes, behaviour.alignment.shifts) != (student.num_classes, student.alignment.shifts):
            raise InputError(
                "The teacher predicts other tokens than the student, or at other positions. "
                "Choose one of the same kind."
            )
        self.capture = HeadCapture(self.model, behaviour.head, behaviour.num_classes) if behaviour.head else None
        return self.capture is not None

    def inputs(self, batch: Any) -> MutableBatch:
        if (
            "labels" in batch
            and "decoder_input_ids" in batch
            and batch["labels"].shape == batch["decoder_input_ids"].shape
        ):
            # The teacher's decoder may start from another token.
            start = with_decoder_inputs(self.model, {"labels": batch["labels"]}).get(
                "decoder_input_ids", batch["decoder_input_ids"]
            )
            batch = {**batch, "decoder_input_ids": torch.cat([start[:, :1], batch["decoder_input_ids"][:, 1:]], dim=1)}
        kept = {
            name: value
            for name, value in without_labels(batch).items()
            if name in self._arguments or name.startswith(("cu_seq", "max_length"))
        }
        inputs = {name: value.to(self._device) if isinstance(value, Tensor) else value for name, value in kept.items()}
        if self._formats is not None:
            images = self._formats[0].converted(inputs["pixel_values"].float(), self._formats[1])
            inputs["pixel_values"] = images.to(next(self.model.parameters()).dtype)
        return inputs

    def _autocast(self) -> AbstractContextManager[Any]:
        self.model.eval()
        return torch.autocast(self._device.type, self._precision, enabled=self._precision is not None)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        """In the student's order of classes."""
        with self._autocast():
            logits: Any = own_loss_and_logits(self.model(**self.inputs(batch)))[1]
        return logits.float() if self._class_order is None else logits.float()[..., self._class_order]

    @torch.no_grad()
    def hidden_and_head(self, batch: Batch, targets: Tensor, checks_later: bool) -> tuple[Tensor, LinearHead]:
        assert self.capture is not None
        with self._autocast():
            return self.capture.run(
                self.model, self.inputs(batch), lambda hidden, head: (at_targets(hidden, targets), head), checks_later
            )[1]
