"""A device that is not there. Its tensors lie on the CPU, and say that they are on Apple's GPU.

Like a real one it refuses operands from the host, NumPy and float64, and it counts the times that the host waits for
it. The backward pass runs as plain CPU code, unchecked.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, GradientState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, HOST = torch.device("mps", 0), torch.device("cpu")
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "__contains__"}
# The host must learn the result's size.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount", "argwhere"}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "backward", "is_same_size", "expand_as", "view_as"}


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_pretended")


def _placed(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            if tensor.dtype == torch.float64:
                raise TypeError("This device has no float64.")
            tensor.untyped_storage().is_pretended = True
    return result


def _names_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


class PretendDevice(TorchFunctionMode):
    """`reads` has the file and line of each wait."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def _note_read(self):
        frame = next(frame for frame in reversed(traceback.extract_stack(limit=8)) if frame.filename != __file__)
        self.reads.append(f"{frame.filename}:{frame.lineno}")

    def _moved(self, tensor, to_device, dtype=None, copy=False):
        if to_device == is_on_device(tensor):
            moved = tensor.to(dtype or tensor.dtype, copy=copy)
        else:
            moved = tensor.to(dtype or tensor.dtype, copy=True)
            if not to_device:
                self._note_read()
        return _placed(moved) if to_device else moved

    def _to(self, tensor, *args, copy=False, **kwargs):
        to_device, dtype = is_on_device(tensor), None
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                to_device, dtype = is_on_device(value), value.dtype
            elif isinstance(value, str | torch.device):
                if str(value) == "meta":
                    return tensor.to("meta")
                to_device = _names_device(value)
            elif isinstance(value, torch.dtype):
                dtype = value
        return self._moved(tensor, to_device, dtype, copy)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name == "to":
            return self._to(*args, **kwargs)
        if name == "cpu":
            return self._moved(args[0], False)
        if name == "type_as":
            return self._to(args[0], args[1])
        if name == "grad":
            gradients, inputs = function(*args, **kwargs), tree_leaves(args[1])
            return tuple(
                gradient if gradient is None else self._moved(gradient.clone(), is_on_device(given))
                for gradient, given in zip(gradients, inputs, strict=True)
            )
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        on_device = any(map(is_on_device, tensors))
        if on_device and name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if on_device:
            self._check(name, args, kwargs, tensors)
        if kwargs.get("device") is not None:
            to_device = _names_device(kwargs["device"])
            made = function(*args, **kwargs | ({"device": HOST} if to_device else {}))
            return tree_map(lambda each: self._moved(each, to_device) if isinstance(each, Tensor) else each, made)
        result = function(*args, **kwargs)
        stays_on_host = name in ("copy_", "__setitem__") and not is_on_device(args[0])
        return _placed(result) if on_device and not stays_on_host else result

    def _check(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("Can't convert a tensor on the device to NumPy. Copy it to the host first.")
        is_indexing = name in ("__getitem__", "__setitem__")
        indices = [value for value in tree_leaves(args[1]) if isinstance(value, Tensor)] if is_indexing else []
        is_filled = name == "__setitem__" and not isinstance(args[2], Tensor)
        by_mask = any(index.dtype == torch.bool for index in indices) and not is_filled
        by_where = name == "where" and len(args) == 1
        to_host = name == "copy_" and not is_on_device(args[0])
        if name in _READS | _SIZED_BY_VALUES or by_mask or by_where or to_host:
            self._note_read()
        # Indices may come from the host, and so may single numbers.
        operands = [args[0]] if is_indexing else tensors
        if name not in _MAY_MIX and any(tensor.ndim and not is_on_device(tensor) for tensor in operands):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found the host's too.")


def _forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def pretend_device():
    """Trainers that are built in here, without `use_cpu`, take it for theirs."""
    host_generator = torch.Generator

    class Generator(host_generator):
        def __new__(cls, device="cpu"):
            return host_generator()

    # Its random numbers are the host's.
    stand_ins = {
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "manual_seed": lambda seed: None,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", ACCELERATE_TORCH_DEVICE=str(DEVICE), ACCELERATE_USE_CPU="false"))
        stack.enter_context(patch.multiple(torch.mps, **stand_ins))
        stack.enter_context(patch.object(torch, "Generator", Generator))
        _forget_accelerate()
        stack.callback(_forget_accelerate)
        yield stack.enter_context(PretendDevice())
