"""The host's work in a replayed step, timed without a GPU.

    python benchmarks/host_work.py [--cases t5-small small-vit] [--workers 1]

The tests' stand-in captures the step of a model with the real layers and batches, and its replays then do nothing. The
model is narrow, so that clipping, which a GPU would do, takes next to no time. What a GPU adds is the launches
themselves: of two graphs, and of some dozens of small kernels.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gpu_training import CASES, Stopwatch, trainer_of
from measuring import hardware
from transformers import TrainerCallback

from hf_calib.reporting.tables import text_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.pretend_cuda import pretend_cuda

WARM_UP, TIMED_STEPS = 1300, 1000  # After two epochs, every shape has its graph.
# The host's work depends on the number of layers and the batches, and not on these.
NARROW = {"d_model": 16, "d_ff": 16, "d_kv": 2, "hidden_size": 24, "vocab_size": 130, "intermediate_size": 16}
NARROW |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}


class StopComputing(TrainerCallback):
    """Once the first replay has been checked."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._cuda.computes = False


def ms_a_step(name: str, workers: int) -> float:
    case = CASES[name]
    case = replace(case, config=case.config | NARROW, steps=(WARM_UP, TIMED_STEPS))
    settings: dict[str, Any] = {"dataloader_num_workers": workers, "max_steps": sum(case.steps)}
    settings["dataloader_persistent_workers"] = workers > 0
    with tempfile.TemporaryDirectory() as folder, pretend_cuda() as cuda:
        trainer = trainer_of(case, "hf_calib", folder, tiny=False, **settings)
        stopwatch = Stopwatch(trainer, WARM_UP)
        trainer.add_callback(StopComputing(cuda))
        trainer.train()
    assert trainer.uses_cuda_graphs
    return 1000 * (stopwatch.times[1] - stopwatch.times[0]) / TIMED_STEPS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["t5-small", "marian", "small-vit"])
    parser.add_argument("--workers", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    rows = [[name, f"{ms_a_step(name, flags.workers):.2f}"] for name in flags.cases]
    print(hardware())
    print(text_table([["model", "ms a step"], *rows]))
