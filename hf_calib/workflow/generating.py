"""What the recipes for translations, summaries and transcripts share."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset
from transformers import EvalPrediction

from hf_calib.data import files, text
from hf_calib.data.models import is_speech_model
from hf_calib.metrics.texts import TEXT_KINDS
from hf_calib.modeling.generation import decoded
from hf_calib.training.tasks import Split, Translation
from hf_calib.training.trainer import CalibTrainer
from hf_calib.workflow import models, splits
from hf_calib.workflow.run import Run


def check_can_score(kind: str) -> None:
    """So that a missing package shows before training."""
    TEXT_KINDS[kind].quality(["a"], ["a"])


def tokenised_pairs(
    run: Run, pairs: splits.Splits, model: Any, tokenizer: Any, prefix: str, limits: tuple[int, int]
) -> tuple[splits.Splits, int]:
    """And how many tokens the model is forced to start with, as NLLB is with the language. Those are not learned."""
    config = model.generation_config
    first = tokenizer(text_target="a").input_ids[0]
    forced = int(config.forced_bos_token_id == first and not run.options.resumes_older_run)
    start = config.decoder_start_token_id
    start = model.config.decoder_start_token_id if start is None else start

    def tokenise(table: Dataset, name: str) -> Dataset:
        rows = text.tokenise_pairs(table, name, tokenizer, prefix, *limits)
        return rows.map(lambda row: text.after_forced_tokens(row["labels"], start, forced)) if forced else rows

    return splits.tokenised(pairs, tokenise), forced


def train_and_measure(
    run: Run,
    model: Any,
    processor: Any,
    task: Translation,
    pairs: splits.Splits,
    rows: Mapping[str, Any],
    collator: Any = None,
    **how_to_run: Any,
) -> CalibTrainer:
    """`pairs` has the columns `source` and `target` as people read them, and `rows` has what the model reads."""
    options: Any = run.options
    if options.use_lora:
        kind = "speech" if is_speech_model(model) else "seq2seq"
        model = models.with_lora(model, kind, options.lora_r, options.lora_target_modules)
    measured = {
        name: Split(
            rows[name],
            {"source": table["source"][:], "reference": table["target"][:]},
            files.other_columns(table),
            _source_lines(run, name, table),
        )
        for name, table in pairs.items()
        if name != "train"
    }

    def scores(output: EvalPrediction) -> dict[str, Any]:
        return task.scores(decoded(processor, output.predictions), measured["validation"])

    trainer = CalibTrainer(
        model,
        run.args,
        collator,
        rows.get("train"),
        rows.get("validation"),
        processor,
        compute_metrics=scores if run.args.predict_with_generate else None,
    )
    run.train_and_measure(
        trainer,
        task,
        measured,
        text_kind=task.kind,
        forced_tokens=task.forced_tokens,
        generation_max_length=run.args.generation_max_length,
        **how_to_run,
    )
    return trainer


def _source_lines(run: Run, split: str, pairs: Dataset) -> list[int] | None:
    """The line of each row in its aligned files, unless the split was cut out of another."""
    is_whole_file = split == "test" or (run.options.validation_file and not run.options.wants_guarantee)
    return pairs[files.LINE][:] if files.LINE in pairs.column_names and is_whole_file else None
