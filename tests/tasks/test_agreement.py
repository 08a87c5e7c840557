"""The same model and rows, through a recipe, `save_report`, and `export` then `predict`, tell one story."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard

from hf_calib import CalibArguments, CalibTrainer
from hf_calib.calibration.record import Record
from hf_calib.calibration.results import Results
from hf_calib.metrics.names import figure
from hf_calib.recipe.recipe import Recipe
from hf_calib.runs.saved import load_saved_weights
from hf_calib.tasks.registry import task_of_results
from tests.released import programs, programs_4
from tests.released.programs import GENERATING, QUICK, TEXTS, files, output_of
from tests.shortcuts import slow_but_for

# For each task: its recipe, the file to predict, and what `save_report` is asked for.
CASES = {
    "text_classes": (f"{TEXTS} {files('tickets.csv')}", "tickets.csv", {"repair": "vector"}),
    "binary": (f"{TEXTS} {files('tickets.csv')} --label_column urgent", "tickets.csv", {"repair": "platt"}),
    "labels": (
        f"{TEXTS} {files('tickets.csv')} --label_column topics --multi_label",
        "tickets.csv",
        {"repair": "vector"},
    ),
    "tags": (f"tag-tokens --model_name_or_path bert {QUICK} {files('words.conll')}", "words.conll", {}),
    "image_classes": (programs.RUNS["images"][0], "photos", {"repair": "temperature"}),
    "choices": (programs.RUNS["choices"][0], "questions.csv", {"repair": "temperature"}),
    "translation": (f"translate --model_name_or_path t5 {QUICK} {files('pairs.csv')} {GENERATING}", "pairs.csv", {}),
    "summary": (
        f"summarize --model_name_or_path t5 {QUICK} {files('pairs.csv')} {GENERATING} --text_column en "
        "--summary_column de",
        "pairs.csv",
        {},
    ),
    "completion": (programs.RUNS["completion"][0], "pairs.csv", {}),
    "chat": (f"language-model --model_name_or_path llama {QUICK} {files('chats.jsonl')}", "chats.jsonl", {}),
    "masked": (
        f"language-model --model_name_or_path bert {QUICK} {files('pairs.csv')} --text_column en --mlm_probability 0.5",
        "pairs.csv",
        {},
    ),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("inputs")):
        programs_4.write_inputs()
    return folder


def figures_in(folder):
    return json.loads(Path(folder, "all_results.json").read_text())


def assert_page_and_card_agree(folder):
    figures, page = figures_in(folder), Path(folder, "report.html").read_text()
    headline = [
        name for name in task_of_results(Results.load(Path(folder))).outputs.headline if f"test_{name}" in figures
    ]
    assert len(headline) >= 3
    for name in headline:
        assert figure(figures[f"test_{name}"], name) in page, name
    listed = ModelCard.load(Path(folder, "README.md")).data.eval_results
    on_card = {each.metric_type: each.metric_value for each in listed if each.dataset_split == "test"}
    assert len(on_card) >= 3
    assert on_card == pytest.approx({name: figures[f"test_{name}"] for name in on_card})


@pytest.mark.parametrize("case", slow_but_for(CASES, "translation", "image_classes"))
@pytest.mark.draws
def test_every_way_gives_the_same_decisions_and_figures(case, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    command, new_file, request = CASES[case]
    seen, train = [], Recipe.train
    monkeypatch.setattr(Recipe, "train", lambda *given: (seen.extend(given[1:]), train(*given)))
    output_of(f"{command} --output_dir run " + " ".join(f"--{flag} {value}" for flag, value in request.items()))
    recipe_trainer, task, splits = seen[0], seen[1], seen[2].splits
    figures = figures_in("run")
    assert_page_and_card_agree("run")

    # `save_report` gets the model as stock Transformers loads it, and finds the task by itself where it can.
    model = load_saved_weights(Path("run"))
    args = CalibArguments("script", use_cpu=True, disable_tqdm=True, generation_max_length=8)
    parts = (recipe_trainer.data_collator, recipe_trainer.train_dataset, splits["validation"].rows)
    trainer = CalibTrainer(model, args, *parts, recipe_trainer.processing_class)
    again = trainer.save_report(splits["test"].rows, task=task if case == "choices" else None, **request)
    compared = [name for name in figures if name.startswith("test_") and isinstance(figures[name], float)]
    compared = [name for name in compared if not name.endswith(("_loss", "_runtime", "_second", "_time"))]
    compared = [name for name in compared if "margin" not in name and "sensitivity" not in name]
    assert case == "masked" or not trainer.model.can_generate() or case == "choices" or "test_answers_brier" in compared
    assert len(compared) >= 10
    assert {name: again.get(name) for name in compared} == pytest.approx(
        {name: figures[name] for name in compared}, abs=2e-3, rel=1e-3
    )
    assert Record.load("script").task["name"] == task.name
    assert_page_and_card_agree("script")

    output_of("export run model")
    exported = figures_in("model")
    for name in ("accuracy", "nll", "ece"):
        assert exported[f"test_{name}"] == pytest.approx(figures[f"test_repaired_{name}"], abs=1e-4)
    assert_page_and_card_agree("model")

    answers = {}
    for folder in ("run", "script", "model"):
        column = "--text_column en" if new_file == "pairs.csv" else ""
        output_of(f"predict {folder} data/test_{new_file} --output {folder}.jsonl {column}")
        answers[folder] = pd.read_json(f"{folder}.jsonl", lines=True, dtype=False)
    for other in ("script", "model"):
        assert [*map(decision, answers[other].prediction)] == [*map(decision, answers["run"].prediction)]
        for column in ("confidence", "p_correct"):
            values = (answers[folder][column].astype(float).tolist() for folder in (other, "run"))
            assert next(values) == pytest.approx(next(values), abs=2e-3, nan_ok=True)
    if "test_answers_p_correct" in figures and case != "tags":
        assert answers["model"].p_correct.mean() == pytest.approx(figures["test_answers_p_correct"], abs=1e-3)
    assert_predict_gives_the_measured(case, answers["model"], figures)


def decision(prediction):
    if not isinstance(prediction, list):
        return str(prediction)
    return [(each["start"], each["end"], each["type"]) if isinstance(each, dict) else each for each in prediction]


def assert_predict_gives_the_measured(case, rows, figures):
    truths = {
        "text_classes": lambda: rows.label,
        "binary": lambda: rows.urgent,
        "choices": lambda: rows.answer,
        "image_classes": lambda: [Path(path).parent.name for path in rows.iloc[:, 0]],
    }
    if case in truths:
        assert np.mean(rows.prediction == truths[case]()) == pytest.approx(figures["test_repaired_accuracy"])
    elif case in ("translation", "summary"):
        assert rows.prediction.tolist() == pd.read_parquet("run/test_predictions.parquet").prediction.tolist()
    elif case == "tags":
        spans = [span for each in rows.prediction for span in each]
        precision = np.mean([span["text"] in [*"abk"] for span in spans])
        assert precision == pytest.approx(figures["test_repaired_entity_precision"])
    elif case == "labels":
        pairs = [({*said}, {*true.split(";")}) for said, true in zip(rows.prediction, rows.topics, strict=True)]
        f1 = sum(2 * len(said & true) for said, true in pairs) / sum(len(said) + len(true) for said, true in pairs)
        assert f1 == pytest.approx(figures["test_micro_f1"])
