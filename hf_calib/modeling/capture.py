"""Run a computation in place of a model's output layer, for one forward pass.

It runs inside the layer's own `forward`, which is the only place where FSDP2 and autocast are sure to have the weight
whole and the precision set. The model goes on with a stand-in of one position a row.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_calib.losses.head import LinearHead
from hf_calib.losses.smoothing import ruled_out
from hf_calib.modeling.behaviour import HeadRecipe, own_loss_and_logits


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


def depend_on(tensor: Tensor) -> Tensor:
    """Exactly zero, but linked to `tensor` in the graph, which is how DDP and FSDP2 find what takes part."""
    return tensor.flatten()[:0].sum().float()


def stand_in(hidden: Tensor, values: Tensor) -> Tensor:
    return values.to(hidden.device).expand(len(hidden), 1, -1).clone()


def telltale_logits(num_classes: int) -> Tensor:
    """Small and large values of both signs, among which any scale or cap shows."""
    signs = torch.arange(num_classes) % 2 * 2 - 1
    return torch.logspace(-1, 3, num_classes) * signs


def follows(head: LinearHead, given: Tensor, returned: Tensor, tolerance: float) -> bool:
    """Whether `head`'s scale, cap and offset turn the `given` logits into those that the model `returned`."""
    if returned.shape[1:] != (1, len(head.weight)):
        return False
    expected = head.scale * given[: len(head.weight)].to(returned.device)
    expected = expected if head.cap is None else head.cap * (expected / head.cap).tanh()
    if head.offset is not None:
        expected = expected + head.offset.detach().to(returned.device)
    close = torch.isclose(returned.float(), expected, rtol=tolerance, atol=tolerance)
    return bool((close | (ruled_out(returned) & ruled_out(expected))).all())


class HeadCapture:
    def __init__(self, model: nn.Module, recipe: HeadRecipe, num_classes: int) -> None:
        self._model, self._recipe, self._num_classes = model, recipe, num_classes
        self._layer = cast(nn.Linear, model.get_submodule(recipe.name))
        self._telltale_logits = telltale_logits(self._layer.out_features)
        self._compute: Any = None
        self._results: list[tuple[Any, LinearHead]] = []
        # One function for all steps: torch.compile would trace the model again for each new one.
        self._forward = torch.compiler.disable(self._in_place_of_the_head)

    def run(
        self, model: nn.Module, inputs: Mapping[str, Any], compute: Callable[[Tensor, LinearHead], Any]
    ) -> tuple[Any, Any]:
        """The model's outputs, and the tuple that `compute` returned, whose first tensor alone may need gradients.

        The tuple is None if a compiled graph went past the layer. The outputs then hold the real logits.
        """
        self._compute = compute
        try:
            with forward_replaced(self._layer, self._forward):
                outputs = model(**inputs)
        finally:
            results, self._results, self._compute = self._results, [], None
        if not results:
            return outputs, None
        (result, head), logits = results[0], own_loss_and_logits(outputs)[1]
        if len(results) > 1 or logits is None or not follows(head, self._telltale_logits, logits.detach(), 0.02):
            raise RuntimeError(
                "The model no longer treats its logits as it did when it was probed, so the fused loss would be wrong. "
                "Build a new trainer after changing the model, or set fused_loss=False."
            )
        return outputs, result

    def _in_place_of_the_head(self, hidden: Tensor) -> Tensor:
        weight: Tensor
        bias: Tensor | None
        recipe, weight, bias = self._recipe, self._layer.weight, self._layer.bias
        if len(weight) > self._num_classes:
            weight, bias = weight[: self._num_classes], None if bias is None else bias[: self._num_classes]
        offset = recipe.fixed_offset
        if recipe.trained_offset_name:
            offset = reduce(getattr, recipe.trained_offset_name.split("."), self._model).flatten()  # type: ignore
        head = LinearHead(weight, bias, offset, recipe.scale, recipe.cap)
        result = self._compute(hidden, head)
        # FSDP2 frees the offset's memory when the layer returns.
        self._results.append((result, head._replace(offset=None if offset is None else offset.detach().clone())))
        return stand_in(hidden, self._telltale_logits) + depend_on(result[0])
