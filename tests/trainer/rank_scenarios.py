"""Runs that `test_ranks.py` makes on one process and, through this script, on two."""

import os
import sys
import time
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, TrainerCallback

from hf_calib import CalibArguments, CalibTrainer
from hf_calib.errors import TrainingError
from hf_calib.modeling.ranks import all_gather_object, all_reduce_on_host, from_main, made_once
from tests import tiny
from tests.pretend_cuda import pretend_cuda

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def lopsided(family, count):
    rows = tiny.rows(family, count)
    for row in rows[2:4]:  # With sequential batches of two, the second rank's first batch has no targets.
        row["labels"] = [-100] * len(row["labels"])
    return rows


def epoch(folder, family, rows=None, model=None, accumulation=1, stream=False, evaluate_first=False, **settings):
    """Every update's gradients, the logs, the prior and the metrics. One process accumulates what two ranks share."""
    model, gradients = model or tiny.model(family), []
    rows = datasets.Dataset.from_list(rows or lopsided(family, 9))

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            gradients.append(tiny.gradients(model))

    defaults = {
        **tiny.ONE_SGD_STEP,
        "max_steps": 3 if stream else -1,
        "num_train_epochs": 1,
        "learning_rate": 0.05,
        "callbacks": [Watch()],
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "gradient_accumulation_steps": accumulation * 2 // RANKS,
        "label_smoothing_factor": 0.1,
        "smoothing_prior": "unigram",
    }
    rows = rows.to_iterable_dataset(num_shards=3) if stream else rows
    trainer = tiny.trainer(folder, model, rows, rows, **defaults | settings)
    if evaluate_first:
        trainer.evaluate()
    trainer.train()
    logs = [[log["loss"], log["nll"]] for log in trainer.state.log_history if "loss" in log]
    metrics = {name: value for name, value in trainer.evaluate().items() if "time" not in name and "second" not in name}
    metrics.pop("epoch")
    metrics["temperature"] = trainer.fit_temperature()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    metrics["saved"] = type(tiny.model(family)).from_pretrained(folder).state_dict()
    return {
        "gradients": gradients,
        "logs": logs,
        "prior": trainer.prior,
        "metrics": metrics,
        "fused": trainer.uses_fused_loss,
    }


def sharded(folder, tied, head_apart):
    model = tiny.model("llama", tie_word_embeddings=tied)
    if RANKS > 1:
        CalibArguments(str(folder), use_cpu=True)  # Connects the ranks.
        if head_apart:
            fully_shard([model.model.embed_tokens, model.lm_head] if tied else model.lm_head)
        for module in (*model.model.layers, model):
            fully_shard(module)
    return epoch(folder, "llama", model=model, accumulation=2)


def sharded_on_loading(folder):
    from transformers.distributed import DistributedConfig

    args = CalibArguments(str(folder), use_cpu=True)
    with args.main_process_first():
        if RANK == 0:
            tiny.model("llama").save_pretrained(folder / "start")
    options = {"distributed_config": DistributedConfig(fsdp_size=2)} if RANKS > 1 else {}
    return epoch(folder, "llama", model=AutoModelForCausalLM.from_pretrained(folder / "start", **options))


def generation(folder, stream):
    seen = []
    settings = {"predict_with_generate": True, "per_device_eval_batch_size": 2, "generation_max_length": 6}
    trainer = tiny.trainer(
        folder, tiny.model("bart"), compute_metrics=lambda found: seen.append(found) or {}, **settings
    )
    rows = datasets.Dataset.from_list(tiny.rows("bart", 9))
    scored = trainer.score_rows(rows.to_iterable_dataset() if stream else rows)
    return {
        "generated": torch.tensor(scored.generated),
        "seen": [torch.tensor(seen[0].predictions), torch.tensor(seen[0].label_ids)],
        "nll": [row.nll for row in scored.scores],
        "perplexity": scored.metrics["test_perplexity"],
    }


def own_loader(folder):
    class OwnLoader(CalibTrainer):
        def get_eval_dataloader(self, rows=None):
            return self.accelerator.prepare(torch.utils.data.DataLoader(rows, 4, collate_fn=self.data_collator))

    metrics = tiny.trainer(folder, tiny.model("t5"), kind=OwnLoader).evaluate(tiny.rows("t5", 11))
    return [metrics["eval_tokens"], metrics["eval_nll"]]


def bad_label_on_one_rank(folder, action):
    rows = tiny.rows("t5", 12)
    rows[10]["labels"][0] = 99
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    trainer = tiny.trainer(folder, tiny.model("t5"), stream, stream, max_steps=6, per_device_train_batch_size=2)
    try:
        getattr(trainer, action)()
    except ValueError as error:
        return "Label 99 is outside" in str(error)
    return False


