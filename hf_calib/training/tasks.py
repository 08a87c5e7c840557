"""How a split is measured and turned into stored predictions, for each kind of model. A new kind is a new `Task`."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from sklearn.metrics import f1_score
from transformers import EvalPrediction

from hf_calib.calibration.desmoothing import Desmoother
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.data.collator import PaddingCollator
from hf_calib.data.models import without_wrappers
from hf_calib.data.text import after_forced_tokens
from hf_calib.errors import InputError
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.meter import CalibrationMeter
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.scores import Scores, concatenated
from hf_calib.metrics.sentences import Sentences
from hf_calib.metrics.texts import TEXT_KINDS, TEXT_METRICS
from hf_calib.metrics.translation import translation_scores
from hf_calib.modeling.generation import decoded, generated_length, padding_token
from hf_calib.training.baselines import Baseline, cheap_baseline
from hf_calib.training.evaluation import ScoredRows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """A split's rows as the model takes them, and beside each row what people read.

    Attributes:
        texts: `input` for a classifier; `source` and `reference` for translation; `text` for a language model.
        columns: The file's other columns, for `report --by`.
        lines: For aligned files, the line that each row came from.
    """

    rows: Any
    texts: Mapping[str, list[str]] = field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    lines: Sequence[int] | None = None


class Measured(NamedTuple):
    metrics: dict[str, Any]
    predictions: Predictions


class Task:
    """A model of tokens, measured against its reference text."""

    measures_before_training = True
    summary_metrics: tuple[str, ...] = ("perplexity", "nll", "accuracy", "confidence", "ece", *TEXT_METRICS, "prr")

    def under(self, trainer: Any, split: Split, prefix: str, repair: Repair) -> Measured:
        """The probabilities alone, under a repair."""
        scored = trainer.score_rows(split.rows, prefix, repair=repair)
        return Measured(scored.metrics, _token_predictions(scored.scores))

    def calibrate(self, trainer: Any, validation: Split | None, method: str) -> None:
        """Choose and record the repair."""
        trainer.calibrate(None, method)

    def baseline(self, trainer: Any, splits: Mapping[str, Split]) -> Baseline | None:
        """A cheap model to compare with."""
        return None

    def beside(self, measured: Measured, baseline: str, logits: np.ndarray) -> Measured:
        """With what that model says of the same rows."""
        about = measured.predictions.about | {"baseline": baseline}
        return measured._replace(predictions=replace(measured.predictions, baseline=logits.argmax(1), about=about))

    def before_training(self, trainer: Any, split: Split) -> dict[str, Any]:
        return self.under(trainer, split, "before", Repair()).metrics

    def measure(self, trainer: Any, split: Split, prefix: str) -> Measured:
        return self.from_scores(trainer, split, trainer.score_rows(split.rows, prefix, generate=False))

    def from_scores(self, trainer: Any, split: Split, scored: ScoredRows) -> Measured:
        predictions, tokenizer = _token_predictions(scored.scores), _tokenizer_of(trainer)
        details: dict[str, Any] = {
            # A collator that joins packed rows makes each of their documents a row.
            "texts": {name: texts for name, texts in split.texts.items() if len(texts) == len(scored.scores)}
            or {"text": [""] * len(scored.scores)},
            "columns": dict(split.columns),
            "count_in_training": _counts_in(trainer.train_dataset, predictions.labels),
        }
        if tokenizer is not None:
            vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
            details["about"] = {"tokenizer": hashlib.sha256(vocabulary).hexdigest()}
        if tokenizer is not None and without_wrappers(trainer.model).get_output_embeddings() is not None:
            details["class_names"] = _spellings(tokenizer, np.append(predictions.labels, predictions.predicted))
        return Measured(scored.metrics, replace(predictions, **details))

    def views(self, trainer: Any, split: Split, measured: Measured) -> Measured:
        """With the test figures under the NLL's temperature and under the chosen repair."""
        metrics, predictions = measured
        repairs, views, about = _repairs_to_show(trainer), {}, dict(predictions.about)
        for name, repair in repairs.items():
            if repair == Repair():
                metrics = metrics | renamed(metrics, "test", f"test_{name}")
            elif name == "repaired" and repair == repairs.get("calibrated"):
                metrics = metrics | renamed(metrics, "test_calibrated", "test_repaired")
            else:
                under_it, views[name] = self.under(trainer, split, f"test_{name}", repair)
                metrics = metrics | under_it
                about |= {"repair": repair.as_json()} if name == "repaired" else {"temperature": trainer.temperature}
        return Measured(metrics, replace(predictions, views=views, about=about))


