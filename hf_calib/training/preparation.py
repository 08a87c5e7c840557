"""Choose the objective for a model and its data, once, and say what was chosen."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import without_wrappers
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.checks import check_labels
from hf_calib.losses.priors import as_prior
from hf_calib.training import ranks
from hf_calib.training.arguments import COUNTED_PRIORS, class_terms_in_use, smooths
from hf_calib.training.behaviour import Behaviour, has_labels
from hf_calib.training.class_objective import ClassObjective
from hf_calib.training.objective import TokenObjective
from hf_calib.training.probe import NotCrossEntropy, probe, repeats_input
from hf_calib.training.teacher import Teacher
from hf_calib.training.unigram import count_targets, count_unigram_prior, predicts_tokens
from hf_calib.training.upstream import source_of
from hf_calib.vision.pixels import PixelFormat

logger = logging.getLogger(__name__)


def show_messages(args: Any) -> None:
    """Our few messages show by default, on the first rank, unless the user has configured them."""
    ours = logging.getLogger("hf_calib")
    if ours.level == logging.NOTSET:
        chosen = logging.INFO if args.log_level == "passive" else args.get_process_log_level()
        ours.setLevel(chosen if args.process_index == 0 else logging.ERROR)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())


class Setup:
    """A trainer's objective and prior, made on first use and again only when the model or the data has changed."""

    def __init__(self, trainer: Any, prior: Tensor | None) -> None:
        # A proxy, so that dropping the trainer frees its model at once.
        self._trainer = weakref.proxy(trainer)
        self.prior_is_given = prior is not None
        self.prior = None if prior is None else as_prior(prior)
        self.objective: TokenObjective | None = None
        self.teacher: Teacher | None = None
        self._probed: Any = None
        self._counted: Any = None

    def adopt(self, model: nn.Module) -> None:
        self.objective = self._probed = None
        collator = getattr(self._trainer, "data_collator", None)
        if isinstance(collator, CalibCollator):
            collator.model = without_wrappers(model)

    def carry_over(self, prior: Tensor | None) -> None:
        if prior is not None:
            self.prior, self._counted = prior, (id(self._trainer.train_dataset), len(prior))

    def update(self, batch: Any, collator_makes_labels: bool, needs_labels: bool) -> None:
        """`batch` is any batch of the data. One without labels teaches nothing, unless training `needs_labels`."""
        trainer, args = self._trainer, self._trainer.args
        if not needs_labels and not has_labels(batch):
            return
        state = (
            *_fingerprint(trainer.model),
            args.fused_loss,
            class_terms_in_use(args),
            smooths(args) and self.objective is None,
        )
        if state != self._probed:
            behaviour = self._behaviour(batch)
            self.objective = self._objective(behaviour, batch) if behaviour else None
            self._probed = (*state[:-1], False)
            if behaviour is not None:
                _fit_collator(trainer.data_collator, behaviour, batch, collator_makes_labels)
        if self.objective is not None:
            self.objective.prior = self._prior_for(self.objective.behaviour)
            self.objective.teacher = self.teacher
            self.objective.distill_weight, self.objective.distill_temperature = (
                args.distill_weight,
                args.distill_temperature,
            )

    def _behaviour(self, batch: Any) -> Behaviour | None:
        trainer, args = self._trainer, self._trainer.args
        dense = class_terms_in_use(args) + ["a prior for each class"] * (
            self.prior is not None and self.prior.ndim == 2
        )
        wanted = dense + ["a teacher"] * (self.teacher is not None) + ["head_temperature"] * bool(args.head_temperature)
        behaviour = _find_behaviour(trainer, batch, f"{dense[0]} needs the logits" if dense else "", wanted)
        if behaviour is not None and self.teacher is not None:
            model = without_wrappers(trainer.model)
            self.teacher.match(model, behaviour.num_classes, predicts_tokens(model, behaviour))
            if predicts_tokens(model, behaviour):
                labels = {"labels": batch.get("labels", batch.get("shift_labels")).to(args.device)}
                tiles = self.teacher.follow(probe(self.teacher.model, self.teacher.inputs(batch) | labels), behaviour)
            if behaviour.head is not None and not (predicts_tokens(model, behaviour) and tiles):
                behaviour = replace(behaviour, head=None, why_unfused="the teacher's logits cannot be tiled")
        if behaviour is not None:
            _announce(type(without_wrappers(trainer.model)).__name__, behaviour, args)
        return behaviour

    def _objective(self, behaviour: Behaviour, batch: Any) -> TokenObjective:
        trainer, args, model = self._trainer, self._trainer.args, without_wrappers(self._trainer.model)
        if not (
            behaviour.one_label_per_row or class_terms_in_use(args) or (self.prior is not None and self.prior.ndim == 2)
        ):
            return TokenObjective(model, behaviour)
        perturbs = args.macs and args.consistency_weight
        if (args.mixup_alpha or perturbs) and not (behaviour.one_label_per_row and "pixel_values" in batch):
            raise InputError(
                "Mixup and the consistency term of MaCS are for image classifiers. "
                "Set mixup_alpha, or consistency_weight, to 0."
            )
        if perturbs and trainer.processing_class is None:
            logger.warning(
                "MaCS has no image processor to read the pixels' scale from, and takes it as [0, 1]. "
                "Give processing_class."
            )
        objective = ClassObjective(model, behaviour)
        objective.args, objective.pixel_format = args, PixelFormat.of(trainer.processing_class if perturbs else None)
        if args.class_weights == "balanced":
            counts = count_targets(trainer, behaviour).double()
            objective.class_weights = torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 1.0)
        elif args.class_weights:
            if len(args.class_weights) != behaviour.num_classes:
                raise InputError(
                    f"class_weights has {len(args.class_weights)} values, but the model has "
                    f"{behaviour.num_classes} classes."
                )
            objective.class_weights = torch.tensor(args.class_weights, dtype=torch.float64)
        return objective

    def _prior_for(self, behaviour: Behaviour) -> Tensor | None:
        wanted = (id(self._trainer.train_dataset), behaviour.num_classes)
        if self.prior_is_given and self.prior is not None:
            as_prior(self.prior, behaviour.num_classes)
        elif self._trainer.args.smoothing_prior not in COUNTED_PRIORS:
            self.prior = self._counted = None
        elif self._counted != wanted:
            self.prior, self._counted = count_unigram_prior(self._trainer, behaviour), wanted
        device = self._trainer.args.device
        return None if self.prior is None else self.prior if device.type == "cpu" else self.prior.float().to(device)

    def check_stored_labels(self, training: Source) -> None:
        """Before training, so that a bad row in the validation data does not wait for the first evaluation."""
        trainer, sets = self._trainer, self._trainer.eval_dataset
        names = [] if sets is None else list(sets) if isinstance(sets, dict) else [None]
        sources = {"train_dataset": training}
        sources |= {name or "eval_dataset": source_of(trainer.get_eval_dataloader(name)) for name in names}
        for name, source in sources.items():
            try:
                source.check_labels(self.objective.behaviour.num_classes)  # type: ignore[union-attr]
            except InputError as error:
                raise InputError(f"{name}: {error}") from None


