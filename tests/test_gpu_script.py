import json
import os
import subprocess
import sys

import pytest

from tests.launching import ROOT

pytestmark = pytest.mark.slow
SHAPE = "16 × 8 × 130"


def results_of(folder, parts, environment):
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--tiny", "--output", folder / "results.json"]
    subprocess.run([*command, "--quick", "--only", *parts.split()], check=True, env=os.environ | environment)
    return json.loads((folder / "results.json").read_text())


def test_each_kind_of_part_runs_at_tiny_sizes(tmp_path):
    results = results_of(tmp_path, "tests kernel loss marian small-vit generation", {})
    assert results["tests"]["passed"] and results["tests"]["summary"][-1].startswith("1 passed")
    assert results["kernel"]["torch.float32"]["agrees"] and results["kernel"]["torch.float16"]["agrees"]
    assert results["loss"][f"{SHAPE}: hf_calib, uniform"]["ms"] > 0 and "not_run" in results["loss"][f"{SHAPE}: Liger"]
    assert all(results[part]["hf_calib"]["times_stock_speed"] > 0 for part in ("marian", "small-vit", "generation"))


def test_the_loss_needs_only_torch_and_triton(tmp_path):
    absent = ("transformers", "datasets", "accelerate", "lazy_loader", "scipy", "sklearn", "tabulate")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    results = results_of(tmp_path, "kernel loss generation", {"PYTHONPATH": str(tmp_path), "TORCHDYNAMO_DISABLE": "1"})
    assert results["kernel"]["torch.float32"]["agrees"] and results["loss"][f"{SHAPE}: hf_calib, uniform"]["ms"] > 0
    assert "transformers" in results["generation"]["hf_calib"]["not_run"]
