"""Gradients that are taken tile by tile of the outputs, and added to memory atomically, so in no fixed order.

This suits few channels, which would leave the other kernels' tiles empty, and cotangents that exist only in registers.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import addressing, skeleton, tiles
from pallas_kernels.correlation import Correlation, Place, Walked
from pallas_kernels.folding import counted_rows
from pallas_kernels.geometry import fitted, in_groups, offset_of, pitches
from pallas_kernels.position_sums import Forward
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work

# How many of a term's values are summed onto the inputs, onto the statistics and onto the kernels, in that order.
Counts = tuple[int, int, int]

_TAPS_A_BLOCK, _UNROLL = 16, 4
_LARGE_INPUT = 2**21


def scatter(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, counts: Counts) -> list[jax.Array]:
    """The sums of a term that is 0 where all its outputs are. Each output is read once.

    The inputs are copied, and so are their sums. A large batch goes in parts, one after another, to halve the copies.
    """
    parts = next((n for n in (2, 3) if len(inputs[0]) % n == 0 and inputs[0].size >= _LARGE_INPUT), 1)
    size = len(inputs[0]) // parts
    needs = tiles.Needs(work.instructions, len(outputs) + 1, len(inputs), len(kernels), across_lanes=True)
    plan = Forward(work.geometry, [a[:size] for a in inputs], kernels).plan(work, needs)
    fixed = [plan.cut(in_groups(a.reshape(parts, size, *a.shape[1:]), plan.groups)) for a in outputs]

    def cotangents(part: int, _: Walked, place: Place, row_tile: jax.Array, refs: Sequence[Ref]) -> Any:
        resident = [skeleton.load_tile(plan.tile, ref.at[plan.here(part, place)]) for ref in refs]
        return resident, skeleton.is_new(plan.tile, place.rows, row_tile, 0)

    def of_part(part: int, inputs: Arrays, fixed: Arrays) -> tuple[Arrays, Arrays]:
        layer = Forward(work.geometry, [a[part * size : (part + 1) * size] for a in inputs], kernels)
        sums = _scattered("scatter", work.term, layer, plan, (), partial(cotangents, part), fixed, counts)
        return sums[: counts[0]], sums[counts[0] :]

    first, shared = of_part(0, inputs, fixed)
    each = [fitted(a, inputs[0].shape) for a in first]
    for part in range(1, parts):
        inputs, fixed, each, shared = lax.optimization_barrier((inputs, fixed, each, shared))
        new, more = of_part(part, inputs, fixed)
        each = [lax.dynamic_update_slice_in_dim(a, b, part * size, 0) for a, b in zip(each, new, strict=True)]
        shared = list(map(lax.add, shared, more))
    return [*lax.optimization_barrier(each), *shared]  # Fused with what follows, the update would copy.


def pull_back(
    work: Work,
    gradients: Work,
    inputs: Arrays,
    kernels: Arrays,
    statistics: Arrays,
    valid: jax.Array,
    cotangent: Callable[[Arrays], Arrays],
    each: Arrays,
    counts: Counts,
) -> list[jax.Array]:
    """The gradients of a reduction over each example's first `valid` positions, whose sums are computed again.

    Args:
        work: the sum, whose third group of operands are the `statistics`, `(N, *positions, C)`.
        gradients: a term whose third group is the statistics, and then the sum's cotangent.
        cotangent: from a sum and the values of `each`, which are `(N, F)`, to that cotangent.
    """
    layer, batch = Forward(work.geometry, inputs, kernels), len(valid)
    needs = tiles.Needs(gradients.instructions, 2, len(inputs) + len(statistics), len(kernels), across_lanes=True)
    plan = layer.plan(work, needs, by_example=True)

    def cotangents(walked: Walked, place: Place, row_tile: jax.Array, refs: Any) -> Any:
        valid_gmem, positions_gmem, each_gmem = refs
        example, sums = lax.div(place.run, plan.runs.count // batch), plan.sums(walked, place)
        values = [skeleton.load_vector(plan.tile, ref.at[example, place.group, place.columns], 1) for ref in each_gmem]
        return cotangent([sums, *values]), counted_rows(plan, positions_gmem, place, row_tile) < valid_gmem[example]

    each = [fitted(in_groups(a, plan.groups), (batch, plan.groups, plan.padded_columns)) for a in each]
    return _scattered(
        "pull_back", gradients.term, layer, plan, statistics, cotangents, [valid, plan.positions(), each], counts
    )


def _scattered(
    name: str,
    term: Callable[..., Arrays],
    layer: Forward,
    plan: Correlation,
    statistics: Arrays,
    cotangents: Callable[..., tuple[Arrays, jax.Array]],
    more: Any,
    counts: Counts,
) -> list[jax.Array]:
    """`cotangents(walked, place, row tile, refs of more)` gives the last operands, and which of their rows count."""
    work, tile, walked = plan.work, plan.tile, layer.walked(plan, statistics)
    moving, along_rows = len(walked.moving), counts[0] + counts[1]

    def body(block: Arrays, walked: Walked, more: Any, stacks: Sequence[Ref]) -> None:
        totals = [stack.at[i] for stack in stacks for i in range(stack.shape[0])]
        run, row_tile, group, column_tile = block
        place = plan.place(group, run, row_tile, column_tile)
        resident, counted = cotangents(walked, place, row_tile, more)
        counted &= skeleton.is_new(tile, place.columns, column_tile, 1, plan.columns)
        resident = [jnp.where(counted, a, 0) for a in resident]
        targets = Walked(walked.offsets, totals[: counts[0]], totals[counts[0] : along_rows], totals[along_rows:])
        sources, sinks = plan.line(walked, place), plan.line(targets, place)

        def line(i: jax.Array) -> Callable[[jax.Array, None], None]:
            source, sink = sources(i), sinks(i)

            def step(j: jax.Array, _: None) -> None:
                rows, columns = skeleton.load_vectors(tile, source(j))
                values = term(rows[:moving], columns, [*rows[moving:], *resident])
                for ref, value in zip(sink(j)[0], values[:along_rows], strict=True):
                    addressing.add_row_sums(work, tile, ref, value)
                for ref, value in zip(sink(j)[1], values[along_rows:], strict=True):
                    addressing.add_column_sums(work, tile, ref, value)

            return step

        skeleton.walk((0, plan.lines), plan.steps, 1, line, None)

    # Each lane along the rows has a copy of a kernel's gradient.
    shapes = (along_rows, *walked.moving[0].shape), (counts[2], tile.row_lanes, *walked.kernels[0].shape)
    more, stacks = skeleton.zeros_after(more, *(shape for shape in shapes if shape[0]))
    grid = (plan.runs.count, plan.row_tiles, plan.groups, plan.column_tiles)
    totals = [a for stack in skeleton.launch(name, work, body, grid, [walked, more], stacks) for a in stack]

    def restored(arrange: Callable[[jax.Array], jax.Array], like: jax.Array, total: jax.Array) -> jax.Array:
        return jax.linear_transpose(arrange, jax.ShapeDtypeStruct(like.shape, jnp.float32))(total)[0]

    return [
        *(restored(lambda a: plan.flat(layer.moving(a)), layer.inputs[0], a) for a in totals[: counts[0]]),
        *(restored(lambda a: plan.flat(layer.still(a)), statistics[0], a) for a in totals[counts[0] : along_rows]),
        *(restored(lambda a: plan.by_line(layer.by_tap(a)), layer.kernels[0], a.sum(0)) for a in totals[along_rows:]),
    ]


def scatter_at(
    work: Work,
    x: jax.Array,
    kernel: jax.Array,
    starts: jax.Array,
    cotangent: jax.Array,
    wrap: Callable[..., Any] | None,
) -> list[jax.Array]:
    """The sums of a term's two values onto `x` and onto `kernel`, over one window for each example and filter.

    Args:
        starts: `(N, F)`, where each window's first channel lies in the flattened `x`.
        cotangent: `(N, F)`, the term's output operand.
        wrap: from `term(x, t)`, a channel's first value, `over_window(combine, term)` and the taps, to another term.
    """
    geometry, (batch, features), channels = work.geometry, starts.shape, kernel.shape[-2]
    taps, tile = math.prod(geometry.window), tiles.Tile(32, 1, min(-(-batch // 4), 2), 1)
    grid = tile.row_tiles(batch), tile.column_tiles(features), channels, 1 if wrap else -(-taps // _TAPS_A_BLOCK)
    shape = grid[0] * tile.shape[0], grid[1] * tile.shape[1]
    steps = [pitch * d for pitch, d in zip(pitches(x.shape)[1:], geometry.dilation, strict=False)]

    def body(block: Arrays, tiles_gmem: Sequence[Ref], refs: Sequence[Ref]) -> None:
        (x_gmem, kernel_gmem, *totals), (_, _, channel, share) = refs, block
        rows, columns = (skeleton.span(*span) for span in zip(block, tile.shape, shape, strict=False))
        first, g = (skeleton.load_tile(tile, ref.at[rows, columns]) for ref in tiles_gmem)
        column = jnp.minimum(skeleton.places(tile, columns, 1), features - 1)

        def indices(k: Any) -> Arrays:
            return first + channel + offset_of(jnp.int32(k), geometry.window, steps), (
                k * channels + channel
            ) * features + column

        def operands(k: Any) -> Arrays:
            return [
                addressing.gather(work, tile, *pair) for pair in zip((x_gmem, kernel_gmem), indices(k), strict=True)
            ]

        def over_window(combine: str, term: Callable[..., jax.Array]) -> jax.Array:
            start, add = skeleton.combination(work, combine)
            empty = skeleton.full(tile, jnp.float32(start), tile.shape[0])
            return skeleton.repeat(taps, min(taps, _UNROLL), lambda k, total: add(total, term(*operands(k))), empty)

        def slopes(x: jax.Array, t: jax.Array) -> Arrays:
            return work.term([x], [t], [g])

        term = wrap(slopes, operands(0)[0], over_window, taps) if wrap else slopes

        def step(k: jax.Array, _: None) -> None:
            for ref, index, value in zip(totals, indices(k), term(*operands(k)), strict=True):
                addressing.add_at(work, tile, ref, index, jnp.where(g != 0, value, 0))

        lax.fori_loop(*skeleton.share_of(taps, share, grid[3]), step, None)

    # Pallas takes any array that Mosaic's own operations touch to be written, so these travel with the results.
    flat = [a.ravel().astype(jnp.float32) for a in (x, kernel)]
    operands, zeros = skeleton.zeros_after([fitted(starts, shape), fitted(cotangent, shape)], *(a.shape for a in flat))
    *_, dx, dk = skeleton.launch("scatter_at", work, body, grid, [operands], [*flat, *zeros])
    return [dx.reshape(x.shape), dk.reshape(kernel.shape)]
