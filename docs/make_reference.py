"""Writes docs/reference/ from the docstrings, with griffe2md, which wraps signatures with Black.

Usage: python docs/make_reference.py
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import griffe2md

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs" / "reference"

_DOCTEST = re.compile(r"(?<=\n\n)>>> .*(\n.+)*")
_SHARED_ENTRY = re.compile(r"^ +\w+(, \w+)+:", re.MULTILINE)
_STYLE: Any = {
    "docstring_section_style": "list",
    "show_signature_annotations": True,
    "signature_crossrefs": False,
    "merge_init_into_class": True,
    "show_bases": False,
    "summary": False,
    "show_if_no_docstring": False,
    "show_submodules": False,
    "inherited_members": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "members_order": "source",
    "filters": ["!^_", "^__call__$"],
    "line_length": 120,
}


class _ForMarkdown(griffe.Extension):
    """Fences doctests, and keeps an entry such as `strides, padding: ...` whole."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = _SHARED_ENTRY.sub(lambda entry: entry[0].replace(", ", ",&nbsp;"), text)


def public_modules(module: Any = None) -> Iterator[griffe.Module]:
    """Every module of memconv whose path has no underscore."""
    if module is None:
        loader = griffe.GriffeLoader(
            search_paths=[ROOT],
            extensions=griffe.load_extensions(_ForMarkdown),
            docstring_parser="google",
            docstring_options={"warnings": False, "returns_multiple_items": False, "returns_named_value": False},
        )
        module = loader.load("memconv")
    yield module
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_modules(member)


def public_members(module: Any) -> list[Any]:
    """What `__all__` names or, in a module without one, its own functions and classes. Modules are left out."""
    own = [name for name, member in module.members.items() if not member.is_alias and not member.is_attribute]
    names = [name for name in module.exports or own if not name.startswith("_")]
    return [module[name] for name in sorted(names, key=str.lower) if not module[name].is_module]


def page(module: griffe.Module) -> str:
    parts = [griffe2md.render_object_docs(module, _STYLE | {"heading_level": 1, "members": False})]
    parts += [griffe2md.render_object_docs(member, _STYLE | {"heading_level": 2}) for member in public_members(module)]
    text = "\n\n".join(part.strip() for part in parts)
    # The signature has the types, and this form of them links to pages that are not here.
    text = re.sub(r" \(<code>.*?</code>\)|<code>.*?</code> – ", "", text)
    return re.sub(r"\n{3,}", "\n\n", text).replace("\n\n```\n", "\n```\n") + "\n"


def pages() -> dict[str, str]:
    """The text of each file of the reference."""
    modules = list(public_modules())
    rows = [
        f"| [`{module.path}`]({module.path}.md) | {', '.join(f'`{m.name}`' for m in public_members(module))} |"
        for module in modules
    ]
    intro = "`python docs/make_reference.py` writes these pages from the docstrings, whose examples the tests run."
    index = "\n".join(["# Reference", "", intro, "", "| Module | Names |", "|---|---|", *rows, ""])
    return {"README.md": index} | {f"{module.path}.md": page(module) for module in modules}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")
