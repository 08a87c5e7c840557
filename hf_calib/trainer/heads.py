"""Get a pretrained classifier off to a good start.

A new head that starts near zero, and learns at the backbone's rate, needs thousands of steps to give large logits.
Until then the model is far too unsure. So the head starts as a linear probe, or else gets a higher rate of its own.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.data.models import base_model
from hf_calib.metrics.logistic import Logistic
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.features import Features
from hf_calib.modeling.head_swap import Sample
from hf_calib.run import ranks
from hf_calib.run.task import Split, Task
from hf_calib.tasks.classes.baselines import MOST_BASELINE_CLASSES, MOST_ROWS
from hf_calib.tasks.classes.model import has_new_head
from hf_calib.tasks.classes.task import Classes, hard_labels
from hf_calib.tasks.labels.task import Labels
from hf_calib.trainer import preflight
from hf_calib.trainer.run import Run
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.trainer.training_data import TrainerData

logger = logging.getLogger(__name__)

_HEAD_RATE = 1e-3
_FEWEST_STEPS, _MOST_EPOCHS, _FEWEST_TO_STEER = 80, 10, 600
_PROBED_RATE = 1e-4  # On a frozen backbone, a probe has little left to learn.


@contextmanager
def prepared_head(
    run: Run, trainer: CalibTrainer, task: Classes | Labels, splits: Mapping[str, Split]
) -> Iterator[None]:
    """Train and measure in here. It reads `freeze_backbone` and `linear_probe` from the run's options.

    Example:
        with prepared_head(run, trainer, task, splits):
            run.train_and_measure(trainer, task, splits)
    """
    options: Any = run.options
    args, probes = trainer.args, _should_probe(options, trainer)
    # Under a head temperature, the probe is also what shows whether that did harm.
    compares = args.head_temperature and options.model_name_or_path and _reads_images(trainer)
    with trainer.reusing_counts(), ExitStack() as stack:
        probe = None
        if args.do_train and sharding.can_be_whole(trainer) and (probes or compares or options.freeze_backbone):
            preflight.check_training(trainer)
            trainer.get_train_dataloader()  # Bad settings are refused in here, which is better before the long pass.
            with sharding.whole(trainer):
                features, probe, start_logits = _read_with_backbone(run, trainer, task, splits)
                if probes and probe is not None:
                    _start_from_probe(options, trainer, features.layer, probe)
            stack.enter_context(features.replayed() if features.kept else nullcontext())
        if probes and probe is not None:
            may_get_worse = args.head_temperature or not options.freeze_backbone
            if "validation" in splits and may_get_worse and not sharding.is_split(trainer):
                run.after_training = _fallback_to_the_start(run, trainer, task, splits["validation"], start_logits)
        elif not options.freeze_backbone:
            give_new_head_its_rate(run, trainer)
        yield


def _reads_images(trainer: CalibTrainer) -> bool:
    return trainer.model.main_input_name == "pixel_values"


def _dropouts(model: nn.Module) -> list[nn.Dropout]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Dropout) and layer.p > 0]


def _should_probe(options: Any, trainer: CalibTrainer) -> bool:
    args = trainer.args
    if not (has_new_head(trainer.model) and options.linear_probe) or options.resumes_older_run:
        return False
    if options.resumes_run_before_version_4 and (
        options.use_lora or args.head_temperature or sharding.is_split(trainer)
    ):
        return False
    if options.resumes_run_before_version_4 and _dropouts(trainer.model):
        return options.freeze_backbone
    # A probe leans on small differences between features, which a high rate soon moves.
    is_gentle = options.freeze_backbone or args.learning_rate < _HEAD_RATE
    # A temperature slows a head, which would then never grow from zero.
    return bool("linear_probe" in options.given or is_gentle or args.head_temperature)


def give_new_head_its_rate(run: Run, trainer: CalibTrainer) -> None:
    """A higher learning rate for a head that was made for this data, unless the user gave one.

    Example:
        give_new_head_its_rate(run, trainer)
    """
    args = trainer.args
    if has_new_head(trainer.model) and args.head_learning_rate is None and not run.options.resumes_older_run:
        args.head_learning_rate = _HEAD_RATE if args.learning_rate < _HEAD_RATE else None


def _read_with_backbone(
    run: Run, trainer: CalibTrainer, task: Classes | Labels, splits: Mapping[str, Split]
) -> tuple[Features, Logistic | None, Any]:
    """And logistic regression on the features, unless the classes are too many, with its validation logits."""
    options: Any = run.options
    is_baseline, keeps = _reads_images(trainer), options.freeze_backbone and not sharding.is_split(trainer)
    read = [name for name in splits if options.freeze_backbone or is_baseline or name == "validation"]
    data = TrainerData(trainer, {name: splits[name].rows for name in read}, shows_progress=True)
    inputs = without_labels(trainer._on_device(data.sources["train"].first_batch()))
    features = Features(base_model(trainer.model), inputs, keeps)
    if features.layer is None:
        return features, None, None

    def of_batch(batch: dict[str, Any]) -> np.ndarray:
        with trainer._kernels(trainer.model):
            return features.of(without_labels(trainer._on_device(batch))).numpy()

    run.announce("Reading the data once with the pretrained backbone")
    # A frozen backbone will not run again, and its states stay as they are.
    with run.states.watching(trainer.model) if keeps else nullcontext():
        described = data.describe(of_batch, None if options.freeze_backbone else MOST_ROWS)
    if not task.several_labels:
        rows, labels = described["train"]
        trainer._head_sample = Sample(torch.from_numpy(rows), torch.from_numpy(hard_labels(labels)))
    for kept in ranks.from_all(features.kept):
        features.kept |= kept
    if features.layer.out_features > MOST_BASELINE_CLASSES:
        return features, None, None
    # Its strength is chosen within the training rows, so that the validation rows can support a promise.
    own = {name: each for name, each in described.items() if name != "validation"}
    baseline, probe = task.fit_baseline("the features of the frozen backbone", own, features.layer.out_features)
    logits = probe.logits(described["validation"][0]) if "validation" in described else None
    if is_baseline:
        of_validation = (
            {} if logits is None else {"validation": logits.ravel() if task.several_labels else logits.argmax(1)}
        )
        run.baseline = baseline._replace(outputs=baseline.outputs | of_validation)
    return features, probe, logits


def _fallback_to_the_start(
    run: Run, trainer: CalibTrainer, task: Task, validation: Split, start_logits: np.ndarray
) -> Callable[[], None]:
    """To call after training: it goes back to the frozen backbone and its probe, if validation data prefers those."""
    model = trainer.model
    frozen_names = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    start = {
        name: values.to("cpu", copy=True) for name, values in model.state_dict().items() if name not in frozen_names
    }

    def choose() -> None:
        trained = task.measure(trainer, validation, "eval").predictions
        if len(start_logits) != trained.num_examples:
            return
        pairs = np.column_stack([np.zeros(start_logits.size), start_logits.ravel()])
        frozen = trained.with_logits(pairs if task.several_labels else start_logits)
        # Under a temperature, which either would get.
        losses = [Temperature.fit(each).repaired(each).nll.mean() for each in (frozen, trained)]  # type: ignore[union-attr]
        trainer.update_record(task=trainer.record.task | {"models_compared": 2})
        if losses[0] < losses[1] and frozen.correct.mean() >= trained.correct.mean():
            run.announce("The validation data prefers the frozen backbone with its probe, so the run keeps that")
            nn.Module.load_state_dict(model, start, strict=False)
            trainer.forget_measurements()
            run.figures["kept_frozen_backbone"] = True

    return choose


@torch.no_grad()
def _start_from_probe(options: Any, trainer: CalibTrainer, layer: nn.Linear, probe: Logistic) -> None:
    layer.weight.copy_(torch.from_numpy(probe.weight))
    layer.bias.copy_(torch.from_numpy(probe.bias))
    logger.info("The new head starts as a linear probe: logistic regression on the backbone's features.")
    for dropout in _dropouts(trainer.model):  # It would drown the small differences that a probe leans on.
        dropout.p = 0.0
    if options.freeze_backbone and "learning_rate" not in options.given:
        trainer.args.learning_rate = _PROBED_RATE


def suit_small_data(run: Run, rows: Mapping[str, Any]) -> None:
    """Unless told otherwise: enough steps for a few tokenised rows, and no steering, which costs a promise its rows.

    Example:
        suit_small_data(run, rows)
    """
    args, given = run.args, run.options.given
    if not args.do_train or run.options.resumes_run_before_version_4:
        return
    if not given & {"num_train_epochs", "max_steps"}:
        tokens = sum(map(len, rows["train"]["input_ids"])) if args.max_tokens_per_batch else len(rows["train"])
        batch = (
            (args.max_tokens_per_batch or args.train_batch_size) * args.gradient_accumulation_steps * args.world_size
        )
        args.num_train_epochs = max(args.num_train_epochs, min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS * batch / tokens)))
    if (
        "smoothing_schedule" not in given
        and args.smoothing_schedule == "auto"
        and len(rows.get("validation", ())) < _FEWEST_TO_STEER
    ):
        args.smoothing_schedule = "constant"
