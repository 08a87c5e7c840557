"""What a backbone makes of its input: the features that reach its head, and one vector for each row."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.data.models import base_model, forward_arguments, is_seq2seq
from hf_calib.modeling.behaviour import LABEL_NAMES
from hf_calib.modeling.capture import forward_replaced
from hf_calib.modeling.head import backbone_of, head_parameters, head_within_backbone, trace
from hf_calib.modeling.trials import observing
from hf_calib.types import Batch, ModelOutput, MutableBatch

_MOST_KEPT_BYTES = 2 << 30
_INPUT_NAMES = ("input_ids", "pixel_values", "input_features")
_STRIDE = 13  # Every so many values tell one image or recording from another, in a fraction of the time.


def give_own_rate(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter], rate: float) -> None:
    chosen = {id(parameter) for parameter in parameters}
    for group in list(optimizer.param_groups):
        moved = [parameter for parameter in group["params"] if id(parameter) in chosen]
        if len(moved) == len(group["params"]):
            group["lr"] = rate if moved else group["lr"]
        elif moved:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) not in chosen]
            optimizer.add_param_group(group | {"params": moved, "lr": rate})


class Features:
    """The input of the head's last layer, row by row. With `keeps`, that of its first layer is kept for `replayed`.

    `layer` is None unless the head is a chain of layers on one vector a row, the last of which gives the logits.
    """

    def __init__(self, model: PreTrainedModel, inputs: Batch, keeps: bool = False) -> None:
        self._model, self._keeps = model, keeps
        self.kept: dict[bytes, Tensor] = {}
        self._backbone_outputs: Any = None
        self._entry, self.layer = self._ends_of_head(inputs)

    def _ends_of_head(self, inputs: Batch) -> tuple[Any, Any]:
        def keep(*call: Any) -> None:
            self._backbone_outputs = call[-1]

        model = self._model
        with observing(model), backbone_of(model).register_forward_hook(keep):
            traced = trace(model, {name: value[:1] for name, value in inputs.items()})
        of_head, last = {id(parameter) for parameter in head_parameters(model)}, traced.plain_head
        first = next((call for call in traced.calls if id(call.layer.weight) in of_head), None)
        self._keeps &= isinstance(self._backbone_outputs, Mapping)  # Only such outputs can be stood in for.
        if first is None or last is None:
            return None, None
        return (
            (first.layer, last.layer) if last.layer.bias is not None and first.input_dimensions == 2 else (None, None)
        )

    def of(self, inputs: Batch) -> Tensor:
        seen: list[Tensor] = []
        with ExitStack() as stack, observing(self._model):
            for module in (self._entry, self.layer):
                stack.enter_context(module.register_forward_pre_hook(lambda _, given: seen.append(given[0].cpu())))
            self._model(**inputs)
        if self._keeps and len(self.kept) * seen[0][0].nbytes < _MOST_KEPT_BYTES:
            self.kept.update(zip(_row_keys(inputs), seen[0].clone(), strict=True))
        return seen[-1].float()

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """In here, a batch whose rows were all kept skips the backbone. A cropped or mixed image is another row."""
        model, backbone = self._model, backbone_of(self._model)
        run_backbone = backbone.forward
        known: list[Tensor] = []
        text_shape: list[int] = []
        entry_name = next(name for name, module in model.named_modules() if module is self._entry)
        entry_hook = ExitStack()

        def for_this_batch(output: Tensor) -> Tensor:
            """Only the shape counts, since the head's input is replaced."""
            if text_shape and output.ndim == 3:
                return output[:, :1].expand(*text_shape, -1)
            return output.expand(len(known), *output.shape[1:])

        def look_up(module: nn.Module, args: tuple[object, ...], inputs: MutableBatch) -> None:
            tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
            is_plain = not args and not any(value.requires_grad for value in tensors.values())
            keys = _row_keys(tensors) if is_plain else []
            text_shape[:] = tensors["input_ids"].shape if "input_ids" in tensors else ()
            known[:] = [self.kept[key] for key in keys] if all(key in self.kept for key in keys) else []
            # Found anew, since a head temperature puts another layer there while the model trains.
            entry_hook.close()
            entry_hook.enter_context(model.get_submodule(entry_name).register_forward_pre_hook(into_head, prepend=True))

        def backbone_or_stand_in(*args: Any, **kwargs: Any) -> Any:
            if not known:
                return run_backbone(*args, **kwargs)
            return type(self._backbone_outputs)(
                **{
                    name: for_this_batch(value)
                    for name, value in self._backbone_outputs.items()
                    if isinstance(value, Tensor)
                }
            )

        def into_head(module: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (torch.stack(known).to(given[0]),) if known else given

        with entry_hook, ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(look_up, with_kwargs=True))
            # So that a call of the backbone alone really runs it.
            stack.enter_context(model.register_forward_hook(lambda *_: known.clear(), always_call=True))
            stack.enter_context(forward_replaced(backbone, backbone_or_stand_in))
            yield


