"""One vector for each input: the mean of the last hidden state of the encoder, or else of the backbone."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_calib.data.models import base_model, forward_arguments, is_seq2seq
from hf_calib.modeling.head import head_within_backbone
from hf_calib.modeling.trials import observing

_INPUT_NAMES = ("input_ids", "pixel_values", "input_features")
_STRIDE = 13  # Every so many values tell one image or recording from another, in a fraction of the time.


def reader_of(model: Any) -> Any:
    """The part that reads the input. None for a model that has no such part."""
    model = base_model(model)
    reader = model.get_encoder() if is_seq2seq(model) else getattr(model, "base_model", None)
    return None if reader is model else reader


def _pooled(states: Tensor, mask: Tensor | None) -> np.ndarray:
    states = states.detach().float()
    if states.ndim == 2:
        return states.cpu().numpy().copy()
    if states.ndim == 4:
        return states.mean((2, 3)).cpu().numpy()
    if mask is None or mask.shape != states.shape[:2]:
        return states.mean(1).cpu().numpy()
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)).cpu().numpy()


def input_in(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[name] for name in _INPUT_NAMES if inputs.get(name) is not None), None)


@contextmanager
def _watching(model: Any, note: Any) -> Iterator[None]:
    """`note` gets the input of each pass of the reader, its mask and its states."""
    reader = reader_of(model)
    before_head: list[Tensor] = []

    def after(module: Any, args: tuple[Any, ...], inputs: Mapping[str, Any], outputs: Any) -> None:
        given = args[0] if args and args[0] is not None else input_in(inputs)
        note(given, inputs.get("attention_mask"), before_head.pop() if before_head else outputs[0])

    with ExitStack() as stack:
        if (head := head_within_backbone(base_model(model))) is not None:
            stack.enter_context(head.register_forward_pre_hook(lambda _, given: before_head.append(given[0])))
        stack.enter_context(reader.register_forward_hook(after, with_kwargs=True))
        yield


def mean_states(model: Any, batch: Mapping[str, Tensor], counted: Tensor | None) -> np.ndarray:
    """With a pass of its own. `counted` marks the tokens to average."""
    reader, found = reader_of(model), []
    inputs = {name: value for name, value in batch.items() if name in forward_arguments(reader)}
    with observing(model), _watching(model, lambda given, mask, states: found.append(_pooled(states, counted))):
        reader(**inputs) if inputs else reader(input_in(batch))
    return found[0]


class SeenStates:
    """Those of the inputs that went through the model, by their content. The first that is seen of each stays."""

    def __init__(self) -> None:
        self.known: dict[bytes, np.ndarray] = {}
        self._precision = torch.float32

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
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
