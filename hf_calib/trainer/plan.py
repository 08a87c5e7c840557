"""What a trainer will do with a model: a function of the model, the arguments and the data."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.priors import as_prior, unigram_prior
from hf_calib.losses.smoothing import IGNORE_INDEX, check_labels
from hf_calib.modeling import ranks
from hf_calib.modeling.behaviour import Behaviour, predicts_tokens
from hf_calib.modeling.sharding import full_shape
from hf_calib.modeling.trials import overridden
from hf_calib.trainer.arguments import COUNTED_PRIORS, COUNTING_SETTINGS, CalibArguments, class_terms_in_use, smooths
from hf_calib.trainer.loaders import single_pass_loader
from hf_calib.trainer.objectives.classes import ClassObjective, LabelsObjective
from hf_calib.trainer.objectives.probe import probe, probed
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.setup import Setup
from hf_calib.trainer.teacher import Teacher
from hf_calib.types import Batch, Collator
from hf_calib.vision.head import SharedBatchNorm
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)

_ROWS_PER_BATCH = 256


@dataclass(frozen=True)
class PlanInputs:
    """What a plan is made from.

    Attributes:
        model: Without wrappers.
        count_targets: Counts each class among the training targets. It is called only if a count is needed.
    """

    setup: Setup
    model: PreTrainedModel
    args: CalibArguments
    given_prior: Tensor | None
    count_targets: Callable[[Behaviour], Tensor]

    @property
    def has_prior_for_each_class(self) -> bool:
        return self.given_prior is not None and self.given_prior.ndim == 2

    def probe_key(self) -> tuple[object, ...]:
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

    def settings_key(self) -> tuple[object, ...]:
        names = (*COUNTING_SETTINGS, "class_weights", "distill_weight", "distill_temperature", "rdrop_weight")
        return smooths(self.args), *(getattr(self.args, name) for name in names)


@dataclass(frozen=True)
class Plan:
    """`objective` is None for a model whose loss is no cross-entropy, which trains as under the stock trainer."""

    objective: TokenObjective | None
    prior: Tensor | None
    probe_key: tuple[object, ...]
    settings_key: tuple[object, ...]

    def still_fits(self, given: PlanInputs) -> bool:
        return (self.probe_key, self.settings_key) == (given.probe_key(), given.settings_key())


def make_plan(
    given: PlanInputs, batch: Batch, earlier: Plan | None = None, counted_prior: Tensor | None = None
) -> Plan:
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
        excluded = (
            never_predicted(given.setup, behaviour.num_classes) if predicts_tokens(given.model, behaviour) else []
        )
        prior = unigram_prior(
            counts(), pseudo_count=args.prior_pseudo_count, exponent=args.prior_exponent, excluded=excluded
        )
    on_device = prior if prior is None or args.device.type == "cpu" else prior.float().to(args.device)
    shared = (given.model, behaviour, on_device, given.setup.teacher)
    if behaviour.one_label_per_row or class_terms_in_use(args) or given.has_prior_for_each_class:
        pixel_format, weights = _pixel_format(given, behaviour, batch), _class_weights(args, behaviour, counts)
        return Plan(ClassObjective(*shared, args, pixel_format, weights), prior, *keys)
    return Plan(TokenObjective(*shared, args.distill_weight, args.distill_temperature, args.rdrop_weight), prior, *keys)


def _behaviour(given: PlanInputs, batch: Batch) -> Behaviour | None:
    args, model, teacher = given.args, given.model, given.setup.teacher
    dense = class_terms_in_use(args) + (["a prior for each class"] if given.has_prior_for_each_class else [])
    why_unfused = f"{dense[0]} needs the logits" if dense else given.setup.why_unfused
    behaviour = probed(given.setup, batch, "fused_loss is False" if args.fused_loss is False else why_unfused)
    name = type(model).__name__
    if isinstance(behaviour, str):
        parts = {
            "Label smoothing": smooths(args),
            **dict.fromkeys(dense, True),
            "a teacher": teacher is not None,
            "rdrop_weight": args.rdrop_weight,
            "head_temperature": args.head_temperature,
            "fused_loss=True": args.fused_loss is True,
        }
        if wanted := [part for part, is_on in parts.items() if is_on]:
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


def _with_teacher(given: PlanInputs, teacher: Teacher, behaviour: Behaviour, batch: Batch) -> Behaviour:
    on_tokens, can_tile = predicts_tokens(given.model, behaviour), False
    teacher.match(given.model, behaviour.num_classes, on_tokens)
    if on_tokens:
        labels = {"labels": batch.get("labels", batch.get("shift_labels")).to(given.args.device)}
        can_tile = teacher.follow(probe(teacher.model, teacher.inputs(batch) | labels), behaviour)
    if behaviour.head is not None and not can_tile:
        return replace(behaviour, head=None, why_unfused="the teacher's logits cannot be tiled")
    return behaviour


def _pixel_format(given: PlanInputs, behaviour: Behaviour, batch: Batch) -> PixelFormat:
    perturbs = given.args.macs and given.args.consistency_weight
    if (given.args.mixup_alpha or perturbs) and not (behaviour.one_label_per_row and "pixel_values" in batch):
        raise InputError(
            "Mixup and the consistency term of MaCS are for image classifiers. "
            "Set mixup_alpha, or consistency_weight, to 0."
        )
    if perturbs and given.setup.processing_class is None:
        logger.warning(
            "MaCS has no image processor to read the pixels' scale from, and takes it as [0, 1]. Give processing_class."
        )
    return PixelFormat.of(given.setup.processing_class if perturbs else None)


def _label_frequencies(args: CalibArguments, counts: Tensor) -> Tensor:
    """From `[2, labels]` counts of no and of yes."""
    weights = (counts.double() + args.prior_pseudo_count) ** args.prior_exponent
    return weights[1] / weights.sum(0)


def _class_weights(args: CalibArguments, behaviour: Behaviour, count: Callable[[], Tensor]) -> Tensor | None:
    if args.class_weights == "balanced":
        counts = count().double()
        return torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 1.0)
    if args.class_weights and len(args.class_weights) != behaviour.num_classes:
        raise InputError(
            f"class_weights has {len(args.class_weights)} values, but the model has {behaviour.num_classes} classes."
        )
    return torch.tensor(args.class_weights, dtype=torch.float64) if args.class_weights else None


class Planner:
    """Keeps a trainer's plan, and makes another when the model, the settings or the training run is new."""

    def __init__(self, prior: Tensor | None) -> None:
        self.given_prior = None if prior is None else as_prior(prior)
        self._plan: Plan | None = None
        self._is_stale = False
        self._carried_prior: Tensor | None = None
        self._counts: dict[int, Tensor] | None = None

    @property
    def objective(self) -> TokenObjective | None:
        return None if self._plan is None else self._plan.objective

    @property
    def prior(self) -> Tensor | None:
        return self.given_prior if self._plan is None else self._plan.prior

    def start_training(self, carried_prior: Tensor | None) -> None:
        """The data may have changed, so it is counted again, unless a checkpoint brings its prior along."""
        self._is_stale, self._carried_prior = True, carried_prior

    @contextmanager
    def reusing_counts(self) -> Iterator[None]:
        """For a stretch in which the training data does not change, so that each new plan need not count it again."""
        with overridden(self, _counts=self._counts or {}):
            yield

    def explain_nan(self) -> None:
        if self.objective is not None:
            self.objective.explain_nan()

    def forget(self) -> None:
        self._plan = None

    def update(self, setup: Setup, batch: Batch) -> bool:
        """Returns whether the plan is new."""
        count_targets = partial(self._count_targets, setup)
        given = PlanInputs(setup, without_wrappers(setup.model), setup.args, self.given_prior, count_targets)
        if self._plan is not None and not self._is_stale and self._plan.still_fits(given):
            return False
        self._plan, self._is_stale = make_plan(given, batch, self._plan, self._carried_prior), False
        return True

    def _count_targets(self, setup: Setup, behaviour: Behaviour) -> Tensor:
        if setup.train_dataset is None:
            raise InputError(
                "The prior or the class weights are counted from train_dataset, which is missing. "
                "Give it, or set them yourself."
            )
        known = {} if self._counts is None else self._counts
        if behaviour.num_classes not in known:
            collator = collator_for_counting(setup.data_collator, behaviour)
            source = setup.source(setup.train_dataset, collator)
            known[behaviour.num_classes] = count_targets(setup, source, behaviour)
        return known[behaviour.num_classes]


