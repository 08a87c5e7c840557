import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hf_calib.reporting.suspects import suspect_labels
from tests import tiny


def test_a_worked_example():
    """The thresholds are 0.6 for class 0 and 0.55 for class 1."""
    of_class_1 = np.array([0.1, 0.2, 0.9, 0.4, 0.9, 0.55, 0.45, 0.3])
    suspects = suspect_labels(np.column_stack([1 - of_class_1, of_class_1]), np.repeat([0, 1], 4))
    assert (suspects.rows.tolist(), suspects.likely.tolist()) == ([2, 7], [1, 0])


def test_the_report_lists_flipped_rows_and_spares_a_file(tmp_path, run, say):
    labels = np.arange(300) % 3
    probs = np.full((300, 3), 0.02) + 0.94 * np.eye(3)[labels]
    labels[[7, 20]] = [2, 0]
    np.savez(path := tmp_path / "rows.npz", probs=probs, labels=labels)
    assert run("report", path, "--suspects", tmp_path / "check.csv")["suspect_labels"]["rows"] == 2
    listed = pd.read_csv(tmp_path / "check.csv")
    assert listed[["row", "label", "likely_label"]].to_numpy().tolist() == [[8, 2, 1], [21, 0, 2]]
    with pytest.raises(SystemExit, match="exists"):
        say("report", path, "--suspects", tmp_path / "check.csv")


def test_the_audit_finds_flipped_texts_and_shows_them_as_text(tmp_path, run):
    topics, generator = (
        {"fruit": ["apple", "pear"], "tool": ["saw", "drill"], "bird": ["owl", "crow"]},
        np.random.default_rng(0),
    )
    labels = [*topics] * 30
    texts = [f"<b>{' '.join(generator.choice(topics[label], 3))}" for label in labels]
    labels[4], labels[30], texts[2] = "Bird", "tool", ""
    pd.DataFrame({"text": texts, "label": labels}).to_csv(path := tmp_path / "train.csv")
    suspects = run("audit", path, "--html", tmp_path / "page.html", "--suspects", tmp_path / "check.csv")[
        "suspect_labels"
    ]
    assert sorted((each["row"], each["likely_label"], each["input"]) for each in suspects) == [
        (5, "tool", texts[4]),
        (31, "fruit", texts[30]),
    ]
    assert len(pd.read_csv(tmp_path / "check.csv")) == 2
    assert "&lt;b&gt;" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("by_features", [False, True])
def test_the_audit_shows_a_misfiled_image(tmp_path, run, by_features):
    for place, name in enumerate(["red", "green"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(20):
            colour = np.full(3, number) + 200 * np.eye(3, dtype=int)[1 if number == 3 else place]
            Image.new("RGB", (8, 8), tuple(colour)).save(tmp_path / "photos" / name / f"{number}.png")
    for part in (tiny.classifier("vit"), tiny.image_processor()):
        part.save_pretrained(tmp_path / "base")
    more = ["--model_name_or_path", tmp_path / "base"] * by_features
    suspects = run("audit", tmp_path / "photos", "--html", tmp_path / "page.html", *more)["suspect_labels"]
    assert [(each["input"], each["likely_label"]) for each in suspects] == [("red/3.png", "green")]
    assert (tmp_path / "page.html").read_text("utf-8").count('<img class="thumbnail"') == 1


def test_missing_images_do_not_cost_the_audit_its_other_checks(tmp_path, say):
    rows = pd.DataFrame({"image": [f"{number}.png" for number in range(20)], "label": ["a", "b"] * 10})
    for split in ("train", "test"):
        rows.to_csv(tmp_path / f"{split}.csv", index=False)
    said = say("audit", tmp_path)
    assert "20 of the 20 rows" in said
    assert "not looked for. The image of row 1 is missing" in said


def test_a_runs_list_counts_the_rows_of_the_file_that_they_came_from(tickets, tmp_path, say):
    table = pd.read_csv(tickets / "validation.csv")
    table.loc[::7, "text"] = None
    table.to_csv(tmp_path / "rows.csv", index=False)
    flags = (
        f"--model_name_or_path {tickets}/base --use_cpu --learning_rate 0.02 --max_steps 40 --output_dir {tmp_path}/run"
    )
    say("classify-text", "--train_file", tmp_path / "rows.csv", *flags.split())
    listed = pd.read_csv(tmp_path / "run" / "suspect_labels.csv")
    assert len(listed)
    assert (
        table.loc[listed.row - 1, ["text", "label"]].to_numpy().tolist()
        == listed[["input", "label"]].to_numpy().tolist()
    )
