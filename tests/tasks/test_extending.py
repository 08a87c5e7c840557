"""A task, a repair and a metric, each written in one file, go through every command."""

import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from transformers import AutoModelForSequenceClassification

import hf_calib
from hf_calib import steps
from hf_calib.calibration.repairs import REPAIRS, Affine, Repair
from hf_calib.metrics.classes import ClassMeasures
from hf_calib.metrics.measures import LOWER, REGISTERED, metric
from hf_calib.tasks.task import TASKS
from tests import tiny

TEXTS = [f"{first} {second}" for first in "abcdef" for second in "klmnop"]
STARS = Path(__file__).with_name("stars.py")


@pytest.fixture
def stars():
    yield runpy.run_path(str(STARS))
    del TASKS["stars"]


def test_a_task_on_public_names_gets_training_report_export_predict_check_and_calibrate(
    stars, tmp_path, saved_model, run, say, monkeypatch
):
    assert {*re.findall(r"(?m)^(?:from|import) (hf_calib\S*)", STARS.read_text())} == {"hf_calib", "hf_calib.flags"}
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for split, count in (("train", 200), ("validation", 200), ("test", 120)):
        texts = [" ".join([generator.choice([*"abc"]), *generator.choice([*"klmnopqr"], 4)]) for _ in range(count)]
        counts = ["abc".index(text[0]) + 1 if generator.random() < 0.9 else generator.integers(1, 4) for text in texts]
        pd.DataFrame({"review": texts, "stars": ["*" * each for each in counts]}).to_csv(f"{split}.csv", index=False)
    files = " ".join(f"--{split}_file {split}.csv" for split in ("train", "validation", "test"))
    quick = f"--model_name_or_path {saved_model('bert')} --use_cpu --max_steps 60 --learning_rate 0.01"
    stars["main"](f"{files} {quick} --max_error 0.3 --output_dir run".split())

    say("export", "run", "model")
    say("predict", "model", "test.csv", "--output", "out.csv")
    answers, test = pd.read_csv("out.csv"), pd.read_csv("test.csv")
    model = AutoModelForSequenceClassification.from_pretrained("model")
    probs = model(**tiny.tokenizer()(test.review.tolist(), return_tensors="pt")).logits.softmax(1).detach()
    assert answers.prediction.tolist() == ["*" * (1 + label) for label in probs.argmax(1)]
    assert answers.confidence.tolist() == pytest.approx(probs.amax(1).tolist(), abs=1e-5)
    is_right = answers.prediction == test.stars
    assert is_right.mean() > 0.8
    assert run("report", "run")["repair"]["metrics"]["accuracy"]["value"] == pytest.approx(is_right.mean())

    checked = run("check", "model", "test.csv", "--label_column", "stars")
    assert checked["accepted"] == answers.accepted.sum() > 60
    assert checked["error"]["value"] == pytest.approx(1 - is_right[answers.accepted].mean())

    again = hf_calib.calibrate("model", "test.csv", output_dir="again", use_cpu=True)
    assert again["eval_accuracy"] == pytest.approx(is_right.mean())
    assert again["abstention"]["max_error"] == 0.3


@pytest.fixture
def toys():
    class StarMeasures(ClassMeasures):
        @metric("Stars off", LOWER, "How many stars an answer is off, on average.")
        def stars_off(self):
            return self.mean(np.abs(self.decided - self.predictions.labels))

    @dataclass(frozen=True)
    class Halved(Repair):
        method = "halved"

        def affine(self):
            return Affine(0.5)

        def __str__(self):
            return "halved logits"

    class StarOutputs(steps.ClassOutputs):
        headline = ("stars_off", "accuracy", "ece")
        stored_metrics = ("stars_off",)
        measures = StarMeasures

    @dataclass(frozen=True)
    class Marks(steps.Task):
        name = "marks"
        outputs = StarOutputs

        mark: str = "*"

        def class_names(self, loaded):
            return {label: self.mark * (1 + label) for label in range(3)}

    yield Marks
    del TASKS["marks"], REPAIRS["halved"], REGISTERED["stars_off"]


def test_a_new_task_repair_and_metric_get_report_export_and_predict(toys, tmp_path, run, say):
    model, tokenizer = (
        tiny.model("bert", "SequenceClassification", num_labels=3, initializer_range=1.0),
        tiny.tokenizer(),
    )
    rows = [{**tokenizer(text), "labels": number % 3} for number, text in enumerate(TEXTS)]
    logits = model.eval()(**tokenizer(TEXTS, return_tensors="pt")).logits.detach().double()
    stars_off = np.abs(logits.argmax(1).numpy() - np.arange(len(TEXTS)) % 3).mean()

    tiny.trainer(tmp_path / "run", model, evaluate=rows[::-1]).save_report(rows, task=toys(mark="+"), repair="halved")
    assert json.loads((tmp_path / "run" / "all_results.json").read_text())["test_stars_off"] == pytest.approx(stars_off)
    assert "Stars off" in (tmp_path / "run" / "report.html").read_text()
    assert run("report", tmp_path / "run")["metrics"]["stars_off"]["value"] == pytest.approx(stars_off)

    assert "hold halved logits" in say("export", tmp_path / "run", tmp_path / "model")
    pd.DataFrame({"text": TEXTS}).to_csv(tmp_path / "new.csv", index=False)
    say("predict", tmp_path / "model", tmp_path / "new.csv", "--output", tmp_path / "out.jsonl")
    answers = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert answers.prediction.tolist() == ["+" * (1 + label) for label in logits.argmax(1)]
    assert answers.confidence.tolist() == pytest.approx((logits / 2).softmax(1).amax(1).tolist(), abs=1e-5)


def test_a_task_and_the_steps_stay_small():
    assert len([name for name, member in vars(steps.Task).items() if is_public_method(name, member)]) <= 15
    assert len(steps.__all__) <= 25


def is_public_method(name, member):
    return not name.startswith("_") and type(member).__name__ in ("function", "classmethod", "staticmethod", "property")
