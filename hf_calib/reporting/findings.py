"""What the figures say, in plain words. A claim is made only where the interval supports it."""

import shlex
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.evidence import TASKS_WITH_NAMES_FOR_INPUTS
from hf_calib.calibration.record import Record
from hf_calib.io.folder import SUSPECTS_NAME
from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.comparison import CANNOT_TELL, Comparison, difference
from hf_calib.metrics.intervals import Estimate, wilson_bounds
from hf_calib.metrics.names import SMALL_ERROR, better, in_words, metric_title, percent
from hf_calib.metrics.predictions import OTHER_CLASS
from hf_calib.reporting.analysis import Analysis, Metrics
from hf_calib.reporting.outcomes import FEWEST_IN_SLICE, AbstentionOutcome, SetsOutcome
from hf_calib.reporting.page import Finding
from hf_calib.reporting.suspects import suspects_in_words
from hf_calib.reporting.tables import printable

# A range of probabilities that is surely off by this much misleads, however few rows fall in it.
_LARGE_GAP, _SURELY = 0.1, 3.0
_FEWEST_UNITS = 10  # A bootstrap of fewer examples is far too sure of itself.


RETRAIN = "Retrain it with the classes that it lacks. Put these rows and its training rows in all_rows.csv, and run:"
_CLASSIFIER_RECIPES = {"text_classes": "classify-text", "image_classes": "classify-images"}
MISLEADS = "No: its probabilities cannot be trusted as they are."
TEXT_SCORES = {"bleu": ".1f", "rouge_l": ".1f", "wer": ".1%"}  # And how each is written.

Phrase = Callable[[str, str], str]  # From what the model said and what then happened, to a sentence.


class Learning(NamedTuple):
    """Whether a model beats chance. `measure` is what the cheap baseline is compared in, and is written in `form`."""

    has_learned: bool
    verdict: str
    facts: str
    measure: str = "accuracy"
    form: str = ".1%"


def learning_by_accuracy(analysis: Analysis, unit: str) -> Learning:
    metrics = analysis.repaired.metrics
    accuracy, commonest = metrics["accuracy"], metrics["majority_baseline"]
    # With a rare class, a model can rank well and still never beat the commonest label.
    ranks_well = (metrics.get("roc_auc", Estimate()).low or 0) > 0.5
    beats_frequencies = "nll" in metrics and difference(metrics["nll"], metrics["label_entropy"], -1).verdict == "A"
    beats_commonest = difference(accuracy, commonest, 1).verdict == "A"
    has_learned = beats_commonest or ranks_well or beats_frequencies
    is_ahead = (accuracy.value or 0) > (commonest.value or 0)
    if has_learned:
        verdict = "Yes." if is_ahead else "Partly."
    else:
        verdict = "Not clearly: this could be chance." if is_ahead else "No, it did not learn."
    at_threshold = "" if analysis.threshold is None else f" at its threshold of {analysis.threshold:.4g}"
    facts = (
        f"It is right on {in_words(accuracy, '.1%')} of {len(analysis.predictions.labels):,} {unit}{at_threshold}. "
        f"Always naming the commonest one would get {commonest.value:.1%}."
    )
    if beats_frequencies and not beats_commonest:
        facts += " Its NLL, though, is clearly better than that of knowing only how common each answer is."
    if ranks_well and not is_ahead:
        facts += f" But it does rank a positive row above a negative one {metrics['roc_auc'].value:.0%} of the time."
    return Learning(has_learned, verdict, facts)


def learning_in_words(learning: Learning, analysis: Analysis) -> str:
    """Beating chance is no yes where nothing was trained, training gained nothing, or a cheap model does better."""
    results, shipped = analysis.results, analysis.repaired.metrics
    verdict, facts = learning.verdict, learning.facts
    own, baseline = shipped[learning.measure], analysis.raw.metrics.get(f"baseline_{learning.measure}", Estimate())
    if baseline.value is not None:
        facts += f" {beside_baseline(analysis.predictions.about['baseline'], own, baseline, learning.form)}"
    if results.record is not None and not results.was_trained:
        beats = "beats" if learning.has_learned else "does not clearly beat"
        verdict = f"Nothing was trained in this run. It {beats} guessing."
    elif learning.has_learned and _is_no_better_than_before(analysis):
        verdict = "No: it does no better than before training."
    elif learning.has_learned and texts_got_worse(analysis):
        verdict = "Partly: it predicts the references' tokens better, and writes worse texts."
    elif learning.has_learned and loses_to_baseline(learning, analysis):
        verdict = "Less than a cheap baseline did."
    return f"{verdict} {facts}"


