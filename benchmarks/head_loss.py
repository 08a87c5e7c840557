"""Time and memory of the output layer and the loss, forward and backward.

    python benchmarks/head_loss.py [--rounds 7]
    python benchmarks/head_loss.py --plot memory.png

Liger and Cut Cross-Entropy join in on a GPU, where they are installed. Without one, the GPU's shape is counted and not
timed.
"""

import argparse
from collections.abc import Callable

import torch
from counting import counts_table
from measuring import DEVICE, MIB, hardware, median_seconds, peak_extra_mib
from rival_losses import GPU_SHAPE, OURS, SMOOTHING, STOCK, contenders

from hf_calib.reporting.tables import text_table

SHAPES = [(2048, 768, 50_257, 0.0, torch.float32), (2048, 512, 32_128, 0.4, torch.float32)]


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
