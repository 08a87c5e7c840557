"""Get a pretrained classifier off to a good start.

A new head that starts near zero, and learns at the backbone's rate, needs thousands of steps to give large logits.
Until then the model is far too unsure. So the head starts as a linear probe, or else gets a higher rate of its own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from hf_calib.calibration.repairs import Temperature
from hf_calib.data.models import base_model
from hf_calib.metrics.logistic import Logistic
from hf_calib.metrics.predictions import OTHER_CLASS
from hf_calib.modeling import ranks
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.features import Features
from hf_calib.modeling.head_swap import Sample
from hf_calib.tasks.models import has_new_head
from hf_calib.tasks.options import ClassifierOptions, RecipeOptions
from hf_calib.tasks.task import hard_labels
from hf_calib.trainer.baselines import MOST_BASELINE_CLASSES, MOST_ROWS, TrainerData, as_stored, fit_baseline
from hf_calib.trainer.measuring import ReportDraft, measure
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.types import MutableBatch

logger = logging.getLogger(__name__)

_HEAD_RATE = 1e-3
_PROBED_RATE = 1e-4  # On a frozen backbone, a probe has little left to learn.


@contextmanager
def prepared_head(
    options: RecipeOptions, trainer: CalibTrainer, draft: ReportDraft
) -> Iterator[Callable[[], None] | None]:
    """Train and measure in here. It yields anything that is to be called between the two."""
    if not isinstance(options, ClassifierOptions):
        _give_own_rate(options, trainer)
        yield None
        return
    args, setup, probes = trainer.args, trainer.runner.setup, _should_probe(options, trainer)
    # Under a head temperature, the probe is also what shows whether that did harm.
    compares = args.head_temperature and options.model_name_or_path and _reads_images(trainer)
    with ExitStack() as stack:
        probe = after_training = None
        if args.do_train and setup.can_be_whole and (probes or compares or options.freeze_backbone):
            trainer.check_training()
            trainer.get_train_dataloader()  # Bad settings are refused in here, which is better before the long pass.
            with setup.whole():
                features, probe, start_logits = _read_with_backbone(options, trainer, draft)
                if probes and probe is not None:
                    _start_from_probe(options, trainer, features.layer, probe)
            stack.enter_context(features.replayed() if features.kept else nullcontext())
        if probes and probe is not None:
            may_get_worse = args.head_temperature or not options.freeze_backbone
            if start_logits is not None and may_get_worse and not setup.is_split:
                after_training = _fallback_to_the_start(trainer, draft, start_logits)
        elif not options.freeze_backbone:
            _give_own_rate(options, trainer)
        yield after_training


def _give_own_rate(options: RecipeOptions, trainer: CalibTrainer) -> None:
    """A higher learning rate for a head that was made for this data, unless the user gave one."""
    args, is_new = trainer.args, has_new_head(trainer.model) and options.conventions.new_head_has_own_rate
    if is_new and args.head_learning_rate is None and args.learning_rate < _HEAD_RATE:
        args.head_learning_rate = _HEAD_RATE


def _reads_images(trainer: CalibTrainer) -> bool:
    return trainer.model.main_input_name == "pixel_values"


def _dropouts(model: nn.Module) -> list[nn.Dropout]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Dropout) and layer.p > 0]


def _should_probe(options: ClassifierOptions, trainer: CalibTrainer) -> bool:
    args = trainer.args
    if not (has_new_head(trainer.model) and options.linear_probe):
        return False
    if not options.conventions.probes_every_head:
        if options.use_lora or args.head_temperature or trainer.runner.setup.is_split:
            return False
        if _dropouts(trainer.model):
            return options.freeze_backbone
    # A probe leans on small differences between features, which a high rate soon moves.
    is_gentle = options.freeze_backbone or args.learning_rate < _HEAD_RATE
    # A temperature slows a head, which would then never grow from zero.
    return bool("linear_probe" in options.given or is_gentle or args.head_temperature)


def _read_with_backbone(
    options: ClassifierOptions, trainer: CalibTrainer, draft: ReportDraft
) -> tuple[Features, Logistic | None, np.ndarray | None]:
    """The backbone's features; logistic regression on them, unless the classes are too many; its validation logits."""
    setup, splits, several_labels = trainer.runner.setup, draft.splits, draft.task.outputs.several_labels
    is_baseline, keeps = _reads_images(trainer), options.freeze_backbone and not setup.is_split
    read = [name for name in splits if options.freeze_backbone or is_baseline or name == "validation"]
    data = TrainerData(setup, {name: splits[name].rows for name in read}, shows_progress=True)
    inputs = without_labels(setup.on_device(data.sources["train"].first_batch()))
    features = Features(base_model(trainer.model), inputs, keeps)
    if features.layer is None:
        return features, None, None

    def of_batch(batch: MutableBatch) -> np.ndarray:
        with setup.kernels(trainer.model):
            return features.of(without_labels(setup.on_device(batch))).numpy()

    logger.info("Reading the data once with the pretrained backbone.")
    # A frozen backbone will not run again, and its states stay as they are.
    with draft.states.watching(trainer.model) if keeps else nullcontext():
        described = data.describe(of_batch, None if options.freeze_backbone else MOST_ROWS)
    if not several_labels:
        rows, labels = described["train"]
        trainer.head_sample = Sample(torch.from_numpy(rows), torch.from_numpy(hard_labels(labels)))
    for kept in ranks.all_gather_object(features.kept):
        features.kept |= kept
    if features.layer.out_features > MOST_BASELINE_CLASSES:
        return features, None, None
    # Its strength is chosen within the training rows, so that the validation rows can support a promise.
    own = {name: each for name, each in described.items() if name != "validation"}
    baseline, probe = fit_baseline(
        "the features of the frozen backbone", own, features.layer.out_features, several_labels
    )
    logits = probe.logits(described["validation"][0]) if "validation" in described else None
    if is_baseline:
        draft.baseline = baseline
        if logits is not None:
            baseline.outputs["validation"] = as_stored(logits, several_labels)
    return features, probe, logits


