"""What rules a replay out. A graph runs none of the Python that it was captured from, and sees no change to it."""

from collections.abc import Callable, Iterator
from inspect import isfunction
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, Trainer

from hf_calib.data.models import without_wrappers
from hf_calib.modeling import sharding
from hf_calib.modeling.capture import is_dispatched
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.vision.head import SharedBatchNorm

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SET_BY_SAVING = ("architectures", "dtype", "transformers_version")
_STEP_METHODS = (
    "training_step",
    "compute_loss",
    "compute_loss_context_manager",
    "get_batch_samples",
    "_prepare_inputs",
    "_prepare_input",
    "_clip_grad_norm",
    "_get_grad_norm",
)


def obstacle_in_trainer(trainer: Trainer, objective: TokenObjective | None) -> str:
    """Empty if there is none."""
    args, model = trainer.args, without_wrappers(trainer.model)
    shares_statistics = any(isinstance(module, SharedBatchNorm | nn.SyncBatchNorm) for module in model.modules())
    is_compiled = (
        args.torch_compile or model is not trainer.model or trainer.accelerator.state.dynamo_plugin.backend != "NO"
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    obstacles = {
        "the model keeps its own loss": objective is None,
        "compute_loss_func replaces the loss": trainer.compute_loss_func is not None,
        "the model is sharded": sharding.is_split(trainer),
        "the model is compiled or wrapped": is_compiled,
        "the model lies on several devices": args.n_gpu > 1 or any(map(is_dispatched, model.modules())),
        "fp16 and fp8 scale their values as they go": trainer.accelerator.mixed_precision not in ("no", "bf16"),
        "the trained weights are not plain float32": not trained or any(map(_is_unusual, trained)),
        "the optimiser steps in the backward pass": args.optim.value.endswith(("lomo", "layerwise")),
        "mixup draws its partners on the CPU": args.mixup_alpha,
        "MaCS seeds its noise on the CPU": args.macs and args.consistency_weight,
        "there is a teacher": objective is not None and objective.teacher is not None,
        "BatchNorm shares its statistics among the ranks": shares_statistics and args.world_size > 1,
    }
    found = next((obstacle for obstacle, is_there in obstacles.items() if is_there), "")
    return found or _own_step(trainer) or hook_in(model)


def _is_unusual(weight: Tensor) -> bool:
    return weight.dtype != torch.float32 or type(weight) is not nn.Parameter


def _own_step(trainer: Trainer) -> str:
    for kind in type(trainer).__mro__:
        own = [name for name in _STEP_METHODS if name in vars(kind)]
        if own and kind is not Trainer and not kind.__module__.startswith("hf_calib."):
            return f"{kind.__name__} has its own {own[0]}"
    return next((f"the trainer's {name} was replaced" for name in _STEP_METHODS if name in vars(trainer)), "")


def hook_in(model: nn.Module) -> str:
    """The libraries' own functions are let through, since they do the same in every pass."""
    for place, hook in _hooks(model):
        if not (isfunction(hook) and hook.__module__.startswith(("transformers.", "peft.", "hf_calib."))):
            return f"{place} has a hook"
    return ""


def _hooks(model: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    for kind in _HOOKS:
        for hook in getattr(nn.modules.module, f"_global{kind}").values():
            yield "every module", hook
        for name, module in model.named_modules():
            for hook in getattr(module, kind).values():
                yield name or "the model", hook
    for name, weight in model.named_parameters():
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks):
            for hook in (hooks or {}).values():
                yield name, hook


class Snapshot:
    """What the graphs have baked in: the settings of the modules, configs and arguments, and the weights' addresses.

    A callback may change any of them between two steps. Comparing is done in C, and takes a fraction of a millisecond.
    """

    def __init__(self, model: nn.Module, args: Any) -> None:
        settings = [vars(args), *(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)]
        configs = set()
        for module in model.modules():
            settings.append(vars(module))
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig):
                    settings.append(vars(value))
                    configs.add(id(vars(value)))
                elif isinstance(value, dict) and (value or name in _HOOKS):
                    settings.append(value)
        self._settings = list({id(each): each for each in settings}.values())
        self._copies = [dict(each) for each in self._settings]
        self._configs = [pair for pair in zip(self._settings, self._copies, strict=True) if id(pair[0]) in configs]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._places = self._current_places()

    def _current_places(self) -> tuple[list[Any], ...]:
        is_trained_and_hooks = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
        return list(map(Tensor.data_ptr, self._tensors)), list(map(is_trained_and_hooks, self._tensors))

    def still_holds(self) -> bool:
        for config, copy in self._configs:
            copy.update({name: config[name] for name in _SET_BY_SAVING if name in config})
        try:
            return self._settings == self._copies and self._current_places() == self._places
        except (RuntimeError, ValueError):  # An array was replaced, and comparing the two gives no single answer.
            return False
