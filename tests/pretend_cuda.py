"""CUDA graphs without a GPU: the CPU stands in for it, behind the functions of `torch.cuda`.

A capture records a step's operations and undoes what they did. A replay runs them again, on the same memory and with
none of the Python that called them. So a number, mask, count or draw that was baked in stays so, as on a GPU.

It also keeps CUDA's rules. A read by the host spoils a capture, and every later draw with it, unless the debug mode has
raised first. The default stream cannot be captured, nor can a pool that was freed. The graphs of a pool write over each
other's tensors. A copy to pinned memory arrives late.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_calib.losses.accelerated import KernelSweep
from hf_calib.modeling import memory
from hf_calib.trainer.graphs import capture, rehearsal

aten = torch.ops.aten
_LARGE = 1 << 18
LATENESS = 3  # A copy to the host arrives when so many more have been asked for.


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _is_read(operation, args):
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        is_fill = operation.overloadpacket != aten.index and args[2].ndim == 0
        return not is_fill and any(index.dtype == torch.bool for index in _tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags})


class _Operations(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, cuda = kwargs or {}, self.cuda
        if _is_read(operation, args):
            cuda.wait()
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        with torch._C.DisableTorchFunction():
            if cuda.capturing is None or is_view or operation.namespace == "profiler":
                return operation(*args, **kwargs)
            return cuda.capturing.record(operation, args, kwargs)


class _Transfers(TorchFunctionMode):
    """What no operation shows on the CPU: reading a tensor's memory, and making one on the device from a list."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_upload = name in ("tensor", "as_tensor") and kwargs.get("device") and not isinstance(args[0], Tensor)
        if name in ("tolist", "numpy", "cpu", "new_tensor") or (is_upload and args[0] != []):
            self.cuda.wait()
        return function(*args, **kwargs)


class _Pool:
    def __init__(self):
        self.graphs, self.was_used, self.latest = weakref.WeakSet(), False, lambda: None


class _Graph:
    def __init__(self, cuda):
        self._cuda, self._steps, self._made, self._earlier = cuda, [], {}, {}
        self.is_spoiled = False

    def capture_begin(self, pool, capture_error_mode):
        assert self._cuda.stream is not self._cuda.default_stream, "The default stream cannot be captured."
        assert pool.graphs or not pool.was_used, "This pool was freed with its last graph."
        assert capture_error_mode == "thread_local", "The thread that pins memory would spoil the capture."
        self._pool, self._random_state, pool.was_used = pool, torch.get_rng_state(), True
        self._cuda.capturing = self
        self._watching = self._cuda.watching()
        pool.graphs.add(self)

    def record(self, operation, args, kwargs):
        for storage in (tensor.untyped_storage() for tensor in _tensors((args, kwargs))):
            if storage.data_ptr() not in self._made and storage.data_ptr() not in self._earlier:
                self._earlier[storage.data_ptr()] = storage, storage.clone()
        # Aliases, since the Python may yet change a tensor's shape in place.
        given = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = operation(*args, **kwargs)
        outputs = [tensor.detach() for tensor in _tensors(result)]
        for output in outputs:
            if output.untyped_storage().data_ptr() not in self._earlier:
                self._made[output.untyped_storage().data_ptr()] = output, output.untyped_storage().nbytes()
        self._steps.append((operation, *given, outputs))
        return result

    def capture_end(self):
        self._watching.close()
        self._cuda.capturing = None
        for storage, content in self._earlier.values():
            storage.copy_(content)
        self._earlier = {}
        torch.set_rng_state(self._random_state)
        self.scramble()
        if self.is_spoiled:
            self._cuda.generator.is_stuck = True
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._cuda.counts["captures"] += 1

    def scramble(self):
        """Large tensors give their memory back, as they would to the pool."""
        for tensor, size in self._made.values():
            if size > _LARGE:
                tensor.untyped_storage().resize_(0)
            else:
                tensor.untyped_storage().fill_(255 if tensor.dtype != torch.bool else 0)

    def replay(self):
        self._cuda.counts["replays"] += 1
        if not self._cuda.computes:
            return
        if (latest := self._pool.latest()) not in (None, self):
            latest.scramble()
        self._pool.latest = weakref.ref(self)
        for tensor, size in self._made.values():
            if tensor.untyped_storage().nbytes() != size:
                tensor.untyped_storage().resize_(size)
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for operation, args, kwargs, outputs in self._steps:
                for output, result in zip(outputs, _tensors(operation(*args, **kwargs)), strict=True):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)


