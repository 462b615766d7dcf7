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
from jax.ad_checkpoint import checkpoint_name

from memconv._contraction.sums import summing_dtype
from memconv._reductions import rows
from memconv._reductions.distances import Distance
from memconv._reductions.pieces import KEPT, map_pieces
from memconv._reductions.winners import winning_distances
from memconv._window import Window


def _summaries(
    summarise: Callable[[jax.Array, jax.Array], Any],
    distance: Distance,
    window: Window,
    x: jax.Array,
    filters: jax.Array,
    counts: jax.Array,
    *,
    read_once: bool = False,
) -> Any:
    """`summarise(sums, valid)` of each piece, where `sums` is `(examples, positions, groups, F // groups)`."""

    def piece(part: Window, x: jax.Array, counts: jax.Array) -> Any:
        sums = distance.grouped_sums(part, x, filters, read_once)
        index = lax.broadcasted_iota(jnp.int32, (1, sums.shape[1], 1, 1), 1)
        summary = summarise(sums, index < counts[:, None, None, None] * math.prod(part.output_shape[1:]))
        return jax.tree.map(lambda a: lax.collapse(a, 1), summary)

    if distance.plain:
        return jax.tree.map(lambda a: a[:, None], piece(window, x, counts))
    return map_pieces(piece, window, x, counts, distance.piece_positions(window, filters), round_up=True)


def _or_infinity(values: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts[:, None] > 0, values, jnp.inf)


def mean(distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array) -> jax.Array:
    def summarise(sums: jax.Array, valid: jax.Array) -> jax.Array:
        return rows.totals(lambda sums, valid: [jnp.where(valid, distance.finish(sums), 0)], sums, valid)[0]

    totals = _summaries(summarise, distance, window, x, filters, counts, read_once=True).sum(1)
    positions = jnp.maximum(counts[:, None], 1).astype(totals.dtype) * math.prod(window.output_shape[1:])
    return _or_infinity(totals / positions, counts)


def softmin(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, temperature: jax.Array
) -> jax.Array:
    """Σ d·softmax(−d / temperature). Distances are measured from their least, which changes nothing but the range."""

    def weights(d: jax.Array, valid: jax.Array, least: jax.Array, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        valid = valid & (d != jnp.inf)
        excess = jnp.where(valid, d - least[:, None], 0)
        weight = jnp.where(valid, jnp.exp(excess * -rate), 0)
        return weight, weight * excess

    def summarise(sums: jax.Array, valid: jax.Array) -> tuple[jax.Array, ...]:
        least = checkpoint_name(distance.finish(rows.minimum(sums, valid)), KEPT)
        return least, *rows.totals(lambda sums, *rest: weights(distance.finish(sums), *rest), sums, valid, least, rate)

    dtype = summing_dtype(x, filters)
    tiny, temperature = jnp.finfo(dtype).tiny, temperature.astype(dtype)
    rate = 1 / jnp.where(temperature < tiny, tiny, temperature)
    leasts, totals, moments = _summaries(summarise, distance, window, x, filters, counts)
    least = leasts.min(1)
    weight, moment = weights(leasts, jnp.array(True), least, rate)
    total = jnp.where(least == jnp.inf, 1, (weight * totals).sum(1))
    return least + (weight * moments + moment * totals).sum(1) / total


def best(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The least distance and its first position. The search has no gradient; the winners are measured again."""

    def summarise(sums: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        least, first = rows.first_minimum(sums, valid)
        return least, first, jnp.full_like(first, sums.shape[1])

    leasts, firsts, sizes = _summaries(summarise, distance, window, *lax.stop_gradient((x, filters)), counts)
    piece = leasts.argmin(1).astype(jnp.int32)
    position = piece * sizes[:, 0] + jnp.take_along_axis(firsts, piece[:, None], 1)[:, 0]
    values = winning_distances(distance, window, x, filters, position)
    return _or_infinity(values, counts), jnp.where(counts[:, None] > 0, position, -1)
