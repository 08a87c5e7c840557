"""`hf-calib predict`: run a finished run on rows without labels."""

import json
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit, softmax
from tqdm.auto import tqdm
from transformers.utils.logging import disable_progress_bar

from hf_calib.calibration import class_shift
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import decide
from hf_calib.commands.stored import Stored
from hf_calib.data.columns import names_for
from hf_calib.data.models import takes_several_labels
from hf_calib.data.reading import FileFormat
from hf_calib.data.tagged import Words
from hf_calib.data.unlabelled import Row, Table, open_table
from hf_calib.data.writing import check_output, write_rows
from hf_calib.errors import InputError
from hf_calib.metrics.entities import has_entities, span_confidence, spans_of
from hf_calib.modeling.running import Runner, stored_prefix
from hf_calib.modeling.saved import SavedRun
from hf_calib.reporting.tables import bullets

_BATCHES_AT_ONCE = 16  # Sorted by length among themselves, which saves padding.
_NEW_COLUMNS = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "accepted": pa.bool_(),
    "set": pa.list_(pa.string()),
    "reason": pa.string(),
}
_SPAN = pa.struct(
    {"text": pa.string(), "type": pa.string(), "start": pa.int64(), "end": pa.int64(), "confidence": pa.float64()}
)

Answer = dict[str, Any]


def predict(flags: Namespace) -> None:
    request, form = Request.from_flags(flags), FileFormat.from_flags(flags)
    if flags.batch_size < 1 or (flags.max_new_tokens is not None and flags.max_new_tokens < 1):
        raise InputError("--batch_size and --max_new_tokens must be at least 1.")
    folder, record = SavedRun.open(flags.run)
    check_output(flags.output, [flags.file], flags.overwrite)
    disable_progress_bar()
    run, stored = SavedRun.load(folder, record), Stored.of(folder)
    if run.kind == "other" or run.processor is None:
        raise InputError(
            "predict runs classifiers, language models and models that translate or transcribe, saved with their "
            f"tokenizer or processor. {flags.run} holds a "
            f"{type(run.model).__name__}{' alone' * (run.processor is None)}."
        )
    fitted = replace(stored, calibration=run.record.calibration).fitted(request)
    language = stored.validation.about.get("target_language") if stored.validation else None
    prefix = stored_prefix(run, language) if flags.source_prefix is None else flags.source_prefix
    runner = Runner(run, prefix, flags.max_new_tokens)
    columns = names_for(flags.input_column, runner.usual_columns)
    table = open_table(flags.file, columns, bool(flags.input_column), runner.role, form)
    if run.kind == "tags":
        _check_is_no_conll(table, flags)
    job = _Job(runner, fitted.calibration, table, flags, fitted.notes)
    write_rows(flags.output, job.schema(), job.rows())
    print(
        bullets(
            [f"Wrote {table.size:,} rows to {flags.output}, from the column {table.input_column!r}.", *job.remarks()]
        )
    )


def _check_is_no_conll(table: Table, flags: Namespace) -> None:
    """Each of its lines would be taken for a sentence."""
    cells = [table.input_of(row) for row in islice(table.rows(), 50)]
    ends = [cell.split()[-1] for cell in cells if isinstance(cell, str) and len(cell.split()) > 1]
    if ends and has_entities(ends):
        raise InputError(f"{flags.file} has a word and its tag on each line. To read it so, give it the ending .conll.")


