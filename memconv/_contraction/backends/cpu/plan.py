"""Chooses the axis of the vectors, and cuts the loops into tiles, blocks and tasks, by a count of cycles."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from memconv._contraction.backends.cpu.nest import POSITION, RESULT, Axis, Layout, Problem
from memconv._contraction.formula import Formula
from memconv._contraction.sums import INPUTS

# What a core does in a cycle, and how many cycles things take.
_OPERATIONS, _LOADS, _LATENCY, _TILE_START, _COPY = 3, 2, 4, 12, 1.5
# The cycles that one more instruction must save in each run, to repay its compilation.
_COMPILING = 300
# Operations that count as other than one.
_WEIGHTS = {"constant": 0, "operand": 0, "bitcast_convert_type": 0, "xor": 0, "neg": 0, "div": 12, "sqrt": 16}
_UNROLLS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12)

# A block has about this many rows and summed steps, and its packed copy of the held operand at most this many bytes.
_ROWS, _STEPS, PANEL = 256, 512, 2**15
# The least cycles in a task, and the tasks for each core.
_TASK, _TASKS_PER_CORE = 40_000, 8
# The most entries in all private copies of a result, unless the operands are larger.
_PRIVATE = 2**19
# The most positions that a fold adds up one by one.
_LONGEST_FOLD = 2**13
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


@dataclasses.dataclass(frozen=True)
class _Work:
    """The instructions of a term, by the groups on which they depend."""

    operations: dict[frozenset[int], float]
    values: collections.Counter[int]  # that each group hands to the rest
    additions: int
    results: int
    spare: int  # registers for constants and intermediate values
    ending: float  # instructions for each finished vector

    @classmethod
    def of(cls, term: Formula, step: Formula | None) -> "_Work":
        operations: dict[frozenset[int], float] = collections.defaultdict(float)
        for op in term.ops:
            operations[op.groups] += _WEIGHTS.get(op.name, 1)
        handed = {i for op in term.ops if len(op.groups) > 1 for i in op.args}.union(term.results)
        values = collections.Counter(min(term.ops[i].groups) for i in handed if len(term.ops[i].groups) == 1)
        additions = sum(term.ops[i].name != "mul" for i in term.results)
        spare = 2 + min(sum(op.name == "constant" for op in term.ops), 8)
        ending = sum(_WEIGHTS.get(op.name, 1) for op in step.ops) if step else 4 * len(term.results)
        return cls(operations, values, additions, len(term.results), spare, ending)


def _cycles(axes: Sequence[Axis], unrolls: dict[int, int], work: _Work, held: int, registers: int) -> float:
    """The whole sum's, if a tile has `unrolls` vectors along some axes."""
    vectors = [-(-axis.size // axis.lanes) for axis in axes]
    counts = [-(-n // unrolls.get(i, 1)) for i, n in enumerate(vectors)]
    summed = [i for i, axis in enumerate(axes) if axis.role == "summed"]
    steps, rows = (math.prod(n for n, a in zip(counts, axes, strict=True) if a.role == r) for r in ("summed", "row"))
    streams = [any(axes[i].strides[group] for i in summed) for group in range(3)]

    def distinct(groups: frozenset[int] | Sequence[int]) -> float:
        return math.prod(vectors[i] / counts[i] for i in unrolls if any(axes[i].strides[g] for g in groups))

    size, loaded = math.prod(unrolls.values()), [work.values[g] * distinct([g]) for g in range(3)]
    moving = sorted(n for n, moves in zip(loaded, streams, strict=True) if moves)
    free = registers - size * work.results - work.spare - sum(moving[:-1])
    if free < 0 and size > 1:
        return math.inf
    inner, outer = work.additions * (tile := distinct([RESULT, POSITION])), 0.0
    for groups, count in work.operations.items():
        if any(streams[g] for g in groups):
            inner += count * distinct(groups) / (rows if groups == {held} else 1)
        else:
            outer += count * distinct(groups)
    # What stays the same along the sum is read from the stack if no register is left.
    loads = sum(moving) + max(sum(loaded) - sum(moving) - max(free, 0), 0)
    step = max(inner / _OPERATIONS + loads / (4 * _LOADS) + 0.5, loads / _LOADS, _LATENCY)
    ending = work.ending + (10 * work.results if axes[-1].role == "summed" else 0)
    outer = _TILE_START + (outer + tile * ending) / _OPERATIONS + (sum(loaded) - sum(moving)) / _LOADS
    variants = math.prod(1 + (0 < a.size % (t := a.lanes * unrolls.get(i, 1)) < a.size > t) for i, a in enumerate(axes))
    code = variants * size * (sum(work.operations.values()) + ending)
    return math.prod(counts) * (step + outer / steps) + _COMPILING * code


def _tiles(axes: Sequence[Axis], most: int) -> Iterator[dict[int, int]]:
    """Vectors along up to three of the inner rows and columns. A fold must meet its positions in order."""
    positions = [i for i, axis in enumerate(axes) if axis.strides[POSITION]]
    able = [i for i, axis in enumerate(axes) if axis.size > axis.lanes and i not in positions[:-1]]
    able = [i for role in ("row", "column") for i in [i for i in able if axes[i].role == role][-2:]]
    tiles: list[dict[int, int]] = [{}]
    for i in able:
        unrolls = [u for u in _UNROLLS[1:] if (u - 1) * axes[i].lanes < axes[i].size]
        tiles += [t | {i: u} for t in tiles for u in unrolls if len(t) < 3 and math.prod(t.values()) * u <= most]
    return iter(tiles)


def _evenly(size: int, parts: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` into at most `parts` nearly equal parts."""
    return -(-size // (unit * max(parts, 1))) * unit


def _with_tasks(axes: list[Axis], wanted: int, copies: int, folds: bool) -> list[Axis]:
    """Rows go first while they stay long, then columns, then one shared axis, then rows again."""
    axes = [dataclasses.replace(axis, task=_evenly(axis.size, 1, axis.tile)) for axis in axes]

    def cut(i: int, wanted: int, most: int) -> None:
        others = math.prod(axis.tasks for axis in axes) // axes[i].tasks
        parts = max(int(min(-(-wanted // others), most)), axes[i].tasks)
        axes[i] = dataclasses.replace(axes[i], task=_evenly(axes[i].size, parts, axes[i].tile))

    rows, columns = ([i for i, a in enumerate(axes) if a.role == r and not a.shared] for r in ("row", "column"))
    length = math.prod(axis.size / axis.lanes for axis in axes if axis.role == "row")
    for i in rows:
        cut(i, min(wanted, math.ceil(length / _ROWS)), _ALL)
    for i in columns:
        cut(i, wanted, _ALL)
    positions = [axis.size / axis.lanes for axis in axes if axis.strides[POSITION]]
    if shared := [i for i, a in enumerate(axes) if a.shared and bool(a.strides[POSITION]) == folds]:
        i = max(shared, key=lambda i: min(axes[i].size // axes[i].tile, _ALL if folds else wanted))
        runs = math.prod(axis.tasks for axis in axes) * math.ceil(math.prod(positions) / _LONGEST_FOLD)
        cut(i, max(wanted // 2, runs), copies)
    for i in rows:
        cut(i, wanted // 2, _ALL)
    return axes


def _with_blocks(axes: list[Axis], limits: dict[str, int]) -> list[Axis]:
    """The inner axes of each role are whole, as far as its limit in vectors goes."""
    axes = list(axes)
    for i, axis in reversed(list(enumerate(axes))):
        most = max(min(limits[axis.role] * axis.lanes, axis.task) // axis.tile, 1) * axis.tile
        block = _evenly(axis.task, math.ceil(axis.task / most), axis.tile)
        limits[axis.role] = limits[axis.role] // (block // axis.lanes) if block == axis.task else 0
        axes[i] = dataclasses.replace(axis, block=block)
    return axes


@functools.lru_cache(1024)
def planned(
    problem: Problem, term: Formula, step: Formula | None, itemsize: int, registers: tuple[int, int], cores: int
) -> Plan:
    """`step` is a fold's, `itemsize` that of the sums, and `registers` the bytes in one and their number."""
    work, lanes, held = _Work.of(term, step), registers[0] // itemsize, problem.held
    per_vector = (work.additions + sum(n for groups, n in work.operations.items() if len(groups) > 1)) / _OPERATIONS
    best: tuple[float, list[Axis], list[Layout], dict[int, int]] = (math.inf, [], [], {})
    for along in problem.vector_axes():
        axes, layouts = problem.nest(along, lanes)
        arrays = [*map(len, term.dtypes), work.results]
        copying = _COPY * sum(n * a.size * a.is_copy for n, a in zip(arrays, layouts, strict=True))
        if copying + per_vector * math.prod(-(-axis.size // axis.lanes) for axis in axes) < best[0]:
            for unrolls in _tiles(axes, registers[1] // work.results):
                if (cycles := copying + _cycles(axes, unrolls, work, held, registers[1])) < best[0]:
                    best = cycles, axes, layouts, unrolls
    cycles, axes, layouts, unrolls = best
    axes = [dataclasses.replace(axis, tile=axis.lanes * unrolls.get(i, 1)) for i, axis in enumerate(axes)]
    copies = max(_PRIVATE, *(a.size // 2 for a in layouts[:RESULT])) // (layouts[RESULT].size * work.results)
    axes = _with_tasks(
        axes, int(min(cycles / _TASK, cores * _TASKS_PER_CORE)) if cores > 1 else 1, copies, problem.folds
    )

    rows, steps = (math.prod(-(-a.task // a.tile) for a in axes if a.role == role) for role in ("row", "summed"))
    columns = math.prod(axis.tile // axis.lanes for axis in axes if axis.role == "column")
    room = PANEL // max(len(packed(term, held)) * columns * itemsize * (lanes if axes[-1].strides[held] else 1), 1)
    packs = rows > 2 and room >= (steps if step else 1)
    limits = {"row": _ROWS, "column": _ALL, "summed": _ALL if step else min(room if packs else _STEPS, _STEPS)}
    return Plan(tuple(_with_blocks(axes, limits)), tuple(layouts), held, packs, problem.onto == INPUTS, cycles)
