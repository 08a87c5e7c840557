import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from hf_calib.recipes import tag_tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities
from transformers import AutoModelForTokenClassification

from hf_calib.errors import InputError
from hf_calib.metrics.entities import Span, span_confidence
from hf_calib.tasks.tag_data import WordWindows, in_bio, read_sentences, words_of
from tests import tiny
from tests.launching import on_two_ranks
from tests.tasks.test_chats import tokenizer_for

TAG_OF = {"a": "B-person", "b": "I-person", "c": "B-place"}


@pytest.fixture
def flags(tmp_path, saved_model):
    draw = random.Random(0)
    for split, count in (("train", 150), ("validation", 80), ("test", 40)):
        sentences = [
            " ".join(draw.choices(["a", "a b", "c", *"klmno"], k=draw.randint(1, 9))).split() for _ in range(count)
        ]
        lines = (
            "".join(f"{word} X {TAG_OF.get(word, 'O') if draw.random() < 0.9 else 'O'}\n" for word in words)
            for words in sentences
        )
        (tmp_path / f"{split}.conll").write_text("-DOCSTART- -X- O\n\n" + "\n".join(lines))
    files = " ".join(f"--{split}_file {tmp_path}/{split}.conll" for split in ("train", "validation", "test"))
    return (
        f"{files} --model_name_or_path {saved_model('bert')} --use_cpu --disable_tqdm --save_strategy no "
        f"--eval_strategy no --learning_rate 0.01 --max_steps 40 --output_dir {tmp_path}/run --repair vector"
    ).split()


def sentences_of(path):
    blocks = [[line.split() for line in block.splitlines()] for block in path.read_text().split("\n\n")[1:]]
    return [[line[0] for line in block] for block in blocks], [in_bio([line[-1] for line in block]) for block in blocks]


