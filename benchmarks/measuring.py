"""Interleaved timing and peak memory, for all benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 1 << 20


def hardware() -> str:
    cpu = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "CPU")
    cpu += f" with {torch.backends.cpu.get_cpu_capability()}"
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{cpu}, {torch.get_num_threads()} threads"
    return f"{device}; torch {torch.__version__}"


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(runs: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True) -> dict[str, float]:
    """Each round runs every contender once, so that a slow minute of the machine hits them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + warm_up):
        for name, run in runs.items():
            start = now()
            run()
            seconds[name].append(now() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def peak_extra_mib(run: Callable[[], object]) -> float:
    """The most that PyTorch's allocator holds during `run`, beyond what it held before."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) / MIB
