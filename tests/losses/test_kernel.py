"""The Triton kernel: on a GPU where there is one, and otherwise in Triton's interpreter."""

import itertools
import logging
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from hf_calib import linear_smoothed_cross_entropy
from hf_calib.losses import accelerated
from hf_calib.losses.accelerated import KernelSweep
from hf_calib.losses.head import LinearHead, Sweep, TiledHead
from hf_calib.losses.linear import fused_loss_sums, swept_sums
from hf_calib.metrics.meter import HeadInput, TargetScorer
from tests import tiny
from tests.launching import ROOT
from tests.oracles import dense_loss, hard_label_metrics, two_way_divergence

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Sends the CPU's work to the kernel too, and lists the rows of each launch."""
    monkeypatch.setattr(accelerated, "KERNEL_DEVICES", (DEVICE,))
    rows, launch = [], KernelSweep.launch
    monkeypatch.setattr(KernelSweep, "launch", lambda self, *args: rows.append(len(args[0])) or launch(self, *args))
    accelerated.kernel_agrees.cache_clear()
    yield rows
    accelerated.kernel_agrees.cache_clear()


def problem(rows, classes, dtype=torch.float32, width=8):
    leaves = [torch.randn(shape) for shape in [(rows, width), (classes, width), (classes,), (classes,)]]
    labels = torch.randint(classes, (rows,))
    labels[:3] = torch.tensor([0, classes - 1, -100])
    return [leaf.to(DEVICE, dtype).requires_grad_() for leaf in leaves], labels.to(DEVICE)


def exact_logits(hidden, weight, bias=None, offset=None, scale=1.0, cap=None):
    logits = scale * F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    logits = logits if cap is None else cap * (logits / cap).tanh()
    return logits if offset is None else logits + offset.double()


def mean_loss(hidden, head, labels, smoothing, prior=None):
    prior = None if prior is None else prior / prior.sum()
    return fused_loss_sums(hidden, head, labels, smoothing, prior).loss / (labels != -100).sum()


def assert_close_in_norm(loss, expected, leaves, tolerance):
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    found, wanted = (torch.autograd.grad(3 * each, leaves) for each in (loss, expected))
    for one, other in zip(found, wanted, strict=True):
        assert (one.double() - other).norm() <= tolerance * other.double().norm()


@pytest.mark.parametrize("seed", range(12))
def test_value_and_gradients_match_float64(monkeypatch, launches, seed):
    monkeypatch.setattr(accelerated, "_USUAL_TILE_BYTES", 1)
    monkeypatch.setattr(accelerated, "_LARGEST_BLOCK", 512)
    torch.manual_seed(seed)
    classes = [2, 511, 513, 1301][seed % 4]
    (hidden, weight, bias, offset), labels = problem(10, classes)
    smoothing, prior = [0.0, 0.1, 1.0][seed % 3], torch.rand(classes).round(decimals=1) + (classes == 2)
    head = [
        LinearHead(weight),
        LinearHead(weight, bias, offset, 0.5),
        LinearHead(weight, bias, offset.detach(), 2.0, 3.0),
        LinearHead(weight, cap=5000.0),
    ][seed // 3]
    leaves = [leaf for leaf in (hidden, *head[:3]) if leaf is not None and leaf.requires_grad]
    expected = dense_loss(exact_logits(hidden, *head), labels, smoothing, prior)
    assert_close_in_norm(mean_loss(hidden, head, labels, smoothing, prior), expected, leaves, 1e-5)

    assert len(launches) > 2  # One for its check, and several tiles.


@pytest.mark.parametrize("kind", [KernelSweep, Sweep])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_replayed_step_has_its_smoothing_in_a_tensor_and_keeps_its_ignored_rows(kind, smoothing):
    (hidden, weight, bias, offset), labels = problem(7, 301)
    labels[5], prior = -100, torch.rand(301).softmax(0)
    head = LinearHead(weight, bias, offset, 0.5)
    loss, nll = swept_sums(hidden, head, labels, torch.tensor(smoothing, device=DEVICE), prior, kind, len(labels))
    logits = exact_logits(hidden, *head)
    assert_close_in_norm(loss / 5, dense_loss(logits, labels, smoothing, prior), [hidden, *head[:3]], 1e-5)
    assert float(nll) / 5 == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)


