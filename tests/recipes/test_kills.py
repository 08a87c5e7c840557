"""Kills at random moments of a recipe, an export and a prediction lose nothing."""

import multiprocessing
import os
import random
import signal
import sys
from itertools import count

import pytest

from hf_calib.cli import main


def killed_at(moment, number, words):
    """Run a command in a fork, and signal it at its `moment`-th file operation or seeding. Returns how many it had."""
    reached = multiprocessing.get_context("fork").Value("q", 0, lock=False)

    def command():
        events = count(1)

        def watch(event, arguments):
            writes = (
                event == "open" and "w" in str(arguments[1]) and str(words[-1]).rpartition("/")[0] in str(arguments[0])
            )
            if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "step"):
                reached.value = next(events)
                if reached.value == moment:
                    os.kill(os.getpid(), number)

        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda *given: sys.audit("step"))
        sys.addaudithook(watch)
        main(list(map(str, words)))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(200)
    process.kill()
    assert process.exitcode in ((-number, 128 + number) if moment else (0,))
    return reached.value


def contents(folder, *names):
    return [(folder / name).read_bytes() for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_fifty_kills(tickets, tmp_path, seed):
    from hf_calib.recipes import classify_text  # noqa: F401

    from hf_calib.cli import models  # noqa: F401

    files = f"--train_file {tickets}/train.csv --test_file {tickets}/test.csv --max_predict_samples 20"
    flags = f"{files} --model_name_or_path {tickets}/base --use_cpu --disable_tqdm --eval_strategy no --max_steps 12"
    flags += (
        " --save_steps 3 --save_total_limit 1 --learning_rate 0.02 --label_smoothing_factor 0.1 --smoothing_schedule "
        "auto"
    )
    whole, kept = tmp_path / "whole", ("model.safetensors", "calibration.json")
    commands = {
        "train": lambda place: [
            "classify-text",
            *flags.split(),
            "--repair",
            "temperature",
            "--resume_from_checkpoint",
            "--output_dir",
            place / "run",
        ],
        "export": lambda place: ["export", whole / "run", "--overwrite", place / "exported"],
        "predict": lambda place: [
            "predict",
            whole / "run",
            tickets / "test.csv",
            "--overwrite",
            "--output",
            place / "out.csv",
        ],
    }
    moments, draw = {name: killed_at(0, 0, words(whole)) for name, words in commands.items()}, random.Random(seed)
    for trial, name in enumerate(["train"] * 30 + ["export"] * 12 + ["predict"] * 8):
        place = tmp_path / str(trial)
        (place / "run").mkdir(parents=True)
        (place / "run" / "notes.txt").write_text("mine")
        killed_at(
            draw.randint(1, moments[name] - 3 * (name != "predict")),
            draw.choice([signal.SIGKILL, signal.SIGTERM]),
            commands[name](place),
        )
        outputs = {
            "train": [f"run/{each}" for each in kept],
            "export": [f"exported/{each}" for each in kept],
            "predict": ["out.csv"],
        }[name]
        if name != "train" and (place / outputs[0].partition("/")[0]).exists():
            assert contents(place, *outputs) == contents(whole, *outputs)
        killed_at(0, 0, commands[name](place))
        assert contents(place, *outputs) == contents(whole, *outputs)
        assert (place / "run" / "notes.txt").read_text() == "mine"
