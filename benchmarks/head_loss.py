"""Time and memory of the output layer and the loss, forward and backward.

    python benchmarks/head_loss.py [--rounds 7]
    python benchmarks/head_loss.py --plot docs/memory.png

TRL joins in where it is installed, and so do Liger and Cut Cross-Entropy on a GPU. Without one, the GPU's shape is
counted and not timed.
"""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from counting import counts_table
from measuring import DEVICE, MIB, hardware, median_seconds, peak_extra_mib
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from hf_calib import linear_smoothed_cross_entropy
from hf_calib.reporting.tables import text_table

SMOOTHING = 0.1
# Tokens, width, vocabulary, share of padding, type.
SHAPES = [(2048, 768, 50_257, 0.0, torch.float32), (2048, 512, 32_128, 0.4, torch.float32)]
GPU_SHAPE = (8192, 2304, 256_000, 0.0, torch.bfloat16)
OURS, STOCK = "hf_calib, uniform", "stock smoother"


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, label_smoothing=SMOOTHING)


def contenders(tokens: int, width: int, classes: int, padding: float, dtype: torch.dtype) -> dict[str, Callable]:
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
    weight = (torch.randn(classes, width, device=DEVICE, dtype=dtype) / width**0.5).requires_grad_()
    real = torch.randperm(tokens, device=DEVICE) >= padding * tokens
    labels = torch.randint(classes, (tokens,), device=DEVICE).masked_fill(~real, -100)
    unigram, compiled = 1 / torch.arange(1, classes + 1), torch.compile(plain_loss, dynamic=False)
    ours = partial(linear_smoothed_cross_entropy, hidden, weight, labels, smoothing=SMOOTHING)
    losses = {
        OURS: ours,
        "hf_calib, unigram": partial(ours, prior=unigram),
        STOCK: lambda: LabelSmoother(SMOOTHING)({"logits": F.linear(hidden, weight)}, labels),
        "F.cross_entropy": lambda: plain_loss(hidden, weight, labels),
        "the same, compiled, real targets": lambda: compiled(hidden[real], weight, labels[real]),
    }
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy (no smoothing)"] = partial(
            F.linear_cross_entropy, hidden, weight, labels, options=options
        )
    with suppress(ImportError):
        from trl.kernels.chunked_logprob import ChunkedLogProbFunction

        # As TRL's trainers call it: on the real targets, at temperature 1, in chunks of 32,768 classes.
        losses["TRL chunked (no smoothing)"] = lambda: (
            -ChunkedLogProbFunction.apply(
                hidden[real], weight, None, labels[real], 1.0, 32768, None, 1.0, (), None, None
            )[0].mean()
        )
    if DEVICE == "cuda":
        with suppress(ImportError):
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            for name, sums in (("Liger", None), ("Liger, summing in float32 as we do", torch.float32)):
                liger = LigerFusedLinearCrossEntropyLoss(label_smoothing=SMOOTHING, accum_dtype=sums)
                losses[name] = partial(liger, weight, hidden, labels)
        with suppress(ImportError):
            from cut_cross_entropy import linear_cross_entropy

            if dtype != torch.float32:
                losses["Cut Cross-Entropy (no smoothing)"] = partial(linear_cross_entropy, hidden, weight, labels)

    @torch.no_grad()
    def bare_products() -> object:
        rows = hidden[real]
        logits = rows @ weight.T
        return logits @ weight, logits.T @ rows

    runs = {name: lambda loss=loss: torch.autograd.grad(loss(), [hidden, weight]) for name, loss in losses.items()}
    return runs | {"three bare products, real targets": bare_products}


def fits(name: str, run: Callable) -> bool:
    try:
        run()
    except torch.OutOfMemoryError:
        print(f"{name} does not fit the device's memory.")
        return False
    return True


def compare(rounds: int) -> None:
    for shape in SHAPES + [GPU_SHAPE] * (DEVICE == "cuda"):
        runs = {name: run for name, run in contenders(*shape).items() if fits(name, run)}
        seconds = median_seconds(runs, rounds, warm_up=False)
        print("\n{:,} tokens × {}, vocabulary {:,}, {:.0%} padding, {}".format(*shape))
        rows = [
            [name, f"{time:.3f}", f"{time / seconds[OURS]:.2f}", f"{peak_extra_mib(runs[name]):,.0f}"]
            for name, time in seconds.items()
        ]
        print(text_table([["", "seconds", "× ours", "peak extra MiB"], *rows]), flush=True)
    tokens, width, classes, _, dtype = GPU_SHAPE
    print(f"\nCounted, not timed: {tokens:,} tokens × {width}, vocabulary {classes:,}, {dtype}")
    print(counts_table(tokens, width, classes, dtype, SMOOTHING))


def memory_against_tokens(picture: str) -> None:
    from matplotlib.figure import Figure

    width, counts = 256, [512, 1024, 2048, 5120, 10_240, 20_480]
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes, rows = figure.subplots(), []
    for classes, style in ((32_128, "-"), (256_000, "--")):
        # The stock loss holds four copies of the logits; past this size they would not fit a small machine.
        sizes = {OURS: counts, STOCK: [tokens for tokens in counts if tokens * classes < 7e8]}
        for (name, fitting), colour in zip(sizes.items(), ("tab:blue", "tab:red"), strict=True):
            peaks = [peak_extra_mib(contenders(tokens, width, classes, 0, torch.float32)[name]) for tokens in fitting]
            axes.loglog(
                fitting, peaks, style, marker="o", color=colour, label=f"{name.split(',')[0]}, vocabulary {classes:,}"
            )
            for tokens, peak in zip(fitting, peaks, strict=True):
                working = peak - 4 * width * (classes + tokens) / MIB
                rows.append([name, f"{classes:,}", f"{tokens:,}", f"{peak:,.0f}", f"{working:,.0f}"])
    axes.set(xlabel="target tokens", ylabel="peak extra memory (MiB)", title=f"Head and loss, width {width}, float32")
    axes.set_xticks(counts, [f"{tokens:,}" for tokens in counts])
    axes.set_yticks([100, 300, 1000, 3000, 10_000], ["100", "300", "1,000", "3,000", "10,000"])
    axes.minorticks_off()
    figure.legend(fontsize="small", loc="outside lower center", ncols=2, handlelength=4)
    figure.savefig(picture, dpi=110)
    print(text_table([["", "vocabulary", "tokens", "peak extra MiB", "without the gradients"], *rows]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", help="measure memory against tokens, and save the picture here")
    flags = parser.parse_args()
    print(hardware())
    memory_against_tokens(flags.plot) if flags.plot else compare(flags.rounds)