@dataclass
class _Job:
    runner: Runner
    calibration: Calibration
    table: Table
    flags: Namespace
    notes: list[str]
    counts: Counter = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._names = self.runner.class_names or {}
        self._has_several = takes_several_labels(self.runner.run.model)
        self._is_classifier = bool(self._names) and not self._has_several
        self._columns = dict(_NEW_COLUMNS)
        if self._has_several:
            self._columns["prediction"] = pa.list_(pa.string())
            self._columns |= {f"probability_{name}": pa.float64() for name in self._names.values()}
        elif self.runner.run.kind == "tags":
            self._columns["prediction"] = pa.list_(_SPAN)
        if self.flags.adapt_priors and not (self._is_classifier and self.calibration.class_frequencies):
            raise InputError(
                "--adapt_priors needs a classifier that was measured on validation data, which says how common its "
                "classes were."
            )
        unasked = {"accepted": self.calibration.abstention is None, "set": self.calibration.sets is None}
        self._added = {name: self.flags.output_prefix + name for name in self._columns if not unasked.get(name)}
        if taken := [name for name in self._added.values() if name in self.table.schema.names]:
            raise InputError(
                f"{self.flags.file} has a column {taken[0]!r} already. To keep both, add --output_prefix new_."
            )

    def schema(self) -> pa.Schema:
        return pa.schema([*self.table.schema, *((column, self._columns[name]) for name, column in self._added.items())])

    def rows(self) -> Iterator[list[dict[str, Any]]]:
        answered = self._adapted() if self.flags.adapt_priors else self._answered()
        abstention = self.calibration.abstention
        for rows, answers in answered:
            for answer in answers:
                if "probs" in answer:
                    answer |= self._decision(answer["probs"])
                if abstention is not None:
                    answer["accepted"] = "confidence" in answer and bool(abstention.accepts(answer["confidence"]))
                self.counts.update(accepted=answer.get("accepted", False), skipped="reason" in answer)
            yield [
                row.cells | {column: answer.get(name) for name, column in self._added.items()}
                for row, answer in zip(rows, answers, strict=True)
            ]

    def _chunks(self) -> Iterator[list[Row]]:
        rows, batches = self.table.rows(), _BATCHES_AT_ONCE if self.runner.role == "text" else 1
        return iter(lambda: list(islice(rows, self.flags.batch_size * batches)), [])

    def _answered(self) -> Iterator[tuple[list[Row], list[Answer]]]:
        """An answer has a `reason`; or a `prediction` and its `confidence`; or the repaired `probs`."""
        hidden = self.flags.disable_tqdm or not sys.stderr.isatty()
        with tqdm(total=self.table.size, desc="Predicting", unit=" rows", disable=hidden, file=sys.stderr) as bar:
            for rows in self._chunks():
                answers = [self._input_of(row) for row in rows]
                usable = [answer for answer in answers if "input" in answer]
                usable.sort(key=lambda answer: len(answer["input"]) if isinstance(answer["input"], str) else 0)
                for start in range(0, len(usable), self.flags.batch_size):
                    batch = usable[start : start + self.flags.batch_size]
                    for answer, output in zip(batch, self._run([answer.pop("input") for answer in batch]), strict=True):
                        answer |= output
                    bar.update(len(batch))
                bar.update(len(rows) - len(usable))
                yield rows, answers

    def _input_of(self, row: Row) -> Answer:
        cell = self.table.input_of(row)
        if row.fault or cell is None or (isinstance(cell, str) and not cell.strip()):
            return {"reason": row.fault or "it is blank"}
        others = {name: value for name, value in row.cells.items() if name != self.table.input_column}
        try:
            return {"input": self.runner.read(cell, others, self.table.folder)}
        except InputError as error:
            return {"reason": str(error)}

    def _run(self, inputs: Sequence[Any]) -> list[Answer]:
        repair = self.calibration.remaining_repair
        if self._has_several:
            return [*map(self._labels, expit(repair.apply(self.runner.class_logits(inputs))))]
        if self.runner.run.kind == "tags":
            probs_of = [softmax(repair.apply(logits), axis=1) for logits in self.runner.word_logits(inputs)]
            return [*map(self._spans, inputs, probs_of)]
        if self._is_classifier:
            probs = softmax(repair.apply(self.runner.class_logits(inputs)), axis=1)
            return [{"probs": row} if np.isfinite(row).all() else {"reason": "the model gave NaN"} for row in probs]
        return [
            {"reason": f"it has no {self.runner.run.processor.mask_token} to fill"}
            if text is None
            else {"prediction": text[0], "confidence": text[1]}
            for text in self.runner.texts(inputs, repair)
        ]

    def _labels(self, probs: np.ndarray) -> Answer:
        if not np.isfinite(probs).all():
            return {"reason": "the model gave NaN"}
        is_given = probs >= (self.calibration.label_thresholds or 0.5)
        return {
            "prediction": [self._names[int(label)] for label in np.argsort(-probs, kind="stable") if is_given[label]],
            "confidence": float(np.where(is_given, probs, 1 - probs).min()),
            **{f"probability_{name}": float(probs[label]) for label, name in self._names.items()},
        }

    def _spans(self, sentence: Words, probs: np.ndarray) -> Answer:
        if not np.isfinite(probs).all():
            return {"reason": "the model gave NaN"}
        names, spans = [self.runner.run.model.config.id2label[tag] for tag in range(probs.shape[1])], []
        for span in spans_of([names[tag] for tag in probs.argmax(1)]):
            start, end = sentence.places[span.first][0], sentence.places[span.last][1]
            cells = (sentence.text[start:end], span.type, start, end, span_confidence(span, probs, names))
            spans.append(dict(zip(_SPAN.names, cells, strict=True)))
        return {"prediction": spans, "confidence": float(probs.max(1).min())}

    def _decision(self, probs: np.ndarray) -> Answer:
        names, sets = self._names, self.calibration.sets
        decided, confidence = decide(probs[None], self._threshold)
        answer = {"prediction": names[int(decided[0])], "confidence": float(confidence[0])}
        if sets is not None:
            members = np.flatnonzero(sets.members(probs[None])[0])
            if "choices" in self.runner.run.record.task:
                members = members[probs[members] > 0]  # The question lacks the others.
            answer["set"] = [names[int(label)] for label in members[np.argsort(-probs[members], kind="stable")]]
        return answer

    @cached_property
    def _threshold(self) -> float | None:
        return self.calibration.repaired_threshold

    def _adapted(self) -> Iterator[tuple[list[Row], list[Answer]]]:
        """Two passes over the file. In between, the probabilities wait on disk."""
        old = np.maximum(np.array(self.calibration.class_frequencies), 1e-12)
        with tempfile.TemporaryFile() as waiting, tempfile.TemporaryFile("w+", encoding="utf-8") as reasons:
            for _, answers in self._answered():
                waiting.writelines(answer["probs"].tobytes() for answer in answers if "probs" in answer)
                reasons.writelines(json.dumps(answer.get("reason")) + "\n" for answer in answers)

            def batches() -> Iterator[np.ndarray]:
                waiting.seek(0)
                while content := waiting.read(old.nbytes * max(1, 1_000_000 // len(old))):
                    yield np.frombuffer(content).reshape(-1, len(old))

            new = class_shift.estimate_frequencies(batches, old) if waiting.tell() else old
            self._note_shift(old, new, waiting.tell() // old.nbytes)
            adapted = (row for probs in batches() for row in class_shift.reweighted(probs, old, new))
            reasons.seek(0)
            for rows in self._chunks():
                stored = map(json.loads, islice(reasons, len(rows)))
                yield rows, [{"reason": reason} if reason else {"probs": next(adapted)} for reason in stored]

    def _note_shift(self, old: np.ndarray, new: np.ndarray, rows: int) -> None:
        names = self._names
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

    def remarks(self) -> list[str]:
        calibration, abstention = self.calibration, self.calibration.abstention
        repair = calibration.repair or calibration.remaining_repair
        remarks = [f"The confidence includes {repair}."] if repair.method != "none" else []
        if calibration.repair is None and not remarks:
            remarks.append(
                "No repair was ever fitted to this model, so nothing says that its confidence can be trusted."
            )
        if self._has_several:
            remarks.append("A label is given where its probability reaches its own threshold, or ½ if it has none.")
            remarks.append("A row's confidence is that of its least sure yes or no.")
        elif self.runner.run.kind == "tags":
            remarks.append("Each span has its own confidence. A row's is that of its least sure word.")
        elif not self._is_classifier:
            remarks.append("A text's confidence ranks it among the others. It is no probability of being right.")
        if self._threshold is not None:
            remarks.append(
                f"A row is {self._names[1]!r} where that has a probability of {self._threshold:.4g} or more."
            )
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
            remarks.append(f"{rows} no prediction. The column {self._added['reason']!r} says why.")
        if self.runner.truncated:
            remarks.append(f"{self.runner.truncated:,} texts were longer than the model was trained on, and were cut.")
        return remarks + self.notes
