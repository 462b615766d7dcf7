"""Reductions of the distances over positions. A back end folds the values, and `totals` gives their derivatives.

`x` is padded already, and `counts` is how many rows of positions are valid in each example. An example with none
has the distance +inf, the position −1 and a gradient of 0.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._chunking import even_share, map_blocks
from memconv._contraction.backend import Backend
from memconv._contraction.metrics import root_slope
from memconv._contraction.shortcut import with_derivative
from memconv._contraction.sums import summing_dtype
from memconv._patches import window_starts, windows_at
from memconv._reductions import folds
from memconv._reductions.distances import Distance
from memconv._reductions.normalization import through_normalization
from memconv._reductions.totals import Totals, kernel_gradients
from memconv._sharding import varying_alike
from memconv._window import Window

# Entries of winning windows that are held at a time.
_BLOCK = 2**20


def _or_infinity(values: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts[:, None] > 0, values, jnp.inf)


def _weighted(d: jax.Array, least: jax.Array, rate: jax.Array) -> list[jax.Array]:
    finite = (d != jnp.inf) & (least != jnp.inf)
    excess = jnp.where(finite, d - least, 0)
    # Another kernel's rounding may put a distance just below the least, which a high rate would blow up.
    excess -= jax.lax.stop_gradient(jnp.minimum(excess, 0))
    weight = jnp.where(finite, jnp.exp(excess * -rate), 0)
    return [weight, weight * excess]


def _gradient_of_rate(totals: Totals, args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> jax.Array:
    x, filters, counts, _, rate = args
    *_, moment, square = totals.distance.fold(folds.WEIGHTED_SQUARES, totals.window, x, filters, counts, rate[0, 0])
    return -(cotangents[0] * moment + cotangents[1] * square)


def _finite(x: jax.Array) -> jax.Array:
    """For a gradient, in which an infinite sample's window has the weight 0, and 0·∞ would be NaN."""
    most = jnp.finfo(x.dtype).max / 4
    return jnp.where(jnp.isinf(x), jnp.where(x > 0, most, -most), x)


def mean(distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array) -> jax.Array:
    values = distance.fold(folds.TOTAL, window, x, filters, counts)
    (totals,) = Totals(distance, window).with_derivative(values, x, filters, counts)
    positions = jnp.maximum(counts[:, None], 1).astype(totals.dtype) * math.prod(window.output_shape[1:])
    return _or_infinity(totals / positions, counts)


def softmin(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, temperature: jax.Array
) -> jax.Array:
    """Σ d·softmax(−d / temperature). Distances are measured from their least, which changes nothing but the range."""
    dtype = summing_dtype(x, filters)
    tiny, temperature = jnp.finfo(dtype).tiny, temperature.astype(dtype)
    rate = 1 / jnp.where(temperature < tiny, tiny, temperature)
    least, *sums = distance.fold(folds.WEIGHTED, window, x, filters, counts, rate)
    each = least, jnp.broadcast_to(rate, least.shape)
    totals = Totals(distance, window, _weighted, _finite, _gradient_of_rate)
    total, moment = totals.with_derivative(sums, x, filters, counts, *each)
    return least + moment / jnp.where(least == jnp.inf, 1, total)


def best(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The least distance and its first position."""
    least, position = distance.fold(folds.LEAST, window, x, filters, counts)
    position = jnp.where(least == jnp.inf, 0, position)
    values = with_gradient(distance, window, x, filters, position, least)
    return _or_infinity(values, counts), jnp.where(counts[:, None] > 0, position, -1)


def with_gradient(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, positions: jax.Array, found: jax.Array
) -> jax.Array:
    """`found`, the `(N, F)` distances at `positions`. A search has no gradient, so its winners are measured again."""
    winners, args = _Winners(distance, window), varying_alike([x, filters, positions, found])
    if distance.plain:
        return winners.measured(*args)[0]
    return with_derivative(winners.measured, winners.in_one_kernel, distance.backend, args[-1:], *args)[0]


def _indices(positions: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """The example and the group of each of `(N, F)`."""
    example, filter = (jax.lax.broadcasted_iota(jnp.int32, positions.shape, axis) for axis in (0, 1))
    return example, filter // (positions.shape[1] // window.groups)


def winning_distances(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, positions: jax.Array
) -> jax.Array:
    """`(N, F)`: the distance of each filter at its flat output position in `positions`."""

    def measure(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        (x, positions), (example, group) = block, _indices(block[1], window)
        windows = windows_at(x.astype(summing_dtype(x, filters)), window, example, positions, group)
        return distance.between(jnp.moveaxis(windows, 1, -1), filters.reshape(1, -1, *filters.shape[-2:]))

    batch = x.shape[0]
    examples = batch if distance.plain or not batch else even_share(batch, _BLOCK // filters.size)
    return map_blocks(measure, (x, positions), examples)


@dataclasses.dataclass(frozen=True)
class _Winners:
    """The two ways to the gradient of the least distances."""

    distance: Distance
    window: Window

    def measured(self, x: jax.Array, filters: jax.Array, positions: jax.Array, *_: jax.Array) -> list[jax.Array]:
        return [winning_distances(self.distance, self.window, _finite(x), filters, positions)]

    def in_one_kernel(self, platform: str, backend: Backend, args: Any, moving: Any, cotangents: Any) -> Any:
        x, filters, positions, least = args
        example, group = _indices(positions, self.window)
        starts = example * math.prod(x.shape[1:]) + window_starts(x, self.window, positions, group)
        cotangent = cotangents[0] * root_slope(least) if self.distance.rooted else cotangents[0]
        job, operands = dataclasses.replace(self.distance, normalize=False).job(self.window, _finite(x), filters)
        more = starts, (cotangent,), through_normalization if self.distance.normalize else None
        sums = kernel_gradients("pull_back_at", platform, backend, job, operands, (True, True), jnp.asarray, *more)
        return sums and [a.astype(like.dtype) for a, like, wanted in zip(sums, args, moving, strict=False) if wanted]
