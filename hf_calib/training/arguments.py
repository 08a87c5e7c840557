"""The trainer's settings."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from hf_calib.errors import InputError
from hf_calib.losses.checks import check_smoothing
from hf_calib.metrics.meter import LOWER_IS_BETTER

COUNTED_PRIORS = ("unigram", "class_frequency")
PRIORS = ("uniform", *COUNTED_PRIORS)
HEAD_TEMPERATURES = ("auto", "no_csg", "sqrt")
CLASS_TERMS = ("focal_gamma", "confidence_penalty", "mixup_alpha", "macs")
MACS_SETTINGS = ("margin_weight", "consistency_weight", "macs_margin", "macs_noise_std", "macs_blur_sigma")
SCHEDULES = ("constant", "linear", "cosine")

if TYPE_CHECKING:
    _WordOrFlag = str | bool
    _WordOrNumbers = Any
else:
    _WordOrFlag = str  # HfArgumentParser reads `str | bool` as `bool`, and would refuse "auto".
    _WordOrNumbers = str | None


def option(default: Any, description: str, **parser_settings: Any) -> Any:
    return field(default=default, metadata={"help": description, **parser_settings})


@dataclass
class CalibArguments(Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments`, with the prior and schedule of label smoothing, the fused loss and token budgets."""

    smoothing_prior: str = option(
        "uniform", "What labels are smoothed toward: uniform; or the targets' counts, as unigram or class_frequency."
    )
    prior_pseudo_count: float = option(0.1, "Added to each token's count in the unigram prior.")
    prior_exponent: float = option(1.0, "The unigram counts are raised to this power. Below 1 it flattens the prior.")
    prior_max_stream_rows: int = option(100_000, "How many rows of a streaming dataset the unigram prior counts.")
    smoothing_schedule: str = option(
        "constant", "constant, or linear or cosine: from smoothing_start to label_smoothing_factor."
    )
    smoothing_start: float = option(0.0, "Where a smoothing schedule starts.")
    smoothing_ramp_steps: float | None = option(
        None, "How long the schedule lasts: steps, or below 1 a share of the run. By default the whole run."
    )
    fused_loss: _WordOrFlag = option(
        "auto",
        "Compute the loss without the full logits. auto: where that is exact. true: or else stop. false: never.",
        nargs="?",
        const="true",
    )
    max_tokens_per_batch: int | None = option(
        None,
        "Train on batches of rows of like length, with at most this many tokens on each device: source and target "
        "together, padding included. It takes the place of per_device_train_batch_size; 0 turns it off.",
    )
    head_temperature: _WordOrNumbers = option(
        None,
        "Train a classifier on its logits divided by this: a number, auto (the analytic one), no_csg, sqrt or none.",
    )
    head_norm: str = option("batch", "What comes before the head when it has a temperature: batch, layer or none.")
    csg_features: str = option(
        "pixels", "What an image task's CSG is computed on: pixels, or the model's features (model)."
    )
    class_weights: _WordOrNumbers = option(None, "A weight for each class, separated by commas; or balanced.")
    focal_gamma: float = option(0.0, "The exponent of the focal loss.")
    confidence_penalty: float = option(0.0, "The weight of the reward for the prediction's entropy.")
    mixup_alpha: float = option(0.0, "Mix images with shares from Beta(alpha, alpha). 0 turns it off.")
    macs: bool = option(False, "Add the margin and consistency terms of MaCS.")
    margin_weight: float = option(0.02, "MaCS: the weight of the margin term.")
    consistency_weight: float = option(0.5, "MaCS: the weight of the consistency term.")
    macs_margin: float = option(1.0, "MaCS: the margin that the true class's logit should have.")
    macs_noise_std: float = option(0.05, "MaCS: the deviation of the noise, as a share of the pixels' full range.")
    macs_blur_sigma: float = option(0.5, "MaCS: the deviation of the blur, in pixels.")
    distill_weight: float = option(0.8, "With a teacher: the divergence's share of the loss. The labels get the rest.")
    distill_temperature: float = option(2.0, "With a teacher: the temperature of both models in the divergence.")
    fast_cpu_kernels: bool = option(
        True, "On the CPU, use faster float32 kernels for linear layers and dropout. Dropout then draws other masks."
    )
    restore_callback_states_from_checkpoint: bool = option(
        True, "Restore the callbacks' states, such as the patience of early stopping, when resuming."
    )

    def __post_init__(self) -> None:
        if isinstance(self.fused_loss, str):
            word = self.fused_loss.lower()
            self.fused_loss = {"true": True, "false": False}.get(word, word)
        if self.greater_is_better is None and _lower_is_better(self.metric_for_best_model):  # type: ignore[has-type]
            self.greater_is_better = False
        check_arguments(self)
        super().__post_init__()


