"""The trainer's settings."""

import argparse
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from transformers import HfArgumentParser, Seq2SeqTrainingArguments, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_calib.errors import InputError
from hf_calib.io.flags import boolean, option
from hf_calib.losses.smoothing import check_smoothing
from hf_calib.metrics.measures import LOWER
from hf_calib.metrics.names import better
from hf_calib.types import Json

COUNTED_PRIORS = ("unigram", "class_frequency")
PRIORS = ("uniform", *COUNTED_PRIORS)
HEAD_TEMPERATURES = ("auto", "no_csg", "sqrt")
_SCHEDULE_SETTINGS = ("label_smoothing_factor", "smoothing_schedule", "smoothing_start", "smoothing_ramp_steps")
COUNTING_SETTINGS = ("smoothing_prior", "prior_pseudo_count", "prior_exponent", "prior_max_stream_rows")
HEAD_SETTINGS = ("head_temperature", "head_norm")
CLASS_TERMS = ("focal_gamma", "confidence_penalty", "mixup_alpha", "macs")
MACS_SETTINGS = ("margin_weight", "consistency_weight", "macs_margin", "macs_noise_std", "macs_blur_sigma")
SCHEDULES = ("constant", "linear", "cosine", "auto")

if TYPE_CHECKING:
    _WordOrFlag = str | bool
    _WordOrNumbers = Any
else:
    _WordOrFlag = str  # HfArgumentParser reads `str | bool` as `bool`, and would refuse "auto".
    _WordOrNumbers = str | None


class UsualSize(int):
    """A batch size that the user did not choose. On a GPU, batches then hold as much as its memory allows."""


