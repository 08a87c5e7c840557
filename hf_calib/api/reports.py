"""A report, for a notebook or a program."""

import copy
import html
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_calib.api.arrays import labelled_predictions
from hf_calib.calibration.request import ThresholdRequest
from hf_calib.io.atomic import write_text
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.outputs import check_page
from hf_calib.io.prediction_files import is_outputs, read_predictions, read_predictions_or_outputs, run_file
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting import plots, tables
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import answers_figure
from hf_calib.reporting.results import PREFIXES, Results
from hf_calib.run.analysis import analyse
from hf_calib.run.fitting import fit
from hf_calib.run.out_of_scope import out_of_scope_scorer
from hf_calib.run.report import report_page, report_text, status_of
from hf_calib.run.task import ANSWERS, Task
from hf_calib.tasks import task_of_results


class Report:
    """Get one from `report`. In a notebook it draws itself, and `print` gives the terminal's text.

    Attributes:
        metrics: Each measure's `value`, and the `low` and `high` end of its 95% interval.
        status: "Ready", "Ready with limits" or "Not ready".

    Example:
        print(hf_calib.report(probs, labels).metrics["ece"]["value"])
    """

    def __init__(self, task: Task, analysis: Analysis, title: str) -> None:
        self._task, self._analysis, self._title = task, analysis, title
        self.metrics: dict[str, dict[str, float | None]] = analysis.as_json()["metrics"]
        self.status = status_of(task, analysis).question

    def as_json(self) -> dict[str, Any]:
        """What `hf-calib report --json` prints."""
        return self._analysis.as_json()

    def figure(self) -> Any:
        """The reliability diagram of the answers, as a Matplotlib figure."""
        analysis = self._analysis
        if analysis.predictions.is_grouped and ANSWERS in analysis.judged:
            return answers_figure(analysis.judged[ANSWERS], self._task.noun)
        versions = {title: each.reliability for title, each in tables.versions(analysis).items()}
        return plots.reliability_figure(versions, analysis.raw.measures.judges_positives)

    @cached_property
    def _page(self) -> str:
        return report_page(self._title, self._task, self._analysis)

    def save(self, path: str | Path) -> None:
        """As a page that needs nothing else. It replaces no file but an earlier such page."""
        check_page(Path(path), [self._analysis.results.path] if self._analysis.results.record else [])
        write_text(Path(path), self._page)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles stay out of the notebook."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self._page)}" style="{style}"></iframe>'

    def __str__(self) -> str:
        return report_text(self._task, self._analysis)

    __repr__ = __str__


def report(
    run_or_probs: Any = None,
    labels: Any = None,
    *,
    logits: Any = None,
    classes: Any = None,
    validation: Any = None,
    **request: Any,
) -> Report:
    """Of a run's folder or a file of predictions; or of probabilities, or `logits=`, with labels. It stores nothing.

    Args:
        classes: The names of the columns.
        validation: Other rows to fit a repair and any promise on: a file, or a pair of such outputs and their labels.
        request: The command's flags for what is fitted, such as `repair`, `max_error` or `coverage`.

    Example:
        hf_calib.report("runs/tickets").save("tickets.html")
    """
    if isinstance(run_or_probs, str | Path):
        path, form = Path(run_or_probs), PredictionFormat()
        results, title = (
            results_of(path, read_predictions(path, form), form, validation and Path(validation), None),
            path.absolute().name,
        )
    else:
        test, classes = labelled_predictions(run_or_probs, logits, labels, classes)
        results, title = Results(Path("predictions"), predictions={"test": test}), "these predictions"
        if validation is not None:
            outputs = (validation[0], None) if logits is None else (None, validation[0])
            results = results.with_validation(labelled_predictions(outputs[0], outputs[1], validation[1], classes)[0])
    task, asked = task_of_results(results), ThresholdRequest(**request)
    task.check(asked, results.shown)
    results = replace(
        results, calibration=fit(task, results, asked, out_of_scope=out_of_scope_scorer(task, results, asked))
    )
    return Report(task, analyse(task, results), f"Calibration of {title}")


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
        return results.with_validation(
            (read_predictions_or_outputs if is_outputs(test) else read_predictions)(
                validation, _with_labels(form, labels)
            )
        )
    return results.with_validation(None) if form.positive_label else results


def _with_labels(form: PredictionFormat, labels: str | None) -> PredictionFormat:
    other = copy.copy(form)
    other.labels = labels
    return other
