"""One vector for each input: the mean of the last hidden state of the encoder, or else of the backbone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_calib.data.models import base_model, forward_arguments, is_seq2seq
from hf_calib.modeling.trials import observing


def reader_of(model: Any) -> Any:
    """The part that reads the input. None for a model that has no such part."""
    model = base_model(model)
    reader = model.get_encoder() if is_seq2seq(model) else getattr(model, "base_model", None)
    return None if reader is model else reader


def _pooled(states: Tensor, mask: Tensor | None) -> np.ndarray:
    states = states.float()
    if states.ndim == 4:
        return states.mean((2, 3)).cpu().numpy()
    if mask is None or mask.shape != states.shape[:2]:
        return states.mean(1).cpu().numpy()
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)).cpu().numpy()


def mean_states(model: Any, batch: Mapping[str, Tensor], counted: Tensor | None = None) -> np.ndarray:
    """With a pass of its own. `counted` marks the tokens to average, where that is not all that are attended."""
    reader = reader_of(model)
    inputs = {name: value for name, value in batch.items() if name in forward_arguments(reader)}
    with observing(model):
        return _pooled(reader(**inputs)[0], batch.get("attention_mask") if counted is None else counted)


class SeenStates:
    """Those of the inputs that went through the model: texts by their tokens, and anything else in order."""

    def __init__(self) -> None:
        self._by_tokens: dict[tuple[int, ...], np.ndarray] = {}
        self._others: list[np.ndarray] = []

    def note(self, module: Any, args: tuple[Any, ...], inputs: Mapping[str, Any], outputs: Any) -> None:
        tokens, mask = inputs.get("input_ids", args[0] if args else None), inputs.get("attention_mask")
        if not isinstance(tokens, Tensor) or tokens.is_floating_point():
            self._others.extend(_pooled(outputs[0], None))
        elif mask is None or mask.shape == tokens.shape:  # Not the later steps of generating.
            mask = torch.ones_like(tokens) if mask is None else mask
            for row, attended, state in zip(tokens.tolist(), mask.tolist(), _pooled(outputs[0], mask), strict=True):
                self._by_tokens.setdefault(
                    tuple(token for token, counts in zip(row, attended, strict=True) if counts), state
                )

    def of(self, row: Any, place: int) -> np.ndarray | None:
        if "input_ids" in row:
            return self._by_tokens.get(tuple(row["input_ids"]))
        return self._others[place] if place < len(self._others) else None


@contextmanager
def seeing_states(model: Any) -> Iterator[SeenStates]:
    """With no pass of its own."""
    seen = SeenStates()
    with reader_of(model).register_forward_hook(seen.note, with_kwargs=True):
        yield seen
