"""Gradients that are taken tile by tile of the outputs, and added to memory atomically, so in no fixed order.

This suits few channels, which would leave the other kernels' tiles empty, and cotangents that exist only in registers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import addressing, places, skeleton, tiles
from pallas_kernels.correlation import Correlation, Place, Walked
from pallas_kernels.geometry import digits, flattened, pitches, weighted
from pallas_kernels.places import Places
from pallas_kernels.position_sums import forward_plan
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work

# How many of a term's values are summed onto the inputs, onto the statistics and onto the kernels, in that order.
Counts = tuple[int, int, int]

_TAPS_A_BLOCK, _UNROLL = 16, 4


def scatter(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, counts: Counts) -> list[jax.Array]:
    """The sums of a term that is 0 where all its outputs are. Each output is read once."""
    needs = tiles.Needs(
        work.instructions, len(outputs) + 1, len(inputs), len(kernels), across_lanes=True, scatters=True
    )
    plan = forward_plan(work, inputs[0], kernels[0], needs)

    def cotangents(_: Walked, place: Place, refs: Sequence[Ref]) -> Any:
        return [addressing.read(work, ref, plan.here(place))[0] for ref in refs], []

    operands = inputs, kernels, ()
    return _scattered("scatter", work.term, plan, operands, cotangents, flattened(outputs), counts)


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
        cotangent: from a sum and the values of `each`, which are `(N, F)` or `(N, *positions, F)`, to that cotangent.
    """
    needs = tiles.Needs(
        gradients.instructions, 2, len(inputs) + len(statistics), len(kernels), across_lanes=True, scatters=True
    )
    plan = forward_plan(work, inputs[0], kernels[0], needs, by_example=True)

    def cotangents(walked: Walked, place: Place, refs: Any) -> Any:
        (valid_gmem, each_gmem), example = refs, place.position[0]
        of_example = plan.columns_at(place).moved((example * plan.groups + place.group) * plan.columns)
        sources = (of_example if a.ndim == 2 else plan.here(place) for a in each)
        values = [at.spread(addressing.read(work, ref, at)[0]) for ref, at in zip(each_gmem, sources, strict=True)]
        return cotangent([plan.sums(walked, place), *values]), [*place.real, place.rows < valid_gmem[example]]

    more = [valid, flattened(each)]
    return _scattered("pull_back", gradients.term, plan, (inputs, kernels, statistics), cotangents, more, counts)


def _scattered(
    name: str,
    term: Callable[..., Arrays],
    plan: Correlation,
    operands: tuple[Arrays, Arrays, Arrays],
    cotangents: Callable[..., tuple[Arrays, Arrays]],
    more: Any,
    counts: Counts,
) -> list[jax.Array]:
    """`cotangents(walked, place, refs of more)` gives the last operands, and the conditions that a row counts."""
    work, tile, walked, (inputs, kernels, statistics) = plan.work, plan.tile, plan.walked(*operands), operands
    along_rows = counts[0] + counts[1]

    def body(block: Arrays, walked: Walked, more: Any, totals: Sequence[Ref]) -> None:
        example, row_tile, group, column_tile = block
        place = plan.place(row_tile, group, column_tile, example)
        resident, counted = cotangents(walked, place, more)
        columns = places.numbers(tile, 1, place.columns.start)
        new = skeleton.spread(tile, (columns >= column_tile * tile.shape[1]) & (columns < plan.columns), 1)
        new = functools.reduce(lax.bitwise_and, (skeleton.spread(tile, a, 0) for a in counted), new)
        resident = [jnp.where(new, a, 0) for a in resident]
        reaches = plan.reaches(walked.lines, place)

        def line(i: jax.Array) -> Callable[[jax.Array, None], None]:
            reaches_of = reaches(i)

            def step(j: jax.Array, _: None) -> None:
                (reach,) = reaches_of(j)
                ((rows, columns),) = plan.load(walked, place, reach)
                values = term(rows[: len(inputs)], columns, [*rows[len(inputs) :], *resident])
                targets = [reach.moving] * counts[0] + [reach.still] * counts[1]
                for ref, at, value in zip(totals, targets, values, strict=False):
                    addressing.add_row_sums(work, ref, at.moved(conditions=place.real), value)
                for n, value in enumerate(values[along_rows:]):
                    addressing.add_column_sums(
                        work, tile, totals[-1].at[n, :, reach.kernel_row, group, place.columns], value
                    )

            return step

        skeleton.walk((0, plan.lines), plan.steps, 1, line, None)

    # Each lane along the rows has a copy of a kernel's gradient.
    likes = [inputs[0]] * counts[0] + [*statistics[:1]] * counts[1]
    shapes = [(a.size,) for a in likes] + [(counts[2], tile.row_lanes, *walked.kernels[0].shape)] * bool(counts[2])
    more, zeros = skeleton.zeros_after(more, *shapes)
    grid = (len(inputs[0]) if plan.by_example else 1, plan.row_tiles, plan.groups, plan.column_tiles)
    totals = skeleton.launch(name, work, body, grid, [walked, more], zeros)
    return [
        *(a.reshape(like.shape) for a, like in zip(totals, likes, strict=False)),
        *(a.sum(0)[..., : plan.columns].reshape(kernels[0].shape) for stack in totals[along_rows:] for a in stack),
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
    steps = [pitch * d for pitch, d in zip(pitches(x.shape)[1:], geometry.dilation, strict=False)]

    def body(block: Arrays, tiles_gmem: Sequence[Ref], operands_gmem: Sequence[Ref], totals: Sequence[Ref]) -> None:
        row_tile, column_tile, channel, share = block
        rows, real = places.rows_from(tile, row_tile * tile.shape[0], batch)
        columns = places.numbers(tile, 1, column_tile * tile.shape[1])
        here = Places(tile, 0, (rows * features,), real).crossed(Places(tile, 1, (columns,), (columns < features,)))
        first, g = (addressing.read(work, ref, here)[0] for ref in tiles_gmem)

        def indices(k: Any) -> list[Places]:
            into_x = first, channel + weighted(digits(jnp.int32(k), geometry.window), steps)
            into_kernel = here.parts[1], (k * channels + channel) * features
            return [dataclasses.replace(here, parts=parts) for parts in (into_x, into_kernel)]

        def operands(k: Any) -> Arrays:
            return [addressing.read(work, *pair)[0] for pair in zip(operands_gmem, indices(k), strict=True)]

        def over_window(combine: str, term: Callable[..., jax.Array]) -> jax.Array:
            start, add = skeleton.combination(work, combine)
            empty = skeleton.full(tile, jnp.float32(start), tile.shape[0])
            return skeleton.repeat(taps, min(taps, _UNROLL), lambda k, total: add(total, term(*operands(k))), empty)

        def slopes(x: jax.Array, t: jax.Array) -> Arrays:
            return work.term([x], [t], [g])

        term = wrap(slopes, operands(0)[0], over_window, taps) if wrap else slopes

        def step(k: jax.Array, _: None) -> None:
            for ref, index, value in zip(totals, indices(k), term(*operands(k)), strict=True):
                addressing.add(work, ref, index.moved(conditions=[g != 0]), value)

        lax.fori_loop(*skeleton.share_of(taps, share, grid[3]), step, None)

    each, zeros = skeleton.zeros_after([starts.ravel(), cotangent.ravel()], (x.size,), (kernel.size,))
    dx, dk = skeleton.launch("scatter_at", work, body, grid, [each, [x.ravel(), kernel.ravel()]], zeros)
    return [dx.reshape(x.shape), dk.reshape(kernel.shape)]
