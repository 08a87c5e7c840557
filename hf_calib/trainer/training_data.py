"""A trainer's splits as batches without augmentation, for a baseline or a linear probe to be fitted to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from hf_calib.data.batching import by_length, in_batches
from hf_calib.data.collator import without_augmentation
from hf_calib.data.source import Source, seeded
from hf_calib.modeling.memory import Capacity, in_halves_if_need_be
from hf_calib.run import ranks
from hf_calib.run.scorer import Described
from hf_calib.trainer.devices import memory_for_batches

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts


class TrainerData:
    """It is a `TrainingData`."""

    def __init__(self, trainer: TrainerParts, datasets: Mapping[str, Any], shows_progress: bool = False) -> None:
        self._trainer, self._shows_progress = trainer, shows_progress
        self.datasets: Mapping[str, Any] = {"train": trainer.train_dataset, **datasets}

    @cached_property
    def sources(self) -> dict[str, Source]:
        return {name: self.source(name) for name in self.datasets}

    def source(self, name: str) -> Source:
        return self._trainer._source(self.datasets[name], without_augmentation(self._trainer.data_collator))

    @property
    def first_batch(self) -> Mapping[str, Any] | None:
        if any(source.is_stream or source.is_flattened for source in self.sources.values()):
            return None
        return self.sources["train"].first_batch()

    def describe(self, of_batch: Callable[[Any], Any], most_training_rows: int | None) -> Described:
        """The ranks share the work."""
        args, described = self._trainer.args, {}
        free = memory_for_batches(self._trainer)
        growth = 1 if free is None else Capacity.of(self._trainer.model, free, holds_logits=False).growth
        is_quiet = not self._shows_progress or args.disable_tqdm or args.process_index > 0

        def labelled(source: Source, numbers: list[int]) -> Iterable[Any]:
            batch = source.collate(source.rows(numbers))
            return zip(of_batch(batch), batch["labels"].numpy(), strict=True)

        for name, source in self.sources.items():
            order = by_length(source.lengths(False)) if source.is_tokenised else np.arange(len(source.dataset))
            if name == "train":
                order = order[np.random.default_rng(0).permutation(len(order)) < (most_training_rows or len(order))]
            own = in_batches(order, args.eval_batch_size * growth)[args.process_index :: args.world_size]
            with ranks.failing_together(), seeded(0):
                done, title = in_halves_if_need_be(partial(labelled, source), own), f"Reading the {name} data"
                rows = dict(tqdm(done, title, sum(map(len, own)), disable=is_quiet, leave=False))
            values, labels = zip(*ranks.merged_in_order(rows), strict=True)
            described[name] = (values if isinstance(values[0], str) else np.stack(values)), np.stack(labels)
        return described
