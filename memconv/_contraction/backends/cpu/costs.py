"""Estimates how many cycles a tile takes, to choose among tiles."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

from memconv._contraction.backends.cpu.nest import POSITION, RESULT, Axis
from memconv._contraction.formula import Formula
from memconv._contraction.sums import INPUTS

# What a core does in a cycle.
_OPERATIONS, _LOADS = 4, 2
# The cycles that an addition, the start of a tile, each unbroken run of its result, and a cache line take.
_LATENCY, _TILE_START, _RUN, _LINE = 4, 12, 20, 0.5
# The cycles that one more instruction must save in each run, to repay its compilation.
_COMPILING = 300
# Operations that count as other than one.
_WEIGHTS = {"constant": 0, "operand": 0, "bitcast_convert_type": 0, "xor": 0, "neg": 0, "div": 10, "sqrt": 14}
_ON_ADDERS, _ON_MULTIPLIERS, SUM = ("add", "sub", "max", "min"), ("mul", "fused"), -1
_UNROLLS = (2, 3, 4, 5, 6, 7, 8, 10, 12)
# With fewer summed steps, the held operand is read where it lies, and each array in its own order.
_PACKED_STEPS = 16

# How many vectors a tile has along some of the axes.
Unrolls = dict[int, int]


def for_multipliers(term: Formula) -> int | None:
    """An operation that should run as a multiply-add with 1, or `SUM` for the addition of the term to its sum.

    Recent x86 cores have adders beside their multipliers, which a term such as |x − t| would leave idle.
    """
    each = [(i, op.name) for i, op in enumerate(term.ops) if len(op.groups) > 1 and op.dtype.kind == "f"]
    additions = sum(term.ops[i].name != "mul" for i in term.results)
    if additions + sum((name in _ON_ADDERS) - (name in _ON_MULTIPLIERS) for _, name in each) < 2:
        return None
    return SUM if additions else next((i for i, name in each if name == "sub"), None)


@dataclasses.dataclass(frozen=True)
class Work:
    """The instructions of a term.

    Attributes:
        operations: how many depend on each set of groups.
        values: how many values each group hands to the rest of the term.
        additions: the results that no fused multiply-add takes in.
        spare: the registers for constants and intermediate values.
        ending: the instructions for each finished vector.
    """

    operations: dict[frozenset[int], float]
    values: collections.Counter[int]
    additions: int
    results: int
    spare: int
    ending: float

    @classmethod
    def of(cls, term: Formula, step: Formula | None) -> "Work":
        operations: dict[frozenset[int], float] = collections.defaultdict(float)
        for op in term.ops:
            operations[op.groups] += _WEIGHTS.get(op.name, 1)
        handed = {i for op in term.ops if len(op.groups) > 1 for i in op.args}.union(term.results)
        values = collections.Counter(min(term.ops[i].groups) for i in handed if len(term.ops[i].groups) == 1)
        additions = sum(term.ops[i].name != "mul" for i in term.results)
        constants = {op.bits or op.name for op in term.ops if op.name in ("constant", "abs")}
        is_long = sum(len(op.groups) > 1 for op in term.ops) > 2
        spare = 1 + min(max(len(constants) + (for_multipliers(term) is not None), is_long), 6)
        ending = sum(_WEIGHTS.get(op.name, 1) for op in step.ops) if step else 4 * len(term.results)
        return cls(operations, values, additions, len(term.results), spare, ending)

    def least_cycles(self, axes: Sequence[Axis]) -> float:
        """No tile does better."""
        each = self.additions + sum(count for groups, count in self.operations.items() if len(groups) > 1)
        return each / _OPERATIONS * math.prod(axis.vectors for axis in axes)


def copying(entries: int, room: int) -> int:
    """The cycles of transposed copies. More entries than `room` also take memory that the sum should not need."""
    return entries * (4 if entries <= room else 40)


def _collides(axes: Sequence[Axis], axis: Axis) -> bool:
    """Whether steps along `axis` shift a vector of the result by a part of its length, which stalls its next load."""
    windows_meet = axis.shared and axes[-1].shared and axes[-1].role != "summed"
    return windows_meet and axis.lanes == 1 and 0 < axis.strides[RESULT] < axes[-1].lanes


def tiles(axes: Sequence[Axis], most: int) -> list[Unrolls]:
    """Tiles of at most `most` vectors, along up to three inner rows and columns. A fold's positions keep order."""
    positions = [i for i, axis in enumerate(axes) if axis.strides[POSITION]]
    able = [i for i, a in enumerate(axes) if a.vectors > 1 and i not in positions[:-1] and not _collides(axes, a)]
    found: list[Unrolls] = [{}]
    for role in ("row", "column"):
        for i in [i for i in able if axes[i].role == role][-2:]:
            found += [
                tile | {i: unroll}
                for tile in found
                for unroll in _UNROLLS
                if unroll <= axes[i].vectors and len(tile) < 3 and math.prod(tile.values()) * unroll <= most
            ]
    return found


