"""Check and time the loss on this machine's GPU, and write one small file that holds nothing of yours.

    make gpu                             # or: python benchmarks/gpu.py
    python benchmarks/gpu.py --tiny      # the same steps at tiny sizes, also without a GPU

The kernel and the loss need only torch and Triton. Each part runs in a process of its own, under a time limit, and
whatever is absent, fails or takes too long is reported as not run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECONDS = {"kernel": 70, "loss": 240, "step": 140}
PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "cut-cross-entropy")
MARK = "result: "

Results = Iterator[tuple[str, Any]]


def not_run(reason: object) -> dict[str, str]:
    lines = str(reason).replace(str(ROOT), ".").replace(str(Path.home()), "~").strip().splitlines()
    return {"not_run": lines[-1][:200] if lines else repr(reason)}


def kernel(tiny: bool) -> Results:
    """The relative errors against float64, over several tiles."""
    import torch
    import torch.nn.functional as F
    from measuring import DEVICE

    from hf_calib.losses import head
    from hf_calib.losses.accelerated import KernelSweep
    from hf_calib.losses.linear import swept_sums

    rows, width, classes = (12, 4, 130) if tiny else (2048, 512, 50_257)
    head._SMALLEST_BUDGET_BYTES = 1
    torch.manual_seed(0)
    labels = torch.randint(classes, (rows,), device=DEVICE)
    # Triton's interpreter has no bfloat16.
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")):
        hidden = torch.randn(rows, width, device=DEVICE).to(dtype).requires_grad_()
        weight = (torch.randn(classes, width, device=DEVICE) / width**0.5).to(dtype).requires_grad_()
        loss = swept_sums(hidden, head.LinearHead(weight), labels, 0.1, None, KernelSweep)[0]
        exact = [values.detach().double().requires_grad_() for values in (hidden, weight)]
        wanted = F.cross_entropy(F.linear(*exact), labels, label_smoothing=0.1, reduction="sum")
        pairs = zip(
            ("loss", "input_gradient", "weight_gradient"),
            (loss, *torch.autograd.grad(loss, [hidden, weight])),
            (wanted, *torch.autograd.grad(wanted, exact)),
            strict=True,
        )
        errors = {name: ((found - right).norm() / right.norm()).item() for name, found, right in pairs}
        yield (
            str(dtype),
            errors | {"agrees": all(each < max(1e-5, 2 * torch.finfo(dtype).eps) for each in errors.values())},
        )


def loss(tiny: bool) -> Results:
    """The compiled loss comes last, since compiling may use up the time."""
    import torch
    from measuring import DEVICE, median_seconds, peak_extra_mib
    from rival_losses import BARE, COMPILED, CUT, GPU_SHAPE, LIGER, OURS, contenders

    from hf_calib.losses.accelerated import can_use_kernel
    from hf_calib.losses.head import LinearHead

    shape = (16, 8, 130, 0.0, torch.float32) if tiny else GPU_SHAPE
    yield "shape", [*shape[:3], str(shape[4])]
    yield "uses_kernel", can_use_kernel(LinearHead(torch.empty(shape[2], 1, device=DEVICE)), shape[4])
    runs = contenders(*shape)
    for name in (OURS, *LIGER, CUT, "F.cross_entropy", COMPILED):
        try:
            if name not in runs:
                raise ImportError("It is not installed, or needs a GPU.")
            seconds = median_seconds({name: runs[name], BARE: runs[BARE]}, rounds=7)
            figures = {"ms": 1000 * seconds[name], "times_the_bare_products": seconds[name] / seconds[BARE]}
            yield name, figures | {"peak_extra_mib": peak_extra_mib(runs[name])}
        except Exception as error:
            yield name, not_run(error)


def step(tiny: bool) -> Results:
    """A Llama with random weights, so that nothing is downloaded."""
    import torch
    from measuring import DEVICE, MIB, now
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback

    from hf_calib import CalibArguments, CalibTrainer

    width, classes, rows, length = (16, 130, 2, 8) if tiny else (1024, 128_256, 4, 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 1 if tiny else 8}
    config, stock = LlamaConfig(vocab_size=classes, num_attention_heads=8, **sizes), None
    data = [{"input_ids": each, "labels": each} for each in torch.randint(classes, (12 * rows, length))]

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(now())

    for name, kind in (("stock", Trainer), ("hf_calib", CalibTrainer)):
        times: list[float] = []
        with tempfile.TemporaryDirectory() as folder:
            settings = {"per_device_train_batch_size": rows, "num_train_epochs": 1, "save_strategy": "no"}
            has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            args = CalibArguments(
                folder, label_smoothing_factor=0.1, bf16=has_bf16, use_cpu=DEVICE == "cpu", **settings
            )
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            try:
                kind(AutoModelForCausalLM.from_config(config), args, train_dataset=data, callbacks=[Clock]).train()
            except torch.OutOfMemoryError as error:
                yield name, not_run(error)
                continue
        seconds = float(torch.tensor(times[2:], dtype=torch.float64).diff().median())
        stock = seconds if name == "stock" else stock
        peak = torch.cuda.max_memory_allocated() / MIB if DEVICE == "cuda" else None
        yield name, {"ms": 1000 * seconds, "times_stock_speed": stock and stock / seconds, "peak_mib": peak}


PARTS: dict[str, Callable[[bool], Results]] = {"kernel": kernel, "loss": loss, "step": step}


def run_here(part: str, tiny: bool) -> None:
    sys.path.insert(0, str(ROOT))
    if find_spec("lazy_loader") is None:  # The package's own __init__ needs it, and the losses do not.
        sys.modules["hf_calib"] = types.ModuleType("hf_calib")
        sys.modules["hf_calib"].__path__ = [str(ROOT / "hf_calib")]
    for name, result in PARTS[part](tiny):
        print(f"\n{MARK}{json.dumps({name: result})}", flush=True)


def run_apart(part: str, tiny: bool, has_gpu: bool) -> dict[str, Any]:
    """What it had printed counts, even if it then fails."""
    command = [sys.executable, __file__, "--part", part, *["--tiny"] * tiny]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"CUDA_VISIBLE_DEVICES": first_gpu} if has_gpu else {"TRITON_INTERPRET": "1"}
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS[part], env=os.environ | settings)
        printed, results = done.stdout, not_run(done.stderr.decode(errors="replace")) if done.returncode else {}
    except subprocess.TimeoutExpired as late:
        printed, results = late.stdout or b"", not_run(f"The rest took longer than {SECONDS[part]} s.")
    for line in printed.decode(errors="replace").splitlines():
        results |= json.loads(line.removeprefix(MARK)) if line.startswith(MARK) else {}
    return results


def version_of(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.part:
        return run_here(flags.part, flags.tiny)
    if flags.output.exists():
        sys.exit(f"{flags.output} exists. Move it, or give --output another name.")
    from measuring import DEVICE, hardware

    if DEVICE != "cuda" and not flags.tiny:
        sys.exit("This Python's torch finds no GPU. Run `make gpu PYTHON=...` with one that does, or add --tiny.")
    results = {"device": hardware(), "tiny": flags.tiny, "versions": {name: version_of(name) for name in PACKAGES}}
    for part in PARTS:
        results[part] = run_apart(part, flags.tiny, DEVICE == "cuda")
        flags.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        print(f"{part}: {json.dumps(results[part], indent=1)}", flush=True)
    return print(f"Wrote {flags.output}.")


if __name__ == "__main__":
    main()
