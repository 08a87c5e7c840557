"""From training on untidy rows, through `check`, to a new promise."""

import contextlib
import json
import logging
import random
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binom
from sklearn.datasets import load_sample_images
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import hf_calib
from hf_calib.calibration.record import Record
from hf_calib.cli import main
from hf_calib.tasks import rules

QUICK = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --learning_rate 0.02 --max_steps 60"
FINGERPRINTS = "training_fingerprints.parquet"


def tickets_of(count, seed, first_letters="abc", noise=0.02):
    """The first letter gives the class. No two tickets are alike."""
    draw = random.Random(seed)
    firsts = draw.choices(first_letters, k=count)
    texts = [" ".join([first, *draw.choices("klmnopqrstuvw", k=10)]) for first in firsts]
    return pd.DataFrame(
        {"text": texts, "label": [draw.choice("abc") if draw.random() < noise else each for each in firsts]}
    )


def numbered(rows, copies):
    rows = pd.concat([rows] * copies, ignore_index=True)
    return rows.assign(text=rows.text + [f" #{random.randrange(10**5)}" for _ in rows.text])


def train(base, rows, name, flags=""):
    rows.to_csv(f"{name}.csv", index=False)
    main(
        f"classify-text --model_name_or_path {base} {QUICK} --train_file {name}.csv --output_dir {name} {flags}".split()
    )


@pytest.fixture(scope="module")
def shipped(tmp_path_factory, tickets):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("loop")):
        train(tickets / "base", tickets_of(900, 0), "run", "--max_error 0.1")
        hf_calib.export("run", "model")
    return folder


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(capsys):
    """What a command prints, whatever its status."""

    def output(*words):
        capsys.readouterr()
        with contextlib.suppress(SystemExit):
            main([*map(str, words)])
        return capsys.readouterr().out

    return output


def command_in(text, start):
    return shlex.split(next(line for line in text.splitlines() if line.strip().startswith(f"hf-calib {start}")))[1:]


def test_near_duplicates_stay_on_one_side_and_the_outlook_comes_before_training(tickets, caplog):
    caplog.set_level(logging.INFO, "hf_calib")
    train(tickets / "base", numbered(tickets_of(100, 0), 4), "run", "--max_error 0.05 --max_steps 2")
    held_out = pd.read_parquet("run/validation_predictions.parquet").input.str.rpartition(" ")[0]
    assert held_out.value_counts().tolist() == [4] * 30
    assert Record.load("run").calibration.abstention.rows == 30
    assert caplog.text.index("cannot be promised from 30 new, independent") < caplog.text.index("Training.")


@pytest.mark.parametrize(("flags", "rows"), [("", 180), ("--max_error 0.05", 300), ("--max_error 0.001", 180)])
def test_more_rows_are_held_out_where_an_asked_promise_can_gain_by_it(tickets, flags, rows):
    train(tickets / "base", tickets_of(600, 0), "run", f"{flags} --max_steps 1 --linear_probe false")
    assert len(pd.read_parquet("run/validation_predictions.parquet")) == rows


def test_a_frequent_input_is_learned_and_still_counts_against_the_promise(tickets):
    frequent = pd.DataFrame({"text": "a k l m n o p q r s", "label": ["a", "a", "b"] * 130})
    train(tickets / "base", pd.concat([tickets_of(700, 0, noise=0), frequent]), "run", "--max_error 0.05")
    held_out = pd.read_parquet("run/validation_predictions.parquet").input
    assert 50 < (held_out == frequent.text[0]).sum() < 200
    new = pd.concat([tickets_of(700, 1, noise=0), frequent])
    accepted = pd.DataFrame(hf_calib.load("run").predict(new, tighten=False)).query("accepted")
    assert (accepted.prediction != accepted.label).sum() <= 0.05 * len(accepted)


