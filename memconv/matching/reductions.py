"""Reductions of the distances over positions. Each piece of the map is summarised as it is made, and dropped.

`x` is padded already, and `counts` is how many rows of positions are valid in each example. An example with none
has the distance +inf, the position −1 and a gradient of 0.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv.matching.distances import Distance
from memconv.matching.pieces import PIECE, map_pieces
from memconv.matching.winners import winning_distances
from memconv.window import Window


def _summaries(
    summarise: Callable[[jax.Array, jax.Array], Any],
    distance: Distance,
    window: Window,
    x: jax.Array,
    filters: jax.Array,
    counts: jax.Array,
) -> Any:
    """`summarise(sums, valid)` of each piece. Its arguments are `(examples, positions, F)` and `(examples, positions, 1)`."""

    def piece(part: Window, x: jax.Array, counts: jax.Array) -> Any:
        sums = lax.collapse(distance.sums(part, x, filters), 1, -1)
        index = lax.broadcasted_iota(jnp.int32, (1, sums.shape[1], 1), 1)
        return summarise(sums, index < counts[:, None, None] * math.prod(part.output_shape[1:]))

    if distance.plain:
        return jax.tree.map(lambda a: a[:, None], piece(window, x, counts))
    return map_pieces(piece, window, x, counts, PIECE // distance.width(window, filters))


def _or_infinity(values: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts[:, None] > 0, values, jnp.inf)


def mean(distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array) -> jax.Array:
    def summarise(sums: jax.Array, valid: jax.Array) -> jax.Array:
        return jnp.where(valid, distance.finish(sums), 0).sum(1)

    totals = _summaries(summarise, distance, window, x, filters, counts).sum(1)
    positions = jnp.maximum(counts[:, None], 1).astype(totals.dtype) * math.prod(window.output_shape[1:])
    return _or_infinity(totals / positions, counts)


def softmin(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, temperature: jax.Array
) -> jax.Array:
    """Σ d·softmax(−d / temperature). Distances are measured from their least, which changes nothing but the range."""

    def weights(d: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        least = lax.stop_gradient(jnp.where(valid, d, jnp.inf).min(1))
        excess = jnp.where(valid, d - least[:, None], 0)
        return least, excess, jnp.where(valid, jnp.exp(excess * (-1 / temperature.astype(d.dtype))), 0)

    def summarise(sums: jax.Array, valid: jax.Array) -> tuple[jax.Array, ...]:
        least, excess, weight = weights(distance.finish(sums), valid)
        return least, weight.sum(1), (weight * excess).sum(1)

    leasts, totals, moments = _summaries(summarise, distance, window, x, filters, counts)
    least, excess, weight = weights(leasts, leasts != jnp.inf)
    total = jnp.where(least == jnp.inf, 1, (weight * totals).sum(1))
    return _or_infinity(least + (weight * (moments + excess * totals)).sum(1) / total, counts)


def best(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The least distance and its first position. The search has no gradient; the winners are measured again."""

    def summarise(sums: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        keys = jnp.where(valid, jnp.where(jnp.isnan(sums), -1, sums), jnp.inf)  # A NaN wins.
        least = keys.min(1)
        # XLA's argmin is several times slower than two minima.
        index = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
        first = jnp.where(keys == least[:, None], index, keys.shape[1]).min(1)
        return least, first, jnp.full_like(first, keys.shape[1])

    leasts, firsts, sizes = _summaries(summarise, distance, window, *lax.stop_gradient((x, filters)), counts)
    piece = leasts.argmin(1).astype(jnp.int32)
    position = piece * sizes[:, 0] + jnp.take_along_axis(firsts, piece[:, None], 1)[:, 0]
    values = winning_distances(distance, window, x, filters, position)
    return _or_infinity(values, counts), jnp.where(counts[:, None] > 0, position, -1)
