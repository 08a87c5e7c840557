"""The parts that the trainer owns, and what it does with them around a training run."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase
from transformers.trainer_utils import has_length

from hf_calib.calibration.record import Record
from hf_calib.data.collator import CalibCollator, without_augmentation
from hf_calib.data.models import as_the_model_needs, without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.io.checkpoints import checkpoint_to_resume, step_of
from hf_calib.io.folder import RunFolder
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import has_labels, without_labels
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.first_token import first_token_layers
from hf_calib.modeling.gpu_kernels import drop_hub_kernels_that_fail, without_cudnn_attention
from hf_calib.modeling.head_swap import HeadSwap, Sample
from hf_calib.modeling.memory import is_cuda
from hf_calib.modeling.trials import overridden
from hf_calib.run import ranks
from hf_calib.run.hub import Uploads
from hf_calib.trainer import averaging, counting, preflight, resuming
from hf_calib.trainer.arguments import objective_settings
from hf_calib.trainer.checkpointer import Checkpointer
from hf_calib.trainer.devices import settings_to_keep, with_smaller_batches
from hf_calib.trainer.evaluator import Evaluator
from hf_calib.trainer.graphs.obstacles import obstacle_in_trainer
from hf_calib.trainer.graphs.replay import Replay
from hf_calib.trainer.graphs.training import GraphedTraining, obstacle_in_run
from hf_calib.trainer.guard import Guard
from hf_calib.trainer.loaders import token_budget_of
from hf_calib.trainer.objectives.teacher import Teacher
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.planner import Planner
from hf_calib.trainer.saver import Saver, mark_as_trained
from hf_calib.trainer.stepper import Stepper
from hf_calib.trainer.upstream import Upstream, source_of

logger = logging.getLogger(__name__)


class TrainerParts(Upstream):
    """`CalibMixin` makes these parts, and its stock hooks hand over to them."""

    model: Any
    optimizer: Any
    _planner: Planner
    _evaluator: Evaluator
    _stepper: Stepper
    _checkpointer: Checkpointer
    _saver: Saver
    _guard: Guard
    _graphs: GraphedTraining
    _held_for_training: ExitStack
    _uploads: Uploads
    _head: HeadSwap | None
    _head_sample: Sample | None  # Of the training rows, where a recipe has their features already.
    _is_training: bool
    _is_checkpointing: bool
    _first_token_layers: Sequence[nn.Linear] = ()
    _shows_plan = False
    _weights_in_flops = 0
    teacher: Teacher | None

    @property
    def _loss_is_custom(self) -> bool:
        raise NotImplementedError

    def _choose_collator(self, was_given: bool) -> None:
        self.data_collator: Any
        is_stock_default = not was_given and type(self.data_collator) is DataCollatorWithPadding
        if is_stock_default and isinstance(self.processing_class, PreTrainedTokenizerBase):
            self.data_collator = CalibCollator(self.processing_class)
        if isinstance(self.data_collator, CalibCollator):
            self.data_collator = copy.copy(self.data_collator)  # It is about to be fitted to this model.
            self.data_collator.fit_to(without_wrappers(self.model))

    @property
    def record(self) -> Record:
        """What `calibration.json` will hold. Until it is trained, a model from a run's folder keeps that run's."""
        return self._saver.record

    def update_record(self, **parts: Any) -> None:
        """Change parts of the record, here and wherever these same weights were saved."""
        self._saver.update(replace(self.record, **parts))

    @property
    def prior(self) -> Tensor | None:
        return self._planner.prior

    @property
    def uses_fused_loss(self) -> bool:
        """False until the first training or evaluation has probed the model."""
        return self._objective is not None and self._objective.is_fused

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether the latest training replayed its steps to the end, or is doing so."""
        return not self._graphs.why_eager

    @property
    def head_temperature(self) -> float | None:
        return self.record.head_temperature

    @property
    def _objective(self) -> TokenObjective | None:
        return self._planner.objective

    def _objective_for(self, rows: Source | Any, needs_labels: bool = False) -> TokenObjective | None:
        """For a source, or for a batch that the user passes directly. Data without labels teaches nothing."""
        if self._is_training or self._evaluator.current is not None:
            return self._objective
        batch = rows.first_batch() if isinstance(rows, Source) else rows
        if (needs_labels or has_labels(batch)) and self._planner.update(batch) and self._objective is not None:
            behaviour, is_ours = self._objective.behaviour, isinstance(self.data_collator, CalibCollator)
            if is_ours:
                self.data_collator.fit_to(without_wrappers(self.model), behaviour.alignment.shifts)
            if not (is_ours and isinstance(rows, Source) and "labels" not in rows.columns):
                preflight.refuse_copying(behaviour, batch)
        return self._objective

    def _has_own_kernels(self, model: nn.Module) -> bool:
        is_compiled = self.args.torch_compile or is_compiled_module(self.model) or is_compiled_module(model)
        return self.args.fast_cpu_kernels and self.args.device.type == "cpu" and not is_compiled

    def _kernels(self, model: nn.Module, on_first_token: Sequence[nn.Module] = ()) -> AbstractContextManager[None]:
        if not self._has_own_kernels(model):
            return nullcontext()
        teacher = [] if self.teacher is None else [self.teacher.model]
        return fast_cpu_kernels(self.model, *teacher, first_token_layers=on_first_token)

    def _find_first_token_layers(self, source: Source) -> list[nn.Linear]:
        """Only where the loss is known to need nothing but the logits."""
        behaviour = self._objective and self._objective.behaviour
        if not behaviour or not behaviour.one_label_per_row or behaviour.needs_labels or behaviour.auxiliary_weights:
            return []
        if self._loss_is_custom or sharding.is_split(self) or not self._has_own_kernels(self.model):
            return []
        batch = without_labels(self._on_device(source.first_batch()))
        return first_token_layers(without_wrappers(self.model), batch) if "position_ids" not in batch else []

    def _measure_to_steer(self, rows: Source) -> tuple[float, float, int]:
        assert self._objective is not None
        return with_smaller_batches(self.args, partial(self._evaluator.confidence_and_accuracy, rows, self._objective))

    def _validation_sources(self) -> dict[str, Source]:
        if isinstance(self.eval_dataset, dict):
            return {name: source_of(self.get_eval_dataloader(name)) for name in self.eval_dataset}
        return {} if self.eval_dataset is None else {"eval_dataset": source_of(self.get_eval_dataloader())}

    @contextmanager
    def _running(self, resume: Any, trial: Any) -> Iterator[None]:
        """The parts that last for one `train()`."""
        args = self.args
        with ExitStack() as stack:
            with ranks.failing_together():
                if args.should_save and args.save_strategy != "no" and trial is None:
                    stack.enter_context(RunFolder(args.output_dir).locked())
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
            stack.enter_context(self._evaluator.keeping_workers())
            self._held_for_training = stack.enter_context(ExitStack())
            if trial is None and not self._is_sharded_by_hand:
                stack.enter_context(self._guard.catching_signals())
            yield

    @contextmanager
    def _around_wrapping(self, max_steps: int, loader: DataLoader) -> Iterator[None]:
        self._held_for_training.close()  # `auto_find_batch_size` starts over.
        self._graphs = GraphedTraining(self.args)
        self._held_for_training.callback(self._graphs.close)
        self._choose_graphs(max_steps, loader)
        with self._graphs.wrapping():
            yield
        drop_hub_kernels_that_fail(self.model)
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # Inside Accelerate's wrapper.
        if not (sharding.is_split(self) or self.is_model_parallel):
            self._held_for_training.enter_context(self._guard.braking(optimizer, self.args.device))
        self._graphs.take_over(optimizer, self.model_wrapped)

    def _choose_graphs(self, max_steps: int, loader: DataLoader) -> None:
        args, objective = self.args, self._objective
        batches = (max_steps - self.state.global_step) * args.gradient_accumulation_steps
        obstacle = obstacle_in_run(args, batches)
        if not obstacle:  # A logger may have put its hooks on one rank alone.
            obstacle = next(filter(None, ranks.from_all(obstacle_in_trainer(self, objective))), "")
        if obstacle or objective is None:
            self._graphs.refuse(obstacle)
        else:
            with self._ready_for_inference():
                source, budget = source_of(loader), token_budget_of(loader)
                self._graphs.rehearse(self.model, objective, source, budget, self._rows_per_batch)
            self._allow_wrapping()
        if is_cuda(args.device) and not self._shows_plan:
            logger.info(f"Training steps: {self._graphs.in_words}.")

    def _replayed_step(self, replay: Replay, batch: Any, targets_in_update: Tensor) -> Tensor:
        """In place of the stock `training_step`."""
        assert self._objective is not None
        self.optimizer.train()
        step = self._stepper.step(self._objective, batch, self.state, is_part_of_update=True)
        with without_cudnn_attention():
            inputs = as_the_model_needs(self.model, dict(batch), self._pads_left)
            terms = replay(inputs, step, self._stepper.scale(targets_in_update))
        loss = terms.pop("loss")
        self._stepper.note_terms(terms)
        self._guard.note_loss(loss)
        return self._guard.loggable(loss)

    @property
    def _clips_by_itself(self) -> bool:
        return self._graphs.replay is not None

    def _finish_gradients(self, model: Any, stock_norm: Callable[[], Any]) -> Any:
        norm = self._graphs.finish_gradients(model) if self._clips_by_itself else stock_norm()
        self._guard.note_gradient_norm(norm, self.args.device)
        return norm

    def _objective_settings(self) -> dict[str, Any]:
        return objective_settings(self.args, self._planner.given_prior is not None, self.teacher is not None)

    def _install_head(self, source: Source) -> None:
        if not self.args.head_temperature:
            return
        checkpoint = self._checkpointer.resumed_from
        if self._head is None:
            # Random crops and flips would make the classes look harder to tell apart than they are.
            if without_augmentation(self.data_collator) is not self.data_collator:
                source = Source(source.dataset, without_augmentation(self.data_collator))
            with sharding.whole(self):
                swap = HeadSwap(without_wrappers(self.model), self.args, source)
                if checkpoint is None:
                    swap.start(ranks.from_main(lambda: swap.start_for(source, self._head_sample)))
                swap.install()
            self._head, self._head_sample = swap, None
        if checkpoint is not None:
            self._head.resume(checkpoint)
            # The stock trainer has loaded the folded weights by now. It loads a sharded model's later, head and all.
            if not sharding.is_split(self):
                self._head.load(checkpoint)

    def _before_sharding(self) -> None:
        """An evaluation is about to shard the model, and no layer can be put in afterwards."""
        if self.args.head_temperature and self.train_dataset is not None and self._head is None:
            preflight.check_training(self)
            self._install_head(self._source(self.train_dataset))

    def _remove_head(self) -> None:
        """A sharded model keeps it, and is folded whenever it is saved."""
        if self._head is not None and not sharding.is_split(self):
            self._head.remove()
            # These hold the parameters of the head that is gone.
            self._head = self.optimizer = self.lr_scheduler = None
            self.model_wrapped = self.model

    def _as_stock_weights(self, folder: Path, gathered: Any) -> AbstractContextManager[Any]:
        if self._head is None or not gathered or not self.args.should_save:
            return nullcontext(gathered)
        if self._is_checkpointing:
            self._head.save(folder, gathered)
        return self._head.folded_in(gathered)

    def _note_smoothing(self, steps_taken: int) -> None:
        self.update_record(smoothing=self._stepper.smoothing_at(steps_taken - 1, self.state.max_steps))

    def _note_foreign_loss(self) -> None:
        if dropped := preflight.parts_in_use(self.args, self.teacher):
            raise InputError(
                f"{type(self).__name__}.compute_loss does not use the loss of super().compute_loss, so {dropped[0]} "
                "would do nothing. Build on that loss, put CalibMixin first among the bases, or turn it off."
            )
        if resuming.OWN_LOSS not in self.record.objective:
            self.update_record(objective=self.record.objective | {resuming.OWN_LOSS: True})

    def reusing_passes(self) -> AbstractContextManager[None]:
        """While the weights stay as they are, a second pass over the same rows repeats only the output layer."""
        return self._evaluator.reusing_passes()

    def forget_measurements(self) -> None:
        """After the weights were changed by hand."""
        self._evaluator.forget()

    def reusing_counts(self) -> AbstractContextManager[None]:
        return self._planner.reusing_counts()

    def _write_checkpoint(self, trial: Any, write_as_stock: Callable[[Path], Path]) -> None:
        args, state, folder, steering = self.args, self.state, self._run_folder(trial), self._stepper.steering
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

    def _load_weights(self, checkpoint: Path, load_as_stock: Callable[[], None]) -> None:
        model, is_split = without_wrappers(self.model), self.is_deepspeed_enabled or self.is_fsdp_enabled
        head = None if is_split else self._head  # Sharded checkpoints hold the head as it trains.
        with head.folded() if head else nullcontext():
            if is_split or not resuming.load_unusual_weights(checkpoint, model):
                # Through a compiled model, every name would miss by its prefix.
                with overridden(self, model=self.model if self.is_fsdp_enabled else model):
                    load_as_stock()
        if head:
            head.load(checkpoint)

    def _start_training(self, dataloader: DataLoader) -> None:
        source, model = source_of(dataloader), without_wrappers(self.model)
        preflight.check_training(self)
        if (objective := self._objective_for(source, needs_labels=True)) is not None:
            preflight.check_data(
                {"train_dataset": source, **self._validation_sources()},
                objective,
                counting.masks_at_random(self.data_collator),
            )
        self._checkpointer.start(dataloader, ranks.from_main(source.fingerprint), model)
        self._allow_wrapping()
        self._first_token_layers = self._find_first_token_layers(source)
        self._install_head(source)
        # An adapter is saved without a config, which would name the classes.
        task: dict[str, Any] = (
            {"classes": resuming.classes_of(model)}
            if hasattr(model, "peft_config") and not model.can_generate()
            else {}
        )
        if (resumed := Record.find(self._checkpointer.resumed_from)) and resumed.is_of_older_run:
            task["is_older_run"] = True
        if resumed and resumed.began_before_version_4:
            task["began_before_version_4"] = True
        task["settings"] = settings_to_keep(self.args)
        if self._head is not None:
            task["head"] = self._head.origin
        prior = None if self.prior is None else self.prior.numpy()
        head_temperature = self._head.head.temperature if self._head else None
        self._saver.update(
            Record(self._objective_settings(), prior, None, head_temperature, task=task), weights_changed=True
        )
        if self._head is not None and not self._shows_plan:
            logger.info(f"The head has a temperature: {self.record.head_in_words}.")
        mark_as_trained(model, self.record)
        self._evaluator.forget()
        self._is_training = True
        has_count = hasattr(self.model, "num_parameters")
        self._weights_in_flops = self.model.num_parameters(exclude_embeddings=True) if has_count else 0
        if objective is not None and not self._loss_is_custom:
            self.args.logging_nan_inf_filter = False  # The guard does its work, without waiting for the device.

    def _end_training(self, trial: Any) -> int:
        """Returns the step that the final weights are of."""
        state = self.state
        is_restored = self.args.load_best_model_at_end and state.best_model_checkpoint is not None
        step = step_of(Path(state.best_model_checkpoint)) if is_restored else state.global_step
        if self.args.average_checkpoints:
            own = ranks.from_main(lambda: self._checkpointer.own_checkpoints(self._run_folder(trial)))
            averaging.average(self.model, own, step, self.args.average_checkpoints, self._load_checkpoint)
        self._guard.check_weights(self.model, state.global_step, self.args.device)
        return step

    def _after_training(self, trial: Any, step: int) -> None:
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
