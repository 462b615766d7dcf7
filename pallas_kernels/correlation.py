"""The kernel for a correlation of stride 1. A tile is positions × columns, and walks over taps and channels.

The moving operands are copied channel first with their positions flat, so that a tap is an offset and a tile's rows
are adjacent in memory.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import skeleton, tiles
from pallas_kernels.cards import Card
from pallas_kernels.geometry import Shape, fitted
from pallas_kernels.runs import Runs
from pallas_kernels.skeleton import Arrays, Ref, Term
from pallas_kernels.tiles import Tile


@dataclasses.dataclass(frozen=True)
class Taps:
    """Tap k adds the moving operands' phase `source[k]`, at position p + `shift[k]`, to phase `target[k]` at p."""

    window: Shape
    extent: Shape
    shift: np.ndarray
    source: np.ndarray
    target: np.ndarray
    phases: int


@dataclasses.dataclass(frozen=True)
class _Lines:
    """The (tap, channel) pairs as lines along which the offset into the moving operands grows evenly.

    Each array is `(lines, steps)`, with the lines sorted by target phase.
    """

    tap: np.ndarray
    channel: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, taps: Taps, offsets: np.ndarray, channels: int, channel_pitch: int, tile: Tile) -> "_Lines":
        """A line runs over the channels. It runs over the window's last axis if the channels are fewer, or if the
        tile is so narrow that it must find its rows in cache again to keep busy."""
        tap, channel = np.indices((len(offsets), channels))
        width = taps.window[-1]
        gaps = np.diff(offsets.reshape(-1, width))
        if taps.phases == 1 and width > (1 if tile.narrow else channels) and (gaps == gaps.flat[0]).all():
            tap, channel = tap.T.reshape(-1, width), channel.T.reshape(-1, width)
        by_phase = np.argsort(taps.target[tap[:, 0]], kind="stable")
        tap, channel = tap[by_phase], channel[by_phase]
        return cls(tap, channel, offsets[tap] + channel * channel_pitch)

    @property
    def steps(self) -> int:
        return self.offset.shape[1]

    @property
    def pitch(self) -> int:
        return int(self.offset[0, -1] - self.offset[0, 0]) // max(self.steps - 1, 1)

    def arranged(self, kernel: jax.Array) -> jax.Array:
        """`(groups, taps, channels, columns)` to `(groups, lines, steps, columns)`."""
        groups, _, channels, columns = kernel.shape
        if np.array_equal((self.tap * channels + self.channel).ravel(), np.arange(self.tap.size)):
            return kernel.reshape(groups, *self.tap.shape, columns)
        return kernel[:, self.tap, self.channel]


def _plan(taps: Taps, moving: Arrays, kernels: Arrays, resident: int, card: Card) -> tuple[Tile, Runs]:
    groups, tap_count, channels, columns = kernels[0].shape
    ways = Runs.ways((moving[0].shape[1], *taps.extent), moving[0].shape[1:-2])
    copying = tiles.COPY * resident * taps.phases / (tap_count * channels)

    def work(tile: Tile, runs: Runs) -> tuple[int, float]:
        blocks = taps.phases * groups * runs.count * tile.row_tiles(runs.length)
        return blocks, 0 if runs.in_place(tile.shape[0]) else copying

    return tiles.choose(card, ways, work, columns, resident=resident, loads=(len(moving), len(kernels)))


def correlate(
    name: str,
    term: Term,
    taps: Taps,
    moving: Arrays,
    kernels: Arrays,
    fixed: Arrays,
    dtypes: Sequence[jnp.dtype],
    card: Card,
    interpret: Any,
    combine: str = "sum",
) -> list[jax.Array]:
    """Σ term(moving, kernels, fixed) over taps and channels.

    `moving` are `(phases, N, *spatial, groups, channels)` and `kernels` `(groups, taps, channels, columns)`; `fixed`
    and the results are `(phases, N, *extent, groups, columns)`.
    """
    groups, _, channels, columns = kernels[0].shape
    tile, runs = _plan(taps, moving, kernels, len(fixed) + len(dtypes), card)
    height, width = tile.shape
    length, padded_columns = max(runs.length, height), tile.padded_columns(columns)
    shape: Any = (taps.phases, *runs.index(runs.count, length), groups, padded_columns)

    plane = math.prod(runs.stored)
    channel_pitch = moving[0].shape[0] * plane
    group_pitch = channels * channel_pitch
    lines = _Lines.of(taps, taps.source * plane + taps.shift @ runs.spatial_pitches, channels, channel_pitch, tile)
    first_lines = np.searchsorted(taps.target[lines.tap[:, 0]], np.arange(taps.phases + 1))
    reach = (groups - 1) * group_pitch + int(lines.offset.max()) + runs.last_start + length

    def flat(a: jax.Array) -> jax.Array:
        a = a.transpose(-2, -1, 0, *(1 + axis for axis in runs.order)).ravel()
        return fitted(a, [max(a.size, reach)])

    def body(block: Arrays, tables: Sequence[Ref], *refs: Sequence[Ref]) -> None:
        (offsets_gmem, *phase_starts_gmem), (moving_gmem, kernels_gmem, fixed_gmem, results_gmem) = tables, refs
        phase, group, run, row_tile, column_tile = block
        rows, across = skeleton.span(row_tile, height, length), skeleton.span(column_tile, width, padded_columns)
        start = group * group_pitch + runs.start(run) + rows.start
        here = (phase, *runs.index(run, rows), group, across)
        resident = [skeleton.load_tile(tile, ref.at[here]) for ref in fixed_gmem]

        def line(i: jax.Array) -> skeleton.Line:
            first = start + offsets_gmem[i]
            return lambda j: (
                [ref.at[pl.ds(first + j * lines.pitch, height)] for ref in moving_gmem],
                [ref.at[group, i, j, across] for ref in kernels_gmem],
            )

        bounds = next(((ref[phase], ref[phase + 1]) for ref in phase_starts_gmem), (0, len(lines.tap)))
        sums = skeleton.accumulate(
            tile, lambda x, k: term(x, k, resident), len(dtypes), bounds, lines.steps, line, combine
        )
        for ref, total in zip(results_gmem, sums, strict=True):
            skeleton.store_tile(ref.at[here], total)

    operands = [
        [jnp.asarray(table, jnp.int32) for table in (lines.offset[:, 0], *[first_lines] * (taps.phases > 1))],
        [flat(a) for a in moving],
        [fitted(lines.arranged(a), (groups, *lines.tap.shape, padded_columns)) for a in kernels],
        [fitted(runs.cut(a), shape) for a in fixed],
    ]
    grid = (taps.phases, groups, runs.count, tile.row_tiles(length), tile.column_tiles(columns))
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
    return [runs.join(a[..., :columns]) for a in skeleton.launch(name, body, grid, operands, results, interpret)]
