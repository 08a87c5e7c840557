"""Write a folder whose weights are calibrated under stock Transformers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from PIL import Image
from transformers import PreTrainedModel

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Repair
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import PREFIXES, Results
from hf_calib.data.models import with_decoder_inputs
from hf_calib.data.text import truncated
from hf_calib.errors import InputError
from hf_calib.io.folder import LIST_NAME, USUAL_NAMES, RunFolder
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.modeling import folding
from hf_calib.modeling.behaviour import without_labels
from hf_calib.outputs.base import UNFAMILIAR, repaired
from hf_calib.reporting.answers import NOT_READY, faults_of
from hf_calib.reporting.kinds import reporter_for
from hf_calib.reporting.report import Reporter
from hf_calib.runs.fitting import fit, with_earlier_guarantees
from hf_calib.runs.hub import Uploads
from hf_calib.runs.run import Extras, Finished, Run
from hf_calib.runs.saved import SavedModel, load_saved_weights
from hf_calib.tasks.generation import Generation
from hf_calib.tasks.registry import Unknown
from hf_calib.tasks.runner import Preprocessed
from hf_calib.tasks.seq2seq import Seq2Seq
from hf_calib.tasks.task import Task, positions_of, predict_rows
from hf_calib.types import MutableBatch

logger = logging.getLogger(__name__)

_SAMPLE_ROWS, _SAMPLE_LETTERS = 4, 300


def check_destination(destination: Path, run: Path, may_replace: bool) -> None:
    if not destination.exists() or (destination.is_dir() and RunFolder(destination).is_empty()):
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
    task: Task, saved: SavedModel, run: Results, destination: Path, may_replace: bool, repository: str | None
) -> Finished:
    """Fold the repair of `run`, check the weights, and finish them in `destination` with their own figures."""
    if isinstance(task, Generation):
        task = replace(task, desmooth=False)
    inputs = _sample_batch(task, saved, run.predictions.get("validation"))
    logits, before = folding.logits_of(saved.model, inputs), run.calibration
    saved.model, repair, calibration = folding.merged(saved.model, inputs), Repair(), before
    if task.can_fold and not before.folded:
        calibration = folding.fold_calibration(saved.model, before, before.foldable_repairs(task.head_has_bias), inputs)
        repair = calibration.repair or Repair()
    exported = _exported_results(task, saved, replace(run, calibration=calibration), before, repair)
    settings = {name: value for name, value in saved.record.task.items() if name != "desmooth"}
    facts = {name: value for name, value in settings.get("card", {}).items() if name not in ("library", "repository")}
    if limits := folding.limits_of_fold(saved.model):
        facts["limits"] = limits
    record = replace(saved.record, prior=None, task=settings | task.settings() | {"exported": True, "card": facts})

    def write_model(staging: Path) -> None:
        for part in filter(None, [saved.model, saved.processor]):
            part.save_pretrained(staging)
        _verify(load_saved_weights(staging).to(saved.model.device), inputs, repair.apply_to_tensor(logits), logits)

    with _appearing_whole(destination) as folder, folder.locked():
        if folder.path == destination.resolve():  # A run may have taken it meanwhile.
            check_destination(destination, run.path, may_replace)
        extras = Extras((), write_model=write_model, repository=repository)
        return folder.finish(task, replace(exported, path=destination, record=record), extras)


def _exported_results(task: Task, saved: SavedModel, run: Results, before: Calibration, repair: Repair) -> Results:
    """The run's predictions as the new weights would make them, and the decisions set again if those differ."""
    stored = run.predictions
    views = {split: _as_exported(task, saved, predictions, repair) for split, predictions in stored.items()}
    known = {split: replace(view, views={}) for split, view in views.items() if view is not None}
    # Generated texts that the new weights would write otherwise are no longer known.
    texts_differ = any(
        rows.sentences is not None and (view is None or view.sentences is None)
        for rows, view in zip(stored.values(), views.values(), strict=True)
        if rows.views or view
    )
    calibration = run.calibration
    if task.can_fold and repair != before.remaining_repair and "validation" in known:
        outputs, evidence = task.outputs(known["validation"]), run.evidence(group_column=task.group_column)
        calibration = outputs.fit_thresholds(calibration.without_promises(), Request(), evidence)
    has_changed = repair != before.remaining_repair or (texts_differ and before.abstention is not None)
    if task.can_fold and not before.folded and has_changed:
        calibration = _promises_set_again(task, saved, replace(run, calibration=calibration), before, repair)
    kept = {name: value for name, value in run.figures.items() if name.startswith(("before_", "train_loss", "kept_"))}
    return replace(run, predictions=known, figures=kept, calibration=calibration)


