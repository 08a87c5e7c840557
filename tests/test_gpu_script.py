import json
import os
import subprocess
import sys

import pytest

from tests.launching import ROOT

pytestmark = pytest.mark.slow


def results_of(folder, environment):
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--tiny", "--output", folder / "results.json"]
    subprocess.run(command, check=True, env=os.environ | environment)
    return json.loads((folder / "results.json").read_text())


def test_every_part_runs_at_tiny_sizes(tmp_path):
    results = results_of(tmp_path, {})
    assert results["kernel"]["torch.float32"]["agrees"] and results["kernel"]["torch.float16"]["agrees"]
    assert results["loss"]["hf_calib, uniform"]["ms"] > 0 and results["step"]["hf_calib"]["times_stock_speed"] > 0
    assert "not_run" in results["loss"]["Liger"]


def test_the_loss_needs_only_torch_and_triton(tmp_path):
    absent = ("transformers", "datasets", "accelerate", "lazy_loader", "scipy", "sklearn", "tabulate")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    results = results_of(tmp_path, {"PYTHONPATH": str(tmp_path), "TORCHDYNAMO_DISABLE": "1"})
    assert results["kernel"]["torch.float32"]["agrees"] and results["loss"]["hf_calib, uniform"]["ms"] > 0
    assert "transformers" in results["step"]["not_run"]
