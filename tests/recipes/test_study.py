import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from hf_calib.recipes import study as recipe
from scipy.special import softmax
from scipy.stats import chisquare
from sklearn.metrics import log_loss

from hf_calib import cli
from hf_calib.tools.study_plan import StudyPlan, read_study
from tests.recipes import made_up_recipe

TWO_ARMS = "recipe: made_up_recipe.py\narms:\n  sharp:\n    weight_decay: 6\n  plain:\n"


@pytest.fixture
def started(monkeypatch):
    """The folders of the runs that were started. They run in this process, which saves seconds on each."""
    folders = []

    def run(command, stdout, **_):
        folders.append(next(word for word in command if word.startswith("--output_dir")).split("arms/")[-1])
        monkeypatch.setattr(sys, "argv", command[1:])
        try:
            runpy.run_path(command[1], run_name="__main__")
        except SystemExit as stop:
            stdout.write(str(stop.code))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr("hf_calib.tools.study_plan.subprocess", type("", (), {"run": run, "DEVNULL": None}))
    return folders


def study(folder, text, *flags):
    shutil.copy(made_up_recipe.__file__, folder)
    (folder / "study.yaml").write_bytes(text.encode())
    cli.main(
        ["study", *map(str, [folder / "study.yaml", "--output_dir", folder / "out", "--data_dir", folder, *flags])]
    )
    return results_in(folder)


def results_in(folder):
    return json.loads((folder / "out" / "results.json").read_text("utf-8"))


def cell(results, arm, measure, scaled=False):
    row = next(row for row in results["rows"] if row["arm"] == arm)
    return row["cells"][results["columns"].index([measure, scaled])]


def made_up_nll(scale):
    samples = [made_up_recipe.sample("test", seed) for seed in range(3)]
    return np.mean([log_loss(labels, softmax(logits * scale / 2, axis=1)) for logits, labels in samples])


def test_means_and_differences_match_scikit_learn_before_and_after_scaling(tmp_path, started):
    results = study(tmp_path, TWO_ARMS)
    plain = cell(results, "plain", "nll")
    assert plain["value"] == pytest.approx(made_up_nll(1))
    assert plain["difference"]["difference"] == pytest.approx(made_up_nll(1) - made_up_nll(6))
    assert plain["difference"]["verdict"] == "A"
    assert cell(results, "sharp", "nll", scaled=True)["value"] == pytest.approx(made_up_nll(1))
    assert cell(results, "plain", "nll", scaled=True)["difference"]["verdict"] == "cannot tell"
    assert "the pick is: plain" in (tmp_path / "out" / "results.md").read_text("utf-8")


def test_a_repaired_measure_is_under_the_repair_that_the_run_stored(tmp_path, started):
    results = study(tmp_path, TWO_ARMS + "measures: [nll, repaired_nll]\n")
    assert results["columns"] == [["nll", False], ["repaired_nll", False]]
    assert cell(results, "sharp", "repaired_nll")["value"] == pytest.approx(made_up_nll(4))
    assert "NLL (nats), repaired" in (tmp_path / "out" / "results.md").read_text("utf-8")


def test_a_pick_that_the_runs_do_not_measure_stops_the_study_early(tmp_path, started):
    with pytest.raises(SystemExit, match="did not measure"):
        study(tmp_path, TWO_ARMS + "pick: brier\ntune:\n  learning_rate: [1, 2]\n")
    assert len(started) == 4


def test_a_curve_puts_each_arm_at_its_mean_over_seeds(tmp_path, started, monkeypatch):
    drawn = []
    monkeypatch.setattr("hf_calib.reporting.plots.png", lambda picture: drawn.append(picture) or b"picture")
    arms = "  '_cold $\\frac$': {head_temperature: 1}\n  hot: {head_temperature: 30, weight_decay: 2}\n"
    study(tmp_path, TWO_ARMS + arms + "measures: [nll]\nagainst: head_temperature\n")
    axes = drawn[0].axes[0]
    dashed, cold, hot = axes.lines
    assert dashed.get_ydata()[0] == pytest.approx(made_up_nll(6))
    assert cold.get_xydata()[0] == pytest.approx([2, made_up_nll(1)])
    assert hot.get_xydata()[0] == pytest.approx([31, made_up_nll(2)])
    assert [label.get_text() for label in axes.get_legend().get_texts()] == ["_cold $\\frac$", "hot"]
    drawn[0].draw_without_rendering()


