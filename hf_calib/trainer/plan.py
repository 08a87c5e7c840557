"""What a trainer will do with a model: a function of the model, the arguments and the data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.priors import as_prior, unigram_prior
from hf_calib.modeling.behaviour import Behaviour, predicts_tokens
from hf_calib.modeling.sharding import full_shape
from hf_calib.trainer.arguments import COUNTED_PRIORS, COUNTING_SETTINGS, class_terms_in_use, smooths
from hf_calib.trainer.objectives.classes import ClassObjective
from hf_calib.trainer.objectives.labels import LabelsObjective
from hf_calib.trainer.objectives.probe import probe
from hf_calib.trainer.objectives.teacher import Teacher
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.vision.head import SharedBatchNorm
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanInputs:
    """What a plan is made from.

    Attributes:
        model: Without wrappers.
        why_unfused: What rules the fused loss out, whatever the model is like; empty if nothing does.
        probe: From a batch and a reason not to fuse, to the model's behaviour or why its loss is no cross-entropy.
        count_targets: Counts each class among the training targets. It is called only if a count is needed.
        never_predicted: The tokens, of so many, that get no share of a counted prior.
    """

    model: Any
    args: Any
    processor: Any
    given_prior: Tensor | None
    teacher: Teacher | None
    why_unfused: str
    probe: Callable[[Any, str], Behaviour | str]
    count_targets: Callable[[Behaviour], Tensor]
    never_predicted: Callable[[int], list[int]]

    @property
    def has_prior_for_each_class(self) -> bool:
        return self.given_prior is not None and self.given_prior.ndim == 2

    def probe_key(self) -> tuple[Any, ...]:
        """Changes when the model has to be probed again: it was replaced, resized, frozen or configured otherwise."""
        # Training and saving set these by themselves.
        incidental = ("_token_id", "architectures", "dtype", "use_cache", "_version", "_name_or_path", "problem_type")
        config = getattr(getattr(self.model, "config", None), "__dict__", {})
        settings = {
            name: value
            for name, value in config.items()
            if isinstance(value, bool | int | float | str) and not name.endswith(incidental)
        }
        shapes = [
            (full_shape(parameter), parameter.requires_grad)
            for module in self.model.modules()
            if not isinstance(module, SharedBatchNorm)  # It comes with a head temperature, and changes no loss.
            for parameter in module.parameters(recurse=False)
        ]
        return self.model, shapes, settings, self.args.fused_loss, class_terms_in_use(self.args)

    def settings_key(self) -> tuple[Any, ...]:
        names = (*COUNTING_SETTINGS, "class_weights", "distill_weight", "distill_temperature")
        return smooths(self.args), *(getattr(self.args, name) for name in names)


@dataclass(frozen=True)
class Plan:
    """`objective` is None for a model whose loss is no cross-entropy, which trains as under the stock trainer."""

    objective: TokenObjective | None
    prior: Tensor | None
    probe_key: tuple[Any, ...]
    settings_key: tuple[Any, ...]

    def still_fits(self, given: PlanInputs) -> bool:
        return (self.probe_key, self.settings_key) == (given.probe_key(), given.settings_key())


def make_plan(given: PlanInputs, batch: Any, earlier: Plan | None = None, counted_prior: Tensor | None = None) -> Plan:
    """`batch` is any labelled batch. An `earlier` plan spares probing the same model again, and nothing else."""
    args, keys = given.args, (given.probe_key(), given.settings_key())
    if earlier is not None and earlier.objective is not None and earlier.probe_key == keys[0]:
        behaviour: Behaviour | None = earlier.objective.behaviour
    else:
        behaviour = _behaviour(given, batch)
    if behaviour is None:
        return Plan(None, given.given_prior, *keys)
    counts = cache(lambda: given.count_targets(behaviour))
    if behaviour.alignment.several_labels:
        frequencies = _label_frequencies(args, counts()) if args.smoothing_prior in COUNTED_PRIORS else None
        return Plan(LabelsObjective(given.model, behaviour, frequencies, args), frequencies, *keys)
    prior = given.given_prior
    if prior is not None:
        as_prior(prior, behaviour.num_classes)
    elif counted_prior is not None and len(counted_prior) == behaviour.num_classes:
        prior = counted_prior
    elif args.smoothing_prior in COUNTED_PRIORS:
        excluded = given.never_predicted(behaviour.num_classes) if predicts_tokens(given.model, behaviour) else []
        prior = unigram_prior(
            counts(), pseudo_count=args.prior_pseudo_count, exponent=args.prior_exponent, excluded=excluded
        )
    on_device = prior if prior is None or args.device.type == "cpu" else prior.float().to(args.device)
    shared = (given.model, behaviour, on_device, given.teacher)
    if behaviour.one_label_per_row or class_terms_in_use(args) or given.has_prior_for_each_class:
        pixel_format, weights = _pixel_format(given, behaviour, batch), _class_weights(args, behaviour, counts)
        return Plan(ClassObjective(*shared, args, pixel_format, weights), prior, *keys)
    return Plan(TokenObjective(*shared, args.distill_weight, args.distill_temperature), prior, *keys)


def _behaviour(given: PlanInputs, batch: Any) -> Behaviour | None:
    args, model, teacher = given.args, given.model, given.teacher
    dense = class_terms_in_use(args) + ["a prior for each class"] * given.has_prior_for_each_class
    why_unfused = f"{dense[0]} needs the logits" if dense else given.why_unfused
    behaviour = given.probe(batch, "fused_loss is False" if args.fused_loss is False else why_unfused)
    name = type(model).__name__
    if isinstance(behaviour, str):
        others = {
            "a teacher": teacher is not None,
            "head_temperature": args.head_temperature,
            "fused_loss=True": args.fused_loss is True,
        }
        if wanted := ["Label smoothing"] * smooths(args) + dense + [part for part, is_on in others.items() if is_on]:
            raise InputError(
                f"{wanted[0]} needs a softmax over single labels, but {name} does not fit: {behaviour}. "
                "Turn it off to train with the model's own loss."
            )
        logger.info(f"{name} keeps its own loss, and gets no calibration metrics: {behaviour}.")
        return None
    if behaviour.alignment.several_labels:
        others = {
            "A teacher": teacher,
            "A prior of your own": given.given_prior,
            "head_temperature": args.head_temperature,
        }
        if wanted := dense + [part for part, setting in others.items() if setting is not None]:
            raise InputError(f"{wanted[0]} needs one label a row, and this model takes several. Turn it off.")
    if teacher is not None:
        behaviour = _with_teacher(given, teacher, behaviour, batch)
    if behaviour.head is not None:
        logger.info(f"Using the fused loss for {name}.")
    elif args.fused_loss is True:
        raise InputError(
            f"fused_loss is True, but {name} cannot be fused: {behaviour.why_unfused}. Use fused_loss='auto'."
        )
    elif not behaviour.one_label_per_row:
        logger.info(f"Using the unfused loss for {name}: {behaviour.why_unfused}.")
    return behaviour


def _with_teacher(given: PlanInputs, teacher: Teacher, behaviour: Behaviour, batch: Any) -> Behaviour:
    on_tokens, can_tile = predicts_tokens(given.model, behaviour), False
    teacher.match(given.model, behaviour.num_classes, on_tokens)
    if on_tokens:
        labels = {"labels": batch.get("labels", batch.get("shift_labels")).to(given.args.device)}
        can_tile = teacher.follow(probe(teacher.model, teacher.inputs(batch) | labels), behaviour)
    if behaviour.head is not None and not can_tile:
        return replace(behaviour, head=None, why_unfused="the teacher's logits cannot be tiled")
    return behaviour


def _pixel_format(given: PlanInputs, behaviour: Behaviour, batch: Any) -> PixelFormat:
    perturbs = given.args.macs and given.args.consistency_weight
    if (given.args.mixup_alpha or perturbs) and not (behaviour.one_label_per_row and "pixel_values" in batch):
        raise InputError(
            "Mixup and the consistency term of MaCS are for image classifiers. "
            "Set mixup_alpha, or consistency_weight, to 0."
        )
    if perturbs and given.processor is None:
        logger.warning(
            "MaCS has no image processor to read the pixels' scale from, and takes it as [0, 1]. Give processing_class."
        )
    return PixelFormat.of(given.processor if perturbs else None)


def _label_frequencies(args: Any, counts: Tensor) -> Tensor:
    """From `[2, labels]` counts of no and of yes."""
    weights = (counts.double() + args.prior_pseudo_count) ** args.prior_exponent
    return weights[1] / weights.sum(0)


def _class_weights(args: Any, behaviour: Behaviour, count: Callable[[], Tensor]) -> Tensor | None:
    if args.class_weights == "balanced":
        counts = count().double()
        return torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 1.0)
    if args.class_weights and len(args.class_weights) != behaviour.num_classes:
        raise InputError(
            f"class_weights has {len(args.class_weights)} values, but the model has {behaviour.num_classes} classes."
        )
    return torch.tensor(args.class_weights, dtype=torch.float64) if args.class_weights else None
