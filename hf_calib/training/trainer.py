"""The trainer."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import TrainOutput, has_length

from hf_calib.data.collator import CalibCollator
from hf_calib.data.loading import FILLER
from hf_calib.data.models import forward_arguments
from hf_calib.errors import InputError
from hf_calib.reporting.record import Record
from hf_calib.training import checkpoints, preparation, ranks
from hf_calib.training.arguments import completed, smoothing_at
from hf_calib.training.loaders import training_loader
from hf_calib.training.measuring import MeasuringTrainer
from hf_calib.training.objective import Step, TokenObjective
from hf_calib.training.teacher import Teacher
from hf_calib.training.upstream import source_of


class CalibTrainer(MeasuringTrainer):
    """A `Seq2SeqTrainer` with token-level label smoothing, which reports metrics against the hard labels.

    It takes the stock arguments, and these:

    Args:
        prior: A non-negative weight for each class to smooth toward, or for a classifier a matrix with a row for each
            true class. The attribute `prior` holds it normalised, or the unigram prior once that has been counted.
        teacher: A model to distil. It is frozen, in place.
        teacher_processing_class: Its image processor or tokenizer; by default the one saved with it.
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
        teacher: nn.Module | None = None,
        teacher_processing_class: Any = None,
    ) -> None:
        args = completed(args)
        ranks.check_launch(args)
        preparation.show_messages(args)
        preparation.check_combination(args, model, compute_loss_func, prior, teacher)
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise InputError("Both optimizers and optimizer_cls_and_kwargs are set. Keep one of them.")
        if data_collator is None and isinstance(processing_class, PreTrainedTokenizerBase):
            data_collator = CalibCollator(processing_class)
        self._setup = preparation.Setup(self, prior)
        self._unlogged: dict[str, Tensor] = {}
        self._last_logged_step = self._batches_into_step = 0
        self._mean_weight = 1.0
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
        self._accept_sharding_by_hand()
        self._setup.adopt(self.model)
        if teacher is not None:
            self._setup.teacher = Teacher(teacher, teacher_processing_class, processing_class, args)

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

    @property
    def teacher(self) -> Teacher | None:
        return self._setup.teacher

    def _record(self) -> Record:
        if (earlier := self.earlier_record) is not None:
            temperatures = earlier.temperatures | ({"temperature": self.temperature} if self.temperature else {})
            return Record(earlier.objective, earlier.prior, temperatures, self.threshold or earlier.threshold)
        objective = checkpoints.objective_settings(self.args, self._setup.prior_is_given, self.teacher is not None)
        temperatures = {
            "head_temperature": self.head_temperature,
            "distill_temperature": objective.get("distill_temperature"),
            "temperature": self.temperature,
        }
        return Record(objective, self.prior, temperatures, self.threshold)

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
            self._remove_head()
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
        self._allow_wrapping()
        self._install_head(source_of(dataloader))
        self._start_training(dataloader)
        self._is_training, self._unlogged, self._last_logged_step = True, {}, 0
        self.temperature = self.threshold = self.earlier_record = None
        return super().set_initial_training_values(args, dataloader)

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
                own = sum(map(objective.count_targets, batches)), sum(map(objective.total_weight, batches))
            targets, weight = map(
                sum, zip(*(ranks.from_all(own) if self.args.average_tokens_across_devices else [own]), strict=True)
            )
            count, self._mean_weight = torch.tensor(targets, device=device), weight / targets if weight else 1.0
        self._batches_into_step = 0
        self._note_batches(len(batches))
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        # Left to the stock guess unless our `compute_loss` runs: a subclass may have replaced it.
        self.loss_is_scaled_for_ga: bool | None = getattr(type(self), "loss_is_scaled_for_ga", None)
        with self._kernels(model):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The smoothed loss, summed over targets and divided by `num_items_in_batch` (by default their number)."""
        objective = self._objective_for_batch(inputs)
        if objective is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        in_step = self._is_training and self._evaluation is None
        terms, outputs = objective.terms(
            model, inputs, self._step(objective, inputs, in_step, num_items_in_batch is not None), return_outputs
        )
        count = terms.targets if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).flatten()[0]
        # Gradients are averaged over ranks, while the count already covers all of them.
        shared = num_items_in_batch is not None and self.args.average_tokens_across_devices
        scale = (self.args.world_size if shared else 1) / count.to(terms.loss.device, terms.loss.dtype).clamp_min(1)
        loss = (terms.loss * scale).to(self.args.device)
        self.loss_is_scaled_for_ga = num_items_in_batch is not None
        if in_step:
            share = 1 if self.loss_is_scaled_for_ga else 1 / self.current_gradient_accumulation_steps
            for name, part in terms.parts.items():
                self._unlogged[name] = self._unlogged.get(name, 0) + part.detach() * scale * share
        return (loss, outputs) if return_outputs else loss

    def _step(self, objective: TokenObjective, batch: Any, in_training: bool, is_part_of_update: bool) -> Step:
        args, step = self.args, self.state.global_step
        if in_training and is_part_of_update:
            mean_weight = self._mean_weight
        else:
            mean_weight = objective.total_weight(batch) / max(1, objective.count_targets(batch)) or 1.0
        if not in_training:
            return Step(args.label_smoothing_factor, mean_weight=mean_weight)
        # Numbered as one process would meet the batches, so that ranks mix differently and resuming mixes alike.
        number, self._batches_into_step = (
            self._batches_into_step * args.world_size + args.process_index,
            self._batches_into_step + 1,
        )
        return Step(self._smoothing_at(step), (args.seed, step, number), mean_weight)

    def _smoothing_at(self, step: int) -> float:
        return smoothing_at(self.args, step, self.state.max_steps)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._unlogged and {"loss", "learning_rate"} <= logs.keys():
            steps = self.state.global_step - max(self._last_logged_step, self._first_step)
            on_ranks = ranks.from_all({name: float(total) / steps for name, total in self._unlogged.items()})
            terms = {"loss": logs["loss"]} | {name: fmean(each[name] for each in on_ranks) for name in self._unlogged}
            self._unlogged = {}
            if self.args.smoothing_schedule != "constant":
                terms["smoothing"] = self._smoothing_at(self.state.global_step - 1)
            logs, self._last_logged_step = terms | logs, self.state.global_step
        super().log(logs, start_time)