def test_an_arm_of_another_recipe_gets_none_of_the_common_flags_and_a_baseline_of_its_own(tmp_path):
    plan = StudyPlan(read_study(recipe.SHIPPED / "finetune_chat.yaml"), tmp_path, tmp_path, {})
    arms = {arm.name: arm for arm in plan.study.arms}
    job = plan.job(arms["choices, steered from 0.05"], {}, 2)
    assert job.script.stem == "multiple_choice"
    assert f"--model_name_or_path={tmp_path}/arms/steered-from-0.05/seed-2" in job.words()
    assert "train_file" not in job.flags
    assert [
        arms[name].versus for name in ("steered from 0", "choices, before tuning", "choices, steered from 0.05")
    ] == [
        "no smoothing",
        None,
        "choices, before tuning",
    ]


def test_label_noise_changes_exactly_its_share_and_evenly():
    with_noise = runpy.run_path(str(recipe.SHIPPED / "altered_images.py"))["with_noise"]
    labels = np.zeros(10_000, int)
    counts = np.bincount(with_noise(labels, 0.4, 5, seed=0))
    assert counts[0] == 6000
    assert chisquare(counts[1:]).pvalue > 0.01
    assert not labels.any()


def test_every_arm_tries_the_grid_once_and_is_chosen_on_validation_data(tmp_path, started):
    results = study(tmp_path, TWO_ARMS + "tune:\n  learning_rate: [0.2, 1, 2]\n")
    assert [row["setting"] for row in results["rows"]] == [{"learning_rate": "0.2"}, {"learning_rate": "1"}]
    assert [sum(folder.startswith(arm) for folder in started) for arm in ("sharp", "plain")] == [5, 5]
    assert made_up_nll(2) < cell(results, "plain", "nll")["value"]


def test_it_carries_on_past_a_failure_and_a_restart_runs_only_the_rest(tmp_path, started):
    text = TWO_ARMS.replace("  plain:", "  fragile:\n    run_name: $data/there\n  plain:")
    with pytest.raises(SystemExit, match="did not finish"):
        study(tmp_path, text)
    assert [row["arm"] for row in results_in(tmp_path)["rows"]] == ["sharp", "plain"]
    assert "its &lt;b&gt;file&lt;/b&gt; is missing" in (tmp_path / "out" / "results.html").read_text("utf-8")

    (tmp_path / "there").touch()
    (tmp_path / "out/arms/plain/seed-1/all_results.json").write_text('{"cut sh')
    started.clear()
    assert study(tmp_path, text)["notes"] == []
    assert started == ["fragile/seed-0", "fragile/seed-1", "plain/seed-1", "fragile/seed-2"]


def test_finished_runs_of_other_flags_are_neither_reused_nor_lost(tmp_path, started):
    study(tmp_path, TWO_ARMS, "--seeds", 0)
    with pytest.raises(SystemExit, match="made with other flags"):
        study(tmp_path, TWO_ARMS.replace("6", "7"))
    assert study(tmp_path, TWO_ARMS, "--seeds", 0)["notes"] == []
    assert len(started) == 2


