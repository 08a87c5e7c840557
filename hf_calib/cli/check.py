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
from hf_calib.io.formats import FileFormat
from hf_calib.metrics.graders import Grader
from hf_calib.reporting.findings import in_paragraphs
from hf_calib.reporting.page import Finding
from hf_calib.reporting.tables import bullets
from hf_calib.run import checking
from hf_calib.run.checking import BROKEN, DRIFTED, HOLDS, truths_in
from hf_calib.run.saved import open_run


def check(flags: Namespace) -> None:
    predictor = Predictor.of_run(open_run(flags.run), Request(), batch_size=flags.batch_size)
    inputs = predictor.open(flags.file, flags.input_columns, FileFormat.from_flags(flags))
    if flags.grader:
        predictor.calibration = replace(
            predictor.calibration, grader=Grader(flags.grader, flags.min_quality, may_import=True)
        )
    truths = truths_in(predictor.task, inputs, flags.correct_column or flags.label_column)
    outcome = checking.check(predictor.answering(inputs, sys.stderr.isatty()), truths, bool(flags.correct_column))
    print(json.dumps(outcome, indent=2) if flags.json else _in_words(outcome, flags))
    if outcome["verdict"] in (BROKEN, DRIFTED):
        sys.exit(FAILED_STATUS)


def _in_words(outcome: dict[str, Any], flags: Namespace) -> str:
    parts = [in_paragraphs([Finding(outcome["verdict"].capitalize(), outcome["why"])]), bullets(outcome["moved"])]
    if outcome["verdict"] != HOLDS and outcome["worth_labelling"]:
        rows = [f"row {each['row']:,}: {each['input'][:90]}" for each in outcome["worth_labelling"][:10]]
        parts.append(f"Most worth labelling, as the least sure of the accepted rows:\n{bullets(rows)}")
    if outcome["verdict"] in (BROKEN, DRIFTED):
        command = f"hf-calib calibrate {shlex.quote(flags.run)} --validation_file labelled.csv --output_dir runs/again"
        parts.append(f"To set the promise again, label a random sample of the new rows, and run:\n  {command}")
    return "\n\n".join(filter(None, parts))
