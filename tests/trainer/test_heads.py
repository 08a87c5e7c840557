import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from transformers import AutoConfig, AutoModelForImageClassification, AutoModelForSequenceClassification

from hf_calib.metrics.logistic import fit_logistic
from hf_calib.modeling.features import Features
from hf_calib.trainer import plan
from tests import tiny


@pytest.mark.parametrize("seen", [[0, 2], [0, 1, 3]])
def test_logistic_regression_is_scikit_learns_on_scaled_features(seen):
    generator = np.random.default_rng(0)
    labels = generator.choice(seen, 200)
    features = 7 + 30 * (generator.normal(size=(200, 4)) + np.eye(4)[labels])
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    probs = torch.tensor(fit_logistic(features, labels, 4).logits(features)).softmax(1).numpy()
    assert probs[:, seen] == pytest.approx(
        LogisticRegression(C=100).fit(scaled, labels).predict_proba(scaled), abs=1e-4
    )


@pytest.mark.parametrize("family", ["vit", "resnet", "dinov2", "bert", "modernbert"])
def test_kept_features_give_the_same_logits_and_gradients_without_the_backbone(family):
    if family.endswith("bert"):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model(family, vocab_size=40, pad_token_id=0, classifier_pooling="mean", **sizes)
        model = AutoModelForSequenceClassification.from_config(config).eval()
        inputs = dict(tiny.tokenizer()(["a b c d", "e", "f g"], padding=True, return_tensors="pt"))
        later, unseen = (
            {name: values[1:, :3] for name, values in inputs.items()},
            dict(tiny.tokenizer()(["k"], return_tensors="pt")),
        )
    else:
        model, pixels = tiny.classifier(family).eval(), torch.randn(3, 3, 8, 8)
        inputs, later, unseen = ({"pixel_values": values} for values in (pixels, pixels[[2, 0]], pixels + 1))
    model.base_model.requires_grad_(False)
    expected = [model(**batch).logits for batch in (later, unseen)]
    gradients, passes = tiny.expected_gradients(model, expected[0].square().sum()), []
    features = Features(model, inputs, keeps=True)
    features.of(inputs)
    next(model.base_model.children()).register_forward_hook(lambda *_: passes.append(1))
    with features.replayed():
        logits = model(**later).logits
        assert not passes
        torch.testing.assert_close([logits, model(**unseen).logits], expected)
    assert passes
    tiny.assert_same_gradients(tiny.expected_gradients(model, logits.square().sum()), gradients)


@pytest.fixture
def train(tmp_path, say):
    generator = np.random.default_rng(0)
    for place, name in enumerate(["blue", "green", "red"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(12):
            pixels = generator.integers(100, size=(16, 16, 3)) + 120 * np.eye(3)[place]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "photos" / name / f"{number}.png")
    for part in (tiny.classifier("resnet"), tiny.image_processor(16)):
        part.save_pretrained(tmp_path / "base")

    def run(flags):
        files = " ".join(f"--{split}_file {tmp_path}/photos" for split in ("train", "validation", "test"))
        usual = f"--output_dir {tmp_path}/run --use_cpu --disable_tqdm --max_diagnostic_samples 2"
        say("classify-images", *f"{files} {usual} {flags}".split())
        return json.loads((tmp_path / "run" / "all_results.json").read_text())

    return run


def test_a_new_head_starts_as_the_probe_and_batch_statistics_stay(tmp_path, train):
    results = train(f"--model_name_or_path {tmp_path}/base")
    assert results["test_accuracy"] == results["test_baseline_accuracy"] == 1
    assert results["test_confidence"] > 0.9
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "run"))
    unchanged = {name for name in before if "classifier" not in name and before[name].equal(after[name])}
    assert {name for name in before if "running" in name} <= unchanged
    assert not any("convolution" in name for name in unchanged)
    stored = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    assert stored.baseline_predicted.equals(stored.label)


