"""A language model's data: running text, documents, prompts with their completions, or chats."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import AutoConfig

from hf_calib.data import packing, text
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import Layout, names_for
from hf_calib.io.tables import is_table
from hf_calib.run.models import loading
from hf_calib.run.options import RecipeOptions
from hf_calib.run.splits import Splits, bundled_sample, read_splits, tokenised
from hf_calib.run.task import Split
from hf_calib.tasks.chat.conversations import (
    MESSAGE_NAMES,
    Chat,
    as_chats,
    is_chat,
    with_turns_joined,
    without_bad_answers,
)
from hf_calib.tasks.chat.tokens import ChatTokenizer, tokenise_chats
from hf_calib.tasks.language_model.task import with_answers

_USUAL_LAYOUTS: list[Layout] = [
    {"prompt": ["prompt"], "completion": ["completion"]},
    {"text": ["text"]},
    {"messages": MESSAGE_NAMES},
    {"instruction": ["instruction"], "output": ["output", "response"]},
]
_INPUT_ROLES = {"chat": ("messages", "instruction", "prompt"), "prompt": ("prompt",), "text": ("text",)}


@dataclass(frozen=True)
class Corpus:
    """`form` is "text", "prompt" or "chat". `input_columns` has the names that the input's column may have."""

    tables: Splits
    form: str
    input_columns: list[str]

    def training_texts(self, tables: Splits) -> Iterator[str]:
        columns = {"chat": ["chat"], "prompt": ["prompt", "completion"], "text": ["text"]}[self.form]
        return chain.from_iterable(tables["train"][column] for column in columns)


def _layouts(options: RecipeOptions) -> list[Layout]:
    """A flag for a column settles which kind of data it is."""
    for layout in _USUAL_LAYOUTS:
        flags = {role: getattr(options, f"{role}_column", None) for role in layout}
        if any(flags.values()):
            return [{role: names_for(flag, layout[role]) for role, flag in flags.items()}]
    return _USUAL_LAYOUTS


def read_corpus(options: RecipeOptions, needs_documents: bool = False) -> Corpus:
    """Each role's column may be named by an option `ROLE_column`. Without any data it gives the bundled sample.

    Example:
        corpus = read_corpus(options)
        tables = run.arrange(corpus.tables, keep_order=corpus.form == "text")
    """
    layouts = _layouts(options)

    def read(path: Path) -> Dataset:
        if is_table(path):
            return files.read_table(path, layouts, options, keeps_others=True)
        if needs_documents:
            raise InputError(f"{path} is one running text, with no documents for --packing to keep apart.")
        return files.read_lines(path, options)

    if options.has_data:
        tables = read_splits(options, layouts, read)
        tables = {name: _to_learn_from(rows, f"The {name} data") for name, rows in tables.items()}
    else:
        sample = bundled_sample([{"text": ["en"]}])
        tables = {name: rows.map(lambda row: {"text": row["text"] + "\n"}) for name, rows in sample.items()}
    form, *others = {_form(rows) for rows in tables.values() if rows} or {"text"}
    if others:
        raise InputError("The splits mix plain text, prompts with completions, and chats. Give all in one form.")
    return Corpus(
        tables, form, [name for layout in layouts for role in _INPUT_ROLES[form] for name in layout.get(role, ())]
    )


def _to_learn_from(rows: Dataset, where: str) -> Dataset:
    if not len(rows) or "text" in rows.column_names:
        return rows
    rows = without_bad_answers(with_turns_joined(rows), where)
    return as_chats(rows, where) if is_chat(rows) and len(rows) else rows


def _form(rows: Dataset) -> str:
    return next((form for form in ("chat", "prompt") if form in rows.features), "text")


def tokenise_corpus(
    tables: Splits,
    tokenizer: Any,
    block_size: int,
    stride: int | None = None,
    masked: bool = False,
    packs: bool = False,
) -> Splits:
    """Rows of at most `block_size` tokens. When long text is measured, the window moves by `stride`.

    Example:
        rows = tokenise_corpus(tables, tokenizer, 512)
    """
    stride = stride or max(1, block_size // 2)
    if stride > block_size:
        raise InputError(f"--stride {stride} is longer than the block of {block_size} tokens, and would skip text.")

    def tokenise(table: Dataset, name: str) -> Dataset:
        is_packed = packs and name == "train"
        if _form(table) == "chat":
            rows = tokenise_chats(table, name, ChatTokenizer(tokenizer), block_size)
        elif _form(table) == "prompt":
            rows = text.tokenise_completions(table, name, tokenizer, block_size)
        else:
            step = None if name == "train" else stride
            rows = text.tokenise_text(table, name, tokenizer, block_size, step, masked, keeps_apart=is_packed)
        return packing.packed(rows, block_size) if is_packed else rows

    return tokenised(tables, tokenise)


def corpus_splits(rows: Splits, tables: Splits, tokenizer: Any, block_size: int) -> dict[str, Split]:
    """The splits to measure. Running text is cut into blocks, which no longer line up with the file's other columns.

    Example:
        run.train_and_measure(trainer, task, corpus_splits(rows, tables, tokenizer, 512))
    """
    splits = {}
    for name in (name for name in tables if name != "train"):
        splits[name] = Split(rows[name], {"text": tokenizer.batch_decode(rows[name]["input_ids"][:])})
        if _form(tables[name]) != "text":
            split = with_answers(replace(splits[name], columns=files.other_columns(tables[name])), tokenizer)
            splits[name] = _with_whole_rows(split, tables[name], block_size) if "reference" in split.texts else split
    return splits


def _with_whole_rows(split: Split, table: Dataset, block_size: int) -> Split:
    """A row that fills its block may have been cut. It gets its whole prompt and answer back."""
    lengths = np.array([len(tokens) for tokens in split.rows["input_ids"]])
    sources, references, uncut = list(split.texts["source"]), list(split.texts["reference"]), {}
    for number in np.flatnonzero(lengths >= block_size).tolist():
        row = table[number]
        if "chat" in row:
            chat = Chat.from_text(row["chat"]).up_to_last_answer()
            uncut[number], references[number] = chat, chat.messages[-1]["content"].strip()
        else:
            uncut[number], references[number] = row["prompt"], row["completion"].strip()
        sources[number] = row["prompt"].strip()
    return replace(split, texts={**split.texts, "source": sources, "reference": references}, uncut=uncut)


def language_model_kind(name: str) -> str:
    """ "causal" or "masked", by the model's config.

    Example:
        language_model_kind("gpt2")  # "causal"
    """
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Use the translate recipe for it.")
    return "masked" if any(each.endswith("MaskedLM") for each in config.architectures or ()) else "causal"
