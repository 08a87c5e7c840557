"""The meter beside torchmetrics and netcal, where those are installed, and the report at scale.

    python benchmarks/meter.py [--rows 20000000] [--rounds 3]

Each contender starts from logits. The meter also computes NLL, Brier score and entropy; the others compute ECE alone.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from measuring import hardware, median_seconds, now, peak_extra_mib

from hf_calib import CalibrationMeter
from hf_calib.reporting.tables import text_table

CLASSES, BATCH = 10, 100_000


def meters(rows: int, rounds: int) -> None:
    torch.manual_seed(0)
    true = 2 * torch.randn(BATCH, CLASSES)
    logits, labels = 2 * true, torch.distributions.Categorical(logits=true).sample()
    # One batch again and again, so that the exact ECE is that batch's, in float64.
    confidence, predicted = logits.double().softmax(1).max(1)
    bins = (confidence * 15).ceil().long()
    exact, batches = (
        float(bins.bincount(confidence - (predicted == labels).double()).abs().sum() / BATCH),
        range(rows // BATCH),
    )

    def ours() -> float:
        meter = CalibrationMeter()
        for _ in batches:
            meter.update(logits, labels)
        return meter.compute()["ece"]

    runs = {"hf_calib": ours}
    with suppress(ImportError):
        from torchmetrics.classification import MulticlassCalibrationError

        def with_torchmetrics() -> float:
            metric = MulticlassCalibrationError(CLASSES, n_bins=15)
            for _ in batches:
                metric.update(logits, labels)
            return float(metric.compute())

        runs["torchmetrics"] = with_torchmetrics
    with suppress(ImportError):
        from netcal.metrics import ECE

        runs["netcal"] = lambda: ECE(15).measure(
            torch.cat([logits.softmax(1) for _ in batches]).numpy(), labels.repeat(len(batches)).numpy()
        )
    errors: dict[str, float] = {}
    seconds = median_seconds(
        {name: lambda name=name: errors.update({name: abs(runs[name]() - exact)}) for name in runs},
        rounds,
        warm_up=False,
    )
    table = [
        [
            name,
            f"{time:.1f}",
            f"{time / seconds['hf_calib']:.2f}",
            f"{errors[name]:.1e}",
            f"{peak_extra_mib(runs[name]):,.0f}",
        ]
        for name, time in seconds.items()
    ]
    print(
        text_table(
            [[f"{rows:,} rows, {CLASSES} classes", "seconds", "× ours", "error of ECE", "peak MiB in PyTorch"], *table]
        )
    )


def command(*words: object) -> tuple[float, float]:
    """Seconds, and peak resident MiB as Linux counts it."""
    script = (
        "import sys, atexit, hf_calib.cli; atexit.register(lambda: "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])); hf_calib.cli.main()"
    )
    start = now()
    done = subprocess.run([sys.executable, "-c", script, *map(str, words)], capture_output=True, check=True)
    return now() - start, int(done.stdout.split()[-1]) / 1024


def reports() -> None:
    generator, table = np.random.default_rng(0), [["hf-calib --help", *command("--help")]]
    with tempfile.TemporaryDirectory() as folder:
        for rows in (250_000, 1_000_000):
            path, probability = Path(folder, "rows.csv"), generator.random(rows)
            columns = np.stack([generator.random(rows) < probability**1.3, probability], axis=1)
            np.savetxt(path, columns, ("%d", "%.8f"), ",", header="label,probability", comments="")
            table.append([f"hf-calib report, {rows:,} binary rows", *command("report", path)])
            probs = generator.dirichlet(np.full(10, 0.1), rows)
            labels = (probs**0.7 / generator.exponential(size=probs.shape)).argmax(1)
            header = ",".join(["label", "site", *(f"prob_{label}" for label in range(10))])
            columns = np.column_stack([labels, generator.integers(5, size=rows), probs])
            np.savetxt(path, columns, ["%d", "%d", *["%.6f"] * 10], ",", header=header, comments="")
            asked = ("--validation", path, "--max_error", 0.2, "--coverage", 0.9, "--by", "site")
            table.append([f"with every decision, 2 × {rows:,} rows of 10 classes", *command("report", path, *asked)])
    print(
        text_table(
            [
                ["", "seconds", "peak resident MiB"],
                *([name, f"{time:.2f}", f"{peak:,.0f}"] for name, time, peak in table),
            ]
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print(hardware())
    meters(flags.rows, flags.rounds)
    reports()