@pytest.mark.parametrize("more", ["", "--fold_calibration"])
def test_entities_from_training_to_prediction_against_seqeval(tmp_path, flags, say, run, more):
    say("tag-tokens", *flags, *more.split())
    say("export", tmp_path / "run", tmp_path / "model")
    model, (sentences, truth) = (
        AutoModelForTokenClassification.from_pretrained(tmp_path / "model"),
        sentences_of(tmp_path / "test.conll"),
    )
    with torch.no_grad():
        probs = [
            model(**tiny.tokenizer()(" ".join(words), return_tensors="pt")).logits[0, :-1].softmax(-1)
            for words in sentences
        ]
    tags = [[model.config.id2label[tag] for tag in each.argmax(1).tolist()] for each in probs]
    results = json.loads((tmp_path / "run" / "all_results.json").read_text())
    for name in ("precision", "recall", "f1"):
        assert results[f"test_repaired_entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(truth, tags))
    assert min(results["test_entity_f1"], results["test_baseline_entity_f1"]) > 0.7
    assert "gives whole entities be trusted?" in (tmp_path / "run" / "report.html").read_text("utf-8")
    by_type = seqeval.classification_report(truth, tags, output_dict=True)
    assert run("report", tmp_path / "run")["per_label"]["place"]["f1"]["value"] == pytest.approx(
        by_type["place"]["f1-score"]
    )

    say("predict", tmp_path / "run", tmp_path / "test.conll", "--output", tmp_path / "new.jsonl")
    spans = pd.read_json(tmp_path / "new.jsonl", lines=True).prediction
    assert [[(span["type"], span["start"] // 2, span["end"] // 2) for span in row] for row in spans] == [
        *map(get_entities, tags)
    ]
    right = np.array(
        [
            (s["type"], s["start"] // 2, s["end"] // 2) in get_entities(t)
            for row, t in zip(spans, truth, strict=True)
            for s in row
        ]
    )
    confidence = np.array([span["confidence"] for row in spans for span in row])
    ece = pd.Series(confidence - right).groupby(np.ceil(15 * confidence)).sum().abs().sum() / len(right)
    assert results["test_repaired_entity_ece"] == pytest.approx(ece, abs=1e-4)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_long_sentences_are_kept_whole(tmp_path, flags, say, ranks):
    words = [*flags, "--max_seq_length", "6"]
    say("tag-tokens", *words) if ranks == 1 else on_two_ranks(tag_tokens.__file__, *words)
    stored, (_, truth) = (
        pd.read_parquet(tmp_path / "run" / "test_predictions.parquet"),
        sentences_of(tmp_path / "test.conll"),
    )
    names = json.loads((tmp_path / "run" / "config.json").read_text())["id2label"]
    assert [[names[str(tag)] for tag in row] for row in stored.target_label] == truth
    (tmp_path / "new.txt").write_text("a B-person\nk O\n")
    with pytest.raises(SystemExit, match=r"ending \.conll"):
        say("predict", tmp_path / "run", tmp_path / "new.txt", "--output", tmp_path / "new.jsonl")
    (tmp_path / "new.txt").write_text("k l m n o k l m n o  a b, k\n")
    say("predict", tmp_path / "run", tmp_path / "new.txt", "--output", tmp_path / "new.jsonl")
    span = json.loads((tmp_path / "new.jsonl").read_text())["prediction"][0]
    assert (span["text"], span["type"], span["start"], span["end"]) == ("a b", "person", 21, 24)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abc", min_size=1, max_size=30), min_size=1, max_size=20), st.integers(4, 40))
def test_every_word_is_tagged_once_at_its_first_token(words, limit):
    tokenizer = tokenizer_for("")
    windows = WordWindows(tokenizer, limit).of(words)
    assert all(len(window.input_ids) <= limit for window in windows)
    rests = [tokenizer.decode(window.input_ids[start:]) for window in windows for start in window.starts]
    assert all(f" {word} ".startswith(rest[: len(word) + 2]) and rest for word, rest in zip(words, rests, strict=True))


def test_a_spans_confidence_counts_its_end_too():
    probs = np.array([[0.1, 0.8, 0.1], [0.3, 0.1, 0.6], [0.7, 0.1, 0.2]])
    assert span_confidence(Span("x", 0, 1), probs, ["O", "B-x", "I-x"]) == pytest.approx(0.8 * 0.6 * 0.8)


@pytest.mark.parametrize("tags", ["I-x I-x O I-y B-y", "B-x E-x O S-y S-y", "B-x L-x o U-y U-y", "x x O y B-y"])
def test_every_scheme_gives_the_same_entities(tags):
    assert in_bio(tags.split()) == ["B-x", "I-x", "O", "B-y", "B-y"]


def test_text_is_split_into_words():
    assert words_of("Ana's in São-Paulo, @bo: 東京!").words == [
        "Ana",
        "'s",
        "in",
        "São-Paulo",
        ",",
        "@bo",
        ":",
        "東",
        "京",
        "!",
    ]


def read(path, **options):
    rows = read_sentences(tag_tokens.Options(train_file=str(path)), **options)[0]["train"]
    return rows["tokens"][:], rows["tags"][:]


def test_tables_and_conll_files_read_alike_and_faults_are_named(tmp_path):
    expected = [["Ana", "#", "runs"]], [["B-PER", "O", "O"]]
    (path := tmp_path / "a.txt").write_text("# id = 1\r\nAna\tNNP\tB-PER\r\n#\tSYM\tO\r\nruns\tVB\tO\r\n\t\r\n\r\n")
    assert read(path) == expected
    path.write_text("1\tAna\tB-PER\n2\t#\tO\n3\truns\tO\n")
    assert read(path) == expected
    path.write_text("Ana B-PER\nruns\n")
    with pytest.raises(InputError, match="line 2: 'runs' is no word with its tag"):
        read(path)
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"tokens": expected[0][0], "ner_tags": [1, 0, 0]}))
    assert read(path, tag_names=["O", "B-PER"]) == expected
    with pytest.raises(InputError, match="--tag_names"):
        read(path)
    path.write_text('{"tokens": [], "tags": []}\n' + json.dumps({"tokens": expected[0][0], "tags": expected[1][0]}))
    assert read(path) == expected
    path.write_text(json.dumps({"tokens": ["a"], "tags": [-1]}))
    with pytest.raises(InputError, match="'-1' in place of a tag"):
        read(path)
    path.write_text(json.dumps({"tokens": ["a"], "tags": ["O", "O"]}))
    with pytest.raises(InputError, match="sentence 1 has 1 words and 2 tags"):
        read(path)
