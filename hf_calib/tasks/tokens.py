"""What all models of tokens share. Their logits are too large to keep, so a few scores stand for each target."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.table import metric_title
from hf_calib.metrics.texts import TEXT_METRICS
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.findings import Learning
from hf_calib.reporting.page import Section
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import ScoredRows, Scorer
from hf_calib.run.task import Measurement, Split, Task, decoded_columns
from hf_calib.run.views import repaired

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel


GENERATING_USAGE = """from transformers import AutoModelFor{0}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelFor{0}.from_pretrained($location)
inputs = tokenizer($example, return_tensors="pt", return_token_type_ids=False)
tokens = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))"""


@dataclass
class Tokens(Task):
    """Any model of tokens, measured against its reference text."""

    name = "tokens"
    kind = "tokens"
    keeps_logits = False
    unit = "next tokens"
    headline = ("perplexity", "nll", "accuracy", "confidence", "ece", *TEXT_METRICS, "prr")
    stored_metrics = (*TEXT_METRICS, "prr")
    study_metrics = ("bleu", "rouge_l", "wer", "perplexity", "ece")

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is Tokens and model.targets == "tokens"

    @classmethod
    def made(cls, predictions: Predictions) -> bool:
        return cls is Tokens and predictions.is_grouped and predictions.target_names is None

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        return {name: Split(rows, decoded_columns(scorer, rows, text="input_ids")) for name, rows in datasets.items()}

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        return self.from_scores(scorer, split, scorer.score_rows(split.rows, prefix, repair=Repair()))

    def measure_under(self, scorer: Scorer, split: Split, prefix: str, repair: Repair) -> Measurement:
        scored = scorer.score_rows(split.rows, prefix, repair=repair)
        return Measurement(scored.metrics, _token_predictions(scored.scores))

    def from_scores(self, scorer: Scorer, split: Split, scored: ScoredRows) -> Measurement:
        predictions = _token_predictions(scored.scores)
        details: dict[str, Any] = {
            # A collator that joins packed rows makes each of their documents a row.
            "texts": {name: texts for name, texts in split.texts.items() if len(texts) == len(scored.scores)}
            or {"text": [""] * len(scored.scores)},
            "columns": dict(split.columns),
            "count_in_training": _counts_in(scorer.train_dataset, predictions.labels),
        }
        tokenizer = getattr(scorer.processing_class, "tokenizer", scorer.processing_class)
        if hasattr(tokenizer, "get_vocab"):
            vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
            details["about"] = {"tokenizer": hashlib.sha256(vocabulary).hexdigest()}
            details["class_names"] = spellings(tokenizer, np.append(predictions.labels, predictions.predicted))
        return Measurement(scored.metrics, replace(predictions, **details))

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        return False

    def check_splits(self, request: Request, splits: Mapping[str, Split]) -> None:
        if (request.max_error is not None or request.names_grader) and any(
            "reference" not in each.texts for each in splits.values()
        ):
            raise InputError(
                "--max_error and graders are for answers, and running text has none. "
                "Give prompts with completions, or chats."
            )

    def learning(self, analysis: Analysis) -> Learning:
        learning, metrics, before = super().learning(analysis), analysis.raw.metrics, analysis.results.before_training
        facts = [learning.facts]
        for name, form in (("bleu", ".1f"), ("rouge_l", ".1f"), ("wer", ".1%"), ("perplexity", ",.2f")):
            if name in metrics and metrics[name].value is not None:
                start = f"went from {before[name]:{form}} before training to" if name in before else "is"
                facts.append(f"{metric_title(name)} {start} {metrics[name].value:{form}}.")
        return learning._replace(facts=" ".join(facts))

    def sections(self, analysis: Analysis) -> list[Section]:
        caution = "Rare tokens are hard whatever the model believes, so even a calibrated model shows a gap there."
        pictures = plots.calibration_by_token(analysis.predictions)
        return [Section("By position and frequency", caution, pictures=pictures), *super().sections(analysis)]

    def exported(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        view = repaired(predictions, Calibration(repair=repair))
        return None if view is predictions and repair.method != "none" else view

    def usual_columns(self) -> list[str]:
        return [*(self.input_columns or ("source", "src", "prompt")), *TEXT_NAMES]


def _token_predictions(rows: list[Any]) -> Predictions:
    from hf_calib.metrics.scores import concatenated

    columns = {name: column.numpy() for name, column in concatenated(rows)._asdict().items() if name != "loss"}
    example = np.repeat(np.arange(len(rows)), [len(row.label) for row in rows])
    return Predictions(columns.pop("label"), example=example, **columns)


def _counts_in(rows: Any, tokens: np.ndarray) -> np.ndarray | None:
    import datasets

    if not isinstance(rows, datasets.Dataset) or not {"labels", "input_ids"} & {*rows.column_names}:
        return None
    counts, column = np.zeros(tokens.max() + 1, np.int64), "labels" if "labels" in rows.column_names else "input_ids"
    for batch in rows.select_columns(column).with_format("arrow").iter(10_000):
        seen = batch[column].combine_chunks().flatten().to_numpy()
        counts += np.bincount(seen[(seen >= 0) & (seen < len(counts))], minlength=len(counts))
    return counts[tokens]


def spellings(tokenizer: Any, tokens: np.ndarray, **options: Any) -> dict[int, str]:
    """Each token as it reads inside a text. Alone, many would lose their leading space."""
    lead = tokenizer("a", add_special_tokens=False).input_ids
    skip, known = (
        len(tokenizer.decode(lead, **options)),
        [int(token) for token in np.unique(tokens) if token < len(tokenizer)],
    )
    spelled = tokenizer.batch_decode([[*lead, token] for token in known], **options)
    return {token: text[skip:] for token, text in zip(known, spelled, strict=True)}