def texts_got_worse(analysis: Analysis) -> str:
    """A sentence on the score of the generated texts, if training harmed it."""
    before, now = analysis.results.before_training, analysis.raw.metrics
    for name, form in TEXT_SCORES.items():
        if name in before and name in now and better(name) * ((now[name].value or 0) - before[name]) < 0:
            old, new = f"{before[name]:{form}}", f"{now[name].value:{form}}"
            return "" if old == new else f"Training took its {metric_title(name)} from {old} to {new}."
    return ""


def loses_to_baseline(learning: Learning, analysis: Analysis) -> bool:
    own = analysis.repaired.metrics.get(learning.measure, Estimate())
    return difference(own, analysis.raw.metrics.get(f"baseline_{learning.measure}", Estimate()), 1).verdict == "B"


def beside_baseline(features: str, own: Estimate, baseline: Estimate, form: str) -> str:
    verdicts = {"A": "is clearly better", "B": "is clearly worse", CANNOT_TELL: "is not clearly better or worse"}
    verdict = verdicts[difference(own, baseline, 1).verdict]
    return f"Logistic regression on {features} gets {baseline.value:{form}}, and the model {verdict} than that."


def _is_no_better_than_before(analysis: Analysis) -> bool:
    before, now = analysis.results.before_training, analysis.views.get("unrepaired", analysis.raw).metrics
    names = [name for name in ("accuracy", "nll") if name in before and name in now]
    # A thousandth is within the rounding of one way of batching against another.
    return bool(names) and all(
        better(name) * ((now[name].value or 0) - before[name]) <= 1e-3 * before[name] for name in names
    )


def decision_findings(analysis: Analysis, has_learned: bool) -> list[Finding]:
    promised = (
        analysis.abstention if analysis.abstention and analysis.abstention.promise.threshold is not None else None
    )
    return [
        Finding("Which answers need no review?", abstention_in_words(promised) if promised else ""),
        Finding("Which classes could it be?", _sets(analysis.sets) if analysis.sets else ""),
        Finding("Which labels are worth a second look?", _suspects(analysis) if has_learned else ""),
        Finding(f"Where is it worst, by {analysis.sliced_by}?", _slices(analysis)),
    ]


def _surely_off_by(bins: Reliability) -> np.ndarray:
    """For each bin, the least that its gap can be, allowing for there being many bins. A few rows prove nothing."""
    assert bins.low is not None and bins.high is not None
    low, high = wilson_bounds(np.nan_to_num(bins.accuracy), np.maximum(bins.counts, 1), _SURELY)
    low, high = np.fmin(low, bins.low), np.fmax(high, bins.high)
    least = np.nan_to_num(np.maximum(0, np.maximum(low - bins.confidence, bins.confidence - high)))
    return np.where(bins.counts >= _FEWEST_UNITS, least, 0)


def _example_in_words(measured: Metrics, phrase: Phrase, gap: float) -> str:
    """The bin that is most surely off, or else a full one near 90%. If that hides a clear `gap`, the mean."""
    bins = measured.reliability
    off = _surely_off_by(bins)
    if off.any():
        chosen = (off if off.max() >= _LARGE_GAP else off * np.sqrt(bins.counts)).argmax()
    else:
        is_filled = bins.counts >= min(FEWEST_IN_SLICE, bins.counts.max())
        chosen = np.where(is_filled, np.abs(bins.confidence - 0.9), np.inf).argmin()
    said, happened = percent(bins.confidence[chosen]), percent(bins.accuracy[chosen])
    is_opposite = gap * (bins.confidence[chosen] - bins.accuracy[chosen]) < 0 and not measured.measures.judges_positives
    if gap and (said == happened or is_opposite):
        confidence = measured.metrics["confidence"].value or 0
        return f"On average it is {confidence:.1%} sure, and {confidence - gap:.1%} right."
    return phrase(said, happened)


