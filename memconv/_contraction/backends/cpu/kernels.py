"""What the loops do with a tile of sums: store it, fold it, or pull its cotangent back."""

import dataclasses
import itertools

import jax
import numpy as np
from llvmlite import ir

from memconv._contraction.backends.cpu.instructions import I32, I64, Values, constant, vector
from memconv._contraction.backends.cpu.loops import Kernel, Loops, Point, Span, Spans, Terms, Tile
from memconv._contraction.backends.cpu.nest import EXAMPLE, POSITION, RESULT
from memconv._contraction.formula import Formula
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS


@dataclasses.dataclass(frozen=True)
class SumKernel(Kernel):
    """After the operands come the copies of each result. A lone one has its `shape`, so that XLA can work in place."""

    shape: tuple[int, ...]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = self.shape if self.plan.copies == 1 else (self.plan.copies, *self.shape)
        return [jax.ShapeDtypeStruct(shape, self.term.dtypes[0][0])] * len(self.term.results)

    def finish(self, loops: Loops, spans: Spans, tile: Tile) -> None:
        b, arrays = loops.b, self._addresses(loops, spans)

        def store(adding: bool) -> None:
            for (offsets, width), sums in tile.items():
                for array, total in zip(arrays, sums, strict=True):
                    address = b.offset(array, loops.dtype, offsets[RESULT])
                    if adding:
                        total = b.combined(self.combine, b.read(address, loops.dtype, width, total.type.count), total)
                    b.write(address, total, width)

        if self.plan.scatters or self.plan.writes_once:
            store(self.plan.scatters)
            return
        with b.if_else(loops.is_first(spans)) as branches:
            for branch, adding in zip(branches, (False, True), strict=True):
                with branch:
                    store(adding)


def _positions(loops: Loops, spans: Spans, tile: Tile) -> dict[Point, Values]:
    """The position of each lane, and how many positions of its example are valid: none for a lane that is not real."""
    b, vectors, found = loops.b, loops.axes[-1], {}
    lanes, step = 1 if vectors.role == "summed" else loops.lanes, vectors.strides[POSITION]
    integers = vector(np.int32, lanes)
    first = b.splat(b.trunc(b.index(loops.start(spans, POSITION)), I32), lanes)
    valid = b.offset(loops.others[0], np.int32, loops.start(spans, EXAMPLE))
    ends = {
        (example, width): b.read(b.offset(valid, np.int32, example), np.int32, width * vectors.strides[EXAMPLE], lanes)
        for example, width in dict.fromkeys((point.offsets[EXAMPLE], point.width) for point in tile)
    }
    for point in tile:
        end = ends[point.offsets[EXAMPLE], point.width]
        found[point] = [
            b.add(first, integers([point.offsets[POSITION] + lane * step for lane in range(lanes)])),
            b.select(b.mask(point.width, lanes), end, integers(None)) if step else end,
        ]
    return found


@dataclasses.dataclass(frozen=True)
class FoldKernel(Kernel):
    """After the operands come `valid`, `rate` and the parts of the state.

    Attributes:
        step: takes the state, and (sum, position, valid, rate), to the next state.
    """

    step: Formula
    start: tuple[float, ...]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        dtypes = self.step.dtypes[0]
        return [jax.ShapeDtypeStruct((self.plan.copies, self.plan.layouts[RESULT].size), dtype) for dtype in dtypes]

    @property
    def others(self) -> int:
        return 2 + len(self.results)

    def finish(self, loops: Loops, spans: Spans, tile: Tile) -> None:
        b, dtypes, first = loops.b, self.step.dtypes[0], loops.is_first(spans)
        arrays, positions = self._addresses(loops, spans), _positions(loops, spans, tile)
        lanes = next(iter(tile.values()))[0].type.count
        rate = b.read(loops.others[1], loops.dtype, 0, lanes)
        for offset, group in itertools.groupby(sorted(tile), lambda point: point.offsets[RESULT]):
            points = list(group)
            width = lanes if loops.axes[-1].strides[POSITION] else points[0].width
            addresses = [b.offset(array, dtype, offset) for array, dtype in zip(arrays, dtypes, strict=True)]
            state = [
                b.select(first, constant(vector(dtype, lanes), start), b.read(address, dtype, width, lanes))
                for address, dtype, start in zip(addresses, dtypes, self.start, strict=True)
            ]
            for point in points:
                state = b.formula(self.step, [state, [*tile[point], *positions[point], rate]])
            for address, part in zip(addresses, state, strict=True):
                b.write(address, part, width)


