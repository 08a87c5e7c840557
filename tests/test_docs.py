"""Blocks marked `python` run as they stand. Those marked `py` are fragments."""

import inspect
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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


def tutorials(language):
    """The blocks of today's page, and those of the released one if they differ."""
    pages = (ROOT / "docs" / "tutorials.md", ROOT / "tests" / "released" / "docs" / "release_4_tutorials.md")
    blocks = (tuple(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)) for page in pages)
    return list(dict.fromkeys(blocks))


@pytest.mark.draws
@pytest.mark.parametrize("blocks", tutorials("py"))
def test_the_tutorials_run_in_a_notebook(quick, monkeypatch, blocks):
    for name, words in quick.items():
        recipe = import_module(f"hf_calib.recipes.{name.replace('-', '_')}")
        monkeypatch.setattr(recipe, "main", lambda given, main=recipe.main, words=words: main(given + words))
    names = {}
    for block in blocks:
        exec(block, names)
    for table in (names["routed"], names["translated"]):
        assert {"prediction", "p_correct", "accepted"} <= {*table}
    if "replies" in names:
        routed = names["routed"]
        assert [each["queue"] for each in names["replies"]] == routed.prediction.where(
            routed.accepted, "review"
        ).tolist()
    assert names["after"].metrics["ece"]["value"] < 0.05
    held = names["sets"][np.arange(3000), names["test"].label.map(names["classes"].index)]
    assert held.mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("blocks", tutorials("sh"))
def test_the_tutorials_commands_run(quick, say, blocks):
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        _, command, *words = shlex.split(line)
        say(command, *words, *quick.get(command, ()))
    for name in ("translated.csv", "routed.csv"):
        assert {"prediction", "confidence", "accepted"} <= {*pd.read_csv(name)}
    assert "Which classes could it be?" in Path("after.html").read_text("utf-8")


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
