"""Find a model's head by running it, and measure what the model does to the output layer's result.

`get_output_embeddings` is missing or wrong too often, and the names of layers tell nothing.
"""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.losses.head import LinearHead, product_dtype
from hf_calib.losses.smoothing import ruled_out
from hf_calib.modeling.behaviour import HeadSpec, own_loss_and_logits
from hf_calib.modeling.capture import follows, forward_replaced, is_dispatched, stand_in, synthetic_logits
from hf_calib.modeling.trials import trial
from hf_calib.types import Batch
from hf_calib.vision.head import NormalisedHead

_BEYOND_ANY_CAP = 1e8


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


def trace(model: nn.Module, inputs: Batch) -> Trace:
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


def backbone_of(model: PreTrainedModel) -> Any:
    """CLIP's and SigLIP's classifiers name themselves as their `base_model`. Theirs is the part with most layers."""
    named = getattr(model, "base_model", model)
    return max(model.children(), key=lambda part: len([*part.modules()]), default=None) if named is model else named


def head_within_backbone(model: PreTrainedModel) -> nn.Module | None:
    """A timm model has its head in there."""
    backbone = getattr(model, "base_model", None)
    head = backbone.get_classifier() if hasattr(backbone, "get_classifier") else None  # type: ignore[union-attr]
    return head if isinstance(head, nn.Module) else None


def head_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """The parameters that are not the backbone's own."""
    within = head_within_backbone(model)
    of_backbone = {*map(id, backbone_of(model).parameters())} - {*map(id, within.parameters() if within else ())}
    return [parameter for parameter in model.parameters() if id(parameter) not in of_backbone]


def last_linear_layer(model: nn.Module) -> nn.Linear | NormalisedHead | None:
    """The head of a stock classifier, for when there is no input to run it on."""
    modules = reversed(list(model.modules()))
    return next((module for module in modules if isinstance(module, nn.Linear | NormalisedHead)), None)


class CannotFuse(Exception):
    """The message says why, and completes "the loss is unfused because ..."."""


def head_to_fuse(traced: Trace) -> LayerCall:
    if not traced.heads or traced.logits is None:
        raise CannotFuse("its logits do not come from a linear layer")
    head, calls, logits = traced.heads[-1], traced.calls, traced.logits
    is_patched = "forward" in vars(head.layer) and not is_dispatched(head.layer)
    if type(head.layer).forward is not nn.Linear.forward or is_patched:
        raise CannotFuse(f"its output layer {head.name} is not a plain nn.Linear")
    if sum(call.layer is head.layer for call in calls) > 1:
        raise CannotFuse(f"it calls its output layer {head.name} more than once")
    if head.output_shape[:-1] != logits.shape[:-1]:
        raise CannotFuse(f"its logits do not keep the positions of its output layer {head.name}")
    return head


def fit_head(model: nn.Module, inputs: Batch, head: LayerCall, num_classes: int) -> HeadSpec:
    """Put made-up logits where the layer's output would be, and see what comes out of the model.

    Real logits would not do: at initialisation they are too small to show a cap, and a bias is still zero.
    """
    if len(head.output_shape) != 3:
        raise CannotFuse("it does not predict a sequence of tokens")
    # One row keeps the memory apart from the batch's size. A batch of one cannot show that the model accepts it.
    if head.output_shape[0] > 1:
        with suppress(Exception):
            return _fitted(model, inputs, head, num_classes, needs_every_row=False)
    return _fitted(model, inputs, head, num_classes, needs_every_row=True)


def _fitted(model: nn.Module, inputs: Batch, head: LayerCall, num_classes: int, needs_every_row: bool) -> HeadSpec:
    def respond(values: Tensor) -> Tensor:
        with forward_replaced(head.layer, lambda hidden: stand_in(hidden, values, needs_every_row)):
            logits = own_loss_and_logits(model(**inputs))[1]
        if logits is None or logits.shape[1:] != (1, num_classes):
            raise CannotFuse(f"more than {head.name} goes into its logits, as with an adapter on the output layer")
        return logits

    width = head.layer.out_features
    with trial(model, gradients=True):
        zeros = torch.zeros(width, requires_grad=True)
        at_zero = respond(zeros)[0, 0]
        trained_offset_name = _trained_offset(model, at_zero, zeros)
        slopes = torch.autograd.grad(at_zero.sum(), zeros)[0][:num_classes]
    possible = ~ruled_out(at_zero.detach()).cpu()
    offset = at_zero.detach().float().cpu().masked_fill(~possible, -torch.inf)
    scale = float(slopes[possible].median())
    with trial(model):
        limit = float((respond(torch.full((width,), _BEYOND_ANY_CAP))[0, 0].cpu() - offset)[possible].median())
        returned = respond(synthetic_logits(width))
    cap = limit if 0 < limit < 0.5 * scale * _BEYOND_ANY_CAP else None
    fitted = LinearHead(torch.empty(num_classes, 0), None, offset, scale, cap)
    if not follows(fitted, synthetic_logits(width), returned, max(1e-5, 4 * torch.finfo(returned.dtype).eps)):
        raise CannotFuse(f"it alters the output of {head.name} by more than a scale, a soft cap and a bias")
    fixed_offset = offset if offset.any() and not trained_offset_name else None
    return HeadSpec(head.name, scale, cap, fixed_offset, trained_offset_name, needs_every_row)


def _trained_offset(model: nn.Module, logits: Tensor, injected: Tensor) -> str | None:
    """The name of a trainable bias that is added after the layer. Any other trainable part there rules fusing out."""
    leaves, seen, pending = [], set(), [logits.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if hasattr(node, "variable") and node.variable is not injected:
                leaves.append(node.variable)
    if not leaves:
        return None
    names = [name for name, parameter in model.named_parameters() if any(parameter is leaf for leaf in leaves)]
    if len(leaves) == len(names) == 1 and torch.equal(leaves[0].flatten().float(), logits.float()):
        return names[0]
    raise CannotFuse(f"trainable parameters act after its output layer: {', '.join(names[:3])}")
