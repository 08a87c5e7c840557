"""Generate text from a batch, and keep the log-probability of each token that was written.

Scoring takes no further pass, and only one step's logits are ever held. A beam is known by a hash of its tokens, since
beams change places.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.calibration.repairs import Repair
from hf_calib.data.models import (
    base_model,
    device_of,
    in_its_precision,
    is_seq2seq,
    is_sharded,
    position_limit,
    without_wrappers,
)
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.gpu_kernels import without_cudnn_attention
from hf_calib.types import Batch, ModelOutput, MutableBatch, Processor, Settings

_LEAST_NEW_TOKENS = 256
# Transformers' fallback. Its own trainer writes it into the configs that it saves, so it is no sign of a choice.
_STOCK_MAX_LENGTH = 20
_MULTIPLIER = 0x2545F4914F6CDD1D


def generate(model: PreTrainedModel, batch: Batch, options: Settings, pad: int) -> Tensor:
    """The answer, which a batch holds for measuring, is kept from the model."""
    model, inputs = without_wrappers(model), without_labels(batch)
    if not is_seq2seq(model) and "input_ids" in inputs:
        inputs = _prompts(inputs, batch.get("labels"), pad)
    elif (
        "labels" in batch and "decoder_input_ids" in batch and batch["labels"].shape == batch["decoder_input_ids"].shape
    ):
        inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    options = {name: value for name, value in options.items() if value is not None}
    if not _has_length(model, options):
        options["max_new_tokens"] = _default_new_tokens(model, inputs)
    if "force_unique_generate_call" in inspect.signature(base_model(model).generate).parameters:
        options["force_unique_generate_call"] = True  # Otherwise Whisper drops its first tokens and its last.
    with without_cudnn_attention():
        return model.generate(**inputs, **{"synced_gpus": is_sharded(model), "use_cache": True, **options})


def _has_length(model: PreTrainedModel, options: Settings) -> bool:
    """Whether the options or the model say how much to write."""
    config = options.get("generation_config") or without_wrappers(model).generation_config
    own = config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)
    return own or any(options.get(name) is not None for name in ("max_length", "max_new_tokens"))


def most_new_tokens(model: PreTrainedModel, options: Settings) -> int:
    """About as many as `generate` may write for a short input."""
    config = options.get("generation_config", model.generation_config)
    own = config.max_new_tokens or (None if config.max_length == _STOCK_MAX_LENGTH else config.max_length)
    return options.get("max_new_tokens") or options.get("max_length") or own or _LEAST_NEW_TOKENS


def _prompts(inputs: MutableBatch, labels: Tensor | None, pad: int) -> MutableBatch:
    """Each row up to its first label, padded on the left. A row that is all labels is continued from its end."""
    tokens = inputs["input_ids"]
    attended = inputs.get("attention_mask", torch.ones_like(tokens)) != 0
    kept = attended
    if labels is not None and labels.shape == tokens.shape:
        prompt = attended & ((attended & (labels != IGNORE_INDEX)).cumsum(1) == 0)
        # Under left padding, even running text has no label for its first token.
        has_prompt = prompt.sum(1) > (~attended[:, 0]).long()
        kept = torch.where(has_prompt[:, None], prompt, attended)
    order = kept.long().argsort(dim=1, stable=True)[:, tokens.shape[1] - int(kept.sum(1).max()) :]
    mask = kept.gather(1, order)
    prompts = {name: value for name, value in inputs.items() if name != "position_ids"}
    for name, value in prompts.items():
        if isinstance(value, Tensor) and value.shape == tokens.shape:
            prompts[name] = value.gather(1, order).masked_fill(~mask, pad if name == "input_ids" else 0)
    return prompts | {"attention_mask": mask.long()}


def _default_new_tokens(model: PreTrainedModel, inputs: Batch) -> int:
    width = inputs["input_ids"].shape[-1] if "input_ids" in inputs else 0
    wanted, limit = max(_LEAST_NEW_TOKENS, 2 * width), position_limit(model)
    # Whisper's decoder starts from up to four tokens.
    used = 4 if is_seq2seq(model) else width
    return wanted if limit is None else max(1, min(wanted, limit - used))


def at_stock_width(tokens: Tensor, model: PreTrainedModel, fill: int) -> Tensor:
    """Padded as the stock trainer pads what it generates, and the labels beside it."""
    config = without_wrappers(model).generation_config
    width = config.max_length or _STOCK_MAX_LENGTH
    if tokens.shape[-1] >= width and config.max_new_tokens is not None:
        width = config.max_new_tokens + 1
    return F.pad(tokens, (0, max(0, width - tokens.shape[-1])), value=fill)


def padding_token(processor: Processor, model: PreTrainedModel) -> int:
    owners = (getattr(processor, "tokenizer", processor), getattr(model, "generation_config", None))
    candidates = [getattr(owner, name, None) for owner in owners for name in ("pad_token_id", "eos_token_id")]
    return next((token for token in candidates if isinstance(token, int)), 0)


def generated_length(tokens: np.ndarray, model: PreTrainedModel) -> int:
    """How many of a row's new tokens come before its padding: up to and including the first end of sentence."""
    end_tokens = without_wrappers(model).generation_config.eos_token_id
    ends = np.flatnonzero(np.isin(tokens, [] if end_tokens is None else end_tokens))
    return int(ends[0]) + 1 if len(ends) else len(tokens)


def decoded(tokenizer: PreTrainedTokenizerBase, generated: Any) -> list[str]:
    return [text.strip() for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def on_device_of(model: PreTrainedModel, batch: Batch) -> MutableBatch:
    """Without labels, and in the model's precision."""
    return in_its_precision(model, send_to_device(without_labels(batch), device_of(model)))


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

    def keep_logits(self, module: nn.Module, inputs: Batch, outputs: ModelOutput) -> None:
        """As the model gave them: the scores have been through the other processors."""
        # On a GPU, a static cache replays the model from a graph, which writes over its last logits.
        self._raw = outputs.logits[:, -1].to(torch.float32, copy=not outputs.logits.is_cpu)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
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
    model: PreTrainedModel, batch: Batch, options: Settings, pad: int, repair: Repair, forced: int = 0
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
    if not _has_length(model, options):
        limit = _default_new_tokens(without_wrappers(model), batch)
    results = []
    for tokens, length, log_probs in zip(written, lengths, recorder.log_probs(sequences, lengths), strict=True):
        skipped = min(max(0, 1 + forced - recorder.start), length - 1)
        was_ended = config.forced_eos_token_id is not None and length == limit
        results.append(
            Generated(tokens[skipped:length], log_probs[skipped:], tokens[length - 1] not in end_tokens or was_ended)
        )
    return results
