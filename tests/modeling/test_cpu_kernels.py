import copy

import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_calib.losses import head as products
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_linear_layers_match_float64(monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    model = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 96, bias=False))
    exact, inputs = copy.deepcopy(model).double(), torch.randn(200, 3, 128).transpose(0, 1).requires_grad_()
    with fast_cpu_kernels(model):
        outputs = model(inputs)
        found = torch.autograd.grad(outputs.square().mean(), [inputs, *model.parameters()])
    assert "Product" in outputs.grad_fn.name()
    expected = torch.autograd.grad(exact(inputs.double()).square().mean(), [inputs, *exact.parameters()])
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_has_its_rate_and_scale_and_follows_the_seed(rate):
    layer, ones = nn.Dropout(rate), torch.ones(501, 301)
    with fast_cpu_kernels(layer):
        first, second = layer(ones), layer(ones)
        torch.manual_seed(0)
        assert torch.equal(layer(ones), first)
        assert torch.equal(layer.eval()(ones), ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert binomtest(int((first == 0).sum()), first.numel(), rate).pvalue > 1e-3
    assert binomtest(int(((first == 0) & (second == 0)).sum()), first.numel(), rate**2).pvalue > 1e-3


def test_checkpointing_draws_the_same_mask_again():
    layer, ones = nn.Dropout(0.5), torch.ones(300, 300, requires_grad=True)
    with fast_cpu_kernels(layer):
        outputs = checkpoint(layer, ones, use_reentrant=False)
        outputs.sum().backward()
    assert torch.equal(ones.grad, outputs)
