"""`hf-calib report` and `hf-calib compare`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_calib.data.prediction_files import read_predictions, run_file
from hf_calib.errors import InputError, StorageError
from hf_calib.metrics import comparison
from hf_calib.metrics.thresholds import ThresholdRule
from hf_calib.reporting import tables
from hf_calib.reporting.analysis import analyse
from hf_calib.reporting.findings import findings, verdicts

_MOST_BINS = 1000


def training_history(folder: Path) -> list[dict[str, Any]]:
    state = folder / "trainer_state.json"
    return json.loads(state.read_bytes())["log_history"] if state.is_file() else []


def _stored_threshold(folder: Path) -> float | None:
    record = folder / "calibration.json"
    return json.loads(record.read_bytes()).get("threshold") if record.is_file() else None


def report(flags: Namespace) -> None:
    _check_flags(flags)
    rule = ThresholdRule(flags.min_recall, flags.min_precision, flags.costs and tuple(flags.costs))
    if flags.threshold is not None and (rule != ThresholdRule() or not 0 <= flags.threshold <= 1):
        raise InputError("--threshold must lie in [0, 1], and cannot go with a rule for choosing one.")
    path, validation = flags.predictions, flags.validation
    if validation is None and run_file(path, "test"):
        validation = run_file(path, "validation")
    elif validation is not None and validation.is_dir():
        validation = validation / "validation_predictions.parquet"
    own_choice = flags.threshold is None and rule == ThresholdRule() and not (flags.validation or flags.positive_label)
    analysis = analyse(
        read_predictions(path, flags.positive_label),
        validation and read_predictions(validation, flags.positive_label),
        rule=None if rule == ThresholdRule() else rule,
        threshold=_stored_threshold(path) if own_choice else flags.threshold,
        desmooth=flags.desmooth,
        num_bins=flags.bins,
        seed=flags.seed,
    )
    if flags.html:
        from hf_calib.reporting.page import report_page

        write_page(flags.html, report_page(f"Calibration of {path.absolute().name}", analysis, training_history(path)))
    if flags.json:
        print(json.dumps(analysis.as_json(), indent=2, allow_nan=False))
        return
    shown = [tables.metrics_table(analysis)]
    if analysis.sweep is not None:
        shown.append(tables.sweep_table(analysis))
    if 0 < len(analysis.per_class) <= tables.MOST_CLASSES_IN_MATRIX:
        shown += [tables.confusion_table(analysis), tables.class_table(analysis)]
    print("\n\n".join([tables.bullets(findings(analysis)), *map(tables.text_table, shown)]))


def compare(flags: Namespace) -> None:
    _check_flags(flags)
    sides = {"A": read_predictions(flags.a, flags.positive_label), "B": read_predictions(flags.b, flags.positive_label)}
    found = comparison.compare(sides["A"], sides["B"], flags.bins, flags.seed)
    if flags.html:
        from hf_calib.reporting.page import comparison_page

        title = f"A: {flags.a.absolute().name}, against B: {flags.b.absolute().name}"
        write_page(flags.html, comparison_page(title, found, sides, flags.bins))
    if flags.json:
        print(json.dumps(asdict(found), indent=2, allow_nan=False))
    else:
        print(
            f"A: {flags.a}\nB: "
            f"{flags.b}\n\n{tables.text_table(tables.comparison_table(found))}\n\n{tables.bullets(verdicts(found))}"
        )


def _check_flags(flags: Namespace) -> None:
    if not 1 <= flags.bins <= _MOST_BINS or flags.seed < 0:
        raise InputError(f"--bins must lie between 1 and {_MOST_BINS}, and --seed must not be negative.")
    if flags.html and flags.html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html names the page to write, so {flags.html} should end in .html.")


def write_page(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise StorageError(f"Could not write {path}: {error.strerror}. Choose another place.") from None
