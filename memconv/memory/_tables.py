"""Byte counts and tables as text, for a terminal and for a notebook."""

import collections
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table


def format_bytes(count: int | None) -> str:
    """`count` in decimal units, such as "1.5 MB". None is a figure that the platform lacks."""
    from rich.filesize import decimal

    return "unavailable" if count is None else decimal(count)


def short_line(source: str) -> str:
    """A source of the form "path:line (function)" as "file:line"."""
    return Path(source.rpartition(" (")[0]).name


def make_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, title: str, caption: str = "", numeric: Sequence[str]
) -> "Table":
    """A table whose cells are plain text, never markup. The columns named in `numeric` are aligned right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(title), caption=Text(caption), title_justify="left", caption_justify="left")
    table.box = box.SIMPLE_HEAD
    for heading in headings:
        table.add_column(Text(heading), justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def grouped_table(
    rows: Sequence[Any], role: Callable[[Any], str], limit: int | None, *, title: str, caption: str
) -> "Table":
    """Arrays, largest first, summed for each line and `role`. Each group is shown by its largest member."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.source, role(row)].append(row)
    ranked = sorted(groups.items(), key=lambda item: -sum(row.nbytes for row in item[1]))
    cells = [
        (
            format_bytes(sum(row.nbytes for row in group)),
            str(len(group)),
            name,
            short_line(source),
            f"{group[0].dtype}{list(group[0].shape)} {group[0].name}",
            group[0].layer,
        )
        for (source, name), group in ranked[:limit]
    ]
    if rest := [row for _, group in ranked[len(cells) :] for row in group]:
        cells.append((format_bytes(sum(row.nbytes for row in rest)), str(len(rest)), "others", "", "", ""))
    headings = ("size", "arrays", "role", "line", "largest", "its layer")
    return make_table(headings, cells, title=title, caption=caption, numeric=headings[:2])


def as_text(table: "RenderableType") -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=160, force_jupyter=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


class ShownAsTable:
    """Gives a class that has `__rich__` the same table from `print`, at a prompt and in a notebook."""

    def __rich__(self) -> "RenderableType":
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self.__rich__())

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(repr(self))}</pre>"
