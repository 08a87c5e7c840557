"""Run a model on a small batch, repeatably, and leave no trace in it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.data.source import seeded
from hf_calib.losses.smoothing import ruled_out
from hf_calib.modeling.gpu_kernels import keeping_modes, without_cudnn_attention
from hf_calib.types import Batch, MutableBatch

_ROWS, _POSITIONS = 2, 16
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def shrunk(batch: Batch) -> MutableBatch:
    """The first positions of the longest rows of a text batch. Any other batch comes back whole."""
    batch = {name: value for name, value in batch.items() if name not in _PACKING_KEYS}
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    rows = len(batch["labels"])
    if any(value.ndim != 2 or len(value) != rows or value.is_floating_point() for value in tensors.values()):
        return batch
    mask = tensors.get("attention_mask", torch.ones_like(batch["labels"]))
    longest = mask.sum(1).argsort(descending=True, stable=True)[:_ROWS]
    left_padding = int(mask[longest[0]].int().argmax())
    for name, value in tensors.items():
        start = left_padding if value.shape == mask.shape else 0
        batch[name] = value[longest, start : start + _POSITIONS]
    return batch


@contextmanager
def trial(model: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Training mode under a fixed seed. Modes, buffers and random states are put back, also after an exception."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    config = getattr(model, "config", None)
    problem_type = getattr(config, "problem_type", None)
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        for device in {weight.device for weight in model.parameters()}:  # A device map spreads them.
            if device.type not in ("cpu", "meta"):
                stack.enter_context(_seeded_device(device))
        stack.enter_context(without_cudnn_attention())
        stack.enter_context(keeping_modes(model))
        stack.enter_context(torch.set_grad_enabled(gradients))
        try:
            model.train()
            yield
        finally:
            if config is not None and getattr(config, "problem_type", None) != problem_type:
                config.problem_type = problem_type  # A classifier's loss fills it in.
            for module, name, buffer, value in buffers:
                buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value
                setattr(module, name, buffer)


@contextmanager
def _seeded_device(device: torch.device) -> Iterator[None]:
    backend = torch.get_device_module(device)
    state = backend.get_rng_state(device)
    backend.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
    try:
        yield
    finally:
        backend.set_rng_state(state, device)


def _loss_and_sketches(
    model: nn.Module, compute_loss: Callable[[], Tensor], with_gradients: bool
) -> tuple[float, dict[str, Tensor]]:
    """The loss, and each parameter's gradient times a fixed vector. A gradient is freed as soon as it is complete."""
    sketches: dict[str, Tensor] = {}

    def sketch(name: str, parameter: Tensor) -> None:
        gradient: Any
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.to_dense()
        gradient = gradient.flatten(1) if gradient.ndim > 1 else gradient.reshape(-1, 1)
        direction = torch.arange(gradient.shape[1], device=gradient.device).mul(1.7).cos().to(gradient.dtype)
        sketches[name] = sketches.get(name, 0) + (gradient @ direction).float().cpu()

    with ExitStack() as stack, trial(model, gradients=True):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and with_gradients:
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
                stack.callback(parameter.register_post_accumulate_grad_hook(partial(sketch, name)).remove)
        loss = compute_loss()
        if loss.requires_grad and with_gradients:
            loss.backward()
    return loss.item(), sketches


class Reference:
    """A loss and its gradients, and how far rounding alone may move them. `dtype` is that of the head's product."""

    def __init__(
        self,
        model: nn.Module,
        compute_loss: Callable[[], Tensor],
        dtype: torch.dtype,
        logits: Tensor,
        with_gradients: bool,
    ) -> None:
        self._measure = partial(_loss_and_sketches, model, with_gradients=with_gradients)
        self._loss, self._sketches = self._measure(compute_loss)
        self._rounding: dict[str, float] = {}
        if dtype.itemsize < 4:
            # In 16 bits it depends on the model. A multiple of the same loss rounds otherwise, and shows how much.
            again = self._measure(lambda: 0.7 * compute_loss())[1]
            self._rounding = {name: float((again[name] / 0.7 - each).norm()) for name, each in self._sketches.items()}
            self._tolerance = 0.1
        elif logits.device.type != "cpu":
            self._tolerance = 2e-2  # An accelerator may multiply float32 in TF32.
        else:
            # Rounding grows with the logits, and pretrained GPT-2's reach 300.
            largest = float(logits.masked_fill(ruled_out(logits), 0).abs().max())
            self._tolerance = min(2e-2, 2e-5 * max(10, largest))

    def first_difference(self, compute_loss: Callable[[], Tensor]) -> str | None:
        """Name the loss or the parameter on which another way to compute it differs."""
        loss, sketches = self._measure(compute_loss)
        if not abs(self._loss - loss) <= self._tolerance / 10 * max(1, abs(self._loss)):
            return "the loss"
        # A gradient that is zero in theory, such as that of attention's key bias, holds only rounding noise.
        noise = 1e-3 * max((float(sketch.norm()) for sketch in self._sketches.values()), default=0.0)
        zero = torch.zeros(())
        for name in sorted({*self._sketches, *sketches}):
            wanted = self._sketches.get(name, zero)
            allowed = self._tolerance * (wanted.norm() + noise) + 4 * self._rounding.get(name, 0)
            if not (wanted - sketches.get(name, zero)).norm() <= allowed:
                return f"the gradient of {name}"
        return None


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's mode is put back."""
    with torch.no_grad(), keeping_modes(model), without_cudnn_attention():
        model.eval()
        yield


@contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def shadowed(owner: object, **methods: object) -> Iterator[None]:
    """For methods, where `overridden` would leave a bound one behind on the instance."""
    members = vars(owner)
    earlier = {name: members[name] for name in methods if name in members}
    members.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del members[name]
        members.update(earlier)
