"""`hf-calib export`."""

import shlex
from argparse import Namespace
from pathlib import Path

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.cli.loading import loaded_run
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.tables import bullets
from hf_calib.run.export import check_destination, export_run
from hf_calib.run.hub import Uploads
from hf_calib.run.saved import SavedModel, open_run
from hf_calib.run.task import Task


def export(flags: Namespace) -> None:
    run, request, destination = open_run(flags.run), Request.from_flags(flags), flags.destination
    check_destination(destination, run.path, flags.overwrite)
    task, saved, run = loaded_run(run, request)
    uploads, repository = Uploads(), None
    if flags.push_to_hub:
        name = flags.hub_model_id or destination.absolute().name
        repository = uploads.create_repository(name, None, flags.hub_private_repo)
    exported, analysis = export_run(task, saved, run, destination, repository)

    now = exported.calibration
    lines = [
        _outcome(destination, run.calibration, now),
        *_figures(analysis),
        *_decisions(task, saved, now),
        *now.notes,
    ]
    print(bullets(lines))
    if repository is not None:
        print(f"Pushed to {uploads.push_run(repository, destination, 'Calibrated weights').repo_url}")
    command = f"hf-calib predict {shlex.quote(str(destination))} new.csv --output predictions.csv"
    print(f"\nRun it on new data, here in new.csv:\n  {command}")


def _outcome(destination: Path, before: Calibration, now: Calibration) -> str:
    if before.repair is None and before.temperature is None:
        return f"Wrote {destination}. The run was never calibrated, so these weights hold no repair."
    if not now.folded and now.remaining_repair != Repair():
        return (
            f"Wrote {destination}. No weights can hold a repair of whole choices' likelihoods, so they are unchanged. "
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


def _decisions(task: Task, saved: SavedModel, calibration: Calibration) -> list[str]:
    lines, promise = task.remarks(saved, calibration), calibration.abstention
    if promise is not None and promise.threshold is not None:
        lines.append(f"Accept an answer at a confidence of {promise.threshold:.6g} or more.")
    return lines
