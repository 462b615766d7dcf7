"""Sums onto the outputs that are reduced over each example's positions as they are made.

A block takes a share of one example's tiles, and each thread keeps a running state for its rows. The caller merges the
threads' states.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import skeleton, tiles
from pallas_kernels.correlation import Walked
from pallas_kernels.position_sums import forward_plan
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work


def fold_positions(
    work: Work,
    inputs: Arrays,
    kernels: Arrays,
    statistics: Arrays,
    valid: jax.Array,
    rate: jax.Array,
    start: Sequence[float | int],
    append: Callable[[Arrays, Arrays, Arrays], Arrays],
) -> list[jax.Array]:
    """States `(N, many, F)` that together cover the first `valid` positions of each example.

    Args:
        statistics: `(N, *positions, C)`, the term's third group of operands.
        start: the state of no positions. A Python int makes its part int32.
        append: from `(rate,)`, a state and `(sum, position)` to the next state.
    """
    needs = tiles.Needs(work.instructions, 2, len(inputs) + len(statistics), len(kernels), across_lanes=True)
    plan = forward_plan(work, inputs[0], kernels[0], needs, by_example=True)
    tile, count, batch = plan.tile, plan.row_tiles, len(valid)
    dtypes = [jnp.int32 if isinstance(value, int) else jnp.float32 for value in start]
    shares = min(count, -(-4 * work.card.multiprocessors // (batch * plan.groups * plan.column_tiles)))

    def body(block: Arrays, walked: Walked, scalars: Sequence[Ref], results: Sequence[Ref]) -> None:
        example, share, group, column_tile = block
        limit, rates = scalars[0][example], [skeleton.full(tile, scalars[1][0], tile.row_lanes)]

        def one_tile(row_tile: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            place = plan.place(row_tile, group, column_tile, example)
            positions = functools.reduce(lambda rows, new: jnp.where(new, rows, limit), place.real, place.rows)
            found = plan.sums(walked, place), skeleton.spread(tile, positions, 0)
            for sums, position in zip(*(skeleton.thread_rows(tile, a) for a in found), strict=True):
                new = append(rates, state, (sums, position))
                state = [jnp.where(position < limit, *pair) for pair in zip(new, state, strict=True)]
            return state

        empty = [skeleton.full(tile, dtype(a), tile.row_lanes) for a, dtype in zip(start, dtypes, strict=True)]
        state = lax.fori_loop(*skeleton.share_of(count, share, shares), one_tile, empty)
        columns = skeleton.span(column_tile, tile.shape[1], plan.padded_columns)
        for ref, part in zip(results, state, strict=True):
            skeleton.store_tile(ref.at[example, share, :, group, columns], part)

    operands: list[Any] = [plan.walked(inputs, kernels, statistics), [valid, rate[None]]]
    shape = (batch, shares, tile.row_lanes, plan.groups, plan.padded_columns)
    grid, results = (batch, shares, plan.groups, plan.column_tiles), [jax.ShapeDtypeStruct(shape, d) for d in dtypes]
    states = skeleton.launch("fold_positions", work, body, grid, operands, results)
    return [a[..., : plan.columns].reshape(batch, shares * tile.row_lanes, -1) for a in states]
