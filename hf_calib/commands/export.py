"""`hf-calib export`: a folder whose weights are calibrated under stock Transformers."""

import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from tqdm.auto import tqdm
from transformers.utils.logging import disable_progress_bar

from hf_calib.calibration import fitting
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Repair
from hf_calib.calibration.request import Request
from hf_calib.commands.stored import Stored
from hf_calib.data.models import is_seq2seq, with_decoder_inputs
from hf_calib.data.prediction_files import read_predictions, run_file
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.sentences import Sentences
from hf_calib.metrics.texts import TEXT_METRICS, text_kind
from hf_calib.modeling import folding
from hf_calib.modeling.running import Runner, stored_prefix
from hf_calib.modeling.saved import SavedRun, load_model
from hf_calib.reporting.analysis import analyse
from hf_calib.reporting.card import Card
from hf_calib.reporting.page import diagram_of
from hf_calib.reporting.tables import bullets
from hf_calib.storage.folder import LIST_NAME, USUAL_NAMES, RunFolder
from hf_calib.training.hub import Uploads

_SAMPLE_ROWS, _SAMPLE_LETTERS, _SENTENCES_AT_ONCE = 4, 300, 16
_ON_CARD = (
    "accuracy",
    "macro_f1",
    "average_precision",
    "entity_f1",
    "entity_ece",
    "nll",
    "perplexity",
    "confidence",
    "ece",
    "brier",
    *TEXT_METRICS,
    "prr",
)


def export(flags: Namespace) -> None:
    folder, record = SavedRun.open(flags.run)
    destination, uploads, repository = flags.destination, Uploads(), None
    _check_destination(destination, folder, flags.overwrite)
    disable_progress_bar()
    run, stored = SavedRun.load(folder, record), Stored.of(folder)
    fitted = replace(stored, calibration=run.record.calibration).fitted(Request.from_flags(flags))
    if flags.push_to_hub:
        repository = uploads.create_repository(
            flags.hub_model_id or destination.absolute().name, None, flags.hub_private_repo
        )

    before, notes, inputs = fitted.calibration, fitted.notes, _sample_inputs(run, stored.validation)
    logits, model = folding.logits_of(run.model, inputs), folding.merged(run.model, inputs)
    # A repair of sums of log-probabilities is no change to any one token's logits.
    stays_outside = record.task.get("choices", {}).get("method", "letter") != "letter"
    repair, calibration = Repair(), before
    if not before.folded and not stays_outside:
        repairs = [before.remaining_repair, *before.fallbacks]
        if "choices" in record.task and repairs[0].method not in ("none", "temperature"):
            notes.append(f"Weights can hold only a temperature for the letters. The run itself keeps {repairs[0]}.")
            repairs = [each for each in repairs if each.method in ("none", "temperature")] or [Repair()]
        repair = folding.fold_best(model, repairs, inputs)
        calibration = before.after_folding(repair)
    task = {name: value for name, value in record.task.items() if name != "desmooth"} | {"exported": True}
    exported = SavedRun(
        destination, replace(record, calibration=calibration, task=task, prior=None), model, run.processor
    )
    # A temperature keeps what greedy decoding gives, and changes what a beam finds.
    config = getattr(model, "generation_config", None)
    has_beams = config is not None and ((config.num_beams or 1) > 1 or bool(config.do_sample))
    text_changes = bool(record.task.get("desmooth")) or (has_beams and repair.method != "none")
    if not stays_outside and (repair != before.remaining_repair or (text_changes and before.abstention)):
        calibration = _with_guarantees_set_again(exported, before, stored, notes)
    record = replace(exported.record, calibration=calibration)
    card = _card(folder, repair, calibration, text_changes, notes)

    def write(staging: Path) -> None:
        model.save_pretrained(staging)
        if run.processor is not None:
            run.processor.save_pretrained(staging)
        _verify(load_model(staging).to(model.device), inputs, repair.apply_to_tensor(logits))
        record.write(staging)
        replace(card, repository=repository).write_files(staging, destination.absolute().name, model, record)

    _write_whole(destination, write)
    print(bullets([_outcome(destination, before, calibration), *_decisions(calibration, model), *notes]))
    if repository is not None:
        print(f"Pushed to {uploads.push_run(repository, destination, 'Calibrated weights').repo_url}")
    print(
        f"\nRun it on new data, here in new.csv:\n  hf-calib predict {shlex.quote(str(destination))} new.csv --output "
        "predictions.csv"
    )


