"""The trainer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from hf_calib.data.collator import CalibCollator
from hf_calib.data.loading import FILLER
from hf_calib.data.models import forward_arguments
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.metrics.scores import Scores
from hf_calib.reporting.record import Record
from hf_calib.training import checkpoints, preparation, ranks
from hf_calib.training.arguments import completed, smoothing_at, smooths
from hf_calib.training.behaviour import has_labels
from hf_calib.training.cpu_kernels import fast_cpu_kernels
from hf_calib.training.evaluation import Evaluation, ScoredRows, stock_predictions
from hf_calib.training.generation import generate
from hf_calib.training.loaders import training_loader
from hf_calib.training.objective import TokenObjective
from hf_calib.training.saving import SavingTrainer
from hf_calib.training.upstream import overridden, source_of


class CalibTrainer(SavingTrainer):
    """A `Seq2SeqTrainer` with token-level label smoothing, which reports metrics against the hard labels.

    It takes the stock arguments, and `prior`: a non-negative weight for each class, to smooth toward. The attribute
    `prior` holds it normalised, or the unigram prior once that has been counted.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Tensor], Any] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        prior: Tensor | None = None,
    ) -> None:
        args = completed(args)
        ranks.check_launch(args)
        preparation.show_messages(args)
        if compute_loss_func is not None and smooths(args):
            raise InputError(
                "compute_loss_func replaces the loss, so label_smoothing_factor would do nothing. Set it to 0, and "
                "call smoothed_cross_entropy inside your function; or drop compute_loss_func."
            )
        if prior is not None and args.smoothing_prior != "uniform":
            raise InputError(f"Both prior= and smoothing_prior={args.smoothing_prior!r} are set. Keep one of them.")
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise InputError("Both optimizers and optimizer_cls_and_kwargs are set. Keep one of them.")
        if data_collator is None and isinstance(processing_class, PreTrainedTokenizerBase):
            data_collator = CalibCollator(processing_class)
        self._setup = preparation.Setup(self, prior)
        self._evaluation: Evaluation | None = None
        self._kept_rows: list[Scores] | None = None
        self._is_training = False
        self._unlogged_terms: list[Tensor] = []
        self._last_logged_step = 0
        super().__init__(
            model=model,
            args=args,
            # A copy, since it is about to be fitted to this model.
            data_collator=copy.copy(data_collator) if isinstance(data_collator, CalibCollator) else data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        self.label_names: list[str]
        if not self.label_names and "labels" in forward_arguments(self.model):
            self.label_names = ["labels"]
        ranks.check_arrangement(self)
        self._setup.adopt(self.model)

    @property
    def prior(self) -> Tensor | None:
        return self._setup.prior

    @property
    def uses_fused_loss(self) -> bool:
        """False until the first training or evaluation has probed the model."""
        return self._setup.objective is not None and self._setup.objective.is_fused

    @property
    def _loss_is_custom(self) -> bool:
        return self.compute_loss_func is not None or type(self).compute_loss is not CalibTrainer.compute_loss

    def _record(self) -> Record:
        return Record(checkpoints.objective_settings(self.args, self._setup.prior_is_given), self.prior)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self._setup.adopt(model)
        return model

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: list[str] | None = None
    ) -> TrainOutput:
        if has_length(self.train_dataset) and len(self.train_dataset) == 0:
            raise InputError("train_dataset is empty. Give it at least one row.")
        checkpoint = self._find_checkpoint(resume_from_checkpoint)
        if checkpoint is not None:
            self._setup.carry_over(checkpoints.prior_to_carry_over(Path(checkpoint), self._record()))
        try:
            output = super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self._is_training = False
        self._finish_training(trial)
        return output

    def get_train_dataloader(self) -> DataLoader:
        stock = super().get_train_dataloader()
        objective = self._objective_for(source_of(stock))
        return training_loader(self, stock, self._rows_per_batch, objective is not None and not self._loss_is_custom)

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[Any, ...]:
        # The last public step before the model is wrapped, and reached also where a subclass builds the loader.
        objective = self._objective_for(source_of(dataloader))
        if objective is not None:
            self._setup.check_stored_labels(source_of(dataloader))
        self._start_training(dataloader)
        self._is_training, self._unlogged_terms, self._last_logged_step = True, [], 0
        return super().set_initial_training_values(args, dataloader)

    def _objective_for(self, source: Source, needs_labels: bool = True) -> TokenObjective | None:
        if not self._is_training:
            self._setup.update(source.first_batch(), "labels" not in source.columns, needs_labels)
        return self._setup.objective

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The batches of one update, and the number of real targets in them on all ranks."""
        objective = self._setup.objective
        if self._is_training and self.state.global_step >= self.state.max_steps:
            # Resumed from the last step's checkpoint. The stock loop would take one step too many.
            self.control.should_training_stop = True
            return [], None
        if objective is None or self.compute_loss_func is not None:
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        else:
            with ranks.failing_together():
                batches = list(islice(epoch_iterator, num_batches))
                for batch in batches:
                    batch.pop(FILLER, None)
                own_count = sum(map(objective.count_targets, batches))
            counts = ranks.from_all(own_count) if self.args.average_tokens_across_devices else [own_count]
            count = torch.tensor(sum(counts), device=device)
        self._note_batches(len(batches))
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        # Left to the stock guess unless our `compute_loss` runs: a subclass may have replaced it.
        self.loss_is_scaled_for_ga: bool | None = type(self).loss_is_scaled_for_ga
        with self._kernels(model):
            return super().training_step(model, inputs, num_items_in_batch)

    def _kernels(self, model: nn.Module) -> AbstractContextManager[None]:
        is_compiled = self.args.torch_compile or is_compiled_module(self.model) or is_compiled_module(model)
        applies = self.args.fast_cpu_kernels and self.args.device.type == "cpu" and not is_compiled
        return fast_cpu_kernels(self.model) if applies else nullcontext()

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The smoothed loss, summed over targets and divided by `num_items_in_batch` (by default their number)."""
        if not self._is_training and self._evaluation is None:
            self._setup.update(inputs, collator_makes_labels=False, needs_labels=False)
        objective = self._setup.objective
        if objective is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        in_step = self._is_training and self._evaluation is None
        smoothing = self._smoothing_at(self.state.global_step) if in_step else self.args.label_smoothing_factor
        terms, outputs = objective.terms(model, inputs, smoothing, keep_logits=return_outputs)
        count = terms.count if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).flatten()[0]
        # Gradients are averaged over ranks, while the count already covers all of them.
        shared = num_items_in_batch is not None and self.args.average_tokens_across_devices
        scale = (self.args.world_size if shared else 1) / count.to(terms.nll.device, terms.nll.dtype).clamp_min(1)
        loss = ((terms.label_loss + terms.aux_loss) * scale).to(self.args.device)
        self.loss_is_scaled_for_ga = num_items_in_batch is not None
        if in_step:
            share = 1 if self.loss_is_scaled_for_ga else 1 / self.current_gradient_accumulation_steps
            logged = torch.stack([terms.nll, terms.aux_loss.detach()]) * scale * share
            self._unlogged_terms = [sum(self._unlogged_terms, logged)]
        return (loss, outputs) if return_outputs else loss

    def _smoothing_at(self, step: int) -> float:
        return smoothing_at(self.args, step, self.state.max_steps)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        objective = self._setup.objective
        if objective is not None and self._unlogged_terms and {"loss", "learning_rate"} <= logs.keys():
            steps = self.state.global_step - max(self._last_logged_step, self._first_step)
            nll, aux_loss = (torch.stack(ranks.from_all(self._unlogged_terms.pop().cpu())).mean(0) / steps).tolist()
            terms = {"loss": logs["loss"], "nll": nll}
            if objective.has_auxiliary_loss:
                terms["aux_loss"] = aux_loss
            if self.args.smoothing_schedule != "constant":
                terms["smoothing"] = self._smoothing_at(self.state.global_step - 1)
            logs, self._last_logged_step = terms | logs, self.state.global_step
        super().log(logs, start_time)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        objective = self._objective_for(source_of(dataloader), needs_labels=False)
        if objective is None and not self.args.predict_with_generate:
            self.gather_function = self.accelerator.gather_for_metrics
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        else:
            evaluation = Evaluation(self, dataloader, objective, keep_rows=self._kept_rows is not None)
            with overridden(
                self,
                _evaluation=evaluation,
                gather_function=evaluation.gather,
                compute_metrics=evaluation.ordering(self.compute_metrics),
            ):
                output = super().evaluation_loop(
                    evaluation, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
            output = evaluation.finish(output, metric_key_prefix)
            if self._kept_rows is not None:
                self._kept_rows += evaluation.row_scores()
        if not self._is_training:
            self._results |= output.metrics
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **generation_options: Any,
    ) -> tuple[Tensor | None, Any, Any]:
        if self._evaluation is None and not self._is_training:
            self._setup.update(inputs, collator_makes_labels=False, needs_labels=False)
        objective, generates = self._setup.objective, self.args.predict_with_generate and not prediction_loss_only
        wants_logits = (
            not generates and not prediction_loss_only and (self._kept_rows is None or self.compute_metrics is not None)
        )
        inputs = self._on_device(inputs)
        loss, predictions, labels = None, None, inputs.get("labels")
        is_scored = objective is not None and has_labels(inputs)
        if (self._loss_is_custom or not is_scored) and (has_labels(inputs) or not generates):
            with overridden(self.args, predict_with_generate=False):
                loss, predictions, labels = super().prediction_step(model, dict(inputs), not wants_logits, ignore_keys)
        if objective is not None and is_scored:
            keep_logits = wants_logits and predictions is None
            with self._kernels(model):
                scores, outputs = objective.scores(model, inputs, self.args.label_smoothing_factor, keep_logits)
            if self._evaluation is not None:
                self._evaluation.add(scores, objective.targets(inputs), loss)
            loss = scores.loss.sum() / max(1, len(scores.loss)) if loss is None else loss
            if keep_logits:
                predictions = stock_predictions(self.model, outputs, ignore_keys)
        if generates:
            predictions = generate(self.model, inputs, generation_options or self._generation_options)
            labels = inputs.get("labels")
        return (loss, None, None) if predictions is None else (loss, predictions, labels)

    def score_rows(self, dataset: Any, metric_key_prefix: str = "test", **generation_options: Any) -> ScoredRows:
        """`predict`, with the scores of each row's targets in place of its logits."""
        scores: list[Scores] = []
        with overridden(self, _kept_rows=scores):
            output = self.predict(dataset, metric_key_prefix=metric_key_prefix, **generation_options)
        return ScoredRows(output.metrics, output.predictions if self.args.predict_with_generate else None, scores)
