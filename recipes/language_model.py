"""Train a causal or masked language model with label smoothing, and measure it before and after.

    python recipes/language_model.py
    python recipes/language_model.py --model_name_or_path openai-community/gpt2 --use_lora \
        --train_file data/train.txt --validation_file data/valid.txt --test_file data/test.txt
    python recipes/language_model.py --train_file chats.jsonl --packing
    python recipes/language_model.py --model_name_or_path openai-community/gpt2 --do_train false \
        --test_file data/test.txt --block_size 1024 --stride 512
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_calib import CalibCollator, CalibTrainer
from hf_calib.data import chat_tokens, chats, files, packing, text
from hf_calib.data.columns import LastResort, Layout, names_for
from hf_calib.errors import InputError, messages_only
from hf_calib.training import preflight
from hf_calib.training.arguments import option
from hf_calib.training.tasks import Split, Task
from hf_calib.workflow import models, splits
from hf_calib.workflow.options import ScratchOptions, parse, smoothing_of_tokens
from hf_calib.workflow.run import Run

DEFAULT_MODELS = {"causal": "distilbert/distilgpt2", "masked": "distilbert/distilbert-base-uncased"}
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_BLOCK, CHAT_BLOCK = 512, 2048


@dataclass
class Options(ScratchOptions):
    """Train a language model with label smoothing. With no arguments: distilgpt2, on a small bundled sample."""

    example = "language-model --train_file chats.jsonl --test_file test.jsonl --use_lora"
    unfit_flags = ("max_error", "min_quality")

    task: str | None = option(None, "By default, what the model was made for.", choices=["causal", "masked"])
    text_column: str | None = option(None, "The column of text; by default text.")
    prompt_column: str | None = option(None, "Or the column of prompts, which are not learned; by default prompt.")
    completion_column: str | None = option(None, "And that of their completions; by default completion.")
    messages_column: str | None = option(None, "Or the column of chats; by default messages or conversations.")
    instruction_column: str | None = option(None, "Or that of Alpaca's instructions; by default instruction.")
    output_column: str | None = option(None, "And that of the answers to them; by default output or response.")
    chat_template: str | None = option(None, "A Jinja file, or a model to take the template from.")
    block_size: int | None = option(
        None, f"The most tokens in a row; {TEXT_BLOCK} by default, or {CHAT_BLOCK} of chat."
    )
    stride: int | None = option(None, "How far the window moves when measuring long text; half a block by default.")
    mlm_probability: float = option(0.15, "The share of tokens that a masked LM predicts.")
    packing: bool = option(False, "Fill each training row with several documents, none of which sees another.")


def defaults(options: Options) -> dict[str, Any]:
    fine_tuning_rate = 5e-4 if options.use_lora else 5e-5
    # A pretrained language model is close to calibrated, and a start of 0.05 left it underconfident.
    start = 0.05 if options.resumes_older_run else 0.0
    return {
        "output_dir": "runs/language_model",
        **smoothing_of_tokens(options.from_scratch, start),
        "max_tokens_per_batch": 2048 if options.has_data else 256,
        "per_device_eval_batch_size": 8,
        "learning_rate": 1e-3 if options.from_scratch else fine_tuning_rate,
        "num_train_epochs": 10 if options.from_scratch else 3,
    }


def layouts_of(options: Options) -> list[Layout]:
    """A flag for a column settles which kind of data it is."""
    prompted = {"prompt": ["prompt"], "completion": ["completion"]}
    instructed = LastResort({"instruction": ["instruction"], "output": ["output", "response"]})
    usual: list[Layout] = [prompted, {"text": ["text"]}, LastResort({"messages": chats.MESSAGE_NAMES}), instructed]
    for layout in usual:
        if any(flags := {role: getattr(options, f"{role}_column") for role in layout}.values()):
            return [{role: names_for(flag, layout[role]) for role, flag in zip(layout, flags, strict=True)}]
    return usual


def read_rows(options: Options) -> tuple[splits.Splits, str]:
    """And their form: "chat", "prompt" or "text"."""
    if not options.has_data:
        sample = splits.bundled_sample([{"text": ["en"]}])
        return {name: rows.map(lambda row: {"text": row["text"] + "\n"}) for name, rows in sample.items()}, "text"

    def read(path: Path) -> Dataset:
        if files.is_table(path):
            return files.read_table(path, layouts_of(options), options, keeps_others=True)
        if options.packing:
            raise InputError(f"{path} is one running text, with no documents for --packing to keep apart.")
        return files.read_lines(path, options)

    tables = splits.read_splits(options, layouts_of(options), read, keeps_others=True)
    tables = {
        name: chats.as_chats(rows, f"The {name} data") if chats.is_chat(rows) else rows for name, rows in tables.items()
    }
    forms = {
        next((form for form in ("chat", "prompt") if form in rows.features), "text") for rows in tables.values() if rows
    }
    if len(forms) > 1:
        raise InputError("The splits mix plain text, prompts with completions, and chats. Give all in one form.")
    return tables, forms.pop() if forms else "text"


def build_model(options: Options, training_rows: Any, form: str, checkpoint: Path | None) -> tuple[str, Any, Any]:
    name = options.model_name_or_path
    kind = options.task or (models.language_model_kind(name) if name else "causal")
    if kind == "masked" and (form != "text" or options.packing):
        raise InputError("Prompts, chats and --packing need a causal model. Give a masked one a column of text.")
    if options.chat_template and form != "chat":
        raise InputError("--chat_template is for data with messages, or with instructions and outputs.")
    if options.from_scratch:
        columns = {"chat": ["chat"], "prompt": ["prompt", "completion"], "text": ["text"]}[form]
        return kind, *models.from_scratch(
            kind, chain.from_iterable(training_rows[each] for each in columns), options, checkpoint
        )
    usual = DEFAULT_CHAT_MODEL if form == "chat" else DEFAULT_MODELS[kind]
    return kind, *models.pretrained(name or usual, kind, options.dtype)


@messages_only()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = Run(options, args)
    texts, form = read_rows(options)
    texts = splits.arrange(texts, options, args, keep_order=form == "text")
    run.results |= splits.warn_of_overlap(
        texts, *(("text", "a text", 5) if form == "text" else ("prompt", "a prompt", 0))
    )

    kind, model, tokenizer = build_model(options, texts.get("train"), form, run.checkpoint)
    usual_size = CHAT_BLOCK if form == "chat" else TEXT_BLOCK
    default_size = usual_size if options.has_data else 64
    block_size = models.length_limit(model, tokenizer, "--block_size", options.block_size, default_size)
    stride = options.stride or max(1, block_size // 2)
    if stride > block_size:
        raise InputError(f"--stride {stride} is longer than the block of {block_size} tokens, and would skip text.")
    template = models.set_up_for_chat(model, tokenizer, options.chat_template) if form == "chat" else None
    if options.packing:
        preflight.check_packing(model, tokenizer, args.device)
    if options.use_lora:
        model = models.with_lora(model, kind, options.lora_r, options.lora_target_modules)

    def tokenise(table: Dataset, name: str) -> Dataset:
        packs = options.packing and name == "train"
        if template is not None:
            rows = chat_tokens.tokenise_chats(table, name, template, block_size)
        elif form == "prompt":
            rows = text.tokenise_completions(table, name, tokenizer, block_size)
        else:
            step = None if name == "train" else stride
            rows = text.tokenise_text(table, name, tokenizer, block_size, step, kind == "masked", keeps_apart=packs)
        return packing.packed(rows, block_size) if packs else rows

    rows = splits.tokenised(texts, tokenise)
    collator = CalibCollator(tokenizer, mlm_probability=options.mlm_probability if kind == "masked" else None)
    trainer = CalibTrainer(model, args, collator, rows.get("train"), rows.get("validation"), tokenizer)

    # Running text is cut into blocks, which no longer line up with the file's rows and its other columns.
    measured = {
        name: Split(
            rows[name],
            {"text": tokenizer.batch_decode(rows[name]["input_ids"][:])},
            {} if form == "text" else files.other_columns(texts[name]),
        )
        for name in rows
        if name != "train"
    }
    roles = {"chat": ("messages", "instruction"), "prompt": ("prompt",), "text": ("text",)}[form]
    columns = [name for layout in layouts_of(options) for role in roles for name in layout.get(role, ())]
    run.train_and_measure(trainer, Task(), measured, input_columns=columns, max_length=block_size, chat=form == "chat")
    example = "What is the capital of France?" if form == "chat" else "The weather"
    run.finish(trainer, dataset=None if options.has_data else splits.SAMPLE_NAME, example_input=example)


if __name__ == "__main__":
    main(None)
