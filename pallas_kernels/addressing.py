"""Loads, stores and atomic additions that Pallas lacks: at an index for each entry, and only where it exists.

This is the one place that writes Mosaic's own operations, which are not JAX's stable API. The interpreter has no
atomics, and needs none: it runs one block at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.places import Places
from pallas_kernels.skeleton import Ref, layout, thread_rows
from pallas_kernels.tiles import Tile
from pallas_kernels.work import Work

# From jax 0.12, a kernel may touch its operands only with the promise not to write them.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def _entries(array: Any) -> list[Any]:
    """This thread's values, each followed by its index."""
    entries: list[Any] = []
    array.foreach(lambda entry, index: entries.append((entry, *index)))
    return entries


def _values(array: Any) -> list[Any]:
    """The same without the indices, which take long to trace."""
    return [vector.extract(a, [], [i]) for a in array.registers.flat for i in range(a.type.shape[0])]


def _address(ref: Any, offsets: Sequence[Any]) -> Any:
    element = ref.type.element_type
    return functools.reduce(
        lambda at, offset: utils.getelementptr(at, [offset], element), offsets, utils.memref_ptr(ref)
    )


def _accesses(exists: Any, parts: Sequence[Any], step: int) -> list[tuple[Any, ...]]:
    """Of every `step`-th of this thread's entries, whether it exists, and the parts of its index."""
    return list(zip(*map(_values, (exists, *parts)), strict=True))[::step]


def _operands(count: int, first: int) -> tuple[str, str]:
    """The vector suffix of an instruction that moves `count` registers, and their names from number `first`."""
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}", f"{{{names}}}") if count > 1 else ("", names)


