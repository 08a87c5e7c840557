"""Ways of using the trainer in which it could be silently wrong."""

import json
import os
import signal

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, Trainer, TrainerCallback

from hf_calib import CalibArguments, CalibTrainer, apply_calibration
from hf_calib.errors import TrainingError
from tests import tiny

SAVING = {
    "save_strategy": "steps",
    "save_steps": 2,
    "max_steps": 6,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 3,
}


def record_in(folder):
    return json.loads((folder / "calibration.json").read_text())


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, model=None, **kwargs):
        if state.global_step + 1 == self.step:
            self.action(model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda model: model.encoder.final_layer_norm.register_forward_hook(lambda *given: given[2] * torch.nan),
            "loss or the gradient of step 4",
        ),
        (
            lambda model: model.shared.weight.register_hook(lambda gradient: gradient * torch.nan),
            "gradient of step 4 is NaN",
        ),
    ],
)
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, spoil, message):
    trainer = tiny.trainer(
        tmp_path, tiny.model("t5"), tiny.rows("t5"), callbacks=[At(4, spoil)], save_total_limit=1, **SAVING
    )
    with pytest.raises(TrainingError, match=f"{message}.*checkpoint-2 is the last good"):
        trainer.train()
    assert os.listdir(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_that_resumes_exactly(tmp_path, number):
    def build(name, **more):
        return tiny.trainer(
            tmp_path / name,
            tiny.model("t5", dropout_rate=0.1),
            tiny.rows("t5"),
            **SAVING | {"save_strategy": "no"},
            **more,
        )

    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        build("stopped", callbacks=[At(3, lambda model: signal.raise_signal(number))]).train()
    assert (stop.value.code, os.listdir(tmp_path / "stopped"), signal.getsignal(number)) == (
        128 + number,
        ["checkpoint-3"],
        handler,
    )
    resumed = build("stopped")
    resumed.train(True)
    whole = build("whole")
    whole.train()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_resuming_picks_the_latest_run_and_spares_other_checkpoints(tmp_path):
    (tmp_path / "checkpoint-99").mkdir()
    (tmp_path / "checkpoint-99" / "mine.txt").touch()
    tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5", seed=1), **SAVING).train()
    (tmp_path / "checkpoint-2" / "notes.txt").touch()
    best = {"evaluate": tiny.rows("t5"), "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    tiny.trainer(
        tmp_path, tiny.model("t5"), tiny.rows("t5"), save_total_limit=1, **SAVING | {"max_steps": 2}, **best
    ).train()
    resumed = tiny.trainer(
        tmp_path, tiny.model("t5"), tiny.rows("t5"), **SAVING | {"max_steps": 3, "save_strategy": "no"}
    )
    resumed.train(True)
    assert resumed.state.global_step == 3
    assert sorted(path.name for path in tmp_path.rglob("*.txt")) == ["mine.txt", "notes.txt"]


def test_resuming_with_other_data_or_classes_is_refused(tmp_path):
    def resumed(rows, names="abcd"):
        tiny.trainer(tmp_path, tiny.classifier("vit", names), rows, processing_class=None, **SAVING).train(True)

    tiny.trainer(tmp_path, tiny.classifier("vit"), tiny.images(), processing_class=None, **SAVING).train()
    for change, message in (
        ((tiny.images(9),), "it had 8 rows, and now has 9"),
        (([row | {"labels": 0} for row in tiny.images()],), "labels changed"),
        ((tiny.images(), "abce"), r"\['d'\] are gone, and \['e'\] are new"),
        ((tiny.images(), "bacd"), "order differs"),
    ):
        with pytest.raises(ValueError, match=message):
            resumed(*change)


def with_injected_adapter():
    model = tiny.model("llama")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return model


def with_prefix():
    return peft.get_peft_model(
        tiny.model("llama"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )


@pytest.mark.parametrize("build", [with_injected_adapter, with_prefix])
def test_adapters_resume_restore_the_best_and_get_our_card(tmp_path, build):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "label_smoothing_factor": 0.1}
    whole = tiny.trainer(tmp_path / "a", build(), tiny.rows("llama"), tiny.rows("llama"), **SAVING, **best)
    whole.train()
    resumed = tiny.trainer(tmp_path / "b", build(), tiny.rows("llama"), tiny.rows("llama"), **SAVING, **best)
    resumed.train(tmp_path / "a" / "checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    whole.calibrate()
    whole.create_model_card()
    whole.save_model()
    assert "hf_calib" in (tmp_path / "a" / "README.md").read_text()


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class Shadowed(CalibTrainer):
    compute_loss = OwnLoss.compute_loss


class Discarding(CalibTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        return super().compute_loss(model, inputs, True)[1].logits.square().mean()


@pytest.mark.parametrize("kind", [Shadowed, Discarding])
def test_an_override_that_drops_the_smoothing_is_refused_or_recorded(tmp_path, kind):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), kind=kind, label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match="label smoothing would do nothing"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.model("t5").state_dict())
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), kind=kind, max_steps=1)
    trainer.train()
    assert trainer.record.objective["own_loss"]