def _as_exported(task: Task, saved: SavedModel, predictions: Predictions, repair: Repair) -> Predictions | None:
    """The predictions as weights that hold `repair` would make them, if that is known."""
    if task.outputs.keeps_logits:
        return repair.repaired(predictions)
    view = repaired(predictions, Calibration(repair=repair))
    if view is predictions and repair.method != "none":
        return None
    if view.sentences is None or not isinstance(task, Generation):
        return view
    # A temperature keeps what greedy decoding gives, and changes what a beam finds.
    searches = (task.num_beams or saved.model.generation_config.num_beams or 1) > 1 and repair.method != "none"
    writes_alike = not (searches or saved.record.task.get("desmooth"))
    if writes_alike and view.about.get("confidence_under") == repair.as_json():
        return replace(view, about=view.about | {"confidence_under": Repair().as_json()})
    note = (
        "Figures of generated text are left off the card, since these weights may write a little differently. To "
        "measure them, run hf-calib calibrate on the export."
    )
    texts = {name: values for name, values in view.texts.items() if name != "prediction"}
    return replace(view, texts=texts, sentences=None, notes=(note,))


def _for_promises(task: Task, saved: SavedModel, predictions: Predictions, repair: Repair) -> Predictions | None:
    """`_as_exported`, but it runs the model again where the texts would differ and the run kept whole inputs."""
    view = _as_exported(task, saved, predictions, repair)
    if not isinstance(task, Generation) or (view is not None and view.sentences is not None):
        return view
    if not isinstance(task, Seq2Seq) or task.role != "text" or "source" not in predictions.texts:
        return None
    logger.info("Running these weights on the validation data, to set the promise again.")
    ready = saved.ready_for(task)
    inputs = [ready.preprocess(saved, source, {}, Path()) for source in predictions.texts["source"]]
    written = predict_rows(ready, saved, Preprocessed.of(inputs), Repair())
    for row, reason in enumerate(predictions.texts.get(REASON, ())):
        if reason == UNFAMILIAR:
            written.texts[REASON][row] = written.texts[REASON][row] or UNFAMILIAR
    return task.outputs.beside_scores(predictions, written)


def _promises_set_again(
    task: Task, saved: SavedModel, run: Results, before: Calibration, repair: Repair
) -> Calibration:
    """On the same rows as before, as the exported weights see them."""
    request, calibration = with_earlier_guarantees(Request(), before), run.calibration.without_promises()
    rows = {
        split: _for_promises(task, saved, each, repair) for split, each in run.predictions.items() if split != "test"
    }
    known = {split: each for split, each in rows.items() if each is not None}
    try:
        if "validation" not in known:
            raise InputError("Their answers to the validation data are unknown.")
        calibration = fit(task, replace(run, predictions=known, calibration=calibration), request)
        note = "The promises were set again, for these weights." if request.wants_guarantee else ""
    except InputError:
        has_share = bool(before.out_of_scope_share)
        remedy = f"hf-calib calibrate EXPORT --validation_file FILE{(' --out_of_scope_file FILE' if has_share else '')}"
        why = f"The run's promise was for answers that these weights do not give. Set it again with: {remedy}"
        # It stays as asked, so that `predict` accepts nothing and says why, and `calibrate` knows what to promise.
        promise = before.abstention and replace(before.abstention, threshold=None, withdrawn=why)
        calibration = replace(calibration, correctness=before.correctness, abstention=promise)
        note = f"The run's sets do not hold for these weights. Set them again with: {remedy}" if before.sets else ""
    return replace(calibration, notes=(*calibration.notes, *filter(None, [note])))


@contextmanager
def _appearing_whole(destination: Path) -> Iterator[Run]:
    """A new folder is built beside its place, and appears in one step."""
    place = destination.resolve()
    if (place / LIST_NAME).exists() or os.path.ismount(place) or place == Path.cwd():
        yield Run(place)
        return
    folder = Run(place.with_name(f".{place.name}.partial"))
    try:
        yield folder
        with suppress(FileNotFoundError):
            place.rmdir()
        folder.path.rename(place)
    finally:
        with suppress(OSError):
            folder.path.rmdir()


