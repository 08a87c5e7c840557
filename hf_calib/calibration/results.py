"""All that is known of a run or of bare predictions, and which of its validation rows are evidence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hf_calib.calibration.choosing import Relations, first_equals
from hf_calib.calibration.record import Calibration, Record
from hf_calib.errors import InputError
from hf_calib.io.atomic import read_json
from hf_calib.io.columns import candidates
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.folder import RESULTS_NAME, STATE_NAME
from hf_calib.io.labels import class_key
from hf_calib.io.prediction_files import read_predictions, run_file
from hf_calib.metrics.leakage import row_key
from hf_calib.metrics.predictions import INPUT_KEY, OTHER_CLASS, SMALLEST_PROBABILITY, USED, Predictions
from hf_calib.types import Json, Settings

# The reserved rows are kept from training and from every choice, to set guarantees on.
PREFIXES = {"reserved": "reserved", "validation": "eval", "test": "test"}
FEWEST_TO_FIT = 10
TRAINING, STEERING = "training", "steering"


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
    return uses


def recurring_uses(earlier: Results, texts: Mapping[str, Sequence[str]]) -> dict[int, str]:
    """By row, for those of `texts` that were among a run's validation rows: what its training did with them."""
    known: dict[bytes, str] = {}
    for text, use in zip(inputs_in(earlier.predictions["validation"].texts), uses_of(earlier), strict=True):
        key = row_key(text)
        known[key] = known.get(key) or use
    keys = {row: row_key(text) for row, text in enumerate(inputs_in(texts)) if text}
    return {row: known[key] for row, key in keys.items() if key in known}


def independent_rows(results: Results, split: str = "validation") -> np.ndarray:
    """One row of each input that training never saw."""
    rows, is_used = results.predictions[split], np.array([bool(use) for use in uses_of(results, split)])
    if (inputs := _equal_inputs(rows)) is None:
        return np.flatnonzero(~is_used)
    # At random: copies may disagree in their label, and a sorted file puts one label first.
    shuffled = np.random.default_rng(0).permutation(len(inputs))
    chosen = np.sort(shuffled[np.unique(inputs[shuffled], return_index=True)[1]])
    return chosen[~np.isin(inputs[chosen], inputs[is_used])]


def left_out_in_words(results: Results, above_share: float) -> str:
    """Empty unless more than that share of the validation rows are copies, or were trained on."""
    if (rows := results.predictions.get("validation")) is None:
        return ""
    is_new = np.array([use != TRAINING for use in uses_of(results)])
    inputs = _equal_inputs(rows)
    counted = int(is_new.sum()) if inputs is None else len(np.unique(inputs[is_new]))
    if len(is_new) - counted <= above_share * len(is_new):
        return ""
    causes = {"Seen in training": int((~is_new).sum()), "Repeats of another row's input": int(is_new.sum()) - counted}
    listed = " ".join(f"{cause}: {count:,}." for cause, count in causes.items() if count)
    return f"Only new, different inputs count as evidence: {counted:,} of {len(is_new):,} validation rows. {listed}"


def rows_for_a_repair(texts: Mapping[str, Sequence[str]], count: int) -> np.ndarray:
    """A row that was trained on can sharpen every probability, and a class that the model lacks flatten it."""
    is_known = np.array([not name for name in texts.get(OTHER_CLASS, [""] * count)], bool)
    is_new = is_known & np.array([use != TRAINING for use in texts.get(USED, [""] * count)], bool)
    return np.flatnonzero(is_new if is_new.sum() >= FEWEST_TO_FIT else is_known)


def for_a_repair(rows: Predictions) -> Predictions:
    if OTHER_CLASS not in rows.texts and USED not in rows.texts:
        return rows
    kept = rows_for_a_repair(rows.texts, rows.num_examples)
    return rows if len(kept) == rows.num_examples else rows.select(kept)


def relations_of(rows: Predictions, group_column: str | None = None) -> Relations:
    inputs = _equal_inputs(rows)
    return Relations(_equal_outputs(rows) if inputs is None else inputs, _groups(rows, group_column))


def inputs_in(texts: Mapping[str, Sequence[str]]) -> Sequence[str]:
    return texts.get("input") or texts.get("source") or ()


def _equal_inputs(rows: Predictions) -> np.ndarray | None:
    """None where the inputs are unknown."""
    blank = [""] * rows.num_examples
    texts, keys = inputs_in(rows.texts) or blank, rows.texts.get(INPUT_KEY, blank)
    if not any(texts) and not any(keys):
        return None
    return first_equals(key or (row_key(text) if text else None) for text, key in zip(texts, keys, strict=True))


def _equal_outputs(rows: Predictions) -> np.ndarray:
    """Without the inputs, a copy shows in its three highest probabilities, whatever batch it was in.

    That is too weak a sign to drop a row, but enough to keep it from the fit that judges its twin.
    """
    if rows.probs is None or rows.is_grouped or rows.num_classes < 3:
        return np.arange(rows.num_examples)
    highest = np.sort(np.partition(rows.log_probs(), -3, axis=1)[:, -3:], axis=1)
    _, firsts, kinds = np.unique(highest.round(3), axis=0, return_index=True, return_inverse=True)
    is_saturated = highest[:, 0] <= np.log(SMALLEST_PROBABILITY)
    return np.where(is_saturated, np.arange(len(highest)), firsts[kinds.ravel()])


def _groups(rows: Predictions, column: str | None) -> np.ndarray | None:
    if column is None:
        return None
    if not (matches := candidates(rows.columns, [column])):
        raise InputError(
            f"--group_column: the validation data has no column {column!r}. Found: {', '.join(rows.columns)}."
        )
    return first_equals(class_key(cell) or None for cell in rows.columns[matches[0]])
