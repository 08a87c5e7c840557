"""The ways in which a model can be spread over devices: which are refused, and what the others need."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.data.models import is_partitioned, is_sharded
from hf_calib.errors import InputError
from hf_calib.modeling.trials import overridden, shadowed


def check_arrangement(model: nn.Module, tensor_ranks: int, context_ranks: int, sequence_ranks: int) -> None:
    """Refuse those that split a batch or a layer over several ranks."""
    split = getattr(getattr(model, "config", None), "distributed_config", None)
    refused = {
        "Tensor parallelism": tensor_ranks > 1,
        "Context parallelism": context_ranks > 1,
        "Sequence parallelism": sequence_ranks > 1,
        "Pipeline parallelism": (getattr(split, "pp_size", None) or 1) > 1,
        "Expert parallelism": (getattr(split, "ep_size", None) or 1) > 1,
    }
    for name, in_use in refused.items():
        if in_use:
            raise InputError(f"{name} is not supported by CalibTrainer. Use DDP, FSDP2 or DeepSpeed's ZeRO.")


def local_shard(parameter: Any) -> Tensor:
    """The values that this rank holds."""
    values = getattr(parameter, "ds_tensor", parameter).detach()
    return values.to_local() if hasattr(values, "to_local") else values


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


@contextmanager
def without_engine(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Forward passes before DeepSpeed has started. Under ZeRO-3 the weights were partitioned as they were loaded."""
    model.to(device)
    with ExitStack() as hooks:
        for module in model.modules() if is_partitioned(model) else ():
            if parameters := list(module.parameters(recurse=False)):
                _gather_for_each_call(module, parameters, hooks)
        yield


def fits_whole(model: nn.Module, device: torch.device) -> bool:
    """On one device, with as much again to spare for a pass."""
    if device.type != "cuda":
        return True
    size = sum(full_shape(parameter).numel() * parameter.element_size() for parameter in model.parameters())
    return 2 * size < torch.cuda.get_device_properties(device).total_memory


def gathered_parameters(module: nn.Module) -> AbstractContextManager[Any]:
    """In here its weights are whole, and what the first rank does to them is kept."""
    if not is_partitioned(module):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(list(module.parameters()), modifier_rank=0)


def _gather_for_each_call(module: nn.Module, parameters: list[nn.Parameter], hooks: ExitStack) -> None:
    from deepspeed import zero

    held = ExitStack()

    def gather(*_: object) -> None:
        held.enter_context(zero.GatheredParameters(parameters))

    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(lambda *_: held.close(), always_call=True))


@contextmanager
def each_weight_in_one_unit(model: PreTrainedModel, plugin: Any, layer_classes: Iterable[str]) -> Iterator[None]:
    """While Accelerate shards a model for FSDP2, which refuses a weight that is in two of its units.

    Accelerate makes units of the layers, and then of the embeddings. That fails where those are tied, as in T5 and
    BERT, or lie inside a layer, as in ViT. Tied weights are therefore left to the outermost unit.
    """
    if plugin is None or plugin.fsdp_version != 2 or is_sharded(model):
        yield
        return
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    names = {*(plugin.transformer_cls_names_to_wrap or layer_classes)}
    layers = [module for module in model.modules() if type(module).__name__ in names]
    with_ties = {type(layer).__name__ for layer in layers if any(uses[id(each)] > 1 for each in layer.parameters())}
    units = sorted({type(layer).__name__ for layer in layers} - with_ties)
    embeddings = getattr(model, "get_input_embeddings", lambda: None)()
    clashes = max(uses.values()) > 1 or any(module is embeddings for layer in layers for module in layer.modules())
    if not clashes:
        yield
        return
    with (
        overridden(plugin, transformer_cls_names_to_wrap=units),
        shadowed(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None),
    ):
        yield


def keeping_optimised_weights(accelerator: Accelerator, model: PreTrainedModel) -> AbstractContextManager[None]:
    """For a model that an evaluation has sharded already.

    Accelerate would find the optimiser's weights again by their address, which is the same for all empty shards.
    """
    stock = accelerator.prepare

    def prepare(*parts: Any, **options: Any) -> Any:
        optimisers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        weights = [[*group["params"]] for each in optimisers for group in each.param_groups]
        prepared = stock(*parts, **options)
        for group, own in zip((group for each in optimisers for group in each.param_groups), weights, strict=True):
            group["params"] = own
        return prepared

    return shadowed(accelerator, prepare=prepare) if accelerator.is_fsdp2 and is_sharded(model) else nullcontext()
