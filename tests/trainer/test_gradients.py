"""The trainer's loss and gradients, against dense-target cross-entropy on rows that the stock model saw one by one."""

import peft
import pytest
import torch
import transformers
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

from hf_calib import CalibCollator
from tests import tiny
from tests.oracles import dense_loss


def check(folder, model, rows, logits_and_targets=None, smoothing=0.1, fused=True, **settings):
    logits, targets = logits_and_targets or tiny.logits_and_targets(model, rows)
    prior = settings.get("prior")
    if settings.get("smoothing_prior") == "unigram":
        prior = targets[targets != -100].bincount(minlength=tiny.CLASSES) + 0.1
        prior[tiny.PAD] = prior[len(tiny.WORDS) :] = 0
    loss = dense_loss(logits, targets, smoothing, prior)
    expected = tiny.expected_gradients(model, loss)
    trainer, found = tiny.trained_gradients(folder, model, rows, label_smoothing_factor=smoothing, **settings)
    assert trainer.uses_fused_loss == fused
    tiny.assert_same_gradients(found, expected)
    logged = trainer.state.log_history[0]
    assert logged["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert logged["nll"] == pytest.approx(dense_loss(logits, targets, 0).item(), rel=1e-5)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("prior", ["none", "uniform", "unigram", "given"])
@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama", "bert"])
def test_each_kind_and_prior(tmp_path, family, prior, fused, accumulation):
    settings = {
        "none": {"smoothing": 0.0},
        "uniform": {},
        "unigram": {"smoothing_prior": "unigram"},
        "given": {"prior": torch.rand(tiny.CLASSES)},
    }[prior]
    batching = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 8 // accumulation}
    check(tmp_path, tiny.model(family), tiny.rows(family), fused=fused, fused_loss=fused, **batching, **settings)


@pytest.mark.parametrize("family", ["marian", "mbart", "m2m_100", "gemma2", "esm"])
def test_models_with_their_own_decoder_start_cap_or_bias(tmp_path, family):
    batching = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}
    check(tmp_path, tiny.model(family), tiny.rows(family), smoothing_prior="unigram", **batching)


@pytest.mark.parametrize("family", ["t5", "bart", "mbart", "m2m_100"])
def test_decoder_inputs_are_supplied_under_a_collator_that_has_none(tmp_path, family):
    check(tmp_path, tiny.model(family), tiny.rows(family), data_collator=DataCollatorForSeq2Seq(tiny.tokenizer()))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_left_padding_and_rounded_lengths_change_nothing(tmp_path, family):
    collator = CalibCollator(tiny.tokenizer(), padding_side="left", pad_to_multiple_of=8)
    check(tmp_path, tiny.model(family), tiny.rows(family), data_collator=collator)


def test_eos_that_doubles_as_padding_is_learned(tmp_path):
    model, rows = tiny.model("gpt2"), tiny.rows("gpt2")
    unlabelled = [{"input_ids": row["input_ids"]} for row in rows]
    check(tmp_path, model, unlabelled, tiny.logits_and_targets(model, rows), processing_class=tiny.tokenizer("</s>"))


def test_prompts_are_masked_although_unused_columns_are_removed(tmp_path):
    model, rows = tiny.model("llama"), tiny.rows("llama")
    marked = [
        {"input_ids": row["input_ids"], "completion_mask": [0, 0] + [1] * (len(row["labels"]) - 2)} for row in rows
    ]
    masked = [{**row, "labels": [-100, -100, *row["labels"][2:]]} for row in rows]
    check(tmp_path, model, marked, tiny.logits_and_targets(model, masked))


def test_a_subclass_shifts_like_its_parent(tmp_path):
    class Mine(transformers.GPT2LMHeadModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    check(tmp_path, Mine(tiny.config("gpt2")), tiny.rows("gpt2"))


@pytest.mark.parametrize("beforehand", [True, False])
def test_compiled_model(tmp_path, beforehand):
    torch.compiler.reset()
    model, rows = tiny.model("gpt2"), tiny.rows("gpt2")
    expected, settings = tiny.logits_and_targets(model, rows), {"torch_compile_backend": "aot_eager"}
    if beforehand:
        model, settings = torch.compile(model, backend="aot_eager"), {}
    check(tmp_path, model, rows, expected, **settings)


def test_a_decoder_that_does_not_shift_is_followed(tmp_path):
    model, rows = tiny.model("bart", "CausalLM"), tiny.rows("gpt2")
    shifted = [{**row, "labels": [*row["labels"][1:], -100]} for row in rows]
    check(tmp_path, model, shifted, tiny.logits_and_targets(model, shifted, shifts=False))
    unlabelled = [{"input_ids": row["input_ids"]} for row in rows]
    check(tmp_path, model, unlabelled, tiny.logits_and_targets(model, shifted, shifts=False))


def test_labels_that_such_a_decoder_would_copy_are_refused(tmp_path):
    with pytest.raises(ValueError, match="learn to copy"):
        tiny.trainer(tmp_path, tiny.model("bart", "CausalLM")).evaluate(tiny.rows("gpt2"))


def test_shift_labels_are_the_targets(tmp_path):
    model, rows = tiny.model("llama"), tiny.rows("llama")
    others = [{**row, "labels": row["labels"][::-1]} for row in rows]
    both = [{**row, "shift_labels": [*other["labels"][1:], -100]} for row, other in zip(rows, others, strict=True)]
    check(tmp_path, model, both, tiny.logits_and_targets(model, others))


def test_padding_free_batches(tmp_path):
    check(
        tmp_path, tiny.model("llama", use_cache=False), tiny.rows("llama"), data_collator=DataCollatorWithFlattening()
    )


def test_token_budget(tmp_path):
    check(tmp_path, tiny.model("t5"), tiny.rows("t5"), max_tokens_per_batch=40, gradient_accumulation_steps=8)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(tmp_path, reentrant):
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    check(tmp_path, tiny.model("llama"), tiny.rows("llama"), **settings)


@pytest.mark.parametrize(
    ("adapted", "saved", "fused"),
    [(["q_proj"], None, True), (["q_proj"], ["lm_head"], True), (["q_proj", "lm_head"], None, False)],
)
def test_lora(tmp_path, adapted, saved, fused):
    config = peft.LoraConfig("CAUSAL_LM", target_modules=adapted, modules_to_save=saved, r=2, init_lora_weights=False)
    check(tmp_path, peft.get_peft_model(tiny.model("llama"), config), tiny.rows("llama"), fused=fused)


def test_prefix_tuning(tmp_path):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, rows = peft.get_peft_model(tiny.model("llama"), config), tiny.rows("llama")
    check(tmp_path, model, rows)


def test_prompt_tuning_predicts_the_first_token_too(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, rows = peft.get_peft_model(tiny.model("llama"), config), tiny.rows("llama")
    logits = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0, 2:-1] for row in rows])
    check(tmp_path, model, rows, (logits, torch.tensor([token for row in rows for token in row["labels"]])))