def _lower_is_better(metric: str | None) -> bool:
    return metric is not None and metric.rpartition("_")[2] in LOWER_IS_BETTER


def completed(args: TrainingArguments | None) -> CalibArguments:
    """Give stock arguments the settings they lack, in place: a script may hold on to them, or have added its own."""
    if args is None:
        return CalibArguments("tmp_trainer")
    if not isinstance(args, CalibArguments):
        for setting in fields(CalibArguments):
            if not hasattr(args, setting.name):
                setattr(args, setting.name, setting.default)
        # Stock arguments have already guessed that more is better, and would keep the worst checkpoint.
        if _lower_is_better(args.metric_for_best_model):
            args.greater_is_better = False
    check_arguments(args)
    return args


def check_arguments(args: CalibArguments) -> None:
    check_smoothing(args.label_smoothing_factor, "label_smoothing_factor")
    check_smoothing(args.smoothing_start, "smoothing_start")
    choices = {
        "smoothing_prior": PRIORS,
        "smoothing_schedule": SCHEDULES,
        "fused_loss": ("auto", True, False),
        "head_norm": ("batch", "layer", "none"),
        "csg_features": ("pixels", "model"),
    }
    for name, allowed in choices.items():
        if not isinstance(getattr(args, name), str | bool) or getattr(args, name) not in allowed:
            advice = " A prior of your own goes to CalibTrainer(prior=...)." if name == "smoothing_prior" else ""
            raise InputError(f"{name} is {getattr(args, name)!r}. Choose from {', '.join(map(str, allowed))}.{advice}")
    for name in (
        "prior_pseudo_count",
        "prior_exponent",
        "smoothing_ramp_steps",
        "max_tokens_per_batch",
        *CLASS_TERMS,
        *MACS_SETTINGS,
    ):
        if not 0 <= (getattr(args, name) or 0) < math.inf:
            raise InputError(f"{name} is {getattr(args, name)}, but must be a finite number, 0 or more.")
    check_smoothing(args.distill_weight, "distill_weight")
    if not 0 < args.distill_temperature < math.inf:
        raise InputError(f"distill_temperature is {args.distill_temperature}, but must be above 0.")
    args.head_temperature = _head_temperature(args.head_temperature)
    args.class_weights = _class_weights(args.class_weights)
    for name in () if args.macs else MACS_SETTINGS:
        if getattr(args, name) != getattr(CalibArguments, name):
            raise InputError(f"{name} is set, but does nothing unless macs is on.")
    if args.prior_max_stream_rows < 1:
        raise InputError(f"prior_max_stream_rows is {args.prior_max_stream_rows}, but must be at least 1.")
    if args.smoothing_schedule == "constant" and (args.smoothing_start or args.smoothing_ramp_steps):
        raise InputError("smoothing_start and smoothing_ramp_steps need smoothing_schedule linear or cosine.")
    if args.max_tokens_per_batch and args.auto_find_batch_size:
        raise InputError("auto_find_batch_size cannot shrink max_tokens_per_batch. Turn one of them off.")


def _head_temperature(setting: Any) -> str | float | None:
    word = str(setting).lower()
    if word == "none" or word in HEAD_TEMPERATURES:
        return None if word == "none" else word
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise InputError(
        f"head_temperature is {setting!r}. Give a positive number, or one of {', '.join(HEAD_TEMPERATURES)}, none."
    )


def _class_weights(setting: Any) -> str | list[float] | None:
    if setting is None or (isinstance(setting, str) and setting == "balanced"):
        return setting
    with suppress(ValueError, TypeError):
        weights = [float(each) for each in (setting.split(",") if isinstance(setting, str) else setting)]
        if all(0 <= weight < math.inf for weight in weights) and any(weights):
            return weights
    raise InputError(f"class_weights is {setting!r}. Give 'balanced', or a finite weight of 0 or more for each class.")


def class_terms_in_use(args: CalibArguments) -> list[str]:
    return [name for name in (*CLASS_TERMS, "class_weights") if getattr(args, name)]


def smooths(args: CalibArguments) -> bool:
    return bool(args.label_smoothing_factor or args.smoothing_start)


def smoothing_at(args: CalibArguments, step: int, max_steps: int) -> float:
    """ε for the update that follows `step` finished ones. A whole-run schedule arrives at the last update."""
    ramp = max_steps - 1 if args.smoothing_ramp_steps is None else args.smoothing_ramp_steps
    ramp = ramp * max_steps if ramp < 1 else ramp
    if args.smoothing_schedule == "constant" or step >= ramp:
        return args.label_smoothing_factor
    progress = step / ramp if args.smoothing_schedule == "linear" else (1 - math.cos(math.pi * step / ramp)) / 2
    return args.smoothing_start + progress * (args.label_smoothing_factor - args.smoothing_start)
