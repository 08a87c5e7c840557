"""Faster linear layers and dropout on the CPU, for the length of one step. Both stay in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_calib.losses.head import prefers_onednn, project
from hf_calib.modeling.behaviour import own_loss_and_logits
from hf_calib.modeling.capture import forward_replaced
from hf_calib.modeling.head import trace
from hf_calib.modeling.trials import observing
from hf_calib.types import Batch

_SMALLEST_WEIGHT = 1 << 17  # Below this, copying the result to every position costs what the product would.
_SMALLEST_FAST_DROPOUT = 1 << 16


def on_first_token(linear: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Every other position gets a copy, which nothing reads."""
    return linear(input[:, :1]).repeat(1, input.shape[1], 1)


def _poisoned(layer: nn.Linear, input: Tensor) -> Tensor:
    outputs = on_first_token(partial(nn.Linear.forward, layer), input)
    outputs[:, 1:] = torch.nan
    return outputs


def first_token_layers(model: nn.Module, batch: Batch) -> list[nn.Linear]:
    """The last linear layers, as far back as a NaN at their other positions leaves the logits as they are."""
    found: list[nn.Linear] = []

    def is_large(layer: Any) -> bool:
        return type(layer) is nn.Linear and layer.weight.numel() >= _SMALLEST_WEIGHT

    # In training, BatchNorm would read every position.
    if not any(map(is_large, model.modules())) or any(hasattr(layer, "running_mean") for layer in model.modules()):
        return found
    # The longest row, in which a model that reads the last token cannot pass for one that reads the first.
    lengths = batch["attention_mask"].flatten(1).sum(1) if "attention_mask" in batch else None
    if lengths is not None and lengths.max() < 2:
        return found
    row = 0 if lengths is None else int(lengths.argmax())
    inputs = {name: value[row : row + 1] if isinstance(value, Tensor) else value for name, value in batch.items()}
    with observing(model), ExitStack() as stack:
        traced = trace(model, inputs)
        called = [call.layer for call in traced.calls]
        for call in reversed([call for call in traced.calls if is_large(call.layer) and call.input_dimensions == 3]):
            if traced.logits is None or call.output_shape[1] < 2 or called.count(call.layer) > 1:
                break
            stack.enter_context(forward_replaced(call.layer, partial(_poisoned, call.layer)))
            logits = None
            with suppress(ValueError, RuntimeError):  # A model may check for NaN itself.
                logits = own_loss_and_logits(model(**inputs))[1]
            if logits is None or not torch.allclose(logits, traced.logits, rtol=1e-4, atol=1e-5):
                break
            found.append(call.layer)
    return found


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        outputs = project(inputs, weight)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, wanted = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        return (
            project(gradient, weight.T) if wanted[0] else None,
            rows.T @ inputs.reshape(len(rows), -1) if wanted[1] else None,  # oneDNN would first copy the transpose.
            rows.sum(0) if wanted[2] else None,
        )


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    if prefers_onednn(input, layer.weight) and not torch.is_autocast_enabled("cpu"):
        return _Product.apply(input, layer.weight, layer.bias)
    return F.linear(input, layer.weight, layer.bias)


def _dropout(layer: nn.Dropout, input: Tensor) -> Tensor:
    """PyTorch draws a mask on the CPU a value at a time. NumPy draws the bits in bulk, from PyTorch's seed."""
    size, is_plain = input.numel(), input.dtype == torch.float32 and input.device.type == "cpu" and not layer.inplace
    if not (layer.training and 0 < layer.p < 1 and is_plain and size >= _SMALLEST_FAST_DROPOUT):
        return F.dropout(input, layer.p, layer.training, layer.inplace)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((size + 1) // 2).view(np.uint32)[:size]
    mask = np.multiply(bits >= np.uint32(layer.p * (1 << 32)), np.float32(1 / (1 - layer.p)), out=bits.view(np.float32))
    return input * torch.from_numpy(mask).view(input.shape)


@contextmanager
def fast_cpu_kernels(*models: nn.Module, first_token_layers: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Keep the backward pass inside too: activation checkpointing must draw the same masks again."""
    kernels: dict[type, Any] = {nn.Linear: _linear, nn.Dropout: _dropout}
    with ExitStack() as stack:
        for module in (module for model in models for module in model.modules()):
            weight = getattr(module, "weight", None)
            # Quantised and sharded weights are subclasses with products of their own.
            if type(module) in kernels and "forward" not in vars(module) and type(weight) in (nn.Parameter, type(None)):
                forward = partial(kernels[type(module)], module)
                forward = partial(on_first_token, forward) if module in first_token_layers else forward
                stack.enter_context(forward_replaced(module, forward))
        yield
