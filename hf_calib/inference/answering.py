"""Answer a file's rows with a saved model, some at a time, and accept those that its promise covers."""

import json
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_calib.calibration.drift import FEWEST_TO_JUDGE, Observation, drift_in, estimate_frequencies, reweighted
from hf_calib.calibration.record import Calibration
from hf_calib.errors import InputError
from hf_calib.io.columns import cell_named
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.outputs.classes import repaired_probs
from hf_calib.reporting.kinds import reporter_for
from hf_calib.runs.saved import Chunk, SavedModel, input_fingerprint, predicted_chunks, row_chunks
from hf_calib.tasks.rules import reason_code
from hf_calib.tasks.runner import Input
from hf_calib.tasks.task import Task
from hf_calib.types import Cell, Cells

_MOST_OBSERVED = 5000  # Rows to look for drift in. The validation rows are fewer, so more would show no more.
_NEW_COLUMNS = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "p_correct": pa.float64(),
    "accepted": pa.bool_(),
    "set": pa.list_(pa.string()),
    "reason": pa.string(),
    "reason_code": pa.string(),
}
_SCORES = "scores"  # Beside those, an answer has what a threshold is compared with for each of its parts.
# Why a whole pass accepts nothing, by its code.
_NO_PROMISE, _DRIFT, _ADAPTED = "no_promise", "drift", "adapted_priors"
_WITHHELD = {
    _NO_PROMISE: "nothing could be promised",
    _DRIFT: "these rows have drifted, so the promise does not cover them",
    _ADAPTED: "the promise is not for adapted class frequencies",
}

Answered = list[tuple[Cells, Cells]]  # Each row's own cells, beside those of its answer.


def answer_columns(task: Task, saved: SavedModel, calibration: Calibration) -> dict[str, pa.DataType]:
    unasked = {"accepted": calibration.abstention is None, "set": calibration.sets is None}
    columns = _NEW_COLUMNS | task.outputs.columns(task.class_names(saved))
    return {name: kind for name, kind in columns.items() if kind != pa.null() and not unasked.get(name)}


