"""Start real processes: two CPU ranks under `accelerate launch`, or a fork of this one."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _started(command, launcher, port, folder=None):
    words = f"-m accelerate.commands.launch {launcher} --num_processes 2 --main_process_ip 127.0.0.1"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": str(ROOT),
    }
    return subprocess.run(
        [sys.executable, *words.split(), "--main_process_port", str(port), *map(str, command)],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=900,
    )


def _free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def on_two_ranks(*command, check=True, launcher="--multi_gpu"):
    done = _started(command, f"{launcher} --num_machines 1", _free_port())
    assert not check or done.returncode == 0, first_failure(done.stderr)
    return done


def on_two_machines(*command, folders):
    """Two launchers on this one, each in its own working folder. Returns the first one's output."""
    port, launcher = _free_port(), "--multi_gpu --num_machines 2 --rdzv_backend static --same_network"
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(_started, command, f"{launcher} --machine_rank {rank}", port, folder)
            for rank, folder in enumerate(folders)
        ]
    assert all(run.result().returncode == 0 for run in runs), [first_failure(run.result().stderr) for run in runs]
    return runs[0].result()


def exit_code_of_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def first_failure(log):
    """The ranks' own output, without the launcher's traceback."""
    return log.partition('Traceback (most recent call last):\n  File "<frozen runpy>"')[0][-9000:]