def test_llava(tmp_path):
    image_token = tiny.CLASSES - 1
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny.config("llama"), image_token_index=image_token
    )
    model = transformers.LlavaForConditionalGeneration(config)
    rows = [
        {
            "input_ids": [image_token] * 4 + row["input_ids"],
            "labels": [-100] * 4 + row["labels"],
            "pixel_values": torch.randn(3, 8, 8),
        }
        for row in tiny.rows("llama")
    ]
    logits = [model(torch.tensor([row["input_ids"]]), row["pixel_values"][None]).logits[0, :-1] for row in rows]
    check(
        tmp_path, model, rows, (torch.cat(logits), torch.tensor([token for row in rows for token in row["labels"][1:]]))
    )


class WithHiddenPenalty(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        if labels is not None:
            outputs.loss = outputs.loss + 0.01 * outputs.logits.logsumexp(-1).square().mean()
        return outputs


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("kind", "fused_loss"), [("experts", True), ("experts", False), ("penalty", "auto")])
def test_auxiliary_losses_are_kept_and_counted_once(tmp_path, kind, fused_loss, smoothing):
    model = tiny.model("mixtral") if kind == "experts" else WithHiddenPenalty(tiny.config("llama"))
    rows = tiny.rows("llama", 4)
    logits, targets = tiny.logits_and_targets(model, rows)
    auxiliary = 0
    for row in rows:
        own = model(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        extra = own - dense_loss(*tiny.logits_and_targets(model, [row]), 0)
        auxiliary += extra * (len(row["labels"]) - 1) / len(targets)
    expected = tiny.expected_gradients(model, dense_loss(logits, targets, smoothing) + auxiliary)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5, "fused_loss": fused_loss}
    masked = {**rows[0], "labels": [-100] * len(rows[0]["labels"])}
    trainer, found = tiny.trained_gradients(
        tmp_path, model, [*rows, masked], label_smoothing_factor=smoothing, **settings
    )
    assert trainer.uses_fused_loss == (fused_loss is True)
    tiny.assert_same_gradients(found, expected)
    assert trainer.state.log_history[0]["aux_loss"] == pytest.approx(auxiliary.item(), rel=1e-4)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["t5", "mbart", "gpt2", "bert"])
def test_a_fully_masked_batch_adds_zero(tmp_path, family, fused):
    rows = [{**row, "labels": [-100] * len(row["labels"])} for row in tiny.rows(family)]
    settings = {"fused_loss": fused, "logging_nan_inf_filter": False, "train_sampling_strategy": "sequential"}
    trainer, found = tiny.trained_gradients(
        tmp_path, tiny.model(family), rows + tiny.rows(family), label_smoothing_factor=0.1, **settings
    )
    assert trainer.state.log_history[0]["loss"] == 0
    assert found
    assert not any(gradient.any() for gradient in found.values())


def test_bfloat16_errs_no_more_than_the_plain_loss(tmp_path):
    rows, settings = tiny.rows("llama"), {"label_smoothing_factor": 0.1}
    runs = [{}, {"bf16": True, "fused_loss": False}, {"bf16": True, "fused_loss": True}]
    exact, plain, fused = (
        tiny.trained_gradients(tmp_path, tiny.model("llama"), rows, **settings, **run)[1] for run in runs
    )
    plain_error, fused_error = (
        sum((run[name] - exact[name]).square().sum() for name in exact) for run in (plain, fused)
    )
    assert 0 < fused_error < 2 * plain_error


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_a_gpu(tmp_path, precision):
    settings = {"use_cpu": False, precision: True, "label_smoothing_factor": 0.1, "max_steps": 12, "logging_steps": 4}
    losses = []
    for fused in (True, False):
        trainer = tiny.trainer(
            tmp_path, tiny.model("llama"), tiny.rows("llama"), fused_loss=fused, learning_rate=0.01, **settings
        )
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_classifiers_are_smoothed_too(tmp_path):
    model = tiny.model("bert", "SequenceClassification", num_labels=3)
    rows = [{"input_ids": row["input_ids"], "label": number % 3} for number, row in enumerate(tiny.rows("bert"))]
    logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows])
    check(tmp_path, model, rows, (logits, torch.arange(8) % 3), fused=False)
