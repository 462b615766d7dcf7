"""Sums with one result for each position and channel: a layer's output, and its input's gradient.

Both are one correlation of stride 1. Each result has *fixed* operands of its own shape, and reads the *moving*
operands at an offset for each tap. A stride only splits the input into phases (positions with equal remainders): the
output reads from every phase, and the input's gradient is computed phase by phase, from the taps that reach it.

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
from pallas_kernels.geometry import Geometry, Shape, fitted, in_groups, offset_of, pitches
from pallas_kernels.skeleton import Arrays, Ref, Term
from pallas_kernels.tiles import Tile


def sum_onto_outputs(
    term: Term,
    inputs: Arrays,
    kernels: Arrays,
    outputs: Arrays,
    geometry: Geometry,
    dtypes: Any,
    card: Card,
    interpret: Any,
) -> list[jax.Array]:
    """Σ term over taps and channels, as `(N, *positions, F)`."""
    shift, phase = np.divmod(_taps(geometry) * geometry.dilation, geometry.strides)
    source = np.ravel_multi_index(tuple(phase.T), geometry.strides)
    extent = tuple(map(int, shift.max(0) + geometry.output_shape))
    moving = [_split_phases(a, geometry, extent, geometry.low_pads, int(source.max()) + 1) for a in inputs]
    taps = _Taps(geometry.window, geometry.output_shape, shift, source, np.zeros_like(source), 1)
    fixed = [in_groups(a, geometry.groups)[None] for a in outputs]
    kernels = [_by_tap(a, geometry) for a in kernels]
    results = _correlate("sum_onto_outputs", term, taps, moving, kernels, fixed, dtypes, card, interpret)
    return [a.reshape(*a.shape[1:-2], -1) for a in results]


def sum_onto_inputs(
    term: Term,
    inputs: Arrays,
    kernels: Arrays,
    outputs: Arrays,
    geometry: Geometry,
    dtypes: Any,
    card: Card,
    interpret: Any,
) -> list[jax.Array]:
    """Σ term over the taps and filters that meet each input, as `(N, *spatial, C)`."""
    # Through a tap, position p reads entry p + ahead of one phase.
    ahead, phase = np.divmod(_taps(geometry) * geometry.dilation - geometry.low_pads, geometry.strides)
    target = np.ravel_multi_index(tuple(phase.T), geometry.strides)
    phases = int(target.max()) + 1
    extent = tuple(-(-n // s) for n, s in zip(geometry.input_shape, geometry.strides, strict=True))
    low, shift = ahead.max(0), ahead.max(0) - ahead
    size = (outputs[0].shape[0], *(shift.max(0) + extent).tolist(), outputs[0].shape[-1])
    moving = [in_groups(fitted(a, size, (0, *low.tolist(), 0)), geometry.groups)[None] for a in outputs]
    taps = _Taps(geometry.window, extent, shift, np.zeros_like(target), target, phases)
    fixed = [_split_phases(a, geometry, extent, (0,) * len(extent), phases) for a in inputs]
    kernels = [_by_tap(a, geometry).mT for a in kernels]

    def swapped(moving: Arrays, kernels: Arrays, fixed: Arrays) -> Arrays:
        return term(fixed, kernels, moving)

    results = _correlate("sum_onto_inputs", swapped, taps, moving, kernels, fixed, dtypes, card, interpret)
    return [_join_phases(a, geometry) for a in results]


def _taps(geometry: Geometry) -> np.ndarray:
    return np.array(list(np.ndindex(geometry.window)))


def _by_tap(kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """`(*window, C, F)` to `(groups, taps, C, F // groups)`, in float32."""
    kernel = in_groups(kernel.reshape(-1, *kernel.shape[-2:]), geometry.groups)
    return jnp.moveaxis(kernel, 2, 0).astype(jnp.float32)


def _split_phases(x: jax.Array, geometry: Geometry, extent: Shape, low: Shape, phases: int) -> jax.Array:
    """`(N, *spatial, C)`, moved up by `low`, to its first `phases` phases: `(phases, N, *extent, groups, C // groups)`."""
    pairs = list(zip(extent, geometry.strides, strict=True))
    x = fitted(x, (x.shape[0], *(n * s for n, s in pairs), x.shape[-1]), (0, *low, 0))
    x = x.reshape(x.shape[0], *(n for pair in pairs for n in pair), x.shape[-1])
    x = jnp.moveaxis(x, range(2, x.ndim - 1, 2), range(len(pairs)))
    return in_groups(x.reshape(-1, *x.shape[len(pairs) :]), geometry.groups)[:phases]


def _join_phases(x: jax.Array, geometry: Geometry) -> jax.Array:
    """The inverse of `_split_phases`, with zeros for the phases that are left out."""
    rank, (_, batch, *extent, _, _) = len(geometry.strides), x.shape
    x = fitted(x, (math.prod(geometry.strides), *x.shape[1:])).reshape(*geometry.strides, batch, *extent, -1)
    x = jnp.moveaxis(x, range(rank), range(2, x.ndim - 1, 2))
    x = x.reshape(batch, *(n * s for n, s in zip(extent, geometry.strides, strict=True)), -1)
    return fitted(x, (batch, *geometry.input_shape, x.shape[-1]))


@dataclasses.dataclass(frozen=True)
class _Taps:
    """Tap k adds the moving operands' phase `source[k]`, at position p + `shift[k]`, to phase `target[k]` at p."""

    window: Shape
    extent: Shape
    shift: np.ndarray
    source: np.ndarray
    target: np.ndarray
    phases: int


