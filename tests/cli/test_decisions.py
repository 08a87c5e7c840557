import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as sk

from hf_calib.cli import main
from tests.oracles import simulated

FIXTURES = Path(__file__).parents[1] / "fixtures"


def table(path, seed=0, rows=2000, temperature=1.0, south=3):
    logits, labels = simulated(np.random.default_rng(seed), rows, 3, temperature)
    sites = np.array(["north", "south"] * (rows // 2), dtype=object)
    sites[:10] = "tiny"
    logits[sites == "south"] *= south
    frame = pd.DataFrame(softmax(logits, axis=1), columns=[*"abc"]).assign(label=np.array([*"abc"])[labels], site=sites)
    frame.to_csv(path, index=False)
    return frame


def test_reference_values(run, real_data, tmp_path):
    saved = np.load(real_data / "logits" / "cifar10_vgg_probs.npz")
    for name, rows in (("valid", slice(5000)), ("test", slice(5000, None))):
        np.savez(tmp_path / name, probs=saved["probs"][rows], labels=saved["labels"][rows])
    asked = "--repair none --coverage 0.95 --max_error 0.02 --confidence_level 0.999"
    report = run("report", tmp_path / "test.npz", "--validation", tmp_path / "valid.npz", *asked.split())
    assert [report["sets"][key] for key in ("threshold", "coverage", "mean_size")] == pytest.approx(
        [0.8406375, 0.9582, 1.0524]
    )
    accepted = saved["probs"].max(1) >= report["abstention"]["threshold"]
    wrong = saved["probs"].argmax(1) != saved["labels"]
    errors, count = int((accepted & wrong)[:5000].sum()), int(accepted[:5000].sum())
    assert binomtest(errors, count, 0.02, alternative="less").pvalue <= 0.001
    assert report["abstention"]["accepted_share"] == pytest.approx(accepted[5000:].mean())
    assert report["abstention"]["error"] == pytest.approx(wrong[5000:][accepted[5000:]].mean())
    assert accepted.mean() > 0.81


def test_the_published_rejection_ratio(run, real_data):
    path = real_data / "mlqe" / "ro_en_test.jsonl"
    asked = ("--confidence_column", "model_score", "--validation", path, "--max_error", 0.2, "--min_quality", -0.5)
    report, rows = run("report", path, *asked), pd.read_json(path, lines=True, precise_float=True)
    assert report["metrics"]["prr"]["value"] == pytest.approx(0.60822, abs=1e-5)
    accepted = rows[rows.model_score >= report["abstention"]["threshold"]]
    assert report["abstention"]["error"] == pytest.approx((accepted.quality < -0.5).mean())


def test_the_area_under_the_risk_coverage_curve(run, tmp_path):
    frame = table(tmp_path / "a.csv")
    wrong = (frame[[*"abc"]].idxmax(axis=1) != frame.label)[
        frame[[*"abc"]].max(axis=1).sort_values(ascending=False).index
    ]
    assert run("report", tmp_path / "a.csv")["metrics"]["aurc"]["value"] == pytest.approx(
        wrong.expanding().mean().mean(), rel=1e-4
    )


def test_slices_come_worst_first_and_small_ones_are_marked(run, say, tmp_path):
    frame = table(tmp_path / "a.csv")
    slices = run("report", tmp_path / "a.csv", "--by", "Site")["slices"]
    assert [(name, part["too_small"]) for name, part in slices.items()] == [
        ("south", False),
        ("north", False),
        ("tiny", True),
    ]
    south = frame[frame.site == "south"]
    assert slices["south"]["metrics"]["nll"]["value"] == pytest.approx(sk.log_loss(south.label, south[[*"abc"]]))
    assert "Too small to judge" in say("report", tmp_path / "a.csv", "--by", "site", "--verbose")


def test_a_run_keeps_its_other_columns(classify, tickets, run):
    folder, test = classify("--max_error 0.2"), pd.read_csv(tickets / "test.csv")
    for column, sizes in (
        ("team", test.team),
        ("class", test.label),
        ("length", test.text.str.split().str.len().astype(str)),
    ):
        slices = run("report", folder, "--by", column)["slices"]
        assert {name: part["examples"] for name, part in slices.items()} == sizes.value_counts().to_dict()
    validation, train = (pd.read_csv(tickets / f"{split}.csv").text for split in ("validation", "train"))
    kept = pd.read_parquet(folder / "validation_predictions.parquet")
    assert sorted(kept.input) == sorted(validation)
    fresh = {*kept.input[kept.used != "steering"]} - {*train}
    assert json.loads((folder / "calibration.json").read_text())["abstention"]["rows"] == pytest.approx(
        len(fresh), abs=15
    )


def status_of(*words):
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        return stop.code
    return 0


def test_gates(tmp_path):
    good, bad, validation = (tmp_path / f"{name}.csv" for name in ("good", "bad", "validation"))
    table(good, south=1), table(bad, temperature=3, south=1), table(validation, seed=1, temperature=3, south=1)
    assert status_of("report", bad, "--require", "accuracy>0.5", "--require", "ECE <= 0.05") == 3
    assert status_of("report", bad, "--validation", validation, "--require", "repaired_ece<=0.04") == 0
    assert [
        status_of("compare", *pair, "--fail_if_worse", "nll") for pair in ((good, bad), (bad, good), (bad, bad))
    ] == [3, 0, 0]
    assert status_of("compare", good, bad, "--fail_if_worse", "ece") == 3
    assert status_of("compare", good, bad, "--fail_if_worse", "ece", "--validation", good, bad) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_error 2", "between 0 and 1"),
        ("--coverage 95", "between 0 and 1"),
        ("--max_error 0.1", "--validation"),
        ("--validation {} --coverage 0.9999", "at least 9,999 validation rows"),
        ("--validation {} --repair platt", "for two classes"),
        ("--by town", "Choose from class, site"),
        ("--require ece=1", "one of <="),
        ("--require eec<1", "no figure 'eec'"),
        ("--require bleu>1", "has no bleu"),
        ("--html {}", "is an input"),
    ],
)
def test_a_bad_level_column_or_rule(tmp_path, flags, message):
    table(tmp_path / "a.csv", rows=100)
    assert message in status_of("report", tmp_path / "a.csv", *flags.format(tmp_path / "a.csv").split())