@dataclasses.dataclass(frozen=True)
class _GradientKernel(Kernel):
    """Adds windows to both gradients. Tasks divide the examples alone, and each has its own gradient of the kernel.

    Attributes:
        gradients: a term whose one output is the cotangent.
        onto: the group that each of its results is summed onto.
    """

    gradients: Formula
    onto: tuple[int, ...]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        shapes = [(self.plan.tasks if group == KERNELS else 1, self.plan.layouts[group].size) for group in self.onto]
        return [jax.ShapeDtypeStruct(shape, self.term.dtypes[0][0]) for shape in shapes]

    def _scatter(self, loops: Loops, spans: Spans, cotangents: dict[Point, ir.Value]) -> None:
        b, dtype, lanes, ops = loops.b, loops.dtype, loops.lanes, self.gradients.ops
        (cotangent,) = (i for i, op in enumerate(ops) if op.name == "operand" and op.place[0] == OUTPUTS)
        results = list(zip(self.gradients.results, self.onto, loops.others[-len(self.onto) :], strict=True))

        def step(spans: Spans, _: Values) -> Values:
            terms, sums = Terms(loops, self.gradients, spans, {}), dict[tuple[int, int, int], ir.Value]()
            terms.known |= {terms.key(cotangent, point): value for point, value in cotangents.items()}
            starts = {}
            for _index, group, array in results:
                copy = self.plan.layouts[group].size * (group == KERNELS)
                starts[group] = b.offset(array, dtype, b.plus(loops.start(spans, group), loops.task, copy))
            for point, (index, group, _array) in itertools.product(cotangents, results):
                key = group, point.offsets[group], point.width if group == KERNELS else 1
                if key not in sums and group == KERNELS:
                    sums[key] = b.read(b.offset(starts[group], dtype, key[1]), dtype, point.width, lanes)
                old = sums.get(key, constant(vector(dtype, lanes), -0.0))
                # Both gradients often have one product, which LLVM would then fuse into neither sum.
                if ops[index].name == "mul" and key in sums:
                    new = b.math("fma", *(terms.value(i, point) for i in ops[index].args), old)
                else:
                    new = b.combined("sum", old, terms.value(index, point))
                sums[key] = b.select(b.mask(point.width, lanes), new, old) if point.width < lanes else new
            for (group, offset, width), total in sums.items():
                address = b.offset(starts[group], dtype, offset)
                if group == INPUTS:
                    total = b.combined("sum", b.read(address, dtype, 1, 1), b.across("sum", total))
                b.write(address, total, width)
            return []

        loops.tiles(loops.summed, spans, step, [])


@dataclasses.dataclass(frozen=True)
class PullbackKernel(_GradientKernel):
    """After the operands come `valid`, the `(N, F)` arguments of the cotangent, and the gradients.

    Attributes:
        cotangent: of (sum, position, valid), and of those arguments.
    """

    cotangent: Formula

    @property
    def others(self) -> int:
        return 1 + len(self.cotangent.dtypes[1]) + len(self.onto)

    def finish(self, loops: Loops, spans: Spans, tile: Tile) -> None:
        b, dtype, lanes = loops.b, loops.dtype, loops.lanes
        each = [b.offset(a, dtype, loops.start(spans, RESULT)) for a in loops.others[1 : -len(self.onto)]]
        positions, cotangents = _positions(loops, spans, tile), {}
        for n, point in enumerate(loops.points(spans, loops.columns + loops.rows)):
            place = loops.place(point)
            given = [b.read(b.offset(a, dtype, point.offsets[RESULT]), dtype, point.width, lanes) for a in each]
            (cotangent,) = b.formula(self.cotangent, [[*tile[place], *positions[place]], given])
            cotangents[Point((*point.offsets[:OUTPUTS], n, *point.offsets[RESULT:]), point.width)] = cotangent
        self._scatter(loops, spans, cotangents)


@dataclasses.dataclass(frozen=True)
class WinnersKernel(_GradientKernel):
    """After the operands come the `(N, F)` starts and cotangents of one window of each filter, and the gradients."""

    @property
    def others(self) -> int:
        return 2 + len(self.onto)

    def _write(self, loops: Loops) -> None:
        b, (starts, cotangents, *_) = loops.b, loops.others

        def winner(spans: Spans, _: Values) -> Values:
            index = loops.start(spans, RESULT)
            start = b.sext(b.load(b.offset(starts, np.int32, index), typ=I32), I64)
            cotangent = b.read(b.offset(cotangents, loops.dtype, index), loops.dtype, 1, 1)
            self._scatter(loops, spans | {0: Span(start, 0, 1)}, dict.fromkeys(loops.points(spans, []), cotangent))
            return []

        loops.tiles(sorted(loops.rows + loops.columns), loops.whole, winner, [])
