"""Answer a file's rows with a saved model, some at a time, and accept those that its promise covers."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_calib.calibration.drift import FEWEST_TO_JUDGE, Drift, estimate_frequencies, reweighted
from hf_calib.calibration.record import Calibration
from hf_calib.errors import InputError
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.predictions import INPUT_KEY, REASON, Predictions
from hf_calib.outputs.classes import repaired_probs
from hf_calib.reporting.kinds import reporter_for
from hf_calib.runs.saved import Chunk, SavedModel, predicted_chunks, row_chunks
from hf_calib.tasks.runner import Input
from hf_calib.tasks.task import Task
from hf_calib.types import Cells

_MOST_REMEMBERED = 100_000  # Inputs, so that a repeated one counts once toward drift.
_NEW_COLUMNS = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "p_correct": pa.float64(),
    "accepted": pa.bool_(),
    "set": pa.list_(pa.string()),
    "reason": pa.string(),
}
# Beside those, an answer says whether this pass has met its input before, whether a rule refuses it, and what a
# threshold is compared with for each of its parts.
IS_REPEAT, REFUSAL, _SCORES = "is_repeat", "refusal", "scores"

Answered = list[tuple[Cells, Cells]]  # Each row's own cells, beside those of its answer.


def answer_columns(task: Task, saved: SavedModel, calibration: Calibration) -> dict[str, pa.DataType]:
    unasked = {"accepted": calibration.abstention is None, "set": calibration.sets is None}
    columns = _NEW_COLUMNS | task.outputs.columns(task.class_names(saved))
    return {name: kind for name, kind in columns.items() if kind != pa.null() and not unasked.get(name)}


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

    def decided(self, adapts_priors: bool = False, tightens: bool = True) -> Iterator[Answered]:
        """Every row in order, some at a time."""
        answered = self._adapted() if adapts_priors else map(self.answered, self.chunks())
        if tightens and self.threshold is not None and self.drift and self.inputs.size >= FEWEST_TO_JUDGE:
            answered = self._after_all_are_seen(answered)
        for rows in answered:
            yield [(cells, self.accepted(answer)) for cells, answer in rows]

    def chunks(self) -> Iterator[Chunk]:
        bar = tqdm(total=self.inputs.size, desc="Predicting", unit=" rows") if self._shows_progress else None
        with bar or nullcontext():
            for chunk in predicted_chunks(self.task, self.saved, self.inputs, self.calibration.remaining_repair):
                if bar is not None:
                    bar.update(len(chunk.rows))
                yield chunk

    def answered(self, chunk: Chunk) -> Answered:
        """A chunk's answers, not yet accepted or refused."""
        return self._beside_their_rows(chunk, self._answers(chunk, self.calibration))

    def _answers(self, chunk: Chunk, calibration: Calibration) -> list[Cells]:
        """The answer of each row that was not skipped."""
        if chunk.predictions is None:
            return []
        outputs, texts = self.task.outputs(chunk.predictions), chunk.predictions.texts
        answers = outputs.answers(calibration)
        assert answers is not None
        rows = outputs.cells(answers, calibration, [given.value for given in chunk.inputs])
        for row, reason, key in zip(rows, texts[REASON], texts[INPUT_KEY], strict=True):
            row |= {"reason": reason or None, REFUSAL: reason, INPUT_KEY: key, _SCORES: []}
        scores = calibration.scores(answers, calibration.score_name)
        for number, score in zip(answers.example, scores.tolist(), strict=True):
            rows[number][_SCORES].append(score)
        return rows

    def _beside_their_rows(self, chunk: Chunk, answers: list[Cells]) -> Answered:
        remaining = map(self._watched, answers)
        return [
            (cells, {"reason": chunk.skipped[place]} if place in chunk.skipped else next(remaining))
            for place, cells in enumerate(chunk.rows)
        ]

    def _watched(self, answer: Cells) -> Cells:
        """Each different input counts once toward drift."""
        key = answer[INPUT_KEY]
        answer[IS_REPEAT] = key in self._seen
        if key and len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(key)
        if self.drift is not None and self.inputs.size > 1 and not answer[IS_REPEAT]:
            for score in answer[_SCORES]:
                self.drift.add(score)
        return answer

    def accepted(self, answer: Cells) -> Cells:
        """With `accepted`, and the reason where it is not."""
        promise, has_prediction = self.calibration.abstention, "prediction" in answer
        self.counts.update(skipped=not has_prediction, refused=has_prediction and bool(answer["reason"]))
        if promise is None:
            return answer
        if not has_prediction:
            return answer | {"accepted": False}
        for part, score in zip(self.task.outputs.parts(answer), answer[_SCORES], strict=True):
            part["accepted"] = self.threshold is not None and score >= self.threshold
            self.counts.update(accepted=part["accepted"], answers=1)
        if answer.get("accepted") is False and not answer["reason"]:
            answer["reason"] = "nothing could be promised"
            if self.threshold is not None:
                answer["reason"] = f"its {promise.on} is below {self.threshold:.6g}"
        return answer

    def _after_all_are_seen(self, answered: Iterable[Answered]) -> Iterator[Answered]:
        """The answers wait on disk, since drift shows only in the whole file."""
        assert self.drift is not None and self.calibration.abstention is not None
        with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for rows in answered:
                waiting.writelines(json.dumps(answer, default=_plain) + "\n" for _, answer in rows)
            self.moved = self.drift.findings()
            if self.moved:
                self.threshold = self.drift.tightened(self.calibration.abstention)
            waiting.seek(0)
            for chunk in row_chunks(self.task, self.saved, self.inputs):
                yield [(cells, json.loads(next(waiting))) for cells, _ in chunk]

    def _adapted(self) -> Iterator[Answered]:
        """Two passes over the file. In between, the repaired probabilities wait on disk."""
        if not self.calibration.class_frequencies:
            raise InputError(
                "--adapt_priors needs a classifier that was measured on validation data, which says how common its "
                "classes were."
            )
        old = np.maximum(np.array(self.calibration.class_frequencies), 1e-12)
        with tempfile.TemporaryFile() as probabilities, tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for chunk in self.chunks():
                texts = {}
                if chunk.predictions is not None:
                    probabilities.write(repaired_probs(chunk.predictions, self.calibration).tobytes())
                    texts = chunk.predictions.texts
                waiting.write(json.dumps([list(chunk.skipped.items()), texts]) + "\n")

            def batches() -> Iterator[np.ndarray]:
                probabilities.seek(0)
                while content := probabilities.read(old.nbytes * max(1, 1_000_000 // len(old))):
                    yield np.frombuffer(content).reshape(-1, len(old))

            new = estimate_frequencies(batches, old) if probabilities.tell() else old
            self._note_shift(old, new, probabilities.tell() // old.nbytes)
            probabilities.seek(0)
            waiting.seek(0)
            for rows, (skipped, texts) in zip(
                row_chunks(self.task, self.saved, self.inputs), map(json.loads, waiting), strict=True
            ):
                count = len(rows) - len(skipped)
                chunk = Chunk([cells for cells, _ in rows], dict(skipped), [Input(None)] * count, None)
                probs = np.frombuffer(probabilities.read(count * old.nbytes)).reshape(count, len(old))
                yield self._beside_their_rows(chunk, self._reweighted(chunk, probs, texts, old, new) if count else [])

    def _reweighted(
        self, chunk: Chunk, probs: np.ndarray, texts: dict[str, list[str]], old: np.ndarray, new: np.ndarray
    ) -> list[Cells]:
        """A recall, and a coverage for each class, hold however common the classes are. So those decisions stay."""
        calibration = self.calibration.after_folding(self.calibration.remaining_repair)  # `probs` are repaired.
        rule, sets, names = calibration.threshold_rule, calibration.sets, self.task.class_names(self.saved)

        def answers(own: np.ndarray, under: Calibration) -> list[Cells]:
            predictions = Predictions.from_probs(own, np.zeros(len(own), int), class_names=names, texts=texts)
            return self._answers(chunk._replace(predictions=predictions), under)

        shifted = calibration
        if rule is not None and rule.min_recall and calibration.threshold is not None:
            at_threshold = np.array([[1 - calibration.threshold, calibration.threshold]]).clip(0, 1)
            shifted = replace(calibration, threshold=float(reweighted(at_threshold, old, new)[0, 1]))
        rows = answers(reweighted(probs, old, new), shifted)
        if sets is not None and isinstance(sets.threshold, list):
            for row, earlier in zip(rows, answers(probs, calibration), strict=True):
                row["set"] = earlier["set"]
        return rows

    def _note_shift(self, old: np.ndarray, new: np.ndarray, rows: int) -> None:
        names = self.task.class_names(self.saved)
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
        remarks += reporter_for(self.task.outputs).remarks(calibration, self.task.class_names(self.saved))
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
            f"{self.counts['accepted']:,} of {self.counts['answers']:,} {self.task.outputs.noun} are accepted, "
            f"at a {promise.on} of {self.threshold:.6g} or more.",
        ]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
