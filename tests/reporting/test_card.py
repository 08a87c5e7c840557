import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_calib.runs.hub import licence_of
from tests import tiny


@pytest.mark.parametrize("family", ["t5", "gpt2", "bert"])
def test_the_snippet_runs_in_the_saved_folder(tmp_path, monkeypatch, family):
    trainer = tiny.trainer(tmp_path, tiny.model(family))
    trainer.save_model()
    trainer.create_model_card()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search("```python\n(.*?)```", (tmp_path / "README.md").read_text("utf-8"), re.DOTALL)[1], names)
    assert type(names["model"]) is type(trainer.model)


def test_users_text_stays_text(tmp_path):
    name = "<b>a</b> | *b* [c](d)\n# e: `f`"
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), compute_metrics=lambda found: {name: 0.5})
    trainer.evaluate(tiny.rows("t5"))
    trainer.create_model_card(model_name=name, dataset=name)
    card = ModelCard.load(tmp_path / "README.md")
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert card.data.model_name == name
    assert page.count("&lt;b&gt;a&lt;/b&gt; | *b* [c](d) # e: `f`") == 3


def test_only_figures_of_the_saved_weights_are_listed(tmp_path):
    settings = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.01}
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), tiny.rows("t5"), **settings)
    trainer.predict(tiny.rows("t5"))
    trainer.train()
    trainer.create_model_card()
    results = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert [(each.dataset_split, each.metric_value) for each in results if each.metric_type == "nll"] == [
        ("validation", pytest.approx(trainer.evaluate()["eval_nll"]))
    ]


@pytest.mark.parametrize(
    ("base_card", "given", "expected"),
    [(b"---\nlicense: gemma\n---\n", None, "gemma"), (b"---\nlicense: gemma\n---\n", "mit", "mit"), (None, None, None)],
)
def test_the_licence_is_the_base_models_unless_one_is_given(tmp_path, hub, base_card, given, expected):
    licence_of.cache_clear()
    if base_card:
        hub.files["README.md"] = base_card
    model = tiny.model("gpt2")
    model.config._name_or_path = "someone/base"
    tiny.trainer(tmp_path, model).create_model_card(license=given)
    facts = ModelCard.load(tmp_path / "README.md").data
    assert (facts.license, facts.base_model, facts.pipeline_tag) == (expected, "someone/base", "text-generation")


@pytest.mark.parametrize(("family", "has_a_cap"), [("gemma2", True), ("gpt2", False)])
def test_a_fold_that_other_runtimes_may_not_read_is_named(tmp_path, family, has_a_cap):
    trainer = tiny.trainer(tmp_path, tiny.model(family), *[tiny.rows(family)] * 2, max_steps=3, learning_rate=0.01)
    trainer.train()
    trainer.calibrate(method="temperature", fold=True)
    trainer.create_model_card()
    assert ("soft cap on the logits" in (tmp_path / "README.md").read_text("utf-8")) == has_a_cap
