"""What reached the output layer in one pass over the data, so that the next pass need not run the model."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from hf_calib.metrics.scores import HeadInput

_MOST_BYTES = 256 << 20


class Memo:
    """For as long as the weights stay as they are. It lives on the host, and takes nothing more once it is full."""

    def __init__(self) -> None:
        self._inputs: dict[bytes, HeadInput] = {}
        self._bytes = 0

    @staticmethod
    def key(batch: Mapping[str, Any]) -> bytes | None:
        """None for a batch that holds more than tensors and numbers."""
        digest = hashlib.blake2b()
        for name, value in sorted(batch.items()):
            if isinstance(value, torch.Tensor):
                digest.update(f"{name} {value.shape} {value.dtype}".encode())
                digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            elif isinstance(value, int | float | None):
                digest.update(f"{name} {value}".encode())
            else:
                return None
        return digest.digest()

    def put(self, key: bytes | None, given: HeadInput) -> None:
        if key is not None and self._bytes + given.rows.nbytes <= _MOST_BYTES:
            self._inputs[key] = given._replace(rows=given.rows.to("cpu", copy=True))
            self._bytes += given.rows.nbytes

    def get(self, key: bytes | None) -> HeadInput | None:
        known = None if key is None else self._inputs.get(key)
        return None if known is None else known._replace(rows=known.rows.to(known.labels.device))
