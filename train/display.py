"""The terminal: results go to standard output, and progress to standard error."""

from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console that shows file and class names as they are, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    """Tell the user what is going on."""
    console(stderr=True).print(message, soft_wrap=True)


def track[T](items: Iterable[T], description: str, *, total: int, completed: int = 0) -> Iterator[T]:
    """`items`, with a progress bar if there is a terminal to show it."""
    terminal = console(stderr=True)
    yield from progress.track(
        items, description, total, completed, console=terminal, transient=True, disable=not terminal.is_terminal
    )
