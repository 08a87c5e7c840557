import numpy as np
import pytest
import torch

from hf_calib.calibration.repairs import Repair
from hf_calib.modeling.generation import generate_scored
from hf_calib.modeling.search import top_k
from tests import tiny


@pytest.mark.parametrize("width", [100, 5000, 8191])
def test_top_k_is_torchs(width):
    values = torch.randn(7, width)
    values[0, -1] = 9
    torch.testing.assert_close(top_k(values, 8), tuple(values.topk(8)))


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1},
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 0.6, "early_stopping": "never"},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "min_length": 4},
        {"num_beams": 2, "repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 2},
    ],
)
def test_it_finds_what_the_stock_search_finds(family, options):
    """Three end tokens and large weights make the rows end at different steps."""
    model, ends = tiny.model(family).eval(), [5, 9, 12]
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.4 * torch.randn_like(weight))
    batch = tiny.tokenizer().pad(
        [{"input_ids": row["input_ids"]} for row in tiny.rows(family, 24)], return_tensors="pt"
    )
    options = options | {"max_length": 14, "eos_token_id": ends, "forced_eos_token_id": None}
    found = generate_scored(model, dict(batch), options, tiny.PAD, Repair())
    for ours, stock in zip(found, model.generate(**batch, **options)[:, 1:].numpy(), strict=True):
        length = next(iter(np.flatnonzero(np.isin(stock, ends)) + 1), len(stock))
        assert ours.tokens.tolist() == stock[:length].tolist()
        assert ours.hit_limit == (stock[length - 1] not in ends)


def test_an_end_that_was_forced_counts_as_the_limit():
    model = tiny.model("marian", eos_token_id=0, forced_eos_token_id=0).eval()
    (cut,) = generate_scored(
        model, {"input_ids": torch.tensor([[5, 6]])}, {"max_length": 5, "min_length": 4}, 1, Repair()
    )
    assert (cut.tokens[-1], len(cut.tokens), cut.hit_limit) == (0, 4, True)
