"""Whatever can be refused before the first training step."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from hf_calib.data.models import base_model, device_of, forward_arguments, is_partitioned, without_wrappers
from hf_calib.data.packing import LENGTHS, packed_batch
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import Behaviour, has_labels, without_labels
from hf_calib.modeling.folding import check_can_merge, logits_of, mismatch, tolerance
from hf_calib.trainer.arguments import class_terms_in_use, smooths
from hf_calib.trainer.objectives.probe import repeats_input
from hf_calib.trainer.objectives.tokens import TokenObjective

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE, _MOST_STREAM_BATCHES = 16, 1000


def parts_in_use(args: Any, teacher: Any) -> list[str]:
    """The parts of our objective that a loss of the user's own would drop."""
    teaches = teacher is not None and bool(args.distill_weight)
    return ["label smoothing"] * smooths(args) + class_terms_in_use(args) + ["a teacher"] * teaches


def check_combination(trainer: TrainerParts, prior: Any, teacher: Any) -> None:
    args = trainer.args
    if trainer.compute_loss_func is not None and smooths(args):
        raise InputError(
            "compute_loss_func replaces the loss, so label_smoothing_factor would do nothing. Set it to 0, and "
            "call smoothed_cross_entropy inside your function; or drop compute_loss_func."
        )
    if trainer.compute_loss_func is not None and (dropped := parts_in_use(args, teacher)):
        raise InputError(f"compute_loss_func replaces the loss, so {dropped[0]} would do nothing. Keep one of them.")
    if teacher is not None and teacher is trainer.model:
        raise InputError("The teacher is the student itself, and would be frozen with it. Give a copy.")
    if smooths(args) and teacher is not None and args.distill_weight:
        logger.warning("Label smoothing dilutes what the teacher says about the other classes. Compare with ε = 0.")
    if smooths(args) and args.head_temperature in ("auto", "no_csg"):
        logger.warning("Label smoothing together with the analytic temperature sometimes hurts. Compare with ε = 0.")
    if not smooths(args) and (prior is not None or args.smoothing_prior != "uniform"):
        logger.warning("The prior does nothing while label_smoothing_factor is 0. Set that too; 0.1 is usual.")
    if prior is not None and args.smoothing_prior != "uniform":
        raise InputError(f"Both prior= and smoothing_prior={args.smoothing_prior!r} are set. Keep one of them.")


def check_training(trainer: TrainerParts) -> None:
    args, model = trainer.args, without_wrappers(trainer.model)
    if args.smoothing_schedule == "auto" and trainer.eval_dataset is None:
        raise InputError(
            "smoothing_schedule 'auto' steers ε by validation data, and there is none. Give eval_dataset (in a "
            "recipe, leave --do_eval on), or set a fixed label_smoothing_factor with the schedule 'constant'."
        )
    if hasattr(base_model(model), "calibration_hook"):
        raise InputError("This model went through apply_calibration, and cannot be trained. Load it again.")
    _check_best_metric(args, trainer.eval_dataset)
    if (config := getattr(model, "generation_config", None)) is not None:
        try:
            copy.deepcopy(config).validate(strict=True)
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"The model could not be saved after training. Mend its generation_config: {reason}"
            ) from None
    if args.load_best_model_at_end and saves_derived_prompts(model):
        raise InputError(
            "PEFT saves only the output of this prompt encoder, so the best model cannot be loaded back into it. "
            "Turn load_best_model_at_end off, and load that checkpoint with PeftModel.from_pretrained afterwards."
        )
    _check_arrangement(trainer)


def _check_arrangement(trainer: TrainerParts) -> None:
    args = trainer.args
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    gathers = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    if deepspeed is not None and deepspeed.zero_stage == 3 and not deepspeed.hf_ds_config.is_true(gathers):
        raise InputError(
            "Under this ZeRO-3 configuration no model that from_pretrained can load would be saved. Set "
            f"zero3_save_16bit_model in Accelerate's configuration, or {gathers} in DeepSpeed's."
        )
    is_split = sharding.is_split(trainer) or args.n_gpu > 1
    adds_head = args.head_temperature and trainer._head is None
    if adds_head and args.n_gpu > 1:
        raise InputError("head_temperature does not work with DataParallel. Start with `accelerate launch` instead.")
    if adds_head and not sharding.can_be_whole(trainer):
        raise InputError(
            "head_temperature needs the whole model on one device before training, and this one is sharded already "
            "or too large. Let Accelerate's configuration shard it, or set head_temperature to none."
        )
    if args.average_checkpoints and is_split and args.n_gpu <= 1:
        raise InputError("average_checkpoints does not work with FSDP or DeepSpeed. Use one device or DDP.")
    if adds_head and trainer.optimizer is not None:
        raise InputError(
            "head_temperature adds parameters, so the trainer must create the optimiser. Use optimizer_cls_and_kwargs."
        )


