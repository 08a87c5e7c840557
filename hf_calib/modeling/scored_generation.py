"""Generate, and keep the log-probability of each token that was written, with no further pass.

Only one step's logits are ever held. A beam is known by a hash of its tokens, since beams change places.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from hf_calib.calibration.repairs.base import Repair
from hf_calib.data.models import base_model, without_wrappers
from hf_calib.modeling.generation import generate, generated_length

_MULTIPLIER = 0x2545F4914F6CDD1D


class Generated(NamedTuple):
    """`tokens` are the new ones, up to and including the end of the sentence."""

    tokens: np.ndarray
    log_probs: np.ndarray
    hit_limit: bool


class _Recorder(LogitsProcessor):
    def __init__(self, rows: int, repair: Repair, end_tokens: list[int]) -> None:
        self._rows, self._repair, self._end_tokens = rows, repair, end_tokens
        self._raw: Any = None
        self._last: Any = None
        self._known: list[tuple[Tensor, Tensor]] = []
        self.start = self.width = 0

    def keep_logits(self, module: Any, inputs: Any, outputs: Any) -> None:
        """As the model gave them: the scores have been through the other processors."""
        # On a GPU, a static cache replays the model from a graph, which writes over its last logits.
        self._raw = outputs.logits[:, -1].to(torch.float32, copy=not outputs.logits.is_cpu)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.start, self.width = self.start or input_ids.shape[1], input_ids.shape[1]
        hashes = self._note(input_ids)
        logits = self._repair.apply_to_tensor(self._raw) if self._repair.method != "none" else self._raw
        self._last = (
            hashes,
            logits,
            _log_total(logits, scores, self._repair.method == "none" and len(logits) > self._rows),
        )
        # A beam that ends is not seen again.
        for token in self._end_tokens:
            self._known.append(
                (hashes + (token + 1) * self._weights(self.width + 1)[-1], logits[:, token] - self._last[2])
            )
        return scores

    def _weights(self, length: int) -> Tensor:
        return torch.full((length - self.start + 1,), _MULTIPLIER, device=self._raw.device).cumprod(0)[1:]

    def _prefix_hashes(self, sequences: Tensor) -> Tensor:
        """`[sequences, 1 + new tokens]`: of the row's number, and then of each longer prefix."""
        row = torch.arange(len(sequences), device=sequences.device) // (len(sequences) // self._rows)
        terms = (sequences[:, self.start :] + 1) * self._weights(sequences.shape[1])
        return torch.cat([row[:, None], terms], 1).cumsum(1)

    def _note(self, sequences: Tensor) -> Tensor:
        """The log-probability of each sequence's last token, from its parent's logits. Returns their hashes."""
        hashes = self._prefix_hashes(sequences)
        if self._last is not None:
            earlier, logits, totals = self._last
            parent = (hashes[:, -2, None] == earlier).int().argmax(1)
            self._known.append((hashes[:, -1], logits[parent, sequences[:, -1]] - totals[parent]))
        return hashes[:, -1]

    def log_probs(self, sequences: Tensor, lengths: Sequence[int]) -> list[np.ndarray]:
        if sequences.shape[1] > self.width:
            self._note(sequences)
        keys, values = (torch.cat(column).flip(0).cpu().numpy() for column in zip(*self._known, strict=True))
        keys, latest = np.unique(keys, return_index=True)
        hashes = self._prefix_hashes(sequences)[:, 1:].cpu().numpy()
        places = [np.searchsorted(keys, row[:length]) for row, length in zip(hashes, lengths, strict=True)]
        assert all(np.array_equal(keys[at], row[: len(at)]) for at, row in zip(places, hashes, strict=True))
        return [values[latest[at]].astype(np.float64) for at in places]


def _log_total(logits: Tensor, scores: Tensor, is_normalised: bool) -> Tensor:
    """Beam search has normalised the scores already. Where a few tokens agree on the amount, that is enough."""
    if is_normalised and logits.is_cpu:  # On a device, waiting for the answer costs more than it saves.
        shifts = logits[:, -40::13] - scores[:, -40::13]
        if bool(((shifts - shifts[:, :1]).abs() < 1e-4).all()) and bool((shifts != 0).any()):
            return shifts[:, 0]
    return logits.logsumexp(1)


def generate_scored(
    model: Any, batch: Mapping[str, Any], options: Mapping[str, Any], pad: int, repair: Repair, forced: int = 0
) -> list[Generated]:
    """The first `forced` tokens after an encoder-decoder's start, such as that of the language, are left out."""
    config = without_wrappers(model).generation_config
    end_tokens = [] if config.eos_token_id is None else np.atleast_1d(config.eos_token_id).tolist()
    recorder = _Recorder(len(next(iter(batch.values()))), repair, end_tokens)
    processors = LogitsProcessorList([recorder, *(options.get("logits_processor") or ())])
    with base_model(model).register_forward_hook(recorder.keep_logits):
        sequences = generate(model, batch, {**options, "logits_processor": processors}, pad)
    written = sequences[:, recorder.start :].cpu().numpy()
    lengths = [generated_length(tokens, model) for tokens in written]
    # Some models are made to write their end token at the limit.
    limit = (
        options.get("max_new_tokens")
        or config.max_new_tokens
        or (options.get("max_length") or config.max_length or 0) - recorder.start
    )
    results = []
    for tokens, length, log_probs in zip(written, lengths, recorder.log_probs(sequences, lengths), strict=True):
        skipped = min(max(0, 1 + forced - recorder.start), length - 1)
        was_ended = config.forced_eos_token_id is not None and length == limit
        results.append(
            Generated(tokens[skipped:length], log_probs[skipped:], tokens[length - 1] not in end_tokens or was_ended)
        )
    return results