def resumed(folder):
    """The weights of a whole run, less those of one that was resumed halfway."""
    weights = []
    for checkpoint in (None, folder / "checkpoint-3"):
        settings = {"save_strategy": "steps", "save_steps": 3, "max_tokens_per_batch": 40, "smoothing_prior": "unigram"}
        trainer = tiny.trainer(
            folder,
            tiny.model("t5", dropout_rate=0.1),
            tiny.rows("t5", 21),
            max_steps=8,
            label_smoothing_factor=0.1,
            learning_rate=0.01,
            **settings,
        )
        trainer.train(checkpoint)
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
    return 1000 * (weights[0] - weights[1])


def normalised_head(folder):
    """Ranks share BatchNorm's statistics, so they equal one process with both their batches in one."""
    settings = {
        "head_temperature": "auto",
        "class_weights": "balanced",
        "optim": "sgd",
        "learning_rate": 0.1,
        "num_train_epochs": 2,
    }
    results = []
    for count in (9, 10, 14):  # The last step has one row; a rank without rows; and ranks with 4 and 2.
        model, rows = tiny.classifier("vit"), tiny.images(count)
        trainer = tiny.trainer(
            folder, model, rows, per_device_train_batch_size=8 // RANKS, processing_class=None, **settings
        )
        trainer.train()
        results.append(model.eval()(torch.stack([row["pixel_values"] for row in rows])).logits.detach().softmax(1))
    return results


def mixing_differs(folder):
    model, seen = tiny.classifier("vit"), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["pixel_values"]), with_kwargs=True)
    settings = {
        "max_steps": 1,
        "mixup_alpha": 1.0,
        "train_sampling_strategy": "sequential",
        "gradient_accumulation_steps": 2 // RANKS,
    }
    tiny.trainer(folder, model, tiny.images() * 2, processing_class=None, **settings).train()
    first, second = all_gather_object(seen[-1]) if RANKS > 1 else seen[-2:]
    return not torch.equal(first, second) and [first, second]


