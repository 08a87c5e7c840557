"""`hf-calib check`."""

import json
import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any

from hf_calib.api.predictor import Predictor
from hf_calib.calibration.request import Request
from hf_calib.cli.gates import FAILED_STATUS
from hf_calib.cli.printing import show
from hf_calib.io.formats import FileFormat
from hf_calib.metrics.graders import Grader
from hf_calib.reporting.findings import in_paragraphs
from hf_calib.reporting.page import Finding
from hf_calib.reporting.tables import bullets
from hf_calib.run import checking
from hf_calib.run.checking import BROKEN, DRIFTED, HOLDS
from hf_calib.run.saved import open_run
from hf_calib.run.truths import truths_in


def check(flags: Namespace) -> None:
    predictor = Predictor.of_run(open_run(flags.run), Request(), batch_size=flags.batch_size)
    inputs = predictor.open(flags.file, flags.input_columns, FileFormat.from_flags(flags))
    if flags.answer_format:
        predictor.task.data_flags = (predictor.task.data_flags or {}) | {"answer_format": flags.answer_format}
    if flags.grader:
        predictor.calibration = replace(
            predictor.calibration, grader=Grader(flags.grader, flags.min_quality, may_import=True)
        )
    answering = predictor.answering(inputs, sys.stderr.isatty())
    truths = truths_in(answering, flags.correct_column or flags.label_column, bool(flags.correct_column))
    outcome = checking.check(answering, truths)
    needs_examples = bool(predictor.calibration.out_of_scope_share)
    show(json.dumps(outcome, indent=2) if flags.json else _in_words(outcome, flags, needs_examples))
    if outcome["verdict"] in (BROKEN, DRIFTED):
        sys.exit(FAILED_STATUS)


def _in_words(outcome: dict[str, Any], flags: Namespace, needs_examples: bool) -> str:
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
        command += " --out_of_scope_file of_no_class.csv" * needs_examples
        parts.append(f"To set the promise again, label a random sample of all the new rows, and run:\n  {command}")
    return "\n\n".join(filter(None, parts))
