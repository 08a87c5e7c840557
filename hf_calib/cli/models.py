"""The commands that run a model: `calibrate`, `export`, `predict`, `check` and `robustness`."""

import json
import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from hf_calib.calibration.record import Record
from hf_calib.calibration.request import Request
from hf_calib.cli.output import FAILED_STATUS
from hf_calib.errors import InputError, show
from hf_calib.inference.checking import BROKEN, DRIFTED
from hf_calib.inference.labelling import truths_in, write_sample
from hf_calib.inference.predictor import Predictor
from hf_calib.io.atomic import write_text, written_whole
from hf_calib.io.bilingual import PO_SUFFIXES, XLIFF_SUFFIXES, open_bilingual
from hf_calib.io.flags import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.writing import check_output, check_page, write_rows
from hf_calib.metrics.graders import Grader
from hf_calib.reporting.findings import RETRAIN, how_to_predict, in_paragraphs, retraining
from hf_calib.reporting.page import Finding, render
from hf_calib.reporting.tables import bullets, text_table
from hf_calib.runs import export as exporting
from hf_calib.runs.run import Run
from hf_calib.tasks.options import ImageOptions
from hf_calib.tasks.task import Task
from hf_calib.tasks.translation import Translation
from hf_calib.types import Json

_ROBUSTNESS_FLAGS = ("test_file", "label_column", "image_column", "corruptions_dir", "max_corruption_samples")


def calibrate(flags: Namespace) -> None:
    from hf_calib.recipe import calibrating
    from hf_calib.recipe.flags import parsed_flags

    named = {word[2:].partition("=")[0].replace("-", "_") for word in flags.rest if word.startswith("--")}
    task, _ = calibrating.task_to_calibrate(flags.model, flags.validation_file, flags.task, named)
    own = {"test": flags.test_file, "output_dir": flags.output_dir, "task": task}
    calibrating.calibrate(flags.model, flags.validation_file, **own, **parsed_flags(task.options, flags.rest))


def export(flags: Namespace) -> None:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    show(bullets(exporting.export(**given).lines))
    advice, command = how_to_predict(shlex.quote(str(flags.destination)), Record.load(flags.destination))
    show(f"\n{advice}\n  {command}")


def predict(flags: Namespace) -> None:
    request, form = Request.from_flags(flags), FileFormat.from_flags(flags)
    if flags.max_new_tokens is not None and flags.max_new_tokens < 1:
        raise InputError("--max_new_tokens must be at least 1.")
    run = Run.open(flags.run)
    own_kind = next((kind for kind in (XLIFF_SUFFIXES, PO_SUFFIXES) if suffix_of(flags.file) in kind), ())
    check_output(flags.output, [flags.file], flags.overwrite, other_suffixes=own_kind)
    predictor = Predictor.of_run(
        run,
        request,
        device=flags.device,
        dtype=flags.dtype,
        batch_size=flags.batch_size,
        prefix=flags.source_prefix,
        max_new_tokens=flags.max_new_tokens,
        pair_column=flags.text_pair_column,
    )
    task = predictor.task = _in_asked_direction(predictor.task, flags)
    inputs = task.open_inputs(flags.file, flags.input_columns or (), form)
    added = {flags.output_prefix + name: name for name in predictor.columns}
    if taken := [column for column in added if column in inputs.table.header]:
        raise InputError(f"{flags.file} has a column {taken[0]!r} already. To keep both, add --output_prefix new_.")

    answering = predictor.answering(inputs, not flags.disable_tqdm and sys.stderr.isatty())
    answered = answering.decided(flags.adapt_priors, not flags.no_tighten)
    if suffix_of(flags.output) in own_kind:
        answers = ((each.get("prediction"), each.get("accepted", False)) for rows in answered for _, each in rows)
        content = open_bilingual(flags.file).filled(answers, getattr(task, "target_language", ""))
        with written_whole(flags.output) as partial:
            partial.write_bytes(content)
    else:
        schema = pa.schema([*inputs.table.schema, *zip(added, predictor.columns.values(), strict=True)])
        batches = (
            [cells | {column: answer.get(name) for column, name in added.items()} for cells, answer in rows]
            for rows in answered
        )
        formats = inputs.table.number_formats
        write_rows(flags.output, schema, batches, formats() if formats else ())
    written = f"Wrote {inputs.size:,} rows to {flags.output}, from the column {inputs.column!r}."
    show(bullets([*answering.remarks(flags.output_prefix + "reason"), written]))


def _in_asked_direction(task: Task, flags: Namespace) -> Task:
    if not (flags.source_lang or flags.target_lang):
        return task
    if not isinstance(task, Translation):
        raise InputError("--source_lang and --target_lang are for a translator. Leave them out.")
    return task.narrowed_to(flags.source_lang or "", flags.target_lang or "")