def _load(exists: Any, address: Any, element: Any, count: int) -> list[Any]:
    """`count` adjacent values, or zeros. Short ones arrive packed into words. Packed bfloat16 becomes float32."""
    size = utils.bitwidth(element)
    bits = min(size * count, 32)
    words, word = size * count // bits, ir.IntegerType.get_signless(max(bits, 16))
    suffix, names = _operands(words, 0)
    code = "".join(f"mov.b{word.width} ${i}, 0; " for i in range(words))
    code += f"@${words} ld.global.nc{suffix}.b{bits} {names}, [${words + 1}];"
    kinds, result = ("=&r," if bits == 32 else "=&h,") * words + "b,l", llvm.StructType.get_literal([word] * words)
    loaded = llvm.inline_asm(result if words > 1 else word, [exists, address], code, kinds)
    loaded = [llvm.extractvalue(word, loaded, [i]) for i in range(words)] if words > 1 else [loaded]
    if isinstance(element, ir.BF16Type) and count > 1:  # A float32's upper half. A conversion would shift it twice.
        halves = ((arith.shli(a, mgpu.c(16, word)), arith.andi(a, mgpu.c(-(2**16), word))) for a in loaded)
        return [arith.bitcast(ir.F32Type.get(), a) for pair in halves for a in pair]
    if size == word.width:
        return [arith.bitcast(element, a) for a in loaded]
    packed = [llvm.bitcast(ir.VectorType.get([word.width // size], element), a) for a in loaded]
    return [vector.extract(a, [], [i]) for a in packed for i in range(bits // size)]


def _interpreted(ref: Ref, places: Places, shift: int = 0) -> Any:
    """An entry that does not exist is out of bounds. So is one that should not be, which then reads as NaN."""
    exists, parts = places.arrays()
    index = sum(parts) + shift
    return ref[...].at[jnp.where(exists & (index >= 0), index, ref.shape[0])]


def read(work: Work, ref: Ref, places: Places, depth: int = 1) -> list[jax.Array]:
    """The flat `ref` at `places`, and at the `depth − 1` elements after them. Floats come as float32.

    `depth` is 1, 2 or 4, and divides each index. A `ref` of None holds ones, and so tells which places exist.
    """
    exists, parts = places.arrays()
    if ref is None:
        found = [jnp.where(exists, 1.0, 0.0)] * depth
    elif work.interpret:
        found = [jnp.where(exists, _interpreted(ref, places, i).get(mode="fill"), 0) for i in range(depth)]
    else:
        count = depth * places.aligned
        dtype = jnp.dtype(jnp.float32) if ref.dtype == jnp.bfloat16 and count > 1 else ref.dtype
        result = plgpu.ShapeDtypeStruct(places.shape, dtype, places.layout)

        @plgpu.inline_mgpu(arg_types=(_READ_ONLY, *[places.layout] * (1 + len(parts))), return_type=[result] * depth)
        def load(_: Any, source: Any, exists: Any, *parts: Any) -> list[Any]:
            element, accesses = source.type.element_type, _accesses(exists, parts, places.aligned)
            values = [a for flag, *index in accesses for a in _load(flag, _address(source, index), element, count)]

            def array(own: Iterator[Any]) -> Any:
                signed = utils.is_signed(ref.dtype)
                return exists.foreach(lambda *_: next(own), create_array=True, is_signed=signed)

            return [array(iter(values[i::depth])) for i in range(depth)]

        found = load(ref, exists, *parts)
    return [a if a.dtype == jnp.int32 else a.astype(jnp.float32) for a in found]  # Only indices are int32.


def _update(ref: Ref, places: Places, value: jax.Array, emit: Callable[[Any, list[Any], list[Any]], None]) -> None:
    """`emit` gets the memory, this thread's accesses to `places`, and its values of the tile `value`."""
    (exists, parts), spread = places.arrays(), layout(places.tile)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), spread, *[places.layout] * (1 + len(parts))))
    def update(_: Any, target: Any, values: Any, exists: Any, *parts: Any) -> None:
        emit(target, _accesses(exists, parts, places.aligned), _values(values))

    update(ref, plgpu.layout_cast(value, spread), exists, *parts)


def write(work: Work, ref: Ref, places: Places, value: jax.Array) -> None:
    """`ref[places] = value`."""
    if work.interpret:
        ref[...] = _interpreted(ref, places).set(value.astype(ref.dtype), mode="drop")
        return

    def store(target: Any, accesses: list[Any], values: list[Any]) -> None:
        (suffix, names), word = _operands(places.aligned, 2), ir.IntegerType.get_signless(8 * ref.dtype.itemsize)
        code = f"@$0 st.global{suffix}.b{word.width} [$1], {names};"
        kinds = "b,l" + (",r" if word.width == 32 else ",h") * places.aligned
        for (exists, *index), own in zip(accesses, itertools.batched(values, places.aligned), strict=True):
            arguments = [exists, _address(target, index), *(arith.bitcast(word, a) for a in own)]
            llvm.inline_asm(None, arguments, code, kinds, has_side_effects=True)

    _update(ref, places, value.astype(ref.dtype), store)


def _scaled(work: Work, value: Any) -> Any:
    return value if work.scale == 1 else arith.mulf(value, mgpu.c(work.scale, value.type))


def _add(address: Any, value: Any, exists: Any = None) -> None:
    code, kinds = "red.global.add.f32 [$0], $1;", "l,f"
    if exists is None:
        llvm.inline_asm(None, [address, value], code, kinds, has_side_effects=True)
    else:
        llvm.inline_asm(None, [address, value, exists], f"@$2 {code}", f"{kinds},b", has_side_effects=True)


def _sums_of_rows(tile: Tile, values: Sequence[Any]) -> list[Any]:
    """This thread's part of the sum of each of its rows."""
    fusing = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)
    return [functools.reduce(fusing, row) for row in itertools.batched(values, tile.thread_columns)]


def add(work: Work, ref: Ref, places: Places, value: jax.Array) -> None:
    """`ref[places] += value`."""
    if work.interpret:
        ref[...] = _interpreted(ref, places).add(value, mode="drop")
        return

    def emit(target: Any, accesses: list[Any], values: list[Any]) -> None:
        for (exists, *index), own in zip(accesses, values, strict=True):
            _add(_address(target, index), own, exists)

    _update(ref, places, value, emit)


def add_row_sums(work: Work, ref: Ref, rows: Places, value: jax.Array) -> None:
    """`ref[rows] += work.scale · value.sum(1)`.

    The lanes of a row add up in rounds. In each, two lanes trade their parts of two rows, and go on with one row each.
    """
    if work.interpret:
        add(work, ref, rows, value.sum(1) * work.scale)
        return

    def emit(target: Any, accesses: list[Any], values: list[Any]) -> None:
        thread, sums = mgpu.thread_idx(), _sums_of_rows(rows.tile, values)
        held = [(total, *access) for total, access in zip(sums, accesses, strict=True)]
        for distance in (1 << n for n in range(rows.tile.column_lanes.bit_length() - 1)):
            bit = arith.andi(thread, mgpu.c(distance, thread.type))
            upper = arith.cmpi(arith.CmpIPredicate.ne, bit, mgpu.c(0, thread.type))
            total, exists, *index = held[-1]  # An odd row is paired with a twin that does not exist.
            pairs, held = itertools.batched(held + [(total, mgpu.c(0, exists.type), *index)] * (len(held) % 2), 2), []
            for a, b in pairs:
                total, *access = (arith.select(upper, *pair) for pair in zip(b, a, strict=True))
                held.append((arith.addf(total, utils.shfl_bfly(arith.select(upper, a[0], b[0]), distance)), *access))
        for total, exists, *index in held:
            _add(_address(target, index), _scaled(work, total), exists)

    _update(ref, rows, value, emit)


def add_column_sums(work: Work, tile: Tile, ref: Ref, value: jax.Array) -> None:
    """Adds to `(row lanes, columns)`, so that no warp waits for another."""
    value = functools.reduce(lax.add, thread_rows(tile, value))
    if work.interpret:
        ref[...] += value
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(tile)))
    def add(_: Any, target: Any, values: Any) -> None:
        for entry, *index in _entries(values):
            _add(utils.memref_ptr(mgpu.memref_slice(target, tuple(index))), entry)

    add(ref, plgpu.layout_cast(value, layout(tile)))


def add_thread_sums(work: Work, tile: Tile, ref: Ref, value: jax.Array) -> None:
    """`ref[...] += work.scale · value.sum(1)`, in which each thread adds its own part of each of its rows."""
    if work.interpret:
        ref[...] += value.sum(1) * work.scale
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(tile)))
    def add(_: Any, target: Any, values: Any) -> None:
        rows = _entries(values)[:: tile.thread_columns]
        for (_, row, _), total in zip(rows, _sums_of_rows(tile, _values(values)), strict=True):
            _add(utils.memref_ptr(mgpu.memref_slice(target, (row,))), _scaled(work, total))

    add(ref, value)
