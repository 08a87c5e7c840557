"""The trainer's own methods: scoring rows, fitting and folding a repair, and the report."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import transformers
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.calibration.request import ThresholdRequest, check_repair_name
from hf_calib.data.batching import by_length
from hf_calib.data.models import base_model, with_decoder_inputs, without_wrappers
from hf_calib.errors import InputError
from hf_calib.modeling import folding
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.memory import Capacity, in_halves_if_need_be
from hf_calib.modeling.trials import overridden
from hf_calib.reporting.card import CardFacts, training_settings
from hf_calib.run import ranks
from hf_calib.run.hub import licence_of
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import RowLogits, ScoredRows
from hf_calib.run.task import Task
from hf_calib.tasks import task_of_model
from hf_calib.trainer import calibrating, measuring, preflight
from hf_calib.trainer.devices import memory_for_batches, planned_batches, with_smaller_batches
from hf_calib.trainer.evaluator import Scoring
from hf_calib.trainer.parts import TrainerParts
from hf_calib.trainer.upstream import source_of

logger = logging.getLogger(__name__)


class CalibratingTrainer(TrainerParts):
    """It is a `Scorer`."""

    @property
    def temperature(self) -> float | None:
        return self.record.calibration.temperature

    @temperature.setter
    def temperature(self, temperature: float | None) -> None:
        self.update_record(calibration=self.record.calibration.with_temperature(temperature))

    @property
    def threshold(self) -> float | None:
        return self.record.calibration.threshold

    @threshold.setter
    def threshold(self, threshold: float | None) -> None:
        self.set_threshold(threshold)

    def set_threshold(self, threshold: float | None) -> None:
        """Keep a binary classifier's decision threshold, on the probability of class 1 before any repair."""
        # An error rate was promised for the decisions of the earlier one.
        calibration = replace(self.record.calibration, threshold=threshold, threshold_rule=None, abstention=None)
        self.update_record(calibration=calibration)

    def score_rows(
        self,
        dataset: Any,
        metric_key_prefix: str = "test",
        calibrated: bool = False,
        *,
        repair: Repair | None = None,
        generate: bool | None = None,
        collator: Any = None,
        **generation_options: Any,
    ) -> ScoredRows:
        """`predict`, with the scores of each row's targets in place of its logits.

        Args:
            calibrated: Divide the logits by the fitted temperature, and generate nothing.
            repair: Or apply this one, as `calibrate` returns it, and generate nothing.
            generate: Whether to generate. If it is given, `predict_with_generate` and `compute_metrics` play no part.
            collator: One to use in place of the trainer's own.
        """
        if calibrated:
            if self.temperature is None:
                raise InputError("There is no fitted temperature yet. Call fit_temperature() first.")
            repair = Temperature(self.temperature)
        generate = False if repair is not None else generate
        scoring = Scoring(
            repair or Repair(), generate, generate is None, generation_options, describes_model=collator is None
        )
        with self._evaluator.scoring(scoring), overridden(self, data_collator=collator or self.data_collator):
            output = self.predict(dataset, metric_key_prefix=metric_key_prefix)
            return ScoredRows(output.metrics, output.predictions if self._evaluator.generates else None, scoring.rows)

    def fit_temperature(self, eval_dataset: Any = None) -> float:
        """The temperature that gives the validation data its lowest NLL, found in a few passes without storing logits.

        It is kept in `temperature` until the next training, and saved in `calibration.json`. The weights stay as they
        are. `calibrate` does this too, and also checks that it helps.
        """
        if self.record.calibration.folded:
            logger.warning("The weights hold their repair already, so the temperature stays 1.")
            return 1.0
        self._fit(eval_dataset, None)
        assert self.temperature is not None
        logger.info(f"The temperature fitted on the validation data is {self.temperature:.4f}.")
        return self.temperature

    def calibrate(self, eval_dataset: Any = None, method: str = "auto", fold: bool = False) -> Repair:
        """Choose a repair on the validation data, fit it, record it in `calibration.json`, and return it.

        Args:
            eval_dataset: By default the trainer's own.
            method: "auto" scores each repair, and none, on rows that it was not fitted on. Or a repair's name:
                "none", "temperature", "platt", "vector", "matrix" or "top_label".
            fold: Also write it into the weights in memory, so that what is saved next is calibrated as it is.

        Example:
            repair = trainer.calibrate()
            print(repair.method, repair.parameters)
        """
        check_repair_name(method)
        if fold and not self.record.calibration.folded:
            preflight.check_can_fold(self)
        if self.record.calibration.folded:
            logger.info(f"The weights hold {self.record.calibration.repair} already, so nothing more is fitted.")
        else:
            self._fit(eval_dataset, method)
            logger.info(f"Chosen on the validation data: {self.record.calibration.repair}.")
        if fold:
            self.fold_calibration(eval_dataset)
        return self.record.calibration.repair or Repair()

    def _validation_loader(self, eval_dataset: Any) -> DataLoader:
        if eval_dataset is None and isinstance(self.eval_dataset, dict | None):
            raise InputError("Fitting a temperature or a repair needs one validation set. Give it as eval_dataset.")
        return self.get_eval_dataloader(eval_dataset)

    def _fit(self, eval_dataset: Any, method: str | None) -> None:
        loader = self._validation_loader(eval_dataset)
        objective = self._objective_for(source_of(loader), needs_labels=True)
        if objective is None:
            raise InputError("A temperature needs a softmax over single labels, which this model does not have.")
        over_targets = partial(self._evaluator.over_targets, loader, objective)
        with self.reusing_passes():
            fit = partial(calibrating.fitted, over_targets, self._task(), method, self.record.calibration)
            calibration = with_smaller_batches(self.args, fit)
        self.update_record(calibration=calibration)

    def fold_calibration(self, dataset: Any = None) -> None:
        """Write the recorded repair into the weights in memory, with any adapter. It is checked on `dataset`."""
        calibration = self.record.calibration
        if calibration.folded:
            return
        preflight.check_can_fold(self)
        batch = source_of(self._validation_loader(dataset)).first_batch()
        inputs = without_labels(with_decoder_inputs(self.model, self._on_device(batch)))
        had_adapter = hasattr(self.model, "peft_config")
        self.model = self.model_wrapped = folding.merged(without_wrappers(self.model), inputs)
        repairs = self._task().repairs_to_fold(calibration)
        folded = folding.fold_calibration(self.model, calibration, repairs, inputs)
        if had_adapter:  # Autocast went with it.
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        self._saver.update(replace(self.record, calibration=folded), weights_changed=True)
        self._evaluator.forget()
        self._planner.forget()  # It holds a copy of any bias that follows the head.

    def save_report(self, test_dataset: Any = None, *, task: Task | None = None, **request: Any) -> dict[str, Any]:
        """Write what a recipe writes into `output_dir`: the model, its repair, predictions, `report.html` and a card.

        Args:
            test_dataset: Rows that nothing was chosen on. Without them the report is on the validation data.
            task: One of your own. By default it follows from the model.
            request: The recipes' flags for what is fitted, such as `repair`, `max_error`, `coverage` or `min_recall`.

        Returns:
            What `all_results.json` holds.

        Example:
            trainer.train()
            trainer.save_report(test_rows, max_error=0.02)
        """
        if isinstance(self.eval_dataset, dict) or (self.eval_dataset is None and test_dataset is None):
            raise InputError("save_report needs one eval_dataset on the trainer, or a test_dataset, or both.")
        datasets = {"validation": self.eval_dataset, "test": test_dataset}
        datasets = {split: rows for split, rows in datasets.items() if rows is not None}
        if task is None and self._objective_for(self._source(next(iter(datasets.values()))), needs_labels=True) is None:
            raise InputError("A report needs a softmax over single labels, which this model does not have.")
        return measuring.save_report(self, task or self._task(), datasets, ThresholdRequest(**request))

    def predict_logits(self, dataset: Any, metric_key_prefix: str = "test") -> RowLogits:
        """`predict`, with the logits alone among the model's outputs."""
        output = self.predict(dataset, metric_key_prefix=metric_key_prefix)
        logits = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
        if not isinstance(logits, np.ndarray) or logits.ndim < 2:
            raise InputError(
                "This report needs the logits. Turn preprocess_logits_for_metrics and prediction_loss_only off."
            )
        return RowLogits(logits, output.label_ids, output.metrics)

    def map_batches(
        self, compute: Callable[[list[Any]], Iterable[Any]], rows: Sequence[Any], lengths: Sequence[int]
    ) -> list[Any]:
        """What `compute` says of each row, in batches of like length. The ranks share the work."""
        args = self.args
        capacity = None
        if (free := memory_for_batches(self)) is not None:
            options = {"num_beams": args.generation_num_beams, "max_length": args.generation_max_length}
            capacity = Capacity.for_answering(self.model, free, options)
        sizes = np.array(lengths, np.int64)[:, None]
        batches = planned_batches(
            args, args.eval_batch_size, capacity, by_length(sizes), sizes if sizes.any() else None
        )
        # Every rank takes equally many, since a sharded model needs them all for each pass.
        batches += batches[-1:] * (-len(batches) % args.world_size)
        with self._ready_for_inference(), self._kernels(self.model):
            own = batches[args.process_index :: args.world_size]
            done = in_halves_if_need_be(lambda numbers: compute([rows[number] for number in numbers]), own)
            outputs = dict(
                tqdm(done, "Scoring", sum(map(len, own)), disable=args.disable_tqdm or args.process_index > 0)
            )
        return ranks.merged_in_order(outputs)

    def _task(self) -> Task:
        """That of the record if it suits what the model is trained on here, and otherwise the model's own."""
        info, settings = ModelInfo.of(self.model, self._objective and self._objective.behaviour), self.record.task
        own, named = task_of_model(info, {"chat": settings.get("chat")}), task_of_model(info, settings)
        return named if self._objective is None or named.kind == own.kind else own

    def card_facts(self, *given: Any, **named: Any) -> dict[str, Any]:
        """What the record keeps for the model card. The arguments are those of the stock `create_model_card`."""
        model = base_model(self.model)
        stock = (parent.__name__ for parent in type(model).__mro__ if hasattr(transformers, parent.__name__))
        own = {
            "library": "peft" * hasattr(without_wrappers(self.model), "peft_config"),
            "model_class": next(stock, None),
            "model_tags": getattr(model, "model_tags", None),
            "limits": folding.limits_of_fold(model),
            "repository": self.hub_model_id or self.args.hub_model_id,
            "training": self.state.global_step and training_settings(self.args),
        }
        base = CardFacts(finetuned_from=getattr(getattr(model, "config", None), "_name_or_path", None)).public()
        stored = self.record.task.get("card", {})
        if "finetuned_from" in base and "license" not in stored:
            base |= CardFacts(license=licence_of(base["finetuned_from"])).public()
        return (
            base | stored | {name: value for name, value in own.items() if value} | CardFacts(*given, **named).public()
        )

    def note_finished(self, record: Record | None, figures: Mapping[str, Any], diagram: bytes | None) -> None:
        """So that a later card, as when pushing, says what the report does."""
        self._saver.update(record or self.record)
        self._evaluator.results, self._evaluator.diagram = dict(figures), diagram