def check_can_fold(trainer: TrainerParts) -> None:
    model = without_wrappers(trainer.model)
    if sharding.is_split(trainer):
        raise InputError("A repair cannot be folded into sharded weights. Run `hf-calib export` on the saved run.")
    check_can_merge(model)


def saves_derived_prompts(model: Any) -> bool:
    encoders = getattr(model, "prompt_encoder", {}).values()
    return any(len(list(encoder.parameters())) > 1 for encoder in encoders)


def _check_best_metric(args: Any, sets: Any) -> None:
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if metric and isinstance(sets, dict) and not any(metric.startswith(f"{name}_") for name in sets):
        choices = " or ".join(f"'{name}_{metric}'" for name in sets)
        raise InputError(
            f"metric_for_best_model is {metric!r}, but there are several evaluation sets. Say which: {choices}."
        )


def check_data(sources: Mapping[str, Source], objective: TokenObjective, masks_at_random: bool) -> None:
    """So that a bad row in the validation data does not wait for the first evaluation."""
    for name, source in sources.items():
        try:
            source.check_labels(objective.behaviour.num_classes)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        batches = islice(source.batches(_ROWS_AT_ONCE), _MOST_STREAM_BATCHES if source.is_stream else None)
        if not masks_at_random and not any(
            not has_labels(batch) or (objective.targets(batch) != IGNORE_INDEX).any() for batch in batches
        ):
            raise InputError(
                f"{name} has no targets: every label is {IGNORE_INDEX}. "
                "Check the masks, and that truncation does not cut off every answer."
            )


def refuse_copying(behaviour: Behaviour, batch: Mapping[str, Any]) -> None:
    """For labels that are the user's own. Those that our collator makes, it shifts for such a model."""
    unshifted = not behaviour.alignment.shifts and batch.get("shift_labels") is None
    if unshifted and (batch["labels"] >= 0).sum() > 2 and repeats_input(batch):
        raise InputError(
            "The labels equal the input, but this model's own loss does not shift them, so it will learn to copy. "
            "Shift the labels by one position, or leave them out and let CalibCollator make them."
        )


def check_packing(model: Any, tokenizer: Any, device: torch.device) -> None:
    """A document's logits must be the same behind another as alone. Recurrent layers carry the other one along.

    Example:
        check_packing(model, tokenizer, args.device)
    """
    first, second = np.random.default_rng(0).integers(len(tokenizer), size=(2, 6))
    rows = [
        {"input_ids": np.concatenate(pair), LENGTHS: np.array([6, 6])} for pair in ((first, second), (second, first))
    ]
    with sharding.without_engine(model, device) if is_partitioned(model) else nullcontext():
        batch = send_to_device(without_labels(packed_batch(rows, 0, 1)), device_of(model))
        can_pack = {"position_ids", "use_cache"} <= forward_arguments(model)
        logits = logits_of(model, batch | {"use_cache": False}) if can_pack else None
    if logits is None or mismatch(logits[0, 6:], logits[1, :6]) > 10 * tolerance(model.dtype):
        raise InputError(
            f"{type(base_model(model)).__name__} lets the documents of a packed row see each other. Leave --packing "
            "out: batches by token count waste little on padding too."
        )


def check_base_trainer(trainer: TrainerParts) -> None:
    """The settings of TRL's own loss, which ours takes the place of."""
    if (kind := getattr(trainer.args, "loss_type", "nll")) != "nll":
        raise InputError(f"loss_type is {kind!r}, and CalibMixin replaces that loss with its own. Leave it at 'nll'.")
    if hasattr(trainer, "aux_loss_enabled"):
        config = base_model(trainer.model).config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0
        wanted = trainer.router_aux_loss_coef if trainer.aux_loss_enabled else 0.0
        if own != wanted:
            raise InputError(
                f"TRL would weigh the routers' loss by {wanted:g}, and CalibMixin follows the model's config, which "
                f"says {own:g}. Load the model with output_router_logits=True and router_aux_loss_coef={wanted:g}."
            )
