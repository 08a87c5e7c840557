import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from hf_calib import linear_smoothed_cross_entropy
from hf_calib.losses import head as head_module
from hf_calib.losses import head as products
from hf_calib.losses.head import LinearHead, logit_tiles
from hf_calib.losses.linear import fused_loss_sums
from tests.oracles import dense_loss

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(head_module, "_SMALLEST_BUDGET_BYTES", 1)
    monkeypatch.setattr(head_module, "_CPU_BLOCK_CLASSES", 64)


def problem(rows=50, width=16, classes=301, device="cpu", dtype=torch.float32):
    shapes = [(rows, width), (classes, width), (classes,)]
    leaves = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < 0.3, -100)
    return *leaves, labels.to(device)


def exact_logits(hidden, weight, bias):
    return F.linear(hidden.double(), weight.double(), bias.double())


def assert_same(loss, expected, leaves):
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves), rtol=1e-5, atol=1e-6
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.multiplications = self.largest = self.host_reads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        if name in ("mm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        self.host_reads += name in ("_local_scalar_dense", "nonzero", "is_nonzero")
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@devices
@pytest.mark.parametrize("seed", range(12))
def test_value_and_gradients_match_dense_targets(small_tiles, seed, device):
    torch.manual_seed(seed)
    hidden, weight, bias, labels = problem(int(torch.randint(5, 70, ())), device=device)
    smoothing, prior = [0.0, 0.1, 1.0][seed % 3], torch.rand(301).round(decimals=1) if seed % 2 else None
    loss = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=smoothing, prior=prior, bias=bias)
    expected = dense_loss(exact_logits(hidden, weight, bias), labels, smoothing, prior)
    assert_same(3 * loss, 3 * expected, [hidden, weight, bias])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_products_are_exact(monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    hidden, weight, bias, labels = problem(400, 64, 5000)
    assert products.prefers_onednn(hidden[labels != -100], weight[:2048])
    loss = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1, bias=bias)
    assert_same(loss, dense_loss(exact_logits(hidden, weight, bias), labels, 0.1), [hidden, weight, bias])


@devices
@pytest.mark.parametrize("cap", [None, 3.0])
def test_scale_cap_and_offset(small_tiles, cap, device):
    hidden, weight, bias, labels = problem(device=device)
    offset, prior = torch.randn(301, device=device, requires_grad=True), torch.rand(301).double().softmax(0)
    head = LinearHead(weight, bias, offset, 0.7, cap)
    logits = 0.7 * exact_logits(hidden, weight, bias)
    logits = (logits if cap is None else cap * (logits / cap).tanh()) + offset
    tiles = torch.cat([tile.clone() for tile, _ in logit_tiles(hidden, labels, head, hidden.dtype)])
    torch.testing.assert_close(tiles, logits.float())
    sums, count = fused_loss_sums(hidden, head, labels, 0.2, prior), (labels != -100).sum()
    assert (sums.nll / count).item() == pytest.approx(dense_loss(logits, labels, 0).item(), rel=1e-5)
    assert_same(sums.loss / count, dense_loss(logits, labels, 0.2, prior), [hidden, weight, bias, offset])


def test_a_bias_may_rule_out_whole_blocks(small_tiles):
    hidden, weight, bias, labels = problem()
    labels = labels.clamp_max(99)
    masked = bias.masked_fill(torch.arange(301) >= 100, -math.inf)
    loss = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1, bias=masked)
    assert_same(loss, dense_loss(exact_logits(hidden, weight, bias)[:, :100], labels, 0.1), [hidden, weight, bias])


def test_backward_twice(small_tiles):
    hidden, weight, _, labels = problem()
    loss = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1)
    first = torch.autograd.grad(loss, [hidden, weight], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, [hidden, weight]), first)


@devices
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "loss_scale"), [(torch.bfloat16, 1), (torch.float16, 1024)])
def test_low_precision_errs_no_more_than_the_plain_loss(small_tiles, dtype, loss_scale, autocast, device):
    hidden, weight, bias, labels = problem(300, device=device, dtype=torch.float32 if autocast else dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        fused = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1, bias=bias)
        plain = F.cross_entropy(F.linear(hidden, weight, bias).float(), labels, label_smoothing=0.1)
    exact = dense_loss(exact_logits(hidden, weight, bias), labels, 0.1)
    assert fused.dtype == torch.float32
    gradients = [torch.autograd.grad(loss_scale * loss, [hidden, weight, bias]) for loss in (fused, plain, exact)]
    for ours, theirs, truth in zip(*gradients, strict=True):
        assert (ours.double() - truth).norm() <= 1.5 * (theirs.double() - truth).norm()


@pytest.mark.parametrize(("frozen", "products_needed"), [(False, 3), (True, 2)])
def test_only_real_targets_are_projected(small_tiles, frozen, products_needed):
    hidden, weight, _, labels = problem(200)
    with Recorder() as recorder:
        linear_smoothed_cross_entropy(hidden, weight.requires_grad_(not frozen), labels, smoothing=0.1).backward()
    assert recorder.multiplications == products_needed * int((labels != -100).sum()) * weight.numel()
    assert recorder.largest <= weight.numel()


def test_reads_by_the_host_do_not_grow_with_the_tiles(small_tiles):
    reads = []
    for rows in (10, 200):
        hidden, weight, _, labels = problem(rows)
        with Recorder() as recorder:
            linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1).backward()
        reads.append(recorder.host_reads)
    assert reads[0] == reads[1] > 0


@needs_gpu
def test_gpu_memory_is_flat_in_tokens():
    peaks = []
    for rows in (2048, 20480):
        hidden, weight, _, labels = problem(rows, 64, 100_000, "cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1).backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 1.3 * peaks[0]


def test_shapes_are_checked():
    hidden, weight, bias, labels = problem()
    with pytest.raises(ValueError, match=r"\[classes, width\]"):
        linear_smoothed_cross_entropy(hidden, weight.T, labels, smoothing=0.1)
    with pytest.raises(ValueError, match="bias has shape"):
        linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1, bias=bias[:1])
