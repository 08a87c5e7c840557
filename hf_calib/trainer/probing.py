"""Probe a trainer's model wherever it lies: before training it may be on the host, offloaded or in shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device

from hf_calib.data.models import (
    attention_of,
    base_model,
    device_of,
    in_its_precision,
    is_partitioned,
    is_sharded,
    without_wrappers,
)
from hf_calib.errors import InputError
from hf_calib.losses.checks import check_labels
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import Behaviour
from hf_calib.modeling.gpu_kernels import drop_hub_kernels_that_fail
from hf_calib.run import ranks
from hf_calib.trainer.objectives.probe import NotCrossEntropy, probe

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts


def probed(trainer: TrainerParts, batch: Mapping[str, Any], why_unfused: str) -> Behaviour | str:
    """The model's behaviour, or why its loss is no cross-entropy."""
    model, device, has_engine = without_wrappers(trainer.model), trainer.args.device, trainer.deepspeed is not None
    # A backward pass would need weights that are gone by then, or set off DeepSpeed's own bookkeeping.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    compares_gradients = not (is_partitioned(model) or has_engine or is_offloaded)
    drop_hub_kernels_that_fail(model)

    def attempt() -> Behaviour | str:
        try:
            inputs = in_its_precision(model, send_to_device(dict(batch), device_of(model)))
            return probe(model, inputs, why_unfused, compares_gradients)
        except NotCrossEntropy as reason:
            return str(reason)
        except IndexError:
            # Labels reach an embedding as the input or as the decoder's input, where a bad one fails obscurely.
            config = model.config.get_text_config(decoder=True)
            check_labels(batch["labels"], config.vocab_size)
            check_labels(batch["input_ids"], config.vocab_size)
            raise

    def run() -> Behaviour | str:
        if trainer.is_fsdp_enabled and device_of(model).type != device.type and sharding.fits_whole(model, device):
            with suppress(torch.OutOfMemoryError), _as_in_training(model, device, trainer.accelerator.mixed_precision):
                return attempt()
        try:
            with _plain_attention(model) if device_of(model).type != device.type else nullcontext():
                return attempt()  # In the weights' own precision, which shows the smallest difference.
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception:
            if device_of(model).type == device.type and trainer.accelerator.mixed_precision == "no":
                raise
        with _as_in_training(model, device, trainer.accelerator.mixed_precision):
            return attempt()

    # Before FSDP shards a model, only the first rank may hold its weights. Afterwards, a pass needs all ranks.
    if is_partitioned(model) and not has_engine:
        with sharding.without_engine(model, device):
            return run()
    return run() if is_sharded(model) else ranks.from_main(run)


@contextmanager
def _plain_attention(model: Any) -> Iterator[None]:
    """Flash attention has no kernel for the host, where a model waits that may be too large for one device."""
    model = base_model(model)
    with ExitStack() as stack:
        chosen = attention_of(getattr(model, "config", None))
        if chosen not in (None, "eager", "sdpa"):
            with suppress(ValueError):
                model.set_attn_implementation("eager")
                stack.callback(model.set_attn_implementation, chosen)
        yield


@contextmanager
def _as_in_training(model: Any, device: torch.device, mixed_precision: str) -> Iterator[None]:
    """On the device, and under autocast."""
    home, dtype = device_of(model), {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)
    with ExitStack() as stack:
        if home.type != device.type:
            stack.callback(model.to, home)
            model.to(device)
            drop_hub_kernels_that_fail(model)
        # A cached cast from a pass without gradients would be used again by one that needs them.
        stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False))
        yield
