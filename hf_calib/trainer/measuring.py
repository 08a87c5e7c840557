"""What follows training, for a recipe and for `save_report` alike: predict each split, fit, and finish the run."""

import copy
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
from datasets import Dataset

from hf_calib.calibration.drift import FEWEST_FAMILIAR_ROWS, MahalanobisDetector
from hf_calib.calibration.evidence import Repeats
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import PREFIXES, Results
from hf_calib.calibration.thresholds import OutOfReach
from hf_calib.errors import InputError, show
from hf_calib.io.run_predictions import write_run_predictions
from hf_calib.metrics.duplicates import Fingerprint
from hf_calib.metrics.meter import concatenated
from hf_calib.metrics.predictions import ARROW, DIRECTION, OTHER_CLASS, Predictions
from hf_calib.modeling import ranks
from hf_calib.modeling.features import SeenStates, get_encoder
from hf_calib.outputs.text import Translations
from hf_calib.reporting.page import Section
from hf_calib.runs.fitting import check_out_of_scope, fit
from hf_calib.runs.run import Extras, Run
from hf_calib.tasks.generation import Generation, spellings
from hf_calib.tasks.rules import with_unfamiliar
from hf_calib.tasks.runner import Preprocessed, Split
from hf_calib.tasks.seq2seq import Seq2Seq
from hf_calib.tasks.task import Task, predict_rows
from hf_calib.trainer.baselines import Baseline, TrainerData, cheap_baseline
from hf_calib.trainer.screening import fitted_detector, input_features, with_uses
from hf_calib.trainer.setup import TrainerRunner
from hf_calib.types import Examples, Json, Processor

logger = logging.getLogger(__name__)


@dataclass
class ReportDraft:
    """What is known of a run's report until it is written.

    Attributes:
        figures: They go into `all_results.json`.
        sections: They are added to the page.
        repeats: The validation rows that recur, where a recipe has found them in its tables.
        training: The fingerprints of the rows that the model was trained on, where those are known.
        states: What the final backbone made of the inputs that it has read.
        held_a_repair: The weights held one before they were measured.
        views: The test split under other probabilities, which the final weights can no longer give.
    """

    task: Task
    splits: Mapping[str, Split]
    request: Request
    figures: Json = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    repeats: Repeats | None = None
    training: list[Fingerprint] | None = None
    baseline: Baseline | None = None
    states: SeenStates = field(default_factory=SeenStates)
    held_a_repair: bool = False
    views: dict[str, Predictions] = field(default_factory=dict)

    @property
    def reported_split(self) -> str:
        """The test split or, failing that, the validation split. Empty where there is neither."""
        return next((name for name in ("test", "validation") if name in self.splits), "")

    @property
    def has_answers(self) -> bool:
        """Running text has none."""
        return self.task.outputs.keeps_logits or all("reference" in split.texts for split in self.splits.values())

    def check(self) -> None:
        """Refuse, before any long work, a request that these splits cannot serve."""
        self.task.outputs.check_request(self.request)
        if (self.request.max_error is not None or self.request.names_grader) and not self.has_answers:
            raise InputError(
                "--max_error and graders are for answers, and running text has none. "
                "Give prompts with completions, or chats."
            )
        check_out_of_scope(self.task, self.request)


def measure(runner: TrainerRunner, task: Task, split: Split, prefix: str) -> tuple[Predictions, Preprocessed | None]:
    """Predict a split's rows as `predict` would, beside their labels. Also returns the inputs, unless it has none.

    The runner's `metrics` get the figures that the predictions could not give again.
    """
    runner.prefix = prefix
    if task.outputs.keeps_logits:
        given = task.preprocess_split(runner, split)
        predictions = predict_rows(task, runner, given, Repair())
        return replace(predictions, texts={**predictions.texts, **split.texts}, columns=dict(split.columns)), given
    scored = _described(runner, split, _token_scores(runner, split, prefix, Repair()))
    if not isinstance(task, Generation) or "reference" not in scored.texts:
        return scored, None
    given = task.preprocess_split(runner, split)
    written = predict_rows(task, runner, given, runner.record.calibration.remaining_repair)
    predictions = task.outputs.beside_scores(scored, written)
    if isinstance(task, Seq2Seq):
        runner.metrics |= _corpus_scores(task, written, split, prefix)
        predictions.about.update(target_language=task.target_language, text_kind=task.name)
        if getattr(task, "directions", None):
            predictions.about["directions"] = sorted({*split.columns[DIRECTION]})
    return predictions, given