def test_kept_features_reach_a_head_with_a_temperature(tmp_path, train, monkeypatch):
    flags = f"--model_name_or_path {tmp_path}/base --freeze_backbone --head_temperature 2 --overwrite_output_dir"
    replayed = train(flags)
    monkeypatch.setattr("hf_calib.modeling.features._MOST_KEPT_BYTES", 0)
    computed = train(flags)
    assert computed["train_loss"] < np.log(3) - 1e-3
    for name in ("train_loss", "test_nll"):
        assert replayed[name] == pytest.approx(computed[name], abs=1e-5)


def test_a_recipe_counts_its_targets_once(tmp_path, train, monkeypatch):
    calls, count = [], plan.count_targets
    monkeypatch.setattr(plan, "count_targets", lambda *given: calls.append(1) or count(*given))
    smoothing = "--label_smoothing_factor 0.1 --smoothing_prior class_frequency"
    train(f"--model_name_or_path {tmp_path}/base {smoothing} --fold_calibration")
    assert len(calls) == 1


def test_without_a_probe_a_new_head_gets_a_rate_of_its_own(tmp_path, train):
    train(f"--model_name_or_path {tmp_path}/base --linear_probe false --max_steps 1 --warmup_steps 0 --weight_decay 0")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "run"))
    # Adam's first step moves every weight by the rate.
    assert after["classifier.1.bias"].abs().max() == pytest.approx(1e-3, rel=0.01)
    stem = "resnet.embedder.embedder.convolution.weight"
    assert (after[stem] - before[stem]).abs().max() == pytest.approx(1e-4, rel=0.05)


def test_a_run_of_an_earlier_release_resumes_with_its_own_model(tmp_path, train):
    flags = "--max_steps 3 --save_steps 1 --save_total_limit 9"
    train(f"{flags} --architecture vit")
    record = tmp_path / "run" / "checkpoint-1" / "calibration.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    for step in (1, 2):
        train(f"{flags} --resume_from_checkpoint {tmp_path}/run/checkpoint-{step}")
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").config.model_type == "vit"


def test_a_width_is_the_resnets_only_where_that_is_asked_for(tmp_path, train):
    train("--max_steps 1 --architecture resnet --hidden_size 16 --head_temperature sqrt")
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").classifier[1].in_features == 16
    assert json.loads((tmp_path / "run" / "all_results.json").read_text())["head_temperature"] == 4
    train("--max_steps 1 --hidden_size 16 --overwrite_output_dir")
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").config.model_type == "vit"


@pytest.mark.slow
def test_the_default_model_beats_logistic_regression_on_the_digits(tmp_path, say):
    say("classify-images", "--output_dir", tmp_path, "--use_cpu", "--disable_tqdm", "--save_strategy", "no")
    results = json.loads((tmp_path / "all_results.json").read_text())
    assert results["test_accuracy"] > results["test_baseline_accuracy"] > 0.94


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_probe_is_never_trained_under_dropout(tmp_path, tickets, say, caplog, is_frozen):
    model = tiny.model("bert", "SequenceClassification", hidden_dropout_prob=0.3, initializer_range=0.2)
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    flags = f"--model_name_or_path {tmp_path}/base --train_file {tickets}/train.csv --output_dir {tmp_path}/run"
    flags += f" --validation_file {tickets}/validation.csv --per_device_train_batch_size 300 --label_smoothing_factor 0"
    say(
        "classify-text",
        *flags.split(),
        "--use_cpu",
        "--max_steps",
        1,
        "--learning_rate",
        0,
        "--freeze_backbone",
        is_frozen,
    )
    assert "starts as a linear probe" in caplog.text
    # Without dropout, and at a rate of 0, the training loss is the NLL that the saved model has in evaluation mode.
    rows, saved = (
        pd.read_csv(tickets / "train.csv"),
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "run"),
    )
    logits = saved(**tiny.tokenizer()(rows.text.tolist(), padding=True, return_tensors="pt")).logits.detach().double()
    nll = torch.nn.functional.cross_entropy(logits, torch.tensor(rows.label.map(saved.config.label2id))).item()
    train_loss = json.loads((tmp_path / "run" / "all_results.json").read_text())["train_loss"]
    assert train_loss == pytest.approx(nll, abs=1e-5)
