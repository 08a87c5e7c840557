"""The trainer. It overrides some private members of the stock one, which `tests/trainer/test_upstream.py` watches."""

import copy
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset, Subset
from tqdm.auto import tqdm
from transformers import (
    DataCollatorWithPadding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.calibration.request import ThresholdRequest, check_repair_name
from hf_calib.calibration.results import Results
from hf_calib.calibration.thresholds import ThresholdRule
from hf_calib.data.batching import by_length, start_worker
from hf_calib.data.collator import COLLATOR_COLUMNS, CalibCollator, without_augmentation
from hf_calib.data.models import (
    base_model,
    forward_arguments,
    is_sharded,
    prepare_model_inputs,
    with_decoder_inputs,
    without_wrappers,
)
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.io.folder import (
    CARD_NAME,
    PREFIX,
    RESULTS_NAME,
    SECOND_CARD_NAME,
    STATE_NAME,
    USUAL_NAMES,
    RunFolder,
    checkpoint_to_resume,
    step_of,
)
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling import folding, ranks, sharding
from hf_calib.modeling.behaviour import has_labels, without_labels
from hf_calib.modeling.cpu_kernels import first_token_layers
from hf_calib.modeling.features import give_own_rate
from hf_calib.modeling.generation import make_savable
from hf_calib.modeling.gpu_kernels import drop_hub_kernels_that_fail, without_cudnn_attention
from hf_calib.modeling.head import head_parameters, last_linear_layer
from hf_calib.modeling.head_swap import HeadSwap, Sample
from hf_calib.modeling.memory import Capacity, is_cuda, retry_on_oom
from hf_calib.modeling.trials import overridden, shadowed
from hf_calib.reporting.card import DIAGRAM_NAME, CardFacts, training_settings
from hf_calib.runs.hub import Uploads, licence_of
from hf_calib.runs.run import Run
from hf_calib.tasks.overlap import write_training_fingerprints
from hf_calib.tasks.registry import ModelInfo, task_of_model
from hf_calib.tasks.runner import ScoredRows
from hf_calib.tasks.task import Task
from hf_calib.trainer import calibrating, preflight
from hf_calib.trainer.arguments import CalibArguments, completed, objective_settings, show_messages
from hf_calib.trainer.calibrating import confidence_and_accuracy
from hf_calib.trainer.checkpoints import (
    OWN_LOSS,
    Checkpointer,
    average,
    check_enough_checkpoints,
    classes_of,
    load_unusual_weights,
)
from hf_calib.trainer.devices import (
    choose_writers,
    explaining_memory,
    keep_master_weights,
    planned_batches,
    settings_to_keep,
    with_smaller_batches,
)
from hf_calib.trainer.evaluation import Evaluation, Evaluator, OfLogits, ScoringRequest
from hf_calib.trainer.graphs.capture import obstacle_in_setup
from hf_calib.trainer.graphs.replay import Replay
from hf_calib.trainer.graphs.training import GraphedTraining, obstacle_in_run
from hf_calib.trainer.guard import Guard
from hf_calib.trainer.loaders import source_of, token_budget_of, training_loader
from hf_calib.trainer.measuring import ReportDraft, add_views, measure_splits, write_report
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.plan import Planner, masks_at_random
from hf_calib.trainer.saver import (
    Saver,
    freeze_unsaved_weights,
    mark_as_trained,
    record_of,
    refuse_weights_beside_an_adapter,
    task_settings,
    unfrozen,
)
from hf_calib.trainer.screening import dataset_for_a_repair, repeats_in
from hf_calib.trainer.setup import Setup, TrainerRunner
from hf_calib.trainer.stepper import Stepper
from hf_calib.trainer.teacher import Teacher
from hf_calib.types import Batch, Collator, Example, Examples, Json, ModelOutput, Processor, Result
from hf_calib.vision.augmentation import finished

logger = logging.getLogger(__name__)

# Whichever trainer the mixin is put on supplies the stock members.
_StockTrainer = Trainer if TYPE_CHECKING else object
Trial = Any  # Of a hyperparameter search. Each backend has a type of its own.
_STEP_METHODS = (
    "training_step",
    "compute_loss",
    "compute_loss_context_manager",
    "get_batch_samples",
    "_prepare_inputs",
    "_prepare_input",
    "_clip_grad_norm",
    "_get_grad_norm",
)


class CalibMixin(_StockTrainer):  # type: ignore[misc, valid-type]
    """Label smoothing, metrics against the hard labels, and repairs, for any subclass of `Trainer`.

    It comes first among the bases. It takes that trainer's arguments, and these:

    Args:
        prior: A non-negative weight for each class to smooth toward, or for a classifier a matrix with a row for each
            true class. The attribute `prior` holds it normalised, or the unigram prior once that has been counted.
        teacher: A model to distil. It is frozen, in place.
        teacher_processing_class: Its image processor or tokenizer; by default the one saved with it.

    Example:
        class MyTrainer(CalibMixin, Trainer):
            pass
    """

    model: PreTrainedModel
    model_wrapped: PreTrainedModel
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        prior: Tensor | None = None,
        teacher: nn.Module | None = None,
        teacher_processing_class: Processor = None,
        **kwargs: Any,
    ) -> None:
        given = (*args, *kwargs.values())
        for value in given:
            if isinstance(value, TrainingArguments):
                ranks.check_launch(completed(value))
        self._planner = Planner(prior)
        self._is_training = self._is_checkpointing = False
        self._evaluator, self._uploads = Evaluator(), Uploads()
        self._head: HeadSwap | None = None
        self.head_sample: Sample | None = None  # The training rows' features, where a recipe has them already.
        self._own_loss: Tensor | None = None
        self._own_loss_was_used = False
        self.teacher: Teacher | None = None
        self._first_token_layers: Sequence[nn.Linear] = ()
        self._weights_in_flops = 0
        self.shows_plan = False  # A recipe then says what was chosen, and the trainer need not.
        with warnings.catch_warnings():
            # Both are about the smoothing of the base class, which does not run.
            warnings.filterwarnings("ignore", "Label smoothing is not compatible with multi-label")
            warnings.filterwarnings("ignore", "`label_smoothing_factor` is deprecated in", FutureWarning)
            super().__init__(*args, **kwargs)
        # Before an evaluation can shard the model, after which FSDP2 would go on computing their gradients.
        self._unsaved = freeze_unsaved_weights(without_wrappers(self.model))
        routers_weight = None
        if hasattr(self, "aux_loss_enabled"):  # TRL's trainer.
            routers_weight = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        preflight.check_trl_settings(self.args, self.model, routers_weight)
        show_messages(completed(self.args))
        preflight.check_combination(self._setup, prior, teacher)
        sharding.check_arrangement(self.model, self.get_tp_size(), self.get_cp_size(), self.get_sp_size())
        choose_writers(self.args)
        self._accept_sharding_by_hand()
        self._choose_collator(was_given=any(value is self.data_collator for value in given))
        self.label_names: list[str]
        if not self.label_names and "labels" in forward_arguments(self.model):
            self.label_names = ["labels"]
        self._uploads = Uploads(self.args.hub_token, self.args.hub_revision)
        self._stepper, self._checkpointer = Stepper(self.args), Checkpointer(self.args)
        self._guard = Guard(Path(self.args.output_dir), scales_loss=False)
        self.graphs = GraphedTraining(self.args)
        self._saver = Saver(record_of(without_wrappers(self.model)), self.args.should_save)
        if teacher is not None:
            self.teacher = Teacher(teacher, teacher_processing_class, self.processing_class, self.args)

    def _choose_collator(self, was_given: bool) -> None:
        self.data_collator: Any
        is_stock_default = not was_given and type(self.data_collator) is DataCollatorWithPadding
        if is_stock_default and isinstance(self.processing_class, PreTrainedTokenizerBase):
            self.data_collator = CalibCollator(self.processing_class)
        if isinstance(self.data_collator, CalibCollator):
            self.data_collator = copy.copy(self.data_collator)  # It is about to be fitted to this model.
            self.data_collator.fit_to(without_wrappers(self.model))

    def _accept_sharding_by_hand(self) -> None:
        """Keep Accelerate from wrapping a model in DDP when `fully_shard` has been applied to it already."""
        if self._is_sharded_by_hand:
            if self.args.save_strategy != "no" and not self.args.save_only_model:
                raise InputError(
                    "The optimiser of a model that was sharded by hand cannot be checkpointed. "
                    "Set save_only_model=True or save_strategy='no', or let an FSDP2 configuration shard it."
                )
            self.model._is_accelerate_prepared = True

    def call_model_init(self, trial: Trial = None) -> nn.Module:
        model = super().call_model_init(trial)
        keep_master_weights(model, self.args)
        if getattr(self.args, "generation_config", None) is not None and hasattr(self, "load_generation_config"):
            model.generation_config = self.load_generation_config(self.args.generation_config)
        if isinstance(getattr(self, "data_collator", None), CalibCollator):
            self.data_collator.fit_to(model)
        return model

    # What it has found and fitted.

    @property
    def record(self) -> Record:
        """What `calibration.json` will hold. Until it is trained, a model from a run's folder keeps that run's."""
        return self._saver.record

    def update_record(self, **parts: Any) -> None:
        """Change parts of the record, here and wherever these same weights were saved."""
        self._saver.update(replace(self.record, **parts))

    @property
    def temperature(self) -> float | None:
        return self.record.calibration.temperature

    @temperature.setter
    def temperature(self, temperature: float | None) -> None:
        self.update_record(calibration=self.record.calibration.with_temperature(temperature))

    @property
    def threshold(self) -> float | None:
        return self.record.calibration.threshold

    @threshold.setter
    def threshold(self, threshold: float | None) -> None:
        self.set_threshold(threshold)

    def set_threshold(self, threshold: float | None) -> None:
        """Keep a binary classifier's decision threshold, on the probability of class 1 before any repair."""
        # An error rate was promised for the decisions of the earlier one.
        calibration = replace(self.record.calibration, threshold=threshold, threshold_rule=None, abstention=None)
        self.update_record(calibration=calibration)

    @property
    def prior(self) -> Tensor | None:
        return self._planner.prior

    @property
    def head_temperature(self) -> float | None:
        return self.record.head_temperature

    @property
    def uses_fused_loss(self) -> bool:
        """False until the first training or evaluation has probed the model."""
        return self._objective is not None and self._objective.is_fused

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether the latest training replayed its steps to the end, or is doing so."""
        return not self.graphs.why_eager

    @property
    def _setup(self) -> Setup:
        return Setup(
            model=self.model,
            args=self.args,
            accelerator=self.accelerator,
            processing_class=self.processing_class,
            data_collator=self.data_collator,
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            teacher=self.teacher,
            has_loss_function=self.compute_loss_func is not None,
            loss_is_custom=self._loss_is_custom,
            is_fsdp_enabled=self.is_fsdp_enabled,
            is_deepspeed_enabled=self.is_deepspeed_enabled,
            has_engine=self.deepspeed is not None,
            is_model_parallel=self.is_model_parallel,
            generation_options=getattr(self, "_gen_kwargs", {}),
            on_device=self._on_device,
            source=self._source,
        )

    @property
    def runner(self) -> TrainerRunner:
        """For a task to run the model through."""
        methods = (self.predict, self.score_rows, self._map_batches)
        return TrainerRunner(lambda: self._setup, self.record, self.prior, *methods)

    @property
    def _loss_is_custom(self) -> bool:
        return self.compute_loss_func is not None or type(self).compute_loss is not CalibMixin.compute_loss

    @property
    def _is_sharded_by_hand(self) -> bool:
        is_managed = self.is_fsdp_enabled or self.accelerator.state.deepspeed_plugin is not None
        return is_sharded(self.model) and not (is_managed or self.is_distributed_loading_by_transformers)

    @property
    def _objective(self) -> TokenObjective | None:
        return self._planner.objective

    def _objective_for(self, rows: Source | Any, needs_labels: bool = False) -> TokenObjective | None:
        """For a source, or for a batch that the user passes directly. Data without labels teaches nothing."""
        if self._is_training or self._evaluator.current is not None:
            return self._objective
        batch = rows.first_batch() if isinstance(rows, Source) else rows
        if (
            (needs_labels or has_labels(batch))
            and self._planner.update(self._setup, batch)
            and self._objective is not None
        ):
            behaviour, is_ours = self._objective.behaviour, isinstance(self.data_collator, CalibCollator)
            if is_ours:
                self.data_collator.fit_to(without_wrappers(self.model), behaviour.alignment.shifts)
            if not (is_ours and isinstance(rows, Source) and "labels" not in rows.columns):
                preflight.refuse_copying(behaviour, batch)
        return self._objective

    def _objective_settings(self) -> Json:
        return objective_settings(self.args, self._planner.given_prior is not None, self.teacher is not None)

    # Data.

    def get_train_dataloader(self) -> DataLoader:
        stock = super().get_train_dataloader()
        objective = self._objective_for(source_of(stock), needs_labels=True)
        is_our_loss = objective is not None and not self._loss_is_custom
        loader = training_loader(self._setup, stock, self._train_batch_size, is_our_loss)
        if is_our_loss and self.is_in_train and isinstance(loader, DataLoaderShard):
            loader.device = None  # `get_batch_samples` sends each batch on, once it has counted its targets.
        return loader

    def get_eval_dataloader(self, eval_dataset: Examples = None) -> DataLoader:
        if eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset:
            return super().get_eval_dataloader(eval_dataset)
        # With persistent workers, the stock trainer would hand out the loader of whichever rows it met first.
        with overridden(self.args, dataloader_persistent_workers=False):
            return super().get_eval_dataloader(eval_dataset)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        return super().get_resumed_dataloader(dataloader, self._checkpointer.batches_to_skip(num_batches))

    def _get_dataloader(self, dataset: Examples, *args: Any, **kwargs: Any) -> DataLoader:
        if (
            isinstance(dataset, datasets.Dataset)
            and dataset.format["type"] == "custom"
            and self.args.remove_unused_columns
        ):
            # The transform reads columns that the model does not. So wrapped, they are dropped after it has run.
            dataset = Subset(dataset, range(len(dataset)))
        loader = super()._get_dataloader(dataset, *args, **kwargs)
        # Accelerate may have wrapped or sharded a stream.
        rows = dataset if isinstance(dataset, IterableDataset) else loader.dataset
        loader.calib_source = Source(rows, loader.collate_fn)
        inner = getattr(loader, "base_dataloader", loader)
        inner.worker_init_fn = partial(start_worker, then=inner.worker_init_fn)
        return loader

    def _source(self, dataset: Examples, collator: Collator | None = None) -> Source:
        """The rows as the stock trainer would hand them to the collator, or to another one."""
        with overridden(self, data_collator=collator or self.data_collator):
            return source_of(self._get_dataloader(dataset, "Training", self.args.train_batch_size))

    def _validation_sources(self) -> dict[str, Source]:
        if isinstance(self.eval_dataset, dict):
            return {name: source_of(self.get_eval_dataloader(name)) for name in self.eval_dataset}
        return {} if self.eval_dataset is None else {"eval_dataset": source_of(self.get_eval_dataloader())}

    def _set_signature_columns_if_needed(self) -> None:
        # The stock list misses the collator's masks, and everything for a compiled model or a `**kwargs` subclass.
        super()._set_signature_columns_if_needed()
        columns = {*self._signature_columns, *forward_arguments(self.model), "shift_labels", *self.label_names}
        if isinstance(self.data_collator, CalibCollator):
            columns |= set(COLLATOR_COLUMNS)
        self._signature_columns: list[str] = sorted(columns)

    def _prepare_inputs(self, inputs: Batch) -> Any:
        on_device = finished(super()._prepare_inputs(inputs))
        return prepare_model_inputs(without_wrappers(self.model), on_device, self._pads_left)

    def _on_device(self, batch: Batch) -> Json:
        return dict(self._prepare_inputs(batch))

    @property
    def _pads_left(self) -> bool:
        return getattr(self.processing_class, "padding_side", None) == "left"

    # A training run, in the order in which the stock trainer goes through it.

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Trial = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        if has_length(self.train_dataset) and len(self.train_dataset) == 0:
            raise InputError("train_dataset is empty. Give it at least one row.")
        if self.model is not None and keep_master_weights(self.model, self.args):
            self._planner.forget()
        with explaining_memory(self.args), self._running(resume_from_checkpoint, trial):
            checkpoint = self._checkpointer.resumed_from
            output = super().train(checkpoint and str(checkpoint), trial, ignore_keys_for_eval)
            step = self._end_training(trial)
        self._after_training(trial, step)
        return output

    def check_training(self) -> None:
        """Refuse what `train` would, so that a script can do so before other long work."""
        adds_head = bool(self.args.head_temperature) and self._head is None
        preflight.check_training(self._setup, adds_head, has_optimizer=self.optimizer is not None)

    def reusing_counts(self) -> AbstractContextManager[None]:
        return self._planner.reusing_counts()

    @contextmanager
    def _running(self, resume: str | Path | bool | None, trial: Trial) -> Iterator[None]:
        """The parts that last for one `train()`."""
        args = self.args
        with ExitStack() as stack:
            with ranks.failing_together():
                if args.should_save and args.save_strategy != "no" and trial is None:
                    stack.enter_context(Run(args.output_dir).locked())
            # Machines with disks of their own may differ in their last whole checkpoint.
            resume = resume and ranks.from_main(lambda: checkpoint_to_resume(resume, args.output_dir))
            with ranks.failing_together():
                self._checkpointer = Checkpointer(args, resume)
            self._checkpointer.check_classes(self.model)
            self._planner.start_training(
                self._checkpointer.carried_prior(self._objective_settings(), self._planner.given_prior)
            )
            self._stepper = Stepper(args, self._checkpointer.identity.steering)
            scales_loss = self.accelerator.scaler is not None or self.accelerator.mixed_precision == "fp16"
            self._guard = Guard(Path(args.output_dir), scales_loss, self._planner.explain_nan)
            stack.enter_context(overridden(args, logging_nan_inf_filter=args.logging_nan_inf_filter))
            self.add_callback(self._guard)
            stack.callback(self.remove_callback, self._guard)
            stack.callback(self._remove_head)
            stack.enter_context(overridden(self, _is_training=False, is_in_train=self.is_in_train))
            stack.enter_context(self._evaluator.keeping_workers(args.dataloader_persistent_workers))
            self._held_for_training = stack.enter_context(ExitStack())
            if trial is None and not self._is_sharded_by_hand:
                stack.enter_context(self._guard.catching_signals())
            yield

    def set_initial_training_values(self, args: CalibArguments, dataloader: DataLoader) -> tuple[Any, ...]:
        # The last public step before the model is wrapped, and reached also where a subclass builds the loader.
        self._start_training(dataloader)
        values = super().set_initial_training_values(args, dataloader)
        check_enough_checkpoints(args, epochs=values[0], max_steps=values[-1])
        return values

    def _start_training(self, dataloader: DataLoader) -> None:
        source, model = source_of(dataloader), without_wrappers(self.model)
        self.check_training()
        self._unsaved = freeze_unsaved_weights(model) or self._unsaved  # `model_init` may have made another.
        refuse_weights_beside_an_adapter(model)
        if (objective := self._objective_for(source, needs_labels=True)) is not None:
            preflight.check_data(
                {"train_dataset": source, **self._validation_sources()},
                objective,
                masks_at_random(self.data_collator),
            )
        self._checkpointer.start(dataloader, ranks.from_main(source.fingerprint), model)
        self._allow_wrapping()
        self._first_token_layers = self._find_first_token_layers(source)
        self._install_head(source)
        # An adapter is saved without a config, which would name the classes.
        task: Json = (
            {"classes": classes_of(model)} if hasattr(model, "peft_config") and not model.can_generate() else {}
        )
        if resumed := Record.find(self._checkpointer.resumed_from):
            task |= resumed.age
        task["settings"] = settings_to_keep(self.args)
        if self._head is not None:
            task["head"] = self._head.origin
        prior = None if self.prior is None else self.prior.numpy()
        head_temperature = self._head.head.temperature if self._head else None
        self._saver.update(
            Record(self._objective_settings(), prior, None, head_temperature, task=task), weights_changed=True
        )
        if self._head is not None and not self.shows_plan:
            logger.info(f"The head has a temperature: {self.record.head_in_words}.")
        mark_as_trained(model, self.record)
        self._evaluator.forget()
        self._is_training = True
        has_count = hasattr(self.model, "num_parameters")
        self._weights_in_flops = self.model.num_parameters(exclude_embeddings=True) if has_count else 0
        if objective is not None and not self._loss_is_custom:
            self.args.logging_nan_inf_filter = False  # The guard does its work, without waiting for the device.

    def _find_first_token_layers(self, source: Source) -> list[nn.Linear]:
        """Only where the loss is known to need nothing but the logits."""
        behaviour = self._objective and self._objective.behaviour
        if not behaviour or not behaviour.one_label_per_row or behaviour.needs_labels or behaviour.auxiliary_weights:
            return []
        if self._loss_is_custom or self._setup.is_split or not self._setup.has_own_kernels(self.model):
            return []
        batch = without_labels(self._on_device(source.first_batch()))
        return first_token_layers(without_wrappers(self.model), batch) if "position_ids" not in batch else []

    def _install_head(self, source: Source) -> None:
        if not self.args.head_temperature:
            return
        checkpoint = self._checkpointer.resumed_from
        if self._head is None:
            # Random crops and flips would make the classes look harder to tell apart than they are.
            if without_augmentation(self.data_collator) is not self.data_collator:
                source = Source(source.dataset, without_augmentation(self.data_collator))
            with self._setup.whole():
                swap = HeadSwap(without_wrappers(self.model), self.args, source)
                if checkpoint is None:
                    swap.start(ranks.from_main(lambda: swap.start_for(source, self.head_sample)))
                swap.install()
            self._head, self.head_sample = swap, None
        if checkpoint is not None:
            self._head.resume(checkpoint)
            # The stock trainer has loaded the folded weights by now. It loads a sharded model's later, head and all.
            if not self._setup.is_split:
                self._head.load(checkpoint)

    def _prepare_for_training(self, max_steps: int, train_dataloader: DataLoader, *args: Any, **kwargs: Any) -> object:
        """The stock trainer wraps the model and makes the optimiser in here."""
        self._held_for_training.close()  # `auto_find_batch_size` starts over.
        self.graphs = GraphedTraining(self.args)
        self._held_for_training.callback(self.graphs.close)
        self._choose_graphs(max_steps, train_dataloader)
        with (
            self.graphs.wrapping(),
            self._fit_for_fsdp(),
            sharding.keeping_optimised_weights(self.accelerator, self.model),
        ):
            prepared = super()._prepare_for_training(max_steps, train_dataloader, *args, **kwargs)
        drop_hub_kernels_that_fail(self.model)
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # Inside Accelerate's wrapper.
        if not (self._setup.is_split or self.is_model_parallel):
            self._held_for_training.enter_context(self._guard.braking(optimizer, self.args.device))
        self.graphs.take_over(optimizer, self.model_wrapped)
        return prepared

    def _choose_graphs(self, max_steps: int, loader: DataLoader) -> None:
        args, objective = self.args, self._objective
        batches = (max_steps - self.state.global_step) * args.gradient_accumulation_steps
        obstacle = obstacle_in_run(args, batches)
        if not obstacle:  # A logger may have put its hooks on one rank alone.
            obstacle = next(
                filter(None, ranks.all_gather_object(obstacle_in_setup(self._setup, objective) or _own_step(self))), ""
            )
        if obstacle or objective is None:
            self.graphs.refuse(obstacle)
        else:
            with self._ready_for_inference():
                source, budget = source_of(loader), token_budget_of(loader)
                self.graphs.rehearse(self.model, objective, source, budget, self._train_batch_size)
            self._allow_wrapping()
        if is_cuda(args.device) and not self.shows_plan:
            logger.info(f"Training steps: {self.graphs.in_words}.")

    def _allow_wrapping(self) -> None:
        """Evaluating marks a model as prepared. Accelerate would then leave it out of DDP, or not compile it."""
        lacks_ddp = self.args.world_size > 1 and not ranks.shares_gradients(self.model_wrapped)
        lacks_compiling = (
            self.args.torch_compile and self.model_wrapped is self.model and not is_compiled_module(self.model)
        )
        if (lacks_ddp or lacks_compiling) and not is_sharded(self.model):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _fit_for_fsdp(self) -> AbstractContextManager[None]:
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        return sharding.each_weight_in_one_unit(
            self.model, plugin, getattr(self.model, "_no_split_modules", None) or ()
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        is_new = self.optimizer is None
        # Checkpoints of the stock trainer and of earlier releases have a place for these in the optimiser's state.
        with unfrozen(self.model, self._unsaved):
            optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.head_learning_rate is not None:
            give_own_rate(optimizer, head_parameters(base_model(self.model)), self.args.head_learning_rate)
        return optimizer

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # At a limit of 1 it would delete every folder named like a checkpoint, whoever wrote it.
        with overridden(self.args, save_total_limit=None):
            return super()._finalize_training(*args, **kwargs)

    def _end_training(self, trial: Trial) -> int:
        """Returns the step that the final weights are of."""
        state = self.state
        is_restored = self.args.load_best_model_at_end and state.best_model_checkpoint is not None
        step = step_of(Path(state.best_model_checkpoint)) if is_restored else state.global_step
        if self.args.average_checkpoints:
            own = ranks.from_main(lambda: self._checkpointer.own_checkpoints(self._run_folder(trial)))
            average(self.model, own, step, self.args.average_checkpoints, self._load_from_checkpoint)
        self._guard.check_weights(self.model, state.global_step, self.args.device)
        return step

    def _remove_head(self) -> None:
        """A sharded model keeps it, and is folded whenever it is saved."""
        if self._head is not None and not self._setup.is_split:
            self._head.remove()
            # These hold the parameters of the head that is gone.
            self._head = self.optimizer = self.lr_scheduler = None
            self.model_wrapped = self.model

    def _after_training(self, trial: Trial, step: int) -> None:
        state = self.state
        self._note_smoothing(step)
        mark_as_trained(without_wrappers(self.model), self.record)
        # An average was never evaluated.
        self._evaluator.keep_from_training(state.log_history, -1 if self.args.average_checkpoints else step)
        if self._stepper.steering is not None and has_length(self.eval_dataset):
            self.update_record(
                task=self.record.task | {"steered_rows": [self._stepper.steering.rows, len(self.eval_dataset)]}
            )
        if self.args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self.update_record(task=self.record.task | {"checkpoint_picked_on_validation": True})
        self._uploads.wait()
        self._checkpointer.drop_old(self._run_folder(trial), state.best_model_checkpoint, is_over=True)

    def _note_smoothing(self, steps_taken: int) -> None:
        self.update_record(smoothing=self._stepper.smoothing_at(steps_taken - 1, self.state.max_steps))

    def hyperparameter_search(
        self, hp_space: Callable | None = None, compute_objective: Callable | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        usual = partial(self._evaluator.search_objective, has_own_loss=self._loss_is_custom)
        return super().hyperparameter_search(hp_space, compute_objective or usual, *args, **kwargs)

    # A training step.

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if self._is_training and self.state.global_step >= self.state.max_steps:
            # Resumed from the last step's checkpoint. The stock loop would take one step too many.
            self.control.should_training_stop = True
            return [], None
        if self._objective is None or self.compute_loss_func is not None:
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        else:
            replay = self.graphs.replay  # It pads a batch on the host, and copies it to where its graph reads.
            batches, count = self._stepper.next_update(
                epoch_iterator, num_batches, self._objective, device if replay is None else None
            )
            if replay is not None:
                replay.inspect(batches)
            if batches and self._is_training and self._stepper.steers_at(self.state.global_step):
                self._stepper.steer(self._validation_sources(), self._objective, self.state, self._measure_to_steer)
        self._checkpointer.note_batches(len(batches))
        return batches, count

    def _measure_to_steer(self, rows: Source) -> tuple[float, float, int]:
        assert self._objective is not None
        over_targets = partial(self._over_targets, rows, self._objective)
        return with_smaller_batches(self.args, partial(confidence_and_accuracy, over_targets))

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        if (replay := self.graphs.before_pass(self._stepper.starts_update)) is not None:
            assert num_items_in_batch is not None
            return self._replayed_step(replay, inputs, num_items_in_batch)
        # Left to the stock guess unless our `compute_loss` runs: a subclass may have replaced it.
        self.loss_is_scaled_for_ga: bool | None = getattr(type(self), "loss_is_scaled_for_ga", None)
        self._own_loss_was_used, labels = False, inputs.get("labels")
        attention = nullcontext() if self._stepper.has_one_shape(inputs) else without_cudnn_attention()
        with attention, self._setup.kernels(model, self._first_token_layers):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._own_loss_was_used and self._loss_is_custom:
            self._note_foreign_loss()
        # Other losses than ours are NaN on a batch without targets, and harmless.
        if self._own_loss_was_used or not (isinstance(labels, Tensor) and (labels == IGNORE_INDEX).all()):
            self._guard.note_loss(loss)
        return loss if self._loss_is_custom or self._objective is None else self._guard.loggable(loss)

    def _replayed_step(self, replay: Replay, batch: Batch, targets_in_update: Tensor) -> Tensor:
        """In place of the stock `training_step`."""
        assert self._objective is not None
        self.optimizer.train()
        step = self._stepper.step(self._objective, batch, self.state, is_part_of_update=True)
        with without_cudnn_attention():
            inputs = prepare_model_inputs(self.model, dict(batch), self._pads_left)
            terms = replay(inputs, step, self._stepper.scale(targets_in_update))
        loss = terms.pop("loss")
        self._stepper.note_terms(terms)
        self._guard.note_loss(loss)
        return self._guard.loggable(loss)

    def _note_foreign_loss(self) -> None:
        if dropped := preflight.parts_in_use(self.args, self.teacher):
            raise InputError(
                f"{type(self).__name__}.compute_loss does not use the loss of super().compute_loss, so {dropped[0]} "
                "would do nothing. Build on that loss, put CalibMixin first among the bases, or turn it off."
            )
        if OWN_LOSS not in self.record.objective:
            self.update_record(objective=self.record.objective | {OWN_LOSS: True})

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """The smoothed loss, summed over targets and divided by `num_items_in_batch` (by default their number)."""
        objective = self._objective_for(inputs)
        if objective is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        in_step, is_counted = self._is_training and self._evaluator.current is None, num_items_in_batch is not None
        step = self._stepper.step(objective, inputs, self.state if in_step else None, is_counted)
        terms, outputs = objective.terms(model, inputs, step, return_outputs)
        logged_share = 0.0
        if in_step:
            logged_share = 1 if is_counted else 1 / self.current_gradient_accumulation_steps
        loss = self._stepper.loss(terms, num_items_in_batch, logged_share)
        self.loss_is_scaled_for_ga, self._own_loss = is_counted, loss.detach().clone()
        if loss.requires_grad:
            loss.register_hook(lambda gradient: setattr(self, "_own_loss_was_used", True))
        return (loss, outputs) if return_outputs else loss

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | None:
        """A replayed step clips in `_get_grad_norm`."""
        return super()._clip_grad_norm(model) if self.graphs.replay is None else None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        """Called once for each update, before the optimiser's step."""
        if self.graphs.replay is None:
            norm = super()._get_grad_norm(model, grad_norm)
        else:
            norm = self.graphs.finish_gradients(model)
        self._guard.note_gradient_norm(norm, self.args.device)
        return norm

    def floating_point_ops(self, inputs: Batch) -> int:
        """The stock estimate, without counting the weights again at every step."""
        if not self._is_training:
            return super().floating_point_ops(inputs)
        name = getattr(self.model, "main_input_name", "input_ids")
        return 6 * inputs[name].numel() * self._weights_in_flops if self._weights_in_flops and name in inputs else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._is_training and {"loss", "learning_rate"} <= logs.keys():
            logs = self._stepper.with_terms(logs, self.state, self._initial_global_step)
        super().log(logs, start_time)

    # Evaluation.

    def evaluate(
        self,
        eval_dataset: Examples = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **options: Any,
    ) -> dict[str, float]:
        sets = self.eval_dataset if eval_dataset is None else eval_dataset
        if not (options and isinstance(sets, dict)):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **options)
        # With several sets, the stock trainer drops the options for generating.
        metrics: dict[str, float] = {}
        for name, rows in sets.items():
            metrics |= self.evaluate(
                name if eval_dataset is None else rows, ignore_keys, f"{metric_key_prefix}_{name}", **options
            )
        return metrics

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        objective, evaluator = self._objective_for(source_of(dataloader)), self._evaluator
        loss_only = evaluator.is_loss_only(self.args, prediction_loss_only)
        stock_loop, rest = super().evaluation_loop, (description, loss_only, ignore_keys, metric_key_prefix)

        def through_stock_loop(evaluation: Evaluation) -> EvalLoopOutput:
            ordered = evaluation.ordering(self.compute_metrics if evaluator.calls_metrics else None)
            with overridden(self, gather_function=evaluation.gather, compute_metrics=ordered):
                return stock_loop(evaluation, *rest)

        with self._ready_for_inference():
            ranks.share_batch_statistics(self.model)
            if objective is None and not evaluator.generates(self.args):
                self.gather_function = self.accelerator.gather_for_metrics
                output = stock_loop(dataloader, *rest)
            else:
                given = (dataloader, objective, loss_only, metric_key_prefix, self.state.global_step)
                loop = partial(evaluator.loop, self._setup, *given, through_stock_loop)
                output = with_smaller_batches(self.args, loop)
        if not self._is_training:
            evaluator.remember(output.metrics)
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Batch,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **generation_options: Any,
    ) -> tuple[Tensor | None, Any, Any]:
        batch, stock = self._on_device(inputs), super().prediction_step
        objective = self._objective_for(batch) if has_labels(batch) else None

        def stock_step(loss_only: bool) -> tuple[Any, Any, Any, bool]:
            self._own_loss = None
            loss, predictions, labels = stock(model, dict(batch), loss_only, ignore_keys)
            is_ours = loss is not None and self._own_loss is not None and torch.equal(loss, self._own_loss)
            return loss, predictions, labels, is_ours

        foreign_step = stock_step if self._loss_is_custom or objective is None else None
        return self._evaluator.step(
            self._setup, model, batch, objective, prediction_loss_only, ignore_keys, generation_options, foreign_step
        )

    @contextmanager
    def _ready_for_inference(self) -> Iterator[None]:
        """The model on its device and under autocast, and still free to be sharded for training later.

        Before training, the stock loop would start DeepSpeed for inference, which fails, or rules training out.
        """
        accelerator = self.accelerator
        if self.is_deepspeed_enabled and self.deepspeed is None:
            with (
                without_cudnn_attention(),
                overridden(self, is_deepspeed_enabled=False),
                overridden(accelerator, _models=[self.model]),
                sharding.without_engine(self.model, self.args.device),
            ):
                yield
            return
        if not accelerator._models:
            start = time.time()
            if self.is_fsdp_enabled:
                # No layer can be put in once the model is sharded.
                if self.args.head_temperature and self.train_dataset is not None and self._head is None:
                    self.check_training()
                    self._install_head(self._source(self.train_dataset))
                with self._fit_for_fsdp():
                    self.model = self.model_wrapped = accelerator.prepare(self.model)
            else:
                accelerator.prepare_model(self.model, evaluation_mode=True)
            self.model_preparation_time = round(time.time() - start, 4)  # The stock loop reports it.
        with without_cudnn_attention():
            yield

    def _over_targets(
        self, rows: DataLoader | Source, objective: TokenObjective, of_logits: OfLogits
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        with self._ready_for_inference():
            yield from self._evaluator.over_targets(self._setup, rows, objective, of_logits)

    def score_rows(
        self,
        dataset: Examples,
        metric_key_prefix: str = "test",
        calibrated: bool = False,
        *,
        repair: Repair | None = None,
        generate: bool | None = None,
        collator: Collator | None = None,
        **generation_options: Any,
    ) -> ScoredRows:
        """`predict`, with the scores of each row's targets in place of its logits.

        Args:
            calibrated: Divide the logits by the fitted temperature, and generate nothing.
            repair: Or apply this one, as `calibrate` returns it, and generate nothing.
            generate: Whether to generate. If it is given, `predict_with_generate` and `compute_metrics` play no part.
            collator: One to use in place of the trainer's own.
        """
        if calibrated:
            if self.temperature is None:
                raise InputError("There is no fitted temperature yet. Call fit_temperature() first.")
            repair = Temperature(self.temperature)
        generate = False if repair is not None else generate
        scoring = ScoringRequest(
            repair or Repair(),
            generate,
            generate is None and self.compute_metrics is not None,
            generation_options,
            describes_model=collator is None,
        )
        with self._evaluator.scoring(scoring), overridden(self, data_collator=collator or self.data_collator):
            output = self.predict(dataset, metric_key_prefix=metric_key_prefix)
            return ScoredRows(
                output.metrics, output.predictions if self._evaluator.generates(self.args) else None, scoring.rows
            )

    def _map_batches(
        self, compute: Callable[[list[Example]], Iterable[Result]], rows: Sequence[Example], lengths: Sequence[int]
    ) -> list[Result]:
        """What `compute` says of each row, in batches of like length. The ranks share the work."""
        args = self.args
        capacity = None
        if (free := self._setup.memory_for_batches()) is not None:
            options = {"num_beams": args.generation_num_beams, "max_length": args.generation_max_length}
            capacity = Capacity.for_answering(self.model, free, options)
        sizes = np.array(lengths, np.int64)[:, None]
        batches = planned_batches(
            args, args.eval_batch_size, capacity, by_length(sizes), sizes if sizes.any() else None
        )
        # Every rank takes equally many, since a sharded model needs them all for each pass.
        batches += batches[-1:] * (-len(batches) % args.world_size)
        with self._ready_for_inference(), self._setup.kernels(self.model):
            own = batches[args.process_index :: args.world_size]
            done = retry_on_oom(lambda numbers: compute([rows[number] for number in numbers]), own)
            outputs = dict(
                tqdm(done, "Scoring", sum(map(len, own)), disable=args.disable_tqdm or args.process_index > 0)
            )
        return ranks.merged_in_order(outputs)

    def reusing_passes(self) -> AbstractContextManager[None]:
        """While the weights stay as they are, a second pass over the same rows repeats only the output layer."""
        return self._evaluator.reusing_passes(self._setup.weights_stay_in_place)

    def forget_measurements(self) -> None:
        """After the weights were changed by hand."""
        self._evaluator.forget()

    # Calibration.

    def fit_temperature(self, eval_dataset: Examples = None) -> float:
        """The temperature that gives the validation data its lowest NLL, found in a few passes without storing logits.

        It is kept in `temperature` until the next training, and saved in `calibration.json`. The weights stay as they
        are. `calibrate` does this too, and also checks that it helps.
        """
        if self.record.calibration.folded:
            logger.warning("The weights hold their repair already, so the temperature stays 1.")
            return 1.0
        self._fit(eval_dataset, None)
        assert self.temperature is not None
        logger.info(f"The temperature fitted on the validation data is {self.temperature:.4f}.")
        return self.temperature

    def calibrate(self, eval_dataset: Examples = None, method: str = "auto", fold: bool = False) -> Repair:
        """Choose a repair on the validation data, fit it, record it in `calibration.json`, and return it.

        Args:
            eval_dataset: By default the trainer's own.
            method: "auto" scores each repair, and none, on rows that it was not fitted on. Or a repair's name:
                "none", "temperature", "platt", "vector", "matrix" or "top_label".
            fold: Also write it into the weights, so that they are calibrated as they are.

        Example:
            repair = trainer.calibrate()
            print(repair.method, repair.parameters)
        """
        check_repair_name(method)
        if fold and not self.record.calibration.folded:
            preflight.check_can_fold(self._setup)
        if self.record.calibration.folded:
            logger.info(f"The weights hold {self.record.calibration.repair} already, so nothing more is fitted.")
        else:
            self._fit(eval_dataset, method)
            logger.info(f"Chosen on the validation data: {self.record.calibration.repair}.")
        if fold:
            self.fold_calibration(eval_dataset)
        return self.record.calibration.repair or Repair()

    def _validation_loader(self, eval_dataset: Examples) -> DataLoader:
        if eval_dataset is None and isinstance(self.eval_dataset, dict | None):
            raise InputError("Fitting a temperature or a repair needs one validation set. Give it as eval_dataset.")
        return self.get_eval_dataloader(eval_dataset)

    def _fit(self, eval_dataset: Examples, method: str | None) -> None:
        loader = self._validation_loader(eval_dataset)
        objective = self._objective_for(source_of(loader), needs_labels=True)
        if objective is None:
            raise InputError("A temperature needs a softmax over single labels, which this model does not have.")
        over_targets = partial(self._over_targets, loader, objective)
        with self.reusing_passes():
            fit = partial(calibrating.fitted, over_targets, self._task().outputs, method, self.record.calibration)
            calibration = with_smaller_batches(self.args, fit)
        self.update_record(calibration=calibration)

    def fold_calibration(self, dataset: Examples = None) -> None:
        """Write the recorded repair into the weights, with any adapter: in memory, and wherever they were saved.

        It is checked on a batch of `dataset`.
        """
        calibration = self.record.calibration
        if calibration.folded:
            return
        preflight.check_can_fold(self._setup)
        batch = source_of(self._validation_loader(dataset)).first_batch()
        inputs = without_labels(with_decoder_inputs(self.model, self._on_device(batch)))
        had_adapter = hasattr(self.model, "peft_config")
        self.model = self.model_wrapped = folding.merged(without_wrappers(self.model), inputs)
        repairs = calibration.foldable_repairs(self._task().head_has_bias)
        folded = folding.fold_calibration(self.model, calibration, repairs, inputs)
        if had_adapter:  # Autocast went with it.
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        saved_in = self._saver.saved_in
        self._saver.update(replace(self.record, calibration=folded), weights_changed=True)
        self._evaluator.forget()
        self._planner.forget()  # It holds a copy of any bias that follows the head.
        for folder in sorted(filter(Path.is_dir, saved_in)):
            self.save_model(str(folder), _internal_call=True)

    def save_report(self, test_dataset: Examples = None, *, task: Task | None = None, **request: Any) -> Json:
        """Write what a recipe writes into `output_dir`: the model, its repair, predictions, `report.html` and a card.

        Args:
            test_dataset: Rows that nothing was chosen on. Without them the report is on the validation data.
            task: One of your own. By default it follows from the model.
            request: The recipes' flags for what is fitted, such as `repair`, `max_error`, `coverage` or `min_recall`.

        Returns:
            What `all_results.json` holds.

        Example:
            trainer.train()
            trainer.save_report(test_rows, max_error=0.02)
        """
        if isinstance(self.eval_dataset, dict) or (self.eval_dataset is None and test_dataset is None):
            raise InputError("save_report needs one eval_dataset on the trainer, or a test_dataset, or both.")
        datasets = {"validation": self.eval_dataset, "test": test_dataset}
        datasets = {split: rows for split, rows in datasets.items() if rows is not None}
        if task is None and self._objective_for(self._source(next(iter(datasets.values()))), needs_labels=True) is None:
            raise InputError("A report needs a softmax over single labels, which this model does not have.")
        task, runner, run = task or self._task(), self.runner, Run(self.args.output_dir)
        task = task.adapted_to(runner, {name: task.decode(runner, rows) for name, rows in datasets.items()})
        splits = {name: task.decode(runner, rows) for name, rows in datasets.items()}
        draft = ReportDraft(task, splits, ThresholdRequest(**request))
        draft.check()
        with ExitStack() as held:
            with ranks.failing_together():
                if self.args.process_index == 0:
                    held.enter_context(run.locked())
                    run.files.refuse_foreign({*USUAL_NAMES["result"], *USUAL_NAMES["description"]} - {CARD_NAME})
                    run.files.remove({RESULTS_NAME, *USUAL_NAMES["result"]} - {STATE_NAME})
            self.measure_report(draft)
            return self.finish_report(draft)

    def measure_report(self, draft: ReportDraft, folds: bool = False) -> None:
        """The first half of `save_report`: save the model, choose its repair, and store each split's predictions.

        Args:
            folds: Write the repair into the weights before they are measured.
        """
        run, head = Run(self.args.output_dir), last_linear_layer(self.model)
        has_bias = not draft.task.outputs.keeps_logits or head is None or head.bias is not None
        draft.task = replace(draft.task, group_column=draft.request.group_column, head_has_bias=has_bias)
        with ranks.failing_together():
            if self.args.process_index == 0:
                run.begin()
        calibration, validation = self.record.calibration, draft.splits.get("validation")
        draft.held_a_repair = calibration.folded
        if validation is not None:
            calibration = calibration.without_promises().without_decisions()
            if calibration.threshold_rule == ThresholdRule():  # Earlier releases chose by it without being asked.
                calibration = replace(calibration, threshold_rule=None)
            if draft.repeats is None:
                draft.repeats, draft.training = repeats_in(self.runner, draft.task, validation)
        self.update_record(task=task_settings(self.record, draft.task, self.model), calibration=calibration)
        self.save_model(_internal_call=True)
        if self.state.global_step:
            self.save_state()
        with ranks.failing_together():
            if draft.training and self.args.process_index == 0:
                with run.files.saving("result", "the training rows' fingerprints") as staging:
                    write_training_fingerprints(staging, draft.training)
        with self.reusing_passes():
            if validation is not None and not draft.held_a_repair:
                logger.info("Choosing a repair on the validation data.")
                if folds or not draft.task.outputs.keeps_logits:
                    self.calibrate(dataset_for_a_repair(validation, draft.repeats), draft.request.repair)
                else:  # It is chosen from the logits that are about to be stored, which spares a pass.
                    kept = Calibration(threshold=calibration.threshold, threshold_rule=calibration.threshold_rule)
                    self.update_record(calibration=kept)
            if folds:
                self._fold_for_report(draft)
            self._saver.update(measure_splits(self.runner, draft, run, was_trained=self.state.global_step > 0))

    def _fold_for_report(self, draft: ReportDraft) -> None:
        shown = draft.reported_split
        if (temperature := self.temperature) is not None:
            draft.figures["temperature"] = temperature
            if shown == "test":
                logger.info("Measuring on the test data, before folding the repair into the weights.")
                add_views(self.runner, draft, {"unrepaired": Repair(), "calibrated": Temperature(temperature)})
        self.fold_calibration(draft.splits[shown].rows if shown else None)

    def finish_report(self, draft: ReportDraft, **card: Any) -> Json:
        """The second half: fit the promises, write the results, the page and the card, and push if asked to."""
        run = Run(self.args.output_dir)
        record = replace(self.record, task=self.record.task | {"card": self.card_facts(**card)})
        record, figures, diagram = ranks.from_main(partial(write_report, run, draft, record, self.state.log_history))
        self._saver.update(record)
        self._evaluator.results, self._evaluator.diagram = dict(figures), diagram  # For a later card, as when pushing.
        if self.args.push_to_hub and (commit := self.push_to_hub()) is not None:
            print(f"Pushed to {commit.repo_url}")
        if unmet := record.calibration.unmet:
            raise InputError(f"{unmet} The run is saved in {run.path}, without a threshold.")
        return figures

    def _task(self) -> Task:
        """The record's task if it suits what the model is trained on here, and otherwise the model's own."""
        behaviour = None if self._objective is None else self._objective.behaviour
        info, settings = ModelInfo.of(self.model, behaviour), self.record.task
        own, named = task_of_model(info, {"chat": settings.get("chat")}), task_of_model(info, settings)
        return named if self._objective is None or named.outputs.kind == own.outputs.kind else own

    # Saving and loading.

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """A ported script works out a perplexity from the loss, which smoothing makes far too high."""
        super().log_metrics(split, metrics)
        own, true = metrics.get("perplexity"), metrics.get(f"{split}_perplexity")
        if own and true and abs(own / true - 1) > 0.01:
            logger.warning(
                f"The true perplexity is {split}_perplexity, {true:.4g}. The {own:.4g} above is not one: exp("
                f"{split}_loss) includes label smoothing."
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor, `calibration.json` and the prior. A failed save spares an earlier one."""
        folder = Path(output_dir or self.args.output_dir)
        if self._is_training:
            self._note_smoothing(self.state.global_step)
        head = None if self._setup.is_split else self._head  # A sharded one is folded once it has been gathered.
        with head.folded() if head else nullcontext():
            if self._is_checkpointing:
                self._saver.write(folder, self._save_stock_model)
            else:
                model, has_processor = without_wrappers(self.model), self.processing_class is not None
                self._saver.save(folder, self._save_stock_model, model, has_processor, is_final=not self._is_training)
        if self._is_checkpointing and head and self.args.should_save:
            head.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save_stock_model(self, folder: Path) -> None:
        make_savable(without_wrappers(self.model))
        if self._is_sharded_by_hand:
            from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            self._save(str(folder), get_model_state_dict(self.model, options=options))
        else:
            with self._saving_on_each_machine():
                super().save_model(str(folder), _internal_call=True)

    def _save(self, output_dir: str | None = None, state_dict: Json | None = None) -> None:
        if self._head is None or not state_dict or not self.args.should_save:
            super()._save(output_dir, state_dict)
            return
        # A sharded model has been gathered, with its head as it trains.
        if self._is_checkpointing:
            self._head.save(Path(output_dir or self.args.output_dir), state_dict)
        with self._head.folded_in(state_dict) as weights:
            super()._save(output_dir, weights)

    def _saving_on_each_machine(self) -> AbstractContextManager[None]:
        """Despite `save_on_each_node`, `save_pretrained` would write weights on the first machine alone."""
        if not self.args.save_on_each_node or is_sharded(self.model):
            return nullcontext()
        return shadowed(base_model(self.model), should_save_on_this_rank=lambda is_main_process: is_main_process)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            with RunFolder(self.args.output_dir).saving("result", "the training log") as staging:
                self.state.save_to_json(str(staging / STATE_NAME))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        super().save_metrics(split, metrics, combined)
        if self.is_world_process_zero():
            RunFolder(self.args.output_dir).claim(
                "description", f"{split}_results.json", *([RESULTS_NAME] if combined else [])
            )

    def _save_checkpoint(self, model: nn.Module, trial: Trial) -> None:
        args, state, stock_save = self.args, self.state, super()._save_checkpoint
        folder = self._run_folder(trial)

        def write_as_stock(staging: Path) -> Path:
            with overridden(args, output_dir=str(staging), save_total_limit=None, push_to_hub=False):
                stock_save(model, trial)
                return self._run_folder(trial) / f"{PREFIX}{state.global_step}"

        steering = self._stepper.steering
        self._guard.check_weights(self.model, state.global_step, args.device)
        with overridden(self, _is_checkpointing=True):
            checkpoint = self._checkpointer.write(folder, state, write_as_stock, asdict(steering) if steering else None)
        if not self._uploads.busy:  # An upload may still be reading an older one.
            self._checkpointer.drop_old(folder, state.best_model_checkpoint)
        self._guard.stop_if_asked(checkpoint)
        may_push = args.hub_strategy != "end" and (args.hub_always_push or not self._uploads.busy)
        if args.push_to_hub and may_push and self.is_world_process_zero():
            self.callback_handler.on_push_begin(args, state, self.control)
            self._uploads.push_checkpoint(self.hub_model_id, checkpoint, args.hub_strategy.value, state.global_step)

    def _run_folder(self, trial: Trial) -> Path:
        return Path(self._get_output_dir(trial))

    def _load_from_checkpoint(self, resume_from_checkpoint: str | Path, model: nn.Module | None = None) -> None:
        load_as_stock = partial(super()._load_from_checkpoint, str(resume_from_checkpoint), model)
        self._load_weights(Path(resume_from_checkpoint), load_as_stock)

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint), super()._load_best_model)

    def _load_weights(self, checkpoint: Path, load_as_stock: Callable[[], None]) -> None:
        model, is_split = without_wrappers(self.model), self.is_deepspeed_enabled or self.is_fsdp_enabled
        head = None if is_split else self._head  # Sharded checkpoints hold the head as it trains.
        with head.folded() if head else nullcontext():
            if is_split or not load_unusual_weights(checkpoint, model):
                # Through a compiled model, every name would miss by its prefix.
                with overridden(self, model=self.model if self.is_fsdp_enabled else model):
                    load_as_stock()
        if head:
            head.load(checkpoint)

    # The Hub.

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        args = self.args
        name, private = (
            getattr(self, "hub_model_id", None) or args.hub_model_id or Path(args.output_dir).absolute().name,
            args.hub_private_repo if private is None else private,
        )
        self.hub_model_id = ranks.from_main(
            lambda: self._uploads.create_repository(name, token or args.hub_token, private)
        )

    def card_facts(self, *given: Any, **named: Any) -> Json:
        """What the record keeps for the model card. The arguments are those of the stock `create_model_card`."""
        model = base_model(self.model)
        stock = (parent.__name__ for parent in type(model).__mro__ if hasattr(transformers, parent.__name__))
        own = {
            "library": "peft" if hasattr(without_wrappers(self.model), "peft_config") else "",
            "model_class": next(stock, None),
            "model_tags": getattr(model, "model_tags", None),
            "limits": folding.limits_of_fold(model),
            "repository": self.hub_model_id or self.args.hub_model_id,
            "training": self.state.global_step and training_settings(self.args),
        }
        base = CardFacts(finetuned_from=getattr(getattr(model, "config", None), "_name_or_path", None)).public()
        stored = self.record.task.get("card", {})
        if "finetuned_from" in base and "license" not in stored:
            base |= CardFacts(license=licence_of(base["finetuned_from"])).public()
        return (
            base | stored | {name: value for name, value in own.items() if value} | CardFacts(*given, **named).public()
        )

    def create_model_card(self, *args: object, **kwargs: Any) -> None:
        """Write `README.md`: the objective, hard-label metrics, and how to load the model."""
        if self.is_world_process_zero():
            record = replace(self.record, task=self.record.task | {"card": self.card_facts(*args, **kwargs)})
            run = Run(self.args.output_dir)
            results = Results(run.path, record, figures=self._evaluator.results, calibration=record.calibration)
            with run.files.saving(
                "description", "the model card", replaces=[DIAGRAM_NAME, SECOND_CARD_NAME]
            ) as staging:
                run.write_card(staging, self._task(), results, self._evaluator.reliability_picture(), None)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        include_prior: bool = False,
        **card: Any,
    ) -> Any:
        """Save and upload the model, its processor, `calibration.json` and the model card.

        A unigram prior tells how often each token occurs in the training data, so the prior stays local. Desmoothing
        needs it, and `include_prior` uploads it too.
        """
        self.save_model(_internal_call=True)
        if self.hub_model_id is None or private:
            self.init_hf_repo(token, private)
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.create_model_card(**card)
        if not self.is_world_process_zero():
            return None
        folder = Path(self.args.output_dir)
        return self._uploads.push_run(
            self.hub_model_id, folder, commit_message, blocking, include_prior, token=token, revision=revision
        )


class CalibTrainer(CalibMixin, Seq2SeqTrainer):
    """`CalibMixin` on `Seq2SeqTrainer`. It takes the place of that or of `Trainer`, for any kind of model.

    It takes the arguments of both stock trainers, and those of `CalibMixin`.

    Example:
        args = CalibArguments("out", smoothing_schedule="auto")
        trainer = CalibTrainer(model, args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
        trainer.train()
        trainer.save_report()
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: Examples = None,
        eval_dataset: Examples = None,
        processing_class: Processor = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        preprocess_logits_for_metrics: Callable[[ModelOutput, Tensor], ModelOutput] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type, Json] | None = None,
        prior: Tensor | None = None,
        teacher: nn.Module | None = None,
        teacher_processing_class: Processor = None,
    ) -> None:
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise InputError("Both optimizers and optimizer_cls_and_kwargs are set. Keep one of them.")
        super().__init__(
            model=model,
            args=completed(args),
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            prior=prior,
            teacher=teacher,
            teacher_processing_class=teacher_processing_class,
        )
        # `Seq2SeqTrainer` has no such argument, though `Trainer` does.
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs


def _own_step(trainer: Trainer) -> str:
    """Why a replay would skip code of a subclass, if it would."""
    for kind in type(trainer).__mro__:
        own = [name for name in _STEP_METHODS if name in vars(kind)]
        if own and kind is not Trainer and not kind.__module__.startswith("hf_calib."):
            return f"{kind.__name__} has its own {own[0]}"
    return next((f"the trainer's {name} was replaced" for name in _STEP_METHODS if name in vars(trainer)), "")
