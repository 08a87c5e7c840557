"""Every task goes round the loop: `check` judges rows as the report did, and `calibrate` needs no flag again."""

import contextlib
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from hf_calib.calibration.record import Record
from hf_calib.cli import main
from tests import tiny
from tests.shortcuts import slow_but_for

QUICK = "--use_cpu --disable_tqdm --learning_rate 0.02 --max_steps 60 --eval_strategy no --save_strategy no"
TAGS = ["O", "B-PER", "B-LOC"]


def tags_of(words, label):
    return [1 if word in "ak" else 2 * (word == label) for word in words]


def answer_of(words, label):
    """Some are too long for a block."""
    return f"{label} {' '.join(words * 4)}" if "k" in words else label


def spans_of(words, label):
    return [[2 * place, 2 * place + 1, TAGS[tag][2:]] for place, tag in enumerate(tags_of(words, label)) if tag]


def turns_of(words, label):
    return [{"role": "user", "content": " ".join(words)}, {"role": "assistant", "content": answer_of(words, label)}]


# The recipe, and a row of its data from some words and a label that the first of them mostly gives.
CASES = {
    "label vectors": (
        f"classify-text --model_name_or_path bert {QUICK} --text_column body --label_column topics",
        lambda words, label: {"body": " ".join(words), "topics": [int(label == "a"), int("k" in words), 0]},
    ),
    "numbered tags": (
        f"tag-tokens --model_name_or_path bert {QUICK} --tokens_column toks --tags_column ents --tag_names "
        + " ".join(TAGS),
        lambda words, label: {"toks": words, "ents": tags_of(words, label)},
    ),
    "tags with the mark last": (
        f"tag-tokens --model_name_or_path bert {QUICK}",
        lambda words, label: {"tokens": words, "tags": [["O", "PER-B", "LOC-B"][tag] for tag in tags_of(words, label)]},
    ),
    "spans": (
        f"tag-tokens --model_name_or_path bert {QUICK} --tags_column marked",
        lambda words, label: {"text": " ".join(words), "marked": spans_of(words, label)},
    ),
    "translation": (
        f"translate --model_name_or_path t5 {QUICK} --source_column src --target_column tgt --source_prefix= "
        "--num_beams 1 --generation_max_length 6 --grader exact",
        lambda words, label: {"src": " ".join(words), "tgt": label},
    ),
    "long completions": (
        f"language-model --model_name_or_path llama {QUICK} --prompt_column src --completion_column tgt "
        "--block_size 8 --grader exact",
        lambda words, label: {"src": " ".join(words), "tgt": answer_of(words, label)},
    ),
    "long chats": (
        f"language-model --model_name_or_path llama {QUICK} --messages_column talk --block_size 20 --grader exact",
        lambda words, label: {"talk": turns_of(words, label)},
    ),
    "one instruction": (
        f"language-model --model_name_or_path llama {QUICK} --grader exact",
        lambda words, label: {"instruction": "z", "input": " ".join(words), "output": label},
    ),
    "one question": (
        "multiple-choice --model_name_or_path llama --use_cpu --disable_tqdm --question_column ask --choices_column "
        "picks --answer_column right --answer_format from_1",
        lambda words, label: {"ask": "z " * 9, "picks": [" ".join(words), "y"], "right": 1 + (label == "a")},
    ),
}


def write_data(row_of):
    draw = random.Random(0)
    inputs = list({(draw.choice("abc"), *draw.choices("klmnopqr", k=4)): None for _ in range(1000)})
    for split, start in (("train", 0), ("validation", 200), ("test", 400)):
        labelled = ((words, words[0] if draw.random() < 0.9 else "b") for words in inputs[start : start + 200])
        Path(f"{split}.jsonl").write_text(
            "".join(json.dumps(row_of([*words], label)) + "\n" for words, label in labelled)
        )
    for family in ("bert", "t5", "llama"):
        for part in (tiny.model(family), tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)):
            part.save_pretrained(family)


@pytest.fixture
def checked(capsys):
    def outcome(*words):
        capsys.readouterr()
        with contextlib.suppress(SystemExit):  # The verdict's status.
            main(["check", *words, "--json"])
        return json.loads(capsys.readouterr().out)

    return outcome


