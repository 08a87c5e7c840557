"""Every recipe, and the commands that run a model, on a device that refuses what a real one would."""

import json
import logging

import pandas as pd
import pytest
import torch
from transformers import TrainingArguments

from hf_calib.cli import main
from tests.pretend_device import DEVICE, pretend_device
from tests.recipes.sharded_runs import RECIPES, write_data

QUICK = "--disable_tqdm --max_steps 3 --save_steps 2 --save_strategy steps --per_device_eval_batch_size 32"
IMAGES = "--train_file {0}/images --test_file {0}/images --max_diagnostic_samples 6"
COMMANDS = {
    "translate": f"{RECIPES['t5']} --model_name_or_path {{0}}/marian --num_beams 2 --desmooth",
    "language-model": f"{RECIPES['llama']} --model_name_or_path {{0}}/llama --use_lora --fold_calibration",
    "classify-text": "classify-text --train_file {1}/train.csv --model_name_or_path {1}/base --repair vector "
    "--fold_calibration",
    "classify-images": f"classify-images {IMAGES} --model_name_or_path {{0}}/vit --head_temperature auto --macs ",
    "distill": f"distill {IMAGES} --teacher_name_or_path {{0}}/vit --model_name_or_path {{0}}/vit",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("recipe", COMMANDS)
def test_a_recipe_gives_what_it_gives_on_the_cpu(data, tickets, tmp_path, recipe):
    command = f"{COMMANDS[recipe].format(data, tickets)} {QUICK} --output_dir"
    main([*command.split(), str(tmp_path / "cpu"), "--use_cpu"])
    with pretend_device() as device:
        main([*command.split(), str(tmp_path / "device")])
    expected, found = (json.loads((tmp_path / name / "all_results.json").read_text()) for name in ("cpu", "device"))
    assert device.reads and found.keys() == expected.keys()
    for name in (name for name in expected if name.endswith(("_nll", "temperature", "sensitivity", "linearity"))):
        assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)


def test_predict_gives_what_it_gives_on_the_cpu(classify, tickets, tmp_path, monkeypatch):
    run = classify("--repair vector")
    main(f"predict {run} {tickets}/test.csv --output {tmp_path}/cpu.csv".split())
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: DEVICE)
    with pretend_device() as device:
        main(f"predict {run} {tickets}/test.csv --output {tmp_path}/device.csv".split())
    assert device.reads
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "device.csv"), pd.read_csv(tmp_path / "cpu.csv"))


def test_with_two_gpus_visible_it_uses_one_and_names_the_command(data, tmp_path, monkeypatch, caplog):
    find_devices = TrainingArguments.__post_init__

    def with_two_gpus(args):
        find_devices(args)
        args._n_gpu = 2

    monkeypatch.setattr(TrainingArguments, "__post_init__", with_two_gpus)
    monkeypatch.setattr("sys.orig_argv", ["python", "recipes/translate.py", "--hub_token", "secret", "--seed", "1"])
    command = f"{RECIPES['t5'].format(data)} --model_name_or_path {data}/t5 {QUICK} --use_cpu --output_dir {tmp_path}"
    with caplog.at_level(logging.INFO, "hf_calib"):
        main(command.split())
    assert "accelerate launch --multi_gpu --num_processes=2 recipes/translate.py --seed 1\n" in caplog.text
    assert "Using the fused loss" in caplog.text
