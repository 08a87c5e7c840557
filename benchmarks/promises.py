"""The README's commands on 1,000 support tickets of ten classes, and on all of banking77.

python benchmarks/promises.py DATA [--models NAME ...] [--sets 0 1 2] [--all]
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from hf_calib.cli import main as hf_calib

MODELS = ("distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2")


def command(words: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        hf_calib(words.split())


def ten_classes(data: Path, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    train, test = (pd.read_csv(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    counts = train.category.value_counts()
    names = np.random.default_rng(seed).choice(sorted(counts[counts >= 100].index), 10, replace=False)
    return train[train.category.isin(names)].sample(1000, random_state=seed), test[test.category.isin(names)]


def trial(model: str, train: pd.DataFrame, test: pd.DataFrame) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train.to_csv("train.csv", index=False)
        test.to_csv("test.csv", index=False)
        command(
            f"classify-text --model_name_or_path {model} --train_file train.csv --test_file test.csv --output_dir run"
        )
        command("report run --max_error 0.05")
        command("export run model")
        command("predict model test.csv --output routed.csv")
        rows, figures = pd.read_csv("routed.csv"), json.loads(Path("run/all_results.json").read_text())
        with contextlib.redirect_stdout(open("report.json", "w")) as file, file:
            hf_calib(["report", "routed.csv", "--json"])
        report = json.loads(Path("report.json").read_text())
    right = rows.prediction == rows.category
    cells = [
        f"{right.mean():.3f}",
        f"{figures['test_baseline_accuracy']:.3f}",
        f"{rows.accepted.mean():.3f}",
        f"{1 - right[rows.accepted].mean():.3f}",
        f"{report['metrics']['ece']['value']:.3f} ({report['ece_of_a_perfect_model']:.3f})",
        "frozen" if figures.get("kept_frozen_backbone") else "fine-tuned",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sets", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--all", action="store_true", help="also all 77 classes")
    flags = parser.parse_args()
    print("| model | classes | accuracy | TF-IDF | accepted | their error | ECE (noise) | kept |")
    for model in flags.models:
        for seed in flags.sets:
            print(f"| {model} | set {seed} | {trial(model, *ten_classes(flags.data, seed))} |", flush=True)
        if flags.all:
            splits = (pd.read_csv(flags.data / "banking77" / f"{split}.csv") for split in ("train", "test"))
            print(f"| {model} | all | {trial(model, *splits)} |", flush=True)


if __name__ == "__main__":
    main()
