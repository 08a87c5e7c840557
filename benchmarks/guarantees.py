"""How often each guarantee holds, over random splits of real predictions.

    python benchmarks/guarantees.py DATA_DIR/logits [--splits 1000]

Each split draws its validation rows, with replacement, from the whole file. The file is then exactly the population
that they came from, so a promise can be checked without noise. A repair is fitted on half of the drawn rows, and the
guarantees are set on the other half, as `report --validation` does it.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.calibration.repairs.top_label import TopLabel
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import Sweep, ThresholdRule
from hf_calib.errors import InputError
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.tables import text_table
from hf_calib.run import fitting

VALIDATION_ROWS, MAX_ERROR, COVERAGE, LEAST = 2000, 0.05, 0.95, 0.9


def one_split(population: Predictions, generator: np.random.Generator) -> dict[str, float]:
    drawn = population.select(generator.integers(len(population.labels), size=VALIDATION_ROWS))
    for_repair, reserved = map(drawn.select, fitting.halves(VALIDATION_ROWS))
    calibration = Calibration(repair=(TopLabel if population.probs is None else Temperature).fit(for_repair))
    repaired, outcomes = fitting.repaired(population, calibration), {}
    abstention = fitting.with_guarantees(calibration, Request(max_error=MAX_ERROR), reserved).abstention
    assert abstention is not None
    accepted = abstention.accepts(repaired.confidence)
    outcomes["a threshold is found"] = accepted.any()
    outcomes[f"error at most {MAX_ERROR}"] = not accepted.any() or (~repaired.correct[accepted]).mean() <= MAX_ERROR
    if population.probs is None or drawn.probs is None or repaired.probs is None:
        return outcomes
    for score, by_class in (("lac", False), ("aps", False), ("raps", False), ("lac", True)):
        request = Request(coverage=COVERAGE, set_score=score, sets_by_class=by_class)
        sets = fitting.with_guarantees(calibration, request, reserved).sets
        assert sets is not None
        covered = sets.members(repaired.probs)[np.arange(len(accepted)), population.labels]
        outcomes[f"mean coverage, {score}" + ", by class: class 3" * by_class] = (
            covered[population.labels == 3].mean() if by_class else covered.mean()
        )
    sweep, is_positive = Sweep(drawn.probs[:, 3], drawn.labels == 3), population.labels == 3
    for name in ("recall", "precision"):
        rule = ThresholdRule(min_recall=LEAST) if name == "recall" else ThresholdRule(min_precision=LEAST - 0.1)
        for kind, asked in (("plain", rule), ("guaranteed", replace(rule, guaranteed_at=0.95))):
            try:
                said = population.probs[:, 3] >= asked.choose(sweep)
                holds = (
                    said[is_positive].mean() >= LEAST if name == "recall" else is_positive[said].mean() >= LEAST - 0.1
                )
            except InputError:
                holds = None
            outcomes[f"{kind} {name} of class 3: holds or is refused"] = holds is None or holds
            if kind == "guaranteed":
                outcomes[f"{kind} {name} of class 3: is refused"] = holds is None
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=1000)
    flags = parser.parse_args()
    for path in sorted([*flags.folder.glob("*.npz"), *flags.folder.glob("*.csv")]):
        population, generator, outcomes = (
            replace(read_predictions(path), columns={}),
            np.random.default_rng(0),
            defaultdict(list),
        )
        for _ in range(flags.splits):
            for name, value in one_split(population, generator).items():
                outcomes[name].append(value)
        print(
            text_table(
                [[path.name, "share"], *([name, f"{np.mean(values):.4f}"] for name, values in outcomes.items())]
            ),
            end="\n\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
