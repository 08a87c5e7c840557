"""Write a repair into a model's weights, so that stock Transformers returns repaired logits.

No model is named here. A pass over real inputs shows which layers come last, each way of changing them is tried, and
one is kept only if the model then gives the repaired probabilities.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Affine, Repair
from hf_calib.data.source import seeded
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import ruled_out
from hf_calib.modeling.behaviour import own_loss_and_logits
from hf_calib.modeling.head import trace
from hf_calib.modeling.trials import observing
from hf_calib.types import Batch, MutableBatch

logger = logging.getLogger(__name__)

# In the config, so that it travels with the weights wherever they are saved again.
MARK, _LIMITS_MARK = "folded_repair", "folded_settings"
_MOST_CHECKED_LOGITS = 2_000_000
_SMALLEST_REPAIR = 4e-3  # A change below this may vanish when bfloat16 rounds a weight.


@dataclass
class _Edit:
    tensors: list[tuple[Tensor, Tensor]]
    settings: list[tuple[Any, str, Any]] = field(default_factory=list)

    def swap(self) -> None:
        """Make the change, or if it has been made, undo it."""
        for tensor, values in self.tensors:
            earlier = tensor.detach().clone()
            tensor.data.copy_(values)
            values.copy_(earlier)
        for place, (owner, name, value) in enumerate(self.settings):
            self.settings[place] = (owner, name, getattr(owner, name))
            setattr(owner, name, value)

    @contextmanager
    def tried(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()


def folded_repair(model: PreTrainedModel) -> Repair | None:
    """The repair that the model's weights hold. An adapter on top of them has been trained since."""
    mark = getattr(getattr(model, "config", None), MARK, None)
    return Repair.from_json(mark) if mark and not getattr(model, "peft_config", None) else None


def forget_fold(model: PreTrainedModel) -> None:
    """Treat a repair in the weights as part of the model, so that another can be fitted on top."""
    if hasattr(getattr(model, "config", None), MARK):
        delattr(model.config, MARK)


def logits_of(model: nn.Module, inputs: Batch) -> Tensor:
    """In float64, and of no more positions than a check needs."""
    with _checking(model):
        logits = own_loss_and_logits(model(**inputs))[1]
    if logits is None:
        raise InputError(f"{type(model).__name__} returns no logits, so there is nothing to calibrate.")
    return _sampled(logits)


