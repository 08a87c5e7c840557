"""Evaluation and prediction: what a pass is asked for, each of its steps, and its bookkeeping."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import find_batch_size, recursively_apply, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PreTrainedModel
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective

from hf_calib.calibration.repairs import Repair
from hf_calib.data.batching import FILLER
from hf_calib.data.models import is_seq2seq, without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.meter import CalibrationMeter, Scores, TargetScorer
from hf_calib.modeling import ranks
from hf_calib.modeling.behaviour import has_labels, own_loss_and_logits, predicts_tokens
from hf_calib.modeling.generation import at_stock_width, generate, padding_token
from hf_calib.modeling.memory import Capacity
from hf_calib.modeling.trials import observing, overridden
from hf_calib.reporting.plots import reliability_diagram
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.loaders import single_pass_loader, stock_source
from hf_calib.trainer.objectives.tokens import Memo, TokenObjective
from hf_calib.trainer.setup import Setup
from hf_calib.types import Batch, Json, ModelOutput, MutableBatch, Settings

_MOST_KEPT_LOADERS = 4

# From some targets' logits and labels, to columns with a value for each target.
OfLogits = Callable[[Tensor, Tensor], Any]


def stock_predictions(model: PreTrainedModel, outputs: ModelOutput, ignore_keys: list[str] | None) -> ModelOutput:
    """The outputs that the stock trainer hands to `compute_metrics`."""
    if ignore_keys is None:
        ignore_keys = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", ["cache"])
    if isinstance(outputs, Mapping):
        kept = tuple(value for name, value in outputs.items() if name not in (*ignore_keys, "loss"))
    else:
        kept = (
            (outputs,) if isinstance(outputs, Tensor) else tuple(outputs[own_loss_and_logits(outputs)[0] is not None :])
        )
    return kept[0] if len(kept) == 1 else kept


class Evaluation:
    """Stands in for a loader in the stock loop. It sums the metrics, and sees that each row counts once, in order."""

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Any,
        source: Source | None,
        order: np.ndarray | None,
        objective: TokenObjective | None,
        keep_rows: bool = False,
        generation_pad: int | None = None,
    ) -> None:
        """`source` is None for a loader that a subclass built. `order` is that of the rows, if they were sorted."""
        self._loader, self.dataset, self._is_our_loader = loader, loader.dataset, source is not None
        self._joins_rows = source is None or source.is_flattened
        self._places = None if order is None else np.argsort(order)
        self._accelerator, self._objective, self._keep_rows = accelerator, objective, keep_rows
        self._generation_pad, self._meter = generation_pad, CalibrationMeter()
        # Our loss over targets; the user's own loss over rows; those rows; and the batches where the two differ.
        self._loss_sums = np.zeros(4)
        self.own_keys: set[str] = set()
        self._batches: list[list[Scores]] = []
        self._rows_in_batch = self._rows_seen = 0
        self._was_scored = False
        self.reliability: Reliability | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[MutableBatch]:
        batches = iter(self._loader)
        while True:
            with ranks.failing_together():
                batch = next(batches, None)
                if self._objective and batch is not None and has_labels(batch):
                    self._objective.count_targets(batch)
            if batch is None:
                return
            self._rows_in_batch = self._real_rows(batch)
            self._rows_seen += self._rows_in_batch
            yield batch

    def _real_rows(self, batch: MutableBatch) -> int:
        """How many of the batch's first rows count. The others only keep this rank in step."""
        rows, rank = find_batch_size(batch) or 0, self._accelerator.process_index
        if self._is_our_loader:
            return 0 if batch.pop(FILLER, False) else rows
        owners = self._accelerator.gather_for_metrics(torch.full((rows,), rank, device=self._accelerator.device))
        return int((owners == rank).sum())

    def targets_per_row(self, targets: Tensor) -> list[int]:
        """The number of targets in each row of this batch that counts."""
        return (targets != IGNORE_INDEX).reshape(len(targets), -1).sum(1)[: self._rows_in_batch].tolist()

    def add(self, scores: Scores, batch: Batch, custom_loss: Tensor | None, loss_is_unchanged: bool) -> None:
        """Count a batch's scores. `loss_is_unchanged` says that an override of the loss only passed ours on."""
        assert self._objective is not None
        self._was_scored = True
        targets = self._objective.targets(batch)
        per_row = self.targets_per_row(targets)
        scores = Scores(*(column[: sum(per_row)].cpu() for column in scores))
        self._meter.add_scores(scores)
        self._loss_sums[0] += float(scores.loss.sum(dtype=torch.float64))
        if custom_loss is not None and per_row:
            self._loss_sums[1:] += (float(custom_loss) * len(per_row), len(per_row), not loss_is_unchanged)
        if self._keep_rows:
            is_joined = self._joins_rows and len(targets) == len(per_row) == 1
            sizes = _targets_of_joined_rows(targets, batch) if is_joined else per_row
            rows = zip(*(column.split(sizes) for column in scores), strict=True) if sizes else ()
            self._batches.append([Scores(*(column.clone() for column in row)) for row in rows])

    def gather(self, values: ModelOutput) -> ModelOutput:
        """This batch's outputs from all ranks, whose batches may differ in size."""
        if not self._is_our_loader:
            return self._accelerator.gather_for_metrics(values)
        if isinstance(values, Tensor) and values.ndim == 1:
            # The stock loop repeats the loss for a full batch.
            values = values[: self._rows_in_batch]
        if not ranks.is_distributed():
            return values
        parts = ranks.all_gather_object(send_to_device(values, "cpu") if self._rows_in_batch else None)
        return reduce(nested_concat, (part for part in parts if part is not None))

    def in_order(self, values: ModelOutput) -> ModelOutput:
        def reorder(array: np.ndarray) -> np.ndarray:
            if self._places is None or len(array) % len(self._places):
                return array
            # A row may have several generated sequences, which stay together.
            return array.reshape(len(self._places), -1, *array.shape[1:])[self._places].reshape(array.shape)

        return recursively_apply(reorder, values, test_type=lambda value: isinstance(value, np.ndarray))

    def predictions_in_order(self, predictions: ModelOutput) -> ModelOutput:
        if self._generation_pad is not None and isinstance(predictions, np.ndarray):
            # The stock loop joins batches of unequal width with -100, which no tokenizer decodes.
            predictions = np.where(predictions == IGNORE_INDEX, self._generation_pad, predictions)
        return self.in_order(predictions)

    def ordering(self, compute_metrics: Callable[..., dict] | None) -> Callable[..., dict] | None:
        """`compute_metrics`, wrapped so that it gets the rows in the dataset's order."""
        if compute_metrics is None:
            return None

        def on_ordered_rows(found: EvalPrediction, **options: Any) -> dict:
            rest = {name: self.in_order(getattr(found, name)) for name in ("label_ids", "inputs", "losses")}
            return compute_metrics(EvalPrediction(self.predictions_in_order(found.predictions), **rest), **options)

        return on_ordered_rows

    def finish(self, output: EvalLoopOutput, prefix: str) -> EvalLoopOutput:
        ours = {f"{prefix}_{name}": value for name, value in self._metrics().items()}
        # A name that `compute_metrics` returns stays the user's. The stock loss is a mean of batch means.
        theirs = {name: value for name, value in output.metrics.items() if not ours or name != f"{prefix}_loss"}
        self.own_keys = ours.keys() - theirs.keys()
        predictions, labels = self.predictions_in_order(output.predictions), self.in_order(output.label_ids)
        return EvalLoopOutput(predictions, labels, ours | theirs, sum(ranks.all_gather_object(self._rows_seen)))

    def _metrics(self) -> dict[str, float]:
        if not self._was_scored:
            return {}
        meters, loss_sums = zip(*ranks.all_gather_object((self._meter, self._loss_sums)), strict=True)
        merged = reduce(CalibrationMeter.merge, meters, CalibrationMeter())
        metrics, self.reliability = merged.compute(), merged.reliability()
        if not metrics["tokens"]:
            raise InputError(f"The evaluation data has no targets to measure: every label is {IGNORE_INDEX}.")
        ours, custom, rows, differing = np.sum(loss_sums, axis=0).tolist()
        return {"loss": custom / rows if differing else ours / metrics["tokens"], **metrics}

    def row_scores(self) -> list[Scores]:
        steps = zip(*ranks.all_gather_object(self._batches), strict=True)
        rows = [row for step in steps for batch in step for row in batch]
        return rows if self._places is None or not rows else [rows[place] for place in self._places]


