"""Sums onto the outputs that are reduced over each example's positions as they are made.

A block takes a share of one example's tiles, and each thread keeps a running state for its rows. The caller merges the
threads' states.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import skeleton, tiles
from pallas_kernels.correlation import Correlation, Place, Walked
from pallas_kernels.position_sums import Forward
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work


def counted_rows(plan: Correlation, positions_gmem: Ref, place: Place, row_tile: jax.Array) -> jax.Array:
    """The tile of each row's flat position. Margins, and rows that the tile before has, get the largest int32."""
    run = lax.rem(place.run, positions_gmem.shape[0])
    positions = skeleton.load_vector(plan.tile, positions_gmem.at[run, place.rows], 0)
    return jnp.where(skeleton.is_new(plan.tile, place.rows, row_tile, 0), positions, jnp.iinfo(jnp.int32).max)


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
    layer, batch = Forward(work.geometry, inputs, kernels), len(valid)
    needs = tiles.Needs(work.instructions, 2, len(inputs) + len(statistics), len(kernels), across_lanes=True)
    plan = layer.plan(work, needs, by_example=True)
    tile, runs_each = plan.tile, plan.runs.count // batch
    dtypes = [jnp.int32 if isinstance(value, int) else jnp.float32 for value in start]
    count = runs_each * plan.row_tiles
    shares = min(count, -(-4 * work.card.multiprocessors // (batch * plan.groups * plan.column_tiles)))

    def body(block: Arrays, walked: Walked, scalars: Sequence[Ref], positions: Ref, results: Sequence[Ref]) -> None:
        example, share, group, column_tile = block
        limit, rates = scalars[0][example], [skeleton.full(tile, scalars[1][0], tile.row_lanes)]

        def one_tile(index: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            row_tile = lax.rem(index, plan.row_tiles)
            place = plan.place(group, example * runs_each + lax.div(index, plan.row_tiles), row_tile, column_tile)
            found = plan.sums(walked, place), counted_rows(plan, positions, place, row_tile)
            for sums, position in zip(*(skeleton.thread_rows(tile, a) for a in found), strict=True):
                new = append(rates, state, (sums, position))
                state = [jnp.where(position < limit, *pair) for pair in zip(new, state, strict=True)]
            return state

        empty = [skeleton.full(tile, dtype(a), tile.row_lanes) for a, dtype in zip(start, dtypes, strict=True)]
        state = lax.fori_loop(*skeleton.share_of(count, share, shares), one_tile, empty)
        columns = skeleton.span(column_tile, tile.shape[1], plan.padded_columns)
        for ref, part in zip(results, state, strict=True):
            skeleton.store_tile(ref.at[example, share, :, group, columns], part)

    operands: list[Any] = [layer.walked(plan, statistics), [valid, rate[None]], plan.positions()]
    shape = (batch, shares, tile.row_lanes, plan.groups, plan.padded_columns)
    grid, results = (batch, shares, plan.groups, plan.column_tiles), [jax.ShapeDtypeStruct(shape, d) for d in dtypes]
    states = skeleton.launch("fold_positions", work, body, grid, operands, results)
    return [a[..., : plan.columns].reshape(batch, shares * tile.row_lanes, -1) for a in states]
