"""Tokenise text for seq2seq, causal and masked models."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from hf_calib.errors import InputError
from hf_calib.io.files import CONTINUED, pieces
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.types import Cell, Processor

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_LINES_AT_ONCE = 1000
_MOST_UNKNOWN = 0.1


@lru_cache(4)
def _marks(tokenizer: PreTrainedTokenizerBase, language: str | None) -> tuple[list[str], list[str]]:
    """Finding them takes as long as tokenising a row. A translator's first mark may be that of its `language`."""
    starts = tokenizer.convert_ids_to_tokens(special_tokens_around(tokenizer)[0])
    return starts, [token for token in (tokenizer.eos_token, tokenizer.sep_token) if token]


def bare(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Without the tokens that open and close a text, where it has them already: they are about to be added."""
    starts, ends = _marks(tokenizer, getattr(tokenizer, "src_lang", None))

    def stripped(text: str) -> str:
        text = next((text.lstrip().removeprefix(mark) for mark in starts if text.lstrip().startswith(mark)), text)
        return next((text.rstrip().removesuffix(mark) for mark in ends if text.rstrip().endswith(mark)), text)

    return [stripped(text) for text in texts]


def truncated(
    tokenizer: Processor, limit: int, **texts: Sequence[str]
) -> tuple[dict[str, list[list[int]]], list[bool]]:
    """The tokenizer's columns, of at most `limit` tokens a row, and whether each row was cut.

    `texts` are the tokenizer's own arguments: `text`, with any `text_pair`, or `text_target`.
    """
    texts = {name: bare(values, tokenizer) for name, values in texts.items()}
    columns = dict(tokenizer(**texts, verbose=False))
    cut = [len(row) > limit for row in columns["input_ids"]]
    for place in np.flatnonzero(cut).tolist():
        # Through the tokenizer, which keeps the closing special tokens.
        row = tokenizer(**{name: values[place] for name, values in texts.items()}, truncation=True, max_length=limit)
        for name, rows in columns.items():
            rows[place] = row[name]
    if any(cut):  # A fast tokenizer keeps the limit of its last call, and would be saved with it.
        tokenizer("a")
    return columns, cut


def tokenise_pairs(
    pairs: Dataset, name: str, tokenizer: PreTrainedTokenizerBase, prefix: str, max_source: int, max_target: int
) -> Dataset:
    # Some tokenizers, such as Gemma's, close no text, and a model would then never learn to stop.
    end = tokenizer.eos_token_id
    closing = [] if end is None or end in tokenizer(text_target="a").input_ids else [end]

    def encode_both(batch: dict[str, list[str]]) -> dict[str, list[Cell]]:
        sources, source_cut = truncated(tokenizer, max_source, text=[prefix + text for text in batch["source"]])
        targets, target_cut = truncated(tokenizer, max_target - len(closing), text_target=batch["target"])
        cut = np.logical_or(source_cut, target_cut).tolist()
        return {
            "input_ids": sources["input_ids"],
            "labels": [row + closing for row in targets["input_ids"]],
            "cut": cut,
        }

    rows = mapped(pairs, encode_both, name, "pairs", f"limits: {max_source} source and {max_target} target tokens")
    check_known(_tokens_of(rows, "labels"), tokenizer, f"{name} targets", are_learned=True)
    check_known(_tokens_of(rows, "input_ids"), tokenizer, f"{name} sources", are_learned=False)
    return rows


def check_embedded(rows: Dataset, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, name: str) -> None:
    """Refuse a token that was added to the tokenizer, and not to the model."""
    sizes = {
        "input_ids": getattr(model.get_input_embeddings(), "num_embeddings", np.inf),
        "labels": getattr(model.get_output_embeddings(), "out_features", np.inf),
    }
    for column, size in sizes.items():
        if (last := max((int(part.max(initial=0)) for part in _tokens_of(rows, column)), default=0)) >= size:
            raise InputError(
                f"The {name} data needs the token {tokenizer.convert_ids_to_tokens(last)!r}, which the model lacks. "
                "Call model.resize_token_embeddings(len(tokenizer)), and save the model again."
            )


def after_forced_tokens(target: Sequence[int], start: int, forced: int) -> dict[str, list[int]]:
    """The first `forced` tokens of a target, such as its language, are fed to the decoder and never predicted."""
    return {"decoder_input_ids": [start, *target[:-1]], "labels": [IGNORE_INDEX] * forced + list(target[forced:])}


def _tokens_of(rows: Dataset, column: str) -> Iterator[np.ndarray]:
    for batch in rows.select_columns(column).with_format("arrow").iter(10_000):
        yield batch[column].combine_chunks().flatten().to_numpy()


def check_known(tokens: Iterable[np.ndarray], tokenizer: PreTrainedTokenizerBase, what: str, are_learned: bool) -> None:
    """A model that is taught to write `<unk>` gets a fine loss and produces nothing."""
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
        return
    unknown, total = np.sum([(0, 0), *((np.sum(part == tokenizer.unk_token_id), len(part)) for part in tokens)], axis=0)
    share = unknown / max(1, total)
    fault = f"{share:.0%} of the tokens of the {what} are unknown to the model's tokenizer, which lacks their letters."
    if are_learned and share > _MOST_UNKNOWN:
        raise InputError(f"{fault} Choose a model that covers this language, or train one --from_scratch.")
    if share > _MOST_UNKNOWN / 5:
        logger.warning(fault)


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    text = np.flatnonzero(np.array(encoded.special_tokens_mask) == 0)
    return encoded.input_ids[: text[0]], encoded.input_ids[text[-1] + 1 :]


def _token_streams(texts: Dataset, tokenizer: PreTrainedTokenizerBase, keeps_apart: bool) -> list[np.ndarray]:
    """Rows that end in a line break are running text. Any other row is a document, and is closed by EOS or SEP.

    With `keeps_apart` every row is a document, and a stream of its own.
    """
    closing = [token for token in (tokenizer.eos_token_id, tokenizer.sep_token_id) if token is not None][:1]

    def runs_on(text: str) -> bool:
        return not keeps_apart and text.endswith(("\n", CONTINUED))

    streams = []
    for batch in texts.iter(_LINES_AT_ONCE):
        for is_running, group in groupby(batch["text"], runs_on):
            for text in ["".join(group)] if is_running else bare(list(group), tokenizer):
                parts = [
                    np.array(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids, np.int32)
                    for piece in (text.split(CONTINUED) if is_running else pieces(text))
                ]
                streams.append(np.concatenate([*parts, np.array([] if is_running else closing, np.int32)]))
    return streams if keeps_apart else [np.concatenate(streams)]


def strided_windows(length: int, size: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """`(start, first target, end)` of each window. Every position but 0 is a target once, after the rest as context."""
    done = 1
    for start in range(0, length, min(stride, size - 1)):
        if done >= length:
            return
        end = min(start + size, length)
        yield start, done, end
        done = end


def tokenise_text(
    texts: Dataset,
    name: str,
    tokenizer: PreTrainedTokenizerBase,
    block_size: int,
    stride: int | None,
    masked: bool,
    keeps_apart: bool = False,
) -> Dataset:
    """Blocks of one long text, or of each document. Without a `stride`, a causal LM's blocks share just one token."""
    before, after = (np.array(tokens, dtype=np.int32) for tokens in special_tokens_around(tokenizer))
    streams = _token_streams(texts, tokenizer, keeps_apart)
    check_known(streams, tokenizer, f"{name} text", are_learned=True)
    size, total = block_size - len(before) - (len(after) if masked else 0), sum(map(len, streams))
    if size < 2 or total < 2:
        raise InputError(f"{name} has {total} tokens, and a block room for {size}. Both must be at least 2.")
    rows: dict[str, list[np.ndarray]] = {"input_ids": []} if masked else {"input_ids": [], "labels": []}
    for stream in streams:
        if masked:
            blocks = (stream[at : at + size] for at in range(0, len(stream), size))
            rows["input_ids"] += [np.concatenate([before, block, after]) for block in blocks]
            continue
        for start, first_target, end in strided_windows(len(stream), size, stride or size):
            tokens = np.concatenate([before, stream[start:end]])
            is_context = np.arange(len(tokens)) < len(before) + first_target - start
            rows["input_ids"].append(tokens)
            rows["labels"].append(np.where(is_context, IGNORE_INDEX, tokens))
    logger.info(f"{name}: {total:,} tokens in {len(rows['input_ids']):,} blocks of at most {block_size}.")
    return Dataset.from_dict(rows)


def tokenise_completions(rows: Dataset, name: str, tokenizer: PreTrainedTokenizerBase, block_size: int) -> Dataset:
    """Prompt and completion are tokenised apart, as they are when the model is used. Only the completion is learned."""
    before = special_tokens_around(tokenizer)[0]
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(texts: Sequence[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

    def encode_both(batch: dict[str, list[str]]) -> dict[str, list[Cell]]:
        columns: dict[str, list[Cell]] = {"input_ids": [], "completion_mask": [], "cut": []}
        for prompt, completion in zip(encode(batch["prompt"]), encode(batch["completion"]), strict=True):
            prompt = prompt[len(before) :] if prompt[: len(before)] == before else prompt
            completion += [] if completion[-1:] == closing else closing
            room = block_size - len(before)
            columns["cut"].append(len(prompt) + len(completion) > room)
            # A long prompt loses its start, so that something is always left to learn.
            prompt = before + prompt[-max(room - len(completion), room // 2, 1) :]
            columns["input_ids"].append((prompt + completion)[:block_size])
            columns["completion_mask"].append(([0] * len(prompt) + [1] * len(completion))[:block_size])
        return columns

    encoded = mapped(rows, encode_both, name, "rows", f"limit: {block_size} tokens")
    check_known_targets(encoded, "completion_mask", tokenizer, f"{name} completions")
    return encoded


def check_known_targets(rows: Dataset, mask_column: str, tokenizer: PreTrainedTokenizerBase, what: str) -> None:
    pairs = zip(_tokens_of(rows, "input_ids"), _tokens_of(rows, mask_column), strict=True)
    check_known((tokens[mask == 1] for tokens, mask in pairs), tokenizer, what, are_learned=True)


def tokenise_texts(rows: Dataset, name: str, tokenizer: PreTrainedTokenizerBase, limit: int) -> Dataset:
    def encode(batch: dict[str, list[str]]) -> dict[str, list[Cell]]:
        second = {"text_pair": batch["pair"]} if "pair" in batch else {}
        columns, cut = truncated(tokenizer, limit, text=batch["text"], **second)
        return {**columns, "cut": cut}

    encoded = mapped(rows, encode, name, "texts", f"limit: {limit} tokens")
    check_known(_tokens_of(encoded, "input_ids"), tokenizer, f"{name} texts", are_learned=False)
    return encoded


def mapped(rows: Dataset, encode: Callable[[Any], Any], name: str, unit: str, limits: str) -> Dataset:
    """Apply `encode`, and say for how many rows its column `cut` is true."""
    encoded = rows.map(encode, batched=True, remove_columns=rows.column_names, desc=f"Tokenising {name}")
    cut = sum(encoded["cut"][:])
    logger.log(
        logging.WARNING if cut else logging.INFO, f"{name}: {len(encoded):,} {unit}, {cut:,} truncated ({limits})."
    )
    return encoded.remove_columns("cut")
