"""Writes the function that runs one task of a plan:

    for each block of rows and summed steps:
        for each tile of columns:
            pack the held operand
            for each tile of rows:
                for each summed step: add the terms to the tile
                let the kernel finish the tile

Without packing, rows and columns go in the order of their axes if the result has positions, as it then lies in memory.
"""

import abc
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import ir

from memconv._contraction.backends.cpu.costs import SUM, for_multipliers
from memconv._contraction.backends.cpu.instructions import I64, POINTER, Builder, Index, Values, constant, vector
from memconv._contraction.backends.cpu.nest import EXAMPLE, RESULT
from memconv._contraction.backends.cpu.plan import PANEL, Plan, packed
from memconv._contraction.backends.cpu.processor import Processor
from memconv._contraction.formula import Formula
from memconv._contraction.sums import IDENTITY


class Span(NamedTuple):
    """A range of an axis. That of a tile has a known `length`."""

    low: Index
    high: Index
    length: int = 0


class Point(NamedTuple):
    """A vector of a tile: its offset in each kind of array, and how many of its lanes are real."""

    offsets: tuple[int, ...]
    width: int


Spans = dict[int, Span]
Body = Callable[[Spans, Values], Values]
# The sums for each place in the result.
Tile = dict[Point, Values]


class Terms:
    """Computes the operations of a formula at the points of a tile, each once for all points that share it."""

    def __init__(self, loops: "Loops", formula: Formula, spans: Spans, known: dict[Any, ir.Value]) -> None:
        self.loops, self.ops, self.known = loops, formula.ops, known
        self.arrays = [
            [(loops.b.offset(array, dtype, start), dtype) for array, dtype in members]
            for group, members in enumerate(loops.operands)
            for start in [loops.start(spans, group)]
        ]

    def key(self, index: int, point: Point) -> tuple[int, ...]:
        """It ends with the lanes to read, or 0 if all lanes are equal."""
        groups = sorted(self.ops[index].groups)
        along_lanes = any(self.loops.axes[-1].strides[group] for group in groups)
        return index, *(point.offsets[group] for group in groups), point.width * along_lanes

    def value(self, index: int, point: Point) -> ir.Value:
        b, lanes, known, pending = self.loops.b, self.loops.lanes, self.known, [index]
        while pending:
            if (key := self.key(pending[-1], point)) in known:
                pending.pop()
            elif (op := self.ops[pending[-1]]).name == "operand":
                array, dtype = self.arrays[op.place[0]][op.place[1]]
                address = b.offset(array, dtype, point.offsets[op.place[0]])
                known[key] = b.convert(b.read(address, dtype, key[-1], lanes), op.dtype)
            elif missing := [i for i in op.args if self.key(i, point) not in known]:
                pending += missing
            else:
                args = [known[self.key(i, point)] for i in op.args]
                if self.ops is self.loops.term.ops and pending[-1] == self.loops.multiplied:
                    known[key] = b.math("fma", b.fneg(args[1]), self.loops.one, args[0])
                else:
                    known[key] = b.operation(self.ops, pending[-1], args, lanes, not self.loops.kernel.exact)
        return known[self.key(index, point)]


