"""The repair that `auto` chooses, beside probmetrics' default, by the NLL on all other rows of each file.

pip install probmetrics
python benchmarks/repairs.py DATA/logits [--splits 5]
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from probmetrics.calibrators import get_calibrator

from hf_calib import Calibrator
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.tables import text_table

SIZES = (100, 300, 1000)


def populations(folder: Path) -> dict[str, Predictions]:
    """The files that have every class's probability."""
    clinc = np.load(folder / "clinc150_minilm.npz")
    files = {path.stem: read_predictions(path) for path in sorted(folder.glob("*.npz")) if "clinc" not in path.name}
    return files | {"clinc150_minilm": Predictions.from_logits(clinc["test"].astype(float), clinc["test_labels"])}


def losses(population: Predictions, rows: int, seed: int) -> list[float]:
    order = np.random.default_rng(seed).permutation(len(population.labels))
    validation, test = (population.select(np.sort(part)) for part in (order[:rows], order[rows:]))
    ours = (
        Calibrator().fit(logits=validation.log_probs(), labels=validation.labels).predict_proba(logits=test.log_probs())
    )
    theirs = get_calibrator("logistic").fit(validation.probs, validation.labels).predict_proba(test.probs)
    return [Predictions.from_probs(probs, test.labels).nll.mean() for probs in (ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    means = {
        name: [np.mean([losses(population, rows, seed) for seed in range(flags.splits)], 0) for rows in SIZES]
        for name, population in populations(flags.folder).items()
    }
    means["mean"] = list(np.mean(list(means.values()), 0))
    rows = [[name, *(f"{ours:.3f} / {theirs:.3f}" for ours, theirs in pairs)] for name, pairs in means.items()]
    print(text_table([["ours / probmetrics", *(f"{size:,} rows" for size in SIZES)], *rows]))


if __name__ == "__main__":
    main()
