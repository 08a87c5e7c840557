"""Before training, find out on one batch whether a replay is exact and pays. It leaves no trace in the model."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from hf_calib.data.models import attention_of
from hf_calib.modeling.memory import free_bytes
from hf_calib.modeling.trials import shadowed, trial
from hf_calib.trainer.graphs.capture import NotReplayable, without_the_host
from hf_calib.trainer.graphs.replay import Replay, values_in
from hf_calib.trainer.objectives.tokens import Step
from hf_calib.types import Batch

logger = logging.getLogger(__name__)

_STEP = Step(smoothing=0.1, seed=(0,))
# The graphs keep the memory of a pass for good. Eager passes and the optimiser need as much again, each.
_SHARE_OF_MEMORY = 1 / 3
# A GPU that still has this much to do when the host has launched a pass is not waiting for the host. Its queue
# holds only the last part of a long pass, so that share is kept within these times.
_BUSY_SHARE, _FEWEST_BUSY_SECONDS, _MOST_BUSY_SECONDS = 0.1, 0.005, 0.02
# Of each weight's gradient; the loss gets a tenth. A replay differs from an eager pass only in the order of its sums.
# Another shape rounds otherwise throughout, and in bfloat16 that moves some gradients of a real model by a quarter.
_IN_FLOAT32, _IN_TF32, _OF_A_REPLAY_IN_BFLOAT16, _OF_PADDING_IN_BFLOAT16 = 0.01, 0.1, 0.1, 0.5

Results = dict[str, Tensor]


def rehearse(replay: Replay, batch: Batch, device: torch.device, is_half_precision: bool, must_pay: bool) -> None:
    """Make `replay` ready for training, or raise."""
    gc.collect()
    if any(_is_in_an_autograd_graph(weight) for weight in replay.model.parameters() if weight.requires_grad):
        # It ties the weights to the default stream, which cannot be captured.
        raise NotReplayable("the output of an earlier pass, or an earlier DDP wrapper, still holds the model's weights")
    try:
        _check_costs(replay, replay.complete(batch, _STEP), device, must_pay)
        if replay.padding is not None and _sees_padding(replay, *replay.padding.trial_pair(batch)):
            logger.info("The model's gradients depend on its padding, so only batches of one shape share a graph.")
            replay.padding = None
        _check_first_replay(replay, batch, _OF_A_REPLAY_IN_BFLOAT16 if is_half_precision else _float32_tolerance())
    finally:
        replay.model.zero_grad()
        replay.drop_graphs()


def _float32_tolerance() -> float:
    return _IN_TF32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else _IN_FLOAT32


def _is_in_an_autograd_graph(weight: Tensor) -> bool:
    """The node that adds up its gradient lasts only as long as something holds it. So does a mark on that node."""

    def marks() -> Any:
        return get_gradient_edge(weight).node.metadata

    marks()[__name__] = True
    return marks().pop(__name__, False)


def _check_costs(replay: Replay, batch: Batch, device: torch.device, must_pay: bool) -> None:
    inputs = _loaded(replay, batch)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved(device)
    _results(replay, partial(replay.run_eagerly, inputs))  # It sets up whatever is made on first use.
    needed = max(1, torch.cuda.memory_reserved(device) - reserved)
    replay.model.zero_grad()
    with trial(replay.model, gradients=True):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        with without_the_host():
            replay.run_eagerly(inputs)
        launched = time.perf_counter()
        torch.cuda.synchronize(device)
        end = time.perf_counter()
    if must_pay:
        if end - launched > min(max(_BUSY_SHARE * (end - start), _FEWEST_BUSY_SECONDS), _MOST_BUSY_SECONDS):
            raise NotReplayable("the GPU is busy without them")
        replay.most_values = values_in(batch) * _SHARE_OF_MEMORY * free_bytes(device) / needed
        if replay.most_values < values_in(batch):
            raise NotReplayable("they would hold too much of the GPU's memory")


def _sees_padding(replay: Replay, plain: Batch, padded: Batch) -> bool:
    """In float32 where the model can run so, since autocast would hide a small difference."""
    model = replay.model
    has_flash = "flash" in (attention_of(getattr(model, "config", None)) or "")
    in_float32 = not has_flash and all(weight.dtype == torch.float32 for weight in model.parameters())
    # Accelerate has put its autocast around the instance's `forward`.
    with shadowed(model, forward=MethodType(type(model).forward, model)) if in_float32 else nullcontext():
        results = _without_dropout(replay, plain), _without_dropout(replay, padded)
    return bool(_differ(*results, _float32_tolerance() if in_float32 else _OF_PADDING_IN_BFLOAT16))


def _check_first_replay(replay: Replay, batch: Batch, tolerance: float) -> None:
    """Both passes start from one seed, so they draw the same dropout masks."""
    inputs = _loaded(replay, replay.complete(batch, _STEP))
    eager = _results(replay, partial(replay.run_eagerly, inputs))
    replay.adopt_gradients()
    replay.gradients.attach()
    with trial(replay.model, gradients=True):
        graph = replay.capture(inputs)

    def replayed() -> None:
        replay.gradients.attach()
        graph.replay()

    if name := _differ(eager, _results(replay, replayed), tolerance):
        raise NotReplayable(f"a replay gave another {name} than an eager pass")


def _loaded(replay: Replay, batch: Batch) -> Batch:
    inputs = replay.new_inputs(batch)
    replay.load(inputs, batch, _STEP, scale=1.0)
    return inputs


def _without_dropout(replay: Replay, batch: Batch) -> Results:
    inputs = _loaded(replay, batch)

    def in_evaluation_mode() -> None:
        replay.model.eval()
        replay.run_eagerly(inputs)

    return _results(replay, in_evaluation_mode)


def _results(replay: Replay, run_pass: Callable[[], None]) -> Results:
    model: nn.Module = replay.model
    model.zero_grad()
    with trial(model, gradients=True):
        run_pass()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": replay.terms()["loss"], **{f"gradient of {name}": values for name, values in gradients.items()}}


def _differ(expected: Results, found: Results, tolerance: float) -> str:
    """The name of the first result that differs, or empty."""
    names = list(expected)
    sizes = torch.stack([expected[name].norm() for name in names])
    errors = torch.stack([(expected[name] - found.get(name, 0)).norm() for name in names])
    # A gradient that is zero in theory, such as that of attention's key bias, holds only rounding noise.
    noise = 0.01 * sizes[1:].max()
    allowed = tolerance * torch.cat([sizes[:1] / 10, sizes[1:] + noise])
    is_close = (errors <= allowed).tolist()
    return next((name for name, close in zip(names, is_close, strict=True) if not close), "")