class _Stream:
    def __init__(self, cuda):
        self._cuda = cuda

    def wait_stream(self, other):
        pass

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)


class _Generator:
    is_stuck = False

    def clone_state(self):
        return _Generator()

    def graphsafe_set_state(self, other):
        self.is_stuck = other.is_stuck


class _Pinned(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def copy_(self, source, non_blocking=False):
        on_the_way = vars(self).setdefault("on_the_way", [])
        with torch._C.DisableTorchFunction():
            on_the_way.append(source.clone())
            while len(on_the_way) > LATENESS * non_blocking:
                super().copy_(on_the_way.pop(0))
        return self


class PretendCuda:
    """
    Attributes:
        counts: Of captures and replays.
        free: The bytes that the device says it has free.
        computes: If false, a replay does nothing, which leaves the host's share of a step.
    """

    def __init__(self):
        self.stream = self.default_stream = _Stream(self)
        self.capturing, self.generator, self.counts = None, _Generator(), Counter()
        self.free, self.computes = 64 << 30, True
        self._debug_mode, self._watching, self._is_watched = 0, ExitStack(), False

    def wait(self):
        if self._debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.synchronize()

    def synchronize(self, device=None):
        """The debug mode does not see this one."""
        if self.capturing is not None:
            self.capturing.is_spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def watching(self):
        stack = ExitStack()
        if not self._is_watched:
            stack.enter_context(patch.object(self, "_is_watched", True))
            stack.enter_context(_Transfers(self))
            stack.enter_context(_Operations(self))
        return stack

    def set_sync_debug_mode(self, mode):
        self._watching.close()
        self._debug_mode = mode
        if mode:
            self._watching = self.watching()

    @contextmanager
    def on_stream(self, stream):
        earlier, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = earlier


@contextmanager
def pretend_cuda(device="cpu"):
    """Trainers on that kind of device take it for an NVIDIA GPU."""
    cuda, launch, dropout = PretendCuda(), KernelSweep.launch, torch.nn.functional.dropout

    def recorded_launch(sweep, *tensors):
        """Triton's interpreter works on the memory, unseen by PyTorch."""
        assert sweep._shared_arguments  # The operations that make them come first.
        if cuda.capturing is not None:
            cuda.capturing._steps.append((launch, (sweep, *tensors), {}, []))
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            launch(sweep, *tensors)

    def checked_dropout(*args, **kwargs):
        if cuda.generator.is_stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return dropout(*args, **kwargs)

    def host_random_state():
        """PyTorch's generator on the CPU serves as the device's here. A branch on one of its draws is a read."""
        with torch._C.DisableTorchFunction():
            return random_state()[:-1]

    random_state = capture._host_random_state
    functions = {
        "CUDAGraph": lambda: _Graph(cuda),
        "graph_pool_handle": _Pool,
        "Stream": lambda device: _Stream(cuda),
        "stream": cuda.on_stream,
        "current_stream": lambda device=None: cuda.stream,
        "synchronize": lambda device=None: cuda.synchronize(),
        "is_current_stream_capturing": lambda: cuda.capturing is not None,
        "get_sync_debug_mode": lambda: cuda._debug_mode,
        "set_sync_debug_mode": cuda.set_sync_debug_mode,
        "current_device": lambda: 0,
        "default_generators": [cuda.generator],
        "memory_reserved": lambda device: 0,
        "mem_get_info": lambda device: (cuda.free, cuda.free),
    }
    with (
        patch.multiple(torch.cuda, **functions),
        patch.multiple(torch._C, create=True, _cuda_clearCublasWorkspaces=Mock(), _cuda_endAllocateToPool=Mock()),
        # A busy processor could otherwise pass for a busy GPU.
        patch.object(rehearsal, "time", SimpleNamespace(perf_counter=lambda: 0.0)),
        patch.object(memory, "CUDA_DEVICES", (device,)),
        patch.object(capture, "_host_random_state", host_random_state),
        patch.object(KernelSweep, "launch", recorded_launch),
        patch.object(torch.nn.functional, "dropout", checked_dropout),
        patch.object(Tensor, "pin_memory", lambda tensor: tensor.as_subclass(_Pinned)),
    ):
        capture._capture_stream.cache_clear()
        try:
            yield cuda
        finally:
            capture._capture_stream.cache_clear()
