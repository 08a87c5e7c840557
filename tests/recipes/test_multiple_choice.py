import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from hf_calib.recipes import multiple_choice
from scipy.special import softmax
from tokenizers import normalizers
from transformers import AutoModelForCausalLM

from hf_calib import apply_calibration
from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs import TopLabel, Vector
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.tasks.questions import read_questions
from tests import tiny
from tests.launching import on_two_ranks


def tokenizer():
    made = tiny.tokenizer()
    made.backend_tokenizer.normalizer = normalizers.Lowercase()
    return made


@pytest.fixture
def exam(tmp_path):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices("fghijklm", k=draw.randint(1, most)))

    for split, count in (("validation", 120), ("test", 21)):
        choices = [[words(3) + f" {last}" for last in "pqrs"[: draw.randint(2, 4)]] for _ in range(count)]
        rows = {"question": [words(6) for _ in choices], "choices": choices}
        rows["answer"] = [draw.randrange(len(each)) for each in choices]
        pd.DataFrame(rows).to_json(tmp_path / f"{split}.jsonl", orient="records", lines=True)
    for part in (tiny.model("gpt2", initializer_range=0.5), tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return tmp_path


def flags(exam, out="run"):
    return (
        f"--model_name_or_path {exam}/base --validation_file {exam}/validation.jsonl --test_file {exam}/test.jsonl "
        f"--output_dir {exam / out} --use_cpu --disable_tqdm"
    ).split()


@torch.no_grad()
def plain_loop(folder, rows, method):
    model, encode = AutoModelForCausalLM.from_pretrained(folder).double(), tokenizer()
    scores = np.full((len(rows), 4), -np.inf)
    for number, row in enumerate(rows.itertuples()):
        listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip("ABCD", row.choices, strict=False))
        prompt = encode(f"Question: {row.question}\n{listed * (method == 'letter')}Answer:").input_ids[:-1]
        for place, choice in enumerate(row.choices):
            ending = encode("ABCD"[place] if method == "letter" else choice).input_ids[:-1]
            log_probs = model(torch.tensor([prompt + ending])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            total = log_probs[range(len(ending)), ending].sum()
            scores[number, place] = total / (len(choice) if method == "likelihood_per_letter" else 1)
    return softmax(scores, axis=1)


@pytest.mark.parametrize("method", ["likelihood", "likelihood_per_letter", "letter"])
def test_probabilities_equal_a_plain_loop_and_go_through_every_command(exam, say, run, method):
    say("multiple-choice", *flags(exam), "--method", method, "--repair", "temperature", "--coverage", 0.9)
    rows = pd.read_json(exam / "test.jsonl", lines=True)
    expected = plain_loop(exam / "base", rows, method)
    results = json.loads((exam / "run" / "all_results.json").read_text())
    assert np.exp(np.stack(pd.read_parquet(exam / "run" / "test_predictions.parquet").logits)) == pytest.approx(
        expected, abs=1e-4
    )
    assert results["test_accuracy"] == pytest.approx((expected.argmax(1) == rows.answer).mean())
    assert run("report", exam / "run")["metrics"]["nll"]["value"] == pytest.approx(results["test_nll"], rel=1e-5)
    np.savez(exam / "uniform.npz", probs=(expected > 0) / (expected > 0).sum(1, keepdims=True), labels=rows.answer)
    gain = np.log(expected[np.arange(len(rows)), rows.answer] * (expected > 0).sum(1)).mean()
    compared = run("compare", exam / "run", exam / "uniform.npz")["metrics"]
    assert compared["nll"]["difference"] == pytest.approx(-gain, abs=1e-3)

    said = say("export", exam / "run", exam / "model")
    with np.errstate(divide="ignore"):
        repaired = softmax(np.log(expected) / results["temperature"], axis=1)
    assert ("they are unchanged" in said) == (method != "letter")
    assert plain_loop(exam / "model", rows, method) == pytest.approx(
        repaired if method == "letter" else expected, abs=1e-4
    )
    for source in ("run", "model"):
        say("predict", exam / source, exam / "test.jsonl", "--output", exam / "new.jsonl", "--overwrite")
        new = pd.read_json(exam / "new.jsonl", lines=True)
        assert new.prediction.tolist() == ["ABCD"[place] for place in expected.argmax(1)]
        assert new.confidence.to_numpy() == pytest.approx(repaired.max(1), abs=1e-4)
        assert all(
            {*members} <= {*"ABCD"[: len(choices)]} for members, choices in zip(new.set, rows.choices, strict=True)
        )


def test_a_repair_for_each_letter_stays_out_of_the_weights(exam, say):
    say("multiple-choice", *flags(exam), "--method", "letter", "--repair", "vector")
    say("export", exam / "run", exam / "model")
    assert Record.load(exam / "model").calibration.repair.method in ("none", "temperature")
    with pytest.raises(InputError, match="for the choices of questions"):
        apply_calibration(AutoModelForCausalLM.from_pretrained(exam / "run"))


@pytest.mark.slow
def test_two_ranks_give_the_same_probabilities(exam):
    on_two_ranks(multiple_choice.__file__, *flags(exam))
    expected = plain_loop(exam / "base", pd.read_json(exam / "test.jsonl", lines=True), "likelihood")
    logits = np.stack(pd.read_parquet(exam / "run" / "test_predictions.parquet").logits)
    assert np.exp(logits) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", [Vector, TopLabel])
def test_a_choice_that_no_question_has_changes_no_repair(kind):
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=600)
    logits = 3 * (generator.normal(size=(600, 3)) + np.eye(3)[labels] + [0.5, 0, 0])
    narrow, wide = (
        Predictions.from_logits(values, labels)
        for values in (logits, np.pad(logits, [(0, 0), (0, 1)], constant_values=-np.inf))
    )
    expected = np.pad(kind.fit(narrow).repaired(narrow).probs, [(0, 0), (0, 1)])
    assert kind.fit(wide).repaired(wide).probs == pytest.approx(expected, abs=2e-3)


def read(path, **options):
    rows = read_questions(multiple_choice.Options(test_file=str(path)), **options)["test"]
    return list(zip(rows["choices"], rows["label"], strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "Question;A;B;C;Answer\nq;x;y;z;c\n\nr;u;v;;(A)\n",
        "question,option_1,option_2,option_3,answer\nq,x,y,z,3\nr,u,v,,1\n",
        """question,choices,answer\nq,"['x', 'y', 'z']",z\nr,"[""u"", ""v""]",u\n""",
        """question,choices,answerKey\nq,"{'text': ['x','y','z'], 'label': ['A','B','C']}",C\n"""
        """r,"{'text': ['u','v'], 'label': ['1','2']}",1\n""",
    ],
)
def test_each_way_to_write_the_choices_and_the_answer(tmp_path, content):
    (path := tmp_path / "rows.csv").write_text(content)
    assert read(path) == [(["x", "y", "z"], 2), (["u", "v"], 0)]


def test_answers_that_could_mean_two_things_are_not_guessed(tmp_path):
    (path := tmp_path / "rows.csv").write_text("question,A,B,C,answer\nq,x,y,z,1\nr,x,y,z,2\n")
    with pytest.raises(InputError, match="--answer_format from_0 or --answer_format from_1"):
        read(path)
    assert [label for _, label in read(path, answer_format="from_1")] == [0, 1]
    path.write_text("question,A,B,answer\nq,x,y,A\nr,x,y,C\n")
    with pytest.raises(InputError, match="question 2: the answer 'C' names none of its 2 choices"):
        read(path)
