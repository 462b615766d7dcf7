"""The rule that picks a tile from the shape and the card."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from pallas_kernels.cards import Card

THREADS = 128
# Copying one result takes about as long as this many terms.
COPY = 30
# Registers a thread may spend on its sums and on operands that stay put; the rest of its 255 hold what a step loads.
_RESIDENT_REGISTERS, _LOADED_REGISTERS = 128, 56
# The most instructions of a thread in one step, and in one turn of the inner loop.
_STEP, _TURN = 400, 1300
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
    column_warps: int = 1

    @property
    def row_lanes(self) -> int:
        return THREADS // (self.column_lanes * self.column_warps)

    @property
    def shape(self) -> tuple[int, int]:
        return self.thread_rows * self.row_lanes, self.thread_columns * self.column_lanes * self.column_warps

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


# The tile of the pass that takes all gradients. Its lanes lie along the rows, so no row's sum crosses them.
SHARED = Tile(1, 4, 2, 16, column_warps=4)


def shares_a_pass(batch: int, channels: int, columns: int, resident: int) -> bool:
    """Whether that pass fits: `resident` tiles stay in registers, and each position has a line of `batch` steps."""
    whole = channels % SHARED.shape[0] == columns % SHARED.shape[1] == 0
    return whole and batch >= 16 and resident * SHARED.thread_rows * SHARED.thread_columns <= _RESIDENT_REGISTERS


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a kernel asks of its tile.

    Attributes:
        instructions: of one term.
        resident: tiles that stay in registers: sums, and operands that do not change along the summed axis.
        row_loads, column_loads: the vectors that each step loads.
        across_lanes: whether each lane along the rows writes a result of its own, so that few such lanes are better.
    """

    instructions: int
    resident: int
    row_loads: int
    column_loads: int
    across_lanes: bool = False


@functools.cache
def _candidates(across_lanes: bool) -> list[Tile]:
    narrow = [Tile(1, 1, rows, columns) for rows in (1, 2, 4, 8) for columns in (1, 2, 3)]
    shapes = itertools.product((8, 4, 2, 1), (1, 2, 3, 4, 5, 6, 7, 8), (4, 8, 12, 16, 20))
    wide = itertools.product((32, 16) if across_lanes else (), (2, 4, 6, 8, 12, 16), range(1, 9))
    return [Tile(lanes, 4, *shape) for lanes, *shape in shapes] + [Tile(n, 1, *shape) for n, *shape in wide] + narrow


def _fits(tile: Tile, needs: Needs) -> bool:
    """A long term has many values alive at once, and enough work to hide its loads in a small tile."""
    entries = tile.thread_rows * tile.thread_columns
    loaded = needs.row_loads * tile.thread_rows + needs.column_loads * tile.thread_columns
    roomy = entries * needs.resident <= _RESIDENT_REGISTERS and loaded <= _LOADED_REGISTERS
    return entries == 1 or (roomy and entries * needs.instructions <= max(_STEP, 4 * needs.instructions))


def choose[Way](
    card: Card, ways: Sequence[Way], work: Callable[[Tile, Way], tuple[int, float]], columns: int, needs: Needs
) -> tuple[Tile, Way]:
    """The tile, and the way to lay out its rows, that should finish first.

    Args:
        work: the blocks needed for each tile of columns, and the time that copies add, as a share of the kernel's.
    """

    def cost(choice: tuple[Tile, Way]) -> float:
        tile, (blocks, copying) = choice[0], work(*choice)
        step: float = max(needs.instructions, _TERM) * tile.thread_rows * tile.thread_columns
        step += _LOAD * (needs.row_loads * tile.thread_rows + needs.column_loads * tile.thread_columns / tile.vector)
        step += (needs.row_loads * tile.shape[0] + needs.column_loads * tile.shape[1]) / _ELEMENTS_A_SLOT
        blocks_each = -(-blocks * tile.column_tiles(columns) // card.multiprocessors)
        return max(blocks_each * step, step + _LATENCY) * (1 + copying) * (1 + needs.across_lanes * tile.row_lanes / 32)

    # Operands are copied to fill a tile that is wider than they are.
    widest = 2 * columns - 1 if columns < 32 or needs.across_lanes else columns
    fitting = [t for t in _candidates(needs.across_lanes) if _fits(t, needs) and t.shape[1] <= widest]
    return min(itertools.product(fitting, ways), key=cost)


def unroll(tile: Tile, steps: int, instructions: int) -> int:
    """Steps in one turn of the inner loop: enough to have several loads in flight, best a divisor of `steps`."""
    entries = tile.thread_rows * tile.thread_columns
    most = max(1, min(4 if entries > 32 else 8, _TURN // (entries * instructions), steps))
    return next((n for n in range(most, most // 2, -1) if steps % n == 0), most)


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
    most = max(1, min(lines, lines * steps // 64, 4 * card.multiprocessors // blocks))

    def cost(shares: int) -> int:
        return max(2, -(-blocks * shares // card.multiprocessors)) * -(-lines // shares)

    return min(range(most, 0, -1), key=cost)
