import pytest
import torch

from hf_calib import CalibCollator
from tests import tiny
from tests.tiny import EOS, MASK, PAD

X = -100


def collated(rows, family=None, pad="<pad>", **options):
    batch = CalibCollator(tiny.tokenizer(pad), family and tiny.model(family), **options)(rows)
    return {name: value.tolist() for name, value in batch.items()}


@pytest.mark.parametrize("pad", ["</s>", None])
def test_eos_is_learned_when_it_pads(pad):
    assert collated([{"input_ids": [4, 5, EOS]}, {"input_ids": [6, EOS]}], pad=pad) == {
        "input_ids": [[4, 5, EOS], [6, EOS, EOS]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[4, 5, EOS], [6, EOS, X]],
    }


def test_given_labels_are_kept():
    rows = [{"input_ids": [4, 5, EOS], "labels": [X, 9, EOS]}, {"input_ids": [6, EOS], "labels": [X, EOS]}]
    assert collated(rows, "gpt2", "</s>")["labels"] == [[X, 9, EOS], [X, EOS, X]]
    assert rows[0]["labels"] == [X, 9, EOS]


def test_left_padding_has_positions_and_predicts_nothing_from_padding():
    batch = collated([{"input_ids": [4, 5, 6, EOS]}, {"input_ids": [7, EOS]}], "gpt2", padding_side="left")
    assert batch["input_ids"][1] == [PAD, PAD, 7, EOS]
    assert batch["labels"][1] == [X, X, X, EOS]
    assert batch["position_ids"] == [[0, 1, 2, 3], [0, 0, 0, 1]]


def test_rows_that_are_padded_already():
    rows = [{"input_ids": [EOS, 4, EOS, EOS], "attention_mask": [0, 1, 1, 0], "labels": [EOS, 4, EOS, EOS]}]
    assert collated(rows, "gpt2", "</s>")["labels"] == [[4, EOS]]
    assert collated([{"input_ids": [4, EOS], "labels": [5, EOS, PAD, PAD]}], "t5")["labels"] == [[5, EOS, X, X]]
    assert collated([{"input_ids": [4, EOS], "labels": [5, EOS, EOS, EOS]}], "t5", "</s>")["labels"] == [[5, EOS, X, X]]


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
def test_prompts_are_masked(column):
    rows = [{"input_ids": [4, 5, 6, EOS], column: [0, 0, 1, 1]}]
    assert collated(rows) == {"input_ids": [[4, 5, 6, EOS]], "attention_mask": [[1] * 4], "labels": [[X, X, 6, EOS]]}
    assert collated(rows, completion_only=False)["labels"] == [[4, 5, 6, EOS]]


@pytest.mark.parametrize(("family", "start"), [("t5", PAD), ("m2m_100", EOS)])
def test_seq2seq_targets_are_padded_on_the_right(family, start):
    rows = [{"input_ids": [4, 5, EOS], "labels": [7, 8, EOS]}, {"input_ids": [6, EOS], "labels": [9, EOS]}]
    batch = collated(rows, family, padding_side="left", pad_to_multiple_of=4)
    assert batch["input_ids"] == [[PAD, 4, 5, EOS], [PAD, PAD, 6, EOS]]
    assert batch["labels"] == [[7, 8, EOS, X], [9, EOS, X, X]]
    assert batch["decoder_input_ids"] == [[start, 7, 8, EOS], [start, 9, EOS, PAD]]


def test_masked_lm_follows_berts_shares():
    tokens = torch.cat([torch.randint(4, 30, (200, 99)), torch.full((200, 1), EOS)], dim=1)
    batch = CalibCollator(tiny.tokenizer(), tiny.model("bert"))([{"input_ids": row} for row in tokens])
    chosen = batch["labels"] != X
    assert not chosen[:, -1].any()
    assert torch.equal(batch["labels"][chosen], tokens[chosen])
    assert torch.equal(batch["input_ids"][~chosen], tokens[~chosen])
    shares = [chosen[:, :-1], batch["input_ids"][chosen] == MASK, batch["input_ids"][chosen] == tokens[chosen]]
    assert [share.float().mean().item() for share in shares] == pytest.approx([0.15, 0.8, 0.1], abs=0.02)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"input_ids": [4, 5], "completion_mask": [1]}], {}, "one value for each"),
        ([{"input_ids": [4], "labels": "cat"}], {}, "must hold numbers"),
        ([{"input_ids": [4], "labels": [4]}, {"input_ids": [4]}], {}, "differ in their columns"),
        ([], {"padding_side": "top"}, "'left' or 'right'"),
        ([], {"mlm_probability": 15}, "must lie in"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises(ValueError, match=message):
        collated(rows, **options)
