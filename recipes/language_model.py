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
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    InputError,
    ScratchOptions,
    entry_point,
    option,
    parse,
    smoothing_of_tokens,
)

DEFAULT_MODELS = {"causal": "distilbert/distilgpt2", "masked": "distilbert/distilbert-base-uncased"}
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_BLOCK, CHAT_BLOCK = 512, 2048


@dataclass
class Options(ScratchOptions):
    """Train a language model with label smoothing. With no arguments: distilgpt2, on a small bundled sample."""

    example = "language-model --train_file chats.jsonl --test_file test.jsonl --use_lora"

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


def kind_of_model(options: Options, form: str) -> str:
    name = options.model_name_or_path
    kind = options.task or (steps.language_model_kind(name) if name else "causal")
    if kind == "masked" and (form != "text" or options.packing):
        raise InputError("Prompts, chats and --packing need a causal model. Give a masked one a column of text.")
    if options.chat_template and form != "chat":
        raise InputError("--chat_template is for data with messages, or with instructions and outputs.")
    return kind


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = steps.Run(options, args)
    corpus = steps.read_corpus(options, needs_documents=options.packing)
    is_text, is_chat = corpus.form == "text", corpus.form == "chat"
    tables = run.arrange(corpus.tables, keep_order=is_text)
    if is_text:
        run.count_overlap(tables, "text", "a text", least_words=5)
    else:
        run.count_overlap(tables, "prompt", "a prompt")

    kind = kind_of_model(options, corpus.form)
    if options.from_scratch:
        model, tokenizer = steps.build_from_scratch(kind, corpus.training_texts(tables), options, run.checkpoint)
    else:
        usual = DEFAULT_CHAT_MODEL if is_chat else DEFAULT_MODELS[kind]
        model, tokenizer = steps.load_pretrained(
            options.model_name_or_path or usual, kind, options.dtype, args.do_train
        )
    usual_size = (CHAT_BLOCK if is_chat else TEXT_BLOCK) if options.has_data else 64
    block_size = steps.length_limit(model, tokenizer, "--block_size", options.block_size, usual_size)
    if is_chat:
        steps.set_up_for_chat(model, tokenizer, options.chat_template)
    if options.packing:
        steps.check_packing(model, tokenizer, args.device)
    if options.use_lora:
        tokens = steps.untrained_end_token(model, tokenizer) if is_chat else []
        model = steps.with_lora(model, kind, options.lora_r, options.lora_target_modules, tokens)
    rows = steps.tokenise_corpus(tables, tokenizer, block_size, options.stride, kind == "masked", options.packing)

    collator = steps.CalibCollator(tokenizer, mlm_probability=options.mlm_probability if kind == "masked" else None)
    trainer = steps.CalibTrainer(model, args, collator, rows.get("train"), rows.get("validation"), tokenizer)
    task = steps.task_for(model, input_columns=corpus.input_columns, max_length=block_size, chat=is_chat)
    run.train_and_measure(trainer, task, steps.corpus_splits(rows, tables, tokenizer, block_size))
    example = "What is the capital of France?" if is_chat else "The weather"
    run.finish(dataset=None if options.has_data else steps.SAMPLE_NAME, example_input=example)


if __name__ == "__main__":
    main(None)
