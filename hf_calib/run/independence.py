"""Which validation rows repeat each other, share a group, or were seen in training."""

from collections.abc import Mapping, Sequence

import numpy as np

from hf_calib.calibration.folds import Relations, first_equals
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.io.labels import class_key
from hf_calib.metrics.leakage import row_key
from hf_calib.metrics.predictions import INPUT_KEY, OTHER_CLASS, SMALLEST_PROBABILITY, USED, Predictions
from hf_calib.reporting.results import Results
from hf_calib.run.views import halves

FEWEST_TO_FIT = 10
TRAINING, STEERING = "training", "steering"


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
