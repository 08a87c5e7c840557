"""The predictions that `report` and `compare` work from: a run's, or those of bare files."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from hf_calib.errors import InputError
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.outputs import check_page
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.results import PREFIXES, Results

_MOST_BINS = 1000


def check_measuring_flags(flags: Namespace, *inputs: Path | None) -> None:
    if not 1 <= flags.bins <= _MOST_BINS or flags.seed < 0:
        raise InputError(f"--bins must lie between 1 and {_MOST_BINS}, and --seed must not be negative.")
    check_page(flags.html, inputs)


def results_of(
    path: Path, test: Predictions, form: PredictionFormat, validation: Path | None, labels: str | None
) -> Results:
    """`test` is what was read from `path`. `validation`, with its `labels`, takes the place of a run's own."""
    results = Results(path, predictions={"test": test})
    if path.is_dir():
        own = "test" if run_file(path, "test") else "validation"
        results = Results.load(path, form, [split for split in PREFIXES if split != own])
        results = replace(results, predictions={**results.predictions, own: test})
    if validation is not None:
        validation = validation / "validation_predictions.parquet" if validation.is_dir() else validation
        return results.with_validation(read_predictions(validation, replace(form, labels=labels)))
    return results.with_validation(None) if form.positive_label else results
