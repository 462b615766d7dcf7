"""A run's figures for TensorBoard."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import UserError

# Takes a step, and figures by name.
Log = Callable[[int, dict[str, float]], None]


def require_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise UserError('--tensorboard needs an extra: pip install "memconv[tensorboard]"')


@contextlib.contextmanager
def open_board(run: Path) -> Iterator[Log]:
    """A resumed run writes a new file. Where its steps repeat, TensorBoard shows the newer ones."""
    from tensorboard.summary import Writer

    with contextlib.closing(Writer(str(run / "tensorboard"))) as writer:

        def log(step: int, figures: dict[str, float]) -> None:
            for name, figure in figures.items():
                writer.add_scalar(name, figure, step)

        yield log
