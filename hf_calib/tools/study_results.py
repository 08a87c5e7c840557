"""Measure a study's finished runs from their stored predictions, and write its table and page."""

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.metrics.comparison import FREE_OF_THE_TOKENIZER, check_same_examples, share_tokenizer
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.measures import bootstrap_for
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.seeds import difference_over_seeds, mean_over_seeds
from hf_calib.metrics.table import better
from hf_calib.reporting.results import Results
from hf_calib.reporting.tables import bullets, text_table
from hf_calib.run.views import repaired
from hf_calib.tasks import task_of_results
from hf_calib.tools import study_page as shown
from hf_calib.tools.study_curve import curve_picture
from hf_calib.tools.study_file import Arm, Study
from hf_calib.tools.study_runs import Job, StudyPlan

_CHANGED_BY_TEMPERATURE = ("nll", "perplexity", "brier", "entropy", "confidence", "ece", "mce", "debiased", "overconf")


@dataclass
class _Measured:
    """One run's figures on the test data, by measure and by whether they are after temperature scaling."""

    figures: dict[tuple[str, bool], Estimate]
    test: Predictions
    validation: Predictions
    score: float | None
    usual_metrics: tuple[str, ...]


def _measured(plan: StudyPlan, job: Job) -> _Measured:
    run = Results.load(job.folder, splits=("validation", "test"))
    task, test, temperature = task_of_results(run), run.shown, run.figures.get("temperature")
    numbers = {
        name: value for name, value in run.figures.items() if isinstance(value, int | float) and math.isfinite(value)
    }
    measures = partial(task.measures(test), bootstrap=bootstrap_for(test), decided=task.decide(test, run.calibration))
    figures = {(name, False): Estimate(float(value)) for name, value in numbers.items()}
    figures |= {(name, False): each for name, each in measures(test).compute().items()}
    # Repaired figures take the place of scaled ones, since the repair is often that same temperature.
    if any(name.startswith(shown.REPAIRED) for name in plan.study.measures):
        # The texts were generated without the repair, and say nothing of it.
        shipped = measures(replace(repaired(test, run.calibration), texts={}, sentences=None)).compute()
        figures |= {(shown.REPAIRED + name, False): each for name, each in shipped.items()}
    elif temperature is not None:
        view = test.views.get("calibrated") or test.with_logits(test.log_probs() / temperature)
        scaled = measures(replace(view, texts={})).compute()
        figures |= {(name, True): each for name, each in scaled.items() if name.startswith(_CHANGED_BY_TEMPERATURE)}
    validation = _examples_of(run.predictions["validation"])
    return _Measured(figures, _examples_of(test), validation, plan.validation_score(job), task.study_metrics)


def _examples_of(found: Predictions) -> Predictions:
    """Without the probabilities, which would fill the memory over many runs."""
    names: dict[str, Any] = {"class_names": found.class_names, "texts": found.texts, "about": found.about}
    return Predictions(found.labels, found.predicted, found.confidence, example=found.example, **names)


def _why_unlike(runs: list[Predictions], measure: str) -> str | None:
    """Why `measure` cannot be compared among these runs, if so."""
    for other in runs[1:]:
        try:
            check_same_examples(runs[0], other)
        except InputError:
            return "they were measured on different examples"
        if not share_tokenizer(runs[0], other) and measure not in FREE_OF_THE_TOKENIZER:
            return "figures per token need one tokenizer"
    return None


def _cell(own: dict[int, _Measured], other: dict[int, _Measured], key: tuple[str, bool]) -> shown.Cell:
    def figures(runs: dict[int, _Measured], seeds: list[int]) -> list[Estimate]:
        return [runs[seed].figures.get(key, Estimate()) for seed in seeds]

    mean, shared = mean_over_seeds(figures(own, list(own))), [seed for seed in own if seed in other]
    cell = shown.Cell(mean.value, covers_examples=mean.draws is not None)
    if shared and not (unlike := _why_unlike([runs[seed].test for runs in (own, other) for seed in shared], key[0])):
        cell.difference = difference_over_seeds(figures(own, shared), figures(other, shared), better(key[0]))
    elif shared:
        cell.why_not_compared = unlike
    return cell


def _pick(plan: StudyPlan, runs: dict[str, dict[int, _Measured]], notes: list[str]) -> dict[str, float]:
    """Each arm's mean on validation data, over the seeds that all have finished."""
    pick, first = plan.pick, next(iter(next(iter(runs.values())).values()))
    rivals = {}
    for name, each in runs.items():
        if why := _why_unlike([first.validation, *(run.validation for run in each.values())], pick):
            notes.append(f"{name} is left out of the pick: {why}.")
        else:
            rivals[name] = {seed: run.score for seed, run in each.items() if run.score is not None}
    rivals = {name: scores for name, scores in rivals.items() if scores}
    shared = [seed for seed in plan.study.seeds if all(seed in scores for scores in rivals.values())]
    return {name: sum(scores[seed] for seed in shared) / len(shared) for name, scores in rivals.items() if shared}


def _row(
    plan: StudyPlan, arm: Arm, runs: dict[str, dict[int, _Measured]], columns: list[tuple[str, bool]]
) -> shown.ArmRow:
    cells = [_cell(runs[arm.name], runs.get(arm.versus or "", {}), key) for key in columns]
    position = _cell(runs[arm.name], {}, (plan.study.against, False)).value if plan.study.against else None
    return shown.ArmRow(arm.name, arm.versus, list(runs[arm.name]), plan.setting_of(arm) or {}, cells, position)


def _columns(study: Study, runs: list[_Measured], notes: list[str]) -> list[tuple[str, bool]]:
    known, names = {key for run in runs for key in run.figures}, study.measures or runs[0].usual_metrics
    named = filter(None, [*study.measures, study.against])
    notes += [f"No run has the measure {name!r}." for name in named if (name, False) not in known]
    return [(name, scaled) for scaled in (False, True) for name in names if (name, scaled) in known]


def write_results(plan: StudyPlan) -> bool:
    """Returns whether every run has finished."""
    study = plan.study
    notes = [f"Unfinished: {job.name}; {job.why_unfinished()}" for job in plan.jobs() if job.results() is None]
    is_whole = not notes
    runs = {
        arm.name: {seed: _measured(plan, job) for seed, job in plan.seed_jobs(arm).items() if job.results() is not None}
        for arm in study.arms
    }
    if not (runs := {name: each for name, each in runs.items() if each}):
        raise InputError(f"No run of this study has finished in {plan.folder}. {notes[0] if notes else ''}")
    columns = _columns(study, [run for each in runs.values() for run in each.values()], notes)
    rows = [_row(plan, arm, runs, columns) for arm in study.arms if arm.name in runs]
    found = shown.StudyResults(study.title, plan.pick, _pick(plan, runs, notes), columns, rows, notes, study.against)
    files = {
        "results.html": shown.study_page(found, curve_picture(found)),
        "results.md": shown.markdown(found),
        "results.json": json.dumps(asdict(found), indent=2, ensure_ascii=False) + "\n",
    }
    for name, content in files.items():
        write_text(plan.folder / name, content)
    print(f"\n{text_table(shown.long_table(found))}\n\n{bullets(shown.findings(found))}")
    print(f"\nSaved in {plan.folder}: {', '.join(files)}")
    return is_whole
