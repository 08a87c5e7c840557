import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss

from hf_calib import CalibrationMeter
from tests.oracles import hard_label_metrics


def measured(logits, labels):
    meter = CalibrationMeter()
    meter.update(logits, labels)
    return meter


def test_agrees_with_scikit_learn_and_scipy():
    logits, labels = 2 * torch.randn(500, 6, dtype=torch.float64), torch.randint(6, (500,))
    probs, result = logits.softmax(-1).numpy(), measured(logits, labels).compute()
    assert result["nll"] == pytest.approx(log_loss(labels, probs))
    assert result["brier"] == pytest.approx(brier_score_loss(labels, probs))
    assert result["accuracy"] == pytest.approx(accuracy_score(labels, probs.argmax(1)))
    assert result["entropy"] == pytest.approx(entropy(probs, axis=1).mean())


@pytest.mark.parametrize("seed", range(5))
def test_batching_and_merging_change_nothing(seed):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(40, 7, 9)
    labels = torch.randint(9, (40, 7)).masked_fill(torch.rand(40, 7) < 0.3, -100)
    merged = CalibrationMeter()
    for part in zip(logits.split(3 * seed + 1), labels.split(3 * seed + 1), strict=True):
        merged.merge(measured(*part))
    assert merged.compute() == pytest.approx(hard_label_metrics(logits, labels), rel=1e-5)


def test_bins_are_closed_on_the_right():
    # 0.2 closes the third of 15 bins. In the fourth, its error would cancel against that of 0.25.
    logits = torch.tensor([[0.0] * 5, [0.0] * 4 + [-math.inf]])
    assert measured(logits, torch.tensor([0, 1])).compute()["ece"] == pytest.approx((0.8 + 0.25) / 2)


def test_full_confidence_shares_the_last_bin():
    logits = torch.tensor([[200.0, 0.0], [math.log(19), 0.0]])
    assert measured(logits, torch.tensor([1, 0])).compute()["ece"] == pytest.approx((1.95 - 1) / 2)


def test_ruled_out_classes_change_nothing():
    logits, labels = torch.randn(30, 4), torch.randint(4, (30,))
    padded = F.pad(logits, (0, 3), value=-math.inf)
    assert measured(padded, labels).compute() == pytest.approx(hard_label_metrics(logits, labels), rel=1e-5)


def test_state_does_not_grow_or_drift():
    logits, labels = torch.tensor([[0.0, math.log(7 / 3)]]).expand(200_000, 2), torch.arange(200_000) % 2
    meter = measured(logits, labels)
    size = len(pickle.dumps(meter))
    for _ in range(15):
        meter.update(logits, labels)
    assert len(pickle.dumps(meter)) <= size + 16
    assert meter.compute()["ece"] == pytest.approx(0.2, abs=1e-7)


def test_no_targets_and_nan_logits_give_no_numbers():
    empty = measured(torch.randn(2, 3), torch.tensor([-100, -100])).compute()
    broken = measured(torch.tensor([[0.0, math.nan], [0.0, 1.0]]), torch.tensor([1, 1])).compute()
    assert (empty.pop("tokens"), broken.pop("tokens")) == (0, 2)
    assert all(math.isnan(value) for value in [*empty.values(), *broken.values()])


def test_merging_needs_equal_bins():
    with pytest.raises(ValueError, match="15 and 10 bins"):
        CalibrationMeter().merge(CalibrationMeter(10))


def test_vgg_on_cifar10(real_data):
    saved = np.load(real_data / "logits" / "cifar10_vgg_probs.npz")
    result = measured(np.log(saved["probs"]), saved["labels"]).compute()
    assert [result[name] for name in ("accuracy", "ece", "nll")] == pytest.approx([0.9359, 0.03978, 0.257065], abs=2e-6)
