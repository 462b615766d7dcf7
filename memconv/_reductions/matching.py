"""A distance layer with all its options."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from memconv._reductions import ragged, reductions
from memconv._reductions.distances import Distance, by_channel, channels_as_groups
from memconv._reductions.search import Search
from memconv._reductions.totals import DistanceMap
from memconv._sharding import over_batch
from memconv._window import Padding, Window


@dataclasses.dataclass(frozen=True)
class Matching:
    distance: Distance
    window: Window
    padding: Padding
    per_channel: bool
    reduce: str | None
    dtype: jnp.dtype
    search: Search | None = None


@functools.partial(jax.jit, static_argnums=0)
def match(
    layer: Matching, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: jax.Array | None
) -> tuple[jax.Array, ...]:
    """The distances, and for a minimum their positions."""
    compute = functools.partial(_per_channel if layer.per_channel else _joint, layer)
    return over_batch(compute, layer.window.batch_rank(x), [x, lengths], [kernel, temperature])


def _per_channel(
    layer: Matching, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: jax.Array | None
) -> tuple[jax.Array, ...]:
    window, filters = channels_as_groups(layer.window, kernel)
    results = _joint(dataclasses.replace(layer, window=window), x, lengths, filters, temperature)
    return tuple(by_channel(a, layer.window.groups, kernel.shape[-2]) for a in results)


def _joint(
    layer: Matching, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: Any
) -> tuple[jax.Array, ...]:
    distance, window, filters = layer.distance, layer.window, layer.distance.filters(kernel)

    if layer.reduce is None:
        return (_unreduced(layer, x, filters),)

    if lengths is None:
        x, counts = window.pad(x), jnp.full_like(x, window.output_shape[0], jnp.int32, x.shape[:1])
    else:
        x, counts = ragged.padded_alone(x, lengths, window, layer.padding)
    if layer.search:
        y, position = layer.search(distance, window, x, filters, counts, lengths)
        return y.astype(layer.dtype), position
    window = window.after_padding()
    match layer.reduce:
        case "min":
            y, position = reductions.best(distance, window, x, filters, counts)
            return y.astype(layer.dtype), position
        case "mean":
            y = reductions.mean(distance, window, x, filters, counts)
        case _:
            y = reductions.softmin(distance, window, x, filters, counts, temperature)
    return (y.astype(layer.dtype),)


def _unreduced(layer: Matching, x: jax.Array, filters: jax.Array) -> jax.Array:
    distance, window = layer.distance, layer.window
    if not distance.normalize:
        return distance(window, x, filters, layer.dtype)
    return DistanceMap(distance, window.after_padding(), dtype=layer.dtype)(window.pad(x), filters)
