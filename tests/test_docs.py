"""Blocks marked `python` run as they stand. Those marked `py` are fragments."""

import re
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
