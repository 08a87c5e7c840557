"""Going on when a device runs out of memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from hf_calib.errors import InputError


def in_halves_if_need_be(compute: Callable[[list[int]], Iterable[Any]], batches: Sequence[list[int]]) -> Iterator[Any]:
    """Each row's number beside what `compute` says of it. A batch that does not fit is done as two."""
    waiting = list(reversed(batches))
    while waiting:
        numbers = waiting.pop()
        try:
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
