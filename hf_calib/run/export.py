"""Write a folder whose weights are calibrated under stock Transformers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.folder import LIST_NAME, USUAL_NAMES, RunFolder
from hf_calib.metrics.predictions import Predictions
from hf_calib.modeling import folding
from hf_calib.reporting.results import Results
from hf_calib.run.finish import Extras, Finished, finish
from hf_calib.run.fitting import fit, with_earlier_guarantees
from hf_calib.run.saved import SavedModel, load_saved_weights
from hf_calib.run.task import Task

_SAMPLE_ROWS, _SAMPLE_LETTERS = 4, 300


def check_destination(destination: Path, run: Path, may_replace: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if destination.samefile(run):
        raise InputError("DEST is the run itself, whose weights would be lost. Choose a new folder.")
    earlier = Record.find(destination)
    if earlier is None or not earlier.task.get("exported"):
        raise InputError(f"{destination} exists, and is no earlier export. Choose a new or empty folder.")
    if not may_replace:
        raise InputError(
            f"{destination} holds an earlier export. Add --overwrite to replace it, or choose another folder."
        )
    RunFolder(destination).refuse_foreign(name for names in USUAL_NAMES.values() for name in names)


def export_run(
    task: Task, saved: SavedModel, run: Results, destination: Path, repository: str | None = None
) -> Finished:
    """Fold the repair of `run`, check the weights, and finish them in `destination` with their own figures."""
    task = replace(task, desmooth=False) if hasattr(task, "desmooth") else task  # type: ignore[call-arg]
    inputs = _sample_batch(task, saved, run.predictions.get("validation"))
    logits, before = folding.logits_of(saved.model, inputs), run.calibration
    saved.model, repair, calibration = folding.merged(saved.model, inputs), Repair(), before
    if task.can_fold and not before.folded:
        calibration = folding.fold_calibration(saved.model, before, task.repairs_to_fold(before), inputs)
        repair = calibration.repair or Repair()
    exported = _exported_results(task, saved, replace(run, calibration=calibration), before, repair)
    settings = {name: value for name, value in saved.record.task.items() if name != "desmooth"}
    facts = {name: value for name, value in settings.get("card", {}).items() if name not in ("library", "repository")}
    if limits := folding.limits_of_fold(saved.model):
        facts["limits"] = limits
    record = replace(saved.record, prior=None, task=settings | task.settings() | {"exported": True, "card": facts})

    def write_model(staging: Path) -> None:
        for part in filter(None, [saved.model, saved.processing_class]):
            part.save_pretrained(staging)
        _verify(load_saved_weights(staging).to(saved.model.device), inputs, repair.apply_to_tensor(logits), logits)

    with _appearing_whole(destination) as folder:
        extras = Extras((), write_model=write_model, repository=repository)
        return finish(task, replace(exported, path=destination, record=record), extras, folder)


def _exported_results(task: Task, saved: SavedModel, run: Results, before: Calibration, repair: Repair) -> Results:
    """The run's predictions as the new weights would make them, and the decisions set again if those differ."""
    stored = {**Results.load(run.path, splits=["test"]).predictions, **run.predictions}
    views = {split: task.exported(saved, predictions, repair) for split, predictions in stored.items()}
    known = {split: replace(view, views={}) for split, view in views.items() if view is not None}
    # Generated texts that the new weights would write otherwise are no longer known.
    texts_differ = any(
        rows.sentences is not None and (view is None or view.sentences is None)
        for rows, view in zip(stored.values(), views.values(), strict=True)
        if rows.views or view
    )
    calibration = run.calibration
    if task.can_fold and repair != before.remaining_repair and "validation" in known:
        calibration = task.fit_decisions(calibration.without_promises(), Request(), known["validation"], None)
    has_changed = repair != before.remaining_repair or (texts_differ and before.abstention is not None)
    if task.can_fold and not before.folded and has_changed:
        calibration = _promises_set_again(task, saved, replace(run, calibration=calibration), before, repair)
    kept = {name: value for name, value in run.figures.items() if name.startswith(("before_", "train_loss", "kept_"))}
    return replace(run, predictions=known, figures=kept, calibration=calibration)


def _promises_set_again(
    task: Task, saved: SavedModel, run: Results, before: Calibration, repair: Repair
) -> Calibration:
    """On the same rows as before, as the exported weights see them."""
    request, calibration = with_earlier_guarantees(Request(), before), run.calibration.without_promises()
    rows = {split: task.for_guarantees(saved, each, repair) for split, each in run.predictions.items()}
    known = {split: each for split, each in rows.items() if each is not None}
    try:
        if "validation" not in known:
            raise InputError("Their answers to the validation data are unknown.")
        calibration = fit(task, replace(run, predictions=known, calibration=calibration), request)
        note = "The promises were set again, for these weights." if request.wants_guarantee else ""
    except InputError:
        has_share = bool(before.out_of_scope_share)
        remedy = f"hf-calib calibrate EXPORT --validation_file FILE{' --out_of_scope_file FILE' * has_share}"
        why = f"The run's promise was for answers that these weights do not give. Set it again with: {remedy}"
        # It stays as asked, so that `predict` accepts nothing and says why, and `calibrate` knows what to promise.
        promise = before.abstention and replace(before.abstention, threshold=None, withdrawn=why)
        calibration = replace(calibration, correctness=before.correctness, abstention=promise)
        note = f"The run's sets do not hold for these weights. Set them again with: {remedy}" if before.sets else ""
    return replace(calibration, notes=(*calibration.notes, *filter(None, [note])))


@contextmanager
def _appearing_whole(destination: Path) -> Iterator[RunFolder]:
    """A new folder is built beside its place, and appears in one step."""
    place = destination.resolve()
    if (place / LIST_NAME).exists() or os.path.ismount(place) or place == Path.cwd():
        yield RunFolder(place)
        return
    folder = RunFolder(place.with_name(f".{place.name}.partial"))
    try:
        yield folder
        with suppress(FileNotFoundError):
            place.rmdir()
        folder.path.rename(place)
    finally:
        with suppress(OSError):
            folder.path.rmdir()


def _sample_batch(task: Task, saved: SavedModel, validation: Predictions | None) -> dict[str, Any]:
    if saved.processing_class is None or type(task) is Task:
        if saved.model.main_input_name != "input_ids":
            raise InputError(
                "The run has no tokenizer or image processor to make inputs with, so a fold cannot be checked. Call "
                "trainer.calibrate(fold=True) instead."
            )
        return send_to_device(saved.model.dummy_inputs, saved.model.device)
    stored = validation.texts if validation else {}
    own = next((stored[name] for name in ("source", "input", "text") if name in stored), [])
    bundled = (files("hf_calib.data") / "samples" / "everyday_en_de.tsv").read_text("utf-8").splitlines()[1:]
    texts = [text[:_SAMPLE_LETTERS] for text in own if text.strip()] or bundled
    saved.collator = task.collator(saved)
    return task.sample_batch(saved, texts[:_SAMPLE_ROWS])


def _verify(loaded: Any, inputs: dict[str, Any], expected: torch.Tensor, unrepaired: torch.Tensor) -> None:
    logits = folding.logits_of(loaded, inputs)
    error = folding.mismatch(logits, expected)
    if not folding.shows_repair(logits, expected, unrepaired, 10 * folding.tolerance(loaded.dtype)):
        raise InputError(
            f"Loaded again, the exported model is off from the repaired one by {error:.2%}, so nothing was written. "
            "Apply the repair after loading, with hf_calib.apply_calibration."
        )
