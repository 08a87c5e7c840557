"""A classifier that reads only its first token needs most of its last layer for that token alone."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.modeling.behaviour import own_loss_and_logits
from hf_calib.modeling.capture import forward_replaced
from hf_calib.modeling.head import trace
from hf_calib.modeling.trials import observing

_SMALLEST_WEIGHT = 1 << 17  # Below this, copying the result to every position costs what the product would.


def on_first_token(linear: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Every other position gets a copy, which nothing reads."""
    return linear(input[:, :1]).repeat(1, input.shape[1], 1)


def _poisoned(layer: nn.Linear, input: Tensor) -> Tensor:
    outputs = on_first_token(partial(nn.Linear.forward, layer), input)
    outputs[:, 1:] = torch.nan
    return outputs


def first_token_layers(model: nn.Module, batch: Mapping[str, Any]) -> list[nn.Linear]:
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
