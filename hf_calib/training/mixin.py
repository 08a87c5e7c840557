"""All that the trainer adds, as a mixin. It answers the stock hooks, and hands the work to the parts that it owns."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.calibration.request import REPAIR_METHODS, ThresholdRequest
from hf_calib.data.collator import CalibCollator
from hf_calib.data.images import ImageCollator, without_augmentation
from hf_calib.data.models import base_model, forward_arguments, with_decoder_inputs, without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.modeling import folding
from hf_calib.modeling.behaviour import has_labels, without_labels
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.features import give_own_rate, head_parameters
from hf_calib.modeling.head_swap import HeadSwap
from hf_calib.modeling.trials import overridden
from hf_calib.objectives.teacher import Teacher
from hf_calib.objectives.tokens import TokenObjective
from hf_calib.reporting.card import Card
from hf_calib.reporting.plots import reliability_diagram
from hf_calib.storage.checkpoints import STATE_NAME, checkpoint_to_resume, step_of
from hf_calib.storage.folder import RESULTS_NAME, RunFolder
from hf_calib.training import averaging, calibrating, counting, machines, preflight, ranks, resuming, sharding
from hf_calib.training.arguments import completed, objective_settings, show_messages
from hf_calib.training.checkpointer import Checkpointer
from hf_calib.training.evaluation import Evaluation, ScoredRows
from hf_calib.training.evaluator import Evaluator, Scoring
from hf_calib.training.guard import Guard
from hf_calib.training.hub import Uploads
from hf_calib.training.loaders import training_loader
from hf_calib.training.planner import Planner
from hf_calib.training.results import report_on
from hf_calib.training.saver import Saver, mark_as_trained, record_of
from hf_calib.training.stepper import Stepper
from hf_calib.training.upstream import Upstream, source_of

logger = logging.getLogger(__name__)


class CalibMixin(Upstream):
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

    model: Any

    def __init__(
        self,
        *args: Any,
        prior: Tensor | None = None,
        teacher: nn.Module | None = None,
        teacher_processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        given = (*args, *kwargs.values())
        for value in given:
            if isinstance(value, TrainingArguments):
                ranks.check_launch(completed(value))
        self._planner = Planner(self, prior)
        self._is_training = self._is_checkpointing = False
        self._evaluator, self._uploads = Evaluator(self), Uploads()
        self._head: HeadSwap | None = None
        self._own_loss: Tensor | None = None
        self._own_loss_was_used = False
        self.teacher: Teacher | None = None
        with warnings.catch_warnings():
            # Both are about the smoothing of the base class, which does not run.
            warnings.filterwarnings("ignore", "Label smoothing is not compatible with multi-label")
            warnings.filterwarnings("ignore", "`label_smoothing_factor` is deprecated in", FutureWarning)
            super().__init__(*args, **kwargs)
        preflight.check_base_trainer(self)
        show_messages(completed(self.args))
        preflight.check_combination(self, prior, teacher)
        sharding.check_arrangement(self)
        machines.choose_writers(self.args)
        self._accept_sharding_by_hand()
        self._choose_collator(was_given=any(value is self.data_collator for value in given))
        self.label_names: list[str]
        if not self.label_names and "labels" in forward_arguments(self.model):
            self.label_names = ["labels"]
        self._uploads = Uploads(self.args.hub_token, self.args.hub_revision)
        self._stepper, self._checkpointer = Stepper(self.args), Checkpointer(self.args)
        self._guard = Guard(Path(self.args.output_dir), scales_loss=False)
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

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if getattr(self.args, "generation_config", None) is not None and hasattr(self, "load_generation_config"):
            model.generation_config = self.load_generation_config(self.args.generation_config)
        if isinstance(getattr(self, "data_collator", None), CalibCollator):
            self.data_collator.fit_to(model)
        return model

    # What is known of the model.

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
    def head_temperature(self) -> float | None:
        return self.record.head_temperature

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

    # The plan.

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
                preflight.warn_of_copying(behaviour, batch)
        return self._objective

    @property
    def _loss_is_custom(self) -> bool:
        return self.compute_loss_func is not None or type(self).compute_loss is not CalibMixin.compute_loss

    def _kernels(self, model: nn.Module) -> AbstractContextManager[None]:
        is_compiled = self.args.torch_compile or is_compiled_module(self.model) or is_compiled_module(model)
        applies = self.args.fast_cpu_kernels and self.args.device.type == "cpu" and not is_compiled
        teacher = [] if self.teacher is None else [self.teacher.model]
        return fast_cpu_kernels(self.model, *teacher) if applies else nullcontext()

    def _validation_sources(self) -> dict[str, Source]:
        if isinstance(self.eval_dataset, dict):
            return {name: source_of(self.get_eval_dataloader(name)) for name in self.eval_dataset}
        return {} if self.eval_dataset is None else {"eval_dataset": source_of(self.get_eval_dataloader())}

    # Training.

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: list[str] | None = None
    ) -> TrainOutput:
        if has_length(self.train_dataset) and len(self.train_dataset) == 0:
            raise InputError("train_dataset is empty. Give it at least one row.")
        with self._running(resume_from_checkpoint, trial):
            checkpoint = self._checkpointer.resumed_from
            output = super().train(checkpoint and str(checkpoint), trial, ignore_keys_for_eval)
            state = self.state
            is_restored = self.args.load_best_model_at_end and state.best_model_checkpoint is not None
            step = step_of(Path(state.best_model_checkpoint)) if is_restored else state.global_step
            if self.args.average_checkpoints:
                own = ranks.from_main(lambda: self._checkpointer.own_checkpoints(self._run_folder(trial)))
                averaging.average(self.model, own, step, self.args.average_checkpoints, self._load_checkpoint)
            self._guard.check_weights(self.model, state.global_step, self.args.device)
        self._note_smoothing(step)
        mark_as_trained(without_wrappers(self.model), self.record)
        # An average was never evaluated.
        self._evaluator.keep_from_training(state.log_history, -1 if self.args.average_checkpoints else step)
        if is_restored:
            self.update_record(task=self.record.task | {"checkpoint_picked_on_validation": True})
        self._uploads.wait()
        self._checkpointer.drop_old(self._run_folder(trial), state.best_model_checkpoint, is_over=True)
        return output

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
            stack.enter_context(overridden(self, _is_training=False))
            if trial is None and not self._is_sharded_by_hand:
                stack.enter_context(self._guard.catching_signals())
            yield

    def _objective_settings(self) -> dict[str, Any]:
        return objective_settings(self.args, self._planner.given_prior is not None, self.teacher is not None)

    def get_train_dataloader(self) -> DataLoader:
        stock = super().get_train_dataloader()
        objective = self._objective_for(source_of(stock), needs_labels=True)
        return training_loader(self, stock, self._rows_per_batch, objective is not None and not self._loss_is_custom)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        return super().get_resumed_dataloader(dataloader, self._checkpointer.batches_to_skip(num_batches))

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[Any, ...]:
        # The last public step before the model is wrapped, and reached also where a subclass builds the loader.
        source, model = source_of(dataloader), without_wrappers(self.model)
        if self._head is None:
            preflight.check_training(self)
        if (objective := self._objective_for(source, needs_labels=True)) is not None:
            preflight.check_data(
                {"train_dataset": source, **self._validation_sources()},
                objective,
                counting.masks_at_random(self.data_collator),
            )
        self._checkpointer.start(dataloader, ranks.from_main(source.fingerprint), model)
        self._allow_wrapping()
        self._install_head(source)
        # An adapter is saved without a config, which would name the classes.
        task: dict[str, Any] = (
            {"classes": resuming.classes_of(model)}
            if hasattr(model, "peft_config") and not model.can_generate()
            else {}
        )
        if (resumed := Record.find(self._checkpointer.resumed_from)) and resumed.is_of_older_run:
            task["is_older_run"] = True
        prior = None if self.prior is None else self.prior.numpy()
        head_temperature = self._head.head.temperature if self._head else None
        self._saver.update(
            Record(self._objective_settings(), prior, None, head_temperature, task=task), weights_changed=True
        )
        mark_as_trained(model, self.record)
        self._evaluator.forget()
        self._is_training = True
        if objective is not None and not self._loss_is_custom:
            self.args.logging_nan_inf_filter = False  # The guard does its work, without waiting for the device.
        values = super().set_initial_training_values(args, dataloader)
        averaging.check_enough_checkpoints(args, epochs=values[0], max_steps=values[-1])
        return values

    def _install_head(self, source: Source) -> None:
        if self.args.head_temperature and self._head is None:
            # Random crops and flips would make the classes look harder to tell apart than they are.
            if isinstance(self.data_collator, ImageCollator):
                source = Source(source.dataset, without_augmentation(self.data_collator))
            model, checkpoint = without_wrappers(self.model), self._checkpointer.resumed_from
            self._head = HeadSwap(model, self.args, source, checkpoint, ranks.from_main)
            self._head.install()

    def _remove_head(self) -> None:
        if self._head is not None:
            self._head.remove()
            # These hold the parameters of the head that is gone.
            self._head = self.optimizer = self.lr_scheduler = None
            self.model_wrapped = self.model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.head_learning_rate is not None:
            give_own_rate(optimizer, head_parameters(base_model(self.model)), self.args.head_learning_rate)
        return optimizer

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if self._is_training and self.state.global_step >= self.state.max_steps:
            # Resumed from the last step's checkpoint. The stock loop would take one step too many.
            self.control.should_training_stop = True
            return [], None
        if self._objective is None or self.compute_loss_func is not None:
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        else:
            batches, count = self._stepper.next_update(epoch_iterator, num_batches, self._objective)
            if batches and self._is_training and self._stepper.steers_at(self.state.global_step):
                measure = partial(self._evaluator.confidence_and_accuracy, objective=self._objective)
                self._stepper.steer(self._validation_sources(), self._objective, self.state, measure)
        self._checkpointer.note_batches(len(batches))
        return batches, count

    def _note_smoothing(self, steps_taken: int) -> None:
        self.update_record(smoothing=self._stepper.smoothing_at(steps_taken - 1, self.state.max_steps))

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        # Left to the stock guess unless our `compute_loss` runs: a subclass may have replaced it.
        self.loss_is_scaled_for_ga: bool | None = getattr(type(self), "loss_is_scaled_for_ga", None)
        self._own_loss_was_used, labels = False, inputs.get("labels")
        with self._kernels(model):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._own_loss_was_used and self._loss_is_custom:
            self._note_foreign_loss()
        # Other losses than ours are NaN on a batch without targets, and harmless.
        if self._own_loss_was_used or not (isinstance(labels, Tensor) and (labels == IGNORE_INDEX).all()):
            self._guard.note_loss(loss)
        return loss if self._loss_is_custom or self._objective is None else self._guard.loggable(loss)

    def _note_foreign_loss(self) -> None:
        if dropped := preflight.parts_in_use(self.args, self.teacher):
            raise InputError(
                f"{type(self).__name__}.compute_loss does not use the loss of super().compute_loss, so {dropped[0]} "
                "would do nothing. Build on that loss, put CalibMixin first among the bases, or turn it off."
            )
        if resuming.OWN_LOSS not in self.record.objective:
            self.update_record(objective=self.record.objective | {resuming.OWN_LOSS: True})

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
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

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._is_training and {"loss", "learning_rate"} <= logs.keys():
            logs = self._stepper.with_terms(logs, self.state, self._first_step)
        super().log(logs, start_time)

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        usual = partial(self._evaluator.search_objective, has_own_loss=self._loss_is_custom)
        return super().hyperparameter_search(hp_space, compute_objective or usual, *args, **kwargs)

    # Measuring.

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **options: Any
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
        loss_only = evaluator.is_loss_only(prediction_loss_only)
        stock_loop, rest = super().evaluation_loop, (description, loss_only, ignore_keys, metric_key_prefix)

        def through_stock_loop(evaluation: Evaluation) -> EvalLoopOutput:
            ordered = evaluation.ordering(evaluator.compute_metrics)
            with overridden(self, gather_function=evaluation.gather, compute_metrics=ordered):
                return stock_loop(evaluation, *rest)

        with self._ready_for_inference():
            ranks.share_batch_statistics(self.model)
            if objective is None and not evaluator.generates:
                self.gather_function = self.accelerator.gather_for_metrics
                output = stock_loop(dataloader, *rest)
            else:
                output = evaluator.loop(dataloader, objective, loss_only, metric_key_prefix, through_stock_loop)
        if not self._is_training:
            evaluator.remember(output.metrics)
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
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
            model, batch, objective, prediction_loss_only, ignore_keys, generation_options, foreign_step
        )

    def score_rows(
        self,
        dataset: Any,
        metric_key_prefix: str = "test",
        calibrated: bool = False,
        *,
        repair: Repair | None = None,
        generate: bool | None = None,
        collator: Any = None,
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
        scoring = Scoring(
            repair or Repair(), generate, generate is None, generation_options, describes_model=collator is None
        )
        with self._evaluator.scoring(scoring), overridden(self, data_collator=collator or self.data_collator):
            output = self.predict(dataset, metric_key_prefix=metric_key_prefix)
            return ScoredRows(output.metrics, output.predictions if self._evaluator.generates else None, scoring.rows)

    def _reusing_passes(self) -> AbstractContextManager[None]:
        """While the weights stay as they are, a second pass over the same rows repeats only the output layer."""
        return self._evaluator.reusing_passes()

    def _reusing_counts(self) -> AbstractContextManager[None]:
        return self._planner.reusing_counts()

    # Repairing.

    def fit_temperature(self, eval_dataset: Any = None) -> float:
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

    def calibrate(self, eval_dataset: Any = None, method: str = "auto", fold: bool = False) -> Repair:
        """Choose a repair on the validation data, fit it, record it in `calibration.json`, and return it.

        Args:
            eval_dataset: By default the trainer's own.
            method: "auto" scores each repair, and none, on rows that it was not fitted on. Or a repair's name:
                "none", "temperature", "platt", "vector" or "top_label".
            fold: Also write it into the weights in memory, so that what is saved next is calibrated as it is.

        Example:
            repair = trainer.calibrate()
            print(repair.method, repair.parameters)
        """
        if method not in REPAIR_METHODS:
            raise InputError(f"method is {method!r}. Choose from {', '.join(REPAIR_METHODS)}.")
        if fold and not self.record.calibration.folded:
            preflight.check_can_fold(self)
        if self.record.calibration.folded:
            logger.info(f"The weights hold {self.record.calibration.repair} already, so nothing more is fitted.")
        else:
            self._fit(eval_dataset, method)
            logger.info(f"Chosen on the validation data: {self.record.calibration.repair}.")
        if fold:
            self.fold_calibration(eval_dataset)
        return self.record.calibration.repair or Repair()

    def _validation_loader(self, eval_dataset: Any) -> DataLoader:
        if eval_dataset is None and isinstance(self.eval_dataset, dict | None):
            raise InputError("Fitting a temperature or a repair needs one validation set. Give it as eval_dataset.")
        return self.get_eval_dataloader(eval_dataset)

    def _fit(self, eval_dataset: Any, method: str | None) -> None:
        loader = self._validation_loader(eval_dataset)
        objective = self._objective_for(source_of(loader), needs_labels=True)
        if objective is None:
            raise InputError("A temperature needs a softmax over single labels, which this model does not have.")
        over_targets = partial(self._evaluator.over_targets, loader, objective)
        with self._reusing_passes():
            calibration = calibrating.fitted(over_targets, objective.behaviour, method, self.record.calibration)
        self.update_record(calibration=calibration)

    def fold_calibration(self, dataset: Any = None) -> None:
        """Write the recorded repair into the weights in memory, with any adapter. It is checked on `dataset`."""
        calibration = self.record.calibration
        if calibration.folded:
            return
        preflight.check_can_fold(self)
        batch = source_of(self._validation_loader(dataset)).first_batch()
        inputs = without_labels(with_decoder_inputs(self.model, self._on_device(batch)))
        had_adapter = hasattr(self.model, "peft_config")
        self.model = self.model_wrapped = folding.merged(without_wrappers(self.model), inputs)
        repair = folding.fold_best(self.model, [calibration.remaining_repair, *calibration.fallbacks], inputs)
        if had_adapter:  # Autocast went with it.
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        self._saver.update(replace(self.record, calibration=calibration.after_folding(repair)), weights_changed=True)
        self._evaluator.forget()
        self._planner.forget()  # It holds a copy of any bias that follows the head.

    # Saving.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor, `calibration.json` and the prior. A failed save spares an earlier one."""
        folder = Path(output_dir or self.args.output_dir)
        if self._is_training:
            self._note_smoothing(self.state.global_step)
        with self._head.folded() if self._head else nullcontext():
            if self._is_checkpointing:
                self._saver.write(folder, self._save_stock_model)
            else:
                model, has_processor = without_wrappers(self.model), self.processing_class is not None
                self._saver.save(folder, self._save_stock_model, model, has_processor, is_final=not self._is_training)
        if self._is_checkpointing and self._head and self.args.should_save:
            self._head.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def save_state(self) -> None:
        if self.is_world_process_zero():
            with RunFolder(self.args.output_dir).saving("result", "the training log") as staging:
                self.state.save_to_json(str(staging / STATE_NAME))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        super().save_metrics(split, metrics, combined)
        if self.is_world_process_zero():
            RunFolder(self.args.output_dir).claim("description", f"{split}_results.json", *[RESULTS_NAME] * combined)

    def save_report(self, test_dataset: Any = None, **request: Any) -> dict[str, Any]:
        """Write what a recipe writes into `output_dir`: the model, its repair, predictions, `report.html` and a card.

        Args:
            test_dataset: Rows that nothing was chosen on. Without them the report is on the validation data.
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
        objective = self._objective_for(self._source(next(iter(datasets.values()))), needs_labels=True)
        if objective is None:
            raise InputError("A report needs a softmax over single labels, which this model does not have.")
        return report_on(self, datasets, objective.behaviour, ThresholdRequest(**request))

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
        with self._head.folded() if self._head else nullcontext():
            if is_split or not resuming.load_unusual_weights(checkpoint, model):
                # Through a compiled model, every name would miss by its prefix.
                with overridden(self, model=self.model if self.is_fsdp_enabled else model):
                    load_as_stock()
        if self._head:
            self._head.load(checkpoint)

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

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write `README.md`: the objective, hard-label metrics, and how to load the model."""
        if self.is_world_process_zero():
            self._evaluator.remember(kwargs.get("results", {}))  # For a later card, as when pushing.
            reliability = self._evaluator.reliability
            usual: dict[str, Any] = {
                "results": self._evaluator.results,
                "repository": self.hub_model_id or self.args.hub_model_id,
            }
            if reliability is not None and "diagram" not in kwargs:
                usual["diagram"] = reliability_diagram({"latest evaluation": reliability})
            trained_with = self.args if self.state.global_step else None
            Card(*args, **usual | kwargs).write(Path(self.args.output_dir), self.model, self.record, trained_with)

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
