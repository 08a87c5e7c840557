import json
import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hf_calib.recipes import classify_text
from PIL import Image
from scipy.special import expit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from transformers import pipeline

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import ByLabel
from hf_calib.calibration.request import Request
from hf_calib.calibration.thresholds import ThresholdRule, label_thresholds
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.tasks.class_data import encoded_labels, read_labelled_texts
from tests import tiny
from tests.launching import on_two_ranks
from tests.shortcuts import calibration_for

NAMES = ["billing", "login", "refund"]
TRUTH = [[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 0], [0, 1, 0]]


def several_labels_model():
    return tiny.model("bert", "SequenceClassification", num_labels=3, problem_type="multi_label_classification")


@pytest.mark.parametrize("prior", ["uniform", "class_frequency"])
@pytest.mark.parametrize("batches", [1, 3])
def test_gradients_and_metrics_are_those_of_each_label_alone(tmp_path, prior, batches):
    model, truth = several_labels_model(), torch.tensor(TRUTH).float()
    rows = [
        {"input_ids": row["input_ids"], "labels": y.tolist()}
        for row, y in zip(tiny.rows("gpt2", 5), truth, strict=True)
    ]

    def logits():
        return torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows]).double()

    targets = (0.8 * truth + 0.2 * (truth.mean(0) if prior != "uniform" else 0.5)).double()
    expected = tiny.expected_gradients(model, F.binary_cross_entropy_with_logits(logits(), targets))
    settings = {"per_device_train_batch_size": 6 // batches, "gradient_accumulation_steps": batches}
    trainer, gradients = tiny.trained_gradients(
        tmp_path, model, rows, label_smoothing_factor=0.2, smoothing_prior=prior, prior_pseudo_count=0, **settings
    )
    tiny.assert_same_gradients(gradients, expected)
    metrics = trainer.evaluate(rows)
    assert metrics["eval_nll"] == pytest.approx(sk.log_loss(truth.ravel(), logits().sigmoid().detach().ravel()))
    assert metrics["eval_loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits(), targets).item())
    assert trainer.save_report(rows)["test_micro_f1"] == pytest.approx(
        sk.f1_score(truth, logits() >= 0, average="micro")
    )


def test_what_needs_one_label_a_row_is_refused(tmp_path):
    rows = [{"input_ids": [4, 5], "labels": [1.0, 1.0, 0.0]}]
    with pytest.raises(InputError, match="focal_gamma needs one label a row"):
        tiny.trainer(tmp_path, several_labels_model(), rows, focal_gamma=2).train()
    with pytest.raises(InputError, match="between 0 and 1, and one is 2"):
        tiny.trainer(tmp_path, several_labels_model(), rows * 9 + [{"input_ids": [4], "labels": [2.0, 0, 0]}]).train()


def test_each_label_gets_its_own_repair_and_threshold_unless_it_is_rare():
    generator = np.random.default_rng(0)
    true_logits = generator.normal([0, -1, -9], 1.5, (4000, 3))
    truth = generator.random((4000, 3)) < expit(true_logits)
    logits = true_logits * [2, 0.5, 1] + [1, -1, 0]
    assert 0 < truth[:, 2].sum() < 10
    repair = ByLabel.fit(Predictions.from_label_logits(logits, truth.astype(float), NAMES))
    pairs = [(logits[:, :1], truth[:, 0]), (logits[:, 1:2], truth[:, 1]), (logits.reshape(-1, 1), truth.ravel())]
    fits = [LogisticRegression(C=1e6).fit(*pair) for pair in pairs]
    assert repair.slope == pytest.approx([fit.coef_.item() for fit in fits], rel=0.03)
    assert repair.intercept == pytest.approx([fit.intercept_.item() for fit in fits], abs=0.08)
    thresholds = label_thresholds(expit(logits), truth, NAMES, ThresholdRule())
    for threshold, (scores, positive) in zip(thresholds, pairs, strict=True):
        precision, recall, _ = sk.precision_recall_curve(positive, scores)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()
        assert sk.f1_score(positive, expit(scores) >= threshold) == pytest.approx(best)


@pytest.mark.parametrize("name", ["platt", "vector"])
def test_a_folded_repair_is_known_by_the_name_that_asked_for_it(name):
    logits = np.random.default_rng(0).normal(size=(200, 3))
    predictions = Predictions.from_label_logits(logits, (logits[::-1] > 0).astype(float), NAMES)
    stored = Calibration(repair=ByLabel.fit(predictions), folded=True)
    assert calibration_for(Request(repair=name), predictions, stored=stored).repair == stored.repair


def read(path, **options):
    data = read_labelled_texts(classify_text.Options(train_file=str(path), **options))
    rows, names = data.tables, data.class_names
    return list(names), encoded_labels(rows, names)["train"].tolist()


@pytest.mark.parametrize(
    "form",
    [
        "list.jsonl",
        "list.parquet",
        "list.csv",
        "comma.csv",
        "bar.csv",
        "columns.csv",
        "columns.jsonl",
        "declared.parquet",
    ],
)
def test_each_way_to_write_several_labels(tmp_path, form):
    kind, suffix = form.split(".")
    sets = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in TRUTH]
    cells = {"list": sets, "comma": [", ".join(each) for each in sets], "bar": ["|".join(each) for each in sets]}
    table = pd.DataFrame({"label": cells[kind]}) if kind in cells else pd.DataFrame(TRUTH, columns=NAMES)
    table, path = table.assign(text=list("abcde")), tmp_path / form
    if kind == "declared":
        features = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=NAMES))}
        datasets.Dataset.from_dict({"text": list("abcde"), "labels": sets}, datasets.Features(features)).to_parquet(
            path
        )
    elif suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path)
    assert read(path) == (NAMES, TRUTH)


