"""The sums onto the kernels and onto the inputs in one pass, which computes what their terms share once.

A tile is 64 channels × 64 filters of one tap. It walks over the batch at one position after another, and so reads each
operand where it lies. A thread adds up its own filters' part of the input's gradient by itself, and adds
that to memory atomically.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import addressing, skeleton, tiles
from pallas_kernels.geometry import digits, pitches
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work

_TILE, _UNROLL = tiles.SHARED, 3
# The first compute capability that has a copy engine, and the most rows that it takes at once.
_COPY_ENGINE, _MOST_COPIED = 9, 256


def sum_onto_both(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, count: int) -> list[jax.Array]:
    """Float32 sums of a term's first `count` values onto the kernels, and of its last one onto the inputs."""
    geometry, (height, width), batch = work.geometry, _TILE.shape, len(inputs[0])
    (*window, channels, features), taps = kernels[0].shape, math.prod(geometry.window)
    grid = (taps, channels // height, features // width)
    positions = math.prod(geometry.output_shape)
    shares = tiles.shares(work.card, math.prod(grid), positions, batch)

    def body(
        block: Arrays, x_gmem: Sequence[Ref], kernels_gmem: Sequence[Ref], g_gmem: Sequence[Ref], totals: Sequence[Ref]
    ) -> None:
        share, tap, row_tile, column_tile = block
        rows, columns = pl.ds(row_tile * height, height), pl.ds(column_tile * width, width)
        group = lax.div(columns.start, features // geometry.groups)
        in_channels = pl.ds(group * channels + rows.start, height)
        resident = [skeleton.load_tile(_TILE, ref.at[tap, rows, columns]) for ref in kernels_gmem]

        def source(position: jax.Array) -> tuple[Any, jax.Array]:
            """The flat input position that this tap reads, or a near one, and whether it lies inside the input."""
            axes = zip(
                digits(position, geometry.output_shape),
                digits(tap, window),
                geometry.strides,
                geometry.dilation,
                geometry.low_pads,
                strict=True,
            )
            wanted = [p * stride + k * dilation - low for p, k, stride, dilation, low in axes]
            near = [lax.clamp(0, i, size - 1) for i, size in zip(wanted, geometry.input_shape, strict=True)]
            flat = sum(i * pitch for i, pitch in zip(near, pitches(geometry.input_shape), strict=True))
            return flat, functools.reduce(lax.bitwise_and, map(lax.eq, wanted, near))

        def one_position(position: jax.Array, sums: Arrays) -> Arrays:
            place, inside = source(position)
            if float(work.card.capability or 0) >= _COPY_ENGINE:  # The next position is on its way to the L2 cache.
                ahead, examples = lax.min(position + 1, positions - 1), pl.ds(0, min(batch, _MOST_COPIED))
                for ref in x_gmem:
                    plgpu.async_prefetch(ref.at[examples, source(ahead)[0], in_channels])
                for ref in g_gmem:
                    plgpu.async_prefetch(ref.at[examples, ahead, columns])

            def over_batch(is_inside: bool) -> Arrays:
                def load(n: Any) -> Any:
                    x = [skeleton.load_flat(_TILE, ref.at[n, place, in_channels], 0) for ref in x_gmem if is_inside]
                    return x, [skeleton.load_flat(_TILE, ref.at[n, position, columns], 1) for ref in g_gmem]

                def added(n: Any, x: Arrays, g: Arrays, sums: Arrays) -> Arrays:
                    x = [skeleton.spread(_TILE, a, 0) for a in x] or [
                        skeleton.full(_TILE, jnp.float32(0), height)
                    ] * len(x_gmem)
                    *values, onto_inputs = work.term(x, resident, [skeleton.spread(_TILE, a, 1) for a in g])
                    if is_inside:
                        addressing.add_thread_sums(work, _TILE, totals[0].at[n, place, in_channels], onto_inputs)
                    return list(map(lax.add, sums, values))

                def step(n: jax.Array, carry: Any) -> Any:
                    # No compiler moves a load above an atomic addition, so the next step's are issued first.
                    return load(n + 1), added(n, carry[0][0], carry[0][1], carry[1])

                last, total = skeleton.repeat(batch - 1, _UNROLL, step, (load(0), list(sums)))
                return added(batch - 1, last[0], last[1], total)

            return lax.cond(inside, lambda: over_batch(True), lambda: over_batch(False))

        zeros = [skeleton.full(_TILE, jnp.float32(0), height) for _ in range(count)]
        sums = lax.fori_loop(*skeleton.share_of(positions, share, shares), one_position, zeros)
        for ref, total in zip(totals[1:], sums, strict=True):
            skeleton.store_tile(ref.at[share, tap, rows, columns], total)

    def flat(a: jax.Array) -> jax.Array:
        return lax.collapse(a, 1, -1)

    operands = [
        list(map(flat, inputs)),
        [a.reshape(taps, channels, features) for a in kernels],
        list(map(flat, outputs)),
    ]
    operands, zeros = skeleton.zeros_after(operands, operands[0][0].shape)
    results = [*zeros, *[jax.ShapeDtypeStruct((shares, taps, channels, features), jnp.float32)] * count]
    onto_inputs, *totals = skeleton.launch("sum_onto_both", work, body, (shares, *grid), operands, results)
    return [*(a.sum(0).reshape(kernels[0].shape) for a in totals), onto_inputs.reshape(inputs[0].shape)]
