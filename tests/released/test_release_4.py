"""Release de37046: its runs, checkpoints, exports and predictions open whole, for every kind of task."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.released.programs import output_of
from tests.released.programs_4 import CHECKPOINT, RUNS, TRAINED, predictions_of, write_inputs
from tests.released.test_programs import assert_holds

STORED = Path(__file__).parents[1] / "fixtures" / "release_4"
OUTPUTS = json.loads((STORED / "outputs.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with contextlib.chdir(shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "runs")):
        write_inputs()
        yield


def assert_same_weights(folder, released, but=()):
    weights = [load_file(next(Path(each).glob("*model.safetensors"))) for each in (folder, released)]
    kept = [{name: values for name, values in each.items() if not name.endswith(but)} for each in weights]
    torch.testing.assert_close(*kept, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_and_its_export_predict_as_they_did(run):
    for model in (run, f"{run}_export"):
        assert_holds(predictions_of(model, run), OUTPUTS[f"predict {model}"])


@pytest.mark.parametrize("run", RUNS)
def test_stored_predictions_give_the_released_report(run):
    assert_holds(json.loads(output_of(f"report {run} --json")), OUTPUTS[f"report {run}"])


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_exports_as_it_did(run):
    output_of(f"export {run} new_{run}_export")
    assert_same_weights(f"new_{run}_export", f"{run}_export")
    assert_holds(predictions_of(f"new_{run}_export", run), OUTPUTS[f"predict {run}_export"])


@pytest.mark.slow
@pytest.mark.parametrize("run", TRAINED)
@pytest.mark.parametrize("resumes", [True, False], ids=["resumed", "anew"])
def test_a_recipe_ends_with_the_released_weights(run, resumes):
    new = f"{run}_{'resumed' if resumes else 'anew'}"
    if resumes:
        shutil.copytree(f"{run}/{CHECKPOINT}", f"{new}/{CHECKPOINT}")
    output_of(f"{RUNS[run][0]} --output_dir {new} --resume_from_checkpoint {resumes}")
    # Their gradient is zero in theory, so Adam moves them by the processor's rounding: a key's bias, and the one that
    # BatchNorm takes out again, which is then folded into the head's.
    noise = ("key.bias", "k_proj.bias", *("vit.layernorm.bias", "classifier.bias") * (run == "images"))
    assert_same_weights(new, run, but=noise)