def _fingerprint(model: nn.Module) -> tuple[Any, ...]:
    """Changes when the model has to be probed again: it was replaced, resized, frozen or configured otherwise."""
    bare = without_wrappers(model)
    # Training and saving set these by themselves.
    incidental = ("_token_id", "architectures", "dtype", "use_cache", "_version", "_name_or_path", "problem_type")
    settings = vars(bare.config) if hasattr(getattr(bare, "config", None), "__dict__") else {}
    plain = {
        name: value
        for name, value in settings.items()
        if isinstance(value, bool | int | float | str) and not name.endswith(incidental)
    }
    return bare, [(parameter.shape, parameter.requires_grad) for parameter in bare.parameters()], plain


def _find_behaviour(trainer: Any, batch: Mapping[str, Any], why_unfused: str, wanted: list[str]) -> Behaviour | None:
    """None if the model's loss is no cross-entropy, in which case it is trained as the stock trainer would."""
    args, model = trainer.args, without_wrappers(trainer.model)
    why_unfused = "fused_loss is False" if args.fused_loss is False else why_unfused or ranks.check_arrangement(trainer)
    if trainer.compute_loss_func is not None:
        why_unfused = "compute_loss_func needs the logits"

    def run() -> Behaviour | str:
        try:
            return probe(model, send_to_device(dict(batch), next(model.parameters()).device), why_unfused)
        except NotCrossEntropy as reason:
            return str(reason)
        except IndexError:
            # Labels reach an embedding as the input or as the decoder's input, where a bad one fails obscurely.
            config = model.config.get_text_config(decoder=True)
            check_labels(batch["labels"], config.vocab_size)
            check_labels(batch["input_ids"], config.vocab_size)
            raise

    # Before FSDP shards a model, only the first rank may hold its weights. Afterwards, a pass needs all ranks.
    found = run() if ranks.is_sharded(model) else ranks.from_main(run)
    if not isinstance(found, str):
        return found
    wanted = ["Label smoothing"] * smooths(args) + wanted + ["fused_loss=True"] * (args.fused_loss is True)
    if wanted:
        raise InputError(
            f"{wanted[0]} needs a softmax over single labels, but {type(model).__name__} does not fit: {found}. "
            "Turn it off to train with the model's own loss."
        )
    logger.info(f"{type(model).__name__} keeps its own loss, and gets no calibration metrics: {found}.")
    return None