def _row_keys(inputs: Mapping[str, Tensor]) -> list[bytes]:
    """A digest of each row without its padding."""
    tensors = {name: value.cpu() for name, value in sorted(inputs.items()) if name not in LABEL_NAMES}
    mask, keys = tensors.pop("attention_mask", None), []
    for row in range(len(next(iter(tensors.values())))):
        digest = hashlib.blake2b()
        for values in tensors.values():
            own = values[row] if mask is None or mask.shape != values.shape else values[row][mask[row] != 0]
            digest.update(own.contiguous().flatten().view(torch.uint8).numpy().data)
        keys.append(digest.digest())
    return keys


def get_encoder(model: PreTrainedModel) -> Any:
    """The part that reads the input. None for a model that has no such part."""
    model = base_model(model)
    if is_seq2seq(model):
        return model.get_encoder()
    is_bare = getattr(model, "base_model", model) is model and not hasattr(model, "classifier")
    return None if is_bare else backbone_of(model)


def _pooled(states: Tensor, mask: Tensor | None) -> np.ndarray:
    states = states.detach().float()
    if states.ndim == 2:
        return states.cpu().numpy().copy()
    if states.ndim == 4:
        return states.mean((2, 3)).cpu().numpy()
    if mask is None or mask.shape != states.shape[:2]:
        return states.mean(1).cpu().numpy()
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)).cpu().numpy()


def input_in(inputs: Batch) -> Any:
    return next((inputs[name] for name in _INPUT_NAMES if inputs.get(name) is not None), None)


@contextmanager
def _watching(model: PreTrainedModel, note: Callable[..., None]) -> Iterator[None]:
    """`note` gets the input of each pass of the reader, its mask and its states."""
    reader = get_encoder(model)
    before_head: list[Tensor] = []

    def after(module: nn.Module, args: tuple[object, ...], inputs: Batch, outputs: ModelOutput) -> None:
        given = args[0] if args and args[0] is not None else input_in(inputs)
        note(given, inputs.get("attention_mask"), before_head.pop() if before_head else outputs[0])

    with ExitStack() as stack:
        if (head := head_within_backbone(base_model(model))) is not None:
            stack.enter_context(head.register_forward_pre_hook(lambda _, given: before_head.append(given[0])))
        stack.enter_context(reader.register_forward_hook(after, with_kwargs=True))
        yield


def mean_states(model: PreTrainedModel, batch: Mapping[str, Tensor], counted: Tensor | None) -> np.ndarray:
    """With a pass of its own. `counted` marks the tokens to average."""
    reader, found = get_encoder(model), []
    inputs = {name: value for name, value in batch.items() if name in forward_arguments(reader)}
    with observing(model), _watching(model, lambda given, mask, states: found.append(_pooled(states, counted))):
        reader(**inputs) if inputs else reader(input_in(batch))
    return found[0]


class SeenStates:
    """The mean hidden state of each input that went through the model, by its content. The first one stays."""

    def __init__(self) -> None:
        self.known: dict[bytes, np.ndarray] = {}
        self._precision = torch.float32

    @contextmanager
    def watching(self, model: PreTrainedModel) -> Iterator[None]:
        with _watching(model, self._note):
            yield

    def _note(self, given: Any, mask: Tensor | None, states: Tensor) -> None:
        if not isinstance(given, Tensor) or len(given) != len(states):
            return
        # The later steps of generating have a longer mask.
        if given.is_floating_point() or mask is None or mask.shape == given.shape:
            if given.is_floating_point():
                mask, self._precision = None, given.dtype
            for key, state in zip(_keys(given, mask), _pooled(states, mask), strict=True):
                self.known.setdefault(key, state)

    def of(self, given: Any, counted: Tensor | None = None) -> list[np.ndarray | None]:
        """For each row of a batch's tokens, pixels or sound. None for one that was not seen."""
        given = torch.as_tensor(given)
        given = given.to(self._precision) if given.is_floating_point() else given
        return [self.known.get(key) for key in _keys(given, counted)]


def _keys(given: Tensor, mask: Tensor | None) -> list[bytes]:
    if given.is_floating_point():
        rows: Any = given.detach().flatten(1)[:, ::_STRIDE].float().cpu().numpy()
    elif mask is None:
        rows = given.long().cpu().numpy()
    else:
        rows = (row[own] for row, own in zip(given.long().cpu().numpy(), mask.bool().cpu().numpy(), strict=True))
    return [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in rows]
