"""The one way to find a model's head: run it, and see which layers come last.

`get_output_embeddings` is missing or wrong too often, and the names of layers tell nothing.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.losses.head import product_dtype
from hf_calib.modeling.behaviour import own_loss_and_logits
from hf_calib.vision.head import NormalisedHead


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer that has a weight. `dtype` is the type that it computed in."""

    name: str
    layer: Any
    input_dimensions: int
    output_shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Trace:
    """`calls` are in order. The last linear layer took `last_input`, and gave `last_output`."""

    logits: Tensor | None
    calls: list[LayerCall]
    last_input: Tensor | None
    last_output: Tensor | None

    @property
    def heads(self) -> list[LayerCall]:
        """The linear layers that are at least as wide as the logits. The head is the last."""
        width = math.inf if self.logits is None else self.logits.shape[-1]
        return [call for call in self.calls if isinstance(call.layer, nn.Linear) and call.output_shape[-1] >= width]

    @property
    def plain_head(self) -> LayerCall | None:
        """The head, if it is a plain `nn.Linear` whose output is the logits, with one row for each example."""
        logits, output = self.logits, self.last_output
        if logits is None or output is None or logits.ndim != 2 or output.shape != logits.shape:
            return None
        is_plain = type(self.heads[-1].layer) is nn.Linear and torch.equal(output.float(), logits.float())
        return self.heads[-1] if is_plain else None


def trace(model: nn.Module, inputs: Mapping[str, Any]) -> Trace:
    """One pass, in whatever mode the model is."""
    calls: list[LayerCall] = []
    last: list[Tensor | None] = [None, None]

    def note(name: str, layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if not (arguments and isinstance(arguments[0], Tensor) and isinstance(output, Tensor)):
            return
        dtype = output.dtype
        if isinstance(layer, nn.Linear):
            dtype, last[:] = product_dtype(arguments[0], layer.weight), (arguments[0], output)
        calls.append(LayerCall(name, layer, arguments[0].ndim, output.shape, dtype))

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) or "weight" in dict(module.named_parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(partial(note, name)))
        logits = own_loss_and_logits(model(**inputs))[1]
    return Trace(logits, calls, *last)


def head_within_backbone(model: Any) -> nn.Module | None:
    """A timm model has its head in there."""
    backbone = getattr(model, "base_model", None)
    head = backbone.get_classifier() if hasattr(backbone, "get_classifier") else None  # type: ignore[union-attr]
    return head if isinstance(head, nn.Module) else None


def head_parameters(model: Any) -> list[nn.Parameter]:
    """Those that are not the backbone's own."""
    within = head_within_backbone(model)
    of_backbone = {*map(id, model.base_model.parameters())} - {*map(id, within.parameters() if within else ())}
    return [parameter for parameter in model.parameters() if id(parameter) not in of_backbone]


def last_linear_layer(model: nn.Module) -> nn.Linear | NormalisedHead | None:
    """The head of a stock classifier, for when there is no input to run it on."""
    modules = reversed(list(model.modules()))
    return next((module for module in modules if isinstance(module, nn.Linear | NormalisedHead)), None)
