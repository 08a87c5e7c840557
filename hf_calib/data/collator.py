"""Pad tokenised rows into a batch, and decide by position which labels count."""

import bisect
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data.models import (
    Architecture,
    architecture_of,
    attention_of,
    base_model,
    needs_positions_when_left_padded,
    with_decoder_inputs,
)
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.types import Collator, Example, MutableBatch

logger = logging.getLogger(__name__)

LENGTHS = "seq_lengths"  # Of the documents in a packed row. TRL has the same name.
_MASKS = ("completion_mask", "assistant_masks")
TARGET_MASK_COLUMNS = ("completion_mask", "assistant_masks")
COLLATOR_COLUMNS = (*TARGET_MASK_COLUMNS, "special_tokens_mask", "attention_mask", "labels", LENGTHS)
_USUAL_MLM_PROBABILITY = 0.15

Row = dict[str, np.ndarray]


def filled_rows(lengths: Sequence[int], size: int) -> list[list[int]]:
    """The documents of each row. Longest first, each goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # The distinct amounts of room that are left, ascending.
    rows_with: dict[int, list[int]] = {}
    for document in np.argsort(-np.asarray(lengths), kind="stable").tolist():
        place = bisect.bisect_left(rooms, lengths[document])
        if place == len(rooms):
            row, room = len(rows), size
            rows.append([])
        else:
            row, room = rows_with[rooms[place]].pop(), rooms[place]
            if not rows_with[room]:
                del rooms[place]
        rows[row].append(document)
        room -= lengths[document]
        if not rows_with.setdefault(room, []):
            bisect.insort(rooms, room)
        rows_with[room].append(row)
    return rows


def packed(documents: Dataset, size: int) -> Dataset:
    lengths = [
        len(tokens) for batch in documents.select_columns("input_ids").iter(1000) for tokens in batch["input_ids"]
    ]

    def joined(row: dict[str, list[int]]) -> MutableBatch:
        parts = documents[row["documents"]]
        labels = np.concatenate(parts.get("labels", parts["input_ids"]))
        for name in _MASKS & parts.keys():
            labels[np.concatenate(parts[name]) == 0] = IGNORE_INDEX
        tokens = parts["input_ids"]
        return {"input_ids": np.concatenate(tokens), "labels": labels, LENGTHS: list(map(len, tokens))}

    rows = Dataset.from_dict({"documents": filled_rows(lengths, size)}).map(joined, remove_columns="documents")
    logger.info(
        f"Packed {len(documents):,} documents into {len(rows):,} rows, {sum(lengths) / size / len(rows):.0%} full."
    )
    return rows


def packed_batch(rows: Sequence[Mapping[str, np.ndarray]], pad: int, multiple: int) -> dict[str, Tensor]:
    """Positions start again with each document, and there is no attention mask: so Transformers keeps them apart."""
    width = -(-max(len(row["input_ids"]) for row in rows) // multiple) * multiple
    columns: dict[str, list[np.ndarray]] = {"input_ids": [], "labels": [], "position_ids": []}
    for row in rows:
        padding = width - len(row["input_ids"])
        positions = np.concatenate([np.arange(length) for length in (*row[LENGTHS], padding)])
        labels = np.pad(row.get("labels", row["input_ids"]), (0, padding), constant_values=IGNORE_INDEX)
        columns["input_ids"].append(np.pad(row["input_ids"], (0, padding), constant_values=pad))
        columns["labels"].append(np.where(positions == 0, IGNORE_INDEX, labels))
        columns["position_ids"].append(positions)
    return {name: torch.from_numpy(np.stack(values)) for name, values in columns.items()}


@dataclass
class CalibCollator:
    """Batches for seq2seq, causal and masked LMs.

    Padding is masked by position, never by token id, so an EOS that doubles as padding is still learned. Given labels
    are kept. Without them, a causal LM is trained on its input and a masked LM on a random part of it.

    Args:
        tokenizer: Gives the padding, EOS and mask tokens. Without a padding token, EOS pads.
        model: Tells which kind of labels to make, and how to make decoder inputs. `CalibTrainer` fills it in.
        padding_side: "left" or "right"; by default the tokenizer's. Seq2seq targets are always padded on the right.
        pad_to_multiple_of: Round each padded length up to a multiple of this.
        mlm_probability: The share of tokens that a masked LM predicts; 0.15 by default. Setting it turns masking on.
        completion_only: Where rows have a `completion_mask` or `assistant_masks`, learn only the tokens marked 1.

    Example:
        loader = DataLoader(rows, batch_size=16, collate_fn=CalibCollator(tokenizer, model))
    """

    tokenizer: PreTrainedTokenizerBase
    model: Any = field(default=None, repr=False)
    _: KW_ONLY
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    mlm_probability: float | None = None
    completion_only: bool = True
    # Cleared by the trainer for a decoder whose own loss expects labels that are shifted already.
    _model_shifts_labels: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.padding_side not in (None, "left", "right"):
            raise InputError(f"padding_side is {self.padding_side!r}. Choose 'left' or 'right'.")
        if self.pad_to_multiple_of is not None and self.pad_to_multiple_of < 1:
            raise InputError(f"pad_to_multiple_of is {self.pad_to_multiple_of}, but must be at least 1.")
        if self.mlm_probability is not None:
            if not 0 < self.mlm_probability <= 1:
                raise InputError(f"mlm_probability is {self.mlm_probability}, but must lie in (0, 1].")
            if self.tokenizer.mask_token_id is None:
                raise InputError("mlm_probability needs a tokenizer with a mask token. Leave it unset for a causal LM.")

    def fit_to(self, model: PreTrainedModel, shifts_labels: bool = True) -> None:
        self.model, self._model_shifts_labels = model, shifts_labels

    @property
    def task(self) -> Architecture:
        if self.mlm_probability is not None:
            return "masked"
        return "causal" if self.model is None else architecture_of(self.model, self.tokenizer.mask_token_id is not None)

    def __call__(self, features: Sequence[Example]) -> dict[str, Tensor]:
        rows, task = [_as_arrays(feature) for feature in features], self.task
        if any(row.keys() != rows[0].keys() for row in rows):
            raise InputError(f"Rows differ in their columns: {sorted({tuple(sorted(row)) for row in rows})}.")
        if rows[0]["input_ids"].ndim != 1:  # Several sequences in a row, as in multiple choice, come padded.
            return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}
        if LENGTHS in rows[0]:
            return self._packed(rows)
        per_token = _per_token_columns(rows, task)
        self._prepare(rows, task, per_token)
        if "labels" not in features[0] and task in ("causal", "masked") and rows[0]["labels"].ndim == 1:
            per_token.add("labels")
        return self._stack(rows, per_token | {"attention_mask"})

    def _prepare(self, rows: list[Row], task: Architecture, per_token: set[str]) -> None:
        """Give each row its mask and its labels, and take away any padding that it came with."""
        salt = int(torch.randint(1 << 31, ())) if task == "masked" else 0
        ends = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id  # Each look at them takes microseconds.
        for row in rows:
            if "attention_mask" not in row:
                row["attention_mask"] = np.ones(len(row["input_ids"]), np.int64)
            # Other models may count on the positions as they are, as the spans of question answering do.
            elif task != "other":
                _strip_padding(row, per_token)
            if "labels" in per_token or ("labels" not in row and task in ("causal", "masked")):
                self._label(row, task, salt)
            elif "labels" in row and row["labels"].ndim == 1 and task in ("seq2seq", "causal"):
                row["labels"] = _without_trailing_padding(row["labels"], *ends)

    def _packed(self, rows: list[Row]) -> dict[str, Tensor]:
        if self.task != "causal" or not self._model_shifts_labels:
            raise InputError(f"Packed rows, with {LENGTHS}, are for a causal LM that shifts its own labels.")
        batch = packed_batch(rows, self._pad_token, self.pad_to_multiple_of or 1)
        # Flash attention looks for the documents' ends only in a batch of one row.
        is_flash = self.model is not None and "flash" in (attention_of(base_model(self.model).config) or "")
        return {name: values.reshape(1, -1) for name, values in batch.items()} if is_flash else batch

    def _label(self, row: Row, task: Architecture, salt: int) -> None:
        """For labels that follow the input, token by token."""
        made_here = "labels" not in row
        if made_here:
            row["labels"] = row["input_ids"]
        counts = row["attention_mask"] != 0
        for name in TARGET_MASK_COLUMNS if self.completion_only else ():
            counts &= row.get(name, 1) != 0
        if made_here and task == "masked":
            counts &= self._mask_tokens(row, counts, salt)
        row["labels"] = np.where(counts, row["labels"], IGNORE_INDEX)
        if made_here and task == "causal" and not self._model_shifts_labels:
            row["labels"] = np.append(row["labels"][1:], IGNORE_INDEX)

    def _mask_tokens(self, row: Row, allowed: np.ndarray, salt: int) -> np.ndarray:
        """Choose tokens to predict, and hide them as BERT does: 80% masked, 10% random, 10% unchanged."""
        tokens = row["input_ids"]
        special = row.get("special_tokens_mask", np.isin(tokens, self.tokenizer.all_special_ids))
        # Seeded by the row itself, so that its mask does not depend on the rest of the batch.
        generator = np.random.default_rng([salt, zlib.crc32(tokens.tobytes())])
        choice, fate = generator.random((2, len(tokens)))
        chosen = (choice < (self.mlm_probability or _USUAL_MLM_PROBABILITY)) & (special == 0) & allowed
        random_tokens = generator.integers(len(self.tokenizer), size=len(tokens))
        hidden = np.where(fate < 0.8, self.tokenizer.mask_token_id, random_tokens)
        row["input_ids"] = np.where(chosen & (fate < 0.9), hidden, tokens)
        return chosen

    @property
    def _pad_token(self) -> int:
        candidates = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in candidates if token is not None)

    def _stack(self, rows: list[Row], per_token: set[str]) -> dict[str, Tensor]:
        pad = self._pad_token
        fills = {"input_ids": pad, "decoder_input_ids": pad, "labels": IGNORE_INDEX, "shift_labels": IGNORE_INDEX}
        left = (self.padding_side or self.tokenizer.padding_side) == "left"
        batch = {}
        for name in (name for name in rows[0] if name not in (*TARGET_MASK_COLUMNS, "special_tokens_mask")):
            values = [row[name] for row in rows]
            is_target = name.startswith(("labels", "decoder_")) and values[0].ndim == 1 and values[0].dtype.kind == "i"
            if name in per_token or is_target:
                batch[name] = self._pad(values, fills.get(name, 0), left and name in per_token)
            else:
                batch[name] = torch.from_numpy(np.stack(values))
        if left and "labels" in per_token and self.task == "causal" and self._model_shifts_labels:
            # A row's first token would be predicted from padding. Unpadded, it is not predicted at all.
            first = batch["attention_mask"].argmax(1, keepdim=True)
            batch["labels"].scatter_(1, first, batch["labels"].gather(1, first).masked_fill(first > 0, IGNORE_INDEX))
        if self.model is None:
            return batch
        if left and "position_ids" not in batch and needs_positions_when_left_padded(self.model):
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp_min(0)
        return with_decoder_inputs(self.model, batch)

    def _pad(self, values: list[np.ndarray], fill: int, left: bool) -> Tensor:
        multiple = self.pad_to_multiple_of or 1
        width = -(-max(1, *map(len, values)) // multiple) * multiple
        padded = np.full((len(values), width), fill, dtype=values[0].dtype)
        for line, value in zip(padded, values, strict=True):
            start = width - len(value) if left else 0
            line[start : start + len(value)] = value
        return torch.from_numpy(padded)


def _as_arrays(feature: Example) -> Row:
    if "input_ids" not in feature:
        raise InputError(f"A row has no input_ids, only {sorted(feature)}. Tokenise the dataset first.")
    row = {}
    for name, value in feature.items():
        array = np.asarray(value)
        name = "labels" if name in ("label", "label_ids") else name
        if array.dtype.kind in "biu" or array.size == 0:
            row[name] = array.astype(np.int64)
        elif array.dtype.kind == "f":
            row[name] = array.astype(np.float32)
        elif name in ("input_ids", "labels") and value is not None:
            raise InputError(
                f"The column {name} must hold numbers, but a row has {str(value)[:40]!r}. Encode it first."
            )
    return row


def _strip_padding(row: Row, per_token: set[str]) -> None:
    mask = row["attention_mask"]
    if len(mask) and not (mask[0] and mask[-1]) and len(attended := np.flatnonzero(mask)):
        row.update({name: row[name][attended[0] : attended[-1] + 1] for name in per_token})


def _without_trailing_padding(labels: np.ndarray, pad: int | None, eos: int | None) -> np.ndarray:
    """Mask the padding that a tokenizer left in a target. Where EOS pads, the first of the run is the real EOS."""
    if len(labels) and int(labels[-1]) not in (pad, IGNORE_INDEX):
        return labels
    real = np.flatnonzero((labels != pad) & (labels != IGNORE_INDEX))
    end = (real[-1] + 1 if len(real) else 0) + (pad == eos)
    return np.where(np.arange(len(labels)) < end, labels, IGNORE_INDEX)


def _per_token_columns(rows: list[Row], task: Architecture) -> set[str]:
    """The columns with one value for each input token."""
    names = {name for name in rows[0] if all(row[name].shape == row["input_ids"].shape for row in rows)}
    for name in (*TARGET_MASK_COLUMNS, "attention_mask"):
        if name in rows[0] and name not in names:
            raise InputError(f"{name} must have one value for each of input_ids. Truncate and pad them together.")
    if task == "seq2seq" or ("labels" in names and rows[0]["labels"].dtype.kind == "f"):
        return {name for name in names if not name.startswith(("labels", "decoder_"))}
    return names


@dataclass
class PaddingCollator:
    """Pads every column on the right, and changes nothing else."""

    pad_token: int

    def __call__(self, rows: list[MutableBatch]) -> dict[str, Tensor]:
        fills = {"input_ids": self.pad_token, "decoder_input_ids": self.pad_token, "labels": IGNORE_INDEX}
        columns = {name: [torch.as_tensor(row[name]) for row in rows] for name in rows[0]}
        batch = {name: pad_sequence(values, True, fills.get(name, 0)) for name, values in columns.items()}
        return {name: values if values.is_floating_point() else values.long() for name, values in batch.items()}


def without_augmentation(collator: Collator) -> Any:
    """Our own collator of images can leave it out. A transform of the user's own stays."""
    return collator.without_augmentation() if hasattr(collator, "without_augmentation") else collator