def _sample_batch(task: Task, saved: SavedModel, validation: Predictions | None) -> MutableBatch:
    """Real inputs to check a fold on."""
    if saved.processor is None or isinstance(task, Unknown):
        if saved.model.main_input_name != "input_ids":
            raise InputError(
                "The run has no tokenizer or image processor to make inputs with, so a fold cannot be checked. Call "
                "trainer.calibrate(fold=True) instead."
            )
        return send_to_device(saved.model.dummy_inputs, saved.model.device)
    saved.collator = task.collator(saved)
    if task.role == "image":
        from sklearn.datasets import load_sample_images

        images = map(Image.fromarray, load_sample_images().images)
        return saved.batch([task.preprocess(saved, image, {}, Path()).row for image in images])
    if task.role == "audio":
        rate = saved.processor.feature_extractor.sampling_rate
        tone = {"array": 0.1 * np.sin(2 * np.pi * 440 * (np.arange(rate) / rate) ** 2), "sampling_rate": rate}
        words = saved.processor.tokenizer(" A dog runs through the park.").input_ids
        return saved.batch([task.preprocess(saved, tone, {}, Path()).row | {"decoder_input_ids": words}])
    stored = validation.texts if validation else {}
    own = next((stored[name] for name in ("source", "input", "text") if name in stored), [])
    bundled = (files("hf_calib.data") / "samples" / "everyday_en_de.tsv").read_text("utf-8").splitlines()[1:]
    texts = [text[:_SAMPLE_LETTERS] for text in own if text.strip()] or bundled
    limit = min(task.max_length or _SAMPLE_LETTERS, positions_of(saved))
    columns, _ = truncated(saved.processor, limit, text=[f"{task.prefix or ''}{text}" for text in texts[:_SAMPLE_ROWS]])
    batch = saved.batch([{"input_ids": tokens} for tokens in columns["input_ids"]])
    return without_labels(with_decoder_inputs(saved.model, batch | {"labels": batch["input_ids"]}))


def _verify(loaded: PreTrainedModel, inputs: MutableBatch, expected: torch.Tensor, unrepaired: torch.Tensor) -> None:
    logits = folding.logits_of(loaded, inputs)
    error = folding.mismatch(logits, expected)
    if not folding.shows_repair(logits, expected, unrepaired, 10 * folding.tolerance(loaded.dtype)):
        raise InputError(
            f"Loaded again, the exported model is off from the repaired one by {error:.2%}, so nothing was written. "
            "Apply the repair after loading, with hf_calib.apply_calibration."
        )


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
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> Export:
    """Write weights that hold the run's repair, with its promises and a card. The arguments are the command's flags.

    Example:
        hf_calib.export("runs/tickets", "models/tickets")
    """
    source, request, folder = Run.open(run), Request(repair), Path(destination)
    check_destination(folder, source.path, overwrite)
    task, saved, results = source.load(request, device, dtype, splits=PREFIXES)
    uploads, repository = Uploads(), None
    if push_to_hub:
        repository = uploads.create_repository(hub_model_id or folder.absolute().name, None, hub_private_repo)
    exported, reporter, _ = export_run(task, saved, results, folder, overwrite, repository)

    now, promise = exported.calibration, exported.calibration.abstention
    remarks = reporter_for(task.outputs).remarks(now, task.class_names(saved))
    lines = [_outcome(folder, results.calibration, now), *_figures(reporter), *remarks, *now.notes]
    if reporter is not None and (faults := _faults(reporter)):
        lines.insert(0, " ".join([f"{NOT_READY}.", *faults]))
    if promise is not None and promise.threshold is None:
        lines.insert(0, promise.failure())
    elif promise is not None:
        lines.append(
            f"Accept an answer at a {promise.on} of {promise.threshold:.6g} or more. The promise also needs "
            "`hf-calib predict` or `hf_calib.load` to refuse inputs that the model cannot judge."
        )
    if repository is not None:
        lines.append(f"Pushed to {uploads.push_run(repository, folder, 'Calibrated weights').repo_url}")
    return Export(folder, lines)


def _faults(reporter: Reporter) -> list[str]:
    """Why it should not be shipped, but for a promise that could not be made, which gets a line of its own."""
    analysis = reporter.analysis
    if analysis.abstention is not None and analysis.abstention.promise.threshold is None:
        analysis = replace(analysis, abstention=None)
    return faults_of(analysis, reporter.learning())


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


def _figures(reporter: Reporter | None) -> list[str]:
    if reporter is None:
        return ["The card has no figures, since no predictions of these weights are at hand."]
    analysis, shipped = reporter.analysis, reporter.analysis.repaired.metrics
    error = shipped["ece_positive" if analysis.predictions.is_grouped and "ece_positive" in shipped else "ece"]
    of_what = (
        f"its probabilities for single {analysis.outputs.unit}" if analysis.predictions.is_grouped else "its answers"
    )
    figure = f"On the {analysis.results.split} data, {of_what} have an ECE of {error.value:.3f}."
    return [figure, *analysis.predictions.notes]
