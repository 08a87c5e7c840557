"""Does the promise still hold? Only labels can show that. Without them, drift is looked for."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hf_calib.calibration.abstention import Abstention, chance_of_so_few, chance_of_so_many, rounded_up, upper_bound
from hf_calib.calibration.drift import FEWEST_TO_JUDGE
from hf_calib.calibration.evidence import Evidence, Repeats
from hf_calib.inference.answering import Answering
from hf_calib.inference.labelling import Truths, sample_to_label
from hf_calib.io.columns import candidates
from hf_calib.metrics.duplicates import Fingerprint
from hf_calib.metrics.graders import Grader, as_verdicts
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.names import in_words
from hf_calib.metrics.predictions import REASON
from hf_calib.outputs.base import Reference
from hf_calib.outputs.classes import NO_CLASS
from hf_calib.reporting.outcomes import weak_spots_in_words
from hf_calib.runs.saved import Chunk, input_fingerprint
from hf_calib.tasks.task import is_blank
from hf_calib.types import Cell, Cells, Json

HOLDS, BROKEN, CANNOT_TELL = "holds", "broken", "cannot tell"
DRIFTED, NO_DRIFT_SEEN = "drifted", "no drift seen"
_BROKEN_LEVEL, _MOST_LABELS = 0.01, 100_000


def _references(answering: Answering, truths: Truths) -> list[Reference | None]:
    """Before the model runs, so that labels of another kind are refused at once."""
    if not truths.are_verdicts:
        return answering.task.references(answering.saved, truths.cells, answering.inputs)
    verdicts = as_verdicts(["0" if is_blank(cell) else cell for cell in truths.cells], str(truths.column))
    return [None if is_blank(cell) else bool(each) for cell, each in zip(truths.cells, verdicts, strict=True)]


@dataclass
class _Labelled:
    """The rows with a label and a prediction. The first two lists go by row, and the others by answer."""

    fingerprints: list[Fingerprint] = field(default_factory=list)
    groups: list[Cell] = field(default_factory=list)
    example: list[int] = field(default_factory=list)
    accepted: list[bool] = field(default_factory=list)
    wrong: list[bool] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)

    def add(
        self,
        answering: Answering,
        chunk: Chunk,
        references: list[Reference | None],
        truths: Truths,
        grader: Grader | None,
    ) -> None:
        """`references` has an entry for each of the chunk's inputs."""
        places = [place for place, each in enumerate(references) if each is not None]
        if not places or chunk.predictions is None:
            return
        calibration = answering.calibration
        outputs = answering.task.outputs(chunk.predictions.select(np.array(places)))
        own = [references[place] for place in places]
        answers, promise, rows = outputs.answers(calibration), calibration.abstention, chunk.answered_rows
        assert answers is not None
        if truths.are_verdicts:
            right = np.array(own, bool)[answers.example]
        else:
            right = outputs.grade(answers, own, grader or calibration.grader).astype(bool)
            for kind, names in outputs.classes_of(answers, own).items():
                self.classes.setdefault(kind, []).extend(names)
        self.example += (answers.example + len(self.fingerprints)).tolist()
        self.accepted += (
            promise.accepts(calibration.scores(answers, promise.on)).tolist() if promise else [False] * len(right)
        )
        self.wrong += (~right).tolist()
        self.fingerprints += [input_fingerprint(chunk.inputs[place]) for place in places]
        self.groups += [answering.group_of(rows[place]) for place in places]

    def errors(self, places: np.ndarray) -> "_Errors":
        accepted = np.array(self.accepted, bool)[places]
        return _Errors(int(np.array(self.wrong, bool)[places][accepted].sum()), int(accepted.sum()))


class _Seen:
    """Counts the refusals and the predicted classes, to say how rows differ once that is clear."""

    def __init__(self, answering: Answering) -> None:
        self._frequencies = answering.calibration.class_frequencies
        self._names = answering.task.class_names(answering.saved)
        self._reasons: Counter[str] = Counter()
        self._predictions: Counter[str] = Counter()

    def add(self, chunk: Chunk, answers: list[Cells]) -> None:
        reasons = () if chunk.predictions is None else chunk.predictions.texts[REASON]
        self._reasons.update(reason.partition("'")[0].strip() for reason in reasons if reason)
        if self._frequencies:
            self._predictions.update(answer["prediction"] for answer in answers if "prediction" in answer)

    def what_else_moved(self) -> list[str]:
        lines = [f"{count:,} rows: {reason}." for reason, count in self._reasons.most_common(3)]
        if (old := self._frequencies) and (total := self._predictions.total()):
            new = np.array([self._predictions[self._names[label]] / total for label in range(len(old))])
            grown = int((new - old).argmax())
            lines.append(
                f"The class that grew most is {self._names[grown]!r}, from {old[grown]:.1%} to {new[grown]:.1%}."
            )
        return lines