def _sampled(logits: Tensor) -> Tensor:
    step = -(-logits.numel() // _MOST_CHECKED_LOGITS) if logits.ndim == 3 else 1
    return (logits[:, ::step] if step > 1 else logits).cpu().double()


@contextmanager
def _checking(model: nn.Module) -> Iterator[None]:
    """TF32 rounds a float32 product to three digits, which would look like a wrong fold."""
    with ExitStack() as stack, observing(model), seeded(0):
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def shows_repair(logits: Tensor, expected: Tensor, unrepaired: Tensor, allowed: float) -> bool:
    """Within `allowed` of what is expected, and nearer to that than to no repair, which half precision could hide."""
    possible = ~ruled_out(expected)
    actual, wanted, before = (values.log_softmax(-1)[possible] for values in (logits, expected, unrepaired))
    is_unchanged = torch.equal(actual, before) and mismatch(unrepaired, expected) > _SMALLEST_REPAIR
    is_nearer = (actual - wanted).norm() <= (actual - before).norm() or mismatch(unrepaired, expected) <= allowed / 4
    return mismatch(logits, expected) <= allowed and bool(is_nearer) and not is_unchanged


def mismatch(logits: Tensor, expected: Tensor) -> float:
    """The largest difference in log-probability, relative to their spread."""
    actual, wanted = (values.log_softmax(-1)[~ruled_out(expected)] for values in (logits, expected))
    return float((actual - wanted).abs().max().nan_to_num(torch.inf) / wanted.abs().max().clamp_min(1))


def tolerance(dtype: torch.dtype) -> float:
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def fold_best(model: PreTrainedModel, repairs: Sequence[Repair], inputs: Batch) -> Repair:
    """Fold the first of the repairs that can be, in place, and return it. If none can, the model is as it was."""
    if folded_repair(model) is not None:
        raise InputError(f"The weights hold {folded_repair(model)} already, and a repair is never applied twice.")
    before = _settings_of_the_head(model)
    for repair in repairs:
        if _fold(model, repair, inputs):
            if repair.method != "none" and hasattr(model, "config"):
                setattr(model.config, MARK, repair.as_json())
                if limits := [name for name, value in _settings_of_the_head(model).items() if value != before[name]]:
                    setattr(model.config, _LIMITS_MARK, limits)
            return repair
    raise InputError(
        f"No change to the last layers of {type(model).__name__} gives exactly {repairs[-1]}, so it cannot be folded "
        "into the weights. Apply it after loading, with hf_calib.apply_calibration."
    )


def _soft_caps(config: PreTrainedConfig) -> dict[str, float]:
    return {
        name: value
        for name, value in vars(config).items()
        if "softcap" in name.replace("_", "") and not name.startswith(("attn", "attention")) and value
    }


def _settings_of_the_head(model: PreTrainedModel) -> MutableBatch:
    config = model.config.get_text_config(decoder=True) if hasattr(model, "config") else model
    return {
        "soft_cap": _soft_caps(config),
        "untied": getattr(getattr(model, "config", None), "tie_word_embeddings", None),
    }


def limits_of_fold(model: PreTrainedModel) -> list[str]:
    """The settings that the fold changed beside the weights. Other runtimes may not read those."""
    return getattr(getattr(model, "config", None), _LIMITS_MARK, [])


def _fold(model: PreTrainedModel, repair: Repair, inputs: Batch) -> bool:
    affine = repair.affine()
    if affine is None or repair.method == "none":
        return affine is not None
    with _checking(model):
        traced = trace(model, inputs)
    if traced.logits is None or not traced.heads:
        return False
    layers, heads = ([call.layer for call in calls] for calls in (traced.calls, traced.heads))
    unrepaired, dtype = _sampled(traced.logits), traced.calls[-1].dtype
    expected = repair.apply_to_tensor(unrepaired)

    def error_of(edit: _Edit) -> float:
        with edit.tried():
            logits = logits_of(model, inputs)
        return mismatch(logits, expected) if shows_repair(logits, expected, unrepaired, tolerance(dtype)) else torch.inf

    is_tied = _is_shared(model, heads[-1].weight)
    if affine.bias is not None:
        edits = [] if is_tied else _affine_edits(heads, affine)
    else:
        edits = _scaling_edits(model, layers, heads, float(affine.scale), is_tied)
    errors = [error_of(edit) for edit in edits]
    if errors and min(errors) <= tolerance(dtype):
        edits[errors.index(min(errors))].swap()
        return True
    return is_tied and affine.bias is None and _untie(model, heads[-1], float(affine.scale), inputs, expected, dtype)


def _is_shared(model: nn.Module, weight: Tensor) -> bool:
    return sum(other is weight for _, other in model.named_parameters(remove_duplicate=False)) > 1


def _last_heads(heads: list[nn.Linear]) -> list[list[nn.Linear]]:
    """The last layer, and the last two: DeiT with its teacher averages those."""
    has_twin = len(heads) > 1 and heads[-2] is not heads[-1] and heads[-2].weight.shape == heads[-1].weight.shape
    return [heads[-1:], heads[-2:]] if has_twin else [heads[-1:]]


def _affine_edits(heads: list[nn.Linear], affine: Affine) -> list[_Edit]:
    def changes(head: nn.Linear) -> list[tuple[Tensor, Tensor]]:
        weight, bias = head.weight.detach().cpu().double(), head.bias.detach().cpu().double()
        scale, shift = torch.as_tensor(affine.scale), torch.as_tensor(affine.bias)
        times = torch.matmul if scale.ndim == 2 else lambda each, values: each[:, None] * values
        if affine.is_centred:
            weight, bias = weight - weight.mean(0), bias - bias.mean()
        return [
            (head.weight, times(scale, weight).to(head.weight)),
            (head.bias, (times(scale, bias[:, None])[:, 0] + shift).to(head.bias)),
        ]

    assert affine.bias is not None
    return [
        _Edit([change for head in group for change in changes(head)])
        for group in _last_heads(heads)
        if all(head.bias is not None and head.out_features == len(affine.bias) for head in group)
    ]


def _scaled(scale: float, *tensors: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}.values()
    return [(tensor, torch.where(ruled_out(tensor), tensor, tensor * scale).detach()) for tensor in distinct]


def _after_the_head(model: PreTrainedModel, head: nn.Linear, scale: float) -> _Edit:
    """The biases that are added to the logits, such as BART's, and a soft cap, such as Gemma's."""
    of_layers = {id(getattr(module, "bias", None)) for module in model.modules() if hasattr(module, "weight")}
    biases = [
        tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name.endswith("bias") and tensor.numel() == head.out_features and id(tensor) not in of_layers
    ]
    config = model.config.get_text_config(decoder=True) if hasattr(model, "config") else model
    caps = [(config, name, float(value * scale)) for name, value in _soft_caps(config).items()]
    return _Edit(_scaled(scale, head.bias, *biases), caps)


def _scaling_edits(
    model: PreTrainedModel, layers: list[Any], heads: list[nn.Linear], scale: float, is_tied: bool
) -> list[_Edit]:
    def with_the_rest(tensors: list[tuple[Tensor, Tensor]]) -> _Edit:
        rest = _after_the_head(model, heads[-1], scale)
        return _Edit(tensors + rest.tensors, rest.settings)

    if not is_tied:
        return [
            with_the_rest(_scaled(scale, *(head.weight for head in group), *(head.bias for head in group[:-1])))
            for group in _last_heads(heads)
        ]
    # The head is also the embedding, so the layer before it is scaled: as a rule, a normalisation.
    before = layers[max(0, layers.index(heads[-1]) - 1)]
    scaled_bias = partial(_scaled, scale, getattr(before, "bias", None))
    gain_from_one = (before.weight.detach() + 1) * scale - 1  # Gemma's gain is 1 + w.
    return [
        with_the_rest(_scaled(scale, before.weight) + scaled_bias()),
        with_the_rest([(before.weight, gain_from_one), *scaled_bias()]),
    ]


def _untie(
    model: PreTrainedModel, head: nn.Linear, scale: float, inputs: Batch, expected: Tensor, dtype: torch.dtype
) -> bool:
    """Give the head a weight of its own. Loading may tie it again, so it is checked after a round trip."""
    if not hasattr(getattr(model, "config", None), "tie_word_embeddings"):
        return False
    edit = _after_the_head(model, head, scale)
    edit.settings += [(head, "weight", nn.Parameter(head.weight.detach() * scale))]
    edit.settings += [(model.config, "tie_word_embeddings", False)]
    with edit.tried(), tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder, dtype=model.dtype, use_kernels=False).to(model.device)
        is_exact = mismatch(logits_of(loaded, inputs), expected) <= tolerance(dtype)
    if is_exact:
        edit.swap()
    return is_exact


