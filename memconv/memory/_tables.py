"""Byte counts and tables as text, for a terminal and for a notebook."""

import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table


def format_bytes(count: int | None) -> str:
    """`count` in decimal units, such as "1.5 MB". None is a figure that the platform lacks."""
    from rich.filesize import decimal

    return "unavailable" if count is None else decimal(count)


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


class ShownAsTable:
    """Gives a class that has `__rich__` the same table from `print`, at a prompt and in a notebook."""

    def __rich__(self) -> "Table":
        raise NotImplementedError

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=160, force_jupyter=False, color_system=None).print(self.__rich__())
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(repr(self))}</pre>"
