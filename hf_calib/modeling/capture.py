"""Run a computation in place of a model's output layer, for one forward pass.

It runs inside the layer's own `forward`, which is the only place where FSDP2 and autocast are sure to have the weight
whole and the precision set. The model goes on with a stand-in of one position.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_calib.losses.head import LinearHead
from hf_calib.losses.smoothing import ruled_out
from hf_calib.modeling.behaviour import HeadSpec, own_loss_and_logits
from hf_calib.modeling.trials import shadowed
from hf_calib.types import Batch

_UNFAITHFUL = (
    "The model no longer treats its logits as it did when it was probed, so the fused loss would be wrong. "
    "Build a new trainer after changing the model, or set fused_loss=False."
)


def is_dispatched(module: nn.Module) -> bool:
    """Whether Accelerate moves this module's inputs or weights for each call, as under a device map."""
    return "_hf_hook" in vars(module)


def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    name = "_old_forward" if is_dispatched(module) else "forward"  # Inside Accelerate's hook.
    return shadowed(module, **{name: forward})


def depend_on(tensor: Tensor) -> Tensor:
    """Exactly zero, but linked to `tensor` in the graph, which is how DDP and FSDP2 find what takes part."""
    return tensor.flatten()[:0].sum().float()


def stand_in(hidden: Tensor, values: Tensor, for_every_row: bool) -> Tensor:
    """`values` as the logits that the model gets in place of real ones: `[1, 1, classes]`, or one for each row."""
    return values.to(hidden.device).expand(len(hidden) if for_every_row else 1, 1, -1).clone()


def synthetic_logits(num_classes: int) -> Tensor:
    """Small and large values of both signs, among which any scale or cap shows."""
    signs = torch.arange(num_classes) % 2 * 2 - 1
    return torch.logspace(-1, 3, num_classes) * signs


def follows(head: LinearHead, given: Tensor, returned: Tensor, tolerance: float) -> Tensor:
    """Whether `head`'s scale, cap and offset turn the `given` logits into those that the model `returned`."""
    if returned.shape[1:] != (1, len(head.weight)):
        return returned.new_zeros((), dtype=torch.bool)
    expected = head.scale * given[: len(head.weight)].to(returned.device)
    expected = expected if head.cap is None else head.cap * (expected / head.cap).tanh()
    if head.offset is not None:
        expected = expected + head.offset.detach().to(returned.device)
    close = torch.isclose(returned.float(), expected, rtol=tolerance, atol=tolerance)
    return (close | (ruled_out(returned) & ruled_out(expected))).all()


class HeadCapture:
    """Runs a function in place of the output layer, and checks what the model does to the logits after that."""

    def __init__(self, model: nn.Module, spec: HeadSpec, num_classes: int) -> None:
        self._model, self._spec, self._num_classes = model, spec, num_classes
        self._layer = cast(nn.Linear, model.get_submodule(spec.name))
        self._synthetic_logits = synthetic_logits(self._layer.out_features)
        self._fixed_offset = spec.fixed_offset
        self.is_faithful = torch.tensor(True)  # Changed in place, since a CUDA graph holds its address.
        self._compute: Any = None
        self._results: list[tuple[Any, LinearHead]] = []
        # One function for all steps: torch.compile would trace the model again for each new one.
        self._forward = torch.compiler.disable(self._in_place_of_the_head)

    def run(
        self,
        model: nn.Module,
        inputs: Batch,
        compute: Callable[[Tensor, LinearHead], Any],
        checks_later: bool = False,
    ) -> tuple[Any, Any]:
        """The model's outputs, and the tuple that `compute` returned, whose first tensor alone may need gradients.

        The tuple is None if a compiled graph went past the layer. The outputs then hold the real logits.
        With `checks_later`, the caller answers for `check`, and the host does not wait for the device here.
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
        if len(results) > 1 or logits is None:
            is_faithful = torch.zeros_like(self.is_faithful)
        else:
            is_faithful = follows(head, self._synthetic_logits, logits.detach(), 0.02)
        if checks_later:
            self.is_faithful = self.is_faithful.to(is_faithful.device).logical_and_(is_faithful)
        elif not is_faithful:
            raise RuntimeError(_UNFAITHFUL)
        return outputs, result

    def check(self) -> None:
        """Raise if a check that `run` put off has failed, and start afresh."""
        if not self.is_faithful:
            self.is_faithful.fill_(True)
            raise RuntimeError(_UNFAITHFUL)

    def _in_place_of_the_head(self, hidden: Tensor) -> Tensor:
        weight: Tensor
        bias: Tensor | None
        spec, weight, bias = self._spec, self._layer.weight, self._layer.bias
        if len(weight) > self._num_classes:
            weight, bias = weight[: self._num_classes], None if bias is None else bias[: self._num_classes]
        # Kept on the device, since a copy to it makes the host wait too.
        self._synthetic_logits = self._synthetic_logits.to(hidden.device)
        offset = self._fixed_offset = None if self._fixed_offset is None else self._fixed_offset.to(hidden.device)
        if spec.trained_offset_name:
            offset = reduce(getattr, spec.trained_offset_name.split("."), self._model).flatten()  # type: ignore
        head = LinearHead(weight, bias, offset, spec.scale, spec.cap)
        result = self._compute(hidden, head)
        # When the layer returns, FSDP2 frees its parameters' memory, and ZeRO-3 empties them.
        kept_offset = None if offset is None else offset.detach().clone()
        self._results.append((result, head._replace(weight=torch.empty(len(weight), 0), offset=kept_offset)))
        return stand_in(hidden, self._synthetic_logits, spec.needs_every_row) + depend_on(result[0])
