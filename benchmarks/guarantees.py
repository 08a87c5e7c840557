"""How often each promise holds, and how much it accepts, over random draws: of real predictions, and of untidy data.

    python benchmarks/guarantees.py DATA [--draws 1000] [--only PART ...]

Each draw takes its validation rows, with replacement, from a known population, so a promise is checked without noise.
Everything goes through `fit`, as in `hf-calib report`, and with default flags unless a table names a repair.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hf_calib.calibration.drift import Observation, drift_in
from hf_calib.calibration.evidence import TRAINING, Repeats
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics.duplicates import near_duplicates, text_fingerprint
from hf_calib.metrics.predictions import USED, Predictions
from hf_calib.outputs.base import repaired
from hf_calib.reporting.tables import text_table
from hf_calib.runs.fitting import fit
from hf_calib.tasks.task import Task

MAX_ERROR, ROWS = 0.05, 300
PARTS = ("clean", "untidy", "sets", "drift", "duplicates")
Generator = np.random.Generator
# A draw of validation rows; and the population, with each row's weight in what is promised.
Case = tuple[Callable[[Generator], Predictions], Predictions, np.ndarray | None]


def fitted(rows: Predictions, request: Request, foreign: Predictions | None = None) -> Calibration:
    results = Results(Path(), predictions={"validation": rows})
    if foreign is None:
        return fit(Task(), results, request)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "foreign.npz"), logits=foreign.log_probs())
        return fit(Task(), results, replace(request, out_of_scope_file=str(path)))


def outcome_of(case: Case, draws: int, repair: str = "auto") -> list[str]:
    """How often the promise is broken, and the mean share that is accepted."""
    (draw, population, weights), generator, broken, shares = case, np.random.default_rng(0), 0, []
    weights = np.ones(len(population.labels)) if weights is None else weights
    for _ in range(draws):
        rows = draw(generator)
        calibration = fitted(rows, Request(repair, MAX_ERROR, group_column="customer" if rows.columns else None))
        shipped = repaired(population, calibration)
        accepted = weights * calibration.abstention.accepts(shipped.confidence)
        broken += accepted[~shipped.correct].sum() > MAX_ERROR * accepted.sum()
        shares.append(accepted.sum() / weights.sum())
    return [f"{broken / draws:.1%}", f"{np.mean(shares):.2f}"]


def clean(population: Predictions) -> Case:
    return lambda generator: population.select(generator.integers(len(population.labels), size=ROWS)), population, None


def untidy_cases(real: Predictions, tickets: list[str]) -> dict[str, Case]:
    """Each is built so that the naive test would break the promise."""
    count = len(real.labels)
    sure_and_wrong = np.argmax(real.confidence * ~real.correct)
    sure_and_right = np.flatnonzero(real.correct & (real.confidence > 0.99))

    def numbered(generator: Generator, owners: np.ndarray) -> list[str]:
        return [f"{tickets[owner]} [#{generator.integers(10_000, 99_999)}]" for owner in owners]

    def near_copies(generator: Generator) -> Predictions:
        """Tickets that are answered rightly come up to five times, and the others once."""
        numbers = generator.integers(count, size=ROWS)
        owners = np.repeat(np.arange(ROWS), np.where(real.correct[numbers], generator.integers(1, 6, ROWS), 1))
        return replace(real.select(numbers[owners]), texts={"input": numbered(generator, owners)})

    def frequent_input(generator: Generator) -> Predictions:
        is_frequent = generator.random(ROWS) < 0.04
        rows = real.select(np.where(is_frequent, sure_and_wrong, generator.integers(count, size=ROWS)))
        return replace(rows, texts={"input": numbered(generator, np.where(is_frequent, ROWS, np.arange(ROWS)))})

    def trained_on(generator: Generator) -> Predictions:
        """Half of the tickets were trained on, under other numbers, and are known by their fingerprints."""
        numbers = np.append(generator.choice(sure_and_right, ROWS), generator.integers(count, size=ROWS))
        training, texts = numbered(generator, np.arange(ROWS)), numbered(generator, np.arange(2 * ROWS))
        repeats = Repeats.among(*([*map(text_fingerprint, each)] for each in (texts, training)))
        uses = np.where(repeats.is_trained_on, TRAINING, "").tolist()
        return replace(real.select(numbers), texts={"input": texts, USED: uses})

    def large_groups(are_wrong: bool) -> Case:
        """One customer in a hundred has 30 rows, which are all wrong, or all right."""
        pool = np.flatnonzero(real.correct != are_wrong)

        def draw(generator: Generator) -> Predictions:
            is_large = generator.random(ROWS) < 0.01
            owners = np.repeat(np.arange(ROWS), np.where(is_large, 30, 1))
            numbers = np.where(is_large, generator.choice(pool, ROWS), generator.integers(count, size=ROWS))
            return replace(real.select(numbers[owners]), columns={"customer": [*map(str, owners)]})

        return draw, real, 0.99 / count + 0.01 * np.isin(np.arange(count), pool) / len(pool)

    # Two levels of confidence, for either class, right or wrong. Accepting both has an error of 5.2%.
    said, is_low, is_wrong = np.indices((2, 2, 2)).reshape(3, -1)
    ties = Predictions.from_probs(np.abs(1 - said - np.where(is_low, 0.95, 0.99)), said ^ is_wrong)
    chances = np.abs(1 - is_wrong - np.where(is_low, 0.099, 0.005)) / 4

    # The scores say nothing, and 5.1% are wrong. Any threshold breaks the promise, however a fit ranks the rows.
    noise = np.random.default_rng(0).normal(size=(1000, 10))
    logits, labels = np.tile(noise + 8 * np.eye(10)[noise.argmax(1)], (2, 1)), noise.argmax(1)
    flat, flat_chances = (
        Predictions.from_logits(logits, np.append(labels, (labels + 1) % 10)),
        np.repeat([0.949, 0.051], 1000),
    )

    return {
        "tied scores": (lambda generator: ties.select(generator.choice(8, 2000, p=chances)), ties, chances),
        "scores that say nothing": (
            lambda generator: flat.select(generator.choice(2000, 1000, p=flat_chances / 1000)),
            flat,
            flat_chances,
        ),
        "near-duplicates": (near_copies, real, None),
        "one frequent wrong input": (frequent_input, real, 0.96 / count + 0.04 * (np.arange(count) == sure_and_wrong)),
        "rare large groups, wrong": large_groups(True),
        "rare large groups, right": large_groups(False),
        "trained-on rows": (trained_on, real, None),
    }


def sets_of(population: Predictions, score: str, draws: int) -> list[str]:
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(draws):
        calibration = fitted(clean(population)[0](generator), Request("temperature", coverage=0.95, set_score=score))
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
            wrong, cells = np.append(~own.correct[places], np.ones(1000 - len(places), bool)), []
            for each in (plain, wary):
                accepted = each.abstention.accepts(scores)
                is_noticed = bool(drift_in([Observation([score]) for score in scores], each.curve, each.abstention))
                cells += [is_noticed, wrong[accepted].mean() if accepted.any() else 0, accepted.mean()]
            outcomes.setdefault(share, []).append(cells)
    header = ["foreign", "noticed", "error", "accepted", "with examples: noticed", "error", "accepted"]
    return [
        header,
        *([f"{share:.0%}", *(f"{each:.3f}" for each in np.mean(cells, 0))] for share, cells in outcomes.items()),
    ]


def time_to_find_duplicates(captions: list[str], tickets: list[str], count: int) -> list[str]:
    """Each text is half a caption and half a ticket. A third are one text under new numbers."""
    generator = np.random.default_rng(0)
    halves = zip(
        generator.integers(len(captions), size=count), generator.integers(len(tickets), size=count), strict=True
    )
    texts = [" ".join(captions[first].split()[:7] + tickets[second].split()[-7:]) for first, second in halves]
    texts[::3] = [f"{texts[0]} #{number}" for number in range(0, count, 3)]
    start = time.perf_counter()
    firsts = near_duplicates([*map(text_fingerprint, texts)])
    return [f"{count:,}", f"{time.perf_counter() - start:.1f}", f"{len(np.unique(firsts)):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    real = {name: read_predictions(flags.data / "logits" / f"{name}_probs.npz") for name in ("cifar10_vgg", "20news")}
    tickets = pd.read_csv(flags.data / "banking77" / "train.csv").text.sample(frac=1, random_state=0).tolist()

    def show(header: list[str], rows: list[list[str]]) -> None:
        print(text_table([header, *rows]), end="\n\n", flush=True)

    if "clean" in flags.only:
        repairs = [(name, repair) for name in real for repair in ("auto", "temperature", "matrix")]
        rows = [[name, repair, *outcome_of(clean(real[name]), flags.draws, repair)] for name, repair in repairs]
        show(["300 clean rows of", "repair", "broken", "accepted"], rows)
    if "untidy" in flags.only:
        cases = untidy_cases(real["cifar10_vgg"], tickets)
        show(["rows", "broken", "accepted"], [[name, *outcome_of(case, flags.draws)] for name, case in cases.items()])
    if "sets" in flags.only:
        rows = [
            [name, *sets_of(real[name], score, flags.draws // 2)] for name in real for score in ("lac", "aps", "raps")
        ]
        show(["sets at 95%", "score", "coverage", "size"], rows)
    if "drift" in flags.only:
        header, *rows = drift_of(flags.data / "logits" / "clinc150_minilm.npz", flags.draws // 5)
        show(header, rows)
    if "duplicates" in flags.only:
        captions = (flags.data / "multi30k" / "train.en").read_text("utf-8").splitlines()
        rows = [time_to_find_duplicates(captions, tickets, count) for count in (10_000, 100_000, 1_000_000)]
        show(["texts", "seconds", "distinct"], rows)


if __name__ == "__main__":
    main()