def test_a_split_without_any_label_is_not_scored(tmp_path, caplog):
    (tmp_path / "train.csv").write_text("text,label\na,x;y\nb,x\nc,y\n")
    (tmp_path / "test.csv").write_text("text,label\na,\nb,\n")
    options = classify_text.Options(train_file=f"{tmp_path}/train.csv", test_file=f"{tmp_path}/test.csv")
    assert list(read_labelled_texts(options).tables) == ["train"]
    assert "test split has no labels" in caplog.text


def test_a_list_of_zeros_and_ones_and_cells_that_could_mean_two_things(tmp_path):
    pd.DataFrame({"text": list("abcde"), "labels": TRUTH}).to_json(
        path := tmp_path / "a.jsonl", orient="records", lines=True
    )
    assert read(path) == (["0", "1", "2"], TRUTH)
    (path := tmp_path / "a.csv").write_text('text,label\na,"x;y, z"\nb,x\n')
    with pytest.raises(InputError, match="--label_separator"):
        read(path, multi_label=True)
    assert read(path, label_separator=";") == (["x", "y, z"], [[1, 1], [1, 0]])
    path.write_text("text,labels\na,[0 2]\nb,[1]\nc,[]\n")
    assert read(path) == (["0", "1", "2"], [[1, 0, 1], [0, 1, 0], [0, 0, 0]])
    path.write_text("text,sentiment,verified,retweet\na,good,1,0\nb,bad,0,1\n")
    with pytest.raises(InputError, match="--label_column or --indicator_columns"):
        read(path)
    path.write_text("text,x,y\na,1,0\nb,0,2\n")
    with pytest.raises(InputError, match="row 2: y is '2', and must be 0 or 1"):
        read(path, indicator_columns=["X", "Y"])


