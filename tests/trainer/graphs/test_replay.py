"""Replayed training ends where eager training does, which the other tests hold to float64."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback

from hf_calib.data.images import ImageCollator
from hf_calib.losses import accelerated
from hf_calib.tasks.models import freeze_backbone
from hf_calib.vision.augmentation import Augmentation
from hf_calib.vision.pixels import PixelFormat
from tests import tiny
from tests.oracles import dense_loss
from tests.trainer.graphs.runs import IMAGE_FAMILIES, assert_same, outcome, trainer_for

pytestmark = pytest.mark.gpu

RAMP = {"smoothing_prior": "unigram", "smoothing_schedule": "linear", "label_smoothing_factor": 0.3}
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.003, "adam_epsilon": 1e-4, "warmup_steps": 3}
SOFT = [row | {"labels": torch.tensor([0.1, 0.2, 0.3, 0.4]).roll(row["labels"])} for row in tiny.images()]
BYTES = [row | {"pixel_values": (255 * row["pixel_values"].sigmoid()).byte()} for row in tiny.images()]
AUGMENTING = ImageCollator(PixelFormat((0.5,), (0.25,)), Augmentation(1 / 8, True, True, True, 0.5))
TEACHER = {
    "teacher": tiny.classifier("vit", "dcba", 16),
    "teacher_processing_class": tiny.image_processor(16, (0.1, 0.2, 0.3)),
}
TEXT_FAMILIES = ("t5", "bart", "mbart", "marian", "m2m_100", "gpt2", "llama", "gemma2", "bert", "esm")
HEADS = ("SequenceClassification", "TokenClassification", "SeveralLabels")


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))


CASES = {
    **{family: (family, {}) for family in (*TEXT_FAMILIES, *IMAGE_FAMILIES)},
    **{head: (f"bert/{head}", {"smoothing_prior": "class_frequency"}) for head in HEADS},
    "a decoder that classifies": ("llama/SequenceClassification", {}),
    "a unigram prior under a ramp": ("marian", RAMP),
    "steered": ("gpt2", {"smoothing_schedule": "auto", "max_steps": 12}),
    "unfused": ("marian", RAMP | {"fused_loss": False}),
    "a token budget": ("t5", {"max_tokens_per_batch": 40, "max_steps": 14}),
    "accumulated": ("llama", {"gradient_accumulation_steps": 3}),
    "not clipped": ("llama", {"max_grad_norm": 0}),
    "AdamW with two rates": ("bert/SequenceClassification", ADAM | {"head_learning_rate": 0.01, "weight_decay": 0.1}),
    "LoRA with checkpointing": ("llama", {"prepare": with_lora, "activation_checkpointing": True}),
    "left padding": ("gpt2", {"processing_class": tiny.tokenizer(padding_side="left")}),
    "the stock collator": ("bart", {"data_collator": DataCollatorForSeq2Seq(tiny.tokenizer())}),
    "evaluations and checkpoints": ("t5", ADAM | {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 16}),
    "a frozen backbone": ("resnet", {"prepare": freeze_backbone}),
    "class weights": ("bert/SequenceClassification", RAMP | {"class_weights": [1, 5, 2], "confidence_penalty": 0.1}),
    "soft labels": ("vit", {"rows": SOFT, "focal_gamma": 1.0, "macs": True, "consistency_weight": 0.0}),
    "mixup and MaCS": ("vit", {"mixup_alpha": 1.0, "macs": True}),
    "a teacher under mixup": ("vit", TEACHER | {"mixup_alpha": 1.0}),
    "bytes that are augmented": ("vit", {"rows": BYTES, "data_collator": AUGMENTING, "mixup_alpha": 0.4}),
    "a prior for each class": ("vit", {"prior": 1 - torch.eye(4)}),
    "the head temperature": ("vit", {"head_temperature": "sqrt", "save_strategy": "epoch"}),
    "the head temperature on text": ("bert/SequenceClassification", {"head_temperature": 2.0, "max_steps": 12}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_eager_training(tmp_path, cuda, case):
    family, settings = CASES[case]
    eager, replayed = (
        trainer_for(tmp_path / str(flag), family, cuda_graphs=flag, **settings) for flag in (False, True)
    )
    assert_same(outcome(replayed), outcome(eager), tolerance=2e-4 if family == "resnet" else 1e-5)
    assert replayed.uses_cuda_graphs and not eager.uses_cuda_graphs
    assert cuda.counts["replays"] > 3
    assert all(weight.grad is None for weight in replayed.model.parameters())


def test_a_replayed_gradient_is_that_of_each_row_alone_in_float64(tmp_path, cuda):
    found = []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found.append({name: values.cpu() for name, values in tiny.gradients(model).items()})

    settings = {"learning_rate": 0.0, "max_grad_norm": 0, "train_sampling_strategy": "sequential", "max_steps": 8}
    trainer = trainer_for(tmp_path, "t5", cuda_graphs=True, callbacks=[Watch()], **settings)
    exact = copy.deepcopy(trainer.model).cpu().double()
    trainer.train()
    expected = tiny.expected_gradients(
        exact, dense_loss(*tiny.logits_and_targets(exact, trainer.train_dataset[9:]), 0.1)
    )
    torch.testing.assert_close(found[-1], expected, rtol=1e-4, atol=1e-5)
    assert cuda.counts["replays"] > 3


def test_through_the_kernel(tmp_path, cuda, monkeypatch):
    pytest.importorskip("triton")
    expected = outcome(trainer_for(tmp_path, "marian", cuda_graphs=False, **RAMP))
    monkeypatch.setattr(accelerated, "KERNEL_DEVICES", ("cpu", "cuda"))
    assert_same(outcome(trainer_for(tmp_path, "marian", cuda_graphs=True, **RAMP)), expected)
    assert cuda.counts["replays"] > 3


def test_under_bfloat16(tmp_path, cuda):
    eager, replayed = (trainer_for(tmp_path, "t5", cuda_graphs=flag, bf16=True) for flag in (False, True))
    assert_same(outcome(replayed), outcome(eager), tolerance=2e-3)


def with_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3


@pytest.mark.parametrize(("family", "fused"), [("gpt2", True), ("gpt2", False), ("vit", "auto")])
def test_two_dropout_passes_are_replayed(tmp_path, cuda, family, fused):
    """The rows need no padding, so that both runs draw the same masks."""
    tokens = [[4 + (row * place) % 20 for place in range(8)] for row in range(9)]
    rows = [{"input_ids": each, "attention_mask": [1] * 8, "labels": each} for each in tokens]
    settings = {"rdrop_weight": 2.5, "fused_loss": fused} | ({"rows": rows} if family == "gpt2" else {})
    make = partial(trainer_for, tmp_path, family, with_dropout, **settings)
    replayed = outcome(make(cuda_graphs=True))
    assert_same(replayed, outcome(make(cuda_graphs=False)))
    assert cuda.counts["replays"] > 3 and replayed["logs"][0]["rdrop_loss"] > 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_replay_draws_the_dropout_that_an_eager_step_would(tmp_path, cuda, checkpointing):
    if checkpointing and not torch.cuda.is_available():
        pytest.skip("It sets the state of the GPU's generator, which the stand-in does not record.")
    make = partial(trainer_for, tmp_path, "vit", with_dropout, activation_checkpointing=checkpointing)
    assert_same(outcome(make(cuda_graphs=True)), outcome(make(cuda_graphs=False)))
    assert cuda.counts["replays"] > 3


@pytest.mark.parametrize(("first", "then"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_with_or_without_graphs(tmp_path, cuda, first, then):
    settings = ADAM | RAMP | {"max_steps": 16, "save_strategy": "steps", "save_steps": 6}
    whole = outcome(trainer_for(tmp_path / "whole", "t5", cuda_graphs=first, **settings))
    resumed = trainer_for(tmp_path / "resumed", "t5", cuda_graphs=then, **settings)
    torch.testing.assert_close(
        outcome(resumed, str(tmp_path / "whole" / "checkpoint-6"))["weights"], whole["weights"], rtol=1e-4, atol=1e-5
    )
    stored = torch.load(tmp_path / "whole" / "checkpoint-6" / "optimizer.pt")["param_groups"]
    assert [(type(group["lr"]), group["capturable"]) for group in stored] == [(float, False)] * 2


def test_the_optimiser_is_replayed_too_and_the_graphs_outlast_an_epochs_end(tmp_path, cuda):
    settings = ADAM | {"eval_strategy": "epoch", "save_strategy": "epoch", "head_temperature": 2.0}
    trainer_for(tmp_path, "vit", cuda_graphs=True, per_device_train_batch_size=4, **settings).train()
    assert cuda.counts["replays"] == 1 + 2 * 7  # The rehearsal, and all but the first step.


def test_the_operations_are_counted_as_by_the_stock_trainer(tmp_path, cuda):
    collator = DataCollatorForSeq2Seq(tiny.tokenizer())
    ours = trainer_for(tmp_path, "llama", data_collator=collator, cuda_graphs=True)
    stock = trainer_for(tmp_path, "llama", data_collator=collator, kind=Trainer, train_sampling_strategy="sequential")
    ours.args.train_sampling_strategy = "sequential"
    ours.train(), stock.train()
    assert ours.state.total_flos == stock.state.total_flos > 0


def test_a_mixture_of_experts_keeps_its_routers_loss(tmp_path, cuda):
    """Whether it can be replayed depends on the kernel for its experts."""
    eager, chosen = (
        outcome(trainer_for(tmp_path, "mixtral", cuda_graphs=flag, max_steps=32)) for flag in (False, "auto")
    )
    assert_same(chosen, eager, tolerance=1e-4)
