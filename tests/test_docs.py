"""Blocks marked `python` run as they stand. Those marked `py` are fragments."""

import inspect
import re
import shlex
import shutil
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hf_calib
from hf_calib import flags, steps
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(
            snippet,
            {
                "model": tiny.model("t5"),
                "tokenizer": tiny.tokenizer(),
                "train": tiny.rows("t5"),
                "valid": tiny.rows("t5"),
            },
        )
    assert ("calibration.json" in hub.files) == (page.name == "README.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text("utf-8")):
        titles = re.findall(r"(?m)^#+ (.*)", (page.parent / (name or page.name)).read_text("utf-8"))
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_api_page_names_every_argument():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    own = [hf_calib.CalibMixin, *(getattr(hf_calib, name) for name in hf_calib.__all__ if not name.startswith("Calib"))]
    own = [*({*own} - {hf_calib.Predictor, hf_calib.Report}), hf_calib.Calibrator]  # `load` and `report` make those.
    arguments = [name for each in (*own, hf_calib.CalibCollator) for name in inspect.signature(each).parameters]
    names = {*hf_calib.__all__, *hf_calib.CalibArguments.__annotations__, *arguments} - {"args", "kwargs"}
    assert [name for name in names if not re.search(rf"\b{name}\b", page)] == []


@pytest.fixture
def quick(tmp_path, monkeypatch, tickets, saved_model):
    """The tutorials' files, and the flags that give each recipe a tiny model."""
    monkeypatch.chdir(tmp_path)
    for split in ("train", "validation", "test"):
        shutil.copy(tickets / f"{split}.csv", f"tickets_{split}.csv")
        shutil.copy(ROOT / "tests" / "fixtures" / "release_1" / "data" / f"pairs_{split}.csv", tmp_path)
        generator = np.random.default_rng(len(split))
        truth = generator.dirichlet(np.ones(3), 3000)
        labels = [generator.choice(["cat", "dog", "fox"], p=row) for row in truth]
        too_sure = pd.DataFrame(truth**2 / (truth**2).sum(1, keepdims=True), columns=["cat", "dog", "fox"])
        too_sure.assign(label=labels).to_csv(f"scores_{split}.csv", index=False)
    models = {
        "translate": f"{saved_model('t5')} --source_prefix= --generation_max_length 8",
        "classify-text": f"{tickets}/base",
    }
    return {name: f"--model_name_or_path {model} --max_steps 2 --use_cpu".split() for name, model in models.items()}


RELEASED = ROOT / "tests" / "released" / "docs" / "release_4_tutorials.md"


def blocks(language, *pages):
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(say, quick, *pages):
    for line in "".join(blocks("sh", *pages)).replace("\\\n", "").splitlines():
        _, command, *words = shlex.split(line)
        say(command, *words, *quick.get(command, ()))


def run_python(*pages):
    names = {}
    for block in blocks("py", *pages):
        exec(block, names)
    return names


def assert_the_scores_are_calibrated(names):
    assert names["after"].metrics["ece"]["value"] < 0.05
    held = names["sets"][np.arange(3000), names["test"].label.map(names["classes"].index)]
    assert held.mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.draws
def test_the_tutorials_of_the_last_release_run_in_a_notebook(quick, monkeypatch):
    for name in ("translate", "classify-text"):
        recipe = import_module(f"hf_calib.recipes.{name.replace('-', '_')}")
        monkeypatch.setattr(recipe, "main", lambda given, main=recipe.main, words=quick[name]: main(given + words))
    names = run_python(RELEASED)
    for table in (names["routed"], names["translated"]):
        assert {"prediction", "p_correct", "accepted"} <= {*table}
    assert_the_scores_are_calibrated(names)


@pytest.mark.parametrize("pages", [("tutorials.md", "translate.md"), (RELEASED,)], ids=["today", "released"])
def test_the_tutorials_commands_run(quick, say, pages):
    run_commands(say, quick, *pages)
    for name in ("translated.csv", "routed.csv"):
        assert {"prediction", "confidence", "accepted"} <= {*pd.read_csv(name)}
    assert "Which classes could it be?" in Path("after.html").read_text("utf-8")
    if RELEASED not in pages:
        names = run_python("tutorials.md")
        assert names["queue"] == (names["answer"]["prediction"] if names["answer"]["accepted"] else "review")
        assert_the_scores_are_calibrated(names)


def test_the_tutorials_translator_is_pushed_with_its_temperature(quick, hub, saved_model, capsys):
    (script,), names = blocks("py", "translate.md"), {}
    exec(script.replace("google-t5/t5-small", saved_model("t5").as_posix()), names)
    printed = re.sub(r"\d+\.\d+", "#", blocks("text", "translate.md")[0]).splitlines()[0]
    assert printed in re.sub(r"\d+\.\d+", "#", capsys.readouterr().out)
    assert names["figures"]["eval_perplexity"] == pytest.approx(np.exp(names["figures"]["eval_nll"]))
    assert {"model.safetensors", "calibration.json", "README.md"} <= {*hub.files}


def test_the_tutorials_vit_tells_photos_apart(quick, say):
    draw = np.random.default_rng(0)
    for split, shade, number in product(("train", "test"), (0, 130), range(20)):
        (folder := Path("photos", split, f"shade {shade}")).mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(shade, shade + 120, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    for part in (tiny.classifier("vit"), tiny.image_processor()):
        part.save_pretrained("vit")
    run_commands(say, {"vit": ["--model_name_or_path", "vit", "--use_cpu"]}, "vit.md")
    assert Path("runs/photos/examples.png").is_file()
    assert pd.read_csv("photos.csv").prediction.tolist() == ["shade 0"] * 20 + ["shade 130"] * 20


def test_the_page_on_tasks_prints_the_task_that_is_tested():
    (script,) = blocks("py", "tasks.md")
    assert (ROOT / "tests" / "tasks" / "stars.py").read_text("utf-8").endswith(script)


@pytest.mark.parametrize("module", [hf_calib, flags, steps], ids=lambda module: module.__name__)
def test_public_names_have_an_example(module):
    public = {name: each for name in module.__all__ if callable(each := getattr(module, name))}
    # The classes of options are all used as their base is.
    own = {name: each for name, each in public.items() if flags.RecipeOptions not in getattr(each, "__mro__", ())[1:]}
    assert [name for name, each in own.items() if "Example:" not in (each.__doc__ or "")] == []


def test_recipes_use_public_names_alone():
    scripts = [path for path in (ROOT / "recipes").rglob("*.py") if path.name != "study.py"]
    used = {name for path in scripts for name in re.findall(r"(?m)^\s*from (hf_calib\S*)", path.read_text("utf-8"))}
    assert used == {"hf_calib", "hf_calib.flags", "hf_calib.recipes"}