def merged(model: PreTrainedModel, inputs: Batch) -> Any:
    """The base model with its adapter added into the weights, checked against the adapter's own output."""
    if not hasattr(model, "peft_config"):
        return model
    check_can_merge(model)
    model.float()  # Half precision would round most of a small update away.
    # The adapter's layers lie inside the base model, which, unlike the outer one, was not wrapped in autocast.
    expected, dtype = logits_of(model.get_base_model(), inputs), next(model.parameters()).dtype
    model = model.merge_and_unload()
    forget_fold(model)
    if mismatch(logits_of(model, inputs), expected) > 10 * tolerance(dtype):
        raise InputError(
            "Merging the adapter changes the model's output, as it does where a layer that it adapts is tied to "
            "another. Keep the adapter, and apply the repair with hf_calib.apply_calibration."
        )
    return model


def _is_quantized(model: nn.Module) -> bool:
    """Packed weights are integers, or floats of one byte."""
    is_packed = (not weight.is_floating_point() or weight.element_size() < 2 for weight in model.parameters())
    return getattr(getattr(model, "config", None), "quantization_config", None) is not None or any(is_packed)


def check_can_merge(model: PreTrainedModel) -> None:
    if hasattr(model, "peft_config") and _is_quantized(model):
        raise InputError(
            "Merging the adapter into quantized weights would round the fine-tuning away. Save the run without "
            "folding, and run `hf-calib export` on it. Its adapter_config.json must name a base model that is not "
            "quantized, as base_model_name_or_path."
        )
    if hasattr(model, "peft_config") and not hasattr(model, "merge_and_unload"):
        raise InputError(
            "This adapter cannot be merged into the weights, so no repair can be folded. "
            "Apply the repair after loading, with hf_calib.apply_calibration."
        )


def with_fold_of(model: PreTrainedModel, record: Record) -> Record:
    """The weights may hold a repair that the record beside them does not know of."""
    held = folded_repair(model)
    is_known = held is None or record.calibration.folded
    return record if is_known else replace(record, calibration=Calibration(repair=held, folded=True))


def fold_calibration(
    model: PreTrainedModel, calibration: Calibration, repairs: Sequence[Repair], inputs: Batch
) -> Calibration:
    """Fold the first of `repairs` that can be, and return what the record then says."""
    repair = fold_best(model, repairs, inputs)
    if repair != calibration.remaining_repair:
        logger.warning(
            f"The best repair, {calibration.remaining_repair}, cannot be folded into weights. They get the best that "
            f"can: {repair}."
        )
    return calibration.after_folding(repair)
