"""The rule that picks a tile from the shape and the card."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from pallas_kernels.cards import Card

THREADS = 128
# Registers a thread may spend on its sums and on operands that stay put, on what a step loads, and on both with each
# row's address and coordinates. It has 255.
_RESIDENT_REGISTERS, _LOADED_REGISTERS, _ALL_REGISTERS, _ROW_REGISTERS = 128, 56, 216, 5
# The most instructions of a thread in one step and in one turn of the inner loop, and the most loads in a turn.
_STEP, _TURN, _TURN_LOADS = 400, 1300, 64
# Roughly what a term costs, a load, each cache line that a warp's load touches, and the wait that one warp alone
# cannot hide, in issue slots.
_TERM, _LOAD, _CACHE_LINE, _LATENCY = 3, 3, 2, 100
# A row's address and its check, which a depthwise layer needs for every term. Such a layer waits for memory, and so
# has small tiles, of which many run at once.
_ADDRESS, _DEPTHWISE_ENTRIES = 6, 16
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
        scatters: whether each step adds to memory, which leaves no registers for a step of several channels.
        depthwise: whether each column has its own values of the row operands, so that those are loaded as whole tiles.
        row_pitch: how many elements apart the operands' rows lie.
        depth: the most steps whose row operands one instruction could load.
        aligned: whether one instruction can load adjacent columns.
    """

    instructions: int
    resident: int
    row_loads: int
    column_loads: int
    across_lanes: bool = False
    scatters: bool = False
    depthwise: bool = False
    row_pitch: int = 1
    depth: int = 1
    aligned: bool = True


def is_depthwise(groups: int, columns: int) -> bool:
    """Whether a group has so few `columns` that a tile's should run over all groups."""
    return columns < 4 <= groups


@functools.cache
def _candidates(across_lanes: bool, single_columns: bool) -> list[Tile]:
    narrow = [Tile(1, 1, rows, columns) for rows in (1, 2, 4, 8) for columns in (1, 2, 3)]
    shapes = itertools.product(() if single_columns else (8, 4, 2, 1), range(1, 9), (4, 8, 12, 16, 20))
    lanes = (32, 16, 8, 4, 2) if single_columns else (32, 16) if across_lanes else ()
    wide = itertools.product(lanes, (1, 2, 3, 4, 6, 8, 12, 16), range(1, 9))
    return [Tile(lanes, 4, *shape) for lanes, *shape in shapes] + [Tile(n, 1, *shape) for n, *shape in wide] + narrow


def _fits(tile: Tile, needs: Needs, depth: int = 1) -> bool:
    """A long term has many values alive at once, and enough work to hide its loads in a small tile."""
    entries = tile.thread_rows * tile.thread_columns
    loaded = needs.row_loads * (entries if needs.depthwise else tile.thread_rows * depth)
    loaded += needs.column_loads * tile.thread_columns
    roomy = entries * needs.resident <= _RESIDENT_REGISTERS and loaded <= _LOADED_REGISTERS
    roomy &= entries * needs.resident + loaded + tile.thread_rows * _ROW_REGISTERS <= _ALL_REGISTERS
    roomy &= entries <= _DEPTHWISE_ENTRIES or not needs.depthwise
    work = entries * needs.instructions
    return entries * depth == 1 or (roomy and work <= max(_STEP, 4 * needs.instructions) and depth * work <= _TURN)


def depth(tile: Tile, needs: Needs) -> int:
    """For how many steps one instruction loads a row operand."""
    return next((n for n in (4, 2) if n <= needs.depth and _fits(tile, needs, n)), 1)


def _loads(tile: Tile, needs: Needs) -> tuple[float, float]:
    """A thread's loads for one term of each entry: of the row operands, and of the column operands."""
    each = tile.thread_columns if needs.depthwise else 1 / depth(tile, needs)
    return needs.row_loads * tile.thread_rows * each, needs.column_loads * tile.thread_columns / tile.vector


def choose(card: Card, blocks: Callable[[Tile], int], columns: int, needs: Needs) -> Tile:
    """The tile that should finish first, if each tile of columns needs so many `blocks`."""

    def cost(tile: Tile) -> float:
        (height, width), entries, rows_a_warp = tile.shape, tile.thread_rows * tile.thread_columns, tile.row_lanes // 4
        row_loads, column_loads = _loads(tile, needs)
        step: float = max(needs.instructions, _TERM) * entries
        step += row_loads * max(_LOAD, _CACHE_LINE * rows_a_warp * min(needs.row_pitch / 32, 1))
        step += _LOAD * column_loads + _ADDRESS * tile.thread_rows * needs.depthwise
        step += (
            needs.row_loads * height * (width if needs.depthwise else 1) + needs.column_loads * width
        ) / _ELEMENTS_A_SLOT
        blocks_each = -(-blocks(tile) * tile.column_tiles(columns) // card.multiprocessors)
        return max(blocks_each * step, step + _LATENCY) * (1 + needs.across_lanes * tile.row_lanes / 32)

    candidates = _candidates(needs.across_lanes, needs.depthwise or not needs.aligned)
    return min((tile for tile in candidates if _fits(tile, needs) and tile.shape[1] < 2 * columns), key=cost)


def unroll(tile: Tile, needs: Needs, steps: int, terms: int = 1) -> int:
    """Steps of `terms` in one turn of the inner loop: enough to have several loads in flight, best a divisor."""
    work = tile.thread_rows * tile.thread_columns * max(needs.instructions, 2)
    most = max(1, min(int(min(8, _TURN / work, _TURN_LOADS / sum(_loads(tile, needs)))) // terms, steps))
    return next((n for n in range(most, most // 2, -1) if steps % n == 0), most)


def segments(length: int) -> tuple[int, int]:
    """(count, steps) of the lines that cover an axis of positions. A long axis may be padded to unroll well."""
    if length <= 64:
        return 1, length
    exact = next((steps for steps in range(64, 15, -4) if length % steps == 0), None)
    count = length // exact if exact else -(-length // 64)
    return count, exact or -(-length // (4 * count)) * 4


def line_axis(lengths: Sequence[int], padded: Sequence[bool], depthwise: bool) -> int:
    """The axis along which lines of positions run: a long one, along which no step need check its bounds.

    A depthwise layer is bound by memory instead, and finds its last axis's taps in cache again.
    """

    def merit(axis: int) -> tuple[bool | int, ...]:
        length, (count, steps) = lengths[axis], segments(lengths[axis])
        unchecked = count * steps == length and not padded[axis]
        return length >= 8, axis if depthwise else unchecked, steps % 4 == 0, length

    return max(range(len(lengths)), key=merit)


def shares(card: Card, blocks: int, lines: int, steps: int) -> int:
    """Into how many shares to split the `lines` that each of `blocks` sums, to load the multiprocessors evenly.

    Each share costs a tile of memory, so there are no more than give each multiprocessor a few blocks.
    """
    most = max(1, min(lines, lines * steps // 64, 4 * card.multiprocessors // blocks))

    def cost(shares: int) -> int:
        return max(2, -(-blocks * shares // card.multiprocessors)) * -(-lines // shares)

    return min(range(most, 0, -1), key=cost)
