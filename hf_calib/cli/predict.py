"""`hf-calib predict`."""

import sys
from argparse import Namespace

import pyarrow as pa

from hf_calib.calibration.request import Request
from hf_calib.cli.loading import loaded_run
from hf_calib.errors import InputError
from hf_calib.io.atomic import written_whole
from hf_calib.io.bilingual import XLIFF_SUFFIXES, Xliff
from hf_calib.io.formats import FileFormat
from hf_calib.io.opening import suffix_of
from hf_calib.io.writing import check_output, write_rows
from hf_calib.reporting.tables import bullets
from hf_calib.run.predictor import Predictor
from hf_calib.run.saved import open_run


def predict(flags: Namespace) -> None:
    request, form = Request.from_flags(flags), FileFormat.from_flags(flags)
    if flags.batch_size < 1 or (flags.max_new_tokens is not None and flags.max_new_tokens < 1):
        raise InputError("--batch_size and --max_new_tokens must be at least 1.")
    run = open_run(flags.run)
    fills_xliff = {suffix_of(flags.file), suffix_of(flags.output)} <= {*XLIFF_SUFFIXES}
    check_output(flags.output, [flags.file], flags.overwrite, other_suffixes=XLIFF_SUFFIXES if fills_xliff else ())
    task, saved, run = loaded_run(run, request)
    if saved.processing_class is None:
        raise InputError(
            f"predict runs a model that was saved with its tokenizer or processor. {flags.run} holds a "
            f"{type(saved.model).__name__} alone."
        )
    task.prefix = task.prefix if flags.source_prefix is None else flags.source_prefix
    task.max_new_tokens, saved.batch_size = flags.max_new_tokens, flags.batch_size
    task.pair_column = flags.text_pair_column or task.pair_column
    task.prepare(saved, run.predictions.get("validation"))
    predictor, inputs = Predictor(task, saved, run.calibration), task.open_inputs(flags.file, flags.input_columns, form)

    added = {flags.output_prefix + name: name for name in predictor.columns}
    if taken := [column for column in added if column in inputs.table.header]:
        raise InputError(f"{flags.file} has a column {taken[0]!r} already. To keep both, add --output_prefix new_.")
    schema = pa.schema([*inputs.table.schema, *zip(added, predictor.columns.values(), strict=True)])
    answered = predictor.answers(inputs, flags.adapt_priors, not flags.disable_tqdm and sys.stderr.isatty())
    batches = (
        [cells | {column: answer.get(name) for column, name in added.items()} for cells, answer in rows]
        for rows in answered
    )
    if fills_xliff:
        answers = (answer for rows in answered for _, answer in rows)
        content = Xliff(flags.file).filled((each.get("prediction"), each.get("accepted", False)) for each in answers)
        with written_whole(flags.output) as partial:
            partial.write_bytes(content)
    else:
        write_rows(flags.output, schema, batches)
    written = f"Wrote {inputs.size:,} rows to {flags.output}, from the column {inputs.column!r}."
    print(bullets([written, *predictor.remarks(flags.output_prefix + "reason")]))
