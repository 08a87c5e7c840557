"""Whatever can be refused before the first training step."""

import logging
import re
from collections.abc import Mapping
from itertools import islice

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.data.models import base_model, without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.modeling.behaviour import Behaviour, has_labels
from hf_calib.modeling.folding import check_can_merge
from hf_calib.modeling.generation import make_savable
from hf_calib.trainer.arguments import CalibArguments, class_terms_in_use, smooths
from hf_calib.trainer.objectives.probe import repeats_input
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.setup import Setup
from hf_calib.types import Batch, Examples

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE, _MOST_STREAM_BATCHES = 16, 1000


def parts_in_use(args: CalibArguments, teacher: PreTrainedModel) -> list[str]:
    """The parts of our objective that a loss of the user's own would drop."""
    parts = {
        "label smoothing": smooths(args),
        **dict.fromkeys(class_terms_in_use(args), True),
        "a teacher": teacher is not None and args.distill_weight,
        "rdrop_weight": args.rdrop_weight,
    }
    return [part for part, is_on in parts.items() if is_on]


def check_combination(setup: Setup, prior: Tensor | None, teacher: PreTrainedModel) -> None:
    args = setup.args
    if setup.has_loss_function and smooths(args):
        raise InputError(
            "compute_loss_func replaces the loss, so label_smoothing_factor would do nothing. Set it to 0, and "
            "call smoothed_cross_entropy inside your function; or drop compute_loss_func."
        )
    if setup.has_loss_function and (dropped := parts_in_use(args, teacher)):
        raise InputError(f"compute_loss_func replaces the loss, so {dropped[0]} would do nothing. Keep one of them.")
    if teacher is not None and teacher is setup.model:
        raise InputError("The teacher is the student itself, and would be frozen with it. Give a copy.")
    if smooths(args) and teacher is not None and args.distill_weight:
        logger.warning("Label smoothing dilutes what the teacher says about the other classes. Compare with ε = 0.")
    if smooths(args) and args.head_temperature in ("auto", "no_csg"):
        logger.warning("Label smoothing together with the analytic temperature sometimes hurts. Compare with ε = 0.")
    if not smooths(args) and (prior is not None or args.smoothing_prior != "uniform"):
        logger.warning("The prior does nothing while label_smoothing_factor is 0. Set that too; 0.1 is usual.")
    if prior is not None and args.smoothing_prior != "uniform":
        raise InputError(f"Both prior= and smoothing_prior={args.smoothing_prior!r} are set. Keep one of them.")


def check_training(setup: Setup, adds_head: bool, has_optimizer: bool) -> None:
    """`adds_head` says that a head with a temperature is still to be put in."""
    args, model = setup.args, without_wrappers(setup.model)
    if args.smoothing_schedule == "auto" and setup.eval_dataset is None:
        raise InputError(
            "smoothing_schedule 'auto' steers ε by validation data, and there is none. Give eval_dataset (in a "
            "recipe, leave --do_eval on), or set a fixed label_smoothing_factor with the schedule 'constant'."
        )
    if hasattr(base_model(model), "calibration_hook"):
        raise InputError("This model went through apply_calibration, and cannot be trained. Load it again.")
    if args.rdrop_weight and not _has_dropout(model):
        raise InputError(
            "rdrop_weight compares two dropout passes, and this model has no dropout. Set some in its config, or set "
            "rdrop_weight to 0."
        )
    _check_best_metric(args, setup.eval_dataset)
    make_savable(model)
    if args.load_best_model_at_end and saves_derived_prompts(model):
        raise InputError(
            "PEFT saves only the output of this prompt encoder, so the best model cannot be loaded back into it. "
            "Turn load_best_model_at_end off, and load that checkpoint with PeftModel.from_pretrained afterwards."
        )
    _check_arrangement(setup, adds_head, has_optimizer)