class _Errors(NamedTuple):
    """Among the accepted answers of a sample."""

    wrong: int
    accepted: int

    @property
    def rate(self) -> float:
        return self.wrong / max(1, self.accepted)

    def estimate(self, independent: int, promise: Abstention | None) -> Estimate:
        """Either bound has the promise's confidence, for so many independent answers."""
        if promise is None or not self.accepted or not independent:
            return Estimate(self.rate if self.accepted else None)
        risk = 1 - promise.confidence_level
        high, right = (
            float(upper_bound(share * independent, independent, risk)) for share in (self.rate, 1 - self.rate)
        )
        return Estimate(self.rate, 1 - right, high)

    def is_clearly_within(self, promise: Abstention, growth: float = 1.0) -> bool:
        p_value = chance_of_so_few(growth * self.wrong, growth * self.accepted, promise.max_error)
        return bool(p_value <= 1 - promise.confidence_level)

    def is_clearly_above(self, error: float, growth: float = 1.0) -> bool:
        return error < 1 and bool(
            chance_of_so_many(growth * self.wrong, growth * self.accepted, error) <= _BROKEN_LEVEL
        )


def check(
    answering: Answering,
    truths: Truths | None,
    training: Callable[[], Sequence[Fingerprint] | None],
    grader: Grader | None = None,
) -> Json:
    """What `hf-calib check --json` prints. Without `truths` it looks only for drift.

    Args:
        training: Gives the fingerprints of the model's training rows, if those are known.
        grader: It takes the place of the calibration's own.
    """
    references = [None] * answering.inputs.size if truths is None else _references(answering, truths)
    truths, labelled, remaining = truths or Truths([]), _Labelled(), iter(references)
    seen = _Seen(answering)
    for chunk in answering.chunks():
        answers = [answering.accepted(answer) for _, answer in answering.answered(chunk)]
        own = [each for answer, each in zip(answers, remaining, strict=False) if "prediction" in answer]
        labelled.add(answering, chunk, own, truths, grader)
        seen.add(chunk, answers)

    known = training() if labelled.fingerprints else None
    evidence = Repeats.among(labelled.fingerprints, known).evidence(labelled.groups if any(labelled.groups) else None)
    promise, moved = answering.calibration.abstention, answering.drift()
    outcome = _outcome(labelled, evidence, promise, moved)
    if outcome["verdict"] == HOLDS:
        outcome |= _what_is_unchecked(answering, outcome["why"], knows_training_rows=known is not None)
    details = seen.what_else_moved() if moved or outcome["verdict"] == BROKEN else []
    with_label = sum(each is not None for each in references)
    notes = _on_the_labels(answering, truths, with_label, labelled, evidence)
    sample = sample_to_label(answering.inputs, promise) if with_label < len(references) else []
    return outcome | {
        "rows": answering.inputs.size,
        "max_error": promise and promise.max_error,
        "label_column": truths.column,
        "accepted": answering.counts["accepted"],
        "moved": [*(moved or ()), *details],
        "notes": notes,
        "new_classes": _new_classes(truths, references),
        "worth_labelling": [
            {"row": number + 1, "input": cell[:300] if isinstance(cell := answering.inputs.cell_of(cells), str) else ""}
            for number, cells in sample
            if references[number] is None
        ],
    }


def _new_classes(truths: Truths, references: Sequence[Reference | None]) -> dict[str, int]:
    """How many rows have each label that is none of a classifier's classes, the commonest first."""
    pairs = zip(truths.cells, references, strict=False)
    return dict(Counter(str(cell) for cell, each in pairs if isinstance(each, int) and each == NO_CLASS).most_common())


def _outcome(labelled: _Labelled, evidence: Evidence, promise: Abstention | None, moved: list[str] | None) -> Json:
    example, needed = np.array(labelled.example, int), None
    independent, new = labelled.errors(evidence.independent(example)), labelled.errors(np.isin(example, evidence.new))
    # Rows that were trained on support nothing, but where they are still wrong, that counts.
    of_all = labelled.errors(np.arange(len(example)))
    by_row = new if new.accepted and new.rate >= of_all.rate else of_all
    verdict = DRIFTED if moved else CANNOT_TELL
    if promise is None:
        why = "This model makes no promise. For one, give --max_error to hf-calib calibrate."
    elif promise.threshold is None:
        why = f"No error of {promise.max_error:g} could be promised, so this model accepts nothing. {promise.remedy()}"
    elif not by_row.accepted:
        verdict, why = by_drift(moved)
    else:
        unit = evidence.unit(example)
        why = _in_words(by_row, independent, promise)
        # Copies may be an accident of the export, so by row only a gross excess counts.
        is_often_wrong = unit in ("row", "distinct input") and by_row.is_clearly_above(1.5 * promise.max_error)
        if independent.is_clearly_above(promise.max_error) or is_often_wrong:
            verdict = BROKEN
        elif independent.is_clearly_within(promise) and by_row.is_clearly_within(promise):
            verdict = HOLDS
        else:
            needed, advice = _what_would_settle(by_row, independent, promise, len(labelled.fingerprints))
            why = f"{why} {advice}"
    return {
        "verdict": verdict,
        "why": why,
        "labelled": len(example),
        "labelled_accepted": by_row.accepted,
        "error": by_row.estimate(independent.accepted, promise).as_json(),
        "labels_needed": needed,
    }