def measure_before_training(runner: TrainerRunner, task: Task, split: Split) -> Json:
    metrics = runner.score_rows(split.rows, "before", repair=Repair()).metrics
    if not isinstance(task, Seq2Seq) or not task.generates_before_training:
        return metrics
    written = predict_rows(replace(task, desmooth=False), runner, task.preprocess_split(runner, split), Repair())
    return metrics | _corpus_scores(task, written, split, "before")


def _corpus_scores(task: Seq2Seq, written: Predictions, split: Split, prefix: str) -> Json:
    outputs, references = np.array(written.texts["prediction"], object), np.array(split.texts["reference"], object)
    scores = task.outputs.corpus_scores([*outputs], [*references], task.target_language)
    directions = np.array(split.columns[DIRECTION] if getattr(task, "directions", None) else [])
    for name in np.unique(directions).tolist():
        own = task.outputs.corpus_scores([*outputs[directions == name]], [*references[directions == name]], "")
        scores |= {f"{metric}_{name.replace(ARROW, '_to_')}": own[metric] for metric in ("bleu", "chrf")}
    return {f"{prefix}_{name}": value for name, value in scores.items()}


def _token_scores(runner: TrainerRunner, split: Split, prefix: str, repair: Repair) -> Predictions:
    """The scores of the reference's tokens. Their logits are too large to keep, so they stream through the trainer."""
    scored = runner.score_rows(split.rows, prefix, repair=repair)
    runner.metrics |= scored.metrics
    columns = {name: values.numpy() for name, values in concatenated(scored.scores)._asdict().items() if name != "loss"}
    example = np.repeat(np.arange(len(scored.scores)), [len(row.label) for row in scored.scores])
    return Predictions(columns.pop("label"), example=example, texts={"text": [""] * len(scored.scores)}, **columns)


def _described(runner: TrainerRunner, split: Split, scored: Predictions) -> Predictions:
    """With the split's texts, and each token's spelling and count in training."""
    # A collator that joins packed rows makes each of their documents a row.
    texts = {name: values for name, values in split.texts.items() if len(values) == scored.num_examples}
    counts = _counts_in(runner.setup.train_dataset, scored.labels)
    scored = replace(scored, texts=texts or scored.texts, columns=dict(split.columns), count_in_training=counts)
    tokenizer: Processor = getattr(runner.processor, "tokenizer", runner.processor)
    if not hasattr(tokenizer, "get_vocab"):
        return scored
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
    names = spellings(tokenizer, np.append(scored.labels, scored.predicted))
    return replace(scored, about={"tokenizer": hashlib.sha256(vocabulary).hexdigest()}, class_names=names)


def _counts_in(rows: Examples, tokens: np.ndarray) -> np.ndarray | None:
    if not isinstance(rows, Dataset) or not {"labels", "input_ids"} & {*rows.column_names}:
        return None
    counts, column = np.zeros(tokens.max() + 1, np.int64), "labels" if "labels" in rows.column_names else "input_ids"
    for batch in rows.select_columns(column).with_format("arrow").iter(10_000):
        seen = batch[column].combine_chunks().flatten().to_numpy()
        counts += np.bincount(seen[(seen >= 0) & (seen < len(counts))], minlength=len(counts))
    return counts[tokens]


