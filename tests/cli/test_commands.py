import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from hf_calib.cli import main
from tests.oracles import simulated


def binary(seed=0, rows=300, temperature=2.0):
    logits, labels = simulated(np.random.default_rng(seed), rows, 2, temperature)
    return pd.DataFrame(
        {"label": labels, "probability": special.softmax(logits, axis=1)[:, 1].round(6).clip(1e-6, 1 - 1e-6)}
    )


@pytest.mark.parametrize(
    ("name", "bins", "ece", "mce"),
    [
        ("cifar10_resnet110", 15, 0.04750352, 0.2957992),
        ("cifar100_densenet40", 15, 0.21156285, 0.4540033),
        ("imagenet_senet154", 20, 0.05136489, 0.2114327),
    ],
)
def test_published_figures(run, real_data, name, bins, ece, mce):
    found = run("report", real_data / "logits" / f"{name}_top1.csv", "--bins", bins)["metrics"]
    assert (found["ece"]["value"], found["mce"]["value"]) == pytest.approx((ece, mce), abs=1e-7)
    assert (found["overconfidence"]["high"] < 0) == name.startswith("imagenet")
    assert "nll" not in found


def test_reference_temperature(run, real_data):
    path = real_data / "logits" / "cifar10_vgg_probs.npz"
    found = run("report", path, "--validation", path)
    assert (found["temperature"], found["calibrated"]["nll"]["value"]) == pytest.approx((1.6863, 0.20057), abs=5e-5)
    assert "measured on the rows that it was fitted on" in found["notes"][0]


def test_repairs_are_chosen_on_validation_data_and_scored_on_test_data(run, tmp_path):
    validation, test = binary(1), binary(2, temperature=0.5)
    validation.to_csv(tmp_path / "valid.csv"), test.to_csv(tmp_path / "test.csv")
    found = run("report", tmp_path / "test.csv", "--validation", tmp_path / "valid.csv")
    precision, recall, thresholds = sk.precision_recall_curve(validation.label, validation.probability)
    best = thresholds[np.argmax((precision * recall / (precision + recall))[:-1])]
    assert (found["threshold"], found["best_f1_threshold"]) == (None, best)
    asked = run("report", tmp_path / "test.csv", "--validation", tmp_path / "valid.csv", "--threshold", best)
    for report, threshold in ((found, 0.5), (asked, best)):
        expected = sk.f1_score(test.label, test.probability >= threshold)
        assert report["metrics"]["f1"]["value"] == pytest.approx(expected)
    assert found["temperature"] == pytest.approx(2, rel=0.2)
    scaled = special.expit(special.logit(test.probability) / found["temperature"])
    assert found["calibrated"]["nll"]["value"] == pytest.approx(sk.log_loss(test.label, scaled))


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
        lambda frame, path: frame.rename(columns=str.upper).to_csv(path, sep=";", decimal=",", index=False),
        lambda frame, path: frame.astype(float).to_csv(path, sep="\t"),
        lambda frame, path: frame.assign(label=frame.label == 1, note="a, b")[["note", "probability", "label"]].to_csv(
            path
        ),
        lambda frame, path: path.write_text("Model 7, May\n\n" + frame.to_csv(index=False).replace("\n", "\n,\n\n", 5)),
        lambda frame, path: (
            frame.assign(p0=1 - frame.probability, p1=frame.probability).drop(columns="probability").to_csv(path)
        ),
    ],
)
def test_tables_as_people_save_them(run, tmp_path, save):
    binary().to_csv(tmp_path / "clean.csv", index=False)
    save(binary(), tmp_path / "saved.csv")
    clean, saved = (run("report", tmp_path / name)["metrics"] for name in ("clean.csv", "saved.csv"))
    assert saved == {name: pytest.approx(each) for name, each in clean.items()}