def trust_in_words(analysis: Analysis, has_learned: bool, phrase: Phrase) -> str:
    measured = analysis.repaired
    gap, ece = measured.metrics["overconfidence"], measured.metrics["ece"]
    error = measured.metrics.get("ece_positive", ece)
    if analysis.predictions.num_examples < _FEWEST_UNITS or error.low is None or error.high is None:
        return "There is too little data to say."
    is_clear = gap.low is not None and gap.high is not None and (gap.low > 0 or gap.high < 0)
    side = f"{'over' if (gap.value or 0) > 0 else 'under'}confident"
    is_small = error.high < SMALL_ERROR
    if _surely_off_by(measured.reliability).max() >= _LARGE_GAP or (error.low > SMALL_ERROR):
        verdict = MISLEADS + (f" It is {side}." if is_clear else "")
    elif not has_learned:
        verdict = "That says little while it has not learned: guessing can be well calibrated too."
    elif is_small:
        verdict = "Yes, on data like this." + (f" It is only slightly {side}." if is_clear else "")
    elif is_clear:
        verdict = f"Roughly: it is somewhat {side}."
    elif error.low > 0:
        verdict = "Roughly: it is right on average, but too high in some ranges and too low in others."
    else:
        verdict = "No miscalibration shows, but there is too little data to rule it out."
    example = _example_in_words(measured, phrase, (gap.value or 0) if is_clear else 0)
    return f"{verdict} {example} {_average_gap_in_words(measured, is_small and verdict.startswith(MISLEADS))}"


def _average_gap_in_words(measured: Metrics, hides_a_large_gap: bool) -> str:
    if "ece_positive" in measured.metrics:
        gap = f"its probability and what happens (ECE, positive class) is {in_words(measured.metrics['ece_positive'])}"
    else:
        gap = f"confidence and being right (ECE) is {in_words(measured.metrics['ece'])}"
    chance = f"a perfect model would show about {measured.ece_of_a_perfect_model:.3f} on this much data"
    hidden = " That average hides it, since few rows get such a probability." if hides_a_large_gap else ""
    return f"The average gap between {gap}; {chance}.{hidden}"


def repair_in_words(analysis: Analysis) -> str:
    """Which repair was fitted, and its effect. `raw` is of the saved weights, so it includes a folded repair."""
    repair, views = analysis.calibration.repair, analysis.views
    extra = f" Desmoothing {_changes(analysis.raw, views['desmoothed'])}." if "desmoothed" in views else ""
    if repair is None and "calibrated" in views:
        return (
            f"A temperature of {analysis.temperature:.3f}, fitted on validation data, "
            f"{_changes(analysis.raw, views['calibrated'])}.{extra}"
        )
    if repair is None:
        return extra.strip()
    if repair.method == "none":
        without_a_trial = (
            "none was asked for"
            if analysis.calibration.was_asked_for
            else "there were too few rows, or too few mistakes, to choose one"
        )
        reason = "no candidate was clearly better on validation rows that it had not seen"
        return f"Nothing: {reason if analysis.calibration.held_out else without_a_trial}.{extra}"
    if analysis.calibration.folded:
        effect = f" It {_changes(views['unrepaired'], analysis.raw)}." if "unrepaired" in views else ""
        return f"The weights hold {repair}, from validation data, and all figures here include it.{effect}"
    if "repaired" not in views:
        return f"The validation data gave {repair}. Its effect is measured only on test data."
    opening = ""
    if "exported" in views:
        opening = (
            f"An export has an ECE of {views['exported'].metrics['ece'].value:.3f}: weights cannot hold the best "
            f"repair, and get {analysis.exported_repair}. What follows holds only for predict on the run itself. "
        )
    return f"{opening}The validation data gave {repair}. It {_changes(analysis.raw, analysis.repaired)}.{extra}"


def _changes(before: Metrics, after: Metrics) -> str:
    def change(name: str) -> str:
        key = "ece_positive" if name == "ece" and "ece_positive" in after.metrics else name
        old, new = before.metrics[key], after.metrics[key]
        verdict = difference(new, old, -1).verdict
        if verdict == CANNOT_TELL:
            return f"takes {name.upper()} from {old.value:.3f} to {new.value:.3f}, which is within noise"
        return f"{'lowers' if verdict == 'A' else 'raises'} {name.upper()} from {old.value:.3f} to {new.value:.3f}"

    return ", and ".join(change(name) for name in ("ece", "nll") if name in after.metrics)


def ranking_in_words(prr: Estimate | None) -> str:
    if prr is None or prr.value is None:
        return ""
    verdict = "Yes." if (prr.low or 0) > 0 else "Not clearly."
    return (
        f"{verdict} Dropping the least confident sentences gains {in_words(prr, '.0%')} of the quality that dropping "
        "the truly worst would (PRR)."
    )


def abstention_in_words(outcome: AbstentionOutcome) -> str:
    promise = outcome.promise
    wrong = "wrong" if promise.min_quality is None else f"below a quality of {promise.min_quality:g}"
    goal = f"at most {100 * promise.max_error:g}% are {wrong}, with {100 * promise.confidence_level:g}% confidence"
    if promise.out_of_scope_share:
        goal += f", even where {promise.out_of_scope_share:.0%} of the rows belong to no class"
    if promise.threshold is None:
        return f"None. {promise.failure()}"
    scope = f" {promise.scope}" if promise.scope else ""
    measured = f", and {in_words(outcome.error, '.1%')} of those are {wrong}" if outcome.accepted.any() else ""
    return (
        f"Those with a {promise.on} of {promise.threshold:.6g} or more, as predict gives it. Of them {goal}, "
        f"if new data is drawn like the validation data.{scope} "
        f"Here that accepts {outcome.accepted.mean():.1%}{measured}."
    )