@pytest.mark.parametrize("devices", [(DEVICE,), ()], ids=["kernel", "plain"])
@pytest.mark.parametrize("seed", range(6))
def test_two_dropout_passes_match_float64(monkeypatch, launches, devices, seed):
    monkeypatch.setattr(accelerated, "KERNEL_DEVICES", devices)
    monkeypatch.setattr(accelerated, "_LARGEST_BLOCK", 512)
    monkeypatch.setattr("hf_calib.losses.head._CPU_BLOCK_CLASSES", 500)
    torch.manual_seed(seed)
    classes, is_replayed = [3, 513, 1301][seed % 3], seed % 2
    (hidden, weight, bias, offset), labels = problem(14, classes)
    labels, prior = labels[:7].repeat_interleave(2), torch.rand(classes).softmax(0)
    head = [LinearHead(weight), LinearHead(weight, bias, offset, 0.5), LinearHead(weight, bias, cap=3.0)][seed // 2]
    smoothing, count = (torch.tensor(0.1, device=DEVICE), 14) if is_replayed else (0.1, None)
    loss, nll, label_loss, between = swept_sums(hidden, head, labels, smoothing, prior, None, count, rdrop_weight=2.5)

    logits = exact_logits(hidden, *head)
    expected = dense_loss(logits, labels, 0.1, prior), two_way_divergence(logits[::2], logits[1::2], labels[::2])
    leaves = [leaf for leaf in (hidden, *head[:3]) if leaf is not None]
    assert_close_in_norm(loss / 12, expected[0] + 2.5 * expected[1], leaves, 1e-5)
    wanted = [each.item() for each in (F.cross_entropy(logits, labels), *expected)]
    assert [float(each) / 12 for each in (nll, label_loss, between)] == pytest.approx(wanted, rel=1e-5)
    assert launches[2:] == [[6, 6], [8, 6]][is_replayed] * len(devices)  # No tile is larger than that of one pass.


@pytest.mark.parametrize("classes", [256, 301])
def test_every_product_has_a_vocabulary_that_is_a_multiple_of_128(classes):
    (hidden, weight, *_), labels = problem(6, classes)
    mean_loss(hidden, LinearHead(weight), labels, 0.1)  # The kernel's check has products of its own.
    with torch.profiler.profile(record_shapes=True) as profiled:
        mean_loss(hidden, LinearHead(weight), labels, 0.1).backward()
    products = [event.input_shapes for event in profiled.events() if event.name in ("aten::mm", "aten::addmm_")]
    sizes = {size for shapes in products for shape in shapes for size in shape}
    assert len(products) == 3 and sizes == {5, 8, math.ceil(classes / 128) * 128}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-4), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.slow
def test_256_000_words(launches, dtype, tolerance):
    """In float32 the error is that of the matrix product, which sums 256,000 terms."""
    (hidden, weight, bias, _), labels = problem(4, 256_000, dtype)
    prior = 1 / torch.arange(1, 256_001)
    loss = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=0.1, prior=prior, bias=bias)
    expected = dense_loss(exact_logits(hidden, weight, bias), labels, 0.1, prior)
    assert_close_in_norm(loss, expected, [hidden, weight, bias], tolerance)
    assert launches[-1] == 3


@pytest.mark.slow
def test_the_weights_gradient_is_summed_in_float32_over_many_tiles(monkeypatch, launches):
    """In bfloat16, a sum of 300 equal terms stops growing at 256."""
    monkeypatch.setattr(accelerated, "_USUAL_TILE_BYTES", 1)
    hidden = torch.ones(300, 1, dtype=torch.bfloat16, device=DEVICE)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    labels = torch.zeros(300, dtype=torch.int64, device=DEVICE)
    fused_loss_sums(hidden, LinearHead(weight), labels, 0.0, None).loss.backward()
    assert weight.grad.flatten().tolist() == [-150, 150] and launches[-300:] == [1] * 300


