"""The examples in the docs and in docstrings run, links between pages hold, and the reference is whole."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "memconv").rglob("*.py"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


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


@pytest.mark.parametrize("path", named(path for path in SOURCES if ">>>" in path.read_text("utf-8")))
def test_docstring_examples(path):
    result = doctest.testmod(importlib.import_module(module_name(path)))
    assert result.attempted > 0
    assert result.failed == 0


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["pages"]()


def public_names(module):
    """What a user finds in the imported module, whatever the documentation tool makes of its source."""
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return [name for name in names if not inspect.ismodule(getattr(module, name))]


@pytest.mark.parametrize("name", [name for name in map(module_name, SOURCES) if "._" not in name])
def test_every_public_name_is_in_the_reference_with_its_docstring(name, reference):
    entries = dict(re.findall(r"^##? `([\w.]+)`\n(.*?)(?=^#+ `|\Z)", reference[f"{name}.md"], re.MULTILINE | re.DOTALL))
    paths = [name, *(f"{name}.{member}" for member in public_names(importlib.import_module(name)))]
    assert [path for path in paths if not EXAMPLE.sub("", entries.get(path, "")).strip()] == []