def test_a_page_replaces_only_an_earlier_page(tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "did not write it" in status_of(
        "report", FIXTURES / "faults" / "rounded.csv", "--html", tmp_path / "mine.html"
    )
    assert [status_of("report", FIXTURES / "faults" / "rounded.csv", "--html", tmp_path / "a.html") for _ in "12"] == [
        0,
        0,
    ]


def test_a_rare_class_does_not_hide_behind_a_small_ece(say):
    said = say("report", FIXTURES / "faults" / "rare_positive.csv")
    assert "cannot be trusted" in said
    assert "Where it says 70%, 20% of the rows are positive" in said


def test_three_odd_rows_do_not_speak_for_a_calibrated_model(say, tmp_path):
    rows = pd.DataFrame({"label": ["a"] * 9000 + ["b"] * 1000 + ["a"] * 3, "prediction": "a"})
    rows.assign(confidence=[0.9] * 10_000 + [0.1] * 3).to_csv(tmp_path / "a.csv", index=False)
    said = say("report", tmp_path / "a.csv", "--verbose")
    assert "When it says 90%, it is right 90% of the time" in said and "cannot be trusted" not in said


def test_a_model_that_did_not_learn_is_told_so_first(say, tmp_path):
    pd.DataFrame({"label": [0, 0, 0, 1] * 50, "probability": 0.25}).to_csv(tmp_path / "a.csv")
    said = say("report", tmp_path / "a.csv")
    assert said.startswith("Not ready It does not clearly beat guessing.") and "Train for longer" in said


@pytest.mark.parametrize("confidence", [1.0, 0.9])
def test_rows_that_are_all_alike_get_an_interval_with_width(run, tmp_path, confidence):
    pd.DataFrame({"label": [1] * 20, "probability": confidence}).to_csv(tmp_path / "a.csv")
    ece = run("report", tmp_path / "a.csv")["metrics"]["ece"]
    assert ece["high"] - ece["low"] > 0.1


def test_one_threshold_throughout_and_a_warning_on_recall(say, run):
    folder = FIXTURES / "release_1" / "classifier"
    assert "takes 29 positive validation rows" in status_of("report", folder, "--min_recall", 0.9)
    asked = ("--min_recall", 0.9, "--guaranteed", "false")
    said, report = say("report", folder, *asked, "--verbose"), run("report", folder, *asked)
    assert f"at its threshold of {report['threshold']:.4g}" in said
    assert "--guaranteed" in said


def test_a_record_from_the_future_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "release_1" / "classifier", tmp_path / "run")
    (folder / "calibration.json").write_text('{"format_version": 99}')
    for command in (["report", folder], ["compare", folder, folder], ["export", folder, tmp_path / "new"]):
        assert "format_version 99" in status_of(*command)