@pytest.mark.parametrize(("rows", "total"), [(16, torch.bfloat16), (17, torch.float32)])
def test_a_bfloat16_total_serves_up_to_four_tiles_and_a_frozen_head_has_none(monkeypatch, rows, total):
    monkeypatch.setattr(accelerated, "_USUAL_TILE_BYTES", 1)
    (hidden, weight, *_), labels = problem(rows, 128, torch.bfloat16, width=4)
    labels[2], head, prior = 1, LinearHead(weight), torch.full((128,), 1 / 128, device=DEVICE)
    trained, frozen = (
        KernelSweep(hidden, TiledHead(head, torch.bfloat16), 0.1, prior, [True, is_trained, False, False])
        for is_trained in (True, False)
    )
    assert trained.gradients[1].dtype == total and frozen.gradients[1] is None
    expected = dense_loss(exact_logits(hidden, weight), labels, 0.1)
    assert_close_in_norm(mean_loss(hidden, head, labels, 0.1), expected, [hidden, weight], 2e-2)


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_extreme_logits_and_classes_that_are_ruled_out(monkeypatch, launches, shift):
    monkeypatch.setattr(accelerated, "_LARGEST_BLOCK", 512)
    # Whole numbers, which float32 holds exactly. The first block has no possible class at all.
    hidden = torch.randint(-9, 9, (6, 8)).float().to(DEVICE).requires_grad_()
    weight = torch.randint(-9, 9, (1100, 8)).float().to(DEVICE).requires_grad_()
    offset = torch.full((1100,), shift, device=DEVICE)
    offset[:600] = -math.inf
    labels = torch.randint(600, 1100, (6,), device=DEVICE)
    expected = dense_loss(exact_logits(hidden, weight)[:, 600:], labels - 600, 0.1)
    assert_close_in_norm(
        mean_loss(hidden, LinearHead(weight, offset=offset), labels, 0.1), expected, [hidden, weight], 1e-5
    )
    assert launches[-1] == 6


def test_a_nan_is_not_hidden(launches):
    (hidden, weight, *_), labels = problem(4, 700)
    weight.data[345] = math.nan
    assert mean_loss(hidden, LinearHead(weight), labels, 0.0).isnan() and launches[-1] == 3


@pytest.mark.parametrize(("classes", "cap"), [(3, None), (1301, None), (1301, 4.0)])
def test_scores_match_float64(monkeypatch, launches, classes, cap):
    monkeypatch.setattr(accelerated, "_LARGEST_BLOCK", 512)
    (hidden, weight, bias, offset), labels = problem(9, classes)
    weight.data[-1], bias.data[-1], offset.data[-1] = weight[1], bias[1], offset[1]  # A tie goes to the first.
    hidden.data[4] = 3 * weight[1]
    head, labels, prior = LinearHead(weight, bias, offset, 0.7, cap), labels.clamp_min(0), torch.rand(classes)
    logits = exact_logits(hidden, *head).detach()
    with torch.no_grad():
        scores = HeadInput(hidden, labels, head, torch.float32).measured(TargetScorer(0.1, prior / prior.sum()))
    assert launches[-1] == 9 and torch.equal(scores.predicted, logits.argmax(1))
    for row in range(9):
        one = logits[row : row + 1], labels[row : row + 1]
        expected = hard_label_metrics(*one) | {"loss": float(dense_loss(*one, 0.1, prior))}
        for name in ("loss", "nll", "confidence", "brier", "entropy"):
            assert float(getattr(scores, name)[row]) == pytest.approx(expected[name], rel=1e-5, abs=2e-6)


