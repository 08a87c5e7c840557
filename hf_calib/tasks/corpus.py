"""A language model's data: running text, documents, prompts with their completions, or chats; and the model for it."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase, Seq2SeqTrainingArguments

from hf_calib.data import text
from hf_calib.data.collator import LENGTHS, CalibCollator, packed, packed_batch
from hf_calib.data.models import base_model, device_of, forward_arguments, is_partitioned
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import Layout, names_for
from hf_calib.io.tables import is_table
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.folding import logits_of, mismatch, tolerance
from hf_calib.modeling.loading import length_limit, load_pretrained, loading, with_lora
from hf_calib.tasks.chats import (
    MESSAGE_NAMES,
    Chat,
    ChatTokenizer,
    as_chats,
    is_chat,
    set_up_for_chat,
    tokenise_chats,
    untrained_end_token,
    with_turns_joined,
    without_bad_answers,
)
from hf_calib.tasks.from_scratch import build_from_scratch
from hf_calib.tasks.generation import with_answers
from hf_calib.tasks.options import CHAT_BLOCK, TEXT_BLOCK, LanguageModelOptions, RecipeOptions
from hf_calib.tasks.runner import Data, Encoded, Split
from hf_calib.tasks.splits import SAMPLE_NAME, Splits, bundled_sample, read_splits, tokenised
from hf_calib.types import Processor

_USUAL_LAYOUTS: list[Layout] = [
    {"prompt": ["prompt"], "completion": ["completion"]},
    {"text": ["text"]},
    {"messages": MESSAGE_NAMES},
    {"instruction": ["instruction"], "output": ["output", "response", "completion"]},
]
_DEFAULT_MODELS = {
    "causal": "distilbert/distilgpt2",
    "masked": "distilbert/distilbert-base-uncased",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SAMPLE_BLOCK = 64
_TEXT_COLUMNS = {"chat": ["chat"], "prompt": ["prompt", "completion"], "text": ["text"]}
_INPUT_ROLES = {"chat": ("messages", "instruction", "prompt"), "prompt": ("prompt",), "text": ("text",)}


def _layouts(options: RecipeOptions) -> list[Layout]:
    """A flag for a column settles which kind of data it is."""
    for layout in _USUAL_LAYOUTS:
        flags = {role: getattr(options, f"{role}_column", None) for role in layout}
        if any(flags.values()):
            return [{role: names_for(flag, layout[role]) for role, flag in flags.items()}]
    return _USUAL_LAYOUTS


def read_corpus(options: RecipeOptions, needs_documents: bool = False) -> Data:
    """Each role's column may be named by an option `ROLE_column`. Without any data it gives the bundled sample."""
    layouts = _layouts(options)

    def read(path: Path) -> Dataset:
        if is_table(path):
            rows = files.read_table(path, layouts, options, keeps_others=True)
            if "text" not in rows.column_names:
                return rows
            # Each row is a document, and one that ends in a line break would pass for running text.
            return rows.map(lambda row: {"text": row["text"] and row["text"].rstrip("\r\n")})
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
    columns = [name for layout in layouts for role in _INPUT_ROLES[form] for name in layout.get(role, ())]
    data = Data(tables, settings={"input_columns": columns}, sample_name=None if options.has_data else SAMPLE_NAME)
    if form == "text":
        return replace(data, is_running_text=True)
    return replace(data, input_column="prompt", input_name="a prompt")


def _to_learn_from(rows: Dataset, where: str) -> Dataset:
    if not len(rows) or "text" in rows.column_names:
        return rows
    rows = without_bad_answers(with_turns_joined(rows), where)
    return as_chats(rows, where) if is_chat(rows) and len(rows) else rows


def _form(rows: Dataset) -> str:
    return next((form for form in ("chat", "prompt") if form in rows.features), "text")


def tokenise_corpus(
    tables: Splits,
    tokenizer: PreTrainedTokenizerBase,
    block_size: int,
    stride: int | None = None,
    masked: bool = False,
    packs: bool = False,
) -> Splits:
    """Rows of at most `block_size` tokens. When long text is measured, the window moves by `stride`."""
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
        return packed(rows, block_size) if is_packed else rows

    return tokenised(tables, tokenise)