@dataclass
class Translation(Task):
    """Also generates, and scores the result against the references as they were written.

    Attributes:
        translates_before_training: Off for a new model, whose translations are noise and never end.
        desmooth: Undo the smoothing when generating with the trained model.
        kind: What is generated: a "translation", a "summary" or a "transcript".
        forced_tokens: How many tokens, such as that of the language, are put before the model's own.
    """

    target_language: str = ""
    translates_before_training: bool = True
    desmooth: bool = False
    kind: str = "translation"
    forced_tokens: int = 0

    def scores(self, translations: list[str], split: Split, prefix: str = "") -> dict[str, Any]:
        if self.kind == "translation":
            scores = translation_scores(translations, split.texts["reference"], self.target_language)
        else:
            once = Bootstrap(np.arange(len(translations)))
            estimates = TEXT_KINDS[self.kind].estimates(once, translations, split.texts["reference"], "")
            scores = {name: estimate.value for name, estimate in estimates.items()}
        return {f"{prefix}_{name}".removeprefix("_"): value for name, value in scores.items()}

    def before_training(self, trainer: Any, split: Split) -> dict[str, Any]:
        if not self.translates_before_training:
            return super().before_training(trainer, split)
        scored = trainer.score_rows(split.rows, "before", generate=True)
        return scored.metrics | self.scores(decoded(trainer.processing_class, scored.generated), split, "before")

    def measure(self, trainer: Any, split: Split, prefix: str) -> Measured:
        processors = [desmoother(trainer)] if self.desmooth else None
        scored = trainer.score_rows(split.rows, prefix, generate=True, logits_processor=processors)
        metrics, predictions = self.from_scores(trainer, split, scored)
        translations = decoded(trainer.processing_class, scored.generated)
        confidence = _sentence_confidence(trainer, split.rows, scored.generated, self.forced_tokens)
        predictions = replace(
            predictions,
            texts=predictions.texts | {"prediction": translations},
            about=predictions.about
            | {
                "target_language": self.target_language,
                "text_kind": self.kind,
                "confidence_under": trainer.record.calibration.remaining_repair.as_json(),
            },
            sentences=Sentences(confidence, TEXT_KINDS[self.kind].quality(translations, split.texts["reference"])),
        )
        return Measured(metrics | self.scores(translations, split, prefix), predictions)


class Classification(Task):
    """One label a row. Its logits are stored whole, so any repair can be applied to them later."""

    measures_before_training = False
    summary_metrics: tuple[str, ...] = ("accuracy", "macro_f1", "nll", "confidence", "ece")

    def baseline(self, trainer: Any, splits: Mapping[str, Split]) -> Baseline | None:
        return cheap_baseline(trainer, {name: splits[name].rows for name in splits})

    def under(self, trainer: Any, split: Split, prefix: str, repair: Repair) -> Measured:
        predictions = self.measure(trainer, split, prefix).predictions
        return Measured(self.metrics_under(repair, predictions, prefix), repair.repaired(predictions))

    def metrics_under(self, repair: Repair, predictions: Predictions, prefix: str) -> dict[str, float]:
        # The meter takes no −inf, which a choice that a question lacks has.
        logits = np.maximum(repair.repaired(predictions).log_probs(), -1e4)
        return hard_label_metrics(logits, predictions.labels, prefix)

    def outputs(self, trainer: Any, split: Split, prefix: str) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        """The logits, the labels and the metrics."""
        output = trainer.predict(split.rows, metric_key_prefix=prefix)
        logits = logits_of(output.predictions)
        if not isinstance(logits, np.ndarray) or logits.ndim < 2:
            raise InputError(
                "A classifier's report needs its logits. Turn preprocess_logits_for_metrics and prediction_loss_only "
                "off."
            )
        return logits, output.label_ids, output.metrics

    def measure(self, trainer: Any, split: Split, prefix: str) -> Measured:
        logits, labels, metrics = self.outputs(trainer, split, prefix)
        labels = labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()
        names = dict(getattr(getattr(without_wrappers(trainer.model), "config", None), "id2label", None) or {})
        details = {"class_names": names, "texts": dict(split.texts), "columns": dict(split.columns)}
        return Measured(metrics, Predictions.from_logits(logits, labels, **details))

    def views(self, trainer: Any, split: Split, measured: Measured) -> Measured:
        metrics, predictions = measured
        for name, repair in _repairs_to_show(trainer).items():
            metrics = metrics | self.metrics_under(repair, predictions, f"test_{name}")
        return Measured(metrics, predictions)


def _repairs_to_show(trainer: Any) -> dict[str, Repair]:
    calibration, repairs = trainer.record.calibration, {}
    if calibration.temperature is not None:
        repairs["calibrated"] = Temperature(calibration.temperature)
    return repairs | ({} if calibration.folded or calibration.repair is None else {"repaired": calibration.repair})


