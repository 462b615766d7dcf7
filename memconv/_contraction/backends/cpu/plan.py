"""Chooses the axis of the vectors, and cuts the loops into tiles, blocks and tasks."""

import dataclasses
import functools
import math

from memconv._contraction.backends.cpu import costs
from memconv._contraction.backends.cpu.nest import EXAMPLE, POSITION, RESULT, Axis, Layout, Problem
from memconv._contraction.formula import Formula
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS

# A block has about this many rows and summed steps, and its packed copy of the held operand at most this many bytes.
_ROWS, _STEPS, PANEL = 256, 512, 2**15
# The bytes along which a block's rows or summed steps may stride, unless that leaves fewer than `_FEWEST`.
_REACH, _FEWEST = {"row": 2**18, "summed": 2**14}, 64
# The least cycles in a task, and the tasks for each core.
_TASK, _TASKS_PER_CORE = 40_000, 8
# The most entries in copies, and in all private states of a fold, unless the input or the output is larger.
_SMALL, _PRIVATE = 2**17, 2**19
# The most positions that a fold adds up one by one.
_LONGEST_FOLD = 2**13
# The most terms in a window whose gradients are computed beside its sum, and the most vectors of filters in its tile.
_SHORT_WINDOW, _WIDEST_PULLBACK = 128, 7
_ALL = 2**62


@dataclasses.dataclass(frozen=True)
class Plan:
    """The loops of a sum.

    Attributes:
        packs: whether all that depends on the held operand alone is first written side by side, for a block's rows.
        scatters: whether windows add to a result that starts as zeros.
    """

    axes: tuple[Axis, ...]
    layouts: tuple[Layout, ...]
    held: int
    packs: bool
    scatters: bool
    cycles: float

    @property
    def lanes(self) -> int:
        return self.axes[-1].lanes

    @property
    def tasks(self) -> int:
        return math.prod(axis.tasks for axis in self.axes)

    @property
    def copies(self) -> int:
        """Tasks that divide a shared axis each have a result of their own."""
        return math.prod(axis.tasks for axis in self.axes if axis.shared)

    @property
    def writes_positions(self) -> bool:
        return not any(axis.strides[POSITION] for axis in self.axes)

    @property
    def writes_once(self) -> bool:
        return not self.scatters and all(a.block >= a.size for a in self.axes if a.role == "summed")


def packed(term: Formula, held: int) -> list[int]:
    """The last floating-point operations that depend on the held operand alone."""
    wanted, chosen = set(term.results), []
    for index, op in reversed(list(enumerate(term.ops))):
        if index in wanted and op.groups == {held} and op.dtype.kind == "f":
            chosen.append(index)
        elif index in wanted:
            wanted.update(op.args)
    return chosen


