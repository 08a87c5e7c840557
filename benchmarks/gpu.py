"""Test and time the product on this machine's GPU, and write one small file that holds nothing of yours.

    make gpu                                    # or: python benchmarks/gpu.py
    python benchmarks/gpu.py --only tests loss  # some parts; --quick leaves out whatever must be compiled
    python benchmarks/gpu.py --tiny             # the same steps at tiny sizes, also without a GPU

It downloads nothing. The kernel and the loss need only torch and Triton, and the recipe needs Multi30k in the folder
that HF_CALIB_DATA names. Each arm runs in a process of its own, under a time limit, and whatever is absent, fails or
takes too long is reported as not run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECONDS_AN_ARM = 480
PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "trl", "cut-cross-entropy")
# Tokens, width and words: of T5, Marian, GPT-2, NLLB, Qwen, Llama and Gemma 2.
LOSS_SHAPES = (
    (8192, 512, 32_128),
    (8192, 512, 58_101),
    (8192, 768, 50_257),
    (4096, 1024, 256_206),
    (8192, 896, 151_936),
    (8192, 2048, 128_256),
    (8192, 2304, 256_000),
)
ARMS_OF_SMALL_MODELS = ("stock", "hf_calib", "hf_calib, no graphs", "stock, compiled")
# Each part's arms. The first is what the others' speed is compared with. Liger and TRL serve only the Llama.
PARTS = {
    "tests": ("",),
    "kernel": ("",),
    "loss": ("", "compiled"),
    **dict.fromkeys(("t5-small", "marian", "small-vit", "dinov2-small"), ARMS_OF_SMALL_MODELS),
    "llama-1b": ("stock", "hf_calib", "hf_calib with Liger", "Liger, ε = 0", "TRL, ε = 0", "stock, compiled"),
    "generation": ("stock", "hf_calib"),
    "recipe": ("",),
}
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

    from hf_calib.losses import accelerated, head
    from hf_calib.losses.linear import swept_sums

    rows, width, classes = (12, 4, 130) if tiny else (2048, 512, 50_257)
    accelerated._USUAL_TILE_BYTES = 1
    torch.manual_seed(0)
    labels = torch.randint(classes, (rows,), device=DEVICE)
    # Triton's interpreter has no bfloat16.
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")):
        hidden = torch.randn(rows, width, device=DEVICE).to(dtype).requires_grad_()
        weight = (torch.randn(classes, width, device=DEVICE) / width**0.5).to(dtype).requires_grad_()
        loss = swept_sums(hidden, head.LinearHead(weight), labels, 0.1, None, accelerated.KernelSweep)[0]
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


def loss(tiny: bool, compiled: bool) -> Results:
    """In bfloat16, under autocast from a float32 weight as in training. The last shape's weight is bfloat16."""
    import torch
    from measuring import DEVICE, median_seconds, peak_extra_mib
    from rival_losses import BARE, COMPILED, CUT, LIGER, OURS, PADDED, contenders

    from hf_calib.losses.accelerated import can_use_kernel
    from hf_calib.losses.head import LinearHead

    dtype = torch.float32 if tiny else torch.bfloat16
    for shape in [(16, 8, 130)] if tiny else LOSS_SHAPES:
        title = "{:,} × {:,} × {:,}".format(*shape)
        runs = contenders(*shape, 0.0, dtype, has_master_weight=not tiny and shape != LOSS_SHAPES[-1])
        if not compiled:
            yield f"{title}: uses_kernel", can_use_kernel(LinearHead(torch.empty(shape[2], 1, device=DEVICE)), dtype)
        for name in (COMPILED,) if compiled else (OURS, BARE, *LIGER, CUT, "F.cross_entropy"):
            try:
                if name not in runs:
                    raise ImportError("It is not installed, or needs a GPU.")
                seconds = median_seconds({name: runs[name], PADDED: runs[PADDED]}, rounds=7)
                figures = {"ms": 1000 * seconds[name], "times_the_padded_products": seconds[name] / seconds[PADDED]}
                yield f"{title}: {name}", figures | {"peak_extra_mib": peak_extra_mib(runs[name])}
            except Exception as error:
                yield f"{title}: {name}", not_run(error)


def tests(tiny: bool) -> Results:
    """Those that are marked `gpu`. Without one, they run on its stand-in and in Triton's interpreter."""
    chosen = ["-k", "test_the_optimiser_is_replayed"] if tiny else []
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *chosen, "tests/losses", "tests/trainer/graphs"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"HF_CALIB_TEST_GPU": "1"}, capture_output=True, text=True
    )
    lines = done.stdout.splitlines() or done.stderr.splitlines()
    yield "passed", done.returncode == 0
    yield "summary", [line.partition(" - ")[0] for line in lines if line.startswith(("FAILED", "ERROR"))] + lines[-1:]


