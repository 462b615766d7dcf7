"""The reductions over positions, as the `Fold`s that a back end runs."""

import jax
import jax.numpy as jnp

from memconv._contraction.sums import Fold, State

_NO_POSITION = 2**31 - 1


def _chosen(second: jax.Array, a: State, b: State) -> State:
    return tuple(jnp.where(second, y, x) for x, y in zip(a, b, strict=True))


def _beats(later: jax.Array, earlier: jax.Array) -> jax.Array:
    """A NaN beats any number."""
    return ~(later >= earlier) & (earlier == earlier)


def _merge_least(_: jax.Array, a: State, b: State) -> State:
    return _chosen(_beats(b[0], a[0]) | (~_beats(a[0], b[0]) & (b[1] < a[1])), a, b)


# The least distance, and its first position. If all distances are infinite, the position may be the start's.
LEAST = Fold(
    (jnp.inf, _NO_POSITION), lambda d, p: (d, p), _merge_least, lambda _, a, b: _chosen(_beats(b[0], a[0]), a, b)
)


def _add(_: jax.Array, a: State, b: State) -> State:
    return (a[0] + b[0],)


TOTAL = Fold((0.0,), lambda d, _: (d,), _add, _add)


def _merge_weighted(rate: jax.Array, a: State, b: State) -> State:
    second = _beats(b[0], a[0])
    (least, *own), (other, total, moment, *square) = _chosen(second, a, b), _chosen(second, b, a)
    far = other == jnp.inf
    excess = jnp.where(far, 0, other - least)
    weight = jnp.where(far, 0, jnp.exp(excess * -rate))
    moved = [weight * total, weight * (moment + excess * total)]
    moved += [weight * a + weight * excess * (2 * moment + excess * total) for a in square]
    return least, *map(jnp.add, own, moved)


def _weighted(moments: int) -> Fold:
    def lift(d: jax.Array, _: jax.Array) -> State:
        return d, jnp.ones_like(d), *[jnp.zeros_like(d)] * moments

    return Fold((jnp.inf, 0.0, *[0.0] * moments), lift, _merge_weighted, _merge_weighted)


# The least distance m, Σ w and Σ w·(d − m), with w = exp(−rate·(d − m)); and those with Σ w·(d − m)².
WEIGHTED, WEIGHTED_SQUARES = _weighted(1), _weighted(2)