@dataclasses.dataclass(frozen=True)
class _Runs:
    """One way to cut the positions into runs that are contiguous in the flat moving operands.

    The batch and spatial axes are taken in `order`; the first `outer` of them number the runs. A run over several
    axes passes through their margins too, and those results are dropped.
    """

    order: Shape
    outer: int
    wanted: Shape  # The results' axes, in `order`.
    stored: Shape  # The moving operands' axes, in `order`.

    @property
    def count(self) -> int:
        return math.prod(self.wanted[: self.outer])

    @property
    def with_margins(self) -> Shape:
        return self.wanted[: self.outer + 1] + self.stored[self.outer + 1 :]

    @property
    def length(self) -> int:
        return math.prod(self.with_margins[self.outer :])

    def tiles(self, tile: Tile) -> int:
        return self.count * tile.row_tiles(self.length)


def _ways_to_cut(wanted: Shape, stored: Shape) -> list[_Runs]:
    """Batch first needs no reordering of the results; batch last makes long runs out of small images."""
    orders = (tuple(range(len(wanted))), (*range(1, len(wanted)), 0))
    return [
        _Runs(order, outer, tuple(wanted[i] for i in order), tuple(stored[i] for i in order))
        for order in orders
        for outer in reversed(range(len(order)))
    ]


def _steps(taps: _Taps, offsets: np.ndarray, channel_pitch: int, channels: int, narrow: bool) -> tuple[np.ndarray, ...]:
    """Order the (tap, channel) pairs into lines along which the offset grows evenly, sorted by target phase.

    A line runs over the channels. If those are few, or if a narrow tile must find its rows in cache again to keep
    busy, it runs over the last axis of the window. Returns the tap, channel and offset of each (line, step).
    """
    tap, channel = np.indices((len(offsets), channels))
    width = taps.window[-1]
    gaps = np.diff(offsets.reshape(-1, width))
    if taps.phases == 1 and width > (1 if narrow else channels) and (gaps == gaps.flat[0]).all():
        tap, channel = tap.T.reshape(-1, width), channel.T.reshape(-1, width)
    by_phase = np.argsort(taps.target[tap[:, 0]], kind="stable")
    tap, channel = tap[by_phase], channel[by_phase]
    return tap, channel, offsets[tap] + channel * channel_pitch