def recipe(tiny: bool) -> Results:
    """The whole command, from the start of Python to the report."""
    data = Path(os.environ.get("HF_CALIB_DATA", ""), "multi30k").resolve()
    if not data.is_dir():
        raise FileNotFoundError("HF_CALIB_DATA names no folder with multi30k in it.")
    flags = "--from_scratch"
    if tiny:
        flags += " --max_steps 1 --max_train_samples 50 --max_eval_samples 4 --max_predict_samples 4 --hidden_size 16"
    files = [
        f"--{flag}_file={data / name}"
        for flag, name in (("train", "train"), ("validation", "val"), ("test", "test2016"))
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "recipes" / "translate.py", *flags.split(), *files, "--output_dir", folder]
        start = time.perf_counter()
        if status := subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).returncode:
            sys.exit(status)  # Its own last words say why.
        yield "seconds", time.perf_counter() - start
        figures = json.loads(Path(folder, "all_results.json").read_text("utf-8"))
    yield from ((name, figures[name]) for name in ("train_runtime", "test_bleu", "test_nll"))


def results_of(part: str, arm: str, tiny: bool) -> Results:
    if part == "loss":
        return loss(tiny, compiled=bool(arm))
    if not arm:
        return {"tests": tests, "kernel": kernel, "recipe": recipe}[part](tiny)
    from gpu_training import generation, training

    return iter((generation(arm, tiny) if part == "generation" else training(part, arm, tiny)).items())


def run_here(part: str, arm: str, tiny: bool) -> None:
    sys.path.insert(0, str(ROOT))
    if find_spec("lazy_loader") is None:  # The package's own __init__ needs it, and the losses do not.
        sys.modules["hf_calib"] = types.ModuleType("hf_calib")
        sys.modules["hf_calib"].__path__ = [str(ROOT / "hf_calib")]
    for name, result in results_of(part, arm, tiny):
        print(f"\n{MARK}{json.dumps({name: result})}", flush=True)


def run_apart(part: str, arm: str, tiny: bool, has_gpu: bool) -> dict[str, Any]:
    """What it had printed counts, even if it then fails."""
    command = [sys.executable, __file__, "--part", part, "--arm", arm, *["--tiny"] * tiny]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"CUDA_VISIBLE_DEVICES": first_gpu} if has_gpu else {"TRITON_INTERPRET": "1"}
    settings["HF_HUB_OFFLINE"] = "1"
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS_AN_ARM, env=os.environ | settings)
        printed, results = done.stdout, not_run(done.stderr.decode(errors="replace")) if done.returncode else {}
    except subprocess.TimeoutExpired as late:
        printed, results = late.stdout or b"", not_run(f"The rest took longer than {SECONDS_AN_ARM} s.")
    for line in printed.decode(errors="replace").splitlines():
        results |= json.loads(line.removeprefix(MARK)) if line.startswith(MARK) else {}
    return results


def version_of(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.part:
        return run_here(flags.part, flags.arm, flags.tiny)
    if flags.output.exists():
        sys.exit(f"{flags.output} exists. Move it, or give --output another name.")
    from measuring import DEVICE, hardware

    if DEVICE != "cuda" and not flags.tiny:
        sys.exit("This Python's torch finds no GPU. Run `make gpu PYTHON=...` with one that does, or add --tiny.")
    results: dict[str, Any] = {
        "device": hardware(),
        "tiny": flags.tiny,
        "versions": {name: version_of(name) for name in PACKAGES},
    }
    for part in flags.only:
        arms = results[part] = {}
        for arm in (arm for arm in PARTS[part] if not (flags.quick and "compiled" in arm)):
            found = run_apart(part, arm, flags.tiny, DEVICE == "cuda")
            arms |= {arm: found} if arm else found
            if "per_second" in found and "per_second" in arms["stock"]:
                found["times_stock_speed"] = found["per_second"] / arms["stock"]["per_second"]
            flags.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
            print(f"{part} {arm}: {json.dumps(found, indent=1)}", flush=True)
    print(f"Wrote {flags.output}.")
    if "tests" in results and not results["tests"].get("passed"):
        sys.exit("The tests did not pass on this GPU.")
    return None


if __name__ == "__main__":
    main()
