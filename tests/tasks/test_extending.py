"""A task, a repair and a metric, each written here alone, go through every command."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from hf_calib import steps
from hf_calib.calibration.repairs.base import REPAIRS, Affine, Repair
from hf_calib.metrics.measures import Measures
from hf_calib.metrics.metric import LOWER, REGISTERED, metric
from hf_calib.metrics.predictions import Predictions
from hf_calib.run.task import TASKS
from tests import tiny


@pytest.fixture
def toys():
    class StarMeasures(Measures):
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

    @dataclass
    class Stars(steps.Task):
        name = "stars"
        headline = ("stars_off", "accuracy", "ece")
        stored_metrics = ("stars_off",)

        mark: str = "*"

        def measures(self, predictions):
            return StarMeasures

        def measure(self, scorer, split, prefix):
            logits, labels, metrics = scorer.predict_logits(split.rows, prefix)
            return steps.Measurement(metrics, Predictions.from_logits(logits, labels, texts=dict(split.texts)))

        def outputs(self, scorer, inputs, repair):
            logits = scorer.predict_logits([given.row for given in inputs]).logits
            return softmax(repair.apply(np.stack(logits)), axis=1)

        def answer(self, scorer, given, output, calibration):
            return {"prediction": self.mark * (1 + output.argmax()), "confidence": output.max()}

    yield Stars
    del TASKS["stars"], REPAIRS["halved"], REGISTERED["stars_off"]


def test_a_new_task_repair_and_metric_get_report_export_and_predict(toys, tmp_path, run, say):
    model, tokenizer = (
        tiny.model("bert", "SequenceClassification", num_labels=3, initializer_range=1.0),
        tiny.tokenizer(),
    )
    texts = [f"{first} {second}" for first in "abcdef" for second in "klmnop"]
    rows = [{**tokenizer(text), "labels": number % 3} for number, text in enumerate(texts)]
    logits = model.eval()(**tokenizer(texts, return_tensors="pt")).logits.detach().double()
    stars_off = np.abs(logits.argmax(1).numpy() - np.arange(len(texts)) % 3).mean()

    tiny.trainer(tmp_path / "run", model, evaluate=rows[::-1]).save_report(rows, task=toys(mark="+"), repair="halved")
    assert json.loads((tmp_path / "run" / "all_results.json").read_text())["test_stars_off"] == pytest.approx(stars_off)
    assert "Stars off" in (tmp_path / "run" / "report.html").read_text()
    assert run("report", tmp_path / "run")["metrics"]["stars_off"]["value"] == pytest.approx(stars_off)

    assert "hold halved logits" in say("export", tmp_path / "run", tmp_path / "model")
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "new.csv", index=False)
    say("predict", tmp_path / "model", tmp_path / "new.csv", "--output", tmp_path / "out.jsonl")
    answers = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert answers.prediction.tolist() == ["+" * (1 + label) for label in logits.argmax(1)]
    assert answers.confidence.tolist() == pytest.approx((logits / 2).softmax(1).amax(1).tolist(), abs=1e-5)
