"""`hf-calib export` as a function."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_calib.api.predictor import loaded_run
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import NOT_READY, faults_of
from hf_calib.run.export import check_destination, export_run
from hf_calib.run.hub import Uploads
from hf_calib.run.saved import open_run
from hf_calib.run.task import Task


class Export(NamedTuple):
    """`lines` say what was written, the gravest first."""

    path: Path
    lines: list[str]


def export(
    run: str | Path,
    destination: str | Path,
    *,
    repair: str = "auto",
    overwrite: bool = False,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Export:
    """Write weights that hold the run's repair, with its promises and a card. The arguments are the command's flags.

    Example:
        hf_calib.export("runs/tickets", "models/tickets")
    """
    results, request, folder = open_run(run), Request(repair), Path(destination)
    check_destination(folder, results.path, overwrite)
    task, saved, results = loaded_run(results, request, device, dtype)
    uploads, repository = Uploads(), None
    if push_to_hub:
        repository = uploads.create_repository(hub_model_id or folder.absolute().name, None, hub_private_repo)
    exported, analysis, _ = export_run(task, saved, results, folder, repository)

    now, promise = exported.calibration, exported.calibration.abstention
    lines = [_outcome(folder, results.calibration, now), *_figures(analysis), *task.remarks(saved, now), *now.notes]
    if analysis is not None and (faults := _faults(task, analysis)):
        lines.insert(0, " ".join([f"{NOT_READY}.", *faults]))
    if promise is not None and promise.threshold is None:
        lines.insert(
            0, f"No error of {promise.max_error:g} can be promised, so this export accepts nothing. {promise.remedy()}"
        )
    elif promise is not None:
        lines.append(f"Accept an answer at a {promise.on} of {promise.threshold:.6g} or more.")
    if repository is not None:
        lines.append(f"Pushed to {uploads.push_run(repository, folder, 'Calibrated weights').repo_url}")
    return Export(folder, lines)


def _faults(task: Task, analysis: Analysis) -> list[str]:
    """But for a promise that could not be made, which gets a line of its own."""
    if analysis.abstention is not None and analysis.abstention.promise.threshold is None:
        analysis = replace(analysis, abstention=None)
    return faults_of(analysis, task.learning(analysis))


def _outcome(destination: Path, before: Calibration, now: Calibration) -> str:
    if before.repair is None and before.temperature is None:
        return f"Wrote {destination}. The run was never calibrated, so these weights hold no repair."
    if not now.folded and now.remaining_repair != Repair():
        return (
            f"Wrote {destination}. No weights can hold a repair of whole answers' likelihoods, so they are unchanged. "
            f"Its calibration.json has {now.remaining_repair}, which predict applies."
        )
    if now.repair == Repair() != before.remaining_repair:
        return f"Wrote {destination}. No repair that weights can hold did better than none, so they are as trained."
    if now.repair == Repair() and before.remaining_repair == Repair():
        return f"Wrote {destination}. No repair did better than none, so the weights are as they were trained."
    return f"Wrote {destination}. Its weights hold {now.repair}, as checked by loading them with stock Transformers."


def _figures(analysis: Analysis | None) -> list[str]:
    if analysis is None:
        return ["The card has no figures, since no predictions of these weights are at hand."]
    shipped = analysis.repaired.metrics
    error = shipped["ece_positive" if analysis.predictions.is_grouped and "ece_positive" in shipped else "ece"]
    return [f"On the {analysis.results.split} data it has an ECE of {error.value:.3f}.", *analysis.predictions.notes]
