"""Run a saved model on rows without labels, a batch at a time, and decide as its record says."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_calib.calibration import class_shift
from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.drift import FEWEST_TO_JUDGE, Drift
from hf_calib.calibration.record import Calibration
from hf_calib.errors import InputError
from hf_calib.io.formats import FileFormat
from hf_calib.io.unlabelled import Inputs
from hf_calib.metrics.answers import log_odds
from hf_calib.metrics.leakage import row_key
from hf_calib.metrics.predictions import INPUT_KEY
from hf_calib.modeling.states import SeenStates, input_in
from hf_calib.run.reasons import UNFAMILIAR
from hf_calib.run.saved import SavedModel
from hf_calib.run.task import ANSWERS, Answer, Input, Task

_BATCHES_AT_ONCE = 16  # Texts are sorted by length among so many, which saves padding.
_MOST_REMEMBERED = 100_000  # Inputs, so that a repeated one counts once toward drift.
_NEW_COLUMNS = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "p_correct": pa.float64(),
    "accepted": pa.bool_(),
    "set": pa.list_(pa.string()),
    "reason": pa.string(),
}

Cells = dict[str, Any]
IS_REPEAT = "is_repeat"


class _Outcome(NamedTuple):
    """What the model said of a row, or else why it said nothing. With an output, `reason` is why it is refused."""

    given: Input | None = None
    output: Any = None
    reason: str = ""
    key: str = ""


def _key_of(given: Input) -> str:
    """Equal for equal inputs: by all that the task read of the row, or else by the pixels or the sound."""
    if given.value is not None:
        return row_key(given.value).hex()
    values = input_in(given.row) if isinstance(given.row, Mapping) else None
    return "" if values is None else row_key(np.asarray(values).tobytes()).hex()


def answer_columns(task: Task, saved: SavedModel, calibration: Calibration) -> dict[str, pa.DataType]:
    unasked = {"accepted": calibration.abstention is None, "set": calibration.sets is None}
    columns = _NEW_COLUMNS | task.answer_columns(saved)
    return {name: kind for name, kind in columns.items() if kind != pa.null() and not unasked.get(name)}


def scores_in(task: Task, answer: Answer, on: str) -> list[float]:
    """For each of its parts, what a threshold is compared with. It is −inf where the answer is refused."""
    parts = task.parts(answer) if "prediction" in answer else []
    return [-np.inf if answer.get("reason") or part.get(on) is None else part[on] for part in parts]


class Answering:
    """One pass over some inputs.

    Attributes:
        threshold: The one that is applied. On a file that has drifted, it is stricter than the promise's.
        moved: What shows that the file has drifted.
    """

    def __init__(
        self, task: Task, saved: SavedModel, calibration: Calibration, inputs: Inputs, shows_progress: bool = False
    ) -> None:
        self.task, self.saved, self.calibration, self.inputs = task, saved, calibration, inputs
        self._shows_progress = shows_progress
        self.counts: Counter[str] = Counter()
        self.notes = list(calibration.notes)
        self.threshold = calibration.abstention.threshold if calibration.abstention else None
        self.moved: list[str] = []
        self.drift = Drift(calibration.curve, calibration.out_of_scope_share) if calibration.curve else None
        self._seen: set[str] = set()

    def decided(self, adapts_priors: bool = False, tightens: bool = True) -> Iterator[list[tuple[Cells, Answer]]]:
        """Each row's cells beside its answer, in order, some rows at a time."""
        answered = self._adapted() if adapts_priors else self.undecided()
        if tightens and self.threshold is not None and self.drift and self.inputs.size >= FEWEST_TO_JUDGE:
            answered = self._after_all_are_seen(answered)
        for chunk in answered:
            yield [(cells, self.accepted(answer)) for cells, answer in chunk]

    def undecided(self) -> Iterator[list[tuple[Cells, Answer]]]:
        for chunk in self._outcomes():
            yield [(cells, self._watched(self._answer(outcome))) for cells, outcome in chunk]

    def _chunks(self) -> Iterator[list[tuple[Cells, str]]]:
        rows, size = self.inputs.rows(), self.saved.most_rows * (_BATCHES_AT_ONCE if self.task.role == "text" else 1)
        return iter(lambda: list(islice(rows, size)), [])

    def _outcomes(self) -> Iterator[list[tuple[Cells, _Outcome]]]:
        shown = (
            tqdm(total=self.inputs.size, desc="Predicting", unit=" rows", file=sys.stderr)
            if self._shows_progress
            else None
        )
        with shown or nullcontext():
            for chunk in self._chunks():
                outcomes = [self._read(cells, fault) for cells, fault in chunk]
                usable = {place: each.given for place, each in enumerate(outcomes) if each.given is not None}
                for place, outcome in zip(usable, self._run([*usable.values()]) if usable else (), strict=True):
                    outcomes[place] = outcome
                if shown is not None:
                    shown.update(len(chunk))
                yield [(cells, outcome) for (cells, _), outcome in zip(chunk, outcomes, strict=True)]

    def _read(self, cells: Cells, fault: str) -> _Outcome:
        cell = self.inputs.cell_of(cells)
        if fault or cell is None or (isinstance(cell, str) and not cell.strip()):
            return _Outcome(reason=fault or "it is blank")
        others = {name: value for name, value in cells.items() if name != self.inputs.column}
        try:
            return _Outcome(self.task.read(self.saved, cell, others, self.inputs.folder))
        except InputError as error:
            return _Outcome(reason=str(error))

    def _run(self, batch: list[Input]) -> list[_Outcome]:
        familiarity, reasons = (
            self.saved.record.familiarity,
            [self.task.input_fault(self.saved, given) for given in batch],
        )
        seen = SeenStates()
        with seen.watching(self.saved.model) if familiarity else nullcontext():
            outputs = self.task.outputs(self.saved, batch, self.calibration.remaining_repair)
        if familiarity:
            found = (seen.of(np.asarray(input_in(given.row))[None])[0] for given in batch)
            states = {place: state for place, state in enumerate(found) if state is not None}
            distances = familiarity.distances(np.stack(list(states.values()))) if states else np.zeros(0)
            for place, distance in zip(states, distances, strict=True):
                reasons[place] = reasons[place] or UNFAMILIAR * bool(distance > familiarity.limit)
        return [
            _Outcome(reason="the model gave NaN")
            if isinstance(output, np.ndarray) and not np.isfinite(output).all()
            else _Outcome(given, output, reason, _key_of(given))
            for given, output, reason in zip(batch, outputs, reasons, strict=True)
        ]

    def _answer(self, outcome: _Outcome) -> Answer:
        if outcome.given is None:
            return {"reason": outcome.reason}
        answer = self.task.answer(self.saved, outcome.given, outcome.output, self.calibration)
        own, answer[INPUT_KEY] = answer.get("reason"), outcome.key
        answer["reason"] = (own or outcome.reason if outcome.reason == UNFAMILIAR else outcome.reason or own) or None
        if "p_correct" not in answer and self.task.keeps_logits:
            correctness = self.calibration.correctness.get(ANSWERS, Correctness())
            answer["p_correct"] = float(correctness.chance({"confidence": log_odds(answer["confidence"])}))
        return answer

    def _watched(self, answer: Answer) -> Answer:
        """It notes whether this pass has met the input before."""
        key = answer.get(INPUT_KEY)
        answer[IS_REPEAT] = key in self._seen
        if key and len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(key)
        if self.drift is not None and self.inputs.size > 1 and not answer[IS_REPEAT]:
            for score in scores_in(self.task, answer, self.calibration.score_name):
                self.drift.add(score)
        return answer

    def accepted(self, answer: Answer) -> Answer:
        """With `accepted`, and the reason where it is not."""
        promise, has_prediction = self.calibration.abstention, "prediction" in answer
        self.counts.update(skipped=not has_prediction, refused=has_prediction and bool(answer.get("reason")))
        if promise is None:
            return answer
        parts = self.task.parts(answer) if has_prediction else []
        for part, score in zip(parts, scores_in(self.task, answer, promise.on), strict=True):
            part["accepted"] = self.threshold is not None and bool(score >= self.threshold)
            self.counts.update(accepted=part["accepted"], answers=1)
        if answer.setdefault("accepted", False) is False and answer in parts and not answer["reason"]:
            answer["reason"] = (
                "nothing could be promised"
                if self.threshold is None
                else f"its {promise.on} is below {self.threshold:.6g}"
            )
        return answer

    def _after_all_are_seen(
        self, answered: Iterable[list[tuple[Cells, Answer]]]
    ) -> Iterator[list[tuple[Cells, Answer]]]:
        """The answers wait on disk, since drift shows only in the whole file."""
        assert self.drift is not None and self.calibration.abstention is not None
        with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for chunk in answered:
                waiting.writelines(json.dumps(answer, default=_plain) + "\n" for _, answer in chunk)
            self.moved = self.drift.findings()
            if self.moved:
                self.threshold = self.drift.tightened(self.calibration.abstention)
            yield from self._beside_their_cells(waiting, lambda answer: answer)

    def _beside_their_cells(
        self, waiting: IO[str], answer_of: Callable[[Any], Answer]
    ) -> Iterator[list[tuple[Cells, Answer]]]:
        waiting.seek(0)
        for rows in self._chunks():
            yield [(cells, answer_of(json.loads(next(waiting)))) for cells, _ in rows]

    def _adapted(self) -> Iterator[list[tuple[Cells, Answer]]]:
        """Two passes over the file. In between, the probabilities wait on disk."""
        if not self.calibration.class_frequencies:
            raise InputError(
                "--adapt_priors needs a classifier that was measured on validation data, which says how common its "
                "classes were."
            )
        old = np.maximum(np.array(self.calibration.class_frequencies), 1e-12)
        with tempfile.TemporaryFile() as probabilities, tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for chunk in self._outcomes():
                probabilities.writelines(each.output.tobytes() for _, each in chunk if each.given is not None)
                waiting.writelines(
                    json.dumps([each.given is not None, each.reason, each.key]) + "\n" for _, each in chunk
                )

            def batches() -> Iterator[np.ndarray]:
                probabilities.seek(0)
                while content := probabilities.read(old.nbytes * max(1, 1_000_000 // len(old))):
                    yield np.frombuffer(content).reshape(-1, len(old))

            new = class_shift.estimate_frequencies(batches, old) if probabilities.tell() else old
            self._note_shift(old, new, probabilities.tell() // old.nbytes)
            pairs = (
                pair for probs in batches() for pair in zip(probs, class_shift.reweighted(probs, old, new), strict=True)
            )

            def answer_of(stored: tuple[bool, str, str]) -> Answer:
                return self._reweighted(*next(pairs), *stored[1:]) if stored[0] else {"reason": stored[1]}

            for answered in self._beside_their_cells(waiting, answer_of):
                yield [(cells, self._watched(answer)) for cells, answer in answered]

    def _reweighted(self, before: np.ndarray, after: np.ndarray, reason: str, key: str) -> Answer:
        """A recall, and a coverage for each class, hold however common the classes are. So those decisions stay."""
        rule, sets = self.calibration.threshold_rule, self.calibration.sets
        earlier, answer = (self._answer(_Outcome(Input(None), probs, reason, key)) for probs in (before, after))
        if rule is not None and rule.min_recall and earlier["prediction"] != answer["prediction"]:
            answer |= {
                "prediction": earlier["prediction"],
                **dict.fromkeys(("confidence", "p_correct"), 1 - answer["confidence"]),
            }
        return answer | {"set": earlier["set"]} if sets is not None and isinstance(sets.threshold, list) else answer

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
                "A promised recall, or a coverage for each class, still holds. Any other promise was for the old "
                "frequencies, and need not hold."
            )

    def remarks(self, reason_column: str) -> list[str]:
        """What to say once all rows are answered, the gravest first."""
        calibration, counts = self.calibration, self.counts
        repair = calibration.repair or calibration.remaining_repair
        remarks = self._on_the_promise() + ([f"The confidence includes {repair}."] if repair.method != "none" else [])
        if calibration.repair is None and repair.method == "none":
            remarks += ["No repair was ever fitted to this model, so nothing says that its confidence can be trusted."]
        remarks += self.task.remarks(self.saved, calibration)
        for count, what in (
            (counts["skipped"], "no prediction"),
            (counts["refused"], "a prediction that is never accepted"),
        ):
            if count:
                remarks.append(
                    f"{'1 row has' if count == 1 else f'{count:,} rows have'} {what}. "
                    f"The column {reason_column!r} says why."
                )
        return remarks + self.notes

    def _on_the_promise(self) -> list[str]:
        if (promise := self.calibration.abstention) is None:
            return []
        if promise.threshold is None:
            return [
                f"No row is accepted, since no threshold can promise an error of {promise.max_error:g}. "
                f"{promise.remedy()}"
            ]
        remarks = []
        if self.moved:
            change = (
                "is enough as it is"
                if self.threshold == promise.threshold
                else f"was raised from {promise.threshold:.6g}"
            )
            remarks.append(
                f"This file has drifted, so the promise may not hold. {' '.join(self.moved)} By an estimate, the "
                f"threshold {change}. To know, label some rows and run hf-calib check."
            )
        if self.threshold is None:
            return [*remarks, "No row is accepted."]
        return [
            *remarks,
            f"{self.counts['accepted']:,} of {self.counts['answers']:,} {self.task.noun} are accepted, "
            f"at a {promise.on} of {self.threshold:.6g} or more.",
        ]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def out_of_scope_scores(task: Task, folder: Path, path: Path, form: FileFormat, calibration: Calibration) -> np.ndarray:
    """How sure the model in `folder` is of each row of the file."""
    saved = SavedModel.load(folder)
    task.prepare(saved, None)
    saved.collator = task.collator(saved)
    answering = Answering(task, saved, replace(calibration, curve=None), task.open_inputs(path, None, form))
    answers = (answer for chunk in answering.undecided() for _, answer in chunk if not answer[IS_REPEAT])
    return np.array([score for answer in answers for score in scores_in(task, answer, calibration.score_name)])
