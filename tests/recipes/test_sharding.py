"""FSDP2 and DeepSpeed on two CPU ranks, through the real recipes and the shipped configurations."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers

from hf_calib.cli import main
from tests.launching import ROOT, on_two_machines, on_two_ranks
from tests.recipes import sharded_runs

pytestmark = pytest.mark.slow
USUAL = ("t5", "llama", "vit")
WITH_TEMPERATURE = ("temperature", "adapted", "kept")
MODES = {
    "FSDP2": ("fsdp2.yaml", "", (*USUAL, "bart", "marian", "bert")),
    "ZeRO-1": ("deepspeed.yaml", "--zero_stage 1", USUAL),
    "ZeRO-2": ("deepspeed.yaml", "", USUAL),
    "ZeRO-3": ("deepspeed.yaml", "--zero_stage 3", USUAL),
    "ZeRO-3 on loading": ("multi_gpu.yaml", "", USUAL),
}
# Given to the recipe itself, it has the weights partitioned as they are loaded.
PARTITIONING = {
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "stage3_param_persistence_threshold": 0,
    },
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sharded_runs.write_data(tmp_path_factory.mktemp("data"))


def weights_in(folder):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.state_dict()


def figures_in(folder):
    results = json.loads((folder / "all_results.json").read_text())
    names = ("before_nll", "eval_nll", "test_nll", "test_tokens", "test_repaired_nll", "temperature", "test_chrf")
    names += ("test_sensitivity", "corruption_nll", "head_temperature")
    return {name: results[name] for name in names if name in results}


def one_process(data, family):
    if not (alone := data / f"{family}-alone").exists():
        sharded_runs.run(data, family, alone, "--use_cpu")
        main(["export", str(alone), f"{alone}-exported"])
    trained = weights_in(f"{alone}-exported" if family in WITH_TEMPERATURE else alone)
    before = {name: old for name, old in weights_in(data / family).items() if not name.startswith("classifier")}
    assert max((trained[name] - old).abs().max() for name, old in before.items()) > 1e-3
    return alone


def assert_same_weights(run, expected):
    """With so large an epsilon, Adam steps in proportion to the gradient, so equal weights mean equal gradients."""
    torch.testing.assert_close(weights_in(run), weights_in(expected), rtol=1e-5, atol=2e-6)


def on_sharded_ranks(data, tmp_path, mode, families):
    configuration, launch_flags, _ = MODES[mode]
    if "ZeRO" in mode and find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    launcher, flags = f"--config_file {ROOT}/recipes/accelerate/{configuration} --mixed_precision no {launch_flags}", []
    if configuration == "multi_gpu.yaml":
        (tmp_path / "zero.json").write_text(json.dumps(PARTITIONING))
        flags = ["--deepspeed", tmp_path / "zero.json"]
    return on_two_ranks(sharded_runs.__file__, data, tmp_path, ",".join(families), *flags, launcher=launcher)


@pytest.mark.parametrize("mode", ["FSDP2", "ZeRO-2", "ZeRO-3", "ZeRO-3 on loading"])
def test_a_head_temperature_on_sharded_ranks_equals_one_process(data, tmp_path, mode, monkeypatch):
    # Only an unsharded run can go back to its start.
    monkeypatch.setattr("hf_calib.recipe.heads._fallback_to_the_start", lambda *_: None)
    on_sharded_ranks(data, tmp_path, mode, WITH_TEMPERATURE)
    for family in WITH_TEMPERATURE:
        alone = one_process(data, family)
        for run in (tmp_path / family, tmp_path / f"{family}-resumed"):
            # Under FSDP2, a head that knows nothing is replaced before it is first measured.
            found, wanted = (figures_in(each) | {"before_nll": 0} for each in (run, alone))
            assert found == pytest.approx(wanted, rel=1e-3)
            main(["export", str(run), f"{run}-exported"])
            expected = weights_in(f"{alone}-exported")
            torch.testing.assert_close(weights_in(f"{run}-exported"), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_two_sharded_ranks_equal_one_process(data, tmp_path, mode):
    families = MODES[mode][-1]
    done = on_sharded_ranks(data, tmp_path, mode, families)
    choices = [line for line in done.stderr.splitlines() if "fused loss" in line]
    assert choices and [line for line in choices if "Using the fused loss" not in line] == []
    for family in families:
        alone = one_process(data, family)
        assert ("corruption_nll" in figures_in(alone)) == (family == "vit")
        for run in (tmp_path / family, tmp_path / f"{family}-resumed"):
            assert_same_weights(run, alone)
            assert figures_in(run) == pytest.approx(figures_in(alone), rel=1e-4)
        main(["export", str(tmp_path / family), str(exported := tmp_path / f"{family}-exported")])
        torch.testing.assert_close(weights_in(exported), weights_in(f"{alone}-exported"), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("share_a_disk", [False, True])
def test_two_machines_equal_one_process(data, tmp_path, share_a_disk):
    folders = [tmp_path / "first", tmp_path / ("first" if share_a_disk else "second")]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    flags = ["--use_cpu", "--save_on_each_node", str(share_a_disk)]  # The wrong choice, in either case.
    done = on_two_machines(sharded_runs.__file__, data, "runs", "llama", *flags, folders=folders)
    assert ("only the first one saves" if share_a_disk else "each of them keeps its own checkpoints") in done.stderr
    for folder in folders:
        assert_same_weights(folder / "runs/llama-resumed", one_process(data, "llama"))
        assert not list(folder.rglob("_saving"))
