"""What follows training, for a recipe and for `save_report` alike: score each split, then `fit`, then `finish`."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import OutOfReach
from hf_calib.errors import InputError
from hf_calib.io.checkpoints import STATE_NAME
from hf_calib.io.folder import CARD_NAME, RESULTS_NAME, USUAL_NAMES, Role, RunFolder
from hf_calib.io.run_predictions import write_run_predictions
from hf_calib.metrics.leakage import Repeats
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.modeling.head import last_linear_layer
from hf_calib.modeling.states import SeenStates
from hf_calib.reporting.page import Section
from hf_calib.reporting.results import PREFIXES, Results
from hf_calib.run import ranks
from hf_calib.run.finish import Extras, finish
from hf_calib.run.fitting import fit
from hf_calib.run.out_of_scope import check_out_of_scope, out_of_scope_scorer
from hf_calib.run.reasons import with_unfamiliar
from hf_calib.run.report import run_summary
from hf_calib.run.task import Baseline, Split, Task
from hf_calib.trainer.screening import unfamiliar_rows, watches_inputs
from hf_calib.trainer.training_data import TrainerData
from hf_calib.trainer.uses import dataset_for_a_repair, repeats_in, with_uses

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from hf_calib.trainer.calibrator import CalibratingTrainer


class Measuring:
    """The figures and files of one run, until it is finished.

    Attributes:
        figures: They go into `all_results.json`.
        sections: They are added to the page.
        states: What the final backbone made of the inputs that it has read.
    """

    def __init__(self, args: Any, request: Request) -> None:
        self.args, self.request, self.folder = args, request, Path(args.output_dir)
        self.files = RunFolder(self.folder)
        self.figures: dict[str, Any] = {}
        self.sections: list[Section] = []
        self.baseline: Baseline | None = None
        self.repeats: Repeats | None = None
        self.states = SeenStates()
        self._splits: Mapping[str, Split] = {}

    def announce(self, step: str) -> None:
        logger.info(f"{step}.")

    @property
    def reported_split(self) -> tuple[str, str]:
        """The test split or, failing that, the validation split, with its prefix. Empty where neither was measured."""
        return next(((split, PREFIXES[split]) for split in ("test", "validation") if split in self._splits), ("", ""))

    def write(self, role: Role, name: str, text: str) -> None:
        with ranks.failing_together():
            if self.args.process_index == 0:
                self.files.write(role, name, text)

    def measure(
        self, trainer: CalibratingTrainer, task: Task, splits: Mapping[str, Split], folds: bool = False
    ) -> None:
        """Keep the predictions of each split. With `folds`, the repair is first written into the weights."""
        self._trainer, self._task, self._splits = trainer, task, splits
        self._held_a_repair = trainer.record.calibration.folded
        task.group_column = self.request.group_column
        if "validation" in splits:
            trainer.update_record(calibration=trainer.record.calibration.without_promises().without_decisions())
            self.repeats = repeats_in(trainer, splits["validation"], self.repeats)
        with trainer.reusing_passes():
            if "validation" in splits and not self._held_a_repair:
                self._choose_repair(folds)
            views = self._fold() if folds else {}
            self._fit_baseline()
            watches, measured = watches_inputs(trainer, task, splits), {}
            with self.states.watching(trainer.model) if watches and not self.args.torch_compile else nullcontext():
                for name in (name for name in PREFIXES if name in splits):
                    self.announce(f"Measuring on the {name} data")
                    metrics, measured[name] = task.measure(trainer, splits[name], PREFIXES[name])
                    self.figures |= metrics
            unfamiliar = unfamiliar_rows(trainer, task, splits, self.states) if watches else {}
            for name, predictions in measured.items():
                if name == "test":
                    predictions = self._with_views(predictions, views)
                self._keep(name, self._screened(name, predictions, unfamiliar.get(name)))

    def _screened(self, name: str, predictions: Predictions, unfamiliar: Any) -> Predictions:
        """Graded, and with the rows that are never accepted, or that support no promise, marked."""
        trainer, task, split = self._trainer, self._task, self._splits[name]
        if (faults := task.input_faults(trainer, split)) and len(faults) == predictions.num_examples and any(faults):
            predictions = replace(predictions, texts=predictions.texts | {REASON: faults})
        predictions = with_unfamiliar(predictions, unfamiliar)
        if name == "validation" and self.repeats is not None:
            predictions = with_uses(trainer, predictions, split, self.repeats)
        grader = task.grader(self.request, trainer.record.calibration, predictions)
        if grader is not None:
            trainer.update_record(calibration=replace(trainer.record.calibration, grader=grader))
        return task.graded(predictions, grader)

    def _choose_repair(self, folds: bool) -> None:
        self.announce("Choosing a repair on the validation data")
        if folds or not self._task.keeps_logits:
            self._trainer.calibrate(dataset_for_a_repair(self._splits["validation"], self.repeats), self.request.repair)
        else:  # `fit` chooses it from the logits that are about to be kept, which spares a pass.
            earlier = self._trainer.record.calibration
            self._trainer.update_record(
                calibration=Calibration(threshold=earlier.threshold, threshold_rule=earlier.threshold_rule)
            )

    def _under(self, name: str, repair: Repair) -> Predictions:
        metrics, predictions = self._task.measure_under(self._trainer, self._splits["test"], f"test_{name}", repair)
        self.figures |= metrics
        return predictions

    def _fold(self) -> dict[str, Predictions]:
        """Returns the test data's views, which the folded weights could no longer give."""
        trainer, views, shown = self._trainer, {}, self.reported_split[0]
        if (temperature := trainer.temperature) is not None:
            self.figures["temperature"] = temperature
            if shown == "test":
                self.announce("Measuring on the test data, before folding the repair into the weights")
                views = {"unrepaired": self._under("unrepaired", Repair())}
                views["calibrated"] = self._under("calibrated", Temperature(temperature))
        trainer.fold_calibration(self._splits[shown].rows if shown else None)
        trainer.save_model(_internal_call=True)
        return views

    def _with_views(self, predictions: Predictions, views: dict[str, Predictions]) -> Predictions:
        """Without logits, the figures under a repair need the model."""
        calibration = self._trainer.record.calibration
        about = {"temperature": self.figures["temperature"]} if views else {}
        if not self._task.keeps_logits and calibration.temperature is not None:
            views, about = (
                {"calibrated": self._under("calibrated", Temperature(calibration.temperature))},
                {"temperature": calibration.temperature},
            )
            if (repair := calibration.remaining_repair) not in (Repair(), Temperature(calibration.temperature)):
                views["repaired"], about["repair"] = self._under("repaired", repair), repair.as_json()
        return replace(predictions, views=views, about=predictions.about | about)

    def _fit_baseline(self) -> None:
        if not getattr(self.request, "baseline", True):
            self.baseline = None
        elif self.baseline is None and self._splits and self._trainer.train_dataset is not None:
            try:
                data = TrainerData(self._trainer, {name: split.rows for name, split in self._splits.items()})
                self.baseline = self._task.baseline(self._trainer, data)
            except Exception as error:  # The model is trained by now, and must not lose its report to this.
                logger.warning(f"The report has no cheap baseline, since fitting one failed: {error!r:.200}")

    def _keep(self, name: str, predictions: Predictions) -> None:
        about = predictions.about | {"task": self._task.name, "kind": self._task.kind}
        predictions = replace(predictions, about=about)
        if self.baseline is not None:
            predictions = replace(
                predictions, baseline=self.baseline.outputs[name], about=about | {"baseline": self.baseline.name}
            )
        with ranks.failing_together():
            if self.args.process_index == 0:
                with self.files.saving("result", "the predictions") as staging:
                    write_run_predictions(staging / f"{name}_predictions.parquet", predictions)
                    for file_name, text in self._task.output_files(name, self._splits[name], predictions).items():
                        (staging / file_name).write_text(text, encoding="utf-8")

    def finish(self, **card: Any) -> None:
        """Fit what was asked for, write the results, the page and the card, print the summary, and push if asked to."""
        trainer, task = self._trainer, self._task
        head = last_linear_layer(trainer.model)
        task.head_has_bias = not task.keeps_logits or head is None or head.bias is not None
        settings = trainer.record.task | task.settings() | {"card": trainer.card_facts(**card)}

        def finished() -> tuple[Record | None, dict[str, Any], bytes | None]:
            # Read back from the files, so that it is what `hf-calib report` would say of this run.
            stored = Results.load(self.folder, splits=self._splits)
            record = replace(trainer.record, task=settings)
            results = replace(
                stored,
                record=record,
                calibration=record.calibration,
                figures=self.figures,
                history=trainer.state.log_history,
            )
            split = self._splits.get(self.reported_split[0])
            extras = Extras(self.sections, getattr(split and split.rows, "opened", None))
            results, analysis, diagram = finish(task, replace(results, calibration=self._fitted(results)), extras)
            print(run_summary(task, results, analysis))
            return results.record, dict(results.figures), diagram

        record, self.figures, diagram = ranks.from_main(finished)
        trainer.note_finished(record, self.figures, diagram)
        if self.args.push_to_hub and (commit := trainer.push_to_hub()) is not None:
            print(f"Pushed to {commit.repo_url}")
        if unmet := trainer.record.calibration.unmet:
            raise InputError(f"{unmet} The run is saved in {self.folder}, without a threshold.")

    def _fitted(self, results: Results) -> Calibration:
        request = copy.copy(self.request)
        if results.calibration.folded and not self._held_a_repair:
            request.repair = "auto"  # What was folded may be another repair, if the one asked for could not be.
        out_of_scope = out_of_scope_scorer(self._task, results, request)
        try:
            return fit(self._task, results, request, out_of_scope=out_of_scope)
        except OutOfReach as error:  # The model is trained by now, and must not lose its report to this.
            rule = request.threshold_rule or results.calibration.threshold_rule
            unmet = replace(results.calibration, threshold=None, threshold_rule=rule, unmet=str(error))
            return fit(
                self._task, replace(results, calibration=unmet), Request.from_flags(request), out_of_scope=out_of_scope
            )


def save_report(trainer: CalibratingTrainer, task: Task, datasets: dict[str, Any], request: Request) -> dict[str, Any]:
    """The same steps as a recipe's, for datasets that are tokenised already."""
    measuring = Measuring(trainer.args, request)
    task.check_early(request)
    check_out_of_scope(task, request)
    measuring.files.refuse_foreign(
        name for name in (*USUAL_NAMES["result"], *USUAL_NAMES["description"]) if name != CARD_NAME
    )
    splits = task.splits_of(trainer, datasets)
    task.check_splits(request, splits)
    with ranks.failing_together():
        if trainer.args.process_index == 0:
            measuring.files.remove([RESULTS_NAME, *(name for name in USUAL_NAMES["result"] if name != STATE_NAME)])
    trainer.update_record(task=trainer.record.task | task.settings())
    trainer.save_model(_internal_call=True)
    if trainer.state.global_step:
        trainer.save_state()
    measuring.measure(trainer, task, splits)
    measuring.finish()
    return measuring.figures