def _evenly(size: int, parts: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` into at most `parts` nearly equal parts."""
    return -(-size // (unit * max(parts, 1))) * unit


def _with_tasks(axes: list[Axis], wanted: int, copies: int, cheap_copies: int, folds: bool) -> list[Axis]:
    """Rows are cut first while they stay long, then columns. One shared axis is cut early only if that is cheap."""
    axes = [dataclasses.replace(axis, task=_evenly(axis.size, 1, axis.tile)) for axis in axes]

    def cut(chosen: list[int], wanted: int, most: int = _ALL) -> None:
        for i in chosen:
            others = math.prod(axis.tasks for axis in axes) // axes[i].tasks
            parts = max(min(-(-wanted // others), most), axes[i].tasks)
            axes[i] = dataclasses.replace(axes[i], task=_evenly(axes[i].size, parts, axes[i].tile))

    rows, columns = ([i for i, a in enumerate(axes) if a.role == r and not a.shared] for r in ("row", "column"))
    # A fold needs whole sums, so only its positions can be cut.
    shared = [i for i, axis in enumerate(axes) if axis.shared and bool(axis.strides[POSITION]) == folds]
    shared = sorted(shared, key=lambda i: -min(axes[i].size // axes[i].tile, _ALL if folds else wanted))[:1]
    if folds:
        cut(shared, -(-math.prod(a.vectors for a in axes if a.strides[POSITION]) // _LONGEST_FOLD), copies)
    cut(rows, min(wanted, math.prod(axis.vectors for axis in axes if axis.role == "row") // _ROWS))
    cut(shared, wanted, min(copies, cheap_copies))
    cut(columns, wanted)
    cut(shared, wanted // 2, copies)
    cut(rows, wanted // 2)
    return axes


def _with_blocks(axes: list[Axis], limits: dict[str, int]) -> list[Axis]:
    """The inner axes of each role are whole, as far as its limit in vectors goes."""
    axes = list(axes)
    for i, axis in reversed(list(enumerate(axes))):
        most = max(min(limits[axis.role] * axis.lanes, axis.task) // axis.tile, 1) * axis.tile
        block = _evenly(axis.task, -(-axis.task // most), axis.tile)
        limits[axis.role] = limits[axis.role] // (block // axis.lanes) if block == axis.task else 0
        axes[i] = dataclasses.replace(axis, block=block)
    return axes


@functools.lru_cache(1024)
def planned(
    problem: Problem, term: Formula, step: Formula | None, itemsize: int, registers: tuple[int, int], cores: int
) -> Plan:
    """`step` is a fold's, `itemsize` that of the sums, and `registers` the bytes in one and their number."""
    work, lanes, held = costs.Work.of(term, step), registers[0] // itemsize, problem.held
    best: tuple[float, bool, list[Axis], list[Layout], costs.Unrolls] = (math.inf, False, [], [], {})
    for along in problem.vector_axes():
        axes, layouts = problem.nest(along, lanes)
        arrays = zip([*map(len, term.dtypes), work.results], layouts, strict=True)
        copied = sum(count * layout.size for count, layout in arrays if layout.is_copy)
        copied += 2 * layouts[RESULT].size if step else 0  # XLA merges the states.
        copying = costs.copying(copied, max(2 * (layouts[INPUTS].size + layouts[OUTPUTS].size), _SMALL))
        if copying + work.least_cycles(axes) < best[0]:
            for unrolls in costs.tiles(axes, registers[1] // work.results):
                cycles, packs = costs.cycles(axes, unrolls, work, held, registers[1])
                if copying + cycles < best[0]:
                    best = copying + cycles, packs, axes, layouts, unrolls
    cycles, packs, axes, layouts, unrolls = best
    axes = [dataclasses.replace(axis, tile=axis.lanes * unrolls.get(i, 1)) for i, axis in enumerate(axes)]

    entries, wanted = layouts[RESULT].size * work.results, int(min(cycles / _TASK, cores * _TASKS_PER_CORE))
    copies = max(_PRIVATE if step else _SMALL, layouts[INPUTS].size, layouts[OUTPUTS].size) // entries
    axes = _with_tasks(axes, wanted if cores > 1 else 1, copies, int(cycles / entries / 200), problem.folds)

    def within_reach(role: str, most: int) -> int:
        inner = [axis for axis in axes if axis.role == role][-1:]
        stride = max([1, *(a.strides[kind] * a.lanes for a in inner for kind in (INPUTS, OUTPUTS))])
        return min(most, max(_REACH[role] // (stride * itemsize), _FEWEST))

    columns = math.prod(axis.tile // axis.lanes for axis in axes if axis.role == "column")
    room = PANEL // max(len(packed(term, held)) * columns * itemsize * (lanes if axes[-1].strides[held] else 1), 1)
    packs = packs and room >= (math.prod(a.vectors for a in axes if a.role == "summed") if step else 1)
    steps = _ALL if step else min(room if packs else _ALL, within_reach("summed", _STEPS))
    axes = _with_blocks(axes, {"row": within_reach("row", _ROWS), "column": _ALL, "summed": steps})
    return Plan(tuple(axes), tuple(layouts), held, packs, problem.onto == INPUTS, cycles)


def planned_pullback(problem: Problem, itemsize: int, registers: tuple[int, int], cores: int) -> Plan | None:
    """For a `PullbackKernel`, or None where separate sums over blocks of positions do as well."""
    lanes, sizes = registers[0] // itemsize, problem.sizes
    axes, layouts = problem.nest("f", lanes)
    positions, entries = math.prod(problem.window.output_shape), layouts[KERNELS].size
    tasks = min(max(cores * _TASKS_PER_CORE, problem.batch * positions // _LONGEST_FOLD), problem.batch)
    is_short = problem.window.taps * sizes["c"] <= _SHORT_WINDOW and positions <= 2 * _LONGEST_FOLD
    if not is_short or 2 * sizes["f"] < lanes or tasks < cores or tasks * entries > 4 * _PRIVATE:
        return None
    last = max((i for i, axis in enumerate(axes) if axis.strides[POSITION]), default=None)
    for i, axis in enumerate(axes):
        tile = 2 if i == last else 1
        if axis.lanes > 1:
            tile = _evenly(axis.size, -(-axis.vectors // min(registers[1] // 3, _WIDEST_PULLBACK)), lanes)
        task = _evenly(axis.size, tasks if axis.strides[EXAMPLE] else 1, tile)
        axes[i] = dataclasses.replace(axis, tile=tile, block=task, task=task)
    return Plan(tuple(axes), tuple(layouts), KERNELS, packs=False, scatters=True, cycles=0)


def planned_winners(problem: Problem, cores: int) -> Plan:
    """For a `WinnersKernel`. A first axis, on which it puts each window's start, takes the place of the positions."""
    axes, layouts = problem.nest("f", 1)
    wanted = max(cores, problem.batch // _LONGEST_FOLD)
    tasks, kept = min(wanted, _PRIVATE // layouts[KERNELS].size), [Axis(1, (1, *[0] * EXAMPLE), "row", shared=False)]
    for axis in (axis for axis in axes if not axis.strides[POSITION]):
        strides = axis.strides if axis.role == "summed" else (0, *axis.strides[KERNELS:])
        task = _evenly(axis.size, tasks if axis.strides[EXAMPLE] else 1, 1)
        kept.append(dataclasses.replace(axis, strides=strides, block=task, task=task))
    return Plan(tuple(kept), tuple(layouts), KERNELS, packs=False, scatters=True, cycles=0)
