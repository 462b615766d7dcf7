"""A function that runs on one part of its arrays at a time, in both passes.

A checkpointed `scan` would do the same, but it starts from arrays of zeros, and XLA makes all of those when the program
starts. These loops start from arrays that depend on their operands, and write each gradient over its operand.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from memconv._state import is_float, replaced


def _unwritten(shape: Sequence[int], dtype: Any, after: Sequence[jax.Array]) -> jax.Array:
    """An array to write over, which XLA cannot make before the largest float of `after`."""
    largest = max(filter(is_float, after), key=lambda array: array.size)
    return jnp.broadcast_to(lax.stop_gradient(largest[(0,) * largest.ndim]).real.astype(dtype), shape)


def in_parts(
    fn: Callable[..., list[Any]], count: int, cuts: Sequence[int | None], axes: Sequence[int], avals: Sequence[Any]
) -> Callable[..., list[Any]]:
    """`fn` on `count` parts of its operands along `cuts`, where None is the whole, and its results joined along `axes`.

    `avals` are the types of the joined results. The backward pass keeps the operands alone, and runs each part again.
    """

    def read(index: jax.Array, array: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return array
        size = array.shape[axis] // count
        return lax.dynamic_slice_in_dim(array, index * size, size, axis, allow_negative_indices=False)

    def write(index: jax.Array, array: jax.Array, part: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return jnp.where(index == 0, 0, array) + part
        return lax.dynamic_update_slice_in_dim(
            array, part, index * part.shape[axis], axis, allow_negative_indices=False
        )

    def joined(*operands: jax.Array) -> list[jax.Array]:
        def once(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            parts = fn(*map(functools.partial(read, index), operands, cuts))
            return list(map(functools.partial(write, index), results, parts, axes))

        return lax.fori_loop(0, count, once, [_unwritten(aval.shape, aval.dtype, operands) for aval in avals])

    def backward(moving: Sequence[bool], operands: Sequence[jax.Array], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        used = [is_float(aval) and not isinstance(ct, SymbolicZero) for aval, ct in zip(avals, cotangents, strict=True)]
        given, own_cuts = list(itertools.compress(cotangents, used)), list(itertools.compress(cuts, moving))
        if not given:
            return (None,) * len(operands)
        is_cut = [flag and cut is not None for flag, cut in zip(moving, cuts, strict=True)]

        def once(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            unread = [total for total, cut in zip(totals, own_cuts, strict=True) if cut is not None]
            parts = list(map(functools.partial(read, index), replaced(operands, is_cut, unread), cuts))
            _, pullback = jax.vjp(
                lambda *chosen: list(itertools.compress(fn(*replaced(parts, moving, chosen)), used)),
                *itertools.compress(parts, moving),
            )
            gradients = pullback(list(map(functools.partial(read, index), given, itertools.compress(axes, used))))
            return list(map(functools.partial(write, index), totals, lax.optimization_barrier(gradients), own_cuts))

        chosen = list(itertools.compress(operands, moving))
        start = [
            _unwritten(array.shape, jnp.promote_types(array.dtype, jnp.float32), given) if cut is None else array
            for array, cut in zip(chosen, own_cuts, strict=True)
        ]
        totals = [total.astype(a.dtype) for total, a in zip(lax.fori_loop(0, count, once, start), chosen, strict=True)]
        return tuple(replaced([None] * len(operands), moving, totals))

    def forward(*primals: Any) -> tuple[list[jax.Array], Any]:
        operands = [primal.value for primal in primals]
        moving = [primal.perturbed and is_float(jax.typeof(primal.value)) for primal in primals]
        return joined(*operands), jax.tree_util.Partial(functools.partial(backward, moving), operands)

    function = jax.custom_vjp(joined)
    function.defvjp(forward, lambda pullback, cotangents: pullback(cotangents), symbolic_zeros=True)
    return function
