import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.metrics import log_loss

import hf_calib
from hf_calib import Calibrator
from hf_calib.cli import main
from hf_calib.errors import InputError
from tests.oracles import simulated


@pytest.fixture(scope="module")
def shipped(tmp_path_factory, tickets):
    """A run with a promise, and its export."""
    folder = tmp_path_factory.mktemp("shipped")
    files = " ".join(f"--{split}_file {tickets}/{split}.csv" for split in ("train", "validation", "test"))
    flags = f"--model_name_or_path {tickets}/base --learning_rate 0.02 --max_steps 60 --output_dir {folder}/run"
    main(f"classify-text {files} {flags} --use_cpu --disable_tqdm --save_strategy no --max_error 0.1".split())
    hf_calib.export(folder / "run", folder / "model")
    return folder


def test_each_kind_of_rows_gives_what_the_command_gives(shipped, tickets, tmp_path, say):
    say("predict", shipped / "model", tickets / "test.csv", "--output", tmp_path / "out.jsonl")
    expected = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    predictor, table = hf_calib.load(shipped / "model"), pd.read_csv(tickets / "test.csv")
    for rows in (table, table.to_dict("records"), Dataset.from_pandas(table)):
        assert predictor.predict(rows) == expected
    with ThreadPoolExecutor(4) as pool:
        alone = [answer for (answer,) in pool.map(predictor.predict, table.text[:40])]
    assert [each["accepted"] for each in alone] == [each["accepted"] for each in expected[:40]]
    assert [each["p_correct"] for each in alone] == pytest.approx(
        [each["p_correct"] for each in expected[:40]], abs=1e-5
    )
    assert all(bool(each["reason"]) != each["accepted"] for each in expected)
    assert predictor.predict([]) == []
    reasons = [each["reason"] for each in predictor.predict([None, "今天 天气", "a " * 600, "z y x w v u t s"])]
    assert [*map(re.search, ["blank", "does not know", "was cut", "unlike"], reasons)].count(None) == 0


def test_the_cards_code_accepts_alike_without_this_package(shipped, tickets):
    code = "\n".join(re.findall("```python\n(.*?)```", (shipped / "model" / "README.md").read_text(), re.DOTALL))
    answers = hf_calib.load(shipped / "model").predict(pd.read_csv(tickets / "test.csv").text[:30])
    answers = [each for each in answers if each["accepted"] or "below" in each["reason"]]
    assert {each["accepted"] for each in answers} == {True, False}
    assert "hf_calib" not in code
    for each in answers[:12]:
        scope = {}
        exec(
            code.replace("'.'", repr(str(shipped / "model"))).replace("A dog runs through the park.", each["text"]),
            scope,
        )
        assert (scope["prediction"], scope["accepted"]) == (each["prediction"], each["accepted"])


def test_check_and_calibrating_again(shipped, tickets, tmp_path, run, say):
    predictor, table = hf_calib.load(shipped / "model"), pd.read_csv(tickets / "test.csv").drop_duplicates("text")
    answers, outcome = pd.DataFrame(predictor.predict(table)), predictor.check(table)
    assert (outcome["verdict"], predictor.check(table.text)["verdict"]) == ("cannot tell", "no drift seen")
    assert outcome["error"]["value"] < 0.1 < outcome["error"]["high"] and outcome["labels_needed"] > len(table)
    assert outcome["error"]["value"] == pytest.approx((answers.prediction != answers.label)[answers.accepted].mean())
    assert predictor.check(table.text[:20])["verdict"] == "cannot tell"
    assert predictor.check(table.text, table.label[::-1].tolist())["verdict"] == "broken"

    harder = pd.read_csv(tickets / "validation.csv").drop_duplicates("text").query("text >= 'c'")
    harder[["text"]].to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        run("check", shipped / "model", tmp_path / "new.csv")
    assert stop.value.code == 3
    assert predictor.check(harder.text)["verdict"] == "drifted"
    assert "have drifted" in say("predict", shipped / "model", tmp_path / "new.csv", "--output", tmp_path / "out.csv")

    say("calibrate", shipped / "model", "--validation_file", tickets / "test.csv", "--output_dir", tmp_path / "again")
    again = hf_calib.load(tmp_path / "again")
    assert [each["confidence"] for each in again.predict(table)] == pytest.approx(answers.confidence.tolist(), abs=1e-5)
    assert (again.calibration.abstention.max_error, again.calibration.abstention.rows) == (0.1, len(table))


def test_rows_of_no_class_make_the_promise_stricter(shipped, tmp_path, run):
    texts = [f"{first} {second} {third}" for first in "abc" for second in "klmnopqr" for third in "klmnopqr"]
    (tmp_path / "foreign.txt").write_text("\n".join(texts))
    flags = ("--max_error", 0.1, "--no_store")
    assert run("report", shipped / "run", *flags)["abstention"]["threshold"] is not None
    wary = run("report", shipped / "run", *flags, "--out_of_scope_file", tmp_path / "foreign.txt")["abstention"]
    assert (wary["threshold"], wary["out_of_scope_share"]) == (None, 0.2)


def test_the_calibrator_in_scikit_learns_manner(tmp_path):
    logits, labels = simulated(np.random.default_rng(0), 2000, 3, 2.0)
    names, calibrator = np.array(["cat", "dog", "fox"])[labels], Calibrator("temperature", 0.1, 0.9)
    best = minimize_scalar(lambda each: -log_softmax(logits / each, 1)[range(2000), labels].mean(), (1, 3)).x
    fitted = clone(calibrator).fit(softmax(logits, 1), names)
    assert fitted.get_params() == calibrator.get_params()
    assert fitted.predict_proba(logits=logits) == pytest.approx(softmax(logits / best, 1), abs=1e-4)
    fitted.save(tmp_path / "a.json")
    loaded = Calibrator.load(tmp_path / "a.json")
    assert 0.05 < (loaded.predict(logits=logits) != names)[loaded.accepts(logits=logits)].mean() < 0.1
    assert loaded.predict_set(logits=logits)[range(2000), labels].mean() == pytest.approx(0.9, abs=0.01)
    for wrong in ({"probs": logits}, {"logits": softmax(logits, 1)}):
        with pytest.raises(InputError, match="logits"):
            loaded.predict(**wrong)
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(InputError, match="exists"):
        fitted.save(tmp_path / "mine.json")


def test_the_calibrator_and_the_report_need_no_torch():
    script = """
import sys, hf_calib
probs, labels = [0.2, 0.9, 0.6, 0.4] * 10, [0, 1, 0, 1] * 10
hf_calib.Calibrator().fit(probs, labels).predict(probs), hf_calib.report(probs, labels).figure()
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_report_of_arrays_and_of_a_run(shipped, tmp_path):
    logits, labels = simulated(np.random.default_rng(0), 2000, 3, 3.0)
    report = hf_calib.report(logits=logits, labels=labels, classes=None)
    assert report.metrics["nll"]["value"] == pytest.approx(log_loss(labels, softmax(logits, 1)))
    assert report.status == "Not ready"
    validation = simulated(np.random.default_rng(1), 2000, 3, 3.0)
    assert hf_calib.report(logits=logits, labels=labels, validation=validation, max_error=0.1).status == "Ready"
    hf_calib.report(shipped / "run").save(tmp_path / "page.html")
    assert "10% (promised)" in (tmp_path / "page.html").read_text()
    assert report._repr_html_().count("<") == 2
