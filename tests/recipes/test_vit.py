"""The ViT recipe, the start of a head under a temperature, and adapters on every kind of classifier."""

import json
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

import hf_calib
from hf_calib.cli import main
from hf_calib.vision.head import NormalisedHead
from tests import tiny

COLOURS = ("blue", "green", "red")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 20), ("validation", 20), ("test", 10)):
        for place, name in enumerate(COLOURS):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(200, size=(16, 16, 3)) + 25 * np.eye(3)[place]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{number}.png")
    for family in ("vit", "dinov2", "resnet", "convnext", "swin"):
        for part in (tiny.classifier(family, size=16), tiny.image_processor(16)):
            part.save_pretrained(folder / family)
    return folder


@pytest.fixture
def train(photos, tmp_path):
    def run(flags, model="vit", recipe="vit", name="run"):
        files = " ".join(f"--{split}_file {photos}/{split}" for split in ("train", "validation", "test"))
        start = f"--model_name_or_path {photos / model}" if model else ""
        quick = "--use_cpu --disable_tqdm --eval_strategy no --save_strategy no --max_diagnostic_samples 2"
        main(f"{recipe} {files} {start} --output_dir {tmp_path / name} {quick} {flags}".split())
        return json.loads((tmp_path / name / "all_results.json").read_text())

    return run


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("temperature", [0.5, 17.0, 512.0])
def test_a_head_starts_and_folds_with_the_logits_that_it_had(temperature, batch_norm):
    layer, features = nn.Linear(6, 3), 5 + torch.randn(40, 6) * torch.tensor([9, 1, 1, 0.1, 1e-3, 0])
    head, folded = NormalisedHead(layer, temperature, batch_norm).eval(), nn.Linear(6, 3)
    head.start_from(features, keeps_logits=True)
    folded.load_state_dict(head.folded_state(head.state_dict()))
    for start in (head, folded):
        torch.testing.assert_close(start(features), layer(features), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flags", ["", "--use_lora", "--freeze_backbone --head_temperature 512"])
def test_the_first_logits_are_the_probes(train, flags):
    """At a rate of 0, and in batches too small to have statistics of their own."""
    still = "--learning_rate 0 --max_steps 1 --per_device_train_batch_size 4"
    probe = train(f"{still} --freeze_backbone --head_temperature none", "dinov2", name="probe")
    results = train(f"{still} --head_temperature sqrt {flags}", "dinov2")
    assert results["head_temperature"] != 1 and "head_temperature" not in probe
    assert results["test_accuracy"] == results["test_baseline_accuracy"] > 0.5
    for name in ("train_loss", "test_nll"):
        assert results[name] == pytest.approx(probe[name], rel=1e-3)


def test_a_rate_that_wrecks_the_model_ends_at_the_probe_and_says_so(train, tmp_path):
    results = train("--learning_rate 1 --max_steps 4")
    assert results["test_accuracy"] == results["test_baseline_accuracy"] > 0.5
    for name in ("README.md", "report.html"):
        assert "preferred the frozen backbone" in (tmp_path / "run" / name).read_text("utf-8")


def test_a_temperature_that_holds_a_new_head_back_is_not_ready(train, capsys):
    small = "--from_scratch --hidden_size 16 --num_layers 1 --crop false --flip false"
    train(f"{small} --head_temperature 512 --num_train_epochs 60", model=None)
    status = " ".join(capsys.readouterr().out.split())
    assert status.startswith("Not ready") and "Compare with --head_temperature none" in status
    assert "Do not ship it as it is" in status and "--max_error" not in status
    assert "hf-calib export" not in status and "hf-calib predict" not in status


def test_a_head_that_was_trained_keeps_its_logits_and_harm_to_it_is_reported(train, tmp_path, capsys):
    first = train("--freeze_backbone --head_temperature none", name="first")
    again = train("--learning_rate 0 --max_steps 1 --per_device_train_batch_size 4", tmp_path / "first")
    assert again["test_nll"] == pytest.approx(first["test_nll"], rel=1e-3)
    train("--learning_rate 3 --max_steps 2 --per_device_train_batch_size 2", tmp_path / "first", name="wrecked")
    assert "Training took its accuracy from" in " ".join(capsys.readouterr().out.split())


def test_the_plan_the_page_and_the_card_say_where_the_temperature_came_from(train, tmp_path, caplog):
    results = train("--max_steps 2", "dinov2")
    hf_calib.export(tmp_path / "run", tmp_path / "export")
    csg = json.loads((tmp_path / "run" / "calibration.json").read_text())["task"]["head"]["csg"]
    expected = 0.3191 * 32**0.5 + 20.74 + 3.746 * np.log(csg) - 7.380 * np.log(3)
    assert results["head_temperature"] == pytest.approx(expected)
    said = (
        f"T = {expected:.3g}, from 0.3191·√M + 20.74 + 3.746·ln(CSG) − 7.380·ln(K), for M = 32 features and K = 3 "
        f"classes, with a CSG of {csg:.3f} on the pixels of 60 training rows"
    )
    pages = [
        (tmp_path / each / name).read_text("utf-8")
        for each in ("run", "export")
        for name in ("README.md", "report.html")
    ]
    assert all(said in text for text in (caplog.text, *pages))


def test_the_short_help_has_the_temperature(capsys):
    for recipe in ("vit", "classify-images"):
        with pytest.raises(SystemExit):
            main([recipe, "--help"])
        assert "--head_temperature" in capsys.readouterr().out


def assert_ships_what_it_measured(photos, tmp_path):
    """Through `predict`, and with stock Transformers alone."""
    stored = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    images = [Image.open(photos / name) for name in stored["input"]]
    hf_calib.export(tmp_path / "run", tmp_path / "export")
    stock, processor = (
        kind.from_pretrained(tmp_path / "export") for kind in (AutoModelForImageClassification, AutoImageProcessor)
    )
    confidence = stock(**processor(images, return_tensors="pt")).logits.softmax(1).amax(1).tolist()
    assert confidence == pytest.approx(stored.confidence.tolist(), abs=2e-4)
    for folder in ("run", "export"):
        answers = hf_calib.load(tmp_path / folder).predict(images)
        assert [answer["confidence"] for answer in answers] == pytest.approx(confidence, abs=2e-4)
    return stock


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet", "convnext", "swin"])
def test_an_adapter_with_a_temperature_is_shipped_exactly(train, photos, tmp_path, monkeypatch, family):
    monkeypatch.setattr("hf_calib.recipe.heads._fallback_to_the_start", lambda *_: None)
    train("--use_lora --head_temperature 3 --learning_rate 0.01 --max_steps 3 --repair none", family)
    before = AutoModelForImageClassification.from_pretrained(photos / family).base_model.state_dict()
    after = assert_ships_what_it_measured(photos, tmp_path).base_model.state_dict()
    assert any(not after[name].equal(values) for name, values in before.items())


def test_an_adapter_with_a_temperature_resumes_exactly(train, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_calib.recipe.heads._fallback_to_the_start", lambda *_: None)
    flags = "--use_lora --max_steps 4 --save_strategy steps --save_steps 2 --learning_rate 0.001"
    whole = train(flags)
    resumed = train(f"{flags} --resume_from_checkpoint {tmp_path}/run/checkpoint-2", name="resumed")
    assert (resumed["test_nll"], resumed["head_temperature"]) == (whole["test_nll"], whole["head_temperature"])


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_text_classifiers_adapter_is_shipped_exactly(classify, tickets, tmp_path, family):
    for part in (tiny.model(family, "SequenceClassification"), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    temperature = "--head_temperature 3" * (family == "bert")
    run = classify(f"--model_name_or_path {tmp_path}/base --use_lora --max_steps 3 --repair none {temperature}")
    stored = pd.read_parquet(run / "test_predictions.parquet")[:20]
    for folder in (run, hf_calib.export(run, tmp_path / "export").path):
        answers = hf_calib.load(folder).predict(stored["input"].tolist())
        assert [answer["confidence"] for answer in answers] == pytest.approx(stored.confidence.tolist(), abs=1e-4)


@pytest.mark.timm
@pytest.mark.skipif(find_spec("timm") is None, reason="needs the timm extra")
@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("flags", ["", "--use_lora", "--freeze_backbone", "--use_lora --image_size 96"])
def test_a_timm_model_with_its_own_preprocessing(train, photos, tmp_path, architecture, flags):
    import timm

    settings = timm.models.get_pretrained_cfg(architecture).to_dict() | {
        "mean": (0.2, 0.5, 0.7),
        "std": (0.3, 0.2, 0.1),
    }
    config = transformers.TimmWrapperConfig(architecture=architecture, pretrained_cfg=settings, num_labels=5)
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path / "base")
    results = train(f"--max_steps 2 --repair none {flags}", tmp_path / "base")
    # A probe that was fitted to other pixels than the test images get would only guess.
    assert results["test_baseline_accuracy"] > 0.7 and results["test_accuracy"] > 0.7
    assert assert_ships_what_it_measured(photos, tmp_path).config.id2label == dict(enumerate(COLOURS))


@pytest.mark.skipif(find_spec("timm") is not None, reason="timm is installed")
def test_without_timm_the_extra_is_named(train, tmp_path):
    (tmp_path / "base").mkdir()
    config = {"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (tmp_path / "base" / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"hf_calib\[timm\]"):
        train("", tmp_path / "base")


def test_a_broken_image_is_named_before_training(train, photos, tmp_path, caplog):
    (tmp_path / "bad" / "red").mkdir(parents=True)
    (tmp_path / "bad" / "red" / "torn.png").write_bytes((photos / "test" / "red" / "0.png").read_bytes()[:60])
    with pytest.raises(SystemExit, match=r"torn\.png is missing or broken"):
        train(f"--test_file {tmp_path}/bad")
    assert "Training" not in caplog.text


def test_no_measured_image_is_run_again_to_see_if_it_is_familiar(train, monkeypatch):
    rows, forward = [], transformers.ViTModel.forward

    def counted(model, pixel_values, **rest):
        rows.append(len(pixel_values))
        return forward(model, pixel_values, **rest)

    monkeypatch.setattr(transformers.ViTModel, "forward", counted)
    monkeypatch.setattr("hf_calib.trainer.screening.mean_states", None)
    train("--freeze_backbone --max_steps 8")
    assert 150 <= sum(rows) < 150 + 60  # Beside each image once, there are only the trainer's small trials.