def renamed(metrics: Mapping[str, Any], prefix: str, new_prefix: str) -> dict[str, Any]:
    """Those that do not depend on generating, under another prefix."""
    names = ("loss", "macro_f1", *CalibrationMeter().compute())
    return {f"{new_prefix}_{name}": metrics[f"{prefix}_{name}"] for name in names if f"{prefix}_{name}" in metrics}


def logits_of(predictions: Any) -> np.ndarray:
    return predictions[0] if isinstance(predictions, tuple) else predictions


def macro_f1(found: EvalPrediction) -> dict[str, float]:
    """Of several labels a row, at a probability of ½."""
    if found.label_ids.ndim == 2 and found.label_ids.shape[1] > 1:
        said = logits_of(found.predictions) >= 0
        return {"macro_f1": float(f1_score(found.label_ids >= 0.5, said, average="macro", zero_division=0))}
    return {"macro_f1": float(f1_score(found.label_ids, logits_of(found.predictions).argmax(-1), average="macro"))}


def hard_label_metrics(logits: Any, labels: Any, prefix: str) -> dict[str, float]:
    meter = CalibrationMeter()
    meter.update(torch.as_tensor(logits), torch.tensor(np.array(labels)))
    metrics = meter.compute() | macro_f1(EvalPrediction(np.asarray(logits), np.asarray(labels)))
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def desmoother(trainer: Any) -> Desmoother:
    """For the smoothing that the model was trained with or, where no record says, that of the flags."""
    record = trainer.record
    smoothing, prior = (
        (record.smoothing, record.desmoothing().prior)
        if record.objective
        else (trainer.args.label_smoothing_factor, trainer.prior)
    )
    if not smoothing:
        logger.warning(
            "--desmooth does nothing: the model's smoothing is 0, or unknown. Give --label_smoothing_factor."
        )
    return Desmoother(smoothing or 0.0, prior)


class _WithOwnOutput(torch.utils.data.Dataset):
    """Each row's input, with what the model generated from it as the target."""

    def __init__(self, rows: Any, targets: list[dict[str, list[int]]]) -> None:
        self._rows, self._targets = rows, targets

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._rows[index]
        given = {name: row[name] for name in ("input_ids", "attention_mask", "input_features") if name in row}
        usual = {"attention_mask": [1] * len(row["input_ids"])} if "input_ids" in row else {}
        return usual | given | self._targets[index]


def _sentence_confidence(trainer: Any, rows: Any, generated: Any, forced: int) -> np.ndarray:
    """The geometric mean of the generated tokens' probabilities, under the repair, from a pass that is fed them."""
    targets = [
        after_forced_tokens(tokens[1 : 1 + generated_length(tokens[1:], trainer.model)], tokens[0], forced)
        for tokens in generated
    ]
    # Any other collator may mask a generated token, or make the decoder's input anew.
    collator = PaddingCollator(padding_token(trainer.processing_class, trainer.model))
    repair = trainer.record.calibration.remaining_repair
    scores = trainer.score_rows(_WithOwnOutput(rows, targets), "generated", repair=repair, collator=collator).scores
    return np.array([float((-row.nll.double().mean()).exp()) for row in scores])


def _tokenizer_of(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer if hasattr(tokenizer, "get_vocab") else None


def _token_predictions(rows: list[Scores]) -> Predictions:
    columns = {name: column.numpy() for name, column in concatenated(rows)._asdict().items() if name != "loss"}
    example = np.repeat(np.arange(len(rows)), [len(row.label) for row in rows])
    return Predictions(columns.pop("label"), example=example, **columns)


def _counts_in(rows: Any, tokens: np.ndarray) -> np.ndarray | None:
    if not isinstance(rows, datasets.Dataset) or not {"labels", "input_ids"} & {*rows.column_names}:
        return None
    counts, column = np.zeros(tokens.max() + 1, np.int64), "labels" if "labels" in rows.column_names else "input_ids"
    for batch in rows.select_columns(column).with_format("arrow").iter(10_000):
        seen = batch[column].combine_chunks().flatten().to_numpy()
        counts += np.bincount(seen[(seen >= 0) & (seen < len(counts))], minlength=len(counts))
    return counts[tokens]


def _spellings(tokenizer: Any, tokens: np.ndarray) -> dict[int, str]:
    """Each token as it reads inside a text. Alone, many would lose their leading space."""
    lead = tokenizer("a", add_special_tokens=False).input_ids
    skip, known = len(tokenizer.decode(lead)), [int(token) for token in np.unique(tokens) if token < len(tokenizer)]
    spelled = tokenizer.batch_decode([[*lead, token] for token in known])
    return {token: text[skip:] for token, text in zip(known, spelled, strict=True)}