def _has_dropout(model: nn.Module) -> bool:
    """As a layer, or as a rate that a layer passes to the function."""
    return any(
        isinstance(rate, float) and rate > 0 and re.search("dropout|drop_p|^p$", name)
        for module in model.modules()
        for name, rate in vars(module).items()
    )


def _check_arrangement(setup: Setup, adds_head: bool, has_optimizer: bool) -> None:
    args = setup.args
    deepspeed = setup.accelerator.state.deepspeed_plugin
    gathers = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    if deepspeed is not None and deepspeed.zero_stage == 3 and not deepspeed.hf_ds_config.is_true(gathers):
        raise InputError(
            "Under this ZeRO-3 configuration no model that from_pretrained can load would be saved. Set "
            f"zero3_save_16bit_model in Accelerate's configuration, or {gathers} in DeepSpeed's."
        )
    is_split = setup.is_split or args.n_gpu > 1
    if adds_head and args.n_gpu > 1:
        raise InputError("head_temperature does not work with DataParallel. Start with `accelerate launch` instead.")
    if adds_head and not setup.can_be_whole:
        raise InputError(
            "head_temperature needs the whole model on one device before training, and this one is sharded already "
            "or too large. Let Accelerate's configuration shard it, or set head_temperature to none."
        )
    if args.average_checkpoints and is_split and args.n_gpu <= 1:
        raise InputError("average_checkpoints does not work with FSDP or DeepSpeed. Use one device or DDP.")
    if adds_head and has_optimizer:
        raise InputError(
            "head_temperature adds parameters, so the trainer must create the optimiser. Use optimizer_cls_and_kwargs."
        )


def check_can_fold(setup: Setup) -> None:
    model = without_wrappers(setup.model)
    if setup.is_split:
        raise InputError("A repair cannot be folded into sharded weights. Run `hf-calib export` on the saved run.")
    check_can_merge(model)


def saves_derived_prompts(model: PreTrainedModel) -> bool:
    encoders = getattr(model, "prompt_encoder", {}).values()
    return any(len(list(encoder.parameters())) > 1 for encoder in encoders)


def _check_best_metric(args: CalibArguments, sets: Examples) -> None:
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if metric and isinstance(sets, dict) and not any(metric.startswith(f"{name}_") for name in sets):
        choices = " or ".join(f"'{name}_{metric}'" for name in sets)
        raise InputError(
            f"metric_for_best_model is {metric!r}, but there are several evaluation sets. Say which: {choices}."
        )


def check_data(sources: Mapping[str, Source], objective: TokenObjective, masks_at_random: bool) -> None:
    """Try the data now, so that a bad validation row does not wait for the first evaluation."""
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


def refuse_copying(behaviour: Behaviour, batch: Batch) -> None:
    """For labels that are the user's own. Those that our collator makes, it shifts for such a model."""
    unshifted = not behaviour.alignment.shifts and batch.get("shift_labels") is None
    if unshifted and (batch["labels"] >= 0).sum() > 2 and repeats_input(batch):
        raise InputError(
            "The labels equal the input, but this model's own loss does not shift them, so it will learn to copy. "
            "Shift the labels by one position, or leave them out and let CalibCollator make them."
        )


def check_trl_settings(args: CalibArguments, model: nn.Module, routers_weight: float | None) -> None:
    """Ours takes the place of TRL's own loss. `routers_weight` is what TRL would weigh the routers' loss by."""
    if (kind := getattr(args, "loss_type", "nll")) != "nll":
        raise InputError(f"loss_type is {kind!r}, and CalibMixin replaces that loss with its own. Leave it at 'nll'.")
    if routers_weight is None:
        return
    config = base_model(model).config.get_text_config()
    own = getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0
    if own != routers_weight:
        raise InputError(
            f"TRL would weigh the routers' loss by {routers_weight:g}, and CalibMixin follows the model's config, "
            f"which says {own:g}. Load the model with output_router_logits=True and "
            f"router_aux_loss_coef={routers_weight:g}."
        )
