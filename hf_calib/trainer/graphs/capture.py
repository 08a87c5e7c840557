"""Capturing a CUDA graph, such that a failure leaves the process fit for eager training."""

import gc
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers.utils import import_utils

from hf_calib.modeling.trials import overridden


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
