"""`hf-calib compare`."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_calib.api.reports import results_of
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request
from hf_calib.cli import gates
from hf_calib.cli.predictions import check_measuring_flags
from hf_calib.cli.printing import show
from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.prediction_files import read_predictions
from hf_calib.metrics import comparison
from hf_calib.metrics.comparison import Comparison
from hf_calib.metrics.measures import Measures, bootstrap_for
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.table import METRICS, better
from hf_calib.reporting import tables
from hf_calib.reporting.findings import verdicts
from hf_calib.reporting.page import comparison_page
from hf_calib.reporting.results import Results
from hf_calib.run.fitting import fit
from hf_calib.run.task import Task
from hf_calib.run.views import repaired
from hf_calib.tasks import task_of_results


def compare(flags: Namespace) -> None:
    check_measuring_flags(flags, flags.a, flags.b, *(flags.validation or ()))
    gated = _gated_metrics(flags.fail_if_worse)
    sides = zip((flags.a, flags.b), flags.validation or (None, None), strict=True)
    (task, a), (other_task, b) = (_side(path, validation, flags) for path, validation in sides)
    comparison.check_same_examples(a.shown, b.shown.in_class_order(a.shown.classes))
    measures = {"A": _measures(task, a, a.shown, flags), "B": _measures(other_task, b, a.shown, flags)}
    result = comparison.compare(measures["A"], measures["B"], also=[*task.compared_metrics, *gated])
    result.notes.extend(_notes({"A": a, "B": b}, flags, measures["A"].judges_positives))
    checked = [_gate(result, name) for name in gated]
    if flags.html:
        title = f"A: {flags.a.absolute().name}, against B: {flags.b.absolute().name}"
        write_text(flags.html, comparison_page(title, result, measures, verdicts(result)))
    if flags.json:
        show(json.dumps(asdict(result) | ({"gates": checked} if checked else {}), indent=2, allow_nan=False))
    else:
        table = tables.text_table(tables.comparison_table(result))
        show(f"A: {flags.a}\nB: {flags.b}\n\n{table}\n\n{tables.bullets(verdicts(result))}")
    gates.close(checked)


def _gated_metrics(asked: list[str]) -> list[str]:
    # The largest gap and the debiased error have no paired draws, so a gate on them could never fail.
    known = [name for name in METRICS if better(name) and name not in ("loss", "mce", "debiased_rms_error")]
    if unknown := [name for name in asked if name.casefold() not in known]:
        raise InputError(f"--fail_if_worse {unknown[0]}: choose from {', '.join(known)}.")
    return [name.casefold() for name in asked]


def _side(path: Path, validation: Path | None, flags: Namespace) -> tuple[Task, Results]:
    """With the calibration that it is compared under."""
    form = PredictionFormat.from_flags(flags)
    Record.find(path)  # A run from a newer release is refused whole.
    results = results_of(path, read_predictions(path, form), form, validation, flags.validation_labels)
    task = task_of_results(results)
    if not (flags.repaired or validation):
        return task, replace(results, calibration=Calibration())
    if results.record is None and "validation" not in results.predictions:
        raise InputError(f"{path} has no repair of its own. Give both sides' validation predictions: --validation A B.")
    return task, replace(results, calibration=fit(task, results, Request()))


def _measures(task: Task, side: Results, first: Predictions, flags: Namespace) -> Measures:
    """In the first side's order of classes, and under the same draws."""
    own, decided = side.shown, task.decide(side.shown, side.calibration)
    shipped = repaired(own, side.calibration)
    shipped = replace(shipped, sentences=own.sentences).in_class_order(first.classes)
    if decided is not None and shipped.classes != own.classes:
        decided = np.array([shipped.classes.index(name) for name in own.classes])[decided]
    return task.measures(shipped)(shipped, bootstrap_for(shipped, flags.seed), flags.bins, decided)


def _notes(sides: dict[str, Results], flags: Namespace, judges_positives: bool) -> list[str]:
    notes = [f"{name}: {note}" for name, side in sides.items() for note in side.shown.notes]
    if flags.repaired or flags.validation:
        for name, calibration in ((name, side.calibration) for name, side in sides.items()):
            at = (
                ""
                if calibration.threshold is None
                else f", and decides at its threshold of {calibration.threshold:.4g}"
            )
            notes.append(f"{name} is shown with {calibration.repair or calibration.remaining_repair}{at}.")
    elif judges_positives:
        notes.append(
            "Both sides decide at a probability of 0.5. For each one's own threshold and repair, add --repaired."
        )
    return notes


def _gate(result: Comparison, name: str) -> dict[str, Any]:
    if name not in result.metrics or result.metrics[name].low is None:
        raise InputError(
            f"--fail_if_worse {name}: these predictions do not have it. Choose from {', '.join(result.metrics)}."
        )
    rule = f"B is not clearly worse than A in {name}, by A minus B"
    return {"rule": rule, "value": result.metrics[name].difference, "passed": result.metrics[name].verdict != "A"}
