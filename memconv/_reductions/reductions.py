"""Reductions of the distances over positions. A back end folds the values, and the derivatives go block by block.

`x` is padded already, and `counts` is how many rows of positions are valid in each example. An example with none
has the distance +inf, the position −1 and a gradient of 0.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from memconv._chunking import even_share, map_blocks
from memconv._contraction.sums import summing_dtype
from memconv._patches import windows_at
from memconv._reductions import folds
from memconv._reductions.distances import Distance
from memconv._window import Window

# Entries of winning windows that are held at a time.
_BLOCK = 2**20


@jax.custom_jvp
def _with_derivative_of(slow: jax.Array, same: jax.Array) -> jax.Array:
    """The same values, computed in a faster way. Only the derivative of `slow` is ever run."""
    return same


_with_derivative_of.defjvps(lambda change, *_: change, None)


def _or_infinity(values: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts[:, None] > 0, values, jnp.inf)


def mean(distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array) -> jax.Array:
    slow = distance.in_blocks(lambda d, valid, _: jnp.where(valid, d, 0).sum(1), window, x, filters, counts).sum(1)
    totals = _with_derivative_of(slow, *distance.fold(folds.TOTAL, window, x, filters, counts))
    positions = jnp.maximum(counts[:, None], 1).astype(totals.dtype) * math.prod(window.output_shape[1:])
    return _or_infinity(totals / positions, counts)


def softmin(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, temperature: jax.Array
) -> jax.Array:
    """Σ d·softmax(−d / temperature). Distances are measured from their least, which changes nothing but the range."""
    dtype = summing_dtype(x, filters)
    tiny, temperature = jnp.finfo(dtype).tiny, temperature.astype(dtype)
    rate = 1 / jnp.where(temperature < tiny, tiny, temperature)

    def weighted(d: jax.Array, valid: jax.Array, least: jax.Array) -> Any:
        valid = valid & (d != jnp.inf)
        excess = jnp.where(valid, d - least[:, None], 0)
        # Another back end's rounding may put a distance just below the least, which a high rate would blow up.
        excess -= jax.lax.stop_gradient(jnp.minimum(excess, 0))
        weight = jnp.where(valid, jnp.exp(excess * -rate), 0)
        return weight.sum(1), (weight * excess).sum(1)

    least, *sums = distance.fold(folds.WEIGHTED, window, x, filters, counts, rate)
    slow = distance.in_blocks(weighted, window, x, filters, counts, least)
    total, moment = (_with_derivative_of(a.sum(1), same) for a, same in zip(slow, sums, strict=True))
    return least + moment / jnp.where(least == jnp.inf, 1, total)


def best(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The least distance and its first position. The search has no gradient; the winners are measured again."""
    least, position = distance.fold(folds.LEAST, window, x, filters, counts)
    position = jnp.where(least == jnp.inf, 0, position)
    values = _with_derivative_of(winning_distances(distance, window, x, filters, position), least)
    return _or_infinity(values, counts), jnp.where(counts[:, None] > 0, position, -1)


def winning_distances(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, positions: jax.Array
) -> jax.Array:
    """`(N, F)`: the distance of each filter at its flat output position in `positions`."""
    channels, features = filters.shape[-2:]

    def measure(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, positions = block
        example, filter = (jax.lax.broadcasted_iota(jnp.int32, positions.shape, axis) for axis in (0, 1))
        windows = windows_at(
            x.astype(summing_dtype(x, filters)), window, example, positions, filter // (features // window.groups)
        )
        return distance.between(jnp.moveaxis(windows, 1, -1), filters.reshape(1, -1, channels, features))

    batch = x.shape[0]
    examples = batch if distance.plain or not batch else even_share(batch, _BLOCK // filters.size)
    return map_blocks(measure, (x, positions), examples)
