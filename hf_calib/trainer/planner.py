"""Keeps a trainer's plan, and makes another when the model, the settings or the training run is new."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from hf_calib.data.models import without_wrappers
from hf_calib.errors import InputError
from hf_calib.losses.priors import as_prior
from hf_calib.modeling import sharding
from hf_calib.modeling.behaviour import Behaviour
from hf_calib.modeling.trials import overridden
from hf_calib.trainer import counting
from hf_calib.trainer.objectives.tokens import TokenObjective
from hf_calib.trainer.plan import Plan, PlanInputs, make_plan
from hf_calib.trainer.probing import probed

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts


class Planner:
    """It reads the trainer's model, settings and data, and changes none of them."""

    def __init__(self, trainer: TrainerParts, prior: Tensor | None) -> None:
        self._trainer = cast("TrainerParts", weakref.proxy(trainer))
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

    def update(self, batch: Any) -> bool:
        """Returns whether the plan is new."""
        trainer = self._trainer
        why_unfused = (
            "compute_loss_func needs the logits" if trainer.compute_loss_func else sharding.why_unfused(trainer)
        )
        given = PlanInputs(
            model=without_wrappers(trainer.model),
            args=trainer.args,
            processor=trainer.processing_class,
            given_prior=self.given_prior,
            teacher=trainer.teacher,
            why_unfused=why_unfused,
            probe=partial(probed, trainer),
            count_targets=self._count_targets,
            never_predicted=partial(counting.never_predicted, trainer),
        )
        if self._plan is not None and not self._is_stale and self._plan.still_fits(given):
            return False
        self._plan, self._is_stale = make_plan(given, batch, self._plan, self._carried_prior), False
        return True

    def _count_targets(self, behaviour: Behaviour) -> Tensor:
        trainer = self._trainer
        if trainer.train_dataset is None:
            raise InputError(
                "The prior or the class weights are counted from train_dataset, which is missing. "
                "Give it, or set them yourself."
            )
        known = {} if self._counts is None else self._counts
        if behaviour.num_classes not in known:
            collator = counting.collator_for_counting(trainer.data_collator, behaviour)
            source = trainer._source(trainer.train_dataset, collator)
            known[behaviour.num_classes] = counting.count_targets(trainer, source, behaviour)
        return known[behaviour.num_classes]
