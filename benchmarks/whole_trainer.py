"""Training and evaluation speed of t5-small on Multi30k, beside the stock trainer.

    python benchmarks/whole_trainer.py MULTI30K_FOLDER [--rounds 3] [--only training|evaluation]

The folder holds train.en, train.de, val.en and val.de.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from measuring import hardware, median_seconds, now, peak_extra_mib
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Seq2SeqTrainer,
    TrainerCallback,
)

from hf_calib import CalibArguments, CalibTrainer
from hf_calib.data.text import tokenise_pairs
from hf_calib.io.files import read_aligned
from hf_calib.reporting.tables import text_table

MODEL, ROWS_PER_BATCH, STEPS = "google-t5/t5-small", 32, 12


class Throughput(TrainerCallback):
    """Target tokens a second, over all steps but the first."""

    def __init__(self, trainer: Any) -> None:
        self.times: list[float] = []
        self.batches: list[tuple[int, int, int]] = []
        step = trainer.training_step

        def counting_step(model: Any, batch: Any, *rest: Any) -> Any:
            targets, sources = int((batch["labels"] != -100).sum()), int(batch["attention_mask"].sum())
            self.batches.append((targets, targets + sources, batch["labels"].numel() + batch["input_ids"].numel()))
            return step(model, batch, *rest)

        trainer.training_step = counting_step
        trainer.add_callback(self)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())

    def figures(self) -> tuple[float, float, float]:
        targets, real, padded = np.sum(self.batches[1:], axis=0)
        return targets / (self.times[-1] - self.times[0]), real / padded, targets / (len(self.times) - 1)


def build(kind: type, rows: Dataset, **settings: Any) -> Any:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    sizes = {"per_device_train_batch_size": ROWS_PER_BATCH, "per_device_eval_batch_size": ROWS_PER_BATCH}
    args = CalibArguments(
        tempfile.gettempdir(),
        label_smoothing_factor=0.1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **sizes | settings,
    )
    collator = None if kind is CalibTrainer else DataCollatorForSeq2Seq(tokenizer, model)
    trainer = kind(model, args, collator, rows, rows, tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def training(rows: Dataset, rounds: int) -> None:
    # A budget that holds as many rows on average, so that every arm makes equally many updates in an epoch.
    budget = round(ROWS_PER_BATCH * np.mean([len(row["input_ids"]) + len(row["labels"]) for row in rows]) * 1.03)
    arms = {
        "stock": partial(build, Seq2SeqTrainer),
        "stock, grouped by length": partial(build, Seq2SeqTrainer, train_sampling_strategy="group_by_length"),
        "hf_calib, stock batches and kernels": partial(build, CalibTrainer, fast_cpu_kernels=False),
        f"hf_calib, {budget} tokens": partial(build, CalibTrainer, max_tokens_per_batch=budget),
    }
    figures: dict[str, list[tuple[float, float, float]]] = {name: [] for name in arms}
    for seed in range(rounds):
        for name, arm in arms.items():
            # The stock grouping sorts runs of up to 50 batches, longest first. A whole epoch of a small sample would
            # shorten the runs, so every fourth batch of the first run stands for it.
            trainer = arm(rows, max_steps=STEPS + 1, seed=seed)
            if "grouped" in name:
                trainer.get_train_dataloader = partial(list, every_fourth(trainer.get_train_dataloader()))
            throughput = Throughput(trainer)
            trainer.train()
            figures[name].append(throughput.figures())
    medians = {name: list(map(statistics.median, zip(*found, strict=True))) for name, found in figures.items()}
    table = [
        [name, f"{speed:,.0f}", f"{speed / medians['stock'][0]:.2f}", f"{real:.0%}", f"{size:,.0f}"]
        for name, (speed, real, size) in medians.items()
    ]
    print(
        text_table([["training", "targets a second", "× stock", "real tokens", "targets a step"], *table]), flush=True
    )


def every_fourth(loader: Any) -> list[Any]:
    batches = [batch for batch, _ in zip(loader, range(50), strict=False)]
    return [batches[1], *batches[2::4]]


def evaluation(rows: Dataset, rounds: int) -> None:
    trainers = {"stock, loss alone": build(Seq2SeqTrainer, rows), "hf_calib, all metrics": build(CalibTrainer, rows)}
    few = rows.select(range(4 * ROWS_PER_BATCH))
    for trainer in trainers.values():
        trainer.evaluate(few)
    seconds = median_seconds({name: trainer.evaluate for name, trainer in trainers.items()}, rounds, warm_up=False)
    table = [[name, f"{time:.1f}", f"{seconds['stock, loss alone'] / time:.2f}"] for name, time in seconds.items()]
    print(text_table([[f"evaluation of {len(rows):,} rows", "seconds", "× stock's speed"], *table]))
    # Copies of one row, so that the amount of data changes and the largest batch does not.
    for name, trainer in trainers.items():
        small, large = (peak_extra_mib(partial(trainer.evaluate, rows.select([0] * count))) for count in (64, 640))
        print(f"{name}: peak extra memory {small:,.0f} MiB on 64 rows, {large:,.0f} MiB on 640")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["training", "evaluation"])
    flags = parser.parse_args()
    print(hardware())
    for benchmark, split in ((training, "train"), (evaluation, "val")):
        if flags.only in (None, benchmark.__name__):
            pairs = read_aligned(flags.folder / split, {"source": ["en"], "target": ["de"]})
            tokenizer = AutoTokenizer.from_pretrained(MODEL)
            benchmark(tokenise_pairs(pairs, split, tokenizer, "translate English to German: ", 256, 256), flags.rounds)