def _sets(outcome: SetsOutcome) -> str:
    promise = outcome.promise
    by_class = isinstance(promise.threshold, list)
    answer = (
        f"Each row gets a set of classes that holds the true one {100 * promise.requested_coverage:g}% of the time on "
        f"average{', for every class' * by_class}, if new data is drawn like the validation data. Here the sets hold "
        "it for "
        f"{outcome.covered.mean():.1%} and have {outcome.sizes.mean():.2f} classes on average. The worst covered "
        "class is "
        f"{outcome.worst_class!r}, at {in_words(outcome.worst_coverage, '.1%')}."
    )
    if empty := int((outcome.sizes == 0).sum()):
        answer += f" {empty:,} sets are empty: no class is likely enough there."
    if isinstance(promise.threshold, list) and None in promise.threshold:
        answer += f" {promise.threshold.count(None):,} classes had too few validation rows, and are in every set."
    return answer


def _suspects(analysis: Analysis) -> str:
    if not analysis.suspects:
        return ""
    record = analysis.results.record
    is_listed = record is not None and ("name" in record.task or (analysis.results.path / SUSPECTS_NAME).is_file())
    where = f"{SUSPECTS_NAME} lists them" if is_listed else "--suspects FILE writes them out"
    return f"{suspects_in_words(len(analysis.suspects), analysis.predictions.correct)} {where}."


def _slices(analysis: Analysis) -> str:
    if not analysis.slices:
        return ""
    (name, worst), small = (
        next(iter(analysis.slices.items())),
        sum(part.is_too_small for part in analysis.slices.values()),
    )
    if worst.is_too_small:
        return f"Every slice is too small to judge, with fewer than {FEWEST_IN_SLICE} examples."
    answer = f"On {name!r}: it is right on {in_words(worst.metrics['accuracy'], '.1%')} of {worst.examples:,} examples"
    if analysis.sliced_by == "class":
        answer += ". Among the rows of one true class even a perfect model shows a gap, so go by accuracy here."
    else:
        answer += (
            f", at a mean confidence of {worst.metrics['confidence'].value:.1%}. ECE is "
            f"{in_words(worst.metrics['ece'])}."
        )
    return answer + (
        f" Too small to judge, with fewer than {FEWEST_IN_SLICE} examples: {small} of them." if small else ""
    )


def _error_to_ask_for(analysis: Analysis) -> str:
    """A value of --max_error to suggest, where a run promises no error rate yet and could. Otherwise empty."""
    promise, record = analysis.calibration.abstention, analysis.results.record
    if record is None or record.task.get("exported") or (promise is not None and promise.threshold is not None):
        return ""
    if promise is not None:
        # Answers that may mostly be wrong still need a person.
        return f"{promise.lowest_error:g}" if promise.lowest_error and promise.lowest_error < 0.5 else ""
    return _error_within_reach(analysis)


def _error_within_reach(analysis: Analysis) -> str:
    return next((error for error in ("0.05", "0.1") if analysis.calibration.levels.get(error) is not None), "")


def _without(flag: str, flags: Sequence[str]) -> list[str]:
    """`flags` without `flag` and its value."""
    return [word for place, word in enumerate(flags) if flag not in flags[max(0, place - 1) : place + 1]]


def how_to_predict(path: str, record: Record) -> tuple[str, str]:
    """The advice, and its command. `path` is quoted for a shell."""
    reads_files = record.task.get("name") in TASKS_WITH_NAMES_FOR_INPUTS
    new, kind = ("new", "folder") if reads_files else ("new.csv", "table")
    return f"Run it on new data, here in the {kind} {new}:", f"hf-calib predict {path} {new} --output predictions.csv"


def next_step(
    analysis: Analysis, learning: Learning, has_faults: bool, can_fold: bool, flags: Sequence[str]
) -> Finding:
    """What to do next. `has_faults`: it should not be shipped. `can_fold`: weights can hold its repair."""
    record, promise = analysis.results.record, analysis.calibration.abstention
    has_new_classes = any(any(rows.texts.get(OTHER_CLASS, ())) for rows in analysis.results.predictions.values())
    if record is not None and has_new_classes and (has_faults or promise is None) and retraining(record, promise):
        return Finding("What next?", RETRAIN, retraining(record, promise))
    return _next_step(analysis, learning, has_faults, can_fold, flags)


