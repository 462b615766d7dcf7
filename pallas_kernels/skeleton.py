"""The loop that every kernel runs.

A tile of sums stays in registers. Each step loads vectors along its rows and vectors along its columns, and adds the
term of every pair, as the inner loop of a matrix product without tensor cores does.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.geometry import digits
from pallas_kernels.tiles import Tile
from pallas_kernels.work import Arrays, Work

Ref = Any
# From a step's number to the values of each of its terms.
Line = Callable[[Any], Iterable[Arrays]]

_WARPS = 4
_COMBINE = {"sum": (0, lax.add), "max": (-jnp.inf, lax.max), "min": (jnp.inf, lax.min)}


def combination(work: Work, name: str) -> tuple[float, Callable[..., jax.Array]]:
    """The start and the step of a combination."""
    start, step = _COMBINE[name]
    return start, work.card.stand_ins.get(name, step)


def layout(tile: Tile, axis: int | None = None) -> Any:
    """That of a tile, or of a vector along its `axis`."""
    if axis is not None:
        return layout(tile).reduce(1 - axis)
    # Mosaic refuses a level of tiling that divides nothing, so only the others are named.
    width, rows_a_warp = tile.column_lanes * tile.vector, tile.row_lanes // _WARPS
    if tile.column_warps > 1:
        tiling = plgpu.Tiling(((tile.row_lanes, width * tile.column_warps), (32, width)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    levels = [(tile.row_lanes, width), (rows_a_warp, width)]
    if tile.column_lanes == 1:
        return plgpu.Layout.TILED(plgpu.Tiling(tuple(levels)), warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)
    if rows_a_warp == 1:
        tiling = plgpu.Tiling((levels[0], (tile.vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    return plgpu.Layout.TILED(
        plgpu.Tiling((*levels, (tile.vector,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
    )


def span(index: jax.Array, size: int, total: int) -> Any:
    """Tile number `index` of an axis. The last moves back to fit, and writes again what its neighbour writes."""
    return pl.ds(index * size if total % size == 0 else jnp.minimum(index * size, total - size), size)


def share_of(count: int, share: jax.Array, shares: int) -> tuple[jax.Array, jax.Array]:
    """The bounds of one of `shares` even parts of `range(count)`."""
    each, extra = divmod(count, shares)
    return share * each + lax.min(share, extra), (share + 1) * each + lax.min(share + 1, extra)


def full(tile: Tile, value: Any, rows: int) -> jax.Array:
    return plgpu.layout_cast(jnp.full((rows, tile.shape[1]), value), layout(tile))


def thread_rows(tile: Tile, value: jax.Array) -> list[jax.Array]:
    """A tile in parts, of which each thread has one row."""
    return [value[start : start + tile.row_lanes] for start in range(0, len(value), tile.row_lanes)]


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def load_tile(tile: Tile, ref: Ref) -> jax.Array:
    return _load(ref, layout(tile))


def store_tile(ref: Ref, value: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # From jax 0.12, a plain store refuses a tile that covers part of a cache line.
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def load_flat(tile: Tile, ref: Ref, axis: int) -> jax.Array:
    """A vector along `axis`."""
    return _load(ref, layout(tile, axis))


def spread(tile: Tile, vector: jax.Array, axis: int) -> jax.Array:
    """That vector, repeated along the other axis."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, tile.shape, [axis]), layout(tile))


def load_vector(tile: Tile, ref: Ref, axis: int) -> jax.Array:
    return spread(tile, load_flat(tile, ref, axis), axis)


def repeat(steps: int, unroll: int, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    """`carry = step(j, carry)` for each `j` in `range(steps)`, with `unroll` steps in each turn of a loop."""

    def several(first: Any, count: int, carry: Any) -> Any:
        return functools.reduce(lambda carry, u: step(first + u, carry), range(count), carry)

    carry = lax.fori_loop(0, steps // unroll, lambda turn, carry: several(turn * unroll, unroll, carry), carry)
    return several(steps - steps % unroll, steps % unroll, carry)


def walk(lines: tuple[Any, Any], steps: int, unroll: int, line: Callable[[jax.Array], Any], carry: Any) -> Any:
    """`repeat` with the step `line(i)`, for each `i` in `range(*lines)`."""
    return lax.fori_loop(*lines, lambda i, carry: repeat(steps, unroll, line(i), carry), carry)


def accumulate(
    work: Work,
    tile: Tile,
    count: int,
    lines: tuple[Any, Any],
    steps: int,
    unroll: int,
    line: Callable[[jax.Array], Line],
    combine: str | None = None,
) -> list[jax.Array]:
    """`count` tiles of sums, over the `steps` of `line(i)` for each `i` in `range(*lines)`."""
    start, add = combination(work, combine or work.combine)

    def adding(i: jax.Array) -> Callable[[jax.Array, Arrays], Arrays]:
        step = line(i)
        return lambda j, sums: functools.reduce(lambda sums, values: list(map(add, sums, values)), step(j), sums)

    sums = [full(tile, jnp.float32(start), tile.shape[0]) for _ in range(count)]
    return walk(lines, steps, unroll, adding, sums)


def zeros_after[T](operands: T, *shapes: Sequence[int]) -> tuple[T, list[jax.Array]]:
    """`operands`, and zeros that wait for them. XLA would make plain zeros at the program's start, for every layer."""
    zeros, operands = lax.optimization_barrier(([jnp.float32(0)] * len(shapes), operands))
    return operands, list(map(jnp.full, shapes, zeros))


def launch(
    name: str,
    work: Work,
    body: Callable[..., None],
    grid: Sequence[int],
    operands: Sequence[Any],
    results: Sequence[Any],
) -> list[jax.Array]:
    """Run `body(block index, *operands as refs, result refs)` for each block of `grid`, last axis fastest.

    `results` are arrays that the kernel adds to, and then the shapes of those that it writes.
    """
    flat, structure = jax.tree.flatten([*operands, list(results)])
    added = [a for a in results if not isinstance(a, jax.ShapeDtypeStruct)]

    def kernel(*refs: Ref) -> None:
        # CUDA limits all grid axes but one to 65,535 blocks, so there is only that one.
        body(digits(lax.axis_index("block"), grid), *jax.tree.unflatten(structure, refs))

    call = plgpu.kernel(
        kernel,
        out_type=tuple(results[len(added) :]),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=name,
        interpret=work.interpret,
        compiler_params=plgpu.CompilerParams(
            approx_math=work.approximate, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    arrays = flat[: -len(results)]

    def add_to_results(refs: Any) -> None:
        for ref, written in zip(refs[len(added) :], call(*arrays, *refs[: len(added)]), strict=True):
            ref[...] = written

    if not added:
        return list(call(*arrays))
    return list(pl.run_state(add_to_results)([*added, *map(jnp.zeros_like, results[len(added) :])]))
