"""What all models of tokens share. Their logits are too large to keep, so a few scores stand for each target."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.desmoothing import Desmoothing
from hf_calib.calibration.repairs.temperature import Temperature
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
from hf_calib.run.fitting import repaired
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import ScoredRows, Scorer
from hf_calib.run.task import Input, Measurement, Split, Task, decoded_columns

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

logger = logging.getLogger(__name__)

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
        return self.from_scores(scorer, split, scorer.score_rows(split.rows, prefix, generate=False))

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
            details["class_names"] = _spellings(tokenizer, np.append(predictions.labels, predictions.predicted))
        return Measurement(scored.metrics, replace(predictions, **details))

    def check(self, request: Request, predictions: Predictions) -> None:
        if request.max_error is not None and predictions.sentences is None:
            raise InputError(
                "--max_error needs classes, or generated sentences with their confidence. For a translation run from "
                "an earlier release, measure it again: give it to the recipe as --model_name_or_path, with --do_train "
                "false."
            )
        super().check(request, predictions)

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

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        return ["A text's confidence ranks it among the others. It is no probability of being right."]


@dataclass
class Generation(Tokens):
    """A model that writes text. Its confidence is the geometric mean of its tokens' repaired probabilities.

    Attributes:
        desmooth: Undo the smoothing when generating with the trained model.
        forced_tokens: How many tokens, such as that of the language, are put before the model's own.
    """

    desmooth: bool = False
    forced_tokens: int = 0
    generation_max_length: int | None = None

    def processors(self, scorer: Scorer) -> list[Any] | None:
        """For the smoothing that the model was trained with or, where no record says, that of the trainer's flags."""
        from hf_calib.calibration.desmoothing import Desmoother

        if not self.desmooth:
            return None
        repair = scorer.record.desmoothing()
        if not scorer.record.objective and hasattr(scorer, "args"):
            repair = Desmoothing(scorer.args.label_smoothing_factor, getattr(scorer, "prior", None))
        if not repair.smoothing:
            logger.warning(
                "--desmooth does nothing: the model's smoothing is 0, or unknown. Give --label_smoothing_factor."
            )
        return [Desmoother(repair.smoothing, repair.prior)]

    def new_tokens(self, scorer: Scorer, rows: Any, generated: np.ndarray) -> list[np.ndarray]:
        """What the model wrote for each row, up to and including its end of sentence."""
        raise NotImplementedError

    def with_own_output(self, row: Mapping[str, Any], start: int, tokens: np.ndarray) -> dict[str, Any]:
        """The row with what the model wrote as its target. `start` is the first token that `generate` returned."""
        raise NotImplementedError

    def texts_and_confidence(
        self, scorer: Scorer, rows: Any, generated: np.ndarray, repair: Repair
    ) -> tuple[list[str], np.ndarray]:
        """The probabilities come from a pass that is fed the generated tokens."""
        from hf_calib.data.collator import PaddingCollator
        from hf_calib.modeling.generation import decoded, padding_token

        written = self.new_tokens(scorer, rows, generated)
        fed = _LazyRows(len(written), lambda row: self.with_own_output(rows[row], generated[row][0], written[row]))
        # Any other collator may mask a generated token, or make the decoder's input anew.
        collator = PaddingCollator(padding_token(scorer.processing_class, scorer.model))
        scores = scorer.score_rows(fed, "generated", repair=repair, collator=collator).scores
        confidence = np.array([float((-row.nll.double().mean()).exp()) for row in scores])
        return decoded(scorer.processing_class, written), confidence

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        rows = [given.row for given in inputs]
        length = (
            {"max_new_tokens": self.max_new_tokens}
            if self.max_new_tokens
            else {"max_length": self.generation_max_length}
        )
        options: dict[str, Any] = {
            "do_sample": False,
            "num_return_sequences": 1,
            "logits_processor": self.processors(scorer),
        }
        generated: Any = scorer.score_rows(rows, generate=True, **options | length).generated
        texts, confidence = self.texts_and_confidence(scorer, rows, generated, repair)
        return [{"prediction": text, "confidence": float(each)} for text, each in zip(texts, confidence, strict=True)]

    def card_notes(self, calibration: Calibration) -> list[str]:
        note = "Its texts were generated with the smoothing undone (`--desmooth`), which `generate` alone does not do."
        notes = [note] if self.desmooth else []
        if calibration.folded and isinstance(repair := calibration.repair, Temperature):
            notes.append(
                f"The weights divide the logits by {repair.temperature:.4g}, which also acts on sampling. To sample as "
                f"before the repair, divide your `temperature` by {repair.temperature:.4g}."
            )
        return notes


class _LazyRows:
    """A recording's features take a megabyte, so each row is made when it is needed."""

    def __init__(self, size: int, make: Callable[[int], dict[str, Any]]) -> None:
        self._size, self._make = size, make

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._make(int(index))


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


def _spellings(tokenizer: Any, tokens: np.ndarray) -> dict[int, str]:
    """Each token as it reads inside a text. Alone, many would lose their leading space."""
    lead = tokenizer("a", add_special_tokens=False).input_ids
    skip, known = len(tokenizer.decode(lead)), [int(token) for token in np.unique(tokens) if token < len(tokenizer)]
    spelled = tokenizer.batch_decode([[*lead, token] for token in known])
    return {token: text[skip:] for token, text in zip(known, spelled, strict=True)}