def _targets_of_joined_rows(targets: Tensor, batch: Batch) -> list[int]:
    """A flattening collator makes one row of many, and each starts again at position 0."""
    is_real, positions = (targets != IGNORE_INDEX).flatten(), batch.get("position_ids")
    if positions is None or positions.shape != targets.shape or "attention_mask" in batch:
        return [int(is_real.sum())]
    starts = (positions[0, 1:] <= positions[0, :-1]).nonzero()[:, 0] + 1
    return [int(part.sum()) for part in is_real.tensor_split(starts.cpu())]


@dataclass
class ScoringRequest:
    """Asks a pass to keep each row's scores.

    Attributes:
        generates: None leaves that to `predict_with_generate`.
        calls_metrics: Whether the user's `compute_metrics` runs.
        describes_model: False where the labels are not the truth, so that the figures belong on no card.
        rows: Receives the scores.
    """

    repair: Repair
    generates: bool | None
    calls_metrics: bool
    generation_options: Settings
    describes_model: bool = True
    rows: list[Scores] = field(default_factory=list)


class Evaluator:
    """Runs each pass over evaluation data, and remembers what the latest ones found.

    Attributes:
        results: The metrics of the latest evaluation of each split, for as long as the weights stay as they were.
        own_keys: The metrics that we added, as opposed to the user's `compute_metrics`.
    """

    def __init__(self) -> None:
        self._scoring: ScoringRequest | None = None
        self.current: Evaluation | None = None
        self.own_keys: set[str] = set()
        self._memo: Memo | None = None
        self._loaders: dict[tuple[object, ...], tuple[DataLoader, np.ndarray | None]] | None = None
        self.forget()

    def forget(self) -> None:
        """Drop the results and the kept passes, as is due whenever the weights change."""
        self.results: dict[str, float] = {}
        self.reliability: Reliability | None = None
        self.diagram: bytes | None = None  # That of a finished report, which outranks a later evaluation's.
        self._reliability_step = 0
        self._memo = self._memo and Memo()

    @contextmanager
    def reusing_passes(self, weights_stay_in_place: bool) -> Iterator[None]:
        """In here, what reaches the head is kept for the next pass over the same rows, unless the weights are sharded.

        Nothing may change the weights without calling `forget`.
        """
        is_new = self._memo is None and weights_stay_in_place
        with overridden(self, _memo=Memo()) if is_new else nullcontext():
            yield

    def reliability_picture(self) -> bytes | None:
        if self.diagram or not self.reliability:
            return self.diagram
        return reliability_diagram({"latest evaluation": self.reliability})

    def keep_from_training(self, history: list[Json], step: int) -> None:
        """What was measured during training describes the final weights only if it was at their step."""
        if self._reliability_step != step:
            self.reliability = None
        for entry in history:
            if entry["step"] == step:
                self.results |= {name: value for name, value in entry.items() if name.startswith("eval_")}

    @contextmanager
    def scoring(self, scoring: ScoringRequest) -> Iterator[None]:
        with overridden(self, _scoring=scoring):
            yield

    def generates(self, args: CalibArguments) -> bool:
        asked = self._scoring.generates if self._scoring else None
        return args.predict_with_generate if asked is None else asked

    @property
    def calls_metrics(self) -> bool:
        return self._scoring is None or self._scoring.calls_metrics

    def loop(
        self,
        setup: Setup,
        loader: DataLoader,
        objective: TokenObjective | None,
        loss_only: bool,
        prefix: str,
        step: int,
        stock_loop: Callable[[Evaluation], EvalLoopOutput],
    ) -> EvalLoopOutput:
        """Run the stock evaluation loop over our loader, and add our metrics to its output."""
        scoring, generates = self._scoring, self.generates(setup.args)
        pad = padding_token(setup.processing_class, setup.model) if generates else None
        may_sort = self._may_sort(setup, objective, loss_only)
        planned = self._planned(setup, loader, objective, may_sort, generates and not loss_only)
        evaluation = Evaluation(setup.accelerator, *planned, objective, scoring is not None, pad)
        with overridden(self, current=evaluation):
            output = evaluation.finish(stock_loop(evaluation), prefix)
        self.own_keys |= evaluation.own_keys
        if scoring is not None:
            scoring.rows += evaluation.row_scores()
        if scoring is None or (scoring.describes_model and scoring.repair.method == "none"):
            self.reliability, self._reliability_step = evaluation.reliability, step
        return output

    @contextmanager
    def keeping_workers(self, are_persistent: bool) -> Iterator[None]:
        """In here, under `dataloader_persistent_workers`, rows that are measured again have the same loader."""
        with overridden(self, _loaders={} if are_persistent else None):
            yield

    def _planned(
        self, setup: Setup, rows: DataLoader | Source, objective: TokenObjective | None, may_sort: bool, generates: bool
    ) -> tuple[Any, Source | None, np.ndarray | None]:
        """The loader for a pass, its source, and the order of its rows. One that a subclass built stays as it is."""
        source = rows if isinstance(rows, Source) else stock_source(rows)
        if source is None:
            return rows, None, None
        size, sort = setup.args.eval_batch_size, may_sort and not source.is_flattened
        capacity = self._capacity(setup, objective, generates) if sort else None
        kept = {} if self._loaders is None else self._loaders
        # A loader holds on to its source, whose id therefore stays its own.
        key = (id(source), size, sort, generates, capacity is None)
        keeps = self._loaders is not None and len(kept) < _MOST_KEPT_LOADERS
        planned = kept.get(key) or single_pass_loader(setup, source, size, sort, None, capacity, keeps)
        if keeps:
            kept[key] = planned
        return planned[0], source, planned[1]

    def _capacity(self, setup: Setup, objective: TokenObjective | None, generates: bool) -> Capacity | None:
        """How much a batch may hold in the free memory. None keeps fixed batches, as a loss that is not ours needs."""
        if objective is None or setup.loss_is_custom or (free := setup.memory_for_batches()) is None:
            return None
        holds_logits = not objective.is_fused and predicts_tokens(setup.model, objective.behaviour)
        return Capacity.of(setup.model, free, holds_logits, self._generation_options(setup, {}) if generates else None)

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

    def is_loss_only(self, args: CalibArguments, asked: bool | None) -> bool:
        if self._scoring is not None and self._scoring.generates:
            return False
        return args.prediction_loss_only if asked is None else asked

    def _may_sort(self, setup: Setup, objective: TokenObjective | None, loss_only: bool) -> bool:
        """Batches of like length are faster, but only some outputs are the same whichever rows share a batch."""
        args, model = setup.args, without_wrappers(setup.model)
        if not args.eval_do_concat_batches or args.batch_eval_metrics or args.include_for_metrics:
            return False
        if loss_only or not (self.generates(args) or self._wants_logits(args, loss_only)):
            return True
        if self.generates(args):
            options = self._generation_options(setup, {})
            samples = options.get("do_sample", options.get("generation_config", model.generation_config).do_sample)
            return is_seq2seq(model) and not samples
        config = getattr(model, "config", None)
        has_more = any(getattr(config, name, False) for name in ("output_hidden_states", "output_attentions"))
        return objective is not None and objective.behaviour.one_label_per_row and not has_more

    def _wants_logits(self, args: CalibArguments, loss_only: bool) -> bool:
        return self.calls_metrics and not (loss_only or self.generates(args))

    def _generation_options(self, setup: Setup, of_step: Settings) -> Json:
        args = setup.args
        given = self._scoring.generation_options if self._scoring else of_step or setup.generation_options
        options = {name: value for name, value in given.items() if value is not None}
        usual = {"num_beams": args.generation_num_beams}
        if "max_new_tokens" not in options:
            usual["max_length"] = args.generation_max_length
        return usual | options

    def step(
        self,
        setup: Setup,
        model: nn.Module,
        batch: MutableBatch,
        objective: TokenObjective | None,
        loss_only: bool,
        ignore_keys: list[str] | None,
        generation_options: Settings,
        stock_step: Callable[[bool], tuple[Any, Any, Any, bool]] | None,
    ) -> tuple[Tensor | None, Any, Any]:
        """The trainer's `prediction_step`: a batch's loss, predictions and labels.

        `stock_step` is given where the loss may not be ours. It returns those three, and whether the loss is ours.
        """
        generates = self.generates(setup.args) and not loss_only
        wants_logits = self._wants_logits(setup.args, loss_only)
        loss, predictions, labels, loss_is_unchanged = None, None, batch.get("labels"), True
        if stock_step is not None and (has_labels(batch) or not generates):
            loss, predictions, labels, loss_is_unchanged = stock_step(not wants_logits)
        if objective is not None:
            keep_logits = wants_logits and predictions is None
            with setup.kernels(model):
                scores, outputs = objective.measure(
                    model, batch, self._scorer(setup.args, objective), keep_logits, self._memo
                )
            if self.current is not None:
                self.current.add(scores, batch, loss, loss_is_unchanged)
            loss = scores.loss.sum() / max(1, len(scores.loss)) if loss is None else loss
            if keep_logits:
                predictions = stock_predictions(setup.model, outputs, ignore_keys)
        if generates:
            pad = padding_token(setup.processing_class, setup.model)
            generated = generate(setup.model, batch, self._generation_options(setup, generation_options), pad)
            predictions, labels = at_stock_width(generated, setup.model, pad), batch.get("labels")
            labels = None if labels is None else at_stock_width(labels, setup.model, IGNORE_INDEX)
        return (loss, None, None) if predictions is None else (loss, predictions, labels)

    def _scorer(self, args: CalibArguments, objective: TokenObjective) -> Callable[[Tensor, Tensor], Scores]:
        scorer = TargetScorer(args.label_smoothing_factor, objective.prior)
        repair = Repair() if self._scoring is None else self._scoring.repair
        if repair.method == "none":
            return scorer
        return lambda logits, labels: scorer(repair.apply_to_tensor(logits.float()), labels)

    def over_targets(
        self, setup: Setup, rows: DataLoader | Source, objective: TokenObjective, of_logits: OfLogits
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        """For each batch of this rank: the targets in each row, and what `of_logits` says of them, on the CPU."""
        planned = self._planned(setup, rows, objective, may_sort=True, generates=False)
        model, evaluation = setup.model, Evaluation(setup.accelerator, *planned, objective)
        ranks.share_batch_statistics(model)
        for batch in map(setup.on_device, evaluation):
            with observing(model), setup.kernels(model):
                columns, _ = objective.measure(model, batch, of_logits, memo=self._memo)
            per_row = evaluation.targets_per_row(objective.targets(batch))
            yield per_row, [column[: sum(per_row)].cpu() for column in columns]