def test_what_is_stored_outlives_another_repair_and_what_is_not_is_said(classify, run):
    folder = classify("--label_column urgent")
    assert "add --store" in " ".join(run("report", folder, "--min_recall", 0.99, "--guaranteed", "false")["notes"])
    run("report", folder, "--min_recall", 0.8, "--guaranteed", "--coverage", 0.9)
    report, record = run("report", folder, "--repair", "platt"), json.loads((folder / "calibration.json").read_text())
    assert (record["threshold_rule"]["guaranteed_at"], record["sets"]["requested_coverage"]) == (0.95, 0.9)
    assert (
        run("compare", folder, folder, "--repaired")["metrics"]["recall"]["a"] == report["metrics"]["recall"]["value"]
    )


def test_the_next_command_runs_as_it_is_printed(tmp_path, say):
    for seed, name in enumerate(("a", "b")):
        frame = table(tmp_path / f"{name}.csv", seed)
        frame.assign(truth=np.where(frame.label == "a", "spam", "ham"))[["truth", "a"]].to_csv(tmp_path / f"{name}.csv")
    reading = ["--positive_label", "spam", "--label_column", "truth", "--probability_column", "a"]
    said = say("report", tmp_path / "a.csv", "--validation", tmp_path / "b.csv", "--max_error", 0.1, *reading)
    assert "abstention" in json.loads(say(*re.search("hf-calib (.*?--json)", said)[1].split()))


@pytest.mark.parametrize(
    ("classes", "repair", "changes"), [(3, "matrix", True), (3, "temperature", False), (2, "temperature", False)]
)
def test_the_summary_gives_the_accuracy_of_a_repair_that_changes_answers(run, say, tmp_path, classes, repair, changes):
    for seed, name in enumerate(("valid", "test")):
        logits, labels = simulated(np.random.default_rng(seed), 1000, classes, 1.0)
        logits[:, 0] += 3
        np.savez(tmp_path / name, logits=logits, labels=labels)
    flags = ["report", str(tmp_path / "test.npz"), "--validation", str(tmp_path / "valid.npz"), "--repair", repair]
    shipped = run(*flags)["repair"]["metrics"]["accuracy"]["value"]
    assert f"It is right on {shipped:.1%}" in say(*flags, "--verbose")
    assert not changes or shipped > sk.accuracy_score(labels, logits.argmax(1)) + 0.05


@pytest.mark.parametrize("flags", ["", "--max_error 0.01", "--max_error 0.3 --coverage 0.9 --by team"])
def test_a_command_ends_on_one_screen_with_the_shipped_models_figures(classify, capsys, flags):
    folder = classify("--repair matrix")
    summary = capsys.readouterr().out
    main(["report", str(folder), *flags.split()])
    for said in (summary, capsys.readouterr().out):
        assert len(said.splitlines()) <= 30 and said.split()[0] in ("Ready", "Not")
        assert said.count("out of reach") <= 1
    results = json.loads((folder / "all_results.json").read_text())
    assert results["test_calibrated_ece"] == results["test_repaired_ece"] != results["test_ece"]
    assert f"(ECE) is {results['test_repaired_ece']:.3f}" in (folder / "report.html").read_text("utf-8")


def test_a_small_clear_gap_is_not_illustrated_by_equal_figures(say, tmp_path):
    right = np.arange(200_000) % 1000 < 966
    table = pd.DataFrame({"true_label": np.where(right, "a", "b"), "pred_label": "a", "confidence": 0.9704})
    table.loc[::2, ["true_label", "pred_label"]] = table[::2][["true_label", "pred_label"]].replace({"a": "c"})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert "slightly overconfident. On average it is 97.0% sure, and 96.6% right." in say(
        "report", tmp_path / "a.csv", "--verbose"
    )
