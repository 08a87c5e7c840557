"""All that is known of a run or of bare predictions, and what training did with its validation rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hf_calib.calibration.evidence import STEERING, TRAINING, Evidence, inputs_in, stored_fingerprints
from hf_calib.calibration.record import Calibration, Record
from hf_calib.errors import InputError
from hf_calib.io.atomic import read_json
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.folder import RESULTS_NAME, STATE_NAME
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.metrics.duplicates import near_duplicates
from hf_calib.metrics.predictions import USED, Predictions
from hf_calib.types import Json, Settings

# The reserved rows are kept from training and from every choice, to set guarantees on.
PREFIXES = {"reserved": "reserved", "validation": "eval", "test": "test"}
TRAINING_ROWS_UNKNOWN = "training_rows_unknown"  # Among the figures, where an export or an older run was calibrated.


@dataclass(frozen=True)
class Results:
    """Bare files have no `record`.

    Attributes:
        predictions: By split: "validation", "reserved" and "test".
        figures: What `all_results.json` holds.
        history: The trainer's log.
    """

    path: Path
    record: Record | None = None
    predictions: Mapping[str, Predictions] = field(default_factory=dict)
    figures: Settings = field(default_factory=dict)
    history: Sequence[Settings] = ()
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def load(cls, path: Path, form: PredictionFormat | None = None, splits: Iterable[str] = PREFIXES) -> "Results":
        """Of a run's folder."""
        record = Record.find(path)
        predictions = {split: read_predictions(file, form) for split in splits if (file := run_file(path, split))}
        history = read_json(path / STATE_NAME).get("log_history", [])
        return cls(path, record, predictions, read_json(path / RESULTS_NAME), history, (record or Record()).calibration)

    def with_validation(self, validation: Predictions | None) -> "Results":
        """With other rows, or another order of classes. The thresholds and any repair outside the weights then go."""
        stored, predictions = self.calibration, dict(self.predictions)
        if validation is not None:
            predictions = {"test": self.shown, "validation": _like(self.shown, validation)}
        held = Calibration(
            repair=stored.repair if stored.folded else None, folded=stored.folded, threshold_rule=stored.threshold_rule
        )
        return replace(self, predictions=predictions, calibration=held)

    def evidence(self, split: str = "validation", group_column: str | None = None) -> Evidence:
        return Evidence.of(self.predictions[split], group_column, uses_of(self, split))

    @property
    def split(self) -> str:
        """The one that is reported on: the test split or, failing that, the validation split. Empty without either."""
        return next((split for split in ("test", "validation") if split in self.predictions), "")

    @property
    def shown(self) -> Predictions:
        return self.predictions[self.split]

    @property
    def was_trained(self) -> bool:
        return bool(self.history) or "train_loss" in self.figures

    @property
    def before_training(self) -> Json:
        return {key.removeprefix("before_"): value for key, value in self.figures.items() if key.startswith("before_")}

    @property
    def training(self) -> str:
        """How the run was trained, in sentences; empty if unknown."""
        return " ".join(filter(None, [self._smoothing, self.head]))

    @property
    def head(self) -> str:
        """Any temperature of the head, and whether the trained weights were kept."""
        said = self.record.head_in_words if self.record else ""
        sentences = [f"Its head was trained with a temperature: {said}."] if said else []
        if self.figures.get("kept_frozen_backbone"):
            sentences.append("The validation data preferred the frozen backbone with its probe, so that was kept.")
        return " ".join(sentences)

    @property
    def _smoothing(self) -> str:
        if self.record is None or not self.record.objective:
            return ""
        objective, smoothing = self.record.objective, self.record.smoothing or 0
        schedule, prior = objective["smoothing_schedule"], objective["smoothing_prior"].replace("_", " ")
        if schedule == "constant" and not smoothing:
            return "It was trained without label smoothing."
        if schedule == "constant":
            amount = f"ε = {smoothing:g}"
        elif schedule == "auto":
            start = objective["label_smoothing_factor"]
            amount = f"ε was steered by the validation data, began at {start:g} and ended at {smoothing:.3g}"
        else:
            amount = f"ε went from {objective['smoothing_start']:g} to {smoothing:.3g}"
        return f"It was trained with label smoothing toward the {prior} prior: {amount}."


