"""What rules a CUDA graph out, and capturing one such that a failure leaves the process fit for eager training.

A graph runs none of the Python that it was captured from, and sees no change to it.
"""

import gc
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from inspect import isfunction
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import import_utils

from hf_calib.data.models import without_wrappers
from hf_calib.modeling.capture import is_dispatched
from hf_calib.modeling.trials import overridden
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.objectives.classes import ClassObjective
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.setup import Setup
from hf_calib.vision.head import SharedBatchNorm

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SET_BY_SAVING = ("architectures", "dtype", "transformers_version")


class NotReplayable(Exception):
    """The message says why, as a clause that can follow "since"."""


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. Whatever a capture relies on must have been set up on this one."""
    stream, usual = _capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


def as_if_capturing() -> AbstractContextManager[None]:
    """Transformers then builds its masks without reading them, so an eager pass runs the kernels that a graph does."""
    return overridden(import_utils, is_cuda_stream_capturing=lambda: True)


@contextmanager
def without_the_host() -> Iterator[None]:
    """Refuse what a graph would skip or keep fixed: a wait for the device, and a random draw on the host."""
    before, mode = _host_random_state(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")  # So a wait raises before it has spoiled a capture.
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
        place = f", in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        raise NotReplayable(f"the model waits for the GPU in the middle of a pass{place}") from None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    if _host_random_state() != before:
        raise NotReplayable("the model draws random numbers on the CPU, as LayerDrop does")


def _host_random_state() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()


def reason_of(error: Exception) -> str:
    if isinstance(error, NotReplayable):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has too little memory for them"
    return f"a capture failed ({error!r:.200})"


class GraphPool:
    """Graphs that share their memory. So no tensor that is made in one of them may be kept.

    PyTorch frees a pool with its last graph, and cannot capture into it again. Start a new one then.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record `work`, which does not run until the graph is replayed. It must have run eagerly before."""
        graph = torch.cuda.CUDAGraph()
        with on_capture_stream(self._device), _without_collecting_garbage(), _with_its_own_workspace():
            torch.cuda.empty_cache()  # During a capture, the allocator cannot give cached memory back to get more.
            # A loader's thread pins memory meanwhile, which the usual mode would take for an error.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                with without_the_host():
                    work()
            finally:
                self._end(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The generator still takes itself to be in a capture, and every later dropout would raise. A copy does not.
            index = torch.cuda.current_device()
            generator = torch.cuda.default_generators[index]
            generator.graphsafe_set_state(generator.clone_state())
            with suppress(RuntimeError):  # Newer versions of PyTorch have told the allocator already.
                torch._C._cuda_endAllocateToPool(index, self._handle)
            raise


@contextmanager
def _with_its_own_workspace() -> Iterator[None]:
    """cuBLAS then takes one from the pool. The stream's is freed with any graph, though the others still use it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Freeing an old graph is forbidden during a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def obstacle_in_setup(setup: Setup, objective: TokenObjective | None) -> str:
    """Empty if there is none."""
    args, model = setup.args, without_wrappers(setup.model)
    shares_statistics = any(isinstance(module, SharedBatchNorm | nn.SyncBatchNorm) for module in model.modules())
    is_compiled = (
        args.torch_compile or model is not setup.model or setup.accelerator.state.dynamo_plugin.backend != "NO"
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    teacher = None if objective is None else objective.teacher
    obstacles = {
        "the model keeps its own loss": objective is None,
        "compute_loss_func replaces the loss": setup.has_loss_function,
        "the model is sharded": setup.is_split,
        "the model is compiled or wrapped": is_compiled,
        "the model lies on several devices": args.n_gpu > 1 or any(map(is_dispatched, model.modules())),
        "fp16 and fp8 scale their values as they go": setup.accelerator.mixed_precision not in ("no", "bf16"),
        "the trained weights are not plain float32": not trained or any(map(_is_unusual, trained)),
        "the optimiser steps in the backward pass": args.optim.value.endswith(("lomo", "layerwise")),
        "a model of tokens has a teacher": teacher is not None and not isinstance(objective, ClassObjective),
        "the teacher lies on several devices": teacher is not None and any(map(is_dispatched, teacher.model.modules())),
        "BatchNorm shares its statistics among the ranks": shares_statistics and args.world_size > 1,
    }
    found = next((obstacle for obstacle, is_there in obstacles.items() if is_there), "")
    return found or hook_in(model) or ("" if teacher is None else hook_in(teacher.model))


def _is_unusual(weight: Tensor) -> bool:
    return weight.dtype != torch.float32 or type(weight) is not nn.Parameter


def hook_in(model: nn.Module) -> str:
    """The libraries' own functions are let through, since they do the same in every pass."""
    for place, hook in _hooks(model):
        if not (isfunction(hook) and hook.__module__.startswith(("transformers.", "peft.", "hf_calib."))):
            return f"{place} has a hook"
    return ""


def _hooks(model: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    for kind in _HOOKS:
        for hook in getattr(nn.modules.module, f"_global{kind}").values():
            yield "every module", hook
        for name, module in model.named_modules():
            for hook in getattr(module, kind).values():
                yield name or "the model", hook
    for name, weight in model.named_parameters():
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks):
            for hook in (hooks or {}).values():
                yield name, hook


class Snapshot:
    """What the graphs have baked in: the settings of the modules, configs and arguments, and the weights' addresses.

    A callback may change any of them between two steps. Comparing is done in C, and takes a fraction of a millisecond.
    """

    def __init__(self, model: nn.Module, args: CalibArguments) -> None:
        settings = [vars(args), *(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)]
        configs = set()
        for module in model.modules():
            settings.append(vars(module))
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig):
                    settings.append(vars(value))
                    configs.add(id(vars(value)))
                elif isinstance(value, dict) and (value or name in _HOOKS):
                    settings.append(value)
        self._settings = list({id(each): each for each in settings}.values())
        self._copies = [dict(each) for each in self._settings]
        self._configs = [pair for pair in zip(self._settings, self._copies, strict=True) if id(pair[0]) in configs]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._places = self._current_places()

    def _current_places(self) -> tuple[list[Any], ...]:
        is_trained_and_hooks = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
        return list(map(Tensor.data_ptr, self._tensors)), list(map(is_trained_and_hooks, self._tensors))

    def still_holds(self) -> bool:
        for config, copy in self._configs:
            copy.update({name: config[name] for name in _SET_BY_SAVING if name in config})
        try:
            return self._settings == self._copies and self._current_places() == self._places
        except (RuntimeError, ValueError):  # An array was replaced, and comparing the two gives no single answer.
            return False
