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
from hf_calib.cli.output import FAILED_STATUS, show
from hf_calib.errors import InputError
from hf_calib.inference import checking
from hf_calib.inference.checking import BROKEN, DRIFTED, HOLDS, truths_in
from hf_calib.inference.predictor import Predictor
from hf_calib.io.atomic import write_text, written_whole
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff
from hf_calib.io.flags import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.writing import check_output, check_page, write_rows
from hf_calib.metrics.graders import Grader
from hf_calib.reporting.findings import in_paragraphs
from hf_calib.reporting.page import Finding, render
from hf_calib.reporting.tables import bullets, text_table
from hf_calib.runs import export as exporting
from hf_calib.runs.run import Run
from hf_calib.tasks.options import ImageOptions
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
    command = f"hf-calib predict {shlex.quote(str(flags.destination))} new.csv --output predictions.csv"
    show(f"\nRun it on new data, here in new.csv:\n  {command}")


def predict(flags: Namespace) -> None:
    request, form = Request.from_flags(flags), FileFormat.from_flags(flags)
    if flags.max_new_tokens is not None and flags.max_new_tokens < 1:
        raise InputError("--max_new_tokens must be at least 1.")
    run = Run.open(flags.run)
    fills_xliff = {suffix_of(flags.file), suffix_of(flags.output)} <= {*XLIFF_SUFFIXES}
    check_output(flags.output, [flags.file], flags.overwrite, other_suffixes=XLIFF_SUFFIXES if fills_xliff else ())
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
    inputs = predictor.task.open_inputs(flags.file, flags.input_columns or (), form)
    added = {flags.output_prefix + name: name for name in predictor.columns}
    if taken := [column for column in added if column in inputs.table.header]:
        raise InputError(f"{flags.file} has a column {taken[0]!r} already. To keep both, add --output_prefix new_.")

    answering = predictor.answering(inputs, not flags.disable_tqdm and sys.stderr.isatty())
    answered = answering.decided(flags.adapt_priors, not flags.no_tighten)
    if fills_xliff:
        answers = (answer for rows in answered for _, answer in rows)
        content = Xliff(flags.file).filled((each.get("prediction"), each.get("accepted", False)) for each in answers)
        with written_whole(flags.output) as partial:
            partial.write_bytes(content)
    else:
        schema = pa.schema([*inputs.table.schema, *zip(added, predictor.columns.values(), strict=True)])
        batches = (
            [cells | {column: answer.get(name) for column, name in added.items()} for cells, answer in rows]
            for rows in answered
        )
        write_rows(flags.output, schema, batches)
    written = f"Wrote {inputs.size:,} rows to {flags.output}, from the column {inputs.column!r}."
    show(bullets([*answering.remarks(flags.output_prefix + "reason"), written]))


def check(flags: Namespace) -> None:
    predictor = Predictor.of_run(Run.open(flags.run), Request(), batch_size=flags.batch_size)
    if flags.answer_format:
        data_flags = (predictor.task.data_flags or {}) | {"answer_format": flags.answer_format}
        predictor.task = replace(predictor.task, data_flags=data_flags)
    inputs = predictor.task.open_inputs(flags.file, flags.input_columns or (), FileFormat.from_flags(flags))
    truths = truths_in(predictor.task, inputs, flags.correct_column or flags.label_column, bool(flags.correct_column))
    grader = Grader(flags.grader, flags.min_quality, may_import=True) if flags.grader else None
    outcome = checking.check(predictor.answering(inputs, sys.stderr.isatty()), truths, grader)
    needs_examples = bool(predictor.calibration.out_of_scope_share)
    show(json.dumps(outcome, indent=2) if flags.json else _in_words(outcome, flags, needs_examples))
    if outcome["verdict"] in (BROKEN, DRIFTED):
        sys.exit(FAILED_STATUS)


def _in_words(outcome: Json, flags: Namespace, needs_examples: bool) -> str:
    verdict, sample = outcome["verdict"], outcome["worth_labelling"]
    parts = [
        in_paragraphs([Finding(verdict.capitalize(), outcome["why"])]),
        bullets(outcome["moved"] + outcome["notes"]),
    ]
    if verdict not in (HOLDS, BROKEN) and sample:
        numbers = ", ".join(str(each["row"]) for each in sample)
        advice = f"To know, label these {len(sample)} accepted rows, which were drawn at random, and check again:"
        parts.append(in_paragraphs([Finding(advice, numbers)]))
    if verdict in (BROKEN, DRIFTED):
        command = f"hf-calib calibrate {shlex.quote(flags.run)} --validation_file labelled.csv --output_dir runs/again"
        if needs_examples:
            command += " --out_of_scope_file of_no_class.csv"
        parts.append(f"To set the promise again, label a random sample of all the new rows, and run:\n  {command}")
    return "\n\n".join(filter(None, parts))


def robustness(flags: Namespace) -> None:
    import torch

    from hf_calib.recipe.robustness import (
        families_trained_on,
        measure_under_corruptions,
        predictor,
        robustness_sections,
        robustness_table,
    )
    from hf_calib.tasks.class_data import encoded_labels
    from hf_calib.tasks.image_data import ProcessedImages, read_image_splits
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
