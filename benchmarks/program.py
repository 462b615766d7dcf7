"""What the runner needs from a contender, whichever library runs it."""

from typing import Any, Protocol

import numpy as np

from memconv.memory._tables import format_bytes

LEARNING_RATE = 0.01
VALUE = "value"


class TooLargeError(Exception):
    """A program's plan does not fit in the memory allowed."""


def require_fit(planned_bytes: int, most_bytes: float) -> None:
    if planned_bytes > most_bytes:
        raise TooLargeError(f"plans {format_bytes(planned_bytes)}")


class Program(Protocol):
    """One contender's form of one piece of work. Both passes return only once the device has finished."""

    platform: str
    temp_bytes: int | None  # the planned temporaries of forward with backward, if the library has a plan

    def compile(self, most_bytes: float) -> float:
        """Compiles both passes, and returns the seconds that forward with backward took to compile.

        Raises `TooLargeError`, before running anything, if a run may take more than `most_bytes`.
        """

    def load(self) -> None:
        """Puts the inputs on the device."""

    def forward(self) -> Any: ...

    def forward_backward(self) -> Any: ...

    def first_run(self) -> tuple[dict[str, np.ndarray], float, int]:
        """Forward with backward: the value and each gradient by name, the seconds taken, and the peak bytes."""
