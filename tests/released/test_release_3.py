"""Release 9f54e97: its stored runs open whole, and the commands of its manual give what they gave."""

import contextlib
import inspect
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import hf_calib
from tests.released.programs import EXPORTED, QUERIES, RUNS, output_of, predictions_of, write_inputs
from tests.released.test_programs import assert_holds

STORED = Path(__file__).parents[1] / "fixtures" / "release_3"
OUTPUTS = json.loads((STORED / "outputs.json").read_text())
API = json.loads((Path(__file__).parent / "api.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with contextlib.chdir(shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "runs")):
        write_inputs()
        yield


def assert_same_weights(folder, released):
    torch.testing.assert_close(
        *(load_file(f"{each}/model.safetensors") for each in (folder, released)), rtol=2e-3, atol=2e-3
    )


def without(rows, *columns):
    return [{name: cell for name, cell in row.items() if name not in columns} for row in rows]


def keys_in(content, prefix=""):
    inner = (keys_in(value, f"{prefix}{key}/") for key, value in content.items() if isinstance(value, dict))
    return {prefix + key for key in content}.union(*inner)


@pytest.mark.parametrize("model", [*RUNS, *(f"{run}_export" for run in EXPORTED)])
def test_a_stored_model_predicts_as_it_did(model):
    now = predictions_of(model, model.removesuffix("_export"), f"{model}.jsonl")
    assert_holds(now, without(OUTPUTS[f"predict {model}"], "reason"))  # A row that is not accepted now says why.


@pytest.mark.parametrize("query", QUERIES)
def test_a_command_prints_the_released_json(query):
    assert_holds(json.loads(output_of(f"{query} --json")), OUTPUTS[query])


@pytest.mark.parametrize("run", EXPORTED)
def test_a_stored_run_exports_as_it_did(run):
    output_of(f"export {run} new_{run}_export")
    assert_same_weights(f"new_{run}_export", f"{run}_export")
    now, released = predictions_of(f"new_{run}_export", run, f"new_{run}.jsonl"), OUTPUTS[f"predict {run}_export"]
    assert_holds(now, without(released, "reason", "accepted"))
    # Under another repair the promise is set again, by a test that wastes fewer rows.
    assert all(new["accepted"] >= old["accepted"] for new, old in zip(now, released, strict=True))


@pytest.mark.parametrize("run", RUNS)
def test_a_recipe_trains_the_same_weights_and_writes_every_key_and_column(run):
    output_of(f"{RUNS[run][0]} --output_dir new_{run}")
    if run not in ("classes", "binary", "labels", "translation"):  # Their ε is now steered by fewer rows, or by none.
        assert_same_weights(f"new_{run}", run)
    for name, part in (("all_results.json", None), ("run_files.json", "files"), ("calibration.json", None)):
        now, released = (json.loads(Path(each, name).read_text()) for each in (f"new_{run}", run))
        # Which candidates and parameters there are depends on the rounding of the machine.
        lost = keys_in(released[part] if part else released) - keys_in(now[part] if part else now)
        # A tagger's words had a macro F1 under the repair only, with none to compare it to.
        lost -= {"test_calibrated_macro_f1", "test_repaired_macro_f1"} if run == "tags" else set()
        lost = {key for key in lost if not (run == "binary" and key.startswith("threshold"))}  # Now only when asked.
        assert {key for key in lost if not key.startswith(("repair/", "sets/sizes/", "suspect_", "reserved_"))} == set()
    now, released = (pq.read_schema(f"{each}/test_predictions.parquet").names for each in (f"new_{run}", run))
    assert {name for name in released if "repaired" not in name} <= {*now}


def test_a_stored_checkpoint_resumes_to_the_released_weights():
    shutil.copytree("classes/checkpoint-20", "resumed/checkpoint-20")
    output_of(f"{RUNS['classes'][0]} --output_dir resumed --resume_from_checkpoint")
    assert_same_weights("resumed", "classes")


@pytest.mark.parametrize("name", API)
def test_a_documented_name_takes_its_arguments_in_the_same_order(name):
    member = hf_calib
    for part in name.split("."):
        member = getattr(member, part)
    parameters = [] if isinstance(member, property) else inspect.signature(member).parameters
    assert [each for each in parameters if each in API[name]] == API[name]