def _announce(name: str, behaviour: Behaviour, args: Any) -> None:
    if behaviour.head is not None:
        logger.info(f"Using the fused loss for {name}.")
    elif args.fused_loss is True:
        raise InputError(
            f"fused_loss is True, but {name} cannot be fused: {behaviour.why_unfused}. Use fused_loss='auto'."
        )
    elif not behaviour.one_label_per_row:
        logger.info(f"Using the unfused loss for {name}: {behaviour.why_unfused}.")


def _fit_collator(collator: Any, behaviour: Behaviour, batch: Mapping[str, Any], makes_labels: bool) -> None:
    """A decoder that does not shift its labels would learn to copy them. Labels that we make, we shift for it."""
    ours = isinstance(collator, CalibCollator)
    if ours:
        collator._model_shifts_labels = behaviour.alignment.shifts
    unshifted = not behaviour.alignment.shifts and batch.get("shift_labels") is None
    if unshifted and not (ours and makes_labels) and (batch["labels"] >= 0).sum() > 2 and repeats_input(batch):
        logger.warning(
            "The labels equal the input, but this model's own loss does not shift them, so it will learn to copy. "
            "Shift the labels by one position, or leave them out and let CalibCollator make them."
        )


def check_combination(args: Any, model: Any, compute_loss_func: Any, prior: Any, teacher: Any) -> None:
    if compute_loss_func is not None and smooths(args):
        raise InputError(
            "compute_loss_func replaces the loss, so label_smoothing_factor would do nothing. Set it to 0, and "
            "call smoothed_cross_entropy inside your function; or drop compute_loss_func."
        )
    others = class_terms_in_use(args) + ["a teacher"] * (teacher is not None)
    if compute_loss_func is not None and others:
        raise InputError(f"compute_loss_func replaces the loss, so {others[0]} would do nothing. Keep one of them.")
    if teacher is not None and teacher is model:
        raise InputError("The teacher is the student itself, and would be frozen with it. Give a copy.")
    if smooths(args) and teacher is not None and args.distill_weight:
        logger.warning("Label smoothing dilutes what the teacher says about the other classes. Compare with ε = 0.")
    if smooths(args) and args.head_temperature in ("auto", "no_csg"):
        logger.warning("Label smoothing together with the analytic temperature sometimes hurts. Compare with ε = 0.")
    if not smooths(args) and (prior is not None or args.smoothing_prior != "uniform"):
        logger.warning("The prior does nothing while label_smoothing_factor is 0. Set that too; 0.1 is usual.")
    if prior is not None and args.smoothing_prior != "uniform":
        raise InputError(f"Both prior= and smoothing_prior={args.smoothing_prior!r} are set. Keep one of them.")
