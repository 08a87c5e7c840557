"""Training and generating beside the stock trainer, with public architectures, random weights and made-up rows."""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from measuring import DEVICE, MIB, now
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PrinterCallback, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback

from hf_calib import CalibArguments, CalibTrainer

TOKENS_A_STEP = 2048
# The logarithms of Multi30k's lengths under T5's tokenizer, with its prefix: their means, and their covariance.
MEANS, COVARIANCE = (3.046, 2.951), ((0.0523, 0.0639), (0.0639, 0.1174))
SPECIAL_TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
TRANSLATOR = {**SPECIAL_TOKENS, "decoder_start_token_id": 0}

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    """`tiny` replaces some of the `config`. `length` is that of a row: pixels a side, or tokens."""

    head: str
    config: dict[str, Any]
    tiny: dict[str, Any]
    rows: int = 0
    length: int = 0
    steps: tuple[int, int] = (100, 200)  # To warm up, and timed. The stock grouping repeats itself every 50.


def both_sides(**sizes: int) -> dict[str, int]:
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


TINY_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CASES = {
    "t5-small": Case(
        "Seq2SeqLM", {"model_type": "t5", **TRANSLATOR}, {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 130}
    ),
    "marian": Case(
        "Seq2SeqLM",
        {
            "model_type": "marian",
            "vocab_size": 58_101,
            "d_model": 512,
            "activation_function": "swish",
            "scale_embedding": True,
            **both_sides(layers=6, attention_heads=8, ffn_dim=2048),
            **TRANSLATOR,
        },
        {"d_model": 16, "vocab_size": 130, **both_sides(layers=1, ffn_dim=16)},
    ),
    "small-vit": Case(
        "ImageClassification",
        {
            "model_type": "vit",
            "image_size": 32,
            "patch_size": 4,
            "hidden_size": 96,
            "intermediate_size": 192,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_labels": 10,
        },
        TINY_LAYERS,
        rows=64,
        length=32,
    ),
    "dinov2-small": Case(
        "ImageClassification",
        {"model_type": "dinov2", "image_size": 518, "hidden_size": 384, "num_attention_heads": 6, "num_labels": 10},
        TINY_LAYERS,
        rows=16,
        length=224,
    ),
    "llama-1b": Case(
        "CausalLM",
        {
            "model_type": "llama",
            "vocab_size": 128_256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "tie_word_embeddings": True,
            **SPECIAL_TOKENS,
        },
        TINY_LAYERS | {"vocab_size": 130, "intermediate_size": 16, "num_key_value_heads": 2},
        rows=4,
        length=2048,
        steps=(8, 32),
    ),
}


def model_of(case: Case, tiny: bool) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**case.config | (case.tiny if tiny else {}))
    return getattr(transformers, f"AutoModelFor{case.head}").from_config(config)


def tokenizer_of(model: Any) -> Any:
    words = ["<pad>", "</s>", *map(str, range(2, model.config.vocab_size))]
    vocabulary = models.WordLevel({word: number for number, word in enumerate(words)}, "2")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), pad_token="<pad>", eos_token="</s>"
    )


def rows_of(case: Case, model: Any, count: int, tiny: bool) -> Rows:
    generator = np.random.default_rng(0)
    if case.head == "ImageClassification":
        images = torch.randn(256, 3, case.length, case.length)
        return [{"pixel_values": images[number % 256], "labels": number % 10} for number in range(count)]

    def tokens(length: int) -> list[int]:
        return generator.integers(2, model.config.vocab_size, length).tolist()

    if case.head == "CausalLM":
        return [dict.fromkeys(("input_ids", "labels"), tokens(16 if tiny else case.length)) for _ in range(count)]
    lengths = np.exp(generator.multivariate_normal(MEANS, COVARIANCE, count)).round().astype(int)
    return [
        {"input_ids": tokens(source), "attention_mask": [1] * source, "labels": tokens(target)}
        for source, target in lengths
    ]