def check(flags: Namespace) -> None:
    if flags.to_label and flags.to_label.exists():
        raise InputError(f"{flags.to_label} exists, and may hold your labels. Give --to_label another name.")
    if flags.to_label:
        check_output(flags.to_label, [flags.file], False, "--to_label")
    predictor = Predictor.of_run(Run.open(flags.run), Request(), batch_size=flags.batch_size)
    if flags.answer_format:
        data_flags = (predictor.task.data_flags or {}) | {"answer_format": flags.answer_format}
        predictor.task = replace(predictor.task, data_flags=data_flags)
    task, promise = predictor.task, predictor.calibration.abstention
    inputs = task.open_inputs(flags.file, flags.input_columns or (), FileFormat.from_flags(flags))
    truths = truths_in(task, inputs, flags.correct_column or flags.label_column, bool(flags.correct_column))
    grader = Grader(flags.grader, flags.min_quality, may_import=True) if flags.grader else None
    column = truths.column if truths and not truths.are_verdicts else None
    sample = write_sample(flags.to_label, task, inputs, promise, column) if flags.to_label else None
    outcome = predictor.check_inputs(inputs, truths, grader, sys.stderr.isatty())
    if flags.json:
        show(json.dumps(outcome, indent=2))
    else:
        verdict = in_paragraphs([Finding(outcome["verdict"].capitalize(), outcome["why"])])
        steps = in_paragraphs(_steps_after_check(outcome, flags, predictor, sample))
        show("\n\n".join(filter(None, [verdict, bullets(outcome["moved"] + outcome["notes"]), steps])))
    if outcome["verdict"] in (BROKEN, DRIFTED):
        sys.exit(FAILED_STATUS)


def _steps_after_check(
    outcome: Json, flags: Namespace, predictor: Predictor, sample: tuple[int, str] | None
) -> list[Finding]:
    """`sample` is the size of the file that was written to be labelled, and how to fill it in."""
    model, calibration, steps = shlex.quote(flags.run), predictor.calibration, []

    def calibrating(labelled: Path) -> str:
        examples = " --out_of_scope_file of_no_class.csv" if calibration.out_of_scope_share else ""
        file = shlex.quote(str(labelled))
        return f"hf-calib calibrate {model} --validation_file {file} --output_dir runs/again{examples}"

    if (new := outcome["new_classes"]) and (command := retraining(predictor.saved.record, calibration.abstention)):
        lacks = f"{sum(new.values()):,} rows have a class that the model lacks: {', '.join(map(repr, [*new][:5]))}"
        steps.append(Finding("New classes", f"{lacks}{', …' if len(new) > 5 else '.'} {RETRAIN}", command))
    if sample is not None:
        fill = f"{flags.to_label} has {sample[0]:,} rows, drawn at random. {sample[1]}"
        steps.append(Finding("What next?", fill, f"hf-calib check {model} {shlex.quote(str(flags.to_label))}"))
        steps.append(
            Finding("And if it does not hold?", "Set the promise again on the same file:", calibrating(flags.to_label))
        )
    elif outcome["labelled"] and outcome["verdict"] in (BROKEN, DRIFTED) and not steps:
        steps.append(
            Finding(
                "What next?",
                "If these rows are a random sample, set the promise again on them:",
                calibrating(flags.file),
            )
        )
    elif not outcome["labelled"] and calibration.abstention is not None:
        named = ["--text_column", *flags.input_columns] if flags.input_columns else []
        named += ["--encoding", flags.encoding] if flags.encoding else []
        command = shlex.join(["hf-calib", "check", flags.run, str(flags.file), *named, "--to_label", "sample.csv"])
        steps.append(Finding("What next?", "To learn the error, label a random sample of these rows:", command))
    return steps


def robustness(flags: Namespace) -> None:
    import torch

    from hf_calib.data.images import ProcessedImages
    from hf_calib.recipe.robustness import (
        families_trained_on,
        measure_under_corruptions,
        predictor,
        robustness_sections,
        robustness_table,
    )
    from hf_calib.tasks.class_data import encoded_labels
    from hf_calib.tasks.image_data import read_image_splits
    from hf_calib.tasks.image_models import load_image_classifier
    from hf_calib.tasks.models import classes_of_model

    if bool(flags.test_file) == bool(flags.corruptions_dir):
        raise InputError("Give either --test_file, with the images to corrupt, or --corruptions_dir.")
    check_page(flags.html, [flags.test_file])
    record = Record.find(flags.model) or Record()
    options = ImageOptions(corruptions=True, **{name: getattr(flags, name) for name in _ROBUSTNESS_FLAGS})
    splits, names = read_image_splits(options) if flags.test_file else ({}, [])
    model, processor = load_image_classifier(flags.model, names, options, trains=False)
    names = classes_of_model(model)
    rows = None
    if splits:
        rows = ProcessedImages(splits["test"], encoded_labels(splits, names)["test"], processor, training=False)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    predictors = {"model": predictor(model, processor)}
    result = measure_under_corruptions(
        predictors, rows, names, options, families_trained_on(record.objective), quiet=flags.json
    )
    if flags.html:
        mean = result["models"]["model"]["mean"]
        finding = f"Under corruption the accuracy is on average {mean['accuracy']:.1%}, and the ECE {mean['ece']:.3f}."
        write_text(
            flags.html,
            render(f"Robustness of {Path(flags.model).absolute().name}", [finding], robustness_sections(result)),
        )
    show(
        json.dumps(result, indent=2) if flags.json else f"{text_table(robustness_table(result))}\n{result['strengths']}"
    )
