"""The progress of a long fit, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

Advance = Callable[[float], None]

# The seconds after which a fit is long.
_LONG = 2.0


class Progress:
    """A bar for each stage. `verbose` is an estimator's."""

    def __init__(self, verbose: bool | None) -> None:
        console = rich.console.Console(stderr=True)
        watched = console.is_terminal or console.is_jupyter
        self._bars = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
        self._shown = watched and (verbose is None or verbose)
        self._logged = not watched and verbose
        self._from = time.monotonic() + (0 if verbose else _LONG)

    def stage(self, name: str) -> Advance:
        """Begins a stage. Returns what to call with each further share of it that is done."""
        task = self._bars.add_task(name, total=1)
        if self._logged:
            self._bars.console.print(name)

        def advance(share: float) -> None:
            self._bars.advance(task, share)
            if self._shown and time.monotonic() >= self._from:
                self._bars.start()

        advance(0)
        return advance

    @contextlib.contextmanager
    def running(self) -> Iterator["Progress"]:
        try:
            yield self
        finally:
            if self._bars.live.is_started:
                self._bars.stop()
