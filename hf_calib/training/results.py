"""What follows training, for a recipe and for `save_report` alike: repair, measure, keep the predictions, report."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from hf_calib.calibration.fitting import check_one_answer_a_row, halves
from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import Repair, Temperature
from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.data.models import is_seq2seq
from hf_calib.data.prediction_files import read_predictions
from hf_calib.data.run_predictions import write_run_predictions
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import text_kind
from hf_calib.modeling.behaviour import Behaviour
from hf_calib.modeling.generation import decoded
from hf_calib.reporting.analysis import Analysis, analyse
from hf_calib.reporting.card import Card
from hf_calib.reporting.page import Section, diagram_of, report_page
from hf_calib.reporting.story import Story
from hf_calib.reporting.summary import run_summary
from hf_calib.reporting.suspects import Pictures, write_suspects
from hf_calib.storage.checkpoints import STATE_NAME
from hf_calib.storage.files import json_text
from hf_calib.storage.folder import CARD_NAME, REPORT_NAME, RESULTS_NAME, SUSPECTS_NAME, USUAL_NAMES, RunFolder
from hf_calib.training import ranks
from hf_calib.training.baselines import Baseline
from hf_calib.training.labels import SeveralLabels
from hf_calib.training.tasks import Classification, Measured, Split, Task, Translation, renamed

logger = logging.getLogger(__name__)

# The reserved rows are kept from training and from every choice, to set guarantees on.
PREFIXES = {"reserved": "reserved", "validation": "eval", "test": "test"}


class Results:
    """The figures and files of one run. `sections` are added to its report."""

    def __init__(self, args: Any, request: Request) -> None:
        self.args, self.request, self.folder = args, request, Path(args.output_dir)
        self.files = RunFolder(self.folder)
        self.results: dict[str, Any] = {}
        self.sections: list[Section] = []
        self.baseline: Baseline | None = None
        self._task, self._has_folded = Task(), False
        self._pictures: dict[str, Pictures | None] = {}
        self._kept: dict[str, Path] = {}
        self._before_folding: dict[str, Predictions] = {}
        self._analysis: Analysis | None = None

    def announce(self, step: str) -> None:
        logger.info(f"{step}.")

    def repair(self, trainer: Any, validation: Any = None) -> None:
        if not trainer.record.calibration.folded:
            self.announce("Choosing a repair on the validation data")
        trainer.calibrate(validation, self.request.repair)

    def fold(self, trainer: Any, dataset: Any, task: Task | None = None, test: Split | None = None) -> None:
        """Fold the repair into the weights and save them. The test data is first measured without it."""
        temperature = trainer.temperature
        if temperature is not None:
            self.results["temperature"] = temperature
        if task is not None and test is not None and temperature is not None:
            self.announce("Measuring on the test data, before folding the repair into the weights")
            for name, repair in (("unrepaired", Repair()), ("calibrated", Temperature(temperature))):
                metrics, self._before_folding[name] = task.under(trainer, test, f"test_{name}", repair)
                self.results |= metrics
        self._has_folded = not trainer.record.calibration.folded
        trainer.fold_calibration(dataset)
        trainer.save_model(_internal_call=True)

    def measure(self, trainer: Any, task: Task, splits: Mapping[str, Split]) -> Analysis | None:
        """Keep the predictions of each split, and set any threshold and guarantees."""
        if not getattr(self.request, "baseline", True):
            self.baseline = None
        elif self.baseline is None and splits:
            try:
                self.baseline = task.baseline(trainer, splits)
            except Exception as error:  # The model is trained by now, and must not lose its report to this.
                logger.warning(f"The report has no cheap baseline, since fitting one failed: {error!r:.200}")
        for name in (name for name in PREFIXES if name in splits):
            self.announce(f"Measuring on the {name} data")
            measured = task.measure(trainer, splits[name], PREFIXES[name])
            if self.baseline is not None:
                measured = task.beside(measured, self.baseline.name, self.baseline.logits[name])
            self.keep_measured(trainer, task, name, splits[name], measured)
            if "prediction" in measured.predictions.texts:
                outputs = text_kind(measured.predictions.about).outputs
                self.keep_translations(name, measured.predictions.texts["prediction"], splits[name].lines, outputs)
        return self.decide(trainer)

    def keep_measured(self, trainer: Any, task: Task, name: str, split: Split, measured: Measured) -> None:
        metrics, predictions = task.views(trainer, split, measured) if name == "test" else measured
        if name == "test" and self._before_folding:
            about = predictions.about | {"temperature": self.results["temperature"]}
            predictions = replace(predictions, views=self._before_folding, about=about)
        self._task, self.results = task, self.results | metrics
        self._pictures[name] = getattr(split.rows, "opened", None)
        self.keep(name, predictions)

    def keep(self, split: str, predictions: Predictions) -> None:
        self._kept[split] = self.folder / f"{split}_predictions.parquet"
        with ranks.failing_together():
            if self.args.process_index == 0:
                with self.files.saving("result", "the predictions") as staging:
                    write_run_predictions(staging / self._kept[split].name, predictions)

    def keep_translations(
        self, split: str, translations: list[str], places: Any = None, outputs: str = "translations"
    ) -> None:
        """A line for each row; or each on the line that `places` gives, which is that of its source."""
        places = range(len(translations)) if places is None else places
        lines = [""] * (places[-1] + 1)
        for place, translation in zip(places, translations, strict=True):
            lines[place] = " ".join(translation.splitlines())
        self.write("result", f"{split}_{outputs}.txt", "\n".join(lines) + "\n")

    def write(self, role: Any, name: str, text: str) -> None:
        with ranks.failing_together():
            if self.args.process_index == 0:
                self.files.write(role, name, text)

    @property
    def reported_split(self) -> tuple[str, str]:
        """The test split or, failing that, the validation split, with its prefix. Empty where neither was measured."""
        return next(((split, PREFIXES[split]) for split in ("test", "validation") if split in self._kept), ("", ""))

    def _analysed(self, request: Request, stored: Calibration) -> Analysis | None:
        """Read back from the files, so that it is what `hf-calib report` would say of this run."""

        def analysed() -> Analysis | None:
            kept = {split: read_predictions(path) for split, path in self._kept.items()}
            if not self.reported_split[0]:
                return None
            return analyse(kept[self.reported_split[0]], kept.get("validation"), request, kept.get("reserved"), stored)

        return ranks.from_main(analysed)

    def decide(self, trainer: Any) -> Analysis | None:
        stored = trainer.record.calibration
        # What was folded may be another repair than the one that was asked for, if that one could not be.
        request = _without_choice_of_repair(self.request) if self._has_folded else self.request
        try:
            analysis = self._analysed(request, stored)
        except InputError as error:
            # The model is trained by now, and must not lose its report to a threshold that cannot be had.
            if not isinstance(self.request, ThresholdRequest) or self.request.threshold_rule is None:
                raise
            analysis = self._analysed(Request.from_flags(request), stored)
            note = f"{error} The threshold with the best F1 is used."
            logger.warning(note)
            if analysis is not None:
                analysis.notes.append(note)
        if analysis is not None:
            trainer.update_record(calibration=analysis.calibration)
            self.results = analysis.results(self.reported_split[1]) | self.results
        self._analysis = analysis
        return analysis

    def finish(self, trainer: Any, **card: Any) -> None:
        """Write the report, the model card and the results, print the summary, and push if asked to."""
        analysis = self._analysis or self.decide(trainer)
        record = trainer.record
        if record.calibration.folded and "test_nll" in self.results:
            self.results |= renamed(self.results, "test", "test_repaired")
        figures = {
            "temperature": trainer.temperature,
            "head_temperature": record.head_temperature,
            "smoothing": record.smoothing,
        }
        self.results |= {name: value for name, value in figures.items() if value is not None}
        if record.calibration.repair is not None:
            self.results["repair"] = record.calibration.repair.method
        trainer.update_record(task=record.task | {"card": record.task.get("card", {}) | Card(**card).public_facts()})
        card["results"] = self.results
        with ranks.failing_together():
            if self.args.process_index == 0:
                story = Story(
                    self.folder, trainer.record, self.results, trainer.state.log_history, self.reported_split[0]
                )
                if analysis is not None:
                    title = f"{self.folder.absolute().name}, on the {self.reported_split[0]} data"
                    if analysis.suspects:
                        with self.files.saving("result", SUSPECTS_NAME) as staging:
                            write_suspects(staging / SUSPECTS_NAME, analysis.suspects)
                    pictures = self._pictures.get(self.reported_split[0])
                    self.files.write(
                        "result", REPORT_NAME, report_page(title, analysis, story, self.sections, pictures)
                    )
                    card["diagram"] = diagram_of(analysis)
                trainer.create_model_card(**card)
                # Last, since it marks the run as finished.
                self.files.write("description", RESULTS_NAME, json_text(self.results))
                print(
                    run_summary(analysis, story, self._task.summary_metrics, self.files.files("result", "description"))
                )
        if self.args.push_to_hub and (commit := trainer.push_to_hub(**card)) is not None:
            print(f"Pushed to {commit.repo_url}")


def _without_choice_of_repair(request: Request) -> Request:
    other = copy.copy(request)
    other.repair = "auto"
    return other


def report_on(trainer: Any, rows: dict[str, Any], behaviour: Behaviour, request: Request) -> dict[str, Any]:
    """`CalibMixin.save_report`: the same steps as a recipe's, for datasets that are tokenised already."""
    results, tokenizer = Results(trainer.args, request), trainer.processing_class
    is_classifier = behaviour.one_label_per_row
    if behaviour.alignment.several_labels:
        check_one_answer_a_row(request, "several labels")
    results.files.refuse_foreign(
        name for name in (*USUAL_NAMES["result"], *USUAL_NAMES["description"]) if name != CARD_NAME
    )
    translates = is_seq2seq(trainer.model) and not is_classifier and hasattr(tokenizer, "batch_decode")
    if request.wants_guarantee and "validation" in rows:
        fitting, reserved = (Subset(rows["validation"], part.tolist()) for part in halves(len(rows["validation"])))
        rows = rows | {"validation": fitting, "reserved": reserved}
    splits = {
        name: Split(dataset, _texts(dataset, tokenizer, is_classifier, translates)) for name, dataset in rows.items()
    }
    translates = translates and all("reference" in split.texts for split in splits.values())
    with ranks.failing_together():
        if trainer.args.process_index == 0:
            results.files.remove([RESULTS_NAME, *(name for name in USUAL_NAMES["result"] if name != STATE_NAME)])
    with trainer._reusing_passes():
        if "validation" in rows:
            results.repair(trainer, rows["validation"])
        trainer.save_model(_internal_call=True)
        if trainer.state.global_step:
            trainer.save_state()
        results.measure(trainer, _task_for(behaviour, translates), splits)
    results.finish(trainer)
    return results.results


def _task_for(behaviour: Behaviour, translates: bool) -> Task:
    if behaviour.alignment.several_labels:
        return SeveralLabels()
    if behaviour.one_label_per_row:
        return Classification()
    return Translation() if translates else Task()


def _texts(rows: Any, tokenizer: Any, is_classifier: bool, translates: bool) -> dict[str, list[str]]:
    """Decoded again, for the report's examples and for BLEU."""
    if not hasattr(tokenizer, "batch_decode") or "input_ids" not in next(iter(rows)):
        return {}

    def column(name: str) -> list[str]:
        return decoded(tokenizer, [[token for token in row[name] if token != IGNORE_INDEX] for row in rows])

    if translates:
        return {"source": column("input_ids"), "reference": column("labels")}
    return {"input" if is_classifier else "text": column("input_ids")}