class Loops:
    def __init__(self, kernel: "Kernel", function: ir.Function) -> None:
        self.kernel, self.plan, self.axes, self.term = kernel, kernel.plan, kernel.plan.axes, kernel.term
        self.b = b = Builder(function.append_basic_block())
        self.lanes, self.dtype = self.plan.lanes, self.term.dtypes[0][0]
        self.rows, self.columns, self.summed = (
            [i for i, axis in enumerate(self.axes) if axis.role == role] for role in ("row", "column", "summed")
        )
        has_adders = kernel.processor.triple.startswith("x86") and kernel.combine == "sum" and self.lanes > 1
        self.multiplied = for_multipliers(self.term) if has_adders else None
        self.one = None if self.multiplied is None else b.unknown(constant(vector(self.dtype, self.lanes), 1.0))
        self.panel = b.alloca(ir.IntType(8), PANEL)
        self.panel.type, self.panel.align = POINTER, 64
        arrays = (b.load(b.offset(function.args[0], np.int64, i), typ=POINTER) for i in itertools.count())
        self.operands = [[(next(arrays), dtype) for dtype in group] for group in kernel.stored]
        self.others = list(itertools.islice(arrays, kernel.others))

        # The task's range of each axis, and which copy of the result is its own.
        self.whole, self.task = Spans(), (task := function.args[1])
        self.copy: Index = 0
        for i, axis in reversed(list(enumerate(self.axes))):
            part: Index = 0
            if axis.tasks > 1:
                part, task = b.urem(task, I64(axis.tasks)), b.udiv(task, I64(axis.tasks))
            self.copy = b.plus(self.copy, part, int(axis.shared))
            low = b.plus(0, part, axis.task)
            self.whole[i] = Span(low, b.least(b.plus(low, axis.task), axis.size))

    def start(self, spans: Spans, kind: int) -> Index:
        """Where `spans` begin in one kind of array."""
        start: Index = 0
        for i, axis in enumerate(self.axes):
            start = self.b.plus(start, spans[i].low, axis.strides[kind])
        return start

    def is_first(self, spans: Spans) -> ir.Value:
        """Whether this task has not met the tile's entries of the result before."""
        b, first = self.b, ir.IntType(1)(1)
        for i in (i for i, axis in enumerate(self.axes) if axis.shared):
            first = b.and_(first, b.icmp_signed("==", b.index(spans[i].low), b.index(self.whole[i].low)))
        return first

    def tiles(self, axes: Sequence[int], spans: Spans, body: Body, state: Values) -> Values:
        """The last tile of an axis has code of its own if it is shorter, so nothing is ever filled up."""
        if not axes:
            return body(spans, state)
        b, (i, *rest) = self.b, axes
        (low, high, _), size, tile = spans[i], self.axes[i].size, self.axes[i].tile

        def of(length: int) -> Callable[[Index, Values], Values]:
            return lambda start, state: self.tiles(rest, spans | {i: Span(start, 0, length)}, body, state)

        if size >= tile:
            state = b.loop(low, b.least(high, size - size % tile) if size % tile else high, tile, of(tile), state)
        return b.loop(size - size % tile, high, tile, of(size % tile), state) if size % tile else state

    def blocks(self, axes: Sequence[int], spans: Spans) -> Values:
        if not axes:
            if self.plan.packs:
                return self.tiles(self.columns, spans, self._column, [])
            order = sorted(self.rows + self.columns) if self.plan.writes_positions else self.columns + self.rows
            return self.tiles(order, spans, self._tile, [])
        b, (i, *rest) = self.b, axes
        (low, high, _), block = spans[i], self.axes[i].block
        if block >= self.axes[i].task:
            return self.blocks(rest, spans)

        def body(start: Index, _: Values) -> Values:
            return self.blocks(rest, spans | {i: Span(start, b.least(b.plus(start, block), high))})

        return b.loop(low, high, block, body, [])

    def points(self, spans: Spans, axes: Sequence[int]) -> list[Point]:
        points = [Point((0,) * (EXAMPLE + 1), spans[len(self.axes) - 1].length or self.lanes)]
        for i in axes:
            axis, length = self.axes[i], spans[i].length
            points = [
                Point(
                    tuple(offset + j * stride for offset, stride in zip(offsets, axis.strides, strict=True)),
                    min(length - j, self.lanes) if axis.lanes > 1 else width,
                )
                for offsets, width in points
                for j in range(0, length, axis.lanes)
            ]
        return points

    def place(self, point: Point) -> Point:
        """Points of one place share their sums."""
        return Point((0, 0, 0, *point.offsets[RESULT:]), 1 if self.axes[-1].role == "summed" else point.width)

    def _slots(self, spans: Spans, cursor: ir.Value, visit: Callable[[ir.Value, int, int, Point], None]) -> ir.Value:
        """Visits the panel's entries for one summed step, and returns where the next step's begin."""
        width = self.lanes if self.axes[-1].strides[self.plan.held] else 1
        slots = list(itertools.product(self.points(spans, self.columns), packed(self.term, self.plan.held)))
        for n, (point, index) in enumerate(slots):
            visit(self.b.offset(cursor, self.dtype, n * width), width, index, point)
        return self.b.offset(cursor, self.dtype, len(slots) * width)

    def _column(self, spans: Spans, _: Values) -> Values:
        def pack(spans: Spans, state: Values) -> Values:
            terms = Terms(self, self.term, spans, {})
            return [self._slots(spans, state[0], lambda at, width, *what: self.b.write(at, terms.value(*what), width))]

        self.tiles(self.summed, spans, pack, [self.panel])
        return self.tiles(self.rows, spans, self._tile, [])

    def _tile(self, spans: Spans, _: Values) -> Values:
        b, kernel, results, across = self.b, self.kernel, self.term.results, self.axes[-1].role == "summed"
        # The side with more values goes outermost, so that only the other's stay in registers.
        rows, columns = len(self.points(spans, self.rows)), len(self.points(spans, self.columns))
        more_rows = rows > columns * len(kernel.stored[self.plan.held])
        order = self.rows + self.columns if more_rows else self.columns + self.rows

        steady = {group for group in range(RESULT) if not any(self.axes[i].strides[group] for i in self.summed)}
        steady -= {self.plan.held} if self.plan.packs else set()
        before, places = Terms(self, self.term, spans, {}), dict[Point, int]()
        for point in self.points(spans, order):
            places.setdefault(self.place(point), len(places) * len(results))
            for index in (index for index, op in enumerate(self.term.ops) if op.groups <= steady and self.summed):
                before.value(index, point)

        def add(spans: Spans, state: Values) -> Values:
            (*sums, cursor), terms = state, Terms(self, self.term, spans, dict(before.known))

            def unpack(address: ir.Value, width: int, index: int, point: Point) -> None:
                terms.known[terms.key(index, point)] = b.read(address, self.dtype, width * (width > 1), self.lanes)

            cursor = self._slots(spans, cursor, unpack) if self.plan.packs else cursor
            for point in self.points(spans, order):
                for n, index in enumerate(results, places[self.place(point)]):
                    if self.multiplied == SUM and self.term.ops[index].name != "mul":
                        new = b.math("fma", terms.value(index, point), self.one, sums[n])
                    else:
                        new = b.combined(kernel.combine, sums[n], terms.value(index, point), fuse=not kernel.exact)
                    partial = across and point.width < self.lanes
                    sums[n] = b.select(b.mask(point.width, self.lanes), new, sums[n]) if partial else new
            return [*sums, cursor]

        identity = constant(vector(self.dtype, self.lanes), IDENTITY[kernel.combine])
        *sums, _cursor = self.tiles(self.summed, spans, add, [identity] * len(places) * len(results) + [self.panel])
        sums = [b.across(kernel.combine, total) for total in sums] if across else sums
        sums = [b.math("sqrt", total) for total in sums] if kernel.rooted else sums
        kernel.finish(self, spans, {point: sums[n : n + len(results)] for point, n in places.items()})
        return []


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """All that decides a function's machine code. Its arrays begin with the operands, and end with the results.

    Attributes:
        stored: the types of each group's arrays.
    """

    processor: Processor
    plan: Plan
    term: Formula
    stored: tuple[tuple[np.dtype, ...], ...]
    combine: str
    rooted: bool
    exact: bool

    @property
    def key(self) -> int:
        """The same in every process."""
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:8], signed=True)

    @property
    @abc.abstractmethod
    def results(self) -> list[jax.ShapeDtypeStruct]: ...

    @property
    def others(self) -> int:
        """How many arrays follow the operands."""
        return len(self.results)

    def module(self, name: str) -> ir.Module:
        """With `void name(void **arrays, int64 task)`."""
        module = ir.Module()
        module.triple = self.processor.triple
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64]), name)
        function.attributes.add("nounwind")
        self._write(loops := Loops(self, function))
        loops.b.ret_void()
        return module

    def _write(self, loops: Loops) -> None:
        loops.blocks(loops.rows + loops.summed, loops.whole)

    def _addresses(self, loops: Loops, spans: Spans) -> Values:
        """Where the tile begins in each result."""
        b, results = loops.b, self.results
        start = b.plus(loops.start(spans, RESULT), loops.copy, self.plan.layouts[RESULT].size)
        return [b.offset(a, like.dtype, start) for a, like in zip(loops.others[-len(results) :], results, strict=True)]

    def finish(self, loops: Loops, spans: Spans, tile: Tile) -> None:
        """Takes a tile's sums."""
        raise NotImplementedError