def _fallback_to_the_start(trainer: CalibTrainer, draft: ReportDraft, start_logits: np.ndarray) -> Callable[[], None]:
    """To call after training: it goes back to the frozen backbone and its probe, if validation data prefers those."""
    model = trainer.model
    frozen_names = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    start = {
        name: values.to("cpu", copy=True) for name, values in model.state_dict().items() if name not in frozen_names
    }

    def choose() -> None:
        trained = measure(trainer.runner, draft.task, draft.splits["validation"], "eval")[0]
        if OTHER_CLASS in trained.texts:  # Some rows have no label.
            return
        pairs = np.column_stack([np.zeros(start_logits.size), start_logits.ravel()])
        frozen = trained.with_logits(pairs if draft.task.outputs.several_labels else start_logits)
        # Under a temperature, which either would get.
        losses = [Temperature.fit(each).repaired(each).nll.mean() for each in (frozen, trained)]  # type: ignore[union-attr]
        trainer.update_record(task=trainer.record.task | {"models_compared": 2})
        if losses[0] < losses[1] and frozen.correct.mean() >= trained.correct.mean():
            logger.info("The validation data prefers the frozen backbone with its probe, so the run keeps that.")
            nn.Module.load_state_dict(model, start, strict=False)
            trainer.forget_measurements()
            draft.figures["kept_frozen_backbone"] = True

    return choose


@torch.no_grad()
def _start_from_probe(options: ClassifierOptions, trainer: CalibTrainer, layer: nn.Linear, probe: Logistic) -> None:
    layer.weight.copy_(torch.from_numpy(probe.weight))
    layer.bias.copy_(torch.from_numpy(probe.bias))
    logger.info("The new head starts as a linear probe: logistic regression on the backbone's features.")
    for dropout in _dropouts(trainer.model):  # It would drown the small differences that a probe leans on.
        dropout.p = 0.0
    if options.freeze_backbone and "learning_rate" not in options.given:
        trainer.args.learning_rate = _PROBED_RATE
