"""Run a model on a small batch, repeatably, and leave no trace in it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_calib.data.source import seeded

_ROWS, _POSITIONS = 2, 16
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def shrunk(batch: Mapping[str, Any]) -> dict[str, Any]:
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
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    config = getattr(model, "config", None)
    problem_type = getattr(config, "problem_type", None)
    device = next(model.parameters()).device
    accelerators = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        if accelerators:
            stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
            torch.get_device_module(device).manual_seed(0)
        stack.enter_context(torch.set_grad_enabled(gradients))
        try:
            model.train()
            yield
        finally:
            if config is not None and getattr(config, "problem_type", None) != problem_type:
                config.problem_type = problem_type  # A classifier's loss fills it in.
            for module, training in modes:
                module.training = training
            for module, name, buffer, value in buffers:
                buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value
                setattr(module, name, buffer)


def loss_and_gradient_sketches(model: nn.Module, compute_loss: Callable[[], Tensor]) -> tuple[float, dict[str, Tensor]]:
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
            if parameter.requires_grad:
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
                stack.callback(parameter.register_post_accumulate_grad_hook(partial(sketch, name)).remove)
        loss = compute_loss()
        if loss.requires_grad:
            loss.backward()
    return loss.item(), sketches


def first_difference(
    expected: tuple[float, dict[str, Tensor]], found: tuple[float, dict[str, Tensor]], tolerance: float
) -> str | None:
    """Name the loss or the parameter on which two results of `loss_and_gradient_sketches` differ."""
    if not abs(expected[0] - found[0]) <= tolerance / 10 * max(1, abs(expected[0])):
        return "the loss"
    # A gradient that is zero in theory, such as that of attention's key bias, holds only rounding noise.
    noise = 1e-3 * max((float(sketch.norm()) for sketch in expected[1].values()), default=0.0)
    zero = torch.zeros(())
    for name in sorted({*expected[1], *found[1]}):
        wanted = expected[1].get(name, zero)
        if not (wanted - found[1].get(name, zero)).norm() <= tolerance * (wanted.norm() + noise):
            return f"the gradient of {name}"
    return None
