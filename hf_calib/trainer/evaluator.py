"""Evaluation and prediction: what a pass is asked for, and each of its steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective

from hf_calib.calibration.repairs.base import Repair
from hf_calib.data.models import is_seq2seq, without_wrappers
from hf_calib.data.source import Source
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.scores import Scores, TargetScorer
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import has_labels, predicts_tokens
from hf_calib.modeling.generation import at_stock_width, generate, padding_token
from hf_calib.modeling.memory import Capacity
from hf_calib.modeling.trials import observing, overridden
from hf_calib.reporting.plots import reliability_diagram
from hf_calib.run import ranks
from hf_calib.trainer.devices import memory_for_batches
from hf_calib.trainer.evaluation import Evaluation, stock_predictions
from hf_calib.trainer.loaders import single_pass_loader
from hf_calib.trainer.objectives.memo import Memo
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.upstream import stock_source

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts

_MOST_KEPT_LOADERS = 4


@dataclass
class Scoring:
    """A pass that keeps each row's scores.

    Attributes:
        generates: None leaves that to `predict_with_generate`.
        calls_metrics: Whether the user's `compute_metrics` runs.
        describes_model: False where the labels are not the truth, so that the figures belong on no card.
        rows: Receives the scores.
    """

    repair: Repair
    generates: bool | None
    calls_metrics: bool
    generation_options: Mapping[str, Any]
    describes_model: bool = True
    rows: list[Scores] = field(default_factory=list)


class Evaluator:
    """It reads the trainer's model and settings, and changes none of them.

    Attributes:
        results: The metrics of the latest evaluation of each split, for as long as the weights stay as they were.
        own_keys: The metrics that we added, as opposed to the user's `compute_metrics`.
    """

    def __init__(self, trainer: TrainerParts) -> None:
        # A proxy, so that dropping the trainer frees its model at once.
        self._trainer = cast("TrainerParts", weakref.proxy(trainer))
        self._scoring: Scoring | None = None
        self.current: Evaluation | None = None
        self.own_keys: set[str] = set()
        self._memo: Memo | None = None
        self._loaders: dict[tuple[Any, ...], tuple[DataLoader, np.ndarray | None]] | None = None
        self.forget()

    def forget(self) -> None:
        self.results: dict[str, float] = {}
        self.reliability: Reliability | None = None
        self.diagram: bytes | None = None  # That of a finished report, which outranks a later evaluation's.
        self._reliability_step = 0
        self._memo = self._memo and Memo()

    @contextmanager
    def reusing_passes(self) -> Iterator[None]:
        """In here, nothing may change the weights without calling `forget`."""
        is_new = self._memo is None and sharding.weights_stay_in_place(self._trainer)
        with overridden(self, _memo=Memo()) if is_new else nullcontext():
            yield

    def reliability_picture(self) -> bytes | None:
        if self.diagram or not self.reliability:
            return self.diagram
        return reliability_diagram({"latest evaluation": self.reliability})

    def keep_from_training(self, history: list[dict[str, Any]], step: int) -> None:
        """What was measured during training describes the final weights only if it was at their step."""
        if self._reliability_step != step:
            self.reliability = None
        for entry in history:
            if entry["step"] == step:
                self.results |= {name: value for name, value in entry.items() if name.startswith("eval_")}

    @contextmanager
    def scoring(self, scoring: Scoring) -> Iterator[None]:
        with overridden(self, _scoring=scoring):
            yield

    @property
    def generates(self) -> bool:
        asked = self._scoring.generates if self._scoring else None
        return self._trainer.args.predict_with_generate if asked is None else asked

    @property
    def compute_metrics(self) -> Any:
        return self._trainer.compute_metrics if self._scoring is None or self._scoring.calls_metrics else None

    def loop(
        self,
        loader: DataLoader,
        objective: TokenObjective | None,
        loss_only: bool,
        prefix: str,
        stock_loop: Callable[[Evaluation], EvalLoopOutput],
    ) -> EvalLoopOutput:
        trainer, scoring = self._trainer, self._scoring
        pad = padding_token(trainer.processing_class, trainer.model) if self.generates else None
        planned = self._planned(
            loader, objective, self._may_sort(objective, loss_only), self.generates and not loss_only
        )
        evaluation = Evaluation(trainer.accelerator, *planned, objective, scoring is not None, pad)
        with overridden(self, current=evaluation):
            output = evaluation.finish(stock_loop(evaluation), prefix)
        self.own_keys |= evaluation.own_keys
        if scoring is not None:
            scoring.rows += evaluation.row_scores()
        if scoring is None or (scoring.describes_model and scoring.repair.method == "none"):
            self.reliability, self._reliability_step = evaluation.reliability, trainer.state.global_step
        return output

    @contextmanager
    def keeping_workers(self) -> Iterator[None]:
        """In here, under `dataloader_persistent_workers`, rows that are measured again have the same loader."""
        with overridden(self, _loaders={} if self._trainer.args.dataloader_persistent_workers else None):
            yield

    def _planned(
        self, rows: DataLoader | Source, objective: TokenObjective | None, may_sort: bool, generates: bool
    ) -> tuple[Any, Source | None, np.ndarray | None]:
        """The loader for a pass, its source, and the order of its rows. One that a subclass built stays as it is."""
        trainer, source = self._trainer, rows if isinstance(rows, Source) else stock_source(rows)
        if source is None:
            return rows, None, None
        size, sort = trainer.args.eval_batch_size, may_sort and not source.is_flattened
        capacity = self._capacity(objective, generates) if sort else None
        kept = {} if self._loaders is None else self._loaders
        # A loader holds on to its source, whose id therefore stays its own.
        key = (id(source), size, sort, generates, capacity is None)
        keeps = self._loaders is not None and len(kept) < _MOST_KEPT_LOADERS
        planned = kept.get(key) or single_pass_loader(trainer, source, size, sort, None, capacity, keeps)
        if keeps:
            kept[key] = planned
        return planned[0], source, planned[1]

    def _capacity(self, objective: TokenObjective | None, generates: bool) -> Capacity | None:
        """Another loss than ours is a mean over the batch, so its batches stay as they are."""
        trainer = self._trainer
        if objective is None or trainer._loss_is_custom or (free := memory_for_batches(trainer)) is None:
            return None
        holds_logits = not objective.is_fused and predicts_tokens(trainer.model, objective.behaviour)
        return Capacity.of(trainer.model, free, holds_logits, self._generation_options({}) if generates else None)

    def search_objective(self, metrics: dict[str, float], has_own_loss: bool) -> float:
        """The stock one would add our metrics up. Without any of the user's, it is the NLL, which compares across ε."""
        theirs = {
            name: value for name, value in metrics.items() if name not in self.own_keys and not name.endswith("_time")
        }
        losses = [
            metrics[name]
            for name in self.own_keys & metrics.keys()
            if name.endswith("_loss" if has_own_loss else "_nll")
        ]
        return default_compute_objective({"eval_loss": sum(losses)} | theirs)

    def remember(self, metrics: Mapping[str, float]) -> None:
        if self._scoring is None or self._scoring.describes_model:
            self.results |= metrics

    def is_loss_only(self, asked: bool | None) -> bool:
        if self._scoring is not None and self._scoring.generates:
            return False
        return self._trainer.args.prediction_loss_only if asked is None else asked

    def _may_sort(self, objective: TokenObjective | None, loss_only: bool) -> bool:
        """Batches of like length are faster, but only some outputs are the same whichever rows share a batch."""
        args, model = self._trainer.args, without_wrappers(self._trainer.model)
        if not args.eval_do_concat_batches or args.batch_eval_metrics or args.include_for_metrics:
            return False
        if loss_only or not (self.generates or self._wants_logits(loss_only)):
            return True
        if self.generates:
            options = self._generation_options({})
            samples = options.get("do_sample", options.get("generation_config", model.generation_config).do_sample)
            return is_seq2seq(model) and not samples
        config = getattr(model, "config", None)
        has_more = any(getattr(config, name, False) for name in ("output_hidden_states", "output_attentions"))
        return objective is not None and objective.behaviour.one_label_per_row and not has_more

    def _wants_logits(self, loss_only: bool) -> bool:
        return not (loss_only or self.generates or (self._scoring is not None and not self.compute_metrics))

    def _generation_options(self, of_step: Mapping[str, Any]) -> dict[str, Any]:
        args = self._trainer.args
        given = self._scoring.generation_options if self._scoring else of_step or self._trainer._generation_options
        options = {name: value for name, value in given.items() if value is not None}
        usual = {"num_beams": args.generation_num_beams}
        if "max_new_tokens" not in options:
            usual["max_length"] = args.generation_max_length
        return usual | options

    def step(
        self,
        model: nn.Module,
        batch: dict[str, Any],
        objective: TokenObjective | None,
        loss_only: bool,
        ignore_keys: list[str] | None,
        generation_options: Mapping[str, Any],
        stock_step: Callable[[bool], tuple[Any, Any, Any, bool]] | None,
    ) -> tuple[Tensor | None, Any, Any]:
        """`stock_step` is given where the loss is not ours alone. It also says whether ours came back unchanged."""
        trainer, generates, wants_logits = (
            self._trainer,
            self.generates and not loss_only,
            self._wants_logits(loss_only),
        )
        loss, predictions, labels, is_ours = None, None, batch.get("labels"), True
        if stock_step is not None and (has_labels(batch) or not generates):
            loss, predictions, labels, is_ours = stock_step(not wants_logits)
        if objective is not None:
            keep_logits = wants_logits and predictions is None
            with trainer._kernels(model):
                scores, outputs = objective.measure(model, batch, self._scorer(objective), keep_logits, self._memo)
            if self.current is not None:
                self.current.add(scores, batch, loss, is_ours)
            loss = scores.loss.sum() / max(1, len(scores.loss)) if loss is None else loss
            if keep_logits:
                predictions = stock_predictions(trainer.model, outputs, ignore_keys)
        if generates:
            pad = padding_token(trainer.processing_class, trainer.model)
            generated = generate(trainer.model, batch, self._generation_options(generation_options), pad)
            predictions, labels = at_stock_width(generated, trainer.model, pad), batch.get("labels")
            labels = None if labels is None else at_stock_width(labels, trainer.model, IGNORE_INDEX)
        return (loss, None, None) if predictions is None else (loss, predictions, labels)

    def _scorer(self, objective: TokenObjective) -> Callable[[Tensor, Tensor], Scores]:
        scorer = TargetScorer(self._trainer.args.label_smoothing_factor, objective.prior)
        repair = Repair() if self._scoring is None else self._scoring.repair
        if repair.method == "none":
            return scorer
        return lambda logits, labels: scorer(repair.apply_to_tensor(logits.float()), labels)

    def over_targets(
        self, rows: DataLoader | Source, objective: TokenObjective, of_logits: Callable[[Tensor, Tensor], Any]
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        """For each batch of this rank: the targets in each row, and what `of_logits` says of them, on the CPU."""
        trainer = self._trainer
        with trainer._ready_for_inference():
            planned = self._planned(rows, objective, may_sort=True, generates=False)
            model, evaluation = trainer.model, Evaluation(trainer.accelerator, *planned, objective)
            ranks.share_batch_statistics(model)
            for batch in map(trainer._on_device, evaluation):
                with observing(model), trainer._kernels(model):
                    columns, _ = objective.measure(model, batch, of_logits, memo=self._memo)
                per_row = evaluation.real_targets(objective.targets(batch))
                yield per_row, [column[: sum(per_row)].cpu() for column in columns]

    def confidence_and_accuracy(self, rows: Source, objective: TokenObjective) -> tuple[float, float, int]:
        """And the number of targets, over all ranks."""
        sums = torch.zeros(3, dtype=torch.float64)
        for _, columns in self.over_targets(rows, objective, TargetScorer()):
            scores = Scores(*columns)
            sums += sums.new_tensor(
                [scores.confidence.double().sum(), (scores.predicted == scores.label).sum(), len(scores.label)]
            )
        confidence, right, targets = torch.stack(ranks.from_all(sums)).sum(0).tolist()
        return confidence / max(1, targets), right / max(1, targets), int(targets)
