import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, pipeline

from tests import tiny

RELEASED = Path(__file__).parents[1] / "fixtures" / "release_1"
CLASSIFIER = RELEASED / "classifier"
SMALL = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --learning_rate 0.02"


def read(path):
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".jsonl": lambda path: pd.read_json(path, lines=True)}
    return readers[path.suffix](path)


def test_stored_decisions_are_applied_alike_by_the_run_and_by_its_export(classify, tickets, tmp_path, say, run):
    folder = classify("--repair temperature")
    report = run("report", folder, "--max_error", 0.1, "--coverage", 0.9)
    say("export", folder, tmp_path / "exported")
    for source, name in ((folder, "a.parquet"), (tmp_path / "exported", "b.jsonl")):
        say("predict", source, tickets / "test.csv", "--output", tmp_path / name)
        rows = read(tmp_path / name)
        assert rows.iloc[:, :4].values.tolist() == pd.read_csv(tickets / "test.csv").values.tolist()
        expected = pipeline("text-classification", str(tmp_path / "exported"))(list(rows.text))
        assert list(rows.prediction) == [answer["label"] for answer in expected]
        assert list(rows.confidence) == pytest.approx([answer["score"] for answer in expected], abs=1e-5)
        assert 0.2 < rows.accepted.mean() == pytest.approx(report["abstention"]["accepted_share"], abs=0.01)
        covered = [label in members for label, members in zip(rows.label, rows.set, strict=True)]
        assert np.mean(covered) == pytest.approx(report["sets"]["coverage"], abs=0.01)


def test_every_row_keeps_its_place_and_text_stays_text(tmp_path, say):
    (tmp_path / "in.csv").write_text('id;Text\n007;a b\n008;\n\n009;c;too;many\n-3;=SUM(A1)\n010;"d\ne"\n011;"a" b\n')
    said = say("predict", CLASSIFIER, tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["id"], row["Text"]) for row in rows] == [
        *(("007", "a b"), ("008", ""), ("", "")),
        *(("009", "c;too;many"), ("-3", "'=SUM(A1)"), ("010", "d\ne"), ("011", '"a" b')),
    ]
    assert [bool(row["prediction"]) for row in rows] == [1, 0, 0, 0, 1, 1, 1]
    assert all(row["reason"] for row in rows[1:4])
    assert "3 rows have no prediction" in said


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_json_lines_with_a_broken_row(tmp_path, say, suffix):
    (tmp_path / "in.jsonl").write_text('{"text": "a", "n": 1}\n{"text": \n{"text": "b c", "n": 2, "tags": ["x"]}\n')
    say("predict", CLASSIFIER, tmp_path / "in.jsonl", "--output", tmp_path / f"out{suffix}")
    rows = read(tmp_path / f"out{suffix}")
    assert (rows.n.dropna().tolist(), rows.prediction.notna().tolist()) == ([1, 2], [True, False, True])
    assert "not valid JSON" in rows.reason[1]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"text\na\n", "--output {}/in.csv --overwrite", "is an input"),
        (b"text\na\n", "--output {}/old.csv", "--overwrite"),
        (b"text\na\n", "--output {}/out.docx", "must end in"),
        (b"text,confidence\na,1\n", "--output {}/out.csv", "--output_prefix"),
        (b"text,sentence\na,b\n", "--output {}/out.csv", "--text_column"),
        (b"id,type,message\n1,image,a\n2,text,b\n", "--output {}/out.csv", "--text_column"),
        (b"subject,body\na,b\n", "--output {}/out.csv", "--text_column"),
        (b"text\na\n\xe9\n", "--output {}/out.csv", "--encoding"),
    ],
)
def test_what_is_refused_changes_nothing(tmp_path, say, content, flags, message):
    for name in ("in.csv", "old.csv"):
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        say("predict", CLASSIFIER, tmp_path / "in.csv", *flags.format(tmp_path).split())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"in.csv": content, "old.csv": content}


def test_adapting_to_other_class_frequencies_lowers_the_error(classify, tickets, tmp_path, say):
    folder, rows = classify("--max_steps 80"), pd.read_csv(tickets / "validation.csv")
    pd.concat([rows[rows.label == "login"], rows[:20], pd.DataFrame([{"team": "north"}])]).to_csv(
        tmp_path / "shifted.csv"
    )
    say("predict", folder, tmp_path / "shifted.csv", "--output", tmp_path / "plain.csv")
    said = say("predict", folder, tmp_path / "shifted.csv", "--output", tmp_path / "adapted.csv", "--adapt_priors")
    plain, adapted = read(tmp_path / "plain.csv"), read(tmp_path / "adapted.csv")
    assert (adapted.prediction == adapted.label).mean() > (plain.prediction == plain.label).mean() + 0.05
    assert "'login' from 3" in said
    assert adapted.reason.iloc[-1] == "it is blank"