class Answering:
    """One pass over some inputs.

    Attributes:
        observations: Those of the rows so far or, for a long file, of a random sample.
        moved: What shows that the file has drifted, once `decided` has looked.
    """

    def __init__(
        self, task: Task, saved: SavedModel, calibration: Calibration, inputs: Inputs, shows_progress: bool = False
    ) -> None:
        self.task, self.saved, self.calibration, self.inputs = task, saved, calibration, inputs
        self._shows_progress = shows_progress
        self.counts: Counter[str] = Counter()
        self.notes = list(calibration.notes)
        self.observations: list[Observation] = []
        self.moved: list[str] = []
        self._withheld = _NO_PROMISE if calibration.abstention and calibration.abstention.threshold is None else ""
        self._lots = random.Random(0)

    def decided(self, adapts_priors: bool = False, withholds_on_drift: bool = True) -> Iterator[Answered]:
        """Every row in order, some at a time."""
        promise, sets = self.calibration.abstention, self.calibration.sets
        answered = self._adapted() if adapts_priors else map(self.answered, self.chunks())
        looks_for_drift = self.inputs.size >= FEWEST_TO_JUDGE and not adapts_priors and not self._withheld
        looks_first = looks_for_drift and withholds_on_drift and promise is not None
        for rows in self._after_all_are_seen(answered) if looks_first else answered:
            yield [(cells, self.accepted(answer)) for cells, answer in rows]
        if looks_for_drift and not looks_first and (promise or sets):
            self.moved = self.drift() or []

    def drift(self) -> list[str] | None:
        """What has clearly moved in the rows so far. None where they are too few to tell."""
        return drift_in(
            self.observations, self.calibration.curve, self.calibration.abstention, self.saved.record.familiarity
        )

    def group_of(self, cells: Cells) -> Cell:
        return cell_named(cells, self.task.group_column) if self.task.group_column else None

    def chunks(self) -> Iterator[Chunk]:
        bar = tqdm(total=self.inputs.size, desc="Predicting", unit=" rows") if self._shows_progress else None
        with bar or nullcontext():
            for chunk in predicted_chunks(self.task, self.saved, self.inputs, self.calibration.remaining_repair):
                if bar is not None:
                    bar.update(len(chunk.rows))
                yield chunk

    def answered(self, chunk: Chunk) -> Answered:
        """A chunk's answers, not yet accepted or refused."""
        answers = self._answers(chunk, self.calibration)
        for cells, given, distance, answer in zip(
            chunk.answered_rows, chunk.inputs, chunk.distances, answers, strict=True
        ):
            if self._lots.random() * self.inputs.size < _MOST_OBSERVED:
                seen = Observation(answer[_SCORES], distance, input_fingerprint(given), self.group_of(cells))
                self.observations.append(seen)
        return _beside_their_rows(chunk, answers)

    def _answers(self, chunk: Chunk, calibration: Calibration) -> list[Cells]:
        """The answer of each row that was not skipped."""
        if chunk.predictions is None:
            return []
        outputs, texts = self.task.outputs(chunk.predictions), chunk.predictions.texts
        answers = outputs.answers(calibration)
        assert answers is not None
        rows = outputs.cells(answers, calibration, [given.value for given in chunk.inputs])
        for row, reason in zip(rows, texts[REASON], strict=True):
            row |= {"reason": reason or None, "reason_code": reason_code(reason) if reason else None, _SCORES: []}
        scores = calibration.scores(answers, calibration.score_name)
        for number, score in zip(answers.example, scores.tolist(), strict=True):
            rows[number][_SCORES].append(score)
        return rows

    def accepted(self, answer: Cells) -> Cells:
        """With `accepted`, and the reason where it is not."""
        promise, has_prediction = self.calibration.abstention, "prediction" in answer
        self.counts.update(skipped=not has_prediction, refused=has_prediction and bool(answer["reason"]))
        if promise is None:
            return answer
        if not has_prediction:
            return answer | {"accepted": False}
        for part, score in zip(self.task.outputs.parts(answer), answer[_SCORES], strict=True):
            part["accepted"] = not self._withheld and promise.accepts(score)
            self.counts.update(accepted=part["accepted"], answers=1)
        if self._withheld and not answer["reason"]:
            answer |= {"reason": _WITHHELD[self._withheld], "reason_code": self._withheld}
        elif answer.get("accepted") is False and not answer["reason"]:
            whose = (
                f"the {promise.on} of one of its sentences"
                if promise.accepts(answer.get(promise.on) or 0)
                else f"its {promise.on}"
            )
            answer |= {"reason": f"{whose} is below {promise.threshold:.6g}", "reason_code": "below_threshold"}
        return answer

    def _after_all_are_seen(self, answered: Iterable[Answered]) -> Iterator[Answered]:
        """The answers wait on disk, since drift shows only in the whole file."""
        with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for rows in answered:
                waiting.writelines(json.dumps(answer, default=_plain) + "\n" for _, answer in rows)
            self.moved = self.drift() or []
            self._withheld = _DRIFT if self.moved else ""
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
        self._withheld = self._withheld or _ADAPTED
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
                yield _beside_their_rows(chunk, self._reweighted(chunk, probs, texts, old, new) if count else [])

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
        if sets is not None:
            for row, earlier in zip(rows, answers(probs, calibration), strict=True):
                row["set"] = earlier["set"] if isinstance(sets.threshold, list) else None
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
        if (sets := self.calibration.sets) and not isinstance(sets.threshold, list):
            self.notes.append(
                "No row has a set, since the coverage was for the old frequencies. --sets_by_class is not."
            )
        if (rule := self.calibration.threshold_rule) and rule.min_precision:
            self.notes.append("The precision was promised for the old frequencies, and is not promised here.")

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
            (counts["refused"], "a prediction that is never accepted, however sure the model is"),
        ):
            if count:
                remarks.append(
                    f"{'1 row has' if count == 1 else f'{count:,} rows have'} {what}. "
                    f"The column {reason_column!r} says why."
                )
        return remarks + self.notes

    def _on_the_promise(self) -> list[str]:
        promise, remarks = self.calibration.abstention, []
        if self.moved:
            remarks.append(
                f"These rows have drifted, so no promise covers them. {' '.join(self.moved)} "
                "To learn the error, or to set the promise again, label a sample: "
                "hf-calib check MODEL FILE --to_label sample.csv"
            )
        if promise is None:
            return remarks
        if self._withheld == _NO_PROMISE:
            return [
                f"No row is accepted, since no threshold can promise an error of {promise.max_error:g}. "
                f"{promise.remedy()}"
            ]
        if self._withheld == _DRIFT:
            return [*remarks, "No row is accepted. If labels show that the promise holds here, add --no_tighten."]
        if self._withheld == _ADAPTED:
            return [
                "No row is accepted, since the promise was for the old class frequencies. For a new one, run hf-calib "
                "calibrate on a labelled sample of these rows."
            ]
        return [
            *remarks,
            f"{self.counts['accepted']:,} of {self.counts['answers']:,} {self.task.outputs.noun} are accepted, "
            f"at a {promise.on} of {promise.threshold:.6g} or more.",
        ]


def _beside_their_rows(chunk: Chunk, answers: list[Cells]) -> Answered:
    remaining = iter(answers)
    skipped = {place: {"reason": reason, "reason_code": "unusable_input"} for place, reason in chunk.skipped.items()}
    return [(cells, skipped.get(place) or next(remaining)) for place, cells in enumerate(chunk.rows)]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
