"""The examples in the docs and in docstrings run, and links between pages hold."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def named(paths):
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for path in paths]


@pytest.mark.parametrize("page", named(page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))))
def test_page_examples_run(page, tmp_path, monkeypatch):
    """The examples hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLE.findall(page.read_text("utf-8"))), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", named(PAGES))
def test_links_hold(page):
    links = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[^)]*\)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "path", named(p for p in sorted((ROOT / "memconv").rglob("*.py")) if ">>>" in p.read_text("utf-8"))
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    result = doctest.testmod(module)
    assert result.attempted > 0
    assert result.failed == 0
