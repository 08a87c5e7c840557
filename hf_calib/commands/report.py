"""`hf-calib report`."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.fitting import risks
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.commands import gates
from hf_calib.commands.stored import Stored, check_measuring_flags
from hf_calib.data.prediction_files import read_predictions_or_sentences, run_file
from hf_calib.data.reading import PredictionFormat
from hf_calib.data.writing import check_output
from hf_calib.errors import InputError
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.sentences import Sentences, rejection_ratio
from hf_calib.reporting import findings, summary
from hf_calib.reporting.analysis import Analysis, analyse
from hf_calib.reporting.outcomes import AbstentionOutcome
from hf_calib.reporting.story import Story
from hf_calib.reporting.suspects import suspects_in, write_suspects
from hf_calib.storage.files import json_text, write_text
from hf_calib.storage.folder import RESULTS_NAME, RunFolder


def report(flags: Namespace) -> None:
    path, form, request = flags.predictions, PredictionFormat.from_flags(flags), ThresholdRequest.from_flags(flags)
    check_measuring_flags(flags, path, flags.validation)
    required = [gates.Gate.parse(rule) for rule in flags.require]
    if flags.threshold is not None and (request.threshold_rule or not 0 <= flags.threshold <= 1):
        raise InputError("--threshold must lie in [0, 1], and cannot go with a rule for choosing one.")
    if flags.suspects:
        check_output(
            flags.suspects,
            [path, flags.validation, flags.labels, flags.validation_labels],
            flags.overwrite,
            "--suspects",
        )
    test = read_predictions_or_sentences(path, form)
    if flags.suspects and (isinstance(test, Sentences) or suspects_in(test) is None):
        raise InputError("--suspects needs one class a row, and the probability of every class. Leave it out.")
    if isinstance(test, Sentences):
        content, text = _of_sentences(test, flags, form, request)
    else:
        stored = Stored.of(path, form, flags.validation, flags.validation_labels)
        choices = {"threshold": flags.threshold, "desmooth": flags.desmooth, "by": flags.by}
        analysis = analyse(
            test,
            stored.validation,
            request,
            stored.reserved,
            stored.calibration,
            **choices,
            num_bins=flags.bins,
            seed=flags.seed,
        )
        analysis.notes += stored.caveats(request)
        split = "test" if run_file(path, "test") else "validation" if path.is_dir() else ""
        story = Story.of(path, split, _repeated(flags, form, request))
        is_decision = flags.store or request.wants_guarantee or request.guaranteed or request.repair != "auto"
        passes = all(gate.check(analysis.as_json())["passed"] for gate in required)
        if stored.record and is_decision and not flags.no_store and not passes:
            analysis.notes.append("Nothing was stored in the run, since a --require failed.")
        elif stored.record and is_decision and not flags.no_store:
            _store(path, stored.record, analysis, story, flags)
        elif stored.record and _differs(stored.record.calibration, analysis.calibration):
            analysis.notes.append(
                "The run itself keeps another repair or threshold, which export and predict use. To store this one, "
                "add --store."
            )
        content, text = analysis.as_json(), summary.report_text(analysis, story)
        if flags.suspects:
            write_suspects(flags.suspects, analysis.suspects or [])
            text += (
                f"\n\nWrote the {len(analysis.suspects or []):,} rows that are worth a second look to {flags.suspects}."
            )
        if flags.html:
            from hf_calib.reporting.page import report_page

            write_text(flags.html, report_page(f"Calibration of {path.absolute().name}", analysis, story))
    checked = [gate.check(content) for gate in required]
    print(
        json.dumps(content | ({"gates": checked} if checked else {}), indent=2, allow_nan=False) if flags.json else text
    )
    gates.close(checked)


def _repeated(flags: Namespace, *settings: Any) -> list[str]:
    """The flags that a next command on the same file needs too."""
    given = {"validation": flags.validation, "validation_labels": flags.validation_labels, "threshold": flags.threshold}
    for each in settings:
        given |= {name: value for name, value in vars(each).items() if value != getattr(type(each), name)}
    words = []
    for name, value in given.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [] if value is None else [f"--{name}", *map(str, values)]
    return words


def _differs(stored: Calibration, now: Calibration) -> bool:
    has_other_repair = stored.repair is not None and stored.repair != now.repair
    return (
        has_other_repair
        or stored.label_thresholds != now.label_thresholds
        or (stored.threshold, stored.abstention, stored.sets)
        != (
            now.threshold,
            now.abstention,
            now.sets,
        )
    )


def _store(path: Path, record: Record, analysis: Analysis, story: Story, flags: Namespace) -> None:
    """Keep what was fitted for `export` and `predict`, and bring the figures that rest on it up to date."""
    if flags.positive_label:
        analysis.notes.append("Nothing was stored in the run, since --positive_label may have reordered its classes.")
        return
    before, now, folder = record.calibration, analysis.calibration, RunFolder(path)
    had_promise = before.abstention is not None and before.abstention.threshold is not None
    if (had_promise and (now.abstention is None or now.abstention.threshold is None)) or (before.sets and not now.sets):
        analysis.notes.append("Nothing was stored: the run keeps its earlier guarantee, which export and predict use.")
        return
    prefix = "test" if story.split == "test" else "eval"
    results = {name: value for name, value in story.results.items() if name not in ("abstention", "sets")}
    if now.repair is not None and now.repair != before.repair:
        for name, estimate in analysis.repaired.metrics.items():
            if f"test_repaired_{name}" in results:
                results[f"test_repaired_{name}"] = estimate.value
        results["repair"] = now.repair.method
    with folder.saving("model", "the calibration") as staging:
        replace(record, calibration=now).write(staging)
        if story.results and not folder.is_foreign(RESULTS_NAME):
            (staging / RESULTS_NAME).write_text(json_text(results | analysis.results(prefix)), encoding="utf-8")
    analysis.notes.append(f"This is now stored in {path / 'calibration.json'}, for export and predict.")


def _of_sentences(
    test: Sentences, flags: Namespace, form: PredictionFormat, request: Request
) -> tuple[dict[str, Any], str]:
    """A table of generated sentences' confidence and quality: the JSON and the text."""
    if (
        flags.by
        or request.coverage
        or request.repair != "auto"
        or request.threshold_rule
        or flags.threshold is not None
    ):
        raise InputError(
            "A table of sentences has no probabilities. It takes --max_error, with --min_quality, and --require."
        )
    prr = rejection_ratio(test, Bootstrap(np.arange(len(test.quality)), flags.seed))
    content: dict[str, Any] = {"targets": len(test.quality), "metrics": {"prr": prr.as_json()}}
    answer = findings.sentence_ranking(prr) or "That cannot be said, since all have the same quality."
    listed = [findings.Finding("Does confidence find the bad sentences?", answer)]
    if request.max_error is not None:
        validation = flags.validation and read_predictions_or_sentences(flags.validation, form)
        if not isinstance(validation, Sentences) or request.min_quality is None:
            raise InputError("Here --max_error needs --min_quality, and another such table as --validation.")
        wanted = (request.max_error, request.confidence_level, request.min_quality)
        promise = Abstention.fit(*risks(validation, None, request.min_quality), *wanted)
        outcome = AbstentionOutcome(promise, *risks(test, None, request.min_quality))
        content["abstention"] = outcome.as_json()
        listed.append(findings.Finding("Which sentences need no review?", findings.abstention_in_words(outcome)))
    if flags.html:
        from hf_calib.reporting.page import render, sentence_section

        write_text(flags.html, render(f"Confidence of {flags.predictions.name}", listed, [sentence_section(test)]))
    return content, summary.in_paragraphs(listed)