def test_the_mixin_smooths_above_a_trainer_with_its_own_loss(tmp_path):
    class Both(CalibTrainer, OwnLoss):
        pass

    gradients = [
        tiny.trained_gradients(tmp_path, tiny.model("t5"), tiny.rows("t5"), kind=kind, label_smoothing_factor=0.3)[1]
        for kind in (Both, CalibTrainer)
    ]
    tiny.assert_same_gradients(*gradients)


def test_an_override_that_passes_our_loss_on_leaves_eval_loss_a_mean_over_targets(tmp_path):
    class PassingOn(CalibTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    model, rows = tiny.model("t5").eval(), tiny.rows("t5", 7)
    expected = torch.nn.functional.cross_entropy(*tiny.logits_and_targets(model, rows)).item()
    for size in (1, 3):
        trainer = tiny.trainer(tmp_path, model, kind=PassingOn, per_device_eval_batch_size=size)
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_second_training_counts_again(tmp_path):
    rows = [{"input_ids": [4], "labels": [5, 5]}]
    trainer = tiny.trainer(
        tmp_path, tiny.model("t5"), rows, smoothing_prior="unigram", label_smoothing_factor=0.1, prior_pseudo_count=0
    )
    trainer.train()
    rows[0] = {"input_ids": [4], "labels": [6, 6]}
    trainer.train()
    assert trainer.prior[6] == 1


@pytest.mark.parametrize(
    ("metric", "is_higher_better"),
    [
        ("mce", False),
        ("eval_ece_classwise", False),
        ("wiki_debiased_rms_error", False),
        ("macro_f1", True),
        ("own", True),
    ],
)
def test_the_direction_of_the_best_metric(tmp_path, metric, is_higher_better):
    assert CalibArguments(tmp_path, metric_for_best_model=metric).greater_is_better == is_higher_better


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": [{"input_ids": [4], "labels": [-100]}] * 40}, "train_dataset has no targets"),
        ({"evaluate": {"a": tiny.rows("t5")}, "metric_for_best_model": "nll"}, "'a_nll'"),
        ({"smoothing_schedule": "auto"}, "Give eval_dataset"),
    ],
)
def test_refused_before_the_first_step(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(
            tmp_path, tiny.model("t5"), **{"train": tiny.rows("t5")} | settings, callbacks=[At(1, pytest.fail)]
        ).train()


def test_a_generation_config_that_could_not_be_saved_is_refused_first(tmp_path):
    model = tiny.model("t5")
    model.generation_config.early_stopping = "soon"
    with pytest.raises(ValueError, match="Mend its generation_config"):
        tiny.trainer(tmp_path, model, tiny.rows("t5"), callbacks=[At(1, pytest.fail)]).train()


def test_the_generation_config_outlives_model_init(tmp_path):
    config = GenerationConfig(max_length=7, decoder_start_token_id=0)
    trainer = tiny.trainer(
        tmp_path, None, tiny.rows("t5"), model_init=lambda: tiny.model("t5"), generation_config=config, max_steps=1
    )
    trainer.train()
    assert trainer.model.generation_config.max_length == 7


def test_a_causal_model_generates_from_its_prompt_alone(tmp_path):
    model, prompts = tiny.model("llama", initializer_range=0.5), [[4, 5], [6, 7, 8, 9, 10], [11]]
    rows = [{"input_ids": [*prompt, 20, 21], "completion_mask": [0] * len(prompt) + [1, 1]} for prompt in prompts]
    generated = (
        tiny.trainer(tmp_path, model, predict_with_generate=True)
        .predict(rows, max_new_tokens=4, min_new_tokens=4)
        .predictions
    )
    alone = [
        model.generate(torch.tensor([prompt]), max_new_tokens=4, min_new_tokens=4)[0].tolist() for prompt in prompts
    ]
    assert [row[5 - len(prompt) : 9].tolist() for row, prompt in zip(generated, prompts, strict=True)] == alone


def test_a_dataset_with_a_transform(tmp_path):
    texts = datasets.Dataset.from_dict({"text": ["a b c", "d e"]})
    lazy = texts.with_transform(lambda batch: tiny.tokenizer()(batch["text"]))
    stored = texts.map(lambda batch: tiny.tokenizer()(batch["text"]), batched=True)
    settings = {"smoothing_prior": "unigram", "label_smoothing_factor": 0.1, "max_tokens_per_batch": 20}
    losses = [
        tiny.trainer(tmp_path, tiny.model("gpt2"), rows, **settings).train().training_loss for rows in (lazy, stored)
    ]
    assert losses[0] == pytest.approx(losses[1])


def test_a_loaded_run_keeps_its_record_and_a_repair_is_not_lost_silently(tmp_path, caplog):
    first = tiny.trainer(
        tmp_path / "a", tiny.model("t5"), tiny.rows("t5"), label_smoothing_factor=0.2, smoothing_prior="unigram"
    )
    first.train()
    first.save_model()
    second = tiny.trainer(
        tmp_path / "b", AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "a"), evaluate=tiny.rows("t5")
    )
    temperature = second.fit_temperature()
    second.save_model()
    before, after = record_in(tmp_path / "a"), record_in(tmp_path / "b")
    assert after == before | {"temperatures": before["temperatures"] | {"temperature": temperature}}
    assert torch.equal(tiny.stored_prior(tmp_path / "b"), first.prior)
    apply_calibration(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "b")).save_pretrained(tmp_path / "c")
    assert "hf-calib export" in caplog.text


