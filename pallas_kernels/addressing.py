"""Loads and atomic additions that Pallas lacks: at an index for each entry, and of values that several lanes hold.

This is the one place that writes Mosaic's own operations, which are not JAX's stable API. The interpreter has no
atomics, and needs none: it runs one block at a time.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_kernels.skeleton import Ref, layout, thread_rows
from pallas_kernels.tiles import Tile
from pallas_kernels.work import Work


def _entries(array: Any) -> list[Any]:
    """This thread's values, each followed by its index."""
    entries: list[Any] = []
    array.foreach(lambda entry, index: entries.append((entry, *index)))
    return entries


def _add(target: Any, value: Any, *index: Any) -> None:
    address = utils.memref_ptr(mgpu.memref_slice(target, index))
    llvm.inline_asm(None, [address, value], "red.global.add.f32 [$0], $1;", "l,f", has_side_effects=True)


def _add_whole(work: Work, ref: Ref, value: jax.Array, spread: Any, lanes: int) -> None:
    """`ref[...] += value`. Each group of `lanes` neighbouring lanes holds the same entries, and shares them out."""
    if work.interpret:
        ref[...] += value
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), spread))
    def add(_: Any, target: Any, values: Any) -> None:
        entries, thread = _entries(values), mgpu.thread_idx()
        lane = arith.remui(thread, mgpu.c(lanes, thread.type))
        for first in range(0, len(entries), lanes):
            mine, *others = entries[first : first + lanes]
            for number, other in enumerate(others, 1):
                chosen = arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(number, lane.type))
                mine = [arith.select(chosen, *pair) for pair in zip(other, mine, strict=True)]
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ule, lane, mgpu.c(len(others), lane.type))):
                _add(target, *mine)

    add(ref, plgpu.layout_cast(value, spread))


def add_row_sums(work: Work, tile: Tile, ref: Ref, value: jax.Array) -> None:
    _add_whole(work, ref, value.sum(1), layout(tile).reduce(1), tile.column_lanes)


def add_column_sums(work: Work, tile: Tile, ref: Ref, value: jax.Array) -> None:
    """Adds to `(row lanes, columns)`, so that no warp waits for another."""
    _add_whole(work, ref, functools.reduce(lax.add, thread_rows(tile, value)), layout(tile), 1)


def add_thread_sums(work: Work, tile: Tile, ref: Ref, value: jax.Array) -> None:
    """`ref[...] += value.sum(1)`, in which each thread adds its own part of each of its rows."""
    if work.interpret:
        ref[...] += value.sum(1)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(tile)))
    def add(_: Any, target: Any, values: Any) -> None:
        fusing = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)
        for row in itertools.batched(_entries(values), tile.thread_columns):
            _add(target, functools.reduce(fusing, (entry for entry, *_ in row)), row[0][1])

    add(ref, value)


def add_at(work: Work, tile: Tile, ref: Ref, index: jax.Array, value: jax.Array) -> None:
    """`ref[index] += value`."""
    if work.interpret:
        ref[...] = ref[...].at[index].add(value)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(tile), layout(tile)))
    def add(_: Any, target: Any, indices: Any, values: Any) -> None:
        for (place, *_), (entry, *_) in zip(_entries(indices), _entries(values), strict=True):
            _add(target, entry, arith.index_cast(ir.IndexType.get(), place))

    add(ref, index, value)


def gather(work: Work, tile: Tile, ref: Ref, index: jax.Array) -> jax.Array:
    """`ref[index]`, of float32."""
    if work.interpret:
        return ref[...].at[index].get(mode="fill")

    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(jnp.float32), layout(tile))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(tile)), return_type=result)
    def load(_: Any, source: Any, indices: Any) -> Any:
        return indices.foreach(
            lambda i, _: memref.load(source, [arith.index_cast(ir.IndexType.get(), i)]), create_array=True
        )

    return load(ref, index)
