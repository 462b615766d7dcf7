"""A correlation of stride 1. A tile is positions × columns, and walks over taps and channels.

The moving operands are copied channel first with their positions flat, so that a tap is an offset and a tile's rows
are adjacent in memory.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import skeleton, tiles
from pallas_kernels.geometry import Shape, fitted
from pallas_kernels.runs import Runs
from pallas_kernels.skeleton import Ref
from pallas_kernels.tiles import Tile
from pallas_kernels.work import Arrays, Work


@dataclasses.dataclass(frozen=True)
class Taps:
    """Tap k adds the moving operands' phase `source[k]`, at position p + `shift[k]`, to phase `target[k]` at p."""

    window: Shape
    extent: Shape
    shift: np.ndarray
    source: np.ndarray
    target: np.ndarray
    phases: int


class Place(NamedTuple):
    """Where a tile lies. The last tile along an axis moves back to fit."""

    group: jax.Array
    run: jax.Array
    rows: Any
    columns: Any


class Walked(NamedTuple):
    """The operands of a walk, or their refs. The `still` ones have a value for each position and channel."""

    offsets: Any
    moving: Sequence[Any]
    still: Sequence[Any]
    kernels: Sequence[Any]


class Correlation:
    """The layout of a correlation in tiles.

    The moving operands are `(phases, N, *spatial, groups, channels)` and the kernels `(groups, taps, channels,
    columns)`. Fixed operands and results are `(phases, N, *extent, groups, columns)`.

    The (tap, channel) pairs are walked as lines along which the offset into the moving operands grows evenly. `tap` and
    `channel` are `(lines, steps)`, with the lines sorted by target phase.
    """

    def __init__(
        self, work: Work, taps: Taps, moving: Shape, kernel: Shape, needs: tiles.Needs, by_example: bool = False
    ) -> None:
        self.work, self.taps, self.moving_shape = work, taps, moving
        self.groups, tap_count, self.channels, self.columns = kernel
        ways = Runs.ways((moving[1], *taps.extent), moving[1:-2])
        ways = [runs for runs in ways if not by_example or (runs.order[0] == 0 and runs.outer > 0)]
        copying = tiles.COPY * needs.resident * taps.phases / (tap_count * self.channels) * (not by_example)

        def blocks(tile: Tile, runs: Runs) -> tuple[int, float]:
            count = taps.phases * self.groups * runs.count * tile.row_tiles(runs.length)
            return count, 0 if runs.in_place(tile.shape[0]) and tile.padded_columns(
                self.columns
            ) == self.columns else copying

        self.tile, self.runs = tiles.choose(work.card, ways, blocks, self.columns, needs)
        self.length, self.padded_columns = (
            max(self.runs.length, self.tile.shape[0]),
            self.tile.padded_columns(kernel[-1]),
        )
        self.row_tiles, self.column_tiles = self.tile.row_tiles(self.length), self.tile.column_tiles(self.columns)
        self.fixed_shape: Any = (
            taps.phases,
            *self.runs.index(self.runs.count, self.length),
            self.groups,
            self.padded_columns,
        )

        plane = math.prod(self.runs.stored)
        self.channel_pitch = moving[0] * plane
        offsets = taps.source * plane + taps.shift @ self.runs.spatial_pitches
        # A line runs over the channels. It runs over the window's last axis if the channels are fewer, or if the tile
        # is so narrow that it must find its rows in cache again to keep busy.
        tap, channel = np.indices((tap_count, self.channels))
        width, gaps = taps.window[-1], np.diff(offsets.reshape(-1, taps.window[-1]))
        if taps.phases == 1 and width > (1 if self.tile.narrow else self.channels) and (gaps == gaps.flat[0]).all():
            tap, channel = tap.T.reshape(-1, width), channel.T.reshape(-1, width)
        by_phase = np.argsort(taps.target[tap[:, 0]], kind="stable")
        self.tap, self.channel = tap[by_phase], channel[by_phase]
        self.lines, self.steps = tap.shape
        self.offsets = np.stack([offsets[self.tap], 0 * self.tap]) + self.channel * self.channel_pitch

    def flat(self, a: jax.Array) -> jax.Array:
        """A moving operand as the walk reads it."""
        reach = (self.groups - 1) * self.channels * self.channel_pitch + self.runs.last_start + self.length
        a = fitted(a, self.moving_shape).transpose(-2, -1, 0, *(1 + axis for axis in self.runs.order)).ravel()
        return fitted(a, [max(a.size, reach + int(self.offsets.max()))])

    def by_line(self, kernel: jax.Array) -> jax.Array:
        """A kernel as `(groups, lines, steps, padded columns)`."""
        in_order = np.array_equal((self.tap * self.channels + self.channel).ravel(), np.arange(self.tap.size))
        kernel = kernel.reshape(self.groups, *self.tap.shape, -1) if in_order else kernel[:, self.tap, self.channel]
        return fitted(kernel, (*kernel.shape[:-1], self.padded_columns))

    def cut(self, a: jax.Array) -> jax.Array:
        """A fixed operand as `here` indexes it."""
        return fitted(self.runs.cut(a), (len(a), *self.fixed_shape[1:]))

    def walked(self, moving: Arrays, kernels: Arrays, still: Arrays = ()) -> Walked:
        offsets = jnp.asarray(self.offsets[:, :, 0], jnp.int32) if self.lines > 1 else None
        return Walked(
            offsets, list(map(self.flat, moving)), list(map(self.flat, still)), list(map(self.by_line, kernels))
        )

    def place(self, group: jax.Array, run: jax.Array, row_tile: jax.Array, column_tile: jax.Array) -> Place:
        height, width = self.tile.shape
        rows = skeleton.span(row_tile, height, self.length)
        return Place(group, run, rows, skeleton.span(column_tile, width, self.padded_columns))

    def here(self, phase: Any, place: Place) -> tuple[Any, ...]:
        """The index of a tile in a fixed operand."""
        return (phase, *self.runs.index(place.run, place.rows), place.group, place.columns)

    def line(self, refs: Walked, place: Place) -> Callable[[jax.Array], skeleton.Line]:
        """For each line and step, the refs along the tile's rows (moving, then still) and along its columns."""
        start = place.group * (self.channels * self.channel_pitch) + self.runs.start(place.run) + place.rows.start
        pitches = (self.offsets[:, 0, -1] - self.offsets[:, 0, 0]) // max(self.steps - 1, 1)
        rows = [(ref, kind) for kind, group in enumerate((refs.moving, refs.still)) for ref in group]

        def line(i: jax.Array) -> skeleton.Line:
            offsets, row = (refs.offsets, i) if self.lines > 1 else (self.offsets[:, :, 0].astype(np.int32), 0)
            firsts = [start + offsets[kind, row] for kind in range(1 + bool(refs.still))]
            return lambda j: (
                [ref.at[pl.ds(firsts[kind] + j * int(pitches[kind]), self.tile.shape[0])] for ref, kind in rows],
                [ref.at[..., place.group, i, j, place.columns] for ref in refs.kernels],
            )

        return line

    def sums(self, refs: Walked, place: Place) -> jax.Array:
        """The tile of the work's one sum, whose third group of operands are the still ones."""
        count = len(refs.moving)

        def term(rows: Arrays, columns: Arrays) -> Arrays:
            return self.work.term(rows[:count], columns, rows[count:])

        return skeleton.accumulate(self.work, self.tile, term, 1, (0, self.lines), self.steps, self.line(refs, place))[
            0
        ]

    def positions(self) -> jax.Array:
        """`(runs of one example, length)`: the flat position of each row, or the largest int32 in the margins."""
        extent, most = self.taps.extent, np.iinfo(np.int32).max
        runs = dataclasses.replace(self.runs, wanted=(1, *extent))
        numbers = jnp.arange(math.prod(extent), dtype=jnp.int32).reshape(1, 1, *extent, 1, 1)
        return fitted(runs.cut(numbers - most)[0, ..., 0, 0], (runs.count, self.length)) + most