@pytest.fixture
def flags(tmp_path):
    """Each of the letters a, b and c mostly brings its label."""
    draw = random.Random(0)
    for part in (tiny.model("bert", "SequenceClassification", initializer_range=0.2), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    for split, count in (("train", 300), ("validation", 300), ("test", 100)):
        texts = [draw.sample("abcklmnop", draw.randint(1, 4)) for _ in range(count)]
        sets = [
            [
                name
                for name, letter in zip(NAMES, "abc", strict=True)
                if draw.random() < (0.85 if letter in text else 0.05)
            ]
            for text in texts
        ]
        teams = draw.choices(["north", "south"], k=count)
        pd.DataFrame({"text": map(" ".join, texts), "label": map(";".join, sets), "team": teams}).to_csv(
            tmp_path / f"{split}.csv"
        )
    files = " ".join(f"--{split}_file {tmp_path}/{split}.csv" for split in ("train", "validation", "test"))
    return (
        f"{files} --model_name_or_path {tmp_path}/base --use_cpu --disable_tqdm --save_strategy no --eval_strategy no "
        f"--learning_rate 0.01 --max_steps 100 --per_device_eval_batch_size 70 --output_dir {tmp_path}/run "
        "--repair platt"
    ).split()


@pytest.mark.parametrize("folds", [False, True])
def test_from_training_to_prediction_against_scikit_learn(tmp_path, flags, say, run, folds):
    say("classify-text", *flags, "--fold_calibration", folds)
    say("export", tmp_path / "run", tmp_path / "model")
    table = pd.read_csv(tmp_path / "test.csv", keep_default_na=False)
    truth = np.array([[name in cell for name in NAMES] for cell in table.label])
    scored = pipeline("text-classification", str(tmp_path / "model"), top_k=None)(table.text.tolist())
    probs = np.array([[{each["label"]: each["score"] for each in row}[name] for name in NAMES] for row in scored])
    said = probs >= json.loads((tmp_path / "model" / "calibration.json").read_text())["label_thresholds"]

    report = run("report", tmp_path / "run", "--by", "team", "--html", tmp_path / "page.html")
    figures = {name: each["value"] for name, each in report["repair"]["metrics"].items()}
    expected = {
        "micro_f1": sk.f1_score(truth, said, average="micro"),
        "macro_f1": sk.f1_score(truth, said, average="macro"),
        "exact_match": sk.accuracy_score(truth, said),
        "accuracy": 1 - sk.hamming_loss(truth, said),
        "average_precision": sk.average_precision_score(truth, probs),
        "nll": sk.log_loss(truth.ravel(), probs.ravel()),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert expected["micro_f1"] > 0.6
    assert figures["baseline_average_precision"] > 0.6
    results = json.loads((tmp_path / "run" / "all_results.json").read_text())
    assert (results["test_macro_f1"], results["test_repaired_nll"]) == pytest.approx(
        (expected["macro_f1"], expected["nll"]), rel=1e-3
    )
    for label, name in enumerate(NAMES):
        own = report["per_label"][name]
        assert own["recall"]["value"] == pytest.approx(sk.recall_score(truth[:, label], said[:, label]))
        gaps = pd.Series(probs[:, label] - truth[:, label]).groupby(np.ceil(15 * probs[:, label])).sum()
        assert own["ece_positive"]["value"] == pytest.approx(gaps.abs().sum() / 100, abs=1e-4)
    north = table.team == "north"
    assert report["slices"]["north"]["metrics"]["micro_f1"]["value"] == pytest.approx(
        sk.f1_score(truth[north], said[north], average="micro")
    )
    compared = run("compare", tmp_path / "run", tmp_path / "run", "--repaired")
    assert compared["metrics"]["micro_f1"]["a"] == pytest.approx(expected["micro_f1"])

    for source in ("run", "model"):
        say("predict", tmp_path / source, tmp_path / "test.csv", "--output", tmp_path / "new.parquet", "--overwrite")
        new = pd.read_parquet(tmp_path / "new.parquet")
        assert [[name in each for name in NAMES] for each in new.prediction] == said.tolist()
        assert new[[f"probability_{name}" for name in NAMES]].to_numpy() == pytest.approx(probs, abs=1e-4)
    with pytest.raises(SystemExit, match="a row"):
        say("report", tmp_path / "run", "--coverage", 0.9)


@pytest.mark.slow
def test_on_two_ranks(tmp_path, flags):
    on_two_ranks(classify_text.__file__, *flags, "--smoothing_prior", "class_frequency")
    results = json.loads((tmp_path / "run" / "all_results.json").read_text())
    assert (results["test_tokens"], results["repair"]) == (300, "by_label")
    assert results["test_micro_f1"] > 0.6


def test_images_with_several_labels_from_a_table_of_files(tmp_path, say):
    channels = np.random.default_rng(0).integers(2, size=(60, 3))
    for number, colour in enumerate(channels):
        Image.new("RGB", (8, 8), tuple(200 * colour + number // 2)).save(tmp_path / f"{number}.png")
    table = pd.DataFrame(channels, columns=["red", "green", "blue"]).assign(image=[f"{row}.png" for row in range(60)])
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    quick = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --max_steps 40 --image_size 16"
    say(
        "classify-images",
        "--train_file",
        path,
        "--validation_file",
        path,
        "--output_dir",
        tmp_path / "run",
        *quick.split(),
    )
    say("predict", tmp_path / "run", path, "--output", tmp_path / "new.jsonl")
    said = pd.read_json(tmp_path / "new.jsonl", lines=True).prediction
    assert [[name in each for name in ("red", "green", "blue")] for each in said] == channels.astype(bool).tolist()
