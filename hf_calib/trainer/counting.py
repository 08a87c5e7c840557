"""Count the training targets, for the unigram prior and for class weights."""

from __future__ import annotations

import copy
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_calib.data.collator import CalibCollator
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.losses.checks import IGNORE_INDEX, check_labels
from hf_calib.modeling.behaviour import Behaviour
from hf_calib.run import ranks
from hf_calib.trainer.loaders import single_pass_loader

if TYPE_CHECKING:
    from hf_calib.trainer.parts import TrainerParts

logger = logging.getLogger(__name__)

_ROWS_PER_BATCH = 256


def count_targets(trainer: TrainerParts, source: Source, behaviour: Behaviour) -> Tensor:
    args, num_classes = trainer.args, behaviour.num_classes
    size = _ROWS_PER_BATCH if source.is_tokenised else args.train_batch_size
    loader, _ = single_pass_loader(trainer, source, size, sort=False, max_stream_rows=args.prior_max_stream_rows)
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
    counts = torch.stack(ranks.from_all(counts)).sum(0)
    if not counts.any():
        raise InputError(f"The training data has no targets to count: every label is {IGNORE_INDEX}.")
    if source.is_stream:
        logger.info(f"Counted {int(counts.sum()):,} targets in the stream's first {args.prior_max_stream_rows:,} rows.")
    return counts


def masks_at_random(collator: Any) -> bool:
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


def never_predicted(trainer: TrainerParts, num_classes: int) -> list[int]:
    """Padding, unless it is EOS, and the output layer's rows beyond the tokenizer."""
    config: Any = getattr(trainer.model, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    tokenizer: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    has_tokenizer = hasattr(tokenizer, "pad_token_id")
    pad, eos = (getattr(tokenizer if has_tokenizer else config, f"{name}_token_id", None) for name in ("pad", "eos"))
    unused = list(range(len(tokenizer), num_classes)) if has_tokenizer else []
    is_eos = pad in eos if isinstance(eos, list) else pad == eos
    return unused if pad is None or is_eos or not 0 <= pad < num_classes else [pad, *unused]