def add_views(runner: TrainerRunner, draft: ReportDraft, repairs: Mapping[str, Repair]) -> None:
    """Measure the test split under each of these repairs."""
    split = draft.splits["test"]
    for name, repair in repairs.items():
        if draft.task.outputs.keeps_logits:
            draft.views[name] = repair.repaired(_labelled(measure(runner, draft.task, split, "test")[0], split))
        else:
            draft.views[name] = _token_scores(runner, split, f"test_{name}", repair)
            draft.figures |= runner.metrics


def _labelled(predictions: Predictions, split: Split) -> Predictions:
    """Without the rows whose label is hidden. One of a class that the model lacks stays, and is wrong."""
    if OTHER_CLASS not in predictions.texts or OTHER_CLASS in split.texts:
        return predictions
    texts = dict(predictions.texts)
    has_label = np.array(texts.pop(OTHER_CLASS)) == ""
    return replace(predictions, texts=texts).select(np.flatnonzero(has_label))


def measure_splits(runner: TrainerRunner, draft: ReportDraft, run: Run, was_trained: bool) -> Record:
    """Store each split's predictions in the run. Returns the record, with what was fitted to find them."""
    task, setup, record = draft.task, runner.setup, runner.record
    _fit_baseline(runner, draft)
    # The encoder may be called alone, which a sharded model does not allow.
    detects = task.supports_ood_detection and draft.has_answers and not setup.is_split and get_encoder(runner.model)
    measured, inputs = {}, {}
    with draft.states.watching(runner.model) if detects and not setup.args.torch_compile else nullcontext():
        for name in (name for name in PREFIXES if name in draft.splits):
            logger.info(f"Measuring on the {name} data.")
            runner.metrics = {}
            measured[name], inputs[name] = measure(runner, task, draft.splits[name], PREFIXES[name])
            if OTHER_CLASS not in draft.splits[name].texts:  # The trainer's figures leave such rows out.
                draft.figures |= runner.metrics
    if detects:
        detector, distances = _distances(runner, draft, inputs, was_trained)
        record = replace(record, familiarity=detector)
        measured |= {name: with_unfamiliar(measured[name], distances[name], detector) for name in distances}
    for name, predictions in measured.items():
        split = draft.splits[name]
        predictions = _labelled(predictions, split)
        if name == "test":
            predictions = _with_views(runner, draft, predictions)
        if name == "validation" and draft.repeats is not None:
            predictions = with_uses(record, predictions, split, draft.repeats)
        outputs = task.outputs(predictions)
        if (grader := outputs.grader(draft.request, record.calibration)) is not None:
            record = replace(record, calibration=replace(record.calibration, grader=grader))
        with ranks.failing_together():
            if setup.args.process_index == 0:
                _store(run, draft, name, outputs.with_verdicts(grader))
    return record


def _fit_baseline(runner: TrainerRunner, draft: ReportDraft) -> None:
    if not getattr(draft.request, "baseline", True):
        draft.baseline = None
    elif draft.baseline is None and draft.splits and runner.setup.train_dataset is not None:
        try:
            data = TrainerData(runner.setup, {name: split.rows for name, split in draft.splits.items()})
            draft.baseline = cheap_baseline(draft.task.outputs, data, len(draft.task.class_names(runner)))
        except Exception as error:  # The model is trained by now, and must not lose its report to this.
            logger.warning(f"The report has no cheap baseline, since fitting one failed: {error!r:.200}")


def _distances(
    runner: TrainerRunner, draft: ReportDraft, inputs: Mapping[str, Preprocessed | None], was_trained: bool
) -> tuple[MahalanobisDetector | None, dict[str, np.ndarray]]:
    """The detector of unfamiliar inputs, fitted anew if there are rows enough, and each split's distances."""
    for of_rank in ranks.all_gather_object(draft.states.known):
        draft.states.known |= of_rank
    detector, distances = runner.record.familiarity, {}
    if not all(hasattr(split.rows, "__len__") for split in draft.splits.values()):
        return detector, {}
    can_fit = "validation" in inputs and len(draft.splits["validation"].rows) >= FEWEST_FAMILIAR_ROWS
    if detector is None and not can_fit:
        return None, {}
    features = {
        name: input_features(runner, draft.task, given, draft.states) for name, given in inputs.items() if given
    }
    if can_fit and (fitted := fitted_detector(runner, features.get("validation", []), draft.states, was_trained)):
        detector, distances["validation"] = fitted
        distinct = slice(None) if draft.repeats is None else draft.repeats.evidence().distinct
        detector = detector.with_usual_distances(distances["validation"][distinct])
    if detector is None:
        return None, {}
    others = {name: detector.farthest_parts(features[name]) for name in features if name not in distances}
    return detector, distances | others


