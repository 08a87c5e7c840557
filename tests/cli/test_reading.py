import gzip
import string
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from tests.oracles import simulated

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"


@pytest.mark.parametrize(
    ("name", "accuracy", "note"),
    [
        ("two_label_columns", 0.8, "from 'true_label'"),
        ("positive_first", 0.9, "1 is 'positive'"),
        ("rounded", 0.75, ""),
    ],
)
def test_files_that_were_misread(run, name, accuracy, note):
    report = run("report", FAULTS / f"{name}.csv")
    assert report["metrics"]["accuracy"]["value"] == pytest.approx(accuracy)
    assert note in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("content", "flag", "remedy"),
    [
        ("label,target,probability\n1,0,0.9\n0,1,0.2\n", "--label_column", "--label_column label"),
        ("label,score,prob\n1,0.1,0.9\n0,0.7,0.2\n", "--probability_column", "--probability_column prob"),
        (
            "true_label,label,score\na,a,0.9\nb,B,0.8\n",
            "--label_column",
            "--label_column true_label --prediction_column label --confidence_column score",
        ),
        ("1,0.9\n0,0.2\n", "--column_names", "--column_names label probability"),
        ("truth,model\n1,0.9\n0,0.2\n", "--label_column", "--label_column truth --probability_column model"),
        ("label,café,thé\ncafé,0.9,0.1\nthé,0.2,0.8\n", "--encoding", "--encoding latin-1"),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(run, tmp_path, content, flag, remedy):
    (tmp_path / "a.csv").write_text(content, encoding="latin-1")
    with pytest.raises(SystemExit, match=flag):
        run("report", tmp_path / "a.csv")
    assert run("report", tmp_path / "a.csv", *remedy.split())["metrics"]["accuracy"]["value"] == 1


@pytest.mark.parametrize("header", ["spam,not_spam", "LABEL_1,LABEL_0", "yes,no"])
def test_columns_whose_names_say_which_is_1_are_not_counted(run, tmp_path, header):
    (tmp_path / "a.csv").write_text(f"label,{header}\n1,0.9,0.1\n0,0.2,0.8\n")
    assert run("report", tmp_path / "a.csv")["metrics"]["accuracy"]["value"] == 1


@pytest.mark.parametrize("names", [list(string.ascii_uppercase), ["id", "text", "other"], ["250", "250.0", "0250"]])
def test_any_names_of_classes_and_every_kind_of_file(run, tmp_path, names):
    logits, labels = simulated(np.random.default_rng(0), 300, len(names), 1.0)
    frame = pd.DataFrame(softmax(logits, axis=1), columns=names).assign(label=np.array(names)[labels])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(frame.to_csv().encode()))
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    np.save(tmp_path / "logits.npy", logits), np.save(tmp_path / "labels.npy", labels)
    for words in (["a.csv.gz"], ["a.jsonl"], ["logits.npy", f"--labels={tmp_path}/labels.npy"]):
        report = run("report", tmp_path / words[0], *words[1:])
        assert report["metrics"]["accuracy"]["value"] == pytest.approx((logits.argmax(1) == labels).mean())
        assert len(report["per_class"]) == len(names)


def test_audit_says_which_row_it_took_for_the_header(run, caplog):
    run("audit", FAULTS / "no_header.tsv")
    assert "'Go., Geh., sentence 0' is taken as the header" in caplog.text
    report = run(
        "audit", FAULTS / "no_header.tsv", "--test_file", FAULTS / "no_header.tsv", "--column_names", "en", "de"
    )
    assert report["overlaps"][0]["of"] == len((FAULTS / "no_header.tsv").read_text().splitlines())


@pytest.mark.parametrize(
    "content",
    [
        "label,cat,dog,fox\n" + "cat,0.99,0.005,0.005\ndog,0.005,0.99,0.005\n" * 150 + "fox,0.1,0.1,0.8\n",
        "label,x,y,probability\n1,0.3,2.5,0.9\n0,0.1,3.5,0.2\n",
        "label,probability,score\n1,0.9,20\n0,0.2,70\n",
    ],
    ids=["a late class", "a feature called y", "a score out of 100"],
)
def test_what_the_values_settle(run, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert run("report", tmp_path / "a.csv")["metrics"]["accuracy"]["value"] == 1
