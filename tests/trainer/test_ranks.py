import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hf_calib.trainer.trainer import CalibTrainer
from tests import tiny
from tests.launching import ROOT, on_two_ranks
from tests.trainer import late_threads, rank_scenarios


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_two_ranks(rank_scenarios.__file__, folder)
    return folder


@pytest.mark.parametrize("name", rank_scenarios.SCENARIOS)
def test_two_ranks_equal_one_process(two_ranks, tmp_path, name):
    expected = rank_scenarios.SCENARIOS[name](tmp_path)
    assert expected is not False
    if isinstance(expected, dict) and "fused" in expected:
        assert expected["fused"] == (name != "unfused")
    for rank in range(2):
        torch.testing.assert_close(torch.load(two_ranks / f"{name}.{rank}.pt"), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_ranks_exit_cleanly_on_a_busy_machine():
    done = on_two_ranks(late_threads.__file__, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(
    ("plugins", "gpus", "name"),
    [
        ({"fsdp_plugin": SimpleNamespace(fsdp_version=1)}, 1, "FSDP1"),
        ({}, 2, "accelerate launch"),
    ],
)
def test_untested_arrangements_are_not_fused(tmp_path, plugins, gpus, name):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"))
    trainer.accelerator, trainer.args._n_gpu = (
        SimpleNamespace(state=SimpleNamespace(**plugins), parallelism_config=None),
        gpus,
    )
    trainer.get_tp_size = trainer.get_cp_size = trainer.get_sp_size = lambda: 1
    assert name in trainer._setup.why_unfused


@pytest.mark.parametrize(("size", "name"), [("tp", "Tensor"), ("cp", "Context"), ("sp", "Sequence")])
def test_split_layers_and_sequences_are_refused(tmp_path, monkeypatch, size, name):
    monkeypatch.setattr(CalibTrainer, f"get_{size}_size", lambda _: 2)
    with pytest.raises(ValueError, match=f"{name} parallelism is not supported"):
        tiny.trainer(tmp_path, tiny.model("t5"))


@pytest.mark.parametrize("path", sorted(Path(ROOT, "recipes", "accelerate").iterdir()), ids=lambda path: path.name)
def test_accelerate_reads_the_shipped_configurations(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(path)).num_processes > 1
