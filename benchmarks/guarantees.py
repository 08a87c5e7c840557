"""How often each promise holds, and how much it accepts, over random draws of real predictions.

    python benchmarks/guarantees.py DATA/logits [--draws 1000] [--auto_draws 200]

Each draw takes its validation rows, with replacement, from the whole file. The file is then exactly the population that
they came from, so a promise can be checked without noise. Everything goes through `fit`, as in `hf-calib report`.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_calib.calibration.drift import Drift
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import repaired
from hf_calib.reporting.tables import text_table
from hf_calib.runs.fitting import fit
from hf_calib.tasks.task import Task

MAX_ERROR, ROWS = 0.05, 300
KINDS = ("independent", "repeated", "grouped")


def fitted(rows: Predictions, request: Request, foreign: Predictions | None = None) -> Calibration:
    results = Results(Path(), predictions={"validation": rows})
    if foreign is None:
        return fit(Task(), results, request)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "foreign.npz"), logits=foreign.log_probs())
        return fit(Task(), results, replace(request, out_of_scope_file=str(path)))


def drawn(population: Predictions, generator: np.random.Generator, kind: str) -> Predictions:
    """Each of 300 rows comes once; or with copies; or as a customer who has rows like it."""
    numbers = generator.integers(len(population.labels), size=ROWS)
    owners = np.arange(ROWS) if kind == "independent" else np.repeat(np.arange(ROWS), generator.integers(1, 6, ROWS))
    rows, names = population.select(numbers[owners]), [*map(str, owners)]
    return replace(rows, texts={"input": names}) if kind == "repeated" else replace(rows, columns={"customer": names})


def errors_of(population: Predictions, repair: str, kind: str, draws: int) -> list[str]:
    generator, broken, shares = np.random.default_rng(0), 0, []
    request = Request(repair, MAX_ERROR, group_column="customer" if kind == "grouped" else None)
    for _ in range(draws):
        calibration = fitted(drawn(population, generator, kind), request)
        shipped = repaired(population, calibration)
        accepted = calibration.abstention.accepts(shipped.confidence)
        broken += accepted.any() and (~shipped.correct[accepted]).mean() > MAX_ERROR
        shares.append(accepted.mean())
    return [repair, kind, f"{draws:,}", f"{broken / draws:.1%}", f"{np.mean(shares):.2f}"]


def sets_of(population: Predictions, score: str, draws: int) -> list[str]:
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(draws):
        calibration = fitted(
            drawn(population, generator, "independent"), Request("temperature", coverage=0.95, set_score=score)
        )
        members = calibration.sets.members(repaired(population, calibration).probs)
        outcomes.append([members[np.arange(len(members)), population.labels].mean(), members.sum(1).mean()])
    return [score, *(f"{value:.3f}" for value in np.mean(outcomes, 0))]


def drift_of(path: Path, draws: int) -> list[list[str]]:
    """A promise from 1,000 rows of CLINC150 meets files of 1,000 rows, of which some belong to no class."""
    arrays, generator, outcomes = np.load(path), np.random.default_rng(0), {}

    def rows_of(name: str) -> Predictions:
        labels = arrays.get(f"{name}_labels", np.zeros(len(arrays[name]), int))
        return Predictions.from_logits(arrays[name].astype(float), labels)

    known, examples, foreign = map(rows_of, ("test", "out_of_scope_validation", "out_of_scope_test"))
    for _ in range(draws):
        validation = known.select(generator.integers(len(known.labels), size=1000))
        plain = fitted(validation, Request("temperature", MAX_ERROR))
        wary = fitted(validation, Request("temperature", MAX_ERROR), examples)
        own, other = repaired(known, plain), repaired(foreign, plain)
        for share in (0, 0.18):
            places = generator.integers(len(own.labels), size=round(1000 * (1 - share)))
            scores = np.append(own.confidence[places], generator.choice(other.confidence, 1000 - len(places)))
            wrong, drift = np.append(~own.correct[places], np.ones(1000 - len(places), bool)), Drift(plain.curve)
            for score in scores:
                drift.add(score)
            is_noticed = bool(drift.findings())
            tightened = drift.tightened(plain.abstention) if is_noticed else plain.abstention.threshold
            cells = [is_noticed]
            for threshold in (plain.abstention.threshold, tightened, wary.abstention.threshold):
                accepted = scores >= (threshold or np.inf)
                cells += [wrong[accepted].mean() if accepted.any() else 0, accepted.mean()]
            outcomes.setdefault(share, []).append(cells)
    header = ["foreign", "noticed", "error", "accepted", "tightened", "accepted", "with examples", "accepted"]
    return [
        header,
        *([f"{share:.0%}", *(f"{each:.3f}" for each in np.mean(cells, 0))] for share, cells in outcomes.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--auto_draws", type=int, default=200)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in ("cifar10_vgg_probs", "20news_probs"):
        population = read_predictions(flags.folder / f"{name}.npz")
        rows = [errors_of(population, "temperature", kind, flags.draws) for kind in KINDS]
        # These can learn a row by heart, which its copies would hide.
        rows += [
            errors_of(population, repair, kind, flags.auto_draws) for repair in ("auto", "matrix") for kind in KINDS
        ]
        print(text_table([[name, "rows", "draws", "broken", "accepted"], *rows]), end="\n\n", flush=True)
        sets = [sets_of(population, score, flags.auto_draws // 2) for score in ("lac", "aps", "raps")]
        print(text_table([["sets at 95%", "coverage", "size"], *sets]), end="\n\n", flush=True)
    print(text_table(drift_of(flags.folder / "clinc150_minilm.npz", flags.auto_draws)))


if __name__ == "__main__":
    main()