def test_translations_and_their_confidence_are_those_of_the_run(corpus, tmp_path, say, run):
    for language in ("en", "de"):
        lines = (corpus / f"train.{language}").read_text().splitlines(keepends=True)
        (corpus / f"train.{language}").write_text("".join(lines[40:]))
        (corpus / f"val.{language}").write_text("".join(lines[:40]))
    files = f"--train_file {corpus}/train --validation_file {corpus}/val --test_file {corpus}/test"
    sizes = "--from_scratch --hidden_size 64 --num_layers 1 --max_steps 250 --generation_max_length 12 --num_beams 2"
    asked = "--dropout 0 --repair temperature --max_error 0.9 --min_quality 5"
    say("translate", *f"{SMALL} {files} {sizes} {asked} --learning_rate 0.005 --output_dir {tmp_path}/run".split())
    say("predict", tmp_path / "run", corpus / "test.en", "--output", tmp_path / "out.jsonl")
    rows, stored = read(tmp_path / "out.jsonl"), pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    assert list(rows.prediction) == list(stored.prediction)
    assert list(rows.confidence) == pytest.approx(list(stored.confidence), rel=1e-4)
    report = run("report", tmp_path / "run")
    assert rows.accepted.mean() == report["abstention"]["accepted_share"] > 0
    assert "prr" in report["metrics"]
    with pytest.raises(SystemExit, match="no graded answers under this repair"):
        run("report", tmp_path / "run", "--repair", "none")
    assert "set again" in say("export", tmp_path / "run", tmp_path / "exported")
    assert "BLEU" not in (tmp_path / "exported" / "README.md").read_text()


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_language_models(corpus, tmp_path, saved_model, say, family):
    flags = (
        f"{SMALL} --max_steps 5 --model_name_or_path {saved_model(family)} --train_file {corpus}/train.en "
        "--block_size 16"
    )
    say("language-model", *flags.split(), "--repair", "temperature", "--output_dir", tmp_path / "run")
    (tmp_path / "in.txt").write_text("a <mask> c\nb c d e f\n")
    say("predict", tmp_path / "run", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", "--max_new_tokens", 3)
    rows = read(tmp_path / "out.jsonl")
    temperature = json.loads((tmp_path / "run" / "all_results.json").read_text())["temperature"]
    if family == "bert":
        logits = AutoModelForMaskedLM.from_pretrained(tmp_path / "run")(
            torch.tensor([[4, tiny.MASK, 6, tiny.EOS]])
        ).logits[0, 1:2]
        assert "no <mask>" in rows.reason[1]
    else:
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        logits = torch.cat(
            AutoModelForCausalLM.from_pretrained(tmp_path / "run")
            .generate(torch.tensor([[4, tiny.MASK, 6]]), **options)
            .logits
        )
    best = (logits / temperature).log_softmax(-1).max(-1)
    assert rows.prediction[0] == tiny.tokenizer().decode(best.indices, skip_special_tokens=True)
    assert rows.confidence[0] == pytest.approx(best.values.mean().exp().item(), rel=1e-4)


def test_a_folder_of_images_with_a_broken_one_and_a_run_on_the_hub(tmp_path, say, hub):
    trainer = tiny.trainer(
        tmp_path / "run",
        tiny.classifier("vit"),
        tiny.images(),
        tiny.images(),
        processing_class=tiny.image_processor(),
        hub_model_id="me/pictures",
    )
    trainer.calibrate(method="temperature", fold=True)
    trainer.push_to_hub()
    (tmp_path / "new").mkdir()
    Image.new("RGB", (9, 9), "red").save(tmp_path / "new" / "b.png")
    (tmp_path / "new" / "a.jpg").write_text("no image")
    expected = pipeline("image-classification", str(tmp_path / "run"))(str(tmp_path / "new" / "b.png"))[0]
    shutil.rmtree(tmp_path / "run")
    say("predict", "me/pictures", tmp_path / "new", "--output", tmp_path / "out.csv")
    rows = read(tmp_path / "out.csv")
    assert (list(rows.image), "broken" in rows.reason[0]) == (["a.jpg", "b.png"], True)
    assert (rows.prediction[1], rows.confidence[1]) == (expected["label"], pytest.approx(expected["score"], abs=1e-5))
