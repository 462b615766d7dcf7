"""A correlation. A tile is positions × columns, and walks over taps and channels.

Its rows are consecutive positions of the whole batch. Each row has an address of its own, and so every operand but the
kernels is read where it lies, with no padded or transposed copy.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import addressing, places, skeleton, tiles
from pallas_kernels.geometry import Shape, digits, fitted, flattened, pitches, weighted
from pallas_kernels.places import Places
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work

# With no more channels, a step takes all of them, and a line runs along the window's last axis.
_FEW_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Taps:
    """For each p in `extent`, tap k adds the moving operands at p·`strides` + `shift[k]` to one result.

    That result lies at p·`phases` + the digits of `phase[k]`, in an array of `result_shape`.
    """

    window: Shape
    extent: Shape
    strides: Shape
    shift: np.ndarray
    phases: Shape
    phase: np.ndarray
    result_shape: Shape


class Place(NamedTuple):
    """Where a tile lies. The last tile of columns moves back to fit.

    Attributes:
        rows: each row's number, among its example's positions if the plan is `by_example`, else among the batch's.
        real: the conditions that a row is in no earlier place.
        position: each row's example, and its p along each axis.
    """

    rows: jax.Array
    real: tuple[jax.Array, ...]
    position: Sequence[jax.Array]
    group: jax.Array
    columns: Any


class Walked(NamedTuple):
    """The operands of a walk, or their refs. The `still` ones have a value for each position and channel."""

    lines: Any
    moving: Sequence[Any]
    still: Sequence[Any]
    kernels: Sequence[Any]


class Reach(NamedTuple):
    """What one load takes: some channels of the moving and the still operands, for as many rows of the kernels."""

    moving: Places
    still: Places
    kernel_row: Any


class Correlation:
    """The layout of a correlation in tiles.

    The moving operands are `(N, *spatial, groups·channels)` and the kernels `(taps, channels, groups, columns)`.
    Fixed operands and results are `(N, *result_shape, groups·columns)`.

    The (tap, channel) pairs are walked as `lines` of `steps`, along which the offset into the moving operands grows
    evenly. The lines are sorted by phase.
    """

    def __init__(
        self, work: Work, taps: Taps, moving: Shape, kernel: Shape, needs: tiles.Needs, by_example: bool = False
    ) -> None:
        self.work, self.taps, self.moving_shape, self.by_example = work, taps, moving, by_example
        _, self.channels, self.groups, self.columns = kernel
        self.per_group, self.phases = self.columns, math.prod(taps.phases)
        self.depthwise = tiles.is_depthwise(self.groups, self.columns) and not needs.across_lanes
        if self.depthwise:
            self.groups, self.columns = 1, self.groups * self.columns
        self.rows = math.prod(taps.extent) * (1 if by_example else moving[0])

        copies = self.phases * self.groups * (moving[0] if by_example else 1)
        depth = 1 if self.depthwise or needs.scatters else math.gcd(self.channels, 4)
        needs = dataclasses.replace(
            needs, depthwise=self.depthwise, row_pitch=moving[-1] * taps.strides[-1], depth=depth
        )
        self.tile = tiles.choose(work.card, lambda tile: copies * tile.row_tiles(self.rows), self.columns, needs)
        self.row_tiles, self.column_tiles = self.tile.row_tiles(self.rows), self.tile.column_tiles(self.columns)
        self.padded_columns, self.depth = self.tile.padded_columns(self.columns), tiles.depth(self.tile, needs)

        few = 1 if needs.scatters else _FEW_CHANNELS
        self.along_taps = self.channels <= few and self.phases == 1 and taps.window[-1] > 1
        self.steps = taps.window[-1] if self.along_taps else self.channels // self.depth
        self.step_channels = self.channels if self.along_taps else self.depth
        self.unroll = tiles.unroll(self.tile, needs, self.steps, self.step_channels)
        self.step_shift = int(taps.shift[1, -1] - taps.shift[0, -1]) if self.along_taps else 0
        self.first_taps = np.argsort(taps.phase, kind="stable")[:: self.steps if self.along_taps else 1]
        self.lines = len(self.first_taps)
        last = (np.array(taps.extent) - 1) * taps.strides + taps.shift.max(0)
        self.doubtful = ((taps.shift.min(0) < 0) | (last >= moving[1:-1])).tolist()

    def _table(self) -> np.ndarray:
        """Each line's first tap, and that tap's shift."""
        return np.column_stack([self.first_taps, self.taps.shift[self.first_taps]]).astype(np.int32)

    def by_row(self, kernel: jax.Array) -> jax.Array:
        """A kernel as `(taps·channels, groups, padded columns)`."""
        kernel = kernel.reshape(-1, self.groups, self.columns).astype(jnp.float32)
        return fitted(kernel, (*kernel.shape[:-1], self.padded_columns))

    def walked(self, moving: Arrays, kernels: Arrays, still: Arrays = ()) -> Walked:
        table = jnp.asarray(self._table()) if self.lines > 1 else None
        return Walked(table, flattened(moving), flattened(still), list(map(self.by_row, kernels)))

    def place(self, row_tile: jax.Array, group: jax.Array, column_tile: jax.Array, example: Any = None) -> Place:
        (height, width), extent = self.tile.shape, self.taps.extent
        rows, real = places.rows_from(self.tile, row_tile * height, self.rows)
        position = (
            [example, *digits(rows, extent)] if self.by_example else digits(rows, (self.moving_shape[0], *extent))
        )
        return Place(rows, real, position, group, skeleton.span(column_tile, width, self.padded_columns))

    def _in_batch(self, place: Place) -> jax.Array:
        return place.rows + place.position[0] * self.rows if self.by_example else place.rows

    def columns_at(self, place: Place) -> Places:
        return places.columns_from(self.tile, place.columns.start, self.columns)

    def here(self, place: Place, phase: Any = 0) -> Places:
        """A tile of a flattened fixed operand or result."""
        taps, width, (example, *position) = self.taps, self.groups * self.columns, place.position
        if self.phases == 1:
            rows = Places(self.tile, 0, (self._in_batch(place) * width,), place.real)
        else:
            position = [
                p * n + digit for p, n, digit in zip(position, taps.phases, digits(phase, taps.phases), strict=True)
            ]
            ragged = [size % n > 0 for size, n in zip(taps.result_shape, taps.phases, strict=True)]
            index = weighted([example, *position], pitches((0, *taps.result_shape, width))[:-1])
            rows = Places(self.tile, 0, (index,), (*place.real, *places.within(position, taps.result_shape, ragged)))
        return rows.moved(place.group * self.columns).crossed(self.columns_at(place))

    def reaches(self, table: Ref, place: Place) -> Callable[[Any], Callable[[Any], Iterator[Reach]]]:
        """For each line and step, what it loads."""
        (example, *position), (_, *sizes, width) = place.position, self.moving_shape
        position = [p * stride for p, stride in zip(position, self.taps.strides, strict=True)]
        example_pitch, *position_pitches, _ = pitches(self.moving_shape)
        first = place.group * self.channels
        moving = Places(self.tile, 0, (weighted(position, position_pitches) + example * example_pitch + first,))
        still = Places(self.tile, 0, (self._in_batch(place) * width + first,))

        def line(i: jax.Array) -> Callable[[Any], Iterator[Reach]]:
            tap, *shift = (table[i, n] for n in range(1 + len(sizes))) if self.lines > 1 else self._table()[0].tolist()

            def step(j: Any) -> Iterator[Reach]:
                shifted = [p + s for p, s in zip(position, [*shift[:-1], shift[-1] + j * self.step_shift], strict=True)]
                inside = places.within(shifted, sizes, self.doubtful)
                channel = 0 if self.along_taps else j * self.depth
                offsets = weighted(shift, position_pitches), j * (self.step_shift * width) + channel
                for extra in range(0, self.step_channels, self.depth):
                    found = moving.moved(*offsets, extra, conditions=inside), still.moved(channel, extra)
                    if self.depthwise:
                        groups = places.in_own_groups(self.columns_at(place), self.per_group, self.channels)
                        found = found[0].crossed(groups), found[1].crossed(groups)
                    yield Reach(*found, tap * self.channels + j * self.step_channels + extra)

            return step

        return line

    def load(self, refs: Walked, place: Place, reach: Reach) -> Iterator[tuple[Arrays, Arrays]]:
        """For each channel of `reach`, tiles of the moving and then the still operands, and of the kernels."""
        sources = [(ref, reach.moving) for ref in refs.moving] + [(ref, reach.still) for ref in refs.still]
        rows = [list(map(at.spread, addressing.read(self.work, ref, at, self.depth))) for ref, at in sources]
        for i, found in enumerate(zip(*rows, strict=True)):
            index = reach.kernel_row + i, place.group, place.columns
            yield found, [skeleton.load_vector(self.tile, ref.at[index], 1) for ref in refs.kernels]

    def accumulate(
        self,
        refs: Walked,
        place: Place,
        term: Callable[[Arrays, Arrays], Arrays],
        count: int = 1,
        lines: tuple[Any, Any] | None = None,
        combine: str | None = None,
    ) -> list[jax.Array]:
        """`count` tiles of Σ term(moving and still, kernels), over a range of the lines or over all."""
        reaches = self.reaches(refs.lines, place)

        def line(i: jax.Array) -> skeleton.Line:
            step = reaches(i)
            return lambda j: (term(*pair) for reach in step(j) for pair in self.load(refs, place, reach))

        return skeleton.accumulate(
            self.work, self.tile, count, lines or (0, self.lines), self.steps, self.unroll, line, combine
        )

    def sums(self, refs: Walked, place: Place) -> jax.Array:
        """The tile of the work's one sum, whose third group of operands are the still ones."""
        count = len(refs.moving)
        return self.accumulate(refs, place, lambda x, k: self.work.term(x[:count], k, x[count:]))[0]


