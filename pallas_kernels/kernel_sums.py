"""Sums with one result for each tap, channel and filter: the gradients of a layer's parameters.

A tile is (tap, channel) pairs × filters, and walks over positions. Every operand is read where it lies. Several blocks
each take a share of the positions, and XLA adds the shares in a fixed order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import addressing, places, skeleton, tiles
from pallas_kernels.geometry import digits, flattened, pitches, weighted
from pallas_kernels.places import Places
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work


def sum_onto_kernels(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any) -> list[jax.Array]:
    """Σ term over the batch and the positions, as `(*window, C // groups, F)`."""
    geometry, card, (*_, channels, features) = work.geometry, work.card, kernels[0].shape
    rows, per_group = kernels[0].size // features, features // geometry.groups
    depthwise = tiles.is_depthwise(geometry.groups, per_group)
    groups, columns = (1, features) if depthwise else (geometry.groups, per_group)

    # Positions are walked in lines along one axis, which is cut into segments if it is very long.
    counts, strides = (len(inputs[0]), *geometry.output_shape), (1, *geometry.strides)
    doubtful = (False, *geometry.padded_axes)
    along = tiles.line_axis(counts, doubtful, depthwise)
    segments, steps = tiles.segments(counts[along])
    line_counts = [segments if axis == along else n for axis, n in enumerate(counts)]
    lines = math.prod(line_counts)
    input_pitches, output_pitches = (pitches(a[0].shape)[:-1] for a in (inputs, outputs))

    needs = tiles.Needs(
        work.instructions,
        len(kernels) + len(dtypes),
        len(inputs),
        len(outputs),
        depthwise=depthwise,
        aligned=columns % 4 == 0,
    )
    tile = tiles.choose(card, lambda tile: groups * tile.row_tiles(rows) * lines, columns, needs)
    (height, width), grid = tile.shape, (groups, tile.row_tiles(rows), tile.column_tiles(columns))
    shares = tiles.shares(card, math.prod(grid), lines, steps)

    def body(block: Arrays, *refs: Sequence[Ref]) -> None:
        inputs_gmem, kernels_gmem, outputs_gmem, results_gmem = refs
        share, group, row_tile, column_tile = block
        down, real = places.rows_from(tile, row_tile * height, rows)
        across = places.columns_from(
            tile, skeleton.span(column_tile, width, tile.padded_columns(columns)).start, columns
        )
        here = Places(tile, 0, (down * features + group * columns,), real).crossed(across)
        resident = [addressing.read(work, ref, here)[0] for ref in kernels_gmem]
        *tap, channel = digits(down, kernels[0].shape[:-1])
        shift: list[Any] = [
            0,
            *(k * d - low for k, d, low in zip(tap, geometry.dilation, geometry.low_pads, strict=True)),
        ]
        window = Places(tile, 0, (weighted(shift, input_pitches) + channel + group * channels,))

        def line(i: jax.Array) -> skeleton.Line:
            first = [digit * steps if axis == along else digit for axis, digit in enumerate(digits(i, line_counts))]
            starts = [p * stride for p, stride in zip(first, strides, strict=True)]

            def step(j: Any) -> Iterator[Arrays]:
                moved = [s + (j * strides[along] if axis == along else 0) for axis, s in enumerate(starts)]
                inside = places.within(
                    [a + b for a, b in zip(moved, shift, strict=True)], inputs[0].shape[:-1], doubtful
                )
                wanted = [first[along] + j < counts[along]] * (segments * steps > counts[along])
                ahead = weighted(starts, input_pitches), j * (strides[along] * input_pitches[along])
                x_at = window.moved(*ahead, conditions=inside + wanted)
                x_at = x_at.crossed(places.in_own_groups(across, per_group, channels)) if depthwise else x_at
                g_at = across.moved(
                    weighted(first, output_pitches) + group * columns, j * output_pitches[along], conditions=wanted
                )
                x, g = (
                    [at.spread(addressing.read(work, ref, at)[0]) for ref in sources]
                    for sources, at in ((inputs_gmem, x_at), (outputs_gmem, g_at))
                )
                yield work.term(x, resident, g)

            return step

        mine, unroll = skeleton.share_of(lines, share, shares), tiles.unroll(tile, needs, steps)
        sums = skeleton.accumulate(work, tile, len(dtypes), mine, steps, unroll, line)
        for ref, total in zip(results_gmem, sums, strict=True):
            addressing.write(work, ref, here.moved(share * kernels[0].size), total)

    operands = list(map(flattened, (inputs, kernels, outputs)))
    results = [jax.ShapeDtypeStruct((shares * kernels[0].size,), jnp.float32) for _ in dtypes]
    totals = skeleton.launch("sum_onto_kernels", work, body, (shares, *grid), operands, results)
    return [a.reshape(shares, *kernels[0].shape).sum(0).astype(dtype) for a, dtype in zip(totals, dtypes, strict=True)]
