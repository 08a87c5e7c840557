"""Train a causal or masked language model with label smoothing, and measure it before and after.

    python recipes/language_model.py
    python recipes/language_model.py --model_name_or_path openai-community/gpt2 --use_lora \
        --train_file data/train.txt --validation_file data/valid.txt --test_file data/test.txt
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
from hf_calib.data import files, text
from hf_calib.errors import InputError, messages_only
from hf_calib.training.arguments import option
from hf_calib.training.tasks import Split, Task
from hf_calib.workflow import models, splits
from hf_calib.workflow.options import ScratchOptions, parse
from hf_calib.workflow.run import Run

DEFAULT_MODELS = {"causal": "distilbert/distilgpt2", "masked": "distilbert/distilbert-base-uncased"}
DEFAULT_BLOCK_SIZE = 512


@dataclass
class Options(ScratchOptions):
    """Train a language model with label smoothing. With no arguments: distilgpt2, on a small bundled sample."""

    task: str | None = option(None, "By default, what the model was made for.", choices=["causal", "masked"])
    text_column: str | None = option(None, "The column of text; by default text.")
    prompt_column: str | None = option(None, "Or the column of prompts, which are not learned; by default prompt.")
    completion_column: str | None = option(None, "And that of their completions; by default completion.")
    block_size: int | None = option(None, f"The most tokens in a row; {DEFAULT_BLOCK_SIZE} by default.")
    stride: int | None = option(None, "How far the window moves when measuring long text; half a block by default.")
    mlm_probability: float = option(0.15, "The share of tokens that a masked LM predicts.")
    use_lora: bool = option(False, "Train LoRA adapters in place of the whole model.")
    lora_r: int = option(8, "The adapters' rank. Their alpha is twice that.")
    lora_target_modules: list[str] | None = option(
        None, "The layers to adapt; all linear ones but the head by default."
    )


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/language_model",
        "label_smoothing_factor": 0.1,
        "smoothing_prior": "unigram" if options.from_scratch else "uniform",
        "when_steered": {
            "smoothing_schedule": "auto",
            "label_smoothing_factor": 0.1 if options.from_scratch else 0.05,
            "smoothing_prior": "unigram",
        },
        "max_tokens_per_batch": 2048 if options.has_data else 256,
        "per_device_eval_batch_size": 8,
        "learning_rate": 1e-3 if options.from_scratch else 5e-4 if options.use_lora else 5e-5,
        "num_train_epochs": 10 if options.from_scratch else 3,
    }


def read_rows(options: Options) -> splits.Splits:
    if not options.has_data:
        sample = splits.bundled_sample([{"text": ["en"]}])
        return {name: rows.map(lambda row: {"text": row["text"] + "\n"}) for name, rows in sample.items()}
    prompted = {
        "prompt": [options.prompt_column or "prompt"],
        "completion": [options.completion_column or "completion"],
    }
    plain = {"text": [options.text_column or "text"]}
    layouts = [plain] if options.text_column else [prompted, plain]
    if options.prompt_column or options.completion_column:
        layouts = [prompted]

    def read(path: Path) -> Dataset:
        if files.is_table(path):
            return files.read_table(path, layouts, options, keeps_others=True)
        return files.read_lines(path, options)

    return splits.read_splits(options, layouts, read, keeps_others=True)


def build_model(options: Options, training_rows: Dataset | None) -> tuple[str, Any, Any]:
    name = options.model_name_or_path
    kind = options.task or (models.language_model_kind(name) if name else "causal")
    if options.from_scratch:
        if options.use_lora or training_rows is None:
            raise InputError("--from_scratch trains a whole new model, so it cannot go with --use_lora.")
        columns = [name for name in ("prompt", "completion", "text") if name in training_rows.column_names]
        texts = chain.from_iterable(training_rows[column] for column in columns)
        return kind, *models.from_scratch(kind, texts, options)
    model, tokenizer = models.pretrained(name or DEFAULT_MODELS[kind], kind, options.dtype)
    if options.use_lora:
        model = models.with_lora(model, kind, options.lora_r, options.lora_target_modules)
    return kind, model, tokenizer


@messages_only()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = Run(options, args)
    texts = read_rows(options)
    has_prompts = {name: "prompt" in rows.column_names for name, rows in texts.items()}
    texts = splits.arrange(texts, options, args, keep_order=not any(has_prompts.values()))
    if len(set(has_prompts.values())) > 1:
        raise InputError("Some splits have prompts and completions, and others plain text. Give all in one form.")
    prompted = any(has_prompts.values())
    run.results |= splits.warn_of_overlap(texts, *(("prompt", "a prompt", 0) if prompted else ("text", "a text", 5)))

    kind, model, tokenizer = build_model(options, texts.get("train"))
    if kind == "masked" and prompted:
        raise InputError("Prompts and completions need a causal model. Give a masked one a column of text.")
    default_size = DEFAULT_BLOCK_SIZE if options.has_data else 64
    block_size = models.length_limit(model, tokenizer, "--block_size", options.block_size, default_size)
    stride = options.stride or max(1, block_size // 2)
    if stride > block_size:
        raise InputError(f"--stride {stride} is longer than the block of {block_size} tokens, and would skip text.")

    def tokenise(table: Dataset, name: str) -> Dataset:
        if prompted:
            return text.tokenise_completions(table, name, tokenizer, block_size)
        return text.tokenise_text(
            table, name, tokenizer, block_size, None if name == "train" else stride, kind == "masked"
        )

    rows = splits.tokenised(texts, tokenise)
    collator = CalibCollator(tokenizer, mlm_probability=options.mlm_probability if kind == "masked" else None)
    trainer = CalibTrainer(model, args, collator, rows.get("train"), rows.get("validation"), tokenizer)

    # Running text is cut into blocks, which no longer line up with the file's rows and its other columns.
    measured = {
        name: Split(
            rows[name],
            {"text": tokenizer.batch_decode(rows[name]["input_ids"][:])},
            files.other_columns(texts[name]) if prompted else {},
        )
        for name in rows
        if name != "train"
    }
    column = (options.prompt_column or "prompt") if prompted else (options.text_column or "text")
    run.train_and_measure(trainer, Task(), measured, input_columns=[column], max_length=block_size)
    run.finish(trainer, dataset=None if options.has_data else splits.SAMPLE_NAME, example_input="The weather")


if __name__ == "__main__":
    main(None)
