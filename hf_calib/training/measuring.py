"""The half of the trainer that measures: evaluation, prediction and the fitted temperature."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.metrics.scores import Scores, nll_derivatives, score
from hf_calib.metrics.temperature import solve_temperature
from hf_calib.training import ranks
from hf_calib.training.behaviour import has_labels
from hf_calib.training.cpu_kernels import fast_cpu_kernels
from hf_calib.training.evaluation import Evaluation, ScoredRows, stock_predictions
from hf_calib.training.generation import generate
from hf_calib.training.objective import TokenObjective
from hf_calib.training.preparation import Setup
from hf_calib.training.saving import SavingTrainer
from hf_calib.training.upstream import overridden, source_of

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    logits: Tensor
    labels: Tensor


class MeasuringTrainer(SavingTrainer):
    _setup: Setup
    _is_training = False
    _evaluation: Evaluation | None = None
    _kept_rows: list[Scores] | None = None
    _logit_divisor: float | None = None
    temperature: float | None = None
    threshold: float | None = None

    @property
    def _loss_is_custom(self) -> bool:
        raise NotImplementedError

    def _objective_for(self, source: Source, needs_labels: bool = True) -> TokenObjective | None:
        if not self._is_training:
            self._setup.update(source.first_batch(), "labels" not in source.columns, needs_labels)
        return self._setup.objective

    def _objective_for_batch(self, batch: Any) -> TokenObjective | None:
        """For a step that the user calls directly."""
        if not self._is_training and self._evaluation is None:
            self._setup.update(batch, collator_makes_labels=False, needs_labels=False)
        return self._setup.objective

    def _kernels(self, model: nn.Module) -> AbstractContextManager[None]:
        is_compiled = self.args.torch_compile or is_compiled_module(self.model) or is_compiled_module(model)
        applies = self.args.fast_cpu_kernels and self.args.device.type == "cpu" and not is_compiled
        teacher = [] if self._setup.teacher is None else [self._setup.teacher.model]
        return fast_cpu_kernels(self.model, *teacher) if applies else nullcontext()

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        objective = self._objective_for(source_of(dataloader), needs_labels=False)
        rest = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        ranks.share_batch_statistics(self.model)
        if objective is None and not self.args.predict_with_generate:
            self.gather_function = self.accelerator.gather_for_metrics
            output = super().evaluation_loop(dataloader, *rest)
        else:
            evaluation = Evaluation(self, dataloader, objective, keep_rows=self._kept_rows is not None)
            ordered = evaluation.ordering(self.compute_metrics)
            with overridden(self, _evaluation=evaluation, gather_function=evaluation.gather, compute_metrics=ordered):
                output = evaluation.finish(super().evaluation_loop(evaluation, *rest), metric_key_prefix)
            if self._kept_rows is not None:
                self._kept_rows += evaluation.row_scores()
            if self._logit_divisor is None:
                self._reliability = (self.state.global_step, evaluation.reliability)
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
        inputs = self._on_device(inputs)
        objective = self._objective_for_batch(inputs) if has_labels(inputs) else None
        generates = self.args.predict_with_generate and not prediction_loss_only
        wants_logits = not (
            generates or prediction_loss_only or (self._kept_rows is not None and not self.compute_metrics)
        )
        loss, predictions, labels = None, None, inputs.get("labels")
        if (self._loss_is_custom or objective is None) and (has_labels(inputs) or not generates):
            with overridden(self.args, predict_with_generate=False):
                loss, predictions, labels = super().prediction_step(model, dict(inputs), not wants_logits, ignore_keys)
        if objective is not None:
            keep_logits = wants_logits and predictions is None
            with self._kernels(model):
                scores, outputs = objective.measure(model, inputs, partial(self._score, objective.prior), keep_logits)
            if self._evaluation is not None:
                self._evaluation.add(scores, objective.targets(inputs), loss)
            loss = scores.loss.sum() / max(1, len(scores.loss)) if loss is None else loss
            if keep_logits:
                predictions = stock_predictions(self.model, outputs, ignore_keys)
        if generates:
            predictions = generate(self.model, inputs, generation_options or self._generation_options)
            labels = inputs.get("labels")
        return (loss, None, None) if predictions is None else (loss, predictions, labels)

    def _score(self, prior: Tensor | None, logits: Tensor, labels: Tensor) -> Scores:
        logits = logits if self._logit_divisor is None else logits.float() / self._logit_divisor
        return score(logits, labels, self.args.label_smoothing_factor, prior)

    def score_rows(
        self, dataset: Any, metric_key_prefix: str = "test", calibrated: bool = False, **generation_options: Any
    ) -> ScoredRows:
        """`predict`, with the scores of each row's targets in place of its logits.

        With `calibrated`, the logits are divided by the fitted temperature, and nothing is generated.
        """
        if calibrated and self.temperature is None:
            raise InputError("There is no fitted temperature yet. Call fit_temperature() first.")
        scores: list[Scores] = []
        generates = self.args.predict_with_generate and not calibrated
        changes = {"_logit_divisor": self.temperature, "compute_metrics": None} if calibrated else {}
        with overridden(self, _kept_rows=scores, **changes), overridden(self.args, predict_with_generate=generates):
            output = self.predict(dataset, metric_key_prefix=metric_key_prefix, **generation_options)
        return ScoredRows(output.metrics, output.predictions if generates else None, scores)

    def set_threshold(self, threshold: float) -> None:
        """Keep a binary classifier's decision threshold, to be saved in `calibration.json`."""
        self.threshold = threshold
        self._update_saved_records()

    def fit_temperature(self, eval_dataset: Any = None) -> float:
        """The temperature that gives the validation data its lowest NLL, found in a few passes without storing logits.

        It is kept in `temperature` until the next training, and saved in `calibration.json`. The weights stay as they
        are: `hf_calib.apply_calibration` applies it to a loaded model.
        """
        if eval_dataset is None and isinstance(self.eval_dataset, dict | None):
            raise InputError("fit_temperature needs one validation set. Give it as eval_dataset.")
        loader = self.get_eval_dataloader(eval_dataset)
        objective = self._objective_for(source_of(loader))
        if objective is None:
            raise InputError("A temperature needs a softmax over single labels, which this model does not have.")
        model = self._model_for_inference()
        was_training = model.training
        ranks.share_batch_statistics(model.eval())

        def over_targets(of_logits: Callable[[Tensor, Tensor], Any]) -> Iterator[list[Tensor]]:
            evaluation = Evaluation(self, loader, objective, keep_rows=False)
            for batch in map(self._on_device, evaluation):
                with self._kernels(model):
                    found, _ = objective.measure(model, batch, of_logits)
                yield [column[: sum(evaluation.real_targets(objective.targets(batch)))] for column in found]

        # A classifier's logits are small, so one pass through the model serves every step.
        kept = list(over_targets(Labelled)) if objective.behaviour.one_label_per_row else None

        def derivatives(beta: float) -> tuple[float, float]:
            at_beta, sums = partial(nll_derivatives, beta=beta), torch.zeros(3, dtype=torch.float64)
            for slopes, curvatures in over_targets(at_beta) if kept is None else starmap(at_beta, kept):
                sums += torch.stack([slopes, curvatures, torch.ones_like(slopes)]).cpu().double().sum(1)
            slope, curvature, targets = torch.stack(ranks.from_all(sums)).sum(0).tolist()
            if not targets:
                raise InputError("The validation data has no targets to fit a temperature on.")
            return slope, curvature

        try:
            self.temperature = solve_temperature(derivatives)
        finally:
            model.train(was_training)
        logger.info(f"The temperature fitted on the validation data is {self.temperature:.4f}.")
        self._update_saved_records()
        return self.temperature