def _correlate(
    name: str,
    term: Term,
    taps: _Taps,
    moving: Arrays,
    kernels: Arrays,
    fixed: Arrays,
    dtypes: Any,
    card: Card,
    interpret: Any,
) -> list[jax.Array]:
    """Σ term(moving, kernels, fixed) over taps and channels.

    `moving` are `(phases, N, *spatial, groups, channels)` and `kernels` `(groups, taps, channels, columns)`; `fixed`
    and the results are `(phases, N, *extent, groups, columns)`.
    """
    groups, _, channels, columns = kernels[0].shape
    wanted = (moving[0].shape[1], *taps.extent)
    ways = _ways_to_cut(wanted, moving[0].shape[1:-2])
    tile = tiles.choose(
        card,
        lambda tile: taps.phases * groups * min(way.tiles(tile) for way in ways),
        columns,
        resident=len(fixed) + len(dtypes),
        loads=(len(moving), len(kernels)),
    )
    runs = min(ways, key=lambda way: way.tiles(tile))
    (height, width), position_axes = tile.shape, [1 + i for i in runs.order]
    length, padded_columns = max(runs.length, height), tile.padded_columns(columns)
    run_pitches, plane = pitches(runs.stored), math.prod(runs.stored)

    offsets = taps.source * plane + taps.shift @ [run_pitches[runs.order.index(1 + i)] for i in range(len(taps.extent))]
    channel_pitch = moving[0].shape[0] * plane
    tap, channel, offset = _steps(taps, offsets, channel_pitch, channels, narrow=width < 16)
    steps, step_pitch = offset.shape[1], int(offset[0, -1] - offset[0, 0]) // max(offset.shape[1] - 1, 1)
    first_lines = np.searchsorted(taps.target[tap[:, 0]], np.arange(taps.phases + 1))
    last_run = sum((n - 1) * pitch for n, pitch in zip(runs.wanted[: runs.outer], run_pitches, strict=False))
    size = max(
        groups * channels * channel_pitch,
        (groups - 1) * channels * channel_pitch + int(offset.max()) + last_run + length,
    )
    shape = (taps.phases, runs.count, length, groups, padded_columns)

    def flat(a: jax.Array) -> jax.Array:
        return fitted(a.transpose(a.ndim - 2, a.ndim - 1, 0, *position_axes).ravel(), [size])

    def by_step(a: jax.Array) -> jax.Array:
        in_order = np.array_equal(tap * channels + channel, np.arange(tap.size).reshape(tap.shape))
        a = a.reshape(groups, *tap.shape, columns) if in_order else a[:, tap, channel]
        return fitted(a, (*a.shape[:-1], padded_columns))

    def into_runs(a: jax.Array) -> jax.Array:
        a = fitted(a.transpose(0, *position_axes, -2, -1), (taps.phases, *runs.with_margins, groups, columns))
        return fitted(a.reshape(taps.phases, runs.count, runs.length, groups, columns), shape)

    def out_of_runs(a: jax.Array) -> jax.Array:
        a = a[:, :, : runs.length, :, :columns].reshape(taps.phases, *runs.with_margins, groups, columns)
        return jnp.moveaxis(
            fitted(a, (taps.phases, *runs.wanted, groups, columns)), range(1, a.ndim - 2), position_axes
        )

    def body(block: Arrays, tables: Sequence[Ref], *refs: Sequence[Ref]) -> None:
        (first_lines_gmem, offsets_gmem), (moving_gmem, kernels_gmem, fixed_gmem, results_gmem) = tables, refs
        phase, group, run, row_tile, column_tile = block
        rows, across = skeleton.span(row_tile, height, length), skeleton.span(column_tile, width, padded_columns)
        start = offset_of(run, runs.wanted[: runs.outer], run_pitches[: runs.outer])
        start += group * (channels * channel_pitch) + rows.start
        here = (phase, run, rows, group, across)
        resident = [skeleton.load_tile(tile, ref.at[here]) for ref in fixed_gmem]

        def line(i: jax.Array) -> Any:
            first = start + offsets_gmem[i]
            return lambda j: (
                [ref.at[pl.ds(first + j * step_pitch, height)] for ref in moving_gmem],
                [ref.at[group, i, j, across] for ref in kernels_gmem],
            )

        lines = (0, len(offset)) if taps.phases == 1 else (first_lines_gmem[phase], first_lines_gmem[phase + 1])
        sums = skeleton.accumulate(tile, lambda *vectors: term(*vectors, resident), len(dtypes), lines, steps, line)
        for ref, total in zip(results_gmem, sums, strict=True):
            ref[here] = total.astype(ref.dtype)

    tables = [jnp.asarray(table, jnp.int32) for table in (first_lines, offset[:, 0])]
    operands = [tables, list(map(flat, moving)), list(map(by_step, kernels)), list(map(into_runs, fixed))]
    grid = (taps.phases, groups, runs.count, tile.row_tiles(length), tile.column_tiles(columns))
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
    return list(map(out_of_runs, skeleton.launch(name, body, grid, operands, results, interpret)))
