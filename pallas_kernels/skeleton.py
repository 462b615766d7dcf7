"""The loop that every kernel runs.

A tile of sums stays in registers. Each step loads vectors along its rows and vectors along its columns, and adds the
term of every pair, as the inner loop of a matrix product without tensor cores does. A block adds in a fixed order
and no sum is shared between blocks, so a result has the same bits on every run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.geometry import pitches
from pallas_kernels.tiles import Tile

Ref = Any
Arrays = Sequence[jax.Array]
# Elementwise in (inputs, kernels, outputs); gives one value for each sum.
Term = Callable[[Arrays, Arrays, Arrays], Arrays]
# From a step's number to its vectors: those along the tile's rows, and those along its columns.
Line = Callable[[jax.Array], tuple[Sequence[Ref], Sequence[Ref]]]

_WARPS = 4


def _layout(tile: Tile) -> Any:
    width = tile.column_lanes * tile.vector
    block, warp = (tile.row_lanes, width), (tile.row_lanes // _WARPS, width)
    if tile.column_lanes == 1:  # Mosaic refuses a level of tiling that divides nothing.
        return plgpu.Layout.TILED(plgpu.Tiling((block, warp)), warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)
    tiling = plgpu.Tiling((block, warp, (tile.vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def span(index: jax.Array, size: int, total: int) -> Any:
    """Tile number `index` of an axis. The last moves back to fit, and writes again what its neighbour writes."""
    return pl.ds(index * size if total % size == 0 else jnp.minimum(index * size, total - size), size)


def load_tile(tile: Tile, ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=_layout(tile), optimized=False).astype(jnp.float32)


def store_tile(ref: Ref, value: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # From jax 0.12, a plain store refuses a tile that covers part of a cache line.
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def _load_vector(tile: Tile, ref: Ref, axis: int) -> jax.Array:
    vector = plgpu.load(ref, layout=_layout(tile).reduce(1 - axis), optimized=False).astype(jnp.float32)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, tile.shape, [axis]), _layout(tile))


def accumulate(
    tile: Tile,
    term: Callable[[Arrays, Arrays], Arrays],
    count: int,
    lines: tuple[Any, Any],
    steps: int,
    line: Callable[[jax.Array], Line],
    combine: str = "sum",
) -> list[jax.Array]:
    """`count` tiles of Σ term(rows, columns), over the `steps` of `line(i)` for each `i` in `range(*lines)`."""
    unroll = tiles.unroll(tile, steps)
    start, add = {"sum": (0, lax.add), "max": (-jnp.inf, lax.max), "min": (jnp.inf, lax.min)}[combine]

    def one_line(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        vectors = line(i)

        def turn(j: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            for u in range(unroll):
                refs = vectors(j * unroll + u)
                rows, columns = ([_load_vector(tile, ref, axis) for ref in refs[axis]] for axis in (0, 1))
                sums = [add(total, value) for total, value in zip(sums, term(rows, columns), strict=True)]
            return sums

        return lax.fori_loop(0, steps // unroll, turn, sums)

    zeros = [plgpu.layout_cast(jnp.full(tile.shape, start, jnp.float32), _layout(tile)) for _ in range(count)]
    return lax.fori_loop(*lines, one_line, zeros)


def launch(
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    operands: Sequence[Arrays],
    results: Sequence[jax.ShapeDtypeStruct],
    interpret: Any,
) -> list[jax.Array]:
    """Run `body(block index, *groups of operand refs, result refs)` for each block of `grid`, last axis fastest."""
    flat, structure = jax.tree.flatten([*map(list, operands), list(results)])

    def kernel(*refs: Ref) -> None:
        # CUDA limits all grid axes but one to 65,535 blocks, so there is only that one.
        block = lax.axis_index("block")
        index = [lax.rem(lax.div(block, pitch), count) for count, pitch in zip(grid, pitches(grid), strict=True)]
        body(index, *jax.tree.unflatten(structure, refs))

    call = plgpu.kernel(
        kernel,
        out_type=tuple(results),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=name,
        interpret=interpret,
    )
    return list(call(*flat[: -len(results)]))
