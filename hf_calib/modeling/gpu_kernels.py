"""Kernels that the stock stack turns on for a GPU, and that can do harm there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from hf_calib.data.models import base_model

logger = logging.getLogger(__name__)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It plans anew for each shape, which takes far longer than a pass, and each generated token is a new shape."""
    cuda = torch.backends.cuda
    was_on = cuda.cudnn_sdp_enabled()
    # It stays on for a user who has left attention no other kernel.
    cuda.enable_cudnn_sdp(was_on and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_on)


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Put each module back into the mode, of training or evaluation, that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            if getattr(module, "use_kernels", False) and module.training != training:
                module.train(training)  # Only this brings back the Hub's kernels of that mode.
        for module, training in modes:
            module.training = training


def drop_hub_kernels_that_fail(model: nn.Module) -> None:
    """Transformers fetches them at each change between training and evaluating, and raises where it cannot."""
    inner = base_model(model)
    if getattr(inner, "use_kernels", False):
        with keeping_modes(inner):
            try:
                for training in (True, False, True):  # Whichever mode they were last fetched for, both are tried.
                    inner.train(training)
            except Exception as error:  # Offline, or behind a proxy, each client raises something else.
                logger.info(f"Going on without the Hub's kernels, which cannot be loaded ({error!r:.120}).")
                inner.use_kernels = False