@dataclass
class CalibArguments(Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments`, with the prior and schedule of label smoothing, the fused loss and token budgets.

    Each field's `help` says what it does, and `docs/training.md` and `docs/recipes.md` explain them.

    Example:
        args = CalibArguments("out", smoothing_schedule="auto", smoothing_prior="unigram", max_tokens_per_batch=2048)
    """

    smoothing_prior: str = option(
        "uniform", "What labels are smoothed toward: uniform; or the targets' counts, as unigram or class_frequency."
    )
    prior_pseudo_count: float = option(0.1, "Added to each token's count in the unigram prior.")
    prior_exponent: float = option(1.0, "The unigram counts are raised to this power. Below 1 it flattens the prior.")
    prior_max_stream_rows: int = option(100_000, "How many rows of a streaming dataset the unigram prior counts.")
    smoothing_schedule: str = option(
        "constant",
        "constant; linear or cosine, from smoothing_start to label_smoothing_factor; or auto, which starts at "
        "label_smoothing_factor and is steered by the validation data.",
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
    cuda_graphs: _WordOrFlag = option(
        "auto",
        "Replay training steps from CUDA graphs. auto: where that is exact and pays. true: or else stop. false: never.",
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
        "Train a classifier on its logits divided by this: auto (the formula with CSG), no_csg (that without), "
        "sqrt, a number or none.",
    )
    head_norm: str = option("batch", "What comes before the head when it has a temperature: batch, layer or none.")
    csg_features: str = option(
        "pixels", "What an image task's CSG is computed on: pixels, or the model's features (model)."
    )
    head_learning_rate: float | None = option(
        None, "A learning rate for the layers outside the backbone, such as a new head; by default learning_rate."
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
    rdrop_weight: float = option(
        0.0, "R-Drop: run each batch twice, and weigh the divergence between the two dropout passes by this."
    )
    average_checkpoints: int = option(
        0, "End with the mean of this many checkpoints' weights: the last ones, or those that lead up to the best."
    )
    fast_cpu_kernels: bool = option(
        True, "On the CPU, use faster float32 kernels for linear layers and dropout. Dropout then draws other masks."
    )
    per_device_eval_batch_size: int = option(
        UsualSize(8), "Rows at a time in measuring and generating. Unless it is given, a GPU takes as many as fit."
    )
    restore_callback_states_from_checkpoint: bool = option(
        True, "Restore the callbacks' states, such as the patience of early stopping, when resuming."
    )

    def __post_init__(self) -> None:
        for name in ("fused_loss", "cuda_graphs"):
            if isinstance(word := getattr(self, name), str):
                setattr(self, name, {"true": True, "false": False}.get(word.lower(), word.lower()))
        if self.greater_is_better is None and _lower_is_better(self.metric_for_best_model):  # type: ignore[has-type]
            self.greater_is_better = False
        check_arguments(self)
        super().__post_init__()


@dataclass
class RecipeArguments(CalibArguments):
    """A recipe trains, validates and tests unless it is told otherwise."""

    do_train: bool = option(True, "Train the model.")
    do_eval: bool = option(True, "Measure the model on the validation data.")
    do_predict: bool = option(True, "Measure the model on the test data.")
    resume_from_checkpoint: str | None = option(
        None, "A checkpoint's folder. With no value, the last whole one in output_dir.", nargs="?", const="last"
    )


def stock_parser() -> argparse.ArgumentParser:
    """A flag for each training argument, as Transformers declares them, to be a parent of our own parser."""
    parser = HfArgumentParser(RecipeArguments, add_help=False)
    for action in parser._actions:
        if action.type is string_to_bool:
            action.type, action.nargs, action.const = boolean, "?", True
    return parser


def _lower_is_better(metric: str | None) -> bool:
    """The stock arguments get a loss right, and `neg_log_loss` is the user's to decide."""
    return metric is not None and better(metric) == LOWER and not metric.endswith("loss")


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
    if args.use_liger_kernel:
        args.liger_kernel_config = _without_liger_loss(args.liger_kernel_config or {})
    return args


def _without_liger_loss(config: dict[str, bool]) -> dict[str, bool]:
    """Liger's other kernels combine with our loss."""
    losses = ("fused_linear_cross_entropy", "cross_entropy")
    for name in losses:
        if config.get(name):
            raise InputError(f"liger_kernel_config asks for {name}, but this trainer has a loss of its own. Drop that.")
    return config | dict.fromkeys(losses, False)


def check_arguments(args: CalibArguments) -> None:
    check_smoothing(args.label_smoothing_factor, "label_smoothing_factor")
    check_smoothing(args.smoothing_start, "smoothing_start")
    choices = {
        "smoothing_prior": PRIORS,
        "smoothing_schedule": SCHEDULES,
        "fused_loss": ("auto", True, False),
        "cuda_graphs": ("auto", True, False),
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
        "head_learning_rate",
        "average_checkpoints",
        "rdrop_weight",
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
    if args.smoothing_schedule in ("constant", "auto") and (args.smoothing_start or args.smoothing_ramp_steps):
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
    return bool(args.label_smoothing_factor or args.smoothing_start or args.smoothing_schedule == "auto")


def objective_settings(args: CalibArguments, prior_is_given: bool, has_teacher: bool) -> Json:
    """The settings of each part of the objective that is on."""
    names = [*_SCHEDULE_SETTINGS, *class_terms_in_use(args)]
    names += COUNTING_SETTINGS if args.smoothing_prior in COUNTED_PRIORS else ()
    names += ("rdrop_weight",) if args.rdrop_weight else ()
    names += MACS_SETTINGS if args.macs else ()
    names += HEAD_SETTINGS if args.head_temperature else ()
    names += ("distill_weight", "distill_temperature") if has_teacher and args.distill_weight else ()
    settings = {name: getattr(args, name) for name in names}
    return {**settings, "smoothing_prior": "given" if prior_is_given else args.smoothing_prior}


def show_messages(args: CalibArguments) -> None:
    """Our few messages show by default, on the first rank, unless the user has configured them."""
    ours = logging.getLogger("hf_calib")
    if ours.level == logging.NOTSET:
        chosen = logging.INFO if args.log_level == "passive" else args.get_process_log_level()
        ours.setLevel(chosen if args.process_index == 0 else logging.ERROR)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())
