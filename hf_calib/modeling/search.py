"""Greedy and beam search that keep the log-probability of each token, as a `custom_generate` for Transformers.

It finds what the stock search finds, with less work. Rows that have ended leave the batch. Cross-attention's cache is
alike for a row's beams, and is not reordered. And only a few blocks of the vocabulary are searched for the best tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    generation,
)
from transformers.utils import ModelOutput

from hf_calib.calibration.repairs import Repair
from hf_calib.types import MutableBatch

_BLOCK, _ROWS_IN_CACHE = 128, 8
_SHARE_TO_DROP = 0.1  # Dropping rows copies the whole cache.
_ALIKE_FOR_ALL_ROWS = (
    generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor,
    generation.LogitNormalization,
    generation.MinLengthLogitsProcessor,
    generation.NoBadWordsLogitsProcessor,
    generation.NoRepeatNGramLogitsProcessor,
    generation.SuppressTokensAtBeginLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
)


class Generated(NamedTuple):
    """`tokens` are the new ones, up to and including the end of the sentence."""

    tokens: np.ndarray
    log_probs: np.ndarray
    hit_limit: bool


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk` along the rows. The k largest values lie in the k blocks with the largest peaks, or in the rest."""
    blocks, width = values.shape[1] // _BLOCK, values.shape[1]
    if blocks < 4 * k or not values.is_cpu:
        return values.topk(k)
    best = values[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).topk(k).indices
    rest = torch.arange(blocks * _BLOCK, width).expand(len(values), -1)
    columns = torch.cat([(best[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1), rest], dim=1)
    found, places = values.gather(1, columns).topk(k)
    return found, columns.gather(1, places)


class _Hypotheses(NamedTuple):
    """Each is `[rows, hypotheses, ...]`. `tokens` begin with the prompt, and `log_probs` are of the new ones."""

    scores: Tensor
    tokens: Tensor
    log_probs: Tensor

    def chosen(self, places: Tensor) -> "_Hypotheses":
        rows = torch.arange(len(places), device=places.device)[:, None]
        return _Hypotheses(*(values[rows, places] for values in self))


class Search:
    """After `generate`, `results` has each row's best text, and `start` the length of the prompt.

    Args:
        repair: It applies to the log-probabilities that are kept, and not to the search.
        in_step: The model is sharded, so every rank must run it until all have finished.
    """

    def __init__(self, repair: Repair, in_step: bool) -> None:
        self._repair, self._in_step = repair, in_step
        self.results: dict[int, Generated] = {}
        self.start = 0

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        config, device, beams = generation_config, input_ids.device, generation_config.num_beams
        self._config, self._processors, self.start = config, logits_processor, input_ids.shape[1]
        self._end_tokens = [] if config.eos_token_id is None else np.atleast_1d(config.eos_token_id).tolist()
        rows = np.arange(len(input_ids) // beams)
        scores = torch.full((len(rows), beams), -1e9, device=device).index_fill_(1, input_ids.new_zeros(1), 0)
        running = _Hypotheses(scores, input_ids.unflatten(0, (-1, beams)), scores.new_zeros(len(rows), beams, 0))
        ended, is_open = np.full((len(rows), beams), -np.inf, np.float32), np.ones(len(rows), bool)
        # A rank that has finished runs the model on this, to no end but that the others can gather its weights.
        idle = partial(_next_outputs, model, input_ids, model_kwargs | {"cache": None, "use_cache": False})
        outputs = model._prefill(input_ids, config, model_kwargs)
        while True:
            model_kwargs = model._update_model_kwargs_for_generation(
                outputs, model_kwargs, model.config.is_encoder_decoder
            )
            candidates, parents = self._extended(running, outputs.logits[:, -1].to(device, torch.float32).contiguous())
            del outputs
            stops = stopping_criteria(candidates.tokens.flatten(0, 1), None).view_as(parents)
            going_on = (candidates.scores - 1e9 * stops).topk(beams).indices
            running, parents = candidates.chosen(going_on), parents.gather(1, going_on)
            is_open &= self._note_ended(candidates, stops, rows, is_open, ended)
            if not is_open.any():
                break
            parents = parents + beams * torch.arange(len(rows), device=device)[:, None]
            if (~is_open).mean() >= _SHARE_TO_DROP and _can_drop_rows(model_kwargs, logits_processor):
                kept = torch.as_tensor(np.flatnonzero(is_open), device=device)
                running = _Hypotheses(*(values[kept] for values in running))
                rows, ended, is_open = rows[is_open], ended[is_open], is_open[is_open]
                _keep_rows(model_kwargs, parents[kept].flatten())
            elif beams > 1 and (cache := model_kwargs.get("cache")) is not None:
                getattr(cache, "self_attention_cache", cache).reorder_cache(parents.flatten())
            model._has_unfinished_sequences(False, self._in_step, device)
            outputs = _next_outputs(model, running.tokens.flatten(0, 1), model_kwargs)
        while model._has_unfinished_sequences(True, self._in_step, device):
            idle()
        new = [torch.from_numpy(self.results[row].tokens) for row in sorted(self.results)]
        padded = pad_sequence(new, batch_first=True, padding_value=int(config._pad_token_tensor or 0))
        return torch.cat([input_ids[::beams], padded.to(device)], dim=1)

    def _extended(self, running: _Hypotheses, logits: Tensor) -> tuple[_Hypotheses, Tensor]:
        """Each row's best continuations, and the beam of each. There are enough for a full set to go on."""
        rows, beams = running.scores.shape
        count = min(logits.shape[1], max(2, 1 + len(self._end_tokens)) * beams)
        if beams > 1:  # The stock beam search gives its processors log-probabilities, and its greedy search logits.
            logits = torch.log_softmax(logits, -1, out=logits)
        gains, tokens = top_k(self._processors(running.tokens.flatten(0, 1), logits), count)
        if beams > 1 and self._repair.method == "none":
            log_probs = logits.gather(1, tokens)
        else:
            parts = zip(
                *(each.split(_ROWS_IN_CACHE if each.is_cpu else len(each)) for each in (logits, tokens)), strict=True
            )
            log_probs = torch.cat(
                [self._repair.apply_to_tensor(own).log_softmax(-1).gather(1, at) for own, at in parts]
            )
        scores, places = (gains + running.scores.view(-1, 1) * (beams > 1)).view(rows, -1).topk(count)
        new = [values.view(rows, -1).gather(1, places)[..., None] for values in (tokens, log_probs)]
        before = running.chosen(places // count)
        grown = (torch.cat(pair, dim=2) for pair in zip(before[1:], new, strict=True))
        return _Hypotheses(scores, *grown), places // count

    def _note_ended(
        self, candidates: _Hypotheses, stops: Tensor, rows: np.ndarray, is_open: np.ndarray, ended: np.ndarray
    ) -> np.ndarray:
        """Keep each row's best ended text, and in `ended` its best scores. Returns which rows may still improve."""
        config, beams, length = self._config, ended.shape[1], candidates.log_probs.shape[2]
        scores, has_stopped = candidates.scores.cpu().numpy(), stops.cpu().numpy()
        penalty = config.length_penalty
        new = np.where(has_stopped[:, :beams] & is_open[:, None], scores[:, :beams] / length**penalty, -np.inf)
        is_best = (new.max(1) > ended.max(1)) | (has_stopped.all(1) & is_open & np.isinf(ended).all(1))
        if len(better := np.flatnonzero(is_best)):
            tokens, log_probs = (values[better, new[better].argmax(1)].cpu().numpy() for values in candidates[1:])
            is_forced = config.forced_eos_token_id is not None and tokens.shape[1] == config.max_length
            for row, own, chances in zip(rows[better].tolist(), tokens, log_probs.astype(np.float64), strict=True):
                self.results[row] = Generated(own[self.start :], chances, own[-1] not in self._end_tokens or is_forced)
        ended[:] = np.sort(np.concatenate([ended, new], axis=1))[:, beams:]
        if beams == 1 or config.early_stopping is True:
            return np.isinf(ended).any(1) & ~has_stopped.all(1)
        if config.early_stopping == "never" and penalty > 0:
            length = config.max_length - self.start
        return np.where(has_stopped, -np.inf, scores).max(1) / length**penalty > ended.min(1)


def _next_outputs(model: PreTrainedModel, tokens: Tensor, model_kwargs: MutableBatch) -> ModelOutput:
    new_tokens = 1 if model_kwargs["use_cache"] else None
    inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=new_tokens, **model_kwargs)
    return model(**inputs, return_dict=True)


def _can_drop_rows(model_kwargs: MutableBatch, processors: LogitsProcessorList) -> bool:
    """Some processors hold something for each row, and a static cache has a fixed number of them."""
    cache = model_kwargs.get("cache")
    is_dynamic = type(getattr(cache, "self_attention_cache", cache)) is DynamicCache
    return is_dynamic and all(type(each) in _ALIKE_FOR_ALL_ROWS for each in processors)


def _keep_rows(model_kwargs: MutableBatch, kept: Tensor) -> None:
    def of_kept(values: Tensor) -> Tensor:
        return values[kept.to(values.device)] if values.ndim else values

    model_kwargs["cache"].reorder_cache(kept)
    model_kwargs |= recursively_apply(of_kept, model_kwargs)
