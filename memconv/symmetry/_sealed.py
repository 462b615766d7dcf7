"""Calls whose intermediate values autodiff never keeps, whatever checkpoint policy surrounds them.

`jax.checkpoint` alone gives no such promise: an outer checkpoint applies its own policy to the steps of an inner one.
It does not look inside a `custom_jvp` call, so the function and each of its derivatives are made one such call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from memconv._jaxprs import closure_converted


def sealed_call(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`fn(*args)`. Its backward pass keeps the arguments, and computes the rest again. Forward mode works too."""
    # A derivative rule must not close over traced values, such as an index table, so they become arguments.
    closed, captured, _ = closure_converted(fn, *args)
    return _sealed(lambda *arrays: closed(*arrays)[0])(*captured, *jax.tree.leaves(args))


def _sealed(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    call = jax.custom_jvp(fn)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        # Under `allow_int`, as in an exported gradient, an index table has a tangent too.
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0]
        if not moving:
            return (result := call(*primals)), jax.numpy.zeros_like(result)
        derivative = jax.checkpoint(_sealed(_derivative(fn, moving)))
        return call(*primals), derivative(*primals, *(tangents[place] for place in moving))

    call.defjvp(rule, symbolic_zeros=True)
    return call


def _derivative(fn: Callable[..., jax.Array], moving: Sequence[int]) -> Callable[..., jax.Array]:
    """`fn`'s directional derivative. It takes `fn`'s arguments, then a tangent for each of those at `moving`."""

    def derivative(*arrays: jax.Array) -> jax.Array:
        point, direction = arrays[: -len(moving)], arrays[-len(moving) :]

        def of_moving(*values: jax.Array) -> jax.Array:
            moved = dict(zip(moving, values, strict=True))
            return fn(*(moved.get(place, value) for place, value in enumerate(point)))

        # `jax.jvp` would leave steps that give a value and its tangent at once, which cannot be transposed.
        return jax.linearize(of_moving, *(point[place] for place in moving))[1](*direction)

    return derivative
