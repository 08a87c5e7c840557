import copy

import pytest
import torch.nn.functional as F

from hf_calib.modeling import cpu_kernels as first_token
from tests import tiny


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(first_token, "_SMALLEST_WEIGHT", 0)


@pytest.mark.parametrize(("family", "layers"), [("bert", 3), ("vit", 3), ("dinov2", 0), ("swin", 0), ("llama", 0)])
def test_the_gradients_are_those_of_the_whole_model(tmp_path, family, layers):
    """DINOv2 and Swin average over positions, and a decoder reads its last."""
    if family in ("bert", "llama"):
        model = tiny.model(family, "SequenceClassification", num_labels=3, num_hidden_layers=2)
        rows = [row | {"labels": number % 3} for number, row in enumerate(tiny.rows(family))]
        rows[0] |= {"input_ids": [5], "attention_mask": [1]}  # Its last token is its first.
        settings = {}
    else:
        model, rows, settings = tiny.classifier(family, size=16), tiny.images(size=16), {"processing_class": None}
        for module in model.modules():
            module.drop_prob = 0.0
    exact = copy.deepcopy(model).double()
    trainer, found = tiny.trained_gradients(tmp_path, model, rows, **settings)
    assert len(trainer._first_token_layers) == layers
    batch = dict(trainer.data_collator(rows))
    labels = batch.pop("labels")
    batch = {name: values.double() if values.is_floating_point() else values for name, values in batch.items()}
    expected = tiny.expected_gradients(exact, F.cross_entropy(exact(**batch).logits, labels))
    tiny.assert_same_gradients(found, expected)


def test_a_head_of_zeros_does_not_hide_that_every_position_is_read():
    model = tiny.classifier("dinov2")
    model.classifier.weight.data.zero_()
    assert first_token.first_token_layers(model, {"pixel_values": tiny.images(1)[0]["pixel_values"][None]}) == []