def test_a_promise_about_groups_is_not_said_to_hold_without_them(tickets):
    rows = tickets_of(900, 0)
    train(tickets / "base", rows.assign(customer=rows.index // 2), "run", "--max_error 0.2 --group_column customer")
    predictor, new = hf_calib.load("run"), tickets_of(300, 1, noise=0)
    files = (new, new.assign(customer=new.index % 3), new.assign(customer=new.index))
    assert [predictor.check(each)["verdict"] for each in files] == ["cannot tell", "cannot tell", "holds"]


def test_a_run_knows_its_training_rows_again_and_an_export_holds_no_trace(shipped, said):
    rows = pd.read_csv(shipped / "run.csv")
    trained = numbered(rows[~rows.text.isin(pd.read_parquet(shipped / "run/validation_predictions.parquet").input)], 1)
    pd.concat([trained, tickets_of(12, 1)]).to_csv("rows.csv", index=False)
    for model, again in ((shipped / "run", "again"), ("again", "once_more")):
        hf_calib.calibrate(model, "rows.csv", output_dir=again)
        promise = Record.load(again).calibration.abstention
        assert (promise.threshold, promise.rows) == (None, 12)
    outcome = hf_calib.load(shipped / "run").check(trained)
    assert outcome["verdict"] != "holds" and f"{len(trained)} labelled rows are no evidence" in " ".join(
        outcome["notes"]
    )

    assert json.loads((shipped / "run/run_files.json").read_text())["files"][FINGERPRINTS]["role"] == "result"
    assert not (shipped / "model" / FINGERPRINTS).exists()
    calibrate = ["calibrate", shipped / "model", "--validation_file", "rows.csv", "--max_error", 0.3, "--output_dir"]
    assert (caveat := "only if the model was not trained on") in " ".join(said(*calibrate, "blind").split())
    assert caveat in (hf_calib.export("blind", "blind-export").path / "README.md").read_text("utf-8")
    assert "trained on" in hf_calib.load(shipped / "model").check(tickets_of(300, 1, noise=0))["why"]
    said(*calibrate, "told", "--train_file", shipped / "run.csv")
    assert Record.load("told").calibration.abstention.rows == 12


def test_images_are_known_again_and_a_sample_of_a_folder_goes_round(said):
    photos, generator = load_sample_images().images, np.random.default_rng(0)
    for name, photo in zip(("house", "flower"), photos, strict=True):
        for folder in ("train", "copies"):
            Path(folder, name).mkdir(parents=True)
        for number, (top, left) in enumerate(generator.integers(100, 360, (20, 2))):
            tile = Image.fromarray(photo[top : top + 64, left : left + 64])
            tile.save(f"train/{name}/{number}.png")
            tile.resize((80, 80)).save(f"copies/{name}/{number}.jpg", quality=90)
    small = "--hidden_size 8 --num_layers 1 --max_steps 2 --max_diagnostic_samples 4"
    said(*f"classify-images {QUICK} {small} --train_file train --validation_file copies --output_dir run".split())
    assert json.loads(Path("run/all_results.json").read_text())["validation_rows_also_in_train"] >= 38
    assert json.loads(said("audit", "train", "copies", "--json", "--no_suspects"))["overlaps"][0]["rows"] >= 38

    Path("labels").mkdir()
    said("check", "run", "copies", "--to_label", "labels/sample.csv")
    sample = pd.read_csv("labels/sample.csv")
    sample.assign(label=[Path(path).parent.name for path in sample.image]).to_csv("labels/sample.csv", index=False)
    assert json.loads(said("check", "run", "labels/sample.csv", "--json"))["labelled"] == 40
    assert hf_calib.calibrate("run", "labels/sample.csv", output_dir="again")["validation_rows_also_in_train"] >= 38


@pytest.mark.parametrize("max_length", [None, 6])
def test_a_scripts_run_knows_its_training_rows_or_says_that_it_does_not(tickets, max_length):
    tokenizer, rows = AutoTokenizer.from_pretrained(tickets / "base"), tickets_of(300, 0)
    rows = rows.assign(text=[text + " k" * (60 * (number == 0)) for number, text in enumerate(rows.text)])
    encoded = [
        {**tokenizer(text, truncation=True, max_length=max_length or 30), "labels": "abc".index(label)}
        for text, label in zip(rows.text, rows.label, strict=True)
    ]
    model = AutoModelForSequenceClassification.from_pretrained(
        tickets / "base", id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    args = hf_calib.CalibArguments("run", max_steps=2, use_cpu=True, disable_tqdm=True)
    trainer = hf_calib.CalibTrainer(model, args, None, encoded[:200], encoded[200:], tokenizer)
    trainer.train()
    trainer.save_report()
    rows[1:200].to_csv("trained.csv", index=False)
    figures = hf_calib.calibrate("run", "trained.csv", output_dir="again", max_error=0.9)
    expected = (None, True) if max_length else (199, False)
    assert (figures.get("validation_rows_also_in_train"), figures["abstention"]["assumes_new_rows"]) == expected


def test_holds_takes_labels_that_show_it(shipped):
    predictor, rows = hf_calib.load(shipped / "model"), tickets_of(400, 2, noise=0)
    unlabelled, accepted = predictor.check(rows.text), pd.DataFrame(predictor.predict(rows)).accepted
    assert (unlabelled["verdict"], unlabelled["accepted"]) == ("no drift seen", accepted.sum())
    rows = rows[accepted][:200]
    for wrong in (0, 12, 13, 16, 31, 32):
        labels = ["b" if label == "a" else "a" for label in rows.label[:wrong]] + [*rows.label[wrong:]]
        outcome = predictor.check(rows.text, labels)
        holds, is_broken = binom.cdf(wrong, 200, 0.1) <= 0.05, binom.sf(wrong - 1, 200, 0.1) <= 0.01
        assert outcome["verdict"] == ("holds" if holds else "broken" if is_broken else "cannot tell")
        if wrong == 16:
            needed = outcome["labels_needed"]
            assert binom.cdf(0.08 * needed, needed, 0.1) <= 0.06 < binom.cdf(0.08 * needed / 2, needed // 2, 0.1)
    assert predictor.check(numbered(rows[:10], 30))["verdict"] == "cannot tell"


def test_one_sample_serves_check_and_calibrate_and_new_classes_lead_to_training(shipped, tickets, said):
    new = tickets_of(1000, 3, "abcde").drop_duplicates("text")
    new[["text"]].to_csv("new.csv", index=False)
    asking = command_in(said("check", shipped / "model", "new.csv"), "check")
    advice, sample = said(*asking), pd.read_csv("sample.csv")
    assert advice.startswith("Drifted") and len(sample) == 300 and sample.label.isna().all()
    assert 0.3 < sample.text.str[0].isin(["d", "e"]).mean() < 0.5
    sample[["text"]].merge(new, "left").to_csv("sample.csv", index=False)
    with pytest.raises(SystemExit, match="may hold your labels"):
        main(asking)

    for output in (said(*command_in(advice, "check")), said(*command_in(advice, "calibrate"))):
        assert "Train a better model" not in output
        retraining = command_in(output, "classify-text")
    pd.concat(map(pd.read_csv, (shipped / "run.csv", "sample.csv"))).to_csv("all_rows.csv", index=False)
    assert retraining[retraining.index("--max_error") + 1] == "0.1"
    said(*retraining, *QUICK.split(), "--model_name_or_path", tickets / "base")
    assert hf_calib.load("runs/retrained").check(tickets_of(300, 4, "abcde"))["verdict"] == "holds"


def test_nothing_is_accepted_that_the_promise_does_not_cover(shipped, said):
    for name, rows in (("usual", tickets_of(300, 5)), ("drifted", tickets_of(300, 5, "abcde"))):
        rows.to_csv(f"{name}.csv", index=False)

    def codes(name, *flags):
        said("predict", shipped / "model", f"{name}.csv", "--output", "out.csv", "--overwrite", *flags)
        rows = pd.read_csv("out.csv")
        assert (rows.accepted == rows.reason_code.isna()).all() and (rows.accepted == rows.reason.isna()).all()
        return {*rows.reason_code.fillna("accepted")} - {"unfamiliar_input", "below_threshold"}

    assert codes("usual") == codes("drifted", "--no_tighten") == {"accepted"}
    assert (codes("drifted"), codes("usual", "--adapt_priors")) == ({"drift"}, {"adapted_priors"})
    assert hf_calib.load(shipped / "model").predict(" ")[0]["reason_code"] == "unusable_input"


def test_each_rule_has_its_code():
    reasons = {
        rules.loops("a", "again and " * 9): "repetition",
        rules.is_untranslated("one two three", "one two three"): "copied_input",
        rules.loses_markup("{name}", "name"): "lost_content",
        rules.loses_number("5 dogs", "Hunde"): "lost_content",
        rules.loses_letters("Łukasz", "ukasz"): "lost_content",
        "a rule of my own": "refused",
    }
    assert {reason: rules.reason_code(reason) for reason in reasons} == reasons


def test_a_service_notices_drift_in_its_recent_requests_under_threads(shipped, caplog):
    predictor = hf_calib.load(shipped / "model")
    assert predictor.drift()["verdict"] == "cannot tell"
    for rows, verdict in ((tickets_of(300, 6), "no drift seen"), (tickets_of(400, 7, "abcde"), "drifted")):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(predictor.predict, rows.text))
        assert predictor.drift()["verdict"] == verdict
    assert (predictor.drift()["rows"], caplog.text.count("recent requests have drifted")) == (500, 1)
    for texts in np.array_split(tickets_of(500, 8).text.to_numpy(), 10):
        predictor.predict(texts)
    assert predictor.drift()["verdict"] == "no drift seen"


def test_the_status_names_a_class_and_a_group_that_are_worse_than_the_promise(say):
    generator = np.random.default_rng(0)
    for name in ("validation", "test"):
        labels, team = generator.choice(4, 3000, p=[0.32, 0.32, 0.31, 0.05]), generator.choice(40, 3000)
        wrong = generator.random(3000) < np.where(labels == 3, 0.3, np.where(team == 7, 0.3, 0.005))
        probs = np.eye(4)[np.where(wrong, (labels + 1) % 3, labels)] * 0.96 + 0.01
        rows = pd.DataFrame(probs, columns=[f"prob_{each}" for each in "wxyz"])
        rows.assign(label=np.array([*"wxyz"])[labels], team=[f"t{each}" for each in team]).to_csv(f"{name}.csv")
    words = ["report", "test.csv", "--validation", "validation.csv", "--max_error", 0.05, "--by", "team"]
    status = say(*words).partition("allowed error")[0]
    assert status.startswith("Ready with limits") and status.count(" wrong of ") == 2
    assert "rows of the class 'z'" in status and "the team 't7'" in status


def test_two_classes_keep_their_own_decisions_unless_a_threshold_is_asked_for(tickets, said):
    rows = tickets_of(900, 0, noise=0.6)
    train(tickets / "base", rows.assign(label=np.where(rows.label == "a", "yes", "no")), "run")
    hf_calib.export("run", "model")
    texts = tickets_of(200, 1).text.tolist()
    stock = [each["label"] for each in pipeline("text-classification", "model")(texts)]
    assert [each["prediction"] for each in hf_calib.load("model").predict(texts)] == stock
    assert Record.load("run").calibration.threshold is None

    best = json.loads(said("report", "run", "--json"))["best_f1_threshold"]
    said(
        *next(
            shlex.split(line)[1:] for line in said("report", "run", "--verbose").splitlines() if "--threshold" in line
        )
    )
    assert Record.load("run").calibration.threshold == best


def test_a_run_in_version_5_knows_its_training_rows_and_predicts_as_it_did():
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_5", "stored")
    expected = pd.read_csv("stored/predicted.csv")
    found = pd.DataFrame(hf_calib.load(stored).predict(expected.text, tighten=False))
    assert found.confidence.tolist() == pytest.approx(expected.confidence.tolist(), abs=1e-5)
    assert found.accepted.tolist() == expected.accepted.tolist()
    assert hf_calib.load(stored).check(expected.text)["verdict"] == "no drift seen"
    figures = hf_calib.calibrate(stored, "stored/training_rows.csv", output_dir="again")
    assert figures["validation_rows_also_in_train"] == len(pd.read_csv("stored/training_rows.csv"))
