"""A report, for a notebook or a program."""

import copy
import html
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from hf_calib.calibration.request import ThresholdRequest
from hf_calib.calibration.results import PREFIXES, Results
from hf_calib.io.arrays import column_names, in_column_order, labelled_predictions
from hf_calib.io.atomic import write_text
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.prediction_files import (
    is_judged_texts,
    read_predictions,
    read_predictions_or_texts,
    run_file,
)
from hf_calib.io.writing import check_page
from hf_calib.metrics.answers import ANSWERS
from hf_calib.reporting import plots, tables
from hf_calib.reporting.answers import answers_figure
from hf_calib.reporting.report import Reporter
from hf_calib.runs.fitting import fit
from hf_calib.runs.run import Run, reporter_of
from hf_calib.tasks.registry import task_of_results
from hf_calib.types import Json


class Report:
    """Get one from `report`. In a notebook it draws itself, and `print` gives the terminal's text.

    Attributes:
        metrics: Each measure's `value`, and the `low` and `high` end of its 95% interval.
        status: "Ready", "Ready with limits" or "Not ready".

    Example:
        print(hf_calib.report(probs, labels).metrics["ece"]["value"])
    """

    def __init__(self, reporter: Reporter, title: str) -> None:
        self._reporter, self._analysis, self._title = reporter, reporter.analysis, title
        self.metrics: dict[str, dict[str, float | None]] = reporter.as_json()["metrics"]
        self.status = reporter.status().question

    def as_json(self) -> Json:
        """What `hf-calib report --json` prints."""
        return self._reporter.as_json()

    def figure(self) -> Any:
        """The reliability diagram of the answers, as a Matplotlib figure."""
        analysis = self._analysis
        if analysis.predictions.is_grouped and ANSWERS in analysis.judged:
            return answers_figure(analysis.judged[ANSWERS], analysis.outputs.noun)
        versions = {title: each.reliability for title, each in tables.versions(analysis).items()}
        return plots.reliability_figure(versions, analysis.raw.measures.judges_positives)

    @cached_property
    def _page(self) -> str:
        return self._reporter.page(self._title)

    def save(self, path: str | Path) -> None:
        """As a page that needs nothing else. It replaces no file but an earlier such page."""
        check_page(Path(path), [self._analysis.results.path] if self._analysis.results.record else [])
        write_text(Path(path), self._page)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles stay out of the notebook."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self._page)}" style="{style}"></iframe>'

    def __str__(self) -> str:
        return self._reporter.brief()

    __repr__ = __str__


def report(
    run_or_probs: Any = None,
    labels: ArrayLike | None = None,
    *,
    logits: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    validation: Any = None,
    **request: Any,
) -> Report:
    """Of a run's folder or a file of predictions; or of probabilities, or `logits=`, with labels. It stores nothing.

    Args:
        classes: The names of the columns.
        validation: Other rows to fit a repair and any promise on: a file, or a pair of such outputs and their labels.
        request: The command's flags for what is fitted and how a file is read, such as `max_error` or `label_column`.

    Example:
        hf_calib.report("runs/tickets").save("tickets.html")
    """
    of_the_file = {each.name: request.pop(each.name) for each in fields(PredictionFormat) if each.name in request}
    asked = ThresholdRequest(**request)
    if isinstance(run_or_probs, str | Path):
        path, form = Path(run_or_probs), PredictionFormat(**of_the_file)
        form.verdict_column, form.labels = asked.correct_column, None if labels is None else str(labels)
        results = read_results(path, form, validation and Path(validation), allows_texts=True)
        title = path.absolute().name
    else:
        test, classes = labelled_predictions(run_or_probs, logits, labels, classes)
        results, title = Results(Path("predictions"), predictions={"test": test}), "these predictions"
        if validation is not None:
            own = in_column_order(validation[0], column_names(run_or_probs if logits is None else logits))
            outputs = (own, None) if logits is None else (None, own)
            results = results.with_validation(labelled_predictions(outputs[0], outputs[1], validation[1], classes)[0])
    task = task_of_results(results)
    task.outputs(results.shown).check_fit(asked)
    results = replace(results, calibration=fit(task, results, asked))
    return Report(reporter_of(task, results), f"Calibration of {title}")


def read_results(
    path: Path,
    form: PredictionFormat,
    validation: Path | None = None,
    validation_labels: str | None = None,
    allows_texts: bool = False,
) -> Results:
    """Of a finished run or a file of predictions. `validation` takes the place of a run's own.

    Args:
        allows_texts: The file may be a table of another system's texts.
    """
    read = read_predictions_or_texts if allows_texts else read_predictions
    if path.is_dir():
        with (run := Run(path)).unchanged():
            run.refuse_unfinished()
            own = "test" if run_file(path, "test") else "validation"
            results = Results.load(path, form, [split for split in PREFIXES if split != own])
            results = replace(results, predictions={**results.predictions, own: read(path, form)})
    else:
        results = Results(path, predictions={"test": read(path, form)})
    if validation is None:
        return results.with_validation(None) if form.positive_label else results
    if validation.is_dir():
        validation = validation / "validation_predictions.parquet"
    read = read_predictions_or_texts if is_judged_texts(results.shown) else read_predictions
    return results.with_validation(read(validation, _with_labels(form, validation_labels)))


def _with_labels(form: PredictionFormat, labels: str | None) -> PredictionFormat:
    other = copy.copy(form)
    other.labels = labels
    return other
