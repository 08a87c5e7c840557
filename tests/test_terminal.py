import re
import subprocess
import sys

import pytest

from hf_calib import cli
from hf_calib.cli.commands import RECIPES
from hf_calib.modeling.loading import load_pretrained
from tests import tiny


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_help_fits_a_screen(recipe, capsys):
    with pytest.raises(SystemExit):
        cli.main([recipe, "--help"])
    assert 10 < len(capsys.readouterr().out.splitlines()) <= 55


def test_no_help_loads_torch():
    script = """
import contextlib, sys
from hf_calib import cli
from hf_calib.cli.commands import RECIPES
from hf_calib.cli.commands import _COMMANDS, RECIPES
for name in (*RECIPES, *_COMMANDS):
    with contextlib.suppress(SystemExit):
        cli.main([name, "--help"])
assert not {"torch", "scipy", "datasets"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("--help") >= 16


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("report a --max_eror 1", "--max_error"),
        ("repot a", "report"),
        ("translate --lerning_rate 1", "--learning_rate"),
    ],
)
def test_a_slip_gets_a_suggestion(words, meant, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(words.split())
    assert f"Did you mean {meant}?" in f"{stop.value}{capsys.readouterr().err}"


def test_a_piped_run_prints_a_plan_and_plain_lines(tickets, tmp_path):
    flags = f"--model_name_or_path {tickets}/base --train_file {tickets}/train.csv --output_dir {tmp_path} --use_cpu"
    command = [sys.executable, "-m", "hf_calib.cli", "classify-text", *flags.split()]
    printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout.decode()
    assert re.search(r"rows +210 for training, 90 for validation\n +device +cpu", printed)
    assert len(re.findall(r"step \d+ of \d+, validation: NLL", printed)) == 10
    assert not re.search(r"[\r\x1b{]|\[transformers\]", printed)


def test_weights_that_start_at_random_are_named(tmp_path, caplog):
    for part in (tiny.model("llama").base_model, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    load_pretrained(str(tmp_path), "causal", "float32")
    assert "such as lm_head.weight, so they start at random" in caplog.text
