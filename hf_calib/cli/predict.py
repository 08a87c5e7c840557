"""`hf-calib predict`."""

import sys
from argparse import Namespace

import pyarrow as pa

from hf_calib.api.predictor import Predictor
from hf_calib.calibration.request import Request
from hf_calib.cli.printing import show
from hf_calib.errors import InputError
from hf_calib.io.atomic import written_whole
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff
from hf_calib.io.formats import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.writing import check_output, write_rows
from hf_calib.reporting.tables import bullets
from hf_calib.run.saved import open_run


def predict(flags: Namespace) -> None:
    request, form = Request.from_flags(flags), FileFormat.from_flags(flags)
    if flags.max_new_tokens is not None and flags.max_new_tokens < 1:
        raise InputError("--max_new_tokens must be at least 1.")
    run = open_run(flags.run)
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
    inputs = predictor.open(flags.file, flags.input_columns, form)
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
