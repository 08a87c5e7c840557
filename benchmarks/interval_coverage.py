"""How often the 95% intervals hold the truth, on simulated classifiers.

    python benchmarks/interval_coverage.py [--trials 400]

The truth comes from two million rows, with their true probabilities in place of labels where possible.
"""

import argparse

import numpy as np
from scipy.special import softmax

from hf_calib.metrics.calibration import NUM_BINS, equal_mass_bins, equal_width_bins
from hf_calib.metrics.comparison import difference
from hf_calib.metrics.decisions import ranking_estimates
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.measures import bootstrap_for, top_label_bins
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.tables import text_table
from hf_calib.tasks.registry import task_of_predictions


def draw(generator: np.random.Generator, rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Calibrated logits, and labels drawn from them."""
    logits = 2 * generator.standard_normal((rows, classes))
    return logits, (logits + generator.gumbel(size=logits.shape)).argmax(1)


def truths(classes: int, temperature: float, rows: int) -> dict[str, float]:
    logits, labels = draw(np.random.default_rng(1 << 30), rows, classes)
    true, said = softmax(logits, axis=1), softmax(temperature * logits, axis=1)

    def gaps(confidence: np.ndarray, accuracy: np.ndarray, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(bins)
        return counts[counts > 0] / rows, np.abs(np.bincount(bins, confidence - accuracy))[counts > 0] / counts[
            counts > 0
        ]

    top = said.max(1), true.max(1)
    by_width, by_mass = gaps(*top, equal_width_bins(top[0], NUM_BINS)), gaps(*top, equal_mass_bins(top[0], NUM_BINS))
    by_class = [np.dot(*gaps(p, q, equal_width_bins(p, NUM_BINS))) for p, q in zip(said.T, true.T, strict=True)]
    found = {
        "accuracy": top[1].mean(),
        "nll": -(true * np.log(said)).sum(1).mean(),
        "brier": (np.square(said) - 2 * said * true).sum(1).mean() + 1,
        "overconfidence": (top[0] - top[1]).mean(),
        "ece": np.dot(*by_width),
        "ece_equal_mass": np.dot(*by_mass),
        "ece_classwise": np.mean(by_class),
        "mce": by_width[1].max(),
        "debiased_rms_error": np.sqrt(by_mass[0] @ by_mass[1] ** 2),
    }
    if classes == 2:
        said_yes = said[:, 1] >= 0.5
        found["f1"] = 2 * true[said_yes, 1].sum() / (said_yes.sum() + true[:, 1].sum())
        found |= {
            name: each.value
            for name, each in ranking_estimates(Bootstrap(np.arange(rows)), said[:, 1], labels == 1).items()
        }
    return found | {"ece, less a calibrated model's": found["ece"]}


def coverage(rows: int, classes: int, temperature: float, trials: int, truth_rows: int = 200_000) -> dict[str, float]:
    """The model's logits are the true ones times `temperature`: at 1 it is calibrated, and above 1 overconfident."""
    truth = truths(classes, temperature, truth_rows)
    held = dict.fromkeys(truth, 0)
    for seed in range(trials):
        logits, labels = draw(np.random.default_rng(seed), rows, classes)
        found = Predictions.from_logits(temperature * logits, labels)
        bootstrap = bootstrap_for(found, seed)
        figures = task_of_predictions(found).outputs(found).measures(found, bootstrap).compute()
        calibrated = top_label_bins(Predictions.from_logits(logits, labels), bootstrap).ece()
        figures["ece, less a calibrated model's"] = difference(figures["ece"], calibrated, -1)
        for name, value in truth.items():
            held[name] += figures[name].low - 1e-12 <= value <= figures[name].high + 1e-12
    return {name: count / trials for name, count in held.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    cases = [(200, 2, 1.0), (200, 2, 2.0), (1000, 5, 1.0), (1000, 5, 1.15), (1000, 5, 2.0)]
    results = [coverage(*case, parser.parse_args().trials, 2_000_000) for case in cases]
    header = ["rows, classes, temperature", *("{:,}, {}, {:g}".format(*case) for case in cases)]
    print(
        text_table(
            [
                header,
                *([name, *(f"{each[name]:.1%}" if name in each else "" for each in results)] for name in results[0]),
            ]
        )
    )
