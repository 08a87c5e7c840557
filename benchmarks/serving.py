"""What `p_correct` and the checks cost, beside stock Transformers.

    python benchmarks/serving.py CLASSIFIER_EXPORT TEXTS_CSV ENGLISH_LINES [--rounds 7]

The export needs a promise, and the table a column `text`.
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import pandas as pd
from measuring import hardware, median_seconds
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

import hf_calib
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.modeling.scored_generation import generate_scored

TRANSLATOR = "google-t5/t5-small"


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
    parser.add_argument("lines", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print(hardware())
    classifying(flags.export, pd.read_csv(flags.texts).text.tolist()[:200], flags.rounds)
    for beams in (1, 4):
        generating(flags.lines.read_text("utf-8").splitlines()[:16], beams, flags.rounds)


if __name__ == "__main__":
    main()
