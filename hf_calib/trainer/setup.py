"""What the trainer tells its helpers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import PredictionOutput

from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs import Desmoothing
from hf_calib.data.collator import without_augmentation
from hf_calib.data.models import device_of, is_partitioned, is_sharded
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.modeling import ranks, sharding
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.memory import free_bytes, is_cuda
from hf_calib.tasks.runner import ScoredRows
from hf_calib.trainer.arguments import CalibArguments, UsualSize
from hf_calib.trainer.teacher import Teacher
from hf_calib.types import Batch, Collator, Examples, Json, MutableBatch, Processor, Settings


@dataclass(frozen=True)
class Setup:
    """A trainer's model, settings and data, as they are at one moment.

    Attributes:
        has_loss_function: The trainer was given a `compute_loss_func`.
        loss_is_custom: It has that, or a subclass's own `compute_loss`.
        has_engine: DeepSpeed has started.
        generation_options: Those that `evaluate` or `predict` was called with.
        on_device: Turns a batch into the model's inputs.
        source: Gives a dataset's rows as the stock trainer would hand them to its collator, or to another one.
    """

    model: PreTrainedModel
    args: CalibArguments
    accelerator: Accelerator
    processing_class: Processor
    data_collator: Collator
    train_dataset: Examples
    eval_dataset: Examples
    teacher: Teacher | None
    has_loss_function: bool
    loss_is_custom: bool
    is_fsdp_enabled: bool
    is_deepspeed_enabled: bool
    has_engine: bool
    is_model_parallel: bool
    generation_options: Settings
    on_device: Callable[[Batch], MutableBatch]
    source: Callable[[Examples, Collator | None], Source]

    def plain_source(self, rows: Examples) -> Source:
        """Without any augmentation."""
        return self.source(rows, without_augmentation(self.data_collator))

    @property
    def is_split(self) -> bool:
        """Whether the model is sharded, or will be once training starts."""
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled or is_sharded(self.model))

    @property
    def why_unfused(self) -> str:
        """What rules the fused loss out, whatever the model is like. Empty if nothing does."""
        if self.has_loss_function:
            return "compute_loss_func needs the logits"
        fsdp = getattr(self.accelerator.state, "fsdp_plugin", None)
        if fsdp is not None and fsdp.fsdp_version != 2:
            return "fusing is untested under FSDP1"
        if self.args.n_gpu > 1:
            return "DataParallel gathers the logits. Start the script with `accelerate launch --multi_gpu` instead"
        return ""

    @property
    def weights_stay_in_place(self) -> bool:
        """Whether a layer's weights are whole, and on their device, between its calls too."""
        is_offloaded = any(parameter.is_meta for parameter in self.model.parameters())
        return not (self.is_fsdp_enabled or is_sharded(self.model) or is_offloaded)

    @property
    def can_be_whole(self) -> bool:
        if not self.is_split:
            return True
        is_too_late = is_sharded(self.model) and not is_partitioned(self.model)
        return not is_too_late and not self.has_engine and sharding.fits_whole(self.model, self.args.device)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Before training shards a model: in here each rank has all of it on its device, and may run it alone."""
        model, home = self.model, device_of(self.model)
        with ExitStack() as stack:
            if self.is_split:
                model.to(self.args.device)
                stack.enter_context(sharding.gathered_parameters(model))
            if self.is_fsdp_enabled:
                stack.callback(model.to, home)
                if self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:  # The first rank alone loaded them.
                    for values in model.state_dict().values():
                        torch.distributed.broadcast(values, 0)
            yield

    def memory_for_batches(self) -> int | None:
        """The bytes that are free on every rank's GPU, or None where a batch has `per_device_eval_batch_size` rows."""
        args = self.args
        if not (is_cuda(args.device) and isinstance(args.per_device_eval_batch_size, UsualSize)):
            return None
        if self.is_split or self.is_model_parallel or args.n_gpu > 1:
            return None
        return min(ranks.all_gather_object(free_bytes(args.device)))  # The ranks deal out one list of batches.

    def has_own_kernels(self, model: nn.Module) -> bool:
        is_compiled = self.args.torch_compile or is_compiled_module(self.model) or is_compiled_module(model)
        return self.args.fast_cpu_kernels and self.args.device.type == "cpu" and not is_compiled

    def kernels(self, model: nn.Module, on_first_token: Sequence[nn.Module] = ()) -> AbstractContextManager[None]:
        if not self.has_own_kernels(model):
            return nullcontext()
        teacher = [] if self.teacher is None else [self.teacher.model]
        return fast_cpu_kernels(self.model, *teacher, first_token_layers=on_first_token)


@dataclass
class TrainerRunner:
    """A trainer's model as a `Runner`. The trainer lends it these methods of its own.

    Attributes:
        prior: What the trainer smooths toward.
        prefix: Of the names of the `metrics`, which the trainer's passes add to.
    """

    current_setup: Callable[[], Setup]
    record: Record
    prior: Tensor | None
    predict: Callable[..., PredictionOutput]
    score_rows: Callable[..., ScoredRows]
    map_batches: Callable[..., list[Any]]
    prefix: str = "test"
    metrics: Json = field(default_factory=dict)

    @property
    def setup(self) -> Setup:
        return self.current_setup()

    @property
    def model(self) -> PreTrainedModel:
        return self.setup.model

    @property
    def processor(self) -> Processor:
        return self.setup.processing_class

    @property
    def generation_settings(self) -> Settings:
        args = self.setup.args
        return {"num_beams": args.generation_num_beams, "max_length": args.generation_max_length}

    def desmoothing(self) -> Desmoothing:
        """Where no record says how the model was trained, the trainer's flags do."""
        if self.record.objective:
            return self.record.desmoothing()
        return Desmoothing(self.setup.args.label_smoothing_factor, None if self.prior is None else self.prior.numpy())

    def predict_logits(self, rows: Examples) -> tuple[Sequence[np.ndarray], Any]:
        output = self.predict(rows, metric_key_prefix=self.prefix)
        logits = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
        if not isinstance(logits, np.ndarray) or logits.ndim < 2:
            raise InputError(
                "This report needs the logits. Turn preprocess_logits_for_metrics and prediction_loss_only off."
            )
        self.metrics |= output.metrics
        return list(logits), output.label_ids
