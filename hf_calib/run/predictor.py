"""Run a saved model on rows without labels, a batch at a time, and decide as its record says."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_calib.calibration import class_shift
from hf_calib.calibration.record import Calibration
from hf_calib.data.batching import in_batches
from hf_calib.errors import InputError
from hf_calib.io.unlabelled import Inputs
from hf_calib.run.saved import SavedModel
from hf_calib.run.task import Answer, Input, Task

_BATCHES_AT_ONCE = 16  # Sorted by length among themselves, which saves padding.
_NEW_COLUMNS = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "accepted": pa.bool_(),
    "set": pa.list_(pa.string()),
    "reason": pa.string(),
}


Cells = dict[str, Any]


class _Outcome(NamedTuple):
    """What the model said of a row, or else why it said nothing."""

    given: Input | None = None
    output: Any = None
    reason: str = ""


class Predictor:
    def __init__(self, task: Task, saved: SavedModel, calibration: Calibration) -> None:
        self.task, self.saved, self.calibration = task, saved, calibration
        self.counts: Counter[str] = Counter()
        self.notes = list(calibration.notes)
        saved.collator = task.collator(saved)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        unasked = {"accepted": self.calibration.abstention is None, "set": self.calibration.sets is None}
        columns = _NEW_COLUMNS | self.task.answer_columns(self.saved)
        return {name: kind for name, kind in columns.items() if not unasked.get(name)}

    def answers(
        self, inputs: Inputs, adapts_priors: bool = False, shows_progress: bool = False
    ) -> Iterator[list[tuple[Cells, Answer]]]:
        """Each row's cells beside its answer, in order, some rows at a time."""
        if adapts_priors and not self.calibration.class_frequencies:
            raise InputError(
                "--adapt_priors needs a classifier that was measured on validation data, which says how common its "
                "classes were."
            )
        outcomes = self._outcomes(inputs, shows_progress)
        for chunk in self._adapted(inputs, outcomes) if adapts_priors else outcomes:
            yield [(cells, self._answer(outcome)) for cells, outcome in chunk]

    def _chunks(self, inputs: Inputs) -> Iterator[list[tuple[Cells, str]]]:
        rows, batches = inputs.rows(), _BATCHES_AT_ONCE if self.task.role == "text" else 1
        return iter(lambda: list(islice(rows, self.saved.batch_size * batches)), [])

    def _outcomes(self, inputs: Inputs, shows_progress: bool) -> Iterator[list[tuple[Cells, _Outcome]]]:
        with tqdm(
            total=inputs.size, desc="Predicting", unit=" rows", disable=not shows_progress, file=sys.stderr
        ) as bar:
            for chunk in self._chunks(inputs):
                outcomes = [self._read(inputs, cells, fault) for cells, fault in chunk]
                usable = {place: each.given for place, each in enumerate(outcomes) if each.given is not None}
                order = np.array(sorted(usable, key=lambda place: _length(usable[place])), int)
                for places in in_batches(order, self.saved.batch_size):
                    batch = [usable[place] for place in places]
                    outputs = self.task.outputs(self.saved, batch, self.calibration.remaining_repair)
                    for place, given, output in zip(places, batch, outputs, strict=True):
                        is_nan = isinstance(output, np.ndarray) and not np.isfinite(output).all()
                        outcomes[place] = _Outcome(reason="the model gave NaN") if is_nan else _Outcome(given, output)
                    bar.update(len(batch))
                bar.update(len(chunk) - len(usable))
                yield [(cells, outcome) for (cells, _), outcome in zip(chunk, outcomes, strict=True)]

    def _read(self, inputs: Inputs, cells: Cells, fault: str) -> _Outcome:
        cell = inputs.cell_of(cells)
        if fault or cell is None or (isinstance(cell, str) and not cell.strip()):
            return _Outcome(reason=fault or "it is blank")
        others = {name: value for name, value in cells.items() if name != inputs.column}
        try:
            given = self.task.read(self.saved, cell, others, inputs.folder)
        except InputError as error:
            return _Outcome(reason=str(error))
        self.counts["cut"] += given.was_cut
        return _Outcome(given)

    def _answer(self, outcome: _Outcome) -> Answer:
        answer: Answer = {"reason": outcome.reason}
        if outcome.given is not None:
            answer = self.task.answer(self.saved, outcome.given, outcome.output, self.calibration)
        if (abstention := self.calibration.abstention) is not None:
            answer["accepted"] = "confidence" in answer and bool(abstention.accepts(answer["confidence"]))
        self.counts.update(accepted=answer.get("accepted", False), skipped="reason" in answer)
        return answer

    def _adapted(
        self, inputs: Inputs, outcomes: Iterator[list[tuple[Cells, _Outcome]]]
    ) -> Iterator[list[tuple[Cells, _Outcome]]]:
        """Two passes over the file. In between, the probabilities wait on disk."""
        old = np.maximum(np.array(self.calibration.class_frequencies), 1e-12)
        with tempfile.TemporaryFile() as waiting, tempfile.TemporaryFile("w+", encoding="utf-8") as reasons:
            for chunk in outcomes:
                waiting.writelines(each.output.tobytes() for _, each in chunk if not each.reason)
                reasons.writelines(json.dumps(each.reason) + "\n" for _, each in chunk)

            def batches() -> Iterator[np.ndarray]:
                waiting.seek(0)
                while content := waiting.read(old.nbytes * max(1, 1_000_000 // len(old))):
                    yield np.frombuffer(content).reshape(-1, len(old))

            new = class_shift.estimate_frequencies(batches, old) if waiting.tell() else old
            self._note_shift(old, new, waiting.tell() // old.nbytes)
            adapted = (row for probs in batches() for row in class_shift.reweighted(probs, old, new))
            reasons.seek(0)
            for rows in self._chunks(inputs):
                stored = map(json.loads, islice(reasons, len(rows)))
                again = [_Outcome(reason=why) if why else _Outcome(Input(None), next(adapted)) for why in stored]
                yield [(cells, outcome) for (cells, _), outcome in zip(rows, again, strict=True)]

    def _note_shift(self, old: np.ndarray, new: np.ndarray, rows: int) -> None:
        names = self.task.names(self.saved)  # type: ignore[attr-defined]
        moves = ", ".join(
            f"{names[int(label)]!r} from {old[label]:.1%} to {new[label]:.1%}"
            for label in np.argsort(-np.abs(new - old))[:3]
        )
        self.notes.append(
            f"The class frequencies moved by {100 * np.abs(new - old).sum() / 2:.1f} points in all. Most: {moves}."
        )
        if rows < 20 * len(old):
            self.notes.append(f"{rows:,} rows are few for {len(old):,} classes, so much of that may be noise.")
        if self.calibration.abstention or self.calibration.sets or self.calibration.threshold is not None:
            self.notes.append(
                "The thresholds are applied to the adapted probabilities. What they promised was for the old "
                "frequencies, and need not hold."
            )

    def remarks(self, reason_column: str) -> list[str]:
        """What to say once all rows are answered."""
        calibration, abstention = self.calibration, self.calibration.abstention
        repair = calibration.repair or calibration.remaining_repair
        remarks = [f"The confidence includes {repair}."] if repair.method != "none" else []
        if calibration.repair is None and not remarks:
            remarks = ["No repair was ever fitted to this model, so nothing says that its confidence can be trusted."]
        remarks += self.task.remarks(self.saved, calibration)
        if abstention is not None and abstention.threshold is None:
            remarks.append(
                f"No row is accepted, since no threshold can promise an error of {abstention.max_error:g}. "
                f"{abstention.remedy()}"
            )
        elif abstention is not None:
            remarks.append(
                f"{self.counts['accepted']:,} rows are accepted, at a confidence of {abstention.threshold:.6g} or more."
            )
        if skipped := self.counts["skipped"]:
            rows = "1 row has" if skipped == 1 else f"{skipped:,} rows have"
            remarks.append(f"{rows} no prediction. The column {reason_column!r} says why.")
        if cut := self.counts["cut"]:
            remarks.append(f"{cut:,} texts were longer than the model was trained on, and were cut.")
        return remarks + self.notes


def _length(given: Input) -> int:
    return len(given.row.get("input_ids", ())) if isinstance(given.row, dict) else 0