@pytest.mark.parametrize("case", slow_but_for(CASES, next(iter(CASES))))
def test_the_loop(case, tmp_path, monkeypatch, run, say, checked):
    monkeypatch.chdir(tmp_path)
    recipe, row_of = CASES[case]
    write_data(row_of)
    splits = ("validation", "test") if recipe.startswith("multiple") else ("train", "validation", "test")
    say(*recipe.split(), *(f"--{split}_file={split}.jsonl" for split in splits), "--max_error=0.9", "--output_dir=run")
    reported, outcome = run("report", "run")["abstention"], checked("run", "test.jsonl")
    assert outcome["accepted"] / outcome["labelled"] == pytest.approx(reported["accepted_share"], abs=0.02)
    assert outcome["error"]["value"] == pytest.approx(reported["error"], abs=0.02)
    assert outcome["verdict"] == "holds" and outcome["error"]["high"] - outcome["error"]["low"] < 0.25
    assert checked("run", "validation.jsonl")["moved"] == []

    Path("copies.jsonl").write_text(Path("test.jsonl").read_text().splitlines(True)[0] * 120)
    assert checked("run", "copies.jsonl")["verdict"] == "cannot tell"

    say("export", "run", "model")
    say("calibrate", "model", "--validation_file", "test.jsonl", "--output_dir", "again")
    before, after = (Record.load(folder) for folder in ("model", "again"))
    for name in ("data_flags", "num_beams", "generation_max_length"):
        assert before.task.get(name) == after.task.get(name)
    assert checked("again", "test.jsonl")["verdict"] == "holds"

    # The rows come without their answers, and half of the sample gets them.
    rows = pd.read_json("test.jsonl", lines=True)
    if "talk" in rows:
        rows = pd.DataFrame({"talk": rows.talk.str[:-1], "completion": rows.talk.str[-1].str["content"]})
    rows.iloc[:, :-1].assign(number=rows.index).to_json("new.jsonl", orient="records", lines=True)
    checked("run", "new.jsonl", "--to_label", "sample.jsonl")
    sample = pd.read_json("sample.jsonl", lines=True, dtype=False)
    answers = [*rows.iloc[sample.number[:100], -1], *sample.iloc[100:, -1]]
    sample.assign(**{sample.columns[-1]: pd.Series(answers, dtype=object)}).to_json(
        "sample.jsonl", orient="records", lines=True
    )
    assert checked("run", "sample.jsonl")["error"]["value"] == pytest.approx(reported["error"], abs=0.15)
    say("calibrate", "run", "--validation_file", "sample.jsonl", "--output_dir", "labelled")
    assert len(pd.read_parquet("labelled/validation_predictions.parquet")) == 100


def test_tags_are_read_from_the_column_that_was_trained_on(tmp_path, monkeypatch, run, say, checked):
    monkeypatch.chdir(tmp_path)
    write_data(lambda words, label: {"words": words, "tags": tags_of(words, label)})
    for split in ("train", "test"):
        rows = pd.read_json(f"{split}.jsonl", lines=True).to_numpy()
        blocks = ("".join(f"{word} {TAGS[tag]} X\n" for word, tag in zip(*row, strict=True)) for row in rows)
        Path(f"{split}.conll").write_text("\n".join(blocks))
    flags = "--train_file train.conll --test_file test.conll --tags_column 2 --max_error 0.5 --output_dir run"
    say(*f"tag-tokens --model_name_or_path bert {QUICK} {flags}".split())
    expected = run("report", "run")["abstention"]["error"]
    assert checked("run", "test.conll")["error"]["value"] == pytest.approx(expected, abs=0.01)
    assert checked("run", "test.conll", "--label_column", "none")["labelled"] == 0


def test_a_field_of_conllu_is_remembered_in_any_letter_case(tmp_path, monkeypatch, run, say, checked):
    monkeypatch.chdir(tmp_path)
    write_data(lambda words, label: {"words": words, "tags": tags_of(words, label)})
    for split in ("train", "test"):
        blocks = (
            "".join(
                f"{number}\t{word}\t_\tX\t{TAGS[tag]}\t_\t0\troot\t_\t_\n"
                for number, (word, tag) in enumerate(zip(*row, strict=True), 1)
            )
            for row in pd.read_json(f"{split}.jsonl", lines=True).to_numpy()
        )
        Path(f"{split}.conllu").write_text("\n".join(blocks))
    flags = "--train_file train.conllu --test_file test.conllu --tags_column XPOS --max_error 0.5 --output_dir run"
    say(*f"tag-tokens --model_name_or_path bert {QUICK} {flags}".split())
    expected = run("report", "run")["abstention"]["error"]
    assert checked("run", "test.conllu")["error"]["value"] == pytest.approx(expected, abs=0.01)