def test_every_layout_gives_the_same_figures(run, tmp_path):
    logits, labels = simulated(np.random.default_rng(0), 200, 3, 2.0)
    probs, names = special.softmax(logits, axis=1), np.array(["dog", "Cat", "NA"])
    np.savez(tmp_path / "logits.npz", logits=logits, labels=labels)
    np.savez(tmp_path / "probs.npz", probs=probs, labels=labels)
    pd.DataFrame(probs, columns=names).assign(label=names[labels], id=range(200)).to_csv(tmp_path / "named.csv")
    pd.DataFrame(probs, columns=names).assign(label=labels).to_parquet(tmp_path / "counted.parquet")
    pd.DataFrame(probs, columns=["prob_1", "prob_2", "prob_3"]).assign(label=labels + 1).to_csv(
        tmp_path / "from_one.csv"
    )
    pd.DataFrame(logits, columns=["logit_0", "logit_1", "logit_2"]).assign(label=labels).to_csv(tmp_path / "logits.csv")
    pd.DataFrame(
        {"true_label": names[labels], "pred_label": names[probs.argmax(1)], "confidence": probs.max(1)}
    ).to_csv(tmp_path / "top.csv")
    expected = run("report", tmp_path / "logits.npz")["metrics"]
    assert expected["nll"]["value"] == pytest.approx(sk.log_loss(labels, probs))
    for path in tmp_path.iterdir():
        found = run("report", path)["metrics"]
        assert {"ece", "macro_f1"} < found.keys()
        assert found == {name: pytest.approx(expected[name]) for name in found}, path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,probability\n1,0.5\n\n0,nan\n", r"line 4 \(data row 2\): a probability is missing or NaN"),
        ("label,probability\n1,0.5\n0,\n", "line 3.*probability is missing"),
        ("label,probability\n1,1.2\n", r"line 2.*1.2 is outside \[0, 1\]"),
        ("label,probability\n1,0.5\n0,0.5\n2,0.1\n", "line 4.*label '2' is unknown"),
        ("label,probability\nspam,0.5\nham,0.5\n", "--positive_label"),
        ("label,probability\n1,0,5\n", "line 2: it has 3 fields"),
        ("label,prediction,probability\n1,1,0.9\n0,0,0.8\n", "name it confidence"),
        ("label,a,b\na,0.5,0.5\nb,0.5,0.3\n", "line 3.*sum to 0.8"),
        ("label,a,b\na,0.5,0.5\nc,0.5,0.5\n", "line 3.*label 'c' is unknown"),
        ("true_label,pred_label,confidence\n1,,0.5\n", "line 2.*pred_label is missing"),
        ("true_label,pred_label,confidence\nA,a,0.5\na,a,0.5\n", "both 'A' and 'a'"),
        ("label,probability\n", "is empty"),
        ("", "is empty"),
        ("truth,guess\n1,1\n", "needs the columns.*Found: 'truth', 'guess'"),
    ],
)
def test_bad_tables_name_the_row_and_the_cause(run, tmp_path, content, message):
    (tmp_path / "bad.csv").write_text(content)
    with pytest.raises(SystemExit, match=message):
        run("report", tmp_path / "bad.csv")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": [0, 1], "logits": [[0, 1], [np.nan, 1]]}, "row 1.*NaN"),
        ({"labels": [0, 2], "logits": [[0, 1], [0, 1]]}, "row 1.*label 2 is unknown"),
        ({"labels": [0], "logits": [[0, 1], [0, 1]]}, "shape"),
        ({"labels": np.array([{}, {}]), "logits": [[0, 1], [0, 1]]}, "pickles are never loaded"),
        ({"y": [0]}, "Found: y"),
    ],
)
def test_bad_arrays(run, tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        run("report", tmp_path / "bad.npz")


def test_comparison_is_paired(run, tmp_path):
    a = binary(rows=1500, temperature=1.0)
    b = a.assign(probability=special.expit(special.logit(a.probability) * 2.5).where(a.index >= 4, 1 - a.probability))
    a.to_csv(tmp_path / "a.csv"), b.to_csv(tmp_path / "b.csv")
    found = run("compare", tmp_path / "a.csv", tmp_path / "b.csv")
    losses = [-np.log(each.probability.where(each.label == 1, 1 - each.probability)) for each in (a, b)]
    expected, nll = stats.ttest_rel(*losses).confidence_interval(), found["metrics"]["nll"]
    assert nll["difference"] == pytest.approx(losses[0].mean() - losses[1].mean())
    assert (nll["low"], nll["high"]) == pytest.approx(tuple(expected), abs=0.008)
    assert [found["metrics"][name]["verdict"] for name in ("nll", "ece", "accuracy")] == ["A", "A", "cannot tell"]
    assert found["disagreement"]["only_a_right"] + found["disagreement"]["only_b_right"] == 4
    same = run("compare", tmp_path / "a.csv", tmp_path / "a.csv")["metrics"].values()
    assert {(each["low"], each["high"], each["verdict"]) for each in same} == {(0, 0, "cannot tell")}


@pytest.mark.parametrize(
    "change", [lambda frame: frame[:-1], lambda frame: frame[::-1], lambda frame: frame.assign(id=frame.id + 1)]
)
def test_different_examples_are_refused(run, tmp_path, change):
    frame = binary().assign(id=range(300))
    frame.to_csv(tmp_path / "a.csv"), change(frame).to_csv(tmp_path / "b.csv")
    with pytest.raises(SystemExit, match="different examples"):
        run("compare", tmp_path / "a.csv", tmp_path / "b.csv")


def test_audit_finds_overlap_and_a_column_that_gives_the_label_away(run, tmp_path):
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=400)
    frame = pd.DataFrame(
        {
            "text": [f"message {number}" for number in range(400)],
            "age": generator.integers(18, 80, 400) + 5 * labels,
            "refund": np.where(labels, generator.random(400), np.nan),
            "days": generator.random(400) + labels,
            "note": [f"case {number} is {['kept', 'lost'][label]}" for number, label in enumerate(labels)],
            "Label": np.array(["kept", "lost"])[labels],
        }
    )
    frame[:300].to_csv(tmp_path / "train.csv", sep=";")
    frame[297:].assign(text=frame.text[297:].str.upper()).to_csv(tmp_path / "test.csv")
    found = run("audit", tmp_path)
    assert [(each["rows"], each["of"]) for each in found["overlaps"]] == [(3, 103)]
    assert found["suspect_columns"] == ["refund", "days", "note"]