def corpus_splits(
    rows: Splits, tables: Splits, tokenizer: PreTrainedTokenizerBase, block_size: int
) -> dict[str, Split]:
    """The splits to measure. Running text is cut into blocks, which no longer line up with the file's other columns."""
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
    sources, references, whole_inputs = list(split.texts["source"]), list(split.texts["reference"]), {}
    for number in np.flatnonzero(lengths >= block_size).tolist():
        row = table[number]
        if "chat" in row:
            chat = Chat.from_text(row["chat"]).up_to_last_answer()
            whole_inputs[number], references[number] = chat, chat.messages[-1]["content"].strip()
        else:
            whole_inputs[number], references[number] = row["prompt"], row["completion"].strip()
        sources[number] = row["prompt"].strip()
    return replace(split, texts={**split.texts, "source": sources, "reference": references}, whole_inputs=whole_inputs)


def language_model_kind(name: str) -> str:
    """ "causal" or "masked", by the model's config."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Use the translate recipe for it.")
    return "masked" if any(each.endswith("MaskedLM") for each in config.architectures or ()) else "causal"


def load_language_model(
    options: LanguageModelOptions, args: Seq2SeqTrainingArguments, data: Data
) -> tuple[PreTrainedModel, Processor, str, int]:
    """The model, its tokenizer, its use ("causal", "chat" or "masked"), and the most tokens in a row."""
    form = _form(next(iter(data.tables.values())))
    kind = options.task or (language_model_kind(options.model_name) if options.model_name else "causal")
    if kind == "masked" and (form != "text" or options.packing):
        raise InputError("Prompts, chats and --packing need a causal model. Give a masked one a column of text.")
    if options.chat_template and form != "chat":
        raise InputError("--chat_template is for data with messages, or with instructions and outputs.")
    use = "chat" if form == "chat" else kind
    if options.from_scratch:
        texts = data.tables["train"].select_columns(_TEXT_COLUMNS[form])
        model, tokenizer = build_from_scratch(kind, texts, options, args.resume_from_checkpoint)
    else:
        name = options.model_name or _DEFAULT_MODELS[use]
        model, tokenizer = load_pretrained(name, kind, options.dtype, args.do_train)
    usual_size = CHAT_BLOCK if use == "chat" else TEXT_BLOCK
    block_size = length_limit(
        model, tokenizer, "--block_size", options.block_size, usual_size if options.has_data else _SAMPLE_BLOCK
    )
    if use == "chat":
        set_up_for_chat(model, tokenizer, options.chat_template)
    if options.packing:
        check_packing(model, tokenizer, args.device)
    if options.use_lora:
        tokens = untrained_end_token(model, tokenizer) if use == "chat" else []
        model = with_lora(model, kind, options.lora_r, options.lora_target_modules, tokens)
    return model, tokenizer, use, block_size


def check_packing(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> None:
    """A document's logits must be the same behind another as alone. Recurrent layers carry the other one along."""
    first, second = np.random.default_rng(0).integers(len(tokenizer), size=(2, 6))
    rows = [
        {"input_ids": np.concatenate(pair), LENGTHS: np.array([6, 6])} for pair in ((first, second), (second, first))
    ]
    with sharding.without_engine(model, device) if is_partitioned(model) else nullcontext():
        batch = send_to_device(without_labels(packed_batch(rows, 0, 1)), device_of(model))
        can_pack = {"position_ids", "use_cache"} <= forward_arguments(model)
        logits = logits_of(model, batch | {"use_cache": False}) if can_pack else None
    if logits is None or mismatch(logits[0, 6:], logits[1, :6]) > 10 * tolerance(model.dtype):
        raise InputError(
            f"{type(base_model(model)).__name__} lets the documents of a packed row see each other. Leave --packing "
            "out: batches by token count waste little on padding too."
        )


def encode_corpus(
    tables: Splits, tokenizer: Processor, block_size: int, options: LanguageModelOptions, is_masked: bool
) -> Encoded:
    rows = tokenise_corpus(tables, tokenizer, block_size, options.stride, is_masked, options.packing)
    collator = CalibCollator(tokenizer, mlm_probability=options.mlm_probability if is_masked else None)
    return Encoded(rows.get("train"), corpus_splits(rows, tables, tokenizer, block_size), collator)
