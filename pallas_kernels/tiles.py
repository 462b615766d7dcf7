"""The rule that picks a tile from the shape and the card."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from pallas_kernels.cards import Card

Way = TypeVar("Way")

THREADS = 128
# Copying one result takes about as long as this many terms.
COPY = 30
# Registers a thread may spend on its sums and on operands that stay put; the rest of its 255 hold what a step loads.
_RESIDENT_REGISTERS = 128
# Roughly what a term costs, what a load costs, and the wait that one warp alone cannot hide, in issue slots.
_TERM, _LOAD, _LATENCY = 3, 3, 100
# The elements that reach a multiprocessor from the L2 cache in one issue slot.
_ELEMENTS_A_SLOT = 8


@dataclasses.dataclass(frozen=True)
class Tile:
    """The sums of one block of 128 threads. A thread holds runs of `vector` adjacent columns."""

    column_lanes: int
    vector: int
    thread_rows: int
    thread_columns: int

    @property
    def row_lanes(self) -> int:
        return THREADS // self.column_lanes

    @property
    def shape(self) -> tuple[int, int]:
        return self.thread_rows * self.row_lanes, self.thread_columns * self.column_lanes

    @property
    def narrow(self) -> bool:
        """Whether a loaded row serves so few terms that memory, not arithmetic, sets the pace."""
        return self.shape[1] < 16

    def padded_columns(self, columns: int) -> int:
        """The width at which tiles fit, the last one overlapping its neighbour, and vectors are aligned."""
        return max(self.shape[1], -(-columns // self.vector) * self.vector)

    def column_tiles(self, columns: int) -> int:
        return -(-columns // self.shape[1])

    def row_tiles(self, rows: int) -> int:
        return -(-rows // self.shape[0])


@functools.cache
def _candidates() -> list[Tile]:
    narrow = [Tile(1, 1, rows, columns) for rows in (1, 2, 4, 8) for columns in (1, 2, 3)]
    shapes = itertools.product((8, 4, 2, 1), (1, 2, 3, 4, 5, 6, 7, 8), (4, 8, 12, 16, 20))
    return [Tile(lanes, 4, rows, columns) for lanes, rows, columns in shapes] + narrow


def choose[Way](
    card: Card,
    ways: Sequence[Way],
    work: Callable[[Tile, Way], tuple[int, float]],
    columns: int,
    *,
    resident: int,
    loads: tuple[int, int],
) -> tuple[Tile, Way]:
    """The tile, and the way to lay out its rows, that should finish first.

    Args:
        work: the blocks needed for each tile of columns, and the time that copies add, as a share of the kernel's.
        resident: tiles that stay in registers: sums, and operands that do not change along the summed axis.
        loads: the row vectors and the column vectors that each step loads.
    """

    def cost(choice: tuple[Tile, Way]) -> float:
        tile, (blocks, copying) = choice[0], work(*choice)
        step: float = _TERM * tile.thread_rows * tile.thread_columns
        step += _LOAD * (loads[0] * tile.thread_rows + loads[1] * tile.thread_columns / tile.vector)
        step += (loads[0] * tile.shape[0] + loads[1] * tile.shape[1]) / _ELEMENTS_A_SLOT
        blocks_each = -(-blocks * tile.column_tiles(columns) // card.multiprocessors)
        return max(blocks_each * step, step + _LATENCY) * (1 + copying)

    fitting = [t for t in _candidates() if t.thread_rows * t.thread_columns * resident <= _RESIDENT_REGISTERS]
    fitting = [t for t in fitting if t.shape[1] < 2 * columns]  # Operands are padded to a tile's width.
    return min(itertools.product(fitting, ways), key=cost)


def unroll(tile: Tile, steps: int) -> int:
    """Steps in one turn of the inner loop: enough to have several loads in flight, and a divisor of `steps`."""
    most = 4 if tile.thread_rows * tile.thread_columns > 32 else 8
    return next(n for n in range(most, 0, -1) if steps % n == 0)


def segments(length: int) -> tuple[int, int]:
    """(count, steps) of the lines that cover an axis of positions. A long axis may be padded to unroll well."""
    if length <= 64:
        return 1, length
    exact = next((steps for steps in range(64, 15, -4) if length % steps == 0), None)
    count = length // exact if exact else -(-length // 64)
    return count, exact or -(-length // (4 * count)) * 4


def line_merit(length: int) -> tuple[bool, bool, int]:
    """Orders the axes along which lines might run: long ones that need no padded copy, then those that unroll well."""
    count, steps = segments(length)
    return count * steps == length >= 16 and steps % 2 == 0, steps % 4 == 0, length


def shares(card: Card, blocks: int, lines: int, steps: int) -> int:
    """Into how many shares to split the `lines` that each of `blocks` sums, to load the multiprocessors evenly.

    Each share costs a tile of memory, so there are no more than give each multiprocessor a few blocks.
    """
    most = max(1, min(lines, lines * steps // 64, 6 * card.multiprocessors // blocks))

    def cost(shares: int) -> int:
        return max(2, -(-blocks * shares // card.multiprocessors)) * -(-lines // shares)

    return min(range(most, 0, -1), key=cost)