def trainer_of(case: Case, arm: str, folder: str, tiny: bool, **settings: Any) -> Any:
    """Every arm has the same loader workers, precision and optimiser. All but ours run without cuDNN's attention."""
    model, is_ours, is_translator = model_of(case, tiny), arm.startswith("hf_calib"), case.head == "Seq2SeqLM"
    count = 29_000 if is_translator else case.rows * sum(case.steps)
    rows = rows_of(case, model, 200 if tiny else count, tiny)
    tokenizer = None if case.head == "ImageClassification" else tokenizer_of(model)
    has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    usual = {
        "label_smoothing_factor": 0.0 if "ε = 0" in arm else 0.1,
        "per_device_train_batch_size": case.rows,
        "bf16": has_bf16,
        "use_cpu": DEVICE == "cpu",
        "use_liger_kernel": "Liger" in arm,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if DEVICE == "cuda":
        usual |= {"dataloader_num_workers": 4, "dataloader_persistent_workers": True}
    if is_translator:
        tokens_a_row = np.mean([len(row["input_ids"]) + len(row["labels"]) for row in rows])
        usual["per_device_train_batch_size"] = round(TOKENS_A_STEP / tokens_a_row)
        usual |= {"max_tokens_per_batch": TOKENS_A_STEP} if is_ours else {"train_sampling_strategy": "group_by_length"}
    if "compiled" in arm:
        usual["torch_compile_backend"] = "eager" if tiny else "inductor"
    settings = usual | settings
    if is_ours:
        args = CalibArguments(folder, cuda_graphs=False if "no graphs" in arm else "auto", **settings)
        return CalibTrainer(model, args, None, rows, None, tokenizer)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if arm.startswith("TRL"):
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        args = SFTConfig(folder, max_length=case.length, activation_checkpointing=False, **settings)
        return SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    collator = (
        transformers.DataCollatorForSeq2Seq(tokenizer, model) if is_translator else transformers.default_data_collator
    )
    return Seq2SeqTrainer(model, Seq2SeqTrainingArguments(folder, **settings), collator, rows, None, tokenizer)


class Stopwatch(TrainerCallback):
    """It waits for the device only at the two ends of the timed steps, and counts their targets afterwards."""

    def __init__(self, trainer: Any, warm_up: int) -> None:
        self.warm_up = warm_up
        self.times: list[float] = []
        self._labels: list[torch.Tensor] = []
        count_operations = trainer.floating_point_ops  # The one hook that every trainer calls with every batch.
        trainer.floating_point_ops = lambda batch: self._labels.append(batch["labels"]) or count_operations(batch)
        trainer.add_callback(self)
        trainer.remove_callback(PrinterCallback)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step in (self.warm_up, state.max_steps):
            self.times.append(now())

    @property
    def targets(self) -> int:
        return sum(int((labels != -100).sum()) for labels in self._labels[self.warm_up :])


def training(name: str, arm: str, tiny: bool) -> dict[str, Any]:
    case = CASES[name]
    warm_up, timed = (1, 2) if tiny else case.steps
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(case, arm, folder, tiny, max_steps=warm_up + timed)
        stopwatch, start = Stopwatch(trainer, warm_up), time.perf_counter()
        trainer.train()
    seconds = stopwatch.times[1] - stopwatch.times[0]
    return {
        "ms_a_step": 1000 * seconds / timed,
        "per_second": stopwatch.targets / seconds,
        "targets_a_step": stopwatch.targets / timed,
        # All that the start of `train()` took beyond its steps: probing, compiling and capturing.
        "warm_up_seconds": stopwatch.times[0] - start - warm_up * seconds / timed,
        "peak_mib": torch.cuda.max_memory_allocated() / MIB if DEVICE == "cuda" else None,
        "uses_cuda_graphs": getattr(trainer, "uses_cuda_graphs", False),
    }


def generation(arm: str, tiny: bool) -> dict[str, Any]:
    """Rows a second of t5-small's beam search, with 25 new tokens. The stock trainer takes 32 rows at a time."""
    settings = {"predict_with_generate": True, "generation_num_beams": 4, "generation_max_length": 26}
    settings |= {"per_device_eval_batch_size": 32} if arm == "stock" else {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(CASES["t5-small"], arm, folder, tiny, **settings)
        rows = trainer.train_dataset[: 8 if tiny else 1000]
        trainer.predict(rows[:4])
        start = now()
        trainer.predict(rows)
        return {"per_second": len(rows) / (now() - start)}
