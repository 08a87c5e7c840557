"""The trainer's data loaders: the stock ones, with other batches or another way of sharing them among ranks."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from torch.utils.data import DataLoader

from hf_calib.data.batching import Shard, TokenBudget, by_length, planned_loader, start_worker, stream_loader
from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import is_seq2seq
from hf_calib.data.source import Source
from hf_calib.errors import InputError
from hf_calib.modeling.memory import Capacity
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.devices import planned_batches
from hf_calib.trainer.setup import Setup
from hf_calib.types import Json

logger = logging.getLogger(__name__)


def stock_source(loader: DataLoader) -> Source | None:
    """The rows and collator behind a loader that the stock trainer built. None for one that a subclass built."""
    return vars(loader).get("calib_source")


def source_of(loader: DataLoader) -> Source:
    return stock_source(loader) or getattr(loader.dataset, "source", None) or Source(loader.dataset, loader.collate_fn)


def _shard(args: CalibArguments, one_seed: bool = False) -> Shard:
    """This rank's share of the batches. With `one_seed`, every batch is collated under the same seed."""
    return Shard(args.process_index, args.world_size, args.seed if args.data_seed is None else args.data_seed, one_seed)


def _worker_options(args: CalibArguments) -> Json:
    names = ("num_workers", "multiprocessing_context", "prefetch_factor")
    options = {name: getattr(args, f"dataloader_{name}") for name in names}
    return {
        **options,
        "worker_init_fn": start_worker,
        "pin_memory": args.dataloader_pin_memory and torch.accelerator.is_available(),
    }


def _on_device(loader: DataLoader, args: CalibArguments) -> DataLoader:
    # The batches are shared out already, so Accelerate is told of one process.
    return prepare_data_loader(
        loader,
        args.device,
        num_processes=1,
        process_index=0,
        put_on_device=True,
        dispatch_batches=False,
        non_blocking=args.accelerator_config.non_blocking,
    )


def training_loader(setup: Setup, stock: DataLoader, batch_size: int, fillers_allowed: bool) -> DataLoader:
    """This rank's training batches, or `stock` where they cannot be planned anew.

    A filler is a batch without targets that keeps ranks in step. A loss that is not ours may be NaN on one.
    """
    args, source, options = setup.args, source_of(stock), _worker_options(setup.args)
    keep_stock = (args.world_size > 1 and (not fillers_allowed or setup.accelerator.split_batches)) or (
        args.train_sampling_strategy == "batch_rebalance"
    )
    if args.max_tokens_per_batch and (keep_stock or source.is_stream):
        raise InputError(
            "max_tokens_per_batch does not work with a streaming dataset, batch_rebalance or, on several ranks, "
            "split_batches or a loss of your own. Set it to 0 and use per_device_train_batch_size."
        )
    if keep_stock:
        return stock
    if source.is_stream:
        return _on_device(stream_loader(source, batch_size, _shard(args), args.dataloader_drop_last, **options), args)
    budget = _token_budget(setup, source) if args.max_tokens_per_batch else None
    if budget is not None:
        plan, num_batches = budget.batches, len(budget)
    else:
        sampler: Any = stock.batch_sampler
        sampler = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        plan, num_batches = partial(_stock_batches, sampler), len(sampler)
        if args.dataloader_drop_last:
            num_batches -= num_batches % args.world_size
    options["persistent_workers"] = args.dataloader_persistent_workers
    loader = _on_device(planned_loader(source, plan, num_batches, _shard(args), **options), args)
    loader.calib_token_budget = budget
    return loader


def token_budget_of(loader: DataLoader) -> TokenBudget | None:
    return getattr(loader, "calib_token_budget", None)


def _stock_batches(batch_sampler: Any, epoch: int) -> list[list[int]]:
    if hasattr(batch_sampler.sampler, "set_epoch"):
        batch_sampler.sampler.set_epoch(epoch)
    return list(batch_sampler)


def _token_budget(setup: Setup, source: Source) -> TokenBudget:
    args, multiple = setup.args, getattr(setup.data_collator, "pad_to_multiple_of", None) or 1
    if "input_ids" not in source.first_batch():
        raise InputError("max_tokens_per_batch needs batches with input_ids. Use per_device_train_batch_size.")
    lengths = source.lengths(is_seq2seq(setup.model))
    budget = TokenBudget(lengths, args.max_tokens_per_batch or 0, _shard(args).seed, multiple)
    if budget.oversized_rows:
        logger.warning(
            f"{budget.oversized_rows:,} rows are longer than max_tokens_per_batch ({args.max_tokens_per_batch}). "
            f"Each is a batch of its own, of up to {budget.lengths.sum(1).max()} tokens."
        )
    return budget


def single_pass_loader(
    setup: Setup,
    source: Source,
    batch_size: int,
    sort: bool,
    max_stream_rows: int | None = None,
    capacity: Capacity | None = None,
    keeps_workers: bool = False,
) -> tuple[DataLoader, np.ndarray | None]:
    """A loader over every row once, or a stream's first `max_stream_rows`; and the rows' order if they were sorted.

    With a `capacity`, which needs `sort`, a batch holds as many rows as fit into it.
    """
    args = setup.args
    # Our collator draws a row's mask from the seed and the row alone, so one seed makes batching irrelevant.
    shard = _shard(args, one_seed=isinstance(setup.data_collator, CalibCollator))
    # A generator of its own, so that evaluating leaves the random numbers of training as they were.
    options = {**_worker_options(args), "generator": torch.Generator()}
    if source.is_stream:
        return _on_device(stream_loader(source, batch_size, shard, max_rows=max_stream_rows, **options), args), None
    lengths = source.lengths(is_seq2seq(setup.model)) if sort and source.is_tokenised else None
    order = None if lengths is None else by_length(lengths)
    batches = planned_batches(
        args, batch_size, capacity, np.arange(len(source.dataset)) if order is None else order, lengths
    )
    if len(batches) <= args.world_size:  # Workers could prepare nothing ahead.
        options |= {"num_workers": 0, "prefetch_factor": None, "multiprocessing_context": None}
    options["persistent_workers"] = keeps_workers and options["num_workers"] > 0
    return _on_device(planned_loader(source, lambda epoch: batches, len(batches), shard, **options), args), order
