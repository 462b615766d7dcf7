"""Sums with one result for each tap, channel and filter: the gradients of a layer's parameters.

A tile is channels × filters of one tap, and walks over positions. Both operands are read in the layout that they
arrive in. Several blocks each take a share of the positions, and XLA adds the shares in a fixed order.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import skeleton, tiles
from pallas_kernels.geometry import fitted, in_groups, offset_of, pitches
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work

_FEWEST_COLUMNS = 4


def sum_onto_kernels(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any) -> list[jax.Array]:
    """Σ term over the batch and the positions, as `(*window, C // groups, F)`."""
    geometry, card = work.geometry, work.card
    groups, channels, columns = geometry.groups, kernels[0].shape[-2], kernels[0].shape[-1] // geometry.groups
    depthwise = channels == 1 and columns < _FEWEST_COLUMNS <= groups
    if depthwise:  # The columns run over the groups too, and so each has an input of its own.
        inputs, groups, columns = [jnp.repeat(a, columns, -1) for a in inputs], 1, groups * columns
    # Adjacent taps of the last axis continue each other's channels in memory, so they can share a tile.
    window = (*geometry.window[:-1], 1) if geometry.dilation[-1] == 1 else geometry.window
    taps = math.prod(window)
    rows = math.prod(geometry.window) // taps * channels

    # Positions are walked in lines along one axis, which is cut into segments if it is very long.
    counts = [inputs[0].shape[0], *geometry.output_shape]
    along = max(range(len(counts)), key=lambda axis: tiles.line_merit(counts[axis]))
    segments, steps = tiles.segments(counts[along])
    counts[along] = segments * steps
    line_counts = [segments if axis == along else n for axis, n in enumerate(counts)]
    lines = math.prod(line_counts)

    needs = tiles.Needs(work.instructions, len(kernels) + len(dtypes), len(inputs), len(outputs), depthwise)
    tile, _ = tiles.choose(card, [None], lambda t, _: (groups * taps * t.row_tiles(rows) * lines, 0), columns, needs)
    height, width = tile.shape
    share_count = tiles.shares(card, groups * taps * tile.row_tiles(rows) * tile.column_tiles(columns), lines, steps)
    padded_rows, padded_columns = max(rows, height), tile.padded_columns(columns)
    shape = (groups, taps, padded_rows, padded_columns)

    axes = zip(counts[1:], geometry.strides, geometry.window, geometry.dilation, strict=True)
    extent = (counts[0], *((n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes))
    group_pitch, *input_pitches, _ = pitches((groups, *extent, channels))
    tap_steps = [pitch * d for pitch, d in zip(input_pitches[1:], geometry.dilation, strict=True)]
    input_steps = [pitch * s for pitch, s in zip(input_pitches, (1, *geometry.strides), strict=True)]
    output_steps = pitches(counts)

    def flat_input(a: jax.Array) -> jax.Array:
        a = in_groups(fitted(a, (*extent, a.shape[-1]), (0, *geometry.low_pads, 0)), groups)
        if depthwise:
            return fitted(a.reshape(-1, columns), [math.prod(extent) + padded_rows - rows, padded_columns])
        return fitted(jnp.moveaxis(a, -2, 0).ravel(), [a.size + padded_rows - rows])

    def flat_output(a: jax.Array) -> jax.Array:
        return fitted(in_groups(a, groups), (*counts, groups, padded_columns)).reshape(-1, groups, padded_columns)

    def by_tap(a: jax.Array) -> jax.Array:
        return fitted(jnp.moveaxis(a.reshape(taps, rows, groups, columns), 2, 0), shape)

    def body(block: Arrays, *refs: Sequence[Ref]) -> None:
        inputs_gmem, kernels_gmem, outputs_gmem, results_gmem = refs
        share, group, tap, row_tile, column_tile = block
        down, across = skeleton.span(row_tile, height, padded_rows), skeleton.span(column_tile, width, padded_columns)
        resident = [skeleton.load_tile(tile, ref.at[group, tap, down, across]) for ref in kernels_gmem]
        start = group * group_pitch + offset_of(tap, window, tap_steps) + down.start

        def line(i: jax.Array) -> skeleton.Line:
            def first(pitches: Sequence[int]) -> jax.Array:
                return offset_of(i, line_counts, [p * steps if axis == along else p for axis, p in enumerate(pitches)])

            x, g = start + first(input_steps), first(output_steps)
            return lambda j: (
                [ref.at[pl.ds(x + j * input_steps[along], height), *[across] * depthwise] for ref in inputs_gmem],
                [ref.at[g + j * output_steps[along], group, across] for ref in outputs_gmem],
            )

        bounds = skeleton.share_of(lines, share, share_count)
        sums = skeleton.accumulate(work, tile, lambda x, g: work.term(x, resident, g), len(dtypes), bounds, steps, line)
        for ref, total in zip(results_gmem, sums, strict=True):
            skeleton.store_tile(ref.at[share, group, tap, down, across], total)

    operands = [list(map(flat_input, inputs)), list(map(by_tap, kernels)), list(map(flat_output, outputs))]
    grid = (share_count, groups, taps, tile.row_tiles(rows), tile.column_tiles(columns))
    results = [jax.ShapeDtypeStruct((share_count, *shape), jnp.float32) for _ in dtypes]
    totals = [
        a.sum(0)[..., :rows, :columns] for a in skeleton.launch("sum_onto_kernels", work, body, grid, operands, results)
    ]
    return [
        jnp.moveaxis(a, 0, 2).reshape(kernels[0].shape).astype(dtype) for a, dtype in zip(totals, dtypes, strict=True)
    ]
