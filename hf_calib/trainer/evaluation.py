"""The bookkeeping of one pass over an evaluation set."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import find_batch_size, recursively_apply, send_to_device
from torch import Tensor
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from hf_calib.data.loading import FILLER
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.meter import CalibrationMeter
from hf_calib.metrics.scores import Scores
from hf_calib.modeling.behaviour import has_labels, own_loss_and_logits
from hf_calib.run import ranks
from hf_calib.trainer.objectives.tokens import TokenObjective


def stock_predictions(model: Any, outputs: Any, ignore_keys: list[str] | None) -> Any:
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
        self._loader, self.dataset, self._is_ours = loader, loader.dataset, source is not None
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

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        while True:
            with ranks.failing_together():
                batch = next(batches, None)
                if self._objective and has_labels(batch):
                    self._objective.count_targets(batch)  # type: ignore[arg-type]
            if batch is None:
                return
            self._rows_in_batch = self._real_rows(batch)
            self._rows_seen += self._rows_in_batch
            yield batch

    def _real_rows(self, batch: Any) -> int:
        """How many of the batch's first rows count. The others only keep this rank in step."""
        rows, rank = find_batch_size(batch) or 0, self._accelerator.process_index
        if self._is_ours:
            return 0 if batch.pop(FILLER, False) else rows
        owners = self._accelerator.gather_for_metrics(torch.full((rows,), rank, device=self._accelerator.device))
        return int((owners == rank).sum())

    def real_targets(self, targets: Tensor) -> list[int]:
        """The number of targets in each row of this batch that counts."""
        return (targets != IGNORE_INDEX).reshape(len(targets), -1).sum(1)[: self._rows_in_batch].tolist()

    def add(self, scores: Scores, batch: Any, custom_loss: Tensor | None, is_ours: bool) -> None:
        """`is_ours` says that an override of the loss only passed ours on."""
        assert self._objective is not None
        self._was_scored = True
        targets = self._objective.targets(batch)
        per_row = self.real_targets(targets)
        scores = Scores(*(column[: sum(per_row)].cpu() for column in scores))
        self._meter.add_scores(scores)
        self._loss_sums[0] += float(scores.loss.sum(dtype=torch.float64))
        if custom_loss is not None and per_row:
            self._loss_sums[1:] += (float(custom_loss) * len(per_row), len(per_row), not is_ours)
        if self._keep_rows:
            is_joined = self._joins_rows and len(targets) == len(per_row) == 1
            sizes = _targets_of_joined_rows(targets, batch) if is_joined else per_row
            rows = zip(*(column.split(sizes) for column in scores), strict=True) if sizes else ()
            self._batches.append([Scores(*(column.clone() for column in row)) for row in rows])

    def gather(self, values: Any) -> Any:
        """This batch's outputs from all ranks, whose batches may differ in size."""
        if not self._is_ours:
            return self._accelerator.gather_for_metrics(values)
        if isinstance(values, Tensor) and values.ndim == 1:
            # The stock loop repeats the loss for a full batch.
            values = values[: self._rows_in_batch]
        if not ranks.is_distributed():
            return values
        parts = ranks.from_all(send_to_device(values, "cpu") if self._rows_in_batch else None)
        return reduce(nested_concat, (part for part in parts if part is not None))

    def in_order(self, values: Any) -> Any:
        def reorder(array: np.ndarray) -> np.ndarray:
            if self._places is None or len(array) % len(self._places):
                return array
            # A row may have several generated sequences, which stay together.
            return array.reshape(len(self._places), -1, *array.shape[1:])[self._places].reshape(array.shape)

        return recursively_apply(reorder, values, test_type=lambda value: isinstance(value, np.ndarray))

    def predictions_in_order(self, predictions: Any) -> Any:
        if self._generation_pad is not None and isinstance(predictions, np.ndarray):
            # The stock loop joins batches of unequal width with -100, which no tokenizer decodes.
            predictions = np.where(predictions == IGNORE_INDEX, self._generation_pad, predictions)
        return self.in_order(predictions)

    def ordering(self, compute_metrics: Callable[..., dict] | None) -> Callable[..., dict] | None:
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
        return EvalLoopOutput(predictions, labels, ours | theirs, sum(ranks.from_all(self._rows_seen)))

    def _metrics(self) -> dict[str, float]:
        if not self._was_scored:
            return {}
        meters, loss_sums = zip(*ranks.from_all((self._meter, self._loss_sums)), strict=True)
        merged = reduce(CalibrationMeter.merge, meters, CalibrationMeter())
        metrics, self.reliability = merged.compute(), merged.reliability()
        if not metrics["tokens"]:
            raise InputError(f"The evaluation data has no targets to measure: every label is {IGNORE_INDEX}.")
        ours, custom, rows, differing = np.sum(loss_sums, axis=0).tolist()
        return {"loss": custom / rows if differing else ours / metrics["tokens"], **metrics}

    def row_scores(self) -> list[Scores]:
        steps = zip(*ranks.from_all(self._batches), strict=True)
        rows = [row for step in steps for batch in step for row in batch]
        return rows if self._places is None or not rows else [rows[place] for place in self._places]


def _targets_of_joined_rows(targets: Tensor, batch: Any) -> list[int]:
    """A flattening collator makes one row of many, and each starts again at position 0."""
    is_real, positions = (targets != IGNORE_INDEX).flatten(), batch.get("position_ids")
    if positions is None or positions.shape != targets.shape or "attention_mask" in batch:
        return [int(is_real.sum())]
    starts = (positions[0, 1:] <= positions[0, :-1]).nonzero()[:, 0] + 1
    return [int(part.sum()) for part in is_real.tensor_split(starts.cpu())]
