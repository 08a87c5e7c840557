"""A new text model: its tokenizer, its shape, and for a translator the training that suits the size of its data."""

import json
import math
import re
from collections import defaultdict
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerFast, Seq2SeqTrainingArguments

from hf_calib.calibration.record import Record
from hf_calib.io.atomic import read_json
from hf_calib.io.opening import read_text
from hf_calib.metrics.duplicates import row_key
from hf_calib.modeling import ranks
from hf_calib.modeling.loading import AUTO_CLASSES
from hf_calib.tasks.options import ScratchOptions
from hf_calib.types import Json, Processor

_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
_SCRATCH_POSITIONS = 1024
_LONG_NUMBER = re.compile(r"\d{4}")
_ROWS_AT_ONCE = 1000
_BYTES_A_TOKEN, _STEPS, _SHORT_RUN, _RDROP_WEIGHT = 4.4, 4400, 15, 2.5


def translator_settings(pairs: Dataset, options: ScratchOptions, args: Seq2SeqTrainingArguments) -> Json:
    """Much data is read less often, and what is read more often needs more dropout. See `docs/translate.md`."""
    tokens = sum(pc.sum(pc.binary_length(pairs.data[side])).as_py() for side in ("source", "target")) / _BYTES_A_TOKEN
    tokens *= len(pairs) / len(pairs.data)  # The rows may be a selection of the table.
    epochs = round(np.clip(40 * (900_000 / tokens) ** 0.35, 5, 40))  # On 700 pairs, 100 epochs only overfitted.
    epochs = args.num_train_epochs if "num_train_epochs" in options.given else epochs
    batch = 2 ** round(np.clip(math.log2(max(1, tokens * epochs / _STEPS)), 10, 13))
    settings: Json = {"num_train_epochs": epochs, "learning_rate": 2e-3, "adam_beta2": 0.98}
    epochs = args.max_steps * batch / tokens if args.max_steps > 0 else epochs
    dropout = round(float(np.clip(0.1 * math.log2(max(1, epochs / 5)), 0.1, 0.4)), 2)
    dropout = options.dropout if "dropout" in options.given else dropout
    weight = _RDROP_WEIGHT if epochs >= _SHORT_RUN and dropout else 0.0
    if began := Record.find(args.resume_from_checkpoint):  # It goes on as it began, also if it is made longer.
        dropout = read_json(Path(args.resume_from_checkpoint, "config.json")).get("dropout", dropout)
        weight = began.objective.get("rdrop_weight", 0.0)
    elif args.max_tokens_per_batch:
        settings["max_tokens_per_batch"] = batch // (args.world_size * args.gradient_accumulation_steps)
    return settings | {"dropout": dropout, "rdrop_weight": weight}


def build_from_scratch(
    kind: str, texts: Dataset, options: ScratchOptions, checkpoint: str | None = None
) -> tuple[PreTrainedModel, Processor]:
    """A small Transformer with tied embeddings, and a byte-level BPE tokenizer learned from all columns of `texts`.

    A `checkpoint` brings its own tokenizer, since one that is learned again may number the tokens otherwise.
    """

    def as_json() -> str:
        if checkpoint is None:
            return _learn_tokenizer(texts, options.vocab_size, kind)
        return read_text(Path(checkpoint, "tokenizer.json"))

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(ranks.from_main(as_json)),
        model_max_length=_SCRATCH_POSITIONS,
        **_SPECIAL_TOKENS,
    )
    width, layers, heads, dropout = options.hidden_size, options.num_layers, 4, options.dropout
    shapes: dict[str, Json] = {
        "seq2seq": {
            "model_type": "m2m_100",
            "d_model": width,
            "dropout": dropout,
            "attention_dropout": 0.0,
            **{f"{side}_layers": layers for side in ("encoder", "decoder")},
            **{f"{side}_attention_heads": heads for side in ("encoder", "decoder")},
            **{f"{side}_ffn_dim": 4 * width for side in ("encoder", "decoder")},
            **{f"{side}_layerdrop": 0.0 for side in ("encoder", "decoder")},
            "decoder_start_token_id": tokenizer.eos_token_id,
        },
        "causal": {
            "model_type": "gpt2",
            "n_embd": width,
            "n_layer": layers,
            "n_head": heads,
            "resid_pdrop": dropout,
            "embd_pdrop": dropout,
            "attn_pdrop": 0.0,
        },
        "masked": {
            "model_type": "distilbert",
            "dim": width,
            "hidden_dim": 4 * width,
            "n_layers": layers,
            "n_heads": heads,
            "dropout": dropout,
            "attention_dropout": 0.0,
        },
    }
    config = AutoConfig.for_model(
        **shapes[kind],
        vocab_size=len(tokenizer),
        max_position_embeddings=_SCRATCH_POSITIONS,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    return getattr(transformers, AUTO_CLASSES[kind]).from_config(config), tokenizer


def _learn_tokenizer(texts: Dataset, vocab_size: int, kind: str) -> str:
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(_SPECIAL_TOKENS.values())
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings: Json = {
        "vocab_size": vocab_size,
        "min_frequency": 2,
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    cells = chain.from_iterable(texts[column] for column in texts.column_names)
    tokenizer.train_from_iterator(cells, trainers.BpeTrainer(special_tokens=special, **settings))
    tokenizer = _without_private_tokens(tokenizer, texts)
    if kind != "causal":
        end = _SPECIAL_TOKENS["eos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            f"$A {end}", special_tokens=[(end, special.index(end))]
        )
    return tokenizer.to_str()


def _without_private_tokens(tokenizer: Tokenizer, texts: Dataset) -> Tokenizer:
    """A vocabulary is published with its model. So it keeps no token of a single row, and none with four digits."""
    content = json.loads(tokenizer.to_str())
    vocabulary, merges = content["model"]["vocab"], content["model"]["merges"]
    rows_of = _rows_by_token(tokenizer, texts)
    for left, right in reversed(merges):  # A token's parts occur wherever it does.
        for part in (left, right):
            rows_of[part].update(islice(rows_of[left + right], 2))
    learned = {left + right for left, right in merges}
    private = {token for token in learned if len(rows_of[token]) < 2 or _LONG_NUMBER.search(token)}
    kept = sorted(vocabulary.keys() - private, key=vocabulary.get)
    content["model"]["vocab"] = {token: number for number, token in enumerate(kept)}
    content["model"]["merges"] = [[left, right] for left, right in merges if not private & {left, right, left + right}]
    return Tokenizer.from_str(json.dumps(content))


def _rows_by_token(tokenizer: Tokenizer, texts: Dataset) -> dict[str, set[bytes]]:
    """Up to two different rows in which each token occurs. Copies of a row count as one."""
    rows_of: dict[str, set[bytes]] = defaultdict(set)
    for batch in texts.iter(_ROWS_AT_ONCE):
        keys = [*map(row_key, batch[texts.column_names[0]])]
        for column in batch.values():
            for key, encoded in zip(keys, tokenizer.encode_batch(column), strict=True):
                for token in {*encoded.tokens}:
                    if len(rows_of[token]) < 2:
                        rows_of[token].add(key)
    return rows_of
