"""Fit a temperature and choose a repair by running the model, in memory that does not grow with its vocabulary."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_calib.calibration.choosing import TokenScores, choose
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import fit_temperature, solve_temperature
from hf_calib.errors import InputError
from hf_calib.metrics.meter import Scores, TargetScorer, nll_derivatives, temperature_curves
from hf_calib.metrics.predictions import Predictions, checked_logits
from hf_calib.modeling import ranks
from hf_calib.outputs.base import Outputs
from hf_calib.runs.fitting import fit_repair
from hf_calib.trainer.evaluation import OfLogits

# A repair has one parameter for tokens, and this many of them pin it down.
_MOST_TOKENS = 200_000
_NO_TARGETS = "The validation data has no targets to fit a temperature on."

# One pass over the validation data, as `Evaluator.over_targets` makes it.
Pass = Callable[[OfLogits], Iterator[tuple[list[int], list[Tensor]]]]


class _Labelled(NamedTuple):
    logits: Tensor
    labels: Tensor


def fitted(over_targets: Pass, kind: type[Outputs], method: str | None, earlier: Calibration) -> Calibration:
    """`earlier` with a new temperature and, unless `method` is None, a new repair. It is the same on every rank."""
    if kind.keeps_logits:
        predictions = _with_logits(over_targets, kind.several_labels)
        if method is None:
            return earlier.with_temperature(fit_temperature(predictions.log_probs(), predictions.labels))
        return ranks.from_main(lambda: fit_repair(kind(predictions), method, earlier))
    if method in ("platt", "vector", "matrix"):
        raise InputError(f"The repair {method!r} is for classes, not tokens. Use auto.")
    temperature, targets = _token_temperature(over_targets)
    if method is None:
        return earlier.with_temperature(temperature)
    data = _token_scores(over_targets, temperature, stride=-(-targets // _MOST_TOKENS))
    return earlier.with_choice(ranks.from_main(lambda: choose(data, method, temperature)), temperature)


def _in_order(batches: list[Any]) -> list[Any]:
    """All ranks' batches, as one process would have met them."""
    return [batch for step in zip(*ranks.all_gather_object(batches), strict=True) for batch in step]


def _with_logits(over_targets: Pass, several_labels: bool) -> Predictions:
    """A classifier's logits are small, so one pass through the model serves every fit."""
    sizes, batches = zip(*_in_order(list(over_targets(_Labelled))), strict=True)
    logits, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    if not len(labels):
        raise InputError(_NO_TARGETS)
    checked = checked_logits(logits.double().numpy(), lambda row: "The validation data")
    per_row = [size for of_batch in sizes for size in of_batch]
    if several_labels and len({*per_row}) > 1:
        raise InputError("To fit a repair, every validation row needs a 0 or a 1 for every label.")
    example = np.repeat(np.arange(len(per_row)), per_row) if max(per_row) > 1 else None
    return Predictions.from_logits(checked, labels.numpy().astype(np.int64), example=example)


def _token_temperature(over_targets: Pass) -> tuple[float, int]:
    """The temperature of the lowest NLL on the tokens, and the number of targets."""
    totals = torch.zeros(3, dtype=torch.float64)

    def derivatives(beta: float) -> tuple[float, float]:
        sums = torch.zeros_like(totals)
        for _, (slopes, curvatures) in over_targets(partial(nll_derivatives, beta=beta)):
            sums += torch.stack([slopes, curvatures, torch.ones_like(slopes)]).double().sum(1)
        slope, curvature, targets = totals.copy_(torch.stack(ranks.all_gather_object(sums)).sum(0)).tolist()
        if not targets:
            raise InputError(_NO_TARGETS)
        return slope, curvature

    return solve_temperature(derivatives), int(totals[2])


def _token_scores(over_targets: Pass, temperature: float, stride: int) -> TokenScores:
    """Every `stride`-th target, so that the memory is bounded."""
    batches, seen = [], 0
    for per_row, columns in over_targets(partial(temperature_curves, betas=TokenScores.betas(temperature))):
        kept = slice(-seen % stride, None, stride)
        rows = np.repeat(np.arange(len(per_row)), per_row)
        batches.append((len(per_row), [np.array(values[kept]) for values in (rows, *map(Tensor.numpy, columns))]))
        seen += sum(per_row)
    sizes, parts = zip(*_in_order(batches), strict=True)
    rows, *curves = (np.concatenate(column) for column in zip(*parts, strict=True))
    first_rows = np.repeat(np.cumsum([0, *sizes[:-1]]), [len(part[0]) for part in parts])
    return TokenScores(temperature, np.unique(first_rows + rows, return_inverse=True)[1], *curves)


def confidence_and_accuracy(over_targets: Pass) -> tuple[float, float, int]:
    """The mean confidence, the accuracy and the number of targets, over all ranks."""
    sums = torch.zeros(3, dtype=torch.float64)
    for _, columns in over_targets(TargetScorer()):
        scores = Scores(*columns)
        right = (scores.predicted == scores.label).sum()
        sums += sums.new_tensor([scores.confidence.double().sum(), right, len(scores.label)])
    confidence, correct, targets = torch.stack(ranks.all_gather_object(sums)).sum(0).tolist()
    return confidence / max(1, targets), correct / max(1, targets), int(targets)
