import numpy as np
import pytest

from hf_calib.data.batching import TokenBudget
from tests import tiny


@pytest.mark.parametrize("seed", range(8))
def test_every_row_comes_once_within_the_budget(seed):
    lengths = np.random.default_rng(seed).integers(1, 30, (300, 1 + seed % 2))
    budget, multiple = 60 + 20 * seed, [1, 8][seed // 4]
    plan, rounded = TokenBudget(lengths, budget, seed, multiple), np.ceil(lengths / multiple) * multiple
    for epoch in range(3):
        batches = plan.batches(epoch)
        assert len(batches) == len(plan)
        assert sorted(row for batch in batches for row in batch) == list(range(300))
        assert max(len(batch) * rounded[batch].max(0).sum() for batch in batches) <= budget


def test_batches_follow_the_seed_and_change_with_the_epoch():
    lengths = np.random.default_rng(0).integers(5, 8, (200, 2))
    first, again, other = (TokenBudget(lengths, 80, seed) for seed in (1, 1, 2))
    assert first.batches(3) == again.batches(3) != other.batches(3)
    assert set(map(frozenset, first.batches(0))) != set(map(frozenset, first.batches(1)))


def test_a_row_over_the_budget_is_alone_and_reported(tmp_path, caplog):
    rows = [{"input_ids": [4] * length} for length in (3, 3, 40, 3)]
    trainer = tiny.trainer(tmp_path, tiny.model("gpt2"), rows, max_tokens_per_batch=12)
    assert sorted(batch["input_ids"].shape for batch in trainer.get_train_dataloader()) == [(1, 40), (3, 3)]
    assert "1 rows are longer" in caplog.text


def test_multi30k_batches_are_nearly_free_of_padding(real_data):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    sides = [(real_data / "multi30k" / f"train.{side}").read_text("utf-8").splitlines() for side in ("en", "de")]
    lengths = np.array([list(map(len, tokenizer(lines).input_ids)) for lines in sides]).T
    padded = sum(len(batch) * lengths[batch].max(0).sum() for batch in TokenBudget(lengths, 2048, 0).batches(0))
    assert lengths.sum() / padded > 0.96