def _like(test: Predictions, validation: Predictions) -> Predictions:
    """With the test data's order of classes, and no more detail than it has."""
    if test.is_grouped != validation.is_grouped or (test.sentences is None) != (validation.sentences is None):
        raise InputError(
            "One of the test and the validation data holds tokens, and the other not. Give predictions of the same "
            "model."
        )
    if test.target_names != validation.target_names:
        raise InputError("The test and the validation data have other labels or tags. Give those of the same model.")
    if test.probs is None or validation.probs is None:
        return replace(validation, probs=None, logits=None)
    validation = validation.in_class_order(test.classes)
    names = [[name.casefold() for name in each.classes] for each in (test, validation)]
    are_named = not any(all(map(str.isdigit, each)) for each in names)
    if test.num_classes != validation.num_classes or (are_named and names[0] != names[1]):
        raise InputError(
            f"The test data has {test.num_classes} classes ({', '.join(test.classes[:5])}) and the validation data "
            f"{validation.num_classes} ({', '.join(validation.classes[:5])}). Give predictions of the same model."
        )
    return validation


def halves(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Steering takes its rows from the first. They depend on the count alone."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[count // 2 :]), np.sort(order[: count // 2])


def uses_of(results: Results, split: str = "validation") -> list[str]:
    """What training did with each row: TRAINING, STEERING or nothing."""
    rows, record = results.predictions[split], results.record
    if USED in rows.texts:
        return rows.texts[USED]
    uses = [""] * rows.num_examples
    if split == "validation" and record is not None and record.objective.get("smoothing_schedule") == "auto":
        for row in halves(rows.num_examples)[0]:  # Any of this half may have steered.
            uses[row] = STEERING
    if split != "test" and "task" in rows.about and (count := results.figures.get("validation_rows_also_in_train")):
        # Before version 4, a run kept only how many it had trained on. They are taken to be those that would help most.
        sizes = np.maximum(np.bincount(rows.units, minlength=len(uses)), 1)
        for row in np.argsort(-np.bincount(rows.units, rows.confidence * rows.correct, len(uses)) / sizes)[:count]:
            uses[row] = TRAINING
    return uses


def recurring_uses(earlier: Results, texts: Mapping[str, Sequence[str]]) -> dict[int, str]:
    """By row, for those of `texts` that were among a run's validation rows: what its training did with them."""
    rows, uses = earlier.predictions["validation"], uses_of(earlier)
    firsts = near_duplicates(stored_fingerprints([*inputs_in(rows.texts), *inputs_in(texts)], rows.about.get("task")))
    known: dict[int, str] = {}
    for first, use in zip(firsts, uses, strict=False):
        known[first] = known.get(first) or use
    return {row: known[first] for row, first in enumerate(firsts[len(uses) :]) if first in known}


def left_out_in_words(results: Results, above_share: float) -> str:
    """Empty unless more than that share of the validation rows are near-duplicates, or were trained on."""
    if "validation" not in results.predictions:
        return ""
    is_new = np.array([use != TRAINING for use in uses_of(results)])
    counted = len(np.unique(results.evidence().relations.inputs[is_new]))
    if len(is_new) - counted <= above_share * len(is_new):
        return ""
    causes = {"Seen in training": int((~is_new).sum()), "Near-duplicates of another row": int(is_new.sum()) - counted}
    listed = " ".join(f"{cause}: {count:,}." for cause, count in causes.items() if count)
    return f"Only new, distinct inputs count as evidence: {counted:,} of {len(is_new):,} validation rows. {listed}"