def _what_is_unchecked(answering: Answering, why: str, knows_training_rows: bool) -> Json:
    """What changes in a verdict of `holds` where the rows cannot be shown to be independent, or new."""
    column = answering.task.group_column
    if column and not candidates(answering.inputs.table.header, [column]):
        lack = f"But the promise counts each {column} once, and these rows lack that column."
        return {"verdict": CANNOT_TELL, "why": f"{why} {lack} Add it, and leave it blank if they are independent."}
    if answering.saved.record.objective and not knows_training_rows:
        return {"why": f"{why} That takes it that the model was trained on none of them, which only its run can check."}
    return {}


def _in_words(by_row: _Errors, independent: _Errors, promise: Abstention) -> str:
    facts = (
        f"{in_words(by_row.estimate(independent.accepted, promise), '.1%')} of the {by_row.accepted:,} accepted "
        f"answers with a label are wrong, where at most {100 * promise.max_error:g}% were promised."
    )
    if independent.accepted >= 0.9 * by_row.accepted and abs(independent.rate - by_row.rate) < 0.005:
        return facts
    return f"{facts} Of the new, independent ones, {independent.wrong:,} of {independent.accepted:,} are."


def _what_would_settle(by_row: _Errors, independent: _Errors, promise: Abstention, rows: int) -> tuple[int | None, str]:
    """About how many labelled rows would give a verdict if the error stayed as it is, and that in words."""
    if independent.rate <= promise.max_error < by_row.rate:
        return None, "Review the inputs that recur most."
    if not independent.accepted:
        return None, "None of those is new to the model. Label rows that it was not trained on."
    growth = 1.0
    while (growth := 1.1 * growth) * rows <= _MOST_LABELS:
        holds = independent.is_clearly_within(promise, growth) and by_row.is_clearly_within(promise, growth)
        if holds or independent.is_clearly_above(promise.max_error, growth):
            needed = rounded_up(growth * rows)
            return (
                needed,
                f"That is too close to tell. At this error, about {needed:,} labelled rows in all would settle it.",
            )
    return None, "That is too close to the promise for more labels to settle. Set the promise again on these."


def by_drift(moved: list[str] | None) -> tuple[str, str]:
    """The verdict without labels, and why."""
    if moved is None:
        return CANNOT_TELL, (
            f"Without labels, drift shows only among {FEWEST_TO_JUDGE} distinct rows or more, "
            "for a model that this release calibrated."
        )
    if moved:
        return DRIFTED, "These rows are unlike the validation rows, so the promise does not cover them."
    return NO_DRIFT_SEEN, "These rows look like the validation rows. Only labels can show that the promise holds."


def _on_the_labels(
    answering: Answering, truths: Truths, count: int, labelled: _Labelled, evidence: Evidence
) -> list[str]:
    """`count` rows have a label."""
    if not count:
        if truths.column:
            return [f"The column {truths.column!r} holds no labels."]
        return ["No labels were read. If the rows have some, name their column with --label_column."]
    promise = answering.calibration.abstention
    notes: list[str] = []
    if promise is not None and any(labelled.accepted):
        counted = np.isin(labelled.example, evidence.distinct) & labelled.accepted
        notes += filter(None, [weak_spots_in_words(labelled.classes, np.array(labelled.wrong), counted, promise)])
    elif promise is not None and promise.threshold is not None:
        notes.append("No labelled answer is accepted, so the labels say nothing of the promise.")
    if truths.column:
        notes.append(f"The labels are from the column {truths.column!r}.")
    if trained_on := int(evidence.is_used.sum()):
        notes.append(
            f"{trained_on:,} labelled rows are no evidence, since the model was trained on them, or nearly so."
        )
    if count < answering.inputs.size:
        notes.append(
            f"{count:,} of the {answering.inputs.size:,} rows have a label. The verdict needs those to be a "
            "random sample, and not the ones that looked wrong."
        )
    if answering.task.outputs.several_labels and (
        blank := sum(cell is not None and is_blank(cell) for cell in truths.cells)
    ):
        notes.append(f"{blank:,} blank cells count as rows with none of the labels. Leave out any unlabelled rows.")
    return notes
