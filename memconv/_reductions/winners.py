"""The distance from each filter to one chosen window: all that the backward pass of a minimum has to visit."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.blocks import even_share
from memconv._contraction.sums import summing_dtype
from memconv._hints import written
from memconv._reductions.distances import Distance
from memconv._window import Window

# Entries of windows that are held at a time.
_PIECE = 2**20


def winning_distances(
    distance: Distance, window: Window, x: jax.Array, filters: jax.Array, positions: jax.Array
) -> jax.Array:
    """`(N, F)`: the distance of each filter at its flat output position in `positions`. `x` is padded already."""
    channels, features = filters.shape[-2:]
    pitches = [math.prod(x.shape[axis + 2 :]) for axis in range(window.rank)]
    taps = (np.array(list(np.ndindex(window.shape))) @ np.multiply(pitches, window.dilation)).astype(np.int32)

    def measure(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, positions = piece
        corners = zip(jnp.unravel_index(positions, window.output_shape), window.strides, pitches, strict=True)
        group = lax.broadcasted_iota(jnp.int32, positions.shape, 1) // (features // window.groups)
        example = lax.broadcasted_iota(jnp.int32, positions.shape, 0) * math.prod(x.shape[1:])
        starts = example + group * channels + sum(p * stride * pitch for p, stride, pitch in corners)
        index = written(starts)[:, None, None] + (taps[:, None] + np.arange(channels, dtype=np.int32))[None, ..., None]
        x = x.ravel().astype(summing_dtype(x))
        return distance.between(x[index] if distance.plain else _take(x.size, x, index), filters)

    batch = len(x)
    examples = even_share(batch, _PIECE // max(filters.size, math.prod(x.shape[1:]))) if batch else 0
    if distance.plain or examples == batch:
        return jax.checkpoint(measure)((x, positions))

    def stacked(a: jax.Array) -> jax.Array:
        return jnp.pad(a, [(0, -batch % examples)] + [(0, 0)] * (a.ndim - 1)).reshape(-1, examples, *a.shape[1:])

    pieces = lax.map(jax.checkpoint(measure, prevent_cse=False), (stacked(x), stacked(positions)))
    return lax.collapse(pieces, 0, 2)[:batch]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _take(size: int, x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]`, with a gradient that has the same bits on every run."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_in_order(size: int, index: jax.Array, values: jax.Array) -> jax.Array:
    """A scatter-add for a GPU, whose own adds repeated indices in whatever order its threads arrive."""
    index, values = lax.sort((index, values), is_stable=True)
    _, totals = lax.associative_scan(lambda a, b: (b[0], jnp.where(a[0] == b[0], a[1] + b[1], b[1])), (index, values))
    last = index != jnp.append(index[1:], size)
    return jnp.zeros_like(values, shape=size).at[jnp.where(last, index, size)].set(totals, mode="drop")


def _put(size: int, index: jax.Array, g: jax.Array) -> tuple[jax.Array, None]:
    def add(index: jax.Array, values: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(values, shape=size)
        return zeros.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    in_order = functools.partial(_add_in_order, size)
    return lax.platform_dependent(index.ravel(), g.ravel(), cuda=in_order, rocm=in_order, default=add), None


_take.defvjp(lambda size, x, index: (_take.fun(size, x, index), index), _put)