def cycles(axes: Sequence[Axis], unrolls: Unrolls, work: Work, held: int, registers: int) -> tuple[float, bool]:
    """The whole sum's, and whether the held operand should be packed."""
    counts = [-(-axis.vectors // unrolls.get(i, 1)) for i, axis in enumerate(axes)]
    summed = [axis for axis in axes if axis.role == "summed"]
    steps, rows = (math.prod(n for n, a in zip(counts, axes, strict=True) if a.role == r) for r in ("summed", "row"))
    streams = [any(axis.strides[group] for axis in summed) for group in range(RESULT)]
    collides = any(_collides(axes, axis) for axis in axes)
    packs, folds = rows > 2 and steps >= _PACKED_STEPS, any(axis.strides[POSITION] for axis in axes)

    def distinct(kinds: Collection[int], whole: bool = False) -> float:
        """How many vectors of a whole or an average tile differ in these arrays. Positions and taps may meet."""
        lengths: dict[tuple[int, ...], float] = {}
        for i in unrolls:
            if any(move := tuple(axes[i].strides[kind] * axes[i].lanes for kind in kinds)):
                lengths[move] = lengths.get(move, 1) + (unrolls[i] if whole else axes[i].vectors / counts[i]) - 1
        return math.prod(lengths.values())

    def lines(group: int) -> float:
        """How many new cache lines a step meets."""
        apart = math.prod(n for i, n in unrolls.items() if axes[i].strides[group] >= 8 and axes[i].lanes == 1)
        wide = -(-unrolls.get(len(axes) - 1, 1) * axes[-1].lanes // 16) if axes[-1].strides[group] else 1
        return apart * wide * min(summed[-1].strides[group] * summed[-1].lanes / 16, 1)

    size, tile = math.prod(unrolls.values()), distinct([RESULT, POSITION])
    loaded = [work.values[group] * distinct([group]) for group in range(RESULT)]
    moving = sorted((g for g in range(RESULT) if streams[g]), key=loaded.__getitem__)
    steady = sum(loaded[g] for g in range(RESULT) if not streams[g])
    # Registers hold the sums, and a step's values: of the group with the most, only those of one vector at a time.
    free = registers - distinct([RESULT, POSITION], True) * work.results - work.spare
    free -= sum(work.values[g] * (1 if g == moving[-1] else distinct([g], True)) for g in moving)
    # Without some slack, LLVM puts sums on the stack in place of what stays the same.
    if size > 1 and (free < 0 or (steady > free and free + work.spare < work.results + 4)):
        return math.inf, False
    inner, outer = work.additions * distinct(range(POSITION + 1)), 0.0
    for groups, count in work.operations.items():
        if groups == {held} and packs:
            inner += (count + 2 * work.values[held]) * distinct(groups) / rows
        elif any(streams[group] for group in groups):
            inner += count * distinct(groups)
        else:
            outer += count * distinct(groups)
    # What stays the same along the sum is read from the stack if no register is left. The input, which a term usually
    # subtracts from, then takes an instruction of its own.
    loads = sum(loaded) - steady + max(steady - max(free, 0), 0) * (1 if streams[INPUTS] else 2)
    # A vector that slides by less than its length often straddles two cache lines.
    moves = {g: summed[-1].strides[g] * summed[-1].lanes for g in moving if axes[-1].strides[g]}
    loads += sum(loaded[g] for g, move in moves.items() if 0 < move < axes[-1].lanes)
    cached = packs or (folds and steps < _PACKED_STEPS)
    waiting = _LINE * sum(work.values[g] * lines(g) for g in moving if not (cached and g == held))
    # Where positions and taps meet, several terms of a step wait for one sum.
    meeting = [unroll for i, unroll in unrolls.items() if axes[i].shared and axes[i].lanes == 1]
    chain = min(meeting, default=1) if size > distinct([RESULT, POSITION], True) else 1
    step = max(inner / _OPERATIONS + loads / (4 * _LOADS) + waiting + 0.5, loads / _LOADS, _LATENCY * chain)
    tails = [(axes[i].vectors % n * counts[i] / axes[i].vectors, counts[i]) for i, n in unrolls.items()]
    step += sum(max(_LATENCY + 1 - step * share, 0) / count for share, count in tails if share)  # A short tile waits.
    ending = work.ending + 10 * work.results * (axes[-1].role == "summed" or collides)
    runs = tile * counts[-1] / axes[-1].vectors if axes[-1].role != "summed" and counts[-1] > 1 and not folds else 1
    outer = _TILE_START + _RUN * runs + (outer + tile * ending) / _OPERATIONS + steady / _LOADS
    ragged = sum(0 < axis.size % (axis.lanes * unrolls.get(i, 1)) < axis.size for i, axis in enumerate(axes))
    code = 2**ragged * size * (sum(work.operations.values()) + ending)
    return math.prod(counts) * (step + outer / min(steps, 256)) + _COMPILING * code, packs
