"""The stock trainer's hooks. Each hands over to a part."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import base_model, forward_arguments, without_wrappers
from hf_calib.errors import InputError
from hf_calib.io.checkpoints import STATE_NAME
from hf_calib.io.folder import RESULTS_NAME, SECOND_CARD_NAME, RunFolder
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import has_labels
from hf_calib.modeling.features import give_own_rate
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.modeling.head import head_parameters
from hf_calib.modeling.head_swap import HeadSwap, Sample
from hf_calib.modeling.trials import overridden
from hf_calib.reporting.card import DIAGRAM_NAME
from hf_calib.reporting.results import Results
from hf_calib.run import ranks
from hf_calib.run.finish import write_card
from hf_calib.run.hub import Uploads
from hf_calib.trainer import averaging, machines, preflight
from hf_calib.trainer.arguments import completed, show_messages
from hf_calib.trainer.calibrator import CalibratingTrainer
from hf_calib.trainer.checkpointer import Checkpointer
from hf_calib.trainer.devices import explaining_memory, with_smaller_batches
from hf_calib.trainer.evaluation import Evaluation
from hf_calib.trainer.evaluator import Evaluator
from hf_calib.trainer.graphs.training import GraphedTraining
from hf_calib.trainer.guard import Guard
from hf_calib.trainer.loaders import training_loader
from hf_calib.trainer.objectives.teacher import Teacher
from hf_calib.trainer.planner import Planner
from hf_calib.trainer.precision import keep_master_weights
from hf_calib.trainer.saver import Saver, record_of
from hf_calib.trainer.stepper import Stepper
from hf_calib.trainer.upstream import source_of


class CalibMixin(CalibratingTrainer):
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
        self._head_sample: Sample | None = None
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
        self._graphs = GraphedTraining(self.args)
        self._saver = Saver(record_of(without_wrappers(self.model)), self.args.should_save)
        if teacher is not None:
            self.teacher = Teacher(teacher, teacher_processing_class, self.processing_class, self.args)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        keep_master_weights(model, self.args)
        if getattr(self.args, "generation_config", None) is not None and hasattr(self, "load_generation_config"):
            model.generation_config = self.load_generation_config(self.args.generation_config)
        if isinstance(getattr(self, "data_collator", None), CalibCollator):
            self.data_collator.fit_to(model)
        return model

    @property
    def _loss_is_custom(self) -> bool:
        return self.compute_loss_func is not None or type(self).compute_loss is not CalibMixin.compute_loss

    # Training.

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: list[str] | None = None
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

    def get_train_dataloader(self) -> DataLoader:
        stock = super().get_train_dataloader()
        objective = self._objective_for(source_of(stock), needs_labels=True)
        is_our_loss = objective is not None and not self._loss_is_custom
        loader = training_loader(self, stock, self._rows_per_batch, is_our_loss)
        if is_our_loss and self.is_in_train and isinstance(loader, DataLoaderShard):
            loader.device = None  # `get_batch_samples` sends each batch on, once it has counted its targets.
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset:
            return super().get_eval_dataloader(eval_dataset)
        # With persistent workers, the stock trainer would hand out the loader of whichever rows it met first.
        with overridden(self.args, dataloader_persistent_workers=False):
            return super().get_eval_dataloader(eval_dataset)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        return super().get_resumed_dataloader(dataloader, self._checkpointer.batches_to_skip(num_batches))

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[Any, ...]:
        # The last public step before the model is wrapped, and reached also where a subclass builds the loader.
        self._start_training(dataloader)
        values = super().set_initial_training_values(args, dataloader)
        averaging.check_enough_checkpoints(args, epochs=values[0], max_steps=values[-1])
        return values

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
            replay = self._graphs.replay  # It pads a batch on the host, and copies it to where its graph reads.
            batches, count = self._stepper.next_update(
                epoch_iterator, num_batches, self._objective, device if replay is None else None
            )
            if replay is not None:
                replay.inspect(batches)
            if batches and self._is_training and self._stepper.steers_at(self.state.global_step):
                self._stepper.steer(self._validation_sources(), self._objective, self.state, self._measure_to_steer)
        self._checkpointer.note_batches(len(batches))
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if (replay := self._graphs.before_pass(self._stepper.starts_update)) is not None:
            return self._replayed_step(replay, inputs, num_items_in_batch)
        # Left to the stock guess unless our `compute_loss` runs: a subclass may have replaced it.
        self.loss_is_scaled_for_ga: bool | None = getattr(type(self), "loss_is_scaled_for_ga", None)
        self._own_loss_was_used, labels = False, inputs.get("labels")
        attention = nullcontext() if self._stepper.has_one_shape(inputs) else without_cudnn_attention()
        with attention, self._kernels(model, self._first_token_layers):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._own_loss_was_used and self._loss_is_custom:
            self._note_foreign_loss()
        # Other losses than ours are NaN on a batch without targets, and harmless.
        if self._own_loss_was_used or not (isinstance(labels, Tensor) and (labels == IGNORE_INDEX).all()):
            self._guard.note_loss(loss)
        return loss if self._loss_is_custom or self._objective is None else self._guard.loggable(loss)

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

    def floating_point_ops(self, inputs: Any) -> int:
        """The stock estimate, without counting the weights again at every step."""
        if not self._is_training:
            return super().floating_point_ops(inputs)
        name = getattr(self.model, "main_input_name", "input_ids")
        return 6 * inputs[name].numel() * self._weights_in_flops if self._weights_in_flops and name in inputs else 0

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
                loop = partial(evaluator.loop, dataloader, objective, loss_only, metric_key_prefix, through_stock_loop)
                output = with_smaller_batches(self.args, loop)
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

    # Saving.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor, `calibration.json` and the prior. A failed save spares an earlier one."""
        folder = Path(output_dir or self.args.output_dir)
        if self._is_training:
            self._note_smoothing(self.state.global_step)
        head = None if sharding.is_split(self) else self._head  # A sharded one is folded once it has been gathered.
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

    def save_state(self) -> None:
        if self.is_world_process_zero():
            with RunFolder(self.args.output_dir).saving("result", "the training log") as staging:
                self.state.save_to_json(str(staging / STATE_NAME))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        super().save_metrics(split, metrics, combined)
        if self.is_world_process_zero():
            RunFolder(self.args.output_dir).claim("description", f"{split}_results.json", *[RESULTS_NAME] * combined)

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
            record = replace(self.record, task=self.record.task | {"card": self.card_facts(*args, **kwargs)})
            folder = RunFolder(self.args.output_dir)
            results = Results(folder.path, record, figures=self._evaluator.results, calibration=record.calibration)
            with folder.saving("description", "the model card", replaces=[DIAGRAM_NAME, SECOND_CARD_NAME]) as staging:
                write_card(staging, folder, self._task(), results, self._evaluator.reliability_picture(), None)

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
