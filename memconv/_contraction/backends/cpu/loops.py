"""Generates the function that runs one task of a plan.

for each block of rows and summed steps:
    for each tile of columns:
        pack the held operand
        for each tile of rows:
            for each summed step: add the terms to the tile
            store the tile, or fold it

Without packing, rows and columns go in the order of their axes.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from memconv._contraction.backends.cpu.instructions import I64, POINTER, Builder, Index, Values, constant, vector
from memconv._contraction.backends.cpu.nest import EXAMPLE, POSITION, RESULT
from memconv._contraction.backends.cpu.plan import PANEL, Plan, packed
from memconv._contraction.backends.cpu.processor import Processor
from memconv._contraction.formula import Formula
from memconv._contraction.sums import IDENTITY


@dataclasses.dataclass(frozen=True)
class Kernel:
    """All that decides the machine code. Its arrays are the operands, a fold's `valid` and `rate`, and the results.

    Attributes:
        stored: the types of each group's arrays.
        step: takes a fold's state, and (sum, position, valid, rate), to its next state.
        start: that state's first value.
    """

    processor: Processor
    plan: Plan
    term: Formula
    stored: tuple[tuple[np.dtype, ...], ...]
    combine: str
    rooted: bool
    exact: bool
    step: Formula | None = None
    start: tuple[float, ...] = ()

    @property
    def key(self) -> int:
        """The same in every process."""
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:8], signed=True)

    def module(self, name: str) -> ir.Module:
        """With `void name(void **arrays, int64 task)`."""
        module = ir.Module()
        module.triple = self.processor.triple
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64]), name)
        function.attributes.add("nounwind")
        _Loops(self, function).task(function.args[1])
        return module


class _Span(NamedTuple):
    """A range of an axis. That of a tile has a known `length`."""

    low: Index
    high: Index
    length: int = 0


class _Point(NamedTuple):
    """A vector of a tile: its offset in each kind of array, and how many of its lanes are real."""

    offsets: tuple[int, ...]
    width: int


Spans = dict[int, _Span]
Body = Callable[[Spans, Values], Values]


class _Loops:
    def __init__(self, kernel: Kernel, function: ir.Function) -> None:
        self.kernel, self.plan, self.axes, self.term = kernel, kernel.plan, kernel.plan.axes, kernel.term
        self.b = b = Builder(function.append_basic_block())
        self.lanes, self.dtype = self.plan.lanes, self.term.dtypes[0][0]
        self.rows, self.columns, self.summed = (
            [i for i, axis in enumerate(self.axes) if axis.role == role] for role in ("row", "column", "summed")
        )
        self.panel = b.alloca(ir.IntType(8), PANEL)
        self.panel.type, self.panel.align = POINTER, 64
        arrays = (b.load(b.offset(function.args[0], np.int64, i), typ=POINTER) for i in itertools.count())
        self.operands = [[next(arrays) for _ in group] for group in kernel.stored]
        if kernel.step:
            self.valid, self.rate = next(arrays), b.load(next(arrays), typ=vector(self.dtype, 1).element)
        self.types = kernel.step.dtypes[0] if kernel.step else [self.dtype] * len(self.term.results)
        self.results = [next(arrays) for _ in self.types]

    def task(self, task: ir.Value) -> None:
        b, self.whole = self.b, Spans()
        for i, axis in reversed(list(enumerate(self.axes))):
            part: Index = 0
            if axis.tasks > 1:
                part, task = b.urem(task, I64(axis.tasks)), b.udiv(task, I64(axis.tasks))
            if axis.shared:
                start = b.plus(0, part, self.plan.layouts[RESULT].size)
                self.results = [b.offset(a, dtype, start) for a, dtype in zip(self.results, self.types, strict=True)]
            low = b.plus(0, part, axis.task)
            self.whole[i] = _Span(low, b.least(b.plus(low, axis.task), axis.size))
        self._blocks(self.rows + self.summed, self.whole)
        b.ret_void()

    def _blocks(self, axes: Sequence[int], spans: Spans) -> Values:
        if not axes:
            if self.plan.packs:
                return self._tiles(self.columns, spans, self._column, [])
            return self._tiles(sorted(self.rows + self.columns), spans, self._tile, [])
        b, (i, *rest) = self.b, axes
        (low, high, _), block = spans[i], self.axes[i].block
        if block >= self.axes[i].task:
            return self._blocks(rest, spans)

        def body(start: Index, _: Values) -> Values:
            return self._blocks(rest, spans | {i: _Span(start, b.least(b.plus(start, block), high))})

        return b.loop(low, high, block, body, [])

    def _tiles(self, axes: Sequence[int], spans: Spans, body: Body, state: Values) -> Values:
        """The last tile of an axis has code of its own if it is shorter, so nothing is ever filled up."""
        if not axes:
            return body(spans, state)
        b, (i, *rest) = self.b, axes
        (low, high, _), size, tile = spans[i], self.axes[i].size, self.axes[i].tile

        def of(length: int) -> Callable[[Index, Values], Values]:
            return lambda start, state: self._tiles(rest, spans | {i: _Span(start, 0, length)}, body, state)

        if size >= tile:
            state = b.loop(low, b.least(high, size - size % tile) if size % tile else high, tile, of(tile), state)
        return b.loop(size - size % tile, high, tile, of(size % tile), state) if size % tile else state

    def _points(self, spans: Spans, axes: Sequence[int]) -> list[_Point]:
        """The last axis is that of the lanes."""
        points = [_Point((0,) * (EXAMPLE + 1), spans[len(self.axes) - 1].length or self.lanes)]
        for i in axes:
            axis, length = self.axes[i], spans[i].length
            points = [
                _Point(
                    tuple(offset + j * stride for offset, stride in zip(offsets, axis.strides, strict=True)),
                    min(length - j, self.lanes) if axis.lanes > 1 else count,
                )
                for offsets, count in points
                for j in range(0, length, axis.lanes)
            ]
        return points

    def _start(self, spans: Spans, kind: int) -> Index:
        start: Index = 0
        for i, axis in enumerate(self.axes):
            start = self.b.plus(start, spans[i].low, axis.strides[kind])
        return start

    def _key(self, index: int, point: _Point) -> Any:
        """Points with the same key share the value of an operation."""
        groups = sorted(self.term.ops[index].groups)
        along_lanes = any(self.axes[-1].strides[group] for group in groups)
        return index, *(point.offsets[group] for group in groups), point.width * along_lanes

    def _evaluator(self, spans: Spans, known: dict[Any, ir.Value]) -> Callable[[int, _Point], ir.Value]:
        """Gives the value of an operation of the term at a point, and adds it to `known`."""
        b, ops, stored = self.b, self.term.ops, self.kernel.stored
        starts = [self._start(spans, group) for group in range(RESULT)]
        arrays = [
            [b.offset(*pair, starts[g]) for pair in zip(self.operands[g], stored[g], strict=True)] for g in range(3)
        ]

        def value(index: int, point: _Point) -> ir.Value:
            pending = [index]
            while pending:
                if (key := self._key(pending[-1], point)) in known:
                    pending.pop()
                elif (op := ops[pending[-1]]).name == "operand":
                    group, member = op.place
                    address = b.offset(arrays[group][member], stored[group][member], point.offsets[group])
                    known[key] = b.convert(b.read(address, stored[group][member], key[-1], self.lanes), op.dtype)
                elif missing := [i for i in op.args if self._key(i, point) not in known]:
                    pending += missing
                else:
                    args = [known[self._key(i, point)] for i in op.args]
                    known[key] = b.operation(ops, pending[-1], args, self.lanes, not self.kernel.exact)
            return known[self._key(index, point)]

        return value

    def _slots(self, spans: Spans, cursor: ir.Value, visit: Callable[[ir.Value, int, _Point], None]) -> ir.Value:
        """Visits the panel's entries for one summed step, and returns where the next step's begin."""
        width = self.lanes if self.axes[-1].strides[self.plan.held] else 1
        slots = list(itertools.product(self._points(spans, self.columns), packed(self.term, self.plan.held)))
        for n, (point, index) in enumerate(slots):
            visit(self.b.offset(cursor, self.dtype, n * width), index, point)
        return self.b.offset(cursor, self.dtype, len(slots) * width)

    def _column(self, spans: Spans, _: Values) -> Values:
        count = self.lanes if self.axes[-1].strides[self.plan.held] else 1

        def pack(spans: Spans, state: Values) -> Values:
            value = self._evaluator(spans, {})
            return [self._slots(spans, state[0], lambda at, *what: self.b.write(at, value(*what), count))]

        self._tiles(self.summed, spans, pack, [self.panel])
        return self._tiles(self.rows, spans, self._tile, [])

    def _tile(self, spans: Spans, _: Values) -> Values:
        b, kernel, ops, across = self.b, self.kernel, self.term.ops, self.axes[-1].role == "summed"
        # The side with more values goes outermost, so that only the other's stay in registers.
        sides = [(self.plan.held, self.columns), (None, self.rows)]
        sides.sort(key=lambda side: -len(self._points(spans, side[1])) * (len(kernel.stored[side[0] or 0])))
        order = sides[0][1] + sides[1][1]

        def place(point: _Point) -> _Point:
            return _Point((0, 0, 0, *point.offsets[RESULT:]), 1 if across else point.width)

        steady = {g for g in range(RESULT) if not any(self.axes[i].strides[g] for i in self.summed)}
        steady -= {self.plan.held} if self.plan.packs else set()
        before: dict[Any, ir.Value] = {}
        value, places = self._evaluator(spans, before), dict[_Point, int]()
        for point in self._points(spans, order):
            places.setdefault(place(point), len(places) * len(self.term.results))
            for index in (index for index, op in enumerate(ops) if op.groups <= steady and self.summed):
                value(index, point)
        identity = constant(vector(self.dtype, self.lanes), IDENTITY[kernel.combine])

        def add(spans: Spans, state: Values) -> Values:
            (*sums, cursor), known = state, dict(before)

            def unpack(address: ir.Value, index: int, point: _Point) -> None:
                key = self._key(index, point)
                known[key] = b.read(address, self.dtype, self.lanes if key[-1] else 0, self.lanes)

            cursor = self._slots(spans, cursor, unpack) if self.plan.packs else cursor
            value = self._evaluator(spans, known)
            for point in self._points(spans, order):
                for n, index in enumerate(self.term.results, places[place(point)]):
                    new = b.combined(kernel.combine, sums[n], value(index, point), fuse=not kernel.exact)
                    partial = across and point.width < self.lanes
                    sums[n] = b.select(b.mask(point.width, self.lanes), new, sums[n]) if partial else new
            return [*sums, cursor]

        *sums, _ = self._tiles(
            self.summed, spans, add, [identity] * len(places) * len(self.term.results) + [self.panel]
        )
        sums = [b.across(kernel.combine, total) for total in sums] if across else sums
        sums = [b.math("sqrt", total) for total in sums] if kernel.rooted else sums
        tile = {point: sums[n : n + len(self.term.results)] for point, n in places.items()}
        (self._fold if kernel.step else self._store)(spans, tile)
        return []

    def _is_first(self, spans: Spans) -> ir.Value:
        """Whether this task has not met the tile's entries of the result before."""
        b, first = self.b, ir.IntType(1)(1)
        for i in (i for i, axis in enumerate(self.axes) if axis.shared):
            first = b.and_(first, b.icmp_signed("==", b.index(spans[i].low), b.index(self.whole[i].low)))
        return first

    def _addresses(self, spans: Spans) -> Callable[[int], Values]:
        start = self._start(spans, RESULT)
        arrays = [(self.b.offset(a, dtype, start), dtype) for a, dtype in zip(self.results, self.types, strict=True)]
        return lambda offset: [self.b.offset(*array, offset) for array in arrays]

    def _store(self, spans: Spans, tile: dict[_Point, Values]) -> None:
        b, addresses = self.b, self._addresses(spans)

        def store(adding: bool) -> None:
            for (offsets, count), sums in tile.items():
                for address, total in zip(addresses(offsets[RESULT]), sums, strict=True):
                    if adding:
                        total = b.combined(
                            self.kernel.combine, b.read(address, self.dtype, count, total.type.count), total
                        )
                    b.write(address, total, count)

        if self.plan.scatters or self.plan.writes_once:
            return store(self.plan.scatters)
        with b.if_else(self._is_first(spans)) as branches:
            for branch, adding in zip(branches, (False, True), strict=True):
                with branch:
                    store(adding)
        return None

    def _fold(self, spans: Spans, tile: dict[_Point, Values]) -> None:
        step = self.kernel.step
        assert step
        b, addresses, first, vectors = self.b, self._addresses(spans), self._is_first(spans), self.axes[-1]
        lanes, by_position = 1 if vectors.role == "summed" else self.lanes, vectors.strides[POSITION]
        integers = vector(np.int32, lanes)
        position = b.splat(b.trunc(b.index(self._start(spans, POSITION)), integers.element), lanes)
        valid, rate = b.offset(self.valid, np.int32, self._start(spans, EXAMPLE)), b.splat(self.rate, lanes)
        for offset, group in itertools.groupby(sorted(tile), lambda point: point.offsets[RESULT]):
            points = list(group)
            count = lanes if by_position else points[0].width
            state = [
                b.select(first, constant(vector(dtype, lanes), start), b.read(address, dtype, count, lanes))
                for address, dtype, start in zip(addresses(offset), self.types, self.kernel.start, strict=True)
            ]
            example = b.offset(valid, np.int32, points[0].offsets[EXAMPLE])
            end = b.read(example, np.int32, count * vectors.strides[EXAMPLE], lanes)
            for point in points:
                positions = b.add(position, integers([point.offsets[POSITION] + i * by_position for i in range(lanes)]))
                real = b.select(b.mask(point.width, lanes), end, integers(None)) if by_position else end
                state = b.formula(step, [state, [tile[point][0], positions, real, rate]])
            for address, part in zip(addresses(offset), state, strict=True):
                b.write(address, part, count)