def collectives_of_an_update(folder, **more):
    """Small ones on the host: for the counts, for whether to stop, and for whether to go on with graphs.

    DDP's own do not pass through Python. In place of them, replayed steps share their gradients once.
    """
    calls, marks = [], []

    class Mark(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(len(calls))

    settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    trainer = tiny.trainer(folder, tiny.model("t5"), tiny.rows("t5", 24), callbacks=[Mark()], **settings | more)
    with ExitStack() as stack:
        for name in ("all_reduce", "all_gather_object", "all_gather", "all_gather_into_tensor", "broadcast", "barrier"):
            noting = partial(lambda name, real, *args, **kwargs: calls.append(name) or real(*args, **kwargs), name)
            stack.enter_context(
                patch.object(torch.distributed, name, partial(noting, getattr(torch.distributed, name)))
            )
        trainer.train()
    expected = ["all_gather", "all_gather", "all_reduce", "all_gather"] if more else ["all_gather"] * 2
    return calls[marks[0] : marks[1]] == expected * (RANKS > 1)


def replayed(scenario, folder, **settings):
    """Two ranks replay what one process does eagerly."""
    if RANKS == 1:
        return scenario(folder, **settings)
    with pretend_cuda() as cuda:
        found = scenario(folder, cuda_graphs=True, **settings)
    assert cuda.counts["replays"] > 1
    return found


def one_rank_gives_up_its_graphs(folder):
    """DDP then takes over on both."""

    class Hook(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 5 and RANK == RANKS - 1:
                model.encoder.register_forward_hook(lambda *_: None)

    rows, sizes = tiny.rows("t5", 12), {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // RANKS}
    settings = {"max_steps": 16, "optim": "sgd", "learning_rate": 0.02, "train_sampling_strategy": "sequential"}
    with pretend_cuda() if RANKS > 1 else nullcontext() as cuda:
        trainer = tiny.trainer(folder, tiny.model("t5"), rows, callbacks=[Hook()], **sizes, **settings)
        trainer.train()
    assert not trainer.uses_cuda_graphs and (RANKS == 1 or cuda.counts["replays"] > 1)
    return trainer.model.state_dict()


def nan_on_one_rank(folder):
    class Spoil(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.final_logits_bias[0, 5] = torch.nan if (state.global_step, RANK) == (4, RANKS - 1) else 0.0

    with pretend_cuda():
        settings = {"max_steps": 40, "cuda_graphs": True, "fused_loss": False, "callbacks": [Spoil()]}
        trainer = tiny.trainer(folder, tiny.model("marian"), tiny.rows("marian", 32), **settings)
        try:
            trainer.train()
        except TrainingError as error:
            return "of step 5 is NaN" in str(error) and all(
                each.isfinite().all() for each in trainer.model.parameters()
            )
    return False


def cards_of_unequal_memory(folder):
    """The ranks still deal out one list of batches."""
    rows = tiny.rows("t5", 300)
    with pretend_cuda() as cuda:
        cuda.free = (1 + 7 * RANK) << 20
        trainer = tiny.trainer(folder, tiny.model("t5"))
        scored = trainer.score_rows(rows)
        assert trainer.runner.map_batches(list, range(300), [len(row["input_ids"]) for row in rows]) == [*range(300)]
    return [row.nll for row in scored.scores]


def counts_meet_on_the_host_beside_nccl(folder):
    with patch.object(torch.distributed, "get_backend", lambda: "nccl"):
        return all_reduce_on_host([1 / RANKS, 2.0 * (RANK == 0)], SimpleNamespace(device="meta", ddp_timeout=60))


def data_is_made_once(folder):
    """By the first rank, and no rank holds it in memory."""
    made = []
    image = {"bytes": None, "path": "not-read.png"}
    rows = datasets.Dataset.from_dict({"text": [*"abc"], "image": [image] * 3})
    rows = rows.cast_column("image", datasets.Image(decode=False))
    splits = made_once(lambda: made.append(RANK) or {"train": rows.select([2, 0]), "test": rows.select([])})
    is_mapped = isinstance(splits["train"].data, datasets.table.MemoryMappedTable)
    is_same = splits["train"][:] == {"text": ["c", "a"], "image": [image] * 2} and not len(splits["test"])
    has_features = splits["train"].features == rows.features and splits["test"].column_names == rows.column_names
    return is_same and has_features and made == [0] * (RANK == 0) and is_mapped == (RANKS > 1)


def long_wait(folder):
    """The first rank works alone for longer than a collective of training may take."""
    all_gather_object(None)
    limit = torch.distributed.distributed_c10d._set_pg_timeout if RANKS > 1 else lambda _: None
    limit(timedelta(seconds=1))
    found = from_main(lambda: time.sleep(2 * (RANKS > 1)) or RANK)
    limit(timedelta(minutes=30))
    return found == 0


SCENARIOS = {
    "collectives": collectives_of_an_update,
    "collectives, replayed": partial(replayed, collectives_of_an_update),
    "replayed": partial(replayed, partial(epoch, family="t5", num_train_epochs=2)),
    "replayed, accumulated": partial(replayed, partial(epoch, family="gpt2", accumulation=2, num_train_epochs=3)),
    "replayed, token budget, clipped": partial(
        replayed,
        partial(
            epoch, family="t5", rows=lopsided("t5", 13), max_tokens_per_batch=45, num_train_epochs=2, max_grad_norm=0.5
        ),
    ),
    "one rank gives up its graphs": one_rank_gives_up_its_graphs,
    "NaN on one rank": nan_on_one_rank,
    "cards of unequal memory": cards_of_unequal_memory,
    "counts beside NCCL": counts_meet_on_the_host_beside_nccl,
    "one copy of the data": data_is_made_once,
    "normalised head": normalised_head,
    "mixup": mixing_differs,
    "seq2seq": partial(epoch, family="t5"),
    "evaluated before training": partial(epoch, family="t5", evaluate_first=True),
    "causal, accumulated": partial(epoch, family="gpt2", accumulation=2),
    "untied, shuffled": partial(epoch, family="llama", train_sampling_strategy="random", num_train_epochs=2),
    "masked, trainable bias": partial(epoch, family="esm"),
    "unfused": partial(epoch, family="bart", fused_loss=False),
    "experts": partial(epoch, family="mixtral"),
    "stock collator": partial(epoch, family="mbart", data_collator=DataCollatorForSeq2Seq(tiny.tokenizer())),
    "token budget": partial(epoch, family="t5", rows=lopsided("t5", 13), max_tokens_per_batch=45),
    "stream": partial(epoch, family="t5", stream=True),
    "one row": partial(epoch, family="gpt2", rows=tiny.rows("gpt2", 1)),
    "FSDP2, tied": partial(sharded, tied=True, head_apart=False),
    "FSDP2, untied": partial(sharded, tied=False, head_apart=False),
    "FSDP2, untied, head apart": partial(sharded, tied=False, head_apart=True),
    "FSDP2 on loading": sharded_on_loading,
    "generation": partial(generation, stream=False),
    "generation from a stream": partial(generation, stream=True),
    "own loader": own_loader,
    "bad label in training": partial(bad_label_on_one_rank, action="train"),
    "bad label in evaluation": partial(bad_label_on_one_rank, action="evaluate"),
    "resumed": resumed,
    "long wait": long_wait,
}

if __name__ == "__main__":
    out = Path(sys.argv[1])
    for name, scenario in SCENARIOS.items():
        print(name, file=sys.stderr)
        torch.save(scenario(out / name), out / f"{name}.{RANK}.pt")