def _with_views(runner: TrainerRunner, draft: ReportDraft, test: Predictions) -> Predictions:
    """Without logits, the figures under a repair need the model."""
    calibration = runner.record.calibration
    about = {"temperature": draft.figures["temperature"]} if draft.views else {}
    if not draft.task.outputs.keeps_logits and calibration.temperature is not None:
        repairs: dict[str, Repair] = {"calibrated": Temperature(calibration.temperature)}
        about["temperature"] = calibration.temperature
        if (repair := calibration.remaining_repair) not in (Repair(), repairs["calibrated"]):
            repairs["repaired"], about["repair"] = repair, repair.as_json()
        runner.metrics = {}
        add_views(runner, draft, repairs)
    return replace(test, views=draft.views, about=test.about | about)


def _store(run: Run, draft: ReportDraft, name: str, predictions: Predictions) -> None:
    kind = draft.task.outputs
    predictions = replace(predictions, about=predictions.about | {"task": draft.task.name, "kind": kind.kind})
    if draft.baseline is not None:
        about = predictions.about | {"baseline": draft.baseline.name}
        predictions = replace(predictions, baseline=draft.baseline.outputs[name], about=about)
    with run.files.saving("result", "the predictions") as staging:
        write_run_predictions(staging / f"{name}_predictions.parquet", predictions)
        if issubclass(kind, Translations) and "prediction" in predictions.texts:
            text = _on_their_lines(predictions.texts["prediction"], draft.splits[name].lines)
            (staging / f"{name}_{kind.file_name}.txt").write_text(text, encoding="utf-8")


def _on_their_lines(texts: Sequence[str], places: Sequence[int] | None) -> str:
    """A line for each text or, for aligned files, each on the line of its source."""
    places = range(len(texts)) if places is None else places
    lines = [""] * (places[-1] + 1)
    for place, text in zip(places, texts, strict=True):
        lines[place] = " ".join(text.splitlines())
    return "\n".join(lines) + "\n"


def write_report(
    run: Run, draft: ReportDraft, record: Record, history: list[Json]
) -> tuple[Record, Json, bytes | None]:
    """Fit what was asked for, finish the run, and print its summary. Returns its record, figures and diagram."""
    # Read back from the files, so that it is what `hf-calib report` would say of this run.
    predictions = Results.load(run.path, splits=draft.splits).predictions
    results = Results(run.path, record, predictions, draft.figures, history, record.calibration)
    rows = draft.splits[draft.reported_split].rows if draft.reported_split else None
    extras = Extras(draft.sections, pictures=getattr(rows, "opened", None))
    finished = run.finish(draft.task, replace(results, calibration=_fitted(draft, results)), extras)
    show(run.summary(finished))
    return finished.results.record or record, dict(finished.results.figures), finished.diagram


def _fitted(draft: ReportDraft, results: Results) -> Calibration:
    request = copy.copy(draft.request)
    if results.calibration.folded and not draft.held_a_repair:
        request.repair = "auto"  # What was folded may be another repair, if the one asked for could not be.
    try:
        return fit(draft.task, results, request)
    except OutOfReach as error:  # The model is trained by now, and must not lose its report to this.
        rule = request.threshold_rule or results.calibration.threshold_rule
        unmet = replace(results.calibration, threshold=None, threshold_rule=rule, unmet=str(error))
        return fit(draft.task, replace(results, calibration=unmet), Request.from_flags(request))
