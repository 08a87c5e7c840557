"""All that is known of a run, or of bare files of predictions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_calib.calibration.record import Calibration, Record
from hf_calib.errors import InputError
from hf_calib.io.atomic import read_json
from hf_calib.io.checkpoints import STATE_NAME
from hf_calib.io.folder import RESULTS_NAME
from hf_calib.io.formats import PredictionFormat
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.metrics.predictions import Predictions

# The reserved rows are kept from training and from every choice, to set guarantees on.
PREFIXES = {"reserved": "reserved", "validation": "eval", "test": "test"}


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
    figures: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[Mapping[str, Any]] = ()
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
    def before_training(self) -> dict[str, Any]:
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
