"""What a report says of the answers: one status, whether `p_correct` can be trusted, and how much needs no person."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from hf_calib.metrics.answers import ANSWER_TITLES, JudgedAnswers
from hf_calib.metrics.comparison import difference
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.names import SMALL_ERROR, figure, in_words
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.metrics.texts import words_in
from hf_calib.reporting import plots
from hf_calib.reporting.analysis import Analysis, readable_bins
from hf_calib.reporting.findings import RETRAIN, Learning, loses_to_baseline, texts_got_worse
from hf_calib.reporting.outcomes import AbstentionOutcome
from hf_calib.reporting.page import Finding, Section, ShownText
from hf_calib.reporting.tables import Table

READY, LIMITED, NOT_READY = "Ready", "Ready with limits", "Not ready"
_LARGE_ERROR, _FEWEST_ANSWERS, _SHOWN_TEXTS = 0.05, 100, 10
_HELD_BACK = 0.25  # A head that is so much less sure than right has not grown.
_OUT_OF_REACH = "The validation rows do not support even a promise of at most 10% wrong, so review every answer."


def status(analysis: Analysis, faults: list[str], step: Finding) -> Finding:
    """Of what would be shipped. `step` says what to do next."""
    grader = analysis.calibration.grader
    rule = [f"An answer counts as right if {grader}."] if grader else []
    if faults:
        advice = [] if step.command and step.answer != RETRAIN else [step.answer]
        return Finding(NOT_READY, " ".join([*faults, *rule, *advice]), step.command)
    outcome, promised = analysis.abstention, []
    if outcome is not None and outcome.promise.threshold is not None:
        promised = [
            f"{outcome.accepted.mean():.0%} of the {analysis.outputs.noun} need no review, "
            f"with at most {100 * outcome.promise.max_error:g}% of those wrong.",
            *filter(None, [outcome.promise.scope]),
        ]
    limits = _limits(analysis, analysis.judged.get("answers"))
    is_limited = limits or (outcome is not None and outcome.promise.assumes_new_rows)
    return Finding(LIMITED if is_limited else READY, " ".join([*promised, *rule, *limits]), step.command)


def faults_of(analysis: Analysis, learning: Learning) -> list[str]:
    """Why it should not be shipped."""
    faults = _harm_by_training(analysis) + _faults_of_answers(analysis.judged.get("answers"), analysis.abstention)
    if not learning.has_learned:
        return ["It does not clearly beat guessing.", *faults]
    if loses_to_baseline(learning, analysis):
        own = analysis.repaired.metrics[learning.measure].value
        baseline = analysis.raw.metrics[f"baseline_{learning.measure}"].value
        name, form = analysis.predictions.about["baseline"], learning.form
        return [f"Logistic regression on {name} does better: {baseline:{form}} against {own:{form}}.", *faults]
    return faults


def _harm_by_training(analysis: Analysis) -> list[str]:
    """The two signs that a head temperature was the wrong one, or came with the wrong rate."""
    results, metrics = analysis.results, analysis.views.get("unrepaired", analysis.raw).metrics
    if results.record is None or results.record.head_temperature is None or not results.was_trained:
        return []
    accuracy, confidence = metrics["accuracy"], metrics["confidence"].value or 0
    remedy = "Compare with --head_temperature none."
    if (before := results.before_training.get("accuracy", 0)) > (accuracy.high or 1):
        return [f"Training took its accuracy from {before:.1%} to {accuracy.value:.1%}. {remedy}"]
    if confidence < (accuracy.low or 0) - _HELD_BACK and not results.figures.get("kept_frozen_backbone"):
        return [
            f"Its head has barely grown: it is {confidence:.0%} sure and {accuracy.value:.0%} right, so the "
            f"temperature may have cost accuracy. {remedy}"
        ]
    return []


def _faults_of_answers(judged: JudgedAnswers | None, outcome: AbstentionOutcome | None) -> list[str]:
    faults = []
    if judged is not None and judged.metrics["accuracy"].value == 0:
        faults.append(f"None of its {len(judged.p_correct):,} answers is right.")
    if outcome is not None and outcome.promise.threshold is None:
        faults.append(outcome.promise.failure())
    elif outcome is not None and (outcome.error.low or 0) > outcome.promise.max_error:
        faults.append(
            f"The promise fails here: {outcome.error.value:.1%} of the accepted answers are wrong. "
            "These rows are unlike the validation rows."
        )
    if judged is not None and judged.least_error > _LARGE_ERROR:
        faults.append(f"Its answers' chances of being right are off by {judged.metrics['ece'].value:.2f} on average.")
    return faults


def _limits(analysis: Analysis, judged: JudgedAnswers | None) -> list[str]:
    if judged is None:
        return ["Only next tokens were measured, which says little of whole answers."]
    levels = analysis.calibration.levels
    is_out_of_reach = bool(levels) and all(threshold is None for threshold in levels.values())
    conditions = {
        analysis.weak_spots: bool(analysis.weak_spots),
        "Nothing was fitted, since there is no validation data.": not judged.is_fitted,
        "No error rate is promised yet.": analysis.abstention is None and not is_out_of_reach,
        _OUT_OF_REACH: not analysis.abstention and is_out_of_reach,
        "These figures are of the rows that it was calibrated on. Measure it on a test file.": analysis.results.split
        != "test",
        f"{len(judged.p_correct):,} answers are too few to be sure of these figures.": len(judged.p_correct)
        < _FEWEST_ANSWERS,
        texts_got_worse(analysis): bool(texts_got_worse(analysis)),
        "Its p_correct does not clearly tell right answers from wrong ones.": bool(analysis.calibration.grader)
        and not _is_telling(judged),
        "Its answers' chances of being right are somewhat off.": judged.least_error > SMALL_ERROR,
    }
    return [limit for limit, holds in conditions.items() if holds]


def _is_telling(judged: JudgedAnswers) -> bool:
    return difference(judged.metrics["brier"], judged.metrics["constant_brier"], -1).verdict == "A"


def trust_in(judged: JudgedAnswers | None, noun: str, rule: str = "") -> str:
    """`noun` is what is judged, in the plural. `rule` says what counts as right."""
    if judged is None:
        return ""
    metrics, name = judged.metrics, "p_correct" if judged.is_fitted else "confidence"
    error, share = (
        metrics["ece"],
        f"{in_words(metrics['accuracy'], '.1%')} of {len(judged.p_correct):,} {noun} are right",
    )
    if judged.least_error > SMALL_ERROR:
        verdict = "No." if judged.least_error > _LARGE_ERROR else "Roughly."
    else:
        verdict = (
            "Yes, on data like this."
            if (error.high or 1) < 2 * _LARGE_ERROR
            else "No fault shows, but there are too few to be sure."
        )
    use = (
        f"It tells right from wrong with a ROC AUC of {in_words(metrics['roc_auc'], '.2f')}."
        if _is_telling(judged)
        else "It does not clearly tell the right ones from the wrong."
    )
    return (
        f"{verdict} {rule}{share}, at a mean {name} of {metrics['p_correct'].value:.1%}. Its ECE is {in_words(error)}, "
        f"where noise alone would give {judged.ece_of_a_perfect_model:.3f}. {use}"
    )


def answer_findings(
    judged: Mapping[str, JudgedAnswers], noun: str, grader: Grader | None, by_people: bool
) -> list[Finding]:
    word_rule = "people kept it" if by_people else "it lines up with the reference, since there are no word labels"
    return [
        Finding(
            f"Can the chances that it gives whole {noun} be trusted?",
            trust_in(judged.get("answers"), noun, (f"An answer is right if {grader}. " if grader else "")),
        ),
        Finding("And those of its words?", trust_in(judged.get("words"), "words", f"A word is right if {word_rule}. ")),
    ]


def answers_table(judged: Mapping[str, JudgedAnswers], noun: str) -> Table:
    titles = [noun if level == "answers" else level for level in judged]
    rows = [
        [title, *(figure(each.metrics[name].value) for each in judged.values())]
        for name, title in ANSWER_TITLES.items()
    ]
    return [["", *titles], *rows]


def answers_figure(judged: JudgedAnswers, title: str, colour: int = 0) -> Figure:
    bins = judged.bins(readable_bins(len(judged.p_correct), 10)).reliability()
    return plots.reliability_figure({title: bins}, first_colour=colour, xlabel="p_correct")


def answers_section(judged: Mapping[str, JudgedAnswers], noun: str) -> Section:
    diagrams = [
        plots.png(answers_figure(each, noun if level == "answers" else level, number))
        for number, (level, each) in enumerate(judged.items())
    ]
    explanation = "p_correct against the share that was right. On the dashed diagonal, it can be taken at its word."
    return Section(
        f"Whole {noun}", explanation, pictures=diagrams, table=answers_table(judged, noun) if judged else None
    )


def levels_table(levels: Mapping[str, AbstentionOutcome], asked: AbstentionOutcome | None) -> Table:
    outcomes = {outcome.promise.max_error: outcome for outcome in (*levels.values(), *filter(None, [asked]))}
    rows = [
        [
            f"{100 * error:g}%" + (" (promised)" if outcome is asked and outcome.promise.threshold is not None else ""),
            "out of reach" if outcome.promise.threshold is None else f"{outcome.accepted.mean():.0%}",
            "" if outcome.error.value is None else f"{outcome.error.value:.1%}",
        ]
        for error, outcome in sorted(outcomes.items())
    ]
    return [["allowed error", "needs no person", "wrong here"], *rows]


def levels_in_words(levels: Mapping[str, AbstentionOutcome], asked: AbstentionOutcome | None) -> str:
    """One line, of the levels that are within reach."""
    rows = [row for row in levels_table(levels, asked)[1:] if row[1] != "out of reach"]
    shares = "; ".join(f"{share} if {error} may be wrong" for error, share, _ in rows)
    return f"Answers that would need no review: {shares}." if rows else ""


LEVELS_NOTE = "Only a level that is asked for, with --max_error, is a promise."


def texts_section(predictions: Predictions, judged: Mapping[str, JudgedAnswers]) -> Section:
    """The surest wrong outputs, and then the surest right ones."""
    if "answers" not in judged or "prediction" not in predictions.texts:
        return Section("")
    whole, words, texts = judged["answers"], judged.get("words"), predictions.texts
    order = np.lexsort((-whole.p_correct, whole.answers.right))
    wrong = int((~whole.answers.right).sum())
    shown = []
    for row in [*order[: min(wrong, _SHOWN_TEXTS)], *order[wrong:][: _SHOWN_TEXTS // 2]]:
        own = words_in(texts["prediction"][row])
        chances = words.p_correct[words.answers.example == row] if words and words.is_fitted else np.zeros(0)
        shown.append(
            ShownText(
                f"{'Right' if whole.answers.right[row] else 'Wrong'}, at {whole.p_correct[row]:.0%}",
                list(zip(own, chances if len(chances) else np.ones(len(own)), strict=True))[:300],
                {
                    name: texts[name][row][:1000]
                    for name in ("source", "reference", REASON)
                    if texts.get(name) and texts[name][row]
                },
            )
        )
    explanation = "The surest wrong ones come first. A word is shaded the darker, the likelier it is to be wrong."
    return Section("Generated texts", explanation, texts=shown, quotes_rows=True)
