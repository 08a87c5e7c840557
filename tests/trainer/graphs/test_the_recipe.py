import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launching import ROOT, on_two_ranks


@pytest.mark.slow
def test_all_of_multi30k_replays_on_two_ranks_as_on_one_and_exports(real_data, tmp_path, say):
    data = real_data / "multi30k"
    command = [Path(__file__).with_name("with_pretend_cuda.py"), ROOT / "recipes" / "translate.py"]
    command += f"--train_file {data}/train --validation_file {data}/val --test_file {data}/test2016".split()
    command += ["--from_scratch", "--hidden_size=32", "--num_layers=1", "--vocab_size=1000", "--dropout=0", "--use_cpu"]
    command += ["--max_steps=32", "--max_eval_samples=60", "--max_predict_samples=20", "--generation_max_length=8"]
    command += ["--optim=sgd", "--learning_rate=0.5"]  # Adam would magnify the rounding of gradients that are near 0.
    two = on_two_ranks(*command, "--output_dir", tmp_path / "two")
    one = subprocess.run(
        [sys.executable, *command, "--gradient_accumulation_steps=2", "--output_dir", tmp_path / "one"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    for done in (one, two):
        assert "29,000 for training" in done.stderr and "passes     replayed from CUDA graphs" in done.stderr
        assert "goes on with no CUDA graphs" not in done.stderr
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    say("export", tmp_path / "two", tmp_path / "model")
    figures = json.loads((tmp_path / "model" / "all_results.json").read_text())
    assert figures["test_nll"] < json.loads((tmp_path / "two" / "all_results.json").read_text())["before_nll"]