def test_names_stay_text(tmp_path, started):
    name = "<script>a</script> | [b](c) $\\frac$"
    study(tmp_path, TWO_ARMS.replace("plain", f"'{name}'") + f"title: '{name}'\n", "--seeds", 0)
    page, table = ((tmp_path / "out" / f"results.{kind}").read_text("utf-8") for kind in ("html", "md"))
    assert "<script>a" not in page + table
    assert "[b](c)" not in table
    assert len({line.count(" | ") for line in table.splitlines() if line.startswith("|")}) == 1


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TWO_ARMS.replace("\n", "\r\n\r\n"),
        TWO_ARMS.replace("weight_decay", "--weight_decay") + "seeds: 0, 1, 2\n",
        TWO_ARMS.replace("recipe:", "Recipe:").replace("arms", "ARMS") + "Pick: NLL\n",
    ],
)
def test_a_file_as_people_type_it_gives_the_clean_result(tmp_path, started, saved):
    assert cell(study(tmp_path, saved), "sharp", "nll")["value"] == pytest.approx(made_up_nll(6))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a `recipe` and `arms`"),
        (TWO_ARMS + "  sharp:\n", "'sharp' is given again on line 6"),
        (TWO_ARMS + "  Sharp:\n", "would share the folder"),
        (TWO_ARMS + "    learning_rat: 1\n", "Did you mean --learning_rate"),
        (TWO_ARMS + "    label_smoothing_factor: 3\n", "plain, seed 0: .*label_smoothing_factor"),
        (TWO_ARMS + "    seed: 1\n", "which the study sets"),
        (TWO_ARMS + "    versus: nobody\n", "must name an arm above it"),
        (TWO_ARMS + "    train_file: $dta/x\n", r"uses \$dta"),
        (TWO_ARMS + "    train_file: x.csv\n", "reports on test data"),
        (TWO_ARMS + "learning_rate: 1\n", "flags go under `common`"),
        (TWO_ARMS + "seeds: [1, 1]\n", "different whole numbers"),
        (TWO_ARMS + "pick: bleu\n", "does not measure"),
        (TWO_ARMS + "tune:\n  weight_decay: [1, 2]\n", "Keep one of the two"),
        (TWO_ARMS + f"tune:\n  max_steps: {list(range(40))}\n  warmup_steps: {list(range(40))}\n", "1 to 1,000 runs"),
        (TWO_ARMS.replace("made_up_recipe.py", "summarise"), "Choose from translate"),
    ],
)
def test_a_bad_file_is_refused_before_any_run(tmp_path, started, text, message):
    with pytest.raises(SystemExit, match=message):
        study(tmp_path, text)
    assert started == []


@pytest.mark.parametrize("path", sorted(recipe.SHIPPED.rglob("*.yaml")), ids=lambda path: "/".join(path.parts[-2:]))
def test_shipped_studies_have_valid_flags_and_arms_that_differ(path, tmp_path):
    plan = StudyPlan(read_study(path), tmp_path, tmp_path, {"use_cpu": "true"})
    plan.check()
    flags = [frozenset(plan.job(arm, plan.study.grid[0], 0).words()) for arm in plan.study.arms]
    assert len(set(flags)) == len(flags) > 1


@pytest.mark.slow
def test_real_processes_translate_and_one_arm_measures_the_model_of_another(corpus):
    text = """
recipe: translate
seeds: [0]
measures: [chrf, length_ratio, perplexity]
common: {train_file: $data/train, validation_file: $data/val, test_file: $data/test, from_scratch: true, use_cpu: true,
  hidden_size: 32, num_layers: 1, max_steps: 30, learning_rate: 0.01, num_beams: 1, generation_max_length: 8}
arms:
  greedy:
  beam: {model_of: greedy, num_beams: 3, desmooth: true}
"""
    results = study(corpus, text)
    assert cell(results, "beam", "perplexity")["value"] == pytest.approx(cell(results, "greedy", "perplexity")["value"])
    stored = pd.read_parquet(Path(corpus, "out/arms/beam/seed-0/test_predictions.parquet"))
    texts = list(stored.prediction), [list(stored.reference)]
    bleu = sacrebleu.corpus_bleu(*texts)
    assert cell(results, "beam", "length_ratio")["value"] == pytest.approx(bleu.sys_len / bleu.ref_len)
    assert cell(results, "beam", "chrf")["value"] == pytest.approx(sacrebleu.corpus_chrf(*texts).score)
