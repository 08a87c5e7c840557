import math

import pytest
import torch
import torch.nn.functional as F

from hf_calib import linear_smoothed_cross_entropy, smoothed_cross_entropy
from hf_calib.losses.priors import unigram_prior
from tests.oracles import dense_loss


def through_identity_head(logits, labels, **options):
    return linear_smoothed_cross_entropy(logits, torch.eye(logits.shape[-1], dtype=logits.dtype), labels, **options)


both_losses = pytest.mark.parametrize("loss_of", [smoothed_cross_entropy, through_identity_head])


@both_losses
def test_worked_example(loss_of):
    logits = torch.randn(1, 5, requires_grad=True)
    loss_of(logits, torch.tensor([2]), smoothing=0.1).backward()
    torch.testing.assert_close(logits.softmax(-1) - logits.grad, torch.tensor([[0.02, 0.02, 0.92, 0.02, 0.02]]))


@both_losses
def test_uniform_prior_is_pytorchs(loss_of):
    logits, labels = torch.randn(9, 7), torch.randint(7, (9,))
    expected = F.cross_entropy(logits, labels, label_smoothing=0.3)
    torch.testing.assert_close(loss_of(logits, labels, smoothing=0.3), expected)


@pytest.mark.parametrize("seed", range(12))
def test_value_and_gradient_match_dense_targets(seed):
    torch.manual_seed(seed)
    logits = (5 * torch.randn(3, 6, 11)).requires_grad_()
    labels = torch.randint(11, (3, 6)).masked_fill(torch.rand(3, 6) < 0.3, -100)
    smoothing, prior = [0.0, 0.1, 1.0][seed % 3], torch.rand(11).round(decimals=1) if seed % 2 else None
    loss = smoothed_cross_entropy(logits, labels, smoothing=smoothing, prior=prior)
    expected = dense_loss(logits, labels, smoothing, prior)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


@both_losses
def test_fully_masked_batch_is_zero_with_zero_gradient(loss_of):
    logits = torch.randn(2, 3, 5, requires_grad=True)
    loss = loss_of(logits, torch.full((2, 3), -100), smoothing=0.1)
    loss.backward()
    assert loss.item() == 0
    assert not logits.grad.any()


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min])
def test_classes_that_are_ruled_out_get_no_smoothing(lowest):
    possible, labels, prior = torch.randn(4, 5), torch.randint(5, (4,)), torch.rand(7)
    logits = F.pad(possible, (0, 2), value=lowest).requires_grad_()
    loss = smoothed_cross_entropy(logits, labels, smoothing=0.2, prior=prior)
    loss.backward()
    assert loss.item() == pytest.approx(dense_loss(possible, labels, 0.2, prior[:5]).item(), rel=1e-6)
    assert logits.grad.isfinite().all()


@both_losses
def test_float16_sums_do_not_overflow(loss_of):
    logits, labels = (8 * torch.randn(8192, 64)).half(), torch.randint(64, (8192,))
    expected = dense_loss(logits, labels, 0.1).item()
    assert loss_of(logits, labels, smoothing=0.1).item() == pytest.approx(expected, rel=1e-5)


@both_losses
@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, -1], {}, "Label -1 is outside"),
        ([0, 3], {}, "Label 3 is outside"),
        ([0.0, 1.0], {}, "whole class numbers"),
        ([0, 1, 2], {}, "do not fit"),
        ([0, 1], {"smoothing": -0.1}, r"\[0, 1\]"),
        ([0, 1], {"smoothing": 1.5}, r"\[0, 1\]"),
        ([0, 1], {"smoothing": math.nan}, r"\[0, 1\]"),
        ([0, 1], {"prior": torch.ones(4)}, "length 4"),
        ([0, 1], {"prior": torch.ones(3, 1)}, "shape"),
        ([0, 1], {"prior": torch.tensor([1, -1, 1])}, "negative at class 1"),
        ([0, 1], {"prior": torch.tensor([1, 1, math.nan])}, "not finite at class 2"),
        ([0, 1], {"prior": torch.zeros(3)}, "zero everywhere"),
    ],
)
def test_bad_input_is_named(loss_of, labels, options, message):
    with pytest.raises(ValueError, match=message):
        loss_of(torch.randn(2, 3), torch.tensor(labels), **{"smoothing": 0.1, **options})


def test_unigram_prior_adds_flattens_and_excludes():
    prior = unigram_prior(torch.tensor([99, 3, 8, 0]), pseudo_count=1, exponent=0.5, excluded=[0])
    assert prior.tolist() == pytest.approx([0, 2 / 6, 3 / 6, 1 / 6])
