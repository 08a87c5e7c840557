"""The README's commands on 1,000 support tickets of ten classes, and on all of banking77.

python benchmarks/promises.py DATA [--models NAME ...] [--sets 0 1 2] [--all] [--drift]
"""

import argparse
import contextlib
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from hf_calib import load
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


def drift_trial(data: Path, model: str, seed: int, files: int = 1000) -> str:
    """A model of 12 intents meets files of 500 rows: unchanged, and with 30% from five other intents."""
    rows = pd.concat(pd.read_csv(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    generator = np.random.default_rng(seed)
    names = generator.permutation(sorted(rows.category.unique()))
    known = rows[rows.category.isin(names[:12])].sample(frac=1, random_state=seed)
    new = pd.concat([known[1000:], rows[rows.category.isin(names[12:])].groupby("category").tail(40)])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        known[:1000].to_csv("train.csv", index=False)
        command(f"classify-text --model_name_or_path {model} --train_file train.csv --max_error 0.05 --output_dir run")
        predictor = load("run")
    # The model reads each row once. `check` then takes these very steps on a file's rows.
    answering = predictor.answering(predictor.task.open_inputs(new.text))
    list(answering.decided(withholds_on_drift=False))
    observations, alarms = answering.observations, np.zeros(2)
    for _ in range(files):
        usual = generator.choice(len(known) - 1000, 500, replace=False)
        others = np.flatnonzero(new.category.isin(generator.choice(names[12:], 5, replace=False)))
        for kind, file in enumerate((usual, [*usual[:350], *generator.choice(others, 150, replace=False)])):
            answering.observations = [observations[row] for row in file]
            alarms[kind] += bool(answering.drift())
    return " | ".join(f"{count / files:.1%}" for count in alarms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sets", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--all", action="store_true", help="also all 77 classes")
    parser.add_argument("--drift", action="store_true", help="in place of that, how often check notices new intents")
    flags = parser.parse_args()
    if flags.drift:
        print("| model | classes | false alarms | noticed |")
        for model, seed in product(flags.models, flags.sets):
            print(f"| {model} | set {seed} | {drift_trial(flags.data, model, seed)} |", flush=True)
        return
    print("| model | classes | accuracy | TF-IDF | accepted | their error | ECE (noise) | kept |")
    for model in flags.models:
        for seed in flags.sets:
            print(f"| {model} | set {seed} | {trial(model, *ten_classes(flags.data, seed))} |", flush=True)
        if flags.all:
            splits = (pd.read_csv(flags.data / "banking77" / f"{split}.csv") for split in ("train", "test"))
            print(f"| {model} | all | {trial(model, *splits)} |", flush=True)


if __name__ == "__main__":
    main()
