"""What `p_correct` and the checks cost, beside stock Transformers.

    python benchmarks/serving.py CLASSIFIER_EXPORT TEXTS_CSV TRANSLATION_RUN ENGLISH_LINES [--only PART ...]

The export needs a promise, and the table a column `text`.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import hardware, median_seconds
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

import hf_calib
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.modeling.generation import generate_scored

TRANSLATOR = "google-t5/t5-small"
PARTS = ("checks", "throughput", "translating", "scores")


def show(what: str, seconds: dict[str, float]) -> None:
    (first, base), *others = seconds.items()
    print(
        f"{what}: {first} {base:.3f} s;", ", ".join(f"{name} {each / base:.2f}×" for name, each in others), flush=True
    )


def classifying(export: str, texts: list[str], rounds: int) -> None:
    predictor, stock = hf_calib.load(export), pipeline("text-classification", export)
    runs = {
        "pipeline": lambda: [stock(text) for text in texts[:30]],
        "Predictor": lambda: [predictor.predict(text) for text in texts[:30]],
    }
    show("30 rows, one at a time", median_seconds(runs, rounds))
    unchecked = copy.copy(predictor)
    unchecked.calibration, unchecked.saved = replace(predictor.calibration, curve=None), copy.copy(predictor.saved)
    unchecked.saved.record = replace(predictor.saved.record, familiarity=None)
    runs = {"unchecked": lambda: unchecked.predict(texts), "with drift and distance": lambda: predictor.predict(texts)}
    show(f"{len(texts)} rows at once", median_seconds(runs, rounds))


def throughput(export: str, texts: list[str], rounds: int) -> None:
    """Texts of mixed length: one to eight of the table's, joined."""
    counts = np.random.default_rng(0).choice([1, 1, 1, 1, 2, 2, 4, 8], len(texts))
    mixed = [" ".join(texts[row : row + count]) for row, count in enumerate(counts)]
    predictor, stock = hf_calib.load(export), pipeline("text-classification", export)
    runs = {f"pipeline, batches of {size}": partial(stock, mixed, batch_size=size) for size in (1, 4, 16)}
    show(f"{len(mixed)} texts", median_seconds({"Predictor": partial(predictor.predict, mixed), **runs}, rounds, False))


def translating(run: str, lines: list[str], rounds: int) -> None:
    """Transformers has no pipeline for this any more, so the stock way is a loop over `generate`."""
    predictor = hf_calib.load(run)
    model, tokenizer, task = predictor.saved.model, predictor.saved.processor, predictor.task

    def stock(size: int) -> None:
        for start in range(0, len(lines), size):
            texts = [task.prefix + line for line in lines[start : start + size]]
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            tokenizer.batch_decode(model.generate(**batch, num_beams=task.num_beams or 1, max_new_tokens=256))

    runs = {f"generate, batches of {size}": partial(stock, size) for size in (16, 64)}
    seconds = median_seconds({"Predictor": partial(predictor.predict, lines), **runs}, rounds, False)
    show(f"{len(lines)} sentences", seconds)


def generating(lines: list[str], beams: int, rounds: int) -> None:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR), AutoTokenizer.from_pretrained(TRANSLATOR)
    batch = tokenizer([f"translate English to German: {line}" for line in lines], padding=True, return_tensors="pt")
    options, pad = {"num_beams": beams, "max_new_tokens": 64}, tokenizer.pad_token_id
    runs = {
        "generate": lambda: model.generate(**batch, **options),
        "with scores": lambda: generate_scored(model, batch, options, pad, Repair()),
        "under a temperature": lambda: generate_scored(model, batch, options, pad, Temperature(1.2)),
    }
    show(f"{len(lines)} sentences, {beams} beams", median_seconds(runs, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("texts", type=Path)
    parser.add_argument("translator")
    parser.add_argument("lines", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print(hardware())
    texts = pd.read_csv(flags.texts).text.sample(frac=1, random_state=0).tolist()[:256]
    lines = flags.lines.read_text("utf-8").splitlines()
    if "checks" in flags.only:
        classifying(flags.export, texts, flags.rounds)
    if "throughput" in flags.only:
        throughput(flags.export, texts, flags.rounds)
    if "translating" in flags.only:
        translating(flags.translator, lines[:256], flags.rounds)
    for beams in (1, 4) if "scores" in flags.only else ():
        generating(lines[: 16 // beams], beams, flags.rounds)


if __name__ == "__main__":
    main()