def count_targets(setup: Setup, source: Source, behaviour: Behaviour) -> Tensor:
    args, num_classes = setup.args, behaviour.num_classes
    size = _ROWS_PER_BATCH if source.is_tokenised else args.train_batch_size
    loader, _ = single_pass_loader(setup, source, size, sort=False, max_stream_rows=args.prior_max_stream_rows)
    counts = torch.zeros(num_classes, dtype=torch.int64)
    if behaviour.alignment.several_labels:  # Of no and of yes, for each label.
        counts = torch.zeros(2, source.first_batch()["labels"].shape[1], dtype=torch.int64)
    with ranks.failing_together():
        for batch in tqdm(
            loader, "Counting the training targets", leave=False, disable=args.disable_tqdm or args.process_index > 0
        ):
            targets = behaviour.alignment.targets(batch).cpu()
            check_labels(targets, num_classes)
            if behaviour.alignment.several_labels:
                counts += torch.stack([(targets == answer).sum(0) for answer in (0, 1)])
            else:
                counts += targets[targets != IGNORE_INDEX].bincount(minlength=num_classes)
    counts = torch.stack(ranks.all_gather_object(counts)).sum(0)
    if not counts.any():
        raise InputError(f"The training data has no targets to count: every label is {IGNORE_INDEX}.")
    if source.is_stream:
        logger.info(f"Counted {int(counts.sum()):,} targets in the stream's first {args.prior_max_stream_rows:,} rows.")
    return counts


def masks_at_random(collator: Collator) -> bool:
    return collator.task == "masked" if isinstance(collator, CalibCollator) else bool(getattr(collator, "mlm", False))


def collator_for_counting(collator: Any, behaviour: Behaviour) -> Any:
    """A masked LM predicts each maskable token equally often, so counting them all removes the sampling noise."""
    if isinstance(collator, CalibCollator):
        counting = replace(collator, mlm_probability=1.0 if masks_at_random(collator) else None)
        counting.fit_to(collator.model, behaviour.alignment.shifts)
        return counting
    if masks_at_random(collator):
        collator = copy.copy(collator)
        collator.mlm_probability = 1.0
    return collator


def never_predicted(setup: Setup, num_classes: int) -> list[int]:
    """Padding, unless it is EOS, and the output layer's rows beyond the tokenizer."""
    config: Any = getattr(setup.model, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    tokenizer: Any = setup.processing_class or getattr(setup.data_collator, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    has_tokenizer = hasattr(tokenizer, "pad_token_id")
    pad, eos = (getattr(tokenizer if has_tokenizer else config, f"{name}_token_id", None) for name in ("pad", "eos"))
    size = len(getattr(tokenizer, "target_encoder", None) or tokenizer) if has_tokenizer else num_classes  # Marian's.
    unused = list(range(size, num_classes))
    is_eos = pad in eos if isinstance(eos, list) else pad == eos
    return unused if pad is None or is_eos or not 0 <= pad < num_classes else [pad, *unused]
