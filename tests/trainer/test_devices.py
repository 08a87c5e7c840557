"""Every objective, on a device that refuses what a real one would, against the same run on the CPU."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, Seq2SeqTrainer, TrainerCallback
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_calib import CalibTrainer
from hf_calib.errors import InputError
from tests import tiny
from tests.oracles import dense_loss, hard_label_metrics
from tests.pretend_device import DEVICE, pretend_device

SMOOTHED = {"label_smoothing_factor": 0.1, "smoothing_prior": "unigram"}
SOFT = [row | {"labels": torch.tensor([0.1, 0.2, 0.3, 0.4]).roll(row["labels"])} for row in tiny.images()]
CASES = {
    **{family: (family, SMOOTHED) for family in ("t5", "marian", "gemma2", "mixtral", "bert", "esm")},
    "unfused": ("marian", SMOOTHED | {"fused_loss": False}),
    "accumulated": ("llama", SMOOTHED | {"gradient_accumulation_steps": 2}),
    "steered": ("gpt2", {"smoothing_schedule": "auto"}),
    "token teacher": ("llama", {"teacher": "gemma2"}),
    "unfused teacher": ("llama", {"teacher": "gemma2", "fused_loss": False}),
    "classes": ("vit", SMOOTHED | {"class_weights": "balanced", "focal_gamma": 1.0, "confidence_penalty": 0.1}),
    "prior for each class": ("vit", {"label_smoothing_factor": 0.1, "prior": 1 - torch.eye(4)}),
    "soft labels": ("vit", {"rows": SOFT, "class_weights": [1, 2, 3, 4]}),
    "MaCS": ("vit", {"macs": True}),
    "mixup teacher": ("vit", {"teacher": "convnext", "mixup_alpha": 1.0}),
    "analytic temperature": ("vit", {"head_temperature": "auto", "csg_features": "model"}),
}


def built(family):
    if family in ("vit", "convnext"):
        return tiny.classifier(family)
    model = tiny.model(family)
    if family == "marian":
        model.final_logits_bias[0, tiny.PAD] = -torch.inf
    return model


def trainer_for(folder, family, settings, on_device, **more):
    settings, is_vision = dict(settings), family == "vit"
    rows = settings.pop("rows", None) or (tiny.images() if is_vision else tiny.rows(family))
    if "teacher" in settings:
        settings["teacher"] = built(settings["teacher"])
    if is_vision:
        settings |= {"processing_class": tiny.image_processor(), "data_collator": stacked}
    usual = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 4}
    return tiny.trainer(folder, built(family), rows, rows, use_cpu=not on_device, **usual | settings | more)


def stacked(rows):
    return {name: torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("case", CASES)
def test_training_evaluating_and_repairing_equal_the_cpus(tmp_path, case):
    results = []
    for on_device in (False, True):
        with pretend_device() if on_device else nullcontext():
            trainer = trainer_for(tmp_path / str(on_device), *CASES[case], on_device)
            trainer.train()
            assert (next(trainer.model.parameters()).device == DEVICE) == on_device
            figures = {"fused": trainer.uses_fused_loss, "trained": trainer.evaluate()["eval_nll"]}
            figures["temperature"] = trainer.fit_temperature()
            top_label = trainer.calibrate(method="top_label")
            figures["top label"] = trainer.score_rows(trainer.eval_dataset, repair=top_label).metrics["test_confidence"]
            trainer.calibrate(method="vector" if CASES[case][0] == "vit" else "temperature", fold=True)
            results.append(figures | {"folded": trainer.evaluate()["eval_nll"]})
    assert results[1] == pytest.approx(results[0], rel=1e-3)


def reads_of_second_step(trainer, device):
    marks = []

    class Mark(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(len(device.reads))

    trainer.add_callback(Mark())
    trainer.train()
    return device.reads[marks[0] : marks[1]]


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("steered", "mixtral")])
def test_a_step_waits_for_the_device_no_more_often_than_stock(tmp_path, case):
    family, settings = CASES[case]
    with pretend_device() as device:
        ours = reads_of_second_step(trainer_for(tmp_path, family, settings, True), device)
        plain = {name: value for name, value in settings.items() if name == "gradient_accumulation_steps"}
        if family != "vit":
            plain["data_collator"] = trainer_for(tmp_path, family, {}, True).data_collator
        stock = reads_of_second_step(trainer_for(tmp_path, family, plain, True, kind=Seq2SeqTrainer), device)
    # A teacher is a second model, whose own code may wait too.
    ours = [place for place in ours if "teacher" not in settings or "/transformers/" not in place]
    assert len(ours) <= len(stock), ours
    assert sum("/hf_calib/" in place for place in ours) == 1  # Only on CUDA can the guard against NaN go without.


@pytest.mark.parametrize("in_place", [False, True])
def test_labels_that_a_subclass_changes_are_counted_again(tmp_path, in_place):
    class Masking(CalibTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["labels"] = inputs["labels"] if in_place else inputs["labels"].clone()
            inputs["labels"][:, 2] = -100
            return super().training_step(model, inputs, (inputs["labels"][:, 1:] != -100).sum())

    model, rows = tiny.model("llama"), tiny.rows("llama")
    masked = [row | {"labels": [*row["labels"][:2], -100, *row["labels"][3:]]} for row in rows]
    expected = tiny.expected_gradients(model, dense_loss(*tiny.logits_and_targets(model, masked), 0.1))
    _, gradients = tiny.trained_gradients(tmp_path, model, rows, kind=Masking, label_smoothing_factor=0.1)
    tiny.assert_same_gradients(gradients, expected)


def test_a_model_that_changes_its_logits_midway_stops_before_the_update(tmp_path):
    class Meddle(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            model.config.final_logit_softcapping = 7.0
            self.weights = model.lm_head.weight.detach().clone()

    with pretend_device():
        trainer = trainer_for(tmp_path, "gemma2", {}, True, callbacks=[meddle := Meddle()])
        with pytest.raises(RuntimeError, match="no longer treats its logits"):
            trainer.train()
        assert trainer.state.global_step == 1 and torch.equal(trainer.model.lm_head.weight, meddle.weights)


def test_attention_that_has_no_kernel_for_the_host(tmp_path):
    def device_only(module, query, *args, **kwargs):
        assert query.device.type != "cpu", "no kernel for the CPU"
        return sdpa_attention_forward(module, query, *args, **kwargs)

    AttentionInterface.register("device_only", device_only)
    model = tiny.model("llama")
    model.set_attn_implementation("device_only")
    with pretend_device():
        # As under FSDP or DeepSpeed, the model waits on the host until training starts.
        trainer = tiny.trainer(tmp_path, model, tiny.rows("llama"), use_cpu=False, max_steps=1, **SMOOTHED)
        model.cpu()
        trainer.train()
        assert trainer.uses_fused_loss and model.config._attn_implementation == "device_only"


def test_a_model_that_runs_only_under_autocast(tmp_path):
    model = tiny.model("llama")
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.bfloat16())
    trainer = tiny.trainer(tmp_path, model, tiny.rows("llama"), bf16=True, max_steps=1, **SMOOTHED)
    assert trainer.train().training_loss == pytest.approx(3.45, abs=0.1) and trainer.uses_fused_loss  # About log 32.


@pytest.mark.parametrize("head_on", ["cpu", "disk"])
def test_a_device_map_keeps_the_fused_loss(tmp_path, head_on):
    from accelerate import dispatch_model

    rows = tiny.rows("llama")
    logits, targets = tiny.logits_and_targets(whole := tiny.model("llama"), rows)
    whole.save_pretrained(tmp_path / "model")
    if head_on == "disk":
        places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", device_map=places | {"lm_head": "disk"}, offload_folder=tmp_path / "offloaded"
        )
    else:
        model = dispatch_model(tiny.model("llama"), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert hasattr(model.lm_head, "_hf_hook")
    trainer = tiny.trainer(tmp_path, model, rows, rows)
    expected = hard_label_metrics(logits.detach(), targets)["nll"]
    assert trainer.evaluate()["eval_nll"] == pytest.approx(expected, rel=1e-5) and trainer.uses_fused_loss
    assert trainer.fit_temperature() == pytest.approx(tiny.trainer(tmp_path, whole).fit_temperature(rows), rel=1e-4)
    if head_on == "cpu":
        expected = tiny.expected_gradients(whole, dense_loss(logits, targets, 0.1))
        tiny.assert_same_gradients(
            tiny.trained_gradients(tmp_path, model, rows, label_smoothing_factor=0.1)[1], expected
        )


def test_ligers_loss_is_turned_off_and_its_other_kernels_are_left(tmp_path):
    settings = {"use_liger_kernel": True, "liger_kernel_config": {"rope": True}}
    config = tiny.trainer(tmp_path, tiny.model("llama"), **settings).args.liger_kernel_config
    assert config == {"rope": True, "fused_linear_cross_entropy": False, "cross_entropy": False}
    with pytest.raises(ValueError, match="asks for cross_entropy"):
        tiny.trainer(tmp_path, tiny.model("llama"), **settings | {"liger_kernel_config": {"cross_entropy": True}})


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_repair_folds_under_autocast(tmp_path, with_lora):
    from peft import LoraConfig, get_peft_model

    model, rows = tiny.model("llama", initializer_range=0.3), tiny.rows("llama", 24)
    if with_lora:
        model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    logits, targets = tiny.logits_and_targets(model, rows)
    trainer = tiny.trainer(tmp_path, model, rows, rows, bf16=True)
    expected = hard_label_metrics(logits.detach() / trainer.fit_temperature(), targets)["nll"]
    trainer.calibrate(method="temperature", fold=True)
    assert trainer.evaluate()["eval_nll"] == pytest.approx(expected, rel=2e-3)
    assert not hasattr(trainer.model, "peft_config")


def test_a_partitioned_teacher_is_refused(tmp_path):
    teacher = tiny.model("llama")
    next(teacher.parameters()).ds_id = 0  # As DeepSpeed marks it.
    with pytest.raises(InputError, match="ZeRO stage 2"):
        tiny.trainer(tmp_path, tiny.model("llama"), tiny.rows("llama"), teacher=teacher).train()