def correlate(
    name: str, work: Work, taps: Taps, moving: Arrays, kernels: Arrays, fixed: Arrays, dtypes: Sequence[jnp.dtype]
) -> list[jax.Array]:
    """Σ term(moving, kernels, fixed) over taps and channels."""
    needs = tiles.Needs(work.instructions, len(fixed) + len(dtypes), len(moving), len(kernels))
    plan = Correlation(work, taps, moving[0].shape, kernels[0].shape, needs)
    first_lines = np.searchsorted(taps.target[plan.tap[:, 0]], np.arange(taps.phases + 1))

    def body(
        block: Arrays, walked: Walked, firsts_gmem: Ref, fixed_gmem: Sequence[Ref], results: Sequence[Ref]
    ) -> None:
        phase, place = block[0], plan.place(*block[1:])
        resident = [skeleton.load_tile(plan.tile, ref.at[plan.here(phase, place)]) for ref in fixed_gmem]
        bounds = (firsts_gmem[phase], firsts_gmem[phase + 1]) if taps.phases > 1 else (0, plan.lines)
        sums = skeleton.accumulate(
            work,
            plan.tile,
            lambda x, k: work.term(x, k, resident),
            len(dtypes),
            bounds,
            plan.steps,
            plan.line(walked, place),
        )
        for ref, total in zip(results, sums, strict=True):
            skeleton.store_tile(ref.at[plan.here(phase, place)], total)

    firsts = jnp.asarray(first_lines, jnp.int32) if taps.phases > 1 else None
    operands = [plan.walked(moving, kernels), firsts, list(map(plan.cut, fixed))]
    grid = (taps.phases, plan.groups, plan.runs.count, plan.row_tiles, plan.column_tiles)
    results = [jax.ShapeDtypeStruct(plan.fixed_shape, dtype) for dtype in dtypes]
    return [plan.runs.join(a[..., : plan.columns]) for a in skeleton.launch(name, work, body, grid, operands, results)]
