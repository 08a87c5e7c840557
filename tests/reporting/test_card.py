import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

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