def _check_destination(destination: Path, run: Path, may_replace: bool) -> None:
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


def _write_whole(destination: Path, write: Callable[[Path], None]) -> None:
    """A new folder is built beside its place, and appears in one step."""
    place = destination.resolve()
    stays_in_place = (place / LIST_NAME).exists() or os.path.ismount(place) or place == Path.cwd()
    folder = RunFolder(place if stays_in_place else place.with_name(f".{place.name}.partial"))
    try:
        with folder.saving("model", "the export", replaces=folder.files("model")) as staging:
            write(staging)
        if not stays_in_place:
            with suppress(FileNotFoundError):
                place.rmdir()
            folder.path.rename(place)
    finally:
        if not stays_in_place:
            with suppress(OSError):
                folder.path.rmdir()


def _sample_inputs(run: SavedRun, validation: Predictions | None) -> dict[str, Any]:
    """Real inputs to check the fold on: the run's own texts if at hand, or else sentences, photographs or a tone."""
    if run.processor is None or run.kind == "other":
        batch = {name: values.to(run.model.device) for name, values in run.model.dummy_inputs.items()}
        if run.model.main_input_name != "input_ids":
            raise InputError(
                f"{run.folder} has no tokenizer or image processor to make inputs with, so a fold cannot be checked. "
                "Call trainer.calibrate(fold=True) instead."
            )
    elif run.kind == "speech":
        seconds = (
            np.arange(run.processor.feature_extractor.sampling_rate) / run.processor.feature_extractor.sampling_rate
        )
        batch = Runner(run).encoded([0.1 * np.sin(2 * np.pi * 440 * seconds**2)])
        words = run.processor.tokenizer(" A dog runs through the park.", return_tensors="pt").input_ids
        batch["decoder_input_ids"] = words.to(run.model.device)
    elif run.kind == "images":
        batch = Runner(run).encoded([Image.fromarray(pixels) for pixels in load_sample_images().images])
    else:
        own = (
            next((validation.texts[name] for name in ("source", "input", "text") if name in validation.texts), [])
            if validation
            else []
        )
        bundled = (files("hf_calib.data") / "samples" / "everyday_en_de.tsv").read_text("utf-8").splitlines()[1:]
        texts = [text[:_SAMPLE_LETTERS] for text in own if text.strip()] or bundled
        batch = Runner(run, run.record.task.get("prefix", "")).encoded(texts[:_SAMPLE_ROWS])
    if is_seq2seq(run.model) and run.kind != "texts" and "decoder_input_ids" not in batch:
        batch["decoder_input_ids"] = with_decoder_inputs(run.model, {"labels": batch["input_ids"]})["decoder_input_ids"]
    return batch


def _verify(loaded: Any, inputs: dict[str, Any], expected: torch.Tensor) -> None:
    error = folding.mismatch(folding.logits_of(loaded, inputs), expected)
    if error > 10 * folding.tolerance(loaded.dtype):
        raise InputError(
            f"Loaded again, the exported model is off from the repaired one by {error:.2%}, so nothing was written. "
            "Apply the repair after loading, with hf_calib.apply_calibration."
        )