def retraining(record: Record, promise: Abstention | None) -> str:
    """The command that trains a classifier like the record's on all_rows.csv. Empty for a model of another kind."""
    task = record.task
    if task.get("name") not in _CLASSIFIER_RECIPES:
        return ""
    columns = task.get("input_columns") or []
    flags = {
        "train_file": "all_rows.csv",
        "model_name_or_path": task.get("card", {}).get("finetuned_from"),
        "text_column": [*columns, *task.get("joined_columns", ())] if len(columns) == 1 else None,
        "text_pair_column": task.get("pair_column"),
        "group_column": task.get("group_column"),
        **task.get("data_flags", {}),
        "max_error": promise and promise.max_error,
        "output_dir": "runs/retrained",
    }
    words = ["hf-calib", _CLASSIFIER_RECIPES[task["name"]]]
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])] if value else []
    return shlex.join(words)


def _next_step(
    analysis: Analysis, learning: Learning, has_faults: bool, can_fold: bool, flags: Sequence[str]
) -> Finding:
    folder, step = analysis.results.path, partial(Finding, "What next?")
    path = shlex.quote(str(folder))
    if not learning.has_learned and analysis.predictions.num_examples < _FEWEST_UNITS:
        return step("Measure it on more rows: these are too few to show what it has learned.")
    if not learning.has_learned and analysis.results.record is not None and not analysis.results.was_trained:
        return step("Train it on such data, or choose another model, before relying on its confidence.")
    if not learning.has_learned:
        return step("Train for longer, on more data or at another learning rate, before relying on its confidence.")
    if loses_to_baseline(learning, analysis):
        return step("Train for longer, at another learning rate or from another model, before shipping it.")
    if analysis.results.record is not None:
        # A looser promise mends only the fault of one that was out of reach.
        if (error := _error_to_ask_for(analysis)) and (not has_faults or analysis.calibration.abstention):
            asked = shlex.join([*_without("--max_error", flags), "--max_error", error])
            return step("Promise an error rate for the answers that it accepts:", f"hf-calib report {path} {asked}")
        if has_faults:
            return step(
                "Do not ship it as it is: train it further, or calibrate it on more rows like those it will meet."
            )
        if can_fold and analysis.calibration.remaining_repair.method != "none":
            exported = shlex.quote(f"{folder if folder.name not in ('', '..') else folder.resolve()}-export")
            return step("Write weights that hold the repair, for use anywhere:", f"hf-calib export {path} {exported}")
        return step(*how_to_predict(path, analysis.results.record))
    command = f"hf-calib report {path} {shlex.join(flags)}".strip()
    if "--validation" not in flags:
        advice = "Choose a repair on other labelled predictions of the same model, here in validation.csv:"
        return step(advice, f"{command} --validation validation.csv")
    if analysis.guarantees or analysis.predictions.is_grouped or not (error := _error_within_reach(analysis)):
        return step("Get the repair and any thresholds as numbers:", f"{command} --json")
    return step("Find the answers that need no review:", f"{command} --max_error {error}")


def verdicts(comparison: Comparison) -> list[str]:
    lines = []
    openings = {"A": "A is better on", "B": "B is better on", CANNOT_TELL: "Cannot tell which is better on"}
    for verdict, opening in openings.items():
        names = [metric_title(name) for name, found in comparison.metrics.items() if found.verdict == verdict]
        if names:
            lines.append(f"{opening}: {', '.join(names)}.")
    counts = comparison.disagreement
    if "both_right" in counts:
        lines.append(
            f"Only A is right on {counts['only_a_right']:,} targets, and only B on {counts['only_b_right']:,}. "
            f"Both are right on {counts['both_right']:,}, and both wrong on {counts['both_wrong']:,}."
        )
    if "different_translations" in counts:
        lines.append(f"{counts['different_translations']:,} generated texts differ.")
    caution = "The intervals cover the choice of examples. Another training seed may give another result."
    return [*lines, *comparison.notes, caution]


def in_paragraphs(listed: Sequence[Finding]) -> str:
    """A command stays on one line, ready to paste."""
    paragraphs = []
    for finding in listed:
        answer = textwrap.fill(
            printable(finding.answer),
            110,
            initial_indent="  ",
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        command = f"\n    {printable(finding.command)}" if finding.command else ""
        paragraphs.append(f"{printable(finding.question)}\n{answer}{command}")
    return "\n".join(paragraphs)
