import pytest
from datasets import Dataset

from hf_calib.data.text import strided_windows, tokenise_completions, tokenise_pairs, tokenise_text
from tests import tiny
from tests.tiny import EOS


@pytest.mark.parametrize("length", [2, 7, 8, 9, 50])
@pytest.mark.parametrize("stride", [1, 3, 7, 8])
def test_windows_score_each_token_once(length, stride):
    windows = list(strided_windows(length, 8, stride))
    assert [place for _, first, end in windows for place in range(first, end)] == list(range(1, length))
    assert all(start < first and end - start <= 8 for start, first, end in windows)
    assert all(first - start >= 8 - stride for start, first, _ in windows[1:])


def test_documents_are_closed_and_running_text_is_not():
    rows = tokenise_text(
        Dataset.from_dict({"text": ["a b\n", "c\n", "d", "e"]}), "train", tiny.tokenizer(), 16, None, False
    )
    assert rows["input_ids"][:] == [[4, 5, 6, 7, EOS, 8, EOS]]


def test_truncation_is_counted_and_keeps_eos(caplog):
    pairs = Dataset.from_dict({"source": ["a b c d", "a", "a"], "target": ["e", "e f g h", "e"]})
    rows = tokenise_pairs(pairs, "train", tiny.tokenizer(), "z ", 4, 3)
    assert rows.to_list()[:2] == [
        {"input_ids": [29, 4, 5, EOS], "labels": [8, EOS]},
        {"input_ids": [29, 4, EOS], "labels": [8, 9, EOS]},
    ]
    assert "3 pairs, 2 truncated" in caplog.text


def test_a_long_prompt_loses_its_start():
    rows = Dataset.from_dict({"prompt": ["a b c d e f"], "completion": ["g"]})
    assert tokenise_completions(rows, "train", tiny.tokenizer(), 5)[0] == {
        "input_ids": [7, 8, 9, 10, EOS],
        "completion_mask": [0, 0, 0, 1, 1],
    }