@pytest.mark.parametrize("family", ["t5", "gpt2", "vit"])
def test_save_report_gives_a_folder_that_the_commands_take(tmp_path, family, run, say):
    model = tiny.classifier("vit") if family == "vit" else tiny.model(family)
    rows = tiny.images(40) if family == "vit" else tiny.rows(family, 12)
    processor = tiny.image_processor() if family == "vit" else tiny.tokenizer()
    trainer = tiny.trainer(
        tmp_path / "run", model, rows, rows, processing_class=processor, max_steps=3, generation_max_length=6
    )
    (tmp_path / "run" / "README.md").write_text("mine")
    trainer.train()
    results = trainer.save_report(rows[:9], repair="temperature", **({"coverage": 0.9} if family == "vit" else {}))
    report = run("report", tmp_path / "run")
    assert report["metrics"]["nll"]["value"] == pytest.approx(trainer.evaluate(rows[:9])["eval_nll"], rel=1e-5)
    assert report["repair"]["metrics"]["nll"]["value"] == pytest.approx(results["test_repaired_nll"], rel=1e-5)
    assert {"report.html", "model_card.md", "all_results.json"} <= {*os.listdir(tmp_path / "run")}
    assert (tmp_path / "run" / "README.md").read_text() == "mine"
    assert "Its weights hold a temperature" in say("export", tmp_path / "run", tmp_path / "exported")


def test_a_signal_at_the_end_of_an_epoch_does_not_cost_its_evaluation(tmp_path):
    def build(**more):
        settings = SAVING | {"save_strategy": "epoch", "eval_strategy": "epoch", "max_steps": 9}
        return tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), tiny.rows("t5"), **settings, **more)

    with pytest.raises(SystemExit):
        build(callbacks=[At(6, lambda model: signal.raise_signal(signal.SIGTERM))]).train()
    resumed = build()
    resumed.train(True)
    assert [entry["step"] for entry in resumed.state.log_history if "eval_nll" in entry] == [3, 6, 9]


def test_what_was_fitted_does_not_outlive_what_it_was_fitted_to(tmp_path):
    first = tiny.trainer(tmp_path, tiny.model("t5"), evaluate=tiny.rows("t5"))
    first.calibrate(method="temperature")
    temperature = first.fit_temperature(tiny.rows("t5", seed=1))
    assert first.record.calibration.remaining_repair.temperature == temperature
    first.calibrate(method="temperature", fold=True)
    first.save_model()
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    tiny.trainer(tmp_path, model, tiny.rows("t5"), max_steps=1, label_smoothing_factor=0.2).train()
    record = tiny.trainer(tmp_path, model).record
    assert (record.calibration.folded, record.calibration.repair, record.smoothing) == (False, None, 0.2)


def test_saving_an_adapter_spares_the_model_under_it(tmp_path):
    tiny.trainer(tmp_path, tiny.model("llama")).save_model()
    tiny.trainer(tmp_path, with_prefix()).save_model()
    assert {"model.safetensors", "adapter_model.safetensors"} <= {*os.listdir(tmp_path)}