def test_audit_of_multi30k(run, real_data):
    overlaps = run("audit", real_data / "multi30k" / "train", real_data / "multi30k" / "val")["overlaps"]
    assert [each["rows"] for each in overlaps if each["columns"] == ["en"]] == [6]  # One is an exact copy.


def test_help_and_report_leave_the_heavy_libraries_alone(tmp_path):
    binary().to_csv(tmp_path / "a.csv")
    script = (
        "import sys, hf_calib.cli as cli; cli.parsed(['report', 'a']); assert 'numpy' not in sys.modules; "
        "cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", tmp_path / "a.csv"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "It is overconfident" in done.stdout


@pytest.mark.draws
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    names = np.array(["<script>document.title='x'</script>", "$a_b$ & <b>c</b>"])
    for seed, name in enumerate(("valid.csv", "test.csv")):
        frame = binary(seed)
        columns = {"label": names[frame.label], names[0]: 1 - frame.probability, names[1]: frame.probability}
        texts = [f"<img src=nowhere.png> {seed} {row}" for row in frame.index]
        pd.DataFrame(columns).assign(text=texts).to_csv(tmp_path / name)
    main(
        [
            "report",
            str(tmp_path / "test.csv"),
            "--validation",
            str(tmp_path / "valid.csv"),
            "--html",
            str(tmp_path / "page.html"),
        ]
    )
    with sync_playwright() as playwright:
        page, requests = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
                viewport={"width": 390, "height": 800}
            ),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        # The file's own probabilities are overconfident, but the verdict is about the repaired ones.
        verdict = page.locator("#findings li", has_text="Can its confidence be trusted?").inner_text()
        assert "No miscalibration shows" in verdict
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.locator("script, b").count() == 0
        assert all(text in page.inner_text("body") for text in [*names, "<img src=nowhere.png>"])
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "page.html").as_uri()]


def test_the_error_that_is_suggested_for_a_table_is_within_reach(say, tmp_path):
    binary(1).to_csv(tmp_path / "test.csv")
    binary(0).to_csv(tmp_path / "valid.csv")
    words = ["report", tmp_path / "test.csv", "--validation", tmp_path / "valid.csv"]
    assert say(*words).split()[-2:] == ["--max_error", "0.1"]
    assert "nothing is accepted" in say(*words, "--max_error", 0.05)
    assert "nothing is accepted" not in say(*words, "--max_error", 0.1)


def test_repeated_inputs_are_named_as_the_cause(say, tmp_path):
    binary(0).to_csv(tmp_path / "test.csv")
    binary(1).assign(text=[f"text {row % 3}" for row in range(300)]).to_csv(tmp_path / "valid.csv")
    words = ["report", tmp_path / "test.csv", "--validation", tmp_path / "valid.csv"]
    cause = "Only new, distinct inputs count as evidence: 3 of 300 validation rows."
    assert f"{cause} Near-duplicates of another row: 297." in say(*words)
    assert f"nothing is accepted. {cause}" in say(*words, "--max_error", 0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path):
    binary().to_csv(path := tmp_path / "test.csv")
    command = [sys.executable, "-m", "hf_calib.cli", "compare", path, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_classes_are_matched_by_name_across_files(run, tmp_path):
    frame = binary()
    columns = pd.DataFrame(
        {"label": np.array(["ham", "spam"])[frame.label], "ham": 1 - frame.probability, "spam": frame.probability}
    )
    columns.to_csv(a := tmp_path / "a.csv"), columns[["label", "spam", "ham"]].to_csv(b := tmp_path / "b.csv")
    assert run("report", a, "--validation", b)["threshold"] == run("report", a, "--validation", a)["threshold"]
    assert run("compare", a, b)["metrics"]["f1"]["difference"] == 0
    assert run("report", b, "--positive_label", "spam")["metrics"]["f1"]["value"] == pytest.approx(
        sk.f1_score(frame.label, frame.probability >= 0.5)
    )
