"""What is checked on resuming from a checkpoint, and loading the weights that the stock trainer cannot."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import PreTrainedModel

from hf_calib.calibration.record import Record
from hf_calib.data.source import seeded
from hf_calib.errors import InputError
from hf_calib.io.folder import RECORD_NAME
from hf_calib.trainer.arguments import COUNTED_PRIORS, COUNTING_SETTINGS, HEAD_SETTINGS
from hf_calib.trainer.preflight import saves_derived_prompts
from hf_calib.trainer.upstream import has_injected_adapter

logger = logging.getLogger(__name__)

OWN_LOSS = "own_loss"
_AFRESH = "Or start a new run from its weights, by giving it as the model."


def prior_to_carry_over(
    checkpoint: Path, objective: dict[str, Any], given_prior: torch.Tensor | None
) -> torch.Tensor | None:
    """Say how the objective differs from the checkpoint's, and return its unigram prior if that still applies."""
    then = Record.find(checkpoint) or Record()
    names = [name for name in then.objective | objective if name != OWN_LOSS]
    changed = [name for name in names if then.objective.get(name) != objective.get(name)]
    if {*changed} & {*HEAD_SETTINGS}:
        settings = ", ".join(f"{name}={then.objective.get(name)}" for name in HEAD_SETTINGS)
        raise InputError(f"{checkpoint} was trained with {settings}. Resuming needs the same head. {_AFRESH}")
    if not then.objective:
        logger.warning(f"{checkpoint} has no {RECORD_NAME}, so its objective cannot be compared with this run's.")
        return None
    changes = [
        f"{name} was {then.objective.get(name, 'off')} and is now {objective.get(name, 'off')}" for name in changed
    ]
    both_given = then.objective.get("smoothing_prior") == "given" and given_prior is not None
    if both_given and not np.array_equal(then.prior, given_prior):  # type: ignore[arg-type]
        changes.append("the given prior has other values")
    if changes:
        logger.warning(f"Resuming under a different objective: {'; '.join(changes)}. The new settings apply.")
    same_counting = not {*changed} & {*COUNTING_SETTINGS} and objective["smoothing_prior"] in COUNTED_PRIORS
    return torch.from_numpy(then.prior) if same_counting and then.prior is not None else None


def classes_of(model: Any) -> list[str]:
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return [names[label] for label in sorted(names)]


def check_same_classes(checkpoint: Path, stored: list[str] | None, model: Any) -> None:
    """A checkpoint of the first release, or of the stock trainer, names them only in its config."""
    if stored is None and (checkpoint / "config.json").is_file():
        names = json.loads((checkpoint / "config.json").read_bytes()).get("id2label") or {}
        stored = [names[label] for label in sorted(names, key=int)] or None
    now = classes_of(model)
    if stored is not None and stored != now:
        gone, new = [name for name in stored if name not in now], [name for name in now if name not in stored]
        change = (
            f"{gone[:8] or 'none'} are gone, and {new[:8] or 'none'} are new" if gone or new else "their order differs"
        )
        raise InputError(f"{checkpoint} was trained on other classes: {change}. Resume with the same data. {_AFRESH}")


def check_same_data(checkpoint: Path, then: Mapping[str, Any] | None, now: Mapping[str, Any]) -> None:
    changed = [name for name in now if then is not None and then.get(name, now[name]) != now[name]]
    if then is not None and changed:
        change = f"it had {then['rows']} rows, and now has {now['rows']}"
        if "rows" not in changed:
            change = f"{', '.join(changed)} changed, in value or in order"
        raise InputError(
            f"{checkpoint} was trained on other data: {change}. Resume with the same data, or set ignore_data_skip "
            f"to go on with this data on purpose. {_AFRESH}"
        )


def load_unusual_weights(checkpoint: Path, model: Any) -> bool:
    """Returns False, having done nothing, where the stock trainer loads them rightly."""
    learns_prompts = bool(getattr(model, "prompt_encoder", None))
    if (checkpoint / "adapter_model.safetensors").is_file() and (learns_prompts or has_injected_adapter(model)):
        _load_adapter(checkpoint, model)
    elif _has_renamed_weights(checkpoint, model):
        with seeded(0):
            saved = type(model).from_pretrained(
                checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype, use_kernels=False
            )
        model.load_state_dict(saved.state_dict())
    else:
        return False
    return True


def _load_adapter(checkpoint: Path, model: Any) -> None:
    from peft import set_peft_model_state_dict

    if saves_derived_prompts(model):
        raise InputError(f"PEFT saved only the output of this prompt encoder, so {checkpoint} cannot be resumed.")
    weights = load_file(checkpoint / "adapter_model.safetensors")
    if has_injected_adapter(model):
        weights = {name.removeprefix("base_model.model."): values for name, values in weights.items()}
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if unexpected := set_peft_model_state_dict(model, weights, active[0]).unexpected_keys:
        unexpected = [name for name in unexpected if name != "prompt_embeddings"]
    if unexpected:
        raise InputError(f"{checkpoint} holds another adapter than the model has: it has {unexpected[0]} too.")


def _has_renamed_weights(checkpoint: Path, model: Any) -> bool:
    """Transformers saves some families, such as Mixtral and ViT, under older names, which its trainer then skips."""
    if not isinstance(model, PreTrainedModel):
        return False
    names: set[str] = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as saved:
            names.update(saved.keys())
    return not names <= model.state_dict().keys()