def correlate(
    name: str,
    work: Work,
    taps: Taps,
    moving: Arrays,
    kernels: Arrays,
    fixed: Arrays,
    dtypes: Sequence[jnp.dtype],
    still: Arrays = (),
) -> list[jax.Array]:
    """Σ term(moving, kernels, fixed and still) over taps and channels."""
    needs = tiles.Needs(work.instructions, len(fixed) + len(dtypes), len(moving) + len(still), len(kernels))
    plan = Correlation(work, taps, moving[0].shape, kernels[0].shape, needs)
    first_lines = np.searchsorted(taps.phase[plan.first_taps], np.arange(plan.phases + 1))

    def body(
        block: Arrays, walked: Walked, firsts_gmem: Ref, fixed_gmem: Sequence[Ref], results: Sequence[Ref]
    ) -> None:
        row_tile, phase, *rest = block
        place = plan.place(row_tile, *rest)
        resident = [addressing.read(work, ref, plan.here(place, phase))[0] for ref in fixed_gmem]
        lines = (firsts_gmem[phase], firsts_gmem[phase + 1]) if plan.phases > 1 else (0, plan.lines)
        sums = plan.accumulate(
            walked,
            place,
            lambda x, k: work.term(x[: len(moving)], k, [*resident, *x[len(moving) :]]),
            len(dtypes),
            lines,
        )
        for ref, total in zip(results, sums, strict=True):
            addressing.write(work, ref, plan.here(place, phase), jnp.sqrt(total) if work.rooted else total * work.scale)

    firsts = jnp.asarray(first_lines, jnp.int32) if plan.phases > 1 else None
    operands = [plan.walked(moving, kernels, still), firsts, flattened(fixed)]
    grid = (plan.row_tiles, plan.phases, plan.groups, plan.column_tiles)
    shape = (len(moving[0]), *taps.result_shape, plan.groups * plan.columns)
    results = [jax.ShapeDtypeStruct((math.prod(shape),), dtype) for dtype in dtypes]
    return [a.reshape(shape) for a in skeleton.launch(name, work, body, grid, operands, results)]