def test_rows_that_start_past_two_to_the_31():
    """The rows lie far apart in memory that is otherwise never touched."""
    stride, classes = 1 << 30, 640
    products = torch.empty(2 * stride + classes, dtype=torch.float16, device=DEVICE).as_strided(
        (3, classes), (stride, 1)
    )
    logits = products.copy_(torch.randn(3, classes)).double().requires_grad_()
    labels, figures = torch.tensor([5, 0, 599], device=DEVICE), torch.empty(5, 3, device=DEVICE)
    prior = torch.full((classes,), 1 / classes, device=DEVICE)
    head = TiledHead(LinearHead(torch.empty(classes, 1, device=DEVICE)), torch.float16)
    sweep = KernelSweep(torch.empty(3, 1, device=DEVICE), head, 0.1, prior, [True, False, False, False])
    sweep.launch(products, labels, prior.new_ones(()), figures, torch.empty_like(labels))
    expected = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
    torch.testing.assert_close(figures[0], expected.float())
    torch.testing.assert_close(products.double(), torch.autograd.grad(expected.sum(), logits)[0], rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, caplog, fault):
    launch = KernelSweep.launch

    def faulty(self, products, *rest):
        if fault == "raises":
            raise RuntimeError("no compiler")
        launch(self, products, *rest)
        products *= 1.1

    monkeypatch.setattr(KernelSweep, "launch", faulty)
    (hidden, weight, *_), labels = problem(6, 40)
    with caplog.at_level(logging.WARNING, "hf_calib"):
        losses = [mean_loss(hidden, LinearHead(weight), labels, 0.1) for _ in range(2)]
    assert_close_in_norm(losses[1], dense_loss(exact_logits(hidden, weight), labels, 0.1), [hidden, weight], 1e-5)
    assert caplog.text.count("failed its check") == 1
    assert ("no compiler" if fault == "raises" else "the gradient of the input differs") in caplog.text


def test_without_triton_the_plain_path_runs(monkeypatch, launches):
    monkeypatch.setattr(accelerated, "find_spec", lambda name: None)
    (hidden, weight, *_), labels = problem(6, 40)
    expected = dense_loss(exact_logits(hidden, weight), labels, 0.1)
    assert_close_in_norm(mean_loss(hidden, LinearHead(weight), labels, 0.1), expected, [hidden, weight], 1e-5)
    assert not launches


@pytest.mark.parametrize(("family", "compiles"), [("t5", False), ("marian", False), ("gemma2", True), ("esm", False)])
@pytest.mark.slow
def test_the_trainer_trains_and_evaluates_through_it(tmp_path, launches, family, compiles):
    model, rows = tiny.model(family), tiny.rows(family, 3)
    logits, targets = tiny.logits_and_targets(model, rows)
    expected = tiny.expected_gradients(model, dense_loss(logits, targets, 0.1))
    settings = {"label_smoothing_factor": 0.1, "learning_rate": 0.0, "use_cpu": DEVICE == "cpu"}
    settings |= {"torch_compile_backend": "aot_eager", "tf32": False} if compiles else {}
    trainer, gradients = tiny.trained_gradients(tmp_path, model, rows, **settings)
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-5, check_device=False)
    metrics = trainer.evaluate(rows)
    for name, value in hard_label_metrics(logits.detach(), targets).items():
        assert metrics[f"eval_{name}"] == pytest.approx(value, rel=1e-4)
    assert launches[-3:] == [metrics["eval_tokens"], 4, metrics["eval_tokens"]]  # Its scores have a check too.


def compile_every_variant(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from hf_calib.losses.kernel import pair_kernel, row_kernel

    variants = itertools.product((row_kernel, pair_kernel), ("fp32", "bf16", "fp16"), *[(False, True)] * 3)
    for kernel, dtype, shifts, caps, gradient in variants:
        types = dict.fromkeys(
            ("prior", "smoothing", "gradient_scale", "figures", *("bias", "offset") * shifts), "*fp32"
        )
        types |= {"products": f"*{dtype}", "labels": "*i64", "predicted": "*i64"}
        types |= dict.fromkeys(("row_stride", "width", "num_classes", "figure_stride"), "i32")
        types |= dict.fromkeys(("scale", "rdrop_weight", *["cap"] * caps), "fp32")
        # The smallest block too, once for each type.
        for settings in map(accelerated.launch_settings, [256_000, 2] if shifts and caps and gradient else [256_000]):
            constants = {name: None for name in kernel.arg_names if name not in types}
            constants |= {"GRADIENT": gradient, "BLOCK": settings["BLOCK"]}
            signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, constants)
            built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": settings["num_warps"]})
            print(len(built.asm["cubin"]))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles(tmp_path, capability):
    program = f"from tests.losses.test_kernel import compile_every_variant; compile_every_variant({capability})"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    sizes = list(map(int, done.stdout.split()))
    assert len(sizes) == 54 and min(sizes) > 0