def _with_guarantees_set_again(
    exported: SavedRun, before: Calibration, stored: Stored, notes: list[str]
) -> Calibration:
    """On the same rows as before, as the exported weights see them."""
    calibration = replace(exported.record.calibration, abstention=None, sets=None)
    request, validation = fitting.with_earlier_guarantees(Request(), before), stored.validation
    if validation is None or exported.kind == "speech":  # The recordings are not kept.
        if request.wants_guarantee:
            notes.append(
                "The stored guarantees do not hold for these weights, and are left out. To set them again, give the "
                "weights to their recipe with --do_train false, the validation data and the same flags."
            )
        return calibration
    repair = calibration.repair or Repair()
    if validation.kind == "labels":
        return fitting.with_label_thresholds(calibration, repair.repaired(validation), before.threshold_rule)
    if validation.kind == "classes" and validation.probs is not None:
        frequencies = repair.repaired(validation).probs.mean(0).tolist()  # type: ignore[union-attr]
        calibration = replace(calibration, class_frequencies=frequencies)
    if not request.wants_guarantee:
        return calibration
    rows = stored.reserved or validation.select(fitting.halves(validation.num_examples)[1])
    rows = _translated_again(exported, rows) if rows.is_tokens else repair.repaired(rows)
    notes.append("The guarantees were set again, for these weights.")
    return fitting.with_guarantees(calibration, request, rows)


def _translated_again(exported: SavedRun, rows: Predictions) -> Predictions:
    runner, sources = Runner(exported, stored_prefix(exported, rows.about.get("target_language"))), rows.texts["source"]
    starts = tqdm(
        range(0, len(sources), _SENTENCES_AT_ONCE), "Running these weights on the validation data", disable=None
    )
    answers = [
        answer for start in starts for answer in runner.texts(sources[start : start + _SENTENCES_AT_ONCE], Repair())
    ]
    translations, confidence = zip(*filter(None, answers), strict=True)
    sentences = Sentences(
        np.array(confidence), text_kind(rows.about).quality(list(translations), rows.texts["reference"])
    )
    return replace(rows, sentences=sentences, about=rows.about | {"confidence_under": Repair().as_json()})


def _card(folder: Path, repair: Repair, now: Calibration, text_changes: bool, notes: list[str]) -> Card:
    """With the figures of the exported weights, from the stored predictions under the repair that they hold."""
    split, prefix = ("test", "test") if run_file(folder, "test") else ("validation", "eval")
    try:
        stored = read_predictions(folder)
        predictions = fitting.repaired(stored, Calibration(repair=repair))
    except InputError:
        notes.append("The card has no figures, since no predictions of these weights are at hand.")
        return Card()
    if text_changes and "prediction" in stored.texts:
        notes.append(
            "BLEU and its like are left off the card, since these weights may write a little differently. To measure "
            "them, give the weights to the recipe with --do_train false."
        )
    texts = {name: values for name, values in stored.texts.items() if name != "prediction" or not text_changes}
    predictions = replace(predictions, texts=texts, sentences=stored.sentences, views={})
    folded = Calibration(
        repair=now.repair, folded=True, label_thresholds=now.label_thresholds, threshold_rule=now.threshold_rule
    )
    analysis = analyse(predictions, stored=folded)
    metrics = analysis.raw.metrics
    results = {f"{prefix}_{name}": metrics[name].value for name in _ON_CARD if name in metrics}
    error = metrics["ece_positive" if predictions.kind == "labels" else "ece"].value
    notes.insert(0, f"On the {split} data these weights have an ECE of {error:.3f}.")
    return Card(results=results | {f"{prefix}_tokens": len(predictions.labels)}, diagram=diagram_of(analysis))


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


def _decisions(calibration: Calibration, model: Any) -> list[str]:
    lines = []
    if calibration.threshold is not None:
        lines.append(f"Say {model.config.id2label[1]!r} where its probability is {calibration.threshold:.6g} or more.")
    if calibration.label_thresholds is not None:
        lines.append("Give a label where its probability reaches its entry of label_thresholds, in calibration.json.")
    if calibration.abstention is not None and calibration.abstention.threshold is not None:
        lines.append(f"Accept an answer at a confidence of {calibration.abstention.threshold:.6g} or more.")
    return lines
