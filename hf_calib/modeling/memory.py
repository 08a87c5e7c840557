"""How many rows fit into a device's memory, and going on when it runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_calib.data.batching import TokenBudget
from hf_calib.data.models import architecture_of, base_model
from hf_calib.errors import InputError
from hf_calib.modeling.generation import most_new_tokens
from hf_calib.types import MutableBatch, Result

CUDA_DEVICES = ("cuda",)
# Larger batches are no faster.
MOST_ROWS, _MOST_TOKENS = 2048, 1 << 16
# What a pass holds at once: so many vectors of the model's width for each token, and so many copies of any logits.
_VECTORS_PER_TOKEN, _COPIES_OF_LOGITS, _COPIES_IN_A_SEARCH = 32, 3, 8
_BYTES_PER_VALUE = 4
_BYTES_FOR_THE_USUAL_ROWS, _MOST_GROWTH = 4 << 30, 8


def is_cuda(device: torch.device) -> bool:
    return device.type in CUDA_DEVICES


def free_bytes(device: torch.device) -> int:
    """PyTorch's cache is emptied first. Counting it would count the pools of CUDA graphs too, which are not free."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class Capacity:
    """What fits into a GPU in a pass without gradients, by an estimate from the model's sizes.

    Attributes:
        tokens: In a batch, with its padding. 0 for a model that reads none, or whose config lacks its sizes.
        tokens_per_row: What each row costs beside its own tokens, as by the text that is generated from it.
        growth: For images and recordings: how many times their usual number.
    """

    tokens: int
    tokens_per_row: int
    growth: int

    @classmethod
    def of(
        cls, model: PreTrainedModel, free: int, holds_logits: bool, generating: MutableBatch | None = None
    ) -> "Capacity":
        """`generating` has the options for `generate`, if the pass is one."""
        # At most half of it, and a power of two, so that the batches are the same from run to run.
        memory = 1 << max(0, free.bit_length() - 2)
        growth = min(max(1, memory // _BYTES_FOR_THE_USUAL_ROWS), _MOST_GROWTH)
        model = base_model(model)
        reads_tokens = getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "config")
        config = model.config.get_text_config(decoder=True) if reads_tokens else None
        width, layers, words = (getattr(config, name, 0) for name in ("hidden_size", "num_hidden_layers", "vocab_size"))
        if not (width and layers and words):
            return cls(0, 0, growth)
        of_token = _VECTORS_PER_TOKEN * width + (_COPIES_OF_LOGITS * words if holds_logits else 0)
        of_row = 0
        if generating is not None:
            beams = generating.get("num_beams") or model.generation_config.num_beams or 1
            cached = 2 * layers * width
            of_token += beams * cached
            of_row = beams * (most_new_tokens(model, generating) * cached + _COPIES_IN_A_SEARCH * words)
        tokens, tokens_per_row = max(1, memory // _BYTES_PER_VALUE // of_token), of_row // of_token
        tokens = min(tokens, _MOST_TOKENS + MOST_ROWS * tokens_per_row)
        return cls(tokens, max(tokens_per_row, tokens // MOST_ROWS), growth)

    @classmethod
    def for_answering(cls, model: PreTrainedModel, free: int, options: MutableBatch) -> "Capacity":
        """Where a task runs the model itself, which generates under those options if it can."""
        inner = base_model(model)
        if getattr(inner, "can_generate", bool)():
            return cls.of(model, free, holds_logits=False, generating=options)
        return cls.of(model, free, holds_logits=architecture_of(inner, has_mask_token=True) == "masked")

    def batches(self, lengths: np.ndarray, ranks: int = 1) -> list[list[int]]:
        """For `[rows, sides]` lengths, in the order of `by_length`. There is a batch for each of the `ranks`."""
        if not len(lengths):
            return []
        costs = lengths.copy()
        costs[:, 0] += self.tokens_per_row
        share = -(-len(costs) // ranks) * int(costs.max(0).sum())
        return TokenBudget(costs, min(self.tokens, share), seed=0).in_order()


@contextmanager
def raising_out_of_memory() -> Iterator[None]:
    """Apple's GPU reports it as a plain `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" not in str(error):
            raise
        raise torch.OutOfMemoryError(str(error)) from error


def retry_on_oom(
    compute: Callable[[list[int]], Iterable[Result]], batches: Sequence[list[int]]
) -> Iterator[tuple[int, Result]]:
    """Each row's number beside what `compute` says of it. A batch that does not fit is done as two."""
    waiting = list(reversed(batches))
    while waiting:
        numbers = waiting.pop()
        try:
            with raising_out_of_memory():
                outputs = list(compute(numbers))
        except torch.OutOfMemoryError:
            if len(numbers) == 1:
                raise InputError(
                    "The device has too little memory for even one row. Free some, or shorten the inputs. For predict, "
                    "--dtype bfloat16 halves what the model takes."
                ) from None
            # Tried again outside this block, whose traceback holds on to the failed pass's tensors.
            waiting += [numbers[len(numbers) // 2 :], numbers[: len(numbers) // 2]]
        else:
            yield from zip(numbers, outputs, strict=True)
